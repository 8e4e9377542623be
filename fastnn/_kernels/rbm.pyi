from collections.abc import Callable

from fastnn._kernels.gibbs import Machine, Model
from fastnn._types import Array, Indices
from fastnn.contrastive import ContrastiveDivergence

class Trainer(Machine):
    steps: int
    def __init__(
        self,
        model: Model,
        options: ContrastiveDivergence,
        key: int,
        batch_size: int,
        share: range,
        add_up: Callable[[Array], None] | None = None,
    ) -> None: ...
    def biases(self) -> tuple[Array, Array]: ...
    def learn(
        self, x: Array, picks: Indices, count: int, rates: Array, bounds: tuple[float, float]
    ) -> float: ...
