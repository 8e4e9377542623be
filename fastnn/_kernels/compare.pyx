"""Compares every row of `a` with every row of `b`, a block at a time, while it is in cache.

Estimates (estimate.pyx) do the bulk. A table measures again (measure.pxd) the entries that have
cancelled. search.pyx builds on the same sweep.
"""

import numpy as np

cimport cython
from libc.math cimport isfinite
from libc.stdint cimport uint64_t
from numpy cimport ndarray

from fastnn._kernels.estimate cimport (
    Rows,
    distance_of,
    find_centre,
    gap_of,
    prepare,
    products,
    rows_from,
)
from fastnn._kernels.gemm cimport pack, packed_size, row_major, transposed
from fastnn._kernels.measure cimport (
    COSINE,
    L2,
    SQUARED,
    Metric,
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
    less,
    load,
    load_some,
    lowest_bit,
    round_up,
    splat,
    store,
    store_some,
    vec,
)

cdef enum:
    BLOCK_FLOATS = 1 << 16  # of `b` in a block, which stay in L2
    FEW = 6  # so few rows of `a` do not repay the preparing of `b`
    LITTLE = 1 << 16  # nor do so few terms in all
    DEEPEST = 1 << 16  # longer rows would need too much scratch
    SAMPLE = 16  # rows that the centre is chosen from
    TRUSTED = 16  # a gap is good to 1e-5 of itself while it exceeds its rows' size over this
    ROUNDED = 4096  # the same for one that is summed from the differences of prepared rows


@cython.final
cdef class Preparing(Job):
    cdef Comparison of

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Py_ssize_t first = item * STRIP, depth = self.of.depth
        prepare(
            self.of.metric, self.of.a + first * depth, min(self.of.rows - first, STRIP), depth,
            self.of.centre, rows_from(self.of.prepared, first, depth),
        )


cdef class Comparison(Job):
    """A work item is a group of rows of `a` against a shard of `b`. Subclasses take the results."""

    def __init__(self, metric, Py_ssize_t rows, b):
        """For `rows` rows in all against all of `b`, of which only a sample is read."""
        self.metric, self.depth = metric_named(metric), b.shape[1]
        self.width = min(round_up(ceil_div(BLOCK_FLOATS, self.depth), PANEL), WIDEST)
        cdef double terms = <double>rows * len(b) * round_up(self.depth, LANES)
        if rows <= FEW or len(b) <= FEW // 2 or terms <= LITTLE or self.depth > DEEPEST:
            return
        cdef ndarray sample = np.array(b[:: ceil_div(len(b), SAMPLE)], np.float32, order="C")
        self.centre_array = np.zeros(self.depth, np.float32)
        self.centre = data_of(self.centre_array)
        find_centre(self.metric, data_of(sample), len(sample), self.depth, <float*>self.centre)

    cdef int set_a(self, a) except -1:
        self.a_array, self.rows = a, len(a)
        self.a = floats(a, self.rows * self.depth)
        if not self.centre:
            return 0
        self.prepared_array = empty((self.rows * (self.depth + 3),))
        self.prepared = rows_in(data_of(self.prepared_array), self.rows, self.depth)
        cdef Preparing job = Preparing.__new__(Preparing)
        job.of = self
        return job.run(ceil_div(self.rows, STRIP), self.rows * (30 + self.depth / 4.0))

    cdef int sweep(self, b) except -1:
        self.columns = len(b)
        self.b = floats(b, self.columns * self.depth)
        cdef double cycles = (self.rows + 8.0) * self.columns * (1 + self.depth / (2.0 * LANES))
        cdef Py_ssize_t scratch = self.width * (2 * self.depth + 3 + STRIP) if self.centre else 0
        return self.run(self.groups * self.shards, cycles, scratch)

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Py_ssize_t group = item // self.shards, shard = item % self.shards, column, row
        cdef Py_ssize_t top = self.rows * group // self.groups
        cdef Py_ssize_t bottom = self.rows * (group + 1) // self.groups
        cdef Py_ssize_t share = round_up(ceil_div(self.columns, self.shards), PANEL)
        cdef Py_ssize_t end = min((shard + 1) * share, self.columns), columns, depth = self.depth
        cdef float* panels
        cdef Rows b
        for column from shard * share <= column < end by self.width:
            columns = min(end - column, self.width)
            if not self.centre:
                self.measure_all(Block(top, bottom - top, column, columns, shard))
                continue
            b = rows_in(scratch, self.width, depth)
            panels = b.mass + self.width
            prepare(self.metric, self.b + column * depth, columns, depth, self.centre, b)
            pack(transposed(row_major(b.data, depth)), depth, columns, panels)
            for row from top <= row < bottom by STRIP:
                self.estimate_all(
                    Block(row, min(bottom - row, STRIP), column, columns, shard),
                    b, panels, panels + packed_size(depth, columns),
                )

    cdef void measure_all(self, Block block) noexcept nogil:
        pass

    cdef void estimate_all(
        self, Block block, Rows b, const float* panels, float* scratch
    ) noexcept nogil:
        pass

    cdef float between(self, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
        cdef const float* a = self.a + i * self.depth
        cdef double distance = measure(self.metric, a, self.b + j * self.depth, self.depth)
        if not isfinite(distance):
            self.met_bad_value = True
        return distance


cdef inline Rows rows_in(float* memory, Py_ssize_t rows, Py_ssize_t depth) noexcept nogil:
    cdef float* terms = memory + rows * depth
    return Rows(memory, terms, terms + rows, terms + 2 * rows)


@cython.final
cdef class Table(Comparison):
    """Writes every distance."""

    cdef float* out
    cdef Py_ssize_t pitch

    def fill(self, a not None, b not None, float[:, :] out not None):
        """`out` is the part of a C-ordered table that belongs to these rows."""
        if out.shape[0] != len(a) or out.shape[1] != len(b):
            raise ValueError("out must have a row for each of a and a column for each of b")
        self.out, self.pitch = &out[0, 0], out.strides[0] // sizeof(float)
        self.set_a(a)
        self.shards = ceil_div(len(b), self.width)
        self.groups = min(ceil_div(8 * thread_count(), self.shards), ceil_div(self.rows, 4 * STRIP))
        self.sweep(b)

    cdef void measure_all(self, Block block) noexcept nogil:
        cdef Py_ssize_t i, j, count, depth = self.depth, end = block.column + block.columns
        cdef vec distances
        cdef uint64_t lanes
        for j from block.column <= j < end by LANES:
            count = min(end - j, LANES)
            for i in range(block.row, block.row + block.rows):
                distances = measure_lanes(
                    self.metric, self.a + i * depth, self.b + j * depth, NULL, count, depth
                )
                store_some(self.out + i * self.pitch + j, distances, count)
                lanes = lanes_without(trusted_lanes(self.metric, distances), count)
                while lanes:
                    self.measure_one(i, j + lowest_bit(lanes))
                    lanes &= lanes - 1

    cdef inline void measure_one(self, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
        self.out[i * self.pitch + j] = self.between(i, j)

    cdef void estimate_all(
        self, Block block, Rows b, const float* panels, float* scratch
    ) noexcept nogil:
        cdef Py_ssize_t i
        products(
            self.metric, self.prepared.data + block.row * self.depth, block.rows, panels,
            block.columns, self.depth, self.out + block.row * self.pitch + block.column, self.pitch,
        )
        for i in range(block.row, block.row + block.rows):
            if self.metric == L2:  # with a constant metric, the loop has no choices to make
                self.finish_row(L2, i, block, b)
            elif self.metric == COSINE:
                self.finish_row(COSINE, i, block, b)
            else:
                self.finish_row(self.metric, i, block, b)

    cdef inline void finish_row(
        self, Metric metric, Py_ssize_t i, Block block, Rows b
    ) noexcept nogil:
        cdef Rows a = rows_from(self.prepared, i, 0)
        cdef vec gap, term = splat(a.term[0]), size = splat(a.size[0]), mass = splat(a.mass[0])
        cdef float* out = self.out + i * self.pitch + block.column
        cdef Py_ssize_t[WIDEST] doubtful
        cdef Py_ssize_t j, left, count = 0
        cdef uint64_t lanes
        for j from 0 <= j < block.columns by LANES:
            left = min(block.columns - j, LANES)
            gap = gap_of(load_some(out + j, left), term, b.term + j)
            store_some(out + j, distance_of(metric, gap, mass, b.mass + j), left)
            lanes = lanes_without(less(size + load(b.size + j), gap * splat(TRUSTED)), left)
            while lanes:
                doubtful[count] = j + lowest_bit(lanes)
                count, lanes = count + 1, lanes & (lanes - 1)
        for j from 0 <= j < count by LANES:
            self.measure_listed(i, block, b, &doubtful[j], min(count - j, LANES))

    cdef void measure_listed(
        self, Py_ssize_t i, Block block, Rows b, const Py_ssize_t* columns, Py_ssize_t count
    ) noexcept nogil:
        """By differences: of the rows, or for the cosine of their directions, which are rounded."""
        cdef Py_ssize_t n, depth = self.depth
        cdef bint cosine = self.metric == COSINE
        cdef const float* a = <const float*>self.prepared.data if cosine else self.a
        cdef const float* rows = <const float*>b.data if cosine else self.b + block.column * depth
        cdef float* out = self.out + i * self.pitch + block.column
        cdef float[LANES] gaps
        cdef Metric metric = SQUARED if cosine else self.metric
        store(gaps, measure_lanes(metric, a + i * depth, rows, columns, count, depth))
        for n in range(count):
            if not cosine and gaps[n] >= 0:
                out[columns[n]] = gaps[n]
            elif cosine and gaps[n] * ROUNDED > self.prepared.size[i] + b.size[columns[n]] + 1e-4:
                out[columns[n]] = min(gaps[n] / 2, 2)
            else:
                self.measure_one(i, block.column + columns[n])
