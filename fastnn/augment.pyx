"""Augments batches of images: checks them, makes the draws, and has them rendered."""

from dataclasses import replace
from itertools import count

import numpy as np

from fastnn._kernels.memory cimport empty

from fastnn._arrays import as_numbers, each
from fastnn._augment_options import AugmentOptions, as_images, as_pixels
from fastnn._kernels.draws import central_draws, random_draws
from fastnn._kernels.rendering import Rendering
from fastnn._mixing import as_mixable, mixed
from fastnn._options import pair
from fastnn._seeding import new_key

__all__ = ["Augmenter", "augment", "center_crop"]


def augment(
    images,
    resize=None,
    horizontal_flip=False,
    vertical_flip=False,
    rotate=0,
    noise_probability=0,
    color_aug_probability=0,
    mixup=0,
    *,
    crop="batch",
    pad=0,
    shift=0,
    zoom=0,
    interpolation="bilinear",
    preprocess=None,
    value_range=None,
    labels=None,
    n_classes=None,
    seed=None,
    out=None,
):
    """Crop, colour, noise, preprocessing, warp and mixup, in that order. Returns float32 images,
    or `(images, labels)` if `labels` is given.

    Args:
        images: A batch, (N, H, W) or (N, H, W, C).
        resize: The crop's (width, height), as in Pillow. By default, the images' own.
        horizontal_flip, vertical_flip: Flips each image with probability 1/2.
        rotate: The largest angle, in degrees.
        noise_probability: That an image gets Gaussian noise of sigma 50/255.
        color_aug_probability: That its brightness, saturation, hue and contrast change.
        mixup: Blends each image with the one before it, by a weight from Beta(mixup, mixup).
        crop: "batch" cuts one window from all images, and "image" one from each. "distorted"
            draws an area and an aspect ratio for each, and resamples.
        pad: Black pixels added on every side before the crop.
        shift: The largest shift, as a share of the width and of the height.
        zoom: Scales by a factor within 1 - zoom and 1 + zoom.
        interpolation: "bilinear", or "nearest" for masks.
        preprocess: "unit", "inception", "densenet", or (mean, deviation) on a scale of 0 to 1.
        value_range: (black, white). Colour, noise and `preprocess` need it unless images are uint8.
        n_classes: Lets mixup turn class numbers into rows.
        seed: The same seed gives the same geometry, whatever the other steps.
        out: A float32 array to write the images into.
    """
    augmenter = Augmenter(
        resize,
        horizontal_flip,
        vertical_flip,
        rotate,
        noise_probability,
        color_aug_probability,
        mixup,
        crop=crop,
        pad=pad,
        shift=shift,
        zoom=zoom,
        interpolation=interpolation,
        preprocess=preprocess,
        value_range=value_range,
        n_classes=n_classes,
    )
    return augmenter(images, labels, seed, out=out)


def center_crop(images, size, preprocess=None, value_range=None):
    """The middle `size`, (height, width), of each image, preprocessed as by `augment`."""
    height, width = pair("size", size)
    augmenter = Augmenter((width, height), preprocess=preprocess, value_range=value_range)
    return augmenter.prepare(images)


class Augmenter(AugmentOptions):
    """The options of `augment`, to reuse, to pickle and to give to `train`."""

    def __call__(self, images, labels=None, seed=None, *, out=None):
        """As `augment`. Each member of a group of batches gets draws of its own."""
        images, labels = self._apply(images, labels, new_key(seed), None, out)
        return images if labels is None else (images, labels)

    def prepare(self, images):
        """Only the centre crop and the preprocessing: what validation and `predict` apply."""
        if _is_group(images):
            return each(lambda x: x if np.ndim(x) < 3 else self.prepare(x), list(images))
        batch = as_images(images)
        return self._render(batch, central_draws(self, batch.shape[1], batch.shape[2], len(batch)))

    def for_masks(self):
        """An augmenter that, given the same seed, moves masks as this one moves their images."""
        if self.mixup:
            raise ValueError(f"masks of class numbers cannot follow mixup; got mixup={self.mixup}")
        unchanged = {"noise_probability": 0, "color_aug_probability": 0, "preprocess": None}
        return replace(self, interpolation="nearest", value_range=None, **unchanged)

    def _apply(self, images, labels, key, positions=None, out=None):
        """`positions` are the images' places in a larger batch, whose draws they then get. Under
        mixup, put the predecessor of a slice in front of it, and drop that from the results."""
        grouped = _is_group(images)
        if grouped and out is not None:
            raise ValueError("out takes one batch of images; got a group")
        batches = each(lambda x: as_numbers(x, "images"), list(images)) if grouped else None
        first = batches if grouped else as_images(images)
        while isinstance(first, list):
            first = first[0]
        positions = np.arange(len(first)) if positions is None else positions
        if self.mixup:
            labels = as_mixable(labels, len(positions), self.n_classes)
        members, weights = count(), None

        def augmented(batch):
            nonlocal weights
            if len(batch) != len(positions):
                raise ValueError(
                    f"the members of images must have as many samples each; "
                    f"got {len(positions)} and {len(batch)}"
                )
            height, width = as_images(batch).shape[1:3] if batch.ndim > 2 else (1, 1)
            draws = random_draws(self, height, width, key, next(members), positions)
            weights = draws["weight"]
            if batch.ndim > 2:
                return self._render(batch, draws, out)
            return mixed(batch, weights) if self.mixup else batch  # features beside the images

        result = each(augmented, batches if grouped else first)
        return result, mixed(labels, weights) if self.mixup else labels

    def _render(self, batch, draws, out=None):
        shape, (black, white) = self._output_shape(batch.shape), self._limits(batch)
        scaling = self._scaling(batch.shape[3] if batch.ndim == 4 else 1, black, white)
        if out is not None:
            _check_out(out, shape)
        direct = out is not None and out.flags.carray and not np.may_share_memory(out, batch)
        result = out if direct else empty(shape)
        job = Rendering(as_pixels(batch), draws, result, self.interpolation == "nearest")
        job.start(black, white, scaling)
        if out is None or direct:
            return result
        out[...] = result
        return out


def _is_group(images):
    """A list of images is a batch, and a list of batches a group. No image has over 4 channels."""
    return isinstance(images, (list, tuple)) and any(
        x.ndim == 4 or (x.ndim == 3 and x.shape[2] > 4)
        if isinstance(x, np.ndarray)
        else isinstance(x, list) and len(x) and isinstance(x[0], np.ndarray) and _is_group(x)
        for x in images
    )


def _check_out(out, shape):
    if not isinstance(out, np.ndarray) or out.dtype != np.float32:
        found = getattr(out, "dtype", type(out).__name__)
        raise TypeError(f"out must be a NumPy array of float32; got {found}")
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}; got {out.shape}")
    if not out.flags.writeable:
        raise ValueError("out must be writeable; got a read-only array")
