"""The square cost and the cross-entropies, against their formulas in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, random, softmax

import fastnn as nn
from fastnn.testing import check_cost

shapes = st.tuples(st.integers(1, 9), st.integers(2, 20))
CATEGORICAL, BINARY = nn.CategoricalCrossEntropyCost(), nn.CrossEntropyCost()


def assert_cost(cost, out, y, terms, slopes):
    assert_close(cost.compute_each(out, y), terms.sum(-1))
    assert cost.compute(out, y) == pytest.approx(terms.sum(-1).mean(), rel=1e-5)
    assert_close(cost.gradient(out, y), slopes / len(out))


def trained_on_logits(cost, head, logits, y):
    """The loss under `train`, and the gradient by one sample's logits."""
    net = nn.MultiLayerNet([nn.Dense(len(logits)), head()], 1)
    net[0].load_state({"weight": [logits]})
    history = nn.train(net, cost, [[1]], [y], optimizer=nn.SGD(1), progress=False)
    return history["loss"][0], -net[0].state()["bias"]


@given(shapes)
def test_square(shape):
    out, y = random(*shape).astype(float), random(*shape, seed=1)
    assert_cost(nn.SquareCost(), out, y, (out - y) ** 2, 2 * (out - y))


@given(shapes, st.sampled_from([None, (0.5, 3)]))
def test_binary_cross_entropy(shape, weights):
    p, y = np.random.default_rng(0).uniform(0.05, 0.95, (2, *shape))
    off, on = np.multiply([1 - y, y], np.reshape(weights or (1, 1), (2, 1, 1)))
    terms = -on * np.log(p) - off * np.log(1 - p)
    assert_cost(nn.CrossEntropyCost(weights), p, y, terms, off / (1 - p) - on / p)


@given(shapes, st.sampled_from([0, 0.1]), st.booleans())
def test_categorical_cross_entropy(shape, smoothing, weighted):
    p, labels = softmax(None, random(*shape).astype(float))[0], np.arange(shape[0]) % shape[1]
    weights, hot = np.arange(1, shape[1] + 1) if weighted else None, np.eye(shape[1])[labels]
    cost = nn.CategoricalCrossEntropyCost(smoothing, weights)
    rows = (hot * (1 - smoothing) + smoothing / shape[1]) * (weights if weighted else 1)
    for y in (labels, labels[:, None], labels.astype(float), labels.astype(np.uint8), hot):
        assert_cost(cost, p, y, -rows * np.log(p), -rows / p)


def test_gradients_match_finite_differences():
    p = softmax(None, random(5, 3))[0]
    for cost in (nn.SquareCost(), nn.CrossEntropyCost((1, 2)), nn.CategoricalCrossEntropyCost(0.1)):
        check_cost(cost, p, p[::-1])


@pytest.mark.parametrize(
    ("cost", "head"),
    [
        (nn.CrossEntropyCost((2, 0.5)), nn.Sigmoid),
        (nn.CategoricalCrossEntropyCost(0.2, (1, 2, 3)), nn.Softmax),
    ],
)
def test_training_on_logits_agrees_with_the_cost_on_probabilities(cost, head):
    logits, y, layer = [0.3, -1, 2], [0.2, 0.8, 0], head(insize=3)
    out, saved = layer.forward([logits])
    loss, gradient = trained_on_logits(cost, head, logits, y)
    assert loss == pytest.approx(cost.compute(out, [y]), rel=1e-5)
    assert_close(gradient, layer.backprop(saved, cost.gradient(out, [y]))[1][0])


@pytest.mark.parametrize(
    ("cost", "head", "logits", "y", "loss", "gradient"),
    [
        (CATEGORICAL, nn.Softmax, [0, np.log(3)], [0.5, 0.5], 0.8370, [-0.25, 0.25]),
        (CATEGORICAL, nn.Softmax, [60, -60], 1, 120, [1, -1]),
        (BINARY, nn.Sigmoid, [200, -200], [0, 1], 400, [1, -1]),
    ],
)
def test_exact_values_however_saturated(cost, head, logits, y, loss, gradient):
    actual = trained_on_logits(cost, head, logits, y)
    assert actual[0] == pytest.approx(loss, rel=1e-4)
    assert_close(actual[1], gradient)
    nested = nn.MultiLayerNet([nn.MultiLayerNet([head()])], 2)
    assert nn.evaluate(nested, cost, [logits], [y])["loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("cost", [CATEGORICAL, BINARY])
def test_probabilities_of_0_and_1_stay_finite(cost):
    assert 10 < cost.compute([[1, 0]], [[0, 1]]) < 100
    assert np.isfinite(cost.gradient([[1, 0]], [[0, 1]])).all()
    assert cost.compute([[1, 0]], [[1, 0]]) == 0


def test_a_column_and_a_vector_are_one_thing():
    cost = nn.SquareCost()
    assert cost.compute([[0], [2]], [0, 2]) == cost.compute([0, 2], [[0], [2]]) == 0
    assert cost.gradient([[0], [2]], [0, 1]).tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("cost", "out", "y", "message"),
    [
        (nn.SquareCost(), [[1, 2], [3, 4]], [1, 2], "y must have the output's shape"),
        (nn.SquareCost(), [[1], [3]], 1, "y must have the output's shape"),
        (BINARY, [[1.5]], [1], "Sigmoid"),
        (BINARY, [[0.5]], [-1], "0..1; it holds -1"),
        (CATEGORICAL, [[2, -1]], [0], "Softmax"),
        (CATEGORICAL, [[0.7, 0.7]], [0], "Softmax"),
        (CATEGORICAL, [[0.5, 0.5]], [2], "label 2"),
        (CATEGORICAL, [[0.5, 0.5]], [-1], "label -1"),
        (CATEGORICAL, [[0.5, 0.5]], [0.5], "label 0.5"),
        (CATEGORICAL, [[0.5, 0.5]], [np.nan], "label nan"),
        (CATEGORICAL, [[0.5, 0.5]], [2**32], "label 4294967296"),
        (CATEGORICAL, [[0.5, 0.5]], ["cat"], "real numbers"),
        (CATEGORICAL, [[1.0]], [0], "use CrossEntropyCost"),
        (nn.CategoricalCrossEntropyCost(0, [1, 1, 1]), [[0.5, 0.5]], [0], "3 entries"),
    ],
)
def test_bad_input(cost, out, y, message):
    for method in (cost.compute, cost.compute_each, cost.gradient):
        with pytest.raises((TypeError, ValueError), match=message):
            method(out, y)
