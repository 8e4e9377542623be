"""How a window slides along one axis of an image."""


cdef struct Axis:
    Py_ssize_t size, out, kernel, stride, dilation
    Py_ssize_t before  # padding
    Py_ssize_t used  # inputs up to the last that an output reads
    Py_ssize_t extra  # k outputs have a window of k * stride + extra inputs

cdef struct Reach:
    # The inputs under one output, for a dilation of 1. Padding does not count.
    Py_ssize_t first, count
    Py_ssize_t tap  # the kernel's position over `first`


cdef inline Reach reach_of(Axis axis, Py_ssize_t output) noexcept nogil:
    cdef Py_ssize_t start = output * axis.stride - axis.before, first = max(start, 0)
    return Reach(first, min(start + axis.kernel, axis.size) - first, first - start)
