"""Turns what users pass into batches of a known size, and works on groups of arrays."""

import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import numpy as np

from fastnn._kernels.memory import empty
from fastnn._options import unpacked, whole
from fastnn._types import AnyArray, Array, Data, Shape, Size

MOST_AXES = 16
MOST_ELEMENTS = 2**40  # in one sample


def as_size(value: Any, name: str = "insize") -> Size:
    """A tuple of ints, or a list of sizes for a group."""
    value = unpacked(value)
    if not isinstance(value, (tuple, list)):
        return (whole(name, value),)
    if value and all(isinstance(member, (tuple, list)) for member in value):
        return [as_size(member, name) for member in value]
    shape = tuple(whole(f"each length in {name}", length) for length in value)
    if not 1 <= len(shape) <= MOST_AXES or math.prod(shape) > MOST_ELEMENTS:
        raise ValueError(
            f"{name} must have 1 to {MOST_AXES} axes and at most 2^40 elements; got {value!r}"
        )
    return shape


def as_array(x: Any, name: str) -> AnyArray:
    """`np.asarray`, but for input that it would misread or refuse without naming it."""
    if isinstance(x, np.ndarray) and hasattr(x, "mask") and np.any(x.mask):
        raise ValueError(f"{name} has masked values: fill them first, as with {name}.filled(0)")
    try:
        return np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None


def as_numbers(x: Any, name: str) -> AnyArray:
    """An array of real numbers. An array keeps its dtype and is not copied."""
    array = as_array(x, name)
    if array.dtype.kind in "fiub":
        return array
    if array.dtype == object and all(isinstance(item, Real) for item in array.flat):
        try:
            return array.astype(np.float64)
        except OverflowError:
            raise ValueError(f"{name} holds a number too large for any float") from None
    found = f"dtype {array.dtype}" if array.ndim else repr(x)
    raise TypeError(f"{name} must hold real numbers; got {found}")


def as_floats(x: Any, name: str) -> Array:
    """The form that kernels take: float32, C-ordered and aligned."""
    if type(x) is not np.ndarray or x.dtype != np.float32 or not x.flags.c_contiguous:
        x = as_numbers(x, name).astype(np.float32, order="C", copy=False)
    result: Array = x if x.flags.aligned else x.copy()
    return result


def pooled_copy(array: AnyArray) -> Array:
    """An aligned float32 copy."""
    result = empty(array.shape)
    result[...] = array
    return result


def check_samples(x: Any, size: Size, name: str, allow_one: bool = False) -> tuple[Data, bool]:
    """Views `x` as a batch of samples of `size`, and tells whether it was one sample alone."""
    if isinstance(size, tuple):
        return _check_array(as_numbers(x, name), size, name, allow_one)
    check_group(x, len(size), name)
    checked = [check_samples(x[i], size[i], f"{name}[{i}]", allow_one) for i in range(len(size))]
    counts = ["one alone" if alone else count(member) for member, alone in checked]
    if len(set(counts)) > 1:
        raise ValueError(f"the members of {name} must have as many samples each; got {counts}")
    return [member for member, _ in checked], checked[0][1]


def check_group(x: Any, members: int, name: str) -> None:
    if not isinstance(x, (list, tuple)):
        raise TypeError(
            f"{name} must be a group, a list or tuple of {members} arrays; got {type(x).__name__}"
        )
    if len(x) != members:
        raise ValueError(f"{name} must be a group of {members} arrays; got {len(x)}")


def _spellings(size: Shape) -> list[Shape]:
    """Grey images come with or without their channel axis."""
    if len(size) == 3 and size[2] == 1:
        return [size, size[:2]]
    return [size, (*size, 1)] if len(size) == 2 else [size]


def _check_array(x: AnyArray, size: Shape, name: str, allow_one: bool) -> tuple[AnyArray, bool]:
    if x.shape[1:] == size:
        return x, False
    spellings = _spellings(size)
    if allow_one and x.shape in spellings:
        return x.reshape(1, *size), True
    if x.shape[1:] in spellings or x.shape == (0,):
        return x.reshape(len(x), *size), False
    wanted = f"(N, {', '.join(map(str, size))})" + (f" or {size}" if allow_one else "")
    raise ValueError(f"{name} must have shape {wanted}; got {x.shape}{_hint(x.shape, size, name)}")


def _hint(shape: Shape, size: Shape, name: str) -> str:
    channels_first = (size[-1], *size[:-1]) if len(size) == 3 else (1, *size)
    if shape in _spellings(size):
        return f". That is one sample: make it a batch with {name}[None]"
    if shape[:-1] in _spellings(size):
        return f". Samples lie along the first axis: pass np.moveaxis({name}, -1, 0)"
    if len(size) > 1 and channels_first in (shape, shape[1:]):
        axis = len(shape) - len(channels_first)
        return f". Channels lie along the last axis: pass np.moveaxis({name}, {axis}, -1)"
    if len(size) == 1 and len(shape) > 2 and math.prod(shape[1:]) == size[0]:
        return f". Make each sample a vector with {name}.reshape(len({name}), -1)"
    if size == (1,) and len(shape) == 1:
        return f". Give each sample its own row with {name}[:, None]"
    return ""


def as_batch(x: Any, size: Size, name: str) -> Data:
    """A batch of samples of `size`, in the form that kernels take."""
    if type(x) is np.ndarray and x.shape[1:] == size:
        return as_floats(x, name)
    return each(lambda array: as_floats(array, name), check_samples(x, size, name)[0])


def each(function: Callable[..., Any], data: Data, *others: Data) -> Data:
    """Maps over the arrays of a group (a list, maybe nested), or over one array."""
    if isinstance(data, list):
        return [each(function, *members) for members in zip(data, *others, strict=True)]
    return function(data, *others)


def arrays_in(data: Data) -> Iterator[Any]:
    """The arrays of a group, or the shapes of its size."""
    if isinstance(data, list):
        for member in data:
            yield from arrays_in(member)
    else:
        yield data


def count(data: Data) -> int:
    """The number of samples."""
    return count(data[0]) if isinstance(data, list) else len(data)


def take(data: Data, which: Any) -> Data:
    """The samples that an index, a slice or an array of indices selects."""
    return each(lambda array: array[which], data)


def elements(size: Size) -> int:
    return sum(math.prod(shape) for shape in arrays_in(size))
