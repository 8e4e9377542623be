"""Counter-based random vectors: a draw depends on its key and position, never on threads."""

from libc.stdint cimport uint32_t, uint64_t

from fastnn._kernels.simd cimport LANES, ivec, lane_numbers, splat, square_root, to_float, uvec, vec
from fastnn._kernels.vmath cimport logarithm


cdef inline uint64_t subkey(uint64_t key, uint64_t index) noexcept nogil:
    """An unrelated key for each index (SplitMix64's mixer)."""
    key += (index + 1) * 0x9E3779B97F4A7C15ULL
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9ULL
    key = (key ^ (key >> 27)) * 0x94D049BB133111EBULL
    return key ^ (key >> 31)


cdef inline uvec random_bits(uint64_t key, uint32_t position) noexcept nogil:
    """32 random bits for each of the positions `position` to `position + LANES - 1`.

    Three multiply-xorshift rounds with the constants of Wellons's triple32. Half of the key enters
    after the first round, so that two keys never give shifted copies of one sequence.
    """
    cdef uvec x = <uvec>lane_numbers() + <uint32_t>(position + <uint32_t>key)
    x = (x ^ (x >> 17)) * 0xED5AD4BBU + <uint32_t>(key >> 32)
    x = (x ^ (x >> 11)) * 0xAC4C1B51U
    x = (x ^ (x >> 15)) * 0x31848BABU
    return x ^ (x >> 14)


cdef inline vec uniform(uint64_t key, uint32_t position) noexcept nogil:
    """Multiples of 2^-24 in [0, 1)."""
    return to_float(<ivec>(random_bits(key, position) >> 8)) * splat(1.0 / 16777216)


cdef inline vec normal_pair(uint64_t key, uint32_t position, vec* second) noexcept nogil:
    """Two vectors of standard normal draws (Box and Muller), from 2 * LANES positions."""
    cdef vec radius = square_root(splat(-2) * logarithm(splat(1) - uniform(key, position)))
    cdef vec half = (uniform(key, position + LANES) - splat(0.5)) * splat(3.14159265)
    cdef vec square = half * half  # Taylor's series for half the angle, then the doubling rules
    cdef vec sine = (splat(1.0 / 362880) * square - splat(1.0 / 5040)) * square + splat(1.0 / 120)
    sine = ((sine * square - splat(1.0 / 6)) * square + splat(1)) * half
    cdef vec cosine = (splat(1.0 / 40320) * square - splat(1.0 / 720)) * square + splat(1.0 / 24)
    cosine = (cosine * square - splat(0.5)) * square + splat(1)
    second[0] = radius * splat(2) * sine * cosine
    return radius * (cosine * cosine - sine * sine)
