"""An epoch of contrastive divergence on 10,000 grey Fashion-MNIST images.

FASHION_MNIST names the folder of the IDX files; the default is that of Debian's package.
"""

import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fastnn as nn
from bench.row import Row, Work
from fastnn.data import read_idx

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
SAMPLES = 10_000


class Problem(NamedTuple):
    hidden_units: int
    batch: int
    k: int = 1
    visible: str = "binary"
    hidden: str = "binary"
    visible_units: int = 784

    @property
    def rate(self):
        return 0.05 if self.visible == "binary" else 0.001

    def data(self):
        images = read_idx(FOLDER / "train-images-idx3-ubyte.gz")[:SAMPLES]
        x = images.reshape(SAMPLES, -1)[:, : self.visible_units] / np.float32(255)
        return (x - x.mean()) / x.std() if self.visible == "gaussian" else x

    def rbm(self, **options):
        nn.seed(0)
        epoch = nn.ContrastiveDivergence(1, self.batch, self.rate, self.k, **options)
        kinds = {"visible": self.visible, "hidden": self.hidden}
        return nn.RBM(self.visible_units, self.hidden_units, epoch, **kinds)


# Draws differ between libraries, so the common answer is the hidden means before training. Every
# run starts from those same weights.


def epoch_fastnn(problem):
    rbm, x = problem.rbm(), problem.data()
    return Work(lambda: rbm.copy().pretrain(x, progress=False), rbm.compute(x[:2]))


def epoch_torch(problem):
    import torch

    rbm, x = problem.rbm(sample_hidden=False, shuffle=False), torch.from_numpy(problem.data())
    first = [torch.from_numpy(array) for array in rbm.state().values()]
    means = {"binary": torch.sigmoid_, "rectified": torch.relu_, "gaussian": lambda a: a}
    visible_means, hidden_means = means[problem.visible], means[problem.hidden]

    def draw(activation):
        """The hidden means and draws. A comparison is faster than `torch.bernoulli`."""
        if problem.hidden == "binary":
            return activation.sigmoid_(), torch.rand_like(activation).lt_(activation)
        noise = torch.randn_like(activation).mul_(activation.sigmoid().sqrt_())
        return activation.relu(), noise.add_(activation).relu_()

    @torch.inference_mode()
    def epoch(order, draw):
        weight, visible_bias, hidden_bias = (array.clone() for array in first)
        for rows in order.split(problem.batch):
            data, step = x.index_select(0, rows), problem.rate / len(rows)
            positive, states = draw(torch.addmm(hidden_bias, data, weight))
            for left in reversed(range(problem.k)):
                chains = visible_means(torch.addmm(visible_bias, states, weight.T))
                activation = torch.addmm(hidden_bias, chains, weight)
                states = draw(activation)[1] if left else hidden_means(activation)
            weight.addmm_(data.T, positive, alpha=step).addmm_(chains.T, states, alpha=-step)
            visible_bias.add_(data.sub_(chains).sum(0), alpha=step)
            hidden_bias.add_(positive.sub_(states).sum(0), alpha=step)
        return weight

    # Without draws, both sides must take the same steps.
    rbm.pretrain(x[: 3 * problem.batch].numpy(), progress=False)
    weight = epoch(torch.arange(3 * problem.batch), lambda a: (hidden_means(a), a))
    np.testing.assert_allclose(weight, rbm.state()["weight"], atol=1e-5)
    answer = hidden_means(x[:2] @ first[0])
    return Work(lambda: epoch(torch.randperm(SAMPLES), draw), answer)


def epoch_sklearn(problem):
    """Its chains are persistent, which takes the same five products for a batch."""
    from sklearn.neural_network import BernoulliRBM

    x = problem.data()
    peer = BernoulliRBM(problem.hidden_units, learning_rate=problem.rate, batch_size=problem.batch)
    peer.set_params(n_iter=1, random_state=0).fit(x[: problem.batch])
    peer.components_[:], peer.intercept_hidden_[:] = problem.rbm().state()["weight"].T, 0
    return Work(lambda: peer.fit(x), peer.transform(x[:2]))


def row(name, title, problem, must=None, goal=None):
    sides = {"fastnn": epoch_fastnn, "PyTorch": epoch_torch}
    if problem.k == 1 and problem.visible == "binary":
        sides["scikit-learn"] = epoch_sklearn
    libraries = {library: partial(side, problem) for library, side in sides.items()}
    size = f"{problem.visible_units}x{problem.hidden_units}"
    flops = (2 * problem.k + 3) * 2 * SAMPLES * problem.visible_units * problem.hidden_units
    title = f"{title} {size}, batch {problem.batch}, CD-{problem.k}, 10,000 rows"
    return Row(name, title, libraries, must, goal, flops)


ROWS = [
    row("R1", "RBM", Problem(500, 100), 1.6, 2.2),
    row("R2", "RBM", Problem(500, 100, k=10), 1.8, 2.5),
    row("R3", "RBM", Problem(256, 10), 2.5, 3.5),
    row("R4", "Gaussian RBM", Problem(500, 100, visible="gaussian")),
    row("R5", "Rectified RBM", Problem(500, 100, visible="rectified", hidden="rectified")),
    row("R6", "RBM", Problem(1111, 37, k=2, visible_units=601)),
]
