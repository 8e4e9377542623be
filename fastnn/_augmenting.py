"""What `augment=` means to `train`, `evaluate` and `predict`: a treatment for each batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnn._arrays import arrays_in, as_floats, as_numbers, each, elements, take
from fastnn._outputs import class_rows
from fastnn._preprocessing import Prepare, preprocessing_of, recorded_preparation
from fastnn._program import Program
from fastnn._samples import as_samples
from fastnn._seeding import new_key
from fastnn._types import Data, Indices, Size
from fastnn.augment import Augmenter
from fastnn.costs import CategoricalCrossEntropyCost

Augment = Callable[[Any, Any, "np.random.Generator"], tuple[Any, Any]]


@dataclass(frozen=True)
class Prepared:
    """The centre crop and the preprocessing. It needs no random numbers."""

    prepare: Prepare
    insize: Size

    def __call__(self, x: Any, y: Any, rng: Any = None) -> tuple[Data, Any]:
        return self.prepare(_with_channels(x, self.insize)), y


@dataclass(frozen=True)
class Augmented:
    """An `Augmenter` in training, where the net and the cost tell what the labels mean."""

    augmenter: Augmenter
    insize: Size
    outsize: Size
    cost: Any
    lacks: Any = None  # the `preprocess` that the net was trained with, if the augmenter has none

    def __call__(self, x: Any, y: Any, rng: np.random.Generator) -> Any:
        images = self.images(x)
        if y is None:  # from a batch_fn, for a cost that needs no targets
            return self.augmenter(images, None, rng), None
        return self.augmenter(images, self.mixable(y) if self.augmenter.mixup else y, rng)

    @property
    def is_plain(self) -> bool:
        """Whether no subclass has changed what a call does."""
        return type(self.augmenter).__call__ is Augmenter.__call__

    def positions(self, share: range, total: int) -> Indices:
        """The samples of a batch that a share depends on: under mixup, its predecessor too."""
        return np.arange(share.start - bool(self.augmenter.mixup), share.stop) % total

    def part(self, positions: Indices, x: Any, y: Any, rng: np.random.Generator) -> Any:
        """From the samples at `positions`, the share of what the whole batch would give."""
        mixup, images = self.augmenter.mixup, self.images(x)
        both = self.augmenter._apply(
            images, self.mixable(y) if mixup else y, new_key(rng), positions
        )
        return take(list(both), slice(1, None)) if mixup else both

    def images(self, x: Any) -> Data:
        images = _with_channels(x, self.insize)
        if self.lacks and any(member.dtype == np.uint8 for member in arrays_in(images)):
            raise ValueError(
                f"the net was trained with preprocess={self.lacks!r}, which augment lacks: "
                "pass it to the Augmenter too"
            )
        return images

    def mixable(self, y: Any) -> Any:
        if isinstance(self.outsize, list):
            raise ValueError("mixup mixes one array of labels, but the net's output is a group")
        labels = as_numbers(y, "y")
        if isinstance(self.cost, CategoricalCrossEntropyCost):
            return class_rows(labels, (*labels.shape[:1], *self.outsize))
        if elements(labels.shape[1:]) == elements(self.outsize):  # quantities, even if whole
            return as_floats(labels, "y")
        if self.augmenter.n_classes is None:
            raise ValueError(
                f"mixup cannot average these labels for {type(self.cost).__name__}: they have "
                f"shape {labels.shape}, and the net's output has size {self.outsize}"
            )
        return labels


def for_training(augment: Any, net: Any, program: Program, cost: Any) -> Augment | None:
    if not isinstance(augment, Augmenter):
        return for_inference(augment, net, program)
    if type(augment).__call__ is Augmenter.__call__ and augment._moves_pixels():
        grids = {shape[:2] for shape in arrays_in(program.insize) if len(shape) > 1}
        if any(shape[:2] in grids for shape in arrays_in(program.outsize)):
            raise ValueError(
                "augment would move the images' pixels and leave their targets, which are images "
                "too, in place. Pass a function that moves both, with augmenter.for_masks()"
            )
    record, lacks = preprocessing_of(net), None
    if isinstance(record, dict) and augment.preprocess is None and augment != Augmenter():
        lacks = record.get("preprocess")
    return Augmented(augment, program.insize, program.outsize, cost, lacks)


def for_inference(augment: Any, net: Any, program: Program) -> Augment | None:
    """By default, what the net was trained with. A user's function is taken as it is."""
    if augment is None:
        prepare = recorded_preparation(net)
    elif isinstance(augment, Augmenter):
        idle = type(augment) is Augmenter and augment._preparation() is None
        prepare = None if idle else augment.prepare
    elif callable(augment) and not isinstance(augment, type):
        return augment  # type: ignore[no-any-return]
    else:
        raise TypeError(
            f"augment must be an Augmenter or a function f(images, labels, rng); got {augment!r}"
        )
    return None if prepare is None else Prepared(prepare, program.insize)


def keeps_targets(treatment: Augment | None) -> bool:
    """Whether targets that suit the cost before the treatment are just those that do after it."""
    if isinstance(treatment, Augmented):
        return type(treatment.augmenter) is Augmenter and treatment.augmenter.n_classes is None
    return treatment is None or isinstance(treatment, Prepared)


def _with_channels(x: Any, insize: Size) -> Data:
    """A group's grey images get their channel axis, or it could pass for a list of RGB images."""
    batch = as_samples(x, insize, "x")
    if not isinstance(batch, list):
        return batch
    return each(lambda member: member[..., None] if len(member.shape) == 3 else member, batch)
