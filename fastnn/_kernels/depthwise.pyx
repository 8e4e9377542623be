"""Depthwise convolution, alone and as the first half of a separable one.

A separable convolution never stores its depthwise result: each strip feeds the pointwise product
from cache, and is computed again on the way back.
"""

from libc.string cimport memset

from fastnn._kernels.conv cimport Convolution
from fastnn._kernels.gemm cimport Matrix, every, listed, offset, pitch_for, row_major
from fastnn._kernels.operand cimport padded
from fastnn._kernels.simd cimport (
    LANES,
    add_some,
    load,
    load_some,
    splat,
    store,
    store_some,
    vec,
)
from fastnn._kernels.spread cimport spread_in, spread_size
from fastnn._kernels.window cimport (
    STREAMING_BLOCK,
    Plan,
    Strip,
    WindowOp,
    as_table,
    output_of,
    patches,
)

cdef enum:
    PIXELS = 8  # outputs summed side by side, to hide the latency of a multiply-add
    TAPS = 9  # weight gradients summed side by side
    FEW_TAPS = 4
    RUN = 32  # pixels that are walked one channel vector at a time
    CHANNEL_BLOCK = 128

cdef enum:  # the work buffers; the first is Convolution's
    FILTERED = 1  # (pixels, pitch), the depthwise result
    SPREAD_ERR  # the gradient by that, laid out as the window, with zeros between and before
    INPUT_OFFSETS  # the window's pixels that are not padding

cdef struct Filter:
    # target[i, c] = bias[c] + sum over taps t of weights[t, c] * source[i, direction * t, c]
    const float* source
    const Py_ssize_t* pixel_offsets
    const Py_ssize_t* tap_offsets
    Py_ssize_t direction, pixels, taps, channels
    const float* weights
    Py_ssize_t weight_pitch
    const float* bias
    Matrix target


cdef inline void filter_vector(
    const Filter* job, const float** sources, float** targets, Py_ssize_t c, Py_ssize_t left
) noexcept nogil:
    cdef vec sums[PIXELS]
    cdef vec weight, bias = load_some(job.bias + c, left) if job.bias else splat(0)
    cdef Py_ssize_t tap, at
    cdef int i
    for i in range(PIXELS):
        sums[i] = bias
    for tap in range(job.taps):
        weight = load_some(job.weights + tap * job.weight_pitch + c, left)
        at = job.direction * job.tap_offsets[tap] + c
        for i in range(PIXELS):
            sums[i] = sums[i] + weight * load(sources[i] + at)
    for i in range(PIXELS):
        store_some(targets[i] + c, sums[i], left)


cdef void apply_filter(Filter job) noexcept nogil:
    cdef const float* sources[PIXELS]
    cdef float* targets[PIXELS]
    cdef Py_ssize_t first, pixel, c, whole = job.channels - job.channels % LANES
    cdef int i
    for first from 0 <= first < job.pixels by PIXELS:
        for i in range(PIXELS):
            pixel = min(first + i, job.pixels - 1)  # a short last block repeats its last pixel
            sources[i] = job.source + job.pixel_offsets[pixel]
            targets[i] = job.target.data + offset(job.target.rows, pixel)
        for c from 0 <= c < whole by LANES:
            filter_vector(&job, sources, targets, c, LANES)
        if whole < job.channels:
            filter_vector(&job, sources, targets, whole, job.channels - whole)


cdef inline Filter forward_filter(
    WindowOp op, const Plan* plan, const Strip* strip, Py_ssize_t channel, Py_ssize_t channels,
    Matrix target,
) noexcept nogil:
    return Filter(
        strip.window, strip.pixel_offsets, strip.tap_offsets, 1, strip.span.pixels, op.taps,
        channels, plan.spatial + channel, op.channels, NULL, target,
    )


cdef inline bint scatters(WindowOp op) noexcept nogil:
    """Whether each output adds to the gradients of its inputs. Otherwise each input gathers from
    the spread gradient, which pays for many taps that a stride does not skip."""
    return op.taps <= FEW_TAPS or op.down.stride * op.across.stride >= 4


cdef inline Matrix spread_err(WindowOp op, const Plan* plan, const Strip* strip) noexcept nogil:
    return Matrix(spread_in(strip.work[SPREAD_ERR], op, plan), patches(strip), every(1))


cdef void size_backward_work(WindowOp op, Plan* plan) noexcept:
    if not scatters(op):
        plan.work_sizes[SPREAD_ERR] = spread_size(op, plan)
        plan.work_sizes[INPUT_OFFSETS] = 2 * plan.images * plan.lines * op.across.size


cdef inline void learn_taps(
    WindowOp op, const Strip* strip, Matrix err, Py_ssize_t first_pixel, Py_ssize_t first_tap,
    int count,
) noexcept nogil:
    """For a run of pixels and a constant number of taps. A short last block repeats a tap."""
    cdef const float* taps[TAPS]
    cdef vec sums[TAPS]
    cdef vec value
    cdef Py_ssize_t c, pixel, at, channels = strip.span.channels
    cdef float* grad = strip.spatial_grad + strip.span.channel
    cdef int i
    for i in range(count):
        taps[i] = strip.window + strip.tap_offsets[min(first_tap + i, op.taps - 1)]
    for c from 0 <= c < channels by LANES:
        for i in range(count):
            sums[i] = splat(0)
        for pixel in range(first_pixel, min(first_pixel + RUN, strip.span.pixels)):
            value, at = load(err.data + offset(err.rows, pixel) + c), strip.pixel_offsets[pixel] + c
            for i in range(count):
                sums[i] = sums[i] + value * load(taps[i] + at)
        for i in range(count):
            if first_tap + i < op.taps:
                add_some(grad + (first_tap + i) * op.channels + c, sums[i], channels - c)


cdef void learn_filter(WindowOp op, const Strip* strip, Matrix err) noexcept nogil:
    """spatial_grad[t, c] += sum over pixels i of err[i, c] * window[i, t, c]"""
    cdef Py_ssize_t pixel, tap
    for pixel from 0 <= pixel < strip.span.pixels by RUN:
        for tap from 0 <= tap < op.taps by TAPS:
            if op.taps - tap <= FEW_TAPS:
                learn_taps(op, strip, err, pixel, tap, FEW_TAPS)
            else:
                learn_taps(op, strip, err, pixel, tap, TAPS)


cdef void scatter_taps(WindowOp op, const Plan* plan, Strip strip, Matrix err) noexcept nogil:
    """err_window[i, t, c] += err[i, c] * weights[t, c]"""
    cdef Py_ssize_t first, pixel, tap, c, channels = strip.span.channels
    cdef const float* weights = plan.spatial + strip.span.channel
    cdef Py_ssize_t[PIXELS] corners
    cdef vec errs[PIXELS]
    cdef vec weight
    cdef float* target
    cdef int i
    memset(strip.err_window, 0, plan.window_size * sizeof(float))
    for first from 0 <= first < strip.span.pixels by PIXELS:
        for c from 0 <= c < channels by LANES:
            for i in range(PIXELS):  # a short last block adds zeros to its last pixel
                pixel = min(first + i, strip.span.pixels - 1)
                corners[i] = strip.pixel_offsets[pixel] + c
                errs[i] = load(err.data + offset(err.rows, pixel) + c)
                errs[i] = errs[i] if pixel == first + i else splat(0)
            for tap in range(op.taps):
                weight = load_some(weights + tap * op.channels + c, channels - c)
                target = strip.err_window + strip.tap_offsets[tap]
                for i in range(PIXELS):
                    store(target + corners[i], load(target + corners[i]) + weight * errs[i])


cdef void filter_backward(
    WindowOp op, const Plan* plan, Strip* strip, Matrix err
) noexcept nogil:
    """Adds to the filter's gradient and writes `err_window`. `err`, the gradient by the depthwise
    result, must be the spread one unless the operation `scatters`."""
    if strip.learning:
        learn_filter(op, strip, err)
    if plan.want_input and scatters(op):
        scatter_taps(op, plan, strip[0], err)
    elif plan.want_input:
        gather_taps(op, plan, strip, err.data)


cdef void gather_taps(WindowOp op, const Plan* plan, Strip* strip, float* err) noexcept nogil:
    cdef Py_ssize_t* offsets = as_table(strip.work[INPUT_OFFSETS])
    cdef Py_ssize_t image, line, i, start, count = 0, width = op.across.size, pitch = plan.pitch
    cdef Py_ssize_t top = strip.row * op.down.stride - op.down.before
    cdef Py_ssize_t lines = strip.rows * op.down.stride + op.down.extra
    for i in range(strip.span.pixels, plan.pixels):  # what a longer strip left behind
        memset(err + strip.pixel_offsets[i], 0, pitch * sizeof(float))
    for image in range(strip.images):
        for line in range(max(-top, 0), min(lines, op.down.size - top)):
            start = (image * plan.lines + line) * plan.width + op.across.before
            for i in range(width):
                offsets[count + i] = (start + i) * pitch
            count += width
    cdef Filter job = forward_filter(
        op, plan, strip, strip.span.channel, strip.span.channels,
        Matrix(strip.err_window, listed(offsets), every(1)),
    )
    job.source, job.pixel_offsets, job.pixels, job.direction = err, offsets, count, -1
    apply_filter(job)


cdef class Depthwise(WindowOp):
    """Spatial weights: (taps, channels)."""

    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape)
        self.spatial_size = self.taps * channels
        if scatters(self) and self.down.extra < 8:  # with a short overlap
            # The input may be its own window, unless many taps would crowd a few cache sets.
            pitch = padded(channels) if self.taps <= FEW_TAPS else pitch_for(channels)
            self.compact = channels == pitch <= STREAMING_BLOCK
            self.forward_block = self.backward_block = STREAMING_BLOCK
            wider = max(min(channels, STREAMING_BLOCK) // CHANNEL_BLOCK, 1)
            self.forward_pixels = self.backward_pixels = max(self.forward_pixels // wider, 1)

    cdef void size_work(self, Plan* plan) noexcept:
        if plan.backward:
            size_backward_work(self, plan)

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        self.stage(plan, strip, strip.span.channel, strip.span.channels)
        cdef Filter job = forward_filter(
            self, plan, strip, strip.span.channel, strip.span.channels,
            row_major(output_of(self, plan, strip), self.filters),
        )
        job.bias = plan.bias + strip.span.channel if plan.bias else NULL
        apply_filter(job)

    cdef void begin_block(self, const Plan* plan, Strip* strip) noexcept nogil:
        memset(strip.work[SPREAD_ERR], 0, plan.work_sizes[SPREAD_ERR] * sizeof(float))

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Matrix err = row_major(strip.err, plan.pitch)
        cdef Py_ssize_t i, c
        if not scatters(self):
            err = spread_err(self, plan, strip)
            for i in range(strip.span.pixels):
                for c from 0 <= c < strip.span.channels by LANES:
                    store(err.data + offset(err.rows, i) + c, load(strip.err + i * plan.pitch + c))
        if strip.learning:
            self.stage(plan, strip, strip.span.channel, strip.span.channels)
        filter_backward(self, plan, strip, err)


cdef class Separable(Convolution):
    """Spatial weights: (taps, channels). Mixing weights: (channels, filters)."""

    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape, mixed_taps=1)
        self.spatial_size = self.taps * channels
        self.forward_window = CHANNEL_BLOCK
        self.backward_block = min(self.backward_block, CHANNEL_BLOCK)

    cdef void size_work(self, Plan* plan) noexcept:
        Convolution.size_work(self, plan)
        plan.work_sizes[FILTERED] = plan.pixels * pitch_for(
            plan.block if plan.backward else self.channels
        )
        if plan.backward:
            size_backward_work(self, plan)

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t c, count, pitch = pitch_for(self.channels)
        cdef float* filtered = strip.work[FILTERED]
        for c from 0 <= c < self.channels by CHANNEL_BLOCK:
            count = min(self.channels - c, CHANNEL_BLOCK)
            self.stage(plan, strip, c, count)
            apply_filter(
                forward_filter(self, plan, strip, c, count, row_major(filtered + c, pitch))
            )
        self.mix(plan, strip, row_major(filtered, pitch))

    cdef void begin_block(self, const Plan* plan, Strip* strip) noexcept nogil:
        Convolution.begin_block(self, plan, strip)
        memset(strip.work[SPREAD_ERR], 0, plan.work_sizes[SPREAD_ERR] * sizeof(float))

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t c = strip.span.channel, count = strip.span.channels
        cdef Matrix filtered = row_major(strip.work[FILTERED], pitch_for(plan.block))
        if strip.learning:
            self.stage(plan, strip, c, count)
            apply_filter(forward_filter(self, plan, strip, c, count, filtered))
            self.learn(plan, strip, filtered, NULL)
        cdef Matrix err = filtered if scatters(self) else spread_err(self, plan, strip)
        self.unmix(plan, strip, 0, strip.span.pixels, err)
        filter_backward(self, plan, strip, err)
