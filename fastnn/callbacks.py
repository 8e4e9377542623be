"""What `train` calls after each epoch."""

import copy
import math
from typing import Any

from fastnn._options import choice, flag, non_negative, whole
from fastnn._program import require_state
from fastnn._types import AnyArray

History = dict[str, list[float]]


class Callback:
    """A callback with a start and an end. A plain function `f(net, history)` serves as one too.

    One that remembers something between epochs can have it kept in a checkpoint: define `state()`,
    which returns a dict of arrays, numbers and strings, and `load_state(state)`.
    """

    def start(self, net: Any, history: History) -> None:
        """Before the first step. `history` has all its keys already."""

    def __call__(self, net: Any, history: History) -> bool | None:
        """After each epoch. Returning True stops the training."""
        return None

    def finish(self, net: Any, history: History) -> None:
        """After the last epoch."""


class EarlyStopping(Callback):
    """Stops once `monitor` has not improved by more than `min_delta` for `patience` epochs.

    With `restore_best`, training ends on the state of the best epoch. `mode` tells whether "min" or
    "max" is best; by default a loss should fall and any other figure should rise.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        min_delta: float = 0.0,
        restore_best: bool = True,
        mode: str | None = None,
    ) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f"monitor must be a key of the history, a string; got {monitor!r}")
        if mode is None:
            mode = "min" if monitor.endswith("loss") else "max"
        self.monitor, self.mode = monitor, choice("mode", mode, ("min", "max"))
        self.patience = whole("patience", patience)
        self.min_delta = non_negative("min_delta", min_delta)
        self.restore_best = flag("restore_best", restore_best)
        self._best_state: dict[str, AnyArray] = {}

    def start(self, net: Any, history: History) -> None:
        if self.monitor.startswith("val_") and "val_loss" not in history:
            raise ValueError(
                f"monitor is {self.monitor!r}, but there is no validation set: pass "
                "validation=(x, y) to train, or monitor='loss'"
            )
        choice("monitor", self.monitor, history)
        if self.restore_best:
            require_state(net, "EarlyStopping(restore_best=True)")
        self._best_state = {}

    def __call__(self, net: Any, history: History) -> bool:
        best, waited = math.inf, 0
        for value in history[self.monitor]:
            score = value if self.mode == "min" else -value
            best, waited = (score, 0) if score < best - self.min_delta else (best, waited + 1)
        if self.restore_best and not waited:
            self._best_state = copy.deepcopy(net.state())
        return waited >= self.patience

    def finish(self, net: Any, history: History) -> None:
        if self._best_state:
            net.load_state(self._best_state)

    def state(self) -> dict[str, AnyArray]:
        """For a checkpoint: the net's state at the best epoch so far."""
        return self._best_state

    def load_state(self, state: dict[str, AnyArray]) -> None:
        """Takes what `state` gave."""
        self._best_state = state
