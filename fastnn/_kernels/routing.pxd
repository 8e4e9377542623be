"""Adds the gradient that comes back through a max-pool to a span of its input: see `Route`."""

from fastnn._kernels.axis cimport Axis
from fastnn._kernels.operand cimport Source, Span, is_thin, padded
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
    splat,
    vec,
)


cdef inline Py_ssize_t first_output_over(Axis axis, Py_ssize_t position) noexcept nogil:
    return max(position + axis.before - axis.kernel + axis.stride, 0) // axis.stride


cdef inline Py_ssize_t end_of_outputs_over(Axis axis, Py_ssize_t position) noexcept nogil:
    return min((position + axis.before) // axis.stride + 1, axis.out)


cdef inline const float* gains_of(const Source* source, Span span) noexcept nogil:
    return source.affine + 3 * padded(source.channels) + span.channel if source.affine else NULL


cdef inline void add_if_chosen(
    const Source* source, Span span, Py_ssize_t output, Py_ssize_t tap, float* target,
    Py_ssize_t room,
) noexcept nogil:
    """Adds the gradient by an output to one input pixel, in the channels that chose it."""
    cdef const float* taps = source.route.taps + output * source.channels + span.channel
    cdef const float* err = source.route.err + output * source.channels + span.channel
    cdef const float* gains = gains_of(source, span)
    cdef Py_ssize_t c, left
    cdef vec value
    for c from 0 <= c < span.channels by LANES:
        left = span.channels - c
        value = load_some(err + c, left)
        value = choose(equal(load_some(taps + c, left), splat(tap)), value, splat(0))
        add_some(target + c, value * load(gains + c) if gains else value, room - c)


cdef inline void add_routed_by_vector(
    Source source, Span span, float* target, Py_ssize_t pitch
) noexcept nogil:
    """Tries each input under each output. The span must lie within one line of the image."""
    cdef Axis down = source.route.down, across = source.route.across
    cdef Py_ssize_t line = span.pixel // across.size, start = span.pixel % across.size
    cdef Py_ssize_t image = line // down.size, row = line % down.size
    cdef Py_ssize_t i, j, tap, above, column, room = span.channels if pitch % LANES else pitch
    cdef Py_ssize_t first = first_output_over(across, start)
    cdef Py_ssize_t end = end_of_outputs_over(across, start + span.pixels - 1)
    for i in range(first_output_over(down, row), end_of_outputs_over(down, row)):
        above = (row + down.before - i * down.stride) * across.size
        for j in range(first, end):
            column = j * across.stride - across.before - start
            for tap in range(max(-column, 0), min(across.kernel, span.pixels - column)):
                add_if_chosen(
                    &source, span, (image * down.out + i) * across.out + j, above + tap,
                    target + (column + tap) * pitch, room,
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
    cdef Py_ssize_t image, above, i, j, corner
    for image in range(top // down.size, bottom // down.size + 1):
        above = image * down.size
        for i in range(
            first_output_over(down, top - above), end_of_outputs_over(down, bottom - above)
        ):
            corner = (above + i * down.stride - down.before) * across.size - across.before
            for j in range(across.out):
                add_to_chosen(
                    &source, span, (image * down.out + i) * across.out + j,
                    corner + j * across.stride - span.pixel, target, pitch,
                )
