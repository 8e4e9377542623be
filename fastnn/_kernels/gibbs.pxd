from libc.stdint cimport uint64_t

from fastnn._kernels.parallel cimport Job


cdef enum UnitKind:  # `Kind` in Python
    BINARY
    GAUSSIAN
    RECTIFIED

cdef enum Measure:  # what a half step sums over each row's units
    NOTHING
    SQUARED_ERROR  # of the means, from `reference`
    LOG_NORMALISER  # at the activation, less that at `earlier` times the activation

cdef enum:  # what `Machine.do_item` does; a subclass numbers on from the last
    LOADING, FINDING_TERMS, STEPPING, OWN_PHASES

cdef struct Layer:
    UnitKind kind
    Py_ssize_t units, pitch
    float* bias  # (pitch,)
    float dropout
    uint64_t dropout_key

cdef struct States:
    # One layer's values for a batch.
    float* values  # (rows, pitch), with zeros from the last unit to the end of its vector
    uint64_t* bits  # (words, capacity): which values are not 0, for 64 units in each word
    bint binary  # all values are 0 or 1, so `bits` tells everything

cdef struct HalfStep:
    # The activation of one layer is scale * (the other's states @ the weights) + bias.
    bint up  # from the visible layer to the hidden one
    const States* source
    States* target  # or NULL
    bint sample  # whether `target` gets draws, or the means
    uint64_t key
    float scale
    const float* bias
    Py_ssize_t bias_step  # from row to row
    float* means  # (rows, pitch) or NULL
    Measure measure
    const float* reference  # (rows, pitch)
    float earlier

cdef struct Batch:
    const float* data  # (any, units)
    const Py_ssize_t* picks  # the batch's rows in `data`; NULL for the first ones
    const Layer* layer
    States* target
    float low, high
    bint in_range  # whether all values were from `low` to `high`


cdef class Machine(Job):
    cdef Layer visible, hidden
    cdef States visible_states, hidden_states
    cdef float* weights  # (panels, visible units, PANEL), padded with zeros
    cdef Py_ssize_t panel_step
    cdef Py_ssize_t capacity, rows
    cdef Py_ssize_t first_row  # where row 0 stands in the whole batch; draws are keyed by that
    cdef list arrays  # keeps the memory

    cdef int phase, threads
    cdef Py_ssize_t items, runs  # of the phase; a thread takes a run of items at a time
    cdef float* scratch
    cdef Py_ssize_t scratch_size
    cdef double unchecked_cycles  # since the last look for Ctrl-C
    cdef Batch batch
    cdef HalfStep step
    cdef Py_ssize_t width, strips, blocks  # how the half step is cut into items
    cdef float* measures  # (strips, capacity)
    cdef float* terms  # of a step down, (words, strips, rows, STRIP); or NULL

    cdef float* zeros(self, Py_ssize_t size) except NULL
    cdef Layer new_layer(self, UnitKind kind, bias) except *
    cdef States new_states(self, const Layer* layer, Py_ssize_t batches=*) except *
    cdef int reserve_scratch(self, Py_ssize_t size) except -1
    cdef int keep_to_own_panels(self) except -1
    cdef void launch(self, int phase, Py_ssize_t items) noexcept nogil
    cdef void do_item(self, Py_ssize_t item, float* scratch) noexcept nogil
    cdef Py_ssize_t blocks_for(self, Py_ssize_t strips, Py_ssize_t rows) noexcept nogil
    cdef HalfStep plain_step(self, bint up, const States* source, States* target) noexcept nogil
    cdef int take(self, HalfStep step) except -1 nogil
    cdef double measured(self, Py_ssize_t row) noexcept nogil
    cdef void load_row(self, Py_ssize_t row) noexcept nogil
    cdef void step_block(self, Py_ssize_t item, float* scratch) noexcept nogil
