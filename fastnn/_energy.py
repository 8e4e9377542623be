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
from fastnn._kernels.panels import to_panels
from fastnn._seeding import new_key
from fastnn._types import AnyArray, Array, Doubles, Indices
from fastnn._units import HIDDEN, VISIBLE

MOST_ENUMERATED = 20  # units
ENUMERATED_AT_ONCE = 1024  # states
SCOUTS = 500  # chains that look for modes
MOST_CHAINS = 100  # in one mixture, whose cost grows with their square
PILOTS = (0.01, 0.1)  # shares of the annealing steps
SMOOTHING = 0.02  # keeps every binary state within reach of a component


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
    at_zero = float(_log_normaliser(model.visible, np.zeros(others)))
    return _log_sum_exp(np.array(terms)) + at_zero - _energy_offset(model)


def annealed_log_partition(
    model: Model, chains: int, steps: int, rng: np.random.Generator
) -> float:
    """Annealed importance sampling, from a mixture of independent visible units to the model.

    A trained model's mass often lies in a narrow mode that annealing from one broad distribution
    passes by, at a cost of tens of nats. So the mixture starts with a component wherever chains
    from random states come to rest, and short pilot runs move the components to where the mass is.
    The data play no part: a sample's likelihood must not depend on its batch.
    """
    groups = math.ceil(chains / MOST_CHAINS)
    estimates = [_estimate(model, math.ceil(chains / groups), steps, rng) for _ in range(groups)]
    return _log_sum_exp(np.array(estimates)) - math.log(groups)


def _estimate(model: Model, chains: int, steps: int, rng: np.random.Generator) -> float:
    machine = Machine(model, SCOUTS)
    densities = rng.random((SCOUTS, 1))
    states = rng.random((SCOUTS, len(model.hidden_bias))) < densities
    machine.load(HIDDEN, states.astype(np.float32))
    for _ in range(math.ceil(steps * PILOTS[0])):
        machine.update(VISIBLE, new_key(rng))
        machine.update(HIDDEN, new_key(rng))
    components = _components(machine, model)
    for share in PILOTS:
        machine = Machine(model, len(components))
        log_weights = _anneal(machine, model, components, math.ceil(steps * share), rng)
        flattened = (log_weights - log_weights.max()) / 2  # a pilot's weights are rough
        weights = np.exp(flattened).cumsum()
        chosen = weights.searchsorted((np.arange(chains) + 0.5) / chains * weights[-1])
        components = _components(machine, model)[chosen]
    log_weights = _anneal(Machine(model, chains), model, components, steps, rng)
    at_start = len(model.hidden_bias) * math.log(2) - _energy_offset(model)
    return _log_sum_exp(log_weights) - math.log(chains) + at_start


def _components(machine: Machine, model: Model) -> Array:
    """For each chain, the biases of independent visible units that are near it."""
    machine.update(VISIBLE)
    means = machine.states(VISIBLE).copy()
    if model.visible == Kind.GAUSSIAN:
        return means
    means = SMOOTHING + (1 - 2 * SMOOTHING) * means
    logits: Array = np.log(means / (1 - means))
    return logits


def _anneal(
    machine: Machine, model: Model, components: Array, steps: int, rng: np.random.Generator
) -> Doubles:
    """The log weights of one chain from each component.

    At stage t of 0 to 1, a chain's log density is t times the model's, before the hidden units are
    summed out, plus 1 - t times its component's. It draws its component anew at every step.
    """
    chains, biases = len(components), np.vstack([components, model.visible_bias])
    offsets = np.append(-_log_normaliser(model.visible, components), 0).astype(np.float32)
    linear = Model(to_panels(biases.T), model.visible_bias, offsets, model.visible, Kind.GAUSSIAN)
    scorer, log_weights = Machine(linear, chains), np.zeros(chains)
    each = chosen = np.arange(chains)
    for step in range(steps):
        earlier, stage = step / steps, (step + 1) / steps
        bias = components[chosen]
        bias *= 1 - earlier
        bias += earlier * model.visible_bias
        machine.update(VISIBLE, new_key(rng), earlier, bias)
        bias = stage * model.hidden_bias
        log_weights += machine.update(HIDDEN, new_key(rng), stage, bias, earlier=earlier / stage)
        scorer.load(VISIBLE, np.ascontiguousarray(machine.states(VISIBLE)))
        scorer.update(HIDDEN)
        scores = scorer.states(HIDDEN)  # the log density under each component, and v . b
        log_weights += (scores[:, -1] - scores[each, chosen]) / steps
        chosen = _draw((1 - stage) * scores[:, :-1], rng)
    return log_weights


def _draw(logits: Array, rng: np.random.Generator) -> Indices:
    """One column for each row."""
    odds = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -50)).cumsum(axis=1)
    levels = odds[:, -1:] * (1 - rng.random((len(odds), 1), np.float32))
    columns: Indices = np.argmax(odds >= levels, axis=1)
    return columns


def _smaller_binary_bias(model: Model) -> Array:
    if model.visible == Kind.BINARY:
        return min(model.hidden_bias, model.visible_bias, key=len)
    return model.hidden_bias


def _all_states(units: int) -> Iterator[Array]:
    for first in range(0, 2**units, ENUMERATED_AT_ONCE):
        numbers = np.arange(first, min(first + ENUMERATED_AT_ONCE, 2**units))
        yield (numbers[:, None] >> np.arange(units) & 1).astype(np.float32)


def _log_normaliser(kind: Kind, activations: AnyArray) -> Doubles:
    """Of the independent units along the last axis."""
    a = activations.astype(float)
    each = np.logaddexp(0, a) if kind == Kind.BINARY else (a**2 + math.log(2 * math.pi)) / 2
    total: Doubles = each.sum(axis=-1)
    return total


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
