"""Times the forward and backward pass of single layers of random shapes, beside PyTorch."""

import argparse
import json
import signal
import statistics
import sys
import time
from contextlib import closing
from dataclasses import astuple
from subprocess import PIPE, Popen

import numpy as np

import fastnn as nn
from bench import report
from bench.environment import environment
from bench.shapes import KINDS, Case, cases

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


def prepare(library, case):
    """The timed work, and a sample of its results."""
    nn.seed(0)
    layer, rng = case.layer(), np.random.default_rng(0)
    noise = rng.standard_normal(100_003, np.float32)
    x, err = (np.resize(noise, (case.batch, *size)) for size in (case.insize, layer.outsize()))
    run, as_array = SIDES[library](layer, x, err)
    results = map(as_array, run())
    return run, [r.flat[rng.integers(r.size, size=PROBES)].tolist() for r in results]


def median_seconds(run):
    times = []
    while len(times) < 3 or sum(times) < SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def serve(library):
    """Answers each line of input, a case, with its figures."""
    last = None
    for line in sys.stdin:
        signal.alarm(PATIENCE)
        if line != last:
            kind, options, insize, batch = json.loads(line)
            run, answer = prepare(library, Case(kind, options, tuple(insize), batch))
        figures, last = {"seconds": median_seconds(run), "answer": answer}, line
        signal.alarm(0)  # first, since the answer gets this process stopped
        print(json.dumps(figures), flush=True)


class Side:
    """A library in a process of its own, which is stopped between turns: idle threads spin."""

    def __init__(self, library):
        self.library = library
        self.start()

    def start(self):
        command = [sys.executable, "-m", "bench.sweep", "--serve", self.library]
        self.process = Popen(command, stdin=PIPE, stdout=PIPE, env=environment(), text=True)

    def measure(self, case):
        """None if PyTorch crashes or hangs, as it does on a few shapes."""
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps(astuple(case)), file=self.process.stdin, flush=True)
        if line := self.process.stdout.readline():
            self.process.send_signal(signal.SIGSTOP)
            return json.loads(line)
        if self.process.wait() >= 0 or self.library == "fastnn":
            sys.exit(f"{self.library} failed on {case}")
        self.start()
        return None

    def close(self):
        self.process.kill()


def compare(chosen, rounds):
    """Each case with its ratio, worst first; and the cases that have none. The libraries take
    turns case by case, since a machine's speed drifts."""
    ratios, crashes = [], []
    with closing(Side("fastnn")) as fastnn, closing(Side("PyTorch")) as pytorch:
        for case in chosen:
            turns = [(fastnn.measure(case), pytorch.measure(case)) for _ in range(rounds)]
            if not all(theirs for _, theirs in turns):
                crashes.append(case)
                continue
            ours, theirs = (np.array(figures["answer"]) for figures in turns[0])
            agree = np.allclose(ours, theirs, 1e-3, 1e-3 * abs(ours).max())
            if not agree and case.kind != "Dropout":
                sys.exit(f"the libraries disagree on {case}")
            ours, theirs = (min(turn[side]["seconds"] for turn in turns) for side in range(2))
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
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--worst", type=int, default=5, help="how many cases to list")
    parser.add_argument(
        "--kinds", nargs="+", choices=KINDS, default=KINDS, help="only these layers"
    )
    parser.add_argument("--serve", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--write", action="store_true", help="rewrite the performance page")
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
        return
    chosen = [case for case in cases(options.seed) if case.kind in options.kinds]
    text = summary(*compare(chosen, options.rounds), options.worst)
    print(text)
    if options.write:
        report.replace_section(f"sweep {nn.cpu_target()}", text)


if __name__ == "__main__":
    main()
