"""Layers that take a pair of arrays to the distance between them, of size (1,)."""

from typing import Any, ClassVar

from fastnn._kernels import measure
from fastnn._options import non_negative
from fastnn._types import Data, Size
from fastnn.layers.base import PlainLayer


class _Distance(PlainLayer):
    """Each sample counts as one vector, whatever its shape."""

    _metric: ClassVar[str]
    _shares_output = False
    offset = 0.0

    def _outsize_for(self, insize: Size) -> Size:
        if not isinstance(insize[0], tuple) or insize != [insize[0]] * 2:
            raise ValueError("it takes a pair of arrays of one size, as SiameseNet gives")
        return (1,)

    def _forward(self, x: Data) -> tuple[Data, Any]:
        a, b = x
        return measure.distances(self._metric, a, b, self.offset).reshape(len(a), 1), (a, b)

    def _backward(self, saved: Any, err: Data) -> Data:
        a, b = saved
        return measure.gradients(self._metric, a, b, err, self.offset)


class L1Distance(_Distance):
    """`sum(abs(a - b))`. Where two values are equal, their gradient is 0."""

    _metric = "l1"


class L2Distance(_Distance):
    """`sqrt(sum((a - b)**2))`. Equal vectors have a gradient of 0."""

    _metric = "l2"


class CosineDistance(_Distance):
    """`1 - cos(a, b)`, in 0..2. A zero vector is at 0 from another and at 1 from all else, with a
    gradient of 0."""

    _metric = "cosine"


class JaccardDistance(_Distance):
    """`1 - (sum(min(a, b)) + offset) / (sum(max(a, b)) + offset)`, in 0..1, for values >= 0.

    Two zero vectors are at 0. An `offset` keeps the gradient bounded near them.
    """

    _metric = "jaccard"

    def __init__(self, offset: float = 0, *, insize: Any = None) -> None:
        self.offset = non_negative("offset", offset)
        super().__init__(insize=insize)
