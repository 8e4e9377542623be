"""Runs neighbouring layers as one chain, in which batch norm and ReLU never write a tensor.

A link of the chain is [BatchNorm] [ReLU] window layer. The window layer's kernel applies the first
two as it reads its input, and gathers the moments for the next link as it writes its output. Going
back, it undoes the ReLU and gathers batch norm's sums, and the link below applies the rest of batch
norm's gradient as it reads.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from fastnn._inference import Pipelined, Planner, copying, fits_pipeline
from fastnn._kernels.backward import backward
from fastnn._kernels.forward import forward
from fastnn._kernels.operand import Choices, Operand
from fastnn._kernels.pool import MaxPool
from fastnn._steps import Place, Plain, Sequence, Step
from fastnn._types import Array, Data, Doubles, Grads

if TYPE_CHECKING:
    from fastnn.layers.norm import BatchNorm
    from fastnn.layers.window import WindowLayer


class Rectify(Plain):
    """A ReLU, which can join the link that follows it."""

    def add_stages(self, planner: Planner) -> None:
        planner.add_pending(self.layer._in_shape, None, True)


@dataclass
class Normalize:
    layer: BatchNorm
    place: Place


@dataclass
class Slide:
    layer: WindowLayer
    place: Place


Part = Step | Normalize | Slide  # what layers hand to `fuse`


class Taped(NamedTuple):
    """What a link keeps for the way back."""

    x: Array | None  # the input, unless nothing needs it
    operand: Operand  # what the gradient passes through; of a max-pool, only the inputs it chose
    moments: Doubles | None
    choices: Choices | None


class Link:
    norm: BatchNorm | None
    layer: WindowLayer | None

    def __init__(self, norm: Normalize | None, relu: bool, slide: Slide | None) -> None:
        self.relu = relu
        self.norm, self.norm_prefix = (norm.layer, norm.place.prefix) if norm else (None, "")
        self.layer, self.prefix = (slide.layer, slide.place.prefix) if slide else (None, "")
        if slide:
            self.op = slide.layer._op
        elif norm:  # with no window layer to ride on, it needs a pass of its own
            self.op = copying(norm.layer._in_shape)
        self.pool = self.op if isinstance(self.op, MaxPool) else None
        self.op_back = copying(self.op.out_shape) if self.pool else self.op
        self.learns = bool(norm or (slide and slide.layer._state))

    def forward(
        self, x: Array, moments: Doubles | None, frozen: bool, addend: Data, want_moments: bool
    ) -> tuple[Array, Doubles | None, Taped]:
        """`moments` are those of `x`, if the link below has gathered them."""
        affine = None
        if self.norm is not None:
            moments, affine = self.norm._normalize(x, moments, frozen)
        operand = Operand(x, affine, self.relu)
        weights = None if self.layer is None else self.layer._weights
        pending = affine is not None or self.relu
        choices = None if self.pool is None else self.pool.choices(len(x), pending)
        y, gathered = forward(self.op, operand, weights, addend, want_moments, choices)
        if choices is not None:  # with nothing pending, the way back reads no values: any will do
            operand = Operand(choices.values if pending else choices.taps, affine, self.relu)
        return y, gathered, Taped(None if affine is None else x, operand, moments, choices)

    def backward(
        self, taped: Taped, err: Operand, grads: Grads | None, want_input: bool, addend: Data
    ) -> Operand | None:
        """The gradient by the input, still to be computed if it passes batch norm or a max-pool."""
        x, operand, moments, choices = taped
        norm, layer, learns = self.norm, self.layer, grads is not None
        weights = None if layer is None else layer._weights
        in_err, spatial, mixing, bias, sums = backward(
            self.op_back, operand, weights, err, addend, want_input or norm is not None, learns
        )
        if layer is not None and grads is not None:
            layer._name_gradients(grads, self.prefix, spatial, mixing, bias)
        if norm is not None and moments is not None:
            affine = norm._backward(moments, operand.affine, sums, grads, self.norm_prefix)
            return Operand(x, affine, False, in_err, choices)
        if in_err is None:
            return None
        return Operand(in_err) if choices is None else Operand(None, None, False, in_err, choices)


class Chain(Step):
    shares_output = False

    def __init__(self, links: list[Link], frozen: bool) -> None:
        self.links, self.frozen = links, frozen
        self.learns = not frozen and any(link.learns for link in links)
        self.next_has_norm = [not frozen and link.norm is not None for link in links[1:]] + [False]
        pending = links[0].norm or links[0].pool  # on the input's gradient
        self.settling = copying(links[0].op.in_shape) if pending else None
        self.pipelined = Pipelined([self])

    def add_stages(self, planner: Planner) -> None:
        for link in self.links:
            affine = None if link.norm is None else link.norm._running_affine
            if link.layer is None:
                planner.add_pending(link.op.in_shape, affine, link.relu)
            else:
                planner.add_operation(link.op, link.layer._weights, affine, link.relu)

    def infer(self, x: Data) -> Data:
        return self.pipelined.infer(x)

    def infer_plus(self, x: Data, addend: Data) -> Data:
        return self.pipelined.infer(x, addend)

    def forward(self, x: Data, want_input: bool) -> tuple[Data, Any]:
        return self.forward_plus(x, want_input, None)

    def forward_plus(self, x: Data, want_input: bool, addend: Data) -> tuple[Data, Any]:
        tape, moments, last = [], None, self.links[-1]
        for link, gather in zip(self.links, self.next_has_norm, strict=True):
            plus = addend if link is last else None
            x, moments, taped = link.forward(x, moments, self.frozen, plus, gather)
            tape.append(taped)
        return x, tape

    def backprop(self, saved: Any, err: Data, grads: Grads, want_input: bool) -> Data:
        return self.run_back(saved, err, grads, want_input, None)

    def backprop_plus(self, saved: Any, err: Data, grads: Grads, addend: Data) -> Data:
        return self.run_back(saved, err, grads, True, addend)

    def run_back(self, tape: Any, err: Data, grads: Grads, want_input: bool, addend: Data) -> Data:
        own: Grads | None = None if self.frozen else grads
        operand: Any = Operand(err)
        for link, taped in zip(self.links[:0:-1], tape[:0:-1], strict=True):
            operand = link.backward(taped, operand, own, True, None)
        plus = None if self.settling else addend
        operand = self.links[0].backward(tape[0], operand, own, want_input, plus)
        if not want_input:
            return None
        if self.settling is None:
            return operand.data
        return forward(self.settling, operand, None, addend)[0]


class Fused(Sequence):
    """In inference, each run of steps that fit a pipeline is one."""

    def __init__(self, steps: list[Step]) -> None:
        super().__init__(steps)
        self.runs: list[Pipelined | Step] = []
        for fits, group in groupby(self.steps, fits_pipeline):
            run = list(group)
            only_relus = all(isinstance(step, Rectify) for step in run)  # faster on their own
            self.runs += [Pipelined(run)] if fits and not only_relus else run

    def infer(self, x: Data) -> Data:
        for run in self.runs:
            x = run.infer(x)
        return x


def fuse(parts: list[Part]) -> Sequence:
    """Gathers links, and runs of links that are all frozen or all not, into chains."""
    steps: list[Step] = []
    waiting = list(reversed(parts))

    def next_if(kind: Any, frozen: bool) -> Any:
        matches = waiting and isinstance(waiting[-1], kind) and _is_frozen(waiting[-1]) == frozen
        return waiting.pop() if matches else None

    while waiting:
        frozen = _is_frozen(waiting[-1])
        norm, relu, slide = (next_if(kind, frozen) for kind in (Normalize, Rectify, Slide))
        if norm is None and slide is None:
            steps.append(relu or waiting.pop())  # type: ignore[arg-type]
            continue
        links = [Link(norm, relu is not None, slide)]
        if steps and isinstance(below := steps[-1], Chain) and below.frozen == frozen:
            links = below.links + links
            steps.pop()
        steps.append(Chain(links, frozen))
    return Fused(steps)


def _is_frozen(part: Part) -> bool:
    return part.frozen if isinstance(part, Step) else part.place.frozen
