"""Where a picture goes."""

from typing import Any

from fastnn._optional import optional

# Pass this wherever a user's text is drawn: matplotlib would read "$5 to $10" as a formula.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_figure(width: float, height: float) -> Any:
    """An empty figure of this many inches."""
    pyplot = optional("matplotlib.pyplot", "matplotlib", "fastnn.plot")
    return pyplot.figure(figsize=(width, height), layout="constrained")


def axes_for(ax: Any, width: float, height: float) -> Any:
    """The caller's axes, or those of a new figure. Check the input first: pyplot keeps figures."""
    if ax is None:
        return new_figure(width, height).add_subplot()
    if not isinstance(ax, optional("matplotlib.axes", "matplotlib", "fastnn.plot").Axes):
        raise TypeError(f"ax must be one matplotlib Axes; got {type(ax).__name__}")
    return ax
