"""Nets in files. A file holds no code, and loading runs none from it."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from fastnn import _architecture
from fastnn._arrays import as_numbers
from fastnn._builtin import check_contract
from fastnn._files import FilePath, blaming, check_shapes, read_file, write_file
from fastnn._program import require_state
from fastnn._sizing import state_shapes_of
from fastnn._types import AnyArray

TRAINING = "training"  # a checkpoint's key in the content, and the folder of its arrays


def save(net: Any, path: FilePath) -> None:
    """Writes a net's architecture, state and preprocessing to one safetensors file.

    The write is atomic: a failure leaves an earlier file as it was. The optimizers' moments are not
    saved. A net of your own class needs `state` and `load_state`.
    """
    check_contract(net, "net")
    require_state(net, "save")
    write_file(os.fspath(path), {"net": _architecture.describe(net)}, arrays_of(net))
    if left_out := _architecture.undescribed_options(net):
        warnings.warn(
            f"{os.fspath(path)} was saved without {', '.join(left_out[:5])}: a file cannot hold "
            "your own schedule or rule. Set that again before you train the loaded net",
            stacklevel=2,
        )


def load(path: FilePath, into: Any = None) -> Any:
    """The net in a file that `save` wrote, or in a checkpoint.

    Args:
        into: A net with the same architecture, which takes the file's state and preprocessing and
            is returned. A net that holds a class of your own can be loaded only this way.

    Raises:
        ValueError: If the file is damaged or foreign, or does not fit `into`. Nothing has changed.
    """
    if into is not None:
        check_contract(into, "into")
        require_state(into, "load")
        into.insize()  # a missing size is not the file's fault
    content, arrays = read_file(path)
    with blaming(path):
        return restore(content["net"], net_arrays(content, arrays), into)


def net_arrays(content: dict[str, Any], arrays: dict[str, AnyArray]) -> dict[str, AnyArray]:
    """A checkpoint has those of its training too."""
    if TRAINING not in content:
        return arrays
    return {name: array for name, array in arrays.items() if not name.startswith(f"{TRAINING}/")}


def arrays_of(net: Any) -> dict[str, AnyArray]:
    return {name: as_numbers(array, f"array {name!r}") for name, array in net.state().items()}


def restore(description: dict[str, Any], arrays: Mapping[str, AnyArray], net: Any = None) -> Any:
    """Gives the described net its whole state. Everything is checked before `net` changes."""
    shapes = {name: array.shape for name, array in arrays.items()}
    if net is None:
        net = _architecture.rebuild(description, shapes)
    else:
        _architecture.check_same(net, description)
    check_shapes(shapes, state_shapes_of(net))
    _architecture.check_preprocessing(description)
    net.load_state(dict(arrays))
    _architecture.restore_preprocessing(net, description)
    return net
