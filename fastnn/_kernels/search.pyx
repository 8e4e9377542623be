"""Exact nearest neighbours. Estimates only rule rows out; every row that is kept is measured, so
the answer does not depend on how the work is cut."""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memmove

from fastnn._kernels.compare cimport STRIP, Block, Comparison
from fastnn._kernels.estimate cimport PRODUCTS, Rows, distance_of, gap_of, products, rows_from
from fastnn._kernels.measure cimport (
    COSINE,
    JACCARD,
    L2,
    SQUARED,
    Metric,
    lanes_without,
    measure_lanes,
)
from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.parallel cimport Job, thread_count
from fastnn._kernels.shortlist cimport (
    Key,
    Shortlist,
    distance_in,
    enlist,
    index_in,
    partition,
    select,
)
from fastnn._kernels.simd cimport (
    LANES,
    PANEL,
    at_least,
    at_most,
    ceil_div,
    choose,
    first_lane,
    first_lanes,
    lane_max,
    less,
    less_equal,
    load,
    lowest_bit,
    round_up,
    splat,
    store,
    vec,
)

from fastnn._kernels.compare import scattered

cnp.import_array()

cdef enum:
    GROUP = 1024  # most queries in a work item
    SMALL_SORT = 12
    TRUSTED = 1024  # products rule rows out while gaps exceed their rows' size over this
    SCOUTS = 32  # rows in a sample of the database, for each neighbour


cdef class Search(Comparison):
    """Keeps each query's `k` nearest rows. Call `start`, `scan` for each part, then `finish`."""

    def scouts(self, database, Py_ssize_t k, Py_ssize_t most_floats):
        """A sample that is worth searching first for a `reach`, or None."""
        return None

    def start(self, queries not None, Py_ssize_t k, Py_ssize_t database_rows, reach=None):
        """`reach` gives each query a distance within which `k` rows are known to lie."""
        cdef Py_ssize_t i, shard, threads = thread_count()
        self.set_a(queries)
        cdef const float* reaches = floats(reach, self.rows)
        self.k, self.met_bad_value = k, False
        # Each group prepares the database anew, and each shard fills shortlists of its own. From
        # this many queries on, one more group is cheaper than one more shard.
        cdef Py_ssize_t enough = min(STRIP + database_rows * self.recipe.depth // (256 * k), 256)
        self.groups = round_up(ceil_div(self.rows, GROUP), threads)
        self.groups = min(self.groups, ceil_div(self.rows, enough))
        self.shards = min(ceil_div(threads, self.groups), ceil_div(database_rows, 4 * k + PANEL))
        cdef Py_ssize_t lists = self.shards * self.rows
        self.memory = empty((lists, (sizeof(Shortlist) + 2 * k * sizeof(Key)) // sizeof(float)))
        self.lists = <Shortlist*>data_of(self.memory)
        cdef Key* keys = <Key*>(self.lists + lists)
        for i in range(self.rows):
            for shard in range(self.shards):
                list_of(self, shard, i)[0] = Shortlist(keys, 0, reaches[i] if reaches else INFINITY)
                keys += 2 * k

    def scan(self, part not None, Py_ssize_t first):
        self.first = first
        self.sweep(part)

    def finish(self, distances not None, cnp.ndarray indices not None):
        cdef Ranking job = Ranking.__new__(Ranking)
        if not (
            cnp.PyArray_TYPE(indices) == cnp.NPY_INTP
            and cnp.PyArray_ISCARRAY(indices)
            and cnp.PyArray_SIZE(indices) == self.rows * self.k
        ):
            raise ValueError("indices must be a C-ordered array of intp, shaped as distances")
        job.search, job.indices = self, <Py_ssize_t*>cnp.PyArray_DATA(indices)
        job.distances = floats(distances, self.rows * self.k)
        job.run(ceil_div(self.rows, STRIP), 50.0 * self.rows * self.k * self.shards)


@cython.final
cdef class ProductSearch(Search):
    """For rows of any length, with a lane for each row of the database."""

    cdef float slack  # bounds a gap's error, as a share of its rows' size

    def __init__(self, metric, queries, database):
        self.plan(metric, queries, database, TRUSTED, False)
        cdef Py_ssize_t depth = self.recipe.depth
        self.slack = (min(depth, 512) + depth / 128.0 + 32) * 2.0 ** -23

    def scouts(self, database, Py_ssize_t k, Py_ssize_t most_floats):
        """The rows of a far, tight cluster all but tie, so each is measured until nearer ones are
        known."""
        if self.recipe.form == PRODUCTS:
            return None
        if SCOUTS * k > min(len(database) // 8, most_floats // self.recipe.depth):
            return None
        return scattered(database, SCOUTS * k)

    cdef void offer(
        self, Shortlist* nearest, Py_ssize_t i, Py_ssize_t j, uint64_t lanes
    ) noexcept nogil:
        """Measures the rows from `j` on that `lanes` has a bit for."""
        cdef Py_ssize_t row
        while lanes:
            row = j + lowest_bit(lanes)
            enlist(nearest, self.k, self.between(i, row), self.first + row)
            lanes &= lanes - 1

    cdef void measure_all(self, Block block) noexcept nogil:
        cdef Py_ssize_t i, j, count, depth = self.recipe.depth, end = block.column + block.columns
        cdef Shortlist* nearest
        cdef vec rough, error
        cdef uint64_t lanes
        for j from block.column <= j < end by LANES:
            count = min(end - j, LANES)
            for i in range(block.row, block.row + block.rows):
                nearest = list_of(self, block.shard, i)
                rough = measure_lanes(
                    self.recipe.metric, self.a + i * depth, self.b + j * depth, NULL, count, depth
                )
                error = splat(self.slack) * (splat(1) if self.recipe.metric == COSINE else rough)
                if nearest.reach == INFINITY and self.k < count:
                    nearest.reach = kth_least(lesser(rough + error, splat(INFINITY), count), self.k)
                lanes = lanes_without(less(splat(nearest.reach), rough - error), count)
                if lanes:
                    self.offer(nearest, i, j, lanes)

    cdef void estimate_all(
        self, Block block, Rows b, const float* panels, float* scratch
    ) noexcept nogil:
        products(
            self.recipe, self.prepared.data + block.row * self.recipe.length, block.rows, panels,
            block.columns, scratch, self.width,
        )
        if self.recipe.metric == JACCARD:
            self.sift(JACCARD, block, b, scratch)
        else:
            self.sift(SQUARED, block, b, scratch)

    cdef inline void sift(self, Metric scale, Block block, Rows b, float* rows) noexcept nogil:
        """The reaches get a pass of their own, in which the processor can overlap several."""
        cdef Shortlist* lists = list_of(self, block.shard, block.row)
        cdef Py_ssize_t i
        cdef Rows a
        for i in range(block.rows if self.k <= LANES else 0):
            if lists[i].reach == INFINITY:
                a = rows_from(self.prepared, block.row + i, 0)
                lists[i].reach = self.first_reach(scale, a, block.columns, b, rows + i * self.width)
        for i in range(block.rows):
            self.sift_row(scale, block.row + i, block, b, rows + i * self.width)

    cdef inline float widened(self, float distance) noexcept nogil:
        """Allows for the errors that do not scale with the rows' size: the sums' relative ones,
        which for a cosine are relative to 1, and the rounding of directions."""
        if self.recipe.metric == COSINE and self.recipe.form != PRODUCTS:
            distance = (sqrt(distance) + 4e-7) ** 2 * (1 + 20 * self.slack)
        return distance * (1 + self.slack) + <float>1e-37

    cdef inline vec bar(self, const Shortlist* nearest) noexcept nogil:
        """What a row must get under: a gap, but for Jaccard a distance."""
        if nearest.reach < 0:
            return splat(-INFINITY)
        cdef float reach = self.widened(nearest.reach)
        if self.recipe.metric == L2:
            return splat(reach * reach)
        return splat(2 * reach if self.recipe.metric == COSINE else reach)

    cdef inline void sift_row(
        self, Metric scale, Py_ssize_t i, Block block, Rows b, const float* row
    ) noexcept nogil:
        cdef Rows a = rows_from(self.prepared, i, 0)
        cdef Shortlist* nearest = list_of(self, block.shard, i)
        cdef vec least, bar = self.bar(nearest)
        cdef float slack = -self.slack
        cdef vec term = splat(a.term[0] + slack * a.size[0]), mass = splat(a.mass[0])
        cdef Py_ssize_t j
        cdef uint64_t lanes
        for j from 0 <= j < block.columns by LANES:
            least = bound(scale, slack, term, mass, b, row, j)
            if lanes_without(less(bar, least), LANES):
                lanes = lanes_without(less(bar, least), min(block.columns - j, LANES))
                self.offer(nearest, i, block.column + j, lanes)
                bar = self.bar(nearest)

    cdef inline float first_reach(
        self, Metric scale, Rows a, Py_ssize_t columns, Rows b, const float* row
    ) noexcept nogil:
        """A reach from estimates alone, which spares measuring whatever happens to come first."""
        cdef vec most, best = splat(INFINITY), mass = splat(a.mass[0])
        cdef vec term = splat(a.term[0] + self.slack * a.size[0])
        cdef Py_ssize_t j, whole = columns & -LANES
        for j from 0 <= j < whole by LANES:
            best = at_most(best, bound(scale, self.slack, term, mass, b, row, j))  # ignores NaN
        if whole < columns:
            most = bound(scale, self.slack, term, mass, b, row, whole)
            best = lesser(most, best, columns - whole)
        cdef float reach = kth_least(best, self.k)
        if self.recipe.metric == L2:
            reach = sqrt(reach)
        return self.widened(reach / 2 if self.recipe.metric == COSINE else reach)


cdef inline vec bound(
    Metric scale, float slack, vec term, vec mass, Rows b, const float* row, Py_ssize_t j
) noexcept nogil:
    """Of the gaps from column `j` on, or of Jaccard's distances: the upper one, or for a negative
    `slack` the lower one. `term` includes the query's share of the slack."""
    cdef vec gap = gap_of(load(row + j), term, b.term + j) + splat(slack) * load(b.size + j)
    if scale == JACCARD:
        return distance_of(JACCARD, at_least(gap, splat(0)), mass, b.mass + j)
    return gap


cdef inline vec lesser(vec new, vec old, Py_ssize_t left) noexcept nogil:
    """Ignores NaN in `new`, and its lanes past the first `left`."""
    return choose(less(new, old) & first_lanes(left), new, old)


cdef inline float kth_least(vec values, Py_ssize_t k) noexcept nogil:
    cdef float[LANES] lanes
    cdef vec ranks = splat(0)
    cdef int lane
    if k > 1:
        store(lanes, values)
        for lane in range(LANES):
            ranks = ranks + choose(less_equal(splat(lanes[lane]), values), splat(1), splat(0))
        values = choose(less(ranks, splat(k)), splat(INFINITY), values)
    return -first_lane(lane_max(-values))


cdef void sort(Key* keys, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef Key low, key
    while count > SMALL_SORT:
        i = partition(keys, count)
        sort(keys, i)
        keys, count = keys + i + 1, count - i - 1
    for i in range(1, count):  # insertion, without a branch
        key = keys[i]
        for j in range(i):
            low = min(keys[j], key)
            keys[j], key = low, keys[j] ^ key ^ low
        keys[i] = key


@cython.final
cdef class Ranking(Job):
    """Merges each query's shortlists, and writes the `k` nearest in order."""

    cdef Search search
    cdef float* distances
    cdef Py_ssize_t* indices

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Py_ssize_t i, n, shard, count, k = self.search.k
        cdef Shortlist* nearest
        cdef Key* keys
        for i in range(item * STRIP, min((item + 1) * STRIP, self.search.rows)):
            keys, count = list_of(self.search, 0, i).keys, list_of(self.search, 0, i).count
            for shard in range(1, self.search.shards):
                nearest = list_of(self.search, shard, i)
                memmove(keys + count, nearest.keys, nearest.count * sizeof(Key))
                count += nearest.count
            if count > SMALL_SORT:
                select(keys, count, k)
                count = k
            sort(keys, count)
            for n in range(k):
                self.distances[i * k + n] = distance_in(keys[n])
                self.indices[i * k + n] = index_in(keys[n])
                if self.distances[i * k + n] == INFINITY:
                    self.search.met_bad_value = True
