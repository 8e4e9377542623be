"""Runs rows of the benchmark: one library at a time, each in its own process, taking turns."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from bench import machine, report
from bench.environment import environment
from bench.rows import ROWS


def measure(row, library, options):
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        case = f"{Path(__file__).with_name('test_rows.py')}::test_row[{row.name}-{library}]"
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", case]
        command += [f"--benchmark-json={result}", f"--benchmark-max-time={options.seconds}"]
        command += ["--benchmark-min-rounds=3"]
        variables = environment(not options.default_malloc)
        run = subprocess.run(command, env=variables, capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"{row.name} failed for {library}:\n{run.stdout}{run.stderr}")
        return json.loads(result.read_text())["benchmarks"][0]["extra_info"]


def run_row(row, options):
    """Each library's best round. Rows without a target, and peers that are clearly not the
    fastest, get one round."""
    wanted = options.libraries or row.libraries
    libraries = [name for name in row.libraries if name == "fastnn" or name in wanted]
    figures = {library: [] for library in libraries}
    for _ in range(options.rounds if row.must and not row.memory else 1):
        for library in libraries:
            result = measure(row, library, options)
            if library == "fastnn":
                ours = np.array(result["answer"])
            elif np.abs(result["answer"] - ours).max() > row.tolerance * np.abs(ours).max():
                sys.exit(f"{row.name}: {library} gives {result['answer'][:4]}, not {ours[:4]}")
            figures[library].append(result["figure"])
        best = min((min(figures[peer]) for peer in libraries[1:]), default=0)
        libraries[1:] = [peer for peer in libraries[1:] if min(figures[peer]) < 1.2 * best]
    return {library: min(values) for library, values in figures.items()}


def main():
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {' '.join(ROWS)}; by default, all")
    parser.add_argument("--musts", action="store_true", help="only the rows that have a target")
    parser.add_argument("--libraries", nargs="+", help="only these peers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="for a library in a round")
    parser.add_argument("--default-malloc", action="store_true", help="leave malloc's settings")
    parser.add_argument("--write", action="store_true", help="rewrite the performance page")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    limits, results = machine.describe(), {}
    print(report.hardware(limits), report.HEADER, sep="\n\n", flush=True)
    for name in options.rows or [name for name in ROWS if ROWS[name].must or not options.musts]:
        results[name] = run_row(ROWS[name], options)
        print(report.line(ROWS[name], results[name], limits), flush=True)
    if options.write:
        again = machine.describe()  # one slow spell would understate the limits
        limits |= {name: max(limits[name], again[name]) for name in ("peak", "copy")}
        report.write(results, limits)
    if options.write and not options.musts:
        report.draw({name: results[name] for name in results if ROWS[name].must})


if __name__ == "__main__":
    main()
