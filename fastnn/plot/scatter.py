"""Embeddings, as points in the plane."""

import math
from typing import Any

import numpy as np

from fastnn._arrays import as_numbers
from fastnn._labels import as_labels
from fastnn._types import AnyArray
from fastnn.plot._figure import PLAIN_TEXT, axes_for

MOST_NAMED = 20  # classes with a colour of their own and a place in the legend
MOST_FITTED = 2000  # rows that the plane is fitted to


def embeddings(x: Any, labels: Any = None, *, classes: Any = None, ax: Any = None) -> Any:
    """A point for each row of `x`, coloured by its label. Longer vectors than two are projected
    on their first two principal components. `classes[label]` is a label's name in the legend."""
    rows = as_numbers(x, "x")
    if rows.ndim < 2 or not rows.size or not np.isfinite(rows).all():
        raise ValueError(f"x must hold finite vectors, shape (N, length); got shape {rows.shape}")
    rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    given = np.zeros(len(rows)) if labels is None else as_labels(labels, len(rows), "labels")
    values, numbers = np.unique(given, return_inverse=True)
    names = [_name(value, classes) for value in values.tolist()]
    points, titles = _in_the_plane(rows)

    ax = axes_for(ax, 6, 5)
    style = {"s": np.clip(20_000 / len(rows), 2, 25), "linewidths": 0}
    shades = numbers * 2 % 20 + numbers // 10 % 2  # the map's ten strong colours come first
    dots = ax.scatter(*points.T, c=shades, cmap="tab20", vmin=-0.5, vmax=19.5, **style)
    ax.set(xlabel=titles[0], ylabel=titles[1])
    ax.set_aspect("equal", adjustable="datalim")
    if labels is not None and len(values) <= MOST_NAMED:
        firsts = shades[np.unique(numbers, return_index=True)[1]]
        keys = [ax.plot([], [], "o", color=dots.to_rgba(shade))[0] for shade in firsts]
        legend = ax.legend(keys, ["-"] * len(keys), loc="center left", bbox_to_anchor=(1, 0.5))
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=name, **PLAIN_TEXT)  # `legend` itself may drop a name that starts with _
    return ax.figure


def _name(label: Any, classes: Any) -> str:
    label = label if isinstance(label, (str, bytes)) else int(label)
    try:
        if classes is not None and isinstance(label, int) and label < 0:
            return str(label)  # no counting from the end
        return str(label if classes is None else classes[label])
    except (LookupError, TypeError):
        raise ValueError(f"classes has no name for the label {label!r}") from None


def _in_the_plane(rows: AnyArray) -> tuple[AnyArray, list[str]]:
    """The points, and the titles of their two axes."""
    if rows.shape[1] <= 2:
        return np.pad(rows.astype(float), [(0, 0), (0, 2 - rows.shape[1])]), ["x[:, 0]", "x[:, 1]"]
    sample = rows[np.random.default_rng(0).permutation(len(rows))[:MOST_FITTED]].astype(float)
    centre = sample.mean(axis=0)
    centred = np.vstack([sample - centre, np.zeros_like(centre)])  # two rows at least
    _, lengths, directions = np.linalg.svd(centred, full_matrices=False)
    shares = lengths[:2] ** 2 / (np.sum(lengths**2) or 1)
    parts = np.array_split(rows, -(-len(rows) // MOST_FITTED))
    points = np.concatenate([(part - centre) @ directions[:2].T for part in parts])
    return points, [
        f"component {i + 1} ({share:.0%} of variance)" for i, share in enumerate(shares)
    ]
