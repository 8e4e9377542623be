import numpy as np
import pytest
from matplotlib.figure import Figure

import fastnn as nn
from fastnn.plot.weights import filters
from fastnn.rbm import RBM


def drawn(layer, **options):
    figure = filters(layer, ax=Figure().add_subplot(), **options)
    return np.asarray(figure.axes[0].images[0].get_array())


def test_each_unit_has_its_own_scale_about_grey():
    rbm = RBM(4, 3)
    rbm.load_state({"weight": [[2, 0, 0], [-2, 0, -9], [1, 0, 0], [0, 0, 0]]})
    sheet = drawn(rbm, columns=3)
    tiles = sheet[~np.isnan(sheet)].reshape(2, 3, 2).swapaxes(0, 1).reshape(3, 4)
    assert tiles.tolist() == [[1, 0, 0.75, 0.5], [0.5] * 4, [0.5, 0, 0.5, 0.5]]


def test_sizes():
    assert drawn(RBM(6, 9), size=(2, 3), n=1).shape == (3, 3)  # with the gap above
    assert drawn(nn.Conv2D(8, (3, 5), insize=(9, 9, 3)), n=1).shape == (4, 5, 4)


@pytest.mark.parametrize(
    ("layer", "size", "message"),
    [
        (RBM(6, 2), None, "with 6 values"),
        (RBM(6, 2), (2, 2), r"got size=\(2, 2\)"),
        (nn.Conv2D(2, 3, insize=(5, 5, 8)), None, "with 72 values"),
        (nn.MultiLayerNet([RBM(4, 2)]), None, r"net\[0\]"),
    ],
)
def test_refusals(layer, size, message):
    with pytest.raises((TypeError, ValueError), match=message):
        drawn(layer, size=size)
