"""Layers that reshape, split and merge."""

import math
from functools import reduce
from typing import Any

import numpy as np

from fastnn._arrays import as_size, pooled_copy
from fastnn._kernels.memory import empty
from fastnn._options import pair
from fastnn._steps import add
from fastnn._types import Data, Shape, Size
from fastnn.layers.base import PlainLayer, as_image, filled, one_array

MOST_PATCHES = 100_000


class _Moving(PlainLayer):
    """Moves values without computing any."""

    def _flops(self) -> int:
        return 0


class Flatten(_Moving):
    """Makes each sample a vector, in C order."""

    def _outsize_for(self, insize: Size) -> Size:
        return (math.prod(one_array(insize)),)

    def _forward(self, x: Data) -> tuple[Data, Any]:
        return x.reshape(len(x), *self._out_shape), None

    def _backward(self, saved: Any, err: Data) -> Data:
        return err.reshape(len(err), *self._in_shape)


class Reshape(Flatten):
    """Gives each sample the shape `size`, in C order."""

    def __init__(self, size: Shape, *, insize: Any = None) -> None:
        self.size = one_array(as_size(size, "size"))
        super().__init__(insize=insize)

    def _outsize_for(self, insize: Size) -> Size:
        if math.prod(one_array(insize)) != math.prod(self.size):
            raise ValueError(f"it takes {math.prod(self.size)} values")
        return self.size


class Patches(_Moving):
    """Cuts an image into a group of patches of `size`, row by row, neighbours sharing `overlap`
    pixels. Pixels at the bottom and right that fill no patch are left out."""

    def __init__(
        self, size: int | tuple[int, int], overlap: int | tuple[int, int] = 0, *, insize: Any = None
    ) -> None:
        self.size, self.overlap = pair("size", size), pair("overlap", overlap, least=0)
        if self.overlap[0] >= self.size[0] or self.overlap[1] >= self.size[1]:
            raise ValueError(f"overlap must be less than the size, {self.size}; got {overlap}")
        super().__init__(insize=insize)

    def _windows(self, insize: Size) -> list[tuple[slice, ...]]:
        (height, width), image = self.size, as_image(insize)
        tops = range(0, image[0] - height + 1, height - self.overlap[0])
        lefts = range(0, image[1] - width + 1, width - self.overlap[1])
        if not 1 <= len(tops) * len(lefts) <= MOST_PATCHES:
            raise ValueError(
                f"that gives {len(tops) * len(lefts)} patches, not 1 to {MOST_PATCHES}"
            )
        return [np.s_[:, top : top + height, left : left + width] for top in tops for left in lefts]

    def _outsize_for(self, insize: Size) -> Size:
        return [(*self.size, *one_array(insize)[2:]) for _ in self._windows(insize)]

    def _forward(self, x: Data) -> tuple[Data, Any]:
        return [pooled_copy(x[window]) for window in self._windows(self._in_shape)], None

    def _backward(self, saved: Any, err: Data) -> Data:
        total = filled((len(err[0]), *self._in_shape), 0)
        for window, patch in zip(self._windows(self._in_shape), err, strict=True):
            total[window] += patch
        return total


def flat_group(size: Size) -> list[Shape]:
    shapes = [member for member in size if isinstance(member, tuple)]
    if len(shapes) != len(size):
        raise ValueError("it takes a group of arrays")
    return shapes


class Concatenate(_Moving):
    """Joins a group's arrays along their last axis."""

    _shares_output = False

    def _outsize_for(self, insize: Size) -> Size:
        shapes = flat_group(insize)
        if any(shape[:-1] != shapes[0][:-1] for shape in shapes):
            raise ValueError("the members may differ only in their last axis")
        return (*shapes[0][:-1], sum(shape[-1] for shape in shapes))

    def _forward(self, x: Data) -> tuple[Data, Any]:
        y = np.concatenate(x, axis=-1, out=empty((len(x[0]), *self._out_shape)))
        return y, [member.shape[-1] for member in x]

    def _backward(self, saved: Any, err: Data) -> Data:
        return [pooled_copy(part) for part in np.split(err, np.cumsum(saved[:-1]), axis=-1)]


class Add(PlainLayer):
    """Sums a group's arrays, which have one size."""

    def _outsize_for(self, insize: Size) -> Size:
        if len(set(shapes := flat_group(insize))) > 1:
            raise ValueError("the members must have one size")
        return shapes[0]

    def _forward(self, x: Data) -> tuple[Data, Any]:
        return reduce(add, x), len(x)

    def _backward(self, saved: Any, err: Data) -> Data:
        return [err] * saved
