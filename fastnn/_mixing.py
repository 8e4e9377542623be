"""The labels' side of mixup."""

from typing import Any

import numpy as np

from fastnn._arrays import as_floats, as_numbers
from fastnn._outputs import class_rows
from fastnn._types import AnyArray, Array


def as_mixable(labels: Any, count: int, n_classes: int | None) -> Array:
    """Labels whose weighted mean makes sense, which that of class numbers does not."""
    if labels is None:
        raise ValueError("mixup needs labels, to mix them as it mixes the images")
    array = as_numbers(labels, "labels")
    if array.shape[:1] != (count,):
        raise ValueError(f"labels must have an entry for each of {count} images; got {array.shape}")
    one_each = array.shape[1:] in ((), (1,))
    if one_each and n_classes is not None:
        return class_rows(array, (count, n_classes))
    if one_each and array.dtype.kind in "iu":
        raise ValueError(
            "mixup cannot average class numbers: pass n_classes, or labels as one-hot rows. "
            "Labels that are quantities or probabilities must be floats"
        )
    return as_floats(array, "labels")


def mixed(values: AnyArray, weights: AnyArray) -> Array:
    """Each sample with the one before it, and the first with the last."""
    own = weights.astype(np.float32).reshape(-1, *[1] * (values.ndim - 1))
    return as_floats(own * values + (1 - own) * np.roll(values, 1, axis=0), "labels")
