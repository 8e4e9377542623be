"""FASTNN_GUARD_MEMORY, on which the sanitizer build relies."""

import pytest
from processes import python

WRITE = """
import numpy as np
from fastnn._kernels.memory import empty
x = empty((5,))
assert np.isnan(x).all()
np.lib.stride_tricks.as_strided(x, (21,))[{}] = 1
del x
"""


def test_arrays_start_as_nan_and_may_be_written():
    python("-c", WRITE.format(4), FASTNN_GUARD_MEMORY="1")


@pytest.mark.parametrize("index", [5, 20])
def test_a_write_to_the_line_after_an_array_aborts(index):
    error = python("-c", WRITE.format(index), succeeds=False, FASTNN_GUARD_MEMORY="1")
    assert "wrote past the end of an array" in error
