"""Data sets, which are read one batch at a time."""

from abc import ABC, abstractmethod
from typing import Any

from fastnn._arrays import arrays_in, as_numbers, check_group, check_samples, count, take
from fastnn._types import AnyArray, Data, Shape, Size


class LazySamples(ABC):
    """Samples that are made only when a slice or an array of indices asks for them."""

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def __getitem__(self, which: Any) -> AnyArray: ...

    def __len__(self) -> int:
        return self.shape[0]


def as_samples(x: Any, size: Size, name: str) -> Data:
    """Something to index: a group if `size` is one's. Nothing is read, and no size is checked."""
    if isinstance(size, list):
        check_group(x, len(size), name)
        group = [as_samples(x[i], size[i], f"{name}[{i}]") for i in range(len(size))]
        if len(set(counts := [len(member) for member in arrays_in(group)])) > 1:
            raise ValueError(f"the members of {name} must have as many samples each; got {counts}")
        return group
    samples = x if isinstance(x, LazySamples) else as_numbers(x, name)
    if not samples.shape:
        raise ValueError(f"{name} must hold samples along its first axis; got {x!r}")
    return samples


def check_sample_size(samples: Data, size: Size, name: str) -> None:
    lazy = any(isinstance(member, LazySamples) for member in arrays_in(samples))
    check_samples(take(samples, slice(1)) if lazy else samples, size, name)


def check_counts(x: Data, y: Data) -> None:
    if not count(x):
        raise ValueError("x has no samples")
    if count(x) != count(y):
        raise ValueError(f"x has {count(x)} samples, but y has {count(y)}")
