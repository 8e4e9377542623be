"""A net joined to its cost."""

from typing import Any

import numpy as np

from fastnn import costs
from fastnn._arrays import as_batch, count, take
from fastnn._builtin import program_of
from fastnn._labels import has_triplet
from fastnn._sharing import Share
from fastnn._steps import Plain, Sequence, Step
from fastnn._tally import Tally
from fastnn._types import Data, Grads, Size
from fastnn.costs import CategoricalCrossEntropyCost, CrossEntropyCost, TripletCost
from fastnn.layers.activation import Sigmoid, Softmax
from fastnn.metrics import Metric, accuracy

# These costs take the last layer's input, where saturation has not yet lost anything.
HEADS: dict[type, type] = {CategoricalCrossEntropyCost: Softmax, CrossEntropyCost: Sigmoid}
# These are known to judge each sample on its own.
SEPARABLE = (*HEADS, costs.SquareCost, costs.ExpCost, costs.ContrastiveCost, costs.ChopraCost)


class Objective:
    """Scores batches, and keeps their figures in `tally`."""

    def __init__(
        self, net: Any, cost: Any, metrics: dict[str, Metric], training: bool = False
    ) -> None:
        if isinstance(cost, type) or not (hasattr(cost, "compute") and hasattr(cost, "gradient")):
            raise TypeError(f"cost must be an ErrorCost, such as SquareCost(); got {cost!r}")
        self.program, self.cost, self.metrics = program_of(net), cost, metrics
        self.body: Step = self.program.steps
        self.head: Step | None = None
        last = self.program.steps.last
        _check_output(self.program.outsize, last, cost)
        if isinstance(last, Plain) and isinstance(last.layer, HEADS.get(type(cost), ())):
            self.body, self.head = Sequence(self.program.steps.leading), last
        self.tally = Tally(metrics, training)
        self.needs_triplets = isinstance(cost, TripletCost)
        # Whether a batch's figures are the weighted means of those of its parts.
        self.separable = type(cost) in SEPARABLE and all(f is accuracy for f in metrics.values())

    def gradients(self, x: Data, y: Any, share: Share | None = None) -> tuple[float, Grads]:
        """The batch's loss in training, and its gradient by the weights.

        If `x` is a `share` of the batch, the loss is still that of the whole, and the gradient is
        this rank's term of the sum.
        """
        out, tape = self.body.forward(x, False)
        if share is None:
            loss, err = self.with_gradient(out, y)
        elif self.separable:
            loss, err = self.with_gradient(out, y)
            err *= np.float32(share.weight)
        else:
            out, y = share.whole(out, y)
            loss, err = self.with_gradient(out, y)
            err, share = take(err, share.rows), None
        grads: Grads = {}
        self.body.backprop(tape, err, grads, False)
        return self.record(loss + self.program.penalty(), out, y, share), grads

    def with_gradient(self, out: Data, y: Any) -> tuple[float, Data]:
        """The mean cost of the body's output, and its gradient by that."""
        if type(self.cost) is TripletCost:
            return self.cost._with_gradient(out, y)
        if self.head is not None:
            return self.cost._from_logits(out, y)  # type: ignore[no-any-return]
        loss, err = float(self.cost.compute(out, y)), self.cost.gradient(out, y)
        err = as_batch(err, self.program.outsize, "the cost's gradient")
        if count(err) != count(out):
            raise ValueError(f"the cost's gradient has {count(err)} samples, not {count(out)}")
        return loss, err

    def score(self, x: Data, y: Any, penalty: float) -> None:
        """Records the batch's figures in inference."""
        out = self.program.infer(x, self.body)
        loss = self.cost.compute(out, y) if self.head is None else self.cost._from_logits(out, y)[0]
        self.record(float(loss) + penalty, out, y)

    def record(self, loss: float, out: Data, y: Any, share: Share | None = None) -> float:
        """Returns the whole batch's loss."""
        tally, means = self.tally, {"loss": float(loss)}
        if self.metrics:
            out = out if self.head is None else self.head.infer(out)
            means |= {name: float(np.mean(f(out, y))) for name, f in tally.by_batch.items()}
        if share is None:
            tally.add(count(out), means)
        else:
            tally.add(share.total, means := share.means(means))
        if tally.whole_set:
            tally.keep(out, y)
        if self.needs_triplets and not tally.saw_triplet:
            tally.saw_triplet = has_triplet(y)
        return means["loss"]

    def means(self) -> dict[str, float]:
        if self.needs_triplets and self.tally.samples and not self.tally.saw_triplet:
            raise ValueError(
                "no batch held a triplet: two samples of one class and one of another. Check that "
                "y holds classes, and draw batches with batch_fn=fastnn.sampling.ClassBatches()"
            )
        return self.tally.means()


def _check_output(outsize: Size, last: Step, cost: Any) -> None:
    if isinstance(outsize, list):
        if type(cost).__module__ == costs.__name__:
            raise ValueError(
                f"{type(cost).__name__} takes one array, but the net gives a group of size "
                f"{outsize}: end it with Concatenate, Add or a distance, or write a cost for groups"
            )
    elif outsize[-1] == 1 and isinstance(last, Plain) and isinstance(last.layer, Softmax):
        raise ValueError(
            "the net ends in the softmax of one value, which is always 1: give it two or more "
            "classes, or use Sigmoid and CrossEntropyCost"
        )
