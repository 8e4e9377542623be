"""The triplet cost against pytorch-metric-learning, and a search too long for the quick tests."""

import numpy as np
import pytest
import torch
from pytorch_metric_learning import distances, losses, miners

import fastnn as nn
from fastnn.distance import knn


@pytest.mark.parametrize("mining", ["semi-hard", "hard", "all"])
@pytest.mark.parametrize(("samples", "size", "classes"), [(32, 8, 4), (61, 33, 25), (128, 64, 32)])
def test_triplet_cost(mining, samples, size, classes):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=samples)
    x = np.float32(rng.standard_normal((samples, size)) + rng.standard_normal((classes, size))[y])
    l2 = distances.LpDistance(normalize_embeddings=False)
    miner = {
        "semi-hard": miners.TripletMarginMiner(0.5, "semihard", distance=l2),
        "hard": miners.BatchHardMiner(distance=l2),
        "all": lambda *_: None,
    }[mining]
    out, labels = torch.tensor(x, dtype=torch.float64, requires_grad=True), torch.tensor(y)
    loss = losses.TripletMarginLoss(0.5, distance=l2)(out, labels, miner(out, labels))
    loss.backward()
    cost = nn.TripletCost(0.5, mining)
    assert cost.compute(x, y) == pytest.approx(loss.item(), rel=1e-5) != 0
    np.testing.assert_allclose(
        cost.gradient(x, y), out.grad, atol=1e-5 * out.grad.abs().max().item()
    )


def test_more_than_two_billion_elements():
    row = np.arange(2**21 + 1024, dtype=np.float32)  # row i of the database starts at i
    database = np.lib.stride_tricks.sliding_window_view(row, 1024)
    assert database.size > 2**31
    assert knn(database[-1], database, 2, "l1")[1].tolist() == [2**21, 2**21 - 1]
