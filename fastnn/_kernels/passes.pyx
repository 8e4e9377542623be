"""Runs a window operation forward or back over a batch, a strip at a time.

A work item is a group of consecutive strips and a block of channels. Every sum over pixels is taken
group by group, and the groups depend only on shapes, so results are the same at any thread count.
Blocks may depend on the threads: no sum runs across them.
"""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy, memset

from fastnn._kernels.axis cimport Axis
from fastnn._kernels.gemm cimport expect, pitch_for
from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.operand cimport (
    Choices,
    Operand,
    Sink,
    Source,
    Span,
    add_column_sums,
    add_moments,
    padded,
    read,
    write_gradient,
)
from fastnn._kernels.parallel cimport Job, threads_for
from fastnn._kernels.simd cimport LANES, PANEL, ceil_div, round_up
from fastnn._kernels.window cimport Plan, Strip, Weights, WindowOp, as_table, output_of

cnp.import_array()

cdef enum:
    ITEMS = 64  # work items to aim for: one for each core of a large node
    GROUP_PIXELS = 256  # fewest pixels that pay for a copy of the weights' gradient
    SUM_CHUNK = 2048  # floats that one item sums over the groups

cdef enum Buffer:  # a thread's scratch, in order
    BLOCK_NUMBER, PIXEL_OFFSETS, TAP_OFFSETS, WINDOW, ERR, ERR_WINDOW, CARRY, WORK
    BUFFERS = 11


cdef class Pass(Job):
    """What the two directions share: the cut into strips, and the scratch."""

    cdef WindowOp op
    cdef Plan plan
    cdef Py_ssize_t groups
    cdef double cycles
    cdef int threads
    cdef Py_ssize_t[BUFFERS + 1] starts

    cdef int begin(self, WindowOp op, Operand x, Weights weights) except -1:
        cdef Plan* plan = &self.plan
        plan.samples = len(x)
        self.op = op = op.for_batch(plan.samples)
        plan.x = x.source(plan.samples * op.down.size * op.across.size, op.channels)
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
        plan.pixels = plan.images * min(plan.rows, down.out) * across.out
        plan.lines = plan.rows * down.stride + down.extra
        plan.width = round_up(across.out, tile) * across.stride + across.extra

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

    cdef int launch(self, Py_ssize_t window_channels) except -1:
        cdef Plan* plan = &self.plan
        cdef Py_ssize_t[BUFFERS] sizes
        cdef int i
        plan.pitch = pitch_for(min(window_channels, self.op.channels))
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
            self.starts[i + 1] = self.starts[i] + round_up(sizes[i], 16)
        return self.run(self.groups * plan.blocks, self.cycles, self.starts[<int>BUFFERS])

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


@cython.final
cdef class Forward(Pass):
    cdef Source finished  # the output, with what is to be done to it
    cdef const float* addend
    cdef double* moments  # (groups, 2, filters), or NULL

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Plan* plan = &self.plan
        cdef Py_ssize_t number, group = item // plan.blocks, filters = self.op.filters
        cdef double* moments = self.moments + group * 2 * filters
        cdef Strip strip, following
        self.open_scratch(&strip, scratch, item % plan.blocks)
        if self.moments:
            memset(moments + strip.span.channel, 0, strip.span.channels * sizeof(double))
            memset(moments + filters + strip.span.channel, 0, strip.span.channels * sizeof(double))
        for number in range(
            plan.strips * group // self.groups, plan.strips * (group + 1) // self.groups
        ):
            self.go_to(&strip, number)
            if plan.blocks == 1 and plan.strips > self.threads and number + 1 < plan.strips:
                self.go_to(&following, number + 1)
                self.expect_outputs(&strip, &following, plan.out)
                self.expect_inputs(&strip, &following, plan.x.data)
                self.expect_outputs(&strip, &strip, self.addend)
            self.op.forward_strip(plan, &strip)
            if self.finished.data:
                read(&self.finished, strip.span, output_of(self.op, plan, &strip), filters)
            if self.addend:
                self.add(strip.span)
            if self.moments:
                add_moments(plan.out, filters, strip.span, moments)

    cdef void add(self, Span span) noexcept nogil:
        cdef Py_ssize_t pixel, c, at
        cdef float* out = self.plan.out
        cdef const float* addend = self.addend
        for pixel in range(span.pixel, span.pixel + span.pixels):
            at = pixel * self.op.filters + span.channel
            for c in range(span.channels):
                out[at + c] += addend[at + c]


def forward(
    WindowOp op not None,
    Operand x not None,
    Weights weights,
    addend=None,
    bint want_moments=False,
    Choices choices=None,
    affine=None,
    bint relu=False,
):
    """Returns y = relu(affine(op(x))) + addend and, if wanted, its rows count, sum(y), sum(y^2) in
    float64. A max-pool fills `choices`."""
    cdef Forward job = Forward.__new__(Forward)
    cdef Plan* plan = &job.plan
    job.begin(op, x, weights)
    op = job.op
    out = empty((plan.samples,) + op.out_shape)
    cdef Py_ssize_t pixels = plan.samples * op.down.out * op.across.out
    plan.out = floats(out, pixels * op.filters)
    job.addend = floats(addend, pixels * op.filters)
    if affine is not None:
        job.finished = Operand(out, affine, relu).source(pixels, op.filters)
    if choices is not None:
        plan.chosen_values = floats(choices.values, pixels * op.filters)
        plan.chosen_taps = floats(choices.taps, pixels * op.filters)
    if not pixels:
        return out, np.zeros((3, op.filters)) if want_moments else None

    if op.mixing_size:
        plan.packed = weights.packed_for(op)
    job.cut_rows(op.forward_pixels)
    if not want_moments and plan.strips < 6 * job.threads:  # no sums, so the threads have a say
        job.cut_rows(max(ceil_div(pixels, round_up(plan.strips, job.threads)), op.least_pixels))
    job.groups = min(plan.strips, ITEMS if want_moments else 8 * ITEMS)
    job.cut_channels(op.filters, op.forward_block, PANEL if op.mixing_size else LANES)
    if want_moments:
        partial = empty((job.groups, 2, op.filters, 2))  # room for float64
        job.moments = <double*>data_of(partial)
    job.launch(op.forward_window or plan.block)
    return out, sum_moments(job.moments, job.groups, op.filters, pixels) if want_moments else None


cdef cnp.ndarray sum_moments(
    const double* partial, Py_ssize_t groups, Py_ssize_t channels, Py_ssize_t count
):
    cdef cnp.npy_intp[2] shape = [3, channels]
    cdef cnp.ndarray moments = cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT64, 0)
    cdef double* total = <double*>cnp.PyArray_DATA(moments)
    cdef Py_ssize_t group, c
    for c in range(channels):
        total[c] = count
    for group in range(groups):
        for c in range(2 * channels):
            total[channels + c] += partial[group * 2 * channels + c]
    return moments


@cython.final
cdef class Moments(Job):
    cdef const float* x
    cdef double* partial
    cdef Py_ssize_t pixels, channels, groups

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef double* moments = self.partial + item * 2 * self.channels
        cdef Py_ssize_t end = self.pixels * (item + 1) // self.groups
        cdef Py_ssize_t most = max(8192 // self.channels, 32)  # a span that stays in cache
        cdef Span span = Span(self.pixels * item // self.groups, 0, 0, self.channels)
        memset(moments, 0, 2 * self.channels * sizeof(double))
        while span.pixel < end:
            span.pixels = min(most, end - span.pixel)
            add_moments(self.x, self.channels, span, moments)
            span.pixel += most


def moments_of(cnp.ndarray x not None, Py_ssize_t channels):
    """The moments that `forward` gathers, of an array that exists already."""
    cdef Moments job = Moments.__new__(Moments)
    job.pixels, job.channels = cnp.PyArray_SIZE(x) // channels, channels
    job.x = floats(x, job.pixels * channels)
    job.groups = min(ceil_div(job.pixels, 64), ITEMS)
    partial = empty((job.groups, 2, channels, 2))
    job.partial = <double*>data_of(partial)
    job.run(job.groups, 2.0 * job.pixels * ceil_div(channels, LANES))
    return sum_moments(job.partial, job.groups, channels, job.pixels)


@cython.final
cdef class Backward(Pass):
    cdef Source err
    cdef Sink sink
    cdef bint want_weights
    # Each group has its own totals, laid out as: mixing, spatial, bias, batch norm's sums.
    cdef float* totals  # the first group's, which end as the sum of all
    cdef float* other_totals
    cdef Py_ssize_t spatial_at, bias_at, sums_at, totals_size

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Plan* plan = &self.plan
        cdef Py_ssize_t number, group = item % self.groups
        cdef Py_ssize_t first = plan.strips * group // self.groups
        cdef float* totals = (
            self.other_totals + (group - 1) * self.totals_size if group else self.totals
        )
        cdef float* carry = scratch + self.starts[<int>CARRY]
        cdef bint has_err_window = plan.want_input and self.op.has_window
        cdef Strip strip
        if self.open_scratch(&strip, scratch, item // self.groups):
            self.op.begin_block(plan, &strip)
        strip.mixing_grad, strip.spatial_grad = totals, totals + self.spatial_at
        strip.sink = self.sink
        strip.sink.sums = totals + self.sums_at if plan.x.affine else NULL
        self.clear_totals(totals, strip.span)
        if plan.want_input or not self.op.has_window:
            self.warm_up(&strip, first, carry)
        strip.warming_up = False
        for number in range(first, plan.strips * (group + 1) // self.groups):
            self.go_to(&strip, number)
            strip.learning, strip.first = self.want_weights, number == first
            self.look_ahead(&strip, number)
            self.compute(&strip, totals + self.bias_at)
            if has_err_window:
                self.pass_on(&strip, carry, strip.row > 0)
                self.write(&strip)
        if self.want_weights:
            self.op.end_item(plan, &strip)

    cdef Span bias_span(self, Span span) noexcept nogil:
        """The filters whose bias gradient is this block's to sum."""
        if self.op.mixing_size:
            return Span(span.pixel, span.pixels, 0, 0 if span.channel else self.op.filters)
        return span

    cdef void clear_totals(self, float* totals, Span span) noexcept nogil:
        cdef Py_ssize_t row, channels = self.op.channels, size = span.channels * sizeof(float)
        if self.want_weights and self.op.spatial_size:
            for row in range(self.op.taps):
                memset(totals + self.spatial_at + row * channels + span.channel, 0, size)
        for row in range(2):
            memset(totals + self.sums_at + row * padded(channels) + span.channel, 0, size)
        span = self.bias_span(span)
        memset(totals + self.bias_at + span.channel, 0, span.channels * sizeof(float))

    cdef void look_ahead(self, Strip* strip, Py_ssize_t number) noexcept nogil:
        cdef Strip following
        if number + 1 == self.plan.strips or self.plan.strips <= self.threads:
            return
        self.go_to(&following, number + 1)
        if self.plan.blocks == 1:
            self.expect_inputs(strip, &following, self.plan.x.data)
        self.expect_outputs(strip, &following, self.err.data)
        self.expect_outputs(strip, &following, self.err.err)
        if self.plan.blocks == 1:
            self.expect_inputs(strip, strip, self.sink.addend)
            self.expect_inputs(strip, strip, self.sink.data)

    cdef void compute(self, Strip* strip, float* bias_grad) noexcept nogil:
        cdef Span span = strip.span
        if self.op.mixing_size:
            span.channel, span.channels = 0, self.op.filters
        read(&self.err, span, strip.err, self.plan.err_pitch)
        if strip.learning and self.plan.bias:
            span = self.bias_span(strip.span)
            add_column_sums(
                strip.err, span.pixels, span.channels, self.plan.err_pitch, bias_grad + span.channel
            )
        self.op.backward_strip(&self.plan, strip)

    cdef void warm_up(self, Strip* strip, Py_ssize_t first, float* carry) noexcept nogil:
        """A group that starts inside an image redoes the rows above, for what they carry over."""
        self.go_to(strip, first)
        cdef Py_ssize_t end = strip.row
        cdef Py_ssize_t start = max(end - ceil_div(self.op.down.extra, self.op.down.stride), 0)
        cdef Py_ssize_t row = start
        strip.warming_up, strip.learning = True, False
        while row < end:
            self.place(strip, strip.image, row, end)
            self.compute(strip, NULL)
            if self.op.has_window:
                self.pass_on(strip, carry, row > start)
            row += strip.rows

    cdef void pass_on(self, Strip* strip, float* carry, bint has_carry) noexcept nogil:
        """Neighbouring windows overlap: adds the last one's overhang, and keeps this one's."""
        cdef Py_ssize_t i, line = self.plan.width * self.plan.pitch
        cdef Py_ssize_t size = self.op.down.extra * line
        cdef float* window = strip.err_window
        if has_carry:
            for i in range(size):
                window[i] += carry[i]
        if strip.row + strip.rows < self.op.down.out:
            memcpy(carry, window + strip.rows * self.op.down.stride * line, size * sizeof(float))

    cdef void write(self, const Strip* strip) noexcept nogil:
        """Sends on the lines of `err_window` that no later strip adds to."""
        cdef Plan* plan = &self.plan
        cdef Axis down = self.op.down, across = self.op.across
        cdef Py_ssize_t image, row, at, top = strip.row * down.stride - down.before
        cdef Py_ssize_t end = min(top + strip.rows * down.stride, down.size)
        cdef Span span = strip.span
        cdef const Sink* sink = &strip.sink
        if strip.row + strip.rows == down.out:
            end = down.size
        if self.op.is_contiguous(plan):
            span.pixel = (strip.image * down.size + top) * across.size
            span.pixels = strip.images * (end - top) * across.size
            write_gradient(&plan.x, sink, span, strip.err_window, plan.pitch)
            return
        span.pixels = across.size
        for image in range(strip.images):
            for row in range(max(top, 0), end):
                span.pixel = ((strip.image + image) * down.size + row) * across.size
                at = (image * plan.lines + row - top) * plan.width + across.before
                write_gradient(&plan.x, sink, span, strip.err_window + at * plan.pitch, plan.pitch)

    cdef Py_ssize_t count_groups(self) noexcept:
        """A power of two, which tends to align groups with images and with threads."""
        cdef WindowOp op = self.op
        cdef Py_ssize_t rows = self.plan.samples * op.down.out
        cdef Py_ssize_t most = min(self.plan.strips, ITEMS), groups = 1
        if op.mixing_size:  # blocks of 64 channels supply the other items
            most = min(most, ITEMS // ceil_div(op.channels, 64))
            most = min(most, rows * op.across.out // (GROUP_PIXELS * op.tile))
        if op.down.extra:  # warming up must stay a small part of a group's work
            most = min(most, max(self.plan.samples, rows * op.down.stride // (8 * op.down.extra)))
        while 2 * groups <= most:
            groups *= 2
        return groups


@cython.final
cdef class SumGroups(Job):
    cdef float* totals
    cdef const float* others
    cdef Py_ssize_t size, groups

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Py_ssize_t group, i, first = item * SUM_CHUNK, end = min(first + SUM_CHUNK, self.size)
        cdef float* totals = self.totals
        cdef const float* other
        for group in range(self.groups - 1):
            other = self.others + group * self.size
            for i in range(first, end):
                totals[i] += other[i]


def backward(
    WindowOp op not None,
    Operand x not None,
    Weights weights,
    Operand err not None,
    addend,
    bint want_input,
    bint want_weights,
):
    """Takes `err`, the gradient by op(x), back through op and the ReLU of x.

    Returns that gradient plus `addend` (None unless wanted); the flat gradients by the spatial
    weights, the mixing weights and the bias; and the sums of a `Sink`, flat too.
    """
    cdef Backward job = Backward.__new__(Backward)
    cdef Plan* plan = &job.plan
    job.begin(op, x, weights)
    op = job.op
    plan.backward, plan.want_input, job.want_weights = True, want_input, want_weights
    job.err = err.source(plan.samples * op.down.out * op.across.out, op.filters)
    cdef Py_ssize_t in_size = plan.samples * op.down.size * op.across.size * op.channels
    if type(op) is WindowOp and err.err is None and addend is None and not x.relu:
        in_err = err.data  # it passes unchanged, and only the sums are to be found
    else:
        in_err = empty((plan.samples,) + op.in_shape) if want_input else None
        job.sink = Sink(floats(in_err, in_size), floats(addend, in_size), NULL)

    job.spatial_at = want_weights * round_up(op.mixing_size, 16)
    job.bias_at = job.spatial_at + want_weights * round_up(op.spatial_size, 16)
    job.sums_at = job.bias_at + round_up(op.filters, 16)
    job.totals_size = job.sums_at + round_up(2 * padded(op.channels), 16)
    totals = empty((job.totals_size,))
    job.totals = data_of(totals)
    cdef SumGroups summing
    if plan.samples:
        job.cycles *= 2
        job.cut_rows(op.backward_pixels)
        job.groups = job.count_groups()
        job.cut_channels(op.channels, op.backward_block, LANES)
        others = empty((job.groups - 1, job.totals_size))
        job.other_totals = data_of(others)
        job.launch(plan.block)
        if job.groups > 1:
            summing = SumGroups.__new__(SumGroups)
            summing.totals, summing.others = job.totals, job.other_totals
            summing.size, summing.groups = job.totals_size, job.groups
            summing.run(ceil_div(summing.size, SUM_CHUNK), summing.size * job.groups / 4.0)
    else:
        totals.fill(0)
    return (
        in_err,
        totals[job.spatial_at:job.spatial_at + op.spatial_size],
        totals[:op.mixing_size],
        totals[job.bias_at:job.bias_at + op.filters],
        totals[job.sums_at:job.sums_at + 2 * padded(op.channels)],
    )
