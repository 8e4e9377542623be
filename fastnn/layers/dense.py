"""The fully connected layer."""

from typing import Any

from fastnn._geometry import Geometry, pointwise
from fastnn._kernels.conv import Convolution
from fastnn._kernels.few_filters import FewFilters, has_few_filters
from fastnn._kernels.window import WindowOp
from fastnn._options import flag, whole
from fastnn._types import Array, Shape, Size
from fastnn.layers.base import filled, glorot_uniform, one_array
from fastnn.layers.window import WindowLayer


class Dense(WindowLayer):
    """`x @ weight + bias`, with `weight` (in, units).

    Like every layer with weights, it also takes `insize`, `l2`, `optimizer` and `lr_scale`.
    """

    _mixing_name = "weight"
    _kernel_names = ("weight",)

    def __init__(self, units: int, bias: bool = True, **common: Any) -> None:
        self.units, self.bias = whole("units", units), flag("bias", bias)
        super().__init__(**common)

    def _image(self, insize: Size) -> Shape:
        if len(shape := one_array(insize)) != 1:
            raise ValueError("it takes vectors; put a Flatten or GlobalAvgPool2D before it")
        return shape

    def _geometry(self, image: Shape) -> Geometry:
        return pointwise(1)

    def _outsize_for(self, insize: Size) -> Size:
        self._image(insize)
        return (self.units,)

    def _initial_state(self, insize: Shape) -> dict[str, Array]:
        state = {"weight": glorot_uniform((insize[0], self.units))}
        return state | {"bias": filled((self.units,), 0)} if self.bias else state

    def _make_op(self, geometry: Geometry, image: Shape) -> WindowOp:
        kind = FewFilters if has_few_filters(geometry, image[0], self.units) else Convolution
        return kind(geometry, image[0], self.units, image, (self.units,))
