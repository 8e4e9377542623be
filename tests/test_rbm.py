"""RBMs and belief nets as users meet them. test_kernels_rbm.py checks the arithmetic."""

import pickle
import signal
import tracemalloc

import numpy as np
import pytest
from rbm_reference import (
    MEANS,
    Divergence,
    all_states,
    joint_probabilities,
    parameters,
    random_rbm,
)
from sklearn.datasets import load_digits

import fastnn as nn
from fastnn import contrastive
from fastnn.contrastive import ContrastiveDivergence
from fastnn.rbm import RBM, GaussianRBM, ReluRBM
from fastnn.testing import check_net

PIXELS, LABELS = load_digits(return_X_y=True)
DIGITS = (PIXELS / 16).astype(np.float32)
STANDARD = (DIGITS - DIGITS.mean(axis=0)) / (DIGITS.std(axis=0) + 0.05)
BRIEF = ContrastiveDivergence(epochs=2)


def assert_same_state(found, wanted):
    assert found.keys() == wanted.keys()
    for name in found:
        np.testing.assert_array_equal(found[name], wanted[name], name)


def pretrained(net, x, seed=0):
    net = net.copy()
    net.pretrain(x, progress=False, seed=seed)
    return net


# What it learns.


def test_the_gradient_approaches_the_exact_one_as_k_grows():
    x = np.repeat([[1, 0, 1, 0, 0], [0, 1, 1, 1, 0]], 50_000, axis=0)
    model = random_rbm(5, 4, 2)
    (w, _, c), joint = parameters(model), joint_probabilities(model)
    exact = x.T @ MEANS["binary"](x @ w + c) / len(x) - all_states(5).T @ joint @ all_states(4)
    misses = []
    for k in (1, 3, 30):
        model.pretraining = ContrastiveDivergence(1, None, 1, k, sample_visible=True)
        misses.append(np.abs(parameters(pretrained(model, x))[0] - w - exact).max())
    assert misses == sorted(misses, reverse=True)
    assert misses[0] > 0.05
    assert misses[-1] < 0.005


@pytest.mark.parametrize(("kind", "x"), [(RBM, DIGITS.round()), (GaussianRBM, STANDARD)])
def test_annealing_agrees_with_enumeration(kind, x):
    rbm = kind(64, 16, ContrastiveDivergence(20, 20, 0.05))
    before = rbm.log_likelihood(x).mean()
    rbm.pretrain(x, progress=False)
    exact = rbm.log_likelihood(x)
    assert exact.mean() > before + 5
    assert 0 < np.abs(rbm.log_likelihood(x, exact=False, steps=500) - exact).max() < 0.2


def test_annealing_finds_a_narrow_mode():
    """Most of the mass is on one state, which loses to all the others until late in the run."""
    rbm = RBM(200, 8)
    rbm.load_state(
        {"weight": np.ones((200, 8)), "visible_bias": [-1] * 200, "hidden_bias": [-165] * 8}
    )
    assert rbm.log_likelihood(np.ones(200)) > -1
    estimate = rbm.log_partition(exact=False, chains=150, steps=300)
    assert estimate == pytest.approx(rbm.log_partition(), abs=0.2)


def test_a_gaussian_density_integrates_to_one():
    grid = np.mgrid[-12:12:0.1, -12:12:0.1].reshape(2, -1).T
    density = np.exp(random_rbm(2, 3, 1, "gaussian").log_likelihood(grid))
    assert density.sum() * 0.1**2 == pytest.approx(1, abs=1e-4)


def test_a_large_model_is_annealed_once():
    rbm = RBM(64, 30)
    rbm.load_state({"weight": np.zeros((64, 30)), "visible_bias": np.full(64, np.log(3))})
    assert rbm.log_likelihood(np.ones(64)) == pytest.approx(64 * np.log(0.75), abs=0.01)
    rbm.log_partition = None
    assert rbm.log_likelihood(np.zeros((2, 64))) == pytest.approx(64 * np.log(0.25), abs=0.01)


@pytest.mark.parametrize(
    ("kind", "options", "x"),
    [
        (RBM, {}, DIGITS),
        (ReluRBM, {}, DIGITS),
        (GaussianRBM, {}, STANDARD),
        (GaussianRBM, {"hidden": "rectified"}, STANDARD),
    ],
)
def test_default_settings_learn(kind, options, x):
    rbm = kind(64, 100, **options)
    errors = rbm.pretrain(x, progress=False)
    assert len(errors) == 10
    assert errors[-1] < errors[0]
    assert np.square(rbm.reconstruct(x) - x).mean(axis=0).sum() < 0.8 * x.var(axis=0).sum()


def test_sparsity_moves_the_activity_to_its_target():
    activities = []
    for cost in (0, 1, 5):
        rbm = RBM(64, 40, ContrastiveDivergence(40, sparsity_target=0.05, sparsity_cost=cost))
        activities.append(pretrained(rbm, DIGITS).compute(DIGITS).mean())
    assert activities == sorted(activities, reverse=True)
    assert activities[-1] == pytest.approx(0.05, abs=0.01)


def test_a_short_last_batch_is_averaged_over_its_own_rows():
    rbm = random_rbm(64, 9, 0.1, epochs=1, batch_size=10, lr=0.5, shuffle=False)
    reference = Divergence(rbm, seed=0)
    reference.run(DIGITS[:25])
    assert reference.steps == 3
    found = parameters(pretrained(rbm, DIGITS[:25]))[0]
    np.testing.assert_allclose(found, reference.parameters[0], atol=1e-6)


def test_shuffling_visits_each_sample_once_in_a_new_order():
    seen = []

    class Watched(contrastive.LazySamples):
        shape = (30, 64)

        def __getitem__(self, which):
            seen.append(np.arange(30)[which])
            return DIGITS[:30][which]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contrastive, "KEPT_FLOATS", 0)
        RBM(64, 3, BRIEF).pretrain(Watched(), progress=False)
    first, second = seen[-2:]
    assert sorted(first) == sorted(second) == list(range(30))
    assert list(first) != list(second)


# As a net.


def test_zero_weights_give_one_half():
    rbm = RBM(3, 2)
    rbm.load_state({"weight": np.zeros((3, 2))})
    assert rbm.compute([1, 0, 1]).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("kind", [RBM, GaussianRBM, ReluRBM])
def test_it_trains_as_a_perceptron(kind):
    rbm = pretrained(kind(64, 10, BRIEF, l2=0.01), DIGITS)
    check_net(rbm)
    state, twin = rbm.state(), nn.Perceptron(64, 10, rbm.activation, l2=0.01)
    twin.load_state({"weight": state["weight"], "bias": state["hidden_bias"]})
    rbm.reconstruct(DIGITS)
    for net in (rbm, twin):
        nn.train(net, nn.SquareCost(), DIGITS, np.eye(10)[LABELS], progress=False, seed=0)
    assert rbm.n_parameters == twin.n_parameters
    np.testing.assert_array_equal(rbm.compute(DIGITS), twin.compute(DIGITS))
    np.testing.assert_array_equal(rbm.state()["visible_bias"], state["visible_bias"])
    np.testing.assert_allclose(rbm.reconstruct(DIGITS), rbm.decode(twin.compute(DIGITS)), atol=1e-5)


@pytest.mark.parametrize(
    "rbm",
    [
        RBM(64, 5, BRIEF, 0.1, nn.SGD(0.1), visible="rectified", l2=0.1),
        GaussianRBM(64, 5, BRIEF, hidden="rectified", lr_scale=0.5),
        ReluRBM(64, 5, l2=0.2),
    ],
)
def test_options_and_state_describe_it(rbm):
    rbm = pretrained(rbm, DIGITS)
    wanted = rbm.reconstruct(DIGITS)
    rebuilt = type(rbm)(**rbm._options())
    rebuilt.load_state(rbm.state())
    for twin in (rebuilt, pickle.loads(pickle.dumps(rbm))):
        assert (repr(twin), twin.l2, twin.lr_scale) == (repr(rbm), rbm.l2, rbm.lr_scale)
        np.testing.assert_array_equal(twin.reconstruct(DIGITS), wanted)


def test_one_sample_and_none():
    rbm, x = random_rbm(64, 5), DIGITS[:3].round()
    for method in (rbm.reconstruct, rbm.free_energy, rbm.log_likelihood):
        np.testing.assert_allclose(method(x[1]), method(x)[1], rtol=1e-5)
        assert method(x[:0]).shape == (0, *method(x).shape[1:])
        assert method(x[1]).dtype == method(x).dtype == np.float32
    assert rbm.sample(0, 1).shape == (0, 64)


def test_sampling_from_a_start():
    rbm, x = RBM(6, 6), all_states(6)
    copying = {"weight": 60 * np.eye(6), "visible_bias": [-30] * 6, "hidden_bias": [-30] * 6}
    rbm.load_state(copying)
    np.testing.assert_array_equal(rbm.sample(64, 5, start=x), x)
    rbm.load_state({"weight": np.zeros((6, 6)), "visible_bias": np.zeros(6)})
    assert (rbm.sample(3, 2, means=True) == 0.5).all()
    assert (rbm.sample(9, 2, seed=1) == rbm.sample(9, 2, seed=1)).all()
    assert (rbm.sample(9, 2) != rbm.sample(9, 2)).any()


# Input.


@pytest.mark.parametrize("kept", [0, 1 << 20])
def test_any_dtype_and_layout(kept, monkeypatch, tmp_path):
    monkeypatch.setattr(contrastive, "KEPT_FLOATS", kept)
    x, rbm = DIGITS[:250].round(), RBM(64, 20, BRIEF)
    wanted = pretrained(rbm, x).state()
    monkeypatch.setattr(contrastive, "CHUNK_FLOATS", 1)
    np.save(tmp_path / "x.npy", x)
    mapped, strided = np.load(tmp_path / "x.npy", "r"), np.repeat(x[::-1], 2, axis=1)[::-1, ::2]
    for other in (
        x.astype(bool),
        x.astype(">f8"),
        np.asfortranarray(x),
        x.tolist(),
        mapped,
        strided,
    ):
        assert_same_state(pretrained(rbm, other).state(), wanted)
        np.testing.assert_array_equal(rbm.free_energy(other), rbm.free_energy(x))


def with_last(value):
    x = DIGITS.copy()
    x[-1, -1] = value
    return x


@pytest.mark.parametrize(
    ("rbm", "x", "message"),
    [
        (RBM(64, 5), 255 * DIGITS, "from 0 to 255. Scale .* GaussianRBM"),
        (RBM(64, 5), with_last(1.01), "from 0 to 1.01"),
        (ReluRBM(64, 5), STANDARD, "at least 0.*GaussianRBM"),
        (RBM(64, 5), with_last(np.nan), "NaN"),
        (GaussianRBM(64, 5), with_last(np.inf), "infinity"),
        (RBM(64, 5), DIGITS[:0], "no samples"),
        (RBM(64, 5), DIGITS.T, "moveaxis"),
        (RBM(64, 5), DIGITS[0], r"x\[None\]"),
        (ReluRBM(64, 50, ContrastiveDivergence(lr=1)), DIGITS, "diverged.*lr=1"),
        (ReluRBM(64, 50, ContrastiveDivergence(lr=30)), DIGITS, "diverged.*lr=30"),
        (GaussianRBM(64, 50, ContrastiveDivergence(lr=3)), STANDARD, "diverged.*scale x"),
        (GaussianRBM(64, 50, ContrastiveDivergence(1, None, 1e38)), 99 * DIGITS, "diverged"),
        (RBM(64, 5, ContrastiveDivergence(lr=lambda step: 1 - step)), DIGITS, "lr.*got -1"),
    ],
)
def test_a_failed_pretraining_changes_nothing(rbm, x, message):
    before = rbm.state()
    with pytest.raises(ValueError, match=message):
        rbm.pretrain(x, progress=False)
    assert_same_state(rbm.state(), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ContrastiveDivergence(k=0), "k must"),
        (lambda: ContrastiveDivergence(epochs=None), "epochs must"),
        (lambda: ContrastiveDivergence(hidden_dropout=1), "hidden_dropout must"),
        (lambda: ContrastiveDivergence(persistent="yes"), "persistent must"),
        (lambda: RBM(3, 0), "n_hidden must"),
        (lambda: RBM(3, 2, {"epochs": 1}), "pretraining must"),
        (lambda: RBM(3, 2, hidden="gaussian"), "hidden must"),
        (lambda: RBM(3, 2).free_energy([0, 9, 1]), "from 0 to 9"),
        (lambda: RBM(3, 2).log_likelihood([0, 0.5, 1]), "0s and 1s"),
        (lambda: RBM(30, 21).log_partition(exact=True), "at most 20"),
        (lambda: ReluRBM(3, 2).free_energy([0, 1, 1]), "not defined for rectified"),
        (lambda: RBM(3, 2).sample(2, start=[[0, 1, 1]]), "each of 2 chains"),
        (lambda: random_rbm(9, 9, 9, "rectified", "rectified").sample(5), "without bound"),
        (lambda: nn.MultiLayerNet([RBM(64, 2)]).pretrain(DIGITS, epochs=3), "got 'epochs'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("k", [1, 2**40])
def test_ctrl_c_stops_it_and_keeps_whole_batches(k):
    rbm = RBM(64, 200, ContrastiveDivergence(epochs=2**40, k=k))
    before = rbm.state()["weight"]
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            rbm.pretrain(DIGITS, progress=False)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
    assert (rbm.state()["weight"] != before).any() == (k == 1)


def test_progress(capsys):
    rbm = RBM(64, 5, BRIEF)
    errors = rbm.pretrain(DIGITS)
    assert f"RBM 64x5  epoch 2/2  error {errors[1]:.4g}" in capsys.readouterr().out
    rbm.pretrain(DIGITS, progress=False)
    assert capsys.readouterr() == ("", "")


# In containers.


@pytest.mark.parametrize("kept", [0, 1 << 20])
@pytest.mark.parametrize("frozen", [0, 2])
def test_a_stack_is_pretrained_layer_by_layer(kept, frozen, monkeypatch):
    monkeypatch.setattr(contrastive, "KEPT_FLOATS", kept)
    upper = nn.MultiLayerNet([RBM(30, 20, BRIEF), RBM(20, 10, BRIEF)])
    layers = [nn.Flatten(), RBM(64, 30, BRIEF), nn.Dropout(0.5), upper, nn.Dense(3)]
    net = nn.MultiLayerNet(layers, insize=(8, 8))
    net.freeze_below(frozen)
    twin, rng, x, errors = net.copy(), np.random.default_rng(7), DIGITS, []
    for rbm in (twin[1], *twin[3]):
        errors.append(None if frozen and rbm is twin[1] else rbm.pretrain(x, False, rng))
        x = rbm.compute(x)
    found = net.pretrain(DIGITS.reshape(-1, 8, 8), progress=False, seed=7)
    assert found == [None, errors[0], None, errors[1:], None]
    assert_same_state(net.state(), twin.state())


def test_parallel_members_get_their_own_patches():
    members = [nn.MultiLayerNet([nn.Flatten(), RBM(32, 6, BRIEF)]) for _ in range(2)]
    layers = [nn.Patches((4, 8), 0), nn.ParallelNet(members), nn.Concatenate(), RBM(12, 4, BRIEF)]
    net = nn.MultiLayerNet(layers, insize=(8, 8))
    twin, rng = net.copy(), np.random.default_rng(0)
    for member, half in zip(twin[1], np.split(DIGITS, 2, axis=1), strict=True):
        member[1].pretrain(half, False, rng)
    images = DIGITS.reshape(-1, 8, 8)
    twin[3].pretrain(nn.MultiLayerNet(list(twin)[:3]).compute(images), False, rng)
    assert_same_state(pretrained(net, images).state(), twin.state())


def test_a_users_net_is_pretrained_on_an_array():
    class Centre(nn.AbstractNet):
        insize = outsize = lambda self: (5,)
        forward = backprop = gradientupdate = lambda *_: pytest.fail("it need not run")

        def pretrain(self, x):
            self.mean = x.mean(axis=0)

    net = nn.MultiLayerNet([RBM(64, 5, BRIEF), Centre()])
    net.pretrain(DIGITS, progress=False)
    np.testing.assert_allclose(net[1].mean, net[0].compute(DIGITS).mean(axis=0), rtol=1e-5)


def test_a_large_layers_output_is_never_held_whole(monkeypatch):
    monkeypatch.setattr(contrastive, "KEPT_FLOATS", 1 << 20)
    net = nn.MultiLayerNet([RBM(2, 1000), RBM(1000, 2, BRIEF)])
    net.freeze_below(1)
    x = np.ones((50_000, 2), np.float32)
    tracemalloc.start()
    net.pretrain(x, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(x) * 1000 * 4 / 5


def test_a_belief_net_learns_digits():
    options = ContrastiveDivergence(15, 10)
    layers = [RBM(64, 100, options), RBM(100, 100, options), nn.Dense(10), nn.Softmax()]
    net, cost = nn.MultiLayerNet(layers), nn.CategoricalCrossEntropyCost()
    net.pretrain(DIGITS[:1400], progress=False)
    nn.train(net, cost, DIGITS[:1400], LABELS[:1400], 30, optimizer=nn.Adam(0.01), progress=False)
    assert nn.evaluate(net, cost, DIGITS[1400:], LABELS[1400:], "accuracy")["accuracy"] > 0.88
