from collections.abc import Iterable

from fastnn._types import AnyArray, Array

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
) -> None: ...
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
) -> None: ...
def sum_of_squares(arrays: Iterable[AnyArray]) -> float: ...
