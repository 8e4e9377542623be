"""Costs: how wrong an output is, and its derivative."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fastnn._arrays import as_floats
from fastnn._kernels import rowwise, triplets
from fastnn._kernels.elementwise import Function, apply
from fastnn._labels import as_labels, class_numbers
from fastnn._options import choice, fraction, positive, real
from fastnn._outputs import (
    as_output,
    as_pair_labels,
    as_targets,
    check_unit_targets,
    class_rows,
    outside_unit_range,
)
from fastnn._types import AnyArray, Array, Shape
from fastnn.distance import pairwise

TINY = np.float32(1e-12)  # stands in for a probability of 0, so that logarithms stay finite
SLACK = 0.01  # by which probabilities may miss a sum of 1


class ErrorCost(ABC):
    """A cost. Define `compute_each` and `gradient`, and it works in `train`."""

    @abstractmethod
    def compute_each(self, out: Any, y: Any) -> Array:
        """One cost for each sample."""

    @abstractmethod
    def gradient(self, out: Any, y: Any) -> Any:
        """The derivative of `compute` by `out`, shaped as `out`."""

    def compute(self, out: Any, y: Any) -> float:
        """The mean cost."""
        costs = np.asarray(self.compute_each(out, y))
        if not costs.size:
            raise ValueError("out has no samples, so it has no mean cost")
        return float(costs.mean(dtype=float))

    def check_targets(self, outsize: Shape, y: Any) -> None:  # noqa: B027
        """Raises if `y` does not suit outputs of this size. `train` asks before its first step."""

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({options})"


def _sum_each(values: AnyArray) -> Array:
    """Sums over all axes but the samples'."""
    return as_floats(values.sum(axis=tuple(range(1, values.ndim))), "costs")


def _check_probabilities(out: Array, cost: ErrorCost, layer: str) -> None:
    if value := outside_unit_range(out):
        raise ValueError(
            f"{type(cost).__name__} takes probabilities, but out holds {value}: "
            f"end the net with {layer}()"
        )


def _as_class_weights(weights: Any) -> Array | None:
    if weights is None:
        return None
    array = as_floats(weights, "class_weights").copy()
    if array.ndim != 1 or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"class_weights must list a number >= 0 for each class; got {weights!r}")
    return array


class SquareCost(ErrorCost):
    """The sum of `(out - y)**2`."""

    def compute_each(self, out: Any, y: Any) -> Array:
        out = as_output(out)
        return _sum_each(np.square(out - as_targets(y, out.shape)))

    def gradient(self, out: Any, y: Any) -> Any:
        out = as_output(out)
        return (out - as_targets(y, out.shape)) * np.float32(2 / max(len(out), 1))

    def check_targets(self, outsize: Shape, y: Any) -> None:
        if not np.isfinite(as_targets(y, (len(y), *outsize))).all():
            raise ValueError("y must be finite; it holds NaN or infinity")


class CrossEntropyCost(ErrorCost):
    """The sum over units of `-y * log(out) - (1 - y) * log(1 - out)`, for probabilities `out`.

    `class_weights` is (weight of 0, weight of 1), and multiplies the two terms.
    """

    def __init__(self, class_weights: Any = None) -> None:
        self.class_weights = _as_class_weights(class_weights)
        if self.class_weights is not None and len(self.class_weights) != 2:
            raise ValueError(f"class_weights must be (for 0, for 1); got {class_weights!r}")

    def compute_each(self, out: Any, y: Any) -> Array:
        on, off, p_on, p_off = self._terms(out, y)
        return _sum_each(-on * np.log(p_on) - off * np.log(p_off))

    def gradient(self, out: Any, y: Any) -> Any:
        on, off, p_on, p_off = self._terms(out, y)
        return (off / p_off - on / p_on) / np.float32(max(len(on), 1))

    def check_targets(self, outsize: Shape, y: Any) -> None:
        self._weighted(y, (len(y), *outsize))

    def _weighted(self, y: Any, shape: Shape) -> tuple[AnyArray, AnyArray]:
        """How much each unit should be on, and off."""
        targets = as_targets(y, shape)
        check_unit_targets(targets)
        if self.class_weights is None:
            return targets, 1 - targets
        return targets * self.class_weights[1], (1 - targets) * self.class_weights[0]

    def _terms(self, out: Any, y: Any) -> tuple[AnyArray, ...]:
        out = as_output(out)
        _check_probabilities(out, self, "Sigmoid")
        return *self._weighted(y, out.shape), np.maximum(out, TINY), np.maximum(1 - out, TINY)

    def _from_logits(self, logits: Array, y: Any) -> tuple[float, Array]:
        """The mean cost of sigmoid(logits) and its gradient by them, exact however large."""
        on, off = self._weighted(y, logits.shape)
        with np.errstate(invalid="ignore", under="ignore"):  # `train` reports what is not finite
            soft = np.log1p(np.exp(-np.abs(logits)))
            costs = on * (soft - np.minimum(logits, 0)) + off * (soft + np.maximum(logits, 0))
        gradient = off * apply(Function.SIGMOID, logits) - on * apply(Function.SIGMOID, -logits)
        return float(costs.sum(dtype=float)) / len(logits), as_output(gradient / len(logits))


class CategoricalCrossEntropyCost(ErrorCost):
    """`-sum(y * log(out))`, for probabilities `out` along the last axis.

    `y` holds class numbers or rows of probabilities. `label_smoothing` spreads that share of each
    row evenly over the classes. `class_weights`, one for each class, multiplies its terms.
    """

    def __init__(self, label_smoothing: float = 0, class_weights: Any = None) -> None:
        self.label_smoothing = fraction("label_smoothing", label_smoothing)
        self.class_weights = _as_class_weights(class_weights)

    def compute_each(self, out: Any, y: Any) -> Array:
        rows, probabilities = self._terms(out, y)
        return _sum_each(-rows * np.log(probabilities))

    def gradient(self, out: Any, y: Any) -> Any:
        rows, probabilities = self._terms(out, y)
        return rows / probabilities / np.float32(-max(len(rows), 1))

    def check_targets(self, outsize: Shape, y: Any) -> None:
        self._weighted(y, (len(y), *outsize))

    def _weighted(self, y: Any, shape: Shape) -> Array:
        rows, classes = class_rows(y, shape), shape[-1]
        if self.label_smoothing:
            rows = rows * np.float32(1 - self.label_smoothing)
            rows += self.label_smoothing / classes
        if self.class_weights is None:
            return rows
        if len(self.class_weights) != classes:
            given = len(self.class_weights)
            raise ValueError(f"class_weights has {given} entries, but there are {classes} classes")
        return rows * self.class_weights

    def _terms(self, out: Any, y: Any) -> tuple[AnyArray, AnyArray]:
        out = as_output(out)
        _check_probabilities(out, self, "Softmax")
        rows, sums = self._weighted(y, out.shape), out.sum(axis=-1)
        if (wrong := sums[np.abs(sums - 1) > SLACK]).size:
            raise ValueError(
                f"{type(self).__name__} takes probabilities, but a row of out sums to "
                f"{wrong[0]:g}: end the net with Softmax()"
            )
        return rows, np.maximum(out, TINY)

    def _from_logits(self, logits: Array, y: Any) -> tuple[float, Array]:
        """The mean cost of softmax(logits) and its gradient by them, exact however large."""
        rows = self._weighted(y, logits.shape)
        gradient, costs = rowwise.softmax_cross_entropy(logits, rows, 1 / len(logits))
        return float(np.add.reduce(costs, None, float)) / len(logits), gradient


class PairCost(ErrorCost):
    """A cost of the distance within each pair, whose label is 0 for alike and 1 for different."""

    @abstractmethod
    def _costs(self, d: AnyArray, y: AnyArray) -> Any: ...

    @abstractmethod
    def _slopes(self, d: AnyArray, y: AnyArray) -> Any:
        """The derivative of each cost by its distance."""

    def compute_each(self, out: Any, y: Any) -> Array:
        out = as_output(out)
        with np.errstate(all="ignore"):  # `train` reports what is not finite
            return _sum_each(self._costs(out, as_pair_labels(y, out.shape)))

    def gradient(self, out: Any, y: Any) -> Any:
        out = as_output(out)
        with np.errstate(all="ignore"):
            return self._slopes(out, as_pair_labels(y, out.shape)) / np.float32(max(len(out), 1))

    def check_targets(self, outsize: Shape, y: Any) -> None:
        as_pair_labels(y, (len(y), *outsize))


class ExpCost(PairCost):
    """`exp(-4 * (d - threshold) * (y - threshold))`, which pushes each distance `d` away from the
    threshold, to its label's side. It suits distances of the order of 1."""

    def __init__(self, threshold: float) -> None:
        self.threshold = real("threshold", threshold, above=0, below=1)

    def _costs(self, d: AnyArray, y: AnyArray) -> Any:
        return np.exp(-4 * (d - self.threshold) * (y - self.threshold))

    def _slopes(self, d: AnyArray, y: AnyArray) -> Any:
        return -4 * (y - self.threshold) * self._costs(d, y)


class ContrastiveCost(PairCost):
    """`d**2 / 2` for an alike pair at distance `d`; `max(0, margin - d)**2 / 2` for a different
    one (Hadsell, Chopra and LeCun, 2006)."""

    def __init__(self, margin: float = 1) -> None:
        self.margin = positive("margin", margin)

    def _costs(self, d: AnyArray, y: AnyArray) -> Any:
        return ((1 - y) * d * d + y * np.maximum(self.margin - d, 0) ** 2) / 2

    def _slopes(self, d: AnyArray, y: AnyArray) -> Any:
        return (1 - y) * d - y * np.maximum(self.margin - d, 0)


class ChopraCost(PairCost):
    """`2 / q * d**2` for an alike pair at distance `d`; `2 * q * exp(-2.77 * d / q)` for a
    different one. `q` is the largest distance expected (Chopra, Hadsell and LeCun, 2005)."""

    DECAY = 2.77

    def __init__(self, q: float) -> None:
        self.q = positive("q", q)

    def _costs(self, d: AnyArray, y: AnyArray) -> Any:
        return 2 * ((1 - y) * d * d / self.q + y * self.q * np.exp(-self.DECAY / self.q * d))

    def _slopes(self, d: AnyArray, y: AnyArray) -> Any:
        return 2 * ((1 - y) * 2 * d / self.q - y * self.DECAY * np.exp(-self.DECAY / self.q * d))


class TripletCost(ErrorCost):
    """The mean of `d(a, p) - d(a, n) + margin` over the triplets that `mining` takes from a batch.

    `out` holds embeddings and `y` their classes. `d` is the L2 distance. The positive `p` is
    another sample of the anchor `a`'s class, and the negative `n` is one of another class.

    - "semi-hard": every triplet with `d(a, p) < d(a, n) < d(a, p) + margin`.
    - "all": every triplet with `d(a, n) < d(a, p) + margin`.
    - "hard": each anchor with its farthest positive and nearest negative, on that condition.

    So triplets that cost nothing do not dilute the mean. With none taken, the cost is 0.
    `compute_each` gives each anchor's part, scaled so that the parts average to the cost.
    """

    def __init__(self, margin: float = 0.2, mining: str = "semi-hard") -> None:
        self.margin = positive("margin", margin)
        self.mining = choice("mining", mining, triplets.RULES)

    def compute_each(self, out: Any, y: Any) -> Array:
        return self._mine(as_output(out), y)[0]

    def gradient(self, out: Any, y: Any) -> Any:
        return self._with_gradient(as_output(out), y)[1]

    def check_targets(self, outsize: Shape, y: Any) -> None:
        as_labels(y, len(y))

    def _mine(self, out: Array, y: Any) -> tuple[Array, Array, float]:
        """Each anchor's part of the cost, each distance's weight, and one triplet's."""
        classes = class_numbers(y, len(out))
        table = pairwise(out.reshape(len(out), math.prod(out.shape[1:])))
        costs, counts, weights = triplets.mine(table, classes, self.margin, self.mining)
        share = 1 / max(counts.sum(dtype=float), 1) if np.isfinite(table.max(initial=0)) else np.nan
        return costs * np.float32(share * len(out)), weights, share

    def _with_gradient(self, out: Array, y: Any) -> tuple[float, Array]:
        """The cost and its gradient, from one mining."""
        costs, weights, share = self._mine(out, y)
        return costs.sum(dtype=float) / max(len(out), 1), triplets.gradient(out, weights, share)
