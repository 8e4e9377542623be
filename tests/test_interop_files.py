"""Files that hold no Xception. tests/peers has the real ones, from Keras and timm."""

import io
import zipfile

import h5py
import numpy as np
import pytest
import safetensors.numpy

from fastnn.interop import load_keras_xception, load_timm_xception

STEM = "layers/conv2d/vars/0"


def hdf5(**datasets):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        for name, options in datasets.items():
            file.create_dataset(name, dtype="f4", **options)
    return buffer.getvalue()


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def timm_file(**shapes):
    return safetensors.numpy.save({name: np.zeros(shape, "f4") for name, shape in shapes.items()})


RIGHT_STEM = hdf5(**{STEM: {"shape": (3, 3, 3, 32)}})
CASES = [
    (load_keras_xception, b"", "no Keras file"),
    (load_keras_xception, RIGHT_STEM[:1500], "cut short"),
    (load_keras_xception, timm_file(a=1), "no Keras file"),
    (load_keras_xception, zipped(a="b")[:-9], "cut short"),
    (load_keras_xception, zipped(a="b"), "model.weights.h5"),
    (load_keras_xception, RIGHT_STEM, "no array 'layers/batch_normalization/vars/0'"),
    (load_keras_xception, hdf5(**{STEM: {"shape": (3, 3, 10**9, 32)}}), "1000000000, 32"),
    (
        load_keras_xception,
        hdf5(**{STEM: {"shape": (3, 3, 3, 32), "external": [("other", 0, 3456)]}}),
        f"no array '{STEM}'",
    ),
    (load_timm_xception, RIGHT_STEM, "no safetensors file"),
    (load_timm_xception, timm_file(**{"conv1.weight": (32, 3, 3, 3)}), "no array 'bn1.weight'"),
    (load_timm_xception, timm_file(**{"conv1.weight": (64, 3, 7, 7)}), r"not \(32, 3, 3, 3\)"),
]


@pytest.mark.parametrize(("load", "content", "message"), CASES, ids=[case[2] for case in CASES])
def test_the_file_and_its_first_misfit_are_named(load, content, message, tmp_path):
    (tmp_path / "weights").write_bytes(content)
    with pytest.raises(ValueError, match=f"^cannot load .*weights: .*{message}"):
        load(tmp_path / "weights")


@pytest.mark.parametrize("load", [load_keras_xception, load_timm_xception])
def test_a_missing_file_raises_as_usual(load, tmp_path):
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "missing")
