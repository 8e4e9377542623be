"""What all operations on a sliding window have in common: their geometry, and staging the input.

An operation computes one strip of output rows from a padded copy of the input rows under it, the
window, which stays in cache. strips.pyx cuts the strips.
"""

cimport cython
from numpy cimport ndarray

from fastnn._kernels.memory cimport floats
from fastnn._kernels.operand cimport Source, Span, is_plain, is_thin, padded, read
from fastnn._kernels.simd cimport LANES, round_up, splat, store_some

cdef enum:
    STRIP_FLOATS = 32768  # a strip's input and output together; several such buffers must fit L2
    CHANNEL_BLOCK = 128  # three lines of a window this wide fit L1


@cython.final
cdef class Weights:
    """An operation's weights, with the packed copies that inference reads."""

    def __init__(self, WindowOp op not None, spatial=None, mixing=None, bias=None):
        if (spatial is None) != (not op.spatial_size) or (mixing is None) != (not op.mixing_size):
            raise ValueError("these are not the kinds of weights that the operation has")
        floats(spatial, op.spatial_size)
        floats(bias, op.filters)
        self.spatial, self.mixing, self.bias, self.packed = spatial, mixing, bias, {}

    cdef ndarray packed_for(self, WindowOp op):
        if op not in self.packed:
            self.packed[op] = op.pack_mixing(floats(self.mixing, op.mixing_size))
        return self.packed[op]


cdef Axis axis_of(geometry, int index) except *:
    cdef Axis axis
    axis.size, axis.out = geometry.size[index], geometry.out[index]
    axis.kernel, axis.stride = geometry.kernel[index], geometry.stride[index]
    axis.dilation, axis.before = geometry.dilation[index], geometry.padding[index][0]
    cdef Py_ssize_t reach = (axis.out - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1
    axis.used = min(max(reach - axis.before, 0), axis.size)
    # Windows reach the last input, even if no output uses it: its gradient must be written.
    axis.extra = max(
        (axis.kernel - 1) * axis.dilation + 1 - axis.stride,
        axis.before + axis.size - axis.out * axis.stride,
        0,
    )
    return axis


cdef inline void clear(float* target, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        store_some(target + i, splat(0), count - i)


cdef class WindowOp:
    """The base of the operations. As it stands, it is the identity on a 1x1 window, which serves
    to apply an operand's pending operations."""

    def __init__(self, geometry, channels, filters, in_shape, out_shape):
        self.down, self.across = axis_of(geometry, 0), axis_of(geometry, 1)
        self.channels, self.filters = channels, filters
        self.in_shape, self.out_shape = in_shape, out_shape
        self.taps = self.down.kernel * self.across.kernel
        self.tile, self.has_window = 1, True
        self.forward_block = self.backward_block = CHANNEL_BLOCK
        cdef Py_ssize_t inputs = self.down.stride * self.across.stride
        cdef Py_ssize_t per_pixel = padded(min(channels, CHANNEL_BLOCK)) * (inputs + 1)
        self.forward_pixels = self.backward_pixels = max(STRIP_FLOATS // per_pixel, 1)
        self.least_pixels = min(self.forward_pixels, 8)
        if type(self) is WindowOp:
            self.compact = is_thin(channels)
            self.forward_block = self.backward_block = STREAMING_BLOCK
            per_pixel = channels if self.compact else padded(min(channels, STREAMING_BLOCK))
            self.forward_pixels = self.backward_pixels = max(STRIP_FLOATS // 4 // per_pixel, 32)

    cdef WindowOp for_batch(self, Py_ssize_t samples):
        """This operation, or an equal one that is faster on so many samples."""
        return self

    cdef ndarray pack_mixing(self, const float* mixing):
        """The mixing weights as `forward_strip` wants them."""
        return None

    cdef void size_work(self, Plan* plan) noexcept:
        """Sets `plan.work_sizes`."""

    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        """Writes the strip's span of `plan.out`."""
        cdef Source source = plan.x
        source.streams = plan.streams and not source.route.taps
        read(&source, strip.span, output_of(self, plan, strip), self.filters)

    cdef void begin_block(self, const Plan* plan, Strip* strip) noexcept nogil:
        """Going back, prepares scratch that holds for all strips of one block of channels."""

    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil:
        """From `strip.err`, adds to the weights' gradients and writes `strip.err_window`."""
        strip.err_window = strip.err

    cdef void end_item(self, const Plan* plan, Strip* strip) noexcept nogil:
        """Going back, follows a work item's last strip."""

    cdef bint is_contiguous(self, const Plan* plan) noexcept nogil:
        """Whether every window is a plain run of input pixels."""
        return (
            not self.down.before
            and not self.across.before
            and plan.width == self.across.size
            and round_up(self.down.out, self.tile) * self.down.stride + self.down.extra
            == self.down.size
        )

    cdef void stage(
        self, const Plan* plan, Strip* strip, Py_ssize_t channel, Py_ssize_t channels
    ) noexcept nogil:
        """Fills `strip.window` with a block of the input's channels, or points it at them.
        Inputs after the last one used count as padding: some operations multiply them by 0."""
        cdef Axis down = self.down, across = self.across
        cdef Py_ssize_t lines = round_up(strip.rows, self.tile) * down.stride + down.extra
        cdef Py_ssize_t top = strip.row * down.stride - down.before
        cdef Py_ssize_t line_size = plan.width * plan.pitch
        cdef Py_ssize_t left = across.before * plan.pitch, right = left + across.used * plan.pitch
        cdef Span span = Span(0, across.used, channel, channels)
        cdef Py_ssize_t image, line, step = down.stride if down.kernel == 1 else 1  # lines in use
        cdef float* target
        if self.is_contiguous(plan) and down.used == down.size and across.used == across.size:
            span.pixel = (strip.image * down.size + top) * across.size
            span.pixels *= strip.images * lines
            if plan.pitch == self.channels == padded(self.channels) and is_plain(&plan.x):
                strip.window = <float*>plan.x.data + span.pixel * self.channels + channel
            else:
                read(&plan.x, span, strip.window, plan.pitch)
            return
        for image in range(strip.images):
            for line from 0 <= line < lines by step:
                target = strip.window + (image * plan.lines + line) * line_size
                if 0 <= top + line < down.used:
                    span.pixel = ((strip.image + image) * down.size + top + line) * across.size
                    clear(target, left)
                    read(&plan.x, span, target + left, plan.pitch)
                    clear(target + right, line_size - right)
                else:
                    clear(target, line_size)
