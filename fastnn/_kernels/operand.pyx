"""Batch norm and ReLU as things that happen to a tensor while a kernel reads or writes it."""

from libc.math cimport INFINITY
from numpy cimport ndarray

from fastnn._kernels.axis cimport Axis
from fastnn._kernels.memory cimport floats
from fastnn._kernels.simd cimport (
    LANES,
    add_some,
    at_least,
    ceil_div,
    choose,
    equal,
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


cdef class Choices:
    """For each output of a max-pool, the input that it chose: its tap, and its value before the
    pending operations."""


cdef class Operand:
    """An array with the operations that are still to be applied to it: see `Source`.

    With `choices`, `err` is the gradient by that max-pool's output, and `data` may be None.
    """

    def __cinit__(
        self, ndarray data, ndarray affine=None, relu=False, ndarray err=None, Choices choices=None
    ):
        if data is None and (choices is None or err is None or affine is not None):
            raise ValueError("the operand needs data")
        self.data, self.affine, self.relu, self.err, self.choices = data, affine, relu, err, choices

    def __len__(self):
        return (self.err if self.data is None else self.data).shape[0]

    cdef Source source(self, Py_ssize_t pixels, Py_ssize_t channels) except *:
        cdef Source source
        cdef Py_ssize_t pooled
        source.data = floats(self.data, pixels * channels)
        source.affine = floats(self.affine, (3 if self.err is None else 4) * padded(channels))
        source.channels, source.relu = channels, self.relu
        if self.choices is None:
            source.err, source.route.taps = floats(self.err, pixels * channels), NULL
        else:
            source.route.down, source.route.across = self.choices.down, self.choices.across
            pooled = len(self) * self.choices.down.out * self.choices.across.out * channels
            source.err, source.route.err = NULL, floats(self.err, pooled)
            source.route.taps = floats(self.choices.taps, pooled)
        return source


cdef Source pending(ndarray affine, bint relu, Py_ssize_t channels) except *:
    """A forward Source whose `data` is still to be set."""
    cdef Source source
    source.data = source.err = source.route.taps = NULL
    source.affine = floats(affine, 3 * padded(channels))
    source.channels, source.relu = channels, relu
    return source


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


cdef inline void add_if_chosen(
    const Source* source, Span span, Py_ssize_t output, Py_ssize_t tap, float* target,
    Py_ssize_t room,
) noexcept nogil:
    """Adds the gradient by an output to one input pixel, in the channels that chose its tap."""
    cdef const float* taps = source.route.taps + output * source.channels + span.channel
    cdef const float* err = source.route.err + output * source.channels + span.channel
    cdef const float* gain = source.affine + 3 * padded(source.channels) + span.channel
    cdef Py_ssize_t c, left
    cdef vec value
    for c from 0 <= c < span.channels by LANES:
        left = span.channels - c
        value = load_some(err + c, left)
        value = choose(equal(load_some(taps + c, left), splat(tap)), value, splat(0))
        add_some(target + c, value * load(gain + c) if source.affine else value, room - c)


cdef void add_routed(Source source, Span span, float* target, Py_ssize_t pitch) noexcept nogil:
    cdef Axis down = source.route.down, across = source.route.across
    cdef Py_ssize_t line = span.pixel // across.size, start = span.pixel % across.size
    cdef Py_ssize_t image = line // down.size, row = line % down.size + down.before
    cdef Py_ssize_t i, j, row_tap, tap, column, room = span.channels if pitch % LANES else pitch
    cdef Py_ssize_t first = max(start + across.before - across.kernel + across.stride, 0)
    cdef Py_ssize_t end = ceil_div(start + span.pixels + across.before, across.stride)
    for row_tap from row % down.stride <= row_tap < min(down.kernel, row + 1) by down.stride:
        i = (row - row_tap) // down.stride
        if i >= down.out:
            continue
        for j in range(first // across.stride, min(end, across.out)):
            column = j * across.stride - across.before - start
            for tap in range(max(-column, 0), min(across.kernel, span.pixels - column)):
                add_if_chosen(
                    &source, span, (image * down.out + i) * across.out + j,
                    row_tap * across.kernel + tap, target + (column + tap) * pitch, room,
                )


cdef void read_unrouted(
    const Source* source, Span span, float* target, Py_ssize_t pitch
) noexcept nogil:
    cdef Py_ssize_t i, c, room = span.channels if pitch % LANES else pitch
    if source.err:
        read_as(source[0], span, target, pitch, True, True)
    elif source.affine:
        read_as(source[0], span, target, pitch, True, False)
    elif source.data:
        read_as(source[0], span, target, pitch, False, False)
    else:
        for i in range(span.pixels):
            for c from 0 <= c < span.channels by LANES:
                store_some(target + i * pitch + c, splat(0), room - c)


cdef void read(const Source* source, Span span, float* target, Py_ssize_t pitch) noexcept nogil:
    """Writes a span's values `pitch` apart. A pitch of whole vectors gets whole vectors."""
    cdef Py_ssize_t end = span.pixel + span.pixels, width = source.route.across.size
    if not source.route.taps:
        read_unrouted(source, span, target, pitch)
        return
    while span.pixel < end:  # in runs that stay within a line of the image
        span.pixels = min(end - span.pixel, width - span.pixel % width, RUN)
        read_unrouted(source, span, target, pitch)
        add_routed(source[0], span, target, pitch)
        span.pixel += span.pixels
        target += span.pixels * pitch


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
        prefetch(source.data + at + RUN * source.channels)
        if sink.data:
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
