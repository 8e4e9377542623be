"""The running totals behind an epoch's figures."""

import math
from collections import deque
from typing import Any

import numpy as np

from fastnn._arrays import count, each
from fastnn._types import Data
from fastnn.metrics import Metric, NoMatchError, WholeSet

LATEST = 4096  # in training, whole-set metrics see so many of the epoch's last outputs


class Tally:
    """The sample-weighted totals of the loss and the metrics."""

    def __init__(self, metrics: dict[str, Metric], training: bool) -> None:
        self.training = training
        self.whole_set = {name: f for name, f in metrics.items() if isinstance(f, WholeSet)}
        self.by_batch = {name: f for name, f in metrics.items() if name not in self.whole_set}
        self.samples = 0
        self.totals = dict.fromkeys(["loss", *metrics], 0.0)
        self.kept: deque[list[Data]] = deque()  # outputs and targets, for whole-set metrics
        self.forgotten = 0  # samples that are no longer kept
        self.saw_triplet = False

    def add(self, samples: int, means: dict[str, float]) -> None:
        self.samples += samples
        for name, mean in means.items():
            self.totals[name] += mean * samples

    def keep(self, out: Data, y: Any) -> None:
        grouped = isinstance(out, list) and isinstance(y, (list, tuple))
        self.kept.append([each(np.array, out), each(np.array, list(y)) if grouped else np.array(y)])
        while self.training and self.samples - self.forgotten - count(self.kept[0]) >= LATEST:
            self.forgotten += count(self.kept.popleft())

    def means(self) -> dict[str, float]:
        if not self.samples:
            raise ValueError("batch_fn yielded no batches")
        means = {name: total / self.samples for name, total in self.totals.items()}
        return means | {name: self.over_the_set(f) for name, f in self.whole_set.items()}

    def over_the_set(self, metric: Metric) -> float:
        out, y = each(lambda *batches: np.concatenate(batches), *self.kept)
        try:
            return float(metric(out, y))
        except NoMatchError:
            if self.training:  # what a sampler happened to draw is no reason to end a run
                return math.nan
            raise

    def state(self) -> dict[str, Any]:
        names = ("samples", "totals", "forgotten", "saw_triplet")
        return {name: getattr(self, name) for name in names} | {"kept": list(self.kept)}

    def load_state(self, state: dict[str, Any]) -> None:
        self.samples, self.forgotten = state["samples"], state["forgotten"]
        self.totals = {name: state["totals"][name] for name in self.totals}
        self.kept, self.saw_triplet = deque(state["kept"]), state["saw_triplet"]

    def load_dealt(self, states: list[dict[str, Any]]) -> None:
        """Joins the states of ranks that were dealt the batches in turn."""
        self.samples = sum(state["samples"] for state in states)
        self.totals = {name: sum(state["totals"][name] for state in states) for name in self.totals}
        self.saw_triplet = any(state["saw_triplet"] for state in states)
        turns = range(len(states[0]["kept"]))
        self.kept = deque(kept for i in turns for s in states for kept in s["kept"][i : i + 1])
