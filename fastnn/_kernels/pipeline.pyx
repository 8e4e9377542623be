"""Inference through many window operations in one parallel region, with no Python between them."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from numpy cimport ndarray

from fastnn._kernels.forward cimport Forward
from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.operand cimport pending
from fastnn._kernels.parallel cimport Task, run_in_turn, thread_count
from fastnn._kernels.simd cimport round_up
from fastnn._kernels.window cimport Weights, WindowOp

cdef enum:  # the slots that name activations
    NOWHERE, INPUT, ADDEND, FIRST_FREE
    SLOTS = 256  # each level of nesting takes one

cdef enum:
    # An activation of at most this many floats shares its place only with others of its size. Each
    # thread then keeps writing the cache lines that it holds, which is much faster than swapping.
    SMALL = 1 << 17

nowhere, input_slot, addend_slot, first_free_slot = NOWHERE, INPUT, ADDEND, FIRST_FREE


@cython.final
cdef class Stage:
    """target = closing(op(opening(source))) + addend, where each of the two is an affine (or None)
    and then perhaps a ReLU, and the three arrays are named by their slots."""

    cdef readonly WindowOp op
    cdef Weights weights
    cdef public ndarray affine, closing_affine
    cdef public bint relu, closing_relu
    cdef public int source, target, addend

    def __init__(self, WindowOp op not None, Weights weights, int source, int target):
        self.op, self.weights = op, weights
        self.source, self.target, self.addend = source, target, NOWHERE


@cython.final
cdef class Schedule:
    """The stages as jobs, for one batch size and thread count."""

    cdef list stages, jobs
    cdef list places  # where in the activations' memory each stage writes
    cdef Task* tasks
    cdef Py_ssize_t samples, scratch_size, memory_size
    cdef int threads

    def __cinit__(self, list stages, Py_ssize_t samples):
        cdef Stage stage
        cdef Forward job
        cdef Py_ssize_t i
        self.stages, self.jobs, self.samples, self.threads = stages, [], samples, thread_count()
        self.tasks = <Task*>PyMem_Malloc(len(stages) * sizeof(Task))
        if not self.tasks:
            raise MemoryError
        for i, stage in enumerate(stages):
            job = Forward.__new__(Forward)
            job.begin(stage.op, stage.weights, samples)
            job.cut(stage.weights, False, True)
            job.plan.x = pending(stage.affine, stage.relu, stage.op.channels)
            job.finished = pending(stage.closing_affine, stage.closing_relu, stage.op.filters)
            self.jobs.append(job)
            self.tasks[i] = Task(<void*>job, job.items, job.threads > 1)
            self.scratch_size = max(self.scratch_size, job.scratch_size)
        self.lay_out_memory()

    def __dealloc__(self):
        PyMem_Free(self.tasks)

    cdef lay_out_memory(self):
        cdef Stage stage
        keys, sizes, starts = [], {}, {}
        for stage in self.stages[:len(self.stages) - 1]:
            size = round_up(self.samples * outputs(stage.op), 16)
            key = stage.target, min(size, SMALL + 1)
            sizes[key] = max(sizes.get(key, 0), size)
            keys.append(key)
        for key in sizes:
            starts[key] = self.memory_size
            self.memory_size += sizes[key]
        self.places = [starts[key] for key in keys]

    cdef int run(self, const float* x, const float* addend, float* out) except -1:
        cdef Stage stage
        cdef Forward job
        cdef Py_ssize_t i, last = len(self.jobs) - 1
        cdef const float* slots[SLOTS]
        memory = empty((self.memory_size,))
        slots[NOWHERE], slots[INPUT], slots[ADDEND] = NULL, x, addend
        for i in range(last + 1):
            stage, job = self.stages[i], self.jobs[i]
            job.plan.x.data, job.addend = slots[stage.source], slots[stage.addend]
            job.plan.out = out if i == last else data_of(memory) + <Py_ssize_t>self.places[i]
            slots[stage.target] = job.plan.out
            if stage.closing_affine is not None or stage.closing_relu:
                job.finished.data = job.plan.out
        return run_in_turn(self.tasks, last + 1, self.scratch_size)


cdef inline Py_ssize_t outputs(WindowOp op) noexcept:
    return op.down.out * op.across.out * op.filters


@cython.final
cdef class Pipeline:
    """Its first stage reads the input, and its last one writes the output."""

    cdef list stages
    cdef list idle  # the schedules last used: one for each Python thread that has been here at once

    def __init__(self, stages):
        self.stages, self.idle = list(stages), []

    def run(self, ndarray x not None, addend=None):
        cdef WindowOp first = (<Stage?>self.stages[0]).op
        cdef WindowOp last = (<Stage?>self.stages[len(self.stages) - 1]).op
        cdef Py_ssize_t samples = len(x)
        out = empty((samples,) + last.out_shape)
        if not samples:
            return out
        cdef Schedule schedule = self.idle.pop() if self.idle else None
        if schedule is None or schedule.samples != samples or schedule.threads != thread_count():
            schedule = Schedule(self.stages, samples)
        schedule.run(
            floats(x, samples * first.down.size * first.across.size * first.channels),
            floats(addend, samples * outputs(last)),
            data_of(out),
        )
        self.idle.append(schedule)
        return out
