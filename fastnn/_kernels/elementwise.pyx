"""Activations, their gradients, sums and dropout: an output depends on the inputs at its place."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint32_t, uint64_t

from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.parallel cimport Job
from fastnn._kernels.random cimport subkey, uniform
from fastnn._kernels.simd cimport (
    LANES,
    at_least,
    ceil_div,
    choose,
    less,
    less_equal,
    load,
    load_some,
    prefetch,
    splat,
    store,
    store_some,
    vec,
)
from fastnn._kernels.vmath cimport hyperbolic_tangent, sigmoid

cnp.import_array()

cdef enum:
    CHUNK = 4096  # floats in a work item
    CACHE_LINE = 16
    AHEAD = 1024  # floats; the processor's own prefetching stops at each page

cpdef enum Function:  # of a and b
    RELU
    SIGMOID
    TANH
    RELU_GRADIENT  # a is the input, b the gradient by the output
    SIGMOID_GRADIENT
    TANH_GRADIENT
    SUM


cdef inline vec sigmoid_slope(vec x) noexcept nogil:
    cdef vec low = sigmoid(choose(less(splat(0), x), -x, x))  # which is far from 1
    return low * (splat(1) - low)


cdef inline vec evaluate(Function function, vec a, vec b) noexcept nogil:
    if function == RELU:
        return at_least(a, splat(0))
    if function == SIGMOID:
        return sigmoid(a)
    if function == TANH:
        return hyperbolic_tangent(a)
    if function == RELU_GRADIENT:
        return choose(less_equal(a, splat(0)), splat(0), b)
    if function == SIGMOID_GRADIENT:
        return b * sigmoid_slope(a)
    if function == TANH_GRADIENT:
        return b * splat(4) * sigmoid_slope(a + a)
    return a + b


@cython.final
cdef class Mapping(Job):
    cdef Function function
    cdef const float* a
    cdef const float* b
    cdef float* out
    cdef Py_ssize_t size

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Py_ssize_t i, j, end = min((item + 1) * CHUNK, self.size)
        cdef Py_ssize_t whole = end - end % CACHE_LINE
        cdef Function function = self.function
        cdef const float* a = self.a
        cdef const float* b = self.b
        cdef float* out = self.out
        cdef vec value
        for i from item * CHUNK <= i < whole by CACHE_LINE:
            for j from 0 <= j < CACHE_LINE by LANES:
                store(out + i + j, evaluate(function, load(a + i + j), load(b + i + j)))
            prefetch(a + i + AHEAD)
            prefetch(b + i + AHEAD)
            prefetch(out + i + AHEAD)
        for i from whole <= i < end by LANES:
            value = evaluate(function, load_some(a + i, end - i), load_some(b + i, end - i))
            store_some(out + i, value, end - i)


def apply(Function function, a not None, b=None):
    """A new array shaped as `a`."""
    cdef Mapping job = Mapping.__new__(Mapping)
    out = empty(a.shape)
    job.function, job.size, job.out = function, cnp.PyArray_SIZE(out), data_of(out)
    job.a = floats(a, job.size)
    job.b = job.a if b is None else floats(b, job.size)
    job.run(ceil_div(job.size, CHUNK), job.size * 4.0 / LANES)
    return out


@cython.final
cdef class Dropping(Job):
    cdef const float* x
    cdef float* out
    cdef Py_ssize_t size, start
    cdef uint64_t key
    cdef float rate, scale

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        # Chunks are cut by position in the whole stream, where each has a key of its own.
        cdef Py_ssize_t chunk = self.start // CHUNK + item
        cdef Py_ssize_t i, first = chunk * CHUNK - self.start, end = min(first + CHUNK, self.size)
        cdef uint64_t key = subkey(self.key, chunk)
        cdef vec kept, rate = splat(self.rate), scale = splat(self.scale)
        for i from max(first, 0) <= i < end by LANES:
            kept = choose(less(uniform(key, <uint32_t>(i - first)), rate), splat(0), scale)
            store_some(self.out + i, load_some(self.x + i, end - i) * kept, end - i)


def dropout(x not None, double rate, uint64_t key, Py_ssize_t start):
    """Zeroes elements with probability `rate` and scales up the others. `x` takes its draws from
    position `start` of the key's stream. A NaN stays, even where it is dropped."""
    cdef Dropping job = Dropping.__new__(Dropping)
    out = empty(x.shape)
    job.size, job.out = cnp.PyArray_SIZE(out), data_of(out)
    job.x, job.start, job.key = floats(x, job.size), start, key
    job.rate, job.scale = rate, 1 / (1 - rate)
    job.run(ceil_div(start % CHUNK + job.size, CHUNK), job.size * 8.0 / LANES)
    return out
