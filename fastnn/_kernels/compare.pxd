from numpy cimport ndarray

from fastnn._kernels.estimate cimport Recipe, Rows
from fastnn._kernels.parallel cimport Job

cdef enum:
    STRIP = 24  # rows of `a` in a block
    WIDEST = 512  # rows of `b` in a block

cdef struct Block:
    Py_ssize_t row, rows, column, columns  # of `a`, and of `b`
    Py_ssize_t shard

cdef float* start_of(
    ndarray out, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t* pitch
) except NULL


cdef class Comparison(Job):
    cdef Recipe recipe  # without a centre if every distance is measured
    cdef const float* a
    cdef const float* b
    cdef Rows prepared  # a
    cdef Py_ssize_t rows, columns, width, groups, shards
    cdef ndarray centre_array, prepared_array, a_array
    cdef readonly bint met_bad_value

    cdef int plan(self, metric, a, b, float trusted, bint table) except -1
    cdef int set_a(self, a) except -1
    cdef int set_b(self, b) except -1
    cdef int sweep(self, b) except -1
    cdef Block block_of(self, Py_ssize_t item) noexcept nogil
    cdef void measure_all(self, Block block) noexcept nogil
    cdef void estimate_all(
        self, Block block, Rows b, const float* panels, float* scratch
    ) noexcept nogil
    cdef float between(self, Py_ssize_t i, Py_ssize_t j) noexcept nogil
