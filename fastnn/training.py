"""Training, scoring and predicting over whole data sets."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from fastnn._arrays import check_samples, count, each, elements, take
from fastnn._augmenting import Augment, for_inference, for_training
from fastnn._builtin import program_of
from fastnn._feeding import BatchFn, Feed, treated
from fastnn._files import FilePath, checksum
from fastnn._keeping import Keeper
from fastnn._learnable import refuse_lone_samples, require_learners, restart_ended_schedules
from fastnn._objective import Objective
from fastnn._options import flag, unpacked, whole
from fastnn._preprocessing import preprocessing_of, record_preprocessing
from fastnn._program import nets_in, require_state
from fastnn._ranks import Ranks
from fastnn._run import NotFiniteError, Run, joint_means, score_dealt
from fastnn._samples import as_samples, check_sample_size, read_each
from fastnn._seeding import new_key
from fastnn._settings import (
    Settings,
    flattened,
    of_cost,
    of_data,
    of_net,
    require_same_settings,
)
from fastnn._snapshot import Options, copy_progress_from_first
from fastnn._types import Data, Seed
from fastnn.augment import Augmenter
from fastnn.callbacks import Callback, History
from fastnn.checkpoints import Checkpoint
from fastnn.layers.norm import BatchNorm
from fastnn.metrics import named_metrics
from fastnn.optim import Optimizer, as_optimizer
from fastnn.sampling import Sampler, Shuffled, scoring_sampler
from fastnn.saving import arrays_of

__all__ = ["NotFiniteError", "evaluate", "predict", "train"]

PREDICTED_FLOATS = 1 << 22  # of input, read at a time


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
    checkpoint: FilePath | Checkpoint | None = None,
    display_every: int = 1,
    progress: bool = True,
    seed: Seed = None,
    comm: Any = None,
    *,
    sync_batch_norm: bool = True,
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
        checkpoint: A path, or a `Checkpoint` with intervals. The run is saved there as it goes, and
            the same call continues it. On SIGTERM or SIGUSR1 it saves and raises `SystemExit`; on
            Ctrl-C it saves and raises `KeyboardInterrupt`.
        display_every: Prints the figures of every so many epochs, if `progress` is on.
        seed: Fixes shuffling, augmentation and dropout for this call.
        comm: An MPI communicator, whose ranks share every batch, from the weights and the seed of
            rank 0. All must pass the same data and options. `batch_size` counts all the shares.
        sync_batch_norm: With False, batch norm takes each rank's share as a batch of its own.

    Raises:
        NotFiniteError: With the weights as they were after the last good step.
    """
    ranks = Ranks(comm)
    with ExitStack() as cleanup:
        with ranks.failing_together():
            epochs = whole("epochs", epochs, least=0)
            display_every = whole("display_every", display_every)
            progress, optimizer = flag("progress", progress), as_optimizer("optimizer", optimizer)
            sync_batch_norm = flag("sync_batch_norm", sync_batch_norm)
            metrics, callbacks = named_metrics(metrics), _as_callbacks(callbacks)
            if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
                checkpoint = Checkpoint(checkpoint)
            program = Objective(net, cost, metrics).program
            if checkpoint is not None or comm is not None:
                require_state(net, "comm=" if checkpoint is None else "checkpoint=")
            if batch_fn is None:
                batch_fn = Shuffled(any(isinstance(part, BatchNorm) for _, part in nets_in(net)))
            key, treatment = new_key(seed), for_training(augment, net, program, cost)
            feed = Feed(program, x, y, batch_size, batch_fn, treatment, key)
            feed.check_targets(cost)
            if feed.batch_size <= (1 if sync_batch_norm else ranks.size) and isinstance(
                batch_fn, Sampler
            ):
                refuse_lone_samples(program)
            run = Run(net, cost, metrics, optimizer, callbacks, feed, ranks, sync_batch_norm)
            run.history = {name: [] for name in ("loss", *metrics)}
            cleanup.enter_context(_keeping_preprocessing(run, augment))
            if validation is not None:
                run.held_out = _validation_feed(feed, net, cost, validation, augment)
                run.history |= {f"val_{name}": [] for name in run.history}
        cleanup.enter_context(ranks.aborting())
        if ranks.size > 1:
            _agree(run, _settings(run, augment) | {"epochs": epochs}, checkpoint)
        saved = None
        if checkpoint is not None:
            given = int(seed) if isinstance(seed, Integral) else None
            settings = _settings(run, augment) | {"seed": ranks.from_first(given)}
            run.keeper = Keeper(checkpoint, run, settings, epochs)
            cleanup.enter_context(run.keeper.signals)
            saved = run.keeper.find()
        hooks = [callback for callback in callbacks if isinstance(callback, Callback)]
        for hook in hooks:
            hook.start(net, run.history)
        if saved is None:
            require_learners(program_of(net))
            restart_ended_schedules(net, optimizer)
        if run.keeper is not None:
            run.keeper.take_up(saved)
        del saved  # as large as the net and its moments
        run.finish(epochs, display_every, progress)
        for hook in hooks:
            hook.finish(net, run.history)
    return run.history


def _settings(run: Run, augment: Any) -> Settings:
    """Besides the net and the seed, what the steps and the history depend on."""
    feed, held_out = run.feed, run.held_out
    return {
        "batch_size": feed.batch_size,
        "metrics": list(run.metrics),
        "sync_batch_norm": run.sync_batch_norm,
        **of_cost(run.cost),
        **flattened("optimizer", run.optimizer),
        **flattened("batch_fn", feed.batch_fn),
        **flattened("augment", augment),
        **flattened("preprocessing", preprocessing_of(run.net)),
        **of_data("x", feed.x),
        **of_data("y", feed.y),
        **of_data("validation", held_out and [held_out.x, held_out.y]),
    }


def _agree(run: Run, settings: Settings, checkpoint: Checkpoint | None) -> None:
    """Gives every rank the net and the seed of the first."""
    net, ranks = run.net, run.ranks
    settings |= of_net(net) | Options(net).settings() | {"checkpoints": checkpoint is not None}
    require_same_settings(ranks, settings)
    ranks.copy_state_from_first(net)
    copy_progress_from_first(ranks, net)
    run.feed.key = ranks.from_first(run.feed.key)


@contextmanager
def _keeping_preprocessing(run: Run, augment: Any) -> Iterator[None]:
    """The net has it from the start, for a `batch_fn` that calls `predict`. A run that takes no
    step leaves the net as it was."""
    if augment is None:
        yield
        return
    record = augment._preparation() if isinstance(augment, Augmenter) else None
    undo = record_preprocessing(run.net, record)
    try:
        yield
    finally:
        if not run.steps:
            undo()


def _as_callbacks(callbacks: Any) -> list[Any]:
    callbacks = unpacked(callbacks)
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


def evaluate(
    net: Any,
    cost: Any,
    x: Any,
    y: Any,
    metrics: Any = (),
    batch_size: int | None = 64,
    batch_fn: BatchFn | None = None,
    augment: Augment | None = None,
    comm: Any = None,
) -> dict[str, float]:
    """The mean "loss" (the cost plus the layers' `l2`) and each metric, in inference.

    The arguments are those of `train`. Images are prepared as `predict` prepares them. `batch_fn`,
    and an `augment` that is a function, get the same draws at every call. The ranks of `comm` take
    the batches in turn, and all return the figures of the whole set. The weights are rank 0's.
    """
    ranks = Ranks(comm)
    with ranks.failing_together():
        objective = Objective(net, cost, named_metrics(metrics))
        program, sampler = (
            objective.program,
            scoring_sampler(cost) if batch_fn is None else batch_fn,
        )
        feed = Feed(program, x, y, batch_size, sampler, for_inference(augment, net, program), 0)
    if ranks.size > 1:
        settings = {"batch_size": feed.batch_size, "metrics": list(objective.metrics)}
        settings |= of_cost(cost) | of_data("x", feed.x) | of_data("y", feed.y)
        require_same_settings(ranks, settings | of_net(net))
        objective = Objective(_as_on_first(net, ranks), cost, objective.metrics)
    with ranks.failing_together():
        score_dealt(objective, feed, ranks)
    return joint_means(objective, ranks)


def _as_on_first(net: Any, ranks: Ranks) -> Any:
    """The net itself if it has rank 0's state already; otherwise a copy that has."""
    with ranks.failing_together():
        own = checksum(None, arrays_of(net)) if hasattr(net, "state") else 0
    checksums = ranks.gather(own)
    if len(set(checksums)) > 1:
        net = net if own == checksums[0] else copy.deepcopy(net)
        ranks.copy_state_from_first(net)
    return net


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
