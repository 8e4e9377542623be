"""Runs neighbouring layers as one chain, in which batch norm and ReLU never write a tensor.

A link of the chain is [BatchNorm] [ReLU] window layer. The window layer's kernel applies the first
two as it reads its input, and gathers the moments for the next link as it writes its output. Going
back, it undoes the ReLU and gathers batch norm's sums, and the link below applies the rest of batch
norm's gradient as it reads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fastnn._geometry import pointwise
from fastnn._kernels import passes
from fastnn._kernels.operand import Operand
from fastnn._kernels.window import WindowOp
from fastnn._steps import Place, Plain, Sequence, Step
from fastnn._types import Array, Data, Doubles, Grads, Shape

if TYPE_CHECKING:
    from fastnn.layers.norm import BatchNorm
    from fastnn.layers.window import WindowLayer


class Rectify(Plain):
    """A ReLU, which can join the link that follows it."""


@dataclass
class Normalize:
    layer: BatchNorm
    place: Place


@dataclass
class Slide:
    layer: WindowLayer
    place: Place


Part = Step | Normalize | Slide  # what layers hand to `fuse`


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
            self.op = _copying(norm.layer._in_shape)
        self.learns = bool(norm or (slide and slide.layer._state))


def _copying(shape: Shape) -> WindowOp:
    return WindowOp(pointwise(math.prod(shape[:-1])), shape[-1], shape[-1], shape, shape)


class Chain(Step):
    shares_output = False

    def __init__(self, links: list[Link], frozen: bool) -> None:
        self.links, self.frozen = links, frozen
        self.learns = not frozen and any(link.learns for link in links)
        self.next_has_norm = [not frozen and link.norm is not None for link in links[1:]] + [False]

    def infer(self, x: Data) -> Data:
        return self.infer_plus(x, None)

    def infer_plus(self, x: Data, addend: Data) -> Data:
        last = self.links[-1]
        for link in self.links:
            norm, layer = link.norm, link.layer
            operand = Operand(x, None if norm is None else norm._running_affine, link.relu)
            weights = None if layer is None else layer._weights
            x = passes.forward(link.op, operand, weights, addend if link is last else None)[0]
        return x

    def forward(self, x: Data, want_input: bool) -> tuple[Data, Any]:
        return self.forward_plus(x, want_input, None)

    def forward_plus(self, x: Data, want_input: bool, addend: Data) -> tuple[Data, Any]:
        tape = []
        last = self.links[-1]
        gathered: Doubles | None = None
        for link, gather in zip(self.links, self.next_has_norm, strict=True):
            moments = affine = None
            if link.norm is not None:
                moments, affine = link.norm._normalize(x, gathered, self.frozen)
            operand = Operand(x, affine, link.relu)
            tape.append((operand, moments))
            weights = None if link.layer is None else link.layer._weights
            x, gathered = passes.forward(
                link.op, operand, weights, addend if link is last else None, gather
            )
        return x, tape

    def backprop(self, saved: Any, err: Data, grads: Grads, want_input: bool) -> Data:
        return self.run_back(saved, err, grads, want_input, None)

    def backprop_plus(self, saved: Any, err: Data, grads: Grads, addend: Data) -> Data:
        return self.run_back(saved, err, grads, True, addend)

    def run_back(
        self, tape: Any, out_err: Array, grads: Grads, want_input: bool, addend: Array | None
    ) -> Array | None:
        err, first, learns = Operand(out_err), self.links[0], not self.frozen
        for link, (x, moments) in zip(reversed(self.links), reversed(tape), strict=True):
            norm, layer = link.norm, link.layer
            ends = link is first and norm is None
            weights = None if layer is None else layer._weights
            in_err, spatial, mixing, bias, sums = passes.backward(
                link.op, x, weights, err, addend if ends else None, want_input or not ends, learns
            )
            if layer is not None and learns:
                layer._name_gradients(grads, link.prefix, spatial, mixing, bias)
            if ends or in_err is None:
                return in_err
            if norm is None:
                err = Operand(in_err)
            else:
                own = grads if learns else None
                affine = norm._backward(moments, x.affine, sums, own, link.norm_prefix)
                err = Operand(x.data, affine, False, in_err)
        if not want_input:
            return None
        return passes.forward(_copying(err.data.shape[1:]), err, None, addend)[0]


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
    return Sequence(steps)


def _is_frozen(part: Part) -> bool:
    return part.frozen if isinstance(part, Step) else part.place.frozen
