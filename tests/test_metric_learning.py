"""Siamese nets, the distance layers, and the costs of pairs and triplets."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnn as nn
from fastnn import (
    ChopraCost,
    ContrastiveCost,
    CosineDistance,
    ExpCost,
    JaccardDistance,
    L1Distance,
    L2Distance,
    SiameseNet,
    TripletCost,
)
from fastnn.distance import paired
from fastnn.metrics import recall_at_k
from fastnn.sampling import BalancedPairs, ClassBatches
from fastnn.testing import check_cost, check_net

DISTANCES = [L1Distance, L2Distance, CosineDistance, JaccardDistance]
PAIR_COSTS = [ExpCost(0.4), ContrastiveCost(1.5), ChopraCost(2)]
MININGS = ["semi-hard", "hard", "all"]


class Scale:
    """A user's net, which records what it is asked."""

    def __init__(self):
        self.weight, self.batches, self.updates, self.pretrained = np.ones(3), [], 0, []

    def insize(self):
        return (3,)

    outsize = insize

    def forward(self, x):
        self.batches.append(len(x))
        return x * self.weight, x

    def backprop(self, saved, out_err):
        return {"weight": (saved * out_err).sum(0)}, out_err * self.weight

    def gradientupdate(self, grads):
        self.weight, self.updates = self.weight - 0.1 * grads["weight"], self.updates + 1

    def pretrain(self, x):
        self.pretrained.append(x)


def tower(size=5):
    return nn.MultiLayerNet([nn.Dense(8), nn.BatchNorm(), nn.Tanh(), nn.Dense(4)], insize=size)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def blobs(seed, classes=6, each=24):
    """Sorted by class. Two features tell the class, and eight louder ones do not."""
    y = np.repeat(np.arange(classes), each)
    x = normal(len(y), 10, seed=seed) * np.float32([0.1] * 2 + [1] * 8)
    x[:, 0] += np.cos(y)
    x[:, 1] += np.sin(y)
    return x, y


@pytest.mark.parametrize("n", [1, 2, 3])
def test_a_group_is_one_batch_of_the_inner_net(n):
    inner, x, err = tower(), normal(n, 6, 5), normal(n, 6, 4, seed=1)
    net = SiameseNet(inner, n)
    assert (net.insize(), net.outsize()) == ([(5,)] * n, [(4,)] * n)
    assert net[0] is inner and net.n_parameters == inner.n_parameters
    y, saved = net.forward(list(x))
    grads, in_err = net.backprop(saved, list(err))
    want_y, saved = inner.forward(x.reshape(-1, 5))
    want_grads, want_in_err = inner.backprop(saved, err.reshape(-1, 4))
    np.testing.assert_array_equal(np.concatenate(y), want_y)
    np.testing.assert_array_equal(np.concatenate(in_err), want_in_err)
    np.testing.assert_equal(grads, {f"0.{name}": grad for name, grad in want_grads.items()})
    np.testing.assert_allclose(net.compute(list(x[:, 0])), inner.compute(x[:, 0]), atol=1e-6)
    assert net.compute(list(x[:, :0]))[0].shape == (0, 4)


def test_a_users_net_runs_once_and_is_updated_once_a_step():
    inner, x = Scale(), [normal(8, 3), normal(8, 3, seed=1)]
    net = nn.MultiLayerNet([SiameseNet(inner), L2Distance()])
    check_net(net)
    nn.train(net, ContrastiveCost(), x, np.arange(8) % 2, batch_size=4, progress=False)
    assert (inner.batches, inner.updates) == ([8, 8], 2)
    net.pretrain(x)
    np.testing.assert_array_equal(inner.pretrained, [np.concatenate(x)])


def test_siamese_nets_nest():
    pairs = nn.MultiLayerNet([SiameseNet(tower()), L1Distance()])
    check_net(nn.MultiLayerNet([SiameseNet(pairs), nn.Concatenate()]))
    check_net(nn.Residual(SiameseNet(nn.Dense(3)), insize=[(3,), (3,)]))
    check_net(SiameseNet(nn.ParallelNet([tower(), tower(2)])))
    patches = [nn.Patches(3), SiameseNet(nn.Conv2D(2, 2), n=4), nn.Concatenate()]
    check_net(nn.MultiLayerNet(patches, insize=(6, 6, 1)))


def test_copies_are_independent_and_frozen_twins_stay():
    net = nn.MultiLayerNet([SiameseNet(tower()), nn.Concatenate(), nn.Dense(1)])
    x, before = [normal(8, 5), normal(8, 5, seed=1)], net.state()
    twin = pickle.loads(pickle.dumps(net))
    twin.freeze_below(1)
    nn.train(twin, nn.SquareCost(), x, np.ones(8), progress=False)
    np.testing.assert_equal(net.state(), before)
    np.testing.assert_equal(twin[0].state(), net[0].state())
    assert (twin.state()["2.weight"] != before["2.weight"]).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SiameseNet(tower(), n=0), "n must be at least 1"),
        (lambda: SiameseNet(nn.Dense(2), insize=(4,)), "group of n=2"),
        (lambda: SiameseNet(nn.Dense(2), insize=[(4,), (5,)]), "of one size"),
        (lambda: SiameseNet(tower(), insize=[(4,), (4,)]), r"it takes size \(5,\)"),
        (lambda: nn.MultiLayerNet([SiameseNet(tower(), 3), L2Distance()]), "takes a pair"),
        (lambda: L2Distance(insize=[(4,), (5,)]), "takes a pair"),
        (lambda: L2Distance(insize=(4, 4)), "takes a pair"),
        (lambda: JaccardDistance(-1), "offset"),
        (lambda: JaccardDistance(insize=[(1,), (1,)]).compute([[1], [-2]]), "holds -2"),
        (lambda: ExpCost(1), "threshold"),
        (lambda: TripletCost(mining="easy"), "'semi-hard'"),
        (lambda: TripletCost().compute(normal(3, 2), np.eye(3)), "argmax"),
        (lambda: TripletCost().compute(normal(2, 2), [0, np.nan]), "whole numbers"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("layer", DISTANCES)
@pytest.mark.parametrize("size", [(2,), (37,), (3, 4, 2)])
def test_distance_layers(layer, size):
    x, net = list(np.abs(normal(2, 4, *size))), layer(insize=[size, size])
    check_net(net, x)
    flat = [member.reshape(4, -1) for member in x]
    metric = layer.__name__.removesuffix("Distance").lower()
    np.testing.assert_array_equal(net.compute(x), paired(*flat, metric)[:, None])
    assert net.compute([member[:0] for member in x]).shape == (0, 1)


@pytest.mark.parametrize("layer", DISTANCES)
def test_equal_and_zero_vectors_have_no_gradient_and_nan_shows(layer):
    net, x = layer(insize=[(2,), (2,)]), np.float32([[1, 2], [0, 0], [np.nan, 1]])
    y, saved = net.forward([x, x])
    np.testing.assert_array_equal(y.ravel(), [0, 0, np.nan])
    for in_err in net.backprop(saved, np.ones(3))[1]:
        assert not in_err[:2].any() and np.isnan(in_err[2, 0])


def test_worked_distances():
    net = L2Distance(insize=[(2,), (2,)])
    in_err = net.backprop(net.forward([[[1, 2], [0, 0]], [[1, 2], [3, 4]]])[1], [1, 1])[1]
    np.testing.assert_allclose(in_err[0], [[0, 0], [-0.6, -0.8]])
    net = JaccardDistance(2, insize=[(2,), (2,)])
    assert net.compute([[1, 4], [3, 2]]) == pytest.approx(1 - (3 + 2) / (7 + 2))
    check_net(net, list(np.abs(normal(2, 4, 2))))


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (ExpCost(0.4), np.exp([-4 * 0.1 * -0.4, -4 * 0.1 * 0.6, -4 * 1.6 * 0.6])),
        (ContrastiveCost(1.5), [0.125, 0.5, 0]),
        (ChopraCost(2), [0.25, 4 * np.exp(-2.77 / 4), 4 * np.exp(-2.77)]),
    ],
)
def test_pair_costs(cost, expected):
    out, y = np.array([[0.5], [0.5], [2]]), [0, 1, 1]
    np.testing.assert_allclose(cost.compute_each(out, y), expected, rtol=1e-6)
    check_cost(cost, out, y)
    check_cost(cost, out.ravel(), y)
    assert cost.gradient(out, y).dtype == np.float32
    with pytest.raises(ValueError, match="0 for alike and 1 for different; y holds -1"):
        cost.compute(out, [-1, 1, 1])
    with pytest.raises(ValueError, match="BalancedPairs"):
        cost.compute(out, [0, 1, 2])
    with pytest.raises(ValueError, match="End the net with a distance"):
        cost.compute(normal(3, 4), y)


def listed_triplets(x, y, margin, mining):
    """The cost and its gradient, triplet by triplet, in float64."""
    x = x.astype(float)
    d, taken = np.linalg.norm(x[:, None] - x, axis=2), []
    for a in range(len(x)):
        positives = [p for p in np.flatnonzero(y == y[a]) if p != a]
        negatives = list(np.flatnonzero(y != y[a]))
        if mining == "hard" and positives and negatives:
            positives, negatives = [max(positives, key=d[a].item)], [min(negatives, key=d[a].item)]
        for p, n in itertools.product(positives, negatives):
            if d[a, n] < d[a, p] + margin and (mining != "semi-hard" or d[a, p] < d[a, n]):
                taken.append((a, p, n))
    cost, gradient = 0, np.zeros_like(x)
    for a, p, n in taken:
        cost += d[a, p] - d[a, n] + margin
        pull, push = (x[a] - x[p]) / d[a, p], (x[a] - x[n]) / d[a, n]
        gradient[[a, p, n]] += [pull - push, -pull, push]
    return cost / max(len(taken), 1), gradient / max(len(taken), 1)


@given(
    st.integers(1, 36),
    st.sampled_from([1, 2, 15, 16, 65, 130]),
    st.integers(1, 8),
    st.sampled_from(MININGS),
    st.sampled_from([0, 100]),
)
def test_triplets_agree_with_a_listing(samples, size, classes, mining, offset):
    x = normal(samples, size, seed=samples) + offset
    y = np.random.default_rng(size).integers(classes, size=samples) + 2**60
    cost, (want, want_gradient) = TripletCost(0.3, mining), listed_triplets(x, y, 0.3, mining)
    assert cost.compute(x, y) == pytest.approx(want, abs=2e-5)
    np.testing.assert_allclose(cost.gradient(x, y), want_gradient, atol=1e-5)


@pytest.mark.parametrize("mining", MININGS)
def test_triplet_edges(mining):
    cost, x = TripletCost(0.5, mining), normal(3, 2)
    check_cost(cost, normal(12, 2, 2), list("abcabcabcabc"))
    for y in ([0, 1, 2], [0, 0, 0]):
        assert cost.compute(x, y) == 0 and not cost.gradient(x, y).any()
    equal, y = np.ones((4, 2)), [0, 0, 1, 1]
    assert cost.compute(equal, y) == (0 if mining == "semi-hard" else 0.5)
    assert not cost.gradient(equal, y).any()
    assert cost.gradient(equal[:0], []).shape == (0, 2)
    equal[3, 0] = np.nan
    assert np.isnan(cost.compute(equal, y)) and np.isnan(cost.gradient(equal, y)).all()


def test_an_epoch_without_triplets_points_to_the_sampler():
    with pytest.raises(ValueError, match="ClassBatches"):
        nn.train(tower(), TripletCost(), normal(8, 5), np.arange(8), progress=False)


def test_train_takes_the_steps_of_a_written_loop():
    (x, y), cost, net = blobs(0), TripletCost(), tower(10)
    twin = net.copy()
    nn.train(net, cost, x, y, 2, batch_fn=lambda x, y, *_: [(x, y)], progress=False)
    for _ in range(2):
        out, saved = twin.forward(x)
        twin.gradientupdate(twin.backprop(saved, cost.gradient(out, y))[0])
    np.testing.assert_equal(net.state(), twin.state())


@pytest.mark.parametrize("mining", MININGS)
def test_triplets_learn_and_recall_is_over_the_whole_set(mining):
    net, held_out = nn.MultiLayerNet([nn.Dense(4), nn.L2Normalize()], insize=10), blobs(1)
    assert recall_at_k(net.compute(held_out[0]), held_out[1]) < 0.6
    history = nn.train(
        *(net, TripletCost(mining=mining), *blobs(0), 30, 24, ClassBatches(), nn.Adam(0.03)),
        validation=held_out,
        metrics=["recall@1"],
        progress=False,
    )
    assert history["val_recall@1"][-1] == recall_at_k(net.compute(held_out[0]), held_out[1]) > 0.95
    assert history["val_loss"][0] > history["val_loss"][-1]


@pytest.mark.parametrize("cost", PAIR_COSTS)
def test_pairs_learn(cost):
    inner = nn.MultiLayerNet([nn.Dense(4), nn.L2Normalize()], insize=10)
    net = nn.MultiLayerNet([SiameseNet(inner), L2Distance()])
    history = nn.train(
        *(net, cost, *blobs(0), 30, 32, BalancedPairs(), nn.Adam(0.02)),
        validation=blobs(1),
        metrics=["verification"],
        progress=False,
    )
    assert history["val_verification"][0] < 0.75 and history["val_verification"][-1] > 0.93


def test_pretraining_sees_all_the_members_as_one_set():
    x = np.random.default_rng(0).random((3, 20, 6), np.float32)
    inner = nn.MultiLayerNet([nn.Tanh(), nn.RBM(6, 4, nn.ContrastiveDivergence(2, 7))], insize=6)
    net = SiameseNet(inner.copy(), n=3)
    net.pretrain(list(x), seed=1, progress=False)
    inner.pretrain(x.reshape(60, 6), seed=1, progress=False)
    np.testing.assert_equal(net[0].state(), inner.state())


def test_each_member_of_a_drawn_pair_is_augmented_on_its_own():
    seen = []

    class Watch(nn.Flatten):
        def forward(self, x):
            seen.append(x.copy())
            return super().forward(x)

    inner = nn.MultiLayerNet([Watch(), nn.Dense(2)], insize=(6, 6, 1))
    net, y = nn.MultiLayerNet([SiameseNet(inner), L2Distance()]), np.arange(8) // 4
    x = np.tile(np.arange(36, dtype=np.uint8).reshape(6, 6), (8, 1, 1))
    options = {"augment": nn.augment.Augmenter(rotate=40, preprocess="unit"), "progress": False}
    nn.train(net, ContrastiveCost(), x, y, batch_fn=BalancedPairs(), **options)
    assert len(np.unique(seen[0], axis=0)) == 16
    np.testing.assert_allclose(nn.predict(inner, x), inner.compute(x / 255), atol=1e-6)


def test_validation_pairs_may_be_drawn_or_ready_made():
    net, (x, y) = nn.MultiLayerNet([SiameseNet(tower(10)), L2Distance()]), blobs(0)
    pairs, cost = ([x[1:], x[:-1]], y[1:] != y[:-1]), ContrastiveCost()
    for held_out, batch_fn in ((pairs, None), ((x, y), BalancedPairs())):
        options = {"batch_fn": BalancedPairs(), "validation": held_out, "progress": False}
        loss = nn.train(net, cost, x, y, **options)["val_loss"][0]
        assert loss == nn.evaluate(net, cost, *held_out, batch_fn=batch_fn)["loss"]
