"""Cuts a window operation's pass over a batch into strips, forward or back.

A work item is a group of consecutive strips and a block of channels. Every sum over pixels is taken
group by group, and the groups depend only on shapes, so results are the same at any thread count.
Blocks may depend on the threads: no sum runs across them.
"""

from libc.string cimport memcpy

from fastnn._kernels.axis cimport Axis
from fastnn._kernels.gemm cimport expect, pitch_for
from fastnn._kernels.memory cimport floats
from fastnn._kernels.operand cimport padded
from fastnn._kernels.parallel cimport Job, threads_for
from fastnn._kernels.simd cimport LANES, ceil_div, round_up
from fastnn._kernels.window cimport Plan, Strip, Weights, WindowOp, as_table


cdef class Pass(Job):
    """What the two directions share: the cut into strips, and the scratch."""

    cdef int begin(self, WindowOp op, Weights weights, Py_ssize_t samples) except -1:
        cdef Plan* plan = &self.plan
        plan.samples = samples
        self.op = op = op.for_batch(samples)
        if weights is not None:
            plan.spatial = floats(weights.spatial, op.spatial_size)
            plan.mixing = floats(weights.mixing, op.mixing_size)
            plan.bias = floats(weights.bias, op.filters)
        elif op.spatial_size or op.mixing_size:
            raise ValueError("the operation needs weights")
        self.cycles = (
            <double>plan.samples * op.down.out * op.across.out / LANES
            * (op.mixing_size / 2.0 + (op.taps + 4) * padded(op.channels))
            + op.mixing_size / 4.0
        )
        self.threads = threads_for(self.cycles)
        return 0

    cdef void cut_rows(self, Py_ssize_t pixels) noexcept:
        """Into even strips of about `pixels` output pixels."""
        cdef Plan* plan = &self.plan
        cdef Axis down = self.op.down, across = self.op.across
        cdef Py_ssize_t tile = self.op.tile
        cdef Py_ssize_t rows = max(ceil_div(pixels, across.out), down.extra // down.stride, 1)
        plan.rows = round_up(ceil_div(down.out, ceil_div(down.out, rows)), tile)
        plan.cuts = ceil_div(down.out, plan.rows)
        plan.images = ceil_div(plan.samples, ceil_div(plan.samples, max(rows // down.out, 1)))
        plan.strips = ceil_div(plan.samples, plan.images) * plan.cuts

    cdef void cut_channels(self, Py_ssize_t channels, Py_ssize_t widest, Py_ssize_t unit) noexcept:
        """Into blocks of whole units, narrower than `widest` if that evens out the threads."""
        cdef Py_ssize_t units = ceil_div(channels, unit), items
        cdef Py_ssize_t blocks = ceil_div(units, max(widest // unit, 1))
        while True:
            self.plan.block = ceil_div(units, blocks) * unit
            self.plan.blocks = ceil_div(channels, self.plan.block)
            items = self.groups * self.plan.blocks
            if items % self.threads == 0 or items >= 6 * self.threads or blocks >= units:
                break
            blocks += 1

    cdef void lay_out_scratch(self, Py_ssize_t window_channels) noexcept:
        cdef Plan* plan = &self.plan
        cdef Py_ssize_t[BUFFERS] sizes
        cdef Axis down = self.op.down, across = self.op.across
        cdef int i
        plan.pixels = plan.images * min(plan.rows, down.out) * across.out
        plan.lines = plan.rows * down.stride + down.extra
        plan.width = round_up(across.out, self.op.tile) * across.stride + across.extra
        plan.pitch = pitch_for(min(window_channels, self.op.channels))
        if self.op.compact:
            plan.pitch = self.op.channels
        plan.err_pitch = pitch_for(self.op.filters) if self.op.mixing_size else plan.pitch
        plan.window_size = self.op.has_window * plan.images * plan.lines * plan.width * plan.pitch
        self.op.size_work(plan)
        sizes[<int>BLOCK_NUMBER] = 1
        sizes[<int>PIXEL_OFFSETS] = 2 * plan.pixels
        sizes[<int>TAP_OFFSETS] = 2 * self.op.taps
        sizes[<int>WINDOW] = plan.window_size
        sizes[<int>ERR] = plan.backward * plan.pixels * plan.err_pitch
        sizes[<int>ERR_WINDOW] = plan.want_input * plan.window_size
        sizes[<int>CARRY] = plan.want_input * self.op.down.extra * plan.width * plan.pitch
        memcpy(&sizes[<int>WORK], plan.work_sizes, sizeof(plan.work_sizes))
        for i in range(BUFFERS):
            self.starts[i + 1] = self.starts[i] + round_up(sizes[i], 16) + 16  # whole vectors fit
        self.items, self.scratch_size = self.groups * plan.blocks, self.starts[<int>BUFFERS]

    cdef bint open_scratch(self, Strip* strip, float* scratch, Py_ssize_t block) noexcept nogil:
        """Points a strip at its buffers and channels. True if the block is new to this thread."""
        cdef Plan* plan = &self.plan
        cdef Py_ssize_t channels = self.op.channels if plan.backward else self.op.filters
        cdef Py_ssize_t* pixel_offsets = as_table(scratch + self.starts[<int>PIXEL_OFFSETS])
        cdef Py_ssize_t* tap_offsets = as_table(scratch + self.starts[<int>TAP_OFFSETS])
        cdef int i
        strip.span.channel = block * plan.block
        strip.span.channels = min(plan.block, channels - strip.span.channel)
        strip.pixel_offsets, strip.tap_offsets = pixel_offsets, tap_offsets
        strip.window = scratch + self.starts[<int>WINDOW]
        strip.err = scratch + self.starts[<int>ERR]
        strip.err_window = scratch + self.starts[<int>ERR_WINDOW]
        for i in range(4):
            strip.work[i] = scratch + self.starts[<int>WORK + i]
        if scratch[0] == 0 and self.op.has_window:
            self.list_offsets(pixel_offsets, tap_offsets)
        cdef bint is_new = scratch[0] != block + 1
        scratch[0] = block + 1
        return is_new

    cdef void list_offsets(self, Py_ssize_t* pixels, Py_ssize_t* taps) noexcept nogil:
        cdef Plan plan = self.plan
        cdef Axis down = self.op.down, across = self.op.across
        cdef Py_ssize_t image, i, j, line
        for image in range(plan.images):
            for i in range(min(plan.rows, down.out)):
                line = image * plan.lines + i * down.stride
                for j in range(across.out):
                    pixels[j] = (line * plan.width + j * across.stride) * plan.pitch
                pixels += across.out
        for i in range(down.kernel):
            for j in range(across.kernel):
                taps[j] = (i * down.dilation * plan.width + j * across.dilation) * plan.pitch
            taps += across.kernel

    cdef void place(
        self, Strip* strip, Py_ssize_t image, Py_ssize_t row, Py_ssize_t end
    ) noexcept nogil:
        """Moves a strip to start at an output row of an image, and to stop before row `end`."""
        strip.image, strip.row = image, row
        strip.images = min(self.plan.images, self.plan.samples - image)
        strip.rows = min(self.plan.rows, end - row)
        strip.span.pixel = (image * self.op.down.out + row) * self.op.across.out
        strip.span.pixels = strip.images * strip.rows * self.op.across.out
        strip.wanted = strip.span
        strip.ahead.count, strip.ahead.then = 0, NULL

    cdef void go_to(self, Strip* strip, Py_ssize_t number) noexcept nogil:
        cdef Plan* plan = &self.plan
        self.place(
            strip, number // plan.cuts * plan.images, number % plan.cuts * plan.rows,
            self.op.down.out,
        )

    cdef void expect_inputs(self, Strip* strip, const Strip* of, const float* data) noexcept nogil:
        """Has `strip` prefetch the rows under `of`, in an array shaped as the input."""
        cdef Axis down = self.op.down
        cdef Py_ssize_t line = self.op.across.size * self.op.channels
        cdef Py_ssize_t top = of.row * down.stride - down.before
        cdef Py_ssize_t end = min(top + of.rows * down.stride + down.extra, down.size)
        top = max(top, 0)
        if data:
            expect(
                &strip.ahead,
                data + (of.image * down.size + top) * line,
                ((of.images - 1) * down.size + end - top) * line,
            )

    cdef void expect_outputs(self, Strip* strip, const Strip* of, const float* data) noexcept nogil:
        cdef Py_ssize_t filters = self.op.filters
        if data:
            expect(&strip.ahead, data + of.span.pixel * filters, of.span.pixels * filters)
