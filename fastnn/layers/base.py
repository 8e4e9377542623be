"""The bases of the layers."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from fastnn._arrays import as_size, elements, pooled_copy
from fastnn._builtin import Builtin
from fastnn._fusion import Part
from fastnn._inference import forget_pipelines
from fastnn._kernels.memory import empty
from fastnn._kernels.update import Sweep, sum_of_squares
from fastnn._options import Checked, non_negative
from fastnn._seeding import generator
from fastnn._steps import Place, Plain
from fastnn._types import AnyArray, Array, Data, Grads, Shape, Size
from fastnn._updating import Member
from fastnn.nets import AbstractNet
from fastnn.optim import Optimizer, Progress


class Layer(Builtin, AbstractNet):
    """A net that holds no others. A subclass sets its options before it calls this constructor."""

    l2 = Checked(non_negative)
    """Adds `l2 * sum(w**2)` over the layer's kernels to the cost."""

    _kernel_names: ClassVar[tuple[str, ...]] = ()  # the arrays that decay
    _derived: ClassVar[tuple[str, ...]] = ()  # cached properties that depend on the state

    def __init__(
        self,
        *,
        insize: Any = None,
        l2: float = 0.0,
        optimizer: Optimizer | None = None,
        lr_scale: float = 1.0,
    ) -> None:
        super().__init__(optimizer, lr_scale)
        self.l2 = l2
        self._state: dict[str, Array] = {}
        self._progress = Progress()
        if insize is not None:
            self._bind(as_size(insize))

    def _initial_state(self, insize: Shape) -> dict[str, Array]:
        return {}

    def _trained_names(self) -> list[str]:
        return list(self._state)

    def _flops(self) -> int:
        """Of one sample, with a multiply-add as two."""
        return elements(self.insize())

    def _build(self, insize: Size) -> None:
        if isinstance(insize, tuple):
            self._state = self._initial_state(insize)

    @property
    def _in_shape(self) -> Shape:
        return one_array(self._known_sizes()[0])

    @property
    def _out_shape(self) -> Shape:
        return one_array(self._known_sizes()[1])

    def _members(self, place: Place, owners: tuple[Builtin, ...]) -> Iterator[Member]:
        yield Member(self, self, place, (self, *owners))

    def state(self) -> dict[str, AnyArray]:
        """A copy of every weight and statistic, by name."""
        self._known_sizes()
        return {name: array.copy() for name, array in self._state.items()}

    def _state_shapes(self) -> dict[str, Shape]:
        self._known_sizes()
        return {name: array.shape for name, array in self._state.items()}

    def _load(self, arrays: dict[str, AnyArray]) -> None:
        self._state.update({name: pooled_copy(array) for name, array in arrays.items()})
        self._state_changed()

    def _state_changed(self) -> None:
        for name in self._derived:
            self.__dict__.pop(name, None)
        forget_pipelines()

    def _gradient_shapes(self) -> dict[str, Shape]:
        return {name: self._state[name].shape for name in self._trained_names()}

    def _update(self, grads: Grads, rule: Optimizer, rate: float, scale: float) -> list[Sweep]:
        """The caller runs what it returns, before anything else uses this layer."""
        rule.count_step(self._progress)
        sweeps = []
        for name, grad in grads.items():
            l2 = self.l2 if name in self._kernel_names else None
            sweeps.append(rule.step(self._progress, name, self._state[name], grad, rate, scale, l2))
        self._state_changed()
        return sweeps

    def _penalty(self) -> float:
        return self.l2 * sum_of_squares([self._state[name] for name in self._kernel_names])

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unpickled arrays may be read-only or shared between processes, and kernels write to these.
        vars(self).update(state)
        self._state = {name: pooled_copy(array) for name, array in self._state.items()}
        moments = {name: pooled_copy(array) for name, array in self._progress.moments.items()}
        self._progress = replace(self._progress, moments=moments)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options().items())
        return f"{type(self).__name__}({options})"


class PlainLayer(Layer):
    """A layer without weights: a function of a batch, and its gradient."""

    _shares_output = True  # see `Step`

    def __init__(self, *, insize: Any = None) -> None:
        super().__init__(insize=insize)

    @abstractmethod
    def _forward(self, x: Data) -> tuple[Data, Any]:
        """The output, and what `_backward` needs."""

    @abstractmethod
    def _backward(self, saved: Any, err: Data) -> Data:
        """The gradient by the input."""

    def _infer(self, x: Data) -> Data:
        return self._forward(x)[0]

    def _outsize_for(self, insize: Size) -> Size:
        return one_array(insize)

    def _parts(self, place: Place) -> list[Part]:
        return [Plain(self, place)]


def one_array(size: Size) -> Shape:
    if isinstance(size, list):
        raise ValueError("it takes one array, not a group; merge that with Concatenate or Add")
    return size


def as_image(size: Size) -> Shape:
    shape = one_array(size)
    if len(shape) not in (2, 3):
        raise ValueError("it takes images, of size (height, width, channels) or (height, width)")
    return shape if len(shape) == 3 else (*shape, 1)


def filled(shape: Shape, value: float) -> Array:
    result = empty(shape)
    result.fill(value)
    return result


def glorot_uniform(shape: Shape) -> Array:
    """Random weights (..., inputs, outputs), as Keras draws them by default."""
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
    weights = generator().random(dtype=np.float32, out=empty(shape))
    weights -= 0.5
    weights *= 2 * limit
    return weights
