"""A query's nearest rows so far. Rows gather unsorted, and when there are 2k the farther half goes.
That costs a few cycles a row at any k, where a heap would cost a chain of mispredicted branches."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

# A distance's bits above a row's index: distances are >= 0, so keys order as neighbours do.
ctypedef uint64_t Key

cdef struct Shortlist:
    Key* keys  # (2k,)
    Py_ssize_t count
    float reach  # k rows are known to lie within this distance; below 0 once no row can enter


cdef inline Key key_of(float distance, Py_ssize_t index) noexcept nogil:
    cdef uint32_t bits = 0
    memcpy(&bits, &distance, sizeof(float))
    return <Key>bits << 32 | <Key>index


cdef inline float distance_in(Key key) noexcept nogil:
    cdef uint32_t bits = key >> 32
    cdef float distance = 0
    memcpy(&distance, &bits, sizeof(float))
    return distance


cdef inline Py_ssize_t index_in(Key key) noexcept nogil:
    return <uint32_t>key


cdef inline Py_ssize_t partition(Key* keys, Py_ssize_t count) noexcept nogil:
    """Moves the smaller keys before a pivot, without a branch, and returns the pivot's place."""
    cdef Py_ssize_t i, smaller = 0, last = count - 1
    cdef Py_ssize_t drawn = ((keys[0] + last) * 0x9E3779B97F4A7C15ULL >> 32) * count >> 32
    cdef Key key, pivot = keys[drawn]
    keys[drawn] = keys[last]
    for i in range(last):
        key = keys[i]
        keys[i] = keys[smaller]
        keys[smaller] = key
        smaller += key < pivot
    keys[last] = keys[smaller]
    keys[smaller] = pivot
    return smaller


cdef inline void select(Key* keys, Py_ssize_t count, Py_ssize_t k) noexcept nogil:
    """Moves the `k` smallest keys to the front, the largest of them last."""
    cdef Py_ssize_t place
    while count > 1 and k > 0:
        place = partition(keys, count)
        if place >= k:
            count = place
        else:
            keys, count, k = keys + place + 1, count - place - 1, k - place - 1


cdef inline void enlist(
    Shortlist* nearest, Py_ssize_t k, float distance, Py_ssize_t index
) noexcept nogil:
    """Rows must come in the order of their indices."""
    if distance > nearest.reach:
        return
    nearest.keys[nearest.count] = key_of(distance, index)
    nearest.count += 1
    if nearest.count == 2 * k:
        select(nearest.keys, 2 * k, k)
        nearest.count, nearest.reach = k, min(distance_in(nearest.keys[k - 1]), nearest.reach)
        if distance_in(nearest.keys[k - 1]) == 0:  # later rows would lose the tie
            nearest.reach = -1
