"""Options, optimizers and schedules as data that JSON can hold, and back.

A class goes by the name under which `fastnn` exports it. No other name is ever looked up.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

import fastnn
from fastnn.optim import Optimizer


def is_exported(value: object) -> bool:
    name = type(value).__name__
    return name in fastnn.__all__ and getattr(fastnn, name) is type(value)


def exported_class(name: Any) -> Any:
    if name not in fastnn.__all__ or not isinstance(kind := getattr(fastnn, name), type):
        raise ValueError(f"it holds a {name!r}, which this release of fastnn does not have")
    return kind


def _fields(rule: Any) -> dict[str, Any]:
    return {field.name: getattr(rule, field.name) for field in dataclasses.fields(rule)}


def is_plain(value: Any) -> bool:
    if dataclasses.is_dataclass(value):
        return is_exported(value) and all(map(is_plain, _fields(value).values()))
    return not callable(value) and not isinstance(value, Optimizer)


def as_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        options = {name: as_plain(field) for name, field in _fields(value).items()}
        return {"kind": type(value).__name__, "options": options}
    if isinstance(value, (tuple, list)):
        return [as_plain(member) for member in value]
    return value.item() if isinstance(value, np.generic) else value


def options_from(node: dict[str, Any]) -> dict[str, Any]:
    return {name: rule_from(v) if isinstance(v, dict) else v for name, v in node["options"].items()}


def rule_from(node: dict[str, Any]) -> Any:
    """An optimizer, a schedule, or the like."""
    if not dataclasses.is_dataclass(kind := exported_class(node["kind"])):
        raise ValueError(f"it has a {node['kind']} for an option")
    return kind(**options_from(node))  # type: ignore[operator]
