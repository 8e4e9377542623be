"""Batch norm's work per channel. Its work per pixel is done by the kernels on either side.

`moments` has float64 rows count, sum(x) and sum(x^2). `affine` is a `Source`'s.
"""

cimport numpy as cnp
from libc.math cimport sqrt

from fastnn._kernels.memory cimport data_of, empty, floats
from fastnn._kernels.operand cimport padded

cnp.import_array()

cdef struct Statistics:
    double mean, variance


cdef const double* doubles(cnp.ndarray moments, Py_ssize_t channels) except NULL:
    if not (
        cnp.PyArray_TYPE(moments) == cnp.NPY_FLOAT64
        and cnp.PyArray_ISCARRAY_RO(moments)
        and cnp.PyArray_SIZE(moments) == 3 * channels
    ):
        raise ValueError(f"expected float64 moments of shape (3, {channels})")
    return <const double*>cnp.PyArray_DATA(moments)


cdef inline Statistics statistics_of(
    const double* moments, Py_ssize_t channels, Py_ssize_t c
) noexcept:
    cdef double mean = moments[channels + c] / moments[c]
    cdef double variance = moments[2 * channels + c] / moments[c] - mean * mean
    return Statistics(mean, 0 if variance < 0 else variance)


cdef cnp.ndarray zero_rows(Py_ssize_t rows, Py_ssize_t channels):
    result = empty((rows, padded(channels)))
    cnp.PyArray_FILLWBYTE(result, 0)
    return result


def normalizing_affine(cnp.ndarray moments not None, gamma not None, beta not None, double epsilon):
    """The affine that normalises data with these moments."""
    cdef Py_ssize_t c, channels = len(gamma), row = padded(channels)
    cdef const double* sums = doubles(moments, channels)
    cdef const float* gain = floats(gamma, channels)
    cdef const float* bias = floats(beta, channels)
    result = zero_rows(3, channels)
    cdef float* affine = data_of(result)
    cdef Statistics statistics
    cdef double scale
    for c in range(channels):
        statistics = statistics_of(sums, channels, c)
        scale = gain[c] / sqrt(statistics.variance + epsilon)
        affine[c] = statistics.mean
        affine[row + c] = scale
        affine[2 * row + c] = bias[c] + (affine[c] - statistics.mean) * scale  # the mean's rounding
    return result


def gradients(
    cnp.ndarray moments not None, affine not None, sums not None, double epsilon, bint constant
):
    """From a `Sink`'s sums: the gradients by gamma and by beta, and the affine of the `Source`
    that gives the gradient by the input. `constant` moments do not depend on the input."""
    cdef Py_ssize_t c, channels = moments.shape[1], row = padded(channels)
    cdef const double* totals = doubles(moments, channels)
    cdef const float* forward = floats(affine, 3 * row)
    cdef const float* err_sums = floats(sums, 2 * row)
    by_gamma, by_beta, result = empty((channels,)), empty((channels,)), zero_rows(4, channels)
    cdef float* backward = data_of(result)
    cdef Statistics statistics
    cdef double rounding, moment, precision, slope, scale
    for c in range(channels):
        statistics = statistics_of(totals, channels, c)
        precision = 1 / (statistics.variance + epsilon)
        rounding, scale = forward[c] - statistics.mean, forward[row + c]
        moment = err_sums[row + c] + rounding * err_sums[c]  # sum(g * (x - mean))
        data_of(by_gamma)[c] = moment * sqrt(precision) if totals[c] else 0  # 0 without samples
        data_of(by_beta)[c] = err_sums[c]
        backward[3 * row + c] = scale
        if not constant:
            slope = -scale * moment * precision / totals[c]
            backward[c] = forward[c]
            backward[row + c] = slope
            backward[2 * row + c] = slope * rounding - scale * err_sums[c] / totals[c]
    return by_gamma, by_beta, result


def follow_moments(cnp.ndarray moments not None, double weight, mean not None, variance not None):
    """Moves the running `mean` and `variance` by `weight` of the way to those of `moments`."""
    cdef Py_ssize_t c, channels = len(mean)
    cdef const double* sums = doubles(moments, channels)
    cdef float* means = floats(mean, channels)
    cdef float* variances = floats(variance, channels)
    cdef Statistics statistics
    for c in range(channels):
        statistics = statistics_of(sums, channels, c)
        means[c] = (1 - weight) * means[c] + weight * statistics.mean
        variances[c] = (1 - weight) * variances[c] + weight * statistics.variance
