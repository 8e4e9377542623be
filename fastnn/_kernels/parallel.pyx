"""The one parallel loop. Every kernel is a `Job` that it runs."""

import os
from time import perf_counter

from cython.parallel cimport parallel
from libc.stdint cimport uint64_t
from numpy cimport ndarray

from fastnn._kernels.memory cimport data_of, empty
from fastnn._kernels.simd cimport round_up

from fastnn._cores import default_threads
from fastnn._kernels.memory import guarded

cdef extern from "simd.h" nogil:
    bint HAS_OPENMP
    uint64_t FLUSH_TO_ZERO
    uint64_t float_mode()
    void set_float_mode(uint64_t mode)
    int omp_get_max_threads()
    int omp_get_num_threads()
    int omp_get_thread_num()
    void finish_streams()
    void stop_workers()
    void wait_for_team()
    Py_ssize_t take_ticket(Py_ssize_t* counter)

cdef enum:
    MOST_THREADS = 1024
    WORTH_SHARING = 12000  # cycles; starting and joining a team costs about 2,000
    LINE = 16  # counters that keep two threads' counters on different pairs of cache lines
    NEIGHBOURS = 4  # how many threads' shares a thread works on, its own first

has_openmp = HAS_OPENMP
most_threads = MOST_THREADS

cdef int chosen = 0  # 0 until it is set or first needed
cdef int limit_at_import = omp_get_max_threads()
cdef int limit_when_chosen = limit_at_import
cdef list spare_scratch = []  # one array for each Python thread that has been in a kernel at once
cdef list log = None


def keep_log(list target):
    """Until called with None, appends to `target`, for each run of jobs, its seconds and each job's
    class, number of items, and whether threads share them. For the benchmarks."""
    global log
    log = target


def choose_threads(int count):
    global chosen, limit_when_chosen
    chosen = count
    limit_when_chosen = omp_get_max_threads()


cpdef int thread_count() except -1:
    """The chosen count, or less if OpenMP's own limit has been lowered since (by threadpoolctl)."""
    global chosen
    if not HAS_OPENMP:
        return 1
    if not chosen:
        chosen = min(default_threads()[0], MOST_THREADS)
    cdef int limit = omp_get_max_threads()
    return chosen if limit == limit_at_import or limit == limit_when_chosen else min(chosen, limit)


cdef int threads_for(double cycles) except -1:
    # All or one: libgomp ends the threads that a smaller team leaves out.
    return thread_count() if cycles > WORTH_SHARING else 1


cdef class Job:
    """Independent work items. A subclass holds the operands and overrides `work`."""

    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil:
        pass

    cdef int run(self, Py_ssize_t items, double cycles, Py_ssize_t scratch_size=0) except -1:
        """Does every item without the GIL. `cycles` is a rough cost of them all on one core.

        Each thread has `scratch_size` aligned floats, which last from item to item. The first
        starts as 0, so that an item can tell what an earlier one left there.
        """
        cdef Task task = Task(<void*>self, items, cycles > WORTH_SHARING)
        return run_in_turn(&task, 1, scratch_size)

    cdef void share(
        self, Py_ssize_t items, int threads, float* scratch, Py_ssize_t scratch_step
    ) noexcept nogil:
        """`run` for a caller that has no GIL and brings its own scratch."""
        cdef Task task = Task(<void*>self, items, True)
        launch(&task, 1, threads, scratch, scratch_step)


cdef int run_in_turn(const Task* tasks, Py_ssize_t count, Py_ssize_t scratch_size) except -1:
    """`Job.run` for jobs that each need the results of those before, with one team for all."""
    cdef int threads = 1
    cdef Py_ssize_t i
    for i in range(count):
        if tasks[i].shared and tasks[i].items > 1:
            threads = thread_count()
            break
    cdef ndarray scratch = None
    cdef float* start = NULL
    cdef Py_ssize_t step = 0
    if scratch_size:
        scratch = spare_scratch.pop() if spare_scratch else None
        if guarded:  # no room to spare, which would hide an overrun
            scratch = empty((threads, round_up(scratch_size, LINE)))
        elif scratch is None or scratch.shape[0] < threads or scratch.shape[1] < scratch_size:
            scratch = empty((thread_count(), round_up(scratch_size, 1024)))
        start, step = data_of(scratch), scratch.shape[1]
    started = None if log is None else perf_counter()
    with nogil:
        launch(tasks, count, threads, start, step)
    if scratch_size:
        spare_scratch.append(scratch)
    if started is not None and log is not None:
        jobs = [(type(<Job>tasks[i].job), tasks[i].items, tasks[i].shared) for i in range(count)]
        log.append((perf_counter() - started, jobs))
    return 0


cdef void launch(
    const Task* tasks, Py_ssize_t count, int threads, float* scratch, Py_ssize_t scratch_step
) noexcept nogil:
    cdef Py_ssize_t[MOST_THREADS * LINE] taken
    cdef int thread, other
    for other in range(threads):
        taken[other * LINE] = 0
    if threads == 1:
        work_on_tasks(tasks, count, taken, 0, 1, scratch)
        return
    with parallel(num_threads=threads):
        thread = omp_get_thread_num()
        work_on_tasks(
            tasks, count, taken, thread, omp_get_num_threads(), scratch + thread * scratch_step
        )


cdef void work_on_tasks(
    const Task* tasks, Py_ssize_t count, Py_ssize_t* taken, int thread, int threads, float* scratch
) noexcept nogil:
    """Subnormal numbers, which are very slow, count as 0 meanwhile."""
    cdef uint64_t mode = float_mode()
    cdef Py_ssize_t i
    set_float_mode(mode | FLUSH_TO_ZERO)
    for i in range(count):
        if tasks[i].shared or thread == 0:
            work_on_shares(
                <Job>tasks[i].job, tasks[i].items, taken + i % 2, thread,
                threads if tasks[i].shared else 1, scratch,
            )
        if i + 1 < count:
            taken[thread * LINE + (i + 1) % 2] = 0  # two counters take turns, so none is in use
            if threads > 1:
                wait_for_team()
    set_float_mode(mode)


cdef void work_on_shares(
    Job job, Py_ssize_t items, Py_ssize_t* taken, int thread, int threads, float* scratch
) noexcept nogil:
    """A thread starts on its own run of items, whose data the last kernel left in its cache, and
    then helps its neighbours."""
    cdef Py_ssize_t item, owner, turn
    if scratch:
        scratch[0] = 0
    if items <= threads:  # nothing to help with, so no counter need cross between cores
        for item in range(items * thread // threads, items * (thread + 1) // threads):
            job.work(item, scratch)
    for turn in range(min(threads, NEIGHBOURS) if items > threads else 0):
        owner = (thread + turn) % threads
        while True:
            item = items * owner // threads + take_ticket(&taken[owner * LINE])
            if item >= items * (owner + 1) // threads:
                break
            job.work(item, scratch)
    finish_streams()


def release_scratch():
    spare_scratch.clear()


def _stop_workers():
    stop_workers()


# A forked child has none of the parent's workers, and libgomp would wait for them for ever.
os.register_at_fork(before=_stop_workers)
