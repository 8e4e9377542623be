"""Xceptions from files that Keras and timm write, with random weights and real statistics."""

import h5py
import keras
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from keras.src.legacy.saving.legacy_h5_format import save_weights_to_hdf5_group
from pages import ROOT
from PIL import Image
from processes import python
from reference import assert_close, random
from states import changed

import fastnn as nn
from bench.peers.pytorch import to_array, to_tensor
from fastnn.interop import load_keras_xception, load_timm_xception

SHAPE = (78, 91, 3)  # pools meet odd and even sizes, where the two libraries pad differently
X = random(6, *SHAPE)


def keras_xception(**options):
    keras.utils.set_random_seed(0)
    model = keras.applications.Xception(weights=None, input_shape=SHAPE, classes=7, **options)
    rng = np.random.default_rng(0)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.gamma.assign(rng.uniform(0.5, 1.5, layer.gamma.shape))
        for offset in (getattr(layer, name, None) for name in ("beta", "bias")):
            if offset is not None:
                offset.assign(rng.normal(0, 0.3, offset.shape))
    model(X, training=True)
    return model


def write(model, path):
    if path.name == "published.h5":  # the layout of the ImageNet files: old, and weights alone
        with h5py.File(path, "w") as file:
            save_weights_to_hdf5_group(file, model)
    else:
        (model.save_weights if path.name.endswith(".weights.h5") else model.save)(path)
    return path


@pytest.mark.parametrize("options", [{}, {"include_top": False, "pooling": "avg"}], ids=str)
def test_keras(options, tmp_path):
    model = keras_xception(**options)
    expected = model(X).numpy()
    assert expected.std(axis=0).max() > 0.01
    for name, shape in [
        ("model.keras", None),
        ("model.h5", None),
        ("model.weights.h5", SHAPE),
        ("published.h5", SHAPE),
    ]:
        net = load_keras_xception(write(model, tmp_path / name), shape)
        assert_close(net.compute(X), expected, 1e-4, what=name)
    assert load_keras_xception(tmp_path / "published.h5").insize() == (299, 299, 3)


def test_a_compiled_keras_model_with_its_own_head(tmp_path):
    base = keras_xception(include_top=False, pooling="avg")
    model = keras.Model(base.input, keras.layers.Dense(3)(keras.layers.Dropout(0.5)(base.output)))
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_weights)
    net = load_keras_xception(write(model, tmp_path / "model.keras"))
    assert_close(net.compute(X), model(X).numpy(), 1e-4)


def test_keras_models_that_are_something_else(tmp_path):
    other = keras.Sequential([keras.Input(SHAPE), keras.layers.Conv2D(16, 3, name="stem")])
    for name, array in [("other.keras", "layers/conv2d/vars/0"), ("published.h5", "stem/.*kernel")]:
        with pytest.raises(ValueError, match=rf"{name}.*{array}' has shape \(3, 3, 3, 16\)"):
            load_keras_xception(write(other, tmp_path / name))
    model = keras.applications.Xception(False, None, pooling="max")
    with pytest.raises(ValueError, match="has a GlobalMaxPooling2D"):
        load_keras_xception(write(model, tmp_path / "max.keras"))


@pytest.mark.parametrize(("classes", "channels"), [(7, 3), (0, 1)])
def test_timm(classes, channels, tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("legacy_xception", num_classes=classes, in_chans=channels)
    x, path = X[..., :channels].copy(), tmp_path / "model.safetensors"
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.uniform_(0.5, 1.5)
                module.bias.normal_(0, 0.3)
        model(to_tensor(x))
        expected = to_array(model.eval()(to_tensor(x)))
    assert expected.std(axis=0).max() > 0.01
    safetensors.torch.save_file(model.state_dict(), path)
    assert load_timm_xception(path).insize() == (299, 299, channels)
    net = load_timm_xception(path, x.shape[1:])
    nn.save(net, path)
    for twin in (net, nn.load(path)):
        without_softmax = nn.MultiLayerNet(list(twin)[:-1]) if classes else twin
        assert_close(without_softmax.compute(x), expected, 1e-4)


def test_the_fine_tuning_example(tmp_path):
    weights, out = tmp_path / "model.safetensors", tmp_path / "tuned.safetensors"
    safetensors.torch.save_file(timm.create_model("legacy_xception").state_dict(), weights)
    for color in ("blue", "red"):
        (tmp_path / "photos" / color).mkdir(parents=True)
        for i in range(5):
            Image.new("RGB", (90 + i, 80), color).save(tmp_path / "photos" / color / f"{i}.png")
    options = ["--size", 71, "--epochs", 1, "--save", out]
    printed = python(ROOT / "examples" / "fine_tune.py", weights, tmp_path / "photos", *options)
    start, tuned = load_timm_xception(weights), nn.load(out)
    assert "test accuracy" in printed and tuned.outsize() == (2,)
    assert not changed(start[16].state(), tuned[16].state())
    assert changed(start[17].state(), tuned[17].state())


def test_a_timm_model_that_is_something_else(tmp_path):
    safetensors.torch.save_file(timm.create_model("resnet18").state_dict(), tmp_path / "other")
    with pytest.raises(ValueError, match=r"'conv1.weight' has shape \(64, 3, 7, 7\)"):
        load_timm_xception(tmp_path / "other")
