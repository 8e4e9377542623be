"""The transforms of Winograd's convolution, on squares of vectors.

A correlation of six inputs is the transpose of a product of two polynomials, which is found from
their values at 0, +-5/8, +-3/2 and infinity. These points round several times less than +-1, +-2.
"""

from fastnn._kernels.simd cimport LANES, load_some, splat, store_some, vec

cdef enum:
    POINTS = 6
    PLANES = 36  # the points of a square

cdef enum Transform:
    EVALUATE  # coefficients to values
    EVALUATE_BACK  # its transpose
    INTERPOLATE  # values to coefficients
    INTERPOLATE_BACK

cdef struct Square:
    # Vector (i, j) is at data + i * row_step + j * column_step. What lies beyond `rows`, `columns`
    # and `lanes` reads as 0, and is not written.
    float* data
    Py_ssize_t row_step, column_step, rows, columns, lanes


cdef inline Square whole_square(
    const float* data, Py_ssize_t row_step, Py_ssize_t column_step
) noexcept nogil:
    return Square(<float*>data, row_step, column_step, POINTS, POINTS, LANES)


cdef inline Square across_planes(const float* data, Py_ssize_t plane_size) noexcept nogil:
    return whole_square(data, POINTS * plane_size, plane_size)


cdef inline double point(int pair) noexcept nogil:
    return 1.5 if pair else 0.625


cdef inline double power(double base, int exponent) noexcept nogil:
    cdef double result = 1
    cdef int _
    for _ in range(exponent):
        result *= base
    return result


cdef inline void evaluate(const vec* terms, int count, vec* values) noexcept nogil:
    cdef vec even, odd
    cdef int pair, i
    values[0], values[5] = terms[0], terms[count - 1]
    for pair in range(2):
        even, odd = terms[0], terms[1] * splat(point(pair))
        for i in range(2, count):
            if i % 2:
                odd = odd + terms[i] * splat(power(point(pair), i))
            else:
                even = even + terms[i] * splat(power(point(pair), i))
        values[1 + 2 * pair], values[2 + 2 * pair] = even + odd, even - odd


cdef inline void evaluate_back(const vec* values, int count, vec* terms) noexcept nogil:
    cdef vec first, second
    cdef int i
    for i in range(count):
        first = values[1] - values[2] if i % 2 else values[1] + values[2]
        second = values[3] - values[4] if i % 2 else values[3] + values[4]
        terms[i] = first * splat(power(point(0), i)) + second * splat(power(point(1), i))
    terms[0] = terms[0] + values[0]
    terms[count - 1] = terms[count - 1] + values[5]


cdef inline vec lagrange(int pair, int degree) noexcept nogil:
    """Of the polynomial that is 1 at a pair's positive point and 0 at the other points, the
    coefficient of a degree from 1 to 4."""
    cdef double own = point(pair) * point(pair), other = point(1 - pair) * point(1 - pair)
    return splat(
        (point(pair) if degree % 2 else 1) * (-other if degree < 3 else 1)
        / (2 * own * (own - other))
    )


cdef inline vec vanishing(int degree, bint at_zero) noexcept nogil:
    """The same, of (x^2 - a^2)(x^2 - b^2), for degree 0, 2 or 4; scaled to be 1 `at_zero`."""
    cdef double a = point(0) * point(0), b = point(1) * point(1)
    return splat((1 if degree == 4 else -a - b if degree else a * b) / (a * b if at_zero else 1))


cdef inline void interpolate(const vec* values, vec* terms) noexcept nogil:
    cdef vec first, second
    cdef int i
    terms[0], terms[5] = values[0], values[5]
    for i in range(1, 5):
        first = values[1] - values[2] if i % 2 else values[1] + values[2]
        second = values[3] - values[4] if i % 2 else values[3] + values[4]
        terms[i] = values[5] * vanishing(i - 1, False) if i % 2 else values[0] * vanishing(i, True)
        terms[i] = terms[i] + first * lagrange(0, i) + second * lagrange(1, i)


cdef inline void interpolate_back(const vec* terms, vec* values) noexcept nogil:
    cdef vec even, odd
    cdef int pair
    values[0] = terms[0] + terms[2] * vanishing(2, True) + terms[4] * vanishing(4, True)
    values[5] = terms[5] + terms[3] * vanishing(2, False) + terms[1] * vanishing(0, False)
    for pair in range(2):
        even = terms[2] * lagrange(pair, 2) + terms[4] * lagrange(pair, 4)
        odd = terms[1] * lagrange(pair, 1) + terms[3] * lagrange(pair, 3)
        values[1 + 2 * pair], values[2 + 2 * pair] = even + odd, even - odd


cdef inline void transform_line(
    Transform kind, int terms, const vec* line, vec* result
) noexcept nogil:
    if kind == EVALUATE:
        evaluate(line, terms, result)
    elif kind == EVALUATE_BACK:
        evaluate_back(line, terms, result)
    elif kind == INTERPOLATE:
        interpolate(line, result)
    else:
        interpolate_back(line, result)


cdef inline void transform(
    Transform kind, int terms, Square source, Square target, const vec* bias
) noexcept nogil:
    """Transforms columns, then rows. The side that holds coefficients has `terms` a side.

    INTERPOLATE adds to its target, since neighbouring squares of a window overlap.
    """
    cdef int i, j, inputs = terms if kind == EVALUATE else POINTS
    cdef int outputs = terms if kind == EVALUATE_BACK else POINTS
    cdef vec half[POINTS][POINTS]
    cdef vec line[POINTS]
    cdef vec result[POINTS]
    cdef float* at
    for j in range(inputs):
        for i in range(inputs):
            at = source.data + i * source.row_step + j * source.column_step
            line[i] = splat(0)
            if i < source.rows and j < source.columns:
                line[i] = load_some(at, source.lanes)
        transform_line(kind, terms, line, result)
        for i in range(outputs):
            half[i][j] = result[i]
    for i in range(min(outputs, target.rows)):
        transform_line(kind, terms, half[i], result)
        for j in range(outputs):
            at = target.data + i * target.row_step + j * target.column_step
            if kind == INTERPOLATE:
                result[j] = result[j] + load_some(at, target.lanes)
            if j < target.columns:
                store_some(at, result[j] + bias[0] if bias else result[j], target.lanes)
