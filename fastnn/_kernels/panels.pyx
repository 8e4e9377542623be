"""A restricted Boltzmann machine's weights, in panels of hidden units, and the ways to read them.

The weights exist once. For a step down, each block is transposed into L1 as it is needed. The
product with binary states is a sum of the rows of weights whose bit is set.
"""

from libc.stdint cimport uint64_t

from fastnn._kernels.gemm cimport Panels
from fastnn._kernels.memory cimport empty
from fastnn._kernels.simd cimport (
    LANES,
    PANEL,
    TILE_VECTORS,
    load,
    lowest_bit,
    round_up,
    splat,
    store,
    transpose,
    vec,
)


cdef tuple panels_shape(Py_ssize_t visible, Py_ssize_t hidden):
    return round_up(hidden, STRIP) // PANEL, round_up(visible, LANES), PANEL


def to_panels(weight):
    """A copy of `weight` (visible, hidden), laid out for a `Machine`."""
    panels = empty(panels_shape(weight.shape[0], weight.shape[1]))
    panels.fill(0)
    for panel, columns in _matching(panels, weight):
        panel[...] = columns
    return panels


def from_panels(panels, shape):
    weight = empty(shape)
    for panel, columns in _matching(panels, weight):
        columns[...] = panel
    return weight


def _matching(panels, weight):
    for first in range(0, weight.shape[1], PANEL):
        columns = weight[:, first:first + PANEL]
        yield panels[first // PANEL, :len(weight), :columns.shape[1]], columns


cdef inline void sum_rows_of(
    const uint64_t* words, Py_ssize_t rows, Panels weights, float* out, bint add, int vectors
) noexcept nogil:
    cdef vec sums[STRIP_VECTORS]
    cdef const float* chosen
    cdef uint64_t bits
    cdef Py_ssize_t row
    cdef int j
    for row in range(rows):
        for j in range(vectors):
            sums[j] = splat(0)
        bits = words[row]
        while bits:
            chosen = weights.data + lowest_bit(bits) * PANEL
            bits &= bits - 1
            for j in range(vectors):
                sums[j] = sums[j] + load(
                    chosen + j // TILE_VECTORS * weights.panel_step + j % TILE_VECTORS * LANES
                )
        for j in range(vectors):
            store(out + j * LANES, sums[j] + load(out + j * LANES) if add else sums[j])
        out += STRIP


cdef void sum_rows(
    const uint64_t* words, Py_ssize_t rows, Panels weights, Py_ssize_t columns, float* out, bint add
) noexcept nogil:
    """out (rows, STRIP) = the bits of `words` (rows, WORD) @ weights, or += if `add`."""
    if columns > STRIP // 2:
        sum_rows_of(words, rows, weights, out, add, STRIP_VECTORS)
    elif columns > LANES:
        sum_rows_of(words, rows, weights, out, add, STRIP_VECTORS // 2)
    else:
        sum_rows_of(words, rows, weights, out, add, 1)


cdef void transpose_block(
    Panels weights, Py_ssize_t hidden, Py_ssize_t depth, Py_ssize_t columns, float* target
) noexcept nogil:
    """Writes panels of WORD rows: `columns` visible units' weights, from unit `hidden` on."""
    cdef vec square[LANES]
    cdef const float* source
    cdef Py_ssize_t j, k
    cdef int i
    for j from 0 <= j < columns by LANES:
        for k from 0 <= k < depth by LANES:
            source = weights.data + (hidden + k) // PANEL * weights.panel_step + j * PANEL
            for i in range(LANES):
                square[i] = load(source + i * PANEL + k % PANEL)
            transpose(square)
            for i in range(LANES):
                store(target + (j // PANEL * WORD + k + i) * PANEL + j % PANEL, square[i])
