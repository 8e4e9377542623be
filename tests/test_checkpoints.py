import multiprocessing
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from own_nets import Affine
from processes import python
from runs import CLASSES, ROWS, RUNS, images, plain, trained
from states import changed

import fastnn as nn
from fastnn import Checkpoint, _checkpoint_file, _files
from fastnn._keeping import Keeper
from fastnn.augment import Augmenter
from fastnn.sampling import InOrder

FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "first.safetensors"


@pytest.fixture
def saves(monkeypatch):
    """The step of each save."""
    steps, write = [], _checkpoint_file.write

    def noting(path, net, training):
        steps.append(training["steps"])
        write(path, net, training)

    monkeypatch.setattr(_checkpoint_file, "write", noting)
    return steps


def signal_after(step, monkeypatch, number=signal.SIGTERM):
    after_step = Keeper.after_step

    def signalling(keeper):
        if step in (None, keeper.run.steps):
            signal.raise_signal(number)
        after_step(keeper)

    monkeypatch.setattr(Keeper, "after_step", signalling)


def assert_same(found, wanted):
    assert not changed(found[0], wanted[0])
    assert found[1] == wanted[1]


@pytest.mark.parametrize("run", RUNS)
def test_a_run_stopped_after_every_step_ends_as_an_undisturbed_one(run, path, monkeypatch):
    wanted = trained(run)
    signal_after(None, monkeypatch)
    for attempt in range(20):
        try:  # only the first attempt's weights and draws may count
            found = trained(run, start=attempt, checkpoint=path)
            break
        except SystemExit:
            pass
    assert attempt >= 9
    assert_same(found, wanted)
    assert_same(trained(run, start=99, checkpoint=path), wanted)


def test_a_kill_and_a_new_process(path):
    script = f"""
import os, sys; sys.path.insert(0, {str(Path(__file__).parent)!r})
from runs import *
from fastnn import Checkpoint
kill = lambda net, history: len(history["loss"]) == 2 and os.kill(os.getpid(), 9)
callbacks = [*images()["callbacks"], kill]
trained(images, checkpoint=Checkpoint({str(path)!r}, every_steps=3), callbacks=callbacks)
"""
    python("-c", script, succeeds=False)
    assert _checkpoint_file.read(path).training["steps"] == 6
    assert_same(trained(images, start=1, checkpoint=path), trained(images))


def test_the_global_streams_carry_on(path, monkeypatch):
    def run():
        np.random.seed(1)

        def batches(x, y, batch_size, rng):
            for rows in np.array_split(np.random.permutation(len(x)), 3):
                yield x[rows] + nn.Dense(6, insize=1).state()["weight"], y[rows]

        return plain() | {"batch_fn": batches}

    wanted, after = trained(run), np.random.random()
    signal_after(5, monkeypatch)
    with pytest.raises(SystemExit):
        trained(run, checkpoint=path)
    assert_same(trained(run, start=1, checkpoint=path), wanted)
    assert np.random.random() == after


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_and_exits_with_its_status(number, path, monkeypatch, saves, capsys):
    handler = signal.getsignal(number)
    signal_after(2, monkeypatch, number)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as caught:
        trained(plain, checkpoint=path)
    assert number == signal.SIGINT or caught.value.code == 128 + number
    assert saves == [2]
    assert signal.getsignal(number) is handler
    assert f"stopped by {number.name}; step 2 is saved" in capsys.readouterr().err


def test_a_signal_does_not_wait_for_the_end_of_validation(path):
    calls = []

    def counted(out, y):
        calls.append(len(out))
        if len(calls) == 5:
            signal.raise_signal(signal.SIGTERM)
        return 0

    options = {"metrics": [counted], "validation": (ROWS, CLASSES)}
    with pytest.raises(SystemExit):
        trained(plain, checkpoint=path, **options)
    assert len(calls) == 5
    assert_same(trained(plain, checkpoint=path, **options), trained(plain, **options))


def test_a_late_signal_is_not_swallowed_and_a_second_ctrl_c_acts_at_once(path, saves):
    class Late(nn.Callback):
        def finish(self, net, history):
            signal.raise_signal(signal.SIGTERM)

    def twice(net, history):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        trained(plain, checkpoint=path, callbacks=[twice])
    assert not saves
    with pytest.raises(SystemExit):
        trained(plain, checkpoint=path, callbacks=[Late()])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_still_dies_of_sigterm(path):
    def forks(net, history):
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        worker = context.Process(target=lambda: (ready.set(), time.sleep(600)), daemon=True)
        worker.start()
        ready.wait()
        worker.terminate()
        worker.join(300)
        assert worker.exitcode == -signal.SIGTERM

    trained(plain, epochs=1, checkpoint=path, callbacks=[forks])


def test_a_run_in_another_thread_is_saved_too(path, saves):
    thread = threading.Thread(target=trained, args=[plain], kwargs={"checkpoint": path})
    thread.start()
    thread.join()
    assert saves == [4, 8, 12]


@pytest.mark.parametrize(
    ("intervals", "steps"),
    [
        ({}, [4, 8, 12]),
        ({"every_epochs": 2}, [8, 12]),
        ({"every_epochs": None, "every_steps": 5}, [5, 10, 12]),
        ({"every_epochs": None, "every_seconds": None}, [12]),
        ({"every_seconds": 1e-9}, sorted([*range(1, 13), 4, 8, 12])),
    ],
)
def test_intervals(intervals, steps, path, saves):
    trained(plain, checkpoint=Checkpoint(path, **intervals))
    assert saves == steps


def test_a_finished_run_returns_and_epochs_may_be_raised(path, saves, capsys):
    first = trained(images, epochs=2, checkpoint=path)
    assert_same(trained(images, start=1, epochs=2, checkpoint=path, progress=True), first)
    assert saves == [4, 8]
    assert capsys.readouterr().out == "the run had finished after step 8, from its checkpoint\n"
    assert_same(trained(images, epochs=4, checkpoint=path), trained(images, epochs=4))


def test_a_schedule_may_grow_with_the_epochs(path):
    def run(epochs, steps):
        return trained(
            plain, epochs=epochs, optimizer=nn.SGD(nn.Cosine(0.1, steps)), checkpoint=path
        )

    def joined(step):
        return nn.Cosine(0.1, 8 if step < 8 else 16)(step)

    run(2, 8)
    for epochs, steps in ((2, 16), (4, 7)):
        with pytest.raises(ValueError, match=r"optimizer\.lr='Cosine"):
            run(epochs, steps)
    wanted = trained(plain, epochs=4, optimizer=nn.SGD(joined))
    assert_same(run(4, 16), wanted)
    assert_same(run(4, 16), wanted)
    with pytest.warns(UserWarning, match="has ended"):
        run(5, 16)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    trained(plain, epochs=1, checkpoint="~/run")
    assert (tmp_path / "run").is_file()


def test_load_gives_the_net_in_a_checkpoint(path):
    given = images() | {"callbacks": []}
    nn.train(**given, checkpoint=path)
    outputs = [nn.predict(net, given["x"]) for net in (given["net"], nn.load(path))]
    np.testing.assert_array_equal(*outputs)


def test_a_run_stays_stopped_while_it_has_the_callback_that_stopped_it(path):
    def enough(net, history):
        return True

    first = trained(plain, checkpoint=path, callbacks=[enough])
    assert_same(trained(plain, epochs=9, checkpoint=path, callbacks=[enough]), first)
    assert_same(trained(plain, checkpoint=path), trained(plain))


@pytest.mark.parametrize("run", [images, RUNS[-1]])
def test_the_same_objects_carry_on_after_ctrl_c(run, path, monkeypatch):
    wanted = trained(run)
    nn.seed(0)
    given = run()
    signal_after(7, monkeypatch, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        nn.train(**given, checkpoint=path)
    history = nn.train(**given, checkpoint=path)
    assert_same((given["net"].state(), history), wanted)


def other_net(change):
    net = plain()["net"]
    change(net)
    return net


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"net": nn.Perceptron(6, 3, "softmax")}, "another net's"),
        ({"net": other_net(lambda net: setattr(net[0][3], "rate", 0.5))}, "net.0.3.rate=0.3"),
        ({"net": other_net(lambda net: net[0].freeze_below(1))}, "net.0.frozen=0"),
        ({"net": other_net(lambda net: setattr(net, "optimizer", nn.SGD(abs)))}, "net.optimizer"),
        ({"batch_size": 8}, "batch_size=7, but this run has batch_size=8"),
        ({"optimizer": nn.SGD(0.01, 0.9)}, "optimizer.lr=0.02"),
        ({"optimizer": nn.Adam(0.02)}, "optimizer='SGD'"),
        ({"cost": nn.CategoricalCrossEntropyCost(0.1)}, "cost.label_smoothing"),
        ({"batch_fn": InOrder()}, "batch_fn='Shuffled'"),
        ({"augment": lambda x, y, rng: (x, y)}, "augment=None"),
        ({"metrics": []}, "metrics"),
        ({"callbacks": [nn.EarlyStopping()]}, "callbacks"),
        ({"seed": 3}, "seed=None"),
        ({"x": ROWS[1:], "y": CLASSES[1:]}, r"x='shape \(23, 6\)'"),
        ({"x": ROWS[::-1]}, "other values in x"),
        ({"y": (CLASSES + 1) % 3}, "other values in y"),
        ({"y": np.where(np.arange(23) == 3, 1.0, CLASSES)}, "other values in y"),
        ({"validation": None}, "validation"),
        ({"epochs": 1}, "reached epoch 2"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_nothing_changes(options, reason, path):
    trained(plain, epochs=2, checkpoint=path)
    content, given = path.read_bytes(), plain() | options
    before = given["net"].state()
    with pytest.raises(ValueError, match=rf"first\.safetensors: .*{reason}"):
        nn.train(**given, checkpoint=path)
    assert path.read_bytes() == content
    assert not changed(before, given["net"].state())


def test_other_augmentation_is_refused_but_rounding_and_logging_are_not(path):
    trained(images, epochs=1, checkpoint=path)
    with pytest.raises(ValueError, match=r"augment\.horizontal_flip=True"):
        trained(images, checkpoint=path, augment=Augmenter((8, 8), preprocess="inception"))
    path.unlink()
    trained(plain, epochs=1, checkpoint=path)
    options = {"x": ROWS.astype("f4", order="F"), "callbacks": [lambda net, history: None]}
    assert_same(trained(plain, checkpoint=path, **options), trained(plain))


def test_a_file_that_is_no_checkpoint_is_left_alone(path):
    trained(plain, epochs=1, checkpoint=path)
    whole, (content, arrays) = path.read_bytes(), _files.read_file(path)
    content["training"]["version"] = 2
    for write, reason in [
        (lambda: _files.write_file(path, content, arrays), "checkpoint version 2"),
        (lambda: path.write_bytes(whole[:-9]), "cut short"),
        (lambda: path.write_text("notes"), "no safetensors file"),
        (lambda: nn.save(plain()["net"], path), "a saved net, not a checkpoint"),
    ]:
        write()
        before = path.read_bytes()
        with pytest.raises(ValueError, match=reason):
            trained(plain, checkpoint=path)
        assert path.read_bytes() == before


def test_a_full_disk_or_a_bad_step_leaves_the_last_checkpoint(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    def spoil(net, history):
        net.load_state({"0.0.weight": np.full((6, 9), np.nan)})

    trained(plain, epochs=1, checkpoint=path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        trained(plain, checkpoint=path)
    with pytest.raises(nn.NotFiniteError):
        trained(plain, checkpoint=Checkpoint(path, every_epochs=None), callbacks=[spoil])
    assert_same(trained(plain, checkpoint=path), trained(plain))


class Unsavable(nn.Callback):
    def state(self):
        return {"log": object()}

    def load_state(self, state):
        pass


def test_what_cannot_be_saved_is_refused_before_the_first_step(path, tmp_path):
    (tmp_path / "file").touch()
    for options, error, reason in [
        ({"checkpoint": True}, TypeError, "checkpoint must be"),
        ({"checkpoint": tmp_path}, ValueError, "must name a file"),
        ({"checkpoint": f"{path}/"}, ValueError, "must name a file"),
        ({"checkpoint": tmp_path / "file" / "run"}, OSError, "file"),
        ({"callbacks": [Unsavable()]}, TypeError, "callbacks/0/log is a"),
        (
            {"net": nn.MultiLayerNet([Affine(6, 3), nn.Softmax()])},
            TypeError,
            "Affine to have state",
        ),
    ]:
        given = plain() | {"checkpoint": path} | options
        before = given["net"].state()
        with pytest.raises(error, match=reason):
            nn.train(**given)
        assert not changed(before, given["net"].state())
    with pytest.raises(ValueError, match="every_steps must be at least 1"):
        Checkpoint(path, every_steps=0)


def test_a_schedule_function_that_a_callback_installs_cannot_be_saved(path):
    def install(net, history):
        net.optimizer = nn.SGD(lambda step: 0.1)

    with pytest.raises(ValueError, match=r"net\.optimizer was given during the run"):
        trained(plain, checkpoint=path, callbacks=[install])


def version1():
    """The run of the fixture, which was stopped after its step 6. Never change either."""
    x = (np.arange(23 * 6 * 6).reshape(23, 6, 6, 1) * 37 % 251).astype(np.uint8)
    layers = [nn.Conv2D(2, 3, bias=False), nn.BatchNorm(), nn.Tanh(), nn.Flatten(), nn.Dropout(0.2)]
    return {
        "net": nn.MultiLayerNet([*layers, nn.Dense(3), nn.Softmax()], (6, 6, 1)),
        "cost": nn.CategoricalCrossEntropyCost(),
        "x": x,
        "y": np.arange(23) % 3,
        "epochs": 3,
        "batch_size": 7,
        "optimizer": nn.Adam(nn.Cosine(0.05, 12)),
        "augment": Augmenter(horizontal_flip=True, preprocess="unit"),
        "validation": (x[:9], np.arange(9) % 3),
        "metrics": ["accuracy", "recall@1"],
        "callbacks": [nn.EarlyStopping()],
    }


def test_a_checkpoint_of_version_1_carries_on(tmp_path):
    history = trained(version1, start=1, checkpoint=shutil.copy(FIXTURE, tmp_path))[1]
    assert history["loss"] == pytest.approx([1.401912, 1.03701, 0.917658], rel=1e-4)
    assert history["val_loss"] == pytest.approx([1.130027, 1.117311, 1.039031], rel=1e-4)
