"""The weights of timm's `legacy_xception`."""

from collections.abc import Sequence

from fastnn._files import FilePath, blaming, open_safetensors
from fastnn.interop._weights import (
    MOST_CHANNELS,
    MOST_CLASSES,
    Source,
    empty_xception,
    fill,
    length_in,
    weighted_layers,
)
from fastnn.nets import MultiLayerNet

STEM_LAYERS = 6
OUTSIDE_BLOCKS = ("conv1", "bn1", "conv2", "bn2", "conv3", "bn3", "conv4", "bn4", "fc")
FILTERS = (2, 3, 1, 0)  # from (out, in, height, width)
ARRAYS: dict[str, Source] = {
    "weight": ("weight", FILTERS),
    "depthwise": ("conv1.weight", (2, 3, 0, 1)),
    "pointwise": ("pointwise.weight", FILTERS),
    "bias": ("bias", (0,)),
    "gamma": ("weight", (0,)),
    "beta": ("bias", (0,)),
    "mean": ("running_mean", (0,)),
    "variance": ("running_var", (0,)),
}


def load_timm_xception(path: FilePath, input_shape: Sequence[int] | None = None) -> MultiLayerNet:
    """The `XceptionNet` in a safetensors file of timm's `legacy_xception`. It needs no PyTorch.

    The net ends in a softmax, which timm leaves out, or in the global average if the file has no
    classifier. `input_shape` is 299 x 299 by default. The published weights take pixels in -1..1.
    """
    with blaming(path), open_safetensors(path) as file:
        names = [name for name in file.keys() if not name.endswith(".num_batches_tracked")]  # noqa: SIM118
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        channels = length_in(shapes, "conv1.weight", 1, MOST_CHANNELS)
        classes = length_in(shapes, "fc.weight", 0, MOST_CLASSES) if "fc.weight" in shapes else None
        size = (299, 299, channels) if input_shape is None else input_shape
        net = empty_xception(size, classes, pool_padding=1, epsilon=1e-5)
        fill(net, _sources(net), shapes, file.get_tensor)
        return net


def _sources(net: MultiLayerNet) -> dict[str, Source]:
    sources, outside = {}, iter(OUTSIDE_BLOCKS)
    for prefix, _, names in weighted_layers(net):
        match [int(position) for position in prefix.split(".")[:-1]]:
            case [block, 0, position]:
                module = f"block{block - STEM_LAYERS + 1}.rep.{position}"
            case [block, 1, position]:
                module = f"block{block - STEM_LAYERS + 1}.{('skip', 'skipbn')[position]}"
            case _:
                module = next(outside)
        for own in names:
            name, axes = ("weight", (1, 0)) if (module, own) == ("fc", "weight") else ARRAYS[own]
            sources[prefix + own] = f"{module}.{name}", axes
    return sources
