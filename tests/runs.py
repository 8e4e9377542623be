"""Small training runs that between them use all that a step can depend on.

Each function returns the arguments of `train`, made afresh.
"""

from types import SimpleNamespace

import numpy as np
from own_nets import StatefulAffine, Wrapper

import fastnn as nn
from fastnn.augment import Augmenter
from fastnn.metrics import WholeSet
from fastnn.sampling import BalancedPairs, ClassBatches

_rng = np.random.default_rng(0)
IMAGES = _rng.integers(256, size=(23, 10, 10, 3), dtype=np.uint8)
ROWS, CLASSES = _rng.normal(size=(23, 6)), np.arange(23) % 3
EVERYTHING = {"rotate": 15, "noise_probability": 0.5, "color_aug_probability": 0.5, "crop": "image"}


def arguments(net, cost, x, y, **options):
    usual = {"epochs": 3, "batch_size": 7, "optimizer": nn.SGD(0.02, 0.9), "progress": False}
    return {"net": net, "cost": cost, "x": x, "y": y} | usual | options


def tower(outputs, insize=6):
    layers = [nn.Dense(9, bias=False), nn.BatchNorm(), nn.Tanh(), nn.Dropout(0.3)]
    return nn.MultiLayerNet([*layers, nn.Dense(outputs, l2=0.01)], insize)


def classifier():
    return nn.MultiLayerNet([tower(3), nn.Softmax()])


def plain():
    """Its last batch has 2 samples, fewer than 3 ranks."""
    options = {"validation": (ROWS[:5], CLASSES[:5]), "metrics": ["accuracy"]}
    return arguments(classifier(), nn.CategoricalCrossEntropyCost(), ROWS, CLASSES, **options)


def images():
    body = nn.MultiLayerNet([nn.ReLU(), nn.SeparableConv2D(4, 3, padding="same"), nn.BatchNorm()])
    layers = [nn.Conv2D(4, 3, bias=False), nn.BatchNorm(), nn.Residual(body), nn.MaxPool2D(2)]
    layers += [nn.Dropout(0.2), nn.GlobalAvgPool2D(), nn.Dense(3), nn.Softmax()]
    return arguments(
        nn.MultiLayerNet(layers, (8, 8, 3)),
        nn.CategoricalCrossEntropyCost(0.1),
        IMAGES,
        CLASSES,
        optimizer=nn.Adam(nn.OneCycle(0.01, 12), 0.01, epsilon=1e-3, clip_norm=0.5),
        augment=Augmenter((8, 8), True, mixup=0.4, preprocess="inception", **EVERYTHING),
        validation=(IMAGES[:9], CLASSES[:9]),
        metrics=["accuracy"],
        callbacks=[nn.EarlyStopping(patience=5, mode="max")],
    )


def triplets():
    options = {"batch_fn": ClassBatches(2), "batch_size": 8, "metrics": ["recall@1"]}
    return arguments(
        tower(4), nn.TripletCost(1), ROWS, CLASSES, validation=(ROWS, CLASSES), **options
    )


def pairs():
    twin = nn.MultiLayerNet([nn.Flatten(), tower(4, None)], (8, 8, 3))
    return arguments(
        nn.MultiLayerNet([nn.SiameseNet(twin), nn.L2Distance()]),
        nn.ContrastiveCost(),
        IMAGES,
        CLASSES,
        batch_fn=BalancedPairs(),
        augment=Augmenter((8, 8), True, preprocess="unit", **EVERYTHING),
        validation=(IMAGES, CLASSES),
        metrics=["verification"],
    )


def mining():
    """Its batches depend on the weights at the epoch's start, and on those at each step."""
    net, cost = classifier(), nn.CategoricalCrossEntropyCost()

    def hardest(x, y, batch_size, rng):
        order = np.argsort(cost.compute_each(net.compute(x), y))[8:]
        for _ in range(4):
            drawn = rng.choice(order, 9, replace=False)
            rows = drawn[np.argsort(cost.compute_each(net.compute(x[drawn]), y[drawn]))[4:]]
            yield x[rows], y[rows].tolist()

    def jitter(x, y, rng):
        return x + rng.normal(0, 0.1, x.shape), y

    return arguments(net, cost, ROWS, CLASSES, batch_fn=hardest, augment=jitter)


class StatefulWrapper(Wrapper):
    """Keeps its net where only a search finds it."""

    def __init__(self, inner):
        self.parts = SimpleNamespace(by_role={"body": [inner]})

    @property
    def inner(self):
        return self.parts.by_role["body"][0]

    def forward(self, x):
        return self.inner.forward(x.reshape(len(x), -1))  # which fails without samples

    def state(self):
        return self.inner.state()

    def load_state(self, arrays):
        self.inner.load_state(arrays)


class Centred(nn.ErrorCost):
    """Each sample's cost depends on the whole batch."""

    def compute_each(self, out, y):
        return np.square(out - out.mean(0) - y).sum(1)

    def gradient(self, out, y):
        errors = out - out.mean(0) - y
        return 2 * (errors - errors.mean(0)) / len(out)


class Halving(nn.Callback):
    """Changes the net's options as it goes, and remembers a figure of its own."""

    def start(self, net, history):
        self.rate = 0.04
        history.setdefault("rate", [])

    def __call__(self, net, history):
        self.rate /= 2
        net.optimizer, net[1].lr_scale = nn.SGD(self.rate, 0.5), net[1].lr_scale / 2
        net.freeze_below(len(history["loss"]) // 2)
        history["rate"].append(np.float32(self.rate))

    def state(self):
        return {"rate": self.rate}

    def load_state(self, state):
        self.rate = state["rate"]


def own_code():
    """A net, a cost, a metric and a callback of the user's. The last batch has one sample."""

    def spread(out, y):
        return out.std()

    net = nn.MultiLayerNet([StatefulAffine(6, 6, 0.01), nn.Dense(6), StatefulWrapper(tower(2))])
    options = {"batch_size": 11, "metrics": [spread], "callbacks": [Halving()]}
    return arguments(net, Centred(), ROWS, ROWS[:, :2], validation=(ROWS, ROWS[:, 2:4]), **options)


class BothSquares(nn.ErrorCost):
    def compute_each(self, out, y):
        return sum(map(nn.SquareCost().compute_each, out, y))

    def gradient(self, out, y):
        return list(map(nn.SquareCost().gradient, out, y))


def groups():
    """Groups in and out, through nested Siamese nets. A share may have as many rows as members."""
    inner = nn.MultiLayerNet([nn.SiameseNet(tower(3)), nn.Add()])
    twins = nn.MultiLayerNet([nn.SiameseNet(inner), nn.Concatenate()])
    net = nn.ParallelNet([twins, nn.RBM(6, 2, dropout=0.2)])
    x, y = [[[ROWS, -ROWS], [ROWS[::-1], ROWS / 2]], ROWS], [ROWS, ROWS[:, :2]]

    def first_spread(out, y):
        return (out[0] - y[0]).std()

    options = {"batch_size": 5, "metrics": [WholeSet(first_spread)], "epochs": 2}
    return arguments(net, BothSquares(), x, y, validation=(x, y), **options)


def square_batches():
    """A batch's targets are a list of 3 rows of 3."""

    def threes(x, y, batch_size, rng):
        for rows in rng.permutation(12).reshape(4, 3):
            yield x[rows], list(np.eye(3)[y[rows]])

    return plain() | {"net": nn.Perceptron(6, 3, "softmax", 0.2), "batch_fn": threes}


RUNS = [plain, images, triplets, pairs, mining, groups, square_batches, own_code]


def trained(run, start=0, **options):
    """The state and the history that a run ends on, if `seed(start)` comes before it."""
    nn.seed(start)
    given = run() | options
    history = nn.train(**given)
    return given["net"].state(), history
