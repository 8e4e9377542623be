"""Optimizer steps, each one pass over a weight array, and the sum of squares that guards them.

Most arrays are too small to share between threads, so all of a net's are run as one job.
"""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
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


cdef class Sweep(Job):
    """Work on one weight array, a chunk to an item, that `run_together` is to do."""

    cdef Arrays arrays
    cdef tuple owners  # of the arrays' memory
    cdef Py_ssize_t first_item

    cdef take(self, cnp.ndarray weight, grad, first, second):
        cdef Py_ssize_t size = cnp.PyArray_SIZE(weight)
        self.owners = weight, grad, first, second
        self.arrays = Arrays(
            floats(weight, size), floats(grad, size), floats(first, size), floats(second, size),
            size,
        )


@cython.final
cdef class Together(Job):
    cdef PyObject** sweeps
    cdef Py_ssize_t count

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Py_ssize_t middle, low = 0, high = self.count
        while high - low > 1:
            middle = (low + high) // 2
            if (<Sweep>self.sweeps[middle]).first_item <= item:
                low = middle
            else:
                high = middle
        (<Sweep>self.sweeps[low]).work(item - (<Sweep>self.sweeps[low]).first_item, scratch)


cpdef run_together(sweeps, double cycles_per_vector=12):
    cdef Together job = Together.__new__(Together)
    cdef tuple held = tuple(sweeps)
    cdef Sweep sweep
    cdef Py_ssize_t items = 0, size = 0
    for sweep in held:
        sweep.first_item = items
        items += ceil_div(sweep.arrays.size, CHUNK)
        size += sweep.arrays.size
    job.sweeps, job.count = PySequence_Fast_ITEMS(held), len(held)
    job.run(items, size * cycles_per_vector / LANES)


@cython.final
cdef class Descent(Sweep):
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
    job.take(weight, grad, velocity, None)
    job.scale, job.decay, job.l1, job.rate = scale, decay, l1, rate
    job.momentum, job.nesterov = momentum, nesterov
    return job


@cython.final
cdef class AdaptiveDescent(Sweep):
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
    job.take(weight, grad, first, second)
    job.scale, job.decay, job.shrink = scale, decay, rate * weight_decay
    job.first_pull, job.second_pull = 1 - beta1, 1 - beta2
    job.rate, job.epsilon = rate * correction / (1 - pow(beta1, step)), epsilon * correction
    return job


@cython.final
cdef class Squaring(Sweep):
    cdef float* subtotals  # of all the sweeps that run together

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Py_ssize_t i, end = min((item + 1) * CHUNK, self.arrays.size)
        cdef Py_ssize_t whole = end - end % (4 * LANES)
        cdef vec sums[4]
        cdef vec value
        cdef int j
        for j in range(4):
            sums[j] = splat(0)
        for i from item * CHUNK <= i < whole by 4 * LANES:
            for j in range(4):
                value = load(self.arrays.weight + i + j * LANES)
                sums[j] = sums[j] + value * value
        for i from whole <= i < end by LANES:
            value = load_some(self.arrays.weight + i, end - i)
            sums[0] = sums[0] + value * value
        value = sums[0] + sums[1] + sums[2] + sums[3]
        self.subtotals[self.first_item + item] = first_lane(lane_sum(value))


def sum_of_squares(arrays):
    """Over some float32 and float64 arrays. Infinite once a float32 element passes about 1e19."""
    cdef Squaring job
    cdef cnp.ndarray array
    cdef Py_ssize_t i, items = 0
    cdef double total = 0
    cdef const double* wide
    cdef list jobs = []
    for array in arrays:
        if cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT64 and cnp.PyArray_ISCARRAY_RO(array):
            wide = <const double*>cnp.PyArray_DATA(array)
            for i in range(cnp.PyArray_SIZE(array)):
                total += wide[i] * wide[i]
        else:
            job = Squaring.__new__(Squaring)
            job.take(array, None, None, None)
            jobs.append(job)
            items += ceil_div(job.arrays.size, CHUNK)
    subtotals = empty((items,))
    for job in jobs:
        job.subtotals = data_of(subtotals)
    run_together(jobs, 3)
    for i in range(items):
        total += data_of(subtotals)[i]
    return total
