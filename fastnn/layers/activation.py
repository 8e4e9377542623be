"""Activations, dropout, and scaling to unit length."""

from typing import Any

import numpy as np

from fastnn._fusion import Part, Rectify
from fastnn._kernels import elementwise, rowwise
from fastnn._kernels.elementwise import Function, apply
from fastnn._options import Checked, fraction
from fastnn._scope import current_scope
from fastnn._seeding import new_key
from fastnn._sharing import Share
from fastnn._steps import Place
from fastnn._types import Array, Data
from fastnn.layers.base import PlainLayer


class _Activation(PlainLayer):
    """It saves its input, and not its output, which the caller may then keep without a copy."""

    _shares_output = False


class ReLU(_Activation):
    """`max(x, 0)`. NaN stays NaN."""

    def _parts(self, place: Place) -> list[Part]:
        return [Rectify(self, place)]

    def _forward(self, x: Data) -> tuple[Data, Any]:
        return apply(Function.RELU, x), x

    def _backward(self, saved: Any, err: Data) -> Data:
        return apply(Function.RELU_GRADIENT, saved, err)


class Sigmoid(_Activation):
    """`1 / (1 + exp(-x))`."""

    def _forward(self, x: Data) -> tuple[Data, Any]:
        return apply(Function.SIGMOID, x), x

    def _backward(self, saved: Any, err: Data) -> Data:
        return apply(Function.SIGMOID_GRADIENT, saved, err)


class Tanh(_Activation):
    """The hyperbolic tangent."""

    def _forward(self, x: Data) -> tuple[Data, Any]:
        return apply(Function.TANH, x), x

    def _backward(self, saved: Any, err: Data) -> Data:
        return apply(Function.TANH_GRADIENT, saved, err)


class Softmax(_Activation):
    """`exp(x) / sum(exp(x))`, along the last axis."""

    def _forward(self, x: Data) -> tuple[Data, Any]:
        return rowwise.softmax(x), x

    def _backward(self, saved: Any, err: Data) -> Data:
        return rowwise.softmax_gradient(saved, err)


class L2Normalize(_Activation):
    """Scales to unit length along the last axis. A zero vector gives 0, and has gradient 0."""

    def _forward(self, x: Data) -> tuple[Data, Any]:
        return rowwise.normalize(x), x

    def _backward(self, saved: Any, err: Data) -> Data:
        return rowwise.normalize_gradient(saved, err)


class Dropout(PlainLayer):
    """In training, zeroes each value with probability `rate` and divides the others by `1 - rate`.

    In inference it does nothing.
    """

    rate = Checked(fraction)

    def __init__(self, rate: float, *, insize: Any = None) -> None:
        self.rate = rate
        super().__init__(insize=insize)

    def _parts(self, place: Place) -> list[Part]:
        return [] if place.frozen else super()._parts(place)

    def _flops(self) -> int:
        return 0

    def _infer(self, x: Data) -> Data:
        return x

    def _forward(self, x: Data) -> tuple[Data, Any]:
        if not self.rate:
            return x, None
        scope = current_scope()
        key = scope.keys.draw() if scope.keys else new_key()
        draw = (self.rate, key, _stream_starts(x, scope.share))  # the mask is drawn again later
        return _dropped(x, *draw), draw

    def _backward(self, saved: Any, err: Data) -> Data:
        return err if saved is None else _dropped(err, *saved)


def _stream_starts(x: Array, share: Share | None) -> list[int]:
    """Where `x` lies in the batch that one process would have here. Within a Siamese net it holds
    the share of each member, end to end, and each of those runs has its own start."""
    if share is None:
        return [0]
    runs = len(x) // share.samples if len(x) % share.samples == 0 else 1
    width = -(-x.size // (runs * share.samples or 1))
    return [(run * share.total + share.rows.start) * width for run in range(runs)]


def _dropped(x: Array, rate: float, key: int, starts: list[int]) -> Array:
    if len(starts) < 2:
        return elementwise.dropout(x, rate, key, sum(starts))
    runs = zip(np.split(x, len(starts)), starts, strict=True)
    return np.concatenate([elementwise.dropout(run, rate, key, start) for run, start in runs])


ACTIVATIONS: dict[str, type[PlainLayer]] = {
    "relu": ReLU,
    "sigmoid": Sigmoid,
    "tanh": Tanh,
    "softmax": Softmax,
}
