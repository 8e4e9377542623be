"""The sizes of any net, whether built in or a user's own."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastnn._arrays import as_size
from fastnn._builtin import Builtin, label
from fastnn._types import Shape, Size


def known_insize(net: Any) -> Size | None:
    if isinstance(net, Builtin) and net._sizes is None:
        return None
    return as_size(net.insize(), f"{label(net)}.insize()")


def outsize_of(net: Any, insize: Size, source: str) -> Size:
    """What `net` makes of `insize`, which `source` gives it. Changes nothing."""
    wanted = known_insize(net)
    try:
        if wanted is None:
            return as_size(net._outsize_for(insize), "its output size")
        if wanted != insize:
            raise ValueError(f"it takes size {wanted}")
    except ValueError as error:
        raise ValueError(f"{label(net)} cannot take size {insize} from {source}: {error}") from None
    return as_size(net.outsize(), f"{label(net)}.outsize()")


def attach(net: Any, insize: Size) -> None:
    """Gives `net` its input size, unless it has one."""
    if known_insize(net) is None:
        net._bind(insize)


def state_shapes_of(net: Any) -> dict[str, Shape]:
    if isinstance(net, Builtin) and type(net).state.__module__.startswith("fastnn."):
        return net._state_shapes()
    if hasattr(net, "state") and hasattr(net, "load_state"):
        return {name: np.shape(array) for name, array in net.state().items()}
    return {}
