"""Distances between vectors, and exact nearest neighbours.

The metrics are "l1", "l2", "sqeuclidean", "cosine" (1 - cos) and "jaccard" (1 - sum(min) /
sum(max), for values >= 0). Under the last two, a zero vector is at 0 from another and at 1 from all
else. Vectors are rows. Arrays of any real dtype are read as float32, a part at a time.
"""

import numpy as np

cimport numpy as cnp

from fastnn._kernels.measure cimport metric_named
from fastnn._kernels.memory cimport empty

from fastnn._arrays import as_floats, as_numbers
from fastnn._kernels.compare import Table
from fastnn._kernels.measure import distances, refuse_negatives
from fastnn._kernels.points import PointSearch, PointTable, suits_search, suits_table
from fastnn._kernels.search import ProductSearch
from fastnn._options import whole

cnp.import_array()

__all__ = ["knn", "paired", "pairwise"]

PART_FLOATS = 1 << 23  # read at a time: bounds the copies, and the wait for an interrupt
LEFT_ROWS, RIGHT_ROWS = 1 << 13, 1 << 18  # most rows in a part
MOST_ROWS = 1 << 32  # in a database


def pairwise(a, b=None, metric="l2"):
    """The distance from each row of `a` to each row of `b` (by default, of `a`): (len(a), len(b)).

    A single vector in place of either matrix leaves its axis out.
    """
    metric_named(metric)
    a, b, shape = _as_matrices(a, "a", a if b is None else b, "b")
    out = empty((len(a), len(b)))
    table = (PointTable if suits_table(metric, a, b) else Table)(metric, a, b)
    for rows, left in _parts(a, "a", LEFT_ROWS):
        for columns, right in _parts(b, "b"):
            table.fill(left, right, out[rows, columns])
            if table.met_bad_value:
                refuse_negatives(metric, left, "a")
                refuse_negatives(metric, right, "b")
    return out if shape[0] and shape[1] else out.reshape(shape[0] + shape[1])[()]


def paired(a, b, metric="l2"):
    """The distance from each row of `a` to the same row of `b`; for two vectors, one number."""
    metric_named(metric)
    a, b, shape = _as_matrices(a, "a", b, "b")
    if shape[0] != shape[1]:
        a_shape, b_shape = [rows + a.shape[1:] for rows in shape]
        raise ValueError(f"a and b must have one shape; got {a_shape} and {b_shape}")
    out = empty((len(a),))
    for (rows, left), (_, right) in zip(_parts(a, "a"), _parts(b, "b")):
        out[rows] = distances(metric, left, right)
    return out if shape[0] else out[0]


def knn(queries, database, k, metric="l2"):
    """Each query's `k` nearest rows of `database`, as `(distances, indices)`, nearest first.

    Both are (len(queries), k), or (k,) for a single vector. The search is exact: the distances are
    those of `paired`, and the lower index wins a tie. `database` may be a memmap.
    """
    metric_named(metric)
    queries, database, shape = _as_matrices(queries, "queries", database, "database")
    if not shape[1]:
        raise ValueError(f"database must have shape (N, length); got {database.shape[1:]}")
    k = whole("k", k)
    if k > len(database):
        raise ValueError(f"k must be at most the database's {len(database)} rows; got {k}")
    if len(database) > MOST_ROWS:
        raise ValueError(f"database may have at most {MOST_ROWS:,} rows; got {len(database):,}")
    nearest = empty((len(queries), k))
    indices = np.empty((len(queries), k), np.intp)
    kind = PointSearch if suits_search(metric, queries, k) else ProductSearch
    search = kind(metric, queries, database)
    scouts, reach = search.scouts(database, k, PART_FLOATS), None
    for rows, asked in _parts(queries, "queries", min(LEFT_ROWS, PART_FLOATS // k)):
        if scouts is not None:
            search.start(asked, k, len(scouts))
            search.scan(scouts, 0)
            search.finish(nearest[rows], indices[rows])
            reach = nearest[rows, k - 1].copy()
        search.start(asked, k, len(database), reach)
        for columns, part in _parts(database, "database"):
            search.scan(part, columns.start)
            if search.met_bad_value:
                _refuse_bad_values(metric, asked, "queries", rows.start)
                _refuse_bad_values(metric, part, "database", columns.start)
        search.finish(nearest[rows], indices[rows])
        if search.met_bad_value:
            raise ValueError("the distances are too large for float32: scale the vectors down")
    return (nearest, indices) if shape[0] else (nearest[0], indices[0])


cdef bint _is_ready(x):
    """Whether kernels take it as it is. Asking in Python would cost more than a small problem."""
    return (
        type(x) is cnp.ndarray
        and cnp.PyArray_TYPE(x) == cnp.NPY_FLOAT32
        and cnp.PyArray_ISCARRAY_RO(x)
    )


cdef tuple _as_matrices(a, a_name, b, b_name):
    """Both as matrices, unread, and the axes that each gives a result: none for a single vector."""
    a = a if _is_ready(a) else as_numbers(a, a_name)
    b = b if _is_ready(b) else as_numbers(b, b_name)
    for array, name in ((a, a_name), (b, b_name)):
        if array.ndim not in (1, 2) or not array.shape[array.ndim - 1]:
            hint = f". Flatten it with {name}.reshape(len({name}), -1)" if array.ndim > 2 else ""
            raise ValueError(
                f"{name} must have shape (N, length) or (length,), with a length of at least 1; "
                f"got {array.shape}{hint}"
            )
    shape = a.shape[: a.ndim - 1], b.shape[: b.ndim - 1]
    a, b = a if shape[0] else a[None], b if shape[1] else b[None]
    if a.shape[1] != b.shape[1]:
        hint = ""
        if len(a) == len(b) > 1:
            hint = f". Vectors lie along the first axis: pass {a_name}.T and {b_name}.T if need be"
        raise ValueError(
            f"the vectors of {a_name} and {b_name} must have one length; "
            f"got {a.shape[1]} and {b.shape[1]}{hint}"
        )
    return a, b, shape


def _parts(cnp.ndarray matrix, name, Py_ssize_t most_rows=RIGHT_ROWS):
    """Slices of the rows, each with its values in the form that kernels take."""
    cdef Py_ssize_t step = max(min(<Py_ssize_t>PART_FLOATS // matrix.shape[1], most_rows), 1)
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        part = matrix if len(matrix) <= step else matrix[rows]
        yield rows, part if _is_ready(part) else as_floats(part, name)


def _refuse_bad_values(metric, part, name, first):
    refuse_negatives(metric, part, name)
    for row, column in np.argwhere(~np.isfinite(part))[:1]:
        raise ValueError(
            f"{name} must be finite to be searched, but row {first + row} holds {part[row, column]}"
        )
