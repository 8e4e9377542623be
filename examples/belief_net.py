"""A 784-500-500-2000 deep belief net on Fashion-MNIST: pretrained without labels, then fine-tuned.

python examples/belief_net.py FOLDER, where FOLDER holds the four IDX files. It draws the filters
and samples, and reports what pretraining gains when few images have labels.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import fashion_data
import numpy as np

import fastnn as nn
from fastnn.plot import filters, image_grid

WIDTHS = (784, 500, 500, 2000)
BATCH, FEW = 100, 1000
COST = nn.CategoricalCrossEntropyCost()


def belief_net(samples, epochs):
    """The top RBM draws the samples, so its chains persist: that gives a far better density."""
    steps = epochs * samples // BATCH
    lower = nn.ContrastiveDivergence(epochs, BATCH, 0.02, momentum=0.9, l2=1e-4)
    top = nn.ContrastiveDivergence(epochs, BATCH, nn.Cosine(0.05, steps), persistent=True, l2=1e-4)
    plans = zip(pairwise(WIDTHS), (lower, lower, top), strict=True)
    rbms = [nn.RBM(*widths, plan, dropout=0.1) for widths, plan in plans]
    return nn.MultiLayerNet([*rbms, nn.Dense(10), nn.Softmax()])


def relu_net():
    layers = [nn.Perceptron(*widths, "relu", dropout=0.1) for widths in pairwise(WIDTHS)]
    return nn.MultiLayerNet([*layers, nn.Dense(10), nn.Softmax()])


def dream(net, n):
    """Gibbs sampling in the top RBM, then means all the way down."""
    h = net[2].sample(n, steps=1000, means=True)
    return net[0].decode(net[1].decode(h)).reshape(n, 28, 28)


def fine_tuned_accuracy(net, x, y, scored, epochs, progress=False):
    net, rule = net.copy(), nn.Adam(nn.OneCycle(2e-3, epochs * len(x) // BATCH))
    nn.train(net, COST, x, y, epochs, BATCH, optimizer=rule, progress=progress)
    return nn.evaluate(net, COST, *scored, "accuracy", batch_size=1000)["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the pictures")
    parser.add_argument("--epochs", type=int, default=12, help="for each RBM, and to fine-tune")
    parser.add_argument("--hold-out", action="store_true", help="score on 10,000 training images")
    options = parser.parse_args()
    x, y, x_test, y_test = fashion_data.load(options.folder)
    x, x_test = (images.reshape(-1, 784) / np.float32(255) for images in (x, x_test))
    if options.hold_out:
        x, y, x_test, y_test = x[:-10_000], y[:-10_000], x[-10_000:], y[-10_000:]
    test = x_test, y_test
    options.out.mkdir(parents=True, exist_ok=True)

    nn.seed(0)
    net = belief_net(len(x), options.epochs)
    net.pretrain(x)
    filters(net[0], n=60, columns=12).savefig(options.out / "rbm_filters.png", dpi=60)
    image_grid(dream(net, 60), columns=12).savefig(options.out / "belief_samples.png", dpi=60)

    accuracy = fine_tuned_accuracy(net, x, y, test, options.epochs, progress=True)
    print(f"All {len(x):,} labels, pretrained: {accuracy:.2%}", flush=True)
    starts = {
        "pretrained": lambda: net,
        "random weights": lambda: belief_net(len(x), options.epochs),
        "random weights and ReLU": relu_net,
    }
    subsets = np.split(np.arange(3 * FEW), 3)
    for name, start in starts.items():
        scores = [fine_tuned_accuracy(start(), x[few], y[few], test, 50) for few in subsets]
        each = ", ".join(f"{score:.2%}" for score in scores)
        print(f"{FEW:,} labels, {name}: {np.mean(scores):.2%} ({each})", flush=True)


if __name__ == "__main__":
    main()
