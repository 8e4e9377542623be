"""Batch norm and ReLU as things that happen to a tensor while a kernel reads or writes it."""

from libc.math cimport INFINITY
from numpy cimport ndarray

from fastnn._kernels.memory cimport floats
from fastnn._kernels.simd cimport (
    LANES,
    add_some,
    at_least,
    load,
    load_some,
    prefetch,
    splat,
    store,
    store_some,
    vec,
)

cdef enum:
    RUN = 32  # pixels that are walked one channel vector at a time, few enough to stay in L1


cdef class Operand:
    """An array with the operations that are still to be applied to it: see `Source`."""

    def __cinit__(self, ndarray data not None, ndarray affine=None, relu=False, ndarray err=None):
        self.data, self.affine, self.relu, self.err = data, affine, relu, err

    cdef Source source(self, Py_ssize_t pixels, Py_ssize_t channels) except *:
        return Source(
            floats(self.data, pixels * channels),
            floats(self.err, pixels * channels),
            floats(self.affine, (3 if self.err is None else 4) * padded(channels)),
            channels,
            self.relu,
        )


cdef inline void read_as(
    Source source, Span span, float* target, Py_ssize_t pitch, bint has_affine, bint has_err
) noexcept nogil:
    cdef Py_ssize_t row = padded(source.channels), at = span.pixel * source.channels + span.channel
    cdef Py_ssize_t whole = span.channels - span.channels % LANES
    cdef Py_ssize_t room = span.channels - whole if pitch % LANES else LANES
    cdef const float* affine = source.affine + span.channel
    cdef vec floor = splat(0 if source.relu else -INFINITY)
    cdef vec value
    cdef Py_ssize_t _pixel, c
    for _pixel in range(span.pixels):
        for c from 0 <= c < whole by LANES:
            value = value_at(&source, at + c, LANES, affine + c, row, has_affine, has_err)
            store(target + c, at_least(value, floor))
        if whole < span.channels:
            c = whole
            value = value_at(
                &source, at + c, span.channels - c, affine + c, row, has_affine, has_err
            )
            store_some(target + c, at_least(value, floor), room)
        at += source.channels
        target += pitch


cdef inline vec value_at(
    const Source* source,
    Py_ssize_t at,
    Py_ssize_t left,
    const float* affine,
    Py_ssize_t row,
    bint has_affine,
    bint has_err,
) noexcept nogil:
    cdef vec value = load_some(source.data + at, left)
    if has_affine:  # the mean goes first: folding it into the shift would cancel
        value = (value - load(affine)) * load(affine + row) + load(affine + 2 * row)
    if has_err:
        value = value + load(affine + 3 * row) * load_some(source.err + at, left)
    return value


cdef void read(const Source* source, Span span, float* target, Py_ssize_t pitch) noexcept nogil:
    """Writes a span's values `pitch` apart. A pitch of whole vectors gets whole vectors."""
    if source.err:
        read_as(source[0], span, target, pitch, True, True)
    elif source.affine:
        read_as(source[0], span, target, pitch, True, False)
    else:
        read_as(source[0], span, target, pitch, False, False)


cdef inline void write_column(
    Source source,
    Sink sink,
    Py_ssize_t pixel,
    Py_ssize_t pixels,
    Py_ssize_t c,
    Py_ssize_t left,
    const float* err,
    Py_ssize_t pitch,
) noexcept nogil:
    cdef Lanes lanes = lanes_of(&source, c)
    cdef Py_ssize_t i, at = pixel * source.channels + c
    for i in range(pixels):
        prefetch(sink.data + at + RUN * source.channels)
        sink_gradient(&lanes, source.data, sink, at, left, load(err + i * pitch))
        at += source.channels
    add_sums(&lanes, sink, source.channels, c, left)


cdef void write_gradient(
    const Source* source, const Sink* sink, Span span, const float* err, Py_ssize_t pitch
) noexcept nogil:
    """Sends `err`, the gradient by a span of `source` in padded rows, to `sink`."""
    cdef Py_ssize_t first, count, c, whole = span.channels - span.channels % LANES
    cdef const float* rows
    for first from 0 <= first < span.pixels by RUN:
        count = min(span.pixels - first, RUN)
        rows = err + first * pitch
        for c from 0 <= c < whole by LANES:
            write_column(
                source[0], sink[0], span.pixel + first, count, span.channel + c, LANES,
                rows + c, pitch,
            )
        if whole < span.channels:
            write_column(
                source[0], sink[0], span.pixel + first, count, span.channel + whole,
                span.channels - whole, rows + whole, pitch,
            )


cdef inline vec column_sum(
    const float* top, Py_ssize_t rows, Py_ssize_t pitch, Py_ssize_t left
) noexcept nogil:
    cdef vec even = splat(0), odd = splat(0)
    cdef Py_ssize_t i
    for i in range(0, rows - 1, 2):
        even = even + load_some(top + i * pitch, left)
        odd = odd + load_some(top + (i + 1) * pitch, left)
    if rows % 2:
        even = even + load_some(top + (rows - 1) * pitch, left)
    return even + odd


cdef void add_column_sums(
    const float* block, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t pitch, float* sums
) noexcept nogil:
    cdef Py_ssize_t c
    for c from 0 <= c < columns by LANES:
        add_some(sums + c, column_sum(block + c, rows, pitch, columns - c), columns - c)


cdef void add_moments(
    const float* data, Py_ssize_t channels, Span span, double* moments
) noexcept nogil:
    """Adds a span's sum(x) and sum(x^2) to `moments` (2, channels).

    The float32 sums are taken about a pivot near the mean, and moved to 0 in float64.
    """
    cdef float[3][LANES] lanes
    cdef vec pivot, first, second, total, squares, other_squares
    cdef const float* top
    cdef Py_ssize_t c, i, left, sampled = min(span.pixels, 8)
    cdef double centre
    for c from span.channel <= c < span.channel + span.channels by LANES:
        top = data + span.pixel * channels + c
        left = span.channel + span.channels - c
        pivot = column_sum(top, sampled, span.pixels // sampled * channels, left) / splat(sampled)
        total = squares = other_squares = splat(0)
        for i in range(0, span.pixels, 2):
            first = load_some(top + i * channels, left) - pivot
            second = splat(0)
            if i + 1 < span.pixels:
                second = load_some(top + (i + 1) * channels, left) - pivot
            total = total + (first + second)
            squares = squares + first * first
            other_squares = other_squares + second * second
        store(lanes[0], pivot)
        store(lanes[1], total)
        store(lanes[2], squares + other_squares)
        for i in range(min(left, LANES)):
            centre = lanes[0][i]
            moments[c + i] += span.pixels * centre + lanes[1][i]
            moments[channels + c + i] += (
                (span.pixels * centre + 2.0 * lanes[1][i]) * centre + lanes[2][i]
            )
