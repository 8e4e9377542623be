"""Colour and resampling against `tf.image`, on the same parameters."""

import numpy as np
import pytest
from augment_reference import ORDERS
from numpy.testing import assert_allclose

from fastnn._kernels.draws import random_draws
from fastnn.augment import Augmenter

tf = pytest.importorskip("tensorflow")

STEPS = {  # the draw's field, the value that changes nothing, and TensorFlow's step
    "B": ("brightness", 0, tf.image.adjust_brightness),
    "S": ("saturation", 1, tf.image.adjust_saturation),
    "H": ("hue", 0, tf.image.adjust_hue),
    "C": ("contrast", 1, tf.image.adjust_contrast),
}
X = np.random.default_rng(0).integers(0, 256, (24, 37, 45, 3), np.uint8)
X[:, 0, :27] = np.stack(np.meshgrid(*[[0, 128, 255]] * 3), -1).reshape(27, 3)  # ties and extremes
X[:4] //= 8  # brightness takes these below 0


def draws_of(augmenter):
    return random_draws(augmenter, *X.shape[1:3], 1, 0, np.arange(len(X)))


@pytest.mark.parametrize("steps", [*STEPS, *ORDERS])
def test_colour(steps):
    augmenter = Augmenter(color_aug_probability=1, preprocess="unit")
    draws = draws_of(augmenter)
    # Even by a factor of 1, saturation changes a pixel with a channel below 0. So a single step
    # is tested in the order that starts with saturation.
    draws["order"] = ORDERS.index(steps if steps in ORDERS else "SBCH")
    for field, neutral, _ in (STEPS[step] for step in STEPS if step not in steps):
        draws[field] = neutral
    for image, draw, found in zip(X, draws, augmenter._render(X, draws), strict=True):
        expected = tf.constant(image / 255, tf.float32)
        for field, _, adjust in map(STEPS.get, steps):
            expected = adjust(expected, float(draw[field]))
        assert_allclose(found, np.clip(expected, 0, 1), atol=1e-5)


@pytest.mark.parametrize("interpolation", ["bilinear", "nearest"])
def test_distorted_crops(interpolation):
    augmenter = Augmenter(32, crop="distorted", interpolation=interpolation)
    draws = draws_of(augmenter)
    for image, draw, found in zip(X, draws, augmenter._render(X, draws), strict=True):
        box = (int(draw[field]) for field in ("top", "left", "height", "width"))
        window = tf.image.crop_to_bounding_box(image, *box)
        assert_allclose(found, tf.image.resize(window, (32, 32), interpolation), atol=255e-5)
