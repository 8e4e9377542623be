"""Vectors of LANES floats. Cython takes them for scalars, so + - * / work lane by lane.

Write constants as `splat(0.5)`, and compare with `less`, never with `<`.
Step with `for i from 0 <= i < n by LANES`: `range` needs the GIL for a step that is no literal.
"""

cdef extern from "simd.h" nogil:
    enum:
        LANES
        TILE_ROWS  # rows of the register tile
        TILE_VECTORS  # vectors across the register tile
        PANEL  # floats across the register tile

    ctypedef float vec
    ctypedef int ivec
    ctypedef unsigned int uvec
    ctypedef unsigned int mask  # one truth value per lane; & and | work

    vec load(const float* source)
    void store(float* target, vec value)
    void stream(float* target, vec value)  # stores past the caches; aligned, whole lines only
    vec load_part(const float* source, int count)  # count < LANES; the other lanes are 0
    void store_part(float* target, vec value, int count)
    vec load_bytes(const unsigned char* source)  # LANES of them
    void prefetch(const void* address)  # into L2; any address is safe

    vec splat(float value)
    ivec lane_numbers()
    vec zip_low(vec a, vec b)  # a0 b0 a1 b1 ...
    vec zip_high(vec a, vec b)  # the same for the upper halves
    vec reverse_lanes(vec value)
    vec to_float(ivec value)
    ivec to_int(vec value)  # rounds toward 0
    uvec bits_of(vec value)
    vec from_bits(uvec value)

    mask less(vec a, vec b)  # false for NaN
    mask less_equal(vec a, vec b)
    mask equal(vec a, vec b)
    mask is_nan(vec value)
    vec choose(mask condition, vec if_true, vec if_false)
    vec at_least(vec value, vec low)  # a NaN value stays NaN
    vec at_most(vec value, vec high)
    vec square_root(vec value)
    unsigned long long lane_bits(mask condition)  # bit i is lane i
    size_t lowest_bit(unsigned long long bits)  # the position of the lowest 1; there must be one

cdef enum:
    CACHE_LINE = 16  # floats


cdef inline bint outgrows_cache(Py_ssize_t floats) noexcept nogil:
    """Whether to `stream` an array, which spares reading each line before it is written."""
    return floats >= 3 << 20


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline Py_ssize_t round_up(Py_ssize_t a, Py_ssize_t multiple) noexcept nogil:
    return ceil_div(a, multiple) * multiple


cdef inline vec load_some(const float* source, Py_ssize_t left) noexcept nogil:
    """A vector from a row that has `left` floats to go; lanes past its end are 0."""
    return load(source) if left >= LANES else load_part(source, <int>left)


cdef inline void store_some(float* target, vec value, Py_ssize_t left) noexcept nogil:
    if left >= LANES:
        store(target, value)
    else:
        store_part(target, value, <int>left)


cdef inline void add_some(float* target, vec value, Py_ssize_t left) noexcept nogil:
    store_some(target, load_some(target, left) + value, left)


cdef inline mask first_lanes(Py_ssize_t left) noexcept nogil:
    return less(to_float(lane_numbers()), splat(<float>left))


cdef inline vec lane_sum(vec value) noexcept nogil:
    """The sum of all lanes, in every lane."""
    cdef int width = LANES
    while width > 1:
        value = zip_low(value, value) + zip_high(value, value)
        width //= 2
    return value


cdef inline vec lane_max(vec value) noexcept nogil:
    """The largest lane, in every lane. A NaN may or may not win."""
    cdef int width = LANES
    while width > 1:
        value = at_least(zip_low(value, value), zip_high(value, value))
        width //= 2
    return value


cdef inline float first_lane(vec value) noexcept nogil:
    cdef float lanes[LANES]
    store(lanes, value)
    return lanes[0]


cdef inline void transpose(vec* rows) noexcept nogil:
    """Transposes LANES vectors in place, by log2(LANES) perfect shuffles."""
    cdef vec zipped[LANES]
    cdef int i, width = LANES
    while width > 1:
        for i in range(LANES // 2):
            zipped[2 * i] = zip_low(rows[i], rows[i + LANES // 2])
            zipped[2 * i + 1] = zip_high(rows[i], rows[i + LANES // 2])
        for i in range(LANES):
            rows[i] = zipped[i]
        width //= 2
