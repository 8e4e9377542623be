from fastnn._kernels.operand import Choices, Operand
from fastnn._kernels.window import Weights, WindowOp
from fastnn._types import Array, Doubles

def forward(
    op: WindowOp,
    x: Operand,
    weights: Weights | None,
    addend: Array | None = None,
    want_moments: bool = False,
    choices: Choices | None = None,
    affine: Array | None = None,
    relu: bool = False,
) -> tuple[Array, Doubles | None]: ...
def moments_of(x: Array, channels: int) -> Doubles: ...
def backward(
    op: WindowOp,
    x: Operand,
    weights: Weights | None,
    err: Operand,
    addend: Array | None,
    want_input: bool,
    want_weights: bool,
) -> tuple[Array | None, Array, Array, Array, Array]: ...
