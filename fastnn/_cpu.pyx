"""Asks the processor which instruction sets it and its operating system support."""

cdef extern from "simd.h":
    bint CPU_HAS_AVX512, CPU_HAS_AVX2, CPU_HAS_NEON


def supported_targets():
    """The targets that this processor can run, best first."""
    found = {"avx512": CPU_HAS_AVX512, "avx2": CPU_HAS_AVX2, "neon": CPU_HAS_NEON, "baseline": True}
    return [name for name in found if found[name]]
