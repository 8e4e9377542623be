"""Trains the small Xception on all of Fashion-MNIST, with flips and shifts."""

import argparse
import math

import fashion_data

import fastnn as nn
from fastnn.augment import Augmenter

BATCH_SIZE = 128
MEAN, DEVIATION = 0.286, 0.353  # of the training images, on a scale of 0 to 1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="holds Fashion-MNIST's four IDX files")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
if args.epochs < 1:
    parser.error("--epochs must be at least 1")
x, y, x_test, y_test = fashion_data.load(args.folder)

nn.seed(0)
net = nn.XceptionNet(
    input_shape=(28, 28, 1),
    n_classes=10,
    entry_flow=(("conv", 32, False), ("sconv_pool", 64, 64), ("sconv_pool", 128, 128)),
    middle_flow_repeat=4,
    exit_flow=(("sconv_pool", 128, 256), ("sconv", 384)),
    dropout_rate=0.2,
    l2_weight=0,  # Adam's decoupled decay takes its place
)
cost = nn.CategoricalCrossEntropyCost(label_smoothing=0.1)
schedule = nn.OneCycle(8e-3, steps=args.epochs * math.ceil(len(x) / BATCH_SIZE))
optimizer = nn.Adam(schedule, weight_decay=0.08)
shifts = Augmenter(horizontal_flip=True, crop="image", pad=2, preprocess=(MEAN, DEVIATION))
nn.train(
    net,
    cost,
    x,
    y,
    args.epochs,
    BATCH_SIZE,
    optimizer=optimizer,
    augment=shifts,
    metrics="accuracy",
)

scores = nn.evaluate(net, cost, x_test, y_test, metrics="accuracy")
print(f"test accuracy: {scores['accuracy']:.2%}")
