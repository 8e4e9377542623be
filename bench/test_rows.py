"""Measures one library on one row. `python -m bench` runs each case in a process of its own."""

import numpy as np
import pytest

from bench.memory import peak_growth
from bench.rows import ROWS

CASES = [(row.name, library) for row in ROWS.values() for library in row.libraries]


@pytest.mark.parametrize(("name", "library"), CASES)
def test_row(benchmark, name, library):
    row = ROWS[name]
    work = row.libraries[library]()
    answer = np.asarray(work.answer, float)
    assert np.isfinite(answer).all()
    benchmark.extra_info["answer"] = answer.ravel().tolist()
    if row.memory:
        benchmark.extra_info["figure"] = peak_growth(lambda: benchmark.pedantic(work.run))
    else:
        work.run()
        benchmark(work.run)
        benchmark.extra_info["figure"] = 1000 * benchmark.stats["median"] / work.repeats
