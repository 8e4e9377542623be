"""Decodes an image file to the picture that a viewer shows."""

import io
import math
import os
import struct
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np

from fastnn._optional import optional
from fastnn._types import AnyArray

# Pillow reads the last two only with a plug-in. Without it they are errors, not left out unseen.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".heic", ".heif"),
)
ORIENTATION = 0x0112  # the EXIF tag
UPRIGHTING = {  # by orientation; from 5 on, the stored rows are the picture's columns
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
WHITES = {"I": 65535, "F": 1}  # of the grey modes that are deeper than 8 bits


@cache
def pillow(module: str = "Image") -> Any:
    return optional(f"PIL.{module}", "pillow", "ImageFolder")


def read_image(path: str, size: tuple[int, int]) -> AnyArray:
    """RGB uint8 of `size`, (height, width): the middle of the image, scaled to cover that."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError("it is not a regular file")
        with open(path, "rb") as file, pillow().open(file, formats=_formats()) as image:
            return np.asarray(_picture(image, *size))
    except (MemoryError, FileNotFoundError, PermissionError) as error:
        raise error if error.args else MemoryError(f"{path} is too large to decode") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        unknown = isinstance(error, pillow().UnidentifiedImageError)
        reason = "Pillow does not know its format" if unknown else error
        raise ValueError(f"{path} cannot be read as an image: {reason}") from error


def _formats() -> list[str]:
    """All but PostScript, which is a program that Pillow would run. A file's name may mislead."""
    pillow().init()
    return ["JPEG", "PNG", *(name for name in pillow().ID if name != "EPS")]


def _picture(image: Any, height: int, width: int) -> Any:
    """Everything that can wait is done after the image has been made small."""
    if image.format not in ("JPEG", "MPO"):
        image.load()  # a TIFF turns itself upright meanwhile, and drops the tag
    orientation = None
    with suppress(SyntaxError, struct.error):  # viewers skip broken EXIF data
        orientation = image.getexif().get(ORIENTATION)
    if orientation in (5, 6, 7, 8):
        height, width = width, height
    profile, (columns, rows) = image.info.get("icc_profile"), image.size
    scale = max(width / columns, height / rows)
    # A JPEG decodes several times faster at 1/2, 1/4 or 1/8 of its size.
    if draft := image.draft(None, (math.ceil(scale * columns), math.ceil(scale * rows))):
        columns, rows = draft[1][2:]  # in the small pixels, of which the last may be a part
        scale = max(width / columns, height / rows)
    image = _opaque(_in_8_bits(image))
    if (columns, rows) != (width, height):
        left, top = max(columns - width / scale, 0) / 2, max(rows - height / scale, 0) / 2
        box = left, top, columns - left, rows - top
        image = image.resize((width, height), pillow().Resampling.BILINEAR, box, reducing_gap=3)
    if orientation in UPRIGHTING:
        image = image.transpose(pillow().Transpose[UPRIGHTING[orientation]])
    if profile and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_8_bits(image: Any) -> Any:
    """Pillow's `convert` would clip these modes instead of scaling them."""
    if (white := WHITES.get(image.mode[0])) is None:
        return image
    values = np.asarray(image)
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"values of type {values.dtype.name} must lie in 0..{white}, or black and white are "
            f"unknown; got {values.min()} to {values.max()}"
        )
    grey = (values * np.float32(255 / white) + np.float32(0.5)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return pillow().fromarray(grey)


def _opaque(image: Any) -> Any:
    """Grey, RGB or CMYK, with white behind whatever was transparent."""
    if image.mode[-1] in "Aa" or "transparency" in image.info or image.mode == "P":
        image = image.convert("RGBA")
        white = pillow().new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> Any:
    """None for a profile that is sRGB already, broken, or for another mode: viewers skip those."""
    cms = pillow("ImageCms")
    try:
        source = cms.getOpenProfile(io.BytesIO(profile))
        if (source.profile.profile_description or "").startswith("sRGB"):
            return None
        return cms.buildTransform(source, cms.createProfile("sRGB"), mode, "RGB")
    except cms.PyCMSError:
        return None
