from numpy cimport ndarray

from fastnn._kernels.simd cimport LANES, round_up


cdef struct Source:
    # A (pixels, channels) matrix that is computed as it is read:
    #     relu((data - mean) * scale + shift + gain * err)
    # The first form is batch norm going forward; with `err`, it is batch norm going back.
    const float* data
    const float* err  # or NULL
    const float* affine  # rows mean, scale, shift and gain, each padded with zeros; or NULL
    Py_ssize_t channels
    bint relu

cdef struct Span:
    # A block of a (pixels, channels) matrix. Its first channel starts a vector.
    Py_ssize_t pixel, pixels, channel, channels

cdef struct Sink:
    # Takes the gradient by a Source's value, and undoes its ReLU.
    float* data
    const float* addend  # added last; or NULL
    float* sums  # padded rows sum(g) and sum(g * (x - mean)), for batch norm; or NULL


cdef class Operand:
    cdef readonly ndarray data, affine, err
    cdef readonly bint relu
    cdef Source source(self, Py_ssize_t pixels, Py_ssize_t channels) except *

cdef void read(const Source* source, Span span, float* target, Py_ssize_t pitch) noexcept nogil
cdef void write_gradient(
    const Source* source, const Sink* sink, Span span, const float* err, Py_ssize_t pitch
) noexcept nogil
cdef void add_column_sums(
    const float* block, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t pitch, float* sums
) noexcept nogil
cdef void add_moments(
    const float* data, Py_ssize_t channels, Span span, double* moments
) noexcept nogil


cdef inline Py_ssize_t padded(Py_ssize_t channels) noexcept nogil:
    return round_up(channels, LANES)
