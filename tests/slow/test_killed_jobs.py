"""Real processes, ended by real signals. Each test starts this file as a script."""

import importlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from launching import MPIEXEC, needs_mpi
from pages import ROOT
from runs import images, trained
from states import changed

import fastnn as nn
from fastnn._checkpoint_file import read

EPOCHS = 400
VARIABLES = os.environ | {
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
}


def long_run():
    optimizer, stopping = nn.Adam(nn.Cosine(0.01, 4 * EPOCHS)), nn.EarlyStopping(patience=EPOCHS)
    return images() | {"epochs": EPOCHS, "optimizer": optimizer, "callbacks": [stopping]}


class Announcing(nn.Callback):
    """Says when the run is under way, and keeps it from ending before its signal comes."""

    def __init__(self, slow):
        self.pause, self.announced = 0.05 * slow, False

    def __call__(self, net, history):
        if not self.announced:
            os.write(1, f"{os.getpid()}\n".encode())  # in one piece, beside other ranks
        self.announced = True
        time.sleep(self.pause * (len(history["loss"]) > EPOCHS // 2))


def job(folder, every_steps, slow, mpi):
    comm = importlib.import_module("mpi4py.MPI").COMM_WORLD if mpi else None
    checkpoint = nn.Checkpoint(Path(folder, "run"), every_epochs=None, every_steps=every_steps)
    given = long_run()
    given["callbacks"].append(Announcing(slow))
    nn.train(**given, checkpoint=checkpoint, comm=comm)
    nn.save(given["net"], Path(folder, "result"))


def start(folder, every_steps=None, slow=True, ranks=0):
    call = json.dumps([str(folder), every_steps, slow, ranks > 0])
    command = [MPIEXEC, "-n", str(ranks)] * bool(ranks) + [sys.executable, __file__, call]
    return subprocess.Popen(command, env=VARIABLES, stdout=subprocess.PIPE, text=True)


def result(folder, **options):
    process = start(folder, slow=False, **options)
    process.communicate()
    assert process.returncode == 0
    return nn.load(folder / "result").state(), read(folder / "run").training["history"]


def test_twenty_kills_at_random_moments_change_no_bit(tmp_path):
    rng, steps = random.Random(0), []
    for kill in range(20):
        with start(tmp_path, every_steps=rng.choice([1, 1, 3, 7])) as process:
            assert process.stdout.readline()
            time.sleep(rng.uniform(0, 0.06))
            process.kill()
        assert process.returncode == -signal.SIGKILL, f"kill {kill} came too late"
        steps += [read(path).training["steps"] for path in tmp_path.glob("run")]
    assert len(set(steps)) >= 10 and any(step % 4 for step in steps)
    (state, history), wanted = result(tmp_path), trained(long_run)
    assert not changed(state, wanted[0])
    assert history == wanted[1]


@needs_mpi
def test_ranks_save_on_a_signal_to_one_of_them_or_to_mpiexec(tmp_path):
    steps = 0
    for number, to_launcher in [
        (signal.SIGUSR1, False),
        (signal.SIGTERM, False),
        (signal.SIGINT, False),
        (signal.SIGTERM, True),
        (signal.SIGINT, True),
    ]:
        with start(tmp_path, ranks=2) as process:
            ranks = [int(process.stdout.readline()) for _ in range(2)]
            os.kill(process.pid if to_launcher else ranks[1], number)
            process.communicate()
        assert process.returncode != 0, (number, to_launcher)
        assert not (tmp_path / "result").exists()
        assert steps < (steps := read(tmp_path / "run").training["steps"])
    found, wanted = result(tmp_path, ranks=2), result(tmp_path / "undisturbed", ranks=2)
    assert not changed(found[0], wanted[0])
    assert found[1] == wanted[1]


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (138, True)])
def test_the_slurm_script_requeues_only_after_the_warning(status, requeued, tmp_path):
    """With stand-ins for Slurm's commands."""
    page = (ROOT / "docs" / "cluster.md").read_text(encoding="utf-8")
    script = re.search(r"```bash\n(#!/bin/bash\n.*?)```", page, re.DOTALL)[1]
    stand_ins = f'srun() {{ return {status}; }}\nscontrol() {{ echo "$@"; }}\n'
    variables = os.environ | {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "4"}
    command = ["bash", "-c", stand_ins + script]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, cwd=tmp_path)
    assert (ended.stdout, ended.returncode) == ("requeue 7\n" * requeued, status)


if __name__ == "__main__":
    nn.seed(0)
    job(*json.loads(sys.argv[1]))
