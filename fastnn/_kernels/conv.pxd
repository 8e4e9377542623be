from fastnn._kernels.gemm cimport Matrix
from fastnn._kernels.window cimport Plan, Strip, WindowOp


cdef class Convolution(WindowOp):
    cdef Py_ssize_t mixed_taps  # taps that the product runs over; a subclass may do them first
    cdef bint pointwise  # whether a patch is just its pixel

    cdef Matrix inputs(
        self, const Plan* plan, Strip* strip, Py_ssize_t channel, Py_ssize_t channels
    ) noexcept nogil
    cdef bint packs_transposed(self, const Plan* plan) noexcept nogil
    cdef Matrix block_weights(self, const Plan* plan, const Strip* strip) noexcept nogil
    cdef void mix(self, const Plan* plan, Strip* strip, Matrix inputs) noexcept nogil
    cdef void learn(
        self, const Plan* plan, Strip* strip, Matrix inputs, const Py_ssize_t* weight_rows
    ) noexcept nogil
    cdef void unmix(
        self, const Plan* plan, Strip* strip, Py_ssize_t first, Py_ssize_t pixels, Matrix target
    ) noexcept nogil
