"""A net joined to its cost."""

import math
from collections import deque
from typing import Any

import numpy as np

from fastnn._arrays import as_batch, count, each
from fastnn._builtin import program_of
from fastnn._labels import has_triplet
from fastnn._steps import Plain, Sequence, Step
from fastnn._types import Data, Grads
from fastnn.costs import CategoricalCrossEntropyCost, CrossEntropyCost, TripletCost
from fastnn.layers.activation import Sigmoid, Softmax
from fastnn.metrics import Metric, NoMatchError, WholeSet

# These costs take the last layer's input, where saturation has not yet lost anything.
HEADS: dict[type, type] = {CategoricalCrossEntropyCost: Softmax, CrossEntropyCost: Sigmoid}
LATEST = 4096  # in training, whole-set metrics see so many of the epoch's last outputs


class Objective:
    """Scores batches, and keeps the sample-weighted totals of the loss and the metrics."""

    def __init__(self, net: Any, cost: Any, metrics: dict[str, Metric]) -> None:
        if isinstance(cost, type) or not (hasattr(cost, "compute") and hasattr(cost, "gradient")):
            raise TypeError(f"cost must be an ErrorCost, such as SquareCost(); got {cost!r}")
        self.program, self.cost, self.metrics = program_of(net), cost, metrics
        self.body: Step = self.program.steps
        self.head: Step | None = None
        last = self.program.steps.last
        if isinstance(last, Plain) and isinstance(last.layer, HEADS.get(type(cost), ())):
            self.body, self.head = Sequence(self.program.steps.leading), last
        self.samples = 0
        self.totals = dict.fromkeys(["loss", *metrics], 0.0)
        self.whole_set = [name for name in metrics if isinstance(metrics[name], WholeSet)]
        self.kept: deque[tuple[Data, Any]] = deque()  # outputs and targets, for those metrics
        self.forgotten = 0  # samples that are no longer kept
        self.training = False
        self.lacks_triplets = isinstance(cost, TripletCost)

    def gradients(self, x: Data, y: Any) -> tuple[float, Grads]:
        """The batch's loss in training, and its gradient by the weights."""
        out, tape = self.body.forward(x, False)
        self.training = True
        if type(self.cost) is TripletCost:
            loss, err = self.cost._with_gradient(out, y)
        elif self.head is None:
            loss, err = float(self.cost.compute(out, y)), self.cost.gradient(out, y)
            err = as_batch(err, self.program.outsize, "the cost's gradient")
            if count(err) != count(x):
                raise ValueError(f"the cost's gradient has {count(err)} samples, not {count(x)}")
        else:
            loss, err = self.cost._from_logits(out, y)
        grads: Grads = {}
        self.body.backprop(tape, err, grads, False)
        loss += self.program.penalty()
        self.record(loss, out, y)
        return loss, grads

    def score(self, x: Data, y: Any, penalty: float) -> None:
        """Records the batch's figures in inference."""
        out = self.program.infer(x, self.body)
        loss = self.cost.compute(out, y) if self.head is None else self.cost._from_logits(out, y)[0]
        self.record(float(loss) + penalty, out, y)

    def record(self, loss: float, out: Data, y: Any) -> None:
        samples = count(out)
        self.samples += samples
        self.totals["loss"] += loss * samples
        if self.metrics and self.head is not None:
            out = self.head.infer(out)
        for name, metric in self.metrics.items():
            if name not in self.whole_set:
                self.totals[name] += float(np.mean(metric(out, y))) * samples
        if self.whole_set:
            self.keep(out, y)
        self.lacks_triplets = self.lacks_triplets and not has_triplet(y)

    def keep(self, out: Data, y: Any) -> None:
        grouped = isinstance(out, list) and isinstance(y, (list, tuple))
        targets = each(np.array, list(y)) if grouped else np.array(y)
        self.kept.append((each(np.array, out), targets))
        while self.training and self.samples - self.forgotten - count(self.kept[0][0]) >= LATEST:
            self.forgotten += count(self.kept.popleft()[0])

    def over_the_set(self, name: str) -> float:
        out, y = each(lambda *batches: np.concatenate(batches), *map(list, self.kept))
        try:
            return float(self.metrics[name](out, y))
        except NoMatchError:
            if self.training:  # what a sampler happened to draw is no reason to end a run
                return math.nan
            raise

    def means(self) -> dict[str, float]:
        if not self.samples:
            raise ValueError("batch_fn yielded no batches")
        if self.lacks_triplets:
            raise ValueError(
                "no batch held a triplet: two samples of one class and one of another. Check that "
                "y holds classes, and draw batches with batch_fn=fastnn.sampling.ClassBatches()"
            )
        means = {name: total / self.samples for name, total in self.totals.items()}
        return means | {name: self.over_the_set(name) for name in self.whole_set}
