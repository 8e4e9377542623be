from fastnn._types import Array

class Choices:
    values: Array
    taps: Array

class Operand:
    data: Array
    affine: Array
    relu: bool
    err: Array | None
    def __init__(
        self,
        data: Array | None,
        affine: Array | None = None,
        relu: bool = False,
        err: Array | None = None,
        choices: Choices | None = None,
    ) -> None: ...
    def __len__(self) -> int: ...
