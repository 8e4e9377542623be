"""Finds the runs that would take their steps without an error, and learn nothing."""

import math
from typing import Any

from fastnn._program import Program
from fastnn._snapshot import builtins_in
from fastnn.layers.base import Layer
from fastnn.layers.norm import BatchNorm
from fastnn.optim import Optimizer, Progress
from fastnn.schedules import Cosine, OneCycle


def require_learners(program: Program) -> None:
    if program.updater.shapes and not program.updater.learners:
        raise ValueError("every layer with weights is frozen; thaw some with freeze_below")


def refuse_lone_samples(program: Program) -> None:
    """For a run in which batch norm sees one sample at a time."""
    for member in program.updater.learners:
        layer = member.layer
        if (
            isinstance(layer, BatchNorm)
            and member.place.passes * math.prod(layer._in_shape[:-1]) == 1
        ):
            raise ValueError(
                "BatchNorm of vectors cannot learn from one sample at a time, which is its own "
                "mean: raise batch_size, or freeze the layer"
            )


def ended_schedules(net: Any, optimizer: Optimizer | None) -> list[Progress]:
    """Of the layers whose rate would stay at the last, lowest one of its schedule."""
    nets = builtins_in(net).values()
    lengths = {
        rule._schedule: rule.lr.steps
        for rule in (optimizer, *(inner.optimizer for inner in nets))
        if rule is not None and isinstance(rule.lr, (Cosine, OneCycle))
    }
    return [
        progress
        for progress in (inner._progress for inner in nets if isinstance(inner, Layer))
        if progress.steps - progress.schedule_start >= lengths.get(progress.schedule, math.inf)
    ]


def restart_ended_schedules(net: Any, optimizer: Optimizer | None) -> None:
    for progress in ended_schedules(net, optimizer):
        progress.schedule_start = progress.steps
