"""Batch functions: each yields one epoch's batches, for `train(..., batch_fn=...)`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnn._arrays import count, take
from fastnn._types import Data, Indices


class Pick(NamedTuple):
    """A batch that is chosen but not yet read."""

    rows: Indices | list[Indices]  # a list makes a group out of one set of samples
    targets: Any = None  # None means the rows of y

    def read(self, x: Data, y: Data) -> tuple[Data, Data]:
        rows = self.rows
        inputs = [take(x, member) for member in rows] if isinstance(rows, list) else take(x, rows)
        return inputs, take(y, rows) if self.targets is None else self.targets


class Sampler(ABC):
    """A batch function that chooses its indices before anything is read."""

    members = 0  # the size of the group that it makes of one set of samples; 0 if it makes none

    @abstractmethod
    def picks(self, y: Data, batch_size: int, rng: np.random.Generator) -> list[Pick]:
        """One epoch's batches."""

    def __call__(
        self, x: Data, y: Data, batch_size: int, rng: np.random.Generator
    ) -> Iterator[tuple[Data, Data]]:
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
        order = np.arange(count(y))
        return [Pick(order[start : start + batch_size]) for start in range(0, count(y), batch_size)]


def scoring_sampler(cost: Any, training_batch_fn: Any = None) -> Sampler:
    """How a set is cut into batches that suit the cost, for `evaluate` and for validation."""
    return InOrder()
