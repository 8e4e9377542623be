"""Renders a batch of augmented images from their draws, in one pass.

A thread takes an image through every step, in strips of rows that stay in L1. Only three steps need
more than a strip, and keep a whole image in scratch: contrast for its mean, the warp, and mixup.
Flips happen as rows are read, and rows that need only those and the preprocessing skip the strip.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport M_PI, cos, sin
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from fastnn._kernels.color cimport join_rgb, plane_sum, rescale, saturate, split_rgb, turn_hue
from fastnn._kernels.draws cimport Draw
from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.parallel cimport Job
from fastnn._kernels.pixel_rows cimport Levels, copy_row
from fastnn._kernels.random cimport normal_pair
from fastnn._kernels.resample cimport Picture, fetch_line, sample_row, source_place, stretch_row
from fastnn._kernels.simd cimport (
    LANES,
    at_least,
    at_most,
    ceil_div,
    load,
    prefetch,
    round_up,
    splat,
    store,
    vec,
)

cnp.import_array()

cdef enum:
    STRIP = 3072  # floats; a strip, its planes and its source fit L1
    CACHED = 1 << 20  # floats; the warp of a larger image waits for memory
    LINE = 64  # bytes in a cache line
    ROWS_AHEAD = 4  # are fetched from memory meanwhile

cdef const char* ORDERS = b"BSHC" b"SBCH" b"CHBS" b"HSCB"


@cython.final
cdef class Rendering(Job):
    """An item is an image."""

    cdef object arrays  # keeps what the pointers point to
    cdef const char* source
    cdef const Draw* draws
    cdef float* out
    cdef Py_ssize_t images, in_height, in_width, value_bytes
    cdef Py_ssize_t height, width, channels, row, size  # of the output; the last two in floats
    cdef bint nearest, mixes
    cdef float black, white
    cdef cnp.ndarray tables
    cdef Levels preprocessed, raw
    cdef Py_ssize_t period, strip_rows, plane, pitch
    # Places in the scratch.
    cdef Py_ssize_t strip, lines, offsets, weights, planes, canvas, pending, scratch_size

    def __init__(self, cnp.ndarray pixels, cnp.ndarray draws, cnp.ndarray out, bint nearest):
        self.arrays, self.nearest = (pixels, draws, out), nearest
        self.source = <char*>cnp.PyArray_DATA(pixels)
        self.draws = <Draw*>cnp.PyArray_DATA(draws)
        self.images, self.value_bytes = pixels.shape[0], cnp.PyArray_ITEMSIZE(pixels)
        self.in_height, self.in_width = pixels.shape[1], pixels.shape[2]
        self.height, self.width = out.shape[1], out.shape[2]
        self.channels = pixels.shape[3] if pixels.ndim == 4 else 1
        self.row = self.width * self.channels
        self.size = self.height * self.row
        self.out = floats(out, self.images * self.size)
        self.pitch = self.row + 2 * self.channels  # two pixels of 0 lie between the canvas's rows
        self.strip_rows = min(max(STRIP // self.row, 1), self.height)
        self.plane = round_up(self.strip_rows * self.width, LANES)

    cdef set_levels(self, list scaling, Py_ssize_t widest):
        """Long enough for any row, and for the period after which `finish` starts over."""
        self.period = 2 * LANES * self.channels
        cdef Py_ssize_t i, channel, size = max(self.period, widest * self.channels)
        cdef float gain, bias
        self.tables = empty((5, size))
        cdef float* gains = data_of(self.tables)
        self.preprocessed = Levels(gains, gains + size, gains + 2 * size)
        self.raw = Levels(gains + 3 * size, gains + 4 * size, gains + 2 * size)
        for channel in range(self.channels):
            gain, bias = scaling[channel]
            for i from channel <= i < size by self.channels:
                gains[i], gains[size + i], gains[2 * size + i] = gain, bias, channel
                gains[3 * size + i], gains[4 * size + i] = 1, 0

    def start(self, float black, float white, list scaling):
        cdef bint colors = False, warps = False
        cdef Py_ssize_t i, widest = self.width
        for i in range(self.images):
            colors |= self.draws[i].order >= 0
            warps |= is_warped(&self.draws[i])
            self.mixes |= self.draws[i].weight != 1
            widest = max(widest, <Py_ssize_t>self.draws[i].width)
        self.black, self.white = black, white
        self.set_levels(scaling, widest)
        self.reserve(1)  # the number of the image that `pending` holds
        self.strip = self.reserve(self.plane * self.channels)
        self.lines = self.reserve(2 * (widest + 1) * self.channels)
        self.offsets, self.weights = self.reserve(self.width), self.reserve(self.width)
        cdef Py_ssize_t strips = ceil_div(self.height, self.strip_rows)
        self.planes = self.reserve(colors * strips * self.plane * self.channels)
        self.canvas = self.reserve(warps * ((self.height + 3) * self.pitch + self.channels))
        self.pending = self.reserve(self.mixes * self.size)
        self.run(self.images, (0.25 + colors + warps) * self.images * self.size, self.scratch_size)

    cdef Py_ssize_t reserve(self, Py_ssize_t size) noexcept:
        """Each part of the scratch has room for loops that overshoot by two vectors."""
        cdef Py_ssize_t place = self.scratch_size
        self.scratch_size += round_up(size, LANES) + 2 * LANES
        return place

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef float* image = self.out + item * self.size
        self.make(item, image, scratch)
        if not self.mixes:
            return
        # A thread mostly takes images in order, so it has kept the one before from its last item.
        cdef float* before = scratch + self.pending
        cdef Py_ssize_t i, kept, previous = (item or self.images) - 1
        memcpy(&kept, scratch + 1, sizeof(kept))
        if not scratch[0] or kept != previous:
            self.make(previous, before, scratch)
        cdef float own, weight = self.draws[item].weight
        for i in range(self.size):
            own = image[i]
            image[i], before[i] = weight * own + (1 - weight) * before[i], own
        scratch[0] = 1
        memcpy(scratch + 1, &item, sizeof(item))

    cdef void make(self, Py_ssize_t item, float* image, float* scratch) noexcept nogil:
        """Every step but mixup."""
        cdef const Draw* draw = &self.draws[item]
        cdef float* canvas = scratch + self.canvas
        cdef bint warped = is_warped(draw)
        cdef float* target = canvas + self.pitch + self.channels if warped else image
        cdef Py_ssize_t y, pitch = self.pitch if warped else self.row
        if draw.order >= 0 or draw.noise or self.resamples(draw):
            self.make_in_strips(item, target, pitch, scratch)
        else:
            for y in range(self.height):
                fetch(target + (y + 1) * pitch, self.row * sizeof(float))
                self.read_row(item, y, target + y * pitch, self.preprocessed)
        if warped:
            self.clear_border(canvas)
            self.warp(draw, canvas, image)

    cdef void make_in_strips(
        self, Py_ssize_t item, float* target, Py_ssize_t pitch, float* scratch
    ) noexcept nogil:
        cdef const Draw* draw = &self.draws[item]
        cdef float* strip = scratch + self.strip
        cdef Py_ssize_t top, rows, y
        cdef double[3] means
        if self.resamples(draw):
            self.find_columns(draw, scratch)
        if draw.order >= 0:
            self.color_to_contrast(item, means, scratch)
        for top from 0 <= top < self.height by self.strip_rows:
            rows = min(self.strip_rows, self.height - top)
            if draw.order >= 0:
                self.color_from_contrast(draw, top, means, scratch)
            else:
                self.crop(item, top, strip, scratch)
            self.finish(draw, strip, top * self.row, rows * self.row)
            for y in range(rows):
                memcpy(target + (top + y) * pitch, strip + y * self.row, self.row * sizeof(float))

    cdef inline bint resamples(self, const Draw* draw) noexcept nogil:
        return draw.width != self.width or draw.height != self.height

    cdef void find_columns(self, const Draw* draw, float* scratch) noexcept nogil:
        """Where each column of the output lies in the window."""
        cdef int* offsets = <int*>(scratch + self.offsets)
        cdef double place, scale = draw.width / self.width
        cdef Py_ssize_t x
        for x in range(self.width):
            place = source_place(x, scale, draw.width, self.nearest)
            offsets[x], scratch[self.weights + x] = <int>place * self.channels, place - <int>place

    cdef void crop(
        self, Py_ssize_t item, Py_ssize_t top, float* strip, float* scratch
    ) noexcept nogil:
        """The strip of the window that starts at the output's row `top`."""
        cdef const Draw* draw = &self.draws[item]
        cdef Py_ssize_t i, y, rows = min(self.strip_rows, self.height - top)
        if not self.resamples(draw):
            for y in range(rows):
                self.read_row(item, top + y, strip + y * self.row, self.raw)
            return
        cdef Py_ssize_t size = <Py_ssize_t>draw.width * self.channels
        cdef float* upper = scratch + self.lines
        cdef float* lower = upper + size + self.channels
        cdef const int* offsets = <int*>(scratch + self.offsets)
        cdef const float* weights = scratch + self.weights
        cdef double place
        cdef float down
        memset(upper + size, 0, self.channels * sizeof(float))  # a pixel that gets no weight
        for y in range(rows):
            place = source_place(top + y, draw.height / self.height, draw.height, self.nearest)
            down = place - <int>place
            self.read_row(item, <int>place, upper, self.raw)
            if down:
                self.read_row(item, <int>place + 1, lower, self.raw)
                for i in range(size):
                    upper[i] += down * (lower[i] - upper[i])
            stretch_row(upper, offsets, weights, strip + y * self.row, self.width, self.channels)

    cdef void read_row(
        self, Py_ssize_t item, Py_ssize_t y, float* target, Levels levels
    ) noexcept nogil:
        """Row `y` of the flipped window, black where it lies in the padding."""
        cdef const Draw* draw = &self.draws[item]
        cdef Py_ssize_t i, left = <Py_ssize_t>draw.left, width = <Py_ssize_t>draw.width
        cdef Py_ssize_t start = max(-left, 0), end = min(self.in_width - left, width)
        cdef Py_ssize_t channels = self.channels, pixel_bytes = channels * self.value_bytes
        cdef bint mirror = draw.mirror != 0
        cdef float black = self.black
        y = <Py_ssize_t>(draw.top + (draw.height - 1 - y if draw.upend else y))
        if not 0 <= y < self.in_height or end <= start:
            start = end = 0
        cdef Py_ssize_t before = width - end if mirror else start
        for i in range(before * channels):
            target[i] = black * levels.gains[i] + levels.biases[i]
        for i in range((before + end - start) * channels, width * channels):
            target[i] = black * levels.gains[i] + levels.biases[i]
        if start == end:
            return
        cdef Py_ssize_t first = (item * self.in_height + y) * self.in_width + left + start
        cdef Py_ssize_t ahead = (-ROWS_AHEAD if draw.upend else ROWS_AHEAD) * self.in_width
        cdef const char* values = self.source + first * pixel_bytes
        fetch(<const void*>(<size_t>values + ahead * pixel_bytes), (end - start) * pixel_bytes)
        target += before * channels
        if self.value_bytes == 1:
            copy_row(<const uint8_t*>values, target, end - start, channels, mirror, levels)
        else:
            copy_row(<const float*>values, target, end - start, channels, mirror, levels)

    cdef float* planes_at(self, Py_ssize_t top, float* scratch) noexcept nogil:
        return scratch + self.planes + top // self.strip_rows * self.plane * self.channels

    cdef void color_to_contrast(
        self, Py_ssize_t item, double* means, float* scratch
    ) noexcept nogil:
        """Leaves every strip's planes as contrast finds them, and each channel's mean."""
        cdef const Draw* draw = &self.draws[item]
        cdef Py_ssize_t top, channel, pixels
        cdef float* planes
        means[0] = means[1] = means[2] = 0
        for top from 0 <= top < self.height by self.strip_rows:
            planes = self.planes_at(top, scratch)
            if self.channels == 1:
                self.crop(item, top, planes, scratch)
            else:
                self.crop(item, top, scratch + self.strip, scratch)
                split_rgb(scratch + self.strip, planes, self.plane)
            self.recolor(draw, planes, NULL)
            pixels = min(self.strip_rows, self.height - top) * self.width
            for channel in range(self.channels):
                means[channel] += plane_sum(planes + channel * self.plane, pixels)
        for channel in range(self.channels):
            means[channel] /= self.height * self.width

    cdef void color_from_contrast(
        self, const Draw* draw, Py_ssize_t top, const double* means, float* scratch
    ) noexcept nogil:
        cdef float* planes = self.planes_at(top, scratch)
        self.recolor(draw, planes, means)
        if self.channels == 1:
            memcpy(scratch + self.strip, planes, self.plane * sizeof(float))
        else:
            join_rgb(planes, scratch + self.strip, self.plane)

    cdef void recolor(self, const Draw* draw, float* planes, const double* means) noexcept nogil:
        """Without `means`, the steps before contrast. With them, contrast and the rest."""
        cdef Py_ssize_t i, channel, size = self.plane
        cdef bint reached = False
        cdef char step
        for i in range(4):
            step = ORDERS[4 * <int>draw.order + i]
            reached |= step == b"C"
            if reached != (means != NULL):
                continue
            if step == b"B":
                rescale(planes, size * self.channels, 1, draw.brightness * self.span())
            elif step == b"C":
                for channel in range(self.channels):
                    rescale(
                        planes + channel * size,
                        size,
                        draw.contrast,
                        (1 - draw.contrast) * means[channel],
                    )
            elif step == b"S" and self.channels == 3:
                saturate(planes, size, draw.saturation, self.black)
            elif step == b"H" and self.channels == 3:
                turn_hue(planes, size, draw.hue)

    cdef inline float span(self) noexcept nogil:
        return self.white - self.black

    cdef void finish(
        self, const Draw* draw, float* strip, Py_ssize_t position, Py_ssize_t size
    ) noexcept nogil:
        """Noise, the clip and the preprocessing. The strip starts at `position` of its image."""
        cdef bint noisy = draw.noise != 0, clips = noisy or draw.order >= 0
        cdef vec black = splat(self.black), white = splat(self.white)
        cdef vec value, sigma = splat(draw.noise * self.span())
        cdef vec[2] noise
        cdef const float* gains = self.preprocessed.gains
        cdef const float* biases = self.preprocessed.biases
        cdef uint64_t key = draw.key
        cdef Py_ssize_t i, half, phase = 0, period = self.period
        for i from 0 <= i < size by 2 * LANES:
            if noisy:  # twice the position, so that a strip's last pair overlaps no other's
                noise[0] = normal_pair(key, <uint32_t>(2 * position + i), &noise[1])
            for half in range(2):
                value = load(strip + i + half * LANES)
                if noisy:
                    value = value + sigma * noise[half]
                if clips:
                    value = at_most(at_least(value, black), white)
                store(strip + i + half * LANES, value * load(gains + phase) + load(biases + phase))
                phase += LANES
            if phase == period:
                phase = 0

    cdef void clear_border(self, float* canvas) noexcept nogil:
        """One pixel before the image and two after it, on both axes."""
        cdef Py_ssize_t y, pitch = self.pitch, pixel = self.channels
        memset(canvas, 0, (pitch + pixel) * sizeof(float))
        for y in range(2, self.height + 2):
            memset(canvas + y * pitch - pixel, 0, 2 * pixel * sizeof(float))
        memset(canvas + (self.height + 1) * pitch, 0, (2 * pitch + pixel) * sizeof(float))

    cdef void warp(self, const Draw* draw, const float* canvas, float* image) noexcept nogil:
        """Turns and zooms about the centre, then shifts: each pixel looks up where it came from."""
        cdef Picture picture = Picture(
            canvas, self.pitch, self.channels, self.width + 1, self.height + 1, self.nearest
        )
        cdef double along = cos(draw.angle * M_PI / 180) / draw.zoom
        cdef double aside = sin(draw.angle * M_PI / 180) / draw.zoom
        cdef double middle_x = (self.width - 1) / 2.0, middle_y = (self.height - 1) / 2.0
        cdef double across = -middle_x - draw.shift_x, down, x, y, later_x, later_y
        cdef Py_ssize_t row
        for row in range(self.height):
            down = row - middle_y - draw.shift_y
            x = 1 + middle_x + along * across - aside * down
            y = 1 + middle_y + aside * across + along * down
            if self.size > CACHED:
                later_x, later_y = x - ROWS_AHEAD * aside, y + ROWS_AHEAD * along
                fetch_line(picture, later_x, later_y, along, aside, self.width)
            sample_row(picture, x, y, along, aside, image + row * self.row, self.width)


cdef inline bint is_warped(const Draw* draw) noexcept nogil:
    return draw.angle != 0 or draw.zoom != 1 or draw.shift_x != 0 or draw.shift_y != 0


cdef inline void fetch(const void* start, Py_ssize_t size) noexcept nogil:
    """Starts to bring `size` bytes into the cache. Any address is safe."""
    cdef Py_ssize_t i
    for i from 0 <= i < size + LINE by LINE:
        prefetch(<const void*>(<size_t>start + i))
