"""`fastnn.testing` passes right gradients and catches wrong ones."""

import numpy as np
import pytest
from own_nets import Affine, StatefulAffine, Wrapper
from reference import random
from states import changed

import fastnn as nn
from fastnn.testing import check_cost, check_net

MISTAKES = {
    "wrong sign": np.negative,
    "mean for sum": lambda grad: grad / 4,
    "a tenth too large": lambda grad: 1.1 * grad,
    "zero": np.zeros_like,
    "reversed": np.flip,
    "not finite": lambda grad: grad * np.nan,
}


@pytest.mark.parametrize("kind", [Affine, StatefulAffine])
def test_a_right_net_passes_and_is_left_alone(kind):
    net = kind(3, 3)
    before = {"weight": net.weight.copy(), "bias": net.bias.copy()}
    check_net(net)
    check_net(net, random(2, 3), seed=5)
    assert not changed(before, {"weight": net.weight, "bias": net.bias})


def test_weights_that_cannot_be_found_do_not_pass():
    with pytest.raises(AssertionError, match="give it state and load_state"):
        check_net(Wrapper(nn.Dense(3, insize=3)))


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("where", ["weight", "bias", "in_err"])
@pytest.mark.parametrize("kind", [Affine, StatefulAffine])
def test_a_wrong_gradient_is_caught_and_named(kind, where, mistake):
    class Wrong(kind):
        def backprop(self, saved, out_err):
            grads, in_err = super().backprop(saved, out_err)
            grads["in_err"] = in_err
            grads[where] = MISTAKES[mistake](grads[where])
            return grads, grads.pop("in_err")

    for net in (Wrong(3, 3), nn.MultiLayerNet([nn.Dense(3), Wrong(3, 3), nn.Tanh()], 2)):
        with pytest.raises(AssertionError, match=where):
            check_net(net)


def test_a_backprop_that_changes_the_net_is_caught():
    class Eager(Affine):
        def backprop(self, saved, out_err):
            self.bias += 1
            return super().backprop(saved, out_err)

    with pytest.raises(AssertionError, match="only gradientupdate"):
        check_net(Eager(3, 2))


class Absolute(nn.ErrorCost):
    def compute_each(self, out, y):
        return np.abs(out - y).sum(1)

    def gradient(self, out, y):
        return np.sign(out - y) / len(out)


@pytest.mark.parametrize("mistake", [*MISTAKES.values(), np.ravel])
def test_a_wrong_cost_gradient_is_caught(mistake):
    cost, out, y = Absolute(), random(4, 3), random(4, 3, seed=1)
    check_cost(cost, out, y)
    cost.gradient = lambda out, y: mistake(Absolute().gradient(out, y))
    with pytest.raises(AssertionError, match=r"Absolute\.gradient"):
        check_cost(cost, out, y)


@pytest.mark.parametrize("method", ["compute", "compute_each"])
def test_a_cost_that_sums_over_samples_is_caught(method):
    cost = Absolute()
    setattr(cost, method, lambda out, y: np.abs(out - y).sum())
    with pytest.raises(AssertionError, match=rf"Absolute\.{method} "):
        check_cost(cost, random(4, 3), random(4, 3, seed=1))
