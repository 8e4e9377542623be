from fastnn._kernels.gemm cimport Matrix


cdef struct Dots:
    # c[i, j] = bias[j] + the dot product of row i of `a` and row j of `b`. A row is `runs` runs of
    # `length` adjacent floats; a matrix's `columns` say where each run starts.
    Py_ssize_t rows, columns, runs, length
    Matrix a, b, c
    const float* bias  # or NULL
    bint accumulate  # whether to add to `c`

cdef void dot_products(const Dots* dots) noexcept nogil
