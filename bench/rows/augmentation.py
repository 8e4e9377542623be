"""Augmenting a batch of uint8 images into one float32 array."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import fastnn as nn
from bench.row import Row, Work
from fastnn.augment import Augmenter

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ANGLE, SIGMA = 15, 50 / 255


def images(count, side):
    return np.random.default_rng(0).integers(64, 192, (count, side, side, 3), np.uint8)


def work(augmenting, count, side, crop, heavy):
    """Libraries draw differently, so the answer is the output's root mean square over many
    draws, which are made on a small batch."""
    small = augmenting(2, side, crop, heavy)
    square = np.mean([np.square(np.asarray(small())).mean() for _ in range(100)])
    return Work(augmenting(count, side, crop, heavy), [np.sqrt(square)])


def with_fastnn(count, side, crop, heavy):
    nn.seed(0)
    extras = {"color_aug_probability": 1, "noise_probability": 1, "rotate": ANGLE} if heavy else {}
    augmenter = Augmenter(crop, True, crop="image", preprocess="densenet", **extras)
    return partial(augmenter, images(count, side))


def with_albumentations(count, side, crop, heavy):
    """An image at a time on each thread, into an array that is reused."""
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    extras = [
        A.ColorJitter(32 / 255, 0.5, 0.5, 0.2, p=1),
        A.GaussNoise((SIGMA, SIGMA), p=1),
        A.Rotate(ANGLE, fill=[255 * mean for mean in MEAN], p=1),  # on uint8, where it is faster
    ]
    steps = [A.RandomCrop(crop, crop), *(extras if heavy else []), A.HorizontalFlip()]
    transform = A.Compose([*steps, A.Normalize(MEAN, DEVIATION)], seed=0)
    x, out = images(count, side), np.empty((count, crop, crop, 3), np.float32)
    pool, shares = ThreadPoolExecutor(), np.array_split(range(count), nn.get_num_threads())

    def fill(share):
        for i in share:
            out[i] = transform(image=x[i])["image"]

    def run():
        list(pool.map(fill, shares))
        return out

    return run


def with_torchvision(count, side, crop, heavy):
    """One draw for each half of the batch, which is less work than the others do. One half is
    flipped: with a random flip of the whole batch, the median time would be either of two."""
    import torch
    from torchvision.transforms import v2

    torch.manual_seed(0)
    steps = [v2.RandomCrop(crop), v2.ToDtype(torch.float32, scale=True)]
    if heavy:
        steps += [v2.ColorJitter(32 / 255, 0.5, 0.5, 0.2), v2.GaussianNoise(sigma=SIGMA)]
    steps.append(v2.Normalize(MEAN, DEVIATION, inplace=True))
    if heavy:
        steps.append(v2.RandomRotation(ANGLE, v2.InterpolationMode.BILINEAR))
    x = torch.from_numpy(images(count, side)).permute(0, 3, 1, 2).contiguous()
    plain, flipping = (
        v2.Compose(steps),
        v2.Compose([steps[0], v2.RandomHorizontalFlip(1), *steps[1:]]),
    )
    return lambda: [plain(x[: count // 2]), flipping(x[count // 2 :])]


def row(name, title, count, side, crop, heavy, must=None, goal=None):
    libraries = {
        library: partial(work, f, count, side, crop, heavy) for library, f in SIDES.items()
    }
    title = f"{title}: {count} images, {side} to {crop}"
    moved = count * crop * crop * 3 * (1 + 4)
    return Row(name, title, libraries, must, goal, bytes=moved, tolerance=0.1 if heavy else 1e-2)


SIDES = {
    "fastnn": with_fastnn,
    "Albumentations": with_albumentations,
    "torchvision": with_torchvision,
}
HEAVY = "Crop, colour, noise, normalise, flip, rotate"
ROWS = [
    row("A1", "Crop, flip, normalise", 64, 256, 224, False, 3, 5),
    row("A2", HEAVY, 64, 256, 224, True, 4, 8),
    row("A3", HEAVY, 256, 40, 32, True, 8, 20),
    row("A4", HEAVY, 37, 131, 101, True),
]
