"""Likelihoods on binarised Fashion-MNIST, beside scikit-learn. `pytest -s` shows the figures.

FASHION_MNIST names the folder of the IDX files; the default is that of Debian's package. The rates
other than the defaults were chosen on the last 10,000 training images.
"""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from sklearn.neural_network import BernoulliRBM

import fastnn as nn
from fastnn.contrastive import ContrastiveDivergence
from fastnn.data import read_idx
from fastnn.rbm import RBM

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="needs Fashion-MNIST")
HIDDEN, EPOCHS = 64, 5


@cache
def binarised(part):
    return (read_idx(FOLDER / f"{part}-images-idx3-ubyte.gz").reshape(-1, 784) > 127).astype("f")


def ours(seed, hidden=HIDDEN, **options):
    nn.seed(seed)
    rbm = RBM(784, hidden, ContrastiveDivergence(EPOCHS, **options))
    rbm.pretrain(binarised("train"), progress=False)
    return rbm


def theirs(seed, **options):
    peer = BernoulliRBM(HIDDEN, n_iter=EPOCHS, random_state=seed, **options).fit(binarised("train"))
    arrays = peer.components_.T, peer.intercept_visible_, peer.intercept_hidden_
    rbm = RBM(784, HIDDEN)
    rbm.load_state(dict(zip(("weight", "visible_bias", "hidden_bias"), arrays, strict=True)))
    x = binarised("t10k")[:100]
    np.testing.assert_allclose(rbm.compute(x), peer.transform(x), atol=1e-4)
    return rbm


def scores(fit, **options):
    """The mean test log-likelihood for each of five seeds."""
    found = [
        fit(seed, **options).log_likelihood(binarised("t10k"), steps=1000) for seed in range(5)
    ]
    means = np.mean(found, axis=1)
    print(f"{fit.__name__} {options}: {means.mean():.1f} +- {means.std(ddof=1):.1f}", flush=True)
    return means


def assert_no_worse(mine, peers):
    assert mine.mean() >= peers.mean() - peers.std(ddof=1)


def test_with_the_same_settings_and_with_a_schedule():
    peers = scores(theirs, batch_size=100, learning_rate=0.05)
    assert_no_worse(scores(ours, persistent=True), peers)
    falling = nn.Cosine(0.05, EPOCHS * 3000)
    assert scores(ours, batch_size=20, lr=falling, persistent=True).min() > peers.max()


def test_with_each_librarys_defaults():
    assert_no_worse(scores(ours), scores(theirs))


@pytest.mark.parametrize(
    "options", [{}, {"persistent": True}, {"persistent": True, "batch_size": 10, "lr": 0.1}]
)
def test_annealing_finds_the_narrow_modes_of_trained_models(options):
    rbm = ours(0, 16, **options)
    miss = rbm.log_partition(exact=False) - rbm.log_partition()
    print(f"{options}: annealing is off by {miss:.3f}")
    assert abs(miss) < 0.5
