"""Layers beside those of Keras, whose weight layouts and padding they share."""

import keras
import pytest
import tensorflow as tf
from reference import assert_close, random, randomize

import fastnn as nn

K = keras.layers
PAIRS = [
    (nn.Conv2D, K.Conv2D, (5, (2, 3)), {"stride": 2, "padding": "same"}),
    (nn.Conv2D, K.Conv2D, (5, 4), {"stride": (3, 1)}),
    (nn.Conv2D, K.Conv2D, (5, 2), {"dilation": (3, 2), "padding": "same"}),
    (nn.DepthwiseConv2D, K.DepthwiseConv2D, (3,), {"depth_multiplier": 2, "padding": "same"}),
    (nn.SeparableConv2D, K.SeparableConv2D, (5, 3), {"stride": 2, "padding": "same"}),
    (nn.SeparableConv2D, K.SeparableConv2D, (5, 2), {"depth_multiplier": 3}),
    (nn.MaxPool2D, K.MaxPooling2D, (3, 2, "same"), {}),
    (nn.AvgPool2D, K.AveragePooling2D, (3, 2, "same"), {}),
    (nn.GlobalAvgPool2D, K.GlobalAveragePooling2D, (), {}),
    (nn.BatchNorm, K.BatchNormalization, (), {"momentum": 0.9}),
    (nn.Softmax, K.Softmax, (), {}),
    (nn.L2Normalize, K.UnitNormalization, (), {}),
    (nn.Flatten, K.Flatten, (), {}),
]
RENAMED = {"stride": "strides", "dilation": "dilation_rate"}


@pytest.mark.parametrize(("kind", "peer_kind", "arguments", "options"), PAIRS)
def test_outputs_gradients_and_statistics(kind, peer_kind, arguments, options):
    layer = randomize(kind(*arguments, **options, insize=(10, 9, 3)))
    peer = peer_kind(*arguments, **{RENAMED.get(name, name): options[name] for name in options})
    x, err = random(4, 10, 9, 3), random(4, *layer.outsize(), seed=1)
    peer.build(x.shape)
    state = {name: array for name, array in layer.state().items() if name != "count"}
    peer.set_weights(list(state.values()))
    assert_close(layer.compute(x), peer(x).numpy())

    with tf.GradientTape() as tape:
        expected = peer(variable := tf.Variable(x), training=True)
    expected_grads = tape.gradient(expected, [variable, *peer.trainable_weights], tf.constant(err))
    y, saved = layer.forward(x)
    grads, in_err = layer.backprop(saved, err)
    assert_close(y, expected.numpy())
    trained = [grads[name] for name in state if name in grads]
    for grad, expected_grad in zip([in_err, *trained], expected_grads, strict=True):
        assert_close(grad, expected_grad.numpy())

    layer.lr_scale = 0
    layer.gradientupdate(grads)
    for name, array in zip(state, peer.get_weights(), strict=True):
        assert_close(layer.state()[name], array, what=name)
