from fastnn._kernels.compare cimport Comparison
from fastnn._kernels.shortlist cimport Shortlist


cdef class Search(Comparison):
    cdef Shortlist* lists  # (shards, queries); their keys lie as (queries, shards, 2k)
    cdef object memory
    cdef Py_ssize_t k, first  # the index of the first row of the part in hand


cdef inline Shortlist* list_of(Search search, Py_ssize_t shard, Py_ssize_t i) noexcept nogil:
    return search.lists + shard * search.rows + i
