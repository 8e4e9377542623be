"""Distances between short rows, such as points in the plane or in space.

Products of such rows often cancel, and their differences cost next to nothing. Each lane holds a
row of its own, so nothing is summed across lanes, and a distance is finished in its register.
"""

from libc.math cimport NAN, sqrt

from fastnn._kernels.estimate cimport distance_of, hidden_one
from fastnn._kernels.measure cimport (
    COSINE,
    JACCARD,
    L1,
    L2,
    SQUARED,
    Metric,
    absolute,
    by_minima,
    lanes_without,
)
from fastnn._kernels.simd cimport (
    LANES,
    ceil_div,
    choose,
    less,
    less_equal,
    load,
    splat,
    store,
    store_some,
    vec,
)

cdef enum:
    TILE = 4  # rows of `a` that share a load


cdef void take_directions(Bundle* rows, Py_ssize_t depth) noexcept nogil:
    """NaN for a zero row."""
    cdef double[LANES] scales
    cdef double value
    cdef Py_ssize_t k, n
    for n in range(LANES):
        scales[n] = 0
    for k in range(depth):
        for n in range(LANES):
            scales[n] += <double>rows.values[k][n] * rows.values[k][n]
    for n in range(LANES):
        scales[n] = 1 / sqrt(scales[n])
    for k in range(depth):
        for n in range(LANES):
            value = rows.values[k][n] * scales[n]
            rows.values[k][n] = value
            rows.values[depth + k][n] = value - <float>value


cdef bint find_floors(
    Metric metric, Bundle* rows, Py_ssize_t count, Py_ssize_t depth
) noexcept nogil:
    """Also sums the masses. Returns whether any of the first `count` rows has a floor."""
    cdef vec value, size, mass = splat(0), floor = splat(0), zero = splat(0), nan = splat(NAN)
    cdef Py_ssize_t k
    for k in range(depth):
        value = load(rows.values[k])
        size, mass = absolute(value), mass + value
        if metric == L2 or metric == SQUARED:  # only tiny values have differences that underflow
            floor = floor + choose(less(zero, size) & less(size, splat(1e-10)), splat(1e-12), zero)
        floor = choose(less(size, splat(1e36 if by_minima(metric) else 1e18)), floor, nan)
        if metric == JACCARD:
            floor = choose(less(value, zero), nan, floor)
    if metric == JACCARD:
        floor = choose(less(mass, splat(1e-25)), nan, floor)
    store(rows.mass, mass)
    store(rows.floor, floor)
    return lanes_without(less_equal(floor, zero), count) != 0


cdef bint bundle(
    Metric metric, const float* source, Py_ssize_t rows, Py_ssize_t depth, Bundle* target
) noexcept nogil:
    """Fills as many bundles as it takes. Returns whether any row has a floor."""
    cdef bint has_floor = False
    cdef Py_ssize_t i, k, n, bundles = ceil_div(rows, LANES)
    for i in range(bundles):  # in passes, so that the processor can overlap several bundles
        for n in range(LANES):
            for k in range(depth):
                target[i].values[k][n] = source[min(i * LANES + n, rows - 1) * depth + k]
    for i in range(bundles if metric == COSINE else 0):
        take_directions(target + i, depth)
    for i in range(bundles):
        has_floor |= find_floors(metric, target + i, min(rows - i * LANES, LANES), depth)
    return has_floor


cdef inline void write_tile(
    Metric metric,
    const Bundle* a,
    Py_ssize_t first,
    const Bundle* b,
    Py_ssize_t depth,
    float* out,
    Py_ssize_t pitch,
    Py_ssize_t rows,
    Py_ssize_t columns,
) noexcept nogil:
    """From up to TILE rows of `a`, starting at lane `first`, to one bundle or two whole ones."""
    cdef vec gaps[TILE][2]
    cdef vec step, unit = hidden_one()
    cdef Py_ssize_t i, j, k, bundles = 2 if columns == 2 * LANES else 1
    for i in range(TILE):
        gaps[i][0] = gaps[i][1] = splat(0)
    for k in range(depth):
        for i in range(TILE):
            for j in range(bundles):
                step = load(b[j].values[k]) - splat(a.values[k][first + i])
                if metric == COSINE:
                    step = step + unit * (
                        load(b[j].values[depth + k]) - splat(a.values[depth + k][first + i])
                    )
                if by_minima(metric):
                    gaps[i][j] = gaps[i][j] + absolute(step) * unit
                else:
                    gaps[i][j] = gaps[i][j] + step * step
    for i in range(TILE):
        for j in range(bundles):
            gaps[i][j] = distance_of(metric, gaps[i][j], splat(a.mass[first + i]), b[j].mass)
            if i < rows:
                store_some(out + i * pitch + j * LANES, gaps[i][j], columns)


cdef inline void write_as(
    Metric metric,
    const Bundle* a,
    Py_ssize_t rows,
    const Bundle* b,
    Py_ssize_t columns,
    Py_ssize_t depth,
    float* out,
    Py_ssize_t pitch,
) noexcept nogil:
    cdef Py_ssize_t i, j, left, first, whole = columns & -(2 * LANES)
    cdef const Bundle* own
    for i from 0 <= i < rows by TILE:
        own, first, left = a + i // LANES, i % LANES, rows - i
        for j from 0 <= j < whole by 2 * LANES:
            write_tile(metric, own, first, b + j // LANES, depth, out + j, pitch, left, 2 * LANES)
        for j from whole <= j < columns by LANES:
            write_tile(
                metric, own, first, b + j // LANES, depth, out + j, pitch, left,
                min(columns - j, LANES),
            )
        out += TILE * pitch


cdef void write_distances(
    Metric metric,
    const Bundle* a,
    Py_ssize_t rows,
    const Bundle* b,
    Py_ssize_t columns,
    Py_ssize_t depth,
    float* out,
    Py_ssize_t pitch,
) noexcept nogil:
    """A table (rows, columns). An entry is good unless it is under the sum of its rows' floors."""
    if metric == L1:  # with a constant metric, the loops have no choices to make
        write_as(L1, a, rows, b, columns, depth, out, pitch)
    elif metric == L2:
        write_as(L2, a, rows, b, columns, depth, out, pitch)
    elif metric == SQUARED:
        write_as(SQUARED, a, rows, b, columns, depth, out, pitch)
    elif metric == COSINE:
        write_as(COSINE, a, rows, b, columns, depth, out, pitch)
    else:
        write_as(JACCARD, a, rows, b, columns, depth, out, pitch)
