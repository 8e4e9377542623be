"""What the plots show, read back from their figures."""

import subprocess
import sys

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.text import Text
from numpy.testing import assert_allclose, assert_array_equal

from fastnn import plot

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 6, 8, 3), np.uint8)


@pytest.fixture(autouse=True)
def no_window():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def drawn(figure):
    return np.ma.filled(figure.axes[0].images[0].get_array().astype(float), np.nan)


def test_a_grid_holds_each_image_in_reading_order():
    sheet = drawn(plot.image_grid(IMAGES, columns=3))
    for number, image in enumerate(IMAGES):
        top, left = 1 + 7 * (number // 3), 9 * (number % 3)
        assert_allclose(sheet[top : top + 6, left : left + 8, :3], image / 255, atol=1e-6)
    assert sheet[..., 3].sum() == 5 * 6 * 8  # all else is transparent


def test_floats_share_one_scale():
    images = np.array([-1.0, 0, 3, np.nan]).reshape(4, 1, 1)
    assert_array_equal(drawn(plot.image_grid(images, columns=4))[1, ::2], [0, 0.25, 1, np.nan])
    assert drawn(plot.image_grid(images, value_range=(-3, 5)))[1, 0] == 0.25


def test_curves_pair_each_figure_with_its_validation():
    figure = plot.training_curves({"loss": [3, 2], "accuracy": [0.1, 0.2], "val_loss": [4, 5]})
    found = {
        ax.get_ylabel(): [line.get_xydata().tolist() for line in ax.lines] for ax in figure.axes
    }
    assert found == {
        "loss": [[[1, 3], [2, 2]], [[1, 4], [2, 5]]],
        "accuracy": [[[1, 0.1], [2, 0.2]]],
    }


def test_a_confusion_matrix_has_a_row_for_each_true_class():
    true, predicted = [0, 0, 0, 2], [0, 1, 1, 2]
    counts = [[1, 2, 0], [0, 0, 0], [0, 0, 1]]
    for out in (predicted, np.eye(3)[predicted]):
        assert_array_equal(drawn(plot.confusion_matrix(out, true)), counts)
    shares = drawn(plot.confusion_matrix(predicted, true, normalize=True))
    assert_allclose(shares, np.divide(counts, [[3], [1], [1]]))
    assert_array_equal(drawn(plot.confusion_matrix([[0.2], [0.7]], [1, 1])), [[0, 0], [1, 1]])


def test_drawing_on_the_callers_axes():
    figure, (left, right) = pyplot.subplots(1, 2)
    assert plot.image_grid(IMAGES, ax=left) is plot.confusion_matrix([0], [0], ax=right) is figure
    assert len(left.images) == len(right.images) == len(pyplot.get_fignums()) == 1


def test_text_stays_text():
    name = r"$\nonsense{$"  # as a formula, it would fail to draw
    for figure in (
        plot.image_grid(IMAGES[:1], [name]),
        plot.training_curves({name: [1]}),
        plot.confusion_matrix([0], [1], [name, "b"]),
    ):
        figure.canvas.draw()
        assert name in [text.get_text() for text in figure.findobj(Text)]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (plot.image_grid, [IMAGES[:0]], "1 to 4,096 images"),
        (plot.image_grid, [IMAGES[..., :2]], "shape"),
        (plot.image_grid, [np.zeros((32, 32, 3))], r"images\[None\]"),
        (plot.image_grid, [np.zeros((2, 3, 32, 32))], "moveaxis"),
        (plot.image_grid, [IMAGES, ["a"]], "each of 5 images"),
        (plot.training_curves, [[1, 2]], "what train returned"),
        (plot.training_curves, [{"loss": 1}], "each epoch"),
        (plot.confusion_matrix, [[0, 1], [0]], "2 samples"),
        (plot.confusion_matrix, [[0, 2], [0, -1]], "class numbers"),
        (plot.confusion_matrix, [[0, np.nan], [0, 1]], "finite"),
        (plot.confusion_matrix, [[0, 2], [0, 1], ["a"]], "all 3 classes"),
        (plot.confusion_matrix, [[10**9], [0]], "at most 2,000"),
    ],
)
def test_bad_input_leaves_no_figure_open(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(*arguments)
    assert not pyplot.get_fignums()


def test_matplotlib_and_pillow_are_needed_only_on_use():
    code = """
import sys
sys.modules["matplotlib"] = sys.modules["PIL"] = None
from fastnn import data, plot
for use in (lambda: plot.confusion_matrix([0], [0]), lambda: data.ImageFolder(".", 8)):
    try:
        use()
    except ImportError as error:
        print(str(error).split()[-1])
"""
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [
        b"matplotlib",
        b"pillow",
    ]
