from enum import IntEnum
from typing import NamedTuple, overload

from fastnn._types import Array, Doubles

class Kind(IntEnum):
    BINARY = ...
    GAUSSIAN = ...
    RECTIFIED = ...

class Model(NamedTuple):
    panels: Array
    visible_bias: Array
    hidden_bias: Array
    visible: Kind
    hidden: Kind

class Machine:
    def __init__(self, model: Model, capacity: int) -> None: ...
    def load(self, hidden: bool, values: Array) -> None: ...
    def states(self, hidden: bool) -> Array: ...
    @overload
    def update(
        self, hidden: bool, key: int | None = None, scale: float = 1, bias: Array | None = None
    ) -> None: ...
    @overload
    def update(
        self,
        hidden: bool,
        key: int | None = None,
        scale: float = 1,
        bias: Array | None = None,
        *,
        earlier: float,
    ) -> Doubles: ...
