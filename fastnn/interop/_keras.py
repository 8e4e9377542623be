"""The weights of `keras.applications.Xception`, in each of Keras's three kinds of file."""

import io
import json
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import IO, Any

from fastnn._files import FilePath, blaming
from fastnn._optional import optional
from fastnn._options import as_path
from fastnn.interop._weights import (
    MOST_CHANNELS,
    MOST_CLASSES,
    empty_xception,
    fill,
    length_in,
    weighted_layers,
)
from fastnn.layers.activation import ACTIVATIONS
from fastnn.nets import MultiLayerNet

LARGEST_MEMBER = 2**31  # bytes, unzipped; an Xception with its optimizer takes an eighth of that
BODY_ARRAYS = 234  # those below the classifier
CLASS_NAMES = {
    "Conv2D": "conv2d",
    "SeparableConv2D": "separable_conv2d",
    "BatchNorm": "batch_normalization",
    "Dense": "dense",
}
KNOWN_LAYERS = {
    *("InputLayer", "Conv2D", "SeparableConv2D", "BatchNormalization", "Activation", "Add"),
    *("MaxPooling2D", "GlobalAveragePooling2D", "Dropout", "Dense"),
}


def load_keras_xception(path: FilePath, input_shape: Sequence[int] | None = None) -> MultiLayerNet:
    """The `XceptionNet` in a `.keras`, `.weights.h5` or older `.h5` file. It needs no Keras.

    Without the top, the net ends in the global average. `input_shape` is by default the model's,
    where the file has it, or else 299 x 299. The published weights take pixels in -1..1.
    """
    h5py = optional("h5py", "h5py", "load_keras_xception")
    with open(as_path(path), "rb") as file, blaming(path):
        try:
            weights, config = _unzipped(file) if file.peek(2)[:2] == b"PK" else (file, None)
            with h5py.File(weights) as root:
                config = config or root.attrs.get("model_config")
                return _read(root, _datasets(h5py, root), config, input_shape)
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"it is cut short, damaged, or no Keras file ({error})") from None


def _unzipped(file: IO[bytes]) -> tuple[IO[bytes], bytes]:
    with zipfile.ZipFile(file) as archive:
        if any(member.file_size > LARGEST_MEMBER for member in archive.infolist()):
            raise ValueError("it holds a file of over 2 GiB")
        return io.BytesIO(archive.read("model.weights.h5")), archive.read("config.json")


def _datasets(h5py: Any, root: Any) -> dict[str, Any]:
    """By path. HDF5 can point into other files; such links and arrays are left out."""
    found = {}

    def note(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and not item.external and not item.is_virtual:
            found[name] = item

    root.visititems(note)
    return found


def _read(root: Any, datasets: dict[str, Any], config: Any, input_shape: Any) -> MultiLayerNet:
    older = "layer_names" in root.attrs or "model_weights" in root
    if older:
        names = list(_listed_names(root.get("model_weights", root)))
        first, head = "".join(names[:1]), "".join(names[BODY_ARRAYS : BODY_ARRAYS + 1])
    else:
        names = [name for name in datasets if name.startswith("layers/")]
        first, head = "layers/conv2d/vars/0", "layers/dense/vars/0"
    shapes = {name: datasets[name].shape for name in names}
    layers = json.loads(config)["config"]["layers"] if config else []
    if input_shape is None:
        input_shape = (*_image_size(layers), length_in(shapes, first, 2, MOST_CHANNELS))
    classes = length_in(shapes, head, 1, MOST_CLASSES) if head in shapes else None
    net = empty_xception(input_shape, classes)
    own = [prefix + name for prefix, _, arrays in weighted_layers(net) for name in arrays]
    theirs = chain(names, repeat("")) if older else _counted_names(net)
    ranks = {name: len(shape) for name, shape in net._state_shapes().items()}
    sources = {
        name: (source or f"for {name}", tuple(range(ranks[name])))
        for name, source in zip(own, theirs, strict=False)
    }
    fill(net, sources, shapes, lambda name: datasets[name][()])
    return _with_configured_head(net, layers)


def _listed_names(group: Any) -> Iterator[str]:
    """The older format lists the layers and their arrays, in the order that ours have."""

    def listed(holder: Any, attribute: str) -> list[str]:
        return [n.decode() if isinstance(n, bytes) else n for n in holder.attrs[attribute]]

    for layer in listed(group, "layer_names"):
        for name in listed(group[layer], "weight_names"):
            yield f"{group.name}/{layer}/{name}".lstrip("/")


def _counted_names(net: MultiLayerNet) -> Iterator[str]:
    """Keras 3 names a layer by its class and by how many of that class came before it."""
    seen: Counter[str] = Counter()
    for _, layer, arrays in weighted_layers(net):
        kind = CLASS_NAMES[type(layer).__name__]
        name = f"{kind}_{seen[kind]}" if seen[kind] else kind
        seen[kind] += 1
        yield from (f"layers/{name}/vars/{i}" for i in range(len(arrays)))


def _image_size(layers: list[Any]) -> tuple[int, int]:
    options = layers[0]["config"] if layers else {}
    shape = options.get("batch_shape") or options.get("batch_input_shape") or []
    return (shape[1] or 299, shape[2] or 299) if len(shape) == 4 else (299, 299)


def _with_configured_head(net: MultiLayerNet, layers: list[Any]) -> MultiLayerNet:
    """A file that describes its model may show that the weights alone do not tell all."""
    for layer in layers:
        if layer["class_name"] not in KNOWN_LAYERS:
            raise ValueError(f"its model has a {layer['class_name']}, which an Xception has not")
    denses = [layer["config"] for layer in layers if layer["class_name"] == "Dense"]
    if not denses:
        return net
    activation = layers[-1]["config"].get("activation", denses[0]["activation"])
    if activation not in (*ACTIVATIONS, "linear"):
        raise ValueError(f"its classifier's activation, {activation!r}, is not built in")
    last = [] if activation == "linear" else [ACTIVATIONS[activation]()]
    return MultiLayerNet([*net[:-1], *last])
