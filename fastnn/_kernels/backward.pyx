"""The backward pass of a window operation: both gradients, and batch norm's sums."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy, memset

from fastnn._kernels.axis cimport Axis
from fastnn._kernels.gemm cimport expect
from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.operand cimport (
    Operand,
    Route,
    Sink,
    Source,
    Span,
    add_column_sums,
    padded,
    read,
    suits_streaming,
    write_gradient,
)
from fastnn._kernels.parallel cimport Job
from fastnn._kernels.routing cimport outputs_before
from fastnn._kernels.simd cimport LANES, ceil_div, round_up
from fastnn._kernels.strips cimport CARRY, ITEMS, Pass
from fastnn._kernels.window cimport Plan, Strip, Weights, WindowOp, output_pixels

cnp.import_array()

cdef enum:
    GROUP_PIXELS = 256  # fewest pixels that pay for a copy of the weights' gradient
    SUM_CHUNK = 2048  # floats that one item sums over the groups


@cython.final
cdef class Backward(Pass):
    cdef Source err
    cdef Sink sink
    cdef bint want_weights
    cdef bint in_place  # whether `err` is used as it lies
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
        if self.err.route.taps:
            self.expect_routed(strip, following.span)
        if self.plan.blocks == 1:
            self.expect_inputs(strip, strip, self.sink.addend)
            self.expect_inputs(strip, strip, self.sink.data)

    cdef void expect_routed(self, Strip* strip, Span span) noexcept nogil:
        """Has `strip` prefetch what comes back to a span through a max-pool."""
        cdef Route route = self.err.route
        cdef Py_ssize_t filters = self.op.filters
        cdef Py_ssize_t first = outputs_before(route, span.pixel) * filters
        cdef Py_ssize_t size = outputs_before(route, span.pixel + span.pixels) * filters - first
        if size:
            expect(&strip.ahead, route.taps + first, size)
            expect(&strip.ahead, route.err + first, size)

    cdef void compute(self, Strip* strip, float* bias_grad) noexcept nogil:
        cdef Span span = strip.span
        if self.op.mixing_size:
            span.channel, span.channels = 0, self.op.filters
        if self.in_place:
            strip.err = <float*>self.err.data + span.pixel * self.op.filters + span.channel
        else:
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
        cdef Py_ssize_t most = min(self.plan.strips, ITEMS), least, groups = 1
        if op.mixing_size:  # blocks of 64 channels supply the other items
            most = min(most, ITEMS // ceil_div(op.channels, 64))
            least = GROUP_PIXELS * op.tile
            if op.channels <= 16:  # too few for a second block, so smaller groups must do
                least //= 4
            most = min(most, rows * op.across.out // least)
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

    Returns that gradient plus `addend` (None unless wanted); the gradients by the spatial
    weights, the mixing weights and the bias; and the flat sums of a `Sink`. What is absent is None.
    """
    cdef Backward job = Backward.__new__(Backward)
    cdef Plan* plan = &job.plan
    job.begin(op, weights, len(x))
    op = job.op
    plan.x = x.source(plan.samples * op.down.size * op.across.size, op.channels)
    plan.backward, plan.want_input, job.want_weights = True, want_input, want_weights
    job.err = err.source(output_pixels(op, plan.samples), op.filters)
    cdef Py_ssize_t in_size = plan.samples * op.down.size * op.across.size * op.channels
    if type(op) is WindowOp and err.err is None and addend is None and not x.relu:
        in_err = err.data  # it passes unchanged, and only the sums are to be found
    else:
        in_err = empty((plan.samples,) + op.in_shape) if want_input else None
        job.sink = Sink(floats(in_err, in_size), floats(addend, in_size), NULL, False)
        job.sink.streams = suits_streaming(in_size // op.channels, op.channels)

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
        job.lay_out_scratch(plan.block)
        if type(op) is WindowOp and err.err is None:
            job.in_place, plan.pitch = True, op.channels
        job.run(job.items, job.cycles, job.scratch_size)
        if job.groups > 1:
            summing = SumGroups.__new__(SumGroups)
            summing.totals, summing.others = job.totals, job.other_totals
            summing.size, summing.groups = job.totals_size, job.groups
            summing.run(ceil_div(summing.size, SUM_CHUNK), summing.size * job.groups / 4.0)
    else:
        totals.fill(0)
    learns = want_weights and weights is not None
    return (
        in_err,
        part_of(totals, job.spatial_at, weights.spatial) if learns else None,
        part_of(totals, 0, weights.mixing) if learns else None,
        part_of(totals, job.bias_at, weights.bias) if learns else None,
        totals[job.sums_at:job.sums_at + 2 * padded(op.channels)] if plan.x.affine else None,
    )


cdef part_of(cnp.ndarray totals, Py_ssize_t start, cnp.ndarray like):
    """A view shaped as `like`, or None if that is."""
    if like is None:
        return None
    view = cnp.PyArray_SimpleNewFromData(
        cnp.PyArray_NDIM(like), cnp.PyArray_DIMS(like), cnp.NPY_FLOAT32, data_of(totals) + start
    )
    cnp.set_array_base(view, totals)
    return view
