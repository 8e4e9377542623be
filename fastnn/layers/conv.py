"""Convolutions. Weight layouts and "same" padding are those of Keras."""

from abc import abstractmethod
from functools import reduce
from typing import Any

import numpy as np

from fastnn._fusion import Part
from fastnn._geometry import Geometry, as_padding, slide
from fastnn._kernels import thin
from fastnn._kernels.conv import Convolution
from fastnn._kernels.depthwise import Depthwise, Separable
from fastnn._kernels.few_filters import FewFilters, has_few_filters
from fastnn._kernels.planar import Planar, suits_planes
from fastnn._kernels.stencil import Depthwise3x3, Separable3x3
from fastnn._kernels.window import WindowOp
from fastnn._kernels.winograd import Winograd, suits_winograd
from fastnn._options import flag, pair, whole
from fastnn._steps import Place
from fastnn._types import Array, Data, Shape, Size
from fastnn.layers.base import PlainLayer, as_image, filled, glorot_uniform, one_array
from fastnn.layers.window import WindowLayer

Extent = int | tuple[int, int]


class _Filtering(WindowLayer):
    """What the three convolutions share."""

    depth_multiplier = 1

    def __init__(
        self,
        kernel_size: Extent,
        stride: Extent,
        padding: Any,
        dilation: Extent,
        bias: bool,
        **common: Any,
    ) -> None:
        self.kernel_size, self.stride = pair("kernel_size", kernel_size), pair("stride", stride)
        self.padding, self.dilation = as_padding(padding), pair("dilation", dilation)
        self.bias = flag("bias", bias)
        super().__init__(**common)

    @abstractmethod
    def _kernel_shapes(self, channels: int) -> dict[str, Shape]: ...

    @abstractmethod
    def _op_class(self, geometry: Geometry, channels: int) -> type[WindowOp]: ...

    def _geometry(self, image: Shape) -> Geometry:
        size = (image[0], image[1])
        return slide(size, self.kernel_size, self.stride, self.dilation, self.padding)

    def _initial_state(self, insize: Shape) -> dict[str, Array]:
        channels = as_image(insize)[2]
        state = {
            name: glorot_uniform(shape) for name, shape in self._kernel_shapes(channels).items()
        }
        return state | {"bias": filled((self._filters(channels),), 0)} if self.bias else state

    def _make_op(self, geometry: Geometry, image: Shape) -> WindowOp:
        channels, out = image[2] * self.depth_multiplier, (*geometry.out, self._filters(image[2]))
        op_class = self._op_class(geometry, channels)
        return op_class(geometry, channels, out[2], (*image[:2], channels), out)

    def _adapters(self, place: Place) -> list[Part]:
        if self.depth_multiplier == 1:
            return super()._adapters(place)
        repeat = _RepeatChannels(self.depth_multiplier, as_image(self._in_shape))
        return super()._adapters(place) + repeat._parts(place)


class Conv2D(_Filtering):
    """Cross-correlation with `weight` (kernel height, kernel width, in, filters), plus `bias`.

    `kernel_size`, `stride` and `dilation` are an int or (height, width). `padding` is "valid",
    "same", an int, (height, width), or ((top, bottom), (left, right)).
    """

    _mixing_name = "weight"
    _kernel_names = ("weight",)

    def __init__(
        self,
        filters: int,
        kernel_size: Extent,
        stride: Extent = 1,
        padding: Any = "valid",
        dilation: Extent = 1,
        bias: bool = True,
        **common: Any,
    ) -> None:
        self.filters = whole("filters", filters)
        super().__init__(kernel_size, stride, padding, dilation, bias, **common)

    def _filters(self, channels: int) -> int:
        return self.filters

    def _kernel_shapes(self, channels: int) -> dict[str, Shape]:
        return {"weight": (*self.kernel_size, channels, self.filters)}

    def _op_class(self, geometry: Geometry, channels: int) -> type[WindowOp]:
        if has_few_filters(geometry, channels, self.filters):
            return FewFilters
        if suits_planes(geometry, channels, self.filters):
            return Planar
        return Winograd if suits_winograd(geometry) else Convolution


class DepthwiseConv2D(_Filtering):
    """Filters each channel alone, with `weight` (kernel height, kernel width, in, multiplier).

    Output channel `c * depth_multiplier + m` comes from input channel `c`. See also `Conv2D`.
    """

    _spatial_name = "weight"
    _kernel_names = ("weight",)

    def __init__(
        self,
        kernel_size: Extent,
        stride: Extent = 1,
        padding: Any = "valid",
        dilation: Extent = 1,
        depth_multiplier: int = 1,
        bias: bool = True,
        **common: Any,
    ) -> None:
        self.depth_multiplier = whole("depth_multiplier", depth_multiplier)
        super().__init__(kernel_size, stride, padding, dilation, bias, **common)

    def _filters(self, channels: int) -> int:
        return channels * self.depth_multiplier

    def _kernel_shapes(self, channels: int) -> dict[str, Shape]:
        return {"weight": (*self.kernel_size, channels, self.depth_multiplier)}

    def _op_class(self, geometry: Geometry, channels: int) -> type[WindowOp]:
        if thin.has_thin_channels(geometry, channels):
            return thin.ThinDepthwise
        return Depthwise3x3 if _is_stencil(geometry) else Depthwise


class SeparableConv2D(_Filtering):
    """A `DepthwiseConv2D` with weights `depthwise`, then a 1x1 `Conv2D` with weights `pointwise`
    (1, 1, in x multiplier, filters), plus `bias`."""

    _spatial_name, _mixing_name = _kernel_names = ("depthwise", "pointwise")

    def __init__(
        self,
        filters: int,
        kernel_size: Extent,
        stride: Extent = 1,
        padding: Any = "valid",
        dilation: Extent = 1,
        depth_multiplier: int = 1,
        bias: bool = True,
        **common: Any,
    ) -> None:
        self.filters = whole("filters", filters)
        self.depth_multiplier = whole("depth_multiplier", depth_multiplier)
        super().__init__(kernel_size, stride, padding, dilation, bias, **common)

    def _filters(self, channels: int) -> int:
        return self.filters

    def _kernel_shapes(self, channels: int) -> dict[str, Shape]:
        return {
            "depthwise": (*self.kernel_size, channels, self.depth_multiplier),
            "pointwise": (1, 1, channels * self.depth_multiplier, self.filters),
        }

    def _op_class(self, geometry: Geometry, channels: int) -> type[WindowOp]:
        if thin.has_thin_channels(geometry, channels):
            return thin.ThinSeparable
        return Separable3x3 if _is_stencil(geometry) else Separable


def _is_stencil(geometry: Geometry) -> bool:
    """3x3, with stride 1, no dilation, and padding that keeps the size."""
    return geometry == Geometry(geometry.size, geometry.size, (3, 3), padding=((1, 1), (1, 1)))


class _RepeatChannels(PlainLayer):
    """Turns a depth multiplier into plain channels."""

    def __init__(self, times: int, insize: Shape) -> None:
        self.times = times
        super().__init__(insize=insize)

    def _outsize_for(self, insize: Size) -> Size:
        *pixels, channels = one_array(insize)
        return (*pixels, channels * self.times)

    def _forward(self, x: Data) -> tuple[Data, Any]:
        return np.repeat(x, self.times, axis=-1), None

    def _backward(self, saved: Any, err: Data) -> Data:
        return reduce(np.add, (err[..., copy :: self.times] for copy in range(self.times)))
