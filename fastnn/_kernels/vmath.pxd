"""Elementary functions of vectors, good to a few units in the last place. NaN gives NaN."""

from fastnn._kernels.simd cimport (
    at_least,
    at_most,
    bits_of,
    choose,
    from_bits,
    ivec,
    less,
    splat,
    to_float,
    uvec,
    vec,
)


cdef inline vec _exp_parts(vec x, vec* power) noexcept nogil:
    """Splits exp(x) into power * (1 + result), where power is 2 to a whole number."""
    cdef vec rounder = splat(12583039)  # 1.5 * 2^23 + 127: adding it rounds, and biases an exponent
    x = at_most(at_least(x, splat(-88)), splat(88))  # at -88 the power's bits are those of 0
    cdef vec rounded = x * splat(1.442695041) + rounder
    cdef vec whole = rounded - rounder
    cdef vec r = x - whole * splat(0.693359375) + whole * splat(2.12194440e-4)  # ln 2 in two parts
    power[0] = from_bits(bits_of(rounded) << 23)
    cdef vec square = r * r  # a minimax fit for |r| < 0.35, in two halves that do not wait
    cdef vec low = splat(0.166665436) * r + splat(0.499999982)
    cdef vec high = splat(0.00138825219) * square + (splat(0.00836651925) * r + splat(0.0416671998))
    return (high * square + low) * square + r


cdef inline vec exponential(vec x) noexcept nogil:
    """0 below -87.7; saturates at exp(88)."""
    cdef vec power
    cdef vec rest = _exp_parts(x, &power)
    return power * rest + power


cdef inline vec sigmoid(vec x) noexcept nogil:
    return splat(1) / (splat(1) + exponential(-x))


cdef inline vec hyperbolic_tangent(vec x) noexcept nogil:
    cdef vec power
    cdef vec rest = _exp_parts(at_most(at_least(x, -x), splat(10)) * splat(2), &power)
    cdef vec grown = power * rest + (power - splat(1))  # exp(2|x|) - 1, accurate near 0
    cdef vec magnitude = grown / (grown + splat(2))
    return choose(less(x, splat(0)), -magnitude, magnitude)


cdef inline vec logarithm(vec x) noexcept nogil:
    """For positive, finite, normal x only."""
    cdef uvec shifted = bits_of(x) - 0x3F3504F3U  # sqrt(1/2), which leaves a rest near 1
    cdef vec rest = from_bits(bits_of(x) - (shifted & 0xFF800000U))
    cdef vec s = (rest - splat(1)) / (rest + splat(1)), square = s * s  # log(rest) = 2 atanh(s)
    cdef vec series = (splat(2.0 / 9) * square + splat(2.0 / 7)) * square + splat(2.0 / 5)
    series = (series * square + splat(2.0 / 3)) * square + splat(2)
    return to_float(<ivec>shifted >> 23) * splat(0.693147181) + series * s
