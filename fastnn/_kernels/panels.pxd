from libc.stdint cimport uint64_t

from fastnn._kernels.gemm cimport Panels
from fastnn._kernels.simd cimport LANES

cdef enum:
    WORD = 64  # units whose bits share a word
    STRIP_VECTORS = 8  # sums in flight, which hide the latency of an addition
    STRIP = STRIP_VECTORS * LANES  # a WORD of rows this wide fits L1

cdef tuple panels_shape(Py_ssize_t visible, Py_ssize_t hidden)
cdef void sum_rows(
    const uint64_t* words, Py_ssize_t rows, Panels weights, Py_ssize_t columns, float* out, bint add
) noexcept nogil
cdef void transpose_block(
    Panels weights, Py_ssize_t hidden, Py_ssize_t depth, Py_ssize_t columns, float* target
) noexcept nogil
