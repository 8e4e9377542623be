"""`augment=` in `train`, `evaluate` and `predict`, what a net keeps of it, and reading ahead."""

import json
import pickle
import threading
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from states import changed

import fastnn as nn
from fastnn._samples import LazySamples
from fastnn.augment import Augmenter, center_crop
from fastnn.costs import ContrastiveCost, TripletCost
from fastnn.layers.distance import L2Distance
from fastnn.nets import SiameseNet
from fastnn.sampling import BalancedPairs

X = np.random.default_rng(0).integers(0, 256, (24, 10, 12, 3), np.uint8)
Y = np.arange(24) % 3
CROPS = Augmenter((8, 6), True, noise_probability=0.5, crop="image", preprocess="inception")
PREPARED = center_crop(X, (6, 8), "inception")
COST = nn.CategoricalCrossEntropyCost()


def classifier(insize=(6, 8, 3)):
    nn.seed(0)
    layers = [nn.Conv2D(4, 3), nn.Flatten(), nn.Dropout(0.2), nn.Dense(3), nn.Softmax()]
    return nn.MultiLayerNet(layers, insize=insize)


def fit(net, x=X, y=Y, cost=COST, **options):
    return nn.train(net, cost, x, y, **{"batch_size": 8, "progress": False, **options})


def trained():
    fit(net := classifier(), augment=CROPS)
    return net


class Watch(nn.AbstractNet):
    """Remembers the batches that it was trained on, and answers 1/3 for each class."""

    def __init__(self, size):
        self.size, self.seen = size, []

    def insize(self):
        return self.size

    def outsize(self):
        return (3,)

    def forward(self, x):
        return np.full((len(x[0] if isinstance(x, list) else x), 3), 1 / 3), x

    def backprop(self, saved, out_err):
        self.seen.append(saved)
        return {}, saved

    def gradientupdate(self, grads):
        pass


def test_validation_evaluate_and_predict_get_the_centre_crop_and_the_preprocessing():
    net = classifier()
    history = fit(net, augment=CROPS, validation=(X, Y))
    expected = net.compute(PREPARED)
    for augment in (None, CROPS):
        assert_allclose(nn.predict(net, X, augment), expected, atol=1e-6)
        loss = nn.evaluate(net, COST, X, Y, augment=augment)["loss"]
        assert_allclose([loss, *history["val_loss"]], COST.compute(expected, Y), rtol=1e-5)
    assert nn.predict(net, X[:0]).shape == (0, 3)


def test_the_record_is_plain_data_and_follows_copies():
    net = trained()
    assert json.loads(json.dumps(net.image_preprocessing)) == net.image_preprocessing
    for copy in (net.copy(), pickle.loads(pickle.dumps(net))):
        assert_array_equal(nn.predict(copy, X), nn.predict(net, X))


def test_prepared_images_are_not_prepared_twice():
    net = trained()
    with pytest.raises(ValueError, match=r"trained with the preprocessing.*augment=Augmenter\(\)"):
        nn.predict(net, PREPARED)
    assert_array_equal(nn.predict(net, PREPARED, Augmenter()), nn.predict(net, X))


def test_a_backbone_brings_its_preprocessing_along():
    net = trained()
    backbone = nn.MultiLayerNet([net[0], net[1]])
    assert_array_equal(nn.predict(backbone, X), backbone.compute(PREPARED))
    both = nn.ParallelNet([backbone, nn.Dense(2, insize=(1,))])
    found = nn.predict(both, [X, Y[:, None]])
    assert_array_equal(found[0], backbone.compute(PREPARED))
    assert_array_equal(found[1], both[1].compute(Y[:, None]))


def test_both_halves_of_a_siamese_net_keep_it():
    half = nn.MultiLayerNet([nn.Flatten(), nn.Dense(4)], insize=(6, 8, 3))
    net, cost = nn.MultiLayerNet([SiameseNet(half), L2Distance()]), ContrastiveCost()
    for validation in ((X, Y), ([X, X[::-1]], Y % 2)):
        fit(net, cost=cost, batch_fn=BalancedPairs(), augment=CROPS, validation=validation)
    assert_array_equal(nn.predict(half, X), half.compute(PREPARED))
    for pairs in (net, SiameseNet(half)):
        assert_array_equal(
            nn.predict(pairs, [X, X[::-1]]), pairs.compute([PREPARED, PREPARED[::-1]])
        )


def test_labels_reach_the_cost_as_they_are():
    seen, ids = [], Y + 2**60

    def labels(out, y):
        seen.extend(y.tolist())
        return 0

    fit(classifier(), y=ids, cost=TripletCost(), augment=CROPS, metrics=[labels])
    assert sorted(seen) == sorted(ids.tolist())


def test_more_training_keeps_the_preprocessing_unless_augment_replaces_it():
    nets = [trained() for _ in range(3)]
    fit(nets[0], seed=1)
    fit(nets[1], PREPARED, augment=Augmenter(), seed=1)
    fit(nets[2], augment=lambda x, y, rng: (CROPS.prepare(x), y), seed=1)
    for net in nets[1:]:
        assert not changed(net.state(), nets[0].state())
        assert_array_equal(nn.predict(net, PREPARED), nn.predict(nets[0], X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": Augmenter(7, preprocess="unit")}, r"after augment.*\(8, 7, 7, 3\)"),
        ({"augment": CROPS, "validation": (X[:, :3], Y)}, "in validation.*does not fit"),
        ({"augment": CROPS, "validation": (X / 255, Y)}, "in validation.*value_range"),
        ({"augment": CROPS, "y": np.r_[Y[:-1], 3]}, "label 3"),
        ({"augment": Augmenter}, "augment must be an Augmenter or a function"),
        ({"augment": lambda x, y, rng: x}, r"augment must return \(x, y\)"),
    ],
)
def test_a_refused_run_changes_nothing(options, message):
    net = classifier()
    before = net.state()
    with pytest.raises((TypeError, ValueError), match=message):
        fit(net, **options)
    assert not changed(net.state(), before)
    assert_array_equal(nn.predict(net, PREPARED), net.compute(PREPARED))


def test_draws_differ_by_batch_and_epoch_and_repeat_with_the_seed():
    runs = [Watch((6, 8, 3)) for _ in range(2)]
    noisy = Augmenter((8, 6), noise_probability=1)
    for net in runs:
        fit(net, np.full_like(X, 128), augment=noisy, epochs=2, seed=3)
    assert len({image.tobytes() for batch in runs[0].seen for image in batch}) == 48
    assert_array_equal(runs[0].seen, runs[1].seen)


def test_any_batch_fn_works_and_each_member_of_a_pair_gets_its_own_draw():
    def pairs(x, y, batch_size, rng):
        yield (x[..., :4, 0], x[..., :4, 0]), y

    net = Watch([(10, 4, 1), (10, 4, 1)])
    fit(net, batch_fn=pairs, augment=Augmenter(horizontal_flip=True))
    left, right = net.seen[0]
    assert 0 < (left == right).all(axis=(1, 2, 3)).sum() < 24


def test_batches_need_no_targets():
    class Size(nn.SquareCost):
        def compute_each(self, out, y):
            return np.square(out).sum(axis=1)

        def gradient(self, out, y):
            return 2 * out / len(out)

    net = Watch((6, 8, 3))
    fit(net, y=None, cost=Size(), batch_fn=lambda x, *_: [(x[:2], None)], augment=CROPS)
    assert np.shape(net.seen) == (1, 2, 6, 8, 3)


def test_mixup_takes_class_numbers():
    nets, mixup = [classifier((10, 12, 3)) for _ in range(3)], Augmenter(mixup=1, preprocess="unit")
    for net, y in zip(nets, (Y, Y * 1.0, np.eye(3)[Y]), strict=True):
        fit(net, y=y, augment=mixup, seed=1, metrics="accuracy", validation=(X, Y))
        assert not changed(net.state(), nets[0].state())
    with pytest.raises(ValueError, match="mixup cannot average these labels for TripletCost"):
        fit(nets[0], cost=TripletCost(), augment=mixup)


def test_mixup_mixes_binary_labels():
    seen = []

    def targets(out, y):
        seen.extend(y)
        return 0

    net = nn.MultiLayerNet([nn.Flatten(), nn.Dense(1), nn.Sigmoid()], insize=(10, 12, 3))
    fit(net, y=Y % 2, cost=nn.CrossEntropyCost(), augment=Augmenter(mixup=1), metrics=[targets])
    assert any(0.1 < target < 0.9 for target in seen)


def test_images_never_move_away_from_their_targets():
    net, cost = nn.Conv2D(3, 1, insize=(10, 12, 3)), nn.SquareCost()
    with pytest.raises(ValueError, match="for_masks"):
        fit(net, y=X, cost=cost, augment=Augmenter(horizontal_flip=True))
    assert fit(net, y=X, cost=cost, augment=Augmenter(noise_probability=1))["loss"][0] > 0


def test_a_subclass_adds_steps():
    @dataclass(frozen=True)
    class Erasing(Augmenter):
        def __call__(self, images, labels, seed):
            images, labels = super().__call__(images, labels, seed)
            images[:, :2] = 0
            return images, labels

    fit(net := Watch((6, 8, 3)), augment=Erasing(**vars(CROPS)))
    assert not np.any(np.array(net.seen)[:, :, :2])
    assert net.image_preprocessing["preprocess"] == "inception"


def test_predict_and_evaluate_call_a_function():
    def crop(x, y, rng):
        return CROPS.prepare(x), y

    net = classifier()
    assert_array_equal(nn.predict(net, X, crop), net.compute(PREPARED))
    assert nn.evaluate(net, COST, X, Y, augment=crop) == nn.evaluate(net, COST, PREPARED, Y)
    with pytest.raises(ValueError, match="augment returned 1 samples for 24"):
        nn.predict(net, X, lambda x, y, rng: (PREPARED[:1], y))


class Lazy(LazySamples):
    shape = X.shape

    def __init__(self, fail_at=None):
        self.batches, self.fail_at, self.progress = 0, fail_at, threading.Condition()

    def __getitem__(self, which):
        with self.progress:
            self.batches += not isinstance(which, slice)
            self.progress.notify_all()
        if self.batches == self.fail_at:
            raise OSError("the disk is gone")
        return X[which]


def test_just_the_next_batch_is_read_while_one_trains():
    lazy, read = Lazy(), []

    def wait(out, y):
        with lazy.progress:
            assert lazy.progress.wait_for(lambda: lazy.batches >= min(len(read) + 2, 6), 300)
        read.append(lazy.batches)
        return 0

    fit(classifier(), lazy, batch_size=4, augment=CROPS, metrics=[wait])
    assert read == [2, 3, 4, 5, 6, 6]


def test_reading_ahead_changes_no_weight():
    nets = []
    for x in (X, Lazy()):
        nets.append(classifier())
        fit(nets[-1], x, augment=CROPS, epochs=2, validation=(x, Y))
    assert not changed(nets[0].state(), nets[1].state())
    assert_array_equal(nn.predict(nets[0], Lazy()), nn.predict(nets[0], X))


def test_a_failed_read_comes_in_its_turn_and_no_thread_is_left():
    net, threads = Watch((6, 8, 3)), threading.active_count()
    with pytest.raises(OSError, match="disk"):
        fit(net, Lazy(fail_at=3), augment=CROPS)
    assert len(net.seen) == 2
    assert threading.active_count() == threads


def test_a_users_batch_fn_sees_current_weights():
    net, outputs = classifier(), []

    def mining(x, y, batch_size, rng):
        for _ in range(3):
            outputs.append(nn.predict(net, x).tobytes())
            yield x[:batch_size], y[:batch_size]

    fit(net, Lazy(), batch_fn=mining, augment=CROPS)
    assert len(set(outputs)) == 3
