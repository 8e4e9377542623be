"""Compares every row of `a` with every row of `b`, a block at a time, while it is in cache.

Estimates (estimate.pyx) do the bulk. A table measures again (measure.pxd) the entries that have
cancelled. search.pyx builds on the same sweep.
"""

from math import gcd

import numpy as np

cimport cython
cimport numpy as cnp
from libc.math cimport isfinite, sqrt
from libc.stdint cimport uint64_t

from fastnn._kernels.estimate cimport (
    DIFFERENCES,
    FINE_DIFFERENCES,
    PRODUCTS,
    Recipe,
    Rows,
    distance_of,
    find_centre,
    gap_of,
    prepare,
    products,
    rows_from,
    rows_in,
)
from fastnn._kernels.gemm cimport DEPTH_BLOCK, pack, packed_size, row_major, transposed
from fastnn._kernels.measure cimport (
    COSINE,
    L1,
    L2,
    SQUARED,
    Metric,
    by_minima,
    lanes_without,
    measure,
    measure_lanes,
    metric_named,
    trusted_lanes,
)
from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.parallel cimport Job, thread_count
from fastnn._kernels.simd cimport (
    LANES,
    PANEL,
    ceil_div,
    less_equal,
    load,
    load_some,
    lowest_bit,
    round_up,
    splat,
    store,
    store_some,
    vec,
)

cnp.import_array()

cdef enum:
    BLOCK_FLOATS = 1 << 16  # of `b` in a block, which stay in L2
    FEW = 6  # preparing a row costs about as much as measuring so many pairs
    LITTLE = 1 << 16  # so few terms in all do not repay any preparing
    DEEPEST = 1 << 16  # longer rows would need too much scratch
    SAMPLE = 16  # rows that the centre and the form are chosen from
    MUCH = 1 << 22  # terms that repay choosing the form
    RARE = 32  # measuring one pair in so many costs about what summing differences does
    TRUSTED = 16  # a gap is good to 1e-5 of itself while it exceeds its rows' size over this
    SHALLOW = 64  # the depth up to which that holds
    ROUNDED = 4096  # the same for one that is summed from the differences of prepared rows


def scattered(matrix, Py_ssize_t count):
    """A copy of up to `count` different rows. Steps of the golden ratio spread them evenly, whether
    the rows are sorted by kind or the kinds take turns."""
    rows = len(matrix)
    step = int(rows * 0.618034)
    while gcd(step, rows) != 1:
        step += 1
    return np.array(matrix[np.arange(min(count, rows)) * step % rows], np.float32, order="C")


cdef bint often_cancels(Recipe recipe, a, b, float trusted) except -1:
    """Whether the gaps between samples of both are often under their rows' size over `trusted`."""
    a, b = scattered(a, SAMPLE), scattered(b, SAMPLE)
    cdef Py_ssize_t i, j, count = 0, rows = len(a), columns = len(b), depth = recipe.depth
    memory = empty(((rows + columns) * (depth + 3),))
    cdef Rows left = rows_in(data_of(memory), rows + columns, depth)
    cdef Rows right = rows_from(left, rows, depth)
    cdef Metric metric = L1 if by_minima(recipe.metric) else SQUARED
    prepare(recipe, data_of(a), rows, left)
    prepare(recipe, data_of(b), columns, right)
    for i in range(rows):
        for j in range(columns):
            if i != j:  # which may be one row
                gap = measure(metric, left.data + i * depth, right.data + j * depth, depth)
                count += gap * trusted < left.size[i] + right.size[j]
    return count * RARE > rows * columns


cdef float* start_of(
    ndarray out, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t* pitch
) except NULL:
    """Of the part of a C-ordered table that belongs to these rows and columns."""
    if not (
        cnp.PyArray_TYPE(out) == cnp.NPY_FLOAT32
        and out.ndim == 2
        and out.shape[0] == rows
        and out.shape[1] == columns
        and out.strides[1] == sizeof(float)
    ):
        raise ValueError("out must have a row for each of a and a column for each of b")
    pitch[0] = out.strides[0] // sizeof(float)
    return data_of(out)


@cython.final
cdef class Preparing(Job):
    cdef Comparison of

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Recipe recipe = self.of.recipe
        cdef Py_ssize_t first = item * STRIP
        prepare(
            recipe, self.of.a + first * recipe.depth, min(self.of.rows - first, STRIP),
            rows_from(self.of.prepared, first, recipe.length),
        )


cdef class Comparison(Job):
    """A work item is a group of rows of `a` against a shard of `b`. Subclasses take the results."""

    cdef int plan(self, metric, a, b, float trusted, bint table) except -1:
        """For all of `a` and `b`, of which only samples are read. Products serve while gaps exceed
        their rows' size over `trusted`. In a `table`, the estimates are the results."""
        cdef Py_ssize_t depth = b.shape[1]
        cdef double pairs = <double>len(a) * len(b), terms = pairs * round_up(depth, LANES)
        cdef Recipe recipe = Recipe(metric_named(metric), PRODUCTS, depth, depth, NULL)
        if pairs > FEW * (len(a) + len(b) + 4 * SAMPLE) and terms > LITTLE and depth <= DEEPEST:
            sample = np.array(b[:: ceil_div(len(b), SAMPLE)], np.float32, order="C")
            self.centre_array = np.zeros(depth, np.float32)
            recipe.centre = data_of(self.centre_array)
            find_centre(recipe.metric, data_of(sample), len(sample), depth, <float*>recipe.centre)
            if terms > MUCH and often_cancels(recipe, a, b, trusted):
                self.centre_array.fill(0)
                recipe.form = DIFFERENCES
                if table and recipe.metric == COSINE:
                    recipe.form, recipe.length = FINE_DIFFERENCES, 2 * depth
        self.recipe = recipe
        self.width = min(round_up(ceil_div(BLOCK_FLOATS, recipe.length), PANEL), WIDEST)
        return 0

    cdef int set_a(self, a) except -1:
        cdef Py_ssize_t length = self.recipe.length
        self.a_array, self.rows = a, len(a)
        self.a = floats(a, self.rows * self.recipe.depth)
        if not self.recipe.centre:
            return 0
        self.prepared_array = empty((self.rows * (length + 3),))
        self.prepared = rows_in(data_of(self.prepared_array), self.rows, length)
        cdef Preparing job = Preparing.__new__(Preparing)
        job.of = self
        return job.run(ceil_div(self.rows, STRIP), self.rows * (30 + length / 4.0))

    cdef int set_b(self, b) except -1:
        self.columns = len(b)
        self.b = floats(b, self.columns * self.recipe.depth)
        return 0

    cdef int sweep(self, b) except -1:
        cdef Py_ssize_t length = self.recipe.length
        self.set_b(b)
        cdef double cycles = (self.rows + 8.0) * self.columns * (1 + length / (2.0 * LANES))
        cdef Py_ssize_t scratch = self.width * (2 * length + 3 + STRIP) if self.recipe.centre else 0
        return self.run(self.groups * self.shards, cycles, scratch)

    cdef Block block_of(self, Py_ssize_t item) noexcept nogil:
        """All of a work item. The last shards may be empty."""
        cdef Py_ssize_t group = item // self.shards, shard = item % self.shards
        cdef Py_ssize_t top = self.rows * group // self.groups
        cdef Py_ssize_t bottom = self.rows * (group + 1) // self.groups
        cdef Py_ssize_t share = round_up(ceil_div(self.columns, self.shards), PANEL)
        cdef Py_ssize_t start = min(shard * share, self.columns)
        return Block(top, bottom - top, start, min(self.columns - start, share), shard)

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Block whole = self.block_of(item)
        cdef Py_ssize_t top = whole.row, bottom = top + whole.rows, shard = whole.shard
        cdef Py_ssize_t row, column, columns, end = whole.column + whole.columns
        cdef Py_ssize_t length = self.recipe.length
        cdef float* panels
        cdef Rows b
        for column from whole.column <= column < end by self.width:
            columns = min(end - column, self.width)
            if not self.recipe.centre:
                self.measure_all(Block(top, bottom - top, column, columns, shard))
                continue
            b = rows_in(scratch, self.width, length)
            panels = b.mass + self.width
            prepare(self.recipe, self.b + column * self.recipe.depth, columns, b)
            pack(transposed(row_major(b.data, length)), length, columns, panels)
            for row from top <= row < bottom by STRIP:
                self.estimate_all(
                    Block(row, min(bottom - row, STRIP), column, columns, shard),
                    b, panels, panels + packed_size(length, columns),
                )

    cdef void measure_all(self, Block block) noexcept nogil:
        pass

    cdef void estimate_all(
        self, Block block, Rows b, const float* panels, float* scratch
    ) noexcept nogil:
        pass

    cdef float between(self, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
        cdef Py_ssize_t depth = self.recipe.depth
        cdef const float* a = self.a + i * depth
        cdef double distance = measure(self.recipe.metric, a, self.b + j * depth, depth)
        if not isfinite(distance):
            self.met_bad_value = True
        return distance


@cython.final
cdef class Table(Comparison):
    """Writes every distance."""

    cdef float* out
    cdef Py_ssize_t pitch
    cdef float trusted

    def __init__(self, metric, a, b):
        # A product's rounding grows as the root of its depth, up to that of the tile's longest sum.
        self.trusted = TRUSTED * sqrt(SHALLOW / <double>min(max(b.shape[1], SHALLOW), DEPTH_BLOCK))
        self.plan(metric, a, b, self.trusted, True)

    def fill(self, a not None, b not None, ndarray out not None):
        self.out = start_of(out, len(a), len(b), &self.pitch)
        self.set_a(a)
        self.shards = ceil_div(len(b), self.width)
        cdef Py_ssize_t least = 4 * STRIP if self.recipe.centre else FEW  # each prepares `b` anew
        self.groups = min(ceil_div(8 * thread_count(), self.shards), ceil_div(self.rows, least))
        self.sweep(b)

    cdef void measure_all(self, Block block) noexcept nogil:
        """The lanes run along the rows of the table, or down them if they are short."""
        cdef Py_ssize_t i, j, bottom = block.row + block.rows, end = block.column + block.columns
        if block.columns <= FEW < block.rows:
            for i from block.row <= i < bottom by LANES:
                for j in range(block.column, end):
                    self.measure_run(i, j, min(bottom - i, LANES), True)
        else:
            for j from block.column <= j < end by LANES:
                for i in range(block.row, bottom):
                    self.measure_run(i, j, min(end - j, LANES), False)

    cdef inline void measure_run(
        self, Py_ssize_t i, Py_ssize_t j, Py_ssize_t count, bint down
    ) noexcept nogil:
        cdef Metric metric = self.recipe.metric
        cdef Py_ssize_t n, depth = self.recipe.depth
        cdef const float* a = self.a + i * depth
        cdef const float* b = self.b + j * depth
        cdef float* out = self.out + i * self.pitch + j
        cdef float[LANES] column
        cdef vec run = measure_lanes(metric, b if down else a, a if down else b, NULL, count, depth)
        if down:
            store(column, run)
            for n in range(count):
                out[n * self.pitch] = column[n]
        else:
            store_some(out, run, count)
        cdef uint64_t lanes = lanes_without(trusted_lanes(metric, run), count)
        while lanes:
            n, lanes = lowest_bit(lanes), lanes & (lanes - 1)
            self.measure_one(i + n if down else i, j if down else j + n)

    cdef inline void measure_one(self, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
        self.out[i * self.pitch + j] = self.between(i, j)

    cdef void estimate_all(
        self, Block block, Rows b, const float* panels, float* scratch
    ) noexcept nogil:
        cdef float* row = self.out + block.row * self.pitch + block.column
        cdef Py_ssize_t i, pitch = self.pitch
        if block.columns <= PANEL:  # in place, a row's loads would wait for the last one's stores
            row, pitch = scratch, PANEL
        products(
            self.recipe, self.prepared.data + block.row * self.recipe.length, block.rows, panels,
            block.columns, row, pitch,
        )
        for i in range(block.row, block.row + block.rows):
            if self.recipe.metric == L2:  # with a constant metric, the loop has no choices to make
                self.finish_row(L2, i, block, b, row)
            elif self.recipe.metric == COSINE:
                self.finish_row(COSINE, i, block, b, row)
            else:
                self.finish_row(self.recipe.metric, i, block, b, row)
            row += pitch

    cdef inline void finish_row(
        self, Metric metric, Py_ssize_t i, Block block, Rows b, const float* row
    ) noexcept nogil:
        cdef Rows a = rows_from(self.prepared, i, 0)
        cdef vec trusted = splat(self.trusted)
        cdef vec gap, term = splat(a.term[0]), size = splat(a.size[0]), mass = splat(a.mass[0])
        cdef float* out = self.out + i * self.pitch + block.column
        cdef Py_ssize_t[WIDEST] doubtful
        cdef Py_ssize_t j, left, count = 0
        cdef uint64_t lanes
        for j from 0 <= j < block.columns by LANES:
            left = min(block.columns - j, LANES)
            gap = gap_of(load_some(row + j, left), term, b.term + j)
            store_some(out + j, distance_of(metric, gap, mass, b.mass + j), left)
            lanes = lanes_without(less_equal(size + load(b.size + j), gap * trusted), left)
            while lanes:
                doubtful[count] = j + lowest_bit(lanes)
                count, lanes = count + 1, lanes & (lanes - 1)
        for j from 0 <= j < count by LANES:
            self.measure_listed(i, block, b, &doubtful[j], min(count - j, LANES))

    cdef void measure_listed(
        self, Py_ssize_t i, Block block, Rows b, const Py_ssize_t* columns, Py_ssize_t count
    ) noexcept nogil:
        """By differences: of the rows, or for the cosine of their directions, which are rounded."""
        cdef Py_ssize_t n, depth = self.recipe.depth
        cdef bint cosine = self.recipe.metric == COSINE and self.recipe.form == PRODUCTS
        cdef const float* a = <const float*>self.prepared.data if cosine else self.a
        cdef const float* rows = <const float*>b.data if cosine else self.b + block.column * depth
        cdef float* out = self.out + i * self.pitch + block.column
        cdef float[LANES] gaps
        cdef Metric metric = SQUARED if cosine else self.recipe.metric
        store(gaps, measure_lanes(metric, a + i * depth, rows, columns, count, depth))
        for n in range(count):
            if self.recipe.metric != COSINE and gaps[n] >= 0:
                out[columns[n]] = gaps[n]
            elif cosine and gaps[n] * ROUNDED > self.prepared.size[i] + b.size[columns[n]] + 1e-4:
                out[columns[n]] = min(gaps[n] / 2, 2)
            else:
                self.measure_one(i, block.column + columns[n])
