"""The distance between two rows, straight from its definition, so that nothing cancels.

Sums run in float32 vectors. Where they come near that type's limits, or a cosine comes near 1, they
are taken again in float64.
"""

from libc.math cimport NAN, fabs, sqrt

from fastnn._kernels.simd cimport (
    LANES,
    at_least,
    first_lane,
    lane_sum,
    load,
    load_some,
    splat,
    vec,
)

cdef enum:
    SUBTOTAL = 1024  # floats in a float32 sum
    DOUBLES = 16  # independent float64 sums, which the compiler makes vectors of

cdef enum Metric:  # in the order of `METRICS`
    L1
    L2
    SQUARED
    COSINE
    JACCARD

cdef struct Sums:
    # L1: sum |a - b|.  L2 and SQUARED: sum (a - b)^2.
    # COSINE: a.b, a.a and b.b.  JACCARD: sum |a - b| and sum max(a, b).
    double first, second, third

cdef Metric metric_named(name) except *


cdef inline vec absolute(vec value) noexcept nogil:
    return at_least(value, -value)


cdef inline void add_terms(Metric metric, vec a, vec b, vec* sums) noexcept nogil:
    if metric == COSINE:
        sums[0], sums[1], sums[2] = sums[0] + a * b, sums[1] + a * a, sums[2] + b * b
    elif metric == L2 or metric == SQUARED:
        sums[0] = sums[0] + (a - b) * (a - b)
    else:
        sums[0], sums[1] = sums[0] + absolute(a - b), sums[1] + at_least(a, b)


cdef inline Sums quick_sums(
    Metric metric, const float* a, const float* b, Py_ssize_t size
) noexcept nogil:
    cdef Sums total = Sums(0, 0, 0)
    cdef vec sums[3]
    cdef Py_ssize_t start, end, i
    for start from 0 <= start < size by SUBTOTAL:
        sums[0] = sums[1] = sums[2] = splat(0)
        end = min(start + SUBTOTAL, size)
        for i from start <= i <= end - LANES by LANES:
            add_terms(metric, load(a + i), load(b + i), sums)
        if end % LANES:
            i = end - end % LANES
            add_terms(metric, load_some(a + i, end - i), load_some(b + i, end - i), sums)
        total.first += first_lane(lane_sum(sums[0]))
        if metric == COSINE or metric == JACCARD:
            total.second += first_lane(lane_sum(sums[1]))
        if metric == COSINE:
            total.third += first_lane(lane_sum(sums[2]))
    return total


cdef Sums wide_sums(Metric metric, const float* a, const float* b, Py_ssize_t size) noexcept nogil


cdef inline bint in_range(double total) noexcept nogil:
    """Whether no term of a float32 sum can have overflowed, or mattered and vanished."""
    return 1e-25 < total < 1e37


cdef inline Sums sums_of(
    Metric metric, const float* a, const float* b, Py_ssize_t size
) noexcept nogil:
    cdef Sums sums = quick_sums(metric, a, b, size)
    if metric == COSINE:
        if in_range(sums.second) and in_range(sums.third):
            if sums.first * fabs(sums.first) < 0.9 * sums.second * sums.third:
                return sums
    elif in_range(sums.first) and sums.second < 1e37:
        return sums
    return wide_sums(metric, a, b, size)


cdef inline double distance_from(Metric metric, Sums sums, double offset) noexcept nogil:
    """Not finite only if a row is not. `offset` is added to both of Jaccard's sums."""
    cdef double distance
    if metric == L2:
        return sqrt(sums.first)
    if metric == JACCARD:
        return 0 if sums.first == 0 else sums.first / (sums.second + offset)
    if metric != COSINE:
        return sums.first
    if sums.second == 0 or sums.third == 0:
        return NAN if sums.first != 0 else sums.second != sums.third
    distance = 1 - sums.first / sqrt(sums.second * sums.third)
    return 0 if distance < 0 else 2 if distance > 2 else distance


cdef inline double measure(
    Metric metric, const float* a, const float* b, Py_ssize_t size
) noexcept nogil:
    return distance_from(metric, sums_of(metric, a, b, size), 0)
