"""Keeps a run in its checkpoint: takes it up from there, and saves it in time."""

from __future__ import annotations

import os
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn import _checkpoint_file
from fastnn._architecture import check_same
from fastnn._checkpoint_file import Saved, packed
from fastnn._files import blaming
from fastnn._learnable import ended_schedules
from fastnn._settings import Settings, differences, flattened, is_builtin, longer_schedules, name_of
from fastnn._signals import HeldSignals, exit_for
from fastnn._snapshot import OWN_CODE, Options, prepared_progress, progress_of, set_streams, streams
from fastnn.checkpoints import Checkpoint
from fastnn.saving import arrays_of, restore

if TYPE_CHECKING:
    from fastnn._run import Run


class Keeper:
    """Rank 0 reads and writes the file. Every rank must make the same calls."""

    def __init__(self, checkpoint: Checkpoint, run: Run, settings: Settings, epochs: int) -> None:
        self.checkpoint, self.run, self.ranks, self.epochs = checkpoint, run, run.ranks, epochs
        self.path = os.path.abspath(os.path.expanduser(checkpoint.path))
        self.signals = HeldSignals(impatient=self.ranks.size == 1)
        self.stateful = [
            callback
            for callback in run.callbacks
            if hasattr(callback, "state") and hasattr(callback, "load_state")
        ]
        self.options = Options(run.net)
        known = [f if is_builtin(f) else name_of(f) for f in self.stateful]
        self.settings = settings | flattened("callbacks", known) | self.options.settings()
        self.opening: dict[str, Any] | None = None  # see `skipping`
        self.saved_at, self.saved_place = time.monotonic(), (0, 0)

    # Taking a run up.

    def find(self) -> Saved | None:
        """The checkpoint, if there is one. It is refused unless it is this run's."""
        with self.ranks.failing_together():
            found = self.read() if self.ranks.rank == 0 else None
        saved = self.ranks.from_first(found)
        if saved is not None:
            with self.ranks.failing_together(), blaming(self.path):
                self.lengthen_schedules(saved.training)
                self.check(saved)
                self.settings = saved.training["settings"]
                self.run.history.update(saved.training["history"])
        return saved

    def read(self) -> Saved | None:
        if os.path.exists(self.path):
            return _checkpoint_file.read(self.path)
        folder = os.path.dirname(os.path.realpath(self.path))
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # fail now, not after the first hour
        return None

    def lengthen_schedules(self, state: dict[str, Any]) -> None:
        """A schedule may have grown with `epochs`. The layers go on from the step that they had."""
        if self.epochs > state["epochs"]:
            for name, longer in longer_schedules(state["settings"], self.settings).items():
                for progress in state["progress"].values():
                    if progress["schedule"] == state["settings"][name]:
                        progress["schedule"] = longer
                state["settings"][name] = longer

    def check(self, saved: Saved) -> None:
        state, advice = saved.training, "To start afresh, delete it or give another path"
        try:
            check_same(self.run.net, saved.description)
        except ValueError as error:
            raise ValueError(f"it is another net's checkpoint: {error}. {advice}") from None
        # The net is either as the run found it or, in the same process, as the run left it.
        expected = dict(state["settings"])
        if self.options.changes(expected) == state["options"]:
            expected = {k: v for k, v in expected.items() if not k.startswith("net.")}
        if difference := next(differences(expected, self.settings, "it"), None):
            raise ValueError(f"it is another run's checkpoint: {difference}. {advice}")
        if (begun := state["epoch"] + (state["batch"] > 0)) > self.epochs:
            raise ValueError(f"it has reached epoch {begun}, but epochs={self.epochs}. {advice}")

    def take_up(self, saved: Saved | None) -> None:
        """After the callbacks have started."""
        with self.ranks.failing_together():
            if saved is None:
                packed(self.callback_states(), "callbacks", {})  # fail before the first step
                return
            run, state = self.run, saved.training
            with blaming(self.path):
                progress = prepared_progress(run.net, state["progress"])
                options = self.options.prepared(state["options"])
                restore(saved.description, saved.arrays, run.net)
                for layer, remembered in progress:
                    layer._progress = remembered
                self.options.apply(options)
                run.load_state(state)
                self.load_streams(state["streams"])
                self.opening, self.saved_place = state["opening"], (run.epoch, run.batch)
            for callback, own in zip(self.stateful, state["callbacks"], strict=True):
                callback.load_state(own)
            if self.epochs > state["epochs"] and (ended := ended_schedules(run.net, run.optimizer)):
                warnings.warn(
                    f"epochs was raised, but {ended[0].schedule} has ended and stays at its last "
                    "rate. Raise its steps together with epochs",
                    stacklevel=3,
                )

    def load_streams(self, by_rank: list[Any]) -> None:
        if self.ranks.rank < len(by_rank):  # a rank that is new keeps its own
            set_streams(by_rank[self.ranks.rank])

    @contextmanager
    def skipping(self) -> Iterator[None]:
        """Around the start of a user's `batch_fn`. A resumed run has it yield the batches already
        taken again, and meanwhile shows it the net and the streams that the epoch began with."""
        net = self.run.net
        now = {"arrays": deepcopy(arrays_of(net)), "streams": self.ranks.gather(streams())}
        if not self.run.batch or self.opening is None:
            self.opening = now
            yield
            return
        try:
            net.load_state(deepcopy(self.opening["arrays"]))
            self.load_streams(self.opening["streams"])
            yield
        finally:
            net.load_state(now["arrays"])
            self.load_streams(now["streams"])  # type: ignore[arg-type]

    # Saving it.

    def after_step(self) -> None:
        every = self.checkpoint.every_steps
        self.poll(every is not None and self.run.steps % every == 0)

    def after_epoch(self, last: bool) -> None:
        every = self.checkpoint.every_epochs
        self.poll(last or (every is not None and self.run.epoch % every == 0))

    def poll(self, due: bool = False) -> None:
        """Saves if any rank finds that it is time, and ends the process if any had a signal."""
        number, seconds = self.signals.number, self.checkpoint.every_seconds
        due = due or (seconds is not None and time.monotonic() - self.saved_at >= seconds)
        if self.ranks.size > 1:
            number, due = self.ranks.largest(np.array([number, due], np.int64)).tolist()
        if due or number:
            self.save()
        if number:
            if self.ranks.rank == 0:
                where = f"step {self.run.steps} is saved in {self.path}"
                print(f"stopped by {signal.Signals(number).name}; {where}", file=sys.stderr)
            raise exit_for(number)

    def save(self) -> None:
        run = self.run
        if self.saved_place != (run.epoch, run.batch):
            by_rank = self.ranks.gather(streams())
            with self.ranks.failing_together():
                if self.ranks.rank == 0:
                    _checkpoint_file.write(self.path, run.net, self.state(by_rank))
        self.saved_at, self.saved_place = time.monotonic(), (run.epoch, run.batch)

    def state(self, by_rank: list[Any]) -> dict[str, Any]:
        changes = self.options.changes(self.settings)
        if odd := [name for name, value in changes.items() if value == OWN_CODE]:
            raise ValueError(
                f"a checkpoint cannot hold your own code, which {odd[0]} was given during the run. "
                "Give it before the run, or change lr_scale instead"
            )
        return self.run.state() | {
            "epochs": self.epochs,
            "settings": self.settings,
            "options": changes,
            "progress": progress_of(self.run.net),
            "callbacks": self.callback_states(),
            "streams": by_rank,
            "opening": self.opening if self.run.batch else None,
        }

    def callback_states(self) -> list[Any]:
        return [callback.state() for callback in self.stateful]
