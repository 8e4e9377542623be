"""Depthwise and separable convolution for channels that would fill only a few lanes of a vector.

The window is treated as one long row of floats, along which a tap is a constant offset.
"""

from libc.string cimport memset

from fastnn._kernels.conv cimport Convolution
from fastnn._kernels.gemm cimport Matrix, every
from fastnn._kernels.operand cimport is_thin, repeat_row
from fastnn._kernels.simd cimport LANES, load, load_some, splat, store, store_some, vec
from fastnn._kernels.spread cimport spread, spread_in, spread_size, used_size
from fastnn._kernels.window cimport Plan, Strip, WindowOp, output_of, patches

cdef enum:
    SIDE_BY_SIDE = 8  # independent sums, to hide the latency of a multiply-add
    STRIP_FLOATS = 8192

cdef enum:  # the work buffers; the first is Convolution's
    WEIGHTS = 1
    SPREAD_ERR
    RESULT  # the depthwise result, laid out as the window


def has_thin_channels(geometry, Py_ssize_t channels):
    """Whether a vector holds enough pixels to make up for those that the strides skip."""
    return is_thin(channels) and 2 * (LANES // channels) >= geometry.stride[0] * geometry.stride[1]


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
    plan.work_sizes[SPREAD_ERR] = plan.backward * spread_size(op, plan)
    plan.work_sizes[RESULT] = plan.window_size + SIDE_BY_SIDE * LANES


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
        cdef float* err = spread_in(strip.work[SPREAD_ERR], self, plan)
        prepare(self, plan, strip, strip.learning)
        spread(plan, strip, self.channels, err)
        filter_backward(self, plan, strip, err)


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
        cdef float* err = spread_in(strip.work[SPREAD_ERR], self, plan)
        cdef Py_ssize_t i
        prepare(self, plan, strip, strip.learning)
        if strip.learning:
            self.learn(plan, strip, filtered(self, strip), NULL)
        self.unmix(plan, strip, 0, strip.span.pixels, Matrix(err, patches(strip), every(1)))
        for i in range(strip.span.pixels, plan.pixels):  # what a longer strip left behind
            store_some(err + strip.pixel_offsets[i], splat(0), self.channels)
        filter_backward(self, plan, strip, err)
