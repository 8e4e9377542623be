"""Files and pictures: any value of any argument works or gets a clear error."""

import gzip
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from odd_values import case, try_odd_values
from PIL import Image

import fastnn as nn
from fastnn import plot
from fastnn.data import ImageFolder, read_idx
from fastnn.interop import export_onnx, load_keras_xception, load_timm_xception

matplotlib.use("Agg")
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # NumPy's, for 1e300

NET = nn.Dense(2, insize=4)
IMAGES = np.arange(32, dtype=np.uint8).reshape(2, 4, 4)
IDX = b"\0\0\x08\x02\0\0\0\x02\0\0\0\x03abcdef"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nn.save(NET, "net")
    Path("idx").write_bytes(IDX)
    Path("photos/a").mkdir(parents=True)
    Image.new("RGB", (3, 2)).save("photos/a/1.png")


def refused(loader):
    """`loader`, for which the one file at hand is a foreign one."""

    def load(path):
        if isinstance(path, str) and path == "net":
            with pytest.raises(ValueError, match="cannot load net"):
                loader(path)
        else:
            loader(path)

    return load


@pytest.mark.parametrize(
    ("function", "use", "arguments"),
    [
        case(nn.save, net=NET, path="other"),
        case(nn.load, path="net"),
        case(nn.Checkpoint, path="run"),
        case(export_onnx, net=NET, path="other"),
        case(refused(load_keras_xception), path="net"),
        case(refused(load_timm_xception), path="net"),
        case(read_idx, path="idx"),
        case(ImageFolder, lambda folder: folder[:], root="photos", size=2),
    ],
)
def test_files(function, use, arguments):
    try_odd_values(function, use, arguments)


@pytest.mark.parametrize(
    ("function", "use", "arguments"),
    [
        case(plot.image_grid, images=IMAGES),
        case(plot.confusion_matrix, out=[0, 1], y=[1, 1]),
        case(plot.embeddings, x=np.eye(2), labels=[0, 1]),
        case(plot.filters, layer=NET),
    ],
)
def test_plots(function, use, arguments):
    """All draw on one pair of axes, since new ones are slow to make."""
    ax = pyplot.figure().add_subplot()
    try_odd_values(function, use, arguments | {"ax": ax})
    pyplot.close("all")


def test_training_curves():
    try_odd_values(plot.training_curves, None, {"history": {"loss": [2, 1]}})
    pyplot.close("all")


def test_a_path_may_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "photos"))
    nn.save(NET, "~/net")
    assert Path("photos/net").exists() and nn.load("~/net").outsize() == (2,)
    assert read_idx("~/../idx").shape == (2, 3)


def test_a_folders_name_is_not_taken_for_a_files():
    with pytest.raises(IsADirectoryError, match="models/"):
        nn.save(NET, "models/")
    assert not Path("models").exists()


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    return tmp_path_factory.mktemp("idx") / "damaged"


@given(zipped=st.booleans(), data=st.data())
def test_an_idx_file_with_wrong_bytes_is_read_as_it_stands_or_named(damaged, zipped, data):
    content = bytearray(gzip.compress(IDX, mtime=0) if zipped else IDX)
    changes = st.dictionaries(st.integers(0, len(content) - 1), st.integers(0, 255), max_size=3)
    for place, value in data.draw(changes).items():
        content[place] = value
    damaged.write_bytes(content)
    try:
        array = read_idx(damaged)
    except ValueError as error:
        assert f"{damaged} is not a sound IDX file" in str(error)
    else:
        values = array.astype(array.dtype.newbyteorder(">")).tobytes()
        assert values == (IDX[12:] if zipped else content[4 + 4 * array.ndim :])
