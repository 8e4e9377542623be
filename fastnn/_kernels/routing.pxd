"""Adds the gradient that comes back through a max-pool to a span of its input: see `Route`."""

from fastnn._kernels.axis cimport Axis
from fastnn._kernels.operand cimport Route, Source, Span, is_thin, padded
from fastnn._kernels.simd cimport (
    LANES,
    add_some,
    choose,
    equal,
    lane_bits,
    less,
    less_equal,
    load,
    load_some,
    lowest_bit,
    prefetch,
    splat,
    vec,
)


cdef inline Py_ssize_t first_output_over(Axis axis, Py_ssize_t position) noexcept nogil:
    return max(position + axis.before - axis.kernel + axis.stride, 0) // axis.stride


cdef inline Py_ssize_t end_of_outputs_over(Axis axis, Py_ssize_t position) noexcept nogil:
    return min((position + axis.before) // axis.stride + 1, axis.out)


cdef inline Py_ssize_t outputs_before(Route route, Py_ssize_t pixel) noexcept nogil:
    """How many outputs of the whole batch have windows that start above this pixel's line."""
    cdef Py_ssize_t line = pixel // route.across.size, row = line % route.down.size
    cdef Py_ssize_t rows = end_of_outputs_over(route.down, row - 1) if row else 0
    return (line // route.down.size * route.down.out + rows) * route.across.out


cdef inline const float* gains_of(const Source* source, Span span) noexcept nogil:
    return source.affine + 3 * padded(source.channels) + span.channel if source.affine else NULL


cdef inline void fetch_next_row(const Source* source, Py_ssize_t at) noexcept nogil:
    at += source.route.across.out * source.channels
    prefetch(source.route.taps + at)
    prefetch(source.route.err + at)


cdef inline void add_along_line(
    const Source* source, Span span, Py_ssize_t output, Py_ssize_t above, Py_ssize_t column,
    Py_ssize_t outputs, Py_ssize_t c, Py_ssize_t left, float* target, Py_ssize_t pitch,
) noexcept nogil:
    """For a vector of channels, adds a run of outputs' gradient to the pixels that they chose.
    The first one's window starts at the span's `column`, `above` pixels higher."""
    cdef Axis across = source.route.across
    cdef Py_ssize_t _j, tap, at = output * source.channels + span.channel + c
    cdef const float* gains = gains_of(source, span)
    cdef vec err, chosen, gain = load(gains + c) if gains else splat(1)
    for _j in range(outputs):
        err = load_some(source.route.err + at, left) * gain
        chosen = load_some(source.route.taps + at, left) - splat(above)
        fetch_next_row(source, at)
        for tap in range(across.kernel):
            if <size_t>(column + tap) < <size_t>span.pixels:
                add_some(
                    target + (column + tap) * pitch + c,
                    choose(equal(chosen, splat(0)), err, splat(0)),
                    left,
                )
            chosen = chosen - splat(1)
        at, column = at + source.channels, column + across.stride


cdef inline void add_routed_by_vector(
    Source source, Span span, float* target, Py_ssize_t pitch
) noexcept nogil:
    """Tries each input under each output. The span must lie within one line of the image."""
    cdef Axis down = source.route.down, across = source.route.across
    cdef Py_ssize_t line = span.pixel // across.size, start = span.pixel % across.size
    cdef Py_ssize_t image = line // down.size, row = line % down.size
    cdef Py_ssize_t first = first_output_over(across, start)
    cdef Py_ssize_t outputs = end_of_outputs_over(across, start + span.pixels - 1) - first
    cdef Py_ssize_t column = first * across.stride - across.before - start
    cdef Py_ssize_t i, c, above, output, whole = span.channels - span.channels % LANES
    for i in range(first_output_over(down, row), end_of_outputs_over(down, row)):
        above = (row + down.before - i * down.stride) * across.size
        output = (image * down.out + i) * across.out + first
        for c from 0 <= c < whole by LANES:
            add_along_line(&source, span, output, above, column, outputs, c, LANES, target, pitch)
        if whole < span.channels:
            add_along_line(
                &source, span, output, above, column, outputs, whole, span.channels - whole, target,
                pitch,
            )


cdef inline void add_to_chosen(
    const Source* source, Span span, Py_ssize_t output, Py_ssize_t corner, float* target,
    Py_ssize_t pitch,
) noexcept nogil:
    """Adds the gradient by an output to the inputs that it chose, as far as the span has them.
    Its window's first pixel is number `corner` of the span."""
    cdef const float* taps = source.route.taps + output * source.channels + span.channel
    cdef const float* err = source.route.err + output * source.channels + span.channel
    cdef const float* gains = gains_of(source, span)
    cdef Py_ssize_t first, c, left, pixel
    cdef unsigned long long inside, bits
    cdef vec pixels
    if is_thin(span.channels):
        for c in range(span.channels):
            pixel = corner + <Py_ssize_t>taps[c]
            if <size_t>pixel < <size_t>span.pixels:
                target[pixel * pitch + c] += err[c] * gains[c] if gains else err[c]
        return
    for first from 0 <= first < span.channels by 64:  # a branch for each channel would mispredict
        inside = 0
        for c from first <= c < min(first + 64, span.channels) by LANES:
            left = span.channels - c
            pixels = load_some(taps + c, left) + splat(corner)
            fetch_next_row(source, output * source.channels + span.channel + c)
            bits = lane_bits(less_equal(splat(0), pixels) & less(pixels, splat(span.pixels)))
            inside |= (bits & ((1ULL << min(left, LANES)) - 1)) << (c - first)
        while inside:
            c = first + lowest_bit(inside)
            inside &= inside - 1
            target[(corner + <Py_ssize_t>taps[c]) * pitch + c] += (
                err[c] * gains[c] if gains else err[c]
            )


cdef inline void add_routed_by_element(
    Source source, Span span, float* target, Py_ssize_t pitch
) noexcept nogil:
    """Goes straight to each chosen input, which is faster for few channels or large windows."""
    cdef Axis down = source.route.down, across = source.route.across
    cdef Py_ssize_t top = span.pixel // across.size
    cdef Py_ssize_t bottom = (span.pixel + span.pixels - 1) // across.size
    cdef Py_ssize_t image, above, i, j, corner, first = 0, end = across.out
    if top == bottom:
        first = first_output_over(across, span.pixel % across.size)
        end = end_of_outputs_over(across, (span.pixel + span.pixels - 1) % across.size)
    for image in range(top // down.size, bottom // down.size + 1):
        above = image * down.size
        for i in range(
            first_output_over(down, top - above), end_of_outputs_over(down, bottom - above)
        ):
            corner = (above + i * down.stride - down.before) * across.size - across.before
            for j in range(first, end):
                add_to_chosen(
                    &source, span, (image * down.out + i) * across.out + j,
                    corner + j * across.stride - span.pixel, target, pitch,
                )
