"""More threads cut the channels into narrower blocks, which must change no bit."""

import numpy as np
import pytest
from reference import random, randomize

import fastnn as nn

LAYERS = {
    "global average": lambda: [nn.GlobalAvgPool2D()],
    "max-pool's gradient": lambda: [nn.DepthwiseConv2D(3), nn.BatchNorm(), nn.MaxPool2D(3, 1)],
}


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
