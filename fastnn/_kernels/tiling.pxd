"""How Winograd's convolution cuts outputs into tiles, and a kernel into parts.

A dilation spreads a tile out, so that dilation^2 tiles interleave in each square of `op.tile`
outputs a side. A large or strided kernel is a sum of parts of 2 to 5 terms a side.
"""

from fastnn._kernels.simd cimport ceil_div
from fastnn._kernels.toom cimport POINTS, Square
from fastnn._kernels.window cimport WindowOp


cdef struct Split:
    # Along either axis, term t of part p is the kernel's tap p * part_step + t * term_step.
    Py_ssize_t parts, terms, part_step, term_step

cdef struct Corner:
    Py_ssize_t image, row, column  # of a tile's first output, within its strip


cdef inline Split split_of(Py_ssize_t side, Py_ssize_t stride) noexcept nogil:
    if stride > 1:
        return Split(stride, ceil_div(side, stride), 1, stride)
    cdef Py_ssize_t parts = ceil_div(side, 4) if side >= POINTS else 1
    return Split(parts, ceil_div(side, parts), ceil_div(side, parts), 1)


cdef inline Square taps_of(
    WindowOp op, Split split, const float* weights, Py_ssize_t part, Py_ssize_t channel
) noexcept nogil:
    """A part's taps for one channel and all filters, in an array shaped as the weights."""
    cdef Py_ssize_t kernel = op.down.kernel, tap = op.channels * op.filters
    cdef Py_ssize_t i = part // split.parts * split.part_step
    cdef Py_ssize_t j = part % split.parts * split.part_step
    return Square(
        <float*>weights + (i * kernel + j) * tap + channel * op.filters,
        split.term_step * kernel * tap,
        split.term_step * tap,
        min(ceil_div(kernel - i, split.term_step), split.terms),
        min(ceil_div(kernel - j, split.term_step), split.terms),
        op.filters,
    )


cdef inline Py_ssize_t tiles_along(WindowOp op, Py_ssize_t outputs) noexcept nogil:
    return outputs // op.tile * op.down.dilation + min(outputs % op.tile, op.down.dilation)


cdef inline Py_ssize_t tiles_in(WindowOp op, Py_ssize_t images, Py_ssize_t rows) noexcept nogil:
    return images * tiles_along(op, rows) * tiles_along(op, op.across.out)


cdef inline Py_ssize_t next_start(WindowOp op, Py_ssize_t start) noexcept nogil:
    """Along an axis, the output at which the next tile starts."""
    if op.down.dilation > 1 and (start + 1) % op.down.dilation:
        return start + 1
    return start + 1 - op.down.dilation + op.tile


cdef inline Corner next_tile(WindowOp op, Corner at, Py_ssize_t rows) noexcept nogil:
    if next_start(op, at.column) < op.across.out:
        return Corner(at.image, at.row, next_start(op, at.column))
    if next_start(op, at.row) < rows:
        return Corner(at.image, next_start(op, at.row), 0)
    return Corner(at.image + 1, 0, 0)
