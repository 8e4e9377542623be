"""Where a sliding window goes on an image."""

import math
from typing import Any, NamedTuple, TypeAlias

from fastnn._options import choice, pair, unpacked

Pair: TypeAlias = tuple[int, int]
Padding: TypeAlias = str | tuple[Pair, Pair]
LARGEST_PADDED_IMAGE = 2**36  # pixels


class Geometry(NamedTuple):
    """Each field is (down, across)."""

    size: Pair
    out: Pair
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))

    def skips_lines(self) -> bool:
        """If so, a kernel's window holds only the lines of the input that are used."""
        return self.kernel[0] == 1 < self.stride[0]

    def overhang(self) -> float:
        """The padded input's area for each output, counted in steps of the stride."""
        axes = zip(self.out, self.kernel, self.dilation, self.stride, strict=True)
        return math.prod(1 + (taps - 1) * gap // step / out for out, taps, gap, step in axes)


def pointwise(pixels: int) -> Geometry:
    """For an operation that treats every pixel alone."""
    return Geometry((pixels, 1), (pixels, 1))


def as_padding(value: Any) -> Padding:
    """From a name, an int, (down, across), or ((top, bottom), (left, right))."""
    if isinstance(value, str):
        return choice("padding", value, ("valid", "same"))
    value = unpacked(value)
    if not isinstance(value, (tuple, list)):
        value = (value, value)
    if len(value) != 2:
        raise ValueError(f"padding must have an entry for each of two axes; got {value!r}")
    return pair("padding", value[0], least=0), pair("padding", value[1], least=0)


def slide(size: Pair, kernel: Pair, stride: Pair, dilation: Pair, padding: Padding) -> Geometry:
    """As in Keras, "same" gives ceil(size / stride) outputs and pads more after than before."""
    pads, out, padded = [], [], []
    for axis in range(2):
        span = (kernel[axis] - 1) * dilation[axis] + 1
        total = max(span - 1 - (size[axis] - 1) % stride[axis], 0) if padding == "same" else 0
        pads.append((total // 2, total - total // 2) if isinstance(padding, str) else padding[axis])
        padded.append(size[axis] + sum(pads[axis]))
        if padded[axis] < span:
            raise ValueError(
                f"its window spans {span} pixels, but the image's {('height', 'width')[axis]} "
                f"is {padded[axis]}, padding included"
            )
        out.append((padded[axis] - span) // stride[axis] + 1)
    if padded[0] * padded[1] > LARGEST_PADDED_IMAGE:
        raise ValueError(f"its padded image, {padded[0]} x {padded[1]}, has over 2^36 pixels")
    stride = (min(stride[0], padded[0]), min(stride[1], padded[1]))  # a longer one does the same
    return Geometry(size, (out[0], out[1]), kernel, stride, dilation, (pads[0], pads[1]))
