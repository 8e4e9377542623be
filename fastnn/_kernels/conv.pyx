"""Convolution as a product of patches and weights. A dense layer is its 1x1 case.

Patches are never copied: the product reads them from the window, through offset tables.
"""

from libc.string cimport memset
from numpy cimport ndarray

from fastnn._kernels.dots cimport Dots, dot_products
from fastnn._kernels.gemm cimport (
    Index,
    Matrix,
    Panels,
    Product,
    every,
    from_column,
    from_row,
    listed,
    multiply,
    pack,
    pack_in_parallel,
    packed,
    packed_size,
    padded_rows,
    pitch_for,
    product_of,
    row_major,
    transposed,
)
from fastnn._kernels.memory cimport data_of, empty
from fastnn._kernels.operand cimport is_plain, is_thin, padded
from fastnn._kernels.simd cimport LANES, TILE_ROWS, load, load_some, store
from fastnn._kernels.window cimport (
    Plan,
    Strip,
    WindowOp,
    as_table,
    output_of,
    output_pixels,
    patches,
)

cdef enum:
    STRIP_FLOATS = 32768  # a strip's input and output together
    CACHED_WEIGHTS = 49152  # floats that stay in L2 beside a strip
    STREAMING_PIXELS = 192  # a strip that hides the fetching of larger weights
    FEW_PIXELS = 16  # going back, so few do not repay transposing the weights
    NARROW = 8  # floats; vectors that overlap by more than this wait for each other
    SCATTER_PIXELS = 48  # patches whose gradients exist at a time

cdef enum:  # the work buffers
    TRANSPOSED_WEIGHTS, PATCH_OFFSETS, WEIGHT_ROWS, PATCH_ERRS


cdef class Convolution(WindowOp):
    """Mixing weights: (taps, channels, filters)."""

    def __init__(self, geometry, channels, filters, in_shape, out_shape, mixed_taps=None):
        super().__init__(geometry, channels, filters, in_shape, out_shape)
        self.mixed_taps = mixed_taps or self.taps
        self.pointwise = (
            geometry.kernel == geometry.stride == (1, 1) and geometry.size == geometry.out
        )
        self.compact = is_thin(channels) and not mixed_taps
        self.mixing_size = self.mixed_taps * channels * filters
        self.forward_block, self.forward_window = 2 * padded(filters) + 64, channels
        # Going back, each block of channels stages the whole gradient again, so blocks are wide.
        self.backward_block = max(CACHED_WEIGHTS // filters, 1024)
        if self.mixed_taps > 1:
            self.backward_block = max(CACHED_WEIGHTS // (self.mixed_taps * filters), 64)
        inputs = (channels if self.compact else padded(channels)) * self.down.stride
        inputs *= self.across.stride
        least = STREAMING_PIXELS if self.mixing_size > CACHED_WEIGHTS else 48
        self.forward_pixels = max(STRIP_FLOATS // (inputs + padded(filters)), least)
        self.backward_pixels = self.forward_pixels // 2
        self.least_pixels = least // 2

    cdef ndarray pack_mixing(self, const float* mixing):
        cdef Py_ssize_t depth = self.mixed_taps * self.channels
        result = empty((packed_size(depth, self.filters),))
        pack_in_parallel(row_major(mixing, self.filters), depth, self.filters, data_of(result))
        return result

    cdef void size_work(self, Plan* plan) noexcept:
        cdef Py_ssize_t columns = self.mixed_taps * (plan.block if plan.backward else self.channels)
        if self.mixed_taps > 1:
            plan.work_sizes[PATCH_OFFSETS] = plan.work_sizes[WEIGHT_ROWS] = 2 * columns
            plan.work_sizes[PATCH_ERRS] = plan.want_input * SCATTER_PIXELS * pitch_for(columns)
        if self.packs_transposed(plan):
            plan.work_sizes[TRANSPOSED_WEIGHTS] = packed_size(self.filters, columns)

    cdef bint packs_transposed(self, const Plan* plan) noexcept nogil:
        """Whether anything before the product needs a gradient, for enough pixels to repay it."""
        return (plan.want_input or plan.backward and self.spatial_size) and (
            output_pixels(self, plan.samples) > min(FEW_PIXELS, self.filters // (2 * LANES))
        )

    cdef Matrix block_weights(self, const Plan* plan, const Strip* strip) noexcept nogil:
        """(taps x the block's channels, filters)"""
        cdef Matrix weights = row_major(
            plan.mixing + strip.span.channel * self.filters, self.filters
        )
        if self.mixed_taps > 1:
            weights.rows = listed(as_table(strip.work[WEIGHT_ROWS]))
        return weights

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        if self.taps > 1:
            list_patch(self.taps, self.channels, strip)
        self.mix(plan, strip, self.inputs(plan, strip, 0, self.channels))

    cdef Matrix inputs(
        self, const Plan* plan, Strip* strip, Py_ssize_t channel, Py_ssize_t channels
    ) noexcept nogil:
        """The patches of a block of channels: (pixels, taps x channels)."""
        cdef const float* first = plan.x.data + strip.span.pixel * self.channels + channel
        cdef bint crowded = plan.backward and self.channels % 128 == 0  # see `pitch_for`
        if self.pointwise and is_plain(&plan.x) and not crowded:
            return row_major(first, self.channels)
        self.stage(plan, strip, channel, channels)
        if self.taps == 1:
            return Matrix(strip.window, patches(strip), every(1))
        return Matrix(strip.window, patches(strip), listed(as_table(strip.work[PATCH_OFFSETS])))

    cdef void mix(self, const Plan* plan, Strip* strip, Matrix inputs) noexcept nogil:
        """output = inputs @ weights + bias"""
        cdef Py_ssize_t depth = self.mixed_taps * self.channels
        cdef Panels weights = (
            packed(plan.packed, depth, self.filters)
            if plan.packed
            else padded_rows(plan.mixing, self.filters)  # the pool pads the last row
        )
        cdef Product product = product_of(
            strip.wanted.pixels,
            strip.span.channels,
            depth,
            from_row(inputs, strip.wanted.pixel - strip.span.pixel),
            from_column(weights, strip.span.channel),
            row_major(output_of(self, plan, strip), self.filters),
        )
        product.bias = plan.bias + strip.span.channel if plan.bias else NULL
        cdef bint one_tile = output_pixels(self, plan.samples) <= TILE_ROWS
        product.along_b = one_tile and not plan.packed and self.filters >= 512
        product.ahead = &strip.ahead
        multiply(&product)

    cdef void begin_block(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t tap, c, channels = strip.span.channels
        cdef Py_ssize_t* rows = as_table(strip.work[WEIGHT_ROWS])
        if self.mixed_taps > 1:
            list_patch(self.taps, channels, strip)
            for tap in range(self.taps):
                for c in range(channels):
                    rows[tap * channels + c] = (tap * self.channels + c) * self.filters
        if self.packs_transposed(plan):
            pack(
                transposed(self.block_weights(plan, strip)), self.filters,
                self.mixed_taps * channels, strip.work[TRANSPOSED_WEIGHTS],
            )

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t first, count, pitch = pitch_for(self.taps * strip.span.channels)
        cdef bint taps_adjoin = plan.pitch == strip.span.channels and self.across.dilation == 1
        cdef Py_ssize_t joined = self.across.kernel if taps_adjoin else 1
        if strip.learning:
            self.learn(
                plan, strip, self.inputs(plan, strip, strip.span.channel, strip.span.channels),
                as_table(strip.work[WEIGHT_ROWS]) if self.taps > 1 else NULL,
            )
        if not plan.want_input:
            return
        if self.taps > 1 or plan.window_size != plan.pixels * plan.pitch:
            memset(strip.err_window, 0, plan.window_size * sizeof(float))
        if self.taps == 1:  # patches do not overlap, so the product can put them in place
            self.unmix(
                plan, strip, 0, strip.span.pixels,
                Matrix(strip.err_window, patches(strip), every(1)),
            )
            return
        for first from 0 <= first < strip.span.pixels by SCATTER_PIXELS:
            count = min(strip.span.pixels - first, SCATTER_PIXELS)
            self.unmix(plan, strip, first, count, row_major(strip.work[PATCH_ERRS], pitch))
            if self.compact and joined * self.channels <= NARROW:
                scatter_elements(strip, first, count, self.taps * self.channels, pitch)
            else:
                scatter(strip, first, count, self.taps, joined, pitch)

    cdef void learn(
        self, const Plan* plan, Strip* strip, Matrix inputs, const Py_ssize_t* weight_rows
    ) noexcept nogil:
        """the block's weight gradient += inputs.T @ err"""
        cdef Product product = product_of(
            self.mixed_taps * strip.span.channels,
            self.filters,
            strip.span.pixels,
            transposed(inputs),
            padded_rows(strip.err, plan.err_pitch),
            Matrix(
                strip.mixing_grad + strip.span.channel * self.filters,
                Index(self.filters, weight_rows),
                every(1),
            ),
        )
        product.accumulate = not strip.first
        product.ahead = &strip.ahead
        multiply(&product)

    cdef void unmix(
        self, const Plan* plan, Strip* strip, Py_ssize_t first, Py_ssize_t pixels, Matrix target
    ) noexcept nogil:
        """target = err[first : first + pixels] @ the block's weights.T"""
        cdef Py_ssize_t columns = self.mixed_taps * strip.span.channels
        cdef Matrix err = row_major(strip.err + first * plan.err_pitch, plan.err_pitch)
        cdef Dots dots
        if not self.packs_transposed(plan):
            dots = Dots(
                columns, pixels, 1, self.filters, self.block_weights(plan, strip), err,
                transposed(target), NULL, False,
            )
            dot_products(&dots)
            return
        cdef Product product = product_of(
            pixels,
            columns,
            self.filters,
            err,
            packed(strip.work[TRANSPOSED_WEIGHTS], self.filters, columns),
            target,
        )
        product.b.cold = self.filters * columns > CACHED_WEIGHTS
        product.ahead = &strip.ahead
        multiply(&product)


cdef inline void list_patch(Py_ssize_t taps, Py_ssize_t channels, Strip* strip) noexcept nogil:
    cdef Py_ssize_t* offsets = as_table(strip.work[PATCH_OFFSETS])
    cdef Py_ssize_t tap, c, start
    for tap in range(taps):
        start = strip.tap_offsets[tap]
        for c in range(channels):
            offsets[tap * channels + c] = start + c


cdef void scatter(
    const Strip* strip, Py_ssize_t first, Py_ssize_t pixels, Py_ssize_t taps, Py_ssize_t joined,
    Py_ssize_t pitch,
) noexcept nogil:
    """Adds the gradients by some patches to the gradient by the window, `joined` taps at a time."""
    cdef Py_ssize_t pixel, tap, c, channels = strip.span.channels, size = joined * channels
    cdef const Py_ssize_t* tap_offsets = strip.tap_offsets
    cdef const float* patch
    cdef float* corner
    cdef float* target
    for pixel in range(pixels):
        patch = strip.work[PATCH_ERRS] + pixel * pitch
        corner = strip.err_window + strip.pixel_offsets[first + pixel]
        for tap from 0 <= tap < taps by joined:
            target = corner + tap_offsets[tap]
            for c from 0 <= c < size by LANES:
                store(target + c, load(target + c) + load_some(patch + c, size - c))
            patch += size


cdef void scatter_elements(
    const Strip* strip, Py_ssize_t first, Py_ssize_t pixels, Py_ssize_t size, Py_ssize_t pitch
) noexcept nogil:
    """`scatter` for patches that adjoin in runs of only a few floats."""
    cdef const Py_ssize_t* corners = strip.pixel_offsets + first
    cdef const float* errs
    cdef float* target
    cdef Py_ssize_t i, pixel
    for i in range(size):
        errs = strip.work[PATCH_ERRS] + i
        target = strip.err_window + as_table(strip.work[PATCH_OFFSETS])[i]
        for pixel in range(pixels):
            target[corners[pixel]] += errs[pixel * pitch]
