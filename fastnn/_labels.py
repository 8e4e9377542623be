"""Class labels, of which only equality matters. They never pass through float32."""

from typing import Any

import numpy as np

from fastnn._arrays import as_array
from fastnn._types import AnyArray, Indices


def as_labels(y: Any, samples: int, name: str = "y") -> AnyArray:
    """One whole number or string for each sample."""
    labels = as_array(y, name)
    if labels.shape not in ((samples,), (samples, 1)):
        hint = f". For one-hot rows, pass {name}.argmax(axis=1)" if labels.ndim == 2 else ""
        raise ValueError(
            f"{name} must hold one class for each of {samples} samples; "
            f"got shape {labels.shape}{hint}"
        )
    if labels.dtype == object:
        labels = np.array(labels.tolist())
    if labels.dtype.kind not in "fiubUS":
        raise TypeError(f"{name} must hold whole numbers or strings; got dtype {labels.dtype}")
    if labels.dtype.kind == "f" and (wrong := labels[labels != np.floor(labels)]).size:
        raise ValueError(f"{name} must hold classes, as whole numbers; it holds {wrong[0]:g}")
    return labels.reshape(samples)


def class_numbers(y: Any, samples: int, name: str = "y") -> Indices:
    """The labels as 0, 1, 2 and so on."""
    return np.unique(as_labels(y, samples, name), return_inverse=True)[1]


def has_triplet(y: Any) -> bool:
    """Whether two samples are of one class and a third is of another."""
    return 1 < len(np.unique(y)) < len(y)
