"""`train`, `evaluate`, `predict` and callbacks."""

import numpy as np
import pytest
from own_nets import Affine, StatefulAffine
from reference import assert_close, random, run
from states import changed

import fastnn as nn

X = random(50, 4)
LABELS = (X[:, 0] > 0) + 2 * (X[:, 1] > 0)
COST = nn.CategoricalCrossEntropyCost()


def classifier(*middle):
    nn.seed(0)
    return nn.MultiLayerNet([nn.Dense(16), *middle, nn.ReLU(), nn.Dense(4), nn.Softmax()], 4)


def train(net, cost=COST, x=X, y=LABELS, **options):
    return nn.train(net, cost, x, y, **{"progress": False} | options)


def in_order(x, y, batch_size, rng):
    for start in range(0, len(x), batch_size):
        yield x[start : start + batch_size], y[start : start + batch_size]


class Spy(Affine):
    """Notes the first value of each sample that it trains on."""

    def __init__(self):
        super().__init__(1, 1, rate=0)
        self.batches = []

    def backprop(self, saved, out_err):
        self.batches.append(saved[:, 0].tolist())
        return super().backprop(saved, out_err)


def batches_of(samples, *more_layers, **options):
    spy, x = Spy(), np.arange(samples)[:, None]
    train(nn.MultiLayerNet([spy, *more_layers]), nn.SquareCost(), x, x, **options)
    return spy.batches


# Learning.


def test_a_perceptron_learns_the_mean_of_two_bits():
    net, cost = nn.Perceptron(2, 1, optimizer=nn.SGD(0.5)), nn.SquareCost()
    x, y = [(0, 0), (1, 0), (0, 1), (1, 1)], [0, 0.5, 0.5, 1]
    train(net, cost, x, y, epochs=100)
    assert cost.compute(net.compute(x), y) < 0.05


def test_a_users_net_learns_alone_and_between_layers():
    own = Affine(4, 1)
    train(own, nn.SquareCost(), X, X @ [1, 2, 3, 4] + 5, epochs=30, batch_size=10)
    assert_close([*own.weight[:, 0], *own.bias], [1, 2, 3, 4, 5], 1e-3)
    history = train(classifier(Affine(16, 8)), epochs=40, batch_size=10, metrics=["accuracy"])
    assert history["accuracy"][0] < 0.6 and history["accuracy"][-1] > 0.9


def test_train_takes_the_steps_of_a_hand_written_loop():
    net, by_hand, losses = classifier(nn.BatchNorm()), classifier(nn.BatchNorm()), []
    net.optimizer = by_hand.optimizer = nn.SGD(nn.Cosine(0.1, 4), momentum=0.9)
    history = train(net, batch_size=16, batch_fn=in_order)
    for x, y in in_order(X, LABELS, 16, None):
        out, saved = by_hand.forward(x)
        losses += list(COST.compute_each(out, y))
        by_hand.gradientupdate(by_hand.backprop(saved, COST.gradient(out, y))[0])
    assert history["loss"] == pytest.approx([np.mean(losses)], rel=1e-5)
    for name, array in by_hand.state().items():
        assert_close(net.state()[name], array, scale=0.1, what=name)


def test_a_step_descends_the_mean_cost():
    net = classifier()
    before, (out, back) = net.state(), run(net, X)
    grads = back(-np.eye(4)[LABELS] / out / len(X))[0]
    train(net, batch_size=None, optimizer=nn.SGD(1))
    for name, array in net.state().items():
        assert_close(before[name] - array, grads[name], what=name)


def test_groups_memmaps_and_odd_layouts_train_alike(tmp_path):
    def trained(x, y):
        net = classifier()
        if isinstance(x, tuple):
            net = nn.MultiLayerNet([nn.Concatenate(), *net], [(1,), (3,)])
        train(net, x=x, y=y, batch_size=16, seed=3)
        return nn.predict(net, x)

    np.save(tmp_path / "x.npy", X)
    for x, y in [
        (np.load(tmp_path / "x.npy", mmap_mode="r"), LABELS.astype(np.uint8)),
        (np.asfortranarray(X, float), np.repeat(LABELS, 2)[::2]),
        (X.tolist(), LABELS.tolist()),
        ((X[:, :1], X[:, 1:]), np.eye(4)[LABELS]),
    ]:
        np.testing.assert_array_equal(trained(x, y), trained(X, LABELS))


def test_seeds():
    def trained(stream, **options):
        net = classifier(nn.Dropout(0.5))
        nn.seed(stream)
        train(net, epochs=2, batch_size=8, **options)
        return net.state()

    assert not changed(trained(1), trained(1)) and changed(trained(1), trained(2))
    assert not changed(trained(1, seed=7), trained(2, seed=7))
    assert not changed(*(trained(n, seed=np.random.default_rng(7)) for n in (1, 2)))
    assert changed(trained(1, seed=7), trained(1, seed=8))


# Batches.


def test_each_epoch_shuffles_every_sample_anew():
    batches = batches_of(25, batch_size=10, epochs=2)
    first, second = np.concatenate(batches).reshape(2, 25).tolist()
    assert list(map(len, batches)) == [10, 10, 5] * 2
    assert sorted(first) == sorted(second) == list(range(25)) != first != second


def test_a_lone_last_sample_joins_the_batch_before_it_under_batch_norm():
    assert list(map(len, batches_of(33, batch_size=32))) == [32, 1]
    assert list(map(len, batches_of(33, nn.BatchNorm(), batch_size=32))) == [33]
    net = nn.MultiLayerNet([nn.Dense(4), nn.BatchNorm()], 4, optimizer=nn.SGD(0))
    train(net, nn.SquareCost(), X[:33], X[:33], batch_size=32, epochs=3)
    assert_close(net[1].state()["variance"], net[0].compute(X[:33]).var(0))


def test_a_batch_function_sees_current_weights():
    net, seen = classifier(), []

    def mining(x, y, batch_size, rng):
        for _ in range(3):
            seen.append(COST.compute(net.compute(x), y))
            yield x, y

    history = train(net, batch_fn=mining, optimizer=nn.SGD(0.1))
    assert seen[0] > seen[1] > seen[2] and history["loss"] == pytest.approx([np.mean(seen)])


def test_a_plain_augment_function_gets_the_training_batches_only():
    draws = []

    def negate(images, labels, rng):
        draws.append(rng.random())
        return -images, labels

    options = {"batch_size": 2, "epochs": 2, "validation": ([[1]], [1]), "augment": negate}
    assert sorted(np.concatenate(batches_of(3, **options))) == [-2, -2, -1, -1, 0, 0]
    assert len(set(draws)) == len(draws) == 4


# Figures.


@pytest.mark.parametrize("batch_size", [7, 64, None])
def test_evaluate_weighs_every_sample_alike_and_changes_nothing(batch_size):
    def top(out, y):
        return out.max(1).mean()

    net = classifier(nn.BatchNorm(), nn.Dropout(0.5))
    before, out = net.state(), run(net, X, training=False)[0]
    expected = {
        "loss": -np.log(out[np.arange(50), LABELS]).mean(),
        "accuracy": np.mean(out.argmax(1) == LABELS),
        "top": top(out, None),
    }
    scores = nn.evaluate(net, COST, X, LABELS, ["accuracy", top], batch_size)
    assert scores == pytest.approx(expected, rel=1e-5) and not changed(before, net.state())


def test_accuracy_of_one_probability():
    net, x = nn.Sigmoid(insize=1), [[-1], [1], [2], [np.nan]]
    assert nn.evaluate(net, nn.SquareCost(), x, [0, 1, 0, 0], ["accuracy"])["accuracy"] == 0.5


def test_history_and_printing(capsys):
    net, held_out = classifier(), (X[:9], LABELS[:9])
    options = {"validation": held_out, "metrics": ["accuracy"], "display_every": 2}
    history = train(net, epochs=5, progress=True, **options)
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert set(map(len, history.values())) == {5}
    assert history["val_loss"][-1] == nn.evaluate(net, COST, *held_out)["loss"]
    printed = capsys.readouterr()
    assert [line.split()[1] for line in printed.out.splitlines()] == ["2/5", "4/5", "5/5"]
    train(net, **options)
    assert not printed.err and capsys.readouterr() == ("", "")


def test_predict_reads_a_large_set_in_batches():
    net = nn.MultiLayerNet([nn.AvgPool2D(16), nn.Flatten(), nn.Dense(2)], (64, 64, 3))
    x = np.random.default_rng(0).integers(256, size=(700, 64, 64, 3), dtype=np.uint8)
    assert_close(nn.predict(net, x)[::99], run(net, x[::99])[0])
    assert_close(net.compute(x), nn.predict(net, x))
    assert nn.predict(net, x[:0]).shape == (0, 2)


# Callbacks.


def test_callbacks_are_called_in_order_and_may_stop():
    events = []

    class Log(nn.Callback):
        def start(self, net, history):
            events.append("start")

        def __call__(self, net, history):
            events.append(len(history["loss"]))

        def finish(self, net, history):
            events.append("finish")

    train(classifier(), epochs=9, callbacks=[lambda _, history: len(history["loss"]) == 2, Log()])
    assert events == ["start", 1, 2, "finish"]


def test_a_callback_may_thaw_layers():
    net = classifier()
    net.freeze_below(1)
    states = [net[0].state()]

    def thaw(net, history):
        states.append(net[0].state())
        net.freeze_below(0)

    train(net, epochs=2, callbacks=[thaw])
    assert not changed(*states[:2]) and changed(*states[1:])


@pytest.mark.parametrize(
    ("options", "epochs", "kept"),
    [
        ({"patience": 2}, 6, 3),
        ({"patience": 1}, 3, 1),
        ({"patience": 2, "min_delta": 0.5}, 4, 1),
        ({"patience": 2, "restore_best": False}, 6, 5),
        ({"patience": 2, "mode": "min"}, 3, 0),
        ({"patience": 9}, 7, 6),
    ],
)
def test_early_stopping(options, epochs, kept):
    scores, states = iter([1, 2, np.nan, 2.25, 2.25, 0, 9]), []

    def score(out, y):
        return next(scores)

    net = classifier(nn.BatchNorm(), StatefulAffine(16, 16))
    callbacks = [nn.EarlyStopping("score", **options), lambda net, _: states.append(net.state())]
    history = train(net, epochs=7, metrics=[score], callbacks=callbacks)
    assert len(history["loss"]) == epochs and not changed(net.state(), states[kept])


def test_early_stopping_needs_state_to_restore():
    with pytest.raises(TypeError, match="Affine to have state and load_state"):
        train(classifier(Affine(16, 16)), callbacks=[nn.EarlyStopping("loss")])


# Faults.


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_loss_that_is_not_finite_leaves_the_last_good_weights(value):
    net, good, x = classifier(nn.BatchNorm()), classifier(nn.BatchNorm()), X.copy()
    x[25, 0] = value
    with pytest.raises(nn.NotFiniteError, match="at step 3"):
        train(net, x=x, batch_size=10, batch_fn=in_order)
    train(good, x=X[:20], y=LABELS[:20], batch_size=10, batch_fn=in_order)
    assert not changed(net.state(), good.state())


def test_a_gradient_that_is_not_finite_is_named():
    class Broken(nn.SquareCost):
        def gradient(self, out, y):
            return out * np.nan

    net = nn.MultiLayerNet([nn.Dense(4)], 4)
    before = net.state()
    with pytest.raises(nn.NotFiniteError, match=r"gradient of 0\.weight .* step 1"):
        train(net, Broken(), y=X)
    assert not changed(before, net.state())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": X[:0], "y": LABELS[:0]}, "no samples"),
        ({"y": LABELS[:49]}, "x has 50 samples, but y has 49"),
        ({"x": X.T}, "moveaxis"),
        ({"y": [*LABELS[:49], 4], "batch_size": 2}, "label 4"),
        ({"cost": nn.SquareCost}, "cost must be"),
        ({"epochs": 1.5}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"optimizer": nn.Adam}, "optimizer"),
        ({"metrics": ["f1"]}, "'f1'"),
        ({"seed": -1}, "seed"),
        ({"validation": 0.2}, "validation must be"),
        ({"validation": (X, LABELS + 1)}, "in validation.*label 4"),
        ({"callbacks": [nn.EarlyStopping]}, "each callback"),
        ({"callbacks": [nn.EarlyStopping()]}, "'val_loss'"),
        ({"batch_fn": lambda *_: []}, "no batches"),
        ({"batch_fn": lambda *_: [X]}, r"batch_fn must yield \(x, y\)"),
        ({"augment": lambda x, y, rng: x}, "augment must return"),
    ],
)
def test_bad_arguments_change_nothing(options, message):
    net = classifier()
    with pytest.raises((TypeError, ValueError), match=message):
        train(net, **options)
    assert not changed(net.state(), classifier().state())


def test_a_missing_softmax_is_named():
    with pytest.raises(ValueError, match="Softmax"):
        train(nn.Dense(4, insize=4))
