from fastnn._geometry import Geometry
from fastnn._types import Array, Shape

class WindowOp:
    in_shape: Shape
    out_shape: Shape
    def __init__(
        self, geometry: Geometry, channels: int, filters: int, in_shape: Shape, out_shape: Shape
    ) -> None: ...

class Weights:
    def __init__(
        self,
        op: WindowOp,
        spatial: Array | None = None,
        mixing: Array | None = None,
        bias: Array | None = None,
    ) -> None: ...
