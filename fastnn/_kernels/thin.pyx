"""Convolutions whose channels or filters would fill only a few lanes of a vector.

All of them treat the window as one long row, along which a tap is a constant offset. Going back,
the gradient by the output is spread out in the same layout, with zeros between and before.
"""

from libc.string cimport memset

from fastnn._kernels.conv cimport Convolution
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
from fastnn._kernels.operand cimport repeat_row
from fastnn._kernels.simd cimport LANES, load, load_some, splat, store, store_some, vec
from fastnn._kernels.window cimport Plan, Strip, WindowOp, as_table, margin, output_of, patches

cdef enum:
    SIDE_BY_SIDE = 8  # independent sums, to hide the latency of a multiply-add
    STRIP_FLOATS = 8192

cdef enum:  # the work buffers; the first is Convolution's
    WEIGHTS = 1
    SPREAD_ERR
    RESULT  # the depthwise result, laid out as the window; or FewFilters' gradient


def has_thin_channels(geometry, Py_ssize_t channels):
    """Whether a vector holds more pixels than the strides make a depthwise filter skip."""
    return LANES // channels >= max(geometry.stride[0] * geometry.stride[1], 2)


def has_few_filters(geometry, Py_ssize_t channels, Py_ssize_t filters):
    plain = geometry.stride == (1, 1) and geometry.kernel != (1, 1)
    return plain and 4 * filters <= LANES and channels >= LANES


cdef inline Py_ssize_t used_size(WindowOp op, const Plan* plan, const Strip* strip) noexcept nogil:
    """The pixels of the window that this strip fills."""
    return strip.images * (strip.rows * op.down.stride + op.down.extra) * plan.width


cdef void spread(
    const Plan* plan, const Strip* strip, Py_ssize_t width, float* target
) noexcept nogil:
    """Lays out `strip.err`, `width` floats to a pixel. The pixels of a longer strip become 0."""
    cdef Py_ssize_t i, at
    cdef vec value
    for i in range(plan.pixels):
        at = strip.pixel_offsets[i]
        value = load(strip.err + i * plan.err_pitch) if i < strip.span.pixels else splat(0)
        store_some(target + (at if width == plan.pitch else at // plan.pitch * width), value, width)


cdef void filter_row(
    WindowOp op, const Strip* strip, const float* source, float* target, Py_ssize_t size,
    Py_ssize_t direction,
) noexcept nogil:
    """target[i] = sum over taps t of weights[t, i % channels] * source[i + direction * t]"""
    cdef Py_ssize_t first, tap, at, step = LANES // op.channels * op.channels
    cdef vec sums[SIDE_BY_SIDE]
    cdef vec weight
    cdef int i
    for first from 0 <= first < size by SIDE_BY_SIDE * step:
        for i in range(SIDE_BY_SIDE):
            sums[i] = splat(0)
        for tap in range(op.taps):
            weight = load(strip.work[WEIGHTS] + tap * LANES)
            at = first + direction * strip.tap_offsets[tap]
            for i in range(SIDE_BY_SIDE):
                sums[i] = sums[i] + weight * load(source + at + i * step)
        for i in range(SIDE_BY_SIDE):  # each overwrites the spare lanes of the one before
            at = first + i * step
            if at < size:
                store_some(target + at, sums[i], size - at)


cdef void learn_row(
    WindowOp op, const Strip* strip, const float* err, const float* window, Py_ssize_t size
) noexcept nogil:
    """grads[t, i % step] += err[i] * window[i + t], into the vectors after the weights."""
    cdef Py_ssize_t first, at, step = LANES // op.channels * op.channels
    cdef float* grads = strip.work[WEIGHTS] + (op.taps + 1) * LANES
    cdef const float* taps[SIDE_BY_SIDE]
    cdef vec sums[SIDE_BY_SIDE]
    cdef vec value
    cdef int i
    for first from 0 <= first < op.taps by SIDE_BY_SIDE:
        for i in range(SIDE_BY_SIDE):
            taps[i] = window + strip.tap_offsets[min(first + i, op.taps - 1)]
            sums[i] = load(grads + (first + i) * LANES)
        for at from 0 <= at < size by step:
            value = load_some(err + at, size - at)
            for i in range(SIDE_BY_SIDE):
                sums[i] = sums[i] + value * load_some(taps[i] + at, size - at)
        for i in range(SIDE_BY_SIDE):
            store(grads + (first + i) * LANES, sums[i])


cdef inline Py_ssize_t run_pixels(WindowOp op, const Strip* strip) noexcept nogil:
    """How many outputs are worked on as one row: all, unless the stride skips lines."""
    return strip.span.pixels if op.down.stride == 1 else op.across.out


cdef inline Py_ssize_t run_size(WindowOp op, const Strip* strip) noexcept nogil:
    return strip.pixel_offsets[run_pixels(op, strip) - 1] + op.channels


cdef void prepare(WindowOp op, const Plan* plan, Strip* strip, bint with_window) noexcept nogil:
    cdef Py_ssize_t tap
    for tap in range(op.taps):
        repeat_row(plan.spatial + tap * op.channels, op.channels, strip.work[WEIGHTS] + tap * LANES)
    if with_window:
        op.stage(plan, strip, 0, op.channels)


cdef Matrix filtered(WindowOp op, const Strip* strip) noexcept nogil:
    """The depthwise result: (pixels, channels)."""
    cdef Py_ssize_t first, at, size = run_size(op, strip)
    for first from 0 <= first < strip.span.pixels by run_pixels(op, strip):
        at = strip.pixel_offsets[first]
        filter_row(op, strip, strip.window + at, strip.work[RESULT] + at, size, 1)
    return Matrix(strip.work[RESULT], patches(strip), every(1))


cdef void filter_backward(
    WindowOp op, const Plan* plan, const Strip* strip, const float* err
) noexcept nogil:
    """From the spread gradient, adds to the filter's gradient and writes `err_window`."""
    cdef Py_ssize_t first, at, tap, c, channels = op.channels, size = run_size(op, strip)
    cdef float* grads = strip.work[WEIGHTS] + (op.taps + 1) * LANES
    if strip.learning:
        memset(grads, 0, (op.taps + SIDE_BY_SIDE) * sizeof(vec))
        for first from 0 <= first < strip.span.pixels by run_pixels(op, strip):
            at = strip.pixel_offsets[first]
            learn_row(op, strip, err + at, strip.window + at, size)
        for tap in range(op.taps):
            for first from 0 <= first <= LANES - channels by channels:
                for c in range(channels):
                    strip.spatial_grad[tap * channels + c] += grads[tap * LANES + first + c]
    if plan.want_input:
        filter_row(op, strip, err, strip.err_window, used_size(op, plan, strip) * channels, -1)


cdef void become_thin(WindowOp op) noexcept:
    op.spatial_size, op.compact = op.taps * op.channels, True
    cdef Py_ssize_t inputs = op.channels * op.down.stride * op.across.stride
    op.forward_pixels = op.backward_pixels = max(STRIP_FLOATS // (inputs + op.filters // 4), 48)


cdef void size_thin_work(WindowOp op, Plan* plan) noexcept:
    plan.work_sizes[WEIGHTS] = (2 * op.taps + 1 + SIDE_BY_SIDE) * LANES
    plan.work_sizes[SPREAD_ERR] = plan.backward * (margin(op, plan) * plan.pitch + plan.window_size)
    plan.work_sizes[RESULT] = plan.window_size + SIDE_BY_SIDE * LANES


cdef inline float* spread_err(WindowOp op, const Plan* plan, const Strip* strip) noexcept nogil:
    return strip.work[SPREAD_ERR] + margin(op, plan) * plan.pitch


cdef class ThinDepthwise(WindowOp):
    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape)
        become_thin(self)

    cdef void size_work(self, Plan* plan) noexcept:
        size_thin_work(self, plan)

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t i, channels = self.channels
        cdef vec bias = load_some(plan.bias, channels) if plan.bias else splat(0)
        cdef float* out = output_of(self, plan, strip)
        prepare(self, plan, strip, True)
        cdef const float* result = filtered(self, strip).data
        for i in range(strip.span.pixels):
            store_some(out + i * channels, load(result + strip.pixel_offsets[i]) + bias, channels)

    cdef void begin_block(self, const Plan* plan, Strip* strip) noexcept nogil:
        memset(strip.work[SPREAD_ERR], 0, plan.work_sizes[SPREAD_ERR] * sizeof(float))

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        prepare(self, plan, strip, strip.learning)
        spread(plan, strip, self.channels, spread_err(self, plan, strip))
        filter_backward(self, plan, strip, spread_err(self, plan, strip))


cdef class ThinSeparable(Convolution):
    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape, mixed_taps=1)
        become_thin(self)

    cdef void size_work(self, Plan* plan) noexcept:
        Convolution.size_work(self, plan)
        size_thin_work(self, plan)

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        prepare(self, plan, strip, True)
        self.mix(plan, strip, filtered(self, strip))

    cdef void begin_block(self, const Plan* plan, Strip* strip) noexcept nogil:
        Convolution.begin_block(self, plan, strip)
        memset(strip.work[SPREAD_ERR], 0, plan.work_sizes[SPREAD_ERR] * sizeof(float))

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef float* err = spread_err(self, plan, strip)
        cdef Py_ssize_t i
        prepare(self, plan, strip, strip.learning)
        if strip.learning:
            self.learn(plan, strip, filtered(self, strip), NULL)
        self.unmix(plan, strip, 0, strip.span.pixels, Matrix(err, patches(strip), every(1)))
        for i in range(strip.span.pixels, plan.pixels):  # what a longer strip left behind
            store_some(err + strip.pixel_offsets[i], splat(0), self.channels)
        filter_backward(self, plan, strip, err)


cdef class FewFilters(Convolution):
    """Going back, it takes patches of the gradient instead of the input, so that both products
    have the channels across their vectors. Its weights are then (taps x filters, channels)."""

    cdef void size_work(self, Plan* plan) noexcept:
        cdef Py_ssize_t depth = self.taps * self.filters
        if not plan.backward:
            Convolution.size_work(self, plan)
            return
        plan.work_sizes[0] = 2 * depth  # where each element of a patch lies
        plan.work_sizes[WEIGHTS] = plan.work_sizes[RESULT] = depth * plan.pitch
        plan.work_sizes[SPREAD_ERR] = self.filters * (
            margin(self, plan) + plan.window_size // plan.pitch
        )

    cdef void exchange(
        self, const Plan* plan, const Strip* strip, float* stored, float* own, bint to_own
    ) noexcept nogil:
        """Copies the block's weights between their stored layout and this class's own."""
        cdef Py_ssize_t tap, c, f, at
        for tap in range(self.taps):
            for c in range(strip.span.channels):
                at = (tap * self.channels + strip.span.channel + c) * self.filters
                for f in range(self.filters):
                    if to_own:
                        own[(tap * self.filters + f) * plan.pitch + c] = stored[at + f]
                    else:
                        stored[at + f] = own[(tap * self.filters + f) * plan.pitch + c]

    cdef void begin_block(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t i, filters = self.filters
        for i in range(self.taps * filters):
            as_table(strip.work[0])[i] = (
                i % filters - strip.tap_offsets[i // filters] // plan.pitch * filters
            )
        self.exchange(plan, strip, <float*>plan.mixing, strip.work[WEIGHTS], True)
        memset(strip.work[SPREAD_ERR], 0, plan.work_sizes[SPREAD_ERR] * sizeof(float))

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef float* err = strip.work[SPREAD_ERR] + margin(self, plan) * self.filters
        cdef Matrix errs = Matrix(err, every(self.filters), listed(as_table(strip.work[0])))
        cdef Py_ssize_t pixels = used_size(self, plan, strip), depth = self.taps * self.filters
        cdef Py_ssize_t channels = strip.span.channels
        cdef Product product
        spread(plan, strip, self.filters, err)
        if strip.learning:
            self.stage(plan, strip, strip.span.channel, channels)
            product = product_of(
                depth, channels, pixels, transposed(errs), padded_rows(strip.window, plan.pitch),
                row_major(strip.work[RESULT], plan.pitch),
            )
            product.accumulate = not strip.first
            multiply(&product)
        if plan.want_input:
            product = product_of(
                pixels, channels, depth, errs, padded_rows(strip.work[WEIGHTS], plan.pitch),
                row_major(strip.err_window, plan.pitch),
            )
            multiply(&product)

    cdef void end_item(self, const Plan* plan, Strip* strip) noexcept nogil:
        self.exchange(plan, strip, strip.mixing_grad, strip.work[RESULT], False)
