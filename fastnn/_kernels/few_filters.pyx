"""Convolution with so few filters that they would fill only a few lanes of a vector.

The channels go across the vectors instead, and the weights are laid out as (taps x filters,
channels). Going forward, each output is a dot product. Going back, both products take patches of
the gradient rather than of the input.
"""

from libc.string cimport memset
from numpy cimport ndarray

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
from fastnn._kernels.memory cimport data_of, empty
from fastnn._kernels.operand cimport Span, padded
from fastnn._kernels.simd cimport LANES, TILE_VECTORS, first_lane, lane_sum, load, splat, vec
from fastnn._kernels.spread cimport margin, spread, used_size
from fastnn._kernels.window cimport Plan, Strip, WindowOp, as_table

cdef enum:
    PIXELS = 4  # dot products side by side, for each of up to TILE_VECTORS filters
    CHANNEL_BLOCK = 64
    WINDOW_FLOATS = 65536

cdef enum:  # the work buffers
    PATCH_OFFSETS, WEIGHTS, SPREAD_ERR, WEIGHT_GRADS


def has_few_filters(geometry, Py_ssize_t channels, Py_ssize_t filters):
    """Strides count against it, since the way back also visits the pixels that they skip."""
    cdef Py_ssize_t skip = geometry.stride[0] * geometry.stride[1]
    return geometry.kernel[0] > 1 and 2 * filters * skip <= LANES <= channels


cdef inline void dot_products(
    WindowOp op, const Plan* plan, const Strip* strip, Py_ssize_t pixel, Py_ssize_t filter,
    int filters,
) noexcept nogil:
    """PIXELS outputs of a constant number of filters. A short last block repeats a pixel."""
    cdef Py_ssize_t tap, c, at, pitch = padded(op.channels), end = strip.wanted.pixels
    cdef Py_ssize_t skipped = strip.wanted.pixel - strip.span.pixel
    cdef const float* patches[PIXELS]
    cdef const float* weights
    cdef vec sums[PIXELS][TILE_VECTORS]
    cdef int i, f
    for i in range(PIXELS):
        patches[i] = strip.window + strip.pixel_offsets[skipped + min(pixel + i, end - 1)]
        for f in range(filters):
            sums[i][f] = splat(0)
    for tap in range(op.taps):
        weights, at = plan.packed + (tap * op.filters + filter) * pitch, strip.tap_offsets[tap]
        for c from 0 <= c < pitch by LANES:
            for f in range(filters):
                for i in range(PIXELS):
                    sums[i][f] += load(patches[i] + at + c) * load(weights + f * pitch + c)
    for i in range(PIXELS):
        at = (strip.wanted.pixel + min(pixel + i, end - 1)) * op.filters + filter
        for f in range(filters):
            plan.out[at + f] = first_lane(lane_sum(sums[i][f])) + (
                plan.bias[filter + f] if plan.bias else 0
            )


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
                    own[(tap * op.filters + f) * pitch + c] = stored[at + f]
                else:
                    stored[at + f] = own[(tap * op.filters + f) * pitch + c]


cdef class FewFilters(WindowOp):
    """Mixing weights: (taps, channels, filters)."""

    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape)
        self.mixing_size, self.must_pack = self.taps * channels * filters, True
        self.forward_window, self.backward_block = channels, CHANNEL_BLOCK
        inputs = self.down.stride * self.across.stride
        self.forward_pixels = max(WINDOW_FLOATS // 2 // (padded(channels) * inputs), 1)
        # Each strip also goes back through the lines that it shares, so strips are tall.
        self.backward_pixels = max(
            WINDOW_FLOATS // 2 // (CHANNEL_BLOCK * inputs),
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
        cdef Py_ssize_t pixel, filter, left
        self.stage(plan, strip, 0, self.channels)
        for pixel from 0 <= pixel < strip.wanted.pixels by PIXELS:
            for filter from 0 <= filter < self.filters by TILE_VECTORS:
                left = self.filters - filter
                if left >= TILE_VECTORS:
                    dot_products(self, plan, strip, pixel, filter, TILE_VECTORS)
                elif left == 1:
                    dot_products(self, plan, strip, pixel, filter, 1)
                elif left == 2:
                    dot_products(self, plan, strip, pixel, filter, 2)
                else:
                    dot_products(self, plan, strip, pixel, filter, TILE_VECTORS - 1)

    cdef void begin_block(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t i, filters = self.filters
        for i in range(self.taps * filters):
            as_table(strip.work[PATCH_OFFSETS])[i] = (
                i % filters - strip.tap_offsets[i // filters] // plan.pitch * filters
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
