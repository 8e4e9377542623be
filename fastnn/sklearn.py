"""Estimators for scikit-learn's pipelines and searches."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np

from fastnn._arrays import as_size
from fastnn._builtin import check_contract
from fastnn._optional import optional
from fastnn._seeding import own_stream
from fastnn._sizing import attach
from fastnn._types import AnyArray, Array, Seed, Shape
from fastnn.contrastive import ContrastiveDivergence
from fastnn.costs import CategoricalCrossEntropyCost
from fastnn.layers.activation import ReLU, Softmax
from fastnn.layers.dense import Dense
from fastnn.layers.shape import Flatten
from fastnn.nets import MultiLayerNet
from fastnn.optim import Optimizer
from fastnn.rbm import RBM
from fastnn.training import predict, train

optional("sklearn", "scikit-learn", "fastnn.sklearn")

from sklearn import base, preprocessing  # noqa: E402
from sklearn.utils import multiclass, validation  # noqa: E402

__all__ = ["NetClassifier", "RBMTransformer"]


def _seed(random_state: Any) -> Seed:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    return random_state  # type: ignore[no-any-return]


class NetClassifier(base.ClassifierMixin, base.BaseEstimator):  # type: ignore[misc]
    """Trains a net under the categorical cross-entropy. `fit` sets `net_` and `history_`.

    Args:
        net: A net that ends in a softmax, which `fit` copies, weights included. Or a function
            `f(insize, n_classes)` that builds one. Flat rows are reshaped to the net's input size.
            By default, dense layers of `hidden_units`, with ReLU.
        optimizer: As in `train`, as are `epochs`, `batch_size` and `augment`.
        random_state: Fixes first weights, shuffling and dropout. By default `fastnn.seed` does.
    """

    def __init__(
        self,
        net: Any = None,
        *,
        hidden_units: Any = (100,),
        epochs: int = 50,
        batch_size: int | None = 64,
        optimizer: Optimizer | None = None,
        augment: Any = None,
        label_smoothing: float = 0.0,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.net, self.hidden_units = net, hidden_units
        self.epochs, self.batch_size, self.optimizer = epochs, batch_size, optimizer
        self.augment, self.label_smoothing = augment, label_smoothing
        self.random_state, self.verbose = random_state, verbose

    def fit(self, X: Any, y: Any) -> NetClassifier:
        """Trains a new net on the samples `X` and their labels `y`."""
        X, y = validation.validate_data(self, X, y, allow_nd=True)
        multiclass.check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("y must hold at least two classes; got 1 class")
        with own_stream(_seed(self.random_state)):
            net = self._new_net(X.shape[1:], len(classes))
            self.history_ = train(
                net,
                CategoricalCrossEntropyCost(self.label_smoothing),
                _as_input(X, net),
                labels,
                self.epochs,
                self.batch_size,
                optimizer=self.optimizer,
                augment=self.augment,
                progress=bool(self.verbose),
            )
        self.net_, self.classes_ = net, classes
        return self

    def _new_net(self, insize: Shape, n_classes: int) -> Any:
        if self.net is None:
            widths = [self.hidden_units] if np.ndim(self.hidden_units) == 0 else self.hidden_units
            hidden = [layer for width in widths for layer in (Dense(width), ReLU())]
            return MultiLayerNet([Flatten(), *hidden, Dense(n_classes), Softmax()], insize)
        builds = callable(self.net) and (
            isinstance(self.net, type) or not hasattr(self.net, "forward")
        )
        net = self.net(insize, n_classes) if builds else copy.deepcopy(self.net)
        check_contract(net, "net")
        attach(net, insize)
        if as_size(net.outsize()) != (n_classes,):
            raise ValueError(f"y has {n_classes} classes, but net gives size {net.outsize()}")
        return net

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "net_")

    def predict_proba(self, X: Any) -> Array:
        """Each sample's probabilities, in the order of `classes_`."""
        validation.check_is_fitted(self)
        X = validation.validate_data(self, X, allow_nd=True, reset=False)
        probabilities: Array = predict(self.net_, _as_input(X, self.net_))
        return probabilities

    def predict(self, X: Any) -> AnyArray:
        """Each sample's most probable label."""
        best = self.predict_proba(X).argmax(axis=1)
        labels: AnyArray = self.classes_[best]
        return labels


def _as_input(X: AnyArray, net: Any) -> AnyArray:
    size = as_size(net.insize())
    flat = isinstance(size, tuple) and X.shape[1:] == (math.prod(size),)
    return X.reshape(len(X), *size) if flat else X


class RBMTransformer(
    base.ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    base.TransformerMixin,  # type: ignore[misc]
    base.BaseEstimator,  # type: ignore[misc]
):
    """The hidden units' means of an `RBM`, as features. `fit` sets `rbm_`, `scaler_` and `errors_`.

    Each input feature is scaled first: standardised for Gaussian visible units, and otherwise
    brought to 0..1, to which later data is clipped. `n_components` is the number of hidden units.
    The other arguments are those of `RBM` and `ContrastiveDivergence`.
    """

    def __init__(
        self,
        n_components: int = 256,
        *,
        visible: str = "binary",
        hidden: str = "binary",
        epochs: int = 10,
        batch_size: int | None = 100,
        lr: Any = None,
        k: int = 1,
        persistent: bool = False,
        momentum: float = 0.0,
        l2: float = 0.0,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.n_components, self.visible, self.hidden = n_components, visible, hidden
        self.epochs, self.batch_size, self.lr, self.k = epochs, batch_size, lr, k
        self.persistent, self.momentum, self.l2 = persistent, momentum, l2
        self.random_state, self.verbose = random_state, verbose

    def fit(self, X: Any, y: Any = None) -> RBMTransformer:
        """Learns the scaling of `X`, and pretrains a new RBM on it. `y` is ignored."""
        X = validation.validate_data(self, X)
        gaussian = self.visible == "gaussian"
        scaler = (
            preprocessing.StandardScaler() if gaussian else preprocessing.MinMaxScaler(clip=True)
        )
        scaled = scaler.set_output(transform="default").fit_transform(X)
        rule = ContrastiveDivergence(
            self.epochs,
            self.batch_size,
            self.lr,
            self.k,
            self.persistent,
            self.momentum,
            l2=self.l2,
        )
        with own_stream(_seed(self.random_state)):
            rbm = RBM(X.shape[1], self.n_components, rule, visible=self.visible, hidden=self.hidden)
            self.errors_ = rbm.pretrain(scaled, progress=bool(self.verbose))
        self.rbm_, self.scaler_, self._n_features_out = rbm, scaler, rbm.n_hidden
        return self

    def transform(self, X: Any) -> Array:
        """The means of the hidden units."""
        validation.check_is_fitted(self, "rbm_")
        X = validation.validate_data(self, X, reset=False)
        features: Array = self.rbm_.compute(self.scaler_.transform(X))
        return features

    def inverse_transform(self, X: Any) -> Any:
        """The visible units' means for such features, in the units of the input."""
        validation.check_is_fitted(self, "rbm_")
        return self.scaler_.inverse_transform(self.rbm_.decode(validation.check_array(X)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
