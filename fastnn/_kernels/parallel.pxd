cdef struct Task:
    void* job
    Py_ssize_t items
    bint shared  # whether it is worth more than one thread


cdef class Job:
    cdef void work(self, Py_ssize_t item, float* scratch) noexcept nogil
    cdef int run(self, Py_ssize_t items, double cycles, Py_ssize_t scratch_size=*) except -1
    cdef void share(
        self, Py_ssize_t items, int threads, float* scratch, Py_ssize_t scratch_step
    ) noexcept nogil

cpdef int thread_count() except -1
cdef int threads_for(double cycles) except -1
cdef int run_in_turn(const Task* tasks, Py_ssize_t count, Py_ssize_t scratch_size) except -1
