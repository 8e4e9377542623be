"""A run's figures, epoch by epoch."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastnn._arrays import as_numbers
from fastnn.plot._figure import PLAIN_TEXT, new_figure


def training_curves(history: Mapping[str, Sequence[float]]) -> Any:
    """A panel for the loss and for each metric that `train` returned, with validation beside it."""
    if not isinstance(history, Mapping):
        raise TypeError(f"history must be what train returned; got {type(history).__name__}")
    curves = {key: as_numbers(values, f"history[{key!r}]") for key, values in history.items()}
    if not curves or any(curve.ndim != 1 for curve in curves.values()):
        raise ValueError(f"history must hold lists of one value for each epoch; got {history!r}")
    names = list(dict.fromkeys(key.removeprefix("val_") for key in curves))
    figure = new_figure(4 * len(names), 3)
    for name, ax in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for key, label, color in ((name, "training", "C0"), (f"val_{name}", "validation", "C1")):
            if key in curves:
                ax.plot(range(1, len(curves[key]) + 1), curves[key], ".-", c=color, label=label)
        ax.set_xlabel("epoch")
        ax.set_ylabel(name, **PLAIN_TEXT)
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        ax.grid(alpha=0.3)
        ax.legend()
    return figure
