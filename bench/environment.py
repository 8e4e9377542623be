"""The variables under which every library is measured."""

import os

import fastnn as nn


def environment(tuned_malloc=True):
    """The same for every side: thread count, instruction set, allocator, and no calls home."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("OPENBLAS_", "MALLOC_"))}
    variables |= {
        "OMP_NUM_THREADS": str(nn.get_num_threads()),
        "TF_NUM_INTRAOP_THREADS": str(nn.get_num_threads()),
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "NO_ALBUMENTATIONS_UPDATE": "1",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    if tuned_malloc:
        variables |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
    if nn.cpu_target() == "avx512":  # FAISS's OpenBLAS takes newer processors for very old ones
        variables |= {"OPENBLAS_CORETYPE": "SkylakeX"}
    if nn.cpu_target() == "avx2":
        variables |= {
            "ATEN_CPU_CAPABILITY": "avx2",
            "ONEDNN_MAX_CPU_ISA": "AVX2",
            "MKL_ENABLE_INSTRUCTIONS": "AVX2",
            "OPENBLAS_CORETYPE": "Haswell",
            "FAISS_SIMD_LEVEL": "AVX2",
        }
    return variables
