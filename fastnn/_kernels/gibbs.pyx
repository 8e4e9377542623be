"""Gibbs sampling in a restricted Boltzmann machine: one layer's states from the other's.

The weights lie in panels (panels.pyx), and binary states are also kept as bits. Bias, activation
and sampling follow while a block of the product is in cache.

Going up, and in an update, a thread keeps to its own panels. Going down it would need a part of
every panel, fresh from the other cores' caches, which for few rows costs more than the product. So
there it multiplies its own panels, a word of hidden units at a time, and those terms are added up
afterwards. The sums have the same order either way.
"""

from collections import namedtuple
from enum import IntEnum

import numpy as np

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from fastnn._kernels.gemm cimport (
    Panels,
    Product,
    multiply,
    pitch_for,
    product_of,
    row_major,
)
from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.panels cimport STRIP, WORD, panels_shape, sum_rows, transpose_block
from fastnn._kernels.parallel cimport Job, threads_for
from fastnn._kernels.random cimport normal_pair, subkey, uniform
from fastnn._kernels.simd cimport (
    LANES,
    PANEL,
    TILE_VECTORS,
    at_least,
    at_most,
    ceil_div,
    choose,
    first_lane,
    first_lanes,
    lane_bits,
    lane_sum,
    less,
    less_equal,
    load,
    load_some,
    mask,
    round_up,
    splat,
    square_root,
    store,
    vec,
)
from fastnn._kernels.vmath cimport exponential, logarithm, sigmoid

cdef enum:
    MOST_ROWS = 128  # in a work item
    LEAST_ROWS = 12
    FEW_ROWS = 40  # whose terms are clearly smaller than the weights
    SIGNAL_CYCLES = 200_000_000  # between looks for Ctrl-C, each of which waits for the GIL

cdef struct Patch:
    # A block of a half step: the rows from `top` to `bottom`, and the units from `first` to `end`.
    Py_ssize_t top, bottom, first, end
    float* sums  # (rows, STRIP)
    bint last  # of a thread's own, so that the weights which follow are in another core's cache

Kind = IntEnum(
    "Kind", {"BINARY": BINARY, "GAUSSIAN": GAUSSIAN, "RECTIFIED": RECTIFIED}, module=__name__
)
Model = namedtuple("Model", "panels visible_bias hidden_bias visible hidden")  # the last are Kinds


cdef inline vec log_normaliser(UnitKind kind, vec activation) noexcept nogil:
    """The log of exp(activation * state), summed over a unit's states; up to a constant."""
    if kind == GAUSSIAN:
        return activation * activation * splat(0.5)
    cdef vec small = exponential(at_most(activation, -activation))
    return at_least(activation, splat(0)) + logarithm(splat(1) + small)


cdef inline mask kept_units(
    const Layer* layer, Py_ssize_t row, Py_ssize_t unit
) noexcept nogil:
    """Which lanes hold a unit that exists and has not been dropped from this row."""
    cdef mask kept = first_lanes(layer.units - unit)
    if layer.dropout:
        kept &= less_equal(
            splat(layer.dropout), uniform(subkey(layer.dropout_key, row), <uint32_t>unit)
        )
    return kept


cdef inline void store_bits(
    States* states, Py_ssize_t capacity, Py_ssize_t row, Py_ssize_t unit, uint64_t bits
) noexcept nogil:
    """Those of one panel, which are whole bytes of a little-endian word."""
    cdef char* word = <char*>(states.bits + unit // WORD * capacity + row)
    memcpy(word + unit % WORD // 8, &bits, PANEL // 8)


cdef inline void activate(
    HalfStep step, UnitKind kind, Patch patch, float* measures
) noexcept nogil:
    """Turns the sums into activations, and those of binary units on into probabilities. A pass of
    its own lets the processor overlap many sigmoids."""
    cdef Py_ssize_t row, unit
    cdef const float* bias
    cdef float* sums
    cdef vec activation, gain, total
    for row in range(patch.top, patch.bottom):
        sums, bias = patch.sums + (row - patch.top) * STRIP, step.bias + row * step.bias_step
        total = splat(0)
        for unit from patch.first <= unit < patch.end by LANES:
            activation = load(sums) * splat(step.scale) + load_some(bias + unit, patch.end - unit)
            store(sums, sigmoid(activation) if kind == BINARY else activation)
            sums += LANES
            if step.measure == LOG_NORMALISER:
                gain = log_normaliser(kind, activation)
                gain = gain - log_normaliser(kind, activation * splat(step.earlier))
                total = total + choose(first_lanes(patch.end - unit), gain, splat(0))
        if step.measure == LOG_NORMALISER:
            measures[row] = first_lane(lane_sum(total))


cdef inline void respond(
    Machine machine, const Layer* layer, UnitKind kind, Patch patch, float* measures
) noexcept nogil:
    """Turns what `activate` left into means and draws."""
    cdef HalfStep step = machine.step
    cdef float* values = step.target.values if step.target else NULL
    cdef const float* activations
    cdef uint64_t bits, key
    cdef Py_ssize_t row, panel, unit, at, first_row = machine.first_row
    cdef vec activation, mean, state, noise, spare, miss, total, zero = splat(0)
    cdef mask kept, on
    cdef int j
    for row in range(patch.top, patch.bottom):
        activations = patch.sums + (row - patch.top) * STRIP
        key, total = subkey(step.key, first_row + row), zero
        for panel from patch.first <= panel < patch.end by PANEL:
            bits = 0
            for j in range(TILE_VECTORS):
                unit = panel + j * LANES
                if unit >= patch.end:
                    break
                at, activation = row * layer.pitch + unit, load(activations + unit - patch.first)
                kept = kept_units(layer, first_row + row, unit)
                mean = at_least(activation, zero) if kind == RECTIFIED else activation
                state = mean = choose(kept, mean, zero)
                if step.sample and kind == BINARY:
                    on = less(uniform(key, <uint32_t>unit), mean)
                    state = choose(on, splat(1), zero)
                    bits |= lane_bits(on) << (j * LANES)
                elif step.sample:
                    noise = spare if j % 2 else normal_pair(key, <uint32_t>unit, &spare)
                    if kind == RECTIFIED:
                        noise = noise * square_root(sigmoid(activation))
                        state = choose(kept, at_least(activation + noise, zero), zero)
                    else:
                        state = choose(kept, activation + noise, zero)
                if step.means:
                    store(step.means + at, mean)
                if values:
                    store(values + at, state)
                if step.measure == SQUARED_ERROR:
                    miss = mean - load(step.reference + at)
                    total = total + miss * miss
            if step.sample and kind == BINARY:
                store_bits(step.target, machine.capacity, row, panel, bits)
        if step.measure == SQUARED_ERROR:
            measures[row] = first_lane(lane_sum(total))


cdef class Machine(Job):
    """Up to `capacity` Gibbs chains of a `Model`. It reads the panels, and copies the biases."""

    def __init__(self, model, Py_ssize_t capacity):
        self.arrays = [model.panels]
        self.visible = self.new_layer(model.visible, model.visible_bias)
        self.hidden = self.new_layer(model.hidden, model.hidden_bias)
        shape = panels_shape(self.visible.units, self.hidden.units)
        self.panel_step = shape[1] * PANEL
        self.weights = floats(model.panels, shape[0] * self.panel_step)
        self.capacity = self.rows = max(capacity, 1)
        self.visible_states = self.new_states(&self.visible)
        self.hidden_states = self.new_states(&self.hidden)
        widest = max(self.visible.units, self.hidden.units)
        self.measures = self.zeros(ceil_div(widest, PANEL) * self.capacity)
        self.threads = threads_for(cycles_of(self) / 4)
        self.reserve_scratch((MOST_ROWS + WORD) * STRIP)

    cdef float* zeros(self, Py_ssize_t size) except NULL:
        array = empty((size,))
        array.fill(0)
        self.arrays.append(array)
        return data_of(array)

    cdef Layer new_layer(self, UnitKind kind, bias) except *:
        cdef Py_ssize_t units = len(bias), pitch = pitch_for(units)
        cdef Layer layer = Layer(kind, units, pitch, self.zeros(pitch), 0, 0)
        memcpy(layer.bias, floats(bias, units), units * sizeof(float))
        return layer

    cdef States new_states(self, const Layer* layer, Py_ssize_t batches=1) except *:
        cdef float* values = self.zeros(batches * self.capacity * layer.pitch)
        cdef float* bits = self.zeros(2 * ceil_div(layer.units, WORD) * self.capacity)
        return States(values, <uint64_t*>bits, True)

    cdef int reserve_scratch(self, Py_ssize_t size) except -1:
        if size > self.scratch_size:
            self.scratch_size = round_up(size, 1024)
            self.arrays.append(empty((self.threads, self.scratch_size)))
            self.scratch = data_of(self.arrays[len(self.arrays) - 1])
        return 0

    cdef int keep_to_own_panels(self) except -1:
        """Worth it if the weights change between half steps."""
        cdef Py_ssize_t words = ceil_div(self.hidden.units, WORD)
        if self.threads > 1 and words > 1 and self.capacity <= FEW_ROWS:
            self.terms = self.zeros(words * round_up(self.visible.units, STRIP) * self.capacity)
        return 0

    cdef void launch(self, int phase, Py_ssize_t items) noexcept nogil:
        """Threads that keep to their own panels do not help each other: moving a panel between
        caches would cost more than the wait."""
        self.phase, self.items = phase, items
        self.runs = min(items, self.threads) if self.terms else items
        self.share(self.runs, self.threads if items > 1 else 1, self.scratch, self.scratch_size)

    cdef void work(self, Py_ssize_t run, float* scratch) noexcept nogil:
        cdef Py_ssize_t item
        for item in range(self.items * run // self.runs, self.items * (run + 1) // self.runs):
            self.do_item(item, scratch)

    cdef void do_item(self, Py_ssize_t item, float* scratch) noexcept nogil:
        if self.phase == LOADING:
            self.load_row(item)
        elif self.phase == FINDING_TERMS:
            find_term(self, item, scratch)
        else:
            self.step_block(item, scratch)

    cdef void load_row(self, Py_ssize_t row) noexcept nogil:
        cdef Batch batch = self.batch
        cdef Py_ssize_t panel, unit, units = batch.layer.units
        cdef const float* source = batch.data + (batch.picks[row] if batch.picks else row) * units
        cdef float* target = batch.target.values + row * batch.layer.pitch
        cdef vec value, zero = splat(0), one = splat(1)
        cdef uint64_t bits, all_lanes = lane_bits(less(zero, one))
        cdef uint64_t in_range = all_lanes, binary = all_lanes
        cdef mask on
        for panel from 0 <= panel < units by PANEL:
            bits = 0
            for unit from panel <= unit < min(panel + PANEL, units) by LANES:
                value = load_some(source + unit, units - unit)
                in_range &= lane_bits(
                    less_equal(splat(batch.low), value) & less_equal(value, splat(batch.high))
                )
                value = choose(kept_units(batch.layer, self.first_row + row, unit), value, zero)
                store(target + unit, value)
                on = less(zero, value)
                bits |= lane_bits(on) << (unit - panel)
                value = value - choose(on, one, zero)
                binary &= lane_bits(less_equal(value, zero) & less_equal(zero, value))
            store_bits(batch.target, self.capacity, row, panel, bits)
        if in_range != all_lanes:
            self.batch.in_range = False
        if binary != all_lanes and batch.target.binary:
            batch.target.binary = False

    cdef Py_ssize_t blocks_for(self, Py_ssize_t strips, Py_ssize_t rows) noexcept nogil:
        """Into how many blocks to cut `rows` for the threads to have even shares of the strips."""
        if strips % self.threads == 0:
            return 1
        return max(min(ceil_div(3 * self.threads, strips), rows // LEAST_ROWS), 1)

    cdef HalfStep plain_step(self, bint up, const States* source, States* target) noexcept nogil:
        """Gives `target` the means. What dropout leaves of `source` is scaled up."""
        cdef float dropout = self.visible.dropout if up else self.hidden.dropout
        cdef const float* bias = self.hidden.bias if up else self.visible.bias
        return HalfStep(
            up, source, target, False, 0, 1 / (1 - dropout), bias, 0, NULL, NOTHING, NULL, 0
        )

    cdef int take(self, HalfStep step) except -1 nogil:
        """Runs a half step, unless Ctrl-C has been pressed."""
        self.unchecked_cycles += cycles_of(self)
        if self.unchecked_cycles > SIGNAL_CYCLES:
            self.unchecked_cycles = 0
            with gil:
                PyErr_CheckSignals()
        cdef const Layer* layer = &self.hidden if step.up else &self.visible
        self.step = step
        self.width = PANEL if step.up and not step.source.binary else STRIP
        self.strips = ceil_div(layer.units, self.width)
        self.blocks = max(self.blocks_for(self.strips, self.rows), ceil_div(self.rows, MOST_ROWS))
        if step.target:
            step.target.binary = step.sample and layer.kind == BINARY
        if self.terms and not step.up:
            self.launch(FINDING_TERMS, ceil_div(self.hidden.units, WORD) * self.strips)
        self.launch(STEPPING, self.strips * self.blocks)
        return 0

    cdef void step_block(self, Py_ssize_t item, float* scratch) noexcept nogil:
        cdef Layer layer = self.hidden if self.step.up else self.visible
        cdef Py_ssize_t strip = item // self.blocks, block = item % self.blocks
        cdef Patch patch = Patch(
            self.rows * block // self.blocks, self.rows * (block + 1) // self.blocks,
            strip * self.width, min((strip + 1) * self.width, layer.units), scratch,
            self.terms != NULL and ends_run(self, item),
        )
        cdef float* measures = self.measures + strip * self.capacity
        cdef Py_ssize_t depth = self.visible.units if self.step.up else self.hidden.units
        if self.terms and not self.step.up:
            add_terms(self, patch)
        else:
            weigh(self, patch, 0, depth, scratch + MOST_ROWS * STRIP)
        if layer.kind == BINARY:
            activate(self.step, BINARY, patch, measures)
            respond(self, &layer, BINARY, patch, measures)
        else:
            activate(self.step, layer.kind, patch, measures)
            respond(self, &layer, layer.kind, patch, measures)

    cdef double measured(self, Py_ssize_t row) noexcept nogil:
        """What the last half step measured for a row."""
        cdef double total = 0
        cdef Py_ssize_t strip
        for strip in range(self.strips):
            total += self.measures[strip * self.capacity + row]
        return total

    def load(self, bint hidden, values):
        """Sets one layer's states. Their number is that of the chains from now on."""
        cdef const Layer* layer = &self.hidden if hidden else &self.visible
        cdef States* target = &self.hidden_states if hidden else &self.visible_states
        if not 0 < len(values) <= self.capacity:
            raise ValueError(f"expected 1 to {self.capacity} rows; got {len(values)}")
        cdef const float* data = floats(values, len(values) * layer.units)
        self.rows, target.binary = len(values), True
        self.batch = Batch(data, NULL, layer, target, -INFINITY, INFINITY, True)
        with nogil:
            self.launch(LOADING, self.rows)

    def states(self, bint hidden):
        """A view of one layer's states, good until the machine's next call or its end."""
        cdef Layer layer = self.hidden if hidden else self.visible
        cdef float* values = self.hidden_states.values if hidden else self.visible_states.values
        return np.asarray(<float[:self.rows, :layer.pitch]>values)[:, :layer.units]

    def update(self, bint hidden, key=None, float scale=1, bias=None, earlier=None):
        """Sets one layer from the other: to draws if there is a `key`, or else to the means.

        `scale` multiplies the weights, and `bias`, one for all chains or a row for each, stands in
        for the layer's own. With `earlier`, it returns for each chain by how much the layer's log
        normaliser exceeds that at `earlier` times its activation.
        """
        cdef Layer layer = self.hidden if hidden else self.visible
        cdef States* target = &self.hidden_states if hidden else &self.visible_states
        cdef States* source = &self.visible_states if hidden else &self.hidden_states
        cdef HalfStep step = self.plain_step(hidden, source, target)
        cdef Py_ssize_t row
        step.scale = scale
        if bias is not None:
            step.bias_step = layer.units if bias.ndim == 2 else 0
            step.bias = floats(bias, layer.units * (self.rows if step.bias_step else 1))
        if key is not None:
            step.sample, step.key = True, key
        if earlier is not None:
            step.measure, step.earlier = LOG_NORMALISER, earlier
        with nogil:
            self.take(step)
        if earlier is None:
            return None
        cdef double[::1] gains = np.empty(self.rows)
        for row in range(self.rows):
            gains[row] = self.measured(row)
        return gains.base


cdef inline double cycles_of(Machine machine) noexcept nogil:
    """Roughly, of a half step on one core."""
    cdef double visible = machine.visible.pitch, hidden = machine.hidden.pitch
    return (machine.rows + 4) * (visible * hidden / 2 + 10 * (visible + hidden)) / LANES + 500


cdef inline bint ends_run(Machine machine, Py_ssize_t item) noexcept nogil:
    cdef Py_ssize_t next_run = ceil_div((item + 1) * machine.runs, machine.items)
    return machine.items * next_run // machine.runs == item + 1


cdef void weigh(
    Machine machine, Patch patch, Py_ssize_t start, Py_ssize_t stop, float* scratch
) noexcept nogil:
    """The patch's product over the source's units from `start`, which begins a word, to `stop`.
    `scratch` is (WORD, STRIP)."""
    cdef bint up = machine.step.up
    cdef States source = machine.step.source[0]
    cdef Py_ssize_t pitch = machine.visible.pitch if up else machine.hidden.pitch
    cdef Py_ssize_t rows = patch.bottom - patch.top, columns = patch.end - patch.first
    cdef Py_ssize_t k, depth, most = stop - start if up and not source.binary else WORD
    cdef Panels block, weights = Panels(machine.weights, PANEL, machine.panel_step, not patch.last)
    cdef const uint64_t* words
    cdef Product product
    weights.data += patch.first // PANEL * weights.panel_step if up else patch.first * PANEL
    for k from start <= k < stop by most:
        depth = min(stop - k, most)
        if up:
            block = weights
            block.data += k * PANEL
        else:
            transpose_block(weights, k, depth, columns, scratch)
            block = Panels(scratch, PANEL, WORD * PANEL, False)
        if source.binary:
            words = source.bits + k // WORD * machine.capacity + patch.top
            sum_rows(words, rows, block, columns, patch.sums, k > start)
        else:
            product = product_of(
                rows, columns, depth, row_major(source.values + patch.top * pitch + k, pitch),
                block, row_major(patch.sums, STRIP),
            )
            product.accumulate = k > start
            multiply(&product)


cdef void find_term(Machine machine, Py_ssize_t item, float* scratch) noexcept nogil:
    """What one word of hidden units adds to one strip of visible ones."""
    cdef Py_ssize_t start = item // machine.strips * WORD, first = item % machine.strips * STRIP
    cdef float* term = machine.terms + item * machine.rows * STRIP
    cdef Py_ssize_t end = min(first + STRIP, machine.visible.units)
    cdef Patch patch = Patch(0, machine.rows, first, end, term, False)
    weigh(machine, patch, start, min(start + WORD, machine.hidden.units), scratch)


cdef void add_terms(Machine machine, Patch patch) noexcept nogil:
    cdef Py_ssize_t i, word, size = machine.rows * STRIP
    cdef const float* terms = machine.terms + patch.first // STRIP * size + patch.top * STRIP
    cdef vec total
    for i from 0 <= i < (patch.bottom - patch.top) * STRIP by LANES:
        if i % STRIP < patch.end - patch.first:
            total = load(terms + i)
            for word in range(1, ceil_div(machine.hidden.units, WORD)):
                total = total + load(terms + word * machine.strips * size + i)
            store(patch.sums + i, total)
