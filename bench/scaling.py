"""How fastnn scales: with threads, and with ten times the batch or the data."""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import fastnn as nn
from bench import models, report
from bench.memory import peak_growth
from bench.rows import ROWS
from bench.rows.networks import infer_fastnn, train_fastnn
from fastnn._kernels.parallel import keep_log

THREAD_ROWS = ("T1", "T2", "R1", "D4", "A2")
LARGE_NODE = 64  # threads
GROWING = {  # the work, given a factor
    "T1's batch": lambda n: train_fastnn(models.small_xception, 64 * n, 1, answer=False),
    "T3's batch": lambda n: train_fastnn(models.vgg6, 64 * n, 1, answer=False),
    "T5's data set": lambda n: train_fastnn(models.mlp, 64, 100 * n, answer=False),
    "I2's batch": lambda n: infer_fastnn(models.small_xception, 64 * n),
}


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def timings(run, least=3, duration=0.3):
    times = []
    while len(times) < least or sum(times) < duration:
        times.append(seconds(run))
    return statistics.median(times)


def logged(run, threads):
    """The run's seconds, and those of each of its parallel loops, with the loop's work items."""
    nn.set_num_threads(threads)
    log = []
    keep_log(log)
    total = seconds(run)
    keep_log(None)
    return total, [(time, items) for time, ((_, items, shared),) in log if shared and items > 1]


def thread_line(name):
    run, gains = ROWS[name].libraries["fastnn"]().run, []
    for _ in range(3):
        times = []
        for threads in (1, 2):
            nn.set_num_threads(threads)
            times.append(timings(run, least=1))
        gains.append(times[0] / times[1])
    total, loops = logged(run, 1)
    if not loops:  # its loops start without the interpreter, and so without the log
        return f"| {name} | {statistics.median(gains):.2f} | | |"
    serial = 1 - sum(time for time, _ in loops) / total
    items = sorted(items for _, items in logged(run, LARGE_NODE)[1])
    counts = f"{items[0]} / {statistics.median_low(items)} / {items[-1]}"
    return f"| {name} | {statistics.median(gains):.2f} | {serial:.1%} | {counts} |"


def cost(name, factor):
    work = GROWING[name](factor)
    nn.release_memory()
    return peak_growth(work.run), timings(work.run)


def in_own_process(function, *arguments):
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that what the set-up freed really goes
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def growth_line(name):
    small, large = (in_own_process(cost, name, factor) for factor in (1, 10))
    return f"| {name} | {large[1] / small[1]:.1f} | {small[0]:.0f} MB | {large[0]:.0f} MB |"


def main():
    parser = argparse.ArgumentParser("python -m bench.scaling", description=__doc__)
    parser.add_argument("--write", action="store_true", help="rewrite the performance page")
    options = parser.parse_args()
    lines = [
        f"| Row | Gain from a second thread | Serial share | Work items in a loop at {LARGE_NODE} "
        "threads: fewest / median / most |",
        "|---|---|---|---|",
        *map(thread_line, THREAD_ROWS),
        "",
        "| Ten times | Times the time | Memory before | Memory after |",
        "|---|---|---|---|",
        *map(growth_line, GROWING),
    ]
    print("\n".join(lines))
    if options.write:
        report.replace_section("scaling", "\n".join(lines))


if __name__ == "__main__":
    main()
