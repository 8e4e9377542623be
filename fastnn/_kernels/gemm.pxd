from fastnn._kernels.simd cimport LANES, PANEL, round_up


cdef enum:
    DEPTH_BLOCK = 768  # most rows of a panel that are used at a time; L2 feeds them fast enough

cdef struct Index:
    # Where position i of an axis lies: at table[i], or at i * step if there is no table.
    Py_ssize_t step
    const Py_ssize_t* table

cdef struct Matrix:
    # Element (i, j) is data[offset(rows, i) + offset(columns, j)].
    float* data
    Index rows
    Index columns

cdef struct Panels:
    # Element (k, j) is data[j // PANEL * panel_step + k * row_step + j % PANEL].
    # Rows are read in whole vectors, so they must be padded.
    const float* data
    Py_ssize_t row_step
    Py_ssize_t panel_step
    bint cold  # packed and likely to be outside L2, so worth fetching ahead

cdef struct Lookahead:
    # Ranges that the caller needs next. A product fetches them while it computes.
    int count
    const float* starts[6]
    const float* ends[6]
    Lookahead* then  # what to fetch when these are done; or NULL

cdef struct Product:
    # c (rows, columns) = a (rows, depth) @ b (depth, columns) + bias, or += if `accumulate`.
    Py_ssize_t rows, columns, depth
    Matrix a
    Panels b
    const Py_ssize_t* b_rows  # (depth,) or NULL: offsets in place of `row_step`, for whole panels
    Matrix c  # with adjacent columns
    const float* bias  # (columns,) or NULL
    bint accumulate
    bint along_b  # whether to read `b` in order, as suits long rows used once; not with `b_rows`
    Lookahead* ahead  # or NULL

cdef void multiply(const Product* product) noexcept nogil
cdef void pack(Matrix source, Py_ssize_t depth, Py_ssize_t columns, float* target) noexcept nogil
cdef int pack_in_parallel(
    Matrix source, Py_ssize_t depth, Py_ssize_t columns, float* target
) except -1


cdef inline Index every(Py_ssize_t step) noexcept nogil:
    return Index(step, NULL)


cdef inline Index listed(const Py_ssize_t* table) noexcept nogil:
    return Index(0, table)


cdef inline Py_ssize_t offset(Index index, Py_ssize_t i) noexcept nogil:
    return index.table[i] if index.table else i * index.step


cdef inline Matrix row_major(const float* data, Py_ssize_t pitch) noexcept nogil:
    return Matrix(<float*>data, every(pitch), every(1))


cdef inline Matrix transposed(Matrix matrix) noexcept nogil:
    return Matrix(matrix.data, matrix.columns, matrix.rows)


cdef inline Matrix from_row(Matrix matrix, Py_ssize_t row) noexcept nogil:
    if matrix.rows.table:
        matrix.rows.table += row
    else:
        matrix.data += row * matrix.rows.step
    return matrix


cdef inline Panels padded_rows(const float* data, Py_ssize_t pitch) noexcept nogil:
    """A row-major matrix with rows of whole vectors, used as it lies."""
    return Panels(data, pitch, PANEL, False)


cdef inline Panels packed(const float* data, Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    """What `pack` wrote."""
    cdef Py_ssize_t width = min(round_up(columns, LANES), PANEL)
    return Panels(data, width, depth * width, depth * columns > 4096)


cdef inline Panels from_column(Panels panels, Py_ssize_t column) noexcept nogil:
    """The columns from `column` on, which must start a panel."""
    panels.data += column // PANEL * panels.panel_step
    return panels


cdef inline Py_ssize_t packed_size(Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    return depth * round_up(columns, PANEL if columns > PANEL else LANES)


cdef inline Py_ssize_t pitch_for(Py_ssize_t columns) noexcept nogil:
    """A row length for scratch: whole vectors, but no multiple of 512 bytes, whose rows would
    crowd into a few cache sets."""
    cdef Py_ssize_t pitch = round_up(columns, LANES)
    return pitch if pitch % 128 else pitch + 16


cdef inline Product product_of(
    Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t depth, Matrix a, Panels b, Matrix c
) noexcept nogil:
    return Product(rows, columns, depth, a, b, NULL, c, NULL, False, False, NULL)


cdef inline void expect(Lookahead* ahead, const float* start, Py_ssize_t size) noexcept nogil:
    """Adds a range. The last one added is fetched first."""
    ahead.starts[ahead.count] = start
    ahead.ends[ahead.count] = start + size
    ahead.count += 1
