"""Each kernel against float64, at sizes below, at and above its tiles.

test_targets.py runs this file again on the machine's other instruction sets.
"""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference import assert_close, assert_matches_reference, random, randomize, run

import fastnn as nn

# Around 4, 8 and 16 lanes, panels of 8 to 64, and blocks of 128.
WIDTHS = [1, 3, 4, 5, 8, 9, 15, 16, 17, 31, 33, 48, 63, 64, 65, 130]
widths = st.sampled_from(WIDTHS)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


paddings = st.sampled_from(["valid", "same"]) | st.tuples(pairs(0, 4), pairs(0, 4))
window_options = st.fixed_dictionaries(
    {
        "kernel_size": pairs(1, 5),
        "stride": pairs(1, 3),
        "dilation": pairs(1, 3),
        "padding": paddings,
        "bias": st.booleans(),
    }
)


def fitted(layer, insize):
    try:
        return nn.MultiLayerNet([layer], insize)
    except ValueError as error:
        assume("window spans" not in str(error))
        raise


@pytest.mark.parametrize("samples", [1, 2, 3, 4, 5, 6, 7, 8, 13, 300])
@pytest.mark.parametrize("units", WIDTHS)
def test_dense_at_every_tile_size(samples, units):
    assert_matches_reference(nn.Dense(units, insize=(WIDTHS[(samples + units) % 16],)), samples)


@pytest.mark.parametrize("inputs", [127, 128, 255, 256, 257, 513, 3000])
def test_dense_around_depth_blocks(inputs):
    assert_matches_reference(nn.Dense(70, insize=inputs), inputs // 4)


@pytest.mark.parametrize("samples", [1, 2, 3, 5, 16, 17, 700])
@pytest.mark.parametrize(("inputs", "units"), [(1001, 1), (300, 3), (7, 515), (130, 600)])
def test_dense_with_few_samples_or_units(inputs, units, samples):
    assert_matches_reference(nn.Dense(units, insize=inputs), samples)


@given(window_options, pairs(1, 14), widths, widths, st.integers(1, 4))
def test_convolution(options, size, channels, filters, samples):
    assert_matches_reference(fitted(nn.Conv2D(filters, **options), (*size, channels)), samples)


@given(window_options, pairs(1, 14), widths, st.integers(1, 3), st.integers(1, 4))
def test_depthwise(options, size, channels, multiplier, samples):
    layer = nn.DepthwiseConv2D(depth_multiplier=multiplier, **options)
    assert_matches_reference(fitted(layer, (*size, channels)), samples)


@given(window_options, pairs(1, 14), widths, widths, st.integers(1, 2), st.integers(1, 4))
def test_separable(options, size, channels, filters, multiplier, samples):
    layer = nn.SeparableConv2D(filters, depth_multiplier=multiplier, **options)
    assert_matches_reference(fitted(layer, (*size, channels)), samples)


@pytest.mark.parametrize("filters", [None, 1, 40])
@pytest.mark.parametrize("kernel_size", [1, 2, 3])
@pytest.mark.parametrize("shape", [(3, 6, 6, 64), (2, 70, 22, 32)])
def test_inputs_that_serve_as_their_own_window(shape, kernel_size, filters):
    options = {"kernel_size": kernel_size, "insize": shape[1:]}
    kinds = [nn.Conv2D, nn.SeparableConv2D] if filters else []
    for layer in [kind(filters, **options) for kind in kinds] or [nn.DepthwiseConv2D(**options)]:
        assert_matches_reference(layer, shape[0])


@given(pairs(1, 14), widths, widths | st.none(), st.booleans(), st.integers(1, 4))
def test_the_3x3_stencil(size, channels, filters, bias, samples):
    options = {"kernel_size": 3, "padding": "same", "bias": bias, "insize": (*size, channels)}
    layer = nn.SeparableConv2D(filters, **options) if filters else nn.DepthwiseConv2D(**options)
    assert_matches_reference(layer, samples)


@given(window_options, pairs(1, 14), widths, st.integers(1, 8), st.integers(1, 4))
def test_few_filters(options, size, channels, filters, samples):
    assert_matches_reference(fitted(nn.Conv2D(filters, **options), (*size, channels + 16)), samples)


@pytest.mark.parametrize("channels", [3, 64])
def test_lines_that_a_stride_skips_play_no_part(channels):
    layer = nn.Conv2D(1, (1, 7), stride=(2, 1), insize=(40, 70, channels))
    x, err = random(2, 40, 70, channels), random(2, *layer.outsize())
    expected = layer.backprop(layer.forward(x)[1], err)
    x[:, 1::2] = np.nan
    nn.Conv2D(1, (2, 7), insize=x.shape[1:]).compute(x)  # leaves NaNs in the scratch
    np.testing.assert_equal(layer.backprop(layer.forward(x)[1], err), expected)


@pytest.mark.parametrize(("channels", "filters", "side"), [(3, 2, 5), (64, 1, 5), (64, 64, 7)])
def test_inputs_after_the_last_window_play_no_part(channels, filters, side):
    layer = nn.Conv2D(filters, side, stride=2, insize=(62, 62, channels))
    x, err = random(2, 62, 62, channels), random(2, *layer.outsize())
    results = []
    for value in (0, np.nan):
        x[:, -1] = x[:, :, -1] = value
        y, saved = layer.forward(x)
        results.append((y, layer.backprop(saved, err)[0]))
    np.testing.assert_equal(*results)


def test_taps_that_see_only_padding_get_no_gradient():
    layer = nn.Conv2D(64, 7, padding="same", insize=(3, 3, 64))
    grads, _ = layer.backprop(layer.forward(random(64, 3, 3, 64))[1], random(64, 3, 3, 64))
    assert not grads["weight"][[0, 6]].any() and grads["weight"][1:6, 1:6].all()


def test_long_sums_of_like_terms():
    inputs = 300_000
    narrow, wide = nn.Dense(1, insize=inputs), nn.Dense(inputs, insize=2)
    narrow.load_state({"weight": np.full((inputs, 1), 0.01)})
    wide.load_state({"weight": np.full((2, inputs), 0.01)})
    row = np.full((1, inputs), 0.7, np.float32)
    assert_close(narrow.compute(row), np.full((1, 1), 2100.0))
    assert_close(wide.backprop(wide.forward(random(1, 2))[1], row)[1], np.full((1, 2), 2100.0))
    conv = nn.Conv2D(2, 3, insize=(502, 1002, 2))
    saved, err = conv.forward(random(1, 502, 1002, 2))[1], np.full((1, 500, 1000, 2), 0.3)
    assert_close(conv.backprop(saved, err)[0]["bias"], np.full(2, 150_000.0))


@pytest.mark.large
def test_a_long_sum_of_like_terms_for_one_sample_and_many_units():
    layer = nn.Dense(512, insize=50_000)
    layer.load_state({"weight": np.full((50_000, 512), 0.01, np.float32)})
    assert_close(layer.forward(np.full((1, 50_000), 0.9, np.float32))[0], np.full((1, 512), 450.0))


@pytest.mark.parametrize("stride", [1, 2, 7])
def test_a_wide_max_pool_on_lines_that_span_strips(stride):
    assert_matches_reference(nn.MaxPool2D(7, stride, "same", insize=(8, 700, 40)), 1)


@given(window_options, pairs(24, 70), st.integers(1, 9), st.integers(1, 5), st.integers(1, 4))
def test_few_channels_and_filters(options, size, channels, filters, samples):
    options["kernel_size"] = tuple(side + 2 for side in options["kernel_size"])
    assert_matches_reference(fitted(nn.Conv2D(filters, **options), (*size, channels)), samples)


@pytest.mark.parametrize(("side", "stride", "dilation"), [(3, 1, 1), (4, 1, 2), (6, 2, 1)])
def test_winograd_on_few_tiles(side, stride, dilation):
    insize = (12 * stride, 15 * stride, 19)
    assert_matches_reference(nn.Conv2D(33, side, stride, "same", dilation, insize=insize), 2)


@pytest.mark.large
@pytest.mark.parametrize(
    ("side", "stride", "dilation"),
    [(side, 1, dilation) for side in range(2, 10) for dilation in (1, 2)]
    + [(3, 1, 3), (5, 2, 1), (6, 2, 1), (7, 2, 1), (10, 2, 1), (11, 3, 1)],
)
@settings(max_examples=6)
@given(paddings, pairs(10, 24), widths, widths, st.integers(1, 5))
def test_winograd(side, stride, dilation, padding, size, channels, filters, samples):
    size = [length + (side - 1) * dilation for length in size]
    layer = nn.Conv2D(filters + 32, side, stride, padding, dilation, insize=(*size, channels + 16))
    assert_matches_reference(layer, samples)


@pytest.mark.parametrize("kind", [nn.MaxPool2D, nn.AvgPool2D])
@given(pairs(1, 4), pairs(1, 4), paddings, pairs(1, 14), widths, st.integers(1, 4))
def test_pooling(kind, window, stride, padding, size, channels, samples):
    if not isinstance(padding, str):
        padding = [[pad % window[axis] for pad in padding[axis]] for axis in range(2)]
    assert_matches_reference(fitted(kind(window, stride, padding), (*size, channels)), samples)


TALL = {
    "conv": lambda: nn.Conv2D(20, (4, 3), padding="same"),
    "3x3 conv": lambda: nn.Conv2D(70, 3, padding="same"),
    "5x5 conv": lambda: nn.Conv2D(40, 5),
    "7x7 conv": lambda: nn.Conv2D(40, 7, padding="same"),
    "strided 7x7 conv": lambda: nn.Conv2D(40, 7, stride=2, padding=2),
    "dilated 3x3 conv": lambda: nn.Conv2D(70, 3, dilation=3, padding="same"),
    "conv with few filters": lambda: nn.Conv2D(1, (5, 2), dilation=2, padding="same"),
    "strided conv with few filters": lambda: nn.Conv2D(2, 7, stride=2, padding="same"),
    "strided conv": lambda: nn.Conv2D(70, 3, stride=2),
    "skipping conv": lambda: nn.Conv2D(9, 1, stride=3),
    "pointwise conv": lambda: nn.Conv2D(140, 1),
    "padded pointwise conv": lambda: nn.Conv2D(5, 1, padding=2),
    "dilated conv": lambda: nn.Conv2D(8, 3, dilation=(9, 2), padding="same"),
    "depthwise": lambda: nn.DepthwiseConv2D(7, padding="same"),
    "3x3 depthwise": lambda: nn.DepthwiseConv2D(3, padding="same"),
    "strided depthwise": lambda: nn.DepthwiseConv2D(3, stride=2, padding=3),
    "separable": lambda: nn.SeparableConv2D(150, 3),
    "3x3 separable": lambda: nn.SeparableConv2D(150, 3, padding="same"),
    "strided separable": lambda: nn.SeparableConv2D(17, 5, stride=(3, 2), dilation=2),
    "max pool": lambda: nn.MaxPool2D(3, 2, "same"),
    "wide max pool": lambda: nn.MaxPool2D(7, 1, "same"),
    "plain max pool": lambda: nn.MaxPool2D(2),
    "average pool": lambda: nn.AvgPool2D(5, 1, "same"),
    "global average": nn.GlobalAvgPool2D,
    "batch norm": nn.BatchNorm,
}


@pytest.mark.large
@pytest.mark.parametrize("name", TALL)
@pytest.mark.parametrize(
    "shape", [(1, 131, 30, 35), (3, 41, 24, 150), (75, 13, 10, 6), (2, 150, 101, 3)]
)
def test_images_that_span_strips_groups_and_blocks(name, shape):
    assert_matches_reference(nn.MultiLayerNet([TALL[name]()], shape[1:]), shape[0])


@pytest.mark.large
@pytest.mark.parametrize(
    "kind", [nn.Sigmoid, nn.BatchNorm, nn.GlobalAvgPool2D, lambda: nn.AvgPool2D(2)]
)
@pytest.mark.parametrize("channels", [48, 47])
def test_arrays_that_outgrow_the_cache(kind, channels):
    assert_matches_reference(nn.MultiLayerNet([kind()], (181, 187, channels)), 2)


@pytest.mark.parametrize("width", [*WIDTHS, 5000])
@pytest.mark.parametrize("kind", [nn.ReLU, nn.Sigmoid, nn.Tanh, nn.Softmax, nn.L2Normalize])
def test_activations(kind, width):
    assert_matches_reference(kind(insize=(3, width)), 7)


@pytest.mark.parametrize("kind", [nn.Sigmoid, nn.Tanh])
def test_activations_keep_their_relative_accuracy(kind):
    magnitudes = np.geomspace(1e-20, 80, 3000, dtype=np.float32)
    x = np.stack([magnitudes, -magnitudes])
    layer = kind(insize=3000)
    np.testing.assert_allclose(layer.compute(x), run(layer, x)[0], rtol=1e-6)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("samples", [5, 64, 1001])
def test_batch_norm(width, samples):
    assert_matches_reference(nn.BatchNorm(insize=width), samples)


WINDOW_LAYERS = [
    lambda width: nn.Conv2D(width, (2, 3), padding="same"),
    lambda width: nn.Conv2D(width, 1, stride=2, bias=False),
    lambda width: nn.SeparableConv2D(width, 3, padding="same"),
    lambda _: nn.DepthwiseConv2D(2, padding="same"),
    lambda _: nn.MaxPool2D(2, 1, "same"),
    lambda _: nn.AvgPool2D(2, 1, "same"),
    lambda _: nn.BatchNorm(),
    lambda _: nn.BatchNorm(),
    lambda _: nn.ReLU(),
    lambda _: nn.ReLU(),
    lambda _: nn.Residual(nn.MultiLayerNet([nn.BatchNorm(), nn.ReLU(), nn.DepthwiseConv2D(1)])),
    lambda width: nn.Residual(
        nn.MultiLayerNet([nn.ReLU(), nn.Conv2D(width, 1), nn.BatchNorm()]), nn.Conv2D(width, 1)
    ),
]


def one_by_one(net, x, err):
    tape, grads = [], {}
    for layer in net:
        x, saved = layer.forward(x)
        tape.append(saved)
    for position in reversed(range(len(net))):
        own, err = net[position].backprop(tape[position], err)
        grads |= {f"{position}.{name}": grad for name, grad in own.items()}
    return x, grads, err


@given(st.lists(st.sampled_from(WINDOW_LAYERS), min_size=2, max_size=5), widths, widths)
def test_fused_equals_unfused(makers, channels, width):
    nn.seed(0)
    net = randomize(nn.MultiLayerNet([make(width) for make in makers], (9, 8, channels)))
    x, err = random(6, *net.insize()), random(6, *net.outsize(), seed=1)
    y, saved = net.forward(x)
    grads, in_err = net.backprop(saved, err)
    expected, expected_grads, expected_in_err = one_by_one(net, x, err)
    assert_close(y, expected)
    assert_close(in_err, expected_in_err)
    assert grads.keys() == expected_grads.keys()
    for name, grad in grads.items():
        scale = 0 if "statistics" in name else max(np.abs(g).max() for g in grads.values())
        assert_close(grad, expected_grads[name], scale=scale, what=name)
    for layer in net:
        x = layer.compute(x)
    assert_close(net.compute(random(6, *net.insize())), x)


POOLS = [lambda _: nn.MaxPool2D(4, padding="same"), lambda _: nn.AvgPool2D(3, padding="same")]


@given(
    st.lists(st.sampled_from([*WINDOW_LAYERS, *POOLS]), min_size=1, max_size=3),
    st.sampled_from([(40, 7, 7), (1, 60, 31), (2, 9, 9)]),
    widths,
    widths,
)
def test_any_thread_count_gives_the_same_bits(makers, shape, channels, width):
    """More threads cut the channels into more blocks."""
    net = randomize(nn.MultiLayerNet([make(width) for make in makers], (*shape[1:], channels)))
    x, err = random(*shape, channels), random(shape[0], *net.outsize(), seed=1)
    results = []
    for threads in (1, 5):
        nn.set_num_threads(threads)
        y, saved = net.forward(x)
        results.append((net.compute(x), y, *net.backprop(saved, err)))
    np.testing.assert_equal(*results)


def test_a_whole_xception():
    flows = {"first_two_conv": (8, 17, True), "maxpool_block": (20,), "exit_flow": (20, 33, 40)}
    net = nn.XceptionNet((21, 18, 3), 5, middle_flow_repeat=1, dropout_rate=0, **flows)
    assert_matches_reference(net, 9)


@pytest.mark.parametrize("size", [1, 15, 17, 4096, 20001])
@pytest.mark.parametrize(
    "rule",
    [
        nn.SGD(0.1),
        nn.SGD(0.1, 0.9, l1=0.01, l2=0.1),
        nn.SGD(0.1, 0.5, nesterov=True),
        nn.Adam(0.01, weight_decay=0.3),
    ],
)
def test_optimizers(rule, size):
    layer = nn.Dense(size, insize=1, optimizer=rule, l2=0.05)
    for name, start in randomize(layer).state().items():
        decays, weight, first, second = name == "weight", start.astype(float), 0, 0
        trained = layer.copy()
        for step in range(1, 5):
            grad = random(*start.shape, seed=step)
            trained.gradientupdate({name: grad})
            grad = grad + decays * 0.1 * weight
            if isinstance(rule, nn.SGD):
                grad = grad + decays * (rule.l2 * weight + rule.l1 * np.sign(weight))
                first = rule.momentum * first + grad
                weight -= 0.1 * (grad + rule.momentum * first if rule.nesterov else first)
            else:
                first, second = 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad**2
                move = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
                weight -= 0.01 * (move + decays * 0.3 * weight)
        assert_close(trained.state()[name], weight)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_draws_independently_at_its_rate(rate):
    layer, x = nn.Dropout(rate, insize=1003), np.ones((200, 1003), np.float32)
    (y, saved), (other, _) = layer.forward(x), layer.forward(x)
    assert set(np.unique(y)) == {0, np.float32(1 / (1 - rate))}
    assert np.mean(y == 0) == pytest.approx(rate, abs=0.005)
    for a, b in [(y, other), (y[1:], y[:-1]), (y[:, 1:], y[:, :-1]), (y[:, 16:], y[:, :-16])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01
    np.testing.assert_array_equal(layer.backprop(saved, x)[1], y)
    np.testing.assert_array_equal(layer.compute(x), x)


@pytest.mark.parametrize("classes", [2, 10, 16, 17, 3000])
def test_softmax_cross_entropy(classes):
    logits, labels = 5 * random(9, classes), np.arange(9) * 7 % classes
    net = nn.Softmax(insize=classes)
    expected = -np.log(run(net, logits)[0][np.arange(9), labels]).mean()
    scores = nn.evaluate(net, nn.CategoricalCrossEntropyCost(), logits, labels)
    assert scores["loss"] == pytest.approx(expected, rel=1e-6)
