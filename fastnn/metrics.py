"""Measures of an output besides its cost."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastnn._options import choice
from fastnn.costs import as_output, as_targets, class_rows

Metric = Callable[[Any, Any], float]


def accuracy(out: Any, y: Any) -> float:
    """The share of samples whose largest output is at their class, a number or a row's largest.

    A single output is right when it is on the same side of 0.5 as its target. NaN is never right.
    """
    out = as_output(out)
    if out.ndim == 1 or out.shape[-1] == 1:
        targets = as_targets(y, out.shape)
        return float(np.mean(np.where(targets > 0.5, out > 0.5, out <= 0.5)))
    right = out.argmax(axis=-1) == class_rows(y, out.shape).argmax(axis=-1)
    return float(np.mean(right & ~np.isnan(out).any(axis=-1)))


def named_metrics(metrics: str | Metric | Iterable[str | Metric]) -> dict[str, Metric]:
    """From names, and from functions `f(out, y)` that give a batch's mean."""
    known: dict[str, Metric] = {"accuracy": accuracy}
    named: dict[str, Metric] = {}
    listed = isinstance(metrics, Iterable) and not isinstance(metrics, str)
    metric: Any
    for metric in metrics if listed else [metrics]:  # type: ignore[union-attr]
        function = metric if callable(metric) else known[choice("each metric", metric, known)]
        name = getattr(function, "__name__", type(function).__name__)
        if name in ("loss", *named):
            raise ValueError(f"metrics need names of their own; {name!r} is taken")
        named[name] = function
    return named
