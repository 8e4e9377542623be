"""What users do to a net after they have made it: set options, slice it, extend it, subclass it."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from own_nets import Affine, Wrapper
from reference import assert_close, random, randomize
from states import changed, take_step

import fastnn as nn
from fastnn.augment import Augmenter

X = random(5, 6, 6, 3)


def convnet():
    layers = [nn.Conv2D(4, 3), nn.BatchNorm(), nn.ReLU(), nn.Flatten(), nn.Dense(2)]
    return randomize(nn.MultiLayerNet(layers, (6, 6, 3)))


@pytest.mark.parametrize(
    ("net", "name", "value"),
    [
        (nn.Conv2D(2, 3, insize=(6, 6, 3)), "stride", (2, 2)),
        (nn.MaxPool2D(2, insize=(6, 6, 3)), "padding", "same"),
        (nn.Perceptron(3, 2), "activation", "relu"),
        (nn.ReluRBM(3, 2), "visible", "binary"),
        (nn.Dense(2), "units", 3),
        (nn.SiameseNet(nn.ReLU()), "n", 3),
    ],
)
def test_options_that_shape_a_net_are_fixed(net, name, value):
    before = getattr(net, name)
    with pytest.raises(AttributeError, match=f"{name} is fixed once a {type(net).__name__}"):
        setattr(net, name, value)
    assert getattr(net, name) == before
    setattr(net, name, before)  # as a subclass's constructor may


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_assigning_weights_points_to_load_state(name):
    with pytest.raises(AttributeError, match="load_state"):
        setattr(nn.Dense(2, insize=2), name, np.zeros(2))


@pytest.mark.parametrize("layer", [nn.Perceptron(108, 2), nn.RBM(108, 2), nn.CNN((6, 6, 3), 2, 2)])
def test_a_models_dropout_can_change_after_it_has_run(layer):
    net = nn.MultiLayerNet([nn.Reshape(layer.insize()), layer], (6, 6, 3))
    assert_close(net.forward(X)[0], net.compute(X))
    layer.dropout = 0.5
    assert not np.allclose(net.forward(X)[0], net.compute(X), atol=1e-3)
    with pytest.raises(ValueError, match="dropout"):
        layer.dropout = 1


@pytest.mark.parametrize(
    "change",
    [
        lambda tower: tower[0].load_state({"bias": np.ones(4)}),
        lambda tower: tower.load_state({"1.mean": np.ones(4)}),
        lambda tower: setattr(tower[1], "epsilon", 0.5),
        lambda tower: tower.add(nn.Tanh()),
        lambda tower: take_step(tower[:2]),
    ],
)
def test_a_change_reaches_every_container_that_holds_the_layer(change):
    twins = nn.SiameseNet(tower := convnet())
    before = twins.compute([X, X])
    change(tower)
    assert_array_equal(twins.compute([X, X]), twins.copy().compute([X, X]))
    assert not np.array_equal(twins.compute([X, X]), before)


@pytest.mark.parametrize("cut", range(-6, 7))
def test_two_slices_make_up_the_net(cut):
    net = convnet()
    lower, upper = net[:cut], net[cut:]
    assert [*lower, *upper] == list(net)
    assert_close(upper.compute(lower.compute(X)), net.compute(X))


def test_a_slice_keeps_the_freezing_and_the_rule():
    net = convnet()
    net.freeze_below(2)
    net.optimizer, net.lr_scale = nn.SGD(0.1), 0.5
    whole, before = net.copy(), net.state()
    take_step(net[:]), take_step(whole)
    assert not changed(net.state(), whole.state())
    assert changed(net.state(), before) == {"4.weight", "4.bias"}
    assert [net[start:].n_parameters for start in (1, 3)] == [130, 130]
    assert net[:1].n_parameters == 0


def test_slices_need_no_size_but_neighbours():
    net = nn.MultiLayerNet([nn.Dense(3), nn.ReLU(), nn.Dense(2)])
    assert nn.MultiLayerNet([net[:2]], 4).outsize() == (3,)
    with pytest.raises(ValueError, match="step of 1"):
        net[::-1]


def test_adding_to_a_shallow_copy_leaves_the_original():
    net = convnet()
    copy.copy(net).add(nn.Dense(7))
    assert len(net) == 5 and net.outsize() == (2,)


def test_inference_runs_the_forward_of_a_subclass():
    class Doubled(nn.MultiLayerNet):
        def forward(self, x):
            y, saved = super().forward(x)
            return 2 * y, saved

    plain = convnet()
    doubled = Doubled([*plain, nn.Dropout(0.5)])
    assert_close(doubled.compute(X[0]), 2 * plain.compute(X[0]))
    assert_close(nn.predict(nn.MultiLayerNet([doubled]), X), 2 * plain.compute(X))


def test_pretraining_refuses_raw_images_above_layers_that_had_them_preprocessed():
    images, augmenter = np.full((5, 6, 6, 3), 200, np.uint8), Augmenter(preprocess="unit")
    net = convnet()
    nn.train(net, nn.SquareCost(), images, np.zeros((5, 2)), augment=augmenter, progress=False)
    net.add(nn.GaussianRBM(2, 2))
    with pytest.raises(ValueError, match=r"augmenter\.prepare"):
        net.pretrain(images)
    assert len(net.pretrain(augmenter.prepare(images), progress=False)[-1]) == 10


def test_pretraining_names_the_layer_whose_output_does_not_suit():
    net = nn.MultiLayerNet([nn.Dense(3), nn.RBM(3, 2)], 4)
    with pytest.raises(ValueError, match=r"position 1, where x is the output of Dense.*0 to 1"):
        net.pretrain(random(20, 4), progress=False)


class Noisy(Affine):
    """Its inference differs from its training."""

    def compute(self, x):
        return super().forward(x)[0]

    def forward(self, x):
        y, saved = super().forward(x)
        return y + 1, saved


def test_a_users_net_runs_its_own_inference_when_frozen_or_hidden():
    net, x = nn.MultiLayerNet([Noisy(3, 2), nn.Dense(2)]), random(4, 3)
    assert_close(Wrapper(net).compute(x), net.compute(x))
    assert not np.allclose(net.forward(x)[0], net.compute(x))
    net.freeze_below(1)
    assert_close(net.forward(x)[0], net.compute(x))


def test_dropout_in_front_of_a_backbone_leaves_it_its_preprocessing():
    images, augmenter = np.full((5, 6, 6, 3), 200, np.uint8), Augmenter(preprocess="unit")
    net = convnet()
    nn.train(net, nn.SquareCost(), images, np.zeros((5, 2)), augment=augmenter, progress=False)
    longer = nn.MultiLayerNet([nn.Dropout(0.1), net], net.insize())
    assert_close(nn.predict(longer, images), nn.predict(net, images))


def test_a_buffer_that_is_used_again_before_backprop_is_noticed():
    net, buffer = convnet(), X.copy()
    y, saved = net.forward(buffer)
    buffer[:] = random(*X.shape, seed=7)
    with pytest.raises(ValueError, match="x was changed between forward and backprop"):
        net.backprop(saved, y)
