"""Blocks of distances at the speed of a matrix product, with a bound on their error.

Every metric follows from a gap, term(a) + term(b) - 2 product(a, b):

    sum (a - b)^2 = sum a^2 + sum b^2 - 2 sum a b          L2, and the cosine of unit vectors
    sum |a - b|   = sum a   + sum b   - 2 sum min(a, b)    L1 and Jaccard

A gap's error is a few roundings of size(a) + size(b). Moving all rows by one centre changes no gap,
and keeps those sizes small however far the data lie from the origin.

No centre is near all of several tight clusters. For such data the tile sums the differences
themselves, which takes more operations but leaves only a relative error. The terms are then 0, the
product is -gap / 2, and a size allows only for underflow and for the error in a direction's length.
"""

from libc.math cimport INFINITY, NAN, sqrt

from fastnn._kernels.gemm cimport Product, multiply, packed, product_of, row_major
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
    at_least,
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
    TERM_ROWS = 4  # fewer than the product's tile has, because each term needs a register too
    TERM_DEPTH = 256  # terms in a float32 subtotal

cdef enum Term:  # what a tile sums
    MINIMUM, MAGNITUDE, SQUARE, FINE_SQUARE

one = 1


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


cdef void write_fine_direction(const float* row, Py_ssize_t depth, float* out) noexcept nogil:
    """row / |row| as the sum of two rows of floats."""
    cdef double scale = 1 / sqrt(wide_sums(COSINE, row, row, depth).first)
    cdef Py_ssize_t i
    for i in range(depth):
        out[i] = row[i] * scale
    for i in range(depth):
        out[depth + i] = row[i] * scale - out[i]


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


cdef bint may_underflow(const float* row, Py_ssize_t depth) noexcept nogil:
    """False if the row is not zero and has no tiny value. Between two such rows, no difference is
    so small that its square vanishes, so even a gap of 0 can be trusted."""
    cdef vec value, least = splat(1), most = splat(0)
    cdef Py_ssize_t i
    for i from 0 <= i < depth by LANES:
        value = absolute(load_some(row + i, depth - i))
        least = at_most(least, choose(less(splat(0), value), value, splat(1)))
        most = at_least(most, value)
    return lane_bits(less(least, splat(1e-10))) != 0 or lane_bits(less(splat(0), most)) == 0


cdef inline void prepare_row(
    Metric metric, Recipe recipe, const float* row, Rows target
) noexcept nogil:
    cdef double term = 0, size = 0, mass = 0
    cdef vec value, terms, sizes, masses, lowest = splat(0)
    cdef const float* centre = recipe.centre
    cdef Py_ssize_t start, i, depth = recipe.depth
    if metric == COSINE:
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
    if not (size < 1e37 and mass < 1e37):
        size = NAN
    elif recipe.form != PRODUCTS:
        term = size = 0
    if metric == COSINE:
        size += 0 if recipe.form == FINE_DIFFERENCES else 1e-7  # the lengths' errors
    elif recipe.form == PRODUCTS or may_underflow(row, depth):
        size += 1e-25  # terms that underflow
    target.term[0], target.size[0], target.mass[0] = term, size, mass


cdef void prepare(Recipe recipe, const float* source, Py_ssize_t rows, Rows target) noexcept nogil:
    cdef Py_ssize_t i, _, depth = recipe.depth
    # A pass of its own: reading a short row straight after writing it would stall.
    for i in range(rows if recipe.metric == COSINE else 0):
        if recipe.form == FINE_DIFFERENCES:
            write_fine_direction(source + i * depth, depth, target.data + i * recipe.length)
        else:
            write_direction(source + i * depth, depth, recipe.centre, target.data + i * depth)
    for _ in range(rows):
        if recipe.metric == COSINE:
            prepare_row(COSINE, recipe, source, target)
        elif recipe.metric == JACCARD:
            prepare_row(JACCARD, recipe, source, target)
        elif recipe.metric == L1:
            prepare_row(L1, recipe, source, target)
        else:
            prepare_row(L2, recipe, source, target)
        source, target = source + depth, rows_from(target, 1, recipe.length)


cdef inline void term_tile(
    Term term, const Product* block, Py_ssize_t row, Py_ssize_t column, Py_ssize_t first, int width
) noexcept nogil:
    """A register tile of `width` vectors, with another term for a * b, over one subtotal."""
    cdef vec sums[TERM_ROWS][TILE_VECTORS]
    cdef vec left, right, rest, unit = hidden_one()
    cdef const float* a[TERM_ROWS]
    cdef Py_ssize_t k, depth = block.depth, step = block.b.row_step
    cdef const float* b = block.b.data + column // PANEL * block.b.panel_step + column % PANEL
    cdef float* out
    cdef int i, j
    for i in range(TERM_ROWS):
        a[i] = block.a.data + min(row + i, block.rows - 1) * block.a.rows.step
        for j in range(width):
            sums[i][j] = splat(0)
    for k in range(first, min(first + TERM_DEPTH, depth)):
        for i in range(TERM_ROWS):
            for j in range(width):
                left, right = splat(a[i][k]), load(b + k * step + j * LANES)
                if term == MINIMUM:
                    sums[i][j] = sums[i][j] + at_most(right, left) * unit
                elif term == MAGNITUDE:
                    sums[i][j] = sums[i][j] + absolute(left - right) * unit
                elif term == SQUARE:
                    sums[i][j] = sums[i][j] + (left - right) * (left - right)
                else:
                    rest = splat(a[i][depth + k]) - load(b + (depth + k) * step + j * LANES)
                    rest = (left - right) + rest * unit
                    sums[i][j] = sums[i][j] + rest * rest
    for i in range(TERM_ROWS):
        if row + i < block.rows:
            for j in range(width):
                out = block.c.data + (row + i) * block.c.rows.step + column + j * LANES
                if term != MINIMUM:
                    sums[i][j] = sums[i][j] * splat(-0.5)
                if first:
                    add_some(out, sums[i][j], block.columns - column - j * LANES)
                else:
                    store_some(out, sums[i][j], block.columns - column - j * LANES)


cdef inline void sweep_terms(Term term, Product block) noexcept nogil:
    cdef Py_ssize_t first, row, vectors, column = 0
    while column < block.columns:
        vectors = TILE_VECTORS if ceil_div(block.columns - column, LANES) >= TILE_VECTORS else 1
        for first from 0 <= first < block.depth by TERM_DEPTH:
            for row from 0 <= row < block.rows by TERM_ROWS:
                if vectors == 1:
                    term_tile(term, &block, row, column, first, 1)
                else:
                    term_tile(term, &block, row, column, first, TILE_VECTORS)
        column += vectors * LANES


cdef void products(
    Recipe recipe,
    const float* a,
    Py_ssize_t rows,
    const float* b,
    Py_ssize_t columns,
    float* out,
    Py_ssize_t pitch,
) noexcept nogil:
    """Of prepared rows `a` with prepared and packed rows `b`."""
    cdef Product block = product_of(
        rows, columns, recipe.depth, row_major(a, recipe.length), packed(b, recipe.length, columns),
        row_major(out, pitch),
    )
    if recipe.form == FINE_DIFFERENCES:
        sweep_terms(FINE_SQUARE, block)
    elif recipe.form == DIFFERENCES and by_minima(recipe.metric):
        sweep_terms(MAGNITUDE, block)
    elif recipe.form == DIFFERENCES:
        sweep_terms(SQUARE, block)
    elif by_minima(recipe.metric):
        sweep_terms(MINIMUM, block)
    else:
        multiply(&block)
