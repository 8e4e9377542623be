"""Times the forward and backward pass of single layers of random shapes, beside PyTorch."""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import time

import numpy as np

import fastnn as nn
from bench import report
from bench.environment import environment
from bench.shapes import cases

SECONDS = 0.03  # for a case, unless three runs take longer
PATIENCE = 12  # seconds for a case, after which its process counts as hung
PROBES = 64  # elements of the output and of the input's gradient that must agree


def with_fastnn(layer, x, err):
    def run():
        y, saved = layer.forward(x)
        return y, layer.backprop(saved, err)[1]

    return run, lambda array: array


def with_pytorch(layer, x, err):
    import torch

    from bench.peers.pytorch import to_array, to_tensor, to_torch

    module, x, err = to_torch(layer), to_tensor(x).requires_grad_(), to_tensor(err)
    wanted = [x, *module.parameters()]

    def run():
        y = module(x)
        return y, torch.autograd.grad(y, wanted, err)[0]

    return run, to_array


SIDES = {"fastnn": with_fastnn, "PyTorch": with_pytorch}


def measure(library, case):
    nn.seed(0)
    layer, rng = case.layer(), np.random.default_rng(0)
    noise = rng.standard_normal(100_003, np.float32)
    x, err = (np.resize(noise, (case.batch, *size)) for size in (case.insize, layer.outsize()))
    run, as_array = SIDES[library](layer, x, err)
    results = [as_array(result) for result in run()]
    answer = [r.flat[rng.integers(r.size, size=PROBES)].tolist() for r in results]
    del results
    times = []
    while len(times) < 3 or sum(times) < SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times), "answer": answer}


def in_own_process(library, seed):
    """Each case's figures. PyTorch crashes or hangs on a few shapes, which get None."""
    results = []
    while True:
        command = [sys.executable, "-m", "bench.sweep", "--seed", str(seed), "--only", library]
        command += ["--first", str(len(results))]
        run = subprocess.run(command, env=environment(), stdout=subprocess.PIPE)
        results += map(json.loads, run.stdout.splitlines())
        if library == "fastnn" or run.returncode >= 0:
            run.check_returncode()
            return results
        results.append(None)


def compare(seed, rounds):
    """Each case with its ratio, worst first; and the cases that have none."""
    runs = [{library: in_own_process(library, seed) for library in SIDES} for _ in range(rounds)]
    ratios, crashes = [], []
    for i, case in enumerate(cases(seed)):
        if any(run["PyTorch"][i] is None for run in runs):
            crashes.append(case)
            continue
        ours, theirs = (np.array(runs[0][library][i]["answer"]) for library in SIDES)
        if case.kind != "Dropout" and not np.allclose(ours, theirs, 1e-3, 1e-3 * abs(ours).max()):
            sys.exit(f"the libraries disagree on {case}")
        ours, theirs = (min(run[library][i]["seconds"] for run in runs) for library in SIDES)
        ratios.append((theirs / ours, ours, case))
    return sorted(ratios, key=lambda entry: entry[0]), crashes


def summary(ratios, crashes, worst):
    mean = statistics.geometric_mean(ratio for ratio, _, _ in ratios)
    slow = sum(ratio < 0.9 for ratio, _, _ in ratios)
    lines = [
        f"On {nn.cpu_target()}, the geometric mean of {len(ratios)} ratios is **{mean:.2f}**, "
        f"and {slow or 'none'} of them {'are' if slow > 1 else 'is'} under 0.9. The worst:",
        "",
        "| Layer and batch | fastnn | Ratio |",
        "|---|---|---|",
    ]
    lines += [f"| {case} | {1e3 * ours:.3g} ms | {ratio:.2f} |" for ratio, ours, case in ratios]
    notes = [f"\nLeft out, because PyTorch crashes or hangs: {case}." for case in crashes]
    return "\n".join(lines[: 4 + worst] + notes)


def main():
    parser = argparse.ArgumentParser("python -m bench.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--worst", type=int, default=5, help="how many cases to list")
    parser.add_argument("--only", choices=SIDES, help="print one library's figures as JSON")
    parser.add_argument("--first", type=int, default=0, help="the case that --only starts at")
    parser.add_argument("--write", action="store_true", help="rewrite the performance page")
    options = parser.parse_args()
    if options.only:
        for case in list(cases(options.seed))[options.first :]:
            signal.alarm(PATIENCE)
            print(json.dumps(measure(options.only, case)), flush=True)
        return
    text = summary(*compare(options.seed, options.rounds), options.worst)
    print(text)
    if options.write:
        report.replace_section(f"sweep {nn.cpu_target()}", text)


if __name__ == "__main__":
    main()
