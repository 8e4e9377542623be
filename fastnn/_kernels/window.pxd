from numpy cimport ndarray

from fastnn._kernels.axis cimport Axis
from fastnn._kernels.gemm cimport Index, Lookahead
from fastnn._kernels.operand cimport Sink, Source, Span


cdef enum:
    STREAMING_BLOCK = 1024  # channels; with no overlap to keep in cache, whole rows stream best

cdef struct Plan:
    # How one call is cut into strips, and what all its strips share.
    bint backward, want_input
    Py_ssize_t samples
    Py_ssize_t images, rows, pixels  # most in a strip: whole images, or output rows of one image
    Py_ssize_t cuts, strips  # strips in an image, and in all
    Py_ssize_t block, blocks  # channels that one work item writes, and how many such blocks
    Py_ssize_t lines, width, pitch  # each image's window is (lines, width, pitch)
    Py_ssize_t window_size, err_pitch
    Py_ssize_t[4] work_sizes  # floats of scratch that the operation wants
    Source x
    float* out
    bint streams  # whether `out` suits streaming, and the pass does not read it again
    float* chosen_values  # see `Choices`; or NULL
    float* chosen_taps
    const float* spatial
    const float* mixing
    const float* packed
    const float* bias

cdef struct Strip:
    Py_ssize_t image, images, row, rows
    Span span  # output pixels, and the item's block of output (forward) or input channels
    Span wanted  # the part of that which the forward pass keeps
    bint warming_up  # whether it is another group's, redone for what it carries over
    bint learning  # whether this strip adds to the weights' gradients
    bint first  # whether it is the first to: `mixing_grad` is then still unwritten
    const Py_ssize_t* pixel_offsets  # where each output pixel's patch starts in the window
    const Py_ssize_t* tap_offsets  # where each tap of the kernel lies in a patch
    float* window  # the input, with its padding and pending operations applied
    float* err  # (pixels, err_pitch), the gradient by the output
    float* err_window  # the gradient by the window
    float* work[4]
    float* spatial_grad
    float* mixing_grad
    Sink sink
    Lookahead ahead


cdef class Weights:
    cdef ndarray spatial, mixing, bias
    cdef dict packed  # by operation

    cdef ndarray packed_for(self, WindowOp op)


cdef class WindowOp:
    cdef Axis down, across
    cdef Py_ssize_t channels, filters, taps
    cdef readonly tuple in_shape, out_shape
    cdef Py_ssize_t spatial_size  # weights that work within a channel
    cdef Py_ssize_t mixing_size  # weights that mix channels; without any, channels are independent
    cdef bint has_window  # if not, it reads the input and writes to the sink itself
    cdef bint must_pack  # whether `forward_strip` cannot read the mixing weights as they are stored
    cdef bint compact  # whether pixels in its scratch go unpadded, as suits thin channels
    cdef Py_ssize_t tile  # windows cover whole squares of this many outputs a side
    cdef Py_ssize_t forward_pixels, backward_pixels  # the best size of a strip
    cdef Py_ssize_t least_pixels  # below this, threads share channels rather than rows
    cdef Py_ssize_t forward_block, backward_block  # the widest block of channels
    cdef Py_ssize_t forward_window  # channels in the forward window; 0 for the item's block

    cdef WindowOp for_batch(self, Py_ssize_t samples)
    cdef ndarray pack_mixing(self, const float* mixing)
    cdef void size_work(self, Plan* plan) noexcept
    cdef void forward_strip(self, const Plan* plan, Strip* strip) noexcept nogil
    cdef void begin_block(self, const Plan* plan, Strip* strip) noexcept nogil
    cdef void backward_strip(self, const Plan* plan, Strip* strip) noexcept nogil
    cdef void end_item(self, const Plan* plan, Strip* strip) noexcept nogil
    cdef void stage(
        self, const Plan* plan, Strip* strip, Py_ssize_t channel, Py_ssize_t channels
    ) noexcept nogil
    cdef bint is_contiguous(self, const Plan* plan) noexcept nogil


cdef inline Py_ssize_t* as_table(float* work) noexcept nogil:
    """Scratch that holds offsets, each of which takes two floats' room."""
    return <Py_ssize_t*>work


cdef inline Py_ssize_t output_pixels(WindowOp op, Py_ssize_t samples) noexcept nogil:
    return samples * op.down.out * op.across.out


cdef inline Index patches(const Strip* strip) noexcept nogil:
    return Index(0, strip.pixel_offsets)


cdef inline float* output_of(WindowOp op, const Plan* plan, const Strip* strip) noexcept nogil:
    return plan.out + strip.wanted.pixel * op.filters + strip.span.channel
