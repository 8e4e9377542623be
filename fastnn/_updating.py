"""Hands each layer its gradients and the rule to apply them by."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn._arrays import as_floats, as_numbers
from fastnn._kernels.update import Sweep, run_together, sum_of_squares
from fastnn._scope import current_scope, scope
from fastnn._steps import Place
from fastnn._types import Grads
from fastnn.optim import Adam, Optimizer

if TYPE_CHECKING:
    from fastnn._builtin import Builtin
    from fastnn.layers.base import Layer

DEFAULT_OPTIMIZER = Adam()


@dataclass
class Member:
    """A built-in layer, or a user's net, somewhere in a net."""

    net: Any
    layer: Layer | None  # the net again, if it runs natively
    place: Place
    owners: tuple[Builtin, ...]  # those whose optimizer and lr_scale count, innermost first

    def n_parameters(self) -> int:
        if self.place.frozen:
            return 0
        if self.layer is None:
            return int(getattr(self.net, "n_parameters", 0))
        return sum(self.layer._state[name].size for name in self.layer._trained_names())

    def gradient_names(self) -> dict[str, str]:
        """From a layer's own names to those in the whole net."""
        shapes = {} if self.layer is None else self.layer._gradient_shapes()
        return {name: self.place.prefix + name for name in shapes}


class Updater:
    def __init__(self, members: list[Member]) -> None:
        self.learners = [
            member
            for member in members
            if not member.place.frozen and (member.layer is None or member.layer._state)
        ]
        self.shapes = {
            member.place.prefix + name: shape
            for member in members
            if member.layer is not None
            for name, shape in member.layer._gradient_shapes().items()
        }
        self.foreign = tuple(member.place.prefix for member in members if member.layer is None)
        self.names = [member.gradient_names() for member in self.learners]

    def checked(self, grads: Any) -> Grads:
        if not isinstance(grads, Mapping):
            raise TypeError(f"grads must be a dict of name to array; got {type(grads).__name__}")
        result = dict(grads)
        for name, grad in grads.items():
            if name in self.shapes:
                result[name] = grad = _as_gradient(name, grad)
                if grad.shape != self.shapes[name]:
                    raise ValueError(
                        f"grads[{name!r}] must have shape {self.shapes[name]}; got {grad.shape}"
                    )
            elif not str(name).startswith(self.foreign):
                raise ValueError(f"grads holds {name!r}, which is no gradient of this net")
        return result

    def apply(self, grads: Grads) -> None:
        """Settles every rule and rate first, so that a bad one changes nothing."""
        outer = current_scope()
        work = []
        clipped: dict[int, list[Any]] = {}  # by rule
        for member, names in zip(self.learners, self.names, strict=True):
            rule, lr_scale = None, outer.lr_scale
            for owner in member.owners:
                rule, lr_scale = rule or owner.optimizer, lr_scale * owner.lr_scale
            rule = rule or outer.optimizer or DEFAULT_OPTIMIZER
            if member.layer is None:
                prefix = member.place.prefix
                own = {key[len(prefix) :]: grads[key] for key in grads if key.startswith(prefix)}
                work.append((member, rule, lr_scale, own))
            elif own := {name: grads[key] for name, key in names.items() if key in grads}:
                work.append((member, rule, lr_scale * rule.next_rate(member.layer._progress), own))
            if rule.clip_norm is not None:
                clipped.setdefault(id(rule), []).extend(own.values())
        lengths = {key: _length(arrays) for key, arrays in clipped.items()} if clipped else {}
        sweeps: list[Sweep] = []
        foreign = []
        for member, rule, rate, own in work:
            scale = 1.0
            if rule.clip_norm is not None and lengths[id(rule)] > rule.clip_norm:
                scale = rule.clip_norm / lengths[id(rule)]
            if member.layer is None:
                foreign.append((member.net, own, rule, rate, scale))
            else:
                sweeps += member.layer._update(own, rule, rate, scale)
        run_together(sweeps)
        for arguments in foreign:
            _update_foreign(*arguments)


def _as_gradient(name: str, grad: Any) -> Any:
    if name.endswith("statistics"):  # batch norm's sums need their precision
        return np.array(as_numbers(grad, f"grads[{name!r}]"), float, order="C")
    return as_floats(grad, f"grads[{name!r}]")


def _length(arrays: list[Any]) -> float:
    return math.sqrt(sum_of_squares(as_floats(array, "grads") for array in arrays))


def _update_foreign(net: Any, grads: Grads, rule: Optimizer, lr_scale: float, scale: float) -> None:
    """Built-in layers inside a user's net find the rule in the scope."""
    with scope(optimizer=rule, lr_scale=lr_scale):
        net.gradientupdate(grads if scale == 1 else {name: grads[name] * scale for name in grads})
