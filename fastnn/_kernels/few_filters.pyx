"""Convolution with so few filters that they would fill only a few lanes of a vector.

The channels go across the vectors instead, and the weights are laid out as (filters x taps,
channels). Going forward, each output is a dot product. Going back, both products take patches of
the gradient rather than of the input.
"""

from libc.string cimport memset
from numpy cimport ndarray

from fastnn._kernels.dots cimport Dots, dot_products
from fastnn._kernels.gemm cimport (
    Matrix,
    Product,
    every,
    from_row,
    listed,
    multiply,
    padded_rows,
    product_of,
    row_major,
    transposed,
)
from fastnn._kernels.memory cimport data_of, empty
from fastnn._kernels.operand cimport Span, padded
from fastnn._kernels.simd cimport LANES
from fastnn._kernels.spread cimport margin, spread, used_size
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
    CHANNEL_BLOCK = 64
    WINDOW_FLOATS = 65536

cdef enum:  # the work buffers
    PATCH_OFFSETS, WEIGHTS, SPREAD_ERR, WEIGHT_GRADS


def has_few_filters(geometry, Py_ssize_t channels, Py_ssize_t filters):
    """Strides and borders count against it, since both products on the way back visit the whole
    window. So do vectors that the channels leave partly empty, and short sums."""
    cdef double visits = geometry.stride[0] * geometry.stride[1] * geometry.overhang()
    cdef double cost = filters * (1 + 2 * visits) * padded(channels) / channels
    cdef Py_ssize_t depth = geometry.kernel[0] * geometry.kernel[1] * channels
    pays = cost <= 2.5 * LANES and depth >= 2 * LANES * filters
    return pays and filters < LANES <= channels and not geometry.skips_lines()


cdef void exchange(
    WindowOp op, Span block, float* stored, float* own, Py_ssize_t pitch, bint to_own
) noexcept nogil:
    """Copies a block of channels between the weights' stored layout and this module's own."""
    cdef Py_ssize_t tap, c, f, at
    for tap in range(op.taps):
        for c in range(block.channels):
            at = (tap * op.channels + block.channel + c) * op.filters
            for f in range(op.filters):
                if to_own:
                    own[(f * op.taps + tap) * pitch + c] = stored[at + f]
                else:
                    stored[at + f] = own[(f * op.taps + tap) * pitch + c]


cdef class FewFilters(WindowOp):
    """Mixing weights: (taps, channels, filters)."""

    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape)
        self.mixing_size, self.must_pack = self.taps * channels * filters, True
        self.forward_window = channels
        self.backward_block = CHANNEL_BLOCK if self.down.extra else STREAMING_BLOCK
        self.compact = self.taps == 1 and channels % LANES == 0  # the input may then be the window
        inputs = self.down.stride * self.across.stride
        self.forward_pixels = max(WINDOW_FLOATS // 2 // (padded(channels) * inputs), 1)
        # Each strip also goes back through the lines that it shares, so strips are tall.
        self.backward_pixels = max(
            WINDOW_FLOATS // 2 // (min(padded(channels), self.backward_block) * inputs),
            2 * self.down.extra // self.down.stride * self.across.out,
        )

    cdef ndarray pack_mixing(self, const float* mixing):
        cdef Py_ssize_t pitch = padded(self.channels)
        result = empty((self.taps * self.filters, pitch))
        result.fill(0)
        exchange(self, Span(0, 0, 0, self.channels), <float*>mixing, data_of(result), pitch, True)
        return result

    cdef void size_work(self, Plan* plan) noexcept:
        cdef Py_ssize_t depth = self.taps * self.filters
        if plan.backward:
            plan.work_sizes[PATCH_OFFSETS] = 2 * depth
            plan.work_sizes[WEIGHTS] = plan.work_sizes[WEIGHT_GRADS] = depth * plan.pitch
            plan.work_sizes[SPREAD_ERR] = self.filters * (
                margin(self, plan) + plan.window_size // plan.pitch
            )

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t pitch = padded(self.channels)
        self.stage(plan, strip, 0, self.channels)
        cdef Matrix inputs = Matrix(strip.window, patches(strip), listed(strip.tap_offsets))
        cdef Py_ssize_t joined = 1  # taps in a run
        if plan.pitch == pitch and self.across.dilation == 1:
            joined = self.across.kernel
            inputs.columns = every(self.down.dilation * plan.width * pitch)
        cdef Dots dots = Dots(
            strip.wanted.pixels, self.filters, self.taps // joined, joined * pitch,
            from_row(inputs, strip.wanted.pixel - strip.span.pixel),
            Matrix(<float*>plan.packed, every(self.taps * pitch), every(joined * pitch)),
            row_major(output_of(self, plan, strip), self.filters),
            plan.bias, False,
        )
        dot_products(&dots)

    cdef void begin_block(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t i, taps = self.taps
        for i in range(self.filters * taps):
            as_table(strip.work[PATCH_OFFSETS])[i] = (
                i // taps - strip.tap_offsets[i % taps] // plan.pitch * self.filters
            )
        exchange(self, strip.span, <float*>plan.mixing, strip.work[WEIGHTS], plan.pitch, True)
        memset(strip.work[SPREAD_ERR], 0, plan.work_sizes[SPREAD_ERR] * sizeof(float))

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef float* err = strip.work[SPREAD_ERR] + margin(self, plan) * self.filters
        cdef Py_ssize_t* offsets = as_table(strip.work[PATCH_OFFSETS])
        cdef Matrix errs = Matrix(err, every(self.filters), listed(offsets))
        cdef Py_ssize_t pixels = used_size(self, plan, strip), depth = self.taps * self.filters
        cdef Py_ssize_t channels = strip.span.channels
        cdef Product product
        spread(plan, strip, self.filters, err)
        if strip.learning:
            self.stage(plan, strip, strip.span.channel, channels)
            product = product_of(
                depth, channels, pixels, transposed(errs), padded_rows(strip.window, plan.pitch),
                row_major(strip.work[WEIGHT_GRADS], plan.pitch),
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
        exchange(self, strip.span, strip.mixing_grad, strip.work[WEIGHT_GRADS], plan.pitch, False)
