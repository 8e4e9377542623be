"""Max and average pooling. Nothing is saved for the way back: maxima are found again."""

from libc.math cimport INFINITY
from libc.string cimport memset

from fastnn._kernels.simd cimport (
    LANES,
    choose,
    less,
    load,
    mask,
    maximum,
    splat,
    store,
    store_some,
    vec,
)
from fastnn._kernels.window cimport Axis, Plan, Strip, WindowOp, output_of


cdef inline vec largest(
    const float* patch, const Py_ssize_t* offsets, Py_ssize_t taps
) noexcept nogil:
    cdef vec best = load(patch)
    cdef Py_ssize_t tap
    for tap in range(1, taps):
        best = maximum(best, load(patch + offsets[tap]))
    return best


cdef inline void pool_maxima(
    Strip strip, Py_ssize_t taps, float* out, Py_ssize_t pitch
) noexcept nogil:
    cdef Py_ssize_t pixel, c, channels = strip.span.channels
    cdef const float* patch
    for pixel in range(strip.span.pixels):
        patch = strip.window + strip.pixel_offsets[pixel]
        for c from 0 <= c < channels by LANES:
            store_some(out + c, largest(patch + c, strip.tap_offsets, taps), channels - c)
        out += pitch


cdef inline void route_to_maxima(Strip strip, Py_ssize_t taps, Py_ssize_t pitch) noexcept nogil:
    """Each output's gradient goes to the first of its largest inputs."""
    cdef Py_ssize_t pixel, c, tap, start, at
    cdef vec best, err, total
    cdef mask smaller
    for pixel in range(strip.span.pixels):
        for c from 0 <= c < strip.span.channels by LANES:
            start = strip.pixel_offsets[pixel] + c
            best = largest(strip.window + start, strip.tap_offsets, taps)
            err = load(strip.err + pixel * pitch + c)
            for tap in range(taps):
                at = start + strip.tap_offsets[tap]
                smaller = less(load(strip.window + at), best)
                total = load(strip.err_window + at)
                store(strip.err_window + at, choose(smaller, total, total + err))
                err = choose(smaller, err, splat(0))


cdef class MaxPool(WindowOp):
    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        super().__init__(geometry, channels, filters, in_shape, out_shape)
        self.padding_value = -INFINITY

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef float* out = output_of(self, plan, strip)
        self.stage(plan, strip, strip.span.channel, strip.span.channels)
        if self.taps == 4:  # the usual sizes unroll
            pool_maxima(strip[0], 4, out, self.filters)
        elif self.taps == 9:
            pool_maxima(strip[0], 9, out, self.filters)
        else:
            pool_maxima(strip[0], self.taps, out, self.filters)

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        self.stage(plan, strip, strip.span.channel, strip.span.channels)
        memset(strip.err_window, 0, plan.window_size * sizeof(float))
        if self.taps == 4:
            route_to_maxima(strip[0], 4, plan.pitch)
        elif self.taps == 9:
            route_to_maxima(strip[0], 9, plan.pitch)
        else:
            route_to_maxima(strip[0], self.taps, plan.pitch)


cdef inline Py_ssize_t inputs_under(Axis axis, Py_ssize_t output) noexcept nogil:
    cdef Py_ssize_t first = output * axis.stride - axis.before
    return min(first + axis.kernel, axis.size) - max(first, 0)


cdef class AveragePool(WindowOp):
    """Padding does not count towards an average."""

    cdef vec share(self, const Strip* strip, Py_ssize_t pixel) noexcept nogil:
        cdef Py_ssize_t row = strip.row + pixel // self.across.out % strip.rows
        cdef Py_ssize_t column = pixel % self.across.out
        return splat(1.0 / (inputs_under(self.down, row) * inputs_under(self.across, column)))

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t pixel, c, i, j, channels = strip.span.channels, pitch = plan.pitch
        cdef float* out = output_of(self, plan, strip)
        cdef const float* line
        cdef vec share, total, line_total
        self.stage(plan, strip, strip.span.channel, channels)
        for pixel in range(strip.span.pixels):
            share = self.share(strip, pixel)
            for c from 0 <= c < channels by LANES:
                total = splat(0)
                for i in range(self.down.kernel):  # line by line, which keeps large sums accurate
                    line = strip.window + strip.pixel_offsets[pixel] + i * plan.width * pitch + c
                    line_total = splat(0)
                    for j in range(self.across.kernel):
                        line_total = line_total + load(line + j * pitch)
                    total = total + line_total
                store_some(out + pixel * self.filters + c, total * share, channels - c)

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        cdef Py_ssize_t pixel, c, tap, channels = strip.span.channels
        cdef const float* err
        cdef float* target
        cdef vec share
        memset(strip.err_window, 0, plan.window_size * sizeof(float))
        for pixel in range(strip.span.pixels):
            share = self.share(strip, pixel)
            err = strip.err + pixel * plan.pitch
            for tap in range(self.taps):
                target = strip.err_window + strip.pixel_offsets[pixel] + strip.tap_offsets[tap]
                for c from 0 <= c < channels by LANES:
                    store(target + c, load(target + c) + load(err + c) * share)
