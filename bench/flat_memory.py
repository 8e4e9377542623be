"""Memory over 10,000 training steps whose batch sizes keep changing. Linux only.

Run `python -m bench.flat_memory`, alone or under `mpiexec` with `--mpi`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import fastnn as nn
from bench.memory import resident_megabytes
from fastnn.augment import Augmenter

EPOCHS, STEPS, LARGEST_BATCH = 10, 1000, 96
MOST_GROWTH = 2.0  # MB, from the second epoch to the last


def any_size(x, y, batch_size, rng):
    for _ in range(STEPS):
        rows = rng.integers(len(x), size=rng.integers(1, batch_size + 1))
        yield x[rows], y[rows]


def main(comm):
    rng, sizes = np.random.default_rng(0), []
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
            callbacks=[lambda net, history: sizes.append(resident_megabytes())],
            checkpoint=Path(folder, "run.safetensors"),
            progress=False,
            seed=0,
            comm=comm,
        )
    print(f"MB after each {STEPS:,} steps:", *(f"{size:.1f}" for size in sizes))
    if (growth := sizes[-1] - sizes[1]) > MOST_GROWTH:
        sys.exit(f"memory grew by {growth:.1f} MB")


if __name__ == "__main__":
    if "--mpi" in sys.argv:
        from mpi4py.MPI import COMM_WORLD

        main(COMM_WORLD)
    else:
        main(None)
