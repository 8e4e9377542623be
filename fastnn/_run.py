"""The loop of `train`: its epochs and its steps."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn._arrays import count
from fastnn._feeding import Batch, Feed
from fastnn._kernels.update import sum_of_squares
from fastnn._objective import Objective
from fastnn._progress import show_epoch, with_bar
from fastnn._ranks import Ranks
from fastnn._scope import Keys, scope
from fastnn._settings import name_of
from fastnn._sharing import Share
from fastnn._types import Grads
from fastnn.callbacks import History
from fastnn.metrics import Metric
from fastnn.optim import Optimizer
from fastnn.sampling import Sampler

if TYPE_CHECKING:
    from fastnn._keeping import Keeper

ENDED = -1  # in place of a rank's count of samples: it has no more batches


class NotFiniteError(FloatingPointError, ValueError):
    """The loss or a gradient stopped being finite. The step was not taken."""


@dataclass
class Run:
    """Between steps, every rank has the same net and stands at the same place."""

    net: Any
    cost: Any
    metrics: dict[str, Metric]
    optimizer: Optimizer | None
    callbacks: list[Any]
    feed: Feed
    ranks: Ranks
    sync_batch_norm: bool
    held_out: Feed | None = None
    keeper: Keeper | None = None
    history: History = field(default_factory=dict)
    epoch: int = 0  # how many are complete
    batch: int = 0  # how many steps the current epoch has had
    steps: int = 0
    stopped_by: list[str] = field(default_factory=list)  # the names of callbacks
    objective: Objective = field(init=False)  # the current epoch's

    def state(self) -> dict[str, Any]:
        names = ("epoch", "batch", "steps", "stopped_by", "history")
        tally = self.objective.tally.state() if self.batch else None
        return {name: getattr(self, name) for name in names} | {
            "key": self.feed.key,
            "tally": tally,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.epoch, self.batch, self.steps = state["epoch"], state["batch"], state["steps"]
        self.history.update(state["history"])
        names = [name_of(callback) for callback in self.callbacks]
        self.stopped_by = [name for name in state["stopped_by"] if name in names]
        self.feed.key = state["key"]
        if self.batch:
            self.objective = Objective(self.net, self.cost, self.metrics, training=True)
            self.objective.tally.load_state(state["tally"])

    def finish(self, epochs: int, display_every: int, progress: bool) -> None:
        """Runs the epochs that are left."""
        progress = progress and self.ranks.rank == 0
        if progress and self.steps:
            left = self.epoch < epochs and not self.stopped_by
            verb = "resuming" if left else "the run had finished"
            print(f"{verb} after step {self.steps}, from its checkpoint", flush=True)
        while self.epoch < epochs and not self.stopped_by:
            started, title = time.perf_counter(), f"epoch {self.epoch + 1}/{epochs}"
            figures = self.learn(title if progress else None) | self.validate()
            for name, value in figures.items():
                self.history[name].append(value)
            self.epoch, self.batch = self.epoch + 1, 0
            if progress and (self.epoch % display_every == 0 or self.epoch == epochs):
                show_epoch(title, figures, time.perf_counter() - started)
            self.call_back()
            if self.keeper is not None:
                self.keeper.after_epoch(self.epoch == epochs or bool(self.stopped_by))

    def call_back(self) -> None:
        verdicts = [(callback, callback(self.net, self.history)) for callback in self.callbacks]
        stoppers = [
            name_of(f) for f, said in verdicts if isinstance(said, (bool, np.bool_)) and said
        ]
        self.stopped_by = sorted({name for own in self.ranks.gather(stoppers) for name in own})

    def validate(self) -> dict[str, float]:
        if self.held_out is None:
            return {}
        objective, pause = Objective(self.net, self.cost, self.metrics), self.keeper
        score_dealt(objective, self.held_out, self.ranks, None if pause is None else pause.poll)
        return {f"val_{name}": mean for name, mean in joint_means(objective, self.ranks).items()}

    def learn(self, title: str | None) -> dict[str, float]:
        """Takes the steps that are left of this epoch."""
        keeper, keys, alone = self.keeper, Keys(self.feed.key), self.ranks.size == 1
        if not self.batch:
            self.objective = Objective(self.net, self.cost, self.metrics, training=True)
        objective, free = self.objective, isinstance(self.feed.batch_fn, Sampler)
        with scope(optimizer=self.optimizer, lr_scale=1.0, frozen=False, keys=keys, share=None):
            with nullcontext() if keeper is None or free else keeper.skipping():
                batches, total = self.feed.epoch(self.epoch, self.batch, self.ranks)
            for batch in batches if title is None else with_bar(batches, total, title, self.batch):
                keys.start_step(self.steps)
                loss, grads = objective.gradients(*batch) if alone else self.joint_gradients(batch)
                if not math.isfinite(loss + sum_of_squares(grads.values())):
                    raise self.not_finite(loss, grads)
                objective.program.updater.apply(grads)
                del grads  # frees their memory for the next step
                self.steps += 1
                self.batch += 1
                if keeper is not None:
                    keeper.after_step()
        if not alone:
            self.counts_of_ranks(ENDED)
        with self.ranks.failing_together():
            return objective.means()

    def counts_of_ranks(self, own: int) -> list[int]:
        counts = np.zeros(self.ranks.size, np.int64)
        counts[self.ranks.rank] = own
        self.ranks.add_up(counts)
        if counts.min() == ENDED < counts.max():
            raise ValueError(
                "batch_fn must yield the same batches on every rank, but on some it ended after "
                f"{self.batch} and on others it went on. Draw only from its rng"
            )
        return list(counts.tolist())

    def joint_gradients(self, batch: Batch) -> tuple[float, Grads]:
        """`Objective.gradients` of a batch of which this rank has a share, which may be empty."""
        objective, ranks = self.objective, self.ranks
        counts = self.counts_of_ranks(count(batch[0]) if batch else 0)
        start, own = sum(counts[: ranks.rank]), counts[ranks.rank]
        loss, grads = 0.0, Grads()
        with ranks.those([samples > 0 for samples in counts]) as team:
            if own:
                share = Share(team, slice(start, start + own), sum(counts), self.sync_batch_norm)
                with scope(share=share):
                    loss, grads = objective.gradients(batch[0], batch[1], share)
                if objective.program.updater.foreign:
                    shapes = {name: (grad.shape, grad.dtype) for name, grad in grads.items()}
                    team.require_same("names, shapes and dtypes of gradients", shapes)
                grads = share.summed(grads)
        if 0 in counts:
            busiest = counts.index(max(counts))
            loss, grads, tally = ranks.from_rank(busiest, (loss, grads, objective.tally.state()))
            objective.tally.load_state(tally)
        return loss, grads

    def not_finite(self, loss: float, grads: Grads) -> NotFiniteError:
        bad = (name for name in grads if not math.isfinite(sum_of_squares([grads[name]])))
        what = f"the gradient of {next(bad, 'a weight')}" if math.isfinite(loss) else "the loss"
        return NotFiniteError(
            f"{what} is not finite at step {self.steps + 1} (epoch {self.epoch + 1}), so that step "
            "was not taken. Look for NaN in the data, lower the rate, or set clip_norm"
        )


def score_dealt(
    objective: Objective, feed: Feed, ranks: Ranks, pause: Callable[[], None] | None = None
) -> None:
    """Scores the batches that fall to this rank. All call `pause` equally often."""
    penalty = objective.program.penalty()
    for batch in feed.dealt(ranks, objective.separable):
        if batch:
            objective.score(batch[0], batch[1], penalty)
        if pause is not None:
            pause()


def joint_means(objective: Objective, ranks: Ranks) -> dict[str, float]:
    if ranks.size > 1:
        objective.tally.load_dealt(ranks.gather(objective.tally.state()))
    with ranks.failing_together():
        return objective.means()
