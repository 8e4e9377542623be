"""What training changes besides a net's `state`: optimizers' memories, options, random streams."""

import random
from collections import deque
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from fastnn._architecture import TRAINING_OPTIONS
from fastnn._arrays import pooled_copy
from fastnn._builtin import Builtin
from fastnn._plain_data import as_plain, is_plain, rule_from
from fastnn._ranks import Ranks
from fastnn._seeding import generator
from fastnn._settings import Settings, flattened, is_builtin
from fastnn.layers.base import Layer
from fastnn.optim import Progress

OPTIONS = (*(name for name in TRAINING_OPTIONS if name != "pretraining"), "_frozen")
OWN_CODE = "own code"  # stands for an option that no file can hold
DEEPEST_SEARCH = 6  # attributes, lists and dicts between a user's net and a built-in one
LONGEST_SEARCHED = 10_000  # a longer list or dict holds data, not layers


def builtins_in(net: Any) -> dict[str, Builtin]:
    """By their shortest paths, as "net.0.2". A user's net may keep some in its attributes."""
    found: dict[str, Builtin] = {}
    waiting, seen = deque([("net", net, 0)]), {id(net)}
    while waiting:
        path, value, depth = waiting.popleft()
        if isinstance(value, Builtin):
            found[path], depth = value, 0
        for key, part in _parts_of(value) if depth < DEEPEST_SEARCH else ():
            if id(part) not in seen:
                seen.add(id(part))
                waiting.append((f"{path}.{key}", part, depth + 1))
    return found


def _parts_of(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Builtin):
        children = list(enumerate(getattr(value, "_children", ())))
        return children if is_builtin(value) else [*children, *vars(value).items()]
    if isinstance(value, (list, tuple, dict)):
        if len(value) > LONGEST_SEARCHED:
            return ()
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return ((key if isinstance(key, str) else i, part) for i, (key, part) in enumerate(items))
    opaque = isinstance(value, (type, ModuleType)) or is_builtin(value)
    return () if opaque else getattr(value, "__dict__", {}).items()


def _learners(net: Any) -> dict[str, Layer]:
    nets = builtins_in(net).items()
    return {path: layer for path, layer in nets if isinstance(layer, Layer) and layer._state}


def progress_of(net: Any) -> dict[str, Any]:
    """Each layer's moments and step counts."""
    return {path: dict(vars(layer._progress)) for path, layer in _learners(net).items()}


def prepared_progress(net: Any, saved: dict[str, Any]) -> list[tuple[Layer, Progress]]:
    """What to give each layer. Changes nothing."""
    layers = _learners(net)
    if odd := sorted(layers.keys() ^ saved.keys()):
        raise ValueError(f"only one of the two nets has a layer with weights at {odd[0]}")
    result = []
    for path, layer in layers.items():
        moments = {name: pooled_copy(array) for name, array in saved[path]["moments"].items()}
        result.append((layer, Progress(**saved[path] | {"moments": moments})))
    return result


def copy_progress_from_first(ranks: Ranks, net: Any) -> None:
    for layer, progress in prepared_progress(net, ranks.from_first(progress_of(net))):
        layer._progress = progress


class Options:
    """The nets' rates, rules and freezing, which a callback may change in the course of a run."""

    def __init__(self, net: Any) -> None:
        self.places = {
            f"{path}.{name.lstrip('_')}": (inner, name)
            for path, inner in builtins_in(net).items()
            for name in OPTIONS
            if name in vars(inner)
        }

    def values(self) -> dict[str, Any]:
        return {key: getattr(inner, name) for key, (inner, name) in self.places.items()}

    def settings(self) -> Settings:
        return {
            k: v for key, value in self.values().items() for k, v in flattened(key, value).items()
        }

    def changes(self, start: Settings) -> dict[str, Any]:
        """The options that are no longer as in `start`."""
        changed = {
            key: value
            for key, value in self.values().items()
            if any(start.get(name, v) != v for name, v in flattened(key, value).items())
        }
        return {key: as_plain(v) if is_plain(v) else OWN_CODE for key, v in changed.items()}

    def prepared(self, changes: dict[str, Any]) -> dict[str, Any]:
        return {key: rule_from(v) if isinstance(v, dict) else v for key, v in changes.items()}

    def apply(self, values: dict[str, Any]) -> None:
        for key, value in values.items():
            inner, name = self.places[key]
            if name == "_frozen":
                inner.freeze_below(value)  # type: ignore[attr-defined]
            else:
                setattr(inner, name, value)


def streams() -> dict[str, Any]:
    """The global random streams, from which a user's functions may draw."""
    version, words, normal = random.getstate()
    return {
        "fastnn": generator().bit_generator.state,
        "numpy": np.random.get_state(legacy=False),
        "python": [version, np.array(words, np.uint32), normal],
    }


def set_streams(saved: dict[str, Any]) -> None:
    version, words, normal = saved["python"]
    generator().bit_generator.state = saved["fastnn"]
    np.random.set_state(saved["numpy"])
    random.setstate((version, tuple(words.tolist()), normal))
