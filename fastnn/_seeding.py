"""The one random stream from which weights, dropout, sampling and shuffling start."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from fastnn._options import whole
from fastnn._types import Seed

_stream: np.random.Generator | None = None  # made on first use: numpy.random is slow to import
_forks = 0
_detour: ContextVar[np.random.Generator | None] = ContextVar("fastnn stream", default=None)


def seed(n: int) -> None:
    """Makes weights, dropout, sampling and shuffling repeatable."""
    global _stream, _forks
    _stream, _forks = np.random.default_rng(whole("seed", n, least=0, most=2**128)), 0


def generator(seed: Seed = None) -> np.random.Generator:
    """The generator for a `seed=` argument."""
    global _stream
    if isinstance(seed, np.random.Generator):
        return seed
    if seed is not None:
        return np.random.default_rng(whole("seed", seed, least=0, most=2**128))
    if _stream is None:
        _stream = np.random.default_rng()
    return _detour.get() or _stream


@contextmanager
def own_stream(seed: Seed) -> Iterator[None]:
    """Draws inside come from `seed`, and leave the one stream where it is."""
    token = _detour.set(generator(seed))
    try:
        yield
    finally:
        _detour.reset(token)


def new_key(seed: Seed = None) -> int:
    """64 random bits, for the kernels' counter-based generator."""
    return int(generator(seed).bit_generator.random_raw())


def _count_fork() -> None:
    global _forks
    _forks += 1


def _branch_off() -> None:
    """Gives a forked child a stream of its own, repeatably, and leaves the parent's as it is."""
    global _stream, _forks
    if _stream is not None:
        _stream, _forks = np.random.default_rng([new_key(), _forks]), 0


os.register_at_fork(before=_count_fork, after_in_child=_branch_off)
