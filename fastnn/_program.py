"""A net, flattened and fused for running."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastnn._arrays import arrays_in, as_floats, as_size, count, each, elements, take
from fastnn._fusion import Part, fuse
from fastnn._kernels.memory import empty
from fastnn._steps import Sequence, Step
from fastnn._types import AnyArray, Data, Size
from fastnn._updating import Member, Updater

# The largest activation in a piece of an inference batch. It is the same at any thread count, since
# a piece's size chooses among kernels that round differently.
PIECE_FLOATS = 1 << 21


class Program:
    """It lasts until any net changes its structure, which counts up `structure_version`."""

    structure_version = 0

    def __init__(
        self, parts: list[Part], members: list[Member], insize: Size, outsize: Size
    ) -> None:
        self.version = Program.structure_version
        self.steps: Sequence = fuse(parts)
        self.members, self.updater = members, Updater(members)
        self.insize, self.outsize = insize, outsize
        self.penalizable = [
            layer
            for member in members
            for _, layer in nets_in(member.net)
            if getattr(layer, "_kernel_names", ())
        ]
        sizes = [
            elements(as_size(member.net.outsize())) * member.place.passes for member in members
        ]
        self.piece = max(PIECE_FLOATS // max([elements(insize), *sizes]), 1)  # samples

    def infer(self, x: Data, steps: Step | None = None) -> Data:
        """Runs a checked batch of any dtype in pieces that stay in cache."""
        steps, samples, piece = steps or self.steps, count(x), self.piece
        if samples <= piece or (len(self.members) == 1 and _is_floats(x)):
            return steps.infer(each(_floats, x))
        out = each(lambda shape: empty((samples, *shape)), self.outsize)
        pieces = -(-samples // piece)
        for i in range(pieces):
            which = slice(samples * i // pieces, samples * (i + 1) // pieces)
            each(np.copyto, take(out, which), steps.infer(each(_floats, take(x, which))))
        return out

    def penalty(self) -> float:
        """What the layers' `l2` adds to the cost."""
        return sum([layer._penalty() for layer in self.penalizable if layer.l2])


def nets_in(net: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A net and all that its containers hold, each with the prefix of its names."""
    yield prefix, net
    for position, child in enumerate(getattr(net, "_children", ())):
        yield from nets_in(child, f"{prefix}{position}.")


def require_state(net: Any, purpose: str) -> None:
    for _, inner in nets_in(net):
        if not (hasattr(inner, "state") and hasattr(inner, "load_state")):
            raise TypeError(f"{purpose} needs {type(inner).__name__} to have state and load_state")


def _floats(array: AnyArray) -> AnyArray:
    return as_floats(array, "x")


def _is_floats(x: Data) -> bool:
    return all(array.dtype == np.float32 and array.flags.c_contiguous for array in arrays_in(x))
