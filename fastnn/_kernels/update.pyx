"""Optimizer steps, each one pass over a weight array, and the sum of squares that guards them."""

cimport cython
cimport numpy as cnp
from libc.math cimport pow, sqrt

from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.parallel cimport Job
from fastnn._kernels.simd cimport (
    LANES,
    ceil_div,
    choose,
    first_lane,
    lane_sum,
    less,
    load,
    load_some,
    splat,
    square_root,
    store_some,
    vec,
)

cnp.import_array()

cdef enum:
    CHUNK = 4096  # floats in a work item

cdef struct Arrays:
    float* weight
    const float* grad
    float* first  # moments, or NULL
    float* second
    Py_ssize_t size


cdef Arrays arrays_of(cnp.ndarray weight, grad, first, second) except *:
    cdef Py_ssize_t size = cnp.PyArray_SIZE(weight)
    return Arrays(
        floats(weight, size), floats(grad, size), floats(first, size), floats(second, size), size
    )


@cython.final
cdef class Descent(Job):
    cdef Arrays arrays
    cdef float scale, decay, l1, rate, momentum
    cdef bint nesterov

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Arrays a = self.arrays
        cdef Py_ssize_t i, end = min((item + 1) * CHUNK, a.size)
        cdef vec scale = splat(self.scale), decay = splat(self.decay), l1 = splat(self.l1)
        cdef vec rate = splat(self.rate), momentum = splat(self.momentum), zero = splat(0)
        cdef vec weight, step, velocity
        cdef bint has_l1 = self.l1 != 0, nesterov = self.nesterov
        for i from item * CHUNK <= i < end by LANES:
            weight = load_some(a.weight + i, end - i)
            step = load_some(a.grad + i, end - i) * scale + weight * decay
            if has_l1:
                step = step + choose(less(zero, weight), l1, choose(less(weight, zero), -l1, zero))
            if a.first:
                velocity = load_some(a.first + i, end - i) * momentum + step
                store_some(a.first + i, velocity, end - i)
                step = step + momentum * velocity if nesterov else velocity
            store_some(a.weight + i, weight - rate * step, end - i)


def sgd(
    weight not None, grad not None, velocity, float scale, float decay, float l1, float rate,
    float momentum, bint nesterov,
):
    """A step along grad * scale + weight * decay + sign(weight) * l1."""
    cdef Descent job = Descent.__new__(Descent)
    job.arrays = arrays_of(weight, grad, velocity, None)
    job.scale, job.decay, job.l1, job.rate = scale, decay, l1, rate
    job.momentum, job.nesterov = momentum, nesterov
    job.run(ceil_div(job.arrays.size, CHUNK), job.arrays.size * 8.0 / LANES)


@cython.final
cdef class AdaptiveDescent(Job):
    cdef Arrays arrays
    cdef float scale, decay, shrink, rate, first_pull, second_pull, epsilon

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Arrays a = self.arrays
        cdef Py_ssize_t i, end = min((item + 1) * CHUNK, a.size)
        cdef vec scale = splat(self.scale), decay = splat(self.decay), shrink = splat(self.shrink)
        cdef vec first_pull = splat(self.first_pull), second_pull = splat(self.second_pull)
        cdef vec rate = splat(self.rate), epsilon = splat(self.epsilon)
        cdef vec weight, grad, first, second, step
        for i from item * CHUNK <= i < end by LANES:
            weight = load_some(a.weight + i, end - i)
            grad = load_some(a.grad + i, end - i) * scale + weight * decay
            first, second = load_some(a.first + i, end - i), load_some(a.second + i, end - i)
            first = first + (grad - first) * first_pull
            second = second + (grad * grad - second) * second_pull
            store_some(a.first + i, first, end - i)
            store_some(a.second + i, second, end - i)
            step = rate * first / (square_root(second) + epsilon) + weight * shrink
            store_some(a.weight + i, weight - step, end - i)


def adam(
    weight not None, grad not None, first not None, second not None, float scale, float decay,
    double weight_decay, double rate, double beta1, double beta2, double epsilon, double step,
):
    """Adam's step number `step` (from 1) on grad * scale + weight * decay, with decoupled decay."""
    cdef AdaptiveDescent job = AdaptiveDescent.__new__(AdaptiveDescent)
    cdef double correction = sqrt(1 - pow(beta2, step))
    job.arrays = arrays_of(weight, grad, first, second)
    job.scale, job.decay, job.shrink = scale, decay, rate * weight_decay
    job.first_pull, job.second_pull = 1 - beta1, 1 - beta2
    job.rate, job.epsilon = rate * correction / (1 - pow(beta1, step)), epsilon * correction
    job.run(ceil_div(job.arrays.size, CHUNK), job.arrays.size * 16.0 / LANES)


@cython.final
cdef class Squaring(Job):
    cdef const float* x
    cdef float* subtotals
    cdef Py_ssize_t size

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Py_ssize_t i, end = min((item + 1) * CHUNK, self.size)
        cdef Py_ssize_t whole = end - end % (4 * LANES)
        cdef vec sums[4]
        cdef vec value
        cdef int j
        for j in range(4):
            sums[j] = splat(0)
        for i from item * CHUNK <= i < whole by 4 * LANES:
            for j in range(4):
                value = load(self.x + i + j * LANES)
                sums[j] = sums[j] + value * value
        for i from whole <= i < end by LANES:
            value = load_some(self.x + i, end - i)
            sums[0] = sums[0] + value * value
        self.subtotals[item] = first_lane(lane_sum(sums[0] + sums[1] + sums[2] + sums[3]))


def sum_of_squares(arrays):
    """Over some float32 and float64 arrays. Infinite once a float32 element passes about 1e19."""
    cdef Squaring job = Squaring.__new__(Squaring)
    cdef cnp.ndarray array
    cdef Py_ssize_t i, items
    cdef double total = 0
    cdef const double* wide
    for array in arrays:
        job.size = cnp.PyArray_SIZE(array)
        if cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT64 and cnp.PyArray_ISCARRAY_RO(array):
            wide = <const double*>cnp.PyArray_DATA(array)
            for i in range(job.size):
                total += wide[i] * wide[i]
            continue
        items = ceil_div(job.size, CHUNK)
        subtotals = empty((items,))
        job.x, job.subtotals = floats(array, job.size), data_of(subtotals)
        job.run(items, job.size * 3.0 / LANES)
        for i in range(items):
            total += job.subtotals[i]
    return total
