"""What a benchmark row is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Work:
    """One library's side of a row, set up and ready to time."""

    run: Callable[[], Any]
    answer: Any  # a few numbers that every library must agree on
    repeats: int = 1  # how many times one `run` does the row's work


@dataclass
class Row:
    name: str
    title: str
    libraries: dict[str, Callable[[], Work]]  # "fastnn" and its peers; each imports its own library
    must: float | None = None  # ratios to the fastest peer
    goal: float | None = None
    flops: float = 0  # the floor is the plain arithmetic at peak, or the bytes at copy speed
    bytes: float = 0
    tolerance: float = 1e-3  # between the answers, as a share of their scale
    memory: bool = False  # measure the growth of peak memory over one `run`, not its time
