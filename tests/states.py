"""Steps by hand, and comparisons of states."""

import numpy as np
from reference import random


def batch_of(size, samples, seed=0):
    """Random samples of a size, which may be a group's."""
    if isinstance(size, list):
        return [batch_of(member, samples, seed * 100 + i + 1) for i, member in enumerate(size)]
    return random(samples, *size, seed=seed)


def take_step(net, samples=6, seed=0):
    saved = net.forward(batch_of(net.insize(), samples, seed))[1]
    grads = net.backprop(saved, batch_of(net.outsize(), samples, seed + 1))[0]
    net.gradientupdate(grads)
    return grads


def changed(before, after):
    """The names whose arrays differ in any bit."""
    assert before.keys() == after.keys()
    return {n for n in before if not np.array_equal(before[n], after[n], equal_nan=True)}
