"""Brings a data set to a net: checks it, cuts it into batches, and augments those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fastnn._arrays import as_batch, count, elements, take
from fastnn._options import whole
from fastnn._program import Program
from fastnn._samples import LazySamples, as_samples, check_counts, check_sample_size
from fastnn._types import Data, Size
from fastnn.sampling import Sampler

BatchFn = Callable[[Any, Any, int, "np.random.Generator"], Iterable[tuple[Any, Any]]]
Augment = Callable[[Any, Any, "np.random.Generator"], tuple[Any, Any]]
CHECKED_FLOATS = 1 << 20  # targets that are checked at a time


class Feed:
    """Each epoch's batches. They depend on `key` and the epoch, not on the epochs before."""

    def __init__(
        self,
        program: Program,
        x: Any,
        y: Any,
        batch_size: int | None,
        batch_fn: BatchFn,
        augment: Augment | None,
        key: int,
    ) -> None:
        for name, function in (("batch_fn", batch_fn), ("augment", augment)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function; got {function!r}")
        self.insize, self.outsize = program.insize, program.outsize
        self.batch_fn, self.augment, self.key = batch_fn, augment, key
        if isinstance(batch_fn, Sampler):
            size = self.insize[0] if batch_fn.members else self.insize
            x, y = as_samples(x, size, "x"), as_samples(y, self.outsize, "y")  # type: ignore[arg-type]
            if augment is None and count(x):
                check_sample_size(x, size, "x")  # type: ignore[arg-type]
            check_counts(x, y)
        self.x, self.y = x, y
        self.batch_size = _length(x, self.insize) if batch_size is None else batch_size
        self.batch_size = whole("batch_size", self.batch_size)

    def check_targets(self, cost: Any) -> None:
        """Finds a bad target before the first step, where targets reach the cost as they are."""
        as_they_are = isinstance(self.batch_fn, Sampler) and not self.batch_fn.members
        if as_they_are and self.augment is None and not isinstance(self.y, (list, LazySamples)):
            chunk = max(CHECKED_FLOATS // elements(self.outsize), 1)
            for start in range(0, len(self.y) if hasattr(cost, "check_targets") else 0, chunk):
                cost.check_targets(self.outsize, take(self.y, slice(start, start + chunk)))

    def epoch(self, number: int) -> tuple[Iterator[tuple[Data, Any]], int | None]:
        """The checked batches, and how many they are if that is known."""
        rng = np.random.default_rng([self.key, number])
        if not isinstance(self.batch_fn, Sampler):
            return self.prepared(self.batch_fn(self.x, self.y, self.batch_size, rng), number), None
        picks = self.batch_fn.picks(self.y, self.batch_size, rng)
        return self.prepared((pick.read(self.x, self.y) for pick in picks), number), len(picks)

    def prepared(self, batches: Iterable[Any], epoch: int) -> Iterator[tuple[Data, Any]]:
        for number, batch in enumerate(batches):
            x, y = _two(batch, "batch_fn must yield")
            if self.augment is not None:
                rng = np.random.default_rng([self.key, epoch, number + 1])
                x, y = _two(self.augment(x, y, rng), "augment must return")
            x = as_batch(x, self.insize, "x")
            if not count(x):
                raise ValueError("batch_fn yielded a batch with no samples")
            yield x, y


def _two(batch: Any, rule: str) -> tuple[Any, Any]:
    if not isinstance(batch, (tuple, list)) or len(batch) != 2:
        raise TypeError(f"{rule} (x, y); got {type(batch).__name__}")
    return batch[0], batch[1]


def _length(x: Any, insize: Size) -> int:
    return len(x[0] if isinstance(insize, list) and isinstance(x, (list, tuple)) else x)
