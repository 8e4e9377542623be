"""ONNX Runtime gives our outputs from an exported net."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from own_nets import Affine
from reference import assert_close, random, randomize
from states import batch_of
from test_kernels import WINDOW_LAYERS
from zoo import NETS, PAIR

import fastnn as nn
from fastnn._arrays import arrays_in
from fastnn.augment import Augmenter
from fastnn.interop import export_onnx


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("onnx") / "net.onnx"


def assert_runs_alike(net, path, *batches):
    export_onnx(net, path)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    for x in batches or [batch_of(net.insize(), samples) for samples in (1, 5)]:
        feed = {end.name: a for end, a in zip(session.get_inputs(), arrays_in(x), strict=True)}
        for y, expected in zip(session.run(None, feed), arrays_in(net.compute(x)), strict=True):
            assert_close(y, expected)
    return session


@pytest.mark.parametrize("name", NETS)
def test_every_built_in_net(name, path):
    assert_runs_alike(randomize(NETS[name]()), path)


AFTER_A_CONVOLUTION = [
    *WINDOW_LAYERS,
    lambda _: nn.Softmax(),
    lambda _: nn.L2Normalize(),
    lambda _: nn.Residual(nn.Softmax()),
    lambda _: nn.Residual(nn.Softmax(), nn.DepthwiseConv2D(1)),
    lambda _: nn.MultiLayerNet([nn.Patches(1), nn.Add()]),
    lambda _: nn.MultiLayerNet([nn.Patches(1), nn.Concatenate()]),
]


@given(st.lists(st.sampled_from(AFTER_A_CONVOLUTION), min_size=1, max_size=4), st.booleans())
def test_layouts_are_tracked_through_any_stack(path, makers, flatten):
    nn.seed(0)
    layers = [make(3) for make in makers] + [nn.Flatten()] * flatten
    assert_runs_alike(randomize(nn.MultiLayerNet(layers, (5, 4, 2))), path)


@pytest.mark.parametrize(
    "last", [nn.CosineDistance, nn.JaccardDistance, lambda: nn.SiameseNet(nn.L2Normalize())]
)
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_zero_vectors_and_extreme_scales(last, scale, path):
    a, b = np.abs(random(2, 4, 2, 3)) * np.float32(scale)
    a[:2] = b[1:3] = 0
    assert_runs_alike(nn.MultiLayerNet([last()], PAIR), path, [a, b])


def test_names_and_shared_weights(path):
    session = assert_runs_alike(NETS["siamese"](), path)
    ends = [(end.name, end.shape) for end in session.get_inputs() + session.get_outputs()]
    assert ends == [("input_0", ["N", 3]), ("input_1", ["N", 3]), ("output", ["N", 1])]
    assert sum(list(array.dims) == [3, 4] for array in onnx.load(path).graph.initializer) == 1


def test_preprocessing_is_noted(path):
    net, images = nn.GlobalAvgPool2D(insize=(4, 4, 3)), np.zeros((2, 4, 4, 3), np.uint8)
    augment = Augmenter(preprocess="inception")
    nn.train(net, nn.SquareCost(), images, np.zeros((2, 3)), augment=augment, progress=False)
    metadata = assert_runs_alike(net, path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["image_preprocessing"])["preprocess"] == "inception"


def test_a_users_net_is_refused_unless_it_only_builds(path):
    class Wide(nn.Dense):
        def __init__(self):
            super().__init__(9, insize=2)

    class Doubled(nn.ReLU):
        def compute(self, x):
            return 2 * x

    assert_runs_alike(Wide(), path)
    before = path.read_bytes()
    for own in (Affine(9, 2), Doubled()):
        with pytest.raises(TypeError, match=f"{type(own).__name__} at position 1"):
            export_onnx(nn.MultiLayerNet([Wide(), own]), path)
    assert path.read_bytes() == before


def test_a_missing_package_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="needs the package onnx"):
        export_onnx(nn.ReLU(insize=1), path)
