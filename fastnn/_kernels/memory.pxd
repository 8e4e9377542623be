cimport numpy as cnp

cpdef cnp.ndarray empty(tuple shape)
cdef bint is_pooled(cnp.ndarray array) noexcept
cdef float* floats(array, Py_ssize_t size) except? NULL


cdef inline float* data_of(cnp.ndarray array) noexcept:
    """The start of an array that this package allocated."""
    return <float*>cnp.PyArray_DATA(array)
