"""Batch norm and ReLU as things that happen to a tensor while a kernel reads or writes it."""

from libc.math cimport INFINITY
from libc.string cimport memset
from numpy cimport ndarray

from fastnn._kernels.memory cimport floats
from fastnn._kernels.routing cimport add_routed_by_element, add_routed_by_vector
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
    stream,
    vec,
)

cdef enum:
    RUN = 32  # pixels that are walked one channel vector at a time, few enough to stay in L1
    SUBTOTAL = 256  # rows in one running sum, whose rounding grows with its length
    AHEAD = 1024  # floats; the processor's own prefetching stops at each page


cdef class Choices:
    """For each output of a max-pool, the input that it chose: its tap, and, if there are pending
    operations, its value before them."""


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
        source.channels, source.relu, source.streams = channels, self.relu, False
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
    source.channels, source.relu, source.streams = channels, relu, False
    return source


cdef inline Py_ssize_t pixels_ahead(Py_ssize_t channels) noexcept nogil:
    return <int>AHEAD // <int>min(channels, AHEAD)


cdef inline void read_as(
    Source source, Span span, float* target, Py_ssize_t pitch, bint has_affine, bint has_err
) noexcept nogil:
    cdef Py_ssize_t row = padded(source.channels), at = span.pixel * source.channels + span.channel
    cdef Py_ssize_t whole = span.channels - span.channels % LANES
    cdef Py_ssize_t room = span.channels - whole if pitch % LANES else LANES
    cdef const float* affine = source.affine + span.channel
    cdef vec floor = splat(0 if source.relu else -INFINITY)
    cdef vec value
    cdef Py_ssize_t _pixel, c, ahead = pixels_ahead(source.channels)
    if not whole:  # the loop below, without its overhead
        for _pixel in range(span.pixels):
            value = value_at(&source, at, span.channels, affine, row, has_affine, has_err)
            store_some(target, at_least(value, floor), room)
            prefetch(source.data + at + AHEAD)
            at, target = at + source.channels, target + pitch
        return
    for _pixel in range(span.pixels):
        for c from 0 <= c < whole by LANES:
            value = value_at(&source, at + c, LANES, affine + c, row, has_affine, has_err)
            if source.streams:
                stream(target + c, at_least(value, floor))
            else:
                store(target + c, at_least(value, floor))
                prefetch(target + c + ahead * pitch)
            prefetch(source.data + at + c + ahead * source.channels)
            if has_err:
                prefetch(source.err + at + c + ahead * source.channels)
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


cdef Source folded(const Source* thin, Py_ssize_t pixel, float* affine) noexcept nogil:
    """From `pixel` on, with as many pixels in a row as a vector holds. `affine` has 5 vectors."""
    cdef Source source = thin[0]
    cdef Py_ssize_t row, channels = thin.channels
    source.channels = LANES // channels * channels
    source.data += pixel * channels
    source.err = source.err + pixel * channels if source.err else NULL
    if source.affine:
        for row in range(4 if source.err else 3):
            repeat_row(thin.affine + row * LANES, channels, affine + row * LANES)
        source.affine = affine
    return source


cdef void read_rows(
    const Source* source, Span span, float* target, Py_ssize_t pitch
) noexcept nogil:
    if source.err:
        read_as(source[0], span, target, pitch, True, True)
    elif source.affine:
        read_as(source[0], span, target, pitch, True, False)
    else:
        read_as(source[0], span, target, pitch, False, False)


cdef void read_unrouted(
    const Source* source, Span span, float* target, Py_ssize_t pitch
) noexcept nogil:
    cdef float[5 * LANES] affine
    cdef Py_ssize_t i, rows, fold, room = span.channels if pitch % LANES else padded(span.channels)
    cdef Source wide
    if not source.data:
        if pitch == span.channels:
            memset(target, 0, span.pixels * pitch * sizeof(float))
            return
        for i in range(span.pixels):
            memset(target + i * pitch, 0, room * sizeof(float))
        return
    if pitch == source.channels == span.channels and not source.affine:  # one long row
        wide = source[0]
        wide.data, wide.channels = source.data + span.pixel * pitch, span.pixels * pitch
        read_rows(&wide, Span(0, 1, 0, wide.channels), target, wide.channels)
        return
    if is_thin(source.channels) and pitch == source.channels and span.pixels >= LANES:
        wide, fold = folded(source, span.pixel, affine), LANES // pitch
        rows = span.pixels // fold
        read_rows(&wide, Span(0, rows, 0, wide.channels), target, wide.channels)
        span.pixel, span.pixels = span.pixel + rows * fold, span.pixels - rows * fold
        target += rows * wide.channels
    read_rows(source, span, target, pitch)


cdef void read(const Source* source, Span span, float* target, Py_ssize_t pitch) noexcept nogil:
    """Writes a span's values `pitch` apart. A pitch of whole vectors gets whole vectors."""
    cdef Py_ssize_t end = span.pixel + span.pixels, width = source.route.across.size
    if not source.route.taps:
        read_unrouted(source, span, target, pitch)
        return
    cdef Py_ssize_t taps = source.route.down.kernel * source.route.across.kernel
    if is_thin(source.channels) or taps >= LANES + 8:  # trying each tap costs more than each lane
        read_unrouted(source, span, target, pitch)
        add_routed_by_element(source[0], span, target, pitch)
    else:
        while span.pixel < end:  # in runs that stay within a line of the image
            span.pixels = min(end - span.pixel, width - span.pixel % width, RUN)
            read_unrouted(source, span, target, pitch)
            add_routed_by_vector(source[0], span, target, pitch)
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
    cdef Py_ssize_t i, at = pixel * source.channels + c, run = pixels * source.channels
    for i in range(pixels):
        prefetch(err + (i + pixels) * pitch)
        if lanes.reads_back:
            prefetch(source.data + at + run)
        if sink.data:
            prefetch(sink.data + at + run)
        sink_gradient(&lanes, source.data, sink, at, left, load_some(err + i * pitch, left))
        at += source.channels
    add_sums(&lanes, sink, source.channels, c, left)


cdef inline void copy_rows(
    const float* rows, Py_ssize_t pitch, Span span, Sink sink, Py_ssize_t channels
) noexcept nogil:
    cdef Py_ssize_t i, c, left, ahead = pixels_ahead(channels) * channels
    cdef float* target = sink.data + span.pixel * channels + span.channel
    if pitch == channels == span.channels:  # one long row
        span.pixels, span.channels = 1, span.pixels * channels
    for i in range(span.pixels):
        for c from 0 <= c < span.channels by LANES:
            left = span.channels - c
            if sink.streams:
                stream(target + c, load(rows + i * pitch + c))
            else:
                prefetch(target + c + ahead)
                store_some(target + c, load_some(rows + i * pitch + c, left), left)
        target += channels


cdef void write_gradient(
    const Source* source, const Sink* sink, Span span, const float* err, Py_ssize_t pitch
) noexcept nogil:
    """Sends `err`, the gradient by a span of `source` in rows `pitch` apart, to `sink`."""
    cdef Py_ssize_t i, rows, fold, channels = source.channels, at = span.pixel * channels
    cdef float[5 * LANES] affine
    cdef float[2 * LANES] sums
    cdef Source wide
    cdef Sink wide_sink
    if is_plain(source) and not sink.addend:
        if sink.data:
            copy_rows(err, pitch, span, sink[0], channels)
        return
    if is_thin(channels) and pitch == channels and span.pixels >= 2 * LANES:
        wide, fold = folded(source, span.pixel, affine), LANES // channels
        rows = span.pixels // fold
        wide_sink.data = sink.data + at if sink.data else NULL
        wide_sink.addend, wide_sink.sums = sink.addend + at if sink.addend else NULL, sums
        memset(sums, 0, sizeof(sums))
        write_rows(&wide, &wide_sink, Span(0, rows, 0, wide.channels), err, wide.channels)
        for i in range(wide.channels if sink.sums else 0):
            sink.sums[i % channels] += sums[i]
            sink.sums[LANES + i % channels] += sums[LANES + i]
        span.pixel, span.pixels = span.pixel + rows * fold, span.pixels - rows * fold
        err += rows * fold * pitch
    write_rows(source, sink, span, err, pitch)


cdef void write_rows(
    const Source* source, const Sink* sink, Span span, const float* err, Py_ssize_t pitch
) noexcept nogil:
    cdef Py_ssize_t first, count, c, whole = span.channels - span.channels % LANES
    cdef Py_ssize_t run = min(max(2 * pixels_ahead(source.channels), 6), RUN)
    cdef const float* rows
    for first from 0 <= first < span.pixels by run:
        count = min(span.pixels - first, run)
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
    cdef Py_ssize_t c, first, count
    cdef vec total
    for c from 0 <= c < columns by LANES:
        total = splat(0)
        for first from 0 <= first < rows by SUBTOTAL:
            count = min(rows - first, SUBTOTAL)
            total = total + column_sum(block + first * pitch + c, count, pitch, columns - c)
        add_some(sums + c, total, columns - c)


cdef void add_moments(
    const float* data, Py_ssize_t channels, Span span, double* moments
) noexcept nogil:
    """Adds a span's sum(x) and sum(x^2) to `moments` (2, channels)."""
    cdef double[2 * LANES] wide
    cdef Py_ssize_t i, fold = LANES // channels, width = fold * channels
    cdef Span rows
    if is_thin(channels) and span.pixels >= 2 * LANES:
        rows = Span(0, span.pixels // fold, 0, width)
        memset(wide, 0, sizeof(wide))
        add_row_moments(data + span.pixel * channels, width, rows, wide)
        for i in range(width):
            moments[i % channels] += wide[i]
            moments[channels + i % channels] += wide[width + i]
        span.pixel, span.pixels = span.pixel + rows.pixels * fold, span.pixels % fold
    if span.pixels:
        add_row_moments(data, channels, span, moments)


cdef void add_row_moments(
    const float* data, Py_ssize_t channels, Span span, double* moments
) noexcept nogil:
    """The float32 sums are taken about a pivot near the mean, and moved to 0 in float64."""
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
