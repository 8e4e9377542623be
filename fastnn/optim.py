"""Optimizers: immutable rules that layers may share. What a rule remembers lives with the layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from numpy import ndarray

from fastnn._kernels import update
from fastnn._kernels.memory import empty
from fastnn._options import flag, fraction, non_negative, positive, real
from fastnn._types import Array
from fastnn.schedules import schedule_name

Rate = float | Callable[[int], float]


@dataclass
class Progress:
    """What an optimizer remembers about one layer."""

    rule: str = ""  # the optimizer's class; another one starts afresh
    steps: int = 0
    schedule: str = ""  # names the schedule; another one starts from its own step 0
    schedule_start: int = 0
    moments: dict[str, Array] = field(default_factory=dict)

    def moment(self, name: str, weight: Array) -> Array:
        if name not in self.moments:
            self.moments[name] = empty(weight.shape)
            self.moments[name].fill(0)
        return self.moments[name]


class Optimizer(ABC):
    """The base of `SGD` and `Adam`."""

    lr: Rate
    clip_norm: float | None
    _schedule: str

    def __post_init__(self) -> None:
        if callable(self.lr) and not isinstance(self.lr, type):
            vars(self).update(_schedule=schedule_name(self.lr))
        else:
            vars(self).update(lr=non_negative("lr", self.lr), _schedule="")
        if self.clip_norm is not None:
            vars(self).update(clip_norm=positive("clip_norm", self.clip_norm))

    def next_rate(self, progress: Progress) -> float:
        """The rate of a layer's next step."""
        if not callable(self.lr):
            return self.lr
        continues = (progress.rule, progress.schedule) == (type(self).__name__, self._schedule)
        step = progress.steps - progress.schedule_start if continues else 0
        rate: object = self.lr(step)
        return non_negative(f"lr at step {step}", rate[()] if isinstance(rate, ndarray) else rate)

    def count_step(self, progress: Progress) -> None:
        if progress.rule != type(self).__name__:
            vars(progress).update(vars(Progress(type(self).__name__)))
        if progress.schedule != self._schedule:
            progress.schedule, progress.schedule_start = self._schedule, progress.steps
        progress.steps += 1

    @abstractmethod
    def step(
        self,
        progress: Progress,
        name: str,
        weight: Array,
        grad: Array,
        rate: float,
        scale: float,
        l2: float | None,
    ) -> update.Sweep:
        """The work that moves `weight` against `scale * grad`. An `l2` of None means no decay."""


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent, with momentum as in PyTorch.

    `g = grad + l2 * w + l1 * sign(w)`, `v = momentum * v + g`, and `w -= lr * v`, or
    `w -= lr * (g + momentum * v)` with `nesterov`. Biases and batch norm get no `l1` or `l2`.
    `lr` is a number or a schedule. `clip_norm` caps the joint length of the gradients.
    """

    lr: Rate
    momentum: float = 0.0
    nesterov: bool = False
    l1: float = 0.0
    l2: float = 0.0
    _: KW_ONLY
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(
            momentum=fraction("momentum", self.momentum),
            nesterov=flag("nesterov", self.nesterov),
            l1=non_negative("l1", self.l1),
            l2=non_negative("l2", self.l2),
        )

    def step(
        self,
        progress: Progress,
        name: str,
        weight: Array,
        grad: Array,
        rate: float,
        scale: float,
        l2: float | None,
    ) -> update.Sweep:
        velocity = progress.moment(f"{name}.velocity", weight) if self.momentum else None
        decay, l1 = (0.0, 0.0) if l2 is None else (self.l2 + 2 * l2, self.l1)
        return update.sgd(
            weight, grad, velocity, scale, decay, l1, rate, self.momentum, self.nesterov
        )


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam with decoupled decay (AdamW): each step also takes `lr * weight_decay * w` off `w`.

    Biases and batch norm get no decay. `lr` is a number or a schedule. `clip_norm` caps the joint
    length of the gradients.
    """

    lr: Rate = 1e-3
    weight_decay: float = 0.0
    _: KW_ONLY
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(
            weight_decay=non_negative("weight_decay", self.weight_decay),
            beta1=fraction("beta1", self.beta1),
            beta2=fraction("beta2", self.beta2),
            epsilon=real("epsilon", self.epsilon, least=1e-30),
        )

    def step(
        self,
        progress: Progress,
        name: str,
        weight: Array,
        grad: Array,
        rate: float,
        scale: float,
        l2: float | None,
    ) -> update.Sweep:
        first = progress.moment(f"{name}.first", weight)
        second = progress.moment(f"{name}.second", weight)
        decay, shrink = (0.0, 0.0) if l2 is None else (2 * l2, self.weight_decay)
        settings = (self.beta1, self.beta2, self.epsilon, progress.steps)
        return update.adam(weight, grad, first, second, scale, decay, shrink, rate, *settings)


def as_optimizer(name: str, value: object) -> Optimizer | None:
    if value is None or isinstance(value, Optimizer):
        return value
    raise TypeError(f"{name} must be an optimizer such as SGD(0.1) or Adam(); got {value!r}")
