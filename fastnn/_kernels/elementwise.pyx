"""Activations, their gradients, sums and dropout: an output depends on the inputs at its place."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint32_t, uint64_t

from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.parallel cimport Job
from fastnn._kernels.random cimport subkey, uniform
from fastnn._kernels.simd cimport (
    CACHE_LINE,
    LANES,
    at_least,
    at_most,
    ceil_div,
    choose,
    less,
    less_equal,
    load,
    load_some,
    outgrows_cache,
    prefetch,
    splat,
    store,
    store_some,
    stream,
    vec,
)
from fastnn._kernels.vmath cimport exponential, hyperbolic_tangent, sigmoid

cnp.import_array()

cdef enum:
    CHUNK = 4096  # floats in a work item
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
    cdef vec low = exponential(at_most(x, -x))  # the slope is even
    return low / ((splat(1) + low) * (splat(1) + low))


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


cdef inline void map_run(
    Function function, const float* a, const float* b, float* out, Py_ssize_t size, bint streams
) noexcept nogil:
    cdef Py_ssize_t i, j, whole = size - size % CACHE_LINE
    cdef vec value
    for i from 0 <= i < whole by CACHE_LINE:
        for j from 0 <= j < CACHE_LINE by LANES:
            value = evaluate(function, load(a + i + j), load(b + i + j))
            if streams:
                stream(out + i + j, value)
            else:
                store(out + i + j, value)
        if streams:  # from a cache, the processor's own prefetching does better
            prefetch(a + i + AHEAD)
            prefetch(b + i + AHEAD)
    for i from whole <= i < size by LANES:
        value = evaluate(function, load_some(a + i, size - i), load_some(b + i, size - i))
        store_some(out + i, value, size - i)


@cython.final
cdef class Mapping(Job):
    cdef Function function
    cdef const float* a
    cdef const float* b
    cdef float* out
    cdef Py_ssize_t size

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Py_ssize_t at = item * CHUNK, size = min(self.size - at, CHUNK)
        cdef bint streams = outgrows_cache(self.size)
        cdef int function
        for function in range(<int>SUM + 1):  # unrolled, this gives each function a loop of its own
            if function == self.function:
                map_run(<Function>function, self.a + at, self.b + at, self.out + at, size, streams)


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
