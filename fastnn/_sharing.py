"""A training batch that is split over ranks."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from fastnn._arrays import count, each, take
from fastnn._kernels.memory import empty
from fastnn._ranks import Ranks
from fastnn._types import Data, Grads


@dataclass(frozen=True)
class Share:
    """This rank's `rows`, one or more, of a batch of `total` samples that `ranks` hold in order."""

    ranks: Ranks
    rows: slice
    total: int
    sync_batch_norm: bool

    @property
    def samples(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def weight(self) -> float:
        return self.samples / self.total

    def whole(self, out: Data, y: Any) -> tuple[Data, Any]:
        """The outputs and the targets of the whole batch."""
        outputs, targets = zip(*self.ranks.gather((out, split_targets(y, count(out)))), strict=True)
        return _joined(outputs), None if y is None else _joined(targets)

    def means(self, own: dict[str, float]) -> dict[str, float]:
        """The whole batch's means, from those of each share."""
        terms = np.array(list(own.values())) * self.weight
        self.ranks.add_up(terms)
        return dict(zip(own, terms.tolist(), strict=True))

    def summed(self, grads: Grads) -> Grads:
        """The sums over the ranks. They travel in two buffers: of float32, and of float64."""
        sums = dict(grads)
        for dtype in (np.float32, np.float64):
            if names := [name for name in sorted(grads) if grads[name].dtype == dtype]:
                ends = list(accumulate(grads[name].size for name in names))
                buffer = empty((ends[-1],)) if dtype is np.float32 else np.empty(ends[-1])
                np.concatenate([grads[name].ravel() for name in names], out=buffer)
                self.ranks.add_up(buffer)
                for name, end in zip(names, ends, strict=True):
                    sums[name] = buffer[end - grads[name].size : end].reshape(grads[name].shape)
        return sums


def _joined(parts: tuple[Data, ...]) -> Data:
    return each(lambda *arrays: np.concatenate(arrays), *parts)


def split_targets(y: Any, samples: int, rows: Any = slice(None)) -> Any:
    """Some rows of targets that may come from a user's function: an array, a group, or None."""
    return None if y is None else take(_as_arrays(y, samples), rows)


def _as_arrays(y: Any, samples: int) -> Data:
    if isinstance(y, (list, tuple)) and _is_group(y, samples):
        return [_as_arrays(member, samples) for member in y]
    if (array := np.asarray(y)).shape[:1] != (samples,):
        raise ValueError(
            f"with comm=, a batch's targets must be an array or a group of arrays with a row for "
            f"each of its {samples} samples; got a {type(y).__name__} of shape {array.shape}"
        )
    return array


def _is_group(y: Any, samples: int) -> bool:
    """A list with an entry for each sample holds rows, unless those could be the members."""
    return len(y) != samples or all(
        isinstance(member, np.ndarray) and member.shape[:1] == (samples,) for member in y
    )
