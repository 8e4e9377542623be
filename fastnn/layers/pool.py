"""Pooling."""

import math
from typing import Any, ClassVar

from fastnn._fusion import Part
from fastnn._geometry import Geometry, as_padding, slide
from fastnn._kernels.pool import AveragePool, GlobalAverage, MaxPool
from fastnn._kernels.window import WindowOp
from fastnn._options import pair
from fastnn._steps import Place
from fastnn._types import Shape, Size
from fastnn.layers.base import as_image
from fastnn.layers.conv import Extent
from fastnn.layers.window import WindowLayer


class _Pooling(WindowLayer):
    _op_class: ClassVar[type[WindowOp]]

    def __init__(
        self,
        size: Extent,
        stride: Extent | None = None,
        padding: Any = "valid",
        *,
        insize: Any = None,
    ) -> None:
        self.size, self.padding = pair("size", size), as_padding(padding)
        self.stride = self.size if stride is None else pair("stride", stride)
        if not isinstance(self.padding, str) and any(
            max(pads) >= length for pads, length in zip(self.padding, self.size, strict=True)
        ):
            raise ValueError(f"padding must be less than the size, {self.size}; got {padding}")
        super().__init__(insize=insize)

    def _geometry(self, image: Shape) -> Geometry:
        return slide((image[0], image[1]), self.size, self.stride, (1, 1), self.padding)

    def _make_op(self, geometry: Geometry, image: Shape) -> WindowOp:
        return self._op_class(geometry, image[2], image[2], image, self._out_shape)


class MaxPool2D(_Pooling):
    """The largest value in each window; NaN if it holds one. `stride` defaults to `size`."""

    _op_class = MaxPool

    def _geometry(self, image: Shape) -> Geometry:
        if self.size[0] * image[1] + self.size[1] > 2**24:  # a choice is noted as a float32
            raise ValueError("the rows under one window may hold at most 2**24 pixels")
        return super()._geometry(image)


class AvgPool2D(_Pooling):
    """The mean of each window, not counting padding. `stride` defaults to `size`."""

    _op_class = AveragePool


class GlobalAvgPool2D(WindowLayer):
    """The mean of each channel: (height, width, channels) to (channels,)."""

    def __init__(self, *, insize: Any = None) -> None:
        super().__init__(insize=insize)

    def _outsize_for(self, insize: Size) -> Size:
        return as_image(insize)[2:]

    def _geometry(self, image: Shape) -> Geometry:
        size = (image[0], image[1])
        return Geometry(size, out=(1, 1), kernel=size, stride=size)

    def _make_op(self, geometry: Geometry, image: Shape) -> WindowOp:
        if _is_large(image):
            image = (image[0], 1, image[2])  # what `_RowMeans` leaves
            geometry = self._geometry(image)
        is_tiny = math.prod(image) <= 64  # too small to repay the set-up of a long sum
        op_class = AveragePool if is_tiny else GlobalAverage
        return op_class(geometry, image[2], image[2], image, image[2:])

    def _adapters(self, place: Place) -> list[Part]:
        image = self._image(self._in_shape)
        rows = _RowMeans((1, image[1]), insize=image)._parts(place) if _is_large(image) else []
        return super()._adapters(place) + rows


class _RowMeans(_Pooling):
    """The first half of a large image's global average."""

    _op_class = GlobalAverage


def _is_large(image: Shape) -> bool:
    """Whether its rows are averaged first, so that threads can share one image."""
    return min(image[:2]) >= 32 and image[1] * image[2] >= 4096
