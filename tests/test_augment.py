"""`augment` as users call it: its draws, its options and its errors."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, stats

import fastnn as nn
from fastnn._kernels.draws import random_draws
from fastnn._seeding import new_key
from fastnn.augment import Augmenter, augment, center_crop

X = np.random.default_rng(0).integers(0, 256, (12, 20, 24, 3), np.uint8)
BUSY = Augmenter(
    (18, 16), True, True, 30, 0.5, 0.5, crop="image", shift=0.1, zoom=0.2, preprocess="densenet"
)
MANY = 20_000


def draws_of(augmenter, height=20, width=24, count=MANY, key=7):
    return random_draws(augmenter, height, width, key, 0, np.arange(count))


def assert_follows(values, distribution):
    assert stats.kstest(values, distribution.cdf).pvalue > 1e-3


def assert_equally_often(values, kinds):
    counts = np.unique(values, axis=0, return_counts=True)[1]
    assert len(counts) == kinds
    assert stats.chisquare(counts).pvalue > 1e-3


def test_the_draws_have_their_stated_distributions():
    draws = draws_of(Augmenter((18, 16), True, True, 30, 0.2, 0.7, 0.4, shift=0.1, zoom=0.2))
    colored = draws[draws["order"] >= 0]
    limits = {"angle": 30, "zoom": 0.2, "shift_x": 1.8, "shift_y": 1.6}
    limits |= {"brightness": 32 / 255, "saturation": 0.5, "contrast": 0.5, "hue": 0.2}
    for name, limit in limits.items():
        middle = name in ("zoom", "saturation", "contrast")
        assert_follows(colored[name], stats.uniform(middle - limit, 2 * limit))
    assert_follows(draws["weight"], stats.beta(0.4, 0.4))
    assert_equally_often(colored[["order", "mirror", "upend"]].tolist(), 16)
    assert_allclose([len(colored) / MANY, np.mean(draws["noise"] > 0)], [0.7, 0.2], atol=0.01)
    table = [colored[name] for name in (*limits, "order", "mirror", "upend", "noise", "weight")]
    assert np.abs(np.corrcoef(table) - np.eye(len(table))).max() < 0.035


def test_every_offset_occurs_equally_often():
    places = np.arange(1, 21, dtype=np.uint8).reshape(1, 4, 5)
    each = augment(np.repeat(places, 6000, 0), (3, 2), crop="image")
    assert_equally_often(each[:, 0, 0], 9)
    padded = augment(np.repeat(places, 6000, 0), crop="image", pad=1)
    assert_equally_often(padded[:, 1, 1], 9)
    batches = np.array([augment(np.repeat(places, 3, 0), (3, 2)) for _ in range(900)])
    assert (batches == batches[:, :1]).all()
    assert_equally_often(batches[:, 0, 0, 0], 9)


def test_distorted_windows_cover_their_ranges_and_stay_inside():
    draws = draws_of(Augmenter(64, crop="distorted"), 1000, 1000)
    area, aspect = draws["width"] * draws["height"] / 1e6, draws["width"] / draws["height"]
    assert_allclose([area.min(), area.max()], [0.08, 1], atol=0.01)
    assert_allclose([aspect.min(), aspect.max()], [3 / 4, 4 / 3], atol=0.01)
    fits = area < 0.74  # with any aspect ratio
    assert_follows(area[fits], stats.uniform(0.08, 0.66))
    assert_follows(aspect[fits], stats.loguniform(3 / 4, 4 / 3))
    for start, length in (("left", "width"), ("top", "height")):
        assert draws[start].min() == 0
        assert (draws[start] + draws[length]).max() == 1000


@pytest.mark.parametrize(("interpolation", "order"), [("bilinear", 1), ("nearest", 0)])
def test_the_warp_is_scipys(interpolation, order):
    augmenter = Augmenter(rotate=180, shift=0.3, zoom=0.5, interpolation=interpolation)
    draws, middle = draws_of(augmenter, count=len(X)), np.array([9.5, 11.5, 0])
    for image, draw, found in zip(X * 1.0, draws, augmenter._render(X, draws), strict=True):
        cos, sin = np.cos(np.radians(draw["angle"])), np.sin(np.radians(draw["angle"]))
        matrix = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, draw["zoom"]]]) / draw["zoom"]
        offset = middle - matrix @ (middle + np.array([draw["shift_y"], draw["shift_x"], 0]))
        expected = ndimage.affine_transform(
            image, matrix, offset, order=order, mode="grid-constant"
        )
        assert_allclose(found, expected, atol=255e-5)
    draws[["zoom", "shift_x", "shift_y"]] = 1, 0, 0
    turned = ndimage.rotate(
        X[0] * 1.0, draws["angle"][0], (1, 0), False, None, order, "grid-constant"
    )
    assert_allclose(augmenter._render(X, draws)[0], turned, atol=255e-5)


@pytest.mark.parametrize(
    ("preprocess", "mean", "deviation"),
    [
        (None, 0, 1 / 255),
        ("unit", 0, 1),
        ("inception", 0.5, 0.5),
        ("inception_v1", 0.5, 0.5),
        ("densenet", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ((0.25, [1, 2, 4]), 0.25, (1, 2, 4)),
    ],
)
def test_preprocessing(preprocess, mean, deviation):
    expected = (X / 255 - mean) / deviation
    assert_allclose(augment(X, preprocess=preprocess), expected, rtol=1e-6, atol=1e-6)
    assert_allclose(center_crop(X, (10, 7), preprocess), expected[:, 5:15, 8:15], 1e-6, 1e-6)


def test_resize_is_width_then_height_and_may_be_the_whole_image():
    assert augment(X, (7, 10)).shape == (12, 10, 7, 3)
    assert_array_equal(augment(X, (24, 20), crop="image"), X)


def test_the_centre_beside_distorted_crops_shows_about_as_much_as_they_do():
    ramp = np.broadcast_to(np.arange(200.0), (1, 200, 200))
    spans = [np.ptp(Augmenter(side, crop="distorted").prepare(ramp)) for side in (20, 175, 400)]
    assert spans == [133, 174, 199]


@pytest.mark.parametrize("level", [0, 255])
def test_extremes_saturate_and_never_wrap(level):
    out = augment(np.full_like(X, level), noise_probability=1, color_aug_probability=1)
    assert 0 <= out.min() <= out.max() <= 255
    assert np.abs(out - level).mean() < 40


def test_other_ranges_give_the_same_picture():
    expected = BUSY(X, seed=3)
    for x, value_range in ((X / 127.5 - 1, (-1, 1)), (X.astype(np.uint16) * 257, (0, 65535))):
        found = Augmenter(**vars(BUSY) | {"value_range": value_range})(x, seed=3)
        assert_allclose(found, expected, atol=1e-4)


def test_unusual_arrays(tmp_path):
    frozen = X.copy()
    frozen.flags.writeable = False
    np.save(tmp_path / "x.npy", X)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    strided = np.repeat(X, 2, axis=2)[:, :, ::2]
    for x in (frozen, mapped, strided, np.asfortranarray(X), X[::-1].copy()[::-1], list(X)):
        assert_array_equal(BUSY(x, seed=1), BUSY(X, seed=1))
    assert_array_equal(augment(X.astype(">f8"), 8, seed=1), augment(X, 8, seed=1))
    assert BUSY(X[:0]).shape == (0, 16, 18, 3)


def test_grey_images_come_with_or_without_their_axis():
    augmenter = Augmenter(**vars(BUSY) | {"preprocess": "unit"})
    assert_array_equal(augmenter(X[..., 0], seed=1), augmenter(X[..., :1], seed=1)[..., 0])


def test_the_last_of_more_than_2_to_the_31_values(tmp_path):
    x = np.memmap(tmp_path / "x", np.uint8, "w+", shape=(3, 2**15, 2**15))
    x[-1, 2**14 - 1, 2**14 - 1] = 9
    assert center_crop(x, 1).ravel().tolist() == [0, 0, 9]


def test_out():
    expected = BUSY(X, seed=1)
    plain = np.empty((12, 16, 18, 3), np.float32)
    channels_first = np.empty((12, 3, 16, 18), np.float32).transpose(0, 2, 3, 1)
    for out in (plain, channels_first):
        assert BUSY(X, seed=1, out=out) is out
        assert_array_equal(out, expected)
    x = X.astype(np.float32)
    assert_array_equal(augment(x, None, True, seed=1, out=x), augment(X, None, True, seed=1))


def test_a_result_is_never_overwritten():
    first = BUSY(X, seed=1)
    kept = first.copy()
    BUSY(X, seed=2)
    assert_array_equal(first, kept)


def test_mixup_mixes_labels_as_it_mixes_images():
    levels = np.arange(12) * 20
    x = np.broadcast_to(levels.astype(np.uint8).reshape(-1, 1, 1), (12, 5, 5))
    images, rows = augment(x, mixup=1, labels=np.arange(12), n_classes=12)
    assert_allclose(images[:, 2, 2], rows @ levels, atol=1e-3)
    assert_array_equal(rows > 0, np.eye(12) + np.roll(np.eye(12), 1, axis=0))
    images, quantities = augment(x, mixup=1, labels=levels * 1.0)
    assert_allclose(images[:, 2, 2], quantities, atol=1e-3)


@pytest.mark.parametrize("crop", ["batch", "image", "distorted"])
def test_a_mask_gets_its_images_geometry(crop):
    masks = X[..., 0] // 64 + 1
    augmenter = Augmenter(**vars(BUSY) | {"crop": crop, "pad": 3})
    moved = augmenter.for_masks()(masks, seed=4)
    assert set(np.unique(moved)) == {0, 1, 2, 3, 4}
    sharp = {"interpolation": "nearest", "preprocess": "unit", "value_range": (0, 4)}
    images = Augmenter(**vars(augmenter) | sharp)(masks, seed=4)
    draws = random_draws(augmenter, 20, 24, new_key(4), 0, np.arange(12))
    plain = (draws["noise"] == 0) & (draws["order"] < 0)
    assert 0 < plain.sum() < 12
    assert_allclose(images[plain], moved[plain] / 4, atol=1e-6)


@pytest.mark.parametrize("crop", ["batch", "image", "distorted"])
def test_a_share_of_a_batch_gets_the_draws_of_its_positions(crop):
    augmenter, y = Augmenter(**vars(BUSY) | {"crop": crop, "mixup": 1}), np.eye(12)
    images, labels = augmenter._apply(X, y, 9)
    for start, end in ((0, 5), (5, 12)):
        share = np.arange(start - 1, end) % 12  # its predecessor first, for mixup
        own_images, own_labels = augmenter._apply(X[share], y[share], 9, share)
        assert_array_equal(own_images[1:], images[start:end])
        assert_array_equal(own_labels[1:], labels[start:end])


def test_each_member_of_a_group_gets_its_own_draws():
    features = np.arange(24.0).reshape(12, 2)
    left, right, same = BUSY((X, X, features))
    assert not any(np.array_equal(a, b) for a, b in zip(left, right, strict=True))
    assert_array_equal(same, features)
    (left, right, features), y = augment([X, X, features], mixup=1, labels=features)
    assert_array_equal(left, right)  # they share their labels, and so their weights
    assert_allclose(features, y, rtol=1e-6)


def test_seeds_and_pickles():
    copy = pickle.loads(pickle.dumps(BUSY))
    assert copy == BUSY
    assert_array_equal(copy(X, seed=1), BUSY(X, seed=np.random.default_rng(1)))
    assert not np.array_equal(BUSY(X), BUSY(X))


def test_python_threads():
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda seed: BUSY(X, seed=seed), range(16)))
    assert_array_equal(found, [BUSY(X, seed=seed) for seed in range(16)])


def noisy():
    return augment(np.full((8, 64, 64), 128, np.uint8), noise_probability=1)


def from_forked_workers():
    """Two workers in each of two epochs, as a loader starts them."""
    nn.seed(1)
    batches = [noisy()]  # the parent has started its threads
    for _ in range(4):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            batches.append(pool.apply_async(noisy).get(300))
    return np.concatenate(batches)


def test_forked_workers_draw_differently_and_repeatably():
    images = from_forked_workers()
    assert len({image.tobytes() for image in images}) == 40
    assert_array_equal(from_forked_workers(), images)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (X, {"resize": (20, 21)}, "width 20 and height 21 does not fit"),
        (X, {"resize": 0}, "resize must be at least 1"),
        (X, {"resize": 2**21, "crop": "distorted"}, "up to 2\\^20"),
        (X, {"rotate": -1}, "rotate"),
        (X, {"rotate": np.nan}, "rotate"),
        (X, {"noise_probability": 1.5}, "noise_probability"),
        (X, {"color_aug_probability": -0.1}, "color_aug_probability"),
        (X, {"zoom": 1}, "zoom"),
        (X, {"shift": 4}, "shift"),
        (X, {"pad": 1.5}, "pad"),
        (X, {"horizontal_flip": 0.5}, "True or False"),
        (X, {"crop": "random"}, "'batch', 'image', 'distorted'"),
        (X, {"interpolation": "cubic"}, "interpolation"),
        (X, {"preprocess": "vgg"}, "'densenet'"),
        (X, {"preprocess": (120, 60)}, "scale of 0 to 1"),
        (X, {"preprocess": (0.5, 0)}, "deviation"),
        (X[..., 0], {"preprocess": "densenet"}, "for 3 channels; images have 1"),
        (X[..., :2], {"color_aug_probability": 1}, "grey or RGB"),
        (X / 255, {"color_aug_probability": 1}, "value_range"),
        (X / 255, {"noise_probability": 1}, "value_range"),
        (X / 255, {"preprocess": "unit"}, "value_range"),
        (X, {"value_range": (0, 1)}, "uint8 images hold 0 to 255"),
        (X, {"value_range": (1, 0)}, "value_range"),
        (X, {"mixup": 1}, "mixup needs labels"),
        (X, {"mixup": 1, "labels": np.arange(12)}, "n_classes"),
        (X, {"mixup": 1, "labels": np.arange(12), "n_classes": 5}, "label"),
        (X, {"mixup": 1, "labels": np.eye(5)}, "each of 12 images"),
        (X[0], {}, r"images\[None\]"),
        (np.moveaxis(X, -1, 1), {}, "moveaxis"),
        ([X, X[:3]], {}, "as many samples"),
        ([X[0], X[1, :5]], {}, "rectangular"),
        (X, {"out": np.empty(X.shape)}, "float32"),
        (X, {"out": np.empty((3, 3), np.float32)}, "shape"),
        (X, {"out": np.broadcast_to(np.float32(0), X.shape)}, "writeable"),
    ],
)
def test_bad_input(images, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        augment(images, **options)
