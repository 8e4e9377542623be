from libc.math cimport INFINITY
from numpy cimport ndarray

from fastnn._kernels.axis cimport Axis
from fastnn._kernels.simd cimport (
    CACHE_LINE,
    LANES,
    add_some,
    at_least,
    choose,
    less_equal,
    load,
    load_some,
    outgrows_cache,
    round_up,
    splat,
    store,
    store_some,
    vec,
)


cdef struct Route:
    # The way back through a max-pool: each output's gradient goes to the input that it chose.
    Axis down, across
    const float* taps  # for each output and channel: how many pixels after its window's first
    const float* err  # the gradient by the outputs

cdef struct Source:
    # A (pixels, channels) matrix that is computed as it is read:
    #     relu((data - mean) * scale + shift + gain * err)
    # The first form is batch norm going forward; with `err`, it is batch norm going back.
    const float* data  # NULL for zeros
    const float* err  # or NULL
    Route route  # if it has `taps`, it stands in for `err`
    const float* affine  # rows mean, scale, shift and gain, each padded with zeros; or NULL
    Py_ssize_t channels
    bint relu
    bint streams  # whether `read` writes past the caches

cdef struct Span:
    # A block of a (pixels, channels) matrix. Its first channel starts a vector.
    Py_ssize_t pixel, pixels, channel, channels

cdef struct Sink:
    # Takes the gradient by a Source's value, and undoes its ReLU.
    float* data  # or NULL
    const float* addend  # added last; or NULL
    float* sums  # padded rows sum(g) and sum(g * (x - mean)), for batch norm; or NULL
    bint streams  # whether plain copies to `data` go past the caches

cdef struct Lanes:
    # A forward Source's operations on one vector of channels, and the Sink's sums so far.
    vec mean, scale, shift
    vec floor  # 0 for a ReLU, else minus infinity
    vec total, moment
    bint reads_back  # whether the gradient needs the data


cdef class Choices:
    cdef Axis down, across
    cdef readonly ndarray values, taps


cdef class Operand:
    cdef Choices choices
    cdef readonly ndarray data, affine, err
    cdef readonly bint relu
    cdef Source source(self, Py_ssize_t pixels, Py_ssize_t channels) except *

cdef Source pending(ndarray affine, bint relu, Py_ssize_t channels) except *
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


cdef inline bint is_thin(Py_ssize_t channels) noexcept nogil:
    """Whether a vector holds several pixels. Unpadded rows are then folded into longer ones."""
    return 2 * channels <= LANES


cdef inline bint suits_streaming(Py_ssize_t pixels, Py_ssize_t channels) noexcept nogil:
    return outgrows_cache(pixels * channels) and channels % CACHE_LINE == 0


cdef inline bint is_plain(const Source* source) noexcept nogil:
    """Whether a forward Source's values are just its data."""
    return not (source.affine or source.relu)


cdef inline void repeat_row(const float* row, Py_ssize_t channels, float* target) noexcept nogil:
    """Fills a vector with copies of a thin row. It may spill into the next vector."""
    cdef Py_ssize_t at
    cdef vec value = load_some(row, channels)
    for at from 0 <= at < LANES by channels:
        store(target + at, value)


cdef inline Lanes lanes_of(const Source* source, Py_ssize_t c) noexcept nogil:
    cdef Py_ssize_t row = padded(source.channels)
    cdef vec zero = splat(0), floor = splat(0 if source.relu else -INFINITY)
    cdef Lanes lanes = Lanes(zero, splat(1), zero, floor, zero, zero, source.relu)
    if source.affine:
        lanes.mean, lanes.scale = load(source.affine + c), load(source.affine + row + c)
        lanes.shift, lanes.reads_back = load(source.affine + 2 * row + c), True
    return lanes


cdef inline vec value_of(const Lanes* lanes, vec data) noexcept nogil:
    return at_least((data - lanes.mean) * lanes.scale + lanes.shift, lanes.floor)


cdef inline void sink_gradient(
    Lanes* lanes, const float* data, Sink sink, Py_ssize_t at, Py_ssize_t left, vec err
) noexcept nogil:
    """Takes `err`, the gradient by the value at offset `at` of a Source's `data`."""
    cdef vec centred
    if lanes.reads_back:
        centred = load_some(data + at, left) - lanes.mean
        err = choose(less_equal(centred * lanes.scale + lanes.shift, lanes.floor), splat(0), err)
        lanes.total = lanes.total + err
        lanes.moment = lanes.moment + err * centred
    if sink.addend:
        err = err + load_some(sink.addend + at, left)
    if sink.data:
        store_some(sink.data + at, err, left)


cdef inline void add_sums(
    const Lanes* lanes, Sink sink, Py_ssize_t channels, Py_ssize_t c, Py_ssize_t left
) noexcept nogil:
    if sink.sums:
        add_some(sink.sums + c, lanes.total, left)
        add_some(sink.sums + padded(channels) + c, lanes.moment, left)
