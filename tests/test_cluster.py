"""Training on several ranks. Each test starts this file as a script under mpiexec."""

import math
import os
import signal
import sys

import numpy as np
import pytest
from launching import mpiexec, needs_mpi
from own_nets import Affine
from runs import CLASSES, IMAGES, ROWS, RUNS, images, plain, trained
from states import changed

import fastnn as nn
from fastnn._cores import default_threads
from fastnn._samples import LazySamples
from fastnn.augment import Augmenter
from fastnn.sampling import InOrder

pytestmark = needs_mpi


def assert_near(found, wanted, what=""):
    for name, array in wanted[0].items():
        np.testing.assert_allclose(found[0][name], array, 2e-5, 2e-5, err_msg=f"{what} {name}")
    assert found[1].keys() == wanted[1].keys()
    for name, values in wanted[1].items():
        assert found[1][name] == pytest.approx(values, rel=2e-5), f"{what} {name}"


def every_run_matches_one_process(comm):
    for run in RUNS:
        found = trained(run, start=comm.rank, comm=comm)  # only rank 0's weights and draws count
        assert_near(found, trained(run), run.__name__)
        assert not changed(found[0], comm.bcast(found[0]))
        assert found[1] == comm.bcast(found[1])


def moments_come_from_the_first_rank_too(comm):
    def warmed_up():
        given = plain()
        nn.train(**given)
        return given

    assert_near(trained(warmed_up, start=comm.rank, comm=comm), trained(warmed_up))


def scores_match_one_process(comm):
    names = ("net", "cost", "x", "y", "metrics", "batch_size", "batch_fn", "augment")
    for run in RUNS:
        nn.seed(comm.rank)
        given = {name: value for name, value in run().items() if name in names}
        if run.__name__ == "mining":  # its batch_fn looks at this rank's net
            given["net"].load_state(comm.bcast(given["net"].state()))
        before, found = given["net"].state(), nn.evaluate(**given, comm=comm)
        assert not changed(before, given["net"].state())
        assert found == pytest.approx(comm.bcast(nn.evaluate(**given)), rel=1e-6), run.__name__


class Counted(LazySamples):
    shape = IMAGES.shape

    def __init__(self):
        self.rows = []

    def __getitem__(self, which):
        self.rows += [] if isinstance(which, slice) else which.tolist()
        return IMAGES[which]


def a_rank_reads_only_its_share(comm):
    given = images() | {"epochs": 1, "augment": Augmenter((8, 8), rotate=9, preprocess="unit")}
    for call in (
        lambda x: nn.train(**given | {"x": x}, comm=comm),
        lambda x: nn.evaluate(given["net"], given["cost"], x, CLASSES, comm=comm),
    ):
        call(x := Counted())
        assert sorted(comm.allreduce(x.rows)) == list(range(23))
        assert len(x.rows) <= 3 * math.ceil(7 / comm.size) + 1  # batches of 7, 7, 7 and 2


def each_rank_draws_its_own_noise(comm):
    drawn = []

    def noisy(x, y, rng):
        drawn.extend(rng.random(len(x)))
        return x, y

    trained(plain, augment=noisy, seed=1, comm=comm)
    assert len(set(comm.allreduce(drawn))) == 3 * 23


def batch_norm_is_synchronised_unless_turned_off(comm):
    x = np.array([[10 * rank + step] for rank in range(comm.size) for step in (0, 2)])
    for synchronised, variance in ((True, x.var()), (False, 1)):
        net, options = nn.BatchNorm(insize=1), {"comm": comm, "sync_batch_norm": synchronised}
        history = nn.train(net, nn.SquareCost(), x, x / 10, batch_fn=InOrder(), **options)
        centred = x - x.mean() if synchronised else x % 10 - 1
        loss = np.square(centred / np.sqrt(variance + 1e-3) - x / 10).mean()
        assert history["loss"] == pytest.approx([loss])
        assert [net.state()["mean"], net.state()["variance"]] == pytest.approx([x.mean(), x.var()])


def bad_input_raises_on_every_rank(comm):
    def uneven(x, y, batch_size, rng):
        yield from [(x, y)] * (1 + comm.rank)

    def failing(net, history):
        raise KeyError("on all ranks")

    last, spoilt = comm.rank == comm.size - 1, ROWS.copy()
    spoilt[5] = np.nan
    for options, error, reason in [
        ({"x": ROWS + last}, ValueError, "rank 0 has other values in x"),
        ({"batch_size": 7 + last}, ValueError, "rank 0 has batch_size=7"),
        ({"epochs": 1 + last}, ValueError, "rank 0 has epochs=1"),
        ({"net": nn.Perceptron(6, 3)} if last else {}, ValueError, "the same net"),
        ({"y": CLASSES + last}, ValueError, "label"),
        ({"x": spoilt}, nn.NotFiniteError, "at step"),
        ({"batch_fn": uneven}, ValueError, "the same batches on every rank"),
        ({"callbacks": [failing]}, KeyError, "on all ranks"),
        ({"net": Affine(6, 3)}, TypeError, "comm= needs Affine to have state"),
    ]:
        with pytest.raises(error, match=reason):
            trained(plain, comm=comm, **options)
    with pytest.raises(ValueError, match="label"):
        given = plain()
        nn.evaluate(given["net"], given["cost"], ROWS, np.append(CLASSES[1:], 7), comm=comm)


def one_rank_can_stop_all(comm):
    history = trained(plain, comm=comm, callbacks=[lambda net, history: comm.rank == 1])[1]
    assert len(history["loss"]) == 1


def ranks_share_the_cores(comm):
    threads = os.environ.pop("OMP_NUM_THREADS")
    assert default_threads()[0] <= max(os.cpu_count() // comm.size, 1)
    os.environ["OMP_NUM_THREADS"] = threads


def signalled(at, comm):
    """The last rank alone gets a signal, in the metric's call number `at`."""
    calls = []

    def probe(out, y):
        calls.append(out)
        if len(calls) == at and comm.rank == comm.size - 1:
            signal.raise_signal(signal.SIGUSR1)
        return out.max()

    return lambda: images() | {"metrics": [probe]}


def a_run_resumes_on_any_number_of_ranks(comm):
    path = os.path.join(sys.argv[2], "run")
    for at in (2, 4):
        with pytest.raises(SystemExit):
            trained(signalled(at, comm), checkpoint=path + "-same", comm=comm)
    found = trained(signalled(0, comm), checkpoint=path + "-same", comm=comm)
    wanted = trained(signalled(0, comm), comm=comm)
    assert not changed(found[0], wanted[0]) and found[1] == wanted[1]

    fewer = comm.Split(int(comm.rank == 0))
    for team in (fewer, comm):
        if team is comm or comm.rank:
            with pytest.raises(SystemExit):
                nn.seed(0)
                trained(signalled(3, team), checkpoint=path, comm=team)
        comm.Barrier()
    if comm.rank == 0:
        assert_near(trained(signalled(0, comm), checkpoint=path), wanted)
    with pytest.raises(ValueError, match="another net's"):
        trained(plain, checkpoint=path + "-same", comm=comm)


def all_checks(comm):
    every_run_matches_one_process(comm)
    moments_come_from_the_first_rank_too(comm)
    scores_match_one_process(comm)
    a_rank_reads_only_its_share(comm)
    each_rank_draws_its_own_noise(comm)
    batch_norm_is_synchronised_unless_turned_off(comm)
    bad_input_raises_on_every_rank(comm)
    one_rank_can_stop_all(comm)
    ranks_share_the_cores(comm)
    a_run_resumes_on_any_number_of_ranks(comm)


def one_rank_raises(comm):
    def unreadable(x, y, rng):
        if comm.rank == 1:
            raise OSError("an image is unreadable")
        return x, y

    trained(plain, augment=unreadable, comm=comm)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_do_what_one_process_does_and_only_the_first_prints(ranks, tmp_path):
    result = mpiexec(ranks, __file__, "all_checks", tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("epoch") == 2
    assert result.stderr.count("stopped by SIGUSR1") == 4


def test_one_failing_rank_ends_the_job():
    result = mpiexec(2, __file__, "one_rank_raises")
    assert result.returncode != 0
    assert "an image is unreadable" in result.stderr


if __name__ == "__main__":
    import mpi4py.run
    from mpi4py import MPI

    try:
        globals()[sys.argv[1]](MPI.COMM_WORLD)
    except BaseException:
        if sys.argv[1] == "all_checks":  # a failed check must not leave the other ranks waiting
            mpi4py.run.set_abort_status(1)
        raise
