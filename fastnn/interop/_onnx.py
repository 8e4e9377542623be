"""Each built-in net as ONNX operators."""

import json
import math
from functools import singledispatch
from typing import Any

import numpy as np

from fastnn._arrays import arrays_in, each
from fastnn._builtin import check_contract, is_native
from fastnn._files import FilePath, write_atomically
from fastnn._geometry import Geometry, slide
from fastnn._preprocessing import ATTRIBUTE, preprocessing_of
from fastnn._program import nets_in
from fastnn._types import AnyArray, Data, Shape, Size
from fastnn.interop._graph import Graph, Value
from fastnn.layers.activation import ACTIVATIONS, Dropout, L2Normalize, ReLU, Sigmoid, Softmax, Tanh
from fastnn.layers.base import as_image
from fastnn.layers.conv import Conv2D, DepthwiseConv2D, SeparableConv2D
from fastnn.layers.dense import Dense
from fastnn.layers.distance import CosineDistance, JaccardDistance, L1Distance, L2Distance
from fastnn.layers.norm import BatchNorm
from fastnn.layers.pool import AvgPool2D, GlobalAvgPool2D, MaxPool2D
from fastnn.layers.shape import Add, Concatenate, Flatten, Patches
from fastnn.models import CNN
from fastnn.nets import MultiLayerNet, ParallelNet, Residual, SiameseNet

MOST_WEIGHTS = 500_000_000  # an ONNX file is one protocol buffer, of under 2 GiB
TINY = np.finfo(np.float32).tiny  # in place of a divisor of 0


def export_onnx(net: Any, path: FilePath) -> None:
    """Writes an ONNX model that does what `net.compute` does to a float32 batch of any size.

    Its input is "input" and its output "output". A group's members are "input_0", "input_1" and so
    on. Images are (N, H, W, C). The net's preprocessing is noted in the metadata, and not applied.
    """
    check_contract(net, "net")
    for prefix, inner in nets_in(net):
        if not is_native(inner):
            where = f" at position {prefix[:-1]}" if prefix else ""
            raise TypeError(f"export_onnx takes built-in nets; got {type(inner).__name__}{where}")
    if (weights := sum(map(math.prod, net._state_shapes().values()))) > MOST_WEIGHTS:
        raise ValueError(f"an ONNX file holds at most {MOST_WEIGHTS:,} weights; got {weights:,}")
    graph, insize, outsize = Graph(), net.insize(), net.outsize()
    inputs, outputs = _names("input", insize), _names("output", outsize)
    y = _emit(net, graph, each(Value, inputs), "")
    each(lambda end, name: graph.apply("Identity", graph.channels_last(end), name=name), y, outputs)
    model = graph.model(_shapes(inputs, insize), _shapes(outputs, outsize))
    if (record := preprocessing_of(net)) is not None:
        model.metadata_props.add(key=ATTRIBUTE, value=json.dumps(record))
    write_atomically(path, model.SerializeToString())


def _names(name: str, size: Size) -> Data:
    if isinstance(size, list):
        return [_names(f"{name}_{i}", member) for i, member in enumerate(size)]
    return name


def _shapes(names: Data, size: Size) -> dict[str, Shape]:
    return dict(zip(arrays_in(names), arrays_in(size), strict=True))


@singledispatch
def _emit(net: Any, graph: Graph, x: Data, prefix: str) -> Data:
    """Adds `net` to the graph. `x` and the result are a `Value`, or a group of them."""
    raise TypeError(f"export_onnx does not know {type(net).__name__}")


# Containers.


@_emit.register
def _stack(net: MultiLayerNet, graph: Graph, x: Data, prefix: str) -> Data:
    for position, child in enumerate(net):
        x = _emit(child, graph, x, f"{prefix}{position}.")
    return x


@_emit.register
def _parallel(net: ParallelNet, graph: Graph, x: Data, prefix: str) -> Data:
    return [_emit(child, graph, x[i], f"{prefix}{i}.") for i, child in enumerate(net)]


@_emit.register
def _siamese(net: SiameseNet, graph: Graph, x: Data, prefix: str) -> Data:
    return [_emit(net[0], graph, member, f"{prefix}0.") for member in x]


@_emit.register
def _residual(net: Residual, graph: Graph, x: Data, prefix: str) -> Data:
    def add(a: Value, b: Value, shape: Shape) -> Value:
        b = graph.channels_first(b, shape) if a.channels_first else graph.channels_last(b)
        return graph.apply("Add", a, b)

    shortcut = _emit(net[1], graph, x, f"{prefix}1.") if len(net) > 1 else x
    return each(add, _emit(net[0], graph, x, f"{prefix}0."), shortcut, net.outsize())


# Layers with weights, and pools.


def _activate(graph: Graph, x: Value, activation: str) -> Value:
    if activation == "softmax":
        return graph.apply("Softmax", graph.channels_last(x), axis=-1)
    return x if activation == "linear" else graph.apply(activation.capitalize(), x)


@_emit.register
def _dense(net: Dense, graph: Graph, x: Data, prefix: str) -> Data:
    """A `Perceptron` and an `RBM` too."""
    arrays = [graph.constant(net._state[name], prefix + name) for name in net._trained_names()]
    return _activate(graph, graph.apply("Gemm", x, *arrays), getattr(net, "activation", "linear"))


def _window(geometry: Geometry) -> dict[str, Any]:
    (top, bottom), (left, right) = geometry.padding
    pads = (top, left, bottom, right)
    return {"kernel_shape": geometry.kernel, "strides": geometry.stride, "pads": pads}


@_emit.register(Conv2D)
@_emit.register(DepthwiseConv2D)
@_emit.register(SeparableConv2D)
def _convolution(net: Any, graph: Graph, x: Data, prefix: str) -> Data:
    geometry = net._geometry(as_image(net._in_shape))
    window = _window(geometry) | {"dilations": geometry.dilation}
    x = graph.channels_first(x, net._in_shape)
    for name in net._kernel_names:  # only the first has a window, and only the last a bias
        kernel: AnyArray = net._state[name]
        groups = kernel.shape[2] if name == net._spatial_name else 1
        kernel = kernel.reshape(*kernel.shape[:2], kernel.shape[2] // groups, -1)
        arrays = [graph.constant(kernel.transpose(3, 2, 0, 1), prefix + name)]
        if net.bias and name == net._kernel_names[-1]:
            arrays.append(graph.constant(net._state["bias"], prefix + "bias"))
        x, window = graph.apply("Conv", x, *arrays, group=groups, **window), {}
    return x


@_emit.register
def _cnn(net: CNN, graph: Graph, x: Data, prefix: str) -> Data:
    x = graph.apply("Relu", _convolution(net, graph, x, prefix))
    if net.pool is None:
        return x
    maps = net._geometry(as_image(net._in_shape)).out
    return graph.apply("MaxPool", x, **_window(slide(maps, net.pool, net.pool, (1, 1), "valid")))


@_emit.register(MaxPool2D)
@_emit.register(AvgPool2D)
def _pool(net: Any, graph: Graph, x: Data, prefix: str) -> Data:
    operator = "MaxPool" if isinstance(net, MaxPool2D) else "AveragePool"
    window = _window(net._geometry(as_image(net._in_shape)))
    return graph.apply(operator, graph.channels_first(x, net._in_shape), **window)


@_emit.register
def _global_pool(net: GlobalAvgPool2D, graph: Graph, x: Data, prefix: str) -> Data:
    means = graph.apply("GlobalAveragePool", graph.channels_first(x, net._in_shape))
    return Value(graph.apply("Flatten", means).name)


@_emit.register
def _batch_norm(net: BatchNorm, graph: Graph, x: Data, prefix: str) -> Data:
    names = ("gamma", "beta", "mean", "variance")
    arrays = [graph.constant(net._state[name], prefix + name) for name in names]
    shape = net._in_shape
    if x.channels_first or len(shape) == 1:  # ONNX takes axis 1 for the channels
        return graph.apply("BatchNormalization", x, *arrays, epsilon=net.epsilon)
    rows = graph.reshaped(x, shape[-1:])
    rows = graph.apply("BatchNormalization", rows, *arrays, epsilon=net.epsilon)
    return graph.reshaped(rows, shape)


# Layers without weights.


@_emit.register
def _dropout(net: Dropout, graph: Graph, x: Data, prefix: str) -> Data:
    return x


@_emit.register(ReLU)
@_emit.register(Sigmoid)
@_emit.register(Softmax)
@_emit.register(Tanh)
def _activation(net: Any, graph: Graph, x: Data, prefix: str) -> Data:
    return _activate(graph, x, next(n for n, kind in ACTIVATIONS.items() if isinstance(net, kind)))


def _divided(graph: Graph, x: Value, divisor: Value) -> Value:
    return graph.apply("Div", x, graph.apply("Max", divisor, graph.constant(TINY)))


def _unit(graph: Graph, x: Value) -> Value:
    """It is scaled first, so that no square overflows or vanishes."""
    x = _divided(graph, x, graph.apply("ReduceMax", graph.apply("Abs", x), axes=[-1]))
    return _divided(graph, x, graph.apply("ReduceL2", x, axes=[-1]))


@_emit.register
def _normalize(net: L2Normalize, graph: Graph, x: Data, prefix: str) -> Data:
    return _unit(graph, graph.channels_last(x))


@_emit.register
def _reshape(net: Flatten, graph: Graph, x: Data, prefix: str) -> Data:
    """A `Reshape` too."""
    return graph.reshaped(x, net._out_shape)


@_emit.register
def _patches(net: Patches, graph: Graph, x: Data, prefix: str) -> Data:
    x, axes = graph.channels_last(x), graph.integers(1, 2)
    corners = [
        (graph.integers(down.start, across.start), graph.integers(down.stop, across.stop))
        for _, down, across in net._windows(net._in_shape)
    ]
    return [graph.apply("Slice", x, start, stop, axes) for start, stop in corners]


@_emit.register
def _concatenate(net: Concatenate, graph: Graph, x: Data, prefix: str) -> Data:
    return graph.apply("Concat", *map(graph.channels_last, x), axis=-1)


@_emit.register
def _add(net: Add, graph: Graph, x: Data, prefix: str) -> Data:
    return graph.apply("Sum", *map(graph.channels_last, x))


# Distances.


def _rows(graph: Graph, pair: Data) -> list[Value]:
    return [graph.apply("Flatten", graph.channels_last(member)) for member in pair]


def _row_sums(graph: Graph, operator: str, a: Value, b: Value) -> Value:
    return graph.apply("ReduceSum", graph.apply(operator, a, b), graph.integers(1))


@_emit.register(L1Distance)
@_emit.register(L2Distance)
def _norm(net: Any, graph: Graph, x: Data, prefix: str) -> Data:
    operator = "ReduceL1" if isinstance(net, L1Distance) else "ReduceL2"
    return graph.apply(operator, graph.apply("Sub", *_rows(graph, x)), axes=[1])


@_emit.register
def _cosine(net: CosineDistance, graph: Graph, x: Data, prefix: str) -> Data:
    a, b = (_unit(graph, rows) for rows in _rows(graph, x))
    one = graph.apply("Max", *(_row_sums(graph, "Mul", v, v) for v in (a, b)))  # 0 for two zeros
    distance = graph.apply("Sub", one, _row_sums(graph, "Mul", a, b))
    return graph.apply("Clip", distance, graph.constant(0), graph.constant(2))


@_emit.register
def _jaccard(net: JaccardDistance, graph: Graph, x: Data, prefix: str) -> Data:
    a, b = _rows(graph, x)
    union = graph.apply("Add", _row_sums(graph, "Max", a, b), graph.constant(net.offset))
    return _divided(graph, graph.apply("ReduceL1", graph.apply("Sub", a, b), axes=[1]), union)
