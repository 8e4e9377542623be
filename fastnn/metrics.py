"""Measures of an output besides its cost."""

import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastnn._arrays import as_numbers
from fastnn._labels import as_labels
from fastnn._options import choice, real, unpacked, whole
from fastnn._outputs import as_output, as_pair_labels, as_targets, class_rows
from fastnn._types import AnyArray
from fastnn.costs import SLACK
from fastnn.distance import knn

__all__ = ["Verification", "WholeSet", "accuracy", "recall_at_k", "verification"]

Metric = Callable[[Any, Any], float]
NEIGHBOURS_HELD = 1 << 22  # at a time


class NoMatchError(ValueError):
    """No query has anything of its class to find."""


def accuracy(out: Any, y: Any) -> float:
    """The share of samples whose largest output is at their class, a number or a row's largest.

    A single output is right when it is on the same side of 0.5 as its target. NaN is never right.
    """
    out = as_output(out)
    if out.ndim == 1 or out.shape[-1] == 1:
        targets = as_targets(y, out.shape)
        return float(np.mean(np.where(targets > 0.5, out > 0.5, out <= 0.5)))
    rows = class_rows(y, out.shape)
    if np.shape(y) == out.shape and (np.abs(rows.sum(axis=-1) - 1) > SLACK).any():
        raise ValueError(
            "accuracy needs one class for each sample, but a row of y does not sum to 1. For "
            "several labels a sample, pass a function: lambda out, y: np.mean((out > 0.5) == y)"
        )
    right = out.argmax(axis=-1) == rows.argmax(axis=-1)
    return float(np.mean(right & ~np.isnan(out).any(axis=-1)))


def recall_at_k(
    embeddings: Any, labels: Any, k: int = 1, *, gallery: Any = None, metric: str = "l2"
) -> float:
    """The share of samples that have one of their class among their `k` nearest.

    Each is looked up among all the others, or in `gallery`, which is `(embeddings, labels)`.
    Samples with none of their class to find are left out.
    """
    k, (queries, classes) = whole("k", k), _labelled(embeddings, labels, "")
    if own := gallery is None:
        database, known = queries, classes
    elif isinstance(gallery, (tuple, list)) and len(gallery) == 2:
        database, known = _labelled(gallery[0], gallery[1], "the gallery's ")
    else:
        raise TypeError(f"gallery must be (embeddings, labels); got {type(gallery).__name__}")
    names, sizes = np.unique(known, return_counts=True)
    findable = np.count_nonzero(np.isin(classes, names[sizes > own]))
    if not findable:
        raise NoMatchError("recall needs a sample that has another of its class to find")
    hits, wanted = 0, min(k + own, len(database))
    step = max(NEIGHBOURS_HELD // wanted, 1)
    for start in range(0, len(queries), step):
        found = knn(queries[start : start + step], database, wanted, metric)[1]
        rows = np.arange(start, start + len(found))[:, None]
        right = known[found] == classes[rows]
        if own:  # among equal rows, a sample need not be its own nearest
            right &= (found != rows) & (np.cumsum(found != rows, axis=1) <= k)
        hits += int(right.any(axis=1).sum())
    return hits / int(findable)


def _labelled(embeddings: Any, labels: Any, whose: str) -> tuple[AnyArray, AnyArray]:
    rows = as_numbers(embeddings, f"{whose}embeddings")
    if rows.ndim < 2:
        raise ValueError(f"{whose}embeddings must have shape (N, length); got {rows.shape}")
    classes = as_labels(labels, len(rows), f"{whose}labels")
    return rows.reshape(len(rows), math.prod(rows.shape[1:])), classes


class Verification(NamedTuple):
    """The result of calling pairs alike at a distance of `threshold` or less."""

    accuracy: float
    threshold: float
    false_accepts: float  # the share of the different pairs that are called alike; NaN if none
    false_rejects: float  # the share of the alike pairs that are called different; NaN if none


def verification(distances: Any, labels: Any, threshold: float | None = None) -> Verification:
    """Scores pairs, labelled 0 for alike and 1 for different, by their distances.

    Without a `threshold` it takes the most accurate one, midway between two distances. That
    flatters these pairs, so choose it on some pairs and pass it in to score others.
    """
    distances = as_output(distances)
    labels = as_pair_labels(labels, distances.shape).ravel()
    if not len(labels) or not np.isfinite(distances).all():
        raise ValueError("distances must hold one or more values, all finite")
    distances, different = distances.ravel().astype(float), labels > 0.5
    if threshold is None:
        threshold = _best_threshold(distances, different)
    wrong = (distances <= real("threshold", threshold)) == different
    kinds = wrong[different], wrong[~different]
    rates = (float(kind.mean()) if kind.size else math.nan for kind in kinds)
    return Verification(float(np.mean(~wrong)), float(threshold), *rates)


def _best_threshold(distances: AnyArray, different: AnyArray) -> float:
    values, ranks = np.unique(distances, return_inverse=True)
    gains = np.cumsum(np.bincount(ranks, np.where(different, -1, 1)))  # of accepting up to each
    best = int(gains.argmax())
    if gains[best] < 0:  # it is best to accept none
        return float(values[0] - max(abs(values[0]), 1))
    return float(values[best : best + 2].mean())


class WholeSet:
    """Marks a metric `f(out, y)` that needs all of a set's outputs at once, not batch by batch."""

    def __init__(self, function: Metric, name: str | None = None) -> None:
        self.function, self.__name__ = function, name or _name_of(function)

    def __call__(self, out: Any, y: Any) -> float:
        return self.function(out, y)


def _verification_accuracy(out: Any, y: Any) -> float:
    return verification(out, y).accuracy


def _name_of(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__name__", type(function).__name__))


def _as_metric(metric: Any) -> Metric:
    if isinstance(metric, str) and (k := re.fullmatch(r"recall@([1-9]\d*)", metric)):
        return WholeSet(partial(recall_at_k, k=int(k[1])), metric)
    if getattr(metric, "func", metric) is recall_at_k:
        return WholeSet(metric)
    if metric is verification or (isinstance(metric, str) and metric == "verification"):
        return WholeSet(_verification_accuracy, "verification")
    if callable(metric):
        return metric  # type: ignore[no-any-return]
    choice("each metric", metric, ("accuracy", "verification", "recall@1", "recall@5"))
    return accuracy


def named_metrics(metrics: str | Metric | Iterable[str | Metric]) -> dict[str, Metric]:
    """From names, and from functions `f(out, y)` that give a batch's mean."""
    named: dict[str, Metric] = {}
    metrics = unpacked(metrics)
    listed = isinstance(metrics, Iterable) and not isinstance(metrics, str)
    for function in map(_as_metric, metrics if listed else [metrics]):
        if (name := _name_of(function)) in ("loss", *named):
            raise ValueError(f"metrics need names of their own; {name!r} is taken")
        named[name] = function
    return named
