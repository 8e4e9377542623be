"""Copies a row of pixels, channels last: widened to floats, mirrored and scaled on the way."""

from libc.stdint cimport uint8_t

from fastnn._kernels.simd cimport (
    LANES,
    choose,
    less,
    load,
    load_bytes,
    reverse_lanes,
    splat,
    store,
    vec,
)

ctypedef fused Value:
    uint8_t
    float

cdef struct Levels:  # each has an entry for every float of a row
    const float* gains
    const float* biases
    const float* channels  # 0, 1, 2, 0, 1, 2, ...


cdef inline void copy_row(
    const Value* source, float* target, Py_ssize_t width, Py_ssize_t channels, bint mirror,
    Levels levels,
) noexcept nogil:
    """Nothing outside the row is touched: its last vector overlaps the one before it."""
    cdef Py_ssize_t i, x, channel, size = width * channels
    cdef const Value* last = source + size - LANES
    if not mirror and size >= LANES:
        for i from 0 <= i < size by LANES:
            x = min(i, size - LANES)
            _put(target, x, _widened(source + x), levels)
    elif channels == 1 and size >= LANES:
        for i from 0 <= i < size by LANES:
            x = min(i, size - LANES)
            _put(target, x, reverse_lanes(_widened(last - x)), levels)
    elif channels == 3 and size >= LANES + 6:
        for i from 3 <= i < size - 3 by LANES:
            x = min(i, size - 3 - LANES)
            _put(target, x, _mirrored_rgb(last - x, load(levels.channels + x)), levels)
        for channel in range(3):
            _put_one(target, channel, source[size - 3 + channel], levels)
            _put_one(target, size - 3 + channel, source[channel], levels)
    else:
        for x in range(width):
            i = (width - 1 - x if mirror else x) * channels
            for channel in range(channels):
                _put_one(target, x * channels + channel, source[i + channel], levels)


cdef inline vec _mirrored_rgb(const Value* source, vec channels) noexcept nogil:
    """Reversing a row's floats swaps red and blue, so those come from two floats away."""
    cdef vec red = reverse_lanes(_widened(source - 2)), blue = reverse_lanes(_widened(source + 2))
    cdef vec green = reverse_lanes(_widened(source))
    return choose(less(channels, splat(1)), red, choose(less(channels, splat(2)), green, blue))


cdef inline vec _widened(const Value* source) noexcept nogil:
    if Value is float:
        return load(source)
    else:
        return load_bytes(source)


cdef inline void _put(float* target, Py_ssize_t i, vec value, Levels levels) noexcept nogil:
    store(target + i, value * load(levels.gains + i) + load(levels.biases + i))


cdef inline void _put_one(float* target, Py_ssize_t i, float value, Levels levels) noexcept nogil:
    target[i] = value * levels.gains[i] + levels.biases[i]
