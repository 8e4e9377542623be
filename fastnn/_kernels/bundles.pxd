from fastnn._kernels.measure cimport Metric
from fastnn._kernels.simd cimport LANES

cdef enum:
    LONGEST = 16  # values in a row, or half as many for the cosine

cdef struct Bundle:
    # Up to LANES rows, side by side.
    float[LANES] mass  # sum(x), for Jaccard
    float[LANES] floor  # the least distance that float32 gets right; NaN if there is none
    float[LONGEST][LANES] values  # for the cosine, directions and then what their rounding lost

cdef bint bundle(
    Metric metric, const float* source, Py_ssize_t rows, Py_ssize_t depth, Bundle* target
) noexcept nogil
cdef void write_distances(
    Metric metric,
    const Bundle* a,
    Py_ssize_t rows,
    const Bundle* b,
    Py_ssize_t columns,
    Py_ssize_t depth,
    float* out,
    Py_ssize_t pitch,
) noexcept nogil
