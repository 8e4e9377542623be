"""Seeded random shapes for every layer."""

import math
import random
from dataclasses import dataclass

import fastnn as nn

CHANNELS = (1, 3, 8, 17, 32, 50, 64, 128, 256, 728)
SIDES = (4, 7, 12, 19, 28, 32, 57, 112, 224, 512)
BATCHES = (1, 2, 5, 16, 33, 64, 256, 1024)
WIDTHS = (1, 3, 17, 100, 256, 728, 1000, 4096)
MOST_FLOPS, MOST_FLOATS = 4e9, 1.7e7  # of a forward pass, so that the sweep takes minutes


@dataclass
class Case:
    kind: str
    options: dict
    insize: tuple
    batch: int

    def layer(self):
        return getattr(nn, self.kind)(**self.options, insize=self.insize)

    def __str__(self):
        options = ", ".join(f"{name}={value}" for name, value in self.options.items())
        return f"{self.kind}({options}) on {self.batch} x {'x'.join(map(str, self.insize))}"


def image(rng):
    side = rng.choice(SIDES)
    return side, side + rng.choice((0, 0, 0, 3)), rng.choice(CHANNELS)


def vector(rng):
    return (rng.choice(WIDTHS),)


def window(rng):
    stride, dilation = rng.choice([(1, 1)] * 4 + [(2, 1), (2, 1), (3, 1), (1, 2), (1, 3), (2, 2)])
    return {
        "kernel_size": rng.choice((1, 2, 3, 3, 3, 4, 5, 6, 7)),
        "stride": stride,
        "dilation": dilation,
        "padding": rng.choice(("same", "valid")),
    }


def filtering(rng):
    return {"filters": rng.choice(CHANNELS), **window(rng)}


def pooling(rng):
    size = rng.choice((2, 2, 3, 3, 4, 5, 7))
    stride = rng.choice((size, 2, 1))
    padding = rng.choice(("same", "valid"))
    if stride == 1 and size % 2 == 0:
        padding = "valid"  # PyTorch's pools cannot pad one side more
    return {"size": size, "stride": stride, "padding": padding}


def no_options(rng):
    return {}


KINDS = {  # the number of cases, their options and their input
    "Dense": (16, lambda rng: {"units": rng.choice(WIDTHS)}, vector),
    "Conv2D": (48, filtering, image),
    "DepthwiseConv2D": (20, window, image),
    "SeparableConv2D": (24, filtering, image),
    "BatchNorm": (12, no_options, image),
    "MaxPool2D": (12, pooling, image),
    "AvgPool2D": (8, pooling, image),
    "GlobalAvgPool2D": (6, no_options, image),
    "ReLU": (4, no_options, image),
    "Sigmoid": (3, no_options, image),
    "Tanh": (3, no_options, image),
    "Dropout": (3, lambda rng: {"rate": 0.3}, image),
    "Softmax": (4, no_options, vector),
    "L2Normalize": (4, no_options, vector),
}


def is_affordable(case):
    try:
        layer = case.layer()
    except ValueError:  # the window is larger than the image
        return False
    floats = case.batch * max(math.prod(case.insize), math.prod(layer.outsize()))
    return floats <= MOST_FLOATS and case.batch * layer._flops() <= MOST_FLOPS


def cases(seed):
    rng = random.Random(seed)
    for kind, (count, options, insize) in KINDS.items():
        while count:
            case = Case(kind, options(rng), insize(rng), rng.choice(BATCHES))
            if is_affordable(case):
                count -= 1
                yield case
