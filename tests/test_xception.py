"""`XceptionNet`'s two spellings, its structure, and its errors."""

import pytest
from reference import random
from states import changed

import fastnn as nn

SMALL = {
    "input_shape": (32, 32, 3),
    "n_classes": 10,
    "entry_flow": (("conv", 32, False), ("sconv_pool", 64, 64), ("sconv_pool", 128, 128)),
    "middle_flow_repeat": 4,
    "exit_flow": (("sconv_pool", 128, 256), ("sconv", 384)),
}


def kinds(net):
    return " ".join(type(layer).__name__ for layer in net)


def test_parameter_counts():
    assert nn.XceptionNet(**SMALL).n_parameters == 449_866
    full = nn.XceptionNet()
    assert full.n_parameters == 22_855_952
    assert (full.insize(), full[-4].insize(), full.outsize()) == (
        (299, 299, 3),
        (10, 10, 2048),
        (1000,),
    )


def test_both_spellings_give_one_net():
    short = nn.XceptionNet(
        (20, 20), 3, None, 1, (9, 10, 11, 12), first_two_conv=(4, 5, True), maxpool_block=(6, 7)
    )
    entry = [["conv", 4, True], ["conv", 5, False], ["sconv_pool", 6, 6], ["sconv_pool", 7, 7]]
    nn.seed(0)
    long = nn.XceptionNet(
        (20, 20), 3, entry, 1, [("sconv_pool", 9, 10), ("sconv", 11), ("sconv", 12)]
    )
    assert repr(short) == repr(long) and not changed(short.state(), long.state())


def test_structure():
    net, unit = nn.XceptionNet(**SMALL), "SeparableConv2D BatchNorm"
    assert type(net) is nn.MultiLayerNet
    head = "GlobalAvgPool2D Dropout Dense Softmax"
    assert kinds(net) == f"Conv2D BatchNorm ReLU {'Residual ' * 7}{unit} ReLU {head}"
    assert kinds(net[3][0]) == f"{unit} ReLU {unit} MaxPool2D"
    assert kinds(net[4][0]) == f"ReLU {unit} ReLU {unit} MaxPool2D"
    assert kinds(net[4][1]) == "Conv2D BatchNorm"
    assert kinds(net[5][0]) == " ".join([f"ReLU {unit}"] * 3) and len(net[5]) == 1
    assert net[-3].rate == 0.5


def test_l2_weight_covers_every_convolution_and_nothing_else():
    net = nn.XceptionNet(**SMALL, l2_weight=0.01)
    x = random(2, 32, 32, 3)
    squares = sum((array**2).sum() for array in net.state().values() if array.ndim == 4)
    loss = nn.evaluate(net, nn.SquareCost(), x, net.compute(x))["loss"]
    assert loss == pytest.approx(0.01 * squares, rel=1e-5)


def test_no_head_and_an_unpadded_stem():
    net = nn.XceptionNet(**SMALL | {"n_classes": None}, stem_padding="valid")
    assert (net[0].outsize(), net.outsize()) == ((30, 30, 32), (384,))


CONV = ("conv", 8, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entry_flow": [CONV], "maxpool_block": (8,)}, "not both"),
        ({"entry_flow": [CONV], "first_two_conv": (8, 8, True)}, "not both"),
        ({"entry_flow": []}, "must start with"),
        ({"entry_flow": [("sconv_pool", 8, 8)]}, r"must start with.*entry_flow\[0\]"),
        ({"entry_flow": CONV}, r"entry_flow\[0\], 'conv', must be"),
        ({"entry_flow": [CONV, ("sconv", 8)]}, r"entry_flow\[1\], \('sconv', 8\)"),
        ({"entry_flow": [CONV, ("sconv_pool", 8)]}, r"entry_flow\[1\].*f1, f2"),
        ({"entry_flow": [("conv", 8, 2)]}, r"entry_flow\[0\].*down must be True or False"),
        ({"exit_flow": [("sconv", 8), CONV]}, r"exit_flow\[1\]"),
        ({"exit_flow": [("sconv", 0)]}, r"exit_flow\[0\].*at least 1"),
        ({"exit_flow": [8, ("sconv", 8)]}, r"exit_flow\[1\] must be a whole number"),
        ({"exit_flow": [8]}, "at least two"),
        ({"first_two_conv": (8, 8)}, "first_two_conv must be"),
        ({"maxpool_block": (8, 8.5)}, r"maxpool_block\[1\]"),
        ({"maxpool_block": 8}, "maxpool_block must be a list"),
        ({"middle_flow_repeat": 10**9}, "middle_flow_repeat must be at most"),
        ({"n_classes": 0}, "n_classes"),
        ({"dropout_rate": 1}, "dropout_rate"),
        ({"input_shape": None}, "input_shape"),
        ({"input_shape": (8, 32, 32, 3)}, "input_shape"),
    ],
)
def test_a_malformed_flow_names_the_entry(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.XceptionNet(**options)
