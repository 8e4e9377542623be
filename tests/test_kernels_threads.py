"""More threads cut the channels into narrower blocks, which must change no bit."""

import numpy as np
import pytest
from reference import random, randomize

import fastnn as nn

LAYERS = {
    "global average": lambda: [nn.GlobalAvgPool2D()],
    "max-pool's gradient": lambda: [nn.DepthwiseConv2D(3), nn.BatchNorm(), nn.MaxPool2D(3, 1)],
    "wide max-pool": lambda: [nn.DepthwiseConv2D(2), nn.MaxPool2D(7, 1, "same")],
    "planes": lambda: [nn.Conv2D(3, 1), nn.ReLU(), nn.Conv2D(2, 7, 2), nn.Conv2D(1, 5)],
    "Winograd in parts": lambda: [nn.Conv2D(70, 7), nn.Conv2D(40, 6, 2)],
    "dilated Winograd": lambda: [nn.Conv2D(70, 4, dilation=2), nn.Conv2D(1, 3)],
    "wide dense": lambda: [nn.GlobalAvgPool2D(), nn.Dense(1500), nn.Dense(700), nn.Dense(1)],
}


@pytest.mark.large
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("shape", [(1, 47, 40, 17), (1, 47, 40, 33), (5, 47, 40, 70)])
def test_a_blocks_width_chooses_no_order_of_summing(name, shape):
    net = randomize(nn.MultiLayerNet(LAYERS[name](), shape[1:]))
    x, err = random(*shape), random(shape[0], *net.outsize(), seed=1)
    results = []
    for threads in (1, 2, 5):
        nn.set_num_threads(threads)
        y, saved = net.forward(x)
        results.append((net.compute(x), y, *net.backprop(saved, err)))
        np.testing.assert_equal(results[-1], results[0])
