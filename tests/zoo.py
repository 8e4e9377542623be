"""Makers of every built-in kind of net."""

import fastnn as nn

IMAGE = (6, 5, 3)
LAYERS = {
    "Dense": lambda: nn.Dense(4, insize=5),
    "Conv2D": lambda: nn.Conv2D(4, (3, 2), padding="same", insize=IMAGE),
    "grey Conv2D": lambda: nn.Conv2D(4, 2, insize=(4, 5)),
    "DepthwiseConv2D": lambda: nn.DepthwiseConv2D(3, 2, 1, depth_multiplier=2, insize=IMAGE),
    "SeparableConv2D": lambda: nn.SeparableConv2D(4, 2, dilation=2, insize=IMAGE),
    "BatchNorm": lambda: nn.BatchNorm(insize=IMAGE),
    "MaxPool2D": lambda: nn.MaxPool2D(2, insize=IMAGE),
    "AvgPool2D": lambda: nn.AvgPool2D(3, 2, "same", insize=IMAGE),
    "GlobalAvgPool2D": lambda: nn.GlobalAvgPool2D(insize=IMAGE),
    "ReLU": lambda: nn.ReLU(insize=5),
    "Sigmoid": lambda: nn.Sigmoid(insize=5),
    "Tanh": lambda: nn.Tanh(insize=5),
    "Softmax": lambda: nn.Softmax(insize=(2, 5)),
    "Dropout": lambda: nn.Dropout(0.5, insize=5),
    "L2Normalize": lambda: nn.L2Normalize(insize=5),
    "Flatten": lambda: nn.Flatten(insize=IMAGE),
    "Reshape": lambda: nn.Reshape((9, 10), insize=IMAGE),
    "Patches": lambda: nn.Patches(3, (1, 2), insize=IMAGE),
    "Concatenate": lambda: nn.Concatenate(insize=[(2, 3), (2, 1)]),
    "Add": lambda: nn.Add(insize=[(4,)] * 3),
    "Perceptron": lambda: nn.Perceptron(5, 3, "tanh", dropout=0.3),
    "CNN": lambda: nn.CNN(IMAGE, 2, 4, pool=2, dropout=0.3),
    "empty MultiLayerNet": lambda: nn.MultiLayerNet(insize=5),
}
PAIR = [(2, 3), (2, 3)]


def tuned():
    """Every option that only training uses."""
    rule = nn.SGD(nn.Steps(0.1, [1, 5], 0.5), 0.9, True, 1e-3, 1e-2, clip_norm=2)
    layers = [
        nn.Dense(4),
        nn.Dense(3, bias=False, l2=0.1, lr_scale=2, optimizer=rule),
        nn.BatchNorm(0.5, 0.1, optimizer=nn.Adam(nn.OneCycle(0.1, 9), 0.1, beta1=0.8)),
        nn.Dropout(0.25),
        nn.Dense(2),
    ]
    net = nn.MultiLayerNet(layers, 5, optimizer=nn.SGD(nn.Cosine(0.2, 3, 0.1)))
    net.freeze_below(1)
    net.lr_scale = 0.5
    return net


def patch_towers():
    towers = nn.ParallelNet([nn.GlobalAvgPool2D(), nn.MultiLayerNet([nn.Flatten(), nn.Dense(2)])])
    return nn.MultiLayerNet([nn.Patches((4, 5), (2, 0)), towers, nn.Concatenate()], IMAGE)


def xception():
    flows = {"first_two_conv": (4, 5, True), "maxpool_block": (6,), "exit_flow": (6, 7, 8)}
    return nn.XceptionNet((15, 12, 3), 3, middle_flow_repeat=1, **flows)


def siamese():
    net = nn.MultiLayerNet([nn.Dense(4), nn.BatchNorm(), nn.L2Normalize()], 3)
    return nn.MultiLayerNet([nn.SiameseNet(net), nn.L2Distance()])


NETS = LAYERS | {
    "padded Conv2D": lambda: nn.Conv2D(
        2, (2, 3), (2, 1), ((1, 0), (2, 3)), (1, 2), False, insize=IMAGE
    ),
    "same SeparableConv2D": lambda: nn.SeparableConv2D(4, 4, 2, "same", 1, 2, insize=IMAGE),
    "padded MaxPool2D": lambda: nn.MaxPool2D((3, 2), 2, ((2, 0), (0, 1)), insize=IMAGE),
    "grey AvgPool2D": lambda: nn.AvgPool2D(2, padding=1, insize=(5, 4)),
    "grey GlobalAvgPool2D": lambda: nn.GlobalAvgPool2D(insize=(5, 4)),
    "grey Patches": lambda: nn.Patches(2, insize=(5, 4)),
    "grey CNN": lambda: nn.CNN((6, 7), (2, 3), 2, stride=2, bias=False),
    "BatchNorm of rows": lambda: nn.BatchNorm(insize=(2, 3)),
    "L1Distance": lambda: nn.L1Distance(insize=PAIR),
    "L2Distance": lambda: nn.L2Distance(insize=PAIR),
    "CosineDistance": lambda: nn.CosineDistance(insize=PAIR),
    "JaccardDistance": lambda: nn.MultiLayerNet(
        [nn.SiameseNet(nn.Sigmoid()), nn.JaccardDistance(0.5)], PAIR
    ),
    "SiameseNet": lambda: nn.SiameseNet(nn.SiameseNet(nn.Dense(2, insize=3)), 3),
    "Residual of a group": lambda: nn.Residual(nn.SiameseNet(nn.Tanh()), insize=PAIR),
    "RBM": lambda: nn.RBM(5, 3, nn.ContrastiveDivergence(2, None, nn.Cosine(0.1, 5), k=2), 0.2),
    "GaussianRBM": lambda: nn.GaussianRBM(5, 3, hidden="rectified", l2=0.1),
    "ReluRBM": lambda: nn.ReluRBM(5, 3, optimizer=nn.SGD(0.1)),
    "tuned": tuned,
    "patch towers": patch_towers,
    "xception": xception,
    "siamese": siamese,
}
