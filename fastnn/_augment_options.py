"""What augmentation is asked to do, and whether that suits a batch of images."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from fastnn._arrays import as_floats, as_numbers
from fastnn._options import choice, flag, fraction, pair, real, unpacked, whole
from fastnn._types import AnyArray, Shape

PRESETS = {  # the mean and the deviation, on a scale of 0 to 1
    "unit": ((0.0,), (1.0,)),
    "inception": ((0.5,), (0.5,)),
    "inception_v1": ((0.5,), (0.5,)),
    "densenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
LONGEST_SIDE = 1 << 20  # float32 still tells places within a pixel apart
MOST_VALUES = 1 << 31  # in one image with its border: the kernels' offsets are 32 bits wide
LARGEST_VALUE = 1e30  # of a range, a mean or a deviation, so that float32 has room
PROBED_IMAGES = 8  # of a batch, to see whether `value_range` is theirs


@dataclass(frozen=True)
class AugmentOptions:
    """Each is checked, and kept in a form that JSON can hold."""

    resize: Any = None
    horizontal_flip: bool = False
    vertical_flip: bool = False
    rotate: float = 0
    noise_probability: float = 0
    color_aug_probability: float = 0
    mixup: float = 0
    _: KW_ONLY
    crop: str = "batch"
    pad: int = 0
    shift: float = 0
    zoom: float = 0
    interpolation: str = "bilinear"
    preprocess: Any = None
    value_range: Any = None
    n_classes: int | None = None

    def __post_init__(self) -> None:
        for name in ("noise_probability", "color_aug_probability", "shift"):
            vars(self)[name] = real(name, getattr(self, name), least=0, most=1)
        vars(self).update(
            resize=None if self.resize is None else pair("resize", self.resize),
            horizontal_flip=flag("horizontal_flip", self.horizontal_flip),
            vertical_flip=flag("vertical_flip", self.vertical_flip),
            rotate=real("rotate", self.rotate, least=0, most=360),
            mixup=real("mixup", self.mixup, least=0, most=LARGEST_VALUE),
            crop=choice("crop", self.crop, ("batch", "image", "distorted")),
            pad=whole("pad", self.pad, least=0, most=LONGEST_SIDE),
            zoom=fraction("zoom", self.zoom),
            interpolation=choice("interpolation", self.interpolation, ("bilinear", "nearest")),
            preprocess=_as_preprocess(self.preprocess),
            value_range=None if self.value_range is None else as_value_range(self.value_range),
            n_classes=None if self.n_classes is None else whole("n_classes", self.n_classes, 2),
        )

    def _preparation(self) -> dict[str, Any] | None:
        """The options that `prepare` depends on, as JSON has them. None if it changes nothing."""
        if self.resize is None and self.preprocess is None:
            return None
        names = ("resize", "crop", "pad", "interpolation", "preprocess", "value_range")
        return {name: _listed(getattr(self, name)) for name in names}

    def _moves_pixels(self) -> bool:
        crops = self.resize or self.pad or self.crop == "distorted"
        flips = self.horizontal_flip or self.vertical_flip
        return bool(crops or flips or self.rotate or self.shift or self.zoom)

    def _output_size(self, height: int, width: int) -> tuple[int, int]:
        return (height, width) if self.resize is None else (self.resize[1], self.resize[0])

    def _output_shape(self, shape: Shape) -> Shape:
        """Of a batch, with a channel axis if it came with one."""
        count, height, width, channels = (*shape, 1)[:4]
        padded = height + 2 * self.pad, width + 2 * self.pad
        size = self._output_size(height, width)
        if self.crop != "distorted" and (size[0] > padded[0] or size[1] > padded[1]):
            raise ValueError(
                f"a crop of width {size[1]} and height {size[0]} does not fit in images of shape "
                f"{shape}, of width {padded[1]} and height {padded[0]} with any padding"
            )
        for rows, columns in (padded, size):
            values = (rows + 3) * (columns + 2) * channels
            if max(rows, columns) > LONGEST_SIDE or values >= MOST_VALUES:
                raise ValueError(
                    "an image may have sides of up to 2^20 pixels and fewer than 2^31 values; "
                    f"got {rows} x {columns} x {channels}"
                )
        if self.color_aug_probability and channels not in (1, 3):
            raise ValueError(
                f"color_aug_probability needs grey or RGB images; got {channels} channels"
            )
        return count, *size, *shape[3:]

    def _limits(self, images: AnyArray) -> tuple[float, float]:
        """Black and white."""
        if self.value_range is not None:
            black, white = self.value_range
            if images.size and _lies_outside(images, black, white):
                raise ValueError(
                    f"value_range is ({black:g}, {white:g}), but these {images.dtype} images hold "
                    f"{np.nanmin(images):g} to {np.nanmax(images):g}"
                )
            return black, white
        for name in ("preprocess", "color_aug_probability", "noise_probability"):
            if getattr(self, name) and images.dtype != np.uint8:
                raise ValueError(
                    f"{name} must know the range of images that are not uint8: for these, of "
                    f"{images.dtype}, pass value_range=(0, 1), (-1, 1), (0, 255) or the like"
                )
        return 0, 255

    def _scaling(self, channels: int, black: float, white: float) -> list[tuple[float, float]]:
        """The preprocessing, as each channel's gain and bias."""
        if self.preprocess is None:
            return [(1, 0)] * channels
        both = PRESETS.get(self.preprocess, self.preprocess)
        if (given := max(map(len, both))) not in (1, channels):
            raise ValueError(
                f"preprocess={self.preprocess!r} is for {given} channels; images have {channels}"
            )
        means, deviations = (values * (channels // len(values)) for values in both)
        return [
            (1 / (white - black) / deviation, -(black / (white - black) + mean) / deviation)
            for mean, deviation in zip(means, deviations, strict=True)
        ]


def _lies_outside(images: AnyArray, black: float, white: float) -> bool:
    """Floats may overshoot, as after resampling. A few of their rows tell if the scale is wrong."""
    if images.dtype == np.uint8:
        is_narrow = black > 0 or white < 255
        return is_narrow and not black <= images.min() <= images.max() <= white
    rows = images[:: -(-len(images) // PROBED_IMAGES), images.shape[1] // 2].astype(float)
    span = white - black
    return bool((((rows < black - span) | (rows > white + span)) & np.isfinite(rows)).any())


def _listed(value: Any) -> Any:
    return [_listed(part) for part in value] if isinstance(value, tuple) else value


def as_value_range(value: Any) -> tuple[float, float]:
    if not isinstance(value := unpacked(value), (tuple, list)) or len(value) != 2:
        raise ValueError(f"value_range must be (low, high); got {value!r}")
    low = real("value_range[0]", value[0], least=-LARGEST_VALUE)
    return low, real("value_range[1]", value[1], above=low, most=LARGEST_VALUE)


def _as_preprocess(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return None if value is None else choice("preprocess", value, PRESETS)
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"preprocess must be a preset's name or (mean, deviation); got {value!r}")
    means, deviations = (as_numbers(part, "preprocess").ravel().tolist() for part in value)
    lengths = {len(means), len(deviations)}
    if 0 in lengths or len(lengths - {1}) > 1:
        raise ValueError(f"preprocess needs as many means as deviations, or one; got {value!r}")
    return (
        tuple(real("preprocess's mean, on a scale of 0 to 1,", m, least=-1, most=1) for m in means),
        tuple(real("preprocess's deviation", d, least=1 / LARGEST_VALUE) for d in deviations),
    )


def as_images(images: Any) -> AnyArray:
    """A batch, (N, H, W) or (N, H, W, C), of any dtype."""
    batch = as_numbers(images, "images")
    shape, hint = batch.shape, ""
    if len(shape) == 2 or (len(shape) == 3 and shape[2] == 3 and min(shape[:2]) >= 16):
        hint = ". If that is one image, make it a batch with images[None]"
    elif len(shape) == 4 and shape[1] in (1, 3) and min(shape[2:]) >= 16:
        hint = ". Channels lie along the last axis: pass np.moveaxis(images, 1, -1)"
    if hint or len(shape) not in (3, 4) or 0 in shape[1:]:
        raise ValueError(f"images must have shape (N, H, W) or (N, H, W, C); got {shape}{hint}")
    return batch


def as_pixels(batch: AnyArray) -> AnyArray:
    """The form that the kernel takes: C-ordered uint8 or float32."""
    return np.ascontiguousarray(batch) if batch.dtype == np.uint8 else as_floats(batch, "images")
