"""Winograd's convolution, for square kernels.

With a 3x3 kernel, each 6x6 square of the window yields a tile of 4x4 outputs from 36
multiplications instead of 144. Squares and kernels are transformed into 36 planes, each of which is
one matrix product. Both gradients are the exact transposes of that.

Kernels of 2 to 5 a side have tiles of 5 to 2. Others are cut into such parts (tiling.pxd), whose
squares count as more channels.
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
from fastnn._kernels.tiling cimport Corner, Split, next_tile, split_of, taps_of, tiles_in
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
from fastnn._kernels.window cimport Plan, Strip, WindowOp, output_of, output_pixels

cdef enum:  # the work buffers, each of 36 planes
    INPUTS  # (tiles, parts x channels); going back, the gradient by them replaces them
    OUTPUTS  # (tiles, filters), or the gradient by them
    TRANSPOSED_KERNELS  # for each part, (filters, channels), packed
    KERNEL_GRADS  # (parts x channels, filters)

cdef enum:
    # Transformed kernels seldom fit L2. Strips of this many tiles hide the time to fetch them.
    FORWARD_TILES = 32
    BACKWARD_TILES = 64
    CHANNEL_BLOCK = 128
    MOST_SCRATCH = 8 << 20  # floats, for kernels in parts or with a dilation

cdef enum:  # what things cost, counted in multiply-adds
    TRANSFORM_COST = 250  # of one channel of one tile
    FETCH_COST = 12  # of one weight

cdef struct Planes:
    # Element (plane, i, j) is data[plane * size + i * pitch + j].
    float* data
    Py_ssize_t size, pitch


def suits_winograd(geometry):
    options = geometry.kernel, geometry.stride, geometry.dilation
    if any(down != across for down, across in options):
        return False
    side, stride, dilation = (down for down, _ in options)
    for size, out, (before, _) in zip(geometry.size, geometry.out, geometry.padding):
        if not (side - 1) * dilation - size < before <= (out - 1) * stride:
            return False  # a tap sees only padding, and its gradient must be 0, not rounding noise
    return min(stride, dilation) == 1 and 2 <= split_of(side, stride).terms < POINTS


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


@cython.final
cdef class KernelPacking(Job):
    """Lays out the transformed kernels: (panels, planes, parts x channels, a panel's filters)."""

    cdef Winograd op
    cdef const float* weights
    cdef float* target

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Py_ssize_t channels = self.op.channels, depth = self.op.parts * channels
        cdef Py_ssize_t row, j, runs = ceil_div(depth, 16)
        cdef Py_ssize_t first = item // runs * PANEL, width = min(self.op.filters - first, PANEL)
        cdef Planes kernels = self.op.kernel_panel(self.target, first)
        cdef Square taps
        for row in range(item % runs * 16, min(item % runs * 16 + 16, depth)):
            taps = taps_of(self.op, self.op.split, self.weights, row // channels, row % channels)
            for j from 0 <= j < width by LANES:
                self.op.transform_kernel(taps, first + j, square_at(kernels, row, j), False)


@cython.final
cdef class Winograd(WindowOp):
    """Mixing weights: (taps, channels, filters)."""

    cdef Convolution direct
    cdef Split split
    cdef Py_ssize_t parts  # of both axes together
    cdef Py_ssize_t side  # of a tile, in outputs

    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape)
        self.direct = Convolution(geometry, channels, filters, in_shape, out_shape)
        self.split = split_of(self.down.kernel, self.down.stride)
        self.parts, self.side = self.split.parts ** 2, POINTS + 1 - self.split.terms
        self.mixing_size, self.tile = self.direct.mixing_size, self.side * self.down.dilation
        # The parts may add up to more than the kernel, with zeros for the rest.
        whole = self.split.parts * self.split.terms
        extra = (whole - 1) * self.down.dilation + 1 - self.down.stride
        self.down.extra = max(self.down.extra, extra)
        self.across.extra = max(self.across.extra, extra)
        self.forward_block, self.forward_window = self.direct.forward_block, channels
        self.backward_block, self.must_pack = max(CHANNEL_BLOCK // self.parts, 64), True
        self.forward_pixels = FORWARD_TILES * self.side ** 2
        self.backward_pixels = BACKWARD_TILES * self.side ** 2
        self.least_pixels = self.forward_pixels // 2

    cdef WindowOp for_batch(self, Py_ssize_t samples):
        """Few tiles do not repay the larger kernels, nor few channels the transforms. A product
        that is one vector wide runs at two thirds of the usual speed."""
        cdef double pairs = self.channels * max(padded(self.filters), 1.5 * LANES)
        cdef double tiles = samples * tiles_in(self, 1, self.down.out)
        cdef double pixels = output_pixels(self, samples)
        cdef double cost = PLANES * self.parts * pairs * (tiles + FETCH_COST)
        cost += tiles * TRANSFORM_COST * (self.parts * padded(self.channels) + padded(self.filters))
        if (self.parts > 1 or self.down.dilation > 1) and self.least_scratch() > MOST_SCRATCH:
            return self.direct
        return self if cost < 0.7 * self.taps * pairs * (pixels + FETCH_COST) else self.direct

    cdef double least_scratch(self) noexcept:
        """A thread's planes for the shortest strip, which is still as wide as the image."""
        cdef Py_ssize_t rows = max(self.tile, self.down.extra // self.down.stride)
        cdef double tiles = tiles_in(self, 1, min(rows, self.down.out))
        cdef double depth = self.parts * self.channels
        cdef double kernels = 2.0 * self.parts * min(self.channels, self.backward_block)
        return PLANES * (tiles * depth + (tiles + kernels) * padded(self.filters))

    cdef Planes planes(self, const Plan* plan, const Strip* strip, int buffer) noexcept nogil:
        cdef Py_ssize_t tiles = tiles_in(self, plan.images, plan.rows)
        cdef Py_ssize_t channels = plan.block if plan.backward else self.channels
        cdef float* data = strip.work[buffer] if strip else NULL
        if buffer == INPUTS:  # the last part's last vector is whole too
            return planes_of(data, tiles, (self.parts - 1) * channels + padded(channels))
        if buffer == OUTPUTS:
            return planes_of(data, tiles, self.filters if plan.backward else PANEL)
        if buffer == KERNEL_GRADS:
            return planes_of(data, self.parts * channels, self.filters)
        return planes_of(data, self.parts, packed_size(self.filters, channels))

    cdef inline void transform_kernel(
        self, Square taps, Py_ssize_t filter, Square values, bint back
    ) noexcept nogil:
        """For one vector of filters: from `taps` to `values`, or `back` for their gradients."""
        taps.data, taps.lanes = taps.data + filter, taps.lanes - filter
        if back:
            evaluate_square_back(self.split.terms, &values, &taps, splat(0))
        else:
            evaluate_square(self.split.terms, &taps, &values)

    cdef Planes kernel_panel(self, const float* data, Py_ssize_t filter) noexcept nogil:
        cdef Py_ssize_t depth = self.parts * self.channels
        cdef Py_ssize_t pitch = min(padded(self.filters - filter), PANEL)
        return Planes(
            <float*>data + filter // PANEL * PLANES * (depth * PANEL + 16),
            depth * pitch + 16,
            pitch,
        )

    cdef ndarray pack_mixing(self, const float* mixing):
        cdef Py_ssize_t panels = ceil_div(self.filters, PANEL), depth = self.parts * self.channels
        cdef KernelPacking job = KernelPacking.__new__(KernelPacking)
        result = empty((panels, PLANES, depth * PANEL + 16))
        job.op, job.weights, job.target = self, mixing, data_of(result)
        job.run(panels * ceil_div(depth, 16), depth * self.filters * 8.0)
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
        cdef Py_ssize_t stride = self.down.stride, step = stride * self.down.dilation
        cdef Py_ssize_t part_step = self.split.part_step * self.down.dilation
        cdef Py_ssize_t part, tile, c, row, column, line = plan.width * plan.pitch
        cdef float* window = strip.err_window if back else strip.window
        cdef float* corner
        cdef Square square, values
        cdef Corner at = Corner(0, 0, 0)
        for tile in range(tiles_in(self, strip.images, strip.rows)):
            for part in range(self.parts):  # each overwrites the spare lanes of the one before
                row = at.image * plan.lines + at.row * stride + part // self.split.parts * part_step
                column = at.column * stride + part % self.split.parts * part_step
                corner = window + row * line + column * plan.pitch
                for c from 0 <= c < channels by LANES:
                    square = whole_square(corner + c, step * line, step * plan.pitch)
                    values = square_at(inputs, tile, part * channels + c)
                    if back:
                        transform(INTERPOLATE, POINTS, values, square, NULL)
                    else:
                        transform(INTERPOLATE_BACK, POINTS, square, values, NULL)
            at = next_tile(self, at, strip.rows)

    cdef void transform_tiles(
        self, const Plan* plan, Strip* strip, float* pixels, Py_ssize_t pitch, Py_ssize_t filters,
        const float* bias,
    ) noexcept nogil:
        """From the OUTPUTS to `pixels`; going back, from the gradient in `pixels` to theirs."""
        cdef Planes outputs = self.planes(plan, strip, OUTPUTS)
        cdef Py_ssize_t tile, c, width = self.across.out, step = self.down.dilation
        cdef Square square, values
        cdef Corner at = Corner(0, 0, 0)
        for tile in range(tiles_in(self, strip.images, strip.rows)):
            square = Square(
                pixels + ((at.image * strip.rows + at.row) * width + at.column) * pitch,
                step * width * pitch, step * pitch, ceil_div(strip.rows - at.row, step),
                ceil_div(width - at.column, step), filters,
            )
            for c from 0 <= c < filters by LANES:
                values = square_at(outputs, tile, c)
                if plan.backward:
                    evaluate_square(self.side, &square, &values)
                else:
                    evaluate_square_back(
                        self.side, &values, &square,
                        load_some(bias + c, filters - c) if bias else splat(0),
                    )
                square.data, square.lanes = square.data + LANES, square.lanes - LANES
            at = next_tile(self, at, strip.rows)

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Planes kernels, inputs = self.planes(plan, strip, INPUTS)
        cdef Planes outputs = self.planes(plan, strip, OUTPUTS)
        cdef Py_ssize_t first, filters, plane, tiles = tiles_in(self, strip.images, strip.rows)
        cdef Lookahead ahead
        cdef Product product
        ahead.then = &strip.ahead
        self.stage(plan, strip, 0, self.channels)
        self.transform_window(plan, strip, False)
        for first from 0 <= first < strip.span.channels by PANEL:
            filters = min(strip.span.channels - first, PANEL)
            kernels = self.kernel_panel(plan.packed, strip.span.channel + first)
            for plane in range(PLANES):
                product = product_of(
                    tiles, filters, self.parts * self.channels, plane_at(inputs, plane),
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
        cdef Py_ssize_t part, i, j, at, terms = self.split.terms, channels = strip.span.channels
        cdef Py_ssize_t size = kernels.pitch
        cdef float* packed_taps = strip.work[KERNEL_GRADS]
        cdef Square taps, source, target
        for part in range(self.parts if plan.want_input else 0):
            taps = taps_of(self, self.split, plan.mixing, part, strip.span.channel)
            for i in range(taps.rows):
                for j in range(taps.columns):
                    at = i * taps.row_step + j * taps.column_step
                    pack(
                        transposed(row_major(taps.data + at, self.filters)), self.filters, channels,
                        packed_taps + (i * terms + j) * size,
                    )
            for at from 0 <= at < packed_size(self.filters, channels) by LANES:
                source = Square(
                    packed_taps + at, terms * size, size, taps.rows, taps.columns, LANES
                )
                target = square_at(kernels, part, at)
                evaluate_square(terms, &source, &target)

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Planes inputs = self.planes(plan, strip, INPUTS)
        cdef Planes errs = self.planes(plan, strip, OUTPUTS)
        cdef Planes kernels = self.planes(plan, strip, TRANSPOSED_KERNELS)
        cdef Planes grads = self.planes(plan, strip, KERNEL_GRADS)
        cdef Py_ssize_t plane, part, tiles = tiles_in(self, strip.images, strip.rows)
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
                    self.parts * channels, self.filters, tiles, transposed(plane_at(inputs, plane)),
                    padded_rows(plane_at(errs, plane).data, errs.pitch), plane_at(grads, plane),
                )
                product.accumulate, product.ahead = not strip.first, &ahead
                multiply(&product)
            for part in range(self.parts if plan.want_input else 0):
                product = product_of(
                    tiles, channels, self.filters, plane_at(errs, plane),
                    packed(plane_at(kernels, plane).data, self.filters, channels),
                    plane_at(inputs, plane),
                )
                product.b.data += part * kernels.pitch
                product.c.data += part * channels
                product.b.cold, product.ahead = False, &ahead
                multiply(&product)
        if plan.want_input:
            memset(strip.err_window, 0, plan.window_size * sizeof(float))
            self.transform_window(plan, strip, True)

    cdef void end_item(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Planes grads = self.planes(plan, strip, KERNEL_GRADS)
        cdef Py_ssize_t row, filter, channels = strip.span.channels
        cdef Square taps
        for row in range(self.parts * channels):
            taps = taps_of(
                self, self.split, strip.mixing_grad, row // channels,
                strip.span.channel + row % channels,
            )
            for filter from 0 <= filter < self.filters by LANES:
                self.transform_kernel(taps, filter, square_at(grads, row, filter), True)
