"""Distances from their definitions: of a pair, of a row and several, and with their gradients."""

cimport cython
from libc.math cimport NAN, fabs, isnan, sqrt

from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.parallel cimport Job
from fastnn._kernels.simd cimport (
    ceil_div,
    choose,
    less,
    load_some,
    square_root,
    zip_high,
    zip_low,
)

from fastnn._options import choice

cdef enum:
    CHUNK = 4096  # floats in a work item

METRICS = ("l1", "l2", "sqeuclidean", "cosine", "jaccard")


cdef Metric metric_named(name) except *:
    if type(name) is not str or name not in METRICS:
        choice("metric", name, METRICS)
    return <Metric><int>METRICS.index(name)


cdef inline Sums wide_sums_as(
    Metric metric, const float* a, const float* b, Py_ssize_t size
) noexcept nogil:
    """The inner loop's length is no constant, so the compiler makes vectors of it, not copies."""
    cdef double[DOUBLES] first, second, third
    cdef double x, y
    cdef Sums total = Sums(0, 0, 0)
    cdef Py_ssize_t j, width = min(size, DOUBLES), left = size
    for j in range(DOUBLES):
        first[j] = second[j] = third[j] = 0
    while left > 0:
        for j in range(min(left, width)):
            x, y = a[j], b[j]
            if metric == COSINE:
                first[j] += x * y
                second[j] += x * x
                third[j] += y * y
            elif metric == L2:
                first[j] += (x - y) * (x - y)
            else:
                first[j] += fabs(x - y)
                second[j] += max(x, y)
                third[j] = min(third[j], x, y)
        a, b, left = a + width, b + width, left - width
    for j in range(width):
        total = Sums(total.first + first[j], total.second + second[j], total.third + third[j])
    return total


cdef Sums wide_sums(Metric metric, const float* a, const float* b, Py_ssize_t size) noexcept nogil:
    if metric == COSINE:
        return wide_sums_as(COSINE, a, b, size)
    if metric == L2 or metric == SQUARED:
        return wide_sums_as(L2, a, b, size)
    return wide_sums_as(JACCARD, a, b, size)


cdef double measure(Metric metric, const float* a, const float* b, Py_ssize_t size) noexcept nogil:
    if metric == COSINE:  # with a constant metric, the loop has no choices to make
        return distance_from(COSINE, sums_of(COSINE, a, b, size), 0)
    if metric == JACCARD:
        return distance_from(JACCARD, sums_of(JACCARD, a, b, size), 0)
    if metric == L1:
        return sums_of(L1, a, b, size).first
    cdef double square = sums_of(L2, a, b, size).first
    return sqrt(square) if metric == L2 else square


cdef inline void halve(vec* rows, int half) noexcept nogil:
    cdef int i
    for i in range(half):
        rows[i] = zip_low(rows[i], rows[i + half]) + zip_high(rows[i], rows[i + half])


cdef inline vec lane_sums(vec* rows) noexcept nogil:
    """Lane i is the sum of the lanes of `rows[i]`, for LANES rows."""
    halve(rows, LANES // 2)
    halve(rows, LANES // 4)
    halve(rows, LANES // 8)
    halve(rows, LANES // 16)
    return rows[0]


cdef inline mask lanes_in_range(vec totals) noexcept nogil:
    return less(splat(1e-25), totals) & less(totals, splat(1e37))


cdef inline vec measure_lanes_as(
    Metric metric,
    const float* a,
    const float* b,
    const Py_ssize_t* rows,
    Py_ssize_t count,
    Py_ssize_t size,
) noexcept nogil:
    cdef vec totals[3][LANES]
    cdef vec sums[3]
    cdef Py_ssize_t n
    for n in range(count):
        sum_terms(metric, a, b + (rows[n] if rows else n) * size, size, sums)
        totals[0][n], totals[1][n], totals[2][n] = sums[0], sums[1], sums[2]
    for n in range(count, LANES):
        totals[0][n] = totals[1][n] = totals[2][n] = splat(1)
    cdef vec first = lane_sums(totals[0])
    if not has_three_sums(metric):
        return choose(lanes_in_range(first), first, splat(NAN))
    cdef vec second = lane_sums(totals[1]), third = lane_sums(totals[2])
    cdef mask sound = lanes_in_range(second)
    if metric == JACCARD:
        sound &= lanes_in_range(first) | less_equal(first, splat(0))
        return choose(sound & less_equal(splat(0), third), first / second, splat(NAN))
    first = at_most(splat(1) - first / (square_root(second) * square_root(third)), splat(2))
    return choose(sound & lanes_in_range(third), first, splat(NAN))


cdef vec measure_lanes(
    Metric metric,
    const float* a,
    const float* b,
    const Py_ssize_t* rows,
    Py_ssize_t count,
    Py_ssize_t size,
) noexcept nogil:
    """From `a` to `count` <= LANES rows of `b`: those listed, or for NULL the first. They share the
    sums across lanes, which cost short rows more than their terms do. All is float32, so a cosine
    has the absolute error of a 1, and a lane is NaN where that type's range will not do."""
    cdef float[LANES] distances
    cdef Py_ssize_t n
    if size > SUBTOTAL:
        for n in range(count):
            distances[n] = measure(metric, a, b + (rows[n] if rows else n) * size, size)
        return load_some(distances, count) + load_some(distances, count) * splat(0)  # inf to NaN
    if metric == COSINE:
        return measure_lanes_as(COSINE, a, b, rows, count, size)
    if metric == JACCARD:
        return measure_lanes_as(JACCARD, a, b, rows, count, size)
    if metric == L1:
        return measure_lanes_as(L1, a, b, rows, count, size)
    cdef vec squares = measure_lanes_as(L2, a, b, rows, count, size)
    return square_root(squares) if metric == L2 else squares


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
    cdef bint met_nan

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
                if isnan(self.out[i]):
                    self.met_nan = True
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
    cdef Pairs job = Pairs.__new__(Pairs)
    out = empty((len(a),))
    job.start(metric, a, b, offset, None, out, None)
    if job.met_nan:
        refuse_negatives(metric, a, "a")
        refuse_negatives(metric, b, "b")
    return out


def gradients(metric, a not None, b not None, err not None, double offset=0):
    """The gradients by `a` and by `b`, from the gradient by each distance."""
    a_err, b_err = empty(a.shape), empty(a.shape)
    Pairs().start(metric, a, b, offset, err, a_err, b_err)
    return [a_err, b_err]


def refuse_negatives(metric, array, name):
    """Jaccard's distance is defined for non-negative vectors only. Kernels give NaN for others."""
    if metric == "jaccard" and (array < 0).any():
        raise ValueError(
            f"the Jaccard distance takes values >= 0, but {name} holds {array[array < 0][0]:g}"
        )
