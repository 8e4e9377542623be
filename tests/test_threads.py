"""How many threads run, and that neither they nor forks change a result."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from processes import python
from reference import random, randomize
from states import changed
from threadpoolctl import threadpool_limits

import fastnn as nn
from fastnn import _cores
from fastnn._kernels.parallel import has_openmp

needs_openmp = pytest.mark.skipif(not has_openmp, reason="built without OpenMP")
X, LABELS = random(37, 20, 18, 3), np.arange(37) % 5


def xception():
    nn.seed(0)
    flows = {"first_two_conv": (16, 33, False), "maxpool_block": (40,), "exit_flow": (40, 50, 70)}
    return randomize(nn.XceptionNet(X.shape[1:], 5, middle_flow_repeat=1, **flows))


def lenet():
    nn.seed(0)
    features = [nn.Conv2D(20, 5), nn.Tanh(), nn.AvgPool2D(2), nn.DepthwiseConv2D(3), nn.Flatten()]
    return nn.MultiLayerNet(
        [*features, nn.Dense(300), nn.Sigmoid(), nn.Dense(5), nn.Softmax()], X.shape[1:]
    )


@pytest.mark.parametrize("build", [xception, lenet])
def test_results_are_bit_identical_at_any_thread_count(build):
    def trained(threads):
        nn.set_num_threads(threads)
        net, cost, rule = build(), nn.CategoricalCrossEntropyCost(), nn.Adam(clip_norm=0.1)
        history = nn.train(net, cost, X, LABELS, 1, 24, optimizer=rule, progress=False)
        return net.state() | history | {"out": net.compute(np.tile(X, (5, 1, 1, 1)))}

    alone = trained(1)
    for threads in (2, 3, 7):
        assert not changed(alone, trained(threads))


def test_python_threads_share_a_net():
    net, batches = xception(), [X[i : 2 * i + 1] for i in range(16)]
    expected = [net.copy().compute(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(net.compute, batches * 2), expected * 2, strict=True):
            np.testing.assert_array_equal(actual, wanted)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_children_compute_alike_and_draw_apart():
    def in_child():
        results = context.Queue()
        child = context.Process(target=lambda: results.put((net.compute(X), draw())), daemon=True)
        child.start()
        out, drawn = results.get(timeout=600)
        child.join()
        np.testing.assert_array_equal(out, expected)
        return drawn

    def draw():
        return nn.Dense(2, insize=2).state()["weight"].tobytes()

    nn.set_num_threads(2)
    context, net, draws = multiprocessing.get_context("fork"), xception(), []
    for _ in range(2):
        expected = net.compute(X)
        nn.seed(1)
        draws.append([in_child(), in_child(), draw()])
    assert draws[0] == draws[1] and len(set(draws[0])) == 3


def test_releasing_memory_leaves_results_alone():
    net = xception()
    first = net.compute(X)
    nn.release_memory()
    np.testing.assert_array_equal(net.compute(X), first)


@pytest.mark.parametrize(
    ("variables", "affinity", "quota", "threads"),
    [
        ({}, 64, 64, 32),
        ({}, 6, 64, 6),
        ({}, 64, 3, 3),
        ({"OMP_NUM_THREADS": "50,2", "SLURM_CPUS_PER_TASK": "4"}, 6, 64, 50),
        ({"OMP_NUM_THREADS": "many"}, 64, 64, 32),
        ({"OMP_NUM_THREADS": "0"}, 64, 64, 32),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "16"}, 64, 64, 4),
        ({"SLURM_CPUS_ON_NODE": "16", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 64, 64, 4),
        ({"SLURM_CPUS_ON_NODE": "16", "SLURM_STEP_TASKS_PER_NODE": "4"}, 16, 64, 4),
        ({"SLURM_CPUS_ON_NODE": "16", "SLURM_STEP_TASKS_PER_NODE": "4"}, 4, 64, 4),
        ({"MPI_LOCALNRANKS": "4"}, 64, 64, 8),
        ({"MPI_LOCALNRANKS": "4"}, 8, 64, 8),
        ({"MPI_LOCALNRANKS": "4"}, 64, 8, 2),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "100"}, 64, 64, 1),
    ],
)
def test_the_share_of_32_cores_with_two_threads_each(
    monkeypatch, variables, affinity, quota, threads
):
    def cpu_count(only_physical_cores=False):  # as joblib's: a limit wins over the physical count
        usable = min(affinity, quota)
        return 32 if only_physical_cores and usable == 64 else usable

    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(_cores, "_affinity", lambda: affinity)
    monkeypatch.setattr(joblib, "cpu_count", cpu_count)
    assert _cores.default_threads()[0] == threads


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity masks here")
def test_a_real_affinity_mask():
    code = "import os, fastnn; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert python("-c", code + "print(fastnn.get_num_threads())", OMP_NUM_THREADS=None) == "1\n"


@needs_openmp
def test_the_command_tells_the_count_and_its_reason():
    assert python("-m", "fastnn", OMP_NUM_THREADS="3").splitlines() == [
        f"fastnn {nn.__version__}",
        f"target: {nn.cpu_target()}",
        "threads: 3 (OMP_NUM_THREADS)",
    ]


@needs_openmp
def test_threadpoolctl_lowers_the_count_while_it_lasts():
    with threadpool_limits(8):
        nn.set_num_threads(5)
        with threadpool_limits(3):
            assert nn.get_num_threads() == 3
        with threadpool_limits(99):
            assert nn.get_num_threads() == 5
    assert nn.get_num_threads() == 5


@pytest.mark.parametrize("n", [0, -1, 1.5, True, None, 10**6])
def test_bad_counts(n):
    with pytest.raises((TypeError, ValueError), match="n must be"):
        nn.set_num_threads(n)
