"""Fills the paper's Xception with the arrays in another library's file."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fastnn._files import check_shapes
from fastnn._program import nets_in
from fastnn._seeding import own_stream
from fastnn._types import AnyArray, Shape
from fastnn.nets import MultiLayerNet
from fastnn.xception import XceptionNet

MOST_CLASSES, MOST_CHANNELS = 200_000, 10_000
Source = tuple[str, tuple[int, ...]]  # an array's name in the file, and the order of its axes here


def length_in(shapes: dict[str, Shape], name: str, axis: int, most: int) -> int:
    """A length that the file decides. Where it cannot be, `fill` will name the array."""
    shape = shapes.get(name, ())
    return shape[axis] if axis < len(shape) and 1 <= shape[axis] <= most else 1


def empty_xception(input_shape: Sequence[int], classes: int | None, **style: Any) -> MultiLayerNet:
    with own_stream(0):
        return XceptionNet(
            input_shape, classes, dropout_rate=0, l2_weight=0, stem_padding="valid", **style
        )


def weighted_layers(net: MultiLayerNet) -> Iterator[tuple[str, Any, list[str]]]:
    """Each one's prefix, the layer, and the names of its arrays in Keras's order."""
    for prefix, layer in nets_in(net):
        if names := [name for name in getattr(layer, "_state", ()) if name != "count"]:
            yield prefix, layer, names


def fill(
    net: MultiLayerNet,
    sources: dict[str, Source],
    shapes: dict[str, Shape],
    read: Callable[[str], AnyArray],
) -> None:
    """`sources` is by the net's names, and `shapes` has all the file's arrays. None of them is read
    before all are seen to fit."""
    ours = net._state_shapes()
    wanted = {
        name: tuple(length for _, length in sorted(zip(axes, ours[own], strict=True)))
        for own, (name, axes) in sources.items()
    }
    try:
        check_shapes(shapes, wanted)
    except ValueError as error:
        raise ValueError(f"it is not the Xception that was expected: {error}") from None
    net.load_state({own: read(name).transpose(axes) for own, (name, axes) in sources.items()})
