"""The examples on images run, on small files made from scikit-learn's digits."""

import gzip
import runpy
import sys

import numpy as np
import pytest
from pages import ROOT
from PIL import Image
from sklearn.datasets import load_digits

DIGITS = load_digits(n_class=3)
IMAGES, LABELS = (DIGITS.images[:200] * 15).astype(np.uint8), DIGITS.target[:200].astype(np.uint8)


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setenv("MPLBACKEND", "agg")
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def accuracy(printed):
    return float(printed.split("test accuracy:")[1].strip().rstrip("%"))


def test_image_folder(example, tmp_path):
    for number, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / str(label) / f"{number}.png")
    printed = example("image_folder.py", tmp_path, "--size", 14, "--plot", tmp_path / "plot.png")
    assert accuracy(printed) > 85
    assert Image.open(tmp_path / "plot.png").width > 100


def test_fashion_mnist(example, tmp_path):
    with pytest.raises(SystemExit, match="Download"):
        example("fashion_mnist.py", tmp_path)
    images = np.pad(IMAGES.repeat(3, 1).repeat(3, 2), ((0, 0), (2, 2), (2, 2)))
    for part, rows in (("train", slice(100)), ("t10k", slice(100, None))):
        for name, array in (("images-idx3", images[rows]), ("labels-idx1", LABELS[rows])):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    # An epoch is one step here, and batch norm's running averages need a few dozen to catch up.
    assert accuracy(example("fashion_mnist.py", tmp_path, "--epochs", 50)) > 75


def test_augmentation_gallery(example, tmp_path):
    example("augmentation_gallery.py", tmp_path / "gallery.jpg")
    assert np.asarray(Image.open(tmp_path / "gallery.jpg")).std() > 30
