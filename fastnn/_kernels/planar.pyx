"""Convolution with so few channels and filters that neither would fill a vector.

Pixels go across the vectors instead. The window is transposed into planes, one for each channel and
phase of the stride, in which a tap is a constant offset. Outputs are laid out as one such plane is,
so the ends of its lines are computed too, and ignored.
"""

from libc.string cimport memset

from fastnn._kernels.dots cimport Dots, dot_products
from fastnn._kernels.gemm cimport (
    Matrix,
    Product,
    every,
    listed,
    multiply,
    padded_rows,
    product_of,
    row_major,
    transposed,
)
from fastnn._kernels.operand cimport is_thin
from fastnn._kernels.simd cimport (
    CACHE_LINE,
    LANES,
    PANEL,
    ceil_div,
    load_some,
    round_up,
    splat,
    store_some,
    transpose,
    vec,
)
from fastnn._kernels.window cimport Plan, Strip, WindowOp, as_table

cdef enum:
    STRIP_FLOATS = 16384  # a strip's input and output together
    MOST_PHASES = 16  # going back, each of them looks through all the taps
    TRANSPOSE_COST = 8  # of a vector, counted in multiply-adds of vectors

cdef enum:  # the work buffers
    INPUTS  # (phases x channels) planes
    OUTPUTS  # a plane for each filter, after a margin of zeros
    INPUT_ERRS  # the gradient by one phase of the INPUTS
    TABLES

cdef struct Tap:
    Py_ssize_t phase  # of the stride, whose planes it reads
    Py_ssize_t reach  # how far after an output's position

cdef struct Layout:
    Py_ssize_t lines, width  # of an image in a plane
    Py_ssize_t margin  # how far a patch reaches past its first pixel
    Py_ssize_t size  # from one plane to the next


def suits_planes(geometry, Py_ssize_t channels, Py_ssize_t filters):
    """Whether it beats a convolution that spends a vector on each weight of a filter."""
    cdef double depth = geometry.kernel[0] * geometry.kernel[1] * channels
    cdef double phases = geometry.stride[0] * geometry.stride[1]
    cdef double inputs = phases * ceil_div(channels, LANES)
    if phases > MOST_PHASES or channels >= 2 * LANES or geometry.skips_lines():
        return False
    return geometry.overhang() * (depth * filters / LANES + TRANSPOSE_COST * inputs) < depth


cdef void transpose_rows(
    const float* source, Py_ssize_t source_step, Py_ssize_t rows, Py_ssize_t columns,
    float* target, Py_ssize_t target_step, const float* bias,
) noexcept nogil:
    """target[j, i] = source[i, j] + bias[i]"""
    cdef vec square[LANES]
    cdef vec addend
    cdef Py_ssize_t i, j
    cdef int k
    for i from 0 <= i < rows by LANES:
        addend = load_some(bias + i, rows - i) if bias else splat(0)
        for j from 0 <= j < columns by LANES:
            for k in range(LANES):
                square[k] = splat(0)
                if i + k < rows:
                    square[k] = load_some(source + (i + k) * source_step + j, columns - j)
            transpose(square)
            for k in range(LANES):
                if j + k < columns:
                    store_some(target + (j + k) * target_step + i, square[k] + addend, rows - i)


cdef class Planar(WindowOp):
    """Mixing weights: (taps, channels, filters)."""

    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape)
        self.mixing_size, self.compact = self.taps * channels * filters, is_thin(channels)
        self.forward_window = channels
        pixels = STRIP_FLOATS // (channels * self.down.stride * self.across.stride + filters)
        # Each strip also stages, and goes back through, the lines that it shares.
        tall = 2 * self.down.extra // self.down.stride * self.across.out
        self.forward_pixels = self.backward_pixels = max(pixels, tall, 4 * PANEL)
        self.least_pixels = 4 * PANEL

    cdef Layout layout(self, const Plan* plan) noexcept nogil:
        cdef Layout layout
        layout.lines = ceil_div(plan.lines, self.down.stride)
        layout.width = ceil_div(plan.width, self.across.stride)
        layout.margin = self.tap_at(self.taps - 1, layout.width).reach
        layout.size = plan.images * layout.lines * layout.width + layout.margin + PANEL
        layout.size = (ceil_div(layout.size, CACHE_LINE) | 1) * CACHE_LINE  # in different sets
        return layout

    cdef Tap tap_at(self, Py_ssize_t number, Py_ssize_t width) noexcept nogil:
        cdef Py_ssize_t i = number // self.across.kernel * self.down.dilation
        cdef Py_ssize_t j = number % self.across.kernel * self.across.dilation
        return Tap(
            i % self.down.stride * self.across.stride + j % self.across.stride,
            i // self.down.stride * width + j // self.across.stride,
        )

    cdef Py_ssize_t position(
        self, Layout layout, const Strip* strip, Py_ssize_t pixel
    ) noexcept nogil:
        """Of one of the strip's outputs."""
        cdef Py_ssize_t row = pixel // self.across.out
        row = row // strip.rows * layout.lines + row % strip.rows
        return row * layout.width + pixel % self.across.out

    cdef void size_work(self, Plan* plan) noexcept:
        cdef Layout layout = self.layout(plan)
        cdef Py_ssize_t phases = self.down.stride * self.across.stride
        plan.work_sizes[INPUTS] = phases * self.channels * layout.size
        plan.work_sizes[OUTPUTS] = (1 + self.filters) * layout.size
        plan.work_sizes[INPUT_ERRS] = plan.want_input * self.channels * layout.size
        plan.work_sizes[TABLES] = 4 * self.taps * max(self.channels, self.filters)

    cdef void transpose_phase(
        self, const Plan* plan, const Strip* strip, Py_ssize_t phase, Py_ssize_t channels,
        float* planes, bint back,
    ) noexcept nogil:
        """From a phase of the window to its planes, or `back` from their gradient to its."""
        cdef Layout layout = self.layout(plan)
        cdef Py_ssize_t top = phase // self.across.stride, left = phase % self.across.stride
        cdef Py_ssize_t lines = strip.rows * self.down.stride + self.down.extra
        cdef Py_ssize_t rows = ceil_div(lines - top, self.down.stride), images = strip.images
        cdef Py_ssize_t count = ceil_div(plan.width - left, self.across.stride)
        cdef Py_ssize_t image, row, step = self.across.stride * plan.pitch
        cdef float* pixels
        cdef float* plane
        if self.down.stride == self.across.stride == 1:  # all lines are one run
            images, rows, count = 1, 1, images * rows * count
        for image in range(images):
            for row in range(rows):
                pixels = (strip.err_window if back else strip.window) + plan.pitch * (
                    (image * plan.lines + top + row * self.down.stride) * plan.width + left
                )
                plane = planes + (image * layout.lines + row) * layout.width
                if back:
                    transpose_rows(plane, layout.size, channels, count, pixels, step, NULL)
                else:
                    transpose_rows(pixels, step, count, channels, plane, layout.size, NULL)

    cdef const Py_ssize_t* stage_planes(
        self, const Plan* plan, Strip* strip, Py_ssize_t channel, Py_ssize_t channels
    ) noexcept nogil:
        """Fills the INPUTS, and tells where each tap and channel starts in them."""
        cdef Layout layout = self.layout(plan)
        cdef Py_ssize_t* starts = as_table(strip.work[TABLES])
        cdef Py_ssize_t phase, tap, c, block = channels * layout.size
        cdef Tap at
        cdef float* planes
        self.stage(plan, strip, channel, channels)
        for phase in range(self.down.stride * self.across.stride):
            planes = strip.work[INPUTS] + phase * block
            self.transpose_phase(plan, strip, phase, channels, planes, False)
        for tap in range(self.taps):
            at = self.tap_at(tap, layout.width)
            for c in range(channels):
                starts[tap * channels + c] = at.phase * block + at.reach + c * layout.size
        return starts

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Layout layout = self.layout(plan)
        cdef Py_ssize_t length = self.position(layout, strip, strip.span.pixels - 1) + 1
        cdef Py_ssize_t count, pixel = strip.wanted.pixel, end = pixel + strip.wanted.pixels
        cdef float* outputs = strip.work[OUTPUTS]
        cdef Product product = product_of(
            self.filters, round_up(length, PANEL), self.taps * self.channels,
            transposed(row_major(plan.mixing, self.filters)), padded_rows(strip.work[INPUTS], 0),
            row_major(outputs, layout.size),
        )
        product.b_rows = self.stage_planes(plan, strip, 0, self.channels)
        product.ahead = &strip.ahead
        multiply(&product)
        while pixel < end:
            count = min(self.across.out - pixel % self.across.out, end - pixel)
            transpose_rows(
                outputs + self.position(layout, strip, pixel - strip.span.pixel), layout.size,
                self.filters, count, plan.out + pixel * self.filters, self.filters, plan.bias,
            )
            pixel += count

    cdef void begin_block(self, const Plan* plan, Strip* strip) noexcept nogil:
        """What no input fills is multiplied by zeros, and so must be finite."""
        memset(strip.work[INPUTS], 0, plan.work_sizes[INPUTS] * sizeof(float))

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Layout layout = self.layout(plan)
        cdef Py_ssize_t pixel, phase, channels = strip.span.channels
        cdef float* errs = strip.work[OUTPUTS] + layout.size
        memset(strip.work[OUTPUTS], 0, plan.work_sizes[OUTPUTS] * sizeof(float))
        for pixel from 0 <= pixel < strip.span.pixels by self.across.out:
            transpose_rows(
                strip.err + pixel * plan.err_pitch, plan.err_pitch, self.across.out, self.filters,
                errs + self.position(layout, strip, pixel), layout.size, NULL,
            )
        if strip.learning:
            self.learn(plan, strip, errs)
        for phase in range(self.down.stride * self.across.stride if plan.want_input else 0):
            self.unmix(plan, strip, errs, phase)
            self.transpose_phase(plan, strip, phase, channels, strip.work[INPUT_ERRS], True)

    cdef void learn(self, const Plan* plan, Strip* strip, const float* errs) noexcept nogil:
        """The gradient by a weight is the dot product of two planes."""
        cdef Layout layout = self.layout(plan)
        cdef Py_ssize_t tap, c, first = strip.span.channel, channels = strip.span.channels
        cdef const Py_ssize_t* starts = self.stage_planes(plan, strip, first, channels)
        cdef Py_ssize_t* rows = as_table(strip.work[TABLES]) + self.taps * channels
        for tap in range(self.taps):
            for c in range(channels):
                rows[tap * channels + c] = (tap * self.channels + first + c) * self.filters
        cdef Dots dots = Dots(
            self.taps * channels, self.filters, 1,
            self.position(layout, strip, strip.span.pixels - 1) + 1,
            Matrix(strip.work[INPUTS], listed(starts), every(1)), row_major(errs, layout.size),
            Matrix(strip.mixing_grad, listed(rows), every(1)), NULL, not strip.first,
        )
        dot_products(&dots)

    cdef void unmix(
        self, const Plan* plan, Strip* strip, const float* errs, Py_ssize_t phase
    ) noexcept nogil:
        """Writes the INPUT_ERRS, from the taps that read this phase."""
        cdef Layout layout = self.layout(plan)
        cdef Py_ssize_t* starts = as_table(strip.work[TABLES])
        cdef Py_ssize_t* columns = starts + self.taps * self.filters
        cdef Py_ssize_t tap, f, depth = 0
        cdef Tap at
        for tap in range(self.taps):
            at = self.tap_at(tap, layout.width)
            if at.phase == phase:
                for f in range(self.filters):
                    starts[depth + f] = f * layout.size - at.reach
                    columns[depth + f] = tap * self.channels * self.filters + f
                depth += self.filters
        cdef Py_ssize_t lines = strip.images * layout.lines - plan.rows + strip.rows
        cdef float* weights = <float*>plan.mixing + strip.span.channel * self.filters
        cdef Product product = product_of(
            strip.span.channels, round_up(lines * layout.width, PANEL), depth,
            Matrix(weights, every(self.filters), listed(columns)), padded_rows(errs, 0),
            row_major(strip.work[INPUT_ERRS], layout.size),
        )
        product.b_rows, product.ahead = starts, &strip.ahead
        if depth:
            multiply(&product)
        else:
            memset(strip.work[INPUT_ERRS], 0, plan.work_sizes[INPUT_ERRS] * sizeof(float))
