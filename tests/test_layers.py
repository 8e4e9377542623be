"""Each layer's documented values, its odd inputs, and its options. See also test_kernels.py."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, random, randomize, run
from states import batch_of, changed, take_step
from zoo import LAYERS

import fastnn as nn
from fastnn._arrays import arrays_in, each, take
from fastnn.testing import check_net


@pytest.fixture(params=LAYERS)
def layer(request):
    return randomize(LAYERS[request.param]())


def whole_pass(layer, x, err):
    """Every array that the contract returns."""
    nn.seed(1)
    y, saved = layer.forward(x)
    grads, in_err = layer.backprop(saved, err)
    return list(arrays_in([layer.compute(x), y, in_err, *grads.values()]))


def test_gradients_match_finite_differences(layer):
    check_net(layer)


def test_a_batch_equals_its_samples(layer):
    x = batch_of(layer.insize(), 4)
    for i in range(4):
        each(assert_close, layer.compute(take(x, i)), take(layer.compute(x), i))


def test_no_samples_give_an_empty_batch(layer):
    y = layer.compute(batch_of(layer.insize(), 0))
    assert each(lambda array: array.shape, y) == each(lambda size: (0, *size), layer.outsize())


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


FORMS = [
    read_only,
    np.asfortranarray,
    lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    lambda x: np.flip(np.flip(x).copy()),
    lambda x: np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape),
    lambda x: x.astype(">f4"),
    lambda x: x.astype(np.float16),
    lambda x: x.astype(np.longdouble),
    lambda x: x.astype(np.int8),
    lambda x: x.astype(object),
    np.ma.masked_array,
    lambda x: x.tolist(),
]


def test_any_dtype_and_layout_gives_the_same(layer):
    x, err = (each(lambda a: np.round(4 * a) + 0, batch_of(s, 3)) for s in layer._known_sizes())
    expected = whole_pass(layer, x, err)
    for form in FORMS:
        actual = whole_pass(layer, each(form, x), each(form, err))
        for got, wanted in zip(actual, expected, strict=True):
            assert type(got) is np.ndarray
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_results_belong_to_the_caller(layer):
    x, err = batch_of(layer.insize(), 3), batch_of(layer.outsize(), 3)
    given = list(arrays_in([x, err]))
    arrays = given + whole_pass(layer, x, err) + whole_pass(layer, x, err)
    for i, array in enumerate(arrays):
        assert not any(np.shares_memory(array, other) for other in arrays[:i])
    each(np.testing.assert_array_equal, x, batch_of(layer.insize(), 3))
    each(np.testing.assert_array_equal, err, batch_of(layer.outsize(), 3))


def test_changing_an_output_leaves_its_gradient_alone(layer):
    y, saved = layer.forward(batch_of(layer.insize(), 3))
    err = batch_of(layer.outsize(), 3)
    expected = layer.backprop(saved, err)[1]
    each(lambda array: array.fill(9), y)
    each(np.testing.assert_array_equal, layer.backprop(saved, err)[1], expected)


def test_nothing_hides_a_nan(layer):
    x = batch_of(layer.insize(), 2)
    next(arrays_in(x))[0] = np.nan
    y = next(arrays_in(layer.compute(x)))
    assert np.isnan(y[0]).any() and np.isfinite(y[1]).all()


def test_read_only_and_strided_weights_and_gradients():
    plain = nn.Dense(4, insize=3)
    start, grad = np.round(4 * random(3, 4)), np.round(4 * random(3, 4, seed=1))
    twins = [(form, plain.copy()) for form in FORMS]
    for form, layer in [(np.copy, plain), *twins]:
        layer.load_state({"weight": form(start)})
        layer.gradientupdate({"weight": form(grad)})
        assert not changed(layer.state(), plain.state())


# Values.


def test_relu_keeps_nan():
    x = [np.nan, -1, 2]
    fused = nn.MultiLayerNet([nn.ReLU(), nn.Reshape((1, 3, 1)), nn.ReLU(), nn.MaxPool2D(1)], 3)
    for net in (nn.ReLU(insize=3), fused):
        for y in (net.compute(x), net.forward([x])[0]):
            np.testing.assert_array_equal(y.ravel(), [np.nan, 0, 2])


@pytest.mark.parametrize("kind", [nn.MaxPool2D, nn.AvgPool2D])
@pytest.mark.parametrize("fused", [False, True])
def test_a_nan_anywhere_in_a_window_gives_nan(kind, fused):
    net = nn.MultiLayerNet([nn.ReLU()] * fused + [kind(3)], (3, 3, 1))
    x = np.where(np.eye(9), np.nan, random(9, 9)).reshape(9, 3, 3, 1)
    y, saved = net.forward(x)
    assert np.isnan(y).all() and np.isnan(net.compute(x)).all()
    assert net.backprop(saved, np.ones_like(y))[1].shape == x.shape


@pytest.mark.parametrize("value", [-np.inf, np.inf, 0])
def test_a_tied_window_sends_its_gradient_to_one_pixel(value):
    layer = nn.MaxPool2D(3, 3, "same", insize=(2, 2, 1))
    y, saved = layer.forward(np.full((1, 2, 2, 1), value))
    assert y.item() == value
    assert sorted(layer.backprop(saved, np.ones_like(y))[1].ravel()) == [0, 0, 0, 1]


def test_same_padding_puts_the_odd_pixel_after():
    layer = nn.Conv2D(1, (1, 3), stride=2, padding="same", bias=False, insize=(1, 4, 1))
    layer.load_state({"weight": np.ones((1, 3, 1, 1))})
    assert layer.compute([[1, 2, 3, 4]]).ravel().tolist() == [6, 7]


@pytest.mark.parametrize(
    ("padding", "size"), [(1, (6, 7)), ((2, 0), (8, 5)), (((1, 0), (0, 3)), (5, 8))]
)
def test_explicit_padding(padding, size):
    assert nn.Conv2D(2, 3, padding=padding, insize=(6, 7, 1)).outsize() == (*size, 2)


def test_extreme_activations():
    x = np.array([-np.inf, -1e30, -200, 0, 200, 1e30, np.inf])
    assert_close(nn.Sigmoid(insize=7).compute(x), [0, 0, 0, 0.5, 1, 1, 1], 1e-30)
    assert nn.Tanh(insize=7).compute(x).tolist() == [-1, -1, -1, 0, 1, 1, 1]
    assert_close(nn.Softmax(insize=3).compute([1e30, -np.inf, 1e30]), [0.5, 0, 0.5], 1e-30)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_normalizing_works_at_any_scale_and_on_zero(scale):
    layer = nn.L2Normalize(insize=2)
    y, saved = layer.forward([[3 * scale, 4 * scale], [0, 0]])
    assert_close(y, [[0.6, 0.8], [0, 0]])
    assert_close(layer.backprop(saved, [[1, 0], [1, 1]])[1] * scale, [[0.128, -0.096], [0, 0]])


@given(st.data())
def test_patches_are_cut_row_by_row(data):
    image = [data.draw(st.integers(1, 7)) for _ in range(2)]
    size = [data.draw(st.integers(1, length)) for length in image]
    overlap = [data.draw(st.integers(0, length - 1)) for length in size]
    x = random(2, *image)
    windows = np.lib.stride_tricks.sliding_window_view(x, size, (1, 2))
    windows = windows[:, :: size[0] - overlap[0], :: size[1] - overlap[1]].reshape(2, -1, *size)
    patches = nn.Patches(size, overlap, insize=image).compute(x)
    np.testing.assert_array_equal(np.stack(patches, axis=1), windows)


def test_merging_and_reshaping():
    a, b = random(3, 2, 4), random(3, 2, 4, seed=1)
    for net, x, expected in [
        (nn.Add(insize=[(2, 4)] * 2), [a, b], a + b),
        (nn.Concatenate(insize=[(2, 4)] * 2), [a, b], np.concatenate([a, b], -1)),
        (nn.Reshape((4, 2), insize=(2, 4)), a, a.reshape(3, 4, 2)),
    ]:
        np.testing.assert_array_equal(net.compute(x), expected)


def test_elementary_models_are_their_layers_with_dropout_on_the_input():
    for model, layers in [
        (nn.Perceptron(6, 3, dropout=0.5), [nn.Dense(3), nn.Sigmoid()]),
        (nn.Perceptron(6, 3, "linear", 0.5), [nn.Dense(3)]),
        (
            nn.CNN((9, 8), (3, 2), 4, stride=2, pool=2, dropout=0.5),
            [nn.Conv2D(4, (3, 2), 2), nn.ReLU(), nn.MaxPool2D(2)],
        ),
    ]:
        spelled_out = nn.MultiLayerNet([nn.Dropout(0.5), *layers], model.insize())
        spelled_out[1].load_state(randomize(model).state())
        x, err = batch_of(model.insize(), 5), batch_of(model.outsize(), 5)
        each(assert_close, whole_pass(model, x, err), whole_pass(spelled_out, x, err))


def test_first_weights_are_glorot_uniform_and_follow_the_seed():
    def weights(seed):
        nn.seed(seed)
        return nn.Conv2D(40, 3, insize=(3, 3, 20)).state()["weight"]

    limit = np.sqrt(6 / (9 * 20 + 9 * 40))
    assert_close(np.quantile(weights(1), [0, 0.25, 0.5, 1]) / limit, [-1, -0.5, 0, 1], 0.04)
    assert np.array_equal(weights(1), weights(1)) and not np.array_equal(weights(1), weights(2))


# Batch norm.


def step_on(layer, x):
    y, saved = layer.forward(x)
    layer.gradientupdate(layer.backprop(saved, np.zeros_like(y))[0])


@pytest.mark.parametrize("fused", [False, True])
def test_batch_norm_does_not_cancel(fused):
    net = nn.MultiLayerNet([nn.Dense(2)] * fused + [nn.BatchNorm()], 2)
    net[-1].load_state({"beta": [0, 0.25]})
    if fused:
        net[0].load_state({"weight": np.eye(2)})
    x = np.array([[10000, 10001, 10002, 10003], [777.7] * 4]).T
    expected = np.array([[-1.341, -0.447, 0.447, 1.341], [0.25] * 4]).T
    assert_close(net.forward(x)[0], expected, 1e-3)
    step_on(net, x)
    assert_close(net.compute(x), expected, 1e-3)


@pytest.mark.parametrize("steps", [1, 10])
def test_running_statistics_are_right_after_a_short_run(steps):
    layer = nn.BatchNorm(insize=1)
    for _ in range(steps):
        step_on(layer, [[9], [11]])
    assert_close(layer.compute([[9], [11]]), [[-1], [1]], 1e-3)


def test_running_statistics_are_a_debiased_average():
    layer, batches = nn.BatchNorm(0.8, insize=3), 2 + 3 * random(4, 10, 3)
    for batch in batches:
        step_on(layer, batch)
    weights = 0.8 ** np.arange(4)[::-1]
    assert_close(layer.state()["mean"], np.average(batches.mean(1), 0, weights))
    assert_close(layer.state()["variance"], np.average(batches.var(1), 0, weights))


def test_loaded_statistics_are_settled():
    layer = nn.BatchNorm(insize=1)
    layer.load_state({"mean": [5], "variance": [4]})
    step_on(layer, [[9], [11]])
    assert_close([layer.state()["mean"], layer.state()["variance"]], [[5.5], [3.7]])


def test_statistics_survive_summing_scaling_and_clipping():
    layer, x = nn.BatchNorm(insize=1), np.array([[0.0], [2], [10], [12]])
    a, b = (layer.backprop(layer.forward(half)[1], 0 * half)[0] for half in (x[:2], x[2:]))
    assert np.linalg.norm(a["statistics"]) < 1e-20
    layer.gradientupdate({name: np.clip(0.3 * (a[name] + b[name]), -1e-3, 1e-3) for name in a})
    assert_close([layer.state()["mean"], layer.state()["variance"]], [[6], [26]])


def test_options_may_be_changed_later():
    layer, x = nn.BatchNorm(insize=2), random(3, 2)
    layer.compute(x)
    layer.epsilon = 3
    assert_close(layer.compute(x), x / 2)
    for name in ("epsilon", "momentum", "lr_scale", "optimizer"):
        with pytest.raises((TypeError, ValueError), match=name):
            setattr(layer, name, -1)


# Bad input and sizes.


@pytest.mark.parametrize(
    ("insize", "shape", "message"),
    [
        ((6, 5, 3), (6, 5, 3, 10), r"np.moveaxis\(x, -1, 0\)"),
        ((6, 5, 3), (10, 3, 6, 5), r"np.moveaxis\(x, 1, -1\)"),
        ((6, 5, 3), (3, 6, 5), r"np.moveaxis\(x, 0, -1\)"),
        ((6, 5, 1), (6, 5, 10), r"np.moveaxis\(x, -1, 0\)"),
        ((6, 5), (10, 1, 6, 5), r"np.moveaxis\(x, 1, -1\)"),
        ((4,), (4, 10), r"np.moveaxis\(x, -1, 0\)"),
        ((4,), (10, 5), r"shape \(N, 4\) or \(4,\); got \(10, 5\)$"),
    ],
)
def test_a_wrong_shape_gets_the_call_that_fixes_it(insize, shape, message):
    with pytest.raises(ValueError, match=message):
        nn.ReLU(insize=insize).compute(np.zeros(shape))


@pytest.mark.parametrize("x", [None, "ab", ["1", "2"], [1j, 2], [[1, 2], [3]], {"a": 1}, [1, None]])
def test_what_is_not_numbers_is_refused(x):
    with pytest.raises((TypeError, ValueError), match=r"x must (hold real|be a rectangular)"):
        nn.Dense(1, insize=2).compute(x)


def test_grey_images_need_no_channel_axis():
    layer, x = nn.Conv2D(2, 3, insize=(5, 4, 1)), random(3, 5, 4)
    assert_close(layer.compute(x), run(layer, x[..., None])[0])
    assert_close(layer.compute(x[0]), layer.compute(x)[0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Dense(0), "units must be at least 1; got 0"),
        (lambda: nn.Dense(2.0), "units must be a whole number"),
        (lambda: nn.Dense(2, 3), "bias must be True or False"),
        (lambda: nn.Dense(2, l2=np.nan), "l2 must be finite"),
        (lambda: nn.Dense(2, optimizer="adam"), "optimizer must be"),
        (lambda: nn.Dense(2, insize=(3, 3)), "Flatten"),
        (lambda: nn.Conv2D(2, (1, 2, 3)), "kernel_size must be"),
        (lambda: nn.Conv2D(2, 3, stride=0), "stride must be at least 1"),
        (lambda: nn.Conv2D(2, 3, padding="full"), "padding must be one of"),
        (lambda: nn.Conv2D(2, 3, padding=-1), "padding must be at least 0"),
        (lambda: nn.Conv2D(2, 3, dilation=2, insize=(9, 4, 1)), "spans 5 .* width is 4"),
        (lambda: nn.MaxPool2D(2, padding=2), "padding must be less"),
        (lambda: nn.Dropout(1), "rate must be .* below 1"),
        (lambda: nn.BatchNorm(epsilon=0), "epsilon must be .* above 0"),
        (lambda: nn.Reshape((2, 2), insize=5), "takes 4 values"),
        (lambda: nn.Patches(2, 2), "overlap must be less"),
        (lambda: nn.Patches(5, insize=(4, 9)), "0 patches"),
        (lambda: nn.Add(insize=[(2,), (3,)]), "one size"),
        (lambda: nn.Add(insize=(2, 3)), "takes a group"),
        (lambda: nn.Concatenate(insize=[(2, 1), (3, 1)]), "only in their last axis"),
        (lambda: nn.Perceptron(2, 1, "gelu"), "activation must be one of"),
    ],
)
def test_bad_options(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize(
    "use",
    [
        lambda: nn.Dense(10**7, insize=10**7),
        lambda: nn.Dense(2**40, insize=2**40),
        lambda: nn.Conv2D(1, 1, padding=2**39, insize=(1, 1, 1)),
        lambda: nn.Conv2D(10**4, 1, padding=10**4, insize=(1, 1, 1)).compute([[1]]),
        lambda: nn.Dense(10**6, insize=1).compute(np.broadcast_to(1.0, (10**8, 1))),
        lambda: nn.Patches(1, insize=(10**5, 10**5)),
    ],
)
def test_what_cannot_fit_in_memory_is_refused(use):
    with pytest.raises((MemoryError, ValueError)):
        use()


def test_subnormal_weights_leave_the_callers_float_mode_alone():
    layer = nn.Dense(300, insize=300)
    layer.load_state({"weight": np.full((300, 300), 1e-40)})
    assert np.abs(layer.compute(np.ones((64, 300)))).max() < 1e-37
    take_step(layer, samples=64)
    assert (np.full(8, 1e-40, np.float32) * np.float32(2)).all()


def test_more_than_2_to_the_31_elements(tmp_path):
    x = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(2**11 + 1, 128, 128, 64))
    x[-1, -1, -1, -1] = 5
    y = nn.MaxPool2D(1, 127, insize=x.shape[1:]).compute(x)
    assert y[-1, -1, -1, -1] == y.sum() == 5
