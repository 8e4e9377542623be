"""Checks of the options that users pass. Each returns the value in its plain form."""

import math
import os
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

T = TypeVar("T")
LARGEST_COUNT = 2**40


def whole(name: str, value: object, least: int = 1, most: int = LARGEST_COUNT) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number; got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}; got {value}")
    return int(value)


def real(
    name: str,
    value: object,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
) -> float:
    """A finite number within the bounds that are given."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    number = math.inf if isinstance(value, int) and value.bit_length() > 1023 else float(value)
    if (
        math.isfinite(number)
        and (least is None or number >= least)
        and (above is None or number > above)
        and (most is None or number <= most)
        and (below is None or number < below)
    ):
        return number
    bounds = {"at least": least, "above": above, "at most": most, "below": below}
    wanted = [f"{words} {bound}" for words, bound in bounds.items() if bound is not None]
    raise ValueError(f"{name} must be {' and '.join(['finite', *wanted])}; got {value}")


def non_negative(name: str, value: object) -> float:
    return real(name, value, least=0)


def positive(name: str, value: object) -> float:
    return real(name, value, above=0)


def fraction(name: str, value: object) -> float:
    """In [0, 1)."""
    return real(name, value, least=0, below=1)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (Integral, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def choice(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")
    return value


def as_path(path: str | os.PathLike[str]) -> str:
    """With "~" for the home folder. A number is refused: `open` would take it for a descriptor."""
    return os.path.expanduser(os.fsdecode(path))


def unpacked(value: Any) -> Any:
    """An array as a list, or as a number if it has no axes. Anything else is left as it is."""
    return value.tolist() if isinstance(value, np.ndarray) else value


def listed(name: str, value: object) -> list[Any]:
    """The items of anything that has them in an order, but for a string."""
    value = unpacked(value)
    if not isinstance(value, Iterable) or isinstance(value, (str, bytes, set, frozenset)):
        raise TypeError(f"{name} must be a list or tuple; got {value!r}")
    return list(value)


def pair(name: str, value: object, least: int = 1) -> tuple[int, int]:
    """One whole number for both axes, or one for each."""
    value = unpacked(value)
    if not isinstance(value, (tuple, list)):
        value = (value, value)
    if len(value) != 2:
        raise ValueError(f"{name} must be a whole number or a pair of them; got {value!r}")
    return whole(name, value[0], least), whole(name, value[1], least)


class Checked(Generic[T]):
    """An attribute that users may set at any time, checked whenever they do."""

    def __init__(self, check: Callable[[str, Any], T]) -> None:
        self.check = check

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, instance: object, value: object) -> None:
        vars(instance)[self.name] = self.check(self.name, value)

    if TYPE_CHECKING:  # without a __get__, Python reads the instance's dict at full speed

        def __get__(self, instance: object, owner: type) -> T: ...
