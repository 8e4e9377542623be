"""Rates that change. A schedule is any function from the step, counted from 0, to a rate."""

import inspect
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from numbers import Real

from fastnn._options import fraction, non_negative, unpacked, whole


def schedule_name(schedule: object) -> str:
    """Tells schedules apart, in any process: by their name and the numbers that they hold."""
    if is_dataclass(schedule):
        return repr(schedule)
    held = list(getattr(schedule, "__dict__", {}).values())
    if isinstance(schedule, partial):
        held, schedule = [*schedule.args, *schedule.keywords.values()], schedule.func
    if inspect.isfunction(schedule):
        held += [*schedule.__code__.co_consts, *(schedule.__defaults__ or ())]
        with suppress(ValueError):  # it uses a variable that is not set yet
            variables = inspect.getclosurevars(schedule)
            held += [
                value for _, value in sorted({**variables.globals, **variables.nonlocals}.items())
            ]
    name = getattr(schedule, "__qualname__", type(schedule).__qualname__)
    return f"{name}({', '.join(str(value) for value in held if isinstance(value, Real))})"


def _glide(start: float, end: float, progress: float) -> float:
    """Half a cosine from `start` to `end`, where it stays."""
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2


@dataclass(frozen=True)
class Cosine:
    """Falls from `lr` to `final` along half a cosine over `steps` steps."""

    lr: float
    steps: int
    final: float = 0.0

    def __post_init__(self) -> None:
        vars(self).update(
            lr=non_negative("lr", self.lr),
            steps=whole("steps", self.steps),
            final=non_negative("final", self.final),
        )

    def __call__(self, step: int) -> float:
        return _glide(self.lr, self.final, step / self.steps)


@dataclass(frozen=True)
class OneCycle:
    """Rises from `lr / 25` to `lr` over the first `warmup` of `steps` steps, then falls to
    `lr / 10000`, both along half a cosine."""

    lr: float
    steps: int
    warmup: float = 0.25

    def __post_init__(self) -> None:
        vars(self).update(
            lr=non_negative("lr", self.lr),
            steps=whole("steps", self.steps),
            warmup=fraction("warmup", self.warmup),
        )

    def __call__(self, step: int) -> float:
        peak = self.warmup * self.steps
        if step < peak:
            return _glide(self.lr / 25, self.lr, step / peak)
        return _glide(self.lr, self.lr / 10000, (step - peak) / (self.steps - peak))


@dataclass(frozen=True)
class Steps:
    """Starts at `lr`, and is multiplied by `factor` at each of the steps in `at`."""

    lr: float
    at: Sequence[int]
    factor: float = 0.1

    def __post_init__(self) -> None:
        if not hasattr(unpacked(self.at), "__iter__"):
            raise TypeError(f"at must be a list of steps; got {self.at!r}")
        vars(self).update(
            lr=non_negative("lr", self.lr),
            at=tuple(whole("each step in at", step, least=0) for step in self.at),
            factor=non_negative("factor", self.factor),
        )

    def __call__(self, step: int) -> float:
        return self.lr * self.factor ** sum(step >= start for start in self.at)
