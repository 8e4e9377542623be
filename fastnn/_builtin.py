"""What every built-in net has: the contract on top of its steps, a size, and its state."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from fastnn._arrays import (
    arrays_in,
    as_batch,
    as_numbers,
    as_size,
    check_samples,
    count,
    each,
    pooled_copy,
    take,
)
from fastnn._fusion import Part
from fastnn._options import Checked, non_negative
from fastnn._program import Program
from fastnn._scope import current_scope
from fastnn._steps import Foreign, Place
from fastnn._summary import summary_table
from fastnn._types import AnyArray, Data, Grads, Size
from fastnn._updating import Member
from fastnn.optim import Optimizer, as_optimizer

CONTRACT = ("insize", "outsize", "forward", "backprop", "gradientupdate")
COMMON_OPTIONS: dict[str, Any] = {"l2": 0.0, "optimizer": None, "lr_scale": 1.0}


class Saved(NamedTuple):
    """What `forward` leaves for `backprop`."""

    net: Builtin
    program: Program
    x: Data  # not a copy, which would cost a pass
    fingerprint: list[bytes]
    tape: Any


class Builtin(ABC):
    optimizer = Checked(as_optimizer)
    """The rule that `gradientupdate` applies. A layer's own wins, then its container's."""
    lr_scale = Checked(non_negative)
    """Multiplies the rate of the rule, whoever's it is."""

    def __init__(self, optimizer: Optimizer | None = None, lr_scale: float = 1.0) -> None:
        self.optimizer, self.lr_scale = optimizer, lr_scale
        self._sizes: tuple[Size, Size] | None = None

    # What a subclass defines.

    @abstractmethod
    def _outsize_for(self, insize: Size) -> Size:
        """Changes nothing. A ValueError's text follows "<this net> cannot take <insize>: "."""

    @abstractmethod
    def _build(self, insize: Size) -> None:
        """Creates what depends on the size, which `_outsize_for` has accepted."""

    @abstractmethod
    def _parts(self, place: Place) -> list[Part]:
        """What runs, in order."""

    @abstractmethod
    def _members(self, place: Place, owners: tuple[Builtin, ...]) -> Iterator[Member]:
        """The layers and users' nets inside."""

    @abstractmethod
    def state(self) -> dict[str, AnyArray]:
        """A copy of every weight and statistic, by name."""

    @abstractmethod
    def _load(self, arrays: dict[str, AnyArray]) -> None:
        """Takes arrays whose names and shapes are right."""

    @abstractmethod
    def _state_shapes(self) -> dict[str, tuple[int, ...]]: ...

    # Sizes.

    def _bind(self, insize: Size) -> None:
        try:
            outsize = self._outsize_for(insize)
        except ValueError as error:
            raise ValueError(f"{label(self)} cannot take insize {insize}: {error}") from None
        self._build(insize)
        self._sizes = insize, outsize

    def _known_sizes(self) -> tuple[Size, Size]:
        if self._sizes is None:
            raise ValueError(
                f"{label(self)} has no input size yet: pass insize= when you create it, "
                "or put it in a container that has one"
            )
        return self._sizes

    def insize(self) -> Size:
        return as_size(self._known_sizes()[0])

    def outsize(self) -> Size:
        return as_size(self._known_sizes()[1])

    # The contract.

    @cached_property
    def _programs(self) -> dict[bool, Program]:
        return {}

    def _program(self, frozen: bool = False) -> Program:
        program = self._programs.get(frozen)
        if program is None or program.version != Program.structure_version:
            sizes, place = self._known_sizes(), Place("", frozen)
            program = Program(self._parts(place), list(self._members(place, ())), *sizes)
            self._programs[frozen] = program
        return program

    def compute(self, x: Any) -> Data:
        program = self._program()
        batch, alone = check_samples(x, program.insize, "x", allow_one=True)
        y = program.infer(batch)
        if program.steps.shares_output:
            y = _owned(y, batch, program)
        return take(y, 0) if alone else y

    def forward(self, x: Any) -> tuple[Data, Any]:
        program = self._program(current_scope().frozen)
        batch = as_batch(x, program.insize, "x")
        y, tape = program.steps.forward(batch, True)
        saved = Saved(self, program, batch, _fingerprint(batch), tape)
        return each(pooled_copy, y) if program.steps.shares_output else y, saved

    def backprop(self, saved: Any, out_err: Any) -> tuple[Grads, Data]:
        if not isinstance(saved, Saved) or saved.net is not self:
            raise TypeError(f"saved must come from the forward of this same {label(self)}")
        if saved.program.outsize == (1,) and np.ndim(out_err) == 1:
            out_err = np.reshape(out_err, (-1, 1))
        err = as_batch(out_err, saved.program.outsize, "out_err")
        if count(err) != count(saved.x):
            raise ValueError(f"out_err has {count(err)} samples, but forward had {count(saved.x)}")
        if _fingerprint(saved.x) != saved.fingerprint:
            raise ValueError("x was changed between forward and backprop: give forward a copy")
        grads: Grads = {}
        in_err = saved.program.steps.backprop(saved.tape, err, grads, True)
        return grads, _owned(in_err, err, saved.program)

    def gradientupdate(self, grads: Mapping[str, Any]) -> None:
        updater = self._program().updater
        updater.apply(updater.checked(grads))

    # State.

    def load_state(self, arrays: Mapping[str, Any]) -> None:
        """Copies in any subset of `state()`. A wrong name or shape changes nothing."""
        if not isinstance(arrays, Mapping):
            raise TypeError(f"arrays must be a dict of name to array; got {type(arrays).__name__}")
        shapes, checked = self._state_shapes(), {}
        for name in arrays:
            if name not in shapes:
                known = ", ".join(list(shapes)[:8]) + (", ..." if len(shapes) > 8 else "")
                raise ValueError(f"{label(self)} has no array {name!r}; it has: {known or 'none'}")
            checked[name] = array = as_numbers(arrays[name], f"array {name!r}")
            if array.shape != shapes[name]:
                raise ValueError(
                    f"array {name!r} must have shape {shapes[name]}; got {array.shape}"
                )
        self._load(checked)

    @property
    def n_parameters(self) -> int:
        """The number of weights that training changes."""
        return sum(member.n_parameters() for member in self._program().members)

    def summary(self) -> str:
        """A table of the layers, with their sizes, parameters and FLOPs for one sample."""
        return summary_table(self._program().members)

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments but `insize`. Each is kept in the attribute of its name."""
        names = [*_parameters(type(self)), *COMMON_OPTIONS]
        return {name: vars(self)[name] for name in names if name in vars(self)}

    def _options(self) -> dict[str, Any]:
        """The arguments that differ from their defaults."""
        defaults = COMMON_OPTIONS | _parameters(type(self))
        return {
            name: value
            for name, value in self._arguments().items()
            if isinstance(value, np.ndarray)
            or value not in (default := defaults[name], (default, default))
        }

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses what would have no effect on the net, or only on a part of it."""
        own = vars(self)
        if name in own.get("_state", ()):
            raise AttributeError(
                f"a layer's arrays are not attributes: call load_state({{{name!r}: array}})"
            )
        is_fixed = "_sizes" in own and name in own and name in _fixed_options(self.__class__)
        if is_fixed and not np.array_equal(value, own[name]):
            raise AttributeError(
                f"{name} is fixed once a {type(self).__name__} is made: make another, and give "
                "it this one's weights with load_state"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }


def _parameters(kind: type) -> dict[str, Any]:
    """A constructor's parameters, with their defaults."""
    return {name: given.default for name, given in inspect.signature(kind).parameters.items()}


@cache
def _fixed_options(kind: type) -> set[str]:
    """The built-in constructors' parameters, but for those that have a setter."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("fastnn.")]
    names = {name for base in bases for name in _parameters(base)}
    return {name for name in names if not hasattr(getattr(kind, name, None), "__set__")}


def _fingerprint(x: Data) -> list[bytes]:
    """Enough of a batch to tell when its buffer has been used again."""
    return [array.ravel()[:: array.size // 32 | 1].tobytes() for array in arrays_in(x)]


def _owned(result: Data, given: Data, program: Program) -> Data:
    """`result`, sharing no memory with `given`, with itself, or with a user's net."""
    if isinstance(result, list) or program.updater.foreign:
        return each(pooled_copy, result)
    shared = any(np.may_share_memory(result, array) for array in arrays_in(given))
    return pooled_copy(result) if shared else result


def is_native(net: object) -> TypeGuard[Builtin]:
    """Whether a net is built in and none of its contract has been overridden. Only then may its
    container go around its public methods."""
    return isinstance(net, Builtin) and all(
        getattr(getattr(net, name), "__func__", None) is getattr(Builtin, name)
        for name in (*CONTRACT, "compute")
    )


def check_contract(net: object, name: str) -> None:
    missing = [method for method in CONTRACT if not callable(getattr(net, method, None))]
    if isinstance(net, type):
        raise TypeError(f"{name} must be a net; got the class {net.__name__}, not an instance")
    if missing:
        raise TypeError(f"{name} must be a net; got {label(net)}, which has no {missing[0]}()")


def parts_of(net: Any, place: Place) -> list[Part]:
    return net._parts(place) if is_native(net) else [Foreign(net, place)]


def members_of(net: Any, place: Place, owners: tuple[Builtin, ...]) -> Iterator[Member]:
    if is_native(net):
        yield from net._members(place, owners)
    else:
        yield Member(net, None, place, owners)


def program_of(net: Any) -> Program:
    """The program of any net, a user's own included."""
    check_contract(net, "net")
    if is_native(net):
        return net._program()
    step = Foreign(net, Place())
    return Program([step], [Member(net, None, Place(), ())], step.insize, step.outsize)


def label(net: object) -> str:
    """A net's name in a message: short, even for a container."""
    return repr(net) if hasattr(net, "_kernel_names") else type(net).__name__
