"""Trains a small Xception on a folder of image files, with a subfolder for each class."""

import argparse
import math

import numpy as np

import fastnn as nn
from fastnn import plot
from fastnn.augment import Augmenter
from fastnn.data import ImageFolder

BATCH_SIZE = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="holds cat/1.jpg, dog/2.png and so on")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--size", type=int, default=64, help="the side of the net's input, in pixels")
parser.add_argument("--flip", action="store_true", help="if a mirror image keeps its class")
parser.add_argument("--plot", metavar="FILE", help="saves the confusion matrix there")
args = parser.parse_args()

try:
    images = ImageFolder(args.folder, args.size * 8 // 7)  # leaves room for the crop to move
except (OSError, ValueError) as error:
    parser.error(str(error))
print(images)
order = np.random.default_rng(0).permutation(len(images))
test, train = map(images.subset, np.split(order, [math.ceil(len(order) / 5)]))

nn.seed(0)
net = nn.XceptionNet(
    input_shape=(args.size, args.size, 3),
    n_classes=len(images.classes),
    first_two_conv=(16, 32, args.size > 32),
    maxpool_block=(64, 128),
    middle_flow_repeat=2,
    exit_flow=(128, 256, 384),
    dropout_rate=0.2,
    l2_weight=0,
)
cost = nn.CategoricalCrossEntropyCost(label_smoothing=0.1)
schedule = nn.OneCycle(5e-3, steps=args.epochs * math.ceil(len(train) / BATCH_SIZE))
nn.train(
    net,
    cost,
    train,
    train.labels,
    args.epochs,
    BATCH_SIZE,
    optimizer=nn.Adam(schedule, weight_decay=0.05),
    augment=Augmenter(args.size, args.flip, rotate=10, crop="image", preprocess="inception"),
    metrics="accuracy",
)

out = nn.predict(net, test)  # on centre crops, preprocessed as in training
print(f"test accuracy: {np.mean(out.argmax(axis=1) == test.labels):.2%}")
if args.plot:
    plot.confusion_matrix(out, test.labels, images.classes).savefig(args.plot)
