"""Free energy and the partition function, of models whose hidden units are binary.

With activations a = v @ weight + hidden_bias, the free energy is F(v) = -v . b - sum(softplus(a))
for binary visible units and |v - b|^2 / 2 - sum(softplus(a)) for Gaussian ones, where b is their
bias. Z sums, or integrates, exp(-F) over v.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from fastnn._kernels.gibbs import Kind, Machine, Model
from fastnn._seeding import new_key
from fastnn._types import AnyArray, Array, Doubles
from fastnn._units import HIDDEN, VISIBLE

MOST_ENUMERATED = 20  # units
ENUMERATED_AT_ONCE = 1024  # states
PILOT_SHARE = 0.1  # of the annealing steps, taken first to find a good start


def free_energy(machine: Machine, model: Model, x: Array) -> Doubles:
    machine.load(VISIBLE, x)
    hidden = machine.update(HIDDEN, earlier=0) + len(model.hidden_bias) * math.log(2)
    if model.visible == Kind.BINARY:
        return -_dot(x, model.visible_bias) - hidden
    centred = x - model.visible_bias
    squares: Doubles = np.einsum("ij,ij->i", centred, centred, dtype=float)
    return squares / 2 - hidden


def can_enumerate(model: Model) -> bool:
    return len(_smaller_binary_bias(model)) <= MOST_ENUMERATED


def exact_log_partition(model: Model) -> float:
    """Goes through the states of one binary layer; the other is summed in closed form."""
    bias, machine, terms = _smaller_binary_bias(model), Machine(model, ENUMERATED_AT_ONCE), []
    layer = bias is model.hidden_bias
    for states in _all_states(len(bias)):
        machine.load(layer, states)
        terms.append(_log_sum_exp(_dot(states, bias) + machine.update(not layer, earlier=0)))
    others = len(model.visible_bias if layer == HIDDEN else model.hidden_bias)
    at_zero = _log_normaliser(model.visible, np.zeros(others))
    return _log_sum_exp(np.array(terms)) + at_zero - _energy_offset(model)


def annealed_log_partition(
    model: Model, chains: int, steps: int, rng: np.random.Generator
) -> float:
    """Annealed importance sampling, from independent visible units to the model.

    It is the more accurate the closer those units' means are to the model's, so a short first run
    estimates them. The data play no part: a sample's likelihood must not depend on its batch.
    """
    machine = Machine(model, chains)
    _anneal(machine, model, model.visible_bias, math.ceil(steps * PILOT_SHARE), rng)
    machine.update(VISIBLE, bias=model.visible_bias)
    start = machine.states(VISIBLE).mean(axis=0)
    if model.visible == Kind.BINARY:
        start = 0.02 + 0.96 * start  # leaves every state within reach
        start = np.log(start / (1 - start))
    log_weights = _anneal(machine, model, start, steps, rng)
    log_start = _log_normaliser(model.visible, start) + len(model.hidden_bias) * math.log(2)
    return _log_sum_exp(log_weights) - math.log(chains) + log_start - _energy_offset(model)


def _anneal(
    machine: Machine, model: Model, start: Array, steps: int, rng: np.random.Generator
) -> Doubles:
    """The chains' log weights. At stage t of 0 to 1 the weights and the hidden bias are t times
    the model's, and the visible bias is that far on its way from `start`."""
    way = model.visible_bias - start
    log_weights = np.zeros(len(machine.states(VISIBLE)))
    for step in range(steps):
        earlier, stage = step / steps, (step + 1) / steps
        machine.update(VISIBLE, new_key(rng), earlier, start + np.float32(earlier) * way)
        log_weights += np.einsum("ij,j->i", machine.states(VISIBLE), way) / steps
        bias = np.float32(stage) * model.hidden_bias
        log_weights += machine.update(HIDDEN, new_key(rng), stage, bias, earlier=earlier / stage)
    return log_weights


def _smaller_binary_bias(model: Model) -> Array:
    if model.visible == Kind.BINARY:
        return min(model.hidden_bias, model.visible_bias, key=len)
    return model.hidden_bias


def _all_states(units: int) -> Iterator[Array]:
    for first in range(0, 2**units, ENUMERATED_AT_ONCE):
        numbers = np.arange(first, min(first + ENUMERATED_AT_ONCE, 2**units))
        yield (numbers[:, None] >> np.arange(units) & 1).astype(np.float32)


def _log_normaliser(kind: Kind, activations: AnyArray) -> float:
    """Of independent units."""
    activations = activations.astype(float)
    if kind == Kind.BINARY:
        return float(np.logaddexp(0, activations).sum())
    return float((activations**2 + math.log(2 * math.pi)).sum() / 2)


def _energy_offset(model: Model) -> float:
    """The part of the energy that depends on no unit."""
    gaussian = model.visible == Kind.GAUSSIAN
    return float(np.square(model.visible_bias, dtype=float).sum() / 2) if gaussian else 0


def _dot(states: Array, bias: Array) -> Doubles:
    # Not `@`: the threads of NumPy's BLAS would compete with the kernels' own.
    products: Doubles = np.einsum("ij,j->i", states, bias, dtype=float)
    return products


def _log_sum_exp(values: Doubles) -> float:
    return float(values.max() + np.log(np.exp(values - values.max()).sum()))
