from fastnn._kernels.measure cimport COSINE, JACCARD, L2, Metric
from fastnn._kernels.simd cimport LANES, at_most, load, splat, square_root, vec


cdef enum Form:  # how gaps are summed
    PRODUCTS
    DIFFERENCES
    FINE_DIFFERENCES  # of directions that are followed by what their rounding lost

cdef struct Recipe:
    Metric metric
    Form form
    Py_ssize_t depth, length  # of a row, and of a prepared one
    const float* centre  # (depth,); zeros for differences

cdef struct Rows:
    # Rows that are ready for products: moved by a common centre, and for the cosine of unit length.
    float* data  # (rows, length)
    float* term  # (rows,) its share of a gap: sum(x^2), or sum(x) for L1 and Jaccard
    float* size  # (rows,) what its rounding errors scale with; NaN if it cannot be trusted
    float* mass  # (rows,) sum(x) before the move, for Jaccard

cdef float one

cdef void find_centre(
    Metric metric, float* sample, Py_ssize_t rows, Py_ssize_t depth, float* centre
) noexcept nogil
cdef void prepare(Recipe recipe, const float* source, Py_ssize_t rows, Rows target) noexcept nogil
cdef void products(
    Recipe recipe,
    const float* a,
    Py_ssize_t rows,
    const float* b,
    Py_ssize_t columns,
    float* out,
    Py_ssize_t pitch,
) noexcept nogil


cdef inline vec hidden_one() noexcept nogil:
    """A 1 that the compiler cannot see. Times this, a sum becomes a multiply-add, which AMD's
    processors run beside minima and differences, where a plain sum would queue with them."""
    return splat(one if LANES > 4 else 1)


cdef inline Rows rows_in(float* memory, Py_ssize_t rows, Py_ssize_t length) noexcept nogil:
    """Takes `rows * (length + 3)` floats."""
    cdef float* terms = memory + rows * length
    return Rows(memory, terms, terms + rows, terms + 2 * rows)


cdef inline Rows rows_from(Rows rows, Py_ssize_t first, Py_ssize_t length) noexcept nogil:
    return Rows(rows.data + first * length, rows.term + first, rows.size + first, rows.mass + first)


cdef inline vec gap_of(vec product, vec term, const float* terms) noexcept nogil:
    return (term + load(terms)) - splat(2) * product


cdef inline vec distance_of(Metric metric, vec gap, vec mass, const float* masses) noexcept nogil:
    if metric == L2:
        return square_root(gap)
    if metric == COSINE:
        return at_most(gap * splat(0.5), splat(2))
    if metric == JACCARD:  # 2 sum max(a, b) = sum a + sum b + sum |a - b|
        return at_most((gap + gap) / ((mass + load(masses)) + gap), splat(1))
    return gap
