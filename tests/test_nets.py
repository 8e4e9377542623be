"""The contract, the containers, and users' own nets inside them."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from own_nets import Affine, StatefulAffine, Wrapper
from reference import assert_close, assert_matches_reference, random, randomize, run
from states import batch_of, changed, take_step

import fastnn as nn
from fastnn.testing import check_net


def stack(*nets, insize=None, **options):
    return nn.MultiLayerNet(nets, insize, **options)


def convnet():
    block = nn.Residual(stack(nn.ReLU(), nn.SeparableConv2D(4, 3, padding="same"), nn.BatchNorm()))
    layers = [nn.Conv2D(4, 3), nn.BatchNorm(), block, nn.Flatten(), nn.Dense(3)]
    return randomize(stack(*layers, insize=(6, 5, 2)))


def two_towers():
    towers = nn.ParallelNet([nn.Dense(3), stack(nn.Conv2D(2, 2), nn.Tanh(), nn.Flatten())])
    return stack(towers, nn.Concatenate(), nn.Dense(2), insize=[(4,), (3, 3, 1)])


# Sizes and nesting.


def test_sizes_flow_into_nested_containers():
    net = two_towers()
    assert net.insize() == [(4,), (3, 3, 1)]
    assert net[0].outsize() == [(3,), (8,)]
    assert (net[0][1][2].insize(), net[-1].insize(), net.outsize()) == ((2, 2, 2), (11,), (2,))


def test_add_builds_what_the_constructor_does():
    whole = stack(nn.Dense(4, insize=3), nn.ReLU(), nn.Dense(2))
    nn.seed(0)
    grown = nn.MultiLayerNet()
    for layer in (nn.Dense(4, insize=3), nn.ReLU(), nn.Dense(2)):
        grown.add(layer)
        assert grown.compute(random(5, 3)).shape == (5, *layer.outsize())
    assert not changed(whole.state(), grown.state())


def test_a_mismatch_names_both_layers_and_sizes_and_changes_nothing():
    net = stack(nn.Dense(4, insize=3))
    with pytest.raises(ValueError, match=r"Dense\(units=2\).*\(4,\).*Dense\(units=4\).*\(5,\)"):
        net.add(nn.Dense(2, insize=5))
    first = nn.Dense(7)
    with pytest.raises(ValueError, match="takes images"):
        net.add(stack(first, nn.MaxPool2D(2)))
    assert len(net) == 1 and net.outsize() == (4,)
    assert stack(first, insize=9).state()["0.weight"].shape == (9, 7)


def test_a_net_without_a_size_says_so():
    for use in (lambda net: net.compute([1.0]), lambda net: net.state(), lambda net: net.summary()):
        for net in (nn.Dense(2), stack(nn.Dense(2))):
            with pytest.raises(ValueError, match="no input size yet"):
                use(net)


def test_a_container_follows_one_that_grows_inside_it():
    inner = stack(nn.Dense(4, insize=3))
    outer = stack(inner, nn.Dense(2))
    x = random(5, 3)
    outer.compute(x)
    inner.add(nn.Tanh())
    assert_close(outer.compute(x), run(outer, x)[0])
    inner.add(nn.Dense(9))
    with pytest.raises(ValueError, match=r"cannot take size \(9,\)"):
        outer.compute(x)


def test_one_instance_twice_is_refused():
    layer = nn.Dense(3, insize=3)
    net = stack(layer)
    for build in (
        lambda: stack(layer, layer),
        lambda: nn.ParallelNet([layer, stack(layer)]),
        lambda: nn.Residual(layer, layer),
        lambda: net.add(layer),
        lambda: net.add(net),
        lambda: net.add(stack(net)),
    ):
        with pytest.raises(ValueError, match="SiameseNet"):
            build()


def nested(depth):
    net = nn.Dense(2, insize=2)
    for level in range(depth):
        net = nn.Residual(net) if level % 2 else stack(net)
    return net


def test_nesting_works_up_to_its_limit():
    net = nested(100)
    take_step(net)
    for twin in (net.copy(), pickle.loads(pickle.dumps(net))):
        assert not changed(net.state(), twin.state())
    with pytest.raises(ValueError, match="at most 100 deep"):
        stack(net)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: stack(nn.ReLU), "the class ReLU"),
        (lambda: stack(np.tanh), "has no insize"),
        (lambda: nn.MultiLayerNet(nn.ReLU()), "list of nets"),
        (lambda: nn.ParallelNet([]), "at least one"),
        (lambda: nn.ParallelNet([nn.ReLU()], insize=(3,)), "group of 1"),
        (lambda: nn.Residual(nn.Dense(4), insize=3), r"\(4,\).*identity.*\(3,\)"),
        (lambda: stack(nn.Dense(2), insize=[(3,), (3,)]), "Concatenate or Add"),
        (lambda: stack(nn.ReLU(), insize=(3, 0)), "at least 1"),
        (lambda: stack(nn.ReLU(), insize=(None, 3)), "whole number"),
        (lambda: convnet().freeze_below(6), "at most 5"),
    ],
)
def test_bad_containers(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


MAKERS = [lambda: nn.Dense(5), nn.BatchNorm, nn.Tanh, nn.ReLU]
trees = st.recursive(
    st.sampled_from(MAKERS),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.tuples(inner, inner),
    max_leaves=8,
)


def grow(tree):
    if isinstance(tree, list):
        return nn.MultiLayerNet(map(grow, tree))
    return nn.Residual(*map(grow, tree)) if isinstance(tree, tuple) else tree()


@given(trees)
def test_any_nesting_matches_the_reference(tree):
    nn.seed(0)
    assert_matches_reference(stack(grow(tree), insize=5), 16, tolerance=1e-4)


# Groups.


def test_groups_go_through_their_own_nets():
    net, x = two_towers(), batch_of([(4,), (3, 3, 1)], 5)
    joined = np.hstack([net[0][i].compute(x[i]) for i in range(2)])
    assert_close(net.compute(tuple(x)), net[2].compute(joined))
    assert_close(net.compute([x[0][3], x[1][3]]), net.compute(x)[3])
    check_net(net)


def test_groups_nest():
    insize = [[(3,), (1,)], [(2,), (2,)]]
    net = nn.ParallelNet([nn.ParallelNet([nn.Dense(2), nn.Tanh()]), nn.Add()], insize)
    assert net.outsize() == [[(2,), (1,)], (2,)]
    check_net(net)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (random(5, 4), "must be a group"),
        ([random(5, 4)], "group of 2 arrays; got 1"),
        ([random(5, 4), random(6, 3, 3)], r"as many samples each; got \[5, 6\]"),
        ([random(4), random(1, 3, 3, 1)], "one alone"),
        ([random(5, 4), random(5, 3, 4)], r"x\[1\] must have shape"),
    ],
)
def test_bad_groups(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        two_towers().compute(x)


# The contract.


def test_only_gradientupdate_changes_a_net():
    net = convnet()
    before, x = net.state(), random(4, 6, 5, 2)
    y, saved = net.forward(x)
    grads, _ = net.backprop(saved, y)
    net.compute(x)
    assert not changed(before, net.state())
    kept = copy.deepcopy(grads)
    net.gradientupdate(grads)
    assert {"0.weight", "1.mean", "1.gamma", "2.0.2.variance"} <= changed(before, net.state())
    assert not changed(kept, grads)


def test_two_passes_can_be_open_and_each_can_go_back_twice():
    net, err = convnet(), random(4, 3)
    inputs = [random(4, 6, 5, 2, seed=seed) for seed in range(2)]
    alone = [net.backprop(net.forward(x)[1], err) for x in inputs]
    tapes = [net.forward(x)[1] for x in inputs]
    for i in (0, 1, 0):
        grads, in_err = net.backprop(tapes[i], err)
        assert not changed(grads, alone[i][0])
        np.testing.assert_array_equal(in_err, alone[i][1])


def test_bad_calls_change_nothing():
    net = convnet()
    before, saved = net.state(), net.forward(random(4, 6, 5, 2))[1]
    grads = net.backprop(saved, random(4, 3))[0]
    for call, message in [
        (lambda: net.copy().backprop(saved, random(4, 3)), "this same"),
        (lambda: net.backprop(saved, random(5, 3)), "5 samples, but forward had 4"),
        (lambda: net.backprop(saved, random(4, 2)), "out_err must have shape"),
        (lambda: net.gradientupdate(grads | {"9.weight": 1}), "'9.weight'"),
        (lambda: net.gradientupdate(grads | {"4.bias": np.ones(4)}), r"'4.bias'.*\(3,\)"),
        (lambda: net.gradientupdate([grads]), "must be a dict"),
        (lambda: net.load_state({"0.bias": np.ones(4), "0.typo": 1}), "no array '0.typo'"),
        (lambda: net.load_state({"0.bias": np.ones(4), "4.bias": [1]}), r"shape \(3,\)"),
        (lambda: net.load_state({"0.bias": np.ones(4), "4.bias": "abc"}), "real numbers"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert not changed(before, net.state())


# State and copies.


def test_state_is_a_copy_and_loading_takes_effect_at_once():
    net, other, x = convnet(), convnet(), random(3, 6, 5, 2)
    first = net.compute(x)
    for array in net.state().values():
        array[...] = 0
    np.testing.assert_array_equal(net.compute(x), first)
    arrays = other.state()
    net.load_state(arrays)
    arrays["0.weight"][...] = 0
    np.testing.assert_array_equal(net.compute(x), other.compute(x))


def test_a_change_through_a_child_reaches_every_container_that_holds_it():
    net, x = convnet(), random(3, 6, 5, 2)
    trunk = stack(net[0], net[1])
    for change in (lambda: take_step(trunk), lambda: randomize(net[2][0], seed=5)):
        net.compute(x)
        change()
        assert_close(net.compute(x), run(net, x, training=False)[0])


@pytest.mark.parametrize(
    "duplicate", [lambda net: net.copy(), copy.deepcopy, lambda n: pickle.loads(pickle.dumps(n))]
)
def test_copies_are_independent_and_carry_on_alike(duplicate):
    net = stack(convnet(), StatefulAffine(3, 2), nn.Dense(2, optimizer=nn.SGD(0.1, 0.9)))
    net[0].freeze_below(1)
    take_step(net)
    twin, before = duplicate(net), net.state()
    take_step(twin, seed=4)
    assert not changed(before, net.state())
    take_step(net, seed=4)
    assert not changed(twin.state(), net.state())


def test_summary_and_repr():
    net = stack(nn.Conv2D(4, 3, stride=2), nn.BatchNorm(), nn.Flatten(), insize=(7, 7, 2))
    assert net.n_parameters == 3 * 3 * 2 * 4 + 4 + 2 * 4
    rows = [line.split() for line in net.summary().splitlines()]
    assert rows[2] == ["0", "Conv2D", "(3,", "3,", "4)", "76", f"{9 * 72 * 2:,}"]
    assert rows[-1][:2] == ["Total", "84"]
    assert "Conv2D(filters=4, kernel_size=(3, 3), stride=(2, 2))," in repr(net)


def test_shared_weights_count_once_and_their_flops_for_each_member():
    total = nn.SiameseNet(nn.Dense(2, insize=3), 5).summary().splitlines()[-1]
    assert total.split() == ["Total", "8", "60"]


# Freezing.


def test_frozen_layers_keep_their_state_and_run_as_in_inference():
    base = stack(convnet(), nn.Dropout(0.5))
    net = stack(base, nn.Dense(2), nn.BatchNorm(), optimizer=nn.Adam(0.1, weight_decay=0.5))
    net.freeze_below(1)
    before, x = net.state(), random(6, 6, 5, 2)
    assert_close(net.forward(x)[0], run(stack(net[1], net[2]), base.compute(x))[0])
    assert not any(name.startswith("0.") for name in take_step(net))
    assert {name[0] for name in changed(before, net.state())} == {"1", "2"}
    assert net.n_parameters == 3 * 2 + 2 + 4 and "(frozen)" in net.summary()
    net.freeze_below(0)
    take_step(net)
    assert "0.0.0.weight" in changed(before, net.state())


@pytest.mark.parametrize("n", range(6))
def test_gradients_pass_through_frozen_layers(n):
    net, x, err = convnet(), random(5, 6, 5, 2), random(5, 3)
    net.freeze_below(n)
    middle, lower_back = run(stack(*list(net)[:n], insize=(6, 5, 2)), x, training=False)
    expected, upper_back = run(stack(*list(net)[n:], insize=middle.shape[1:]), middle)
    y, saved = net.forward(x)
    assert_close(y, expected)
    assert_close(net.backprop(saved, err)[1], lower_back(upper_back(err)[1])[1])


def test_freezing_reaches_inside_a_users_net():
    inner = stack(nn.Dense(3), nn.BatchNorm(), nn.Dropout(0.5), insize=3)
    net, x = stack(Wrapper(inner), nn.Dense(2)), random(4, 3)
    net.freeze_below(1)
    before = inner.state()
    assert_close(net.forward(x)[0], net[1].compute(inner.compute(x)))
    take_step(net)
    assert not changed(before, inner.state())


# Users' nets.


@pytest.mark.parametrize(
    "around",
    [
        lambda net: stack(nn.Dense(3, insize=2), nn.Tanh(), net, nn.BatchNorm()),
        nn.Residual,
        lambda net: nn.ParallelNet([nn.Tanh(insize=2), net]),
    ],
)
def test_five_methods_are_enough_in_every_container(around):
    own = Affine(3, 3)
    net, before = around(own), own.weight.copy()
    check_net(net)
    take_step(net)
    assert not np.array_equal(own.weight, before)
    net.pretrain(batch_of(net.insize(), 4))
    assert "Affine" in net.summary()


def test_abstract_net_computes_one_sample_or_a_batch():
    net, x = StatefulAffine(3, 2), random(4, 3)
    assert net.compute(x).dtype == np.float32
    assert_close(net.compute(x[1].tolist()), x[1] @ net.weight)
    with pytest.raises(TypeError, match="abstract"):
        nn.AbstractNet()


def test_a_users_state_joins_its_containers():
    net = stack(nn.Dense(3, insize=2), StatefulAffine(3, 2))
    net.state()["1.bias"][:] = 7
    assert not net[1].bias.any()
    net.load_state({"1.bias": [1.0, 2.0]})
    assert net[1].bias.tolist() == [1, 2] and net[1].weight.shape == (3, 2)


def test_a_subclass_is_never_skipped():
    class Leaky(nn.ReLU):
        def compute(self, x):
            return np.where(x > 0, x, 0.1 * x)

        def forward(self, x):
            return self.compute(x), x

        def backprop(self, saved, out_err):
            return {}, np.where(saved > 0, out_err, 0.1 * out_err)

    class Counting(nn.Dense):
        updates = 0

        def gradientupdate(self, grads):
            self.updates += 1
            super().gradientupdate(grads)

    net, x = stack(nn.BatchNorm(), Leaky(), Counting(2), insize=3), random(5, 3)
    assert_close(net.compute(x), net[2].compute(net[1].compute(net[0].compute(x))))
    check_net(net)
    take_step(net)
    assert net[2].updates == 1 and net.n_parameters == 14


def test_a_subclass_may_keep_any_argument():
    class Masked(nn.Dense):
        def __init__(self, mask=None):
            self.mask = mask
            super().__init__(2, insize=2)

    assert repr(Masked(np.ones(2))) == "Masked(mask=array([1., 1.]))"


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("forward", np.ones((6, 2)), r"Affine.forward must return \(y, saved\)"),
        ("forward", (np.ones((6, 3)), None), "Affine.forward's output must have shape"),
        ("forward", (np.ones((5, 2)), None), "5 samples, not 6"),
        ("backprop", ([], np.ones((6, 3))), "dict of name to array"),
        ("backprop", ({}, np.ones((6, 2))), "in_err must have shape"),
    ],
)
def test_a_users_mistakes_are_named(method, result, message):
    own = Affine(3, 2)
    setattr(own, method, lambda *_: result)
    with pytest.raises((TypeError, ValueError), match=message):
        take_step(stack(nn.Dense(3, insize=3), own))


def test_pretraining_goes_bottom_up_on_each_nets_own_input():
    seen = []

    class Recorder(StatefulAffine):
        def pretrain(self, x):
            seen.append(np.array(x[:]))
            self.bias += 1

    net, x = stack(Recorder(3, 4), nn.Tanh(), Recorder(4, 2)), random(5, 3)
    net.pretrain(x)
    assert_close(seen[0], x)
    assert_close(seen[1], np.tanh(x @ net[0].weight + 1))
    net.freeze_below(1)
    net.pretrain(x)
    assert (net[0].bias[0], net[2].bias[0]) == (1, 2)
