"""What a layer has learnt."""

import math
from typing import Any

import numpy as np

from fastnn._arrays import as_size
from fastnn._options import whole
from fastnn._types import AnyArray, Shape
from fastnn.plot.grid import image_grid


def filters(
    layer: Any,
    size: Shape | None = None,
    n: int = 100,
    columns: int | None = None,
    *,
    ax: Any = None,
) -> Any:
    """The weights into the first `n` units of an RBM, a dense layer or a convolution, as images.

    Each has its own scale, on which 0 is mid-grey and its largest weight black or white.

    Args:
        size: The image that a unit's inputs make: (height, width), or with 3 channels. By default
            a convolution's kernel, and otherwise a grey square.
        ax: Draws there, instead of in a new figure.
    """
    weight = layer.state().get("weight") if hasattr(layer, "state") else None
    if weight is None:
        raise TypeError(
            "layer must be an RBM, a dense layer or a convolution, such as net[0]; "
            f"got {type(layer).__name__}"
        )
    units = np.moveaxis(np.asarray(weight, float)[..., : whole("n", n)], -1, 0)
    largest = np.abs(units).max(axis=tuple(range(1, units.ndim)), keepdims=True)
    images = (units / np.where(largest > 0, largest, 1)).reshape(-1, *_image_size(units[0], size))
    return image_grid(images, columns=columns, value_range=(-1, 1), ax=ax)


def _image_size(unit: AnyArray, size: Any) -> Shape:
    square = (math.isqrt(unit.size),) * 2
    shape: Any = as_size(size, "size") if size is not None else unit.shape[:3]
    shape = square if size is None and unit.ndim == 1 else shape
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)) or math.prod(shape) != unit.size:
        raise ValueError(
            f"a unit has weights of shape {unit.shape}: pass size=(height, width) or "
            f"(height, width, 3) with {unit.size} values in all; got size={size}"
        )
    return tuple(shape)
