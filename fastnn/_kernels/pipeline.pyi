from collections.abc import Iterable

from fastnn._kernels.window import Weights, WindowOp
from fastnn._types import Array

nowhere: int
input_slot: int
addend_slot: int
first_free_slot: int

class Stage:
    op: WindowOp
    affine: Array | None
    closing_affine: Array | None
    relu: bool
    closing_relu: bool
    source: int
    target: int
    addend: int
    def __init__(self, op: WindowOp, weights: Weights | None, source: int, target: int) -> None: ...

class Pipeline:
    def __init__(self, stages: Iterable[Stage]) -> None: ...
    def run(self, x: Array, addend: Array | None = None) -> Array: ...
