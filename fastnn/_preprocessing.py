"""The preprocessing that a net was trained with, which the net carries with it.

A record is a dict that JSON can hold: the options of an `Augmenter` that its `prepare` depends on.
It is the attribute `image_preprocessing` of the trained net, and of every net inside it that takes
the images as they come in. So one half of a Siamese net, or a backbone under a new head, has it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

from fastnn._arrays import arrays_in, as_size
from fastnn._types import Data
from fastnn.augment import Augmenter
from fastnn.layers.activation import Dropout
from fastnn.nets import MultiLayerNet, ParallelNet, SiameseNet

ATTRIBUTE = "image_preprocessing"
Prepare = Callable[[Data], Data]


def preprocessing_of(net: Any) -> Any:
    """A record or None. A list has one for each member of a group."""
    if hasattr(net, ATTRIBUTE):
        return getattr(net, ATTRIBUTE)
    records = [preprocessing_of(child) for child in _entrances(net)]
    if not any(records):
        return None
    if isinstance(net, SiameseNet):
        return records * net.n
    return records if isinstance(net, ParallelNet) else next(filter(None, records))


def record_preprocessing(net: Any, record: dict[str, Any] | None) -> Callable[[], None]:
    """Returns a function that undoes it."""
    if record is None and preprocessing_of(net) is None:
        return lambda: None
    if not hasattr(net, "__dict__"):
        raise TypeError(f"{type(net).__name__} cannot keep its preprocessing: it has no __dict__")
    holders = [vars(inner) for inner in _image_takers(net) if hasattr(inner, "__dict__")]
    before = [{ATTRIBUTE: held[ATTRIBUTE]} if ATTRIBUTE in held else {} for held in holders]
    for held in holders:
        held[ATTRIBUTE] = record and dict(record)

    def undo() -> None:
        for held, old in zip(holders, before, strict=True):
            del held[ATTRIBUTE]
            held.update(old)

    return undo


def recorded_preparation(net: Any) -> Prepare | None:
    """What turns a batch of raw images into the net's input."""
    record = preprocessing_of(net)
    return None if record is None else preparation_from(record)


def preparation_from(record: Any) -> Prepare:
    if isinstance(record, list):
        members = [preparation_from(member) for member in record]
        return lambda group: [prepare(x) for prepare, x in zip(members, group, strict=True)]
    return (lambda x: x) if record is None else partial(_prepare, Augmenter(**record), record)


def _prepare(augmenter: Augmenter, record: dict[str, Any], x: Data) -> Data:
    try:
        return augmenter.prepare(x)
    except ValueError as error:
        raise ValueError(
            f"the net was trained with the preprocessing {record}, which x cannot take: {error}. "
            "Pass images like those that it was trained on, or augment=Augmenter() if they are "
            "prepared already"
        ) from None


def _entrances(net: Any) -> list[Any]:
    """The children that get the net's own input, or a member of it."""
    children = list(getattr(net, "_children", ()))
    if not isinstance(net, MultiLayerNet):
        return children
    dropouts = len(list(takewhile(lambda child: type(child) is Dropout, children)))
    return children[: dropouts + 1]


def _image_takers(net: Any) -> Iterator[Any]:
    if any(len(shape) > 1 for shape in arrays_in(as_size(net.insize()))):
        yield net
        for child in _entrances(net):
            yield from _image_takers(child)
