"""A fastnn net as a Keras model. The two share their weight layouts and padding."""

import keras
from keras import layers

import fastnn as nn


def to_keras(net):
    x = keras.Input(net.insize())
    return keras.Model(x, _apply(net, x))


def _apply(net, x):
    if isinstance(net, nn.MultiLayerNet):
        for child in net:
            x = _apply(child, x)
        return x
    if isinstance(net, nn.Residual):
        return _apply(net[0], x) + (_apply(net[1], x) if len(net) > 1 else x)
    layer = _layer(net)
    y = layer(x)
    layer.set_weights([array for name, array in net.state().items() if name != "count"])
    return y


def _layer(net):
    kind = type(net).__name__
    if kind.endswith("Conv2D"):
        options = {"strides": net.stride, "padding": net.padding, "dilation_rate": net.dilation}
        options |= {
            key: vars(net)[key] for key in ("filters", "depth_multiplier") if key in vars(net)
        }
        return getattr(layers, kind)(kernel_size=net.kernel_size, use_bias=net.bias, **options)
    match net:
        case nn.Dense():
            return layers.Dense(net.units, use_bias=net.bias)
        case nn.BatchNorm():
            return layers.BatchNormalization(momentum=net.momentum, epsilon=net.epsilon)
        case nn.MaxPool2D() | nn.AvgPool2D():
            return getattr(layers, kind)(net.size, net.stride, net.padding)
        case nn.Dropout():
            return layers.Dropout(net.rate)
    return getattr(layers, kind)()
