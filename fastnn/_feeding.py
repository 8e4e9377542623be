"""Brings a data set to a net: checks it, cuts it into batches, and augments those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from fastnn._arrays import as_batch, count, elements, take
from fastnn._augmenting import Augment, Augmented, Prepared, keeps_targets
from fastnn._options import whole
from fastnn._program import Program
from fastnn._ranks import Ranks
from fastnn._samples import LazySamples, as_samples, check_counts, check_sample_size, read_each
from fastnn._sharing import split_targets
from fastnn._types import Data, Indices, Size
from fastnn.sampling import InOrder, Pick, Sampler

BatchFn = Callable[[Any, Any, int, "np.random.Generator"], Iterable[tuple[Any, Any]]]
Batch = tuple[Any, ...]  # (x, y), or NOTHING
NOTHING: Batch = ()  # falls to a rank when there is too little to go round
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
            x, y = as_samples(x, size, "x"), _as_targets(y, self.outsize)  # type: ignore[arg-type]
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

    def epoch(self, epoch: int, skip: int, ranks: Ranks) -> tuple[Iterator[Batch], int | None]:
        """This rank's share of each batch after the first `skip`, and how many batches the epoch
        has if that is known. A user's `batch_fn` yields the skipped ones before this returns."""
        rng = np.random.default_rng([self.key, epoch])
        if not isinstance(self.batch_fn, Sampler):
            yielded = iter(self.batch_fn(self.x, self.y, self.batch_size, rng))
            for _ in islice(yielded, skip):
                pass
            batches = (self.prepared(batch, epoch, i) for i, batch in enumerate(yielded, skip))
            return batches if ranks.size == 1 else (self.sliced(b, ranks) for b in batches), None
        picks = self.batch_fn.picks(self.y, self.batch_size, rng)
        if ranks.size > 1:
            return self.shares(picks, epoch, skip, ranks), len(picks)
        read = enumerate(self.read(picks[skip:]), skip)
        return (self.prepared(batch, epoch, i) for i, batch in read), len(picks)

    def shares(self, picks: list[Pick], epoch: int, skip: int, ranks: Ranks) -> Iterator[Batch]:
        """An `Augmenter` gives each image the draws that it has in the whole batch. A user's
        function cannot do that, so it gets a generator of the rank's own."""
        augment = self.augment
        augmenter = augment if isinstance(augment, Augmented) and augment.is_plain else None

        def positions(pick: Pick) -> Indices:
            share = ranks.share(total := count(pick.rows))
            if augmenter and share:
                return augmenter.positions(share, total)
            return np.arange(share.start, share.stop)

        parts = (
            pick.part(own) if len(own := positions(pick)) else NOTHING for pick in picks[skip:]
        )
        for i, batch in enumerate(self.read(parts), skip):
            seed = [self.key, epoch, i + 1]
            if not batch:
                yield NOTHING
            elif augmenter:
                part = partial(augmenter.part, positions(picks[i]))
                yield treated(part, batch[0], batch[1], self.insize, seed)
            else:
                yield treated(augment, batch[0], batch[1], self.insize, [*seed, ranks.rank + 1])

    def sliced(self, batch: Batch, ranks: Ranks) -> Batch:
        (x, y), share = batch, ranks.share(count(batch[0]))
        if isinstance(y, list) and all(getattr(row, "shape", None) == self.outsize for row in y):
            y = np.asarray(y)  # rows, even if they are as many as they are long
        rows = slice(share.start, share.stop)
        return (take(x, rows), split_targets(y, count(x), rows)) if share else NOTHING

    def dealt(self, ranks: Ranks, separable: bool) -> Iterator[Batch]:
        """For scoring, the ranks take whole batches in turn. Yields once for each round. Where the
        figures cannot depend on the batches, these are made small enough to go round."""
        rng, size = np.random.default_rng([self.key, 0]), self.batch_size
        batches: Iterator[Any]
        if not isinstance(self.batch_fn, Sampler):
            batches = _in_turn(self.batch_fn(self.x, self.y, size, rng), ranks)
        else:
            drawn = not (self.augment is None or isinstance(self.augment, Prepared))
            if separable and type(self.batch_fn) is InOrder and not drawn:
                size = min(size, -(-count(self.y) // ranks.size))
            batches = self.read(_in_turn(self.batch_fn.picks(self.y, size, rng), ranks))
        for turn, batch in enumerate(batches):
            yield (
                NOTHING
                if batch is NOTHING
                else self.prepared(batch, 0, turn * ranks.size + ranks.rank)
            )

    def read(self, picks: Iterable[Any]) -> Iterator[Batch]:
        """NOTHING stays NOTHING."""
        return read_each(lambda pick: pick and pick.read(self.x, self.y), picks, [self.x, self.y])

    def prepared(self, batch: Any, epoch: int, number: int) -> Batch:
        x, y = _two(batch, "batch_fn must yield")
        if self.augment is None:
            x = as_batch(x, self.insize, "x")
        else:
            x, y = treated(self.augment, x, y, self.insize, [self.key, epoch, number + 1])
        if not count(x):
            raise ValueError("batch_fn yielded a batch with no samples")
        return x, y


def _as_targets(y: Any, outsize: Size) -> Data:
    """Classes may have names, for the samplers and costs that only compare them."""
    listed = isinstance(y, (list, tuple)) and y and isinstance(y[0], str)
    if listed or (hasattr(y, "dtype") and not isinstance(y, LazySamples)):
        names = np.asarray(y)
        if names.ndim and names.size and isinstance(names.flat[0], (str, bytes)):
            return names.astype(str)
    return as_samples(y, outsize, "y")


def _in_turn(items: Iterable[Any], ranks: Ranks) -> Iterator[Any]:
    """This rank's item of each round. The last round may have none for it."""
    dealt = 0
    for dealt, item in enumerate(items, 1):
        if (dealt - 1) % ranks.size == ranks.rank:
            yield item
    if 0 < dealt % ranks.size <= ranks.rank:
        yield NOTHING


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
