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
) -> tuple[Array, Doubles | None]: ...
def moments_of(x: Array, channels: int) -> Doubles: ...
