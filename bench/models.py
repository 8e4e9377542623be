"""The nets of the benchmark."""

import fastnn as nn


def small_xception():
    return nn.XceptionNet(
        input_shape=(32, 32, 3),
        n_classes=10,
        entry_flow=(("conv", 32, False), ("sconv_pool", 64, 64), ("sconv_pool", 128, 128)),
        middle_flow_repeat=4,
        exit_flow=(("sconv_pool", 128, 256), ("sconv", 384)),
        dropout_rate=0,
        l2_weight=0,
    )


def full_xception():
    return nn.XceptionNet(dropout_rate=0, l2_weight=0)


def vgg6():
    layers = []
    for width in (64, 128, 256):
        for _ in range(2):
            layers += [nn.Conv2D(width, 3, padding="same", bias=False), nn.BatchNorm(), nn.ReLU()]
        layers.append(nn.MaxPool2D(2))
    return nn.MultiLayerNet(
        [*layers, nn.GlobalAvgPool2D(), nn.Dense(10), nn.Softmax()], (32, 32, 3)
    )


def lenet():
    features = [part for n in (32, 64) for part in (nn.Conv2D(n, 5), nn.ReLU(), nn.MaxPool2D(2))]
    head = [nn.Flatten(), nn.Dense(128), nn.ReLU(), nn.Dense(10), nn.Softmax()]
    return nn.MultiLayerNet([*features, *head], (28, 28, 1))


def mlp():
    hidden = [nn.Dense(256), nn.ReLU(), nn.Dense(128), nn.ReLU()]
    return nn.MultiLayerNet([*hidden, nn.Dense(10), nn.Softmax()], 784)
