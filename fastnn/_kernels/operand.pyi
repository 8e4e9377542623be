from fastnn._types import Array

class Operand:
    data: Array
    affine: Array | None
    relu: bool
    err: Array | None
    def __init__(
        self, data: Array, affine: Array | None = None, relu: bool = False, err: Array | None = None
    ) -> None: ...
