"""A matrix product with so few columns that the depth must go across the vectors instead."""

from fastnn._kernels.gemm cimport offset
from fastnn._kernels.simd cimport LANES, TILE_VECTORS, first_lane, lane_sum, load_some, splat, vec

cdef enum:
    ROWS = 4  # side by side, for each of up to TILE_VECTORS columns
    SUBTOTAL = 256 * LANES  # floats in one running sum, whose rounding grows with its length


cdef inline void add_products(
    vec[ROWS][TILE_VECTORS] sums, const float** a, Py_ssize_t a_at, const float** b,
    Py_ssize_t b_at, int columns, Py_ssize_t left,
) noexcept nogil:
    cdef int i, j
    for j in range(columns):
        for i in range(ROWS):
            sums[i][j] += load_some(a[i] + a_at, left) * load_some(b[j] + b_at, left)


cdef inline void dot_block(
    const Dots* dots, Py_ssize_t row, Py_ssize_t column, int columns
) noexcept nogil:
    """With constant `columns`, the sums live in registers. A short last block repeats a row."""
    cdef Py_ssize_t run, first, end, k, a_at, b_at, whole, summed = 0
    cdef const float* a[ROWS]
    cdef const float* b[TILE_VECTORS]
    cdef float* c
    cdef float total
    cdef vec[ROWS][TILE_VECTORS] sums, totals
    cdef int i, j
    for j in range(columns):
        b[j] = dots.b.data + offset(dots.b.rows, column + j)
    for i in range(ROWS):
        a[i] = dots.a.data + offset(dots.a.rows, min(row + i, dots.rows - 1))
        for j in range(columns):
            sums[i][j] = totals[i][j] = splat(0)
    for run in range(dots.runs):
        a_at, b_at = offset(dots.a.columns, run), offset(dots.b.columns, run)
        for first from 0 <= first < dots.length by SUBTOTAL:
            if summed >= SUBTOTAL:
                summed = 0
                for i in range(ROWS):
                    for j in range(columns):
                        totals[i][j], sums[i][j] = totals[i][j] + sums[i][j], splat(0)
            end = min(first + SUBTOTAL, dots.length)
            whole, summed = end - end % LANES, summed + end - first
            for k from first <= k < whole by LANES:
                add_products(sums, a, a_at + k, b, b_at + k, columns, LANES)
            if whole < end:
                add_products(sums, a, a_at + whole, b, b_at + whole, columns, end - whole)
    for i in range(ROWS):
        for j in range(columns if row + i < dots.rows else 0):
            c = dots.c.data + offset(dots.c.rows, row + i) + offset(dots.c.columns, column + j)
            total = first_lane(lane_sum(totals[i][j] + sums[i][j]))
            total += dots.bias[column + j] if dots.bias else 0
            c[0] = c[0] + total if dots.accumulate else total


cdef void dot_products(const Dots* dots) noexcept nogil:
    cdef Py_ssize_t row, column, left
    for row from 0 <= row < dots.rows by ROWS:
        for column from 0 <= column < dots.columns by TILE_VECTORS:
            left = dots.columns - column
            if left >= TILE_VECTORS:
                dot_block(dots, row, column, TILE_VECTORS)
            elif left == 1:
                dot_block(dots, row, column, 1)
            elif left == 2:
                dot_block(dots, row, column, 2)
            else:
                dot_block(dots, row, column, TILE_VECTORS - 1)
