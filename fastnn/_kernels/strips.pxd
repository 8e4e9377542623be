from fastnn._kernels.parallel cimport Job
from fastnn._kernels.window cimport Plan, Strip, Weights, WindowOp


cdef enum:
    ITEMS = 64  # work items to aim for: one for each core of a large node

cdef enum Buffer:  # a thread's scratch, in order
    BLOCK_NUMBER, PIXEL_OFFSETS, TAP_OFFSETS, WINDOW, ERR, ERR_WINDOW, CARRY, WORK
    BUFFERS = 11


cdef class Pass(Job):
    cdef WindowOp op
    cdef Plan plan
    cdef Py_ssize_t groups, items, scratch_size
    cdef double cycles
    cdef int threads
    cdef Py_ssize_t[BUFFERS + 1] starts

    cdef int begin(self, WindowOp op, Weights weights, Py_ssize_t samples) except -1
    cdef void cut_rows(self, Py_ssize_t pixels) noexcept
    cdef void cut_channels(self, Py_ssize_t channels, Py_ssize_t widest, Py_ssize_t unit) noexcept
    cdef void lay_out_scratch(self, Py_ssize_t window_channels) noexcept
    cdef bint open_scratch(self, Strip* strip, float* scratch, Py_ssize_t block) noexcept nogil
    cdef void list_offsets(self, Py_ssize_t* pixels, Py_ssize_t* taps) noexcept nogil
    cdef void place(
        self, Strip* strip, Py_ssize_t image, Py_ssize_t row, Py_ssize_t end
    ) noexcept nogil
    cdef void go_to(self, Strip* strip, Py_ssize_t number) noexcept nogil
    cdef void expect_inputs(self, Strip* strip, const Strip* of, const float* data) noexcept nogil
    cdef void expect_outputs(self, Strip* strip, const Strip* of, const float* data) noexcept nogil
