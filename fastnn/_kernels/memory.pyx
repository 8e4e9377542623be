"""Aligned arrays whose memory is reused: the first touch of a page costs more than most kernels.

An array's memory returns to the pool when the last reference to it goes, so a result that the
caller keeps is never overwritten. The GIL guards the pool.

Reused and rounded-up blocks would hide a kernel's faults, so FASTNN_GUARD_MEMORY=1 turns the pool
off. Each array is then an exact allocation, full of NaNs, with one cache line after it: kernels may
read that line, and the process aborts if one has written to it.
"""

import os

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdio cimport fputs, stderr
from libc.stdlib cimport abort, free
from libc.string cimport memset
from posix.stdlib cimport posix_memalign

cnp.import_array()

cdef enum:
    ALIGNMENT = 64
    LARGEST_KEPT = 1 << 30  # bytes; a larger block goes straight back to the system
    ALWAYS_KEPT = 1 << 26  # bytes that may idle, however little has been in use
    UNWRITTEN = 0xFF  # four of these bytes are a NaN

guarded = bool(os.environ.get("FASTNN_GUARD_MEMORY"))
cdef bint pool_is_off = guarded

cdef object physical_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
cdef dict idle = {}  # size -> its free blocks, last freed (so warmest) last; oldest size first
cdef Py_ssize_t idle_bytes = 0, used_bytes = 0, peak_bytes = 0


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Lease:
    """The base of a pooled array."""

    cdef cnp.ndarray block
    cdef Py_ssize_t size
    cdef unsigned char* start  # in place of a block, when the pool is off

    def __dealloc__(self):
        global idle_bytes, used_bytes
        if pool_is_off:
            check_and_free(self.start, self.size)
        elif self.size and idle is not None:
            used_bytes -= self.size
            idle_bytes += self.size
            idle.setdefault(self.size, []).append(self.block)


cdef Lease guarded_lease(Py_ssize_t size):
    cdef void* start
    if posix_memalign(&start, ALIGNMENT, size + ALIGNMENT):
        raise MemoryError
    cdef Lease result = Lease.__new__(Lease)
    result.start = <unsigned char*>memset(start, UNWRITTEN, size + ALIGNMENT)
    result.size = size
    return result


cdef void check_and_free(unsigned char* start, Py_ssize_t size) noexcept:
    cdef Py_ssize_t i
    for i in range(size, size + ALIGNMENT):
        if start[i] != UNWRITTEN:
            fputs("fastnn: a kernel wrote past the end of an array\n", stderr)
            abort()
    free(start)


cdef Py_ssize_t size_class(Py_ssize_t size) noexcept:
    """Rounds up by at most an eighth, so that near sizes share blocks."""
    cdef Py_ssize_t step = 256
    while step * 16 <= size:
        step *= 2
    return (size // step + 1) * step if size % step or not size else size


cdef shrink(Py_ssize_t limit):
    global idle_bytes
    for size in list(idle):
        blocks = idle.get(size)
        while blocks and idle_bytes > limit:
            idle_bytes -= size
            blocks.pop()
        if not blocks:
            idle.pop(size, None)


cdef Lease lease(Py_ssize_t size):
    global idle_bytes, used_bytes, peak_bytes
    cdef Lease result = Lease.__new__(Lease)
    if size > LARGEST_KEPT:
        result.block = np.empty(size + 2 * ALIGNMENT, np.uint8)
        return result
    size = size_class(size)
    cdef list blocks = idle.get(size)
    if blocks:
        result.block = blocks.pop()
        idle_bytes -= size
    else:
        # The pool holds at most 1.5 times what has been in use at once, however sizes vary.
        peak_bytes = max(peak_bytes, used_bytes + size)
        limit = peak_bytes * 3 // 2 + ALWAYS_KEPT - used_bytes - size
        if idle_bytes > limit:
            shrink(limit)
        result.block = np.empty(size + 2 * ALIGNMENT, np.uint8)
    result.size = size
    used_bytes += size
    return result


cpdef cnp.ndarray empty(tuple shape):
    """An uninitialised float32 array that starts on a cache line."""
    cdef cnp.npy_intp[32] lengths
    cdef double size = sizeof(float)
    cdef int axis, axes = len(shape)
    if axes > 32:
        raise ValueError(f"an array may have at most 32 axes; got {axes}")
    for axis in range(axes):
        lengths[axis] = shape[axis]
        size *= lengths[axis]
    if size > <double>physical_memory:
        raise MemoryError(
            f"an array of shape {shape} needs {size / 1e9:,.1f} GB; "
            f"this machine has {physical_memory / 1e9:,.1f} GB"
        )
    cdef Lease memory
    cdef size_t start
    if pool_is_off:
        memory = guarded_lease(<Py_ssize_t>size)
        start = <size_t>memory.start
    else:
        memory = lease(<Py_ssize_t>size)
        start = (<size_t>cnp.PyArray_DATA(memory.block) + ALIGNMENT - 1) & -ALIGNMENT
    array = cnp.PyArray_SimpleNewFromData(axes, lengths, cnp.NPY_FLOAT32, <void*>start)
    cnp.set_array_base(array, memory)
    return array


cdef bint is_pooled(cnp.ndarray array) noexcept:
    """If so, a cache line past its end may be read."""
    return type(cnp.get_array_base(array)) is Lease


cdef float* floats(array, Py_ssize_t size) except? NULL:
    """The data of a C-ordered float32 array of `size` elements, or NULL for None."""
    if array is None:
        return NULL
    if not (
        cnp.PyArray_Check(array)
        and cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32
        and cnp.PyArray_ISCARRAY_RO(array)
        and cnp.PyArray_SIZE(array) == size
    ):
        raise ValueError(
            f"expected a C-ordered float32 array of {size} elements; got shape {np.shape(array)}"
        )
    return <float*>cnp.PyArray_DATA(array)


def release():
    """Gives all idle memory back to the system."""
    global peak_bytes
    shrink(0)
    peak_bytes = used_bytes


def pooled_bytes():
    """The pool's bytes, in use and idle."""
    return used_bytes + idle_bytes
