"""Any dtype and layout gives a fresh copy's result, and any option a result or a clear error."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from odd_values import case, try_odd_values

import fastnn as nn
from fastnn import metrics, sampling
from fastnn.augment import Augmenter, augment, center_crop
from fastnn.distance import knn, paired, pairwise
from fastnn.testing import check_cost, check_net

COST = nn.CategoricalCrossEntropyCost()
PLAN = nn.ContrastiveDivergence(2, 3)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    memory = np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)
    return memory.reshape(array.shape)


LAYOUTS = {
    "Fortran": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "read-only": read_only,
    "unaligned": unaligned,
    "swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "objects": lambda array: array.astype(object),
    "masked nowhere": np.ma.asarray,
    "lists": np.ndarray.tolist,
}
DTYPES = ["bool", "u1", "i1", "u2", "i4", "u8", "i8", "f2", "f4", "f8", "longdouble"]


def classifier(insize):
    return nn.MultiLayerNet([nn.Flatten(), nn.Dense(2), nn.Softmax()], insize)


def pair_net(insize):
    return nn.MultiLayerNet([nn.SiameseNet(classifier(insize)), nn.L1Distance()])


def trained(net, cost, x, y, **options):
    return nn.train(net, cost, x, y, 2, 4, progress=False, **options), net.state()


def pretrained(net, x):
    return net.pretrain(x, progress=False), net.state()


def stepped(x):
    layer = nn.Dense(np.shape(x)[1], insize=len(x))
    layer.load_state({"weight": x})
    layer.gradientupdate({"weight": x})
    return layer.state()


def back(layer, x):
    return layer.backprop(layer.forward(x)[1], x)


def rbm(x, kind=nn.RBM):
    return kind(np.shape(x)[1], 3, PLAN)


def size(x):
    return np.shape(x)[1:]


def moved(**options):
    return Augmenter(None, True, rotate=30, pad=1, preprocess="unit", value_range=(0, 1), **options)


# Each takes zeros and ones, which every dtype holds: samples, and a label for each.
ON_ROWS = {
    "train": lambda x, y: trained(classifier(size(x)), COST, x, y, validation=(x, y)),
    "train on pairs": lambda x, y: trained(
        pair_net(size(x)), nn.ContrastiveCost(), x, y, batch_fn=sampling.BalancedPairs()
    ),
    "train on triplets": lambda x, y: trained(
        classifier(size(x)), nn.TripletCost(), x, y, batch_fn=sampling.ClassBatches(2)
    ),
    "evaluate": lambda x, y: nn.evaluate(classifier(size(x)), COST, x, y, ["accuracy", "recall@1"]),
    "predict": lambda x, y: nn.predict(pair_net(size(x)), (x, x[::-1])),
    "load_state and gradientupdate": lambda x, y: stepped(x),
    "backprop": lambda x, y: back(nn.BatchNorm(insize=size(x)), x),
    "pretrain": lambda x, y: pretrained(rbm(x, nn.GaussianRBM), x),
    "pretrain a stack": lambda x, y: pretrained(nn.MultiLayerNet([rbm(x), nn.RBM(3, 2, PLAN)]), x),
    "pretrain twins": lambda x, y: pretrained(nn.SiameseNet(rbm(x, nn.ReluRBM)), (x, x)),
    "reconstruct": lambda x, y: rbm(x).reconstruct(x),
    "decode": lambda x, y: nn.RBM(3, *size(x)).decode(x),
    "sample": lambda x, y: rbm(x).sample(len(x), 2, start=x),
    "log_likelihood": lambda x, y: rbm(x).log_likelihood(x),
    "pairwise": lambda x, y: pairwise(x, metric="cosine"),
    "paired": lambda x, y: paired(x, x[::-1], "jaccard"),
    "knn": lambda x, y: knn(x, x, 2, "l1"),
    "SquareCost": lambda x, y: nn.SquareCost().gradient(x, x[::-1]),
    "CrossEntropyCost": lambda x, y: nn.CrossEntropyCost((1, 2)).gradient(x, x[::-1]),
    "ChopraCost": lambda x, y: nn.ChopraCost(2).gradient(y, y[::-1]),
    "TripletCost": lambda x, y: nn.TripletCost(mining="all").gradient(x, y),
    "accuracy": lambda x, y: metrics.accuracy(y, y[::-1]),
    "recall_at_k": lambda x, y: metrics.recall_at_k(x, y, gallery=(x, y[::-1])),
    "verification": lambda x, y: tuple(metrics.verification(y, y[::-1])),
    "check_net": lambda x, y: check_net(classifier(size(x)), x),
    "check_cost": lambda x, y: check_cost(nn.SquareCost(), x, x[::-1]),
}
ON_IMAGES = {
    "compute": lambda x, y: nn.CNN(size(x), 1, 2).compute(x),
    "augment": lambda x, y: moved(mixup=1, n_classes=2)(x, y),
    "center_crop": lambda x, y: center_crop(x, 1, "inception", (0, 1)),
    "train with augment": lambda x, y: trained(
        classifier(size(x)), COST, x, y, augment=moved(mixup=1), validation=(x, y)
    ),
}


@pytest.mark.parametrize("name", [*ON_ROWS, *ON_IMAGES])
@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(4, 9), st.integers(1, 18), st.integers(1, 5), st.integers(1, 3)),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(list(LAYOUTS)),
)
def test_any_dtype_and_layout_gives_the_result_of_a_fresh_copy(name, shape, dtype, layout):
    function, shape = (ON_ROWS[name], shape[:2]) if name in ON_ROWS else (ON_IMAGES[name], shape)
    plain = np.random.default_rng(shape).integers(2, size=shape), np.arange(shape[0]) % 2
    unusual = [LAYOUTS[layout](array.astype(dtype)) for array in plain]
    results = []
    for x, y in (unusual, [array.astype(np.float32) for array in plain]):
        nn.seed(0)
        results.append(function(x, y))
    np.testing.assert_equal(*results)
    for array, original in zip(unusual, plain, strict=True):
        np.testing.assert_array_equal(array, original)


X, Y = np.random.default_rng(0).random((8, 4)), np.arange(8) % 2
IMAGES = np.random.default_rng(0).integers(256, size=(8, 6, 6, 3), dtype=np.uint8)
IMAGE = {"insize": (6, 6, 3)}


def use_net(net):
    x = ones(net.insize())
    y, saved = net.forward(x)
    net.gradientupdate(net.backprop(saved, y)[0])
    net.compute(x), net.summary(), repr(net)


def ones(size):
    return [ones(member) for member in size] if isinstance(size, list) else np.ones((2, *size))


def use_rule(rule):
    use_net(nn.Dense(2, insize=2, optimizer=rule))


def use_plan(plan):
    nn.RBM(4, 2, plan).pretrain(X, progress=False)


def use_cost(cost):
    out = np.full((8, 2 if isinstance(cost, (type(COST), nn.TripletCost)) else 1), 0.5)
    cost.compute(out, Y), cost.gradient(out, Y), repr(cost)


def use_sampler(sampler):
    list(sampler(X, Y, 4, np.random.default_rng(0)))


def dense():
    return nn.Dense(4, insize=4)


def fitting():
    return {"net": classifier(4), "cost": COST, "x": X, "y": Y}


CALLS = [
    case(nn.Dense, use_net, units=2, insize=3, l2=0, optimizer=None, lr_scale=1),
    case(nn.Conv2D, use_net, filters=2, kernel_size=3, **IMAGE),
    case(nn.DepthwiseConv2D, use_net, kernel_size=3, **IMAGE),
    case(nn.SeparableConv2D, use_net, filters=2, kernel_size=3, padding="same", **IMAGE),
    case(nn.BatchNorm, use_net, **IMAGE),
    case(nn.MaxPool2D, use_net, size=2, **IMAGE),
    case(nn.AvgPool2D, use_net, size=2, padding="same", **IMAGE),
    case(nn.GlobalAvgPool2D, use_net, **IMAGE),
    case(nn.Dropout, use_net, rate=0.5, **IMAGE),
    case(nn.Softmax, use_net, **IMAGE),
    case(nn.Reshape, use_net, size=(2, 1), insize=2),
    case(nn.Patches, use_net, size=3, **IMAGE),
    case(nn.Concatenate, use_net, insize=[(2,), (1,)]),
    case(nn.Add, use_net, insize=[(2,), (2,)]),
    case(nn.JaccardDistance, use_net, insize=[(2,), (2,)]),
    case(nn.Perceptron, use_net, n_in=2, n_out=2),
    case(nn.CNN, use_net, filter_size=2, n_filters=2, **IMAGE),
    case(nn.RBM, use_net, n_visible=2, n_hidden=2),
    case(nn.MultiLayerNet, use_net, nets=[dense()]),
    case(nn.ParallelNet, use_net, nets=[dense()]),
    case(nn.SiameseNet, use_net, net=dense()),
    case(nn.Residual, use_net, body=dense()),
    case(
        nn.XceptionNet,
        use_net,
        input_shape=(6, 6, 3),
        n_classes=2,
        first_two_conv=(2, 2, True),
        maxpool_block=(2,),
        middle_flow_repeat=0,
        exit_flow=(2, 2),
    ),
    case(classifier(4).freeze_below, n=1),
    case(classifier(4).add, net=nn.ReLU()),
    case(dense().compute, x=X),
    case(dense().forward, x=X),
    case(dense().load_state, arrays={}),
    case(dense().gradientupdate, grads={}),
    case(nn.SGD, use_rule, lr=0.1),
    case(nn.Adam, use_rule),
    case(nn.Cosine, lambda schedule: schedule(3), lr=0.1, steps=5),
    case(nn.OneCycle, lambda schedule: schedule(3), lr=0.1, steps=5),
    case(nn.Steps, lambda schedule: schedule(3), lr=0.1, at=[1]),
    case(nn.EarlyStopping),
    case(nn.ContrastiveDivergence, use_plan, epochs=1),
    case(nn.RBM(4, 2, PLAN).pretrain, x=X, progress=False),
    case(nn.MultiLayerNet([nn.RBM(4, 2, PLAN)]).pretrain, x=X, progress=False, seed=0),
    case(nn.RBM(4, 2).sample, n=2, steps=2),
    case(nn.RBM(4, 2).decode, h=X[:, :2]),
    case(nn.RBM(4, 2).free_energy, x=X),
    case(nn.RBM(4, 2).log_partition, exact=False, chains=2, steps=2),
    case(nn.CrossEntropyCost, use_cost),
    case(nn.CategoricalCrossEntropyCost, use_cost),
    case(nn.ExpCost, use_cost, threshold=0.5),
    case(nn.ContrastiveCost, use_cost),
    case(nn.ChopraCost, use_cost, q=1),
    case(nn.TripletCost, use_cost),
    case(nn.SquareCost().compute, out=X, y=X),
    case(COST.compute, out=np.full((8, 2), 0.5), y=Y),
    case(nn.ContrastiveCost().compute, out=Y, y=Y),
    case(nn.TripletCost().compute, out=X, y=Y),
    case(sampling.ClassBatches, use_sampler, per_class=2),
    case(sampling.Mixed, use_sampler),
    case(nn.train, **fitting(), progress=False),
    case(nn.evaluate, **fitting()),
    case(nn.predict, net=dense(), x=X),
    case(metrics.accuracy, out=X, y=Y),
    case(metrics.recall_at_k, embeddings=X, labels=Y),
    case(metrics.verification, distances=X[:, 0], labels=Y),
    case(pairwise, a=X),
    case(paired, a=X, b=X),
    case(knn, queries=X, database=X, k=1),
    case(augment, images=IMAGES, labels=Y * 1.0, rotate=5),
    case(center_crop, images=IMAGES, size=2),
    case(check_net, net=dense()),
    case(check_cost, cost=nn.SquareCost(), out=X, y=X),
    case(nn.seed, n=0),
    case(nn.set_num_threads, n=1),
]


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # NumPy's, for 1e300
@pytest.mark.parametrize(("function", "use", "arguments"), CALLS)
def test_any_value_of_any_argument_works_or_gets_a_clear_error(
    function, use, arguments, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # some arguments are paths
    try_odd_values(function, use, arguments)


def test_sizes_and_options_may_be_arrays():
    pair = np.array([2, 1])
    layer = nn.Conv2D(2, pair, pair, pair, insize=np.array([4, 4, 1]))
    assert layer.outsize() == (4, 6, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dense().compute(np.ma.masked_greater(X, 0.9)), "x has masked values"),
        (lambda: nn.RBM(108, 2).pretrain(IMAGES / 255), r"x\.reshape\(len\(x\), -1\)"),
        (lambda: center_crop(IMAGES * 1.0, 2, "unit", (0, 1)), "float64 images hold 0 to 255"),
    ],
)
def test_input_that_would_be_misread_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
