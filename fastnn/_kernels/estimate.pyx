"""Blocks of distances at the speed of a matrix product, with a bound on their error.

Every metric follows from a gap, term(a) + term(b) - 2 product(a, b):

    sum (a - b)^2 = sum a^2 + sum b^2 - 2 sum a b          L2, and the cosine of unit vectors
    sum |a - b|   = sum a   + sum b   - 2 sum min(a, b)    L1 and Jaccard

A gap's error is a few roundings of size(a) + size(b). Moving all rows by one centre changes no gap,
and keeps those sizes small however far the data lie from the origin.
"""

from libc.math cimport INFINITY, NAN, sqrt

from fastnn._kernels.gemm cimport Panels, Product, multiply, packed, product_of, row_major
from fastnn._kernels.measure cimport (
    COSINE,
    JACCARD,
    L1,
    SUBTOTAL,
    Metric,
    absolute,
    by_minima,
    in_range,
    quick_sums,
    wide_sums,
)
from fastnn._kernels.simd cimport (
    LANES,
    PANEL,
    TILE_VECTORS,
    add_some,
    at_most,
    ceil_div,
    choose,
    first_lane,
    lane_bits,
    lane_sum,
    less,
    load,
    load_some,
    splat,
    store_some,
    vec,
)

cdef enum:
    MINIMA_ROWS = 4  # fewer than the product's tile has, because each minimum needs a register too
    MINIMA_DEPTH = 256  # terms in a float32 subtotal

# A 1 that the compiler cannot see. Times this, a sum becomes a multiply-add, which AMD's processors
# run beside the minima, where a plain sum would queue with them.
cdef float one = 1


cdef void write_direction(
    const float* row, Py_ssize_t depth, const float* centre, float* out
) noexcept nogil:
    """row / |row| - centre, rounded once; NaN for a zero row. An error in the length moves the row
    along itself, which changes a gap only in the second order."""
    cdef double square = quick_sums(COSINE, row, row, depth).first
    if not in_range(square):
        square = wide_sums(COSINE, row, row, depth).first
    cdef double scale = 1 / sqrt(square)
    cdef Py_ssize_t i
    for i in range(depth):
        out[i] = row[i] * scale - centre[i]


cdef void find_centre(
    Metric metric, float* sample, Py_ssize_t rows, Py_ssize_t depth, float* centre
) noexcept nogil:
    """In each column, the sample's value nearest its mean, so that whole numbers stay whole and
    their distances exact. `centre` starts as zeros, and `sample` may be overwritten."""
    cdef vec mean, value, best, least, limit = splat(INFINITY)
    cdef Py_ssize_t i, j
    for i in range(rows if metric == COSINE else 0):
        write_direction(sample + i * depth, depth, centre, sample + i * depth)
    for j from 0 <= j < depth by LANES:
        mean, best, least = splat(0), splat(0), limit
        for i in range(rows):
            value = load_some(sample + i * depth + j, depth - j)
            mean = mean + choose(less(absolute(value), limit), value, splat(0)) * splat(1.0 / rows)
        for i in range(rows):
            value = load_some(sample + i * depth + j, depth - j)
            best = choose(less(absolute(value - mean), least), value, best)
            least = at_most(least, absolute(best - mean))
        store_some(centre + j, best, depth - j)


cdef inline void prepare_row(
    Metric metric, const float* row, Py_ssize_t depth, const float* centre, Rows target
) noexcept nogil:
    cdef double term = 0, size = 0, mass = 0
    cdef vec value, terms, sizes, masses, lowest = splat(0)
    cdef Py_ssize_t start, i
    if metric == COSINE:
        write_direction(row, depth, centre, target.data)
        row = target.data
    for start from 0 <= start < depth by SUBTOTAL:
        terms = sizes = masses = splat(0)
        for i from start <= i < min(start + SUBTOTAL, depth) by LANES:
            value = load_some(row + i, depth - i)
            if metric != COSINE:
                masses, lowest = masses + value, at_most(lowest, value)
                value = value - load_some(centre + i, depth - i)
                store_some(target.data + i, value, depth - i)
            terms = terms + (value if by_minima(metric) else value * value)
            sizes = sizes + absolute(value)
        term += first_lane(lane_sum(terms))
        if by_minima(metric):
            size += first_lane(lane_sum(sizes))
        if metric == JACCARD:
            mass += first_lane(lane_sum(masses))
    if not by_minima(metric):
        size = term
    if metric == JACCARD and lane_bits(less(lowest, splat(0))):
        size = NAN
    size += 1e-7 if metric == COSINE else 1e-25  # the lengths' errors; terms that underflow
    target.term[0], target.mass[0] = term, mass
    target.size[0] = size if size < 1e37 and mass < 1e37 else NAN


cdef void prepare(
    Metric metric,
    const float* source,
    Py_ssize_t rows,
    Py_ssize_t depth,
    const float* centre,
    Rows target,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(rows):
        if metric == COSINE:
            prepare_row(COSINE, source + i * depth, depth, centre, rows_from(target, i, depth))
        elif metric == JACCARD:
            prepare_row(JACCARD, source + i * depth, depth, centre, rows_from(target, i, depth))
        elif metric == L1:
            prepare_row(L1, source + i * depth, depth, centre, rows_from(target, i, depth))
        else:
            prepare_row(L2, source + i * depth, depth, centre, rows_from(target, i, depth))


cdef inline void minima_tile(
    const Product* block, Py_ssize_t row, Py_ssize_t column, Py_ssize_t first, int vectors
) noexcept nogil:
    """The product's register tile with min in place of *, over one block of the depth."""
    cdef vec sums[MINIMA_ROWS][TILE_VECTORS]
    cdef vec values[TILE_VECTORS]
    cdef vec unit = splat(one if LANES > 4 else 1)
    cdef const float* a[MINIMA_ROWS]
    cdef Panels panels = block.b
    cdef const float* b = panels.data + column // PANEL * panels.panel_step + column % PANEL
    cdef float* out
    cdef Py_ssize_t k, left
    cdef int i, j
    for i in range(MINIMA_ROWS):
        a[i] = block.a.data + min(row + i, block.rows - 1) * block.depth
        for j in range(vectors):
            sums[i][j] = splat(0)
    for k in range(first, min(first + MINIMA_DEPTH, block.depth)):
        for j in range(vectors):
            values[j] = load(b + k * panels.row_step + j * LANES)
        for i in range(MINIMA_ROWS):
            for j in range(vectors):
                sums[i][j] = sums[i][j] + at_most(values[j], splat(a[i][k])) * unit
    for i in range(MINIMA_ROWS):
        if row + i < block.rows:
            for j in range(vectors):
                out = block.c.data + (row + i) * block.c.rows.step + column + j * LANES
                left = block.columns - column - j * LANES
                if first:
                    add_some(out, sums[i][j], left)
                else:
                    store_some(out, sums[i][j], left)


cdef void sum_minima(const Product* block) noexcept nogil:
    cdef Py_ssize_t first, row, vectors, column = 0
    while column < block.columns:
        vectors = TILE_VECTORS if ceil_div(block.columns - column, LANES) >= TILE_VECTORS else 1
        for first from 0 <= first < block.depth by MINIMA_DEPTH:
            for row from 0 <= row < block.rows by MINIMA_ROWS:
                if vectors == 1:
                    minima_tile(block, row, column, first, 1)
                else:
                    minima_tile(block, row, column, first, TILE_VECTORS)
        column += vectors * LANES


cdef void products(
    Metric metric,
    const float* a,
    Py_ssize_t rows,
    const float* b,
    Py_ssize_t columns,
    Py_ssize_t depth,
    float* out,
    Py_ssize_t pitch,
) noexcept nogil:
    """Of prepared rows `a` (rows, depth) with prepared and packed rows `b`."""
    cdef Product block = product_of(
        rows, columns, depth, row_major(a, depth), packed(b, depth, columns), row_major(out, pitch)
    )
    if by_minima(metric):
        sum_minima(&block)
    else:
        multiply(&block)
