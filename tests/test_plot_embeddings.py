"""The plot of embeddings."""

import io

import numpy as np
import pytest
from matplotlib import pyplot

from fastnn.distance import pairwise
from fastnn.plot.scatter import embeddings


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


def test_a_plane_in_many_dimensions_keeps_its_distances():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((30, 2)) @ rng.standard_normal((2, 9)) + 1000
    points = embeddings(x).axes[0].collections[0].get_offsets()
    np.testing.assert_allclose(pairwise(points), pairwise(x), atol=1e-3)


def test_the_legend_has_each_class_in_its_colour_and_as_written():
    names, labels = ["_a", r"$\bad$", "unused", *"cdefghijklm"], [1, 0, 1, *range(3, 14)]
    figure = embeddings(np.eye(14), labels, classes=names)
    figure.savefig(io.BytesIO())
    legend, dots = figure.axes[0].get_legend(), figure.axes[0].collections[0]
    keys = zip(legend.get_texts(), legend.legend_handles, strict=True)
    colours = {text.get_text(): tuple(key.get_color()) for text, key in keys}
    assert len(set(colours.values())) == 13
    assert [colours[names[label]] for label in labels] == list(map(tuple, dots.get_facecolors()))


@pytest.mark.parametrize("shape", [(1, 5), (4, 1), (4, 2), (30, 2, 2)])
def test_any_shape_is_drawn(shape):
    figure = embeddings(np.ones(shape), np.arange(shape[0]))
    assert len(figure.axes[0].collections[0].get_offsets()) == shape[0]


def test_mistakes_leave_no_figure():
    with pytest.raises(ValueError, match="finite"):
        embeddings([[np.nan, 1]])
    with pytest.raises(ValueError, match="no name for the label 2"):
        embeddings(np.eye(2), [0, 2], classes=["a", "b"])
    assert not pyplot.get_fignums()
