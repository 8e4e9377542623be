"""Every layer in plain float64 NumPy, sharing no code with the library.

`run(net, x)` gives the training output and a function from `out_err` to `(grads, in_err)`.
"""

import numpy as np

import fastnn as nn


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=1e-5, scale=0.0, what=""):
    """To within `tolerance` of the expected array's scale."""
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape, what
    bound = tolerance * max(np.abs(expected).max(initial=0), scale)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=what)


def randomize(net, seed=0):
    """Moves biases and batch norm off their initial values, which hide mistakes."""
    rng = np.random.default_rng(seed)
    ranges = {
        "bias": (-1, 1),
        "beta": (-1, 1),
        "mean": (-1, 1),
        "gamma": (0.5, 2),
        "variance": (1, 2),
    }
    net.load_state(
        {
            name: rng.uniform(*ranges[kind], array.shape)
            for name, array in net.state().items()
            if (kind := name.split(".")[-1]) in ranges
        }
    )
    return net


def windows(x, kernel, stride, dilation, padding, fill=0.0):
    """The view of the padded input under each tap, and the adjoint of taking those views."""
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    if padding == "valid":
        padding = ((0, 0), (0, 0))
    elif padding == "same":
        needed = [(-(-n // s) - 1) * s for n, s in zip(x.shape[1:3], stride, strict=True)]
        totals = [max(needed[i] + spans[i] - x.shape[1 + i], 0) for i in range(2)]
        padding = [(total // 2, total - total // 2) for total in totals]
    padded = np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill)
    lasts = [padded.shape[1 + i] - spans[i] + 1 for i in range(2)]
    places = [
        np.s_[:, i : i + lasts[0] : stride[0], j : j + lasts[1] : stride[1]]
        for i in range(0, spans[0], dilation[0])
        for j in range(0, spans[1], dilation[1])
    ]

    def adjoint(errs):
        total = np.zeros(padded.shape)
        for place, err in zip(places, errs, strict=True):
            total[place] += err
        (top, _), (left, _) = padding
        return total[:, top : top + x.shape[1], left : left + x.shape[2]]

    return np.stack([padded[place] for place in places]), adjoint


def layer_windows(layer, x):
    return windows(x, layer.kernel_size, layer.stride, layer.dilation, layer.padding)


def flat(x):
    return x.reshape(-1, x.shape[-1])


def conv(layer, x, weight):
    taps, adjoint = layer_windows(layer, x)
    matrices = weight.reshape(len(taps), *weight.shape[2:])

    def back(err):
        grad = np.stack([flat(tap).T @ flat(err) for tap in taps])
        return grad.reshape(weight.shape), adjoint([err @ matrix.T for matrix in matrices])

    return sum(tap @ matrix for tap, matrix in zip(taps, matrices, strict=True)), back


def depthwise(layer, x, weight):
    taps, adjoint = layer_windows(layer, x)
    filters = weight.reshape(len(taps), *weight.shape[2:])
    y = np.einsum("tnhwc,tcm->nhwcm", taps, filters)

    def back(err):
        err = err.reshape(y.shape)
        grad = np.einsum("tnhwc,nhwcm->tcm", taps, err).reshape(weight.shape)
        return grad, adjoint(np.einsum("nhwcm,tcm->tnhwc", err, filters))

    return y.reshape(*y.shape[:3], -1), back


def product(_, x, weight):
    matrix = flat(weight)
    return x @ matrix, lambda err: ((flat(x).T @ flat(err)).reshape(weight.shape), err @ matrix.T)


LINEAR = {
    nn.Dense: {"weight": product},
    nn.Conv2D: {"weight": conv},
    nn.DepthwiseConv2D: {"weight": depthwise},
    nn.SeparableConv2D: {"depthwise": depthwise, "pointwise": product},
}


def linear(layer, x, state):
    backs = {}
    for name, function in LINEAR[type(layer)].items():
        x, backs[name] = function(layer, x, state[name])

    def back(err):
        grads = {"bias": flat(err).sum(0)} if "bias" in state else {}
        for name in reversed(backs):
            grads[name], err = backs[name](err)
        return grads, err

    return x + state.get("bias", 0), back


def batch_norm(layer, x, state, training):
    mean = flat(x).mean(0) if training else state["mean"]
    deviation = np.sqrt((flat(x).var(0) if training else state["variance"]) + layer.epsilon)
    normal = (x - mean) / deviation

    def back(err):
        grads = {"gamma": flat(err * normal).sum(0), "beta": flat(err).sum(0)}
        if training:
            err = err - flat(err).mean(0) - normal * flat(err * normal).mean(0)
        return grads, err * state["gamma"] / deviation

    return normal * state["gamma"] + state["beta"], back


def max_pool(layer, x):
    taps, adjoint = windows(x, layer.size, layer.stride, (1, 1), layer.padding, -np.inf)
    winner = taps.argmax(0)
    return taps.max(0), lambda err: adjoint([err * (winner == t) for t in range(len(taps))])


def average_pool(layer, x):
    taps, adjoint = windows(x, layer.size, layer.stride, (1, 1), layer.padding)
    counts = windows(np.ones_like(x), layer.size, layer.stride, (1, 1), layer.padding)[0].sum(0)
    return taps.sum(0) / counts, lambda err: adjoint([err / counts] * len(taps))


def softmax(_, x):
    y = np.exp(x - x.max(-1, keepdims=True))
    y /= y.sum(-1, keepdims=True)
    return y, lambda err: y * (err - (err * y).sum(-1, keepdims=True))


def normalize(_, x):
    length = np.linalg.norm(x, axis=-1, keepdims=True)
    y = x / length
    return y, lambda err: (err - y * (err * y).sum(-1, keepdims=True)) / length


PLAIN = {
    nn.MaxPool2D: max_pool,
    nn.AvgPool2D: average_pool,
    nn.GlobalAvgPool2D: lambda _, x: (
        x.mean((1, 2)),
        lambda err: np.ones_like(x) * err[:, None, None] / (x.shape[1] * x.shape[2]),
    ),
    nn.ReLU: lambda _, x: (np.maximum(x, 0), lambda err: err * (x > 0)),
    nn.Sigmoid: lambda _, x: (1 / (1 + np.exp(-x)), lambda err: err / (2 + 2 * np.cosh(x))),
    nn.Tanh: lambda _, x: (np.tanh(x), lambda err: err / np.cosh(x) ** 2),
    nn.Softmax: softmax,
    nn.L2Normalize: normalize,
    nn.Flatten: lambda _, x: (x.reshape(len(x), -1), lambda err: err.reshape(x.shape)),
    nn.Dropout: lambda _, x: (x, lambda err: err),  # for inference, or a rate of 0
}


def prefixed(position, grads):
    return {f"{position}.{name}": grad for name, grad in grads.items()}


def sequence(net, x, training):
    backs = []
    for child in net:
        x, back = run(child, x, training)
        backs.append(back)

    def back(err):
        grads = {}
        for position in reversed(range(len(backs))):
            own, err = backs[position](err)
            grads |= prefixed(position, own)
        return grads, err

    return x, back


def residual(net, x, training):
    outputs, backs = zip(*(run(child, x, training) for child in net), strict=True)

    def back(err):
        grads, total = {}, err * (len(net) == 1)
        for position, child_back in enumerate(backs):
            own, in_err = child_back(err)
            grads, total = grads | prefixed(position, own), in_err + (total if total.any() else 0)
        return grads, total

    return sum(outputs) + (x if len(net) == 1 else 0), back


def run(net, x, training=True):
    x = np.asarray(x, float)
    if isinstance(net, nn.MultiLayerNet):
        return sequence(net, x, training)
    if isinstance(net, nn.Residual):
        return residual(net, x, training)
    state = {name: array.astype(float) for name, array in net.state().items()}
    if isinstance(net, nn.BatchNorm):
        return batch_norm(net, x, state, training)
    if type(net) in LINEAR:
        return linear(net, x, state)
    y, back = PLAIN[type(net)](net, x)
    return y, lambda err: ({}, back(err))


def assert_matches_reference(net, samples, tolerance=1e-5):
    """In inference, in training, and in every gradient."""
    randomize(net)
    x, err = random(samples, *net.insize()), random(samples, *net.outsize(), seed=1)
    assert_close(net.compute(x), run(net, x, training=False)[0], tolerance, 0.1, "compute")
    y, saved = net.forward(x)
    grads, in_err = net.backprop(saved, err)
    expected, back = run(net, x)
    expected_grads, expected_in_err = back(err.astype(float))
    assert_close(y, expected, tolerance, 0.1, "forward")
    assert_close(in_err, expected_in_err, tolerance, 0.1, "in_err")
    assert {name for name in grads if "statistics" not in name} == set(expected_grads)
    # A sum of n random terms may cancel by chance; its rounding still grows as sqrt(n).
    typical = np.sqrt(err.size / err.shape[-1])
    for name, grad in expected_grads.items():
        assert_close(grads[name], grad, tolerance, typical, name)
