"""Many images as one picture."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnn._augment_options import as_images, as_value_range
from fastnn._options import listed, whole
from fastnn._types import AnyArray
from fastnn.plot._figure import PLAIN_TEXT, axes_for

MOST_IMAGES = 4096
MOST_INCHES = 12
CAPTION_ROOM = 0.25  # above each image, as a share of its height


def image_grid(
    images: Any,
    titles: Sequence[Any] | None = None,
    columns: int | None = None,
    *,
    value_range: tuple[float, float] | None = None,
    cmap: str = "gray",
    ax: Any = None,
) -> Any:
    """Grey or RGB images side by side, all on one scale.

    Args:
        titles: One for each image.
        value_range: What is drawn as black and as white. By default 0 and 255 for uint8, and
            otherwise the least and the greatest value.
        cmap: matplotlib's colour map for grey images.
        ax: Draws there, instead of in a new figure.
    """
    batch = _as_images(images)
    count, height, width, channels = batch.shape
    if titles is not None and len(titles := listed("titles", titles)) != count:
        raise ValueError(
            f"titles must have one entry for each of {count} images; got {len(titles)}"
        )
    columns = math.ceil(math.sqrt(count)) if columns is None else whole("columns", columns)
    columns = min(columns, count)
    rows, (low, high) = math.ceil(count / columns), _limits(batch, value_range)

    gap = max(width // 16, 1)
    above = gap if titles is None else math.ceil(CAPTION_ROOM * height)
    tops = np.arange(count) // columns * (above + height) + above
    lefts = np.arange(count) % columns * (gap + width)
    sheet = np.full((tops[-1] + height, columns * (gap + width) - gap, channels), np.nan, "f")
    for image, top, left in zip(batch, tops, lefts, strict=True):
        sheet[top : top + height, left : left + width] = (image.astype(float) - low) / (high - low)

    inches = min(1.2 * max(rows, columns, 2), MOST_INCHES) / max(sheet.shape[:2])
    ax = axes_for(ax, max(inches * sheet.shape[1], 1), max(inches * sheet.shape[0], 1))
    if channels == 3:  # the gaps are transparent, as NaN is under a colour map
        sheet = np.dstack([np.nan_to_num(sheet).clip(0, 1), ~np.isnan(sheet).any(axis=2)])
    ax.imshow(sheet, cmap=cmap, vmin=0, vmax=1)
    for title, top, left in zip([] if titles is None else titles, tops, lefts, strict=False):
        middle = left + (width - 1) / 2
        ax.text(middle, top - 0.5, str(title), ha="center", va="bottom", size=8, **PLAIN_TEXT)
    ax.set_axis_off()
    return ax.figure


def _as_images(images: Any) -> AnyArray:
    has_length = hasattr(images, "__len__") and getattr(images, "shape", None) != ()
    if has_length and not 0 < len(images) <= MOST_IMAGES:  # before any is read
        raise ValueError(f"images must hold 1 to {MOST_IMAGES:,} images; got {len(images):,}")
    given = as_images(images)
    batch = given[..., None] if given.ndim == 3 else given
    if batch.shape[3] not in (1, 3):
        raise ValueError(f"images must be grey or RGB; got shape {given.shape}")
    return batch


def _limits(batch: AnyArray, value_range: Any) -> tuple[float, float]:
    if value_range is not None:
        return as_value_range(value_range)
    if batch.dtype == np.uint8:
        return 0, 255
    finite = batch[np.isfinite(batch)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    return (low, high) if low < high else (low - 1, high + 1)
