"""Distances between matching rows of two matrices, and their gradients."""

cimport cython
from libc.math cimport fabs, sqrt

from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.parallel cimport Job
from fastnn._kernels.simd cimport ceil_div

from fastnn._options import choice

cdef enum:
    CHUNK = 4096  # floats in a work item

METRICS = ("l1", "l2", "sqeuclidean", "cosine", "jaccard")


cdef Metric metric_named(name) except *:
    return <Metric><int>METRICS.index(choice("metric", name, METRICS))


cdef inline void add_wide_terms(
    Metric metric, double a, double b, double* sums
) noexcept nogil:
    if metric == COSINE:
        sums[0] += a * b
        sums[DOUBLES] += a * a
        sums[2 * DOUBLES] += b * b
    elif metric == L2 or metric == SQUARED:
        sums[0] += (a - b) * (a - b)
    else:
        sums[0] += fabs(a - b)
        sums[DOUBLES] += a if a > b else b


cdef inline Sums wide_sums_as(
    Metric metric, const float* a, const float* b, Py_ssize_t size
) noexcept nogil:
    cdef double[3 * DOUBLES] sums
    cdef Sums total = Sums(0, 0, 0)
    cdef Py_ssize_t i, j, whole = size - size % DOUBLES
    for j in range(3 * DOUBLES):
        sums[j] = 0
    for i from 0 <= i < whole by DOUBLES:
        for j in range(DOUBLES):
            add_wide_terms(metric, a[i + j], b[i + j], &sums[j])
    for j in range(size - whole):
        add_wide_terms(metric, a[whole + j], b[whole + j], &sums[j])
    for j in range(DOUBLES):
        total.first += sums[j]
        total.second += sums[DOUBLES + j]
        total.third += sums[2 * DOUBLES + j]
    return total


cdef Sums wide_sums(Metric metric, const float* a, const float* b, Py_ssize_t size) noexcept nogil:
    if metric == COSINE:
        return wide_sums_as(COSINE, a, b, size)
    if metric == L2 or metric == SQUARED:
        return wide_sums_as(L2, a, b, size)
    return wide_sums_as(JACCARD, a, b, size)


cdef inline void write_slopes(
    const float* a, const float* b, float* out, Py_ssize_t size, float below, float above
) noexcept nogil:
    """One slope where a < b, another where a > b, and their mean at a tie."""
    cdef float tie = (below + above) / 2
    cdef Py_ssize_t i
    for i in range(size):
        out[i] = below if a[i] < b[i] else above if a[i] > b[i] else tie + (a[i] - b[i])  # or NaN


cdef void write_gradient(
    Metric metric,
    const float* a,
    const float* b,
    Py_ssize_t size,
    Sums sums,
    double offset,
    double err,
    float* out,
) noexcept nogil:
    """`err` times the distance's derivative by `a`."""
    cdef double scale, along = 1, most = sums.second + offset
    cdef Py_ssize_t i
    if metric == L1:
        write_slopes(a, b, out, size, -err, err)
    elif metric == JACCARD:
        scale = 0 if most == 0 or sums.first == 0 else err / most
        write_slopes(a, b, out, size, -scale, scale * (1 - distance_from(metric, sums, offset)))
    else:
        if metric == SQUARED:
            scale = 2 * err
        elif metric == L2:
            scale = 0 if sums.first == 0 else err / sqrt(sums.first)
        elif sums.second == 0 or sums.third == 0:
            scale = 0
        else:
            scale, along = err / sqrt(sums.second * sums.third), sums.first / sums.second
        for i in range(size):
            out[i] = (a[i] * along - b[i]) * scale


@cython.final
cdef class Pairs(Job):
    """Writes each pair's distance, or with `err`, its gradients."""

    cdef Metric metric
    cdef const float* a
    cdef const float* b
    cdef const float* err
    cdef float* out
    cdef float* b_err
    cdef Py_ssize_t rows, size, rows_per_item
    cdef double offset

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Py_ssize_t i, at, size = self.size, start = item * self.rows_per_item
        cdef const float* a
        cdef const float* b
        cdef Sums sums
        for i in range(start, min(start + self.rows_per_item, self.rows)):
            at = i * size
            a, b = self.a + at, self.b + at
            sums = sums_of(self.metric, a, b, size)
            if not self.err:
                self.out[i] = distance_from(self.metric, sums, self.offset)
                continue
            write_gradient(self.metric, a, b, size, sums, self.offset, self.err[i], self.out + at)
            if self.metric == COSINE:
                sums.second, sums.third = sums.third, sums.second
            write_gradient(self.metric, b, a, size, sums, self.offset, self.err[i], self.b_err + at)

    cdef int start(self, metric, a, b, double offset, err, out, b_err) except -1:
        self.metric, self.offset, self.rows = metric_named(metric), offset, len(a)
        if not self.rows:
            return 0
        self.size = a.size // self.rows
        self.a, self.b = floats(a, a.size), floats(b, a.size)
        self.err, self.out, self.b_err = floats(err, self.rows), data_of(out), floats(b_err, a.size)
        self.rows_per_item = ceil_div(CHUNK, self.size + 16)
        return self.run(ceil_div(self.rows, self.rows_per_item), self.rows * (30 + self.size / 4.0))


def distances(metric, a not None, b not None, double offset=0):
    """One distance for each sample of `a` and `b`, which have one shape."""
    out = empty((len(a),))
    Pairs().start(metric, a, b, offset, None, out, None)
    return out


def gradients(metric, a not None, b not None, err not None, double offset=0):
    """The gradients by `a` and by `b`, from the gradient by each distance."""
    a_err, b_err = empty(a.shape), empty(a.shape)
    Pairs().start(metric, a, b, offset, err, a_err, b_err)
    return [a_err, b_err]


def refuse_negatives(metric, array, name):
    """Jaccard's distance is defined for non-negative vectors only."""
    if metric == "jaccard" and array.size and not array.min() >= 0 and (array < 0).any():
        raise ValueError(
            f"the Jaccard distance takes values >= 0, but {name} holds {array[array < 0][0]:g}"
        )
