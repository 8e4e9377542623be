"""What a long run shows: a bar on a terminal, and a line for an epoch."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def with_bar(items: Iterable[T], total: int | None, title: str, done: int = 0) -> Iterable[T]:
    """The bar stays out of log files, which get only the lines."""
    from tqdm.auto import tqdm  # slow to import

    return tqdm(items, title, total, leave=False, unit="batch", disable=None, initial=done)


def show_epoch(title: str, figures: dict[str, float], seconds: float) -> None:
    values = "  ".join(f"{name} {value:.4g}" for name, value in figures.items())
    print(f"{title}  {values}  ({seconds:.1f} s)", flush=True)
