"""Trains a Siamese net to tell whether two handwritten digits are the same, on pairs that it picks
itself: each image with another of its class, and with the nearest image of any other class."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fastnn as nn
from fastnn.distance import pairwise
from fastnn.metrics import recall_at_k, verification
from fastnn.sampling import BalancedPairs, ClassBatches

digits = load_digits()
x, x_test, y, y_test = train_test_split(digits.data / 16, digits.target, random_state=0)

nn.seed(0)
tower = nn.MultiLayerNet([nn.Dense(128), nn.ReLU(), nn.Dense(32), nn.L2Normalize()], insize=64)
net = nn.MultiLayerNet([nn.SiameseNet(tower), nn.L2Distance()])


def hard_pairs(x, y, batch_size, rng):
    for images, classes in ClassBatches(per_class=2)(x, y, batch_size // 2, rng):
        distances = pairwise(tower.compute(images))  # with the weights as they are now
        distances[classes[:, None] == classes] = np.inf
        positives, negatives = np.arange(len(images)) ^ 1, distances.argmin(axis=1)
        pairs = np.concatenate([images, images]), images[np.concatenate([positives, negatives])]
        yield pairs, np.repeat([0, 1], len(images))


def random_pairs(x, y):
    """The distances of balanced pairs, and their labels."""
    [(pairs, labels)] = BalancedPairs()(x, y, len(x), np.random.default_rng(0))
    return net.compute(pairs), labels


nn.train(net, nn.ExpCost(0.5), x, y, epochs=30, batch_fn=hard_pairs, display_every=10)

threshold = verification(*random_pairs(x, y)).threshold
result = verification(*random_pairs(x_test, y_test), threshold)
print(f"test pairs told apart, at a threshold of {threshold:.2f}: {result.accuracy:.1%}")
print(f"test recall at 1: {recall_at_k(tower.compute(x_test), y_test):.1%}")
