"""Makes a row of pixels, channels last, from others: stretched, or sampled along a line.

An RGB pixel moves as four floats, which compilers make one vector. The next pixel overwrites the
fourth, and a row's last goes by the general loop. So a source needs a float to spare at its end.
"""

from libc.math cimport floor
from libc.string cimport memcpy

from fastnn._kernels.simd cimport (
    LANES,
    at_least,
    at_most,
    ivec,
    lane_numbers,
    prefetch,
    splat,
    store,
    to_float,
    to_int,
    vec,
)

cdef enum:
    RUN = 64  # pixels whose places are worked out together
    SPACING = 4  # pixels from one prefetch to the next; a cache line holds 5 RGB ones

cdef struct Picture:
    const float* pixels
    int pitch, channels  # floats from row to row, and from pixel to pixel
    float last_x, last_y  # places are clamped to these; a column and a row more are read
    bint nearest

cdef struct Taps:
    int[RUN] offset  # of the upper left of four pixels
    float[RUN] right  # the weight of the right two
    float[RUN] down


cdef inline double source_place(
    Py_ssize_t i, double scale, double length, bint nearest
) noexcept nogil:
    """Where pixel i lies in a row or column of `length` pixels, `scale` times as many."""
    cdef double middle = (i + 0.5) * scale
    return floor(middle) if nearest else min(max(middle - 0.5, 0), length - 1)


cdef inline void stretch_row(
    const float* source, const int* offsets, const float* weights, float* target,
    Py_ssize_t width, Py_ssize_t channels,
) noexcept nogil:
    """Pixel x lies `weights[x]` of the way from the pixel at `offsets[x]` to the next."""
    cdef Py_ssize_t x, channel
    if channels == 3:
        for x in range(width):  # this one overshoots by a float
            _blend(source + offsets[x], 3, weights[x], target + 3 * x, 4)
        return
    for channel in range(channels):
        for x in range(width):
            _blend(
                source + offsets[x] + channel, channels, weights[x],
                target + x * channels + channel, 1,
            )


cdef inline void _blend(
    const float* source, Py_ssize_t step, float weight, float* target, int floats
) noexcept nogil:
    cdef float[4] values
    cdef Py_ssize_t k
    for k in range(floats):
        values[k] = source[k] + weight * (source[k + step] - source[k])
    for k in range(floats):
        target[k] = values[k]


cdef inline void sample_row(
    Picture picture, double x, double y, double dx, double dy, float* target, Py_ssize_t width
) noexcept nogil:
    """Pixel i is the picture at (x + i dx, y + i dy)."""
    cdef Taps taps
    cdef Py_ssize_t start, i, count, done, channel, channels = picture.channels
    cdef float* pixel
    for start from 0 <= start < width by RUN:
        count, done, pixel = min(width - start, RUN), 0, target + start * channels
        _find_taps(picture, x + start * dx, y + start * dy, dx, dy, &taps, count)
        if channels == 1:
            done = count
            for i in range(done):
                _sample(picture, &taps, i, pixel + i, 0, 1)
        elif channels == 3:
            done = count - (start + count == width)
            for i in range(done):
                _sample(picture, &taps, i, pixel + 3 * i, 0, 4)
        for i in range(done, count):
            for channel in range(channels):
                _sample(picture, &taps, i, pixel + i * channels, channel, 1)


cdef inline void fetch_line(
    Picture picture, double x, double y, double dx, double dy, Py_ssize_t width
) noexcept nogil:
    """Prefetches for a later `sample_row`: the processor foresees no line that crosses rows."""
    cdef Taps taps
    cdef Py_ssize_t start, i, count
    for start from 0 <= start < width by SPACING * RUN:
        count = min((width - start) // SPACING, RUN)
        _find_taps(
            picture, x + start * dx, y + start * dy, SPACING * dx, SPACING * dy, &taps, count
        )
        for i in range(count):
            prefetch(picture.pixels + taps.offset[i])


cdef inline void _find_taps(
    Picture picture, float x, float y, float dx, float dy, Taps* taps, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i
    cdef vec steps, across, down, rounding = splat(0.5 if picture.nearest else 0)
    cdef ivec column, row, offset
    for i from 0 <= i < count by LANES:
        steps = to_float(lane_numbers() + <int>i)
        across = at_most(at_least(splat(x) + steps * splat(dx), splat(0)), splat(picture.last_x))
        down = at_most(at_least(splat(y) + steps * splat(dy), splat(0)), splat(picture.last_y))
        column, row = to_int(across + rounding), to_int(down + rounding)
        offset = row * picture.pitch + column * picture.channels
        memcpy(&taps.offset[i], &offset, sizeof(ivec))
        store(&taps.right[i], across - to_float(column))
        store(&taps.down[i], down - to_float(row))


cdef inline void _sample(
    Picture picture, const Taps* taps, Py_ssize_t i, float* pixel, Py_ssize_t first, int floats
) noexcept nogil:
    """Up to four floats of a pixel, from its channel `first` on."""
    cdef const float* upper = picture.pixels + taps.offset[i] + first
    cdef const float* lower = upper + picture.pitch
    cdef float[4] values
    cdef float above, below, right = taps.right[i], down = taps.down[i]
    cdef Py_ssize_t k, step = picture.channels
    if picture.nearest:
        memcpy(pixel + first, upper, floats * sizeof(float))
        return
    for k in range(floats):
        above = upper[k] + right * (upper[k + step] - upper[k])
        below = lower[k] + right * (lower[k + step] - lower[k])
        values[k] = above + down * (below - above)
    for k in range(floats):
        pixel[first + k] = values[k]
