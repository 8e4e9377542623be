"""Memory over 10,000 training steps whose batch sizes keep changing. Linux only.

Run `python -m bench.flat_memory`, alone or under `mpiexec` with `--mpi`. Resident memory
wanders by several per cent as malloc trims its heap, so the checks are of its peak and of the count
of Python's objects.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import fastnn as nn
from bench.memory import resident_megabytes
from fastnn._kernels.memory import pooled_bytes
from fastnn.augment import Augmenter

EPOCHS, STEPS, LARGEST_BATCH = 10, 1000, 96
# Over the second half of the run:
MOST_GROWTH = 0.05  # of the peak
MOST_BLOCKS = 0.5  # in a step; an object that each step leaks adds 1 or more


def usage():
    sizes = resident_megabytes(), resident_megabytes("VmHWM"), pooled_bytes() / 1e6
    return *sizes, sys.getallocatedblocks()


def any_size(x, y, batch_size, rng):
    for _ in range(STEPS):
        rows = rng.integers(len(x), size=rng.integers(1, batch_size + 1))
        yield x[rows], y[rows]


def main(comm):
    rng, rows = np.random.default_rng(0), []
    x, y = rng.integers(256, size=(500, 20, 20, 3), dtype=np.uint8), rng.integers(10, size=500)
    net = nn.XceptionNet(
        input_shape=(16, 16, 3),
        n_classes=10,
        entry_flow=(("conv", 16, False), ("sconv_pool", 32, 32)),
        middle_flow_repeat=1,
        exit_flow=(("sconv_pool", 32, 48), ("sconv", 64)),
    )
    with tempfile.TemporaryDirectory() as folder:
        nn.train(
            net,
            nn.CategoricalCrossEntropyCost(),
            x,
            y,
            EPOCHS,
            LARGEST_BATCH,
            any_size,
            augment=Augmenter((16, 16), True, rotate=10, mixup=0.2, preprocess="unit"),
            validation=(x[:100], y[:100]),
            metrics=["accuracy"],
            callbacks=[lambda net, history: rows.append(usage())],
            checkpoint=Path(folder, "run.safetensors"),
            progress=False,
            seed=0,
            comm=comm,
        )
    print("| Steps | Resident, MB | Peak, MB | Pool, MB | Python's blocks |\n|---|---|---|---|---|")
    for epoch, row in enumerate(rows, 1):
        print(f"| {epoch * STEPS:,} |", *(f"{figure:,.0f} |" for figure in row))
    (_, peak, _, blocks), (_, last_peak, _, last_blocks) = rows[EPOCHS // 2 - 1], rows[-1]
    leaked = (last_blocks - blocks) / (EPOCHS // 2 * STEPS)
    if last_peak > (1 + MOST_GROWTH) * peak or leaked > MOST_BLOCKS:
        sys.exit("memory is not flat")


if __name__ == "__main__":
    if "--mpi" in sys.argv:
        from mpi4py.MPI import COMM_WORLD

        main(COMM_WORLD)
    else:
        main(None)
