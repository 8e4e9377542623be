"""The forward pass of a window operation, and the moments that batch norm wants of its output."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.string cimport memset

from fastnn._kernels.memory cimport data_of, empty, floats, is_pooled
from fastnn._kernels.operand cimport Choices, Operand, Span, add_moments, read, suits_streaming
from fastnn._kernels.parallel cimport Job
from fastnn._kernels.simd cimport CACHE_LINE, LANES, PANEL, ceil_div, prefetch, round_up
from fastnn._kernels.strips cimport ITEMS, Pass
from fastnn._kernels.window cimport Plan, Strip, Weights, WindowOp, output_of, output_pixels

cnp.import_array()

cdef enum:
    FEW_PIXELS = 64


cdef class Forward(Pass):
    cdef int cut(self, Weights weights, bint want_moments, bint repeated) except -1:
        """Packed weights are kept only for a pass that is to be `repeated`. Otherwise a few pixels
        do not even repay the packing."""
        cdef Plan* plan = &self.plan
        cdef WindowOp op = self.op
        cdef Py_ssize_t pixels = output_pixels(op, plan.samples), even
        if op.mixing_size and repeated:
            self.packed = weights.packed_for(op)
        elif op.mixing_size and (
            op.must_pack or pixels > FEW_PIXELS or not is_pooled(weights.mixing)
        ):
            self.packed = op.pack_mixing(plan.mixing)
        plan.packed = NULL if self.packed is None else data_of(self.packed)
        self.cut_rows(op.forward_pixels)
        if not want_moments and plan.strips < 6 * self.threads:  # no sums: the threads have a say
            even = ceil_div(pixels, round_up(plan.strips, self.threads))
            self.cut_rows(max(even, op.least_pixels))
            # So few strips must be even to the pixel. Neighbours both stage the row they share.
            self.splits_rows = (
                op.mixing_size and op.tile == plan.samples == 1 and 4 <= plan.rows < op.down.out
                and op.down.out % plan.cuts
            )
            plan.rows += self.splits_rows
        self.groups = min(plan.strips, ITEMS if want_moments else 8 * ITEMS)
        self.cut_channels(op.filters, op.forward_block, PANEL if op.mixing_size else LANES)
        self.lay_out_scratch(op.forward_window or plan.block)
        return 0

    cdef void go_to(self, Strip* strip, Py_ssize_t number) noexcept nogil:
        if not self.splits_rows:
            Pass.go_to(self, strip, number)
            return
        cdef Py_ssize_t width = self.op.across.out, pixels = self.op.down.out * width
        cdef Py_ssize_t first = pixels * number // self.plan.strips
        cdef Py_ssize_t end = pixels * (number + 1) // self.plan.strips
        self.place(strip, 0, first // width, ceil_div(end, width))
        strip.wanted.pixel, strip.wanted.pixels = first, end - first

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
                read(&self.finished, strip.wanted, output_of(self.op, plan, &strip), filters)
            if self.addend:
                self.add(strip.wanted)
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
):
    """Returns y = op(x) + addend and, if wanted, its rows count, sum(y), sum(y^2) in float64.
    A max-pool fills `choices`."""
    cdef Forward job = Forward.__new__(Forward)
    cdef Plan* plan = &job.plan
    job.begin(op, weights, len(x))
    plan.x = x.source(plan.samples * op.down.size * op.across.size, op.channels)
    out = empty((plan.samples,) + op.out_shape)
    cdef Py_ssize_t pixels = output_pixels(op, plan.samples)
    plan.out = floats(out, pixels * op.filters)
    job.addend = floats(addend, pixels * op.filters)
    if choices is not None:
        plan.chosen_values = floats(choices.values, pixels * op.filters)
        plan.chosen_taps = floats(choices.taps, pixels * op.filters)
    if not pixels:
        return out, np.zeros((3, op.filters)) if want_moments else None
    plan.streams = suits_streaming(pixels, op.filters) and addend is None and not want_moments
    job.cut(weights, want_moments, False)
    if want_moments:
        partial = empty((job.groups, 2, op.filters, 2))  # room for float64
        job.moments = <double*>data_of(partial)
    job.run(job.items, job.cycles, job.scratch_size)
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
        cdef Py_ssize_t i, end = self.pixels * (item + 1) // self.groups
        cdef Py_ssize_t most = max(8192 // self.channels, 32)  # a span that stays in cache
        cdef Span span = Span(self.pixels * item // self.groups, 0, 0, self.channels)
        memset(moments, 0, 2 * self.channels * sizeof(double))
        while span.pixel < end:
            span.pixels = min(most, end - span.pixel)
            for i from 0 <= i < span.pixels * self.channels by CACHE_LINE:  # sums go down columns
                prefetch(self.x + (span.pixel + most) * self.channels + i)
            add_moments(self.x, self.channels, span, moments)
            span.pixel += most


def moments_of(cnp.ndarray x not None, Py_ssize_t channels):
    """The moments that `forward` gathers, of an array that exists already."""
    cdef Moments job = Moments.__new__(Moments)
    job.pixels, job.channels = cnp.PyArray_SIZE(x) // channels, channels
    job.x = floats(x, job.pixels * channels)
    job.groups = min(ceil_div(job.pixels, max(4096 // channels, 64)), ITEMS)
    partial = empty((job.groups, 2, channels, 2))
    job.partial = <double*>data_of(partial)
    job.run(job.groups, 2.0 * job.pixels * ceil_div(channels, LANES))
    return sum_moments(job.partial, job.groups, channels, job.pixels)
