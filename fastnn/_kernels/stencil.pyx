"""Depthwise and separable convolution for the usual case: 3x3, stride 1, padded by 1.

These need no window. A vector of channels slides along the input itself with its nine weights in
registers, and on the way back one sweep yields both gradients and writes the result. That takes a
third of the cache traffic of depthwise.pyx.
"""

from libc.string cimport memcpy, memmove

from fastnn._kernels.conv cimport Convolution
from fastnn._kernels.gemm cimport row_major
from fastnn._kernels.operand cimport Lanes, Sink, add_sums, lanes_of, sink_gradient, value_of
from fastnn._kernels.simd cimport (
    LANES,
    TILE_VECTORS,
    add_some,
    load,
    load_some,
    prefetch,
    splat,
    store_some,
    vec,
)
from fastnn._kernels.window cimport Plan, Strip, WindowOp, output_of

cdef enum:
    # The work buffer after Convolution's first: two rows carried over from the last strip, then the
    # depthwise result, which the gradient by it replaces.
    FILTERED = 1
    AHEAD = 16  # floats; the next line of channels is fetched during this one
    SHORT_LINE = 2048  # floats

cdef struct Image:
    Py_ssize_t height, width, channels

cdef struct Column:
    # One vector of channels.
    vec weights[3][3]
    vec bias
    Lanes lanes
    Py_ssize_t left  # channels from here to the end of the block


cdef inline Column column_at(
    const Plan* plan, Py_ssize_t c, Py_ssize_t left, const float* bias
) noexcept nogil:
    cdef Column column
    cdef int i, j
    for i in range(3):
        for j in range(3):
            column.weights[i][j] = load_some(plan.spatial + (3 * i + j) * plan.x.channels + c, left)
    column.bias = load_some(bias + c, left) if bias else splat(0)
    column.lanes, column.left = lanes_of(&plan.x, c), left
    return column


cdef inline void filter_rows(
    const Column* column, Image image, const float* x, Py_ssize_t row, int rows, float* out,
    Py_ssize_t pitch,
) noexcept nogil:
    """Output rows `row` to `row + rows - 1`; `x` and `out` point at the first one's start."""
    cdef vec values[6]
    cdef vec before[4]  # the sums so far of the output before this input pixel,
    cdef vec here[4]  # and of the one at it
    cdef vec done
    cdef Py_ssize_t j, line = image.width * image.channels
    cdef bint has_above = row > 0, has_below = row + rows < image.height
    cdef int r, i
    for r in range(rows):
        before[r] = here[r] = column.bias
    for j in range(image.width):
        for i in range(rows + 2):
            values[i] = splat(0)
            if (i > 0 or has_above) and (i <= rows or has_below):
                values[i] = value_of(&column.lanes, load_some(x + (i - 1) * line, column.left))
                if i > 1:
                    prefetch(x + (i - 1) * line + AHEAD)
        for r in range(rows):
            done, before[r], here[r] = before[r], here[r], column.bias
            for i in range(3):
                done = done + column.weights[i][2] * values[r + i]
                before[r] = before[r] + column.weights[i][1] * values[r + i]
                here[r] = here[r] + column.weights[i][0] * values[r + i]
            if j:
                store_some(out + (r * image.width + j - 1) * pitch, done, column.left)
        x += image.channels
    for r in range(rows):
        store_some(out + ((r + 1) * image.width - 1) * pitch, before[r], column.left)


cdef inline void filter_column(
    Column column, Image image, const Strip* strip, const float* x, float* out, Py_ssize_t pitch
) noexcept nogil:
    cdef Py_ssize_t _image, row, rows, end = strip.row + strip.rows
    for _image in range(strip.images):
        row = strip.row
        while row < end:
            if TILE_VECTORS == 4 and end - row >= 4:  # that takes 32 registers
                rows = 4
                filter_rows(&column, image, x, row, 4, out, pitch)
            elif end - row >= 2:
                rows = 2
                filter_rows(&column, image, x, row, 2, out, pitch)
            else:
                rows = 1
                filter_rows(&column, image, x, row, 1, out, pitch)
            row += rows
            x += rows * image.width * image.channels
            out += rows * image.width * pitch


cdef void filter_strip(
    WindowOp op, const Plan* plan, const Strip* strip, Py_ssize_t channel, Py_ssize_t channels,
    const float* bias, float* out, Py_ssize_t pitch,
) noexcept nogil:
    cdef Image image = Image(op.down.size, op.across.size, op.channels)
    cdef const float* x = plan.x.data + strip.span.pixel * op.channels + channel
    cdef Py_ssize_t c, whole = channels - channels % LANES, line = image.width * image.channels
    if plan.cuts > 1 and line <= SHORT_LINE:  # the rows around may be in another core's cache
        for c from 0 <= c < line by AHEAD:
            prefetch(x - line + c)
            prefetch(x + strip.rows * line + c)
    for c from 0 <= c < whole by LANES:
        filter_column(
            column_at(plan, channel + c, LANES, bias), image, strip, x + c, out + c, pitch
        )
    if whole < channels:
        filter_column(
            column_at(plan, channel + whole, channels - whole, bias), image, strip, x + whole,
            out + whole, pitch,
        )


cdef inline void unfilter_row(
    Column* column, Image image, const float* x, Sink sink, Py_ssize_t at, Py_ssize_t row,
    const float* err, Py_ssize_t pitch, vec[3][3] grads,
) noexcept nogil:
    """One input row, which starts at `at`. `err` points at the output row of that number."""
    cdef vec errs[3]
    cdef vec zero = splat(0)
    cdef vec done, before = zero, here = zero  # gradients by the inputs around the output pixel
    cdef vec previous, current = zero, following  # and their values
    cdef Py_ssize_t j, line = image.width * pitch, left = column.left
    cdef bint has_above = row > 0, has_below = row + 1 < image.height
    cdef int i
    following = value_of(&column.lanes, load_some(x + at, left))
    for j in range(image.width):
        previous, current, following = current, following, zero
        if j + 1 < image.width:
            following = value_of(&column.lanes, load_some(x + at + image.channels, left))
        errs[0] = load(err + line) if has_below else zero  # kernel row 0 saw this row from below
        errs[1] = load(err)
        errs[2] = load(err - line) if has_above else zero
        done, before, here = before, here, zero
        for i in range(3):
            done = done + column.weights[i][0] * errs[i]
            before = before + column.weights[i][1] * errs[i]
            here = here + column.weights[i][2] * errs[i]
            grads[i][0] = grads[i][0] + errs[i] * previous
            grads[i][1] = grads[i][1] + errs[i] * current
            grads[i][2] = grads[i][2] + errs[i] * following
        if sink.data:
            prefetch(sink.data + at + AHEAD)
            if j:
                sink_gradient(&column.lanes, x, sink, at - image.channels, left, done)
        at += image.channels
        err += pitch
    if sink.data:
        sink_gradient(&column.lanes, x, sink, at - image.channels, left, before)


cdef inline void unfilter_column(
    const Plan* plan, const Strip* strip, Image image, Py_ssize_t c, Py_ssize_t left,
    const float* err, Py_ssize_t pitch,
) noexcept nogil:
    cdef Column column = column_at(plan, c, left, NULL)
    cdef vec grads[3][3]
    cdef Sink sink = strip.sink
    cdef const float* x = plan.x.data
    # An input row needs the output row below it, so the input lags the strip by one.
    cdef Py_ssize_t number, row, first = max(strip.row - 1, 0), end = strip.row + strip.rows
    cdef int i, j
    end -= end < image.height
    for i in range(3):
        for j in range(3):
            grads[i][j] = splat(0)
    for number in range(strip.images):
        for row in range(first, end):
            unfilter_row(
                &column, image, x, sink,
                ((strip.image + number) * image.height + row) * image.width * image.channels + c,
                row, err + (number * image.height + row - strip.row) * image.width * pitch, pitch,
                grads,
            )
    add_sums(&column.lanes, sink, image.channels, c, left)
    if strip.learning:
        for i in range(3):
            for j in range(3):
                add_some(strip.spatial_grad + (3 * i + j) * image.channels + c, grads[i][j], left)


cdef inline float* filtered(WindowOp op, const Plan* plan, const Strip* strip) noexcept nogil:
    return strip.work[FILTERED] + 2 * op.across.size * plan.pitch


cdef void unfilter_strip(WindowOp op, const Plan* plan, const Strip* strip) noexcept nogil:
    """From the gradient by the depthwise result to the filter's gradient and the sink."""
    cdef Image image = Image(op.down.size, op.across.size, op.channels)
    cdef Py_ssize_t c, first = strip.span.channel, channels = strip.span.channels
    cdef Py_ssize_t whole = channels - channels % LANES, line = image.width * plan.pitch
    cdef float* err = filtered(op, plan, strip)
    if not strip.warming_up:
        for c from 0 <= c < whole by LANES:
            unfilter_column(plan, strip, image, first + c, LANES, err + c, plan.pitch)
        if whole < channels:
            unfilter_column(
                plan, strip, image, first + whole, channels - whole, err + whole, plan.pitch
            )
    if strip.row + strip.rows < image.height:
        memmove(err - 2 * line, err + (strip.rows - 2) * line, 2 * line * sizeof(float))


cdef inline Py_ssize_t backward_work(WindowOp op, const Plan* plan) noexcept:
    return (plan.pixels + 2 * op.across.size) * plan.pitch


cdef class Depthwise3x3(WindowOp):
    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape)
        self.spatial_size, self.has_window = 9 * channels, False

    cdef void size_work(self, Plan* plan) noexcept:
        plan.work_sizes[FILTERED] = plan.backward * backward_work(self, plan)

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        filter_strip(
            self, plan, strip, strip.span.channel, strip.span.channels, plan.bias,
            output_of(self, plan, strip), self.filters,
        )

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t size = strip.span.pixels * plan.pitch
        memcpy(filtered(self, plan, strip), strip.err, size * sizeof(float))
        unfilter_strip(self, plan, strip)


cdef class Separable3x3(Convolution):
    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape, mixed_taps=1)
        self.spatial_size, self.has_window = 9 * channels, False

    cdef void size_work(self, Plan* plan) noexcept:
        Convolution.size_work(self, plan)
        plan.work_sizes[FILTERED] = (
            backward_work(self, plan) if plan.backward else plan.pixels * plan.pitch
        )

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        filter_strip(self, plan, strip, 0, self.channels, NULL, strip.work[FILTERED], plan.pitch)
        self.mix(plan, strip, row_major(strip.work[FILTERED], plan.pitch))

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef float* rows = filtered(self, plan, strip)
        if strip.learning:
            filter_strip(
                self, plan, strip, strip.span.channel, strip.span.channels, NULL, rows, plan.pitch
            )
            self.learn(plan, strip, row_major(rows, plan.pitch), NULL)
        self.unmix(plan, strip, 0, strip.span.pixels, row_major(rows, plan.pitch))
        unfilter_strip(self, plan, strip)
