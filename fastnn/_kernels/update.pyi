from collections.abc import Iterable

from fastnn._types import AnyArray, Array

class Sweep: ...

def run_together(sweeps: Iterable[Sweep], cycles_per_vector: float = 12) -> None: ...
def sgd(
    weight: Array,
    grad: Array,
    velocity: Array | None,
    scale: float,
    decay: float,
    l1: float,
    rate: float,
    momentum: float,
    nesterov: bool,
) -> Sweep: ...
def adam(
    weight: Array,
    grad: Array,
    first: Array,
    second: Array,
    scale: float,
    decay: float,
    weight_decay: float,
    rate: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
) -> Sweep: ...
def sum_of_squares(arrays: Iterable[AnyArray]) -> float: ...
