"""Checks of what costs and metrics compare: a net's outputs, and the targets that go with them."""

import math
from typing import Any

import numpy as np

from fastnn._arrays import as_floats, as_numbers
from fastnn._kernels import rowwise
from fastnn._types import AnyArray, Array, Shape


def as_output(out: Any) -> Array:
    array = as_floats(out, "out")
    if array.ndim == 0:
        raise ValueError(f"out must have one entry or row for each sample; got the number {out}")
    return array


def as_targets(y: Any, shape: Shape) -> Array:
    """Targets never broadcast, but (N,) and (N, 1) are one thing, as are grey images with and
    without their channel axis."""
    targets = as_floats(y, "y")
    if shape not in (targets.shape, (*targets.shape, 1)) and targets.shape != (*shape, 1):
        raise ValueError(f"y must have the output's shape, {shape}; got {targets.shape}")
    return targets.reshape(shape)


def outside_unit_range(values: AnyArray) -> str:
    """Names a value below 0 or above 1, if there is one."""
    outside = values[(values < 0) | (values > 1)]
    return f"{outside[0]:g}" if outside.size else ""


def check_unit_targets(targets: Array) -> None:
    if targets.size and not 0 <= targets.min() <= targets.max() <= 1:
        raise ValueError(f"y must lie in 0..1; it holds {outside_unit_range(targets) or 'nan'}")


def class_rows(y: Any, shape: Shape) -> Array:
    """Rows of probabilities, of an output's shape, from class numbers or from such rows."""
    if len(shape) < 2 or shape[-1] < 2:
        raise ValueError(
            f"the output must have two or more classes for each sample; got shape {shape}. "
            "For a single probability, use CrossEntropyCost"
        )
    labels = as_numbers(y, "y")
    if labels.shape == shape:
        rows = as_floats(labels, "y")
        check_unit_targets(rows)
        return rows
    if labels.shape not in (shape[:-1], (*shape[:-1], 1)):
        raise ValueError(
            f"y must hold class numbers, shape {shape[:-1]}, or rows of probabilities, "
            f"shape {shape}; got {labels.shape}"
        )
    if labels.dtype.kind == "f":
        wrong = labels[(labels != np.floor(labels)) | (np.abs(labels) >= shape[-1])]
        if wrong.size:
            raise ValueError(f"y holds the label {wrong[0]}, not one of the {shape[-1]} classes")
    return rowwise.one_hot(labels.reshape(shape[:-1]), shape[-1])


def as_pair_labels(y: Any, shape: Shape) -> Array:
    """The labels that go with distances of this shape."""
    if math.prod(shape[1:]) != 1:
        raise ValueError(
            f"expected one distance for each pair; got shape {shape}. End the net with a distance, "
            "as in MultiLayerNet([SiameseNet(tower), L2Distance()])"
        )
    labels = as_targets(y, shape)
    if labels.size and not 0 <= labels.min() <= labels.max() <= 1:
        hint = ". To make pairs from class labels, pass batch_fn=fastnn.sampling.BalancedPairs()"
        raise ValueError(
            "a pair's label is the distance wanted, 0 for alike and 1 for different; "
            f"y holds {outside_unit_range(labels) or 'nan'}{hint if labels.min() >= 0 else ''}"
        )
    return labels
