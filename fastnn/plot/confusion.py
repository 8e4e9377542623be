"""Which classes are taken for which."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnn._arrays import as_numbers
from fastnn._options import flag, listed
from fastnn._types import Indices
from fastnn.plot._figure import PLAIN_TEXT, axes_for

MOST_CLASSES = 2000
MOST_LABELLED = 25  # with more classes, names and counts would overlap


def confusion_matrix(
    out: Any,
    y: Any,
    classes: Sequence[Any] | None = None,
    *,
    normalize: bool = False,
    ax: Any = None,
) -> Any:
    """Counts the samples of each true class (a row) by the class that was predicted (a column).

    Args:
        out: What `predict` gave, or class numbers.
        y: The true class numbers, or rows of probabilities.
        classes: The classes' names.
        normalize: Shows each row's shares instead of its counts.
        ax: Draws there, instead of in a new figure.
    """
    (predicted, n_out), (true, n_y) = _class_numbers(out, "out"), _class_numbers(y, "y")
    if len(predicted) != len(true):
        raise ValueError(f"out has {len(predicted)} samples, but y has {len(true)}")
    classes = None if classes is None else listed("classes", classes)
    n = max(n_out, n_y, 0 if classes is None else len(classes))
    if classes is not None and len(classes) < n:
        raise ValueError(f"classes must name all {n} classes; got {len(classes)} names")
    if n > MOST_CLASSES:
        raise ValueError(f"a confusion matrix shows at most {MOST_CLASSES:,} classes; got {n:,}")
    counts = np.bincount(true * n + predicted, minlength=n * n).reshape(n, n)
    normalize = flag("normalize", normalize)
    cells = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1) if normalize else counts

    inches = min(2.5 + 0.4 * n, 12)
    ax = axes_for(ax, inches, inches)
    ax.imshow(cells, cmap="Blues", vmin=0)
    ax.set(xlabel="predicted class", ylabel="true class")
    if n <= MOST_LABELLED:
        names = [str(name) for name in (range(n) if classes is None else classes)]
        slant = {} if classes is None else {"rotation": 45, "ha": "right"}
        ax.set_xticks(range(n), names, rotation_mode="anchor", **slant, **PLAIN_TEXT)
        ax.set_yticks(range(n), names, **PLAIN_TEXT)
        for (row, column), value in np.ndenumerate(cells):
            text = f"{value:.2f}" if normalize else str(value)
            color = "white" if value > cells.max() / 2 else "black"
            ax.text(column, row, text, ha="center", va="center", color=color, size=8)
    return ax.figure


def _class_numbers(values: Any, name: str) -> tuple[Indices, int]:
    """Each sample's class, and the least number of classes that there are."""
    array = as_numbers(values, name)
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"{name} must have shape (N,) or (N, classes); got {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite; it holds NaN or infinity")
    if array.size > len(array):
        return array.argmax(axis=1), array.shape[1]
    array = array.ravel()
    if 0 <= array.min() <= array.max() <= 1:  # one probability, as `accuracy` reads it
        return (array > 0.5).astype(np.intp), 2
    if (wrong := array[(array < 0) | (array % 1 != 0)]).size:
        raise ValueError(f"{name} must hold class numbers; it holds {wrong[0]}")
    return array.astype(np.intp), int(array.max()) + 1
