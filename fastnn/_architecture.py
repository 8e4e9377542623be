"""A net as plain data that JSON can hold, and the net again from that data.

A description has "kind", "options", "insize" and "outsize", and where they apply "children",
"frozen" and "preprocessing". The kind is the name of a class that `fastnn` exports, or None for a
user's class. Nothing else is ever looked up or called by a name from a file.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from fastnn._arrays import as_size
from fastnn._builtin import COMMON_OPTIONS, Builtin
from fastnn._files import check_shape
from fastnn._plain_data import as_plain, exported_class, is_exported, is_plain, options_from
from fastnn._preprocessing import ATTRIBUTE, preparation_from
from fastnn._program import nets_in
from fastnn._seeding import own_stream
from fastnn._types import Shape
from fastnn.layers.base import as_image
from fastnn.layers.dense import Dense
from fastnn.layers.norm import BatchNorm
from fastnn.models import Perceptron
from fastnn.nets import DEEPEST_NESTING, Container, MultiLayerNet

Description = dict[str, Any]
# The options that have no effect on inference.
TRAINING_OPTIONS = (*COMMON_OPTIONS, "rate", "dropout", "momentum", "pretraining")


def describe(net: Any) -> Description:
    """An option that holds a user's code, such as a schedule, is described as None."""
    builtin = is_exported(net)
    options = net._arguments() if builtin else {}
    description = {
        "kind": type(net).__name__ if builtin else None,
        "options": {name: as_plain(v) if is_plain(v) else None for name, v in options.items()},
        "insize": as_plain(as_size(net.insize())),
        "outsize": as_plain(as_size(net.outsize())),
    }
    if not builtin:
        description["class"] = type(net).__name__
    if isinstance(net, Container):
        description["children"] = [describe(child) for child in net]
    if isinstance(net, MultiLayerNet):
        description["frozen"] = net._frozen
    if hasattr(net, ATTRIBUTE):
        description["preprocessing"] = getattr(net, ATTRIBUTE)
    return description


def undescribed_options(net: Any) -> list[str]:
    """The names of those that `describe` leaves out."""
    return [
        prefix + name
        for prefix, inner in nets_in(net)
        for name, value in (inner._arguments() if is_exported(inner) else {}).items()
        if not is_plain(value)
    ]


def rebuild(description: Description, shapes: Mapping[str, Shape]) -> Any:
    """The net, with arbitrary weights and no preprocessing yet. Each claim of a size is checked
    first, against the description itself or the `shapes` of the arrays that are at hand."""
    with own_stream(0):
        return _net(description, shapes, "")


def check_same(net: Any, description: Description) -> None:
    """Raises unless `net` would compute what the described net does, given its state."""
    for (prefix, own), (_, other) in zip(_nodes(describe(net)), _nodes(description), strict=True):
        mine, theirs = _essentials(own), _essentials(other)
        for key in mine | theirs:
            if mine.get(key) != theirs.get(key):
                raise ValueError(
                    f"{_where(prefix)} has {key}={theirs.get(key)!r} in the file, "
                    f"but {key}={mine.get(key)!r} in the net that was given"
                )


def check_preprocessing(description: Description) -> None:
    for _, node in _nodes(description):
        preparation_from(node.get("preprocessing"))


def restore_preprocessing(net: Any, description: Description) -> None:
    for (_, inner), (_, node) in zip(nets_in(net), _nodes(description), strict=True):
        if "preprocessing" in node:
            setattr(inner, ATTRIBUTE, node["preprocessing"])
        elif hasattr(inner, ATTRIBUTE):
            delattr(inner, ATTRIBUTE)


def _nodes(description: Description, prefix: str = "") -> Iterator[tuple[str, Description]]:
    yield prefix, description
    for position, child in enumerate(description.get("children", ())):
        yield from _nodes(child, f"{prefix}{position}.")


def _essentials(node: Description) -> dict[str, Any]:
    options = {name: v for name, v in node["options"].items() if name not in TRAINING_OPTIONS}
    sizes = {name: as_size(node[name]) for name in ("insize", "outsize")}
    return {"kind": node["kind"], **options, "children": len(node.get("children", ())), **sizes}


def _where(prefix: str) -> str:
    return f"layer {prefix[:-1]}" if prefix else "the net"


def _net(node: Description, shapes: Mapping[str, Shape], prefix: str) -> Any:
    if prefix.count(".") > DEEPEST_NESTING:
        raise ValueError(f"its containers nest over {DEEPEST_NESTING} deep")
    if node["kind"] is None:
        raise ValueError(
            f"{_where(prefix)} is a {node['class']}, which is not built in: "
            "create the whole net yourself, and call load(path, into=net)"
        )
    if not issubclass(kind := exported_class(node["kind"]), Builtin):
        raise ValueError(f"{_where(prefix)} is a {node['kind']}, which is no built-in net")
    options, sizes = options_from(node), (as_size(node["insize"]), as_size(node["outsize"]))
    common = {name: options.pop(name) for name in COMMON_OPTIONS if name in options}
    if not issubclass(kind, Perceptron):  # whose options give its size
        options["insize"] = sizes[0]
    children = [_net(c, shapes, f"{prefix}{i}.") for i, c in enumerate(node.get("children", ()))]
    net: Any
    if not issubclass(kind, Container):
        net = _layer(kind, options, shapes, prefix)
    elif "nets" in inspect.signature(kind).parameters:
        net = kind(children, **options)
    else:
        net = kind(*children, **options)
    if net._sizes != sizes or len(children) != len(getattr(net, "_children", ())):
        raise ValueError(f"{_where(prefix)} does not have the sizes that the file states")
    for name, value in common.items():
        setattr(net, name, value)
    if node.get("frozen"):
        net.freeze_below(node["frozen"])
    return net


def _layer(kind: Any, options: dict[str, Any], shapes: Mapping[str, Shape], prefix: str) -> Any:
    layer = kind.__new__(kind)
    layer._build = lambda insize: None  # no weights until the file is seen to hold as many
    layer.__init__(**options)
    del layer._build
    for name, shape in _largest_arrays(layer).items():
        check_shape(shapes, prefix + name, shape)
    layer._build(layer.insize())
    return layer


def _largest_arrays(layer: Any) -> dict[str, Shape]:
    if isinstance(layer, BatchNorm):
        return {"gamma": layer._in_shape[-1:]}
    if isinstance(layer, Dense):
        return {"weight": (*layer._in_shape, layer.units)}
    return layer._kernel_shapes(as_image(layer._in_shape)[2]) if layer._kernel_names else {}
