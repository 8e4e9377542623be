from fastnn._kernels.operand import Choices
from fastnn._kernels.window import WindowOp

class MaxPool(WindowOp):
    def choices(self, samples: int) -> Choices: ...

class AveragePool(WindowOp): ...
