"""Gibbs sampling and contrastive divergence, against float64 and against exact distributions."""

import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from rbm_reference import (
    MEANS,
    Divergence,
    all_states,
    joint_probabilities,
    parameters,
    random_rbm,
    state_numbers,
)

import fastnn as nn

# Around the vectors, the panels, the words of 64 bits and the strips.
WIDTHS = [1, 3, 8, 15, 16, 17, 33, 63, 64, 65, 127, 129, 200]
widths = st.sampled_from(WIDTHS)
visible_kinds = st.sampled_from(["binary", "binary", "gaussian", "rectified"])
hidden_kinds = st.sampled_from(["binary", "binary", "rectified"])
options = st.fixed_dictionaries(
    {"sample_hidden": st.booleans(), "sample_visible": st.booleans(), "lr": st.just(0.02)},
    optional={
        "k": st.integers(1, 3),
        "persistent": st.just(True),
        "momentum": st.just(0.7),
        "l1": st.just(0.01),
        "l2": st.just(0.1),
        "sparsity_target": st.just(0.1),
        "visible_dropout": st.just(0.2),
        "hidden_dropout": st.just(0.4),
        "clip_value": st.just(0.05),
    },
)


def data(samples, units, binary=False):
    x = np.random.default_rng(samples).random((samples, units), np.float32)
    return x.round() if binary else x


def assert_follows_reference(rbm, x):
    reference = Divergence(rbm, seed=5)
    errors = reference.run(x)
    assume(reference.closest_draw > 3e-7)  # rounding could turn that draw
    np.testing.assert_allclose(rbm.pretrain(x, progress=False, seed=5), errors, rtol=1e-4)
    for found, wanted in zip(parameters(rbm), reference.parameters, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5 * max(np.abs(wanted).max(), 0.1))


@given(widths, widths, visible_kinds, hidden_kinds, options, st.integers(1, 40), st.booleans())
def test_every_option(n_visible, n_hidden, visible, hidden, options, batch, binary):
    options["sample_visible"] &= visible == "binary"
    options["sample_hidden"] &= hidden == "binary"
    options |= {"epochs": 2, "batch_size": batch, "shuffle": False}
    rbm = random_rbm(n_visible, n_hidden, 0.03, visible, hidden, **options)
    assert_follows_reference(rbm, data(batch + batch // 2, n_visible, binary))


@given(widths, widths, st.sampled_from([1, 2, 7, 10, 25, 129, 300]), st.booleans(), st.booleans())
def test_default_rule_at_every_size(n_visible, n_hidden, batch, binary, persistent):
    options = {"batch_size": batch, "persistent": persistent, "lr": lambda step: 0.1 / (1 + step)}
    rbm = random_rbm(n_visible, n_hidden, 0.2, epochs=1, shuffle=False, **options)
    assert_follows_reference(rbm, data(2 * batch + 1, n_visible, binary))


@given(
    widths, widths, visible_kinds, hidden_kinds, st.sampled_from([1, 9, 130, 600]), st.booleans()
)
def test_means_both_ways(n_visible, n_hidden, visible, hidden, samples, binary):
    rbm, x = random_rbm(n_visible, n_hidden, 0.2, visible, hidden), data(samples, n_visible, binary)
    w, b, c = parameters(rbm)
    up, h = MEANS[hidden](x @ w + c), data(samples, n_hidden, binary)
    np.testing.assert_allclose(rbm.compute(x), up, atol=2e-5)
    np.testing.assert_allclose(rbm.decode(h), MEANS[visible](h @ w.T + b), atol=2e-5)
    np.testing.assert_allclose(rbm.reconstruct(x), MEANS[visible](up @ w.T + b), atol=5e-5)


@given(widths, widths, st.sampled_from(["binary", "gaussian"]), st.sampled_from([0.1, 30]))
def test_free_energy(n_visible, n_hidden, visible, scale):
    rbm, x = random_rbm(n_visible, n_hidden, scale, visible), data(20, n_visible)
    w, b, c = parameters(rbm)
    own = -x @ b if visible == "binary" else ((x - b) ** 2).sum(1) / 2
    hidden = np.logaddexp(0, x @ w + c).sum(1)
    tolerance = 1e-5 * (np.abs(own) + hidden + scale).max()
    np.testing.assert_allclose(rbm.free_energy(x), own - hidden, atol=tolerance)


@pytest.mark.parametrize("batch", [10, 150])
@pytest.mark.parametrize(("visible", "hidden"), [("binary", "binary"), ("gaussian", "rectified")])
def test_threads_change_no_bit(visible, hidden, batch):
    options = {"k": 2, "persistent": True, "hidden_dropout": 0.1, "sparsity_target": 0.2}
    options |= {"momentum": 0.5 * (visible == "gaussian"), "epochs": 1, "batch_size": batch}
    results = set()
    for threads in (1, 2, 3, 7):
        nn.set_num_threads(threads)
        rbm, x = random_rbm(300, 270, 0.01, visible, hidden, **options), data(2 * batch + 5, 300)
        errors = rbm.pretrain(x, progress=False, seed=1)
        arrays = [*rbm.state().values(), rbm.sample(batch, 2, seed=2), np.array(errors)]
        results.add(b"".join(array.tobytes() for array in arrays))
    assert len(results) == 1


def test_chains_visit_states_as_often_as_the_model_says():
    rbm, chains = random_rbm(4, 3), 20_000
    expected = chains * joint_probabilities(rbm).sum(axis=1)
    found = np.bincount(state_numbers(rbm.sample(chains, 30, seed=0)), minlength=16)
    assert ((found - expected) ** 2 / expected).sum() < 37.7  # chi-squared, 15 degrees, p = 0.001


def test_gaussian_draws():
    rbm = random_rbm(40, 2, 0, "gaussian")
    rbm.load_state({"visible_bias": np.arange(40)})
    noise = rbm.sample(5000, 1, seed=0) - np.arange(40)
    assert np.abs(noise.mean(axis=0)).max() < 0.06
    assert np.abs(np.cov(noise.T) - np.eye(40)).max() < 0.08
    assert (np.abs(noise) > 1.96).mean() == pytest.approx(0.05, abs=0.002)


@pytest.mark.parametrize("activation", [-1, 0, 0.5, 4])
def test_rectified_draws(activation):
    rbm = random_rbm(40, 2, 0, "rectified")
    rbm.load_state({"visible_bias": np.full(40, activation)})
    draws, deviation = rbm.sample(2000, 1, seed=0), math.sqrt(MEANS["binary"](activation))
    assert draws.min() >= 0
    for level in (0, 0.5, 1, 4, 5):
        below = 0.5 + 0.5 * math.erf((level - activation) / deviation / math.sqrt(2))
        assert (draws <= level).mean() == pytest.approx(below, abs=0.007)


@pytest.mark.parametrize(("n_visible", "n_hidden"), [(5, 3), (3, 5), (11, 11)])
def test_exact_likelihood(n_visible, n_hidden):
    rbm = random_rbm(n_visible, n_hidden)
    wanted = np.log(joint_probabilities(rbm).sum(axis=1))
    np.testing.assert_allclose(rbm.log_likelihood(all_states(n_visible)), wanted, atol=3e-5)
