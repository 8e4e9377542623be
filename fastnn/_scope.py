"""Settings that reach a layer from whatever calls it, even through a user's own net."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastnn._sharing import Share
    from fastnn.optim import Optimizer


class Keys:
    """Dropout's keys under `train`: they depend on the step, not on the steps before it."""

    def __init__(self, root: int) -> None:
        self.root = self.last = root

    def start_step(self, step: int) -> None:
        self.last = self.root + (step << 24)

    def draw(self) -> int:
        self.last += 1
        return self.last % 2**64


@dataclass(frozen=True)
class Scope:
    optimizer: Optimizer | None = None  # for layers that have none, nor a container with one
    lr_scale: float = 1.0
    frozen: bool = False  # `forward` runs as in inference
    keys: Keys | None = None
    share: Share | None = None  # the batch is this part of one that ranks share


_scope = ContextVar("fastnn scope", default=Scope())  # noqa: B039 (it is immutable)
current_scope = _scope.get


@contextmanager
def scope(**changes: Any) -> Iterator[None]:
    token = _scope.set(replace(current_scope(), **changes))
    try:
        yield
    finally:
        _scope.reset(token)
