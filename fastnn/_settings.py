"""What makes two runs the same run, as flat data that JSON can hold."""

import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastnn._arrays import as_size
from fastnn._program import nets_in
from fastnn._ranks import Ranks
from fastnn._samples import LazySamples
from fastnn.optim import Optimizer
from fastnn.schedules import schedule_name

Settings = dict[str, Any]
PROBED_ROWS, PROBED_VALUES = 16, 256  # of an array, and of each of those rows
CHECKED_VALUES = 1 << 22  # an array of up to so many whole numbers or names is checked in full
CHECKSUM = " checksum"  # ends the name of such an array's setting
PROBE = " values"  # ends the name of a setting that may differ by rounding


def name_of(value: Any) -> str:
    """Of a function, or of an object's class."""
    return str(getattr(value, "__name__", type(value).__name__))


def is_builtin(value: Any) -> bool:
    return type(value).__module__.startswith("fastnn.")


def flattened(name: str, value: Any) -> Settings:
    """A built-in object gives its kind and each option; a user's code gives its name."""
    if value is None or isinstance(value, (bool, int, float, str)):
        return {name: value}
    if isinstance(value, (np.ndarray, np.generic)):
        return {name: value.tolist()}
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return _with_parts(name, f"{len(value)} items", {f"[{key}]": v for key, v in items})
    if not any(kind.__module__.startswith("fastnn.") for kind in type(value).__mro__):
        return {name: name_of(value)}
    options = {f".{key}": v for key, v in vars(value).items() if not key.startswith("_")}
    if isinstance(value, Optimizer) and callable(value.lr):
        options[".lr"] = schedule_name(value.lr)
    elif not is_builtin(value):  # attributes may be its working state
        options = {key: v for key, v in options.items() if key[1:] in _fields(value)}
    return _with_parts(name, name_of(value), options)


def _fields(value: Any) -> Mapping[str, Any]:
    return getattr(value, "__dataclass_fields__", {})


def _with_parts(name: str, summary: str, parts: dict[str, Any]) -> Settings:
    result = {name: summary}
    for suffix, part in parts.items():
        result |= flattened(name + suffix, part)
    return result


def of_cost(cost: Any) -> Settings:
    return flattened("cost", cost if is_builtin(cost) else schedule_name(cost))


def of_net(net: Any) -> Settings:
    kinds = {f"net.{prefix}kind": name_of(inner) for prefix, inner in nets_in(net)}
    return kinds | {
        f"net.{prefix}sizes": str([as_size(inner.insize()), as_size(inner.outsize())])
        for prefix, inner in nets_in(net)
    }


def of_data(name: str, data: Any) -> Settings:
    """Shapes, and a few figures that tell other values or another order. No image file is read."""
    if isinstance(data, (list, tuple)) and len(data) <= PROBED_ROWS:
        members = (of_data(f"{name}[{i}]", member) for i, member in enumerate(data))
        return {name: f"{len(data)} items"} | {k: v for each in members for k, v in each.items()}
    if not isinstance(data, (np.ndarray, LazySamples)):
        return {name: name_of(type(data))}
    result: Settings = {name: f"shape {tuple(data.shape)}"}
    if isinstance(data, np.ndarray) and data.dtype.kind in "fiub" and data.size and data.ndim:
        result[name + PROBE] = [
            _probe(data[row : row + 1]) for row in _spread(len(data), PROBED_ROWS)
        ]
    if isinstance(data, np.ndarray) and data.size <= CHECKED_VALUES and (exact := _exact(data)):
        result[name + CHECKSUM] = zlib.crc32(exact)
    return result


def _exact(data: Any) -> bytes:
    """The content, whatever its dtype, if rounding can have had no part in it."""
    if data.dtype.kind == "U":
        return "\0".join(data.flat).encode("utf-8", "surrogatepass")
    if data.dtype.kind in "iub" or (data.dtype.kind == "f" and _are_whole(data)):
        return bytes(data.astype("<i8").tobytes())
    return b""


def _are_whole(data: Any) -> bool:
    return bool(((data == np.floor(data)) & (np.abs(data) < np.float64(2**53))).all())


def _spread(length: int, most: int) -> Any:
    return np.linspace(0, length - 1, min(length, most)).astype(np.intp)


def _probe(row: Any) -> list[float]:
    """A sum in which each place has its own weight, and the size of its terms."""
    values = row.flat[_spread(row.size, PROBED_VALUES)].astype(float)
    terms = np.nan_to_num(values, posinf=0, neginf=0) * np.linspace(1, 2, len(values))
    return [float(terms.sum()), float(np.abs(terms).sum())]


def differences(theirs: Settings, ours: Settings, whose: str) -> Iterator[str]:
    """Settings that only `ours` has are passed over: a later release may add some."""
    for name, value in theirs.items():
        own = ours.get(name)
        if name.endswith(PROBE):
            if own is not None and not _close(np.array(value), np.array(own)):
                yield f"{whose} has other values in {name.removesuffix(PROBE)}, or another order"
        elif name.endswith(CHECKSUM) and own != value:
            yield f"{whose} has other values in {name.removesuffix(CHECKSUM)}, or another order"
        elif own != value:
            yield f"{whose} has {name}={value!r}, but this run has {name}={own!r}"


def longer_schedules(theirs: Settings, ours: Settings) -> Settings:
    """Our settings that name the same built-in schedule as theirs, but over more steps."""
    pattern, longer = r"((?:Cosine|OneCycle)\(.*steps=)(\d+)(.*)", {}
    for name in theirs.keys() & ours.keys():
        old, new = (re.fullmatch(pattern, str(settings[name])) for settings in (theirs, ours))
        if old and new and old.group(1, 3) == new.group(1, 3) and int(old[2]) < int(new[2]):
            longer[name] = ours[name]
    return longer


def require_same_settings(ranks: Ranks, settings: Settings) -> None:
    first = ranks.from_first(settings)
    with ranks.failing_together():
        if difference := next(differences(first, settings, "rank 0"), None):
            raise ValueError(f"all ranks must have the same net, data and options: {difference}")


def _close(theirs: Any, ours: Any) -> bool:
    """Data that was computed on another processor may have been rounded differently."""
    return theirs.shape == ours.shape and np.allclose(theirs, ours, 0, 1e-4 * theirs[:, 1].mean())
