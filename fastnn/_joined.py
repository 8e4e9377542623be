"""Several data sets as one."""

from typing import Any

import numpy as np

from fastnn._samples import LazySamples
from fastnn._types import AnyArray, Shape


class Joined(LazySamples):
    """Sets of one length, whose samples have one `size`, end to end. None is copied whole."""

    def __init__(self, size: Shape, *sets: Any) -> None:
        self.size, self.sets = size, sets

    @property
    def shape(self) -> Shape:
        return (sum(map(len, self.sets)), *self.size)

    def __getitem__(self, which: Any) -> AnyArray:
        wanted = np.arange(*which.indices(len(self))) if isinstance(which, slice) else which
        sources, rows = np.divmod(wanted, max(len(self.sets[0]), 1))
        out = np.empty((len(rows), *self.size), np.float32)
        for source in np.unique(sources):
            places = sources == source
            out[places] = self.sets[source][rows[places]].reshape(-1, *self.size)
        return out
