"""Winograd's convolution, for 3x3 and 5x5 kernels of stride 1.

Each 6x6 square of the window yields a tile of 4x4 (or 2x2) outputs from 36 multiplications instead
of 144 (or 100). Squares and kernels are transformed into 36 planes, each of which is one matrix
product. Both gradients are the exact transposes of that.
"""

cimport cython
from libc.string cimport memset
from numpy cimport ndarray

from fastnn._kernels.conv cimport Convolution
from fastnn._kernels.gemm cimport (
    Lookahead,
    Matrix,
    Product,
    expect,
    multiply,
    pack,
    packed,
    packed_size,
    padded_rows,
    pitch_for,
    product_of,
    row_major,
    transposed,
)
from fastnn._kernels.memory cimport data_of, empty
from fastnn._kernels.operand cimport padded
from fastnn._kernels.parallel cimport Job
from fastnn._kernels.simd cimport LANES, PANEL, ceil_div, load_some, splat, vec
from fastnn._kernels.toom cimport (
    EVALUATE,
    EVALUATE_BACK,
    INTERPOLATE,
    INTERPOLATE_BACK,
    PLANES,
    POINTS,
    Square,
    across_planes,
    transform,
    whole_square,
)
from fastnn._kernels.window cimport Plan, Strip, WindowOp, output_of

cdef enum:  # the work buffers, each of 36 planes
    INPUTS  # (tiles, channels); going back, the gradient by them replaces them
    OUTPUTS  # (tiles, filters), or the gradient by them
    TRANSPOSED_KERNELS  # (filters, channels), packed
    KERNEL_GRADS  # (channels, filters)

cdef enum:
    # Transformed kernels seldom fit L2. Strips of this many tiles hide the time to fetch them.
    FORWARD_TILES = 32
    BACKWARD_TILES = 64
    CHANNEL_BLOCK = 128

cdef enum:  # what things cost, counted in multiply-adds
    TRANSFORM_COST = 250  # of one channel of one tile
    FETCH_COST = 12  # of one weight

cdef struct Planes:
    # Element (plane, i, j) is data[plane * size + i * pitch + j].
    float* data
    Py_ssize_t size, pitch


cdef inline Planes planes_of(float* data, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    """An odd number of cache lines apart, so that a square's 36 vectors fall in different sets."""
    return Planes(data, (ceil_div(rows * pitch_for(columns), 16) | 1) * 16, pitch_for(columns))


cdef inline Matrix plane_at(Planes planes, Py_ssize_t plane) noexcept nogil:
    return row_major(planes.data + plane * planes.size, planes.pitch)


cdef inline Square square_at(Planes planes, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return across_planes(planes.data + row * planes.pitch + column, planes.size)


cdef inline void expect_plane(Lookahead* ahead, Planes planes, Py_ssize_t plane) noexcept nogil:
    expect(ahead, planes.data + plane % PLANES * planes.size, planes.size)


cdef void evaluate_square(int terms, const Square* source, const Square* target) noexcept nogil:
    cdef Square whole = whole_square(target.data, target.row_step, target.column_step)
    if terms == 2:  # constant sizes unroll
        transform(EVALUATE, 2, source[0], whole, NULL)
    elif terms == 3:
        transform(EVALUATE, 3, source[0], whole, NULL)
    elif terms == 4:
        transform(EVALUATE, 4, source[0], whole, NULL)
    else:
        transform(EVALUATE, 5, source[0], whole, NULL)


cdef void evaluate_square_back(
    int terms, const Square* source, const Square* target, vec bias
) noexcept nogil:
    cdef Square whole = whole_square(source.data, source.row_step, source.column_step)
    if terms == 2:
        transform(EVALUATE_BACK, 2, whole, target[0], &bias)
    elif terms == 3:
        transform(EVALUATE_BACK, 3, whole, target[0], &bias)
    elif terms == 4:
        transform(EVALUATE_BACK, 4, whole, target[0], &bias)
    else:
        transform(EVALUATE_BACK, 5, whole, target[0], &bias)


cdef inline Square kernel_at(
    WindowOp op, const float* weights, Py_ssize_t channel, Py_ssize_t filter
) noexcept nogil:
    """One channel's taps for a vector of filters, in an array shaped as the weights."""
    cdef Py_ssize_t side = op.down.kernel, tap = op.channels * op.filters
    return Square(
        <float*>weights + channel * op.filters + filter, side * tap, tap, side, side,
        op.filters - filter,
    )


@cython.final
cdef class KernelPacking(Job):
    """Lays the transformed kernels out as (panels, planes, channels, filters of the panel)."""

    cdef WindowOp op
    cdef const float* weights
    cdef float* target

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Py_ssize_t c, j, channels = self.op.channels, parts = ceil_div(channels, 16)
        cdef Py_ssize_t first = item // parts * PANEL, width = min(self.op.filters - first, PANEL)
        cdef Planes kernels = kernel_panel(self.op, self.target, first)
        cdef Square source, target
        for c in range(item % parts * 16, min(item % parts * 16 + 16, channels)):
            for j from 0 <= j < width by LANES:
                source = kernel_at(self.op, self.weights, c, first + j)
                target = square_at(kernels, c, j)
                evaluate_square(self.op.down.kernel, &source, &target)


cdef inline Planes kernel_panel(WindowOp op, const float* data, Py_ssize_t filter) noexcept nogil:
    cdef Py_ssize_t pitch = min(padded(op.filters - filter), PANEL)
    return Planes(
        <float*>data + filter // PANEL * PLANES * (op.channels * PANEL + 16),
        op.channels * pitch + 16,
        pitch,
    )


@cython.final
cdef class Winograd(WindowOp):
    """Mixing weights: (taps, channels, filters)."""

    cdef Convolution direct

    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape)
        self.direct = Convolution(geometry, channels, filters, in_shape, out_shape)
        self.mixing_size, self.tile = self.direct.mixing_size, POINTS + 1 - self.down.kernel
        self.forward_block, self.forward_window = self.direct.forward_block, channels
        self.backward_block, self.must_pack = CHANNEL_BLOCK, True
        self.forward_pixels = FORWARD_TILES * self.tile ** 2
        self.backward_pixels = BACKWARD_TILES * self.tile ** 2
        self.least_pixels = self.forward_pixels // 2

    cdef WindowOp for_batch(self, Py_ssize_t samples):
        """Few tiles do not repay the larger kernels, nor few channels the transforms."""
        cdef double pairs = self.channels * padded(self.filters)
        cdef double tiles = samples * self.tiles_in(1, self.down.out)
        cdef double pixels = samples * self.down.out * self.across.out
        cdef double cost = PLANES * pairs * (tiles + FETCH_COST)
        cost += tiles * TRANSFORM_COST * (padded(self.channels) + padded(self.filters))
        return self if cost < 0.8 * self.taps * pairs * (pixels + FETCH_COST) else self.direct

    cdef Py_ssize_t tiles_in(self, Py_ssize_t images, Py_ssize_t rows) noexcept nogil:
        return images * ceil_div(rows, self.tile) * ceil_div(self.across.out, self.tile)

    cdef Planes planes(self, const Plan* plan, const Strip* strip, int buffer) noexcept nogil:
        cdef Py_ssize_t tiles = self.tiles_in(plan.images, plan.rows)
        cdef Py_ssize_t channels = plan.block if plan.backward else self.channels
        cdef float* data = strip.work[buffer] if strip else NULL
        if buffer == INPUTS:
            return planes_of(data, tiles, channels)
        if buffer == OUTPUTS:
            return planes_of(data, tiles, self.filters if plan.backward else PANEL)
        if buffer == KERNEL_GRADS:
            return planes_of(data, channels, self.filters)
        return planes_of(data, 1, packed_size(self.filters, channels))

    cdef ndarray pack_mixing(self, const float* mixing):
        cdef Py_ssize_t panels = ceil_div(self.filters, PANEL)
        cdef KernelPacking job = KernelPacking.__new__(KernelPacking)
        result = empty((panels, PLANES, self.channels * PANEL + 16))
        job.op, job.weights, job.target = self, mixing, data_of(result)
        job.run(panels * ceil_div(self.channels, 16), self.channels * self.filters * 8.0)
        return result

    cdef void size_work(self, Plan* plan) noexcept:
        cdef int buffer
        for buffer in range(4 if plan.backward else 2):
            plan.work_sizes[buffer] = PLANES * self.planes(plan, NULL, buffer).size
        if plan.backward:  # `begin_block` borrows this one
            plan.work_sizes[KERNEL_GRADS] = max(
                plan.work_sizes[KERNEL_GRADS], plan.work_sizes[TRANSPOSED_KERNELS]
            )

    cdef void transform_window(self, const Plan* plan, Strip* strip, bint back) noexcept nogil:
        """From the window to the INPUTS, or `back` from their gradient to the window's."""
        cdef Planes inputs = self.planes(plan, strip, INPUTS)
        cdef Py_ssize_t channels = strip.span.channels if plan.backward else self.channels
        cdef Py_ssize_t image, i, j, c, at, tile = 0, line = plan.width * plan.pitch
        cdef float* window = strip.err_window if back else strip.window
        cdef Square square
        for image in range(strip.images):
            for i from 0 <= i < strip.rows by self.tile:
                for j from 0 <= j < self.across.out by self.tile:
                    at = (image * plan.lines + i) * line + j * plan.pitch
                    for c from 0 <= c < channels by LANES:
                        square = whole_square(window + at + c, line, plan.pitch)
                        if back:
                            transform(INTERPOLATE, POINTS, square_at(inputs, tile, c), square, NULL)
                        else:
                            transform(
                                INTERPOLATE_BACK, POINTS, square, square_at(inputs, tile, c), NULL
                            )
                    tile += 1

    cdef void transform_tiles(
        self, const Plan* plan, Strip* strip, float* pixels, Py_ssize_t pitch, Py_ssize_t filters,
        const float* bias,
    ) noexcept nogil:
        """From the OUTPUTS to `pixels`; going back, from the gradient in `pixels` to theirs."""
        cdef Planes outputs = self.planes(plan, strip, OUTPUTS)
        cdef Py_ssize_t image, i, j, c, at, tile = 0, width = self.across.out
        cdef Square square, values
        for image in range(strip.images):
            for i from 0 <= i < strip.rows by self.tile:
                for j from 0 <= j < width by self.tile:
                    at = ((image * strip.rows + i) * width + j) * pitch
                    for c from 0 <= c < filters by LANES:
                        values = square_at(outputs, tile, c)
                        square = Square(
                            pixels + at + c, width * pitch, pitch, strip.rows - i, width - j,
                            filters - c,
                        )
                        if plan.backward:
                            evaluate_square(self.tile, &square, &values)
                        else:
                            evaluate_square_back(
                                self.tile, &values, &square,
                                load_some(bias + c, filters - c) if bias else splat(0),
                            )
                    tile += 1

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Planes kernels, inputs = self.planes(plan, strip, INPUTS)
        cdef Planes outputs = self.planes(plan, strip, OUTPUTS)
        cdef Py_ssize_t first, filters, plane, tiles = self.tiles_in(strip.images, strip.rows)
        cdef Lookahead ahead
        cdef Product product
        ahead.then = &strip.ahead
        self.stage(plan, strip, 0, self.channels)
        self.transform_window(plan, strip, False)
        for first from 0 <= first < strip.span.channels by PANEL:
            filters = min(strip.span.channels - first, PANEL)
            kernels = kernel_panel(self, plan.packed, strip.span.channel + first)
            for plane in range(PLANES):
                product = product_of(
                    tiles, filters, self.channels, plane_at(inputs, plane),
                    padded_rows(plane_at(kernels, plane).data, kernels.pitch),
                    plane_at(outputs, plane),
                )
                ahead.count, product.ahead = 0, &ahead
                expect_plane(&ahead, inputs, plane + 1)
                expect_plane(&ahead, kernels, plane + 1)
                multiply(&product)
            self.transform_tiles(
                plan, strip, output_of(self, plan, strip) + first, self.filters, filters,
                plan.bias + strip.span.channel + first if plan.bias else NULL,
            )

    cdef void begin_block(self, const Plan* plan, Strip* strip) noexcept nogil:
        """Packs each tap's matrix, and then transforms the packed taps, a vector at a time."""
        cdef Planes kernels = self.planes(plan, strip, TRANSPOSED_KERNELS)
        cdef Py_ssize_t tap, at, side = self.down.kernel, channels = strip.span.channels
        cdef float* taps = strip.work[KERNEL_GRADS]
        cdef Square source, target
        if not plan.want_input:
            return
        for tap in range(self.taps):
            at = (tap * self.channels + strip.span.channel) * self.filters
            pack(
                transposed(row_major(plan.mixing + at, self.filters)), self.filters, channels,
                taps + tap * kernels.size,
            )
        for at from 0 <= at < packed_size(self.filters, channels) by LANES:
            source = whole_square(taps + at, side * kernels.size, kernels.size)
            target = square_at(kernels, 0, at)
            evaluate_square(side, &source, &target)

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Planes inputs = self.planes(plan, strip, INPUTS)
        cdef Planes errs = self.planes(plan, strip, OUTPUTS)
        cdef Planes kernels = self.planes(plan, strip, TRANSPOSED_KERNELS)
        cdef Planes grads = self.planes(plan, strip, KERNEL_GRADS)
        cdef Py_ssize_t plane, tiles = self.tiles_in(strip.images, strip.rows)
        cdef Py_ssize_t channels = strip.span.channels
        cdef Lookahead ahead
        cdef Product product
        ahead.then = &strip.ahead
        if strip.learning:
            self.stage(plan, strip, strip.span.channel, channels)
            self.transform_window(plan, strip, False)
        self.transform_tiles(plan, strip, strip.err, plan.err_pitch, self.filters, NULL)
        for plane in range(PLANES):
            ahead.count = 0
            expect_plane(&ahead, grads, plane + 1)
            expect_plane(&ahead, inputs, plane + 1)
            expect_plane(&ahead, errs, plane + 1)
            expect_plane(&ahead, kernels, plane)
            if strip.learning:
                product = product_of(
                    channels, self.filters, tiles, transposed(plane_at(inputs, plane)),
                    padded_rows(plane_at(errs, plane).data, errs.pitch), plane_at(grads, plane),
                )
                product.accumulate, product.ahead = not strip.first, &ahead
                multiply(&product)
            if plan.want_input:
                product = product_of(
                    tiles, channels, self.filters, plane_at(errs, plane),
                    packed(plane_at(kernels, plane).data, self.filters, channels),
                    plane_at(inputs, plane),
                )
                product.b.cold, product.ahead = False, &ahead
                multiply(&product)
        if plan.want_input:
            memset(strip.err_window, 0, plan.window_size * sizeof(float))
            self.transform_window(plan, strip, True)

    cdef void end_item(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Planes grads = self.planes(plan, strip, KERNEL_GRADS)
        cdef Py_ssize_t c, filter
        cdef Square source, target
        for c in range(strip.span.channels):
            for filter from 0 <= filter < self.filters by LANES:
                source = square_at(grads, c, filter)
                target = kernel_at(self, strip.mixing_grad, strip.span.channel + c, filter)
                evaluate_square_back(self.down.kernel, &source, &target, splat(0))
