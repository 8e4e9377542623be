"""Batch functions: each yields one epoch's batches, for `train(..., batch_fn=...)`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnn._arrays import count, take
from fastnn._labels import class_numbers
from fastnn._options import whole
from fastnn._sharing import split_targets
from fastnn._types import Data, Indices
from fastnn.costs import TripletCost

__all__ = ["BalancedPairs", "ClassBatches", "InOrder", "Mixed", "Pick", "Sampler", "Shuffled"]


class Pick(NamedTuple):
    """A batch that is chosen but not yet read."""

    rows: Indices | list[Indices]  # a list makes a group out of one set of samples
    targets: Any = None  # None means the rows of y

    def part(self, positions: Indices) -> Pick:
        """The samples at these positions of the batch."""
        targets = split_targets(self.targets, count(self.rows), positions)
        return Pick(take(self.rows, positions), targets)

    def read(self, x: Data, y: Data) -> tuple[Data, Data]:
        """The batch's inputs and targets."""
        rows = self.rows
        inputs = [_rows(x, member) for member in rows] if isinstance(rows, list) else _rows(x, rows)
        return inputs, _rows(y, rows) if self.targets is None else self.targets


def _rows(data: Data, rows: Any) -> Data:
    """NumPy's `take` is faster than indexing, but would first copy any other layout whole."""
    plain = type(data) is type(rows) is np.ndarray and rows.dtype.kind == "i"
    if plain and (flags := data.flags).c_contiguous and flags.aligned:
        return data.take(rows, 0)
    return take(data, rows)


class Sampler(ABC):
    """A batch function that chooses its indices before anything is read."""

    members = 0  # the size of the group that it makes of one set of samples; 0 if it makes none

    @abstractmethod
    def picks(self, y: Data, batch_size: int, rng: np.random.Generator) -> list[Pick]:
        """One epoch's batches."""

    def __call__(
        self, x: Data, y: Data, batch_size: int, rng: np.random.Generator
    ) -> Iterator[tuple[Data, Data]]:
        batch_size = whole("batch_size", batch_size)
        return (pick.read(x, y) for pick in self.picks(y, batch_size, rng))


@dataclass(frozen=True)
class Shuffled(Sampler):
    """Every sample once, in a new order each epoch. This is `train`'s default.

    With `join_last`, a last batch of one sample joins the batch before it. `train` sets that for
    nets with batch norm, to which a lone sample has no variance.
    """

    join_last: bool = False

    def picks(self, y: Data, batch_size: int, rng: np.random.Generator) -> list[Pick]:
        samples = count(y)
        starts = list(range(batch_size, samples, batch_size))
        if self.join_last and batch_size > 1 and starts and starts[-1] == samples - 1:
            starts.pop()
        order = rng.permutation(samples)
        bounds = zip([0, *starts], [*starts, samples], strict=True)
        return [Pick(order[start:end]) for start, end in bounds]


@dataclass(frozen=True)
class InOrder(Sampler):
    """Every sample once, as they lie. This is `evaluate`'s default."""

    def picks(self, y: Data, batch_size: int, rng: np.random.Generator) -> list[Pick]:
        return [Pick(rows) for rows in _cut(np.arange(count(y)), batch_size)]


@dataclass(frozen=True)
class BalancedPairs(Sampler):
    """Makes pairs out of samples and their classes: by turns alike (label 0) and different (1).

    An epoch has as many pairs as there are samples, and each sample comes first in one of them.
    Its partner is drawn from the rest of its class, or from all the other classes' samples. A
    sample that is alone in its class is in no alike pair; where most are, some sit an epoch out.
    """

    members = 2

    def picks(self, y: Data, batch_size: int, rng: np.random.Generator) -> list[Pick]:
        classes = _Classes(y, rng)
        classes.require_triplets("BalancedPairs")
        samples, numbers = len(classes.order), classes.numbers[classes.order]
        starts, sizes = classes.starts[numbers], classes.sizes[numbers]  # by place in the order
        places, different = rng.permutation(samples), np.arange(samples) % 2
        firsts = np.empty(samples, np.intp)
        firsts[0::2] = np.resize(places[sizes[places] > 1], len(firsts[0::2]))
        firsts[1::2] = places[~np.isin(places, firsts[0::2])][: samples // 2]
        start, size = starts[firsts], sizes[firsts]
        draw = rng.integers(np.where(different, samples - size, size - 1))
        outside, inside = (
            (start + size + draw) % samples,
            start + (firsts - start + 1 + draw) % size,
        )
        columns = classes.order[firsts], classes.order[np.where(different, outside, inside)]
        batches = (_cut(column, batch_size) for column in (*columns, different))
        return [Pick([a, b], labels) for a, b, labels in zip(*batches, strict=True)]


@dataclass(frozen=True)
class ClassBatches(Sampler):
    """Batches of `batch_size / per_class` classes with `per_class` samples each, for triplets.

    Every class is as likely as any other, and repeats a sample only when it has run out of them. A
    batch repeats a class only if there are too few. An epoch draws as many samples as there are,
    rounded up to whole batches.
    """

    per_class: int = 4

    def __post_init__(self) -> None:
        whole("per_class", self.per_class, least=2)

    def picks(self, y: Data, batch_size: int, rng: np.random.Generator) -> list[Pick]:
        slots, spare = divmod(batch_size, self.per_class)
        if spare or slots < 2:
            raise ValueError(
                f"batch_size must be a multiple of per_class, {self.per_class}, and at least "
                f"twice that; got {batch_size}"
            )
        classes = _Classes(y, rng)
        classes.require_triplets("ClassBatches")
        known, batches = len(classes.sizes), -(-len(classes.order) // batch_size)
        draws = (rng.choice(known, min(slots, known), replace=False) for _ in range(batches))
        chosen = np.concatenate([np.resize(draw, slots) for draw in draws])[:, None]
        dealt = _earlier_equals(chosen[:, 0])[:, None] * self.per_class + np.arange(self.per_class)
        rows = classes.order[classes.starts[chosen] + dealt % classes.sizes[chosen]]
        return [Pick(batch) for batch in rows.reshape(batches, batch_size)]


@dataclass(frozen=True)
class Mixed(Sampler):
    """Every sample once, in shuffled runs of `per_class` of one class, so that batches hold
    triplets however the set is sorted. This is `evaluate`'s default under `TripletCost`."""

    per_class: int = 4

    def __post_init__(self) -> None:
        whole("per_class", self.per_class, least=2)

    def picks(self, y: Data, batch_size: int, rng: np.random.Generator) -> list[Pick]:
        classes = _Classes(y, rng)
        length = max(min(self.per_class, batch_size // 2), 2)
        runs = np.cumsum(_earlier_equals(classes.numbers[classes.order]) % length == 0) - 1
        order = classes.order[np.argsort(rng.permutation(len(runs))[runs], kind="stable")]
        return [Pick(rows) for rows in _cut(order, batch_size)]


class _Classes:
    """The samples, class by class, and shuffled within each."""

    def __init__(self, y: Data, rng: np.random.Generator) -> None:
        self.numbers = class_numbers(y, len(y))
        self.sizes = np.bincount(self.numbers)
        self.starts = np.cumsum(self.sizes) - self.sizes
        shuffled = rng.permutation(len(y))
        self.order = shuffled[np.argsort(self.numbers[shuffled], kind="stable")]

    def require_triplets(self, sampler: str) -> None:
        if not 1 < len(self.sizes) < len(self.order):
            raise ValueError(
                f"{sampler} needs two classes or more, and two samples of some class; "
                f"y has {len(self.order)} samples of {len(self.sizes)} classes"
            )


def _earlier_equals(values: Indices) -> Indices:
    """For each value, how often it has come before."""
    order, counts = np.argsort(values, kind="stable"), np.empty_like(values)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts


def _cut(values: Indices, size: int) -> list[Indices]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def scoring_sampler(cost: Any, training_batch_fn: Any = None, x: Any = None) -> Sampler:
    """How the set `x` is cut into batches that suit the cost, for `evaluate` and for validation."""
    if isinstance(training_batch_fn, Sampler) and (members := training_batch_fn.members):
        ready_made = isinstance(x, (list, tuple)) and len(x) == members
        return InOrder() if ready_made else training_batch_fn
    if not isinstance(cost, TripletCost):
        return InOrder()
    by_class = isinstance(training_batch_fn, ClassBatches)
    return Mixed(training_batch_fn.per_class) if by_class else Mixed()
