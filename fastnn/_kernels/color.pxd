"""Colour steps, in place on planes of `size` floats, a multiple of LANES, that lie end to end.

They are those of `tf.image`, for values outside the range too, but never form HSV.
"""

from fastnn._kernels.simd cimport (
    LANES,
    at_least,
    at_most,
    bits_of,
    choose,
    first_lane,
    from_bits,
    lane_sum,
    less_equal,
    load,
    load_some,
    splat,
    store,
    vec,
)


cdef inline void split_rgb(
    const float* pixels, float* planes, Py_ssize_t size
) noexcept nogil:
    cdef Py_ssize_t i, channel
    for i in range(size):
        for channel in range(3):
            planes[channel * size + i] = pixels[3 * i + channel]


cdef inline void join_rgb(const float* planes, float* pixels, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i, channel
    for i in range(size):
        for channel in range(3):
            pixels[3 * i + channel] = planes[channel * size + i]


cdef inline float plane_sum(const float* plane, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    cdef vec total = splat(0)
    for i from 0 <= i < count by LANES:
        total = total + load_some(plane + i, count - i)
    return first_lane(lane_sum(total))


cdef inline void rescale(float* plane, Py_ssize_t size, float gain, float bias) noexcept nogil:
    cdef Py_ssize_t i
    for i from 0 <= i < size by LANES:
        store(plane + i, load(plane + i) * splat(gain) + splat(bias))


cdef inline void saturate(float* planes, Py_ssize_t size, float factor, float black) noexcept nogil:
    """Stretches each channel's distance from the largest, until the smallest is black."""
    cdef Py_ssize_t i
    cdef vec red, green, blue, top, chroma, stretch
    for i from 0 <= i < size by LANES:
        red, green, blue = load(planes + i), load(planes + size + i), load(planes + 2 * size + i)
        top = at_least(at_least(red, green), blue)
        chroma = at_least(top - at_most(at_most(red, green), blue), splat(1e-30))
        stretch = at_most(at_least((top - splat(black)) / chroma, splat(0)), splat(factor))
        store(planes + i, top - (top - red) * stretch)
        store(planes + size + i, top - (top - green) * stretch)
        store(planes + 2 * size + i, top - (top - blue) * stretch)


cdef inline void turn_hue(float* planes, Py_ssize_t size, float turn) noexcept nogil:
    """By at most half a turn. A pixel's hue circle is 6 chromas long, which saves a division:
    red is at 0, green at 2 and blue at 4, and a channel fades between 1 and 2 from its own hue."""
    cdef Py_ssize_t i, channel
    cdef vec red, green, blue, top, chroma, hue, away
    for i from 0 <= i < size by LANES:
        red, green, blue = load(planes + i), load(planes + size + i), load(planes + 2 * size + i)
        top = at_least(at_least(red, green), blue)
        chroma = top - at_most(at_most(red, green), blue)
        hue = choose(
            less_equal(top, green), blue - red + splat(2) * chroma, red - green + splat(4) * chroma
        )
        hue = choose(less_equal(top, red), green - blue, hue) + splat(6 * turn) * chroma
        for channel in range(3):
            away = _magnitude(hue - splat(2 * channel) * chroma)
            away = at_most(away, _magnitude(splat(6) * chroma - away))
            store(
                planes + channel * size + i,
                top - at_most(at_least(away - chroma, splat(0)), chroma),
            )


cdef inline vec _magnitude(vec value) noexcept nogil:
    return from_bits(bits_of(value) & 0x7FFFFFFFU)
