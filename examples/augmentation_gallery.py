"""Draws what each option of `augment` does to a photograph that comes with scikit-learn."""

import argparse

import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_sample_images

from fastnn import plot
from fastnn.augment import augment, center_crop

COPIES = 5
OPTIONS = [
    {},
    {"resize": 72, "crop": "batch"},
    {"resize": 72, "crop": "image"},
    {"resize": 72, "crop": "distorted"},
    {"pad": 16, "crop": "image"},
    {"color_aug_probability": 1},
    {"noise_probability": 1},
    {"horizontal_flip": True},
    {"vertical_flip": True},
    {"rotate": 30},
    {"shift": 0.2},
    {"zoom": 0.4},
    {"zoom": 0.4, "rotate": 30, "interpolation": "nearest"},
    {"mixup": 1},
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", help="where to save the picture")
args = parser.parse_args()

squares = center_crop(load_sample_images().images, 424)
photos = squares.reshape(2, 106, 4, 106, 4, 3).mean(axis=(2, 4)).astype(np.uint8)
figure, axes = pyplot.subplots(len(OPTIONS) // 2, 2, figsize=(9, 8), layout="constrained")
for ax, options in zip(axes.flat, OPTIONS, strict=True):
    which = np.arange(COPIES) % (2 if "mixup" in options else 1)
    images, _ = augment(photos[which], labels=which, n_classes=2, seed=7, **options)
    plot.image_grid(images, columns=COPIES, value_range=(0, 255), ax=ax)
    title = ", ".join(f"{name}={value!r}" for name, value in options.items())
    ax.set_title(title or "no option", size=10)
figure.savefig(args.file, dpi=90)
