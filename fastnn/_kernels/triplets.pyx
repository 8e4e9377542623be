"""Mines a batch's triplets from its table of distances, without ever listing them.

A triplet's cost is linear in its two distances, so all that the gradient needs is a table of
weights: how many triplets each distance is the positive of, less how many it is the negative of.
"""

cimport cython
from libc.math cimport INFINITY

from fastnn._kernels.gemm cimport pitch_for
from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.parallel cimport Job
from fastnn._kernels.simd cimport (
    LANES,
    choose,
    first_lane,
    lane_sum,
    less,
    load,
    load_some,
    mask,
    splat,
    store,
    store_some,
    vec,
)

cdef enum:
    VECTORS = 4  # of a gradient's row, summed at once

cdef enum Rule:  # in the order of `RULES`
    SEMI_HARD
    HARD
    ALL

RULES = ("semi-hard", "hard", "all")


@cython.final
cdef class Mining(Job):
    """An item is an anchor."""

    cdef Rule rule
    cdef float margin
    cdef const float* distances  # (samples, samples)
    cdef const Py_ssize_t* labels
    cdef float* weights  # (samples, pitch)
    cdef float* costs  # (samples,) summed over each anchor's triplets
    cdef float* counts  # (samples,)
    cdef Py_ssize_t samples, pitch

    cdef void work(self, Py_ssize_t anchor, float* scratch) noexcept nogil:
        cdef Py_ssize_t j, samples = self.samples, label = self.labels[anchor]
        cdef const float* row = self.distances + anchor * samples
        cdef float* weights = self.weights + anchor * self.pitch
        cdef float* negatives = scratch  # the row, with all but the negatives out of reach
        cdef double[2] totals  # cost and count
        totals[0] = totals[1] = 0
        for j in range(samples):
            negatives[j] = row[j]
            negatives[j] = INFINITY if self.labels[j] == label else negatives[j]
        for j in range(samples, self.pitch):
            negatives[j] = INFINITY
        for j in range(self.pitch):
            weights[j] = 0
        if self.rule == HARD:
            self.take_hardest(anchor, row, negatives, weights, totals)
        else:
            for j in range(samples):
                if self.labels[j] == label and j != anchor:
                    weights[j] = self.take_negatives(row[j], negatives, weights, totals)
        self.costs[anchor], self.counts[anchor] = totals[0], totals[1]
        cdef vec distance
        for j from 0 <= j < samples by LANES:  # a distance's gradient is (a - b) / distance, or 0
            distance = load_some(row + j, samples - j)
            distance = choose(less(splat(1e-30), distance), distance, splat(INFINITY))
            store(weights + j, load(weights + j) / distance)

    cdef float take_negatives(
        self, float positive, const float* negatives, float* weights, double* totals
    ) noexcept nogil:
        """Takes one positive's triplets, and counts them."""
        cdef vec floor = splat(0 if self.rule == SEMI_HARD else -INFINITY), zero = splat(0)
        cdef vec lead, one, margin = splat(self.margin), costs = zero, counts = zero
        cdef mask taken
        cdef Py_ssize_t j
        for j from 0 <= j < self.samples by LANES:
            lead = load(negatives + j) - splat(positive)
            taken = less(floor, lead) & less(lead, margin)
            one = choose(taken, splat(1), zero)
            costs, counts = costs + choose(taken, margin - lead, zero), counts + one
            store(weights + j, load(weights + j) - one)
        cdef float count = first_lane(lane_sum(counts))
        totals[0] += first_lane(lane_sum(costs))
        totals[1] += count
        return count

    cdef void take_hardest(
        self,
        Py_ssize_t anchor,
        const float* row,
        const float* negatives,
        float* weights,
        double* totals,
    ) noexcept nogil:
        cdef Py_ssize_t j, positive = 0, negative = 0
        cdef float farthest = -INFINITY, nearest = INFINITY
        for j in range(self.samples):
            if negatives[j] < nearest:
                nearest, negative = negatives[j], j
            elif self.labels[j] == self.labels[anchor] and j != anchor and row[j] > farthest:
                farthest, positive = row[j], j
        if nearest - farthest < self.margin:
            weights[positive], weights[negative] = 1, -1
            totals[0], totals[1] = self.margin - (nearest - farthest), 1


def mine(distances not None, const Py_ssize_t[::1] labels not None, float margin, rule):
    """Each anchor's summed cost and number of triplets, and the weights for `gradient`."""
    cdef Mining job = Mining.__new__(Mining)
    cdef Py_ssize_t samples = labels.shape[0], pitch = pitch_for(samples)
    costs, counts, weights = empty((samples,)), empty((samples,)), empty((samples, pitch))
    job.rule, job.margin = <Rule><int>RULES.index(rule), margin
    job.distances, job.labels = floats(distances, samples * samples), &labels[0]
    job.costs, job.counts, job.weights = data_of(costs), data_of(counts), data_of(weights)
    job.samples, job.pitch = samples, pitch
    job.run(samples, 4.0 * samples * samples, pitch)
    return costs, counts, weights


@cython.final
cdef class Pulling(Job):
    """Row i is the sum of (weights[i, j] + weights[j, i]) * (x[i] - x[j]). As a matrix product it
    would cancel, and would not skip the many weights that are 0."""

    cdef const float* x
    cdef const float* weights
    cdef float* out
    cdef float scale
    cdef Py_ssize_t samples, size, pitch

    cdef void work(self, Py_ssize_t i, float* scratch) noexcept nogil:
        cdef float* pulls = scratch
        cdef Py_ssize_t* starts = <Py_ssize_t*>(scratch + self.pitch)
        cdef Py_ssize_t j, at, count = 0, whole = self.size - self.size % (VECTORS * LANES)
        cdef float pull
        for j in range(self.samples):
            pull = self.weights[i * self.pitch + j] + self.weights[j * self.pitch + i]
            pulls[count], starts[count] = pull, j * self.size
            count += pull != 0
        for at from 0 <= at < whole by VECTORS * LANES:
            self.sum_pulls(i, at, pulls, starts, count, VECTORS, LANES)
        for at from whole <= at < self.size by LANES:
            self.sum_pulls(i, at, pulls, starts, count, 1, self.size - at)

    cdef inline void sum_pulls(
        self,
        Py_ssize_t i,
        Py_ssize_t at,
        const float* pulls,
        const Py_ssize_t* starts,
        Py_ssize_t count,
        int vectors,
        Py_ssize_t left,
    ) noexcept nogil:
        cdef vec own[VECTORS]
        cdef vec sums[VECTORS]
        cdef vec other
        cdef Py_ssize_t n, v
        for v in range(vectors):
            own[v], sums[v] = load_some(self.x + i * self.size + at + v * LANES, left), splat(0)
        for n in range(count):
            for v in range(vectors):
                other = load_some(self.x + starts[n] + at + v * LANES, left)
                sums[v] = sums[v] + splat(pulls[n]) * (own[v] - other)
        for v in range(vectors):
            store_some(self.out + i * self.size + at + v * LANES, sums[v] * splat(self.scale), left)


def gradient(x not None, weights not None, float scale):
    """`scale` times the gradient of the summed cost by the embeddings `x` (samples, size)."""
    cdef Pulling job = Pulling.__new__(Pulling)
    out = empty(x.shape)
    job.samples, job.size = len(x), x[:1].size
    job.pitch, job.scale, job.out = pitch_for(job.samples), scale, data_of(out)
    job.x, job.weights = floats(x, x.size), floats(weights, job.samples * job.pitch)
    job.run(job.samples, <double>job.samples * job.samples * (2 + job.size // LANES), 3 * job.pitch)
    return out
