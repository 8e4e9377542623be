"""Draws each image's augmentation. A value depends only on the key, the image's position in its
batch and what the value is for, so switching one step on or off never changes another's."""

import numpy as np

cimport numpy as cnp
from libc.math cimport floor, pow, round, sqrt
from libc.stdint cimport uint64_t

from fastnn._kernels.random cimport subkey

cnp.import_array()

_FIELDS = """left top width height order brightness saturation hue contrast noise mirror upend
angle zoom shift_x shift_y weight"""
DRAW = np.dtype([*((name, "f8") for name in _FIELDS.split()), ("key", "u8")])

cdef enum Purpose:
    LEFT, TOP, COLORED, ORDER, BRIGHTNESS, SATURATION, HUE, CONTRAST, NOISY, NOISE
    MIRROR, UPEND, ANGLE, ZOOM, SHIFT_X, SHIFT_Y, WINDOWS

cdef enum:
    WINDOW_TRIES = 10

cdef double LEAST_AREA = 0.08, MOST_STRETCH = 4.0 / 3  # of a distorted crop (arXiv 1409.4842)
cdef double LEAST_CENTRE = 0.7  # of a side: half the area, about as much as their mean


cdef inline double chance(uint64_t key, int purpose) noexcept:
    """Uniform in [0, 1)."""
    return (subkey(key, purpose) >> 11) / 9007199254740992.0


cdef inline double within(uint64_t key, int purpose, double limit) noexcept:
    return (2 * chance(key, purpose) - 1) * limit


cdef cnp.ndarray plain_draws(options, height, width, Py_ssize_t count):
    """Windows of the output's size, and no other step."""
    cdef cnp.ndarray draws = np.zeros(count, DRAW)
    cdef Draw* rows = <Draw*>cnp.PyArray_DATA(draws)
    cdef double out_height, out_width
    cdef Py_ssize_t i
    out_height, out_width = options._output_size(height, width)
    for i in range(count):
        rows[i].height, rows[i].width = out_height, out_width
        rows[i].order, rows[i].zoom, rows[i].weight = -1, 1, 1
    return draws


cdef double room_for(const Draw* draw, double height, double width) noexcept:
    """The factor that makes the window the largest of its shape that fits."""
    return min(height / draw.height, width / draw.width)


cdef void scale_window(Draw* draw, double scale) noexcept:
    draw.height, draw.width = max(round(scale * draw.height), 1), max(round(scale * draw.width), 1)


cdef void distort_window(Draw* draw, uint64_t key, double height, double width) noexcept:
    cdef double area, aspect, across, down
    cdef int attempt
    for attempt in range(WINDOW_TRIES):
        area = height * width * (1 - (1 - LEAST_AREA) * chance(key, WINDOWS + 2 * attempt))
        aspect = pow(MOST_STRETCH, within(key, WINDOWS + 2 * attempt + 1, 1))
        aspect *= draw.width / draw.height
        across, down = round(sqrt(area * aspect)), round(sqrt(area / aspect))
        if 1 <= across <= width and 1 <= down <= height:
            draw.height, draw.width = down, across
            return
    scale_window(draw, room_for(draw, height, width))


def central_draws(options, Py_ssize_t height, Py_ssize_t width, Py_ssize_t count):
    """The centre crop. Beside distorted crops it is resampled, where it would not fit or would
    show much less of an image than they do."""
    cdef cnp.ndarray draws = plain_draws(options, height, width, count)
    cdef Draw* rows = <Draw*>cnp.PyArray_DATA(draws)
    cdef Py_ssize_t i, pad = options.pad
    cdef bint distorted = options.crop == "distorted"
    cdef double room
    for i in range(count):
        if distorted:
            room = room_for(&rows[i], height + 2 * pad, width + 2 * pad)
            scale_window(&rows[i], min(room, max(LEAST_CENTRE * room, 1)))
        rows[i].top = floor((height - rows[i].height) / 2)
        rows[i].left = floor((width - rows[i].width) / 2)
    return draws


def random_draws(
    options, Py_ssize_t height, Py_ssize_t width, uint64_t key, uint64_t member, positions
):
    """For the images at `positions` of a batch, which is this `member` of its group. Members share
    only their mixup weights, as they share their labels."""
    cdef cnp.ndarray draws = plain_draws(options, height, width, len(positions))
    cdef Draw* draw = <Draw*>cnp.PyArray_DATA(draws)
    cdef double pad = options.pad, rotate = options.rotate
    cdef double shift = options.shift, zoom = options.zoom
    cdef double colored = options.color_aug_probability, noisy = options.noise_probability
    cdef bint mirror = options.horizontal_flip, upend = options.vertical_flip
    cdef bint one_window = options.crop == "batch", distorted = options.crop == "distorted"
    cdef uint64_t position, own, window, batch = subkey(key, member)
    for position in positions.tolist():
        own = subkey(batch, position)
        window = subkey(batch, 0) if one_window else own
        draw.shift_x = within(own, SHIFT_X, shift * draw.width)
        draw.shift_y = within(own, SHIFT_Y, shift * draw.height)
        draw.angle, draw.zoom = within(own, ANGLE, rotate), 1 + within(own, ZOOM, zoom)
        draw.mirror = mirror and chance(own, MIRROR) < 0.5
        draw.upend = upend and chance(own, UPEND) < 0.5
        if distorted:
            distort_window(draw, own, height + 2 * pad, width + 2 * pad)
        draw.left = floor(chance(window, LEFT) * (width + 2 * pad - draw.width + 1)) - pad
        draw.top = floor(chance(window, TOP) * (height + 2 * pad - draw.height + 1)) - pad
        if chance(own, COLORED) < colored:
            draw.order = floor(4 * chance(own, ORDER))
            draw.brightness, draw.hue = within(own, BRIGHTNESS, 32.0 / 255), within(own, HUE, 0.2)
            draw.saturation = 1 + within(own, SATURATION, 0.5)
            draw.contrast = 1 + within(own, CONTRAST, 0.5)
        if chance(own, NOISY) < noisy:
            draw.noise, draw.key = 50.0 / 255, subkey(own, NOISE)
        draw += 1
    if options.mixup and len(positions):
        weights = np.random.default_rng(key).beta(options.mixup, options.mixup, positions.max() + 1)
        draws["weight"] = weights[positions]
    return draws
