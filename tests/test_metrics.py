"""Recall and verification."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnn as nn
from fastnn.metrics import WholeSet, recall_at_k, verification


@given(st.integers(8, 50), st.integers(1, 60), st.booleans())
def test_recall_agrees_with_sorting(samples, k, own):
    rng = np.random.default_rng(samples)
    x, others = rng.integers(3, size=(2, samples, 2))  # with many equal rows
    y, known = rng.integers(7, size=(2, samples))
    others, known, hits = *((x, y) if own else (others, known)), []
    for i in range(samples):
        order = np.argsort(np.square(others - x[i]).sum(1), kind="stable")
        found = known[order[order != i] if own else order]
        if y[i] in found:
            hits.append(y[i] in found[:k])
    gallery = None if own else (others, known)
    assert recall_at_k(x, y, k, gallery=gallery) == pytest.approx(np.mean(hits))


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=30))
def test_no_threshold_beats_the_chosen_one(pairs):
    distances, labels = np.array(pairs).T
    best = max(np.mean((distances > cut) == labels) for cut in range(-1, 10))
    result = verification(distances, labels)
    assert result.accuracy == best == np.mean((distances > result.threshold) == labels)


def test_worked_verification():
    distances, labels = [1, 2, 3, 5, 6], [0, 0, 0, 1, 1]
    assert verification(distances, labels) == (1, 4, 0, 0)
    assert verification(distances, labels, threshold=5) == (0.8, 5, 0.5, 0)
    assert verification(distances, labels, threshold=1) == (0.6, 1, 0, 2 / 3)


def test_whole_set_metrics_see_every_output_when_scoring_and_the_latest_in_training():
    x = np.random.default_rng(0).standard_normal((6000, 2))
    net, y, size = nn.Dense(2, insize=2), x[:, 0] > 0, WholeSet(lambda out, y: len(out), "size")
    cost, metrics = nn.CategoricalCrossEntropyCost(), [size, partial(recall_at_k, k=2)]
    net = nn.MultiLayerNet([net, nn.Softmax()])
    history = nn.train(net, cost, x, y, validation=(x, y), metrics=metrics, progress=False)
    assert history["val_size"] == [6000] and 4096 <= history["size"][0] < 4096 + 64
    assert history["val_recall_at_k"] == [pytest.approx(recall_at_k(net.compute(x), y, 2), 1e-3)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: recall_at_k(np.eye(3), [0, 1, 2]), "another of its class"),
        (lambda: recall_at_k(np.eye(3), [0, 0]), "one class for each of 3"),
        (lambda: recall_at_k([[0], [np.nan]], [0, 0]), "finite"),
        (lambda: verification([1, np.nan], [0, 1]), "finite"),
        (lambda: verification([1, 2], [-1, 1]), "0 for alike"),
        (lambda: nn.evaluate(nn.ReLU(), None, [], [], metrics="recall@0"), "recall@1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
