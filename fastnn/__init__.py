"""Train and run neural nets on CPUs, fast."""

import importlib
from types import ModuleType

from fastnn._seeding import seed
from fastnn._target import cpu_target
from fastnn.callbacks import Callback, EarlyStopping
from fastnn.checkpoints import Checkpoint
from fastnn.contrastive import ContrastiveDivergence
from fastnn.costs import (
    CategoricalCrossEntropyCost,
    ChopraCost,
    ContrastiveCost,
    CrossEntropyCost,
    ErrorCost,
    ExpCost,
    SquareCost,
    TripletCost,
)
from fastnn.layers.activation import Dropout, L2Normalize, ReLU, Sigmoid, Softmax, Tanh
from fastnn.layers.conv import Conv2D, DepthwiseConv2D, SeparableConv2D
from fastnn.layers.dense import Dense
from fastnn.layers.distance import CosineDistance, JaccardDistance, L1Distance, L2Distance
from fastnn.layers.norm import BatchNorm
from fastnn.layers.pool import AvgPool2D, GlobalAvgPool2D, MaxPool2D
from fastnn.layers.shape import Add, Concatenate, Flatten, Patches, Reshape
from fastnn.models import CNN, Perceptron
from fastnn.nets import AbstractNet, MultiLayerNet, ParallelNet, Residual, SiameseNet
from fastnn.optim import SGD, Adam
from fastnn.rbm import RBM, GaussianRBM, ReluRBM
from fastnn.runtime import get_num_threads, release_memory, set_num_threads
from fastnn.saving import load, save
from fastnn.schedules import Cosine, OneCycle, Steps
from fastnn.training import NotFiniteError, evaluate, predict, train
from fastnn.xception import XceptionNet

__version__ = "0.1.0"
__all__ = [
    "CNN",
    "RBM",
    "SGD",
    "AbstractNet",
    "Adam",
    "Add",
    "AvgPool2D",
    "BatchNorm",
    "Callback",
    "CategoricalCrossEntropyCost",
    "Checkpoint",
    "ChopraCost",
    "Concatenate",
    "ContrastiveCost",
    "ContrastiveDivergence",
    "Conv2D",
    "Cosine",
    "CosineDistance",
    "CrossEntropyCost",
    "Dense",
    "DepthwiseConv2D",
    "Dropout",
    "EarlyStopping",
    "ErrorCost",
    "ExpCost",
    "Flatten",
    "GaussianRBM",
    "GlobalAvgPool2D",
    "JaccardDistance",
    "L1Distance",
    "L2Distance",
    "L2Normalize",
    "MaxPool2D",
    "MultiLayerNet",
    "NotFiniteError",
    "OneCycle",
    "ParallelNet",
    "Patches",
    "Perceptron",
    "ReLU",
    "ReluRBM",
    "Reshape",
    "Residual",
    "SeparableConv2D",
    "SiameseNet",
    "Sigmoid",
    "Softmax",
    "SquareCost",
    "Steps",
    "Tanh",
    "TripletCost",
    "XceptionNet",
    "cpu_target",
    "evaluate",
    "get_num_threads",
    "load",
    "predict",
    "release_memory",
    "save",
    "seed",
    "set_num_threads",
    "train",
]

_ON_DEMAND = (
    "augment",
    "data",
    "distance",
    "interop",
    "metrics",
    "plot",
    "sampling",
    "sklearn",
    "testing",
)


def __getattr__(name: str) -> ModuleType:
    """Makes `fastnn.data` and the like work without an import of their own."""
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'fastnn' has no attribute {name!r}")
    return importlib.import_module(f"fastnn.{name}")
