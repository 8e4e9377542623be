"""Brings a data set to a net: checks it, cuts it into batches, and augments those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fastnn._arrays import as_batch, count, elements, take
from fastnn._augmenting import Augment, Prepared, keeps_targets
from fastnn._options import whole
from fastnn._program import Program
from fastnn._samples import LazySamples, as_samples, check_counts, check_sample_size, read_each
from fastnn._types import Data, Size
from fastnn.sampling import Sampler

BatchFn = Callable[[Any, Any, int, "np.random.Generator"], Iterable[tuple[Any, Any]]]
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
        if not callable(batch_fn):
            raise TypeError(f"batch_fn must be a function; got {batch_fn!r}")
        self.insize, self.outsize = program.insize, program.outsize
        self.batch_fn, self.augment, self.key = batch_fn, augment, key
        if isinstance(batch_fn, Sampler):
            size = self.insize[0] if batch_fn.members else self.insize
            x, y = as_samples(x, size, "x"), as_samples(y, self.outsize, "y")  # type: ignore[arg-type]
            if augment is None and count(x):
                check_sample_size(x, size, "x")  # type: ignore[arg-type]
            check_counts(x, y)
            if isinstance(augment, Prepared):  # or a bad validation set would cost an epoch
                first = take(x, slice(1))
                treated(augment, [first] * batch_fn.members or first, None, self.insize, [])
        self.x, self.y = x, y
        self.batch_size = _length(x, self.insize) if batch_size is None else batch_size
        self.batch_size = whole("batch_size", self.batch_size)

    def check_targets(self, cost: Any) -> None:
        """Finds a bad target before the first step, where targets reach the cost as they are."""
        as_they_are = isinstance(self.batch_fn, Sampler) and not self.batch_fn.members
        as_they_are = as_they_are and keeps_targets(self.augment)
        if as_they_are and not isinstance(self.y, (list, LazySamples)):
            chunk = max(CHECKED_FLOATS // elements(self.outsize), 1)
            for start in range(0, len(self.y) if hasattr(cost, "check_targets") else 0, chunk):
                cost.check_targets(self.outsize, take(self.y, slice(start, start + chunk)))

    def epoch(self, number: int) -> tuple[Iterator[tuple[Data, Any]], int | None]:
        """The checked batches, and how many they are if that is known."""
        rng = np.random.default_rng([self.key, number])
        if not isinstance(self.batch_fn, Sampler):
            return self.prepared(self.batch_fn(self.x, self.y, self.batch_size, rng), number), None
        picks = self.batch_fn.picks(self.y, self.batch_size, rng)
        batches = read_each(lambda pick: pick.read(self.x, self.y), picks, [self.x, self.y])
        return self.prepared(batches, number), len(picks)

    def prepared(self, batches: Iterable[Any], epoch: int) -> Iterator[tuple[Data, Any]]:
        for number, batch in enumerate(batches):
            x, y = _two(batch, "batch_fn must yield")
            x, y = treated(self.augment, x, y, self.insize, [self.key, epoch, number + 1])
            if not count(x):
                raise ValueError("batch_fn yielded a batch with no samples")
            yield x, y


def treated(
    augment: Augment | None, x: Any, y: Any, insize: Size, seed: list[int]
) -> tuple[Data, Any]:
    """One batch as the net takes it. Its draws depend on `seed` alone."""
    if augment is None:
        return as_batch(x, insize, "x"), y
    x, y = _two(augment(x, y, np.random.default_rng(seed)), "augment must return")
    try:
        return as_batch(x, insize, "x"), y
    except (TypeError, ValueError) as error:
        raise type(error)(f"after augment or the net's preprocessing, {error}") from None


def _two(batch: Any, rule: str) -> tuple[Any, Any]:
    if not isinstance(batch, (tuple, list)) or len(batch) != 2:
        raise TypeError(f"{rule} (x, y); got {type(batch).__name__}")
    return batch[0], batch[1]


def _length(x: Any, insize: Size) -> int:
    return len(x[0] if isinstance(insize, list) and isinstance(x, (list, tuple)) else x)
