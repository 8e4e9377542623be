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
    load_some,
    splat,
    store_some,
    vec,
)
from fastnn._kernels.vmath cimport exponential

cnp.import_array()

cdef enum:
    CHUNK = 2048  # floats in a work item, and in a float32 subtotal

cdef struct Row:
    const float* a
    const float* b
    float* out
    Py_ssize_t size
    float scale

ctypedef float (*RowFunction)(Row row) noexcept nogil  # writes row.out; may return a number too


@cython.final
cdef class Rows(Job):
    cdef RowFunction function
    cdef Row first
    cdef float* numbers
    cdef Py_ssize_t rows, rows_per_item

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Row row = self.first
        cdef Py_ssize_t i, start = item * self.rows_per_item
        for i in range(start, min(start + self.rows_per_item, self.rows)):
            row.a, row.b = self.first.a + i * row.size, self.first.b + i * row.size
            row.out = self.first.out + i * row.size
            self.numbers[i] = self.function(row)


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


cdef inline vec exponentiate(Row row, double* total) noexcept nogil:
    """out = exp(a - max(a)). Gives the maximum, and the sum of `out`."""
    cdef vec value, subtotal, top = splat(-INFINITY)
    cdef Py_ssize_t i, start
    for i from 0 <= i < row.size by LANES:
        value = load_some(row.a + i, row.size - i)
        top = at_least(top, choose(first_lanes(row.size - i), value, top))  # exp keeps a NaN
    top = lane_max(top)
    total[0] = 0
    for start from 0 <= start < row.size by CHUNK:
        subtotal = splat(0)
        for i from start <= i < min(start + CHUNK, row.size) by LANES:
            value = exponential(load_some(row.a + i, row.size - i) - top)
            value = choose(first_lanes(row.size - i), value, splat(0))
            store_some(row.out + i, value, row.size - i)
            subtotal = subtotal + value
        total[0] += first_lane(lane_sum(subtotal))
    return top


cdef inline void combine(
    Row row, const float* x, float x_scale, const float* y, float y_scale
) noexcept nogil:
    """out = x * x_scale + y * y_scale"""
    cdef Py_ssize_t i
    cdef vec value
    for i from 0 <= i < row.size by LANES:
        value = load_some(x + i, row.size - i) * splat(x_scale)
        if y:
            value = value + load_some(y + i, row.size - i) * splat(y_scale)
        store_some(row.out + i, value, row.size - i)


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


cdef float softmax_row(Row row) noexcept nogil:
    cdef double total
    exponentiate(row, &total)
    combine(row, row.out, 1 / total, NULL, 0)
    return 0


cdef float softmax_gradient_row(Row row) noexcept nogil:
    cdef double total
    exponentiate(row, &total)
    cdef float share = 1 / total, mean_err = dot(row.out, row.b, row.size) / total
    cdef Py_ssize_t i
    for i in range(row.size):
        row.out[i] = row.out[i] * share * (row.b[i] - mean_err)
    return 0


cdef float cross_entropy_row(Row row) noexcept nogil:
    cdef double total
    cdef vec target, top = exponentiate(row, &total), weight = splat(0), gap = splat(0)
    cdef vec shortfall
    cdef Py_ssize_t i
    for i from 0 <= i < row.size by LANES:
        target = load_some(row.b + i, row.size - i)
        shortfall = target * (top - load_some(row.a + i, row.size - i))
        weight = weight + target
        gap = gap + choose(less_equal(target, splat(0)), splat(0), shortfall)  # a logit may be -inf
    cdef float total_weight = first_lane(lane_sum(weight))
    combine(row, row.out, row.scale * total_weight / total, row.b, -row.scale)
    return first_lane(lane_sum(gap)) + total_weight * log1p(total - 1)


cdef inline double inverse_length(Row row) noexcept nogil:
    cdef double length = sqrt(dot(row.a, row.a, row.size))
    return 0 if length == 0 else 1 / length


cdef float normalize_row(Row row) noexcept nogil:
    cdef double scale = inverse_length(row)
    cdef Py_ssize_t i
    for i in range(row.size):
        row.out[i] = row.a[i] * scale
    return 0


cdef float normalize_gradient_row(Row row) noexcept nogil:
    cdef double scale = inverse_length(row)
    cdef double along = dot(row.a, row.b, row.size) * scale * scale
    cdef Py_ssize_t i
    for i in range(row.size):
        row.out[i] = (row.b[i] - row.a[i] * along) * scale
    return 0


def softmax(x not None):
    return map_rows(softmax_row, x, x)[0]


def softmax_gradient(x not None, err not None):
    return map_rows(softmax_gradient_row, x, err)[0]


def softmax_cross_entropy(logits not None, targets not None, float scale):
    """`scale` times the gradient by the logits, and each row's -sum(targets * log softmax)."""
    return map_rows(cross_entropy_row, logits, targets, scale)


def normalize(x not None):
    return map_rows(normalize_row, x, x)[0]


def normalize_gradient(x not None, err not None):
    return map_rows(normalize_gradient_row, x, err)[0]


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
