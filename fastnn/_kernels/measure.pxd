"""The distance between two rows, straight from its definition, so that nothing cancels.

Sums run in float32 vectors. Where they come near that type's limits, or a cosine comes near 1, they
are taken again in float64.
"""

from libc.math cimport NAN, fabs, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memcmp

from fastnn._kernels.simd cimport (
    LANES,
    at_least,
    at_most,
    bits_of,
    first_lane,
    from_bits,
    lane_bits,
    lane_sum,
    less_equal,
    load,
    load_part,
    mask,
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
    # COSINE: a.b, a.a and b.b.  JACCARD: sum |a - b|, sum max(a, b), and below 0 if a value is.
    double first, second, third

cdef Metric metric_named(name) except *


cdef inline bint by_minima(Metric metric) noexcept nogil:
    return metric == L1 or metric == JACCARD


cdef inline vec absolute(vec value) noexcept nogil:
    return from_bits(bits_of(value) & 0x7FFFFFFFU)


cdef inline void add_terms(Metric metric, vec a, vec b, vec* sums) noexcept nogil:
    if metric == COSINE:
        sums[0], sums[1], sums[2] = sums[0] + a * b, sums[1] + a * a, sums[2] + b * b
    elif metric == L2 or metric == SQUARED:
        sums[0] = sums[0] + (a - b) * (a - b)
    else:
        sums[0] = sums[0] + absolute(a - b)
    if metric == JACCARD:
        sums[1], sums[2] = sums[1] + at_least(a, b), at_most(sums[2], at_most(a, b))


cdef inline bint has_three_sums(Metric metric) noexcept nogil:
    return metric == COSINE or metric == JACCARD


cdef inline void sum_terms(
    Metric metric, const float* a, const float* b, Py_ssize_t size, vec* sums
) noexcept nogil:
    cdef Py_ssize_t i, whole = size & -LANES
    sums[0] = sums[1] = sums[2] = splat(0)
    for i from 0 <= i < whole by LANES:
        add_terms(metric, load(a + i), load(b + i), sums)
    if whole < size:
        i = size - whole
        add_terms(metric, load_part(a + whole, i), load_part(b + whole, i), sums)


cdef inline Sums quick_sums(
    Metric metric, const float* a, const float* b, Py_ssize_t size
) noexcept nogil:
    cdef Sums total = Sums(0, 0, 0)
    cdef vec sums[3]
    cdef Py_ssize_t start
    for start from 0 <= start < size by SUBTOTAL:
        sum_terms(metric, a + start, b + start, min(size - start, SUBTOTAL), sums)
        total.first += first_lane(lane_sum(sums[0]))
        if has_three_sums(metric):
            total.second += first_lane(lane_sum(sums[1]))
            total.third += first_lane(lane_sum(sums[2]))
    return total


cdef Sums wide_sums(Metric metric, const float* a, const float* b, Py_ssize_t size) noexcept nogil


cdef inline bint in_range(double total) noexcept nogil:
    """Whether no term of a float32 sum can have overflowed, or mattered and vanished."""
    return 1e-25 < total < 1e37


cdef inline bint equal(const float* a, const float* b, Py_ssize_t size) noexcept nogil:
    return memcmp(a, b, size * sizeof(float)) == 0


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
    elif sums.first == 0 and sums.second < 1e37:  # unless differences that matter have vanished
        if metric == L1 or in_range(sums.second) or equal(a, b, size):
            return sums
    return wide_sums(metric, a, b, size)


cdef inline double distance_from(Metric metric, Sums sums, double offset) noexcept nogil:
    """Not finite only for a bad value: one that is not finite, or under Jaccard is negative.
    `offset` is added to both of Jaccard's sums."""
    cdef double distance
    if metric == L2:
        return sqrt(sums.first)
    if metric == JACCARD:
        if sums.third < 0:
            return NAN
        return 0 if sums.first == 0 else sums.first / (sums.second + offset)
    if metric != COSINE:
        return sums.first
    if sums.second == 0 or sums.third == 0:
        return NAN if sums.first != 0 else sums.second != sums.third
    distance = 1 - sums.first / sqrt(sums.second * sums.third)
    return 0 if distance < 0 else 2 if distance > 2 else distance


cdef double measure(Metric metric, const float* a, const float* b, Py_ssize_t size) noexcept nogil
cdef vec measure_lanes(
    Metric metric,
    const float* a,
    const float* b,
    const Py_ssize_t* rows,
    Py_ssize_t count,
    Py_ssize_t size,
) noexcept nogil


cdef inline mask trusted_lanes(Metric metric, vec distances) noexcept nogil:
    """Those of `measure_lanes` that are as good as `measure`."""
    return less_equal(splat(0.05 if metric == COSINE else 0), distances)


cdef inline uint64_t lanes_without(mask condition, Py_ssize_t count) noexcept nogil:
    """A bit for each of the first `count` lanes in which `condition` is false."""
    return ~lane_bits(condition) & ((1 << count) - 1)
