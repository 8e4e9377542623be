"""How containers pretrain the nets that they hold."""

from typing import Any

from fastnn._builtin import Builtin, program_of
from fastnn._program import nets_in
from fastnn._types import Data


def pretrain_stack(nets: list[Any], frozen: int, x: Data, options: dict[str, Any]) -> None:
    """Bottom up, each net on the output of those below it."""
    wanted = [i for i in range(frozen, len(nets)) if _pretrains(nets[i])]
    for position in range(wanted[-1] + 1 if wanted else 0):
        if position in wanted:
            pretrain_each([nets[position]], [x], options)
        if position < wanted[-1]:
            x = program_of(nets[position]).infer(x)


def pretrain_each(nets: list[Any], inputs: list[Data], options: dict[str, Any]) -> None:
    for net, x in zip(nets, inputs, strict=True):
        if _pretrains(net):
            net.pretrain(x, **(options if isinstance(net, Builtin) else {}))


def _pretrains(net: Any) -> bool:
    """Whether anything in it has a `pretrain` other than the default and the containers'."""
    return any(
        hasattr(inner, "pretrain") and inner.pretrain.__module__ != "fastnn.nets"
        for _, inner in nets_in(net)
    )
