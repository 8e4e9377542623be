"""The gradient by a strip's output, spread out as its window is, with zeros between and before.
Each input's gradient is then a filter over that, run backward."""

from fastnn._kernels.axis cimport Axis
from fastnn._kernels.simd cimport load, splat, store_some, vec
from fastnn._kernels.window cimport Plan, Strip, WindowOp


cdef inline Py_ssize_t margin(WindowOp op, const Plan* plan) noexcept nogil:
    """How many pixels of the window a patch reaches past its first."""
    cdef Axis down = op.down, across = op.across
    return (down.kernel - 1) * down.dilation * plan.width + (across.kernel - 1) * across.dilation


cdef inline Py_ssize_t spread_size(WindowOp op, const Plan* plan) noexcept nogil:
    return margin(op, plan) * plan.pitch + plan.window_size


cdef inline float* spread_in(float* buffer, WindowOp op, const Plan* plan) noexcept nogil:
    """Where the window's first pixel lies in a buffer of `spread_size` floats."""
    return buffer + margin(op, plan) * plan.pitch


cdef inline Py_ssize_t used_size(WindowOp op, const Plan* plan, const Strip* strip) noexcept nogil:
    """The pixels of the window that this strip fills."""
    return strip.images * (strip.rows * op.down.stride + op.down.extra) * plan.width


cdef inline void spread(
    const Plan* plan, const Strip* strip, Py_ssize_t width, float* target
) noexcept nogil:
    """Lays out `strip.err`, `width` floats to a pixel. The pixels of a longer strip become 0."""
    cdef Py_ssize_t i, at
    cdef vec value
    for i in range(plan.pixels):
        at = strip.pixel_offsets[i]
        value = load(strip.err + i * plan.err_pitch) if i < strip.span.pixels else splat(0)
        store_some(target + (at if width == plan.pitch else at // plan.pitch * width), value, width)
