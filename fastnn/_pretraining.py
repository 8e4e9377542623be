"""How containers pretrain the nets that they hold."""

from typing import Any

import numpy as np

from fastnn._arrays import arrays_in, check_samples, count, each, elements, take
from fastnn._builtin import Builtin, label, program_of
from fastnn._program import Program, nets_in, require_state
from fastnn._ranks import Ranks
from fastnn._samples import LazySamples, as_samples, check_sample_size
from fastnn._seeding import generator
from fastnn._types import AnyArray, Data, Shape

OPTIONS = ("progress", "seed", "comm")
PIECE_FLOATS = 1 << 20  # of the widest layer, computed at a time


class Outputs(LazySamples):
    """What `programs` in a row make of `x`; of a group, the array numbered `member`."""

    def __init__(self, programs: list[Program], x: Data, member: int, size: Shape) -> None:
        self.programs, self.x, self.member, self.size = programs, x, member, size
        sizes = [programs[0].insize, *(program.outsize for program in programs)]
        self.piece = max(PIECE_FLOATS // max(map(elements, sizes)), 1)

    @property
    def shape(self) -> Shape:
        return (count(self.x), *self.size)

    def __getitem__(self, which: Any) -> AnyArray:
        rows = np.arange(*which.indices(len(self))) if isinstance(which, slice) else which
        out = np.empty((len(rows), *self.size), np.float32)
        for start in range(0, len(rows), self.piece):
            piece = slice(start, start + self.piece)
            batch = check_samples(take(self.x, rows[piece]), self.programs[0].insize, "x")[0]
            for program in self.programs:
                batch = program.infer(batch)
            out[piece] = list(arrays_in(batch))[self.member]
        return out


def outputs_of(nets: list[Any], x: Data) -> Data:
    """The output of `nets` in a row, which is computed only as it is read."""
    if not nets:
        return x
    programs = [program_of(net) for net in nets]
    members = iter(range(elements(programs[-1].outsize)))
    return each(lambda size: Outputs(programs, x, next(members), size), programs[-1].outsize)


def pretraining_samples(container: Any, x: Any) -> Data:
    """Checks `x`, which goes through the nets as `compute` would take it."""
    samples = as_samples(x, container.insize(), "x")
    records = (getattr(net, "image_preprocessing", None) for _, net in nets_in(container))
    if any(record and record.get("preprocess") for record in records) and any(
        len(array.shape) > 2 and getattr(array, "dtype", None) == np.uint8
        for array in arrays_in(samples)
    ):
        raise ValueError(
            "the net was trained on preprocessed images, but x holds raw uint8 ones, and pretrain "
            "takes them as they are: pass augmenter.prepare(x)"
        )
    check_sample_size(samples, container.insize(), "x")
    return samples


def pretrain_stack(nets: list[Any], frozen: int, x: Data, options: dict[str, Any]) -> list[Any]:
    """Bottom up, each net on the output of those below it. Returns what each `pretrain` did."""
    options = _settle(nets, options)
    results: list[Any] = []
    for position, net in enumerate(nets):
        if position < frozen or not _pretrains(net):
            results.append(None)
            continue
        try:
            results.append(_pretrain(net, outputs_of(nets[:position], x), options))
        except ValueError as error:
            if position and type(error) is ValueError:
                source = f"x is the output of {label(nets[position - 1])}"
                error.args = (f"at position {position}, where {source}: {error}",)
            raise
    return results


def pretrain_each(nets: list[Any], inputs: list[Data], options: dict[str, Any]) -> list[Any]:
    options = _settle(nets, options)
    return [
        _pretrain(net, x, options) if _pretrains(net) else None
        for net, x in zip(nets, inputs, strict=True)
    ]


def _settle(nets: list[Any], options: dict[str, Any]) -> dict[str, Any]:
    """Gives all ranks the weights of the first, and all nets one stream of draws."""
    if unknown := set(options) - set(OPTIONS):
        raise TypeError(
            f"pretrain takes {', '.join(OPTIONS)}; got {unknown.pop()!r}. "
            "Epochs, rates and the like belong to each RBM's pretraining=ContrastiveDivergence(...)"
        )
    if (ranks := Ranks(options.get("comm"))).size > 1:
        for net in nets:
            require_state(net, "pretrain with comm=")
        for net in nets:
            ranks.copy_state_from_first(net)
    return options | {"seed": generator(options["seed"])} if "seed" in options else options


def _pretrain(net: Any, x: Data, options: dict[str, Any]) -> Any:
    pretrain = net.pretrain
    if not pretrain.__module__.startswith("fastnn."):  # a user's method gets plain arrays
        x = each(lambda samples: samples[:] if isinstance(samples, LazySamples) else samples, x)
    if isinstance(net, Builtin):
        return pretrain(x, **options)
    ranks = Ranks(options.get("comm"))  # every rank runs it, and the first one's weights count
    with ranks.failing_together():
        result = pretrain(x)
    ranks.copy_state_from_first(net)
    return result


def _pretrains(net: Any) -> bool:
    """Whether anything in it has a `pretrain` other than the default and the containers'."""
    return any(
        hasattr(inner, "pretrain") and inner.pretrain.__module__ != "fastnn.nets"
        for _, inner in nets_in(net)
    )
