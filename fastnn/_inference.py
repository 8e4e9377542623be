"""Turns fused steps into a pipeline, which runs them for inference in one call."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from fastnn._geometry import pointwise
from fastnn._kernels import pipeline
from fastnn._kernels.pipeline import Pipeline, Stage
from fastnn._kernels.window import Weights, WindowOp
from fastnn._steps import Identity, Sequence, Skip, Step
from fastnn._types import Array, Data, Shape

_pipelines: WeakKeyDictionary[Pipelined, Pipeline] = WeakKeyDictionary()


def forget_pipelines() -> None:
    """They hold packed weights, so any change of state must call this."""
    if _pipelines:
        _pipelines.clear()


def copying(shape: Shape) -> WindowOp:
    """The operation that only applies what is pending."""
    return WindowOp(pointwise(math.prod(shape[:-1])), shape[-1], shape[-1], shape, shape)


def fits_pipeline(step: Step) -> bool:
    """A step of the simplest kind fits if it can `add_stages` to a `Planner`."""
    if isinstance(step, Skip):
        shortcut = getattr(step.shortcut, "last", None)
        has_shortcut = not isinstance(shortcut, Identity)
        return fits_pipeline(step.body) and (not has_shortcut or fits_pipeline(step.shortcut))
    if isinstance(step, Sequence):
        return all(map(fits_pipeline, step.steps))
    return hasattr(step, "add_stages")


class Planner:
    """Lists stages, and gives each a slot to write that nothing still needs."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.current = pipeline.input_slot
        self.kept: list[int] = []  # slots that a residual has yet to read

    def add_step(self, step: Any) -> None:
        if isinstance(step, Skip):
            self.kept.append(self.current)
            self.add_step(step.shortcut)
            self.current, self.kept[-1] = self.kept[-1], self.current
            self.add_step(step.body)
            self.add_sum(self.kept[-1])
            self.kept.pop()
        elif isinstance(step, Sequence):
            for inner in step.steps:
                self.add_step(inner)
        elif not isinstance(step, Identity):
            step.add_stages(self)

    def add_operation(
        self, op: WindowOp, weights: Weights | None, affine: Array | None, relu: bool
    ) -> None:
        busy = {self.current, *self.kept}
        target = next(slot for slot in count(pipeline.first_free_slot) if slot not in busy)
        stage = Stage(op, weights, self.current, target)
        stage.affine, stage.relu, self.current = affine, relu, target
        self.stages.append(stage)

    def add_pending(self, shape: Shape, affine: Array | None, relu: bool) -> None:
        """Batch norm or a ReLU. If it can, the last stage applies it as it writes."""
        last = self.open_stage()
        if last is None or last.closing_relu or last.closing_affine is not None:
            self.add_operation(copying(shape), None, affine, relu)
        else:
            last.closing_affine, last.closing_relu = affine, relu

    def add_sum(self, addend: int) -> None:
        if self.open_stage() is None:
            self.add_operation(copying(self.stages[-1].op.out_shape), None, None, False)
        self.stages[-1].addend = addend

    def open_stage(self) -> Stage | None:
        """The last stage, if its result is the current one and may still be changed."""
        last = self.stages[-1] if self.stages else None
        if last is None or last.target != self.current or last.target in self.kept:
            return None
        return last if last.addend == pipeline.nowhere else None


class Pipelined:
    """Inference through steps that all fit a pipeline. An addend must follow no other sum."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.steps = list(steps)

    def infer(self, x: Data, addend: Data = None) -> Data:
        return (_pipelines.get(self) or self.plan()).run(x, addend)

    def plan(self) -> Pipeline:
        planner = Planner()
        for step in self.steps:
            planner.add_step(step)
        last = planner.stages[-1]
        if last.addend == pipeline.nowhere:
            last.addend = pipeline.addend_slot
        _pipelines[self] = result = Pipeline(planner.stages)
        return result
