"""Activations, dropout, and scaling to unit length."""

from typing import Any

from fastnn._fusion import Part, Rectify
from fastnn._kernels import elementwise, rowwise
from fastnn._kernels.elementwise import Function, apply
from fastnn._options import Checked, fraction
from fastnn._scope import current_scope
from fastnn._seeding import new_key
from fastnn._steps import Place
from fastnn._types import Data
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
        keys = current_scope().keys
        draw = (self.rate, keys.draw() if keys else new_key(), 0)  # the mask is drawn again later
        return elementwise.dropout(x, *draw), draw

    def _backward(self, saved: Any, err: Data) -> Data:
        return err if saved is None else elementwise.dropout(err, *saved)


ACTIVATIONS: dict[str, type[PlainLayer]] = {
    "relu": ReLU,
    "sigmoid": Sigmoid,
    "tanh": Tanh,
    "softmax": Softmax,
}
