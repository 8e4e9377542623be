"""Data sets, which are read one batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from fastnn._arrays import arrays_in, as_numbers, check_group, check_samples, count, take
from fastnn._types import AnyArray, Data, Shape, Size

T = TypeVar("T")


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


def is_lazy(samples: Data) -> bool:
    return any(isinstance(member, LazySamples) for member in arrays_in(samples))


def check_sample_size(samples: Data, size: Size, name: str) -> None:
    check_samples(take(samples, slice(1)) if is_lazy(samples) else samples, size, name)


def check_counts(x: Data, y: Data) -> None:
    if not count(x):
        raise ValueError("x has no samples")
    if count(x) != count(y):
        raise ValueError(f"x has {count(x)} samples, but y has {count(y)}")


def read_each(read: Callable[[Any], T], requests: Iterable[Any], samples: Data) -> Iterator[T]:
    """Where `samples` are lazy, another thread reads the next while the caller uses this one.

    So `read` must draw no random number and look at no net. Its error comes in its own turn.
    """
    if not is_lazy(samples):
        yield from map(read, requests)
        return
    with ThreadPoolExecutor(1, "fastnn reader") as reader:
        reading: Future[T] | None = None
        for request in requests:
            ready = [] if reading is None else [reading.result()]
            reading = reader.submit(read, request)
            yield from ready
        if reading is not None:
            yield reading.result()
