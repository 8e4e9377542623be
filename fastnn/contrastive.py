"""Contrastive divergence: its options, and the epochs around the kernel's batches."""

import math
import time
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from fastnn._arrays import as_floats
from fastnn._kernels.gibbs import Kind, Machine, Model
from fastnn._kernels.rbm import Trainer
from fastnn._options import flag, fraction, non_negative, positive, real, whole
from fastnn._progress import show_epoch, with_bar
from fastnn._ranks import Ranks
from fastnn._samples import LazySamples
from fastnn._types import AnyArray, Array, Indices
from fastnn._units import BOUNDS, HIDDEN, VISIBLE, check_values
from fastnn.optim import Rate
from fastnn.training import NotFiniteError

CHUNK_FLOATS = 1 << 20  # of input, between two returns from the kernel
KEPT_FLOATS = 1 << 26  # input up to this size is converted or computed once, not in every epoch
BLOWN_UP = 100  # times the data's own mean square; no useful model reconstructs so badly
PROBED_ROWS = 256


@dataclass(frozen=True)
class ContrastiveDivergence:
    """How an RBM pretrains.

    Each batch gives a mean gradient `g`. Then `g = clip(g) - l2 * w - l1 * sign(w)`,
    `v = momentum * v + g` and `w += lr * v`. Biases get no `l1` or `l2`.

    Args:
        batch_size: None means the whole set.
        lr: A number or a schedule. By default 0.05 if all units are binary, and otherwise 0.001.
        k: Gibbs steps for each batch.
        persistent: Whether the chains go on from batch to batch, instead of starting at the data.
        sparsity_target: The mean activity wanted of each hidden unit. `sparsity_cost` times its
            shortfall is added to the unit's activity in the data's statistics.
        visible_dropout: The share of units left out for a sample; so is `hidden_dropout`.
        clip_value: The largest size of any element of the gradient.
        sample_visible: Whether the chains draw that layer or take its means; so is
            `sample_hidden`. By default, they draw it if they are persistent.
    """

    epochs: int = 10
    batch_size: int | None = 100
    lr: Rate | None = None
    k: int = 1
    persistent: bool = False
    momentum: float = 0.0
    _: KW_ONLY
    l1: float = 0.0
    l2: float = 0.0
    sparsity_target: float | None = None
    sparsity_cost: float = 1.0
    visible_dropout: float = 0.0
    hidden_dropout: float = 0.0
    clip_value: float | None = None
    sample_visible: bool | None = None
    sample_hidden: bool = True
    shuffle: bool = True

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            value = getattr(self, name)
            if not (value is None and name in _MAY_BE_NONE):
                vars(self)[name] = check(name, value)


_CHECKS: dict[str, Any] = {
    "epochs": partial(whole, least=0),
    "lr": lambda name, lr: lr if callable(lr) else non_negative(name, lr),
    "sparsity_target": partial(real, above=0, below=1),
    "clip_value": positive,
    **dict.fromkeys(("batch_size", "k"), whole),
    **dict.fromkeys(("l1", "l2", "sparsity_cost"), non_negative),
    **dict.fromkeys(("momentum", "visible_dropout", "hidden_dropout"), fraction),
    **dict.fromkeys(("persistent", "sample_visible", "sample_hidden", "shuffle"), flag),
}
_MAY_BE_NONE = ("batch_size", "lr", "sparsity_target", "clip_value", "sample_visible")


class Run:
    """One pretraining of `model`, whose panels it changes."""

    def __init__(
        self, model: Model, options: ContrastiveDivergence, x: Any, key: int, ranks: Ranks
    ) -> None:
        self.model, self.options, self.key, self.ranks = model, options, key, ranks
        self.count, self.units = x.shape
        kept = ranks.size == 1 and options.epochs > 1 and self.count * self.units <= KEPT_FLOATS
        self.x = as_floats(x[:], "x") if kept else x
        self.batch_size = min(options.batch_size or self.count, self.count)
        self.share = ranks.share(self.batch_size)
        add_up = ranks.add_up if ranks.size > 1 else None
        self.trainer = Trainer(model, options, key, self.batch_size, self.share, add_up)
        self.chunk = max(CHUNK_FLOATS // (self.batch_size * self.units), 1) * self.batch_size
        default_rate = 0.05 if model.visible == model.hidden == Kind.BINARY else 0.001
        self.rate = default_rate if options.lr is None else options.lr

    def epochs(self, name: str, progress: bool) -> list[float]:
        """Runs them all, and returns each one's mean reconstruction error."""
        errors, progress = [], progress and self.ranks.rank == 0
        for epoch in range(self.options.epochs):
            started, title = time.perf_counter(), f"{name}  epoch {epoch + 1}/{self.options.epochs}"
            batches = self.batches(epoch)
            total = math.ceil(self.count / self.batch_size)
            errors.append(
                sum(with_bar(batches, total, title) if progress else batches) / self.count
            )
            if progress:
                show_epoch(title, {"error": errors[-1]}, time.perf_counter() - started)
        if not all(np.isfinite(array).all() for array in self.result()[:3]):
            raise self.diverged()
        if errors and self.model.hidden == Kind.RECTIFIED and self.collapsed():
            raise self.diverged(", which switched nearly all hidden units off for good")
        return errors

    def result(self) -> Model:
        visible_bias, hidden_bias = self.trainer.biases()
        return self.model._replace(visible_bias=visible_bias, hidden_bias=hidden_bias)

    def collapsed(self) -> bool:
        """Whether the units are dead and explain nothing. Rectified ones that overshoot can end so,
        with every figure finite."""
        x = as_floats(self.x[:: math.ceil(self.count / PROBED_ROWS)], "x")
        machine = Machine(self.result(), len(x))
        machine.load(VISIBLE, x)
        machine.update(HIDDEN)
        if machine.states(HIDDEN).any(axis=0).mean() > 0.1:
            return False
        machine.update(VISIBLE)
        return bool(np.square(machine.states(VISIBLE) - x).mean() > 0.95 * x.var(axis=0).mean() > 0)

    def batches(self, epoch: int) -> Iterator[float]:
        """Learns a chunk at a time. Yields for each batch; the sum is the epoch's squared error."""
        order = np.arange(self.count)
        if self.options.shuffle:
            np.random.default_rng([self.key, epoch]).shuffle(order)
        for start in range(0, self.count, self.chunk):
            rows = order[start : start + self.chunk]
            batches = math.ceil(len(rows) / self.batch_size)
            yield from [self.learn(rows, batches) / batches] * batches

    def learn(self, rows: Indices, batches: int) -> float:
        with self.ranks.failing_together():
            x, picks = self.read(rows)
            rates = self.rates(batches)
        with self.ranks.aborting():
            error = self.trainer.learn(x, picks, len(rows), rates, BOUNDS[self.model.visible])
        values = len(rows) * self.units
        if not error < BLOWN_UP * values:
            with self.ranks.failing_together():
                check_values(data := x[picks], self.model.visible)
            squares = sum(self.ranks.gather(np.square(data, dtype=float).sum()))
            if not error < BLOWN_UP * (values + squares):
                raise self.diverged()
        return error

    def read(self, rows: Indices) -> tuple[Array, Indices]:
        """This rank's share of the batches in `rows`, as an array and the rows to pick from it."""
        if self.ranks.size > 1:
            position = np.arange(len(rows)) % self.batch_size
            rows = rows[(self.share.start <= position) & (position < self.share.stop)]
        if _suits_kernel(self.x):
            return self.x, rows
        return as_floats(self.x[rows], "x"), np.arange(len(rows))

    def rates(self, batches: int) -> Array:
        if not callable(self.rate):
            return np.full(batches, self.rate, np.float32)
        steps = range(self.trainer.steps, self.trainer.steps + batches)
        rates = [np.asarray(self.rate(step))[()] for step in steps]
        return np.array([non_negative("each rate of lr", rate) for rate in rates], np.float32)

    def diverged(self, effect: str = "") -> NotFiniteError:
        advice = "Lower lr or set clip_value"
        if self.model.visible != Kind.BINARY:
            advice += ", and scale x to a standard deviation of at most about 1"
        return NotFiniteError(
            f"pretraining diverged within {self.trainer.steps} batches at lr={self.rate}{effect}. "
            f"The weights were left as they were. {advice}"
        )


def _suits_kernel(x: AnyArray | LazySamples) -> bool:
    if isinstance(x, LazySamples):
        return False
    return x.dtype == np.float32 and x.flags.c_contiguous and x.flags.aligned
