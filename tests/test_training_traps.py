"""Calls of `train` and `evaluate` that could give a wrong figure, or learn nothing, in silence."""

import numpy as np
import pytest
from runs import CLASSES, IMAGES, ROWS, images, pairs, plain, trained, triplets
from states import changed

import fastnn as nn
from fastnn.augment import Augmenter
from fastnn.metrics import accuracy


def test_a_built_in_cost_refuses_a_group():
    net = nn.ParallelNet([nn.ReLU(insize=6), nn.ReLU(insize=6)])
    with pytest.raises(ValueError, match="SquareCost takes one array"):
        nn.evaluate(net, nn.SquareCost(), [ROWS, ROWS], [ROWS, ROWS])


def test_accuracy_refuses_several_labels_for_a_sample():
    with pytest.raises(ValueError, match="several labels"):
        accuracy([[0.8, 0.9, 0.1]], [[1, 1, 0]])


def test_an_augmenter_cannot_drop_the_preprocessing_unnoticed():
    given = images()
    nn.train(**given)
    with pytest.raises(ValueError, match="trained with preprocess='inception'"):
        nn.train(**given | {"augment": Augmenter((8, 8), horizontal_flip=True)})
    assert given["net"].image_preprocessing["preprocess"] == "inception"
    nn.train(**given | {"x": IMAGES / 255, "augment": Augmenter((8, 8), horizontal_flip=True)})


def test_nets_that_cannot_learn_are_refused():
    with pytest.raises(ValueError, match="one sample at a time"):
        trained(plain, batch_size=1)
    trained(images, batch_size=1, epochs=1)
    with pytest.raises(ValueError, match="softmax of one value"):
        trained(
            plain, net=nn.Perceptron(6, 1, "softmax"), cost=nn.CrossEntropyCost(), y=CLASSES % 2
        )
    given = plain()
    given["net"].freeze_below(1)
    with pytest.raises(ValueError, match="every layer with weights is frozen"):
        nn.train(**given)


def test_a_schedule_that_has_ended_starts_again():
    nets = []
    for second in (nn.Cosine(0.1, 4), lambda step: nn.Cosine(0.1, 4)(step)):
        nn.seed(0)
        given = plain() | {"epochs": 1}
        for schedule in (nn.Cosine(0.1, 4), second):
            nn.train(**given | {"optimizer": nn.SGD(schedule)})
        nets.append(given["net"])
    assert not changed(nets[0].state(), nets[1].state())


@pytest.mark.parametrize("run", [triplets, pairs])
@pytest.mark.parametrize("kind", [list, np.array, lambda names: np.array(names, object)])
def test_classes_may_have_names(run, kind, tmp_path):
    names = kind(["abc"[number] for number in CLASSES])
    options = {"y": names, "validation": (run()["x"], names), "checkpoint": tmp_path / "run"}
    assert trained(run, **options)[1] == trained(run)[1]
    with pytest.raises(TypeError, match="y must hold real numbers"):
        trained(plain, y=names)


def test_an_array_in_the_wrong_place_is_named():
    for name in ("callbacks", "metrics", "batch_fn"):
        for value in (np.array(2), np.array([1, 2]), np.ones((2, 2))):
            with pytest.raises((TypeError, ValueError), match=name.removesuffix("s")):
                trained(plain, **{name: value})
    with pytest.raises(TypeError, match="at must be a list"):
        nn.Steps(0.1, np.array(2))


def test_no_samples_give_batch_norm_no_gradient():
    net = nn.MultiLayerNet([nn.Dense(3), nn.BatchNorm(), nn.ReLU(), nn.Dense(2)], 2)
    y, saved = net.forward(np.zeros((0, 2)))
    assert not any(grad.any() for grad in net.backprop(saved, y)[0].values())


def test_early_stopping_asks_for_a_validation_set():
    with pytest.raises(ValueError, match="pass validation="):
        trained(plain, validation=None, callbacks=[nn.EarlyStopping()])
