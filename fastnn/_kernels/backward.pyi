from fastnn._kernels.operand import Operand
from fastnn._kernels.window import Weights, WindowOp
from fastnn._types import Array

def backward(
    op: WindowOp,
    x: Operand,
    weights: Weights | None,
    err: Operand,
    addend: Array | None,
    want_input: bool,
    want_weights: bool,
) -> tuple[Array | None, Array, Array, Array, Array]: ...
