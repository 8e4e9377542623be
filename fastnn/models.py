"""Elementary models: a layer, its dropout and its activation as one net, with the layer's state."""

from typing import Any

from fastnn._fusion import Part
from fastnn._options import Checked, choice, fraction, pair, whole
from fastnn._program import Program
from fastnn._steps import Place
from fastnn._types import Shape, Size
from fastnn.layers.activation import ACTIVATIONS, Dropout, ReLU
from fastnn.layers.conv import Conv2D, Extent
from fastnn.layers.dense import Dense
from fastnn.layers.pool import MaxPool2D
from fastnn.optim import Optimizer


class _DropoutRate(Checked[float]):
    """A model's steps have the rate built in, so a new one needs new steps."""

    def __set__(self, instance: object, value: object) -> None:
        if self.name in vars(instance):
            Program.structure_version += 1
        super().__set__(instance, value)


def _input_dropout(rate: float, shape: Shape, place: Place) -> list[Part]:
    return Dropout(rate, insize=shape)._parts(place) if rate else []


class Perceptron(Dense):
    """`activation(x @ weight + bias)`, with `dropout` on its input.

    `activation` is "sigmoid", "tanh", "relu", "softmax" or "linear".
    """

    dropout = _DropoutRate(fraction)

    def __init__(
        self,
        n_in: int,
        n_out: int,
        activation: str = "sigmoid",
        dropout: float = 0,
        optimizer: Optimizer | None = None,
        *,
        l2: float = 0.0,
        lr_scale: float = 1.0,
    ) -> None:
        self.n_in, self.n_out = whole("n_in", n_in), whole("n_out", n_out)
        self.activation = choice("activation", activation, [*ACTIVATIONS, "linear"])
        self.dropout = dropout
        super().__init__(n_out, insize=n_in, l2=l2, optimizer=optimizer, lr_scale=lr_scale)

    def _parts(self, place: Place) -> list[Part]:
        parts = _input_dropout(self.dropout, self._in_shape, place) + super()._parts(place)
        if self.activation != "linear":
            parts += ACTIVATIONS[self.activation](insize=self._out_shape)._parts(place)
        return parts


class CNN(Conv2D):
    """`dropout` on the input, a "valid" convolution, ReLU, and max-pooling of size `pool`."""

    dropout = _DropoutRate(fraction)

    def __init__(
        self,
        insize: Any,
        filter_size: Extent,
        n_filters: int,
        stride: Extent = 1,
        pool: Extent | None = None,
        bias: bool = True,
        dropout: float = 0,
        optimizer: Optimizer | None = None,
        *,
        l2: float = 0.0,
        lr_scale: float = 1.0,
    ) -> None:
        self.filter_size = pair("filter_size", filter_size)
        self.n_filters = whole("n_filters", n_filters)
        self.pool = None if pool is None else pair("pool", pool)
        self.dropout = dropout
        common = {"insize": insize, "l2": l2, "optimizer": optimizer, "lr_scale": lr_scale}
        super().__init__(n_filters, filter_size, stride, "valid", 1, bias, **common)

    def _outsize_for(self, insize: Size) -> Size:
        maps = super()._outsize_for(insize)
        return maps if self.pool is None else MaxPool2D(self.pool)._outsize_for(maps)

    def _parts(self, place: Place) -> list[Part]:
        maps = super()._outsize_for(self._in_shape)
        parts = _input_dropout(self.dropout, self._in_shape, place) + super()._parts(place)
        parts += ReLU(insize=maps)._parts(place)
        if self.pool is not None:
            parts += MaxPool2D(self.pool, insize=maps)._parts(place)
        return parts
