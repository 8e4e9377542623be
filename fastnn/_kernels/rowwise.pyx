"""Functions of each row (the last axis): softmax, its cross-entropy, and scaling to unit length."""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, log1p, sqrt
from libc.stdint cimport int64_t

from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.parallel cimport Job
from fastnn._kernels.simd cimport (
    LANES,
    at_least,
    ceil_div,
    choose,
    first_lane,
    first_lanes,
    lane_max,
    lane_sum,
    less_equal,
    load,
    load_some,
    prefetch,
    splat,
    store,
    store_some,
    vec,
)
from fastnn._kernels.vmath cimport exponential

cnp.import_array()

cdef enum:
    CHUNK = 2048  # floats in a work item, and in a float32 subtotal
    BLOCK = 16  # most rows that take each step together, so that their latencies overlap

cdef struct Row:
    const float* a
    const float* b
    float* out
    Py_ssize_t size
    float scale

cdef struct Powers:
    # Of exp(a - top). The last vector stays here, since a partial store is slow to read back.
    vec top, end
    Py_ssize_t last  # where `end` starts
    double total, along  # the sum, and the dot product with b

cdef enum Form:  # of a result, from a power p and two numbers of its row
    SCALED  # p * scale
    TIMES_CENTRED  # p * scale * (b - other)
    MINUS_SCALED  # p * scale - b * other

# For a block of rows from `first`: writes their `out`, and may write a number for each.
ctypedef void (*RowFunction)(Row first, Py_ssize_t rows, float* numbers) noexcept nogil


cdef inline Row row_at(Row first, Py_ssize_t i) noexcept nogil:
    cdef Py_ssize_t at = i * first.size
    return Row(first.a + at, first.b + at, first.out + at, first.size, first.scale)


@cython.final
cdef class Rows(Job):
    cdef RowFunction function
    cdef Row first
    cdef float* numbers
    cdef Py_ssize_t rows, rows_per_item

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Py_ssize_t i, end = min((item + 1) * self.rows_per_item, self.rows)
        for i from item * self.rows_per_item <= i < end by BLOCK:
            self.function(row_at(self.first, i), min(end - i, BLOCK), self.numbers + i)


cdef tuple map_rows(RowFunction function, a, b, float scale=1):
    cdef Rows job = Rows.__new__(Rows)
    cdef tuple shape = a.shape
    out, numbers = empty(shape), empty(shape[:len(shape) - 1])
    cdef Py_ssize_t size = cnp.PyArray_SIZE(out), width = shape[len(shape) - 1]
    job.function, job.numbers, job.rows = function, data_of(numbers), cnp.PyArray_SIZE(numbers)
    job.first = Row(floats(a, size), floats(b, size), data_of(out), width, scale)
    job.rows_per_item = ceil_div(CHUNK, max(width, LANES))
    job.run(ceil_div(job.rows, job.rows_per_item), job.rows * (80.0 + width))
    return out, numbers


cdef inline void find_top(Row row, Powers* powers) noexcept nogil:
    cdef Py_ssize_t i, last = (row.size - 1) // LANES * LANES, left = row.size - last
    cdef vec end = choose(first_lanes(left), load_some(row.a + last, left), splat(-INFINITY))
    cdef vec top = end, other_top = end
    for i from 0 <= i < last by LANES:  # two maxima take turns; exp keeps a NaN that they drop
        top, other_top = other_top, at_least(top, load(row.a + i))
        prefetch(row.out + i)
    powers.top, powers.end, powers.last = lane_max(at_least(top, other_top)), end, last


cdef inline void exponentiate_row(Row row, Powers* powers, bint with_b) noexcept nogil:
    cdef Py_ssize_t i, start, last = powers.last
    cdef vec value, top = powers.top, total = exponential(powers.end - top)
    cdef vec along = total * load_some(row.b + last, row.size - last)
    powers.end, powers.total, powers.along = total, 0, 0
    for start from 0 <= start <= last by CHUNK:
        for i from start <= i < min(start + CHUNK, last) by LANES:
            value = exponential(load(row.a + i) - top)
            store(row.out + i, value)
            total = total + value
            prefetch(row.a + i + CHUNK)
            if with_b:
                along = along + value * load(row.b + i)
                prefetch(row.b + i + CHUNK)
        powers.total += first_lane(lane_sum(total))
        if with_b:
            powers.along += first_lane(lane_sum(along))
        total = along = splat(0)


cdef inline void exponentiate(
    Row first, Py_ssize_t rows, Powers* powers, bint with_b
) noexcept nogil:
    """Writes exp(a - max(a)) to each row's `out`, but for its last vector."""
    cdef Py_ssize_t i
    for i in range(rows):
        find_top(row_at(first, i), powers + i)
    for i in range(rows):
        exponentiate_row(row_at(first, i), powers + i, with_b)


cdef inline vec combined(Form form, vec power, vec b, vec scale, vec other) noexcept nogil:
    if form == SCALED:
        return power * scale
    return power * scale * (b - other) if form == TIMES_CENTRED else power * scale - b * other


cdef inline void finish(
    Row row, Powers powers, Form form, float scale, float other
) noexcept nogil:
    cdef Py_ssize_t i, left = row.size - powers.last
    cdef vec b, first = splat(scale), second = splat(other)
    for i from 0 <= i < powers.last by LANES:
        store(row.out + i, combined(form, load(row.out + i), load(row.b + i), first, second))
    b = load_some(row.b + powers.last, left)
    store_some(row.out + powers.last, combined(form, powers.end, b, first, second), left)


cdef inline double dot(const float* x, const float* y, Py_ssize_t size) noexcept nogil:
    """In float64, where no float32's square overflows or vanishes."""
    cdef double[LANES] sums
    cdef Py_ssize_t i, j, whole = size - size % LANES
    cdef double total = 0
    for j in range(LANES):
        sums[j] = 0
    for i from 0 <= i < whole by LANES:
        for j in range(LANES):
            sums[j] += <double>x[i + j] * y[i + j]
    for i in range(whole, size):
        total += <double>x[i] * y[i]
    for j in range(LANES):
        total += sums[j]
    return total


cdef void softmax_rows(Row first, Py_ssize_t rows, float* numbers) noexcept nogil:
    cdef Powers[BLOCK] powers
    cdef Py_ssize_t i
    exponentiate(first, rows, powers, False)
    for i in range(rows):
        finish(row_at(first, i), powers[i], SCALED, 1 / powers[i].total, 0)


cdef void softmax_gradient_rows(Row first, Py_ssize_t rows, float* numbers) noexcept nogil:
    cdef Powers[BLOCK] powers
    cdef Py_ssize_t i
    cdef double share
    exponentiate(first, rows, powers, True)
    for i in range(rows):
        share = 1 / powers[i].total
        finish(row_at(first, i), powers[i], TIMES_CENTRED, share, powers[i].along * share)


cdef void cross_entropy_rows(Row first, Py_ssize_t rows, float* numbers) noexcept nogil:
    cdef Powers[BLOCK] powers
    cdef Py_ssize_t i
    exponentiate(first, rows, powers, False)
    for i in range(rows):
        numbers[i] = cross_entropy(row_at(first, i), powers[i])


cdef inline float cross_entropy(Row row, Powers powers) noexcept nogil:
    cdef vec target, weight = splat(0), gap = splat(0)
    cdef vec shortfall
    cdef Py_ssize_t i
    for i from 0 <= i < row.size by LANES:
        target = load_some(row.b + i, row.size - i)
        shortfall = target * (powers.top - load_some(row.a + i, row.size - i))
        weight = weight + target
        gap = gap + choose(less_equal(target, splat(0)), splat(0), shortfall)  # a logit may be -inf
    cdef float total_weight = first_lane(lane_sum(weight))
    finish(row, powers, MINUS_SCALED, row.scale * total_weight / powers.total, row.scale)
    return first_lane(lane_sum(gap)) + total_weight * log1p(powers.total - 1)


cdef inline double inverse_length(Row row) noexcept nogil:
    cdef double length = sqrt(dot(row.a, row.a, row.size))
    return 0 if length == 0 else 1 / length


cdef void normalize_rows(Row first, Py_ssize_t rows, float* numbers) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef double scale
    cdef Row row
    for i in range(rows):
        row = row_at(first, i)
        scale = inverse_length(row)
        for j in range(row.size):
            row.out[j] = row.a[j] * scale


cdef void normalize_gradient_rows(Row first, Py_ssize_t rows, float* numbers) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef double scale, along
    cdef Row row
    for i in range(rows):
        row = row_at(first, i)
        scale = inverse_length(row)
        along = dot(row.a, row.b, row.size) * scale * scale
        for j in range(row.size):
            row.out[j] = (row.b[j] - row.a[j] * along) * scale


def softmax(x not None):
    return map_rows(softmax_rows, x, x)[0]


def softmax_gradient(x not None, err not None):
    return map_rows(softmax_gradient_rows, x, err)[0]


def softmax_cross_entropy(logits not None, targets not None, float scale):
    """`scale` times the gradient by the logits, and each row's -sum(targets * log softmax)."""
    return map_rows(cross_entropy_rows, logits, targets, scale)


def normalize(x not None):
    return map_rows(normalize_rows, x, x)[0]


def normalize_gradient(x not None, err not None):
    return map_rows(normalize_gradient_rows, x, err)[0]


def one_hot(labels, Py_ssize_t classes):
    """A row for each whole-number label. Raises ValueError for one that is out of range."""
    cdef cnp.ndarray numbers = cnp.PyArray_FROM_OTF(
        labels, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST
    )
    cdef const int64_t* label = <const int64_t*>cnp.PyArray_DATA(numbers)
    cdef Py_ssize_t i
    rows = empty((<object>numbers).shape + (classes,))
    cnp.PyArray_FILLWBYTE(rows, 0)
    for i in range(cnp.PyArray_SIZE(numbers)):
        if not 0 <= label[i] < classes:
            raise ValueError(
                f"y holds the label {label[i]}, but the output has {classes} classes, "
                f"numbered 0 to {classes - 1}"
            )
        data_of(rows)[i * classes + label[i]] = 1
    return rows
