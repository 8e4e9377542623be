"""Fine-tunes a pretrained Xception on a folder of image files, with a subfolder for each class."""

import argparse
import math

import numpy as np

import fastnn as nn
from fastnn.augment import Augmenter
from fastnn.data import ImageFolder
from fastnn.interop import load_keras_xception, load_timm_xception

BATCH_SIZE = 16
EXIT_FLOW, HEAD = 17, 25  # their first layers' positions; see net.summary()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("weights", help="timm's .safetensors file, or a .keras or .h5 file")
parser.add_argument("folder", help="holds cat/1.jpg, dog/2.png and so on")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--size", type=int, default=299, help="the side of the net's input, from 71")
parser.add_argument("--save", metavar="FILE", help="saves the tuned net there")
args = parser.parse_args()

load_xception = load_timm_xception if args.weights.endswith(".safetensors") else load_keras_xception
try:
    pretrained = load_xception(args.weights, input_shape=(args.size, args.size, 3))
    images = ImageFolder(args.folder, args.size * 8 // 7)
except (OSError, ValueError) as error:
    parser.error(str(error))
held_out = np.arange(len(images)) % 5 == 0
train, test = images.subset(~held_out), images.subset(held_out)

nn.seed(0)
head = [nn.Dropout(0.2), nn.Dense(len(images.classes), lr_scale=10), nn.Softmax()]
net = nn.MultiLayerNet([*pretrained[:HEAD], *head])
net.freeze_below(EXIT_FLOW)
cost = nn.CategoricalCrossEntropyCost(label_smoothing=0.1)
rule = nn.Adam(nn.OneCycle(3e-4, steps=args.epochs * math.ceil(len(train) / BATCH_SIZE)))
augment = Augmenter(args.size, crop="image", preprocess="inception")
nn.train(net, cost, train, train.labels, args.epochs, BATCH_SIZE, optimizer=rule, augment=augment)

print(f"test accuracy: {nn.evaluate(net, cost, test, test.labels, 'accuracy')['accuracy']:.2%}")
if args.save:
    nn.save(net, args.save)
