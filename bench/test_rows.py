"""Measures one library on one row. `python -m bench` runs each case in a process of its own."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from bench.rows import ROWS

CASES = [(row.name, library) for row in ROWS.values() for library in row.libraries]


def resident_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


@pytest.mark.parametrize(("name", "library"), CASES)
def test_row(benchmark, name, library):
    row = ROWS[name]
    work = row.libraries[library]()
    answer = np.asarray(work.answer, float)
    assert np.isfinite(answer).all()
    benchmark.extra_info["answer"] = answer.ravel().tolist()
    if row.memory:
        before = resident_megabytes("VmRSS")
        Path(f"/proc/{os.getpid()}/clear_refs").write_text("5")  # resets the peak
        benchmark.pedantic(work.run)
        benchmark.extra_info["figure"] = resident_megabytes("VmHWM") - before
    else:
        work.run()
        benchmark(work.run)
        benchmark.extra_info["figure"] = 1000 * benchmark.stats["median"] / work.repeats
