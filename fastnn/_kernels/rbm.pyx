"""Contrastive divergence: batch after batch of Gibbs steps and updates, without the GIL.

The positive and negative statistics are one product, [v+; v-]^T @ [h+; -h-], and each block of it
changes its weights while both are in cache.
"""

import numpy as np

cimport cython
from libc.math cimport INFINITY, NAN, isfinite
from libc.stdint cimport uint64_t
from libc.string cimport memset

from fastnn._kernels.gemm cimport Product, multiply, padded_rows, product_of, row_major, transposed
from fastnn._kernels.gibbs cimport (
    LOADING,
    OWN_PHASES,
    SQUARED_ERROR,
    Batch,
    HalfStep,
    Machine,
    States,
)
from fastnn._kernels.memory cimport floats
from fastnn._kernels.random cimport subkey
from fastnn._kernels.simd cimport (
    LANES,
    PANEL,
    at_least,
    at_most,
    ceil_div,
    choose,
    first_lanes,
    less,
    load,
    round_up,
    splat,
    store,
    vec,
)

cdef enum:
    FINDING_GRADIENTS = OWN_PHASES
    APPLYING_GRADIENTS
    GRADIENT_ROWS = 48  # of a panel's gradient, held at a time

cdef enum:  # a batch's random streams; the Gibbs steps take those from the last on
    VISIBLE_DROPOUT, HIDDEN_DROPOUT, POSITIVE_PHASE, NEGATIVE_PHASE

cdef float ACTIVITY_DECAY = 0.9

cdef struct Rule:
    float rate, momentum, l1, l2, cap

cdef struct Block:
    # A work item: the weights between the visible units from `top` to `bottom` and one panel's
    # hidden units, and a share of the biases. The hidden ones go with the panel's top block.
    Py_ssize_t top, bottom, first, columns
    Py_ssize_t at  # where the weights start
    Py_ssize_t bias_start, bias_stop  # of the visible ones


cdef inline void ascend(
    Rule rule, float* weights, float* velocity, const float* gradient, Py_ssize_t size
) noexcept nogil:
    """`velocity` is used only with momentum."""
    cdef vec weight, change, zero = splat(0), l1 = splat(rule.l1), cap = splat(rule.cap)
    cdef Py_ssize_t i
    for i from 0 <= i < size by LANES:
        weight = load(weights + i)
        change = at_most(at_least(load(gradient + i), -cap), cap) - splat(rule.l2) * weight
        change = change - choose(less(zero, weight), l1, choose(less(weight, zero), -l1, zero))
        if rule.momentum:
            change = change + splat(rule.momentum) * load(velocity + i)
            store(velocity + i, change)
        store(weights + i, weight + splat(rule.rate) * change)


@cython.final
cdef class Trainer(Machine):
    """A machine that changes its `panels` and biases as a `ContrastiveDivergence` says.

    Of each batch of `batch_size` rows it takes the positions in the range `share`. If others take
    the rest, `add_up(array)` must replace an array by its sum over them all.
    """

    cdef Rule rule
    cdef Py_ssize_t k
    cdef bint persistent, sample_visible, sample_hidden
    cdef float sparsity_target, sparsity_cost
    cdef uint64_t key
    cdef readonly Py_ssize_t steps  # taken so far
    cdef Py_ssize_t batch_size, share_size
    cdef Py_ssize_t batch_rows  # of the whole batch at hand; `rows` of them are here
    cdef States data  # v+, with room for v- straight after its last row
    cdef States chains  # hidden states that persist
    cdef float* positive  # h+ (capacity, pitch)
    cdef float* negative  # h-
    cdef float* activity  # each hidden unit's running mean of h+
    cdef float* velocity
    cdef float* visible_velocity
    cdef float* hidden_velocity

    cdef object add_up
    cdef object statistics  # one array that holds the following, this share's part of batch means
    cdef float* batch_error  # one value: a sum, not a mean
    cdef float* batch_activity
    cdef float* visible_gradient
    cdef float* hidden_gradient
    cdef float* gradient  # laid out as the weights; NULL without `add_up`

    def __init__(self, model, options, uint64_t key, Py_ssize_t batch_size, share, add_up=None):
        super().__init__(model, len(share))
        cap = INFINITY if options.clip_value is None else options.clip_value
        self.rule = Rule(0, options.momentum, options.l1, options.l2, cap)
        self.k, self.persistent, self.key = options.k, options.persistent, key
        self.sample_visible = (
            options.persistent if options.sample_visible is None else options.sample_visible
        )
        self.sample_hidden = options.sample_hidden
        self.visible.dropout, self.hidden.dropout = options.visible_dropout, options.hidden_dropout
        if options.sparsity_target is not None:
            self.sparsity_target = options.sparsity_target
            self.sparsity_cost = options.sparsity_cost
        self.batch_size, self.first_row, self.share_size = batch_size, share.start, len(share)
        self.add_up = add_up

        cdef Py_ssize_t unit, visible = self.visible.pitch, hidden = self.hidden.pitch
        cdef Py_ssize_t weights = ceil_div(self.hidden.units, PANEL) * self.panel_step
        self.data = self.new_states(&self.visible, 2)
        self.positive = self.zeros(self.capacity * hidden)
        self.negative = self.zeros(self.capacity * hidden)
        self.activity = self.zeros(hidden)
        for unit in range(self.hidden.units):
            self.activity[unit] = self.sparsity_target
        self.visible_velocity, self.hidden_velocity = self.zeros(visible), self.zeros(hidden)
        if self.rule.momentum:
            self.velocity = self.zeros(weights)
        if self.persistent:
            self.chains = self.new_states(&self.hidden)
        self.batch_error = self.zeros(LANES + 2 * hidden + visible + (weights if add_up else 0))
        self.statistics = self.arrays[len(self.arrays) - 1]
        self.batch_activity = self.batch_error + LANES
        self.hidden_gradient = self.batch_activity + hidden
        self.visible_gradient = self.hidden_gradient + hidden
        if add_up:
            self.gradient = self.visible_gradient + visible
        self.reserve_scratch((2 * self.capacity + GRADIENT_ROWS) * PANEL)
        self.keep_to_own_panels()

    def biases(self):
        """Copies of the visible and the hidden one."""
        return (
            np.array(<float[:self.visible.units]>self.visible.bias),
            np.array(<float[:self.hidden.units]>self.hidden.bias),
        )

    def learn(
        self, x, const Py_ssize_t[::1] picks, Py_ssize_t count, const float[::1] rates, bounds
    ):
        """Learns from `count` samples, a batch for each rate. This share of them is `x[picks]`.

        Returns the sum of their squared reconstruction errors, as soon as that is not finite. A
        value outside `bounds` makes it NaN.
        """
        cdef const float* data = floats(x, len(x) * self.visible.units)
        cdef Py_ssize_t i, samples = len(x), batches = len(rates)
        cdef double error = 0
        expected = count // self.batch_size * self.share_size + self.own(count % self.batch_size)
        if len(picks) != expected or batches != ceil_div(count, self.batch_size):
            raise ValueError(f"picks and rates do not suit {count} samples")
        for i in range(len(picks)):
            if not 0 <= picks[i] < samples:
                raise IndexError(f"there is no row {picks[i]}")
        self.batch = Batch(data, &picks[0], &self.visible, &self.data, bounds[0], bounds[1], True)
        with nogil:
            for i in range(batches):
                self.batch_rows = min(count - i * self.batch_size, self.batch_size)
                self.rows, self.rule.rate = self.own(self.batch_rows), rates[i]
                error += self.learn_batch()
                if not isfinite(error):
                    break
                self.batch.picks += self.rows
        return error

    cdef Py_ssize_t own(self, Py_ssize_t batch_rows) noexcept nogil:
        """How many of a batch's rows are in the share."""
        return min(max(batch_rows - self.first_row, 0), self.share_size)

    cdef double learn_batch(self) except -1 nogil:
        cdef uint64_t key = subkey(self.key, self.steps)
        self.visible.dropout_key = subkey(key, VISIBLE_DROPOUT)
        self.hidden.dropout_key = subkey(key, HIDDEN_DROPOUT)
        self.data.binary = True
        self.launch(LOADING, self.rows)
        self.batch_error[0] = self.run_chains(key) if self.rows else 0
        if not self.batch.in_range:
            self.batch_error[0] = NAN
        self.strips = ceil_div(self.hidden.units, PANEL)
        self.blocks = self.blocks_for(self.strips, self.visible.units)
        if self.rows:
            self.launch(FINDING_GRADIENTS, self.strips * self.blocks)
        if self.gradient:
            with gil:
                if not self.rows:
                    self.statistics.fill(0)
                self.add_up(self.statistics)
            self.launch(APPLYING_GRADIENTS, self.strips * self.blocks)
        if self.sparsity_cost:
            self.update_activity()
        self.steps += 1
        return self.batch_error[0]

    cdef double run_chains(self, uint64_t key) except -1 nogil:
        """From v+, finds h+, v- and h-. Returns the squared error of the first reconstruction."""
        cdef States* chains = &self.chains if self.persistent else &self.hidden_states
        cdef States* visible = &self.visible_states
        cdef bint continues = self.persistent and self.steps > 0
        cdef const States* hidden = chains if continues else &self.hidden_states
        cdef Py_ssize_t turn
        cdef double error
        visible.values = self.data.values + self.rows * self.visible.pitch

        cdef HalfStep step = self.plain_step(True, &self.data, &self.hidden_states)
        step.sample, step.key = self.sample_hidden, subkey(key, POSITIVE_PHASE)
        step.means = self.positive
        self.take(step)
        if continues:  # the chains know nothing of this batch, so its error needs a step of its own
            error = self.reconstruct(self.plain_step(False, &self.hidden_states, NULL))
        for turn in range(self.k):
            step = self.plain_step(False, hidden, visible)
            step.sample, step.key = self.sample_visible, subkey(key, NEGATIVE_PHASE + 2 * turn)
            if turn == 0 and not continues:
                error = self.reconstruct(step)
            else:
                self.take(step)
            step = self.plain_step(True, visible, NULL)
            if turn + 1 < self.k or self.persistent:
                step.target = hidden = chains
                step.sample = self.sample_hidden
                step.key = subkey(key, NEGATIVE_PHASE + 2 * turn + 1)
            if turn + 1 == self.k:
                step.means = self.negative
            self.take(step)
        return error

    cdef double reconstruct(self, HalfStep step) except -1 nogil:
        """Takes a step down, and returns the squared distance of its means from v+."""
        cdef double error = 0
        cdef Py_ssize_t row
        step.measure, step.reference = SQUARED_ERROR, self.data.values
        self.take(step)
        for row in range(self.rows):
            error += self.measured(row)
        return error

    cdef void do_item(self, Py_ssize_t item, float* scratch) noexcept nogil:
        if self.phase < OWN_PHASES:
            Machine.do_item(self, item, scratch)
            return
        cdef Block block = self.block_of(item)
        if self.phase == FINDING_GRADIENTS:
            self.find_gradient(block, scratch)
            self.find_visible_gradient(block)
        else:
            self.ascend_weights(block.at, self.gradient + block.at, block.bottom - block.top)
        if self.phase == APPLYING_GRADIENTS or not self.gradient:
            self.ascend_biases(block)

    cdef Block block_of(self, Py_ssize_t item) noexcept nogil:
        cdef Py_ssize_t panel = item // self.blocks, part = item % self.blocks
        cdef Py_ssize_t vectors = ceil_div(self.visible.units, LANES)
        cdef Block block
        block.first = panel * PANEL
        block.columns = min(round_up(self.hidden.units, LANES) - block.first, PANEL)
        block.top = self.visible.units * part // self.blocks
        block.bottom = self.visible.units * (part + 1) // self.blocks
        block.at = panel * self.panel_step + block.top * PANEL
        block.bias_start = vectors * item // (self.strips * self.blocks) * LANES
        block.bias_stop = vectors * (item + 1) // (self.strips * self.blocks) * LANES
        return block

    cdef void find_gradient(self, Block block, float* scratch) noexcept nogil:
        """Stores it if there are other shares to add, and otherwise applies it at once."""
        cdef Rule rule = self.rule
        cdef bint bare = rule.momentum == rule.l1 == rule.l2 == 0 and rule.cap == INFINITY
        cdef bint plain = bare and self.gradient == NULL  # then the product is the whole update
        cdef bint piecewise = not bare and self.gradient == NULL
        cdef Py_ssize_t unit, at, most = GRADIENT_ROWS if piecewise else block.bottom - block.top
        cdef float* piece = scratch + 2 * self.rows * PANEL
        cdef float* whole = self.weights if plain else self.gradient
        cdef Product product
        self.stack_hidden(block, rule.rate if plain else 1, scratch)
        if piecewise and block.columns < PANEL:  # the padding's weights must stay 0
            memset(piece, 0, GRADIENT_ROWS * PANEL * sizeof(float))
        for unit from block.top <= unit < block.bottom by most:
            at = block.at + (unit - block.top) * PANEL
            product = product_of(
                min(block.bottom - unit, most), block.columns, 2 * self.rows,
                transposed(row_major(self.data.values + unit, self.visible.pitch)),
                padded_rows(scratch, PANEL),
                row_major(piece if piecewise else whole + at, PANEL),
            )
            product.accumulate = plain
            multiply(&product)
            if piecewise:
                self.ascend_weights(at, piece, product.rows)

    cdef void ascend_weights(
        self, Py_ssize_t at, const float* gradient, Py_ssize_t rows
    ) noexcept nogil:
        cdef float* velocity = self.velocity + at if self.velocity else NULL
        ascend(self.rule, self.weights + at, velocity, gradient, rows * PANEL)

    cdef void stack_hidden(self, Block block, float scale, float* target) noexcept nogil:
        """Writes a panel of scale * [h+; -h-] / batch_rows, with sparsity's pull added to h+."""
        cdef vec pull, positive, negative, active, surplus
        cdef vec share = splat(1.0 / self.batch_rows), weight = splat(scale) * share
        cdef Py_ssize_t j, row, rows = self.rows, pitch = self.hidden.pitch, first = block.first
        cdef const float* positives = self.positive + first
        cdef const float* negatives = self.negative + first
        for j from 0 <= j < block.columns by LANES:
            pull = splat(self.sparsity_target) - load(self.activity + first + j)
            pull = choose(first_lanes(self.hidden.units - first - j), pull, splat(0))
            pull = pull * splat(self.sparsity_cost)
            active = surplus = splat(0)
            for row in range(rows):
                positive = load(positives + row * pitch + j)
                negative = load(negatives + row * pitch + j)
                active, surplus = active + positive, surplus + (positive - negative)
                store(target + row * PANEL + j, (positive + pull) * weight)
                store(target + (rows + row) * PANEL + j, -negative * weight)
            if block.top == 0:
                store(self.batch_activity + first + j, active * share)
                store(self.hidden_gradient + first + j, (surplus + pull * splat(rows)) * share)

    cdef void find_visible_gradient(self, Block block) noexcept nogil:
        cdef Py_ssize_t j, row, rows = self.rows, pitch = self.visible.pitch
        cdef const float* column
        cdef vec total
        for j from block.bias_start <= j < block.bias_stop by LANES:
            column, total = self.data.values + j, splat(0)
            for row in range(rows):
                total = total + (load(column + row * pitch) - load(column + (rows + row) * pitch))
            store(self.visible_gradient + j, total / splat(self.batch_rows))

    cdef void ascend_biases(self, Block block) noexcept nogil:
        cdef Rule rule = self.rule
        cdef Py_ssize_t i = block.bias_start, j = block.first
        rule.l1 = rule.l2 = 0
        ascend(
            rule, self.visible.bias + i, self.visible_velocity + i, self.visible_gradient + i,
            block.bias_stop - i,
        )
        if block.top == 0:
            ascend(
                rule, self.hidden.bias + j, self.hidden_velocity + j, self.hidden_gradient + j,
                block.columns,
            )

    cdef void update_activity(self) noexcept nogil:
        cdef Py_ssize_t j
        cdef vec activity, decay = splat(ACTIVITY_DECAY)
        for j from 0 <= j < self.hidden.units by LANES:
            activity = load(self.batch_activity + j) / splat(1 - self.hidden.dropout)
            store(self.activity + j, activity + decay * (load(self.activity + j) - activity))
