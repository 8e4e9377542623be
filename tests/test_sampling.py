"""The batch functions that draw by class."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastnn.sampling import BalancedPairs, ClassBatches, Mixed

labellings = st.lists(st.integers(-3, 9), min_size=3, max_size=80).map(np.array)
usable = labellings.filter(lambda y: 1 < len(set(y)) < len(y))


def epoch(sampler, y, batch_size, seed=0):
    """Batches in which each sample is its own index."""
    return list(sampler(np.arange(len(y)), y, batch_size, np.random.default_rng(seed)))


@given(usable, st.integers(1, 20))
def test_pairs_are_balanced_and_rightly_labelled(y, batch_size):
    batches = epoch(BalancedPairs(), y, batch_size)
    assert sum(len(labels) for _, labels in batches) == len(y)
    for (a, b), labels in batches:
        np.testing.assert_array_equal(labels, y[a] != y[b])
        assert (a != b).all() and abs(2 * labels.sum() - len(labels)) <= 1


def test_each_sample_leads_a_pair_and_meets_every_partner_evenly():
    y, met = np.array([0, 1, 2, 0, 1, 0, 2, 0]), np.zeros((8, 8))
    for seed in range(1500):
        [((a, b), _)] = epoch(BalancedPairs(), y, 8, seed)
        assert sorted(a) == list(range(8))
        met[a, b] += 1
    alike, different = (y[:, None] == y) & ~np.eye(8, dtype=bool), y[:, None] != y
    expected = sum(750 * kind / kind.sum(1, keepdims=True) for kind in (alike, different))
    assert (np.abs(met - expected) <= 4 * np.sqrt(expected)).all()


@given(usable, st.integers(2, 5), st.integers(2, 6))
def test_class_batches_hold_p_classes_of_k(y, per_class, classes):
    batches = epoch(ClassBatches(per_class), y, classes * per_class)
    assert len(batches) == -(-len(y) // (classes * per_class))
    for rows, labels in batches:
        np.testing.assert_array_equal(labels, y[rows])
        assert len(set(labels)) == min(classes, len(set(y)))
        for run in rows.reshape(classes, per_class):
            assert len(set(y[run])) == 1
            assert len(set(run)) == min(per_class, np.sum(y == y[run[0]]))
    uses = np.bincount(np.concatenate([rows for rows, _ in batches]), minlength=len(y))
    assert all(np.ptp(uses[y == label]) <= 1 for label in set(y))


@given(labellings, st.integers(1, 20))
def test_mixed_takes_every_sample_once(y, batch_size):
    rows = np.concatenate([rows for rows, _ in epoch(Mixed(), y, batch_size)])
    assert sorted(rows) == list(range(len(y)))


@pytest.mark.parametrize("y", [np.arange(2000) // 200, np.arange(2000) % 1000])
def test_mixed_batches_hold_triplets_however_the_set_is_sorted(y):
    assert all(1 < len(set(labels)) < len(labels) for _, labels in epoch(Mixed(), y, 40))


@pytest.mark.parametrize("sampler", [BalancedPairs(), ClassBatches(2)])
@pytest.mark.parametrize("y", [[0, 0, 0, 0], [0, 1, 2, 3]])
def test_labels_that_allow_no_comparison_are_refused(sampler, y):
    with pytest.raises(ValueError, match="needs two classes"):
        epoch(sampler, np.array(y), 4)


@pytest.mark.parametrize("batch_size", [4, 10])
def test_a_batch_is_whole_classes(batch_size):
    with pytest.raises(ValueError, match="multiple of per_class"):
        epoch(ClassBatches(4), np.arange(20) % 4, batch_size)
