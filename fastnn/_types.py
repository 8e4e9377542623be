"""Type aliases."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float32]
Doubles: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.intp]
AnyArray: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Size: TypeAlias = "Shape | list[Size]"  # of one sample; a list is a group's
Data: TypeAlias = Any  # an array or a group of them: the net's size tells which
Grads: TypeAlias = dict[str, AnyArray]
Seed: TypeAlias = "int | np.random.Generator | None"
