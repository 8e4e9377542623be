"""Tables and searches for short rows, on bundles (bundles.pyx) in place of products."""

cimport cython
from libc.math cimport INFINITY, NAN, isnan
from libc.stdint cimport uint64_t
from numpy cimport ndarray

from fastnn._kernels.bundles cimport LONGEST, Bundle, bundle, write_distances
from fastnn._kernels.compare cimport Block, Comparison, start_of
from fastnn._kernels.estimate cimport DIFFERENCES, Recipe
from fastnn._kernels.measure cimport (
    COSINE,
    JACCARD,
    L2,
    SQUARED,
    Metric,
    lanes_without,
    metric_named,
)
from fastnn._kernels.parallel cimport thread_count
from fastnn._kernels.search cimport Search, list_of
from fastnn._kernels.shortlist cimport Shortlist, enlist
from fastnn._kernels.simd cimport (
    LANES,
    at_least,
    at_most,
    ceil_div,
    choose,
    equal,
    is_nan,
    lane_numbers,
    less,
    less_equal,
    load,
    load_some,
    lowest_bit,
    mask,
    splat,
    store,
    to_float,
    vec,
)

cdef enum:
    WIDTH = 2048  # rows of `b` that are bundled at a time
    LEAST_ROWS = 64  # of `a` in a table's work item, which bundles its `b` anew
    BUNDLES = 8  # of `a` at a time
    QUERIES = 2 * LANES  # searched side by side
    LEAST_QUERIES = 8  # that repay bundling the database
    MOST_NEIGHBOURS = 64  # bounding k distances takes k^2 steps
    CLASSES = 4  # of rows, for each neighbour
    RUN = 4  # rows whose lanes fit one word of bits


cdef bint is_short(Metric metric, Py_ssize_t depth) noexcept:
    return depth <= (LONGEST // 2 if metric == COSINE else LONGEST)


cdef Recipe recipe_for(metric, Py_ssize_t depth) except *:
    if not is_short(metric_named(metric), depth):
        raise ValueError(f"rows of {depth} values do not fit a bundle")
    return Recipe(metric_named(metric), DIFFERENCES, depth, depth, NULL)


def suits_table(metric, ndarray a not None, ndarray b not None):
    """Whether to use a `PointTable`. A single row does not repay bundling the others."""
    return is_short(metric_named(metric), b.shape[1]) and min(len(a), len(b)) > 1


def suits_search(metric, ndarray queries not None, Py_ssize_t k):
    """Whether to use a `PointSearch`."""
    if len(queries) < LEAST_QUERIES or k > MOST_NEIGHBOURS:
        return False
    return is_short(metric_named(metric), queries.shape[1])


cdef inline Py_ssize_t bundle_floats(Py_ssize_t rows) noexcept nogil:
    return rows // LANES * sizeof(Bundle) // sizeof(float)


cdef double cycles_of(Comparison job) noexcept:
    return (job.rows + 16.0) * (job.columns + LANES) * (2 + job.recipe.depth / 2.0) / LANES


@cython.final
cdef class PointTable(Comparison):
    """Used as a `Table` is."""

    cdef float* out
    cdef Py_ssize_t pitch

    def __init__(self, metric, a, b):
        self.recipe = recipe_for(metric, b.shape[1])

    def fill(self, a not None, b not None, ndarray out not None):
        self.set_a(a)
        self.set_b(b)
        self.out = start_of(out, self.rows, self.columns, &self.pitch)
        self.shards = ceil_div(self.columns, WIDTH)
        self.groups = ceil_div(8 * thread_count(), self.shards)
        self.groups = min(self.groups, ceil_div(self.rows, LEAST_ROWS))
        self.run(self.groups * self.shards, cycles_of(self), bundle_floats(WIDTH))

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Block block = self.block_of(item)
        cdef Py_ssize_t i, row, rows, bottom = block.row + block.rows, depth = self.recipe.depth
        cdef Metric metric = self.recipe.metric
        cdef Bundle* b = <Bundle*>scratch
        cdef Bundle[BUNDLES] a
        cdef bint a_has_floor, b_has_floor
        b_has_floor = bundle(metric, self.b + block.column * depth, block.columns, depth, b)
        for row from block.row <= row < bottom by BUNDLES * LANES:
            rows = min(bottom - row, BUNDLES * LANES)
            a_has_floor = bundle(metric, self.a + row * depth, rows, depth, a)
            write_distances(
                metric, a, rows, b, block.columns, depth,
                self.out + row * self.pitch + block.column, self.pitch,
            )
            for i in range(rows if a_has_floor or b_has_floor else 0):
                self.mend(row + i, a[i // LANES].floor[i % LANES], b, block.column, block.columns)

    cdef void mend(
        self, Py_ssize_t row, float floor, const Bundle* b, Py_ssize_t column, Py_ssize_t columns
    ) noexcept nogil:
        """Measures again the distances that are under their rows' floors."""
        cdef float* out = self.out + row * self.pitch + column
        cdef Py_ssize_t j, n, left
        cdef uint64_t lanes
        cdef vec least
        for j from 0 <= j < columns by LANES:
            left, least = min(columns - j, LANES), splat(floor) + load(b[j // LANES].floor)
            lanes = lanes_without(less_equal(least, load_some(out + j, left)), left)
            while lanes:
                n, lanes = j + lowest_bit(lanes), lanes & (lanes - 1)
                out[n] = self.between(row, column + n)


@cython.final
cdef class PointSearch(Search):
    """Each lane is a query. Its rough distances to a block of rows bound that of its kth nearest,
    and only the rows within the bound are measured."""

    def __init__(self, metric, queries, database):
        self.recipe = recipe_for(metric, database.shape[1])

    cdef int sweep(self, b) except -1:
        self.set_b(b)
        cdef double cycles = cycles_of(self) + 50.0 * self.rows * self.k
        return self.run(self.groups * self.shards, cycles, bundle_floats(WIDTH) + WIDTH * QUERIES)

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Block block = self.block_of(item)
        cdef Py_ssize_t column, end = block.column + block.columns
        for column from block.column <= column < end by WIDTH:
            self.search(
                Block(block.row, block.rows, column, min(end - column, WIDTH), block.shard),
                <Bundle*>scratch, scratch + bundle_floats(WIDTH),
            )

    cdef void search(self, Block block, Bundle* b, float* table) noexcept nogil:
        """`table` is (columns, QUERIES). It holds squares under L2, and NaN for what is unsure."""
        cdef Metric metric = SQUARED if self.recipe.metric == L2 else self.recipe.metric
        cdef Py_ssize_t i, j, row, rows, bottom = block.row + block.rows, depth = self.recipe.depth
        cdef Bundle[2] a
        cdef Block part = block
        cdef bint has_floor = bundle(metric, self.b + block.column * depth, block.columns, depth, b)
        for row from block.row <= row < bottom by QUERIES:
            rows = min(bottom - row, QUERIES)
            bundle(metric, self.a + row * depth, rows, depth, a)
            write_distances(metric, b, block.columns, a, rows, depth, table, QUERIES)
            for i from 0 <= i < rows by LANES:
                for j in range(block.columns if has_floor else 0):
                    if isnan(b[j // LANES].floor[j % LANES]):
                        store(table + j * QUERIES + i, splat(NAN))
                part.row, part.rows = row + i, min(rows - i, LANES)
                self.sift_lanes(part, load(a[i // LANES].floor), table + i)

    cdef inline vec bars(self, Block block, const float* table) noexcept nogil:
        """What a row's entry must get under. The margins cover its error and that of `measure`."""
        cdef const Shortlist* lists = list_of(self, block.shard, block.row)
        cdef Metric metric = self.recipe.metric
        cdef float[LANES] reaches
        cdef Py_ssize_t n
        for n in range(LANES):
            reaches[n] = lists[min(n, block.rows - 1)].reach
        cdef vec reach = load(reaches), bar = reach * reach if metric == L2 else reach
        bar = at_most(bar, kth_bound(table, block.columns, self.k)) * splat(1.0001)
        bar = bar + splat(1e-11 if metric == COSINE or metric == JACCARD else 1e-36)
        return choose(less(reach, splat(0)), reach, bar)

    cdef void sift_lanes(self, Block block, vec floor, const float* table) noexcept nogil:
        cdef Shortlist* lists = list_of(self, block.shard, block.row)
        cdef vec bar = choose(is_nan(floor), floor, self.bars(block, table))
        cdef Py_ssize_t i, j, first, run
        cdef uint64_t runs, pairs
        for first from 0 <= first < block.columns by 64 * RUN:
            runs = wanted_runs(bar, table + first * QUERIES, block.columns - first, block.rows)
            while runs:
                run, runs = first + lowest_bit(runs) * RUN, runs & (runs - 1)
                pairs = wanted_pairs(bar, table + run * QUERIES, block.columns - run, block.rows)
                while pairs:
                    j = block.column + run + lowest_bit(pairs) // LANES
                    i, pairs = lowest_bit(pairs) % LANES, pairs & (pairs - 1)
                    enlist(lists + i, self.k, self.between(block.row + i, j), self.first + j)
                    if lists[i].reach < 0:  # spares measuring any more copies of the query
                        bar = choose(equal(to_float(lane_numbers()), splat(i)), splat(-1), bar)


cdef inline uint64_t wanted_runs(
    vec bar, const float* table, Py_ssize_t rows, Py_ssize_t queries
) noexcept nogil:
    """A bit for each of up to 64 runs that has an entry not over `bar`. It takes no branch that
    the processor would mispredict."""
    cdef uint64_t runs = 0
    cdef Py_ssize_t j, run
    cdef mask far
    for run in range(min(ceil_div(rows, RUN), 64)):
        far = less(bar, load(table))
        for j in range(1, RUN):
            far &= less(bar, load(table + j * QUERIES))
        runs |= <uint64_t>(lanes_without(far, queries) != 0) << run
        table += RUN * QUERIES
    return runs


cdef inline uint64_t wanted_pairs(
    vec bar, const float* table, Py_ssize_t rows, Py_ssize_t queries
) noexcept nogil:
    """A run's entries that are not over `bar`, as LANES bits for each row."""
    cdef uint64_t pairs = 0
    cdef Py_ssize_t j
    for j in range(min(rows, RUN)):
        pairs |= lanes_without(less(bar, load(table + j * QUERIES)), queries) << (j * LANES)
    return pairs


cdef inline vec kth_bound(const float* table, Py_ssize_t rows, Py_ssize_t k) noexcept nogil:
    """In each lane, a value that k entries do not exceed: the kth least of the minima of classes.
    Rows take turns among those, since near rows often lie together. NaN is ignored."""
    cdef vec least[MOST_NEIGHBOURS]
    cdef vec value
    cdef Py_ssize_t i, j, classes = min(CLASSES * k + 1, rows)
    for i in range(k):
        least[i] = splat(INFINITY)
    for j in range(classes):
        value = splat(INFINITY)
        for i from j <= i < rows by classes:
            value = at_most(value, load(table + i * QUERIES))
        for i in range(k):
            least[i], value = at_most(least[i], value), at_least(least[i], value)
    return least[k - 1]
