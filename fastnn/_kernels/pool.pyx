"""Max and average pooling.

Batch norm and ReLU keep or reverse the order within a channel, so a max-pool chooses among the raw
inputs and applies them to its choice alone. It has no backward pass: see `Route`.
"""

from libc.math cimport NAN
from libc.string cimport memset

from fastnn._kernels.axis cimport Reach, reach_of
from fastnn._kernels.gemm cimport pitch_for
from fastnn._kernels.memory cimport empty
from fastnn._kernels.operand cimport (
    Choices,
    Lanes,
    Span,
    add_column_sums,
    is_thin,
    lanes_of,
    read,
    repeat_row,
    value_of,
    write_gradient,
)
from fastnn._kernels.simd cimport (
    CACHE_LINE,
    LANES,
    at_least,
    ceil_div,
    choose,
    is_nan,
    less,
    load,
    load_some,
    mask,
    prefetch,
    splat,
    store,
    store_some,
    vec,
)
from fastnn._kernels.window cimport STREAMING_BLOCK, Plan, Strip, WindowOp, output_of

cdef enum:
    RUN_FLOATS = 4096  # of a global average, summed at a time
    AHEAD = 1024  # floats

cdef struct Patch:
    const float* first
    Py_ssize_t rows, columns, line, pitch
    float tap, taps_across  # the first input's tap (see `Route`), and the image's width


cdef inline void choose_maximum(
    const Plan* plan, Patch patch, Py_ssize_t at, Py_ssize_t c, Py_ssize_t left
) noexcept nogil:
    """For one vector of channels. The first of equal inputs wins."""
    cdef Lanes lanes = lanes_of(&plan.x, c)
    cdef vec sign = choose(less(lanes.scale, splat(0)), splat(-1), splat(1))
    cdef vec value, best = load_some(patch.first + c, left) * sign, tap = splat(0)
    cdef vec here
    cdef mask any_nan = is_nan(best)
    cdef Py_ssize_t i, j
    for i in range(patch.rows):
        here = splat(i * patch.taps_across if i else 1)
        for j in range(i == 0, patch.columns):
            value = load_some(patch.first + i * patch.line + j * patch.pitch + c, left) * sign
            tap, here = choose(less(best, value), here, tap), here + splat(1)
            best, any_nan = at_least(best, value), any_nan | is_nan(value)
    best = choose(any_nan, splat(NAN), best * sign)
    store_some(plan.out + at + c, value_of(&lanes, best), left)
    prefetch(plan.out + at + c + AHEAD // 2)
    if plan.chosen_taps:
        store_some(plan.chosen_taps + at + c, tap + splat(patch.tap), left)
        prefetch(plan.chosen_taps + at + c + AHEAD // 2)
    if plan.chosen_values:
        store_some(plan.chosen_values + at + c, best, left)
        prefetch(plan.chosen_values + at + c + AHEAD // 2)


cdef inline void average(
    const Plan* plan, Patch patch, Py_ssize_t at, Py_ssize_t c, Py_ssize_t left
) noexcept nogil:
    """For one vector of channels, line by line, which keeps large sums accurate."""
    cdef Lanes lanes = lanes_of(&plan.x, c)
    cdef vec line_total, total = splat(0)
    cdef Py_ssize_t _i, j
    cdef const float* line = patch.first + c
    for _i in range(patch.rows):
        line_total = splat(0)
        for j in range(patch.columns):
            line_total = line_total + value_of(&lanes, load_some(line + j * patch.pitch, left))
        total = total + line_total
        line += patch.line
    store_some(plan.out + at + c, total * splat(1.0 / (patch.rows * patch.columns)), left)


cdef inline void pool_patch(
    const Plan* plan, Patch patch, Py_ssize_t at, Span span, bint averages, int side
) noexcept nogil:
    cdef Py_ssize_t c, end = span.channel + span.channels, whole = end - span.channels % LANES
    if side:  # a constant, which unrolls the loops
        patch.rows = patch.columns = side
        for c from 0 <= c < 2 * patch.pitch by CACHE_LINE:
            prefetch(patch.first + (side - 2) * patch.line + c + AHEAD)
            prefetch(patch.first + (side - 1) * patch.line + c + AHEAD)
    for c from span.channel <= c < whole by LANES:
        if averages:
            average(plan, patch, at, c, LANES)
        else:
            choose_maximum(plan, patch, at, c, LANES)
    if whole < end and averages:
        average(plan, patch, at, whole, end - whole)
    elif whole < end:
        choose_maximum(plan, patch, at, whole, end - whole)


cdef inline void fetch_below(WindowOp op, Patch patch) noexcept nogil:
    """The inputs that the next row of outputs adds, as far as no neighbour fetches them."""
    cdef Py_ssize_t i, c
    for i in range(max(patch.rows, op.down.stride), patch.rows + op.down.stride):
        for c from 0 <= c < min(op.across.stride, patch.columns) * patch.pitch by CACHE_LINE:
            prefetch(patch.first + i * patch.line + c)


cdef inline void pool_strip(WindowOp op, Plan plan, Strip* strip, bint averages) noexcept nogil:
    """`plan` is a copy, which stores cannot alias."""
    cdef Py_ssize_t image, i, j, line, at = strip.span.pixel * op.channels
    cdef Reach rows, columns
    cdef Patch patch
    patch.pitch, patch.line = op.channels, op.across.size * op.channels
    patch.taps_across = op.across.size
    for image in range(strip.image, strip.image + strip.images):
        for i in range(strip.row, strip.row + strip.rows):
            rows = reach_of(op.down, i)
            line = (image * op.down.size + rows.first) * patch.line
            for j in range(op.across.out):
                columns = reach_of(op.across, j)
                patch.first = plan.x.data + line + columns.first * patch.pitch
                patch.rows, patch.columns = rows.count, columns.count
                patch.tap = rows.tap * op.across.size + columns.tap
                if rows.count == columns.count == 2:
                    pool_patch(&plan, patch, at, strip.span, averages, 2)
                elif rows.count == columns.count == 3:
                    pool_patch(&plan, patch, at, strip.span, averages, 3)
                else:
                    fetch_below(op, patch)
                    pool_patch(&plan, patch, at, strip.span, averages, 0)
                at += patch.pitch


cdef class MaxPool(WindowOp):
    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape)
        self.has_window, self.forward_block = False, STREAMING_BLOCK

    def choices(self, samples, with_values):
        """Room for a forward pass to note them."""
        cdef Choices choices = Choices.__new__(Choices)
        choices.down, choices.across = self.down, self.across
        choices.taps = empty((samples,) + self.out_shape)
        choices.values = empty((samples,) + self.out_shape) if with_values else None
        return choices

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        pool_strip(self, plan[0], strip, False)


cdef class AveragePool(WindowOp):
    """Padding does not count towards an average."""

    cdef bint overlapping, has_padding, covering
    cdef float whole_share

    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape)
        self.overlapping = (
            self.down.kernel > self.down.stride or self.across.kernel > self.across.stride
        )
        self.covering = geometry.kernel == geometry.stride and not (
            self.down.extra or self.across.extra
        )
        self.compact = is_thin(channels) and not self.overlapping
        self.forward_block = self.backward_block = STREAMING_BLOCK
        self.has_padding, self.whole_share = any(map(any, geometry.padding)), 1.0 / self.taps

    cdef vec share(self, const Strip* strip, Py_ssize_t pixel) noexcept nogil:
        if not self.has_padding:
            return splat(self.whole_share)
        cdef Py_ssize_t row = strip.row + pixel // self.across.out % strip.rows
        cdef Py_ssize_t column = pixel % self.across.out
        return splat(1.0 / (reach_of(self.down, row).count * reach_of(self.across, column).count))

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        pool_strip(self, plan[0], strip, True)

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t pixel, c, tap, taps = self.taps, channels = strip.span.channels
        cdef const Py_ssize_t* tap_offsets = strip.tap_offsets
        cdef bint overlapping = self.overlapping
        cdef const float* err
        cdef float* corner
        cdef float* target
        cdef vec share
        if not self.covering:
            memset(strip.err_window, 0, plan.window_size * sizeof(float))
        for pixel in range(strip.span.pixels):
            share = self.share(strip, pixel)
            err = strip.err + pixel * plan.pitch
            corner = strip.err_window + strip.pixel_offsets[pixel]
            for tap in range(taps):
                target = corner + tap_offsets[tap]
                for c from 0 <= c < channels by LANES:
                    if overlapping:
                        store(target + c, load(target + c) + load(err + c) * share)
                    else:
                        store_some(target + c, load(err + c) * share, channels - c)


cdef class GlobalAverage(WindowOp):
    """The mean of whole images or rows. It sums runs that fit L1, and those in float64."""

    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape)
        self.has_window, self.compact = False, is_thin(channels)
        self.forward_block = self.backward_block = STREAMING_BLOCK

    cdef void size_work(self, Plan* plan) noexcept:
        plan.work_sizes[0] = RUN_FLOATS + LANES
        plan.work_sizes[1], plan.work_sizes[2] = plan.block + LANES, 2 * (plan.block + LANES)

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t channels = strip.span.channels, pitch = plan.pitch
        cdef Py_ssize_t fold = LANES // channels if self.compact else 1, width = fold * channels
        # The runs' length must not follow the block's width, which depends on the threads.
        cdef Py_ssize_t widest = pitch_for(min(self.channels, STREAMING_BLOCK))
        cdef Py_ssize_t most = RUN_FLOATS // (pitch if self.compact else widest) // fold * fold
        cdef Py_ssize_t output, first, c, i
        cdef float* run = strip.work[0]
        cdef float* sums = strip.work[1]
        cdef double* totals = <double*>strip.work[2]
        cdef float* out = output_of(self, plan, strip)
        cdef Span span = strip.span
        cdef double share = 1.0 / self.taps
        for output in range(strip.span.pixels):
            memset(totals, 0, width * sizeof(double))
            for first from 0 <= first < self.taps by most:
                span.pixel = (strip.span.pixel + output) * self.taps + first
                span.pixels = min(self.taps - first, most)
                read(&plan.x, span, run, pitch)
                store(run + span.pixels * pitch, splat(0))  # the rest of a folded row
                memset(sums, 0, width * sizeof(float))
                add_column_sums(run, ceil_div(span.pixels, fold), width, fold * pitch, sums)
                for c in range(width):
                    totals[c] += sums[c]
            for i in range(1, fold):
                for c in range(channels):
                    totals[c] += totals[i * channels + c]
            for c in range(channels):
                out[output * self.filters + c] = totals[c] * share

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        """All pixels get the same gradient: one row of it serves, or for thin channels one run."""
        cdef Span span = strip.span
        cdef Py_ssize_t output, first, c, pitch = self.compact * self.channels
        cdef Py_ssize_t most = min(RUN_FLOATS // 4 // pitch, self.taps) if pitch else self.taps
        cdef float share = 1.0 / self.taps
        cdef float* err = strip.work[0]
        cdef vec repeated
        for output in range(strip.span.pixels):
            for c in range(span.channels):
                err[c] = strip.err[output * plan.err_pitch + c] * share
            if pitch:
                repeat_row(err, pitch, err)
                repeated = load(err)
                for c from 0 <= c < most * pitch by LANES // pitch * pitch:
                    store(err + c, repeated)
            for first from 0 <= first < self.taps by most:
                span.pixel = (strip.span.pixel + output) * self.taps + first
                span.pixels = min(self.taps - first, most)
                write_gradient(&plan.x, &strip.sink, span, err, pitch)
