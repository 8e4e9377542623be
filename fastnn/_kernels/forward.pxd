from numpy cimport ndarray

from fastnn._kernels.operand cimport Source, Span
from fastnn._kernels.strips cimport Pass
from fastnn._kernels.window cimport Weights


cdef class Forward(Pass):
    cdef ndarray packed
    cdef bint splits_rows  # whether strips may begin and end within a row
    cdef Source finished  # the output with what is to be done to it in place, if it has `data`
    cdef const float* addend  # added last; or NULL
    cdef double* moments  # (groups, 2, filters), or NULL

    cdef int cut(self, Weights weights, bint want_moments, bint repeated) except -1
    cdef void add(self, Span span) noexcept nogil
