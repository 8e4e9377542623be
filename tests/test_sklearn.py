"""The estimators, under scikit-learn's own checks and in its pipelines."""

import numpy as np
import pytest
from processes import python
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils.estimator_checks import check_estimator
from states import changed

import fastnn as nn
from fastnn.sklearn import NetClassifier, RBMTransformer

X, DIGITS = load_digits(return_X_y=True)
Y = np.array(list("abcdefghij"))[DIGITS]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [NetClassifier(), RBMTransformer(), RBMTransformer(5, visible="gaussian")],
    ids=repr,
)
def test_scikit_learns_checks(estimator):
    check_estimator(estimator)


def test_a_pipeline_is_searched_in_two_processes():
    steps = [
        ("rbm", RBMTransformer(64, batch_size=10, random_state=0)),
        ("net", NetClassifier(epochs=15, random_state=0)),
    ]
    grid = {"net__optimizer": [nn.SGD(0), nn.Adam(0.01)]}
    search = GridSearchCV(Pipeline(steps), grid, cv=2, n_jobs=2, error_score="raise")
    search.fit(X[:1400], Y[:1400])
    assert search.best_params_ == {"net__optimizer": nn.Adam(0.01)}
    assert search.score(X[1400:], Y[1400:]) > 0.8


def convnet(insize, n_classes):
    layers = [nn.CNN((8, 8, 1), 3, 8), nn.BatchNorm(), nn.Flatten(), nn.Dense(n_classes)]
    return nn.MultiLayerNet([*layers, nn.Softmax()])


@pytest.mark.parametrize("shape", [(64,), (8, 8), (8, 8, 1)])
def test_a_net_is_built_or_copied_and_takes_rows_or_images(shape):
    x, template = X.reshape(-1, *shape), convnet(None, 10)
    before = template.state()
    unsized = nn.MultiLayerNet([nn.Flatten(), nn.BatchNorm(), nn.Dense(10), nn.Softmax()])
    for net in (convnet, template, unsized):
        fitted = NetClassifier(net, epochs=3, optimizer=nn.Adam(0.01)).fit(x[:1400], Y[:1400])
        assert fitted.score(x[1400:], Y[1400:]) > 0.75
    assert not changed(before, template.state())


def test_a_net_for_other_classes_is_refused():
    with pytest.raises(ValueError, match=r"10 classes, but net gives size \(3,\)"):
        NetClassifier(convnet(None, 3)).fit(X, Y)


@pytest.mark.parametrize("visible", ["binary", "gaussian", "rectified"])
def test_the_transformer_scales_its_own_input(visible):
    def fitted(x):
        options = {"batch_size": 10, "lr": 0.005, "epochs": 20, "random_state": 0}
        return RBMTransformer(32, visible=visible, **options).fit(x)

    plain, shifted = fitted(X), fitted(4 * X - 64)
    np.testing.assert_allclose(shifted.transform(4 * X - 64), plain.transform(X), atol=0.05)
    error = np.square(plain.inverse_transform(plain.transform(X)) - X).mean()
    assert error < 0.8 * X.var(axis=0).mean()


def test_a_missing_package_is_named():
    code = "import sys; sys.modules['sklearn'] = None; import fastnn.sklearn"
    assert "needs the package scikit-learn" in python("-c", code, succeeds=False)
