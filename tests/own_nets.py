"""Nets as users write them."""

import numpy as np

import fastnn as nn


class Affine:
    """Only the five methods of the contract, and no base class."""

    def __init__(self, n_in, n_out, rate=0.1):
        self.weight = np.random.default_rng(n_in).normal(0, n_in**-0.5, (n_in, n_out))
        self.bias, self.rate = np.zeros(n_out), rate

    def insize(self):
        return self.weight.shape[:1]

    def outsize(self):
        return self.bias.shape

    def forward(self, x):
        return x @ self.weight + self.bias, x

    def backprop(self, saved, out_err):
        return {"weight": saved.T @ out_err, "bias": out_err.sum(0)}, out_err @ self.weight.T

    def gradientupdate(self, grads):
        self.weight -= self.rate * grads["weight"]
        self.bias -= self.rate * grads["bias"]


class StatefulAffine(Affine, nn.AbstractNet):
    def state(self):
        return {"weight": self.weight, "bias": self.bias}

    def load_state(self, arrays):
        self.weight, self.bias = arrays["weight"], arrays["bias"]


class Wrapper(nn.AbstractNet):
    """Hides a net from its container."""

    def __init__(self, inner):
        self.inner = inner

    def insize(self):
        return self.inner.insize()

    def outsize(self):
        return self.inner.outsize()

    def forward(self, x):
        return self.inner.forward(x)

    def backprop(self, saved, out_err):
        return self.inner.backprop(saved, out_err)

    def gradientupdate(self, grads):
        self.inner.gradientupdate(grads)
