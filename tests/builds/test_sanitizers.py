"""The kernel tests under AddressSanitizer and UndefinedBehaviorSanitizer, with the pool off."""

import sys

import pytest
from building import KERNEL_TESTS, PYTEST, attempt, build, run

import fastnn as nn

# GCC does not check masked loads and stores. Only the baseline and NEON targets do without them.
TARGETS = sorted({nn.cpu_target(), "neon" if nn.cpu_target() == "neon" else "baseline"})
FLAGS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"

# A real kernel, given an array that claims to be longer than its memory.
OVERRUN = """
from numpy.lib.stride_tricks import as_strided
from fastnn._kernels import elementwise, memory
x = as_strided(memory.empty((64,)), (64 + {extra},))
elementwise.apply(elementwise.Function.RELU, x)
"""


@pytest.fixture(scope="module")
def sanitized():
    folder = build("sanitized", FASTNN_TARGETS=",".join(TARGETS), FASTNN_FLAGS=FLAGS)
    return {
        "cwd": folder,
        "LD_PRELOAD": " ".join(
            run("gcc", f"-print-file-name={library}", cwd=folder).strip()
            for library in ("libasan.so", "libstdc++.so")  # which NumPy's exceptions need early
        ),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python does not free everything at exit
        "FASTNN_GUARD_MEMORY": 1,
    }


@pytest.mark.parametrize("target", TARGETS)
def test_kernels(sanitized, target):
    # A report ends the process at once, so pytest must not hold it back.
    run(sys.executable, *PYTEST, "--capture=sys", *KERNEL_TESTS, FASTNN_CPU=target, **sanitized)


@pytest.mark.parametrize("target", TARGETS)
def test_a_read_of_more_than_a_cache_line_past_an_array_is_caught(sanitized, target):
    run(sys.executable, "-c", OVERRUN.format(extra=16), FASTNN_CPU=target, **sanitized)
    process = attempt(
        sys.executable, "-c", OVERRUN.format(extra=32), FASTNN_CPU=target, **sanitized
    )
    assert process.returncode != 0 and "AddressSanitizer: heap-buffer-overflow" in process.stdout
