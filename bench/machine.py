"""This machine: its name, and the limits that set a row's floor."""

import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import fastnn as nn

HEADER = Path(__file__).parents[1] / "fastnn/_kernels/simd.h"
FLAGS = {"avx512": ["-march=x86-64-v4"], "avx2": ["-march=x86-64-v3"]}
# Twelve independent multiply-adds keep the vector units full.
PEAK = """
#include <stdio.h>
int main(void) {
    volatile float result = 0;
    double start = omp_get_wtime();
    #pragma omp parallel
    {
        volatile float one = 1;
        vec x = to_float(lane_numbers()) * (one / 32), sums[12];
        for (int i = 0; i < 12; i++) sums[i] = to_float(lane_numbers()) * one + (float)i;
        for (int k = 0; k < 10000000; k++)
            for (int i = 0; i < 12; i++) sums[i] = sums[i] * x + x;
        for (int i = 0; i < 12; i++)
            for (int lane = 0; lane < LANES; lane++) result += sums[i][lane];
    }
    printf("%g", omp_get_max_threads() * 1e7 * 12 * 2 * LANES / (omp_get_wtime() - start));
}
"""


def peak_flops():
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/peak"
        flags = ["-O3", "-fopenmp", "-ffp-contract=fast", *FLAGS.get(nn.cpu_target(), [])]
        command = ["cc", *flags, "-include", HEADER, "-o", program, "-x", "c", "-"]
        subprocess.run(command, input=PEAK, text=True, check=True)
        threads = {"OMP_NUM_THREADS": str(nn.get_num_threads())}
        return max(float(subprocess.check_output([program], env=threads)) for _ in range(10))


def copy_speed():
    """Bytes read and written a second, on arrays larger than the caches."""
    threads = nn.get_num_threads()
    sources, targets = np.ones((2, threads, (1 << 28) // threads), np.uint8)
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.copyto, targets, sources))
            times.append(time.perf_counter() - start)
    return 2 * sources.nbytes / min(times)


def describe():
    info = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", info, re.M))
    name = "{model name} (family {cpu family}, model {model})".format(**fields) if fields else "Arm"
    return {
        "processor": name,
        "target": nn.cpu_target(),
        "threads": nn.get_num_threads(),
        "peak": peak_flops(),
        "copy": copy_speed(),
    }
