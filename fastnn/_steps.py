"""How a net runs. Layers define the mathematics; a net turns them into a sequence of steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastnn._arrays import as_batch, as_floats, as_numbers, as_size, count, each, take
from fastnn._kernels.elementwise import Function, apply
from fastnn._kernels.memory import empty
from fastnn._scope import current_scope, scope
from fastnn._types import AnyArray, Data, Grads, Size

if TYPE_CHECKING:
    from fastnn.layers.base import PlainLayer


class Place(NamedTuple):
    """Where a net stands in the one that runs it."""

    prefix: str = ""  # of its names in `state` and `grads`
    frozen: bool = False
    passes: int = 1  # how many samples go through it for each one that the outer net takes

    def child(self, position: int, frozen: bool = False, passes: int = 1) -> Place:
        return Place(f"{self.prefix}{position}.", self.frozen or frozen, self.passes * passes)


class Step(ABC):
    """Takes and gives checked float32 batches. `want_input` tells whether anybody needs the
    gradient by the input; without it, `backprop` may return None."""

    frozen = False
    learns = False  # whether `backprop` adds to `grads`
    shares_output = True  # whether `forward`'s output may be its input, or be part of `saved`

    @abstractmethod
    def infer(self, x: Data) -> Data: ...

    @abstractmethod
    def forward(self, x: Data, want_input: bool) -> tuple[Data, Any]: ...

    @abstractmethod
    def backprop(self, saved: Any, err: Data, grads: Grads, want_input: bool) -> Data: ...

    # A residual's sum. A step that can take it in its own pass overrides these.

    def infer_plus(self, x: Data, addend: Data) -> Data:
        return add(self.infer(x), addend)

    def forward_plus(self, x: Data, want_input: bool, addend: Data) -> tuple[Data, Any]:
        y, saved = self.forward(x, want_input)
        return add(y, addend), saved

    def backprop_plus(self, saved: Any, err: Data, grads: Grads, addend: Data) -> Data:
        return add(self.backprop(saved, err, grads, True), addend)


def add(a: Data, b: Data) -> Data:
    return each(lambda first, second: apply(Function.SUM, first, second), a, b)


class Plain(Step):
    """A layer without weights, run on its own."""

    def __init__(self, layer: PlainLayer, place: Place) -> None:
        self.layer, self.frozen, self.shares_output = layer, place.frozen, layer._shares_output

    def infer(self, x: Data) -> Data:
        return self.layer._infer(x)

    def forward(self, x: Data, want_input: bool) -> tuple[Data, Any]:
        return self.layer._forward(x)

    def backprop(self, saved: Any, err: Data, grads: Grads, want_input: bool) -> Data:
        return self.layer._backward(saved, err)


class Foreign(Step):
    """A user's net, run through its public methods, whose results are checked."""

    def __init__(self, net: Any, place: Place) -> None:
        self.net, self.prefix, self.name = net, place.prefix, type(net).__name__
        self.frozen, self.learns = place.frozen, not place.frozen
        self.insize = as_size(net.insize(), f"{self.name}.insize()")
        self.outsize = as_size(net.outsize(), f"{self.name}.outsize()")
        source = str(getattr(getattr(net, "compute", None), "__module__", "fastnn."))
        self.has_own_inference = not source.startswith("fastnn.")

    def infer(self, x: Data) -> Data:
        with scope(frozen=True):
            if not hasattr(self.net, "compute"):
                return self.forward(x, False)[0]
            return self.checked(self.net.compute(x), self.outsize, x, "compute's output")

    def forward(self, x: Data, want_input: bool) -> tuple[Data, Any]:
        with scope(frozen=self.frozen or current_scope().frozen):
            y, saved = self.two(self.net.forward(x), "forward must return (y, saved)")
        if self.frozen and self.has_own_inference:  # the pass above serves only the way back
            return self.infer(x), saved
        return self.checked(y, self.outsize, x, "forward's output"), saved

    def backprop(self, saved: Any, err: Data, grads: Grads, want_input: bool) -> Data:
        rule = "backprop must return (grads, in_err)"
        own, in_err = self.two(self.net.backprop(saved, err), rule)
        if not isinstance(own, Mapping) or not all(isinstance(name, str) for name in own):
            raise TypeError(f"{self.name}.{rule}, with grads a dict of name to array")
        if self.learns:
            grads.update({self.prefix + name: self.gradient(name, own[name]) for name in own})
        return self.checked(in_err, self.insize, err, "backprop's in_err") if want_input else None

    def two(self, result: Any, rule: str) -> tuple[Any, Any]:
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"{self.name}.{rule}; got {type(result).__name__}")
        return result[0], result[1]

    def checked(self, data: Any, size: Size, given: Data, what: str) -> Data:
        data = as_batch(data, size, f"{self.name}.{what}")
        if count(data) != count(given):
            raise ValueError(f"{self.name}.{what} has {count(data)} samples, not {count(given)}")
        return data

    def gradient(self, name: str, value: Any) -> AnyArray:
        array = as_numbers(value, f"{self.name}'s gradient {name!r}")
        return np.array(array, order="C") if array.dtype == float else as_floats(array, name)


class Identity(Step):
    def infer(self, x: Data) -> Data:
        return x

    def forward(self, x: Data, want_input: bool) -> tuple[Data, Any]:
        return x, None

    def backprop(self, saved: Any, err: Data, grads: Grads, want_input: bool) -> Data:
        return err


class Sequence(Step):
    """Steps in a row. No gradient goes below the lowest one that needs it."""

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps or [Identity()]
        *self.leading, self.last = self.steps
        self.frozen = all(step.frozen for step in self.steps)
        self.learns = any(step.learns for step in self.steps)
        self.lowest = next((i for i, step in enumerate(self.steps) if step.learns), len(self.steps))
        self.shares_output = self.last.shares_output

    def infer(self, x: Data) -> Data:
        for step in self.steps:
            x = step.infer(x)
        return x

    def infer_plus(self, x: Data, addend: Data) -> Data:
        for step in self.leading:
            x = step.infer(x)
        return self.last.infer_plus(x, addend)

    def forward(self, x: Data, want_input: bool) -> tuple[Data, Any]:
        return self.forward_plus(x, want_input, None)

    def forward_plus(self, x: Data, want_input: bool, addend: Data) -> tuple[Data, Any]:
        tape = []
        for i, step in enumerate(self.steps):
            wanted, saved = want_input or i > self.lowest, None
            if addend is not None and step is self.last:
                x, saved = step.forward_plus(x, wanted, addend)
            elif step.frozen and not wanted:
                x = step.infer(x)
            else:
                x, saved = step.forward(x, wanted)
            tape.append(saved)
        return x, tape

    def backprop(self, saved: Any, err: Data, grads: Grads, want_input: bool) -> Data:
        for i in range(len(self.steps) - 1, -1 if want_input else self.lowest - 1, -1):
            err = self.steps[i].backprop(saved[i], err, grads, want_input or i > self.lowest)
        return err

    def backprop_plus(self, saved: Any, err: Data, grads: Grads, addend: Data) -> Data:
        for i in range(len(self.steps) - 1, 0, -1):
            err = self.steps[i].backprop(saved[i], err, grads, True)
        return self.steps[0].backprop_plus(saved[0], err, grads, addend)


class Branches(Step):
    """Member i of a group goes through step i."""

    def __init__(self, *steps: Step) -> None:
        self.steps = steps
        self.frozen = all(step.frozen for step in steps)
        self.learns = any(step.learns for step in steps)

    def infer(self, x: Data) -> Data:
        return [step.infer(member) for step, member in zip(self.steps, x, strict=True)]

    def forward(self, x: Data, want_input: bool) -> tuple[Data, Any]:
        results = [step.forward(x[i], want_input) for i, step in enumerate(self.steps)]
        return [y for y, _ in results], [saved for _, saved in results]

    def backprop(self, saved: Any, err: Data, grads: Grads, want_input: bool) -> Data:
        steps = enumerate(self.steps)
        return [step.backprop(saved[i], err[i], grads, want_input) for i, step in steps]


class Shared(Step):
    """A group's members go through one step, end to end as one batch."""

    def __init__(self, step: Step, members: int) -> None:
        self.step, self.members = step, members
        self.frozen, self.learns, self.shares_output = step.frozen, step.learns, step.shares_output

    def infer(self, x: Data) -> Data:
        return self.split(self.step.infer(each(_end_to_end, *x)))

    def forward(self, x: Data, want_input: bool) -> tuple[Data, Any]:
        y, saved = self.step.forward(each(_end_to_end, *x), want_input)
        return self.split(y), saved

    def backprop(self, saved: Any, err: Data, grads: Grads, want_input: bool) -> Data:
        in_err = self.step.backprop(saved, each(_end_to_end, *err), grads, want_input)
        return self.split(in_err) if want_input else None

    def split(self, batch: Data) -> Data:
        samples = count(batch) // self.members
        return [take(batch, slice(i * samples, (i + 1) * samples)) for i in range(self.members)]


def _end_to_end(*arrays: AnyArray) -> AnyArray:
    return np.concatenate(arrays, out=empty((sum(map(len, arrays)), *arrays[0].shape[1:])))


class Skip(Step):
    """body(x) + shortcut(x)"""

    shares_output = False

    def __init__(self, body: Step, shortcut: Step, place: Place) -> None:
        self.body, self.shortcut, self.frozen = body, shortcut, place.frozen
        self.learns = body.learns or shortcut.learns

    def infer(self, x: Data) -> Data:
        return self.body.infer_plus(x, self.shortcut.infer(x))

    def forward(self, x: Data, want_input: bool) -> tuple[Data, Any]:
        addend, shortcut_saved = self.shortcut.forward(x, want_input)
        y, body_saved = self.body.forward_plus(x, want_input, addend)
        return y, (body_saved, shortcut_saved)

    def backprop(self, saved: Any, err: Data, grads: Grads, want_input: bool) -> Data:
        addend = self.shortcut.backprop(saved[1], err, grads, want_input)
        if want_input:
            return self.body.backprop_plus(saved[0], err, grads, addend)
        return self.body.backprop(saved[0], err, grads, False)
