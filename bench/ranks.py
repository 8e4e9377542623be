"""Two ranks against one, on this machine, and a model of larger clusters.

`python -m bench.ranks` times row T1. With `--model` it prints the table of docs/cluster.md.
"""

import argparse
import itertools
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import fastnn as nn
from bench import models
from bench.rows.networks import MOMENTUM, RATE, problem

MUST = 1.7
# Each net's global batch, and its steps in one timing.
NETS = {"small_xception": (64, 5), "full_xception": (8, 1)}
# Assumed: the seconds that a message takes to start, and the bytes in a second.
NETWORKS = {"100 Gb/s, 2 µs": (2e-6, 12.5e9), "10 Gb/s, 30 µs": (30e-6, 1.25e9)}
NODES = (4, 8, 16, 32, 64)


def time_steps(name, synchronised):
    """Runs on each rank, and prints the median time of a step."""
    from mpi4py import MPI

    comm, (batch, steps) = MPI.COMM_WORLD, NETS[name]
    net, x, y = problem(getattr(models, name), batch * steps)
    stamps = []
    nn.train(
        net,
        nn.CategoricalCrossEntropyCost(),
        x,
        y,
        epochs=6,  # the first warms up
        batch_size=batch,
        optimizer=nn.SGD(RATE, MOMENTUM),
        callbacks=[lambda net, history: stamps.append(time.perf_counter())],
        progress=False,
        comm=comm,
        sync_batch_norm=synchronised,
    )
    if comm.rank == 0:
        print(statistics.median(b - a for a, b in itertools.pairwise(stamps)) / steps)


def step_seconds(name, ranks, threads=1, synchronised=True):
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    work = f"from bench.ranks import time_steps; time_steps({name!r}, {synchronised})"
    command = [mpiexec, "-n", str(ranks), sys.executable, "-c", work]
    variables = os.environ | {"OMP_NUM_THREADS": str(threads)}
    return float(subprocess.check_output(command, env=variables))


def measure(rounds):
    """Returns whether two ranks are fast enough."""
    sides = {
        "1 rank, 1 thread": (1, 1, True),
        "2 ranks, 1 thread each": (2, 1, True),
        "The same, `sync_batch_norm=False`": (2, 1, False),
        "1 rank, 2 threads": (1, 2, True),
    }
    timings = [[step_seconds("small_xception", *s) for s in sides.values()] for _ in range(rounds)]
    seconds = [statistics.median(column) for column in zip(*timings, strict=True)]
    print("| Processes | ms per step | Speed-up |\n|---|---|---|")
    for side, taken in zip(sides, seconds, strict=True):
        print(f"| {side} | {taken * 1e3:.1f} | {seconds[0] / taken:.2f} |")
    return seconds[0] / seconds[1] >= MUST


def traffic(name):
    """The bytes of a step's gradients, and how many small exchanges the step has."""
    net, x, _ = problem(getattr(models, name), 2)
    out, saved = net.forward(x)
    grads = net.backprop(saved, out)[0]
    batch_norms = sum(key.endswith("statistics") for key in grads)
    return sum(grad.nbytes for grad in grads.values()), 2 * batch_norms + 3


def network_seconds(nodes, size, exchanges, latency, bandwidth):
    """Small sums by recursive doubling; the two large ones by reduce-scatter and allgather."""
    rounds = math.log2(nodes)
    return (exchanges + 4) * rounds * latency + 2 * (nodes - 1) / nodes * size / bandwidth


def model():
    heads = ["Net", "Step, ms", "Gradients, MB", "Small sums", "Network"]
    heads += [f"{NODES[0]} nodes", *map(str, NODES[1:])]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name in NETS:
        step, (size, exchanges) = step_seconds(name, 2), traffic(name)
        for network, figures in NETWORKS.items():
            times = [step + network_seconds(n, size, exchanges, *figures) for n in NODES]
            gains = [f"{nodes * step / t:.1f}" for nodes, t in zip(NODES, times, strict=True)]
            title = name.replace("_", " ").title()
            cells = [title, f"{step * 1e3:.0f}", f"{size / 1e6:.1f}", str(exchanges), network]
            print(f"| {' | '.join(cells + gains)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.model:
        model()
    elif not measure(options.rounds):
        sys.exit(f"two ranks are less than {MUST} times as fast as one")
