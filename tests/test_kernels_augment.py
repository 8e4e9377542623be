"""The augmentation kernel against float64, at sizes around its vectors and strips."""

import augment_reference as reference
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from fastnn._kernels.draws import central_draws, random_draws
from fastnn.augment import Augmenter, augment

EVERYTHING = {
    "horizontal_flip": True,
    "vertical_flip": True,
    "rotate": 40,
    "color_aug_probability": 0.7,
    "shift": 0.2,
    "zoom": 0.3,
    "pad": 2,
}


def pictures(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def check_against_reference(x, size, key=1, floats=False, **options):
    channels = x.shape[3]
    mean, deviation = np.linspace(0.3, 0.6, channels), np.linspace(0.9, 0.5, channels)
    value_range = (-1, 3) if floats else None
    augmenter = Augmenter(
        size[::-1], preprocess=(mean, deviation), value_range=value_range, **options
    )
    positions = np.arange(len(x))
    draws = random_draws(augmenter, *x.shape[1:3], key, 0, positions)
    found = augmenter._apply(x / 255 * 4 - 1 if floats else x, positions * 1.0, key)[0]
    expected = reference.render(x / 255, draws, size, augmenter.pad, mean, deviation)
    assert_allclose(found, expected, atol=5e-5)


@given(
    height=st.integers(1, 9),
    width=st.integers(1, 40),
    spare=st.integers(0, 4),
    channels=st.sampled_from([1, 2, 3, 3, 5]),
    crop=st.sampled_from(["batch", "image", "distorted"]),
    steps=st.sets(st.sampled_from([*EVERYTHING, "mixup"])),
    floats=st.booleans(),
    key=st.integers(0, 2**64 - 1),
)
def test_any_set_of_steps(height, width, spare, channels, crop, steps, floats, key):
    options = {name: EVERYTHING.get(name, 0.5) for name in steps}
    if channels not in (1, 3):
        options.pop("color_aug_probability", None)
    x = pictures(4, height + spare, width + spare, channels)
    check_against_reference(x, (height, width), key, floats, crop=crop, **options)


@pytest.mark.parametrize("crop", ["image", "distorted"])
@pytest.mark.parametrize("shape", [(37, 70, 3), (53, 65, 1), (2, 1100, 3)])
def test_images_of_several_strips(shape, crop):
    x = pictures(6, *shape)
    warps = shape[1] < 1000  # float32 places a pixel that far out less finely than the tolerance
    options = EVERYTHING if warps else {"horizontal_flip": True, "color_aug_probability": 0.7}
    check_against_reference(x, (shape[0], shape[1] - 1), crop=crop, mixup=1, **options)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_flips_are_exact_at_every_width(channels, dtype):
    for width in range(1, 36):
        x = pictures(4, 2, width, channels).astype(dtype)
        draws = central_draws(Augmenter(), 2, width, 4)
        draws["mirror"], draws["upend"] = [0, 1, 0, 1], [0, 0, 1, 1]
        expected = [x[0], np.flip(x[1], 1), np.flip(x[2], 0), np.flip(x[3], (0, 1))]
        assert_array_equal(Augmenter()._render(x, draws), expected)


@pytest.mark.parametrize("interpolation", ["bilinear", "nearest"])
def test_a_quarter_turn_is_anticlockwise_and_leaves_no_blank_edge(interpolation):
    augmenter = Augmenter(interpolation=interpolation)
    draws = central_draws(augmenter, 2, 2, 1)
    draws["angle"] = 90
    turned = augmenter._render(np.uint8([[[1, 2], [3, 4]]]), draws)
    assert_allclose(turned, [[[2, 4], [1, 3]]], atol=1e-6)


def test_a_quarter_turn_of_an_image_too_large_for_the_cache():
    x, draws = pictures(1, 600, 600, 3), central_draws(Augmenter(), 600, 600, 1)
    draws["angle"] = 90
    assert_allclose(Augmenter()._render(x, draws)[0], np.rot90(x[0]), atol=1e-3)


@pytest.mark.parametrize("shape", [(8, 50, 50, 3), (8, 300, 25)])
def test_noise_is_normal_and_never_repeats(shape):
    grey = np.full(shape, 128, np.uint8)
    noise = (augment(grey, noise_probability=1) - 128).reshape(8, -1)
    assert abs(noise.mean()) < 1
    assert (noise.min(), noise.max()) == (-128, 127)
    assert_allclose(np.quantile(noise, [0.0228, 0.1587, 0.8413]), [-100, -50, 50], atol=2)
    assert np.abs(np.corrcoef(noise) - np.eye(8)).max() < 0.06
    by_lag = np.fft.irfft(np.abs(np.fft.rfft(noise)) ** 2).sum(axis=0)
    assert np.abs(by_lag[1:] / by_lag[0]).max() < 0.03


def test_threads_change_nothing():
    x, y = pictures(23, 30, 33, 3), np.eye(23)
    augmenter = Augmenter(20, noise_probability=0.5, mixup=1, crop="distorted", **EVERYTHING)
    results = []
    for threads in (1, 2, 3, 7):
        nn.set_num_threads(threads)
        results.append(augmenter(x, y, seed=5)[0])
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_an_odd_value_stays_in_its_own_image(odd):
    x = pictures(6, 20, 20, 3) / 255
    augmenter = Augmenter(16, crop="distorted", value_range=(0, 1), **EVERYTHING)
    expected = augmenter(x, seed=0)
    x[0] = odd
    nn.set_num_threads(1)
    assert_array_equal(augmenter(x, seed=0)[1:], expected[1:])
