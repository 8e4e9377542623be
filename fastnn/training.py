"""Training, scoring and predicting over whole data sets."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from fastnn._arrays import check_samples, count, each, elements, take
from fastnn._augmenting import Augment, for_inference, for_training
from fastnn._builtin import program_of
from fastnn._feeding import BatchFn, Feed, treated
from fastnn._kernels.update import sum_of_squares
from fastnn._objective import Objective
from fastnn._options import flag, whole
from fastnn._preprocessing import record_preprocessing
from fastnn._program import nets_in
from fastnn._progress import show_epoch, with_bar
from fastnn._samples import as_samples, check_sample_size, read_each
from fastnn._scope import Keys, scope
from fastnn._seeding import new_key
from fastnn._types import Data, Seed
from fastnn.augment import Augmenter
from fastnn.callbacks import Callback, History
from fastnn.layers.norm import BatchNorm
from fastnn.metrics import named_metrics
from fastnn.optim import Optimizer, as_optimizer
from fastnn.sampling import Shuffled, scoring_sampler

PREDICTED_FLOATS = 1 << 22  # of input, read at a time


class NotFiniteError(FloatingPointError, ValueError):
    """The loss or a gradient stopped being finite. The step was not taken."""


def train(
    net: Any,
    cost: Any,
    x: Any,
    y: Any,
    epochs: int = 1,
    batch_size: int | None = 64,
    batch_fn: BatchFn | None = None,
    optimizer: Optimizer | None = None,
    augment: Augment | None = None,
    validation: tuple[Any, Any] | None = None,
    metrics: Any = (),
    callbacks: Iterable[Callable[[Any, History], bool | None]] = (),
    display_every: int = 1,
    progress: bool = True,
    seed: Seed = None,
) -> History:
    """Minimises the mean cost, changing `net` in place, and returns each epoch's figures.

    Args:
        x: Samples along the first axis: an array, a memmap, an `ImageFolder` or a group of
            those. It is read a batch at a time.
        batch_size: None means the whole set.
        batch_fn: `f(x, y, batch_size, rng)` yields one epoch's `(x, y)`. The default shuffles.
        optimizer: The rule for layers that have none, nor a container with one. Default: `Adam()`.
        augment: An `Augmenter`, whose centre crop and preprocessing the net keeps for validation,
            `evaluate` and `predict`. Or `f(images, labels, rng)`, which returns both, changed, and
            only training batches get. By default, the preprocessing that the net has kept.
        validation: `(x, y)`, scored after every epoch as "val_loss" and so on.
        metrics: "accuracy", "recall@k" (any k), "verification", or functions `f(out, y)` that give
            a batch's mean.
        callbacks: Each is called as `f(net, history)` after every epoch; True stops the training.
        display_every: Prints the figures of every so many epochs, if `progress` is on.
        seed: Fixes shuffling, augmentation and dropout for this call.

    Raises:
        NotFiniteError: With the weights as they were after the last good step.
    """
    epochs, display_every = whole("epochs", epochs, least=0), whole("display_every", display_every)
    progress, optimizer = flag("progress", progress), as_optimizer("optimizer", optimizer)
    metrics, callbacks = named_metrics(metrics), _as_callbacks(callbacks)
    program = Objective(net, cost, metrics).program
    if batch_fn is None:
        batch_fn = Shuffled(join_last=any(isinstance(part, BatchNorm) for _, part in nets_in(net)))
    key = new_key(seed)
    treatment = for_training(augment, net, program, cost)
    feed = Feed(program, x, y, batch_size, batch_fn, treatment, key)
    feed.check_targets(cost)
    history: History = {name: [] for name in ("loss", *metrics)}
    hooks = [callback for callback in callbacks if isinstance(callback, Callback)]
    steps = _Stepper(Keys(key), optimizer)
    with _keeping_preprocessing(net, augment, steps):
        held_out = None
        if validation is not None:
            held_out = _validation_feed(feed, net, cost, validation, augment)
            history |= {f"val_{name}": [] for name in history}
        for hook in hooks:
            hook.start(net, history)
        for epoch in range(epochs):
            started, title = time.perf_counter(), f"epoch {epoch + 1}/{epochs}"
            batches, total = feed.epoch(epoch)
            shown = with_bar(batches, total, title) if progress else batches
            figures = steps.run(Objective(net, cost, metrics), shown, epoch)
            if held_out is not None:
                scores = _score(Objective(net, cost, metrics), held_out)
                figures |= {f"val_{name}": value for name, value in scores.items()}
            for name, value in figures.items():
                history[name].append(value)
            if progress and ((epoch + 1) % display_every == 0 or epoch + 1 == epochs):
                show_epoch(title, figures, time.perf_counter() - started)
            verdicts = [callback(net, history) for callback in callbacks]
            if any(isinstance(verdict, (bool, np.bool_)) and verdict for verdict in verdicts):
                break
        for hook in hooks:
            hook.finish(net, history)
    return history


@contextmanager
def _keeping_preprocessing(net: Any, augment: Any, steps: "_Stepper") -> Iterator[None]:
    """The net has it from the start, for a `batch_fn` that calls `predict`. A run that takes no
    step leaves the net as it was."""
    if augment is None:
        yield
        return
    record = augment._preparation() if isinstance(augment, Augmenter) else None
    undo = record_preprocessing(net, record)
    try:
        yield
    finally:
        if not steps.taken:
            undo()


class _Stepper:
    """Takes a run's steps, and counts them."""

    def __init__(self, keys: Keys, optimizer: Optimizer | None) -> None:
        self.keys, self.optimizer, self.taken = keys, optimizer, 0

    def run(
        self, objective: Objective, batches: Iterable[tuple[Data, Any]], epoch: int
    ) -> dict[str, float]:
        with scope(optimizer=self.optimizer, lr_scale=1.0, frozen=False, keys=self.keys):
            for x, y in batches:
                self.keys.start_step(self.taken)
                loss, grads = objective.gradients(x, y)
                if not math.isfinite(loss + sum_of_squares(grads.values())):
                    raise self.not_finite(loss, grads, epoch)
                objective.program.updater.apply(grads)
                del grads  # frees their memory for the next step
                self.taken += 1
        return objective.means()

    def not_finite(self, loss: float, grads: dict[str, Any], epoch: int) -> NotFiniteError:
        bad = (name for name in grads if not math.isfinite(sum_of_squares([grads[name]])))
        what = f"the gradient of {next(bad, 'a weight')}" if math.isfinite(loss) else "the loss"
        return NotFiniteError(
            f"{what} is not finite at step {self.taken + 1} (epoch {epoch + 1}), so that step "
            "was not taken. Look for NaN in the data, lower the rate, or set clip_norm"
        )


def _as_callbacks(callbacks: Any) -> list[Any]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in listed:
        if not callable(callback) or isinstance(callback, type):
            raise TypeError(f"each callback must be a function f(net, history); got {callback!r}")
    return listed


def _validation_feed(feed: Feed, net: Any, cost: Any, validation: Any, augment: Any) -> Feed:
    if not isinstance(validation, (tuple, list)) or len(validation) != 2:
        raise TypeError(f"validation must be (x, y); got {type(validation).__name__}")
    (x, y), sampler = validation, scoring_sampler(cost, feed.batch_fn, validation[0])
    program = program_of(net)
    treatment = for_inference(augment if isinstance(augment, Augmenter) else None, net, program)
    try:
        result = Feed(program, x, y, feed.batch_size, sampler, treatment, 0)
        result.check_targets(cost)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in validation, {error}") from None
    return result


def _score(objective: Objective, feed: Feed) -> dict[str, float]:
    penalty = objective.program.penalty()
    for x, y in feed.epoch(0)[0]:
        objective.score(x, y, penalty)
    return objective.means()


def evaluate(
    net: Any,
    cost: Any,
    x: Any,
    y: Any,
    metrics: Any = (),
    batch_size: int | None = 64,
    batch_fn: BatchFn | None = None,
    augment: Augment | None = None,
) -> dict[str, float]:
    """The mean "loss" (the cost plus the layers' `l2`) and each metric, in inference.

    The arguments are those of `train`. Images are prepared as `predict` prepares them. `batch_fn`,
    and an `augment` that is a function, get the same draws at every call.
    """
    objective = Objective(net, cost, named_metrics(metrics))
    program, sampler = objective.program, batch_fn or scoring_sampler(cost)
    feed = Feed(program, x, y, batch_size, sampler, for_inference(augment, net, program), 0)
    return _score(objective, feed)


def predict(net: Any, x: Any, augment: Augment | None = None) -> Data:
    """The net's output for a data set of any size, which is read a batch at a time.

    Images first get the centre crop and the preprocessing that the net was trained with, or those
    of an `Augmenter` that is given. A function is called as `f(images, None, rng)`.
    """
    program = program_of(net)
    treatment = for_inference(augment, net, program)
    samples = as_samples(x, program.insize, "x")
    if treatment is None:
        check_sample_size(samples, program.insize, "x")
    out = each(lambda shape: np.empty((count(samples), *shape), np.float32), program.outsize)
    given = elements(each(lambda member: member.shape[1:], samples))
    batch_size = max(PREDICTED_FLOATS // max(elements(program.insize), given), 1)
    slices = [slice(start, start + batch_size) for start in range(0, count(samples), batch_size)]
    for which, batch in zip(
        slices, read_each(partial(take, samples), slices, samples), strict=True
    ):
        results = take(out, which)
        if treatment is not None:
            batch = treated(treatment, batch, None, program.insize, [which.start])[0]
            if count(batch) != count(results):
                raise ValueError(f"augment returned {count(batch)} samples for {count(results)}")
        each(np.copyto, results, program.infer(check_samples(batch, program.insize, "x")[0]))
    return out
