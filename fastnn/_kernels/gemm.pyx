"""The matrix product under every layer: one register tile, and the loops that keep it fed.

A product runs on one thread; callers cut their work into blocks that fit L2. Its left operand is
read through offset tables, so a transposed matrix or an image's patches need no copy. Each element
is summed in an order that depends only on the depth, and on `along_b`.
"""

from fastnn._kernels.parallel cimport Job
from fastnn._kernels.simd cimport (
    CACHE_LINE,
    LANES,
    PANEL,
    TILE_ROWS,
    TILE_VECTORS,
    ceil_div,
    load,
    load_some,
    prefetch,
    splat,
    store,
    store_some,
    transpose,
    vec,
)

cdef enum:
    FEW_STREAMS = 16  # rows that a processor can fetch side by side
    MOST_PARTS = 512  # added one after another, so rounding grows with their number
    LONG_ROW = 256  # floats

cdef struct Tile:
    const float* a[TILE_ROWS]
    float* c[TILE_ROWS]
    const Py_ssize_t* a_offsets  # (depth,)
    const float* b
    const Py_ssize_t* b_offsets  # (depth,) or NULL
    const float* bias
    const float* fetch  # prefetched, `fetch_step` floats further at each step
    Py_ssize_t depth, columns, b_step, fetch_step
    bint accumulate


cdef inline void tile_of_size(
    const Tile* tile, int rows, int vectors, bint is_listed
) noexcept nogil:
    """With constant `rows` and `vectors`, the sums live in registers."""
    cdef vec sums[TILE_ROWS][TILE_VECTORS]
    cdef vec weights[TILE_VECTORS]
    cdef vec value
    cdef const float* b = tile.b
    cdef const float* fetch = tile.fetch
    cdef float* c[TILE_ROWS]
    cdef Py_ssize_t k, left, columns = tile.columns
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            sums[i][j] = splat(0)
    for k in range(tile.depth):
        if is_listed:
            b = tile.b + tile.b_offsets[k]
        for j in range(vectors):
            weights[j] = load(b + j * LANES)
        for i in range(rows):
            value = splat(tile.a[i][tile.a_offsets[k]])
            for j in range(vectors):
                sums[i][j] = sums[i][j] + value * weights[j]
        prefetch(fetch)
        fetch += tile.fetch_step
        b += tile.b_step
    for i in range(rows):
        c[i] = tile.c[i]
    if tile.bias:
        for j in range(vectors):
            value = load_some(tile.bias + j * LANES, columns - j * LANES)
            for i in range(rows):
                sums[i][j] = sums[i][j] + value
    if tile.accumulate:
        for i in range(rows):
            for j in range(vectors):
                left = columns - j * LANES if j == vectors - 1 else LANES
                sums[i][j] = sums[i][j] + load_some(c[i] + j * LANES, left)
    for i in range(rows):
        for j in range(vectors):
            left = columns - j * LANES if j == vectors - 1 else LANES
            store_some(c[i] + j * LANES, sums[i][j], left)


cdef inline bint fetch_from(Lookahead* ahead, Tile* tile) noexcept nogil:
    """Gives the tile the next piece of `ahead` to prefetch, if any is left."""
    while ahead and not ahead.count:
        ahead = ahead.then
    if not ahead:
        return False
    cdef int last = ahead.count - 1
    tile.fetch = ahead.starts[last]
    ahead.starts[last] += tile.depth * tile.fetch_step
    ahead.count -= ahead.starts[last] >= ahead.ends[last]
    return True


cdef inline void run_tile(
    Tile* tile, Matrix a, Matrix c, Py_ssize_t row, int rows, int vectors, bint is_listed,
    Lookahead* ahead,
) noexcept nogil:
    cdef int i, j
    for i in range(rows):
        tile.a[i], tile.c[i] = a.data + offset(a.rows, row + i), c.data + offset(c.rows, row + i)
        # This also keeps GCC from vectorising the loop, which stalls the tile's first loads.
        prefetch(tile.c[i] + tile.columns - 1)
        for j from 0 <= j < vectors * LANES by CACHE_LINE:
            prefetch(tile.c[i] + j)
    tile.fetch_step = CACHE_LINE * TILE_VECTORS // 4
    if not fetch_from(ahead, tile):
        tile.fetch, tile.fetch_step = tile.b, 0
    tile_of_size(tile, rows, vectors, is_listed)


cdef inline void sweep_tiles(
    const Product* product, Tile tile, Py_ssize_t column, int vectors, bint is_listed
) noexcept nogil:
    cdef Py_ssize_t left, row = 0, end = product.rows
    cdef Matrix a = product.a, c = product.c
    cdef Lookahead next_block
    next_block.count, next_block.then = 0, product.ahead
    if product.b.cold:
        expect(&next_block, tile.b + tile.depth * tile.b_step, tile.depth * tile.b_step)
    c.data += column
    while row < end:
        left = 4 if TILE_ROWS < end - row <= 8 else min(end - row, TILE_ROWS)  # 1 or 2 are slow
        if left == TILE_ROWS:
            run_tile(&tile, a, c, row, TILE_ROWS, vectors, is_listed, &next_block)
        elif left == 5:
            run_tile(&tile, a, c, row, 5, vectors, is_listed, &next_block)
        elif left == 4:
            run_tile(&tile, a, c, row, 4, vectors, is_listed, &next_block)
        elif left == 3:
            run_tile(&tile, a, c, row, 3, vectors, is_listed, &next_block)
        elif left == 2:
            run_tile(&tile, a, c, row, 2, vectors, is_listed, &next_block)
        else:
            run_tile(&tile, a, c, row, 1, vectors, is_listed, &next_block)
        row += left


cdef void sweep_rows(const Product* product, const Tile* tile, Py_ssize_t column) noexcept nogil:
    """Runs one block of one panel down all the rows."""
    if tile.b_offsets:
        sweep_tiles(product, tile[0], column, TILE_VECTORS, True)
    elif tile.columns > (TILE_VECTORS - 1) * LANES:
        sweep_tiles(product, tile[0], column, TILE_VECTORS, False)
    elif tile.columns <= LANES:
        sweep_tiles(product, tile[0], column, 1, False)
    elif TILE_VECTORS > 2:
        if tile.columns <= 2 * LANES:
            sweep_tiles(product, tile[0], column, 2, False)
        else:
            sweep_tiles(product, tile[0], column, 3, False)


cdef void multiply(const Product* product) noexcept nogil:
    """A shallow product, or one with few rows, is mostly the traffic of one large matrix. That is
    then walked along its rows, a few at a time."""
    cdef Product part = product[0]
    cdef Py_ssize_t first
    if product.columns > LONG_ROW and product.depth <= FEW_STREAMS:
        for first from 0 <= first < product.rows by TILE_ROWS:
            part.rows = min(product.rows - first, TILE_ROWS)
            part.a, part.c = from_row(product.a, first), from_row(product.c, first)
            multiply_by_panels(&part)
    elif product.along_b and product.depth <= FEW_STREAMS * MOST_PARTS:
        for first from 0 <= first < product.depth by FEW_STREAMS:
            part.depth = min(product.depth - first, FEW_STREAMS)
            part.a = transposed(from_row(transposed(product.a), first))
            part.b.data = product.b.data + first * product.b.row_step
            multiply_by_panels(&part)
            part.bias, part.accumulate = NULL, True
    else:
        multiply_by_panels(product)


cdef void multiply_by_panels(const Product* product) noexcept nogil:
    cdef Py_ssize_t[DEPTH_BLOCK] offsets
    cdef Py_ssize_t blocks = ceil_div(product.depth, DEPTH_BLOCK)
    cdef Py_ssize_t panel, block, column, first, k
    cdef Tile tile
    tile.b_step = product.b.row_step
    for panel in range(ceil_div(product.columns, PANEL)):
        column = panel * PANEL
        tile.columns = min(product.columns - column, PANEL)
        for block in range(blocks):
            first = product.depth * block // blocks
            tile.depth = product.depth * (block + 1) // blocks - first
            if product.a.columns.table:
                tile.a_offsets = product.a.columns.table + first
            elif blocks > 1 or panel == 0:
                for k in range(tile.depth):
                    offsets[k] = (first + k) * product.a.columns.step
                tile.a_offsets = offsets
            tile.b = product.b.data + panel * product.b.panel_step + first * tile.b_step
            tile.b_offsets = product.b_rows + first if product.b_rows else NULL
            tile.bias = product.bias + column if product.bias and block == 0 else NULL
            tile.accumulate = product.accumulate or block > 0
            sweep_rows(product, &tile, column)


cdef void pack_panel(
    Matrix source, Py_ssize_t depth, Py_ssize_t columns, float* target, Py_ssize_t panel
) noexcept nogil:
    cdef Panels layout = packed(target, depth, columns)
    cdef Py_ssize_t first = panel * PANEL, count = min(columns - first, PANEL)
    cdef Py_ssize_t i, j, k
    cdef vec square[LANES]
    cdef const float* start
    target += panel * layout.panel_step
    if source.columns.step == 1:
        for k in range(depth):
            start = source.data + offset(source.rows, k) + first
            for j from 0 <= j < count by LANES:
                store(target + k * layout.row_step + j, load_some(start + j, count - j))
        return
    for j from 0 <= j < count by LANES:
        for k from 0 <= k < depth by LANES:
            for i in range(LANES):
                square[i] = splat(0)
                if j + i < count:
                    start = source.data + offset(source.columns, first + j + i)
                    square[i] = load_some(start + k, depth - k)
            transpose(square)
            for i in range(LANES):
                if k + i < depth:
                    store(target + (k + i) * layout.row_step + j, square[i])


cdef void pack(Matrix source, Py_ssize_t depth, Py_ssize_t columns, float* target) noexcept nogil:
    """Lays out `source` (depth, columns), one of whose axes has a step of 1, panel by panel."""
    cdef Py_ssize_t panel
    for panel in range(ceil_div(columns, PANEL)):
        pack_panel(source, depth, columns, target, panel)


cdef class Packing(Job):
    cdef Matrix source
    cdef Py_ssize_t depth, columns
    cdef float* target

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        pack_panel(self.source, self.depth, self.columns, self.target, item)


cdef int pack_in_parallel(
    Matrix source, Py_ssize_t depth, Py_ssize_t columns, float* target
) except -1:
    cdef Packing job = Packing.__new__(Packing)
    job.source, job.depth, job.columns, job.target = source, depth, columns, target
    return job.run(ceil_div(columns, PANEL), depth * columns / 4.0)
