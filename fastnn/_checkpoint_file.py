"""A checkpoint's file: that of a saved net, with the state of its training beside it.

The state is a tree of dicts, lists, numbers, strings and arrays. Its arrays have names that start
with "training/", and the rest is JSON, in which `{ARRAY: name}` stands for each.
"""

from typing import Any, NamedTuple

import numpy as np

from fastnn._architecture import Description, describe
from fastnn._files import FilePath, blaming, read_file, write_file
from fastnn._types import AnyArray
from fastnn.saving import TRAINING, arrays_of, net_arrays

VERSION = 1
ARRAY, TEXTS = "$array", "$texts"


class Saved(NamedTuple):
    description: Description
    arrays: dict[str, AnyArray]  # the net's
    training: dict[str, Any]


def write(path: FilePath, net: Any, training: dict[str, Any]) -> None:
    arrays = arrays_of(net)
    tree = packed({"version": VERSION, **training}, TRAINING, arrays)
    write_file(path, {"net": describe(net), TRAINING: tree}, arrays)


def read(path: FilePath) -> Saved:
    content, arrays = read_file(path)
    with blaming(path):
        if TRAINING not in content:
            raise ValueError(
                "it is a saved net, not a checkpoint. Give the checkpoint another path"
            )
        if (version := content[TRAINING]["version"]) != VERSION:
            raise ValueError(
                f"it has checkpoint version {version!r}, and this release of fastnn reads version "
                f"{VERSION}"
            )
        training = _unpacked(content[TRAINING], arrays)
        return Saved(content["net"], net_arrays(content, arrays), training)


def packed(tree: Any, name: str, arrays: dict[str, AnyArray]) -> Any:
    """Moves the tree's arrays into `arrays`."""
    if isinstance(tree, np.ndarray) and tree.dtype.kind in "fiub":
        while name in arrays:
            name += "'"
        arrays[name] = tree
        return {ARRAY: name}
    if isinstance(tree, np.ndarray) and tree.dtype.kind in "UO":  # such as the names of classes
        return {TEXTS: packed(tree.tolist(), name, arrays)}
    if isinstance(tree, dict) and all(isinstance(key, str) for key in tree):
        return {key: packed(part, f"{name}/{key}", arrays) for key, part in tree.items()}
    if isinstance(tree, (list, tuple)):
        return [packed(part, f"{name}/{i}", arrays) for i, part in enumerate(tree)]
    value = tree.item() if isinstance(tree, np.generic) else tree
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise TypeError(
        f"a checkpoint holds arrays, numbers, strings, lists, and dicts with strings for keys; "
        f"but {name} is a {type(tree).__name__}"
    )


def _unpacked(tree: Any, arrays: dict[str, AnyArray]) -> Any:
    if isinstance(tree, list):
        return [_unpacked(part, arrays) for part in tree]
    if not isinstance(tree, dict):
        return tree
    if ARRAY in tree:
        return np.array(arrays[tree[ARRAY]])
    if TEXTS in tree:
        return np.array(tree[TEXTS])
    return {key: _unpacked(part, arrays) for key, part in tree.items()}
