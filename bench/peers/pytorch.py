"""A fastnn net as a PyTorch module at its best: channels last, and in place where that is safe."""

import torch
from torch import nn as tnn

import fastnn as nn
from fastnn._geometry import slide


def to_tensor(x):
    """(N, H, W, C) becomes an (N, C, H, W) view, which is PyTorch's channels_last."""
    tensor = torch.from_numpy(x)
    return tensor.permute(0, 3, 1, 2) if x.ndim == 4 else tensor


def to_array(tensor):
    return (tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).detach().numpy()


def to_torch(net):
    """Without a final softmax, which PyTorch's cross-entropy includes."""
    layers = list(net) if isinstance(net, nn.MultiLayerNet) else [net]
    if len(layers) > 1 and isinstance(layers[-1], nn.Softmax):
        layers.pop()
    return _sequence(layers).to(memory_format=torch.channels_last)


class _Residual(tnn.Module):
    def __init__(self, body, shortcut=None):
        super().__init__()
        self.body, self.shortcut = body, shortcut or tnn.Identity()

    def forward(self, x):
        return self.body(x).add_(self.shortcut(x))


class _Flatten(tnn.Module):
    def forward(self, x):
        return (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).flatten(1)


class _Normalize(tnn.Module):
    def forward(self, x):
        return tnn.functional.normalize(x)


def _sequence(layers):
    return tnn.Sequential(*(m for i, layer in enumerate(layers) for m in _modules(layer, i > 0)))


def _loaded(module, **arrays):
    arrays = {name: torch.from_numpy(a) for name, a in arrays.items() if a is not None}
    module.load_state_dict(module.state_dict() | arrays)
    return module


def _pads(layer, kernel, dilation=(1, 1)):
    return slide(layer.insize()[:2], kernel, layer.stride, dilation, layer.padding).padding


def _conv(layer, weight, bias, depthwise):
    """PyTorch pads both sides alike, so uneven padding takes a layer of its own."""
    (top, bottom), (left, right) = _pads(layer, layer.kernel_size, layer.dilation)
    even, channels = (top, left) == (bottom, right), weight.shape[2]
    if depthwise:
        weight = weight.reshape(*weight.shape[:2], 1, -1)
    conv = tnn.Conv2d(
        channels,
        weight.shape[3],
        layer.kernel_size,
        layer.stride,
        (top, left) if even else 0,
        layer.dilation,
        channels if depthwise else 1,
        bias is not None,
    )
    conv = _loaded(conv, weight=weight.transpose(3, 2, 0, 1), bias=bias)
    return [conv] if even else [tnn.ZeroPad2d((left, right, top, bottom)), conv]


def _modules(layer, in_place):
    if isinstance(layer, nn.MultiLayerNet):
        return [_sequence(layer)]
    if isinstance(layer, nn.Residual):
        return [_Residual(*(_sequence([child]) for child in layer))]
    state = layer.state()
    bias = state.get("bias")
    match layer:
        case nn.Dense():
            linear = tnn.Linear(*state["weight"].shape, bias is not None)
            return [_loaded(linear, weight=state["weight"].T, bias=bias)]
        case nn.Conv2D() | nn.DepthwiseConv2D():
            return _conv(layer, state["weight"], bias, isinstance(layer, nn.DepthwiseConv2D))
        case nn.SeparableConv2D():
            weight = state["pointwise"].transpose(3, 2, 0, 1)
            pointwise = tnn.Conv2d(weight.shape[1], weight.shape[0], 1, bias=bias is not None)
            depthwise = _conv(layer, state["depthwise"], None, True)
            return [*depthwise, _loaded(pointwise, weight=weight, bias=bias)]
        case nn.BatchNorm():
            kind = tnn.BatchNorm2d if len(layer.insize()) == 3 else tnn.BatchNorm1d
            norm = kind(layer.insize()[-1], layer.epsilon, 1 - layer.momentum)
            running = {"running_mean": state["mean"], "running_var": state["variance"]}
            return [_loaded(norm, weight=state["gamma"], bias=state["beta"], **running)]
        case nn.MaxPool2D() | nn.AvgPool2D():
            # Rounding the output size up stands in for one more pixel of padding after.
            (top, bottom), (left, right) = _pads(layer, layer.size)
            options = {"padding": (top, left), "ceil_mode": (top, left) != (bottom, right)}
            if isinstance(layer, nn.MaxPool2D):
                return [tnn.MaxPool2d(layer.size, layer.stride, **options)]
            return [tnn.AvgPool2d(layer.size, layer.stride, count_include_pad=False, **options)]
        case nn.GlobalAvgPool2D():
            return [tnn.AdaptiveAvgPool2d(1), tnn.Flatten()]
        case nn.Dropout():
            return [tnn.Dropout(layer.rate)] if layer.rate else []
        case nn.ReLU():
            return [tnn.ReLU(in_place)]
        case nn.Softmax():
            return [tnn.Softmax(1)]
        case nn.L2Normalize():
            return [_Normalize()]
    return [{nn.Flatten: _Flatten, nn.Sigmoid: tnn.Sigmoid, nn.Tanh: tnn.Tanh}[type(layer)]()]
