"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research), for the other examples."""

import sys
from pathlib import Path

from fastnn.data import read_idx

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


def load(folder):
    """`x_train, y_train, x_test, y_test` as uint8: 28x28 images, and class numbers 0 to 9."""
    return tuple(read_idx(_find(Path(folder), name)) for name in FILES)


def _find(folder, name):
    for path in (folder / f"{name}.gz", folder / name):
        if path.is_file():
            return path
    sys.exit(
        f"{folder} has no {name}.gz. Download Fashion-MNIST's four files into it from "
        "https://github.com/zalandoresearch/fashion-mnist (the folder data/fashion)."
    )
