"""Boltzmann machines in plain float64."""

import itertools

import numpy as np

from fastnn._seeding import new_key
from fastnn.contrastive import ContrastiveDivergence
from fastnn.rbm import RBM

MEANS = {
    "binary": lambda a: 0.5 + 0.5 * np.tanh(a / 2),
    "gaussian": lambda a: a,
    "rectified": lambda a: np.maximum(a, 0),
}


def random_rbm(n_visible, n_hidden, scale=1.0, visible="binary", hidden="binary", **options):
    pretraining = ContrastiveDivergence(**options)
    rbm = RBM(n_visible, n_hidden, pretraining, visible=visible, hidden=hidden)
    rng = np.random.default_rng([n_visible, n_hidden])
    rbm.load_state({k: rng.normal(0, scale, v.shape) for k, v in rbm.state().items()})
    return rbm


def parameters(rbm):
    """The weight, the visible bias and the hidden bias."""
    return [array.astype(float) for array in rbm.state().values()]


def all_states(units):
    return np.array(list(itertools.product([0.0, 1.0], repeat=units)))


def state_numbers(states):
    """Their rows in `all_states`."""
    return (states @ 2 ** np.arange(states.shape[1])[::-1]).astype(int)


def joint_probabilities(rbm):
    """(visible states, hidden states) of a binary model, straight from the energy."""
    (w, b, c), v, h = parameters(rbm), all_states(rbm.n_visible), all_states(rbm.n_hidden)
    table = np.exp(v @ w @ h.T + (v @ b)[:, None] + h @ c)
    return table / table.sum()


def subkey(key, index):
    key = (key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
    return key ^ key >> 31


def uniform(key, rows, units):
    """The kernels' draws: a stream for each row."""
    keys = np.array([subkey(key, row) for row in range(rows)], np.uint64)[:, None]
    x = np.arange(units, dtype=np.uint32) + keys.astype(np.uint32)
    x = (x ^ x >> 17) * np.uint32(0xED5AD4BB) + (keys >> np.uint64(32)).astype(np.uint32)
    x = (x ^ x >> 11) * np.uint32(0xAC4C1B51)
    x = (x ^ x >> 15) * np.uint32(0x31848BAB)
    return ((x ^ x >> 14) >> 8) / 2**24


class Divergence:
    """Contrastive divergence with the kernels' draws. It can draw only binary units."""

    def __init__(self, rbm, seed):
        self.rbm, self.options, self.key = rbm, rbm.pretraining, new_key(seed)
        self.parameters = parameters(rbm)
        self.velocities = [np.zeros_like(array) for array in self.parameters]
        self.activity = np.full(rbm.n_hidden, self.options.sparsity_target or 0)
        self.steps, self.chains, self.closest_draw = 0, None, 1

    def half_step(self, up, source, sample, stream):
        (w, b, c), options, key = self.parameters, self.options, subkey(self.key, self.steps)
        if up:
            means = MEANS[self.rbm.hidden](source @ w / (1 - options.visible_dropout) + c)
        else:
            means = MEANS[self.rbm.visible](source @ w.T / (1 - options.hidden_dropout) + b)
        means = self.dropped(up, means)
        if not sample:
            return means, means
        draws = uniform(subkey(key, stream), *means.shape)
        self.closest_draw = min(self.closest_draw, np.abs(draws - means).min())
        return means, (draws < means).astype(float)

    def dropped(self, hidden, values):
        rate = self.options.hidden_dropout if hidden else self.options.visible_dropout
        key = subkey(subkey(self.key, self.steps), int(hidden))
        return values * (uniform(key, *values.shape) >= np.float32(rate))

    def learn(self, batch):
        options, data = self.options, self.dropped(False, batch.astype(float))
        sample_visible = options.sample_visible
        sample_visible = options.persistent if sample_visible is None else sample_visible
        positive, hidden = self.half_step(True, data, options.sample_hidden, 2)
        error = ((self.half_step(False, hidden, False, 0)[0] - data) ** 2).sum()
        if options.persistent:
            self.chains = hidden.copy() if self.chains is None else self.chains
            hidden = self.chains[: len(data)]
        for turn in range(options.k):
            visible = self.half_step(False, hidden, sample_visible, 3 + 2 * turn)[1]
            negative, hidden = self.half_step(True, visible, options.sample_hidden, 4 + 2 * turn)
        if options.persistent:
            self.chains[: len(data)] = hidden

        pull = 0
        if options.sparsity_target is not None:
            pull = options.sparsity_cost * (options.sparsity_target - self.activity)
        self.activity = 0.9 * self.activity + 0.1 * positive.mean(0) / (1 - options.hidden_dropout)
        sums = [
            data.T @ (positive + pull) - visible.T @ negative,
            (data - visible).sum(0),
            (positive + pull - negative).sum(0),
        ]
        cap = options.clip_value or np.inf
        rate = options.lr(self.steps) if callable(options.lr) else options.lr
        for array, velocity, total in zip(self.parameters, self.velocities, sums, strict=True):
            change = np.clip(total / len(data), -cap, cap)
            if array.ndim == 2:
                change -= options.l2 * array + options.l1 * np.sign(array)
            velocity[...] = options.momentum * velocity + change
            array += rate * velocity
        self.steps += 1
        return error

    def run(self, x):
        """In the order of `x`. Returns the errors."""
        batches = np.split(x, range(self.options.batch_size, len(x), self.options.batch_size))
        return [sum(map(self.learn, batches)) / len(x) for _ in range(self.options.epochs)]
