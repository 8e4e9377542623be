"""Training beside PyTorch, from the same weights."""

import numpy as np
import pytest
import torch
from processes import python
from reference import assert_close, random, randomize

import fastnn as nn
from bench.models import small_xception
from bench.peers.pytorch import to_array, to_tensor, to_torch


def error_of_one_step(seed):
    """The largest difference between the two steps, as a share of that array's own step."""
    net, x, labels = randomize(small_xception()), random(2, 32, 32, 3, seed=seed), np.array([3, 9])
    start, peer = to_torch(net).state_dict(), to_torch(net).double()
    logits = peer(to_tensor(x).double())
    assert_close(net.forward(x)[0], to_array(logits.softmax(1)))
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))
    loss.backward()
    torch.optim.SGD(peer.parameters(), 10, momentum=0.9).step()

    cost, rule = nn.CategoricalCrossEntropyCost(), nn.SGD(10, momentum=0.9)
    history = nn.train(net, cost, x, labels, optimizer=rule, progress=False)
    assert history["loss"] == pytest.approx([loss.item()], rel=1e-5)
    ours, theirs = to_torch(net).state_dict(), peer.state_dict()
    # PyTorch's running variance is the unbiased one, so only the means can be compared.
    return max(
        float((ours[name] - array).abs().max() / (array - start[name]).abs().max().clamp(min=0.01))
        for name, array in theirs.items()
        if name.endswith(("weight", "bias", "running_mean"))
    )


def test_one_step_of_the_small_xception():
    # On some inputs float32 decides a ReLU or a pooling tie the other way, which moves a gradient
    # by far more than rounding does. A wrong formula would show on every input.
    assert np.median([error_of_one_step(seed) for seed in range(9)]) < 1e-4


@pytest.mark.parametrize(
    ("rule", "peer_rule", "options"),
    [
        (nn.SGD(0.1, 0.9, True, l2=0.1), torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (nn.Adam(0.1, weight_decay=0.1), torch.optim.AdamW, {}),
    ],
)
def test_optimizers(rule, peer_rule, options):
    layer = nn.Dense(5, bias=False, insize=4, optimizer=rule)
    weight = torch.tensor(layer.state()["weight"])
    optimizer = peer_rule([weight], lr=0.1, weight_decay=0.1, **options)
    for step in range(10):
        weight.grad = torch.tensor(random(4, 5, seed=step))
        optimizer.step()
        layer.gradientupdate({"weight": random(4, 5, seed=step)})
    assert_close(layer.state()["weight"], weight.numpy())


@pytest.mark.parametrize(
    "order", ["fastnn, torch, sklearn.cluster", "torch, sklearn.cluster, fastnn"]
)
def test_the_order_of_imports_does_not_matter(order):
    code = f"""
import {order}, numpy as np
layer, x = fastnn.Dense(300, insize=300), np.random.default_rng(0).random((500, 300), np.float32)
for _ in range(2):
    y = layer.compute(x)
    assert np.allclose(y, torch.tensor(x) @ torch.tensor(layer.state()["weight"]), atol=1e-4)
    sklearn.cluster.KMeans(3, n_init=1).fit(y)
"""
    python("-c", code)
