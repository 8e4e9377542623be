"""Compares every row of `a` with every row of `b`, a block at a time, while it is in cache.

Estimates (estimate.pyx) do the bulk. A table measures again (measure.pxd) the entries that have
cancelled. A search uses estimates only to rule rows out and measures all that it keeps, so its
answer does not depend on how the work is cut.
"""

import numpy as np

cimport cython
from libc.math cimport INFINITY, isfinite
from numpy cimport ndarray

from fastnn._kernels.estimate cimport (
    Rows,
    all_lanes,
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
    JACCARD,
    L1,
    L2,
    SQUARED,
    Metric,
    measure,
    metric_named,
)
from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.parallel cimport Job, thread_count
from fastnn._kernels.simd cimport (
    LANES,
    PANEL,
    ceil_div,
    choose,
    less,
    load,
    load_some,
    mask,
    round_up,
    splat,
    store,
    store_some,
    vec,
)

cdef enum:
    STRIP = 24  # rows of `a` in a block
    WIDEST = 512  # rows of `b` in a block...
    BLOCK_FLOATS = 1 << 16  # ...and their floats, which stay in L2
    FEW = 4  # so few rows on either side do not repay the preparing of the other
    DEEPEST = 1 << 16  # longer rows would need too much scratch
    SAMPLE = 16  # rows that the centre is chosen from
    TRUSTED = 16  # a gap is good to 1e-5 of itself while it exceeds its rows' size over this
    GROUP = 1024  # most queries in a work item

cdef struct Block:
    Py_ssize_t row, rows, column, columns  # of `a`, and of `b`
    Py_ssize_t shard

cdef struct Neighbour:
    float distance
    Py_ssize_t index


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

    cdef Metric metric
    cdef const float* a
    cdef const float* b
    cdef const float* centre  # NULL if every distance is measured
    cdef Rows prepared  # a
    cdef Py_ssize_t rows, columns, depth, width, groups, shards
    cdef ndarray centre_array, prepared_array, a_array

    def __init__(self, metric, Py_ssize_t rows, b):
        """For `rows` rows in all against all of `b`, of which only a sample is read."""
        self.metric, self.depth = metric_named(metric), b.shape[1]
        self.width = min(round_up(ceil_div(BLOCK_FLOATS, self.depth), PANEL), WIDEST)
        if min(rows, len(b)) <= FEW or self.depth > DEEPEST:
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

    cdef inline double between(self, Metric metric, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
        return measure(metric, self.a + i * self.depth, self.b + j * self.depth, self.depth)


cdef inline Rows rows_in(float* memory, Py_ssize_t rows, Py_ssize_t depth) noexcept nogil:
    cdef float* terms = memory + rows * depth
    return Rows(memory, terms, terms + rows, terms + 2 * rows)


cdef inline int lanes_without(mask condition, Py_ssize_t left, int* lanes) noexcept nogil:
    """Lists the first `left` lanes' numbers where `condition` is false, and counts them."""
    cdef float[LANES] holds
    cdef int lane, count = 0
    store(holds, choose(condition, splat(1), splat(0)))
    for lane in range(LANES):
        lanes[count] = lane
        count += (holds[lane] == 0) & (lane < left)
    return count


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
        cdef Py_ssize_t i, j
        for i in range(block.row, block.row + block.rows):
            for j in range(block.column, block.column + block.columns):
                self.out[i * self.pitch + j] = self.between(self.metric, i, j)

    cdef void estimate_all(
        self, Block block, Rows b, const float* panels, float* scratch
    ) noexcept nogil:
        cdef Py_ssize_t i
        products(
            self.metric, self.prepared.data + block.row * self.depth, block.rows, panels,
            block.columns, self.depth, self.out + block.row * self.pitch + block.column, self.pitch,
        )
        for i in range(block.row, block.row + block.rows):
            self.finish_row(i, block, b)

    cdef inline void finish_row(self, Py_ssize_t i, Block block, Rows b) noexcept nogil:
        cdef Metric metric = self.metric
        cdef Rows a = rows_from(self.prepared, i, 0)
        cdef vec gap, term = splat(a.term[0]), size = splat(a.size[0]), mass = splat(a.mass[0])
        cdef float* out = self.out + i * self.pitch + block.column
        cdef int[LANES] lanes
        cdef Py_ssize_t j, n, left
        cdef mask trusted
        for j from 0 <= j < block.columns by LANES:
            left = block.columns - j
            gap = gap_of(load_some(out + j, left), term, b.term + j)
            store_some(out + j, distance_of(metric, gap, mass, b.mass + j), left)
            trusted = less(size + load(b.size + j), gap * splat(TRUSTED))
            if not all_lanes(trusted):
                for n in range(lanes_without(trusted, left, lanes)):
                    out[j + lanes[n]] = self.between(metric, i, block.column + j + lanes[n])


cdef inline bint nearer(Neighbour a, Neighbour b) noexcept nogil:
    return (a.distance < b.distance) | ((a.distance == b.distance) & (a.index < b.index))


cdef void replace_farthest(Neighbour* heap, Py_ssize_t size, Neighbour new) noexcept nogil:
    """In a binary heap with the farthest on top."""
    cdef Py_ssize_t at = 0, child = 1
    while child < size:
        if child + 1 < size:
            child += nearer(heap[child], heap[child + 1])
        if not nearer(new, heap[child]):
            break
        heap[at] = heap[child]
        at, child = child, 2 * child + 1
    heap[at] = new


@cython.final
cdef class Search(Comparison):
    """Keeps each query's `k` nearest rows. Call `start`, `scan` for each part, then `finish`."""

    cdef Neighbour[:, :, ::1] heaps  # (shards, queries, k)
    cdef Py_ssize_t k, first  # the index of the first row of the part in hand
    cdef float slack  # bounds a gap's error, as a share of its rows' size
    cdef readonly bint met_non_finite

    def start(self, queries not None, Py_ssize_t k, Py_ssize_t database_rows):
        cdef Py_ssize_t threads = thread_count()
        self.set_a(queries)
        self.k, self.slack = k, (min(self.depth, 512) + self.depth / 128.0 + 32) * 2.0 ** -23
        # Each group prepares the database anew, and each shard fills heaps of its own.
        self.groups = min(round_up(ceil_div(self.rows, GROUP), threads), ceil_div(self.rows, 256))
        self.shards = min(ceil_div(threads, self.groups), ceil_div(database_rows, 4 * k + PANEL))
        layout = np.dtype([("distance", np.float32), ("index", np.intp)], align=True)
        heaps = np.empty((self.shards, self.rows, k), layout)
        heaps["distance"], heaps["index"] = INFINITY, database_rows
        self.heaps = heaps

    def scan(self, part not None, Py_ssize_t first):
        self.first = first
        self.sweep(part)

    def finish(self, float[:, ::1] distances not None, Py_ssize_t[:, ::1] indices not None):
        cdef Ranking job = Ranking.__new__(Ranking)
        job.heaps, job.distances, job.indices = self.heaps, distances, indices
        job.run(self.rows, 50.0 * self.rows * self.k * self.shards)

    cdef inline void offer(
        self, Metric metric, Neighbour* heap, Py_ssize_t i, Py_ssize_t j
    ) noexcept nogil:
        cdef double distance = self.between(metric, i, j)
        cdef Neighbour candidate = Neighbour(distance, self.first + j)
        if not isfinite(distance):
            self.met_non_finite = True
        elif candidate.distance <= heap.distance and nearer(candidate, heap[0]):
            replace_farthest(heap, self.k, candidate)

    cdef inline void offer_all(self, Metric metric, Block block) noexcept nogil:
        cdef Py_ssize_t i, j
        for i in range(block.row, block.row + block.rows):
            for j in range(block.column, block.column + block.columns):
                self.offer(metric, &self.heaps[block.shard, i, 0], i, j)

    cdef void measure_all(self, Block block) noexcept nogil:
        if self.metric == L2:  # with a constant metric, the loop has no choices to make
            self.offer_all(L2, block)
        elif self.metric == COSINE:
            self.offer_all(COSINE, block)
        elif self.metric == L1:
            self.offer_all(L1, block)
        else:
            self.offer_all(self.metric, block)

    cdef void estimate_all(
        self, Block block, Rows b, const float* panels, float* scratch
    ) noexcept nogil:
        cdef Py_ssize_t i
        products(
            self.metric, self.prepared.data + block.row * self.depth, block.rows, panels,
            block.columns, self.depth, scratch, self.width,
        )
        for i in range(block.rows):
            if self.metric == JACCARD:
                self.sift_row(JACCARD, block.row + i, block, b, scratch + i * self.width)
            else:
                self.sift_row(SQUARED, block.row + i, block, b, scratch + i * self.width)

    cdef inline vec bar(self, const Neighbour* heap) noexcept nogil:
        """What a row must get under: a gap, but for Jaccard a distance."""
        if self.metric == L2:
            return splat(heap.distance * heap.distance)
        return splat(2 * heap.distance if self.metric == COSINE else heap.distance)

    cdef inline void sift_row(
        self, Metric scale, Py_ssize_t i, Block block, Rows b, const float* row
    ) noexcept nogil:
        cdef Rows a = rows_from(self.prepared, i, 0)
        cdef Neighbour* heap = &self.heaps[block.shard, i, 0]
        cdef vec least, slack = splat(self.slack), mass = splat(a.mass[0]), bar = self.bar(heap)
        cdef vec term = splat(a.term[0] - self.slack * a.size[0])
        cdef int[LANES] lanes
        cdef Py_ssize_t j, n
        cdef mask beyond
        for j from 0 <= j < block.columns by LANES:
            least = gap_of(load(row + j), term, b.term + j) - slack * load(b.size + j)
            if scale == JACCARD:
                least = choose(less(least, splat(0)), splat(0), least)
            beyond = less(bar, distance_of(scale, least, mass, b.mass + j))
            if not all_lanes(beyond):
                for n in range(lanes_without(beyond, block.columns - j, lanes)):
                    self.offer(self.metric, heap, i, block.column + j + lanes[n])
                bar = self.bar(heap)


@cython.final
cdef class Ranking(Job):
    """Merges a query's heaps, and empties the result, farthest first."""

    cdef Neighbour[:, :, ::1] heaps
    cdef float[:, ::1] distances
    cdef Py_ssize_t[:, ::1] indices

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Neighbour* heap = &self.heaps[0, item, 0]
        cdef Py_ssize_t shard, n, k = self.heaps.shape[2]
        for shard in range(1, self.heaps.shape[0]):
            for n in range(k):
                if nearer(self.heaps[shard, item, n], heap[0]):
                    replace_farthest(heap, k, self.heaps[shard, item, n])
        for n in range(k - 1, -1, -1):
            self.distances[item, n], self.indices[item, n] = heap.distance, heap.index
            replace_farthest(heap, n, heap[n])
