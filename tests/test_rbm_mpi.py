"""Pretraining on several ranks. Each test starts this file as a script under mpiexec."""

import sys

import numpy as np
import pytest
from launching import mpiexec, needs_mpi

import fastnn as nn
from fastnn.contrastive import ContrastiveDivergence
from fastnn.rbm import RBM, GaussianRBM

pytestmark = needs_mpi
X = np.random.default_rng(0).random((23, 20))


def belief_net():
    """The batches of 23 rows give the ranks uneven shares, and at times none."""
    every_option = {"l1": 0.01, "l2": 0.01, "sparsity_target": 0.2, "clip_value": 0.2}
    every_option |= {"visible_dropout": 0.1, "hidden_dropout": 0.2}
    layers = [
        GaussianRBM(20, 70, ContrastiveDivergence(2, 7, 0.01, sample_visible=True)),
        nn.Perceptron(70, 30),
        RBM(30, 18, ContrastiveDivergence(3, 11, 0.1, 2, True, 0.5, **every_option)),
        RBM(18, 5, ContrastiveDivergence(1, 2)),
    ]
    return nn.MultiLayerNet(layers)


def matches_one_process(comm):
    nn.seed(comm.rank)  # only the first rank's weights and draws may count
    net = belief_net()
    errors = net.pretrain(X, comm=comm)
    nn.seed(0)
    alone = belief_net()
    for found, wanted in zip(errors, alone.pretrain(X, progress=False), strict=True):
        assert found == (wanted and pytest.approx(wanted, rel=1e-5))
    for name, array in net.state().items():
        np.testing.assert_allclose(array, alone.state()[name], atol=2e-6)
        np.testing.assert_array_equal(array, comm.bcast(array))

    rbm, bad = RBM(20, 4), X.copy()
    bad[3, 3] = 255
    with pytest.raises((ValueError, RuntimeError), match="GaussianRBM"):
        rbm.pretrain(bad, comm=comm)
    with pytest.raises(ValueError, match="all ranks must have the same"):
        rbm.pretrain(X[comm.rank :], comm=comm)
    with pytest.raises((ValueError, RuntimeError), match="must have shape"):
        rbm.pretrain(X.T if comm.rank == 1 else X, comm=comm)
    with pytest.raises(TypeError, match="comm must be"):
        rbm.pretrain(X, comm=True)


def one_rank_fails_between_batches(comm):
    class Failing(type(comm)):
        def Allreduce(self, *_):
            raise OSError("the network is down")

    RBM(20, 4).pretrain(X, comm=Failing(comm) if comm.rank == 1 else comm)


def launch(ranks, function):
    return mpiexec(ranks, __file__, function.__name__)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_match_one_process_and_only_the_first_prints(ranks):
    result = launch(ranks, matches_one_process)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("epoch") == 2 + 3 + 1


def test_one_failing_rank_ends_the_job():
    result = launch(2, one_rank_fails_between_batches)
    assert result.returncode != 0
    assert "the network is down" in result.stderr


if __name__ == "__main__":
    from mpi4py import MPI

    globals()[sys.argv[1]](MPI.COMM_WORLD)
