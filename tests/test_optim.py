"""Which rule a layer gets, clipping, decay and schedules. test_kernels.py has the formulas."""

import dataclasses
import functools

import numpy as np
import pytest
from own_nets import Affine, Wrapper
from reference import assert_close, random, randomize
from states import changed

import fastnn as nn


def rates_of(layers, take_step):
    """How far a gradient of 1 moves each layer's bias."""
    before = [layer.state()["bias"].item() for layer in layers]
    take_step()
    return [b - n.state()["bias"].item() for b, n in zip(before, layers, strict=True)]


def next_rates(layer, steps):
    step = functools.partial(layer.gradientupdate, {"bias": [1]})
    return [rates_of([layer], step)[0] for _ in range(steps)]


class Sum(nn.ErrorCost):
    def compute_each(self, out, y):
        return out.sum(1)

    def gradient(self, out, y):
        return np.ones_like(out) / len(out)


@pytest.mark.parametrize("wrap", [lambda net: net, Wrapper])
def test_a_layers_rule_wins_then_its_containers_then_that_of_train(wrap):
    options = [{"optimizer": nn.SGD(1)}, {}, {"lr_scale": 3}, {}, {"lr_scale": 0}]
    layers = [nn.Dense(1, insize=1, **given) for given in options]
    inner = nn.ParallelNet([wrap(layer) for layer in layers[:3]], optimizer=nn.SGD(0.25))
    towers = nn.ParallelNet([nn.MultiLayerNet([wrap(inner), nn.Add()]), *map(wrap, layers[3:])])
    net, one = nn.MultiLayerNet([towers, nn.Add()]), np.ones((1, 1))

    def step():
        nn.train(net, Sum(), [[one] * 3, one, one], one, optimizer=nn.SGD(2), progress=False)

    assert rates_of(layers, step) == [1, 0.25, 0.75, 2, 0]
    assert net.optimizer is None and layers[3].optimizer is None
    net.optimizer = nn.SGD(4)
    assert rates_of(layers, step) == [1, 0.25, 0.75, 4, 0]


def test_the_default_is_adam():
    assert next_rates(nn.Dense(1, insize=1), 2) == pytest.approx([1e-3, 1e-3], rel=1e-4)


def test_a_shared_rule_keeps_its_moments_with_each_layer():
    rule = nn.SGD(1, momentum=0.5)
    first, second = (nn.Dense(1, insize=1, optimizer=rule) for _ in range(2))
    assert next_rates(first, 3) == next_rates(second, 3) == [1, 1.5, 1.75]
    with pytest.raises(dataclasses.FrozenInstanceError):
        rule.lr = 2
    first.optimizer = nn.SGD(2, momentum=0.5)
    assert next_rates(first, 1) == [3.75]
    first.optimizer = nn.Adam(0.5)
    assert next_rates(first, 1) == pytest.approx([0.5], rel=1e-4)


@pytest.mark.parametrize("rule", [nn.SGD(0.1, l1=0.1), nn.SGD(0.1, l2=0.1), nn.Adam(0.1, 0.1)])
def test_decay_acts_on_kernels_only(rule):
    layers = [nn.SeparableConv2D(2, 1), nn.BatchNorm()]
    net = randomize(nn.MultiLayerNet(layers, (2, 2, 2), optimizer=rule))
    before, (y, saved) = net.state(), net.forward(random(3, 2, 2, 2))
    net.gradientupdate({name: 0 * grad for name, grad in net.backprop(saved, y)[0].items()})
    assert changed(before, net.state()) == {"0.depthwise", "0.pointwise"}


def test_a_layers_l2_is_in_the_loss_and_in_the_step():
    layer = randomize(nn.Dense(2, insize=3, l2=0.25))
    weight, x = layer.state()["weight"], np.zeros((4, 3))
    y, penalty = layer.compute(x), pytest.approx(0.25 * np.square(weight).sum())
    assert nn.evaluate(layer, nn.SquareCost(), x, y)["loss"] == penalty
    history = nn.train(layer, nn.SquareCost(), x, y, optimizer=nn.SGD(0.1, l2=1), progress=False)
    assert history["loss"][0] == penalty
    assert_close(layer.state()["weight"], weight * (1 - 0.1 * (2 * 0.25 + 1)))


@pytest.mark.parametrize(("limit", "scale"), [(1, 0.2), (50, 1)])
def test_clipping_caps_the_joint_length(limit, scale):
    own = Affine(1, 1, rate=1)
    net = nn.MultiLayerNet([nn.Dense(1), own], 1, optimizer=nn.SGD(1, clip_norm=limit))
    net.gradientupdate({"0.bias": [3], "1.bias": np.array([4.0]), "1.weight": np.zeros((1, 1))})
    assert_close([net[0].state()["bias"], own.bias], [[-3 * scale], [-4 * scale]])


def test_schedules():
    cosine = [0.1 + 0.9 * np.cos(np.pi * step / 20) ** 2 for step in range(11)]
    assert [nn.Cosine(1, 10, 0.1)(step) for step in range(13)] == pytest.approx([*cosine, 0.1, 0.1])
    assert [nn.Steps(8, [3, 1], 0.5)(step) for step in range(5)] == [8, 4, 4, 2, 2]
    cycle = [nn.OneCycle(1, 80)(step) for step in (0, 10, 20, 50, 80, 999)]
    assert cycle == pytest.approx([0.04, 0.52, 1, 0.50005, 1e-4, 1e-4])
    assert nn.OneCycle(1, 80, warmup=0)(0) == 1


def test_a_schedule_goes_on_while_it_is_the_same_and_restarts_when_it_changes():
    layer = nn.Dense(1, insize=1, optimizer=nn.SGD(nn.Steps(8, [1, 2, 3], 0.5)))
    assert next_rates(layer, 2) == [8, 4]
    layer.optimizer = nn.SGD(nn.Steps(8, [1, 2, 3], 0.5))
    assert next_rates(layer, 2) == [2, 1]
    layer.optimizer = nn.SGD(nn.Steps(16, [1, 2, 3], 0.5))
    assert next_rates(layer, 2) == [16, 8]


def rising_from(start):
    return lambda step: start + step


def rising(step, start):
    return start + step


@pytest.mark.parametrize(
    "schedules",
    [
        [lambda step: 1 + step, lambda step: 5 + step],
        [lambda step, start=start: start + step for start in (1, 5)],
        [rising_from(1), rising_from(5)],
        [functools.partial(rising, start=start) for start in (1, 5)],
    ],
)
def test_functions_with_other_numbers_are_other_schedules(schedules):
    layer, rates = nn.Dense(1, insize=1), []
    for schedule in (schedules[0], schedules[0], schedules[1]):
        layer.optimizer = nn.SGD(schedule)
        rates += next_rates(layer, 2)
    assert rates == [1, 2, 3, 4, 5, 6]


def test_a_bad_rate_changes_no_layer():
    net = nn.MultiLayerNet([nn.Dense(1), nn.Dense(1, optimizer=nn.SGD(lambda step: np.nan))], 1)
    before = net.state()
    with pytest.raises(ValueError, match="lr at step 0 must be finite"):
        net.gradientupdate({"0.bias": [1], "1.bias": [1]})
    assert not changed(before, net.state())


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: nn.SGD(-1), "lr"),
        (lambda: nn.SGD("0.1"), "lr"),
        (lambda: nn.SGD(nn.Cosine), "lr"),
        (lambda: nn.SGD(0.1, momentum=1), "momentum"),
        (lambda: nn.SGD(0.1, clip_norm=0), "clip_norm"),
        (lambda: nn.Adam(weight_decay=np.inf), "weight_decay"),
        (lambda: nn.Adam(epsilon=0), "epsilon"),
        (lambda: nn.Cosine(1, 0), "steps"),
        (lambda: nn.OneCycle(1, 10, warmup=1), "warmup"),
        (lambda: nn.Steps(1, 5), "at"),
    ],
)
def test_bad_options(build, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        build()
