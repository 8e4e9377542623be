"""Gives each argument of a function values of every kind, one at a time."""

import inspect
import traceback

import numpy as np
import pytest

ODD_VALUES = [
    *(None, True, -1, 0, 1, 2, 7, 0.5, -0.0, 1e-320, 1e300, np.nan, np.inf, 1j, 2**70, 10**400),
    *("", "same", b"l2", (), (1,), (2, 1), (0, 0), (1, 2, 3), [[1, 0], [2]], ("a", "b"), {}, {1}),
    *(np.int8(2), np.float32(0.5), np.array(2), np.array([2, 1]), np.zeros((0, 4)), np.eye(2)),
    *(..., range(2), int, object()),
]


PASSED_ON = {"batch_fn", "callbacks", "metrics", "cmap"}  # to code whose errors are its own


def case(function, use=None, **arguments):
    """`arguments` are sound ones, and `use` exercises what the function returns."""
    return pytest.param(function, use, arguments, id=function.__qualname__)


def is_clear(error):
    """Whether fastnn raised it on purpose, and not Python or NumPy on its behalf."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, OSError):
        return error.filename is not None
    if not isinstance(error, (TypeError, ValueError)):
        return False
    if "expected str, bytes or os.PathLike" in str(error):  # Python's own words for a path
        return True
    return "fastnn" in frame.filename and (frame.line or "raise").startswith("raise")


def try_odd_values(function, use, arguments):
    def call(**changes):
        result = function(**arguments | changes)
        return use and use(result)

    call()
    parameters = inspect.signature(function).parameters.values()
    names = {*arguments, *(p.name for p in parameters if p.kind != p.VAR_KEYWORD)}
    unclear = []
    for name in sorted(names - PASSED_ON):
        for value in ODD_VALUES:
            try:
                call(**{name: value})
            except Exception as error:
                if not is_clear(error):
                    unclear.append(f"{name}={value!r:.20}: {error!r:.100}")
    assert not unclear, "\n".join(unclear)
