"""`fastnn.distance` against the definitions in float64."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnn as nn
from fastnn import distance
from fastnn.distance import knn, paired, pairwise

METRICS = ["l1", "l2", "sqeuclidean", "cosine", "jaccard"]
KINDS = ["random", "clustered", "far", "whole", "tiny", "huge"]
every_metric = pytest.mark.parametrize("metric", METRICS)


def reference(a, b, metric):
    a, b = a.astype(float)[:, None], b.astype(float)
    if metric == "cosine":  # in a form that does not cancel
        a, b = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (a, b))
        return np.square(a - b).sum(-1) / 2
    if metric in ("l1", "jaccard"):
        return np.abs(a - b).sum(-1) / (1 if metric == "l1" else np.maximum(a, b).sum(-1))
    return np.square(a - b).sum(-1) ** (0.5 if metric == "l2" else 1)


def vectors(kind, rows, length, metric="l2", seed=0):
    rng = np.random.default_rng([seed, rows, length])
    x = rng.standard_normal((rows, length))
    if kind == "clustered":
        x = x * 0.01 + 100 * rng.standard_normal((3, length))[rng.integers(3, size=rows)]
    elif kind == "whole":
        x = rng.integers(1, 4, x.shape)
    x = x * {"tiny": 1e-15, "huge": 1e15}.get(kind, 1) + 1e4 * (kind == "far")
    return np.float32(np.abs(x) if metric == "jaccard" else x)


def assert_close(got, want, metric):
    """Entry by entry, however small the entry. A cosine is good to float64's rounding of 1."""
    floor = 1e-13 if metric == "cosine" else np.finfo(np.float32).tiny  # subnormals count as 0
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=floor)


problems = given(
    st.sampled_from(METRICS),
    st.sampled_from(KINDS),
    st.sampled_from([1, 2, 4, 5, 7, 12, 25, 50]),
    st.sampled_from([1, 5, 16, 63, 65, 200, 530]),
    st.sampled_from([1, 2, 3, 8, 9, 15, 16, 17, 64, 130, 300]),
)


@problems
def test_pairwise(metric, kind, rows, columns, length):
    a, b = np.split(vectors(kind, rows + columns, length, metric), [rows])
    assert_close(pairwise(a, b, metric), reference(a, b, metric), metric)
    own = pairwise(a, metric=metric)
    assert not own.diagonal().any() and (own == own.T).all()


@problems
def test_knn_is_a_stable_sort_of_paired(metric, kind, rows, columns, length):
    a, b = np.split(vectors(kind, rows + columns, length, metric), [rows])
    table = paired(np.repeat(a, columns, 0), np.tile(b, (rows, 1)), metric).reshape(rows, columns)
    assert_close(table, reference(a, b, metric), metric)
    for k in {1, min(7, columns), columns}:
        distances, indices = knn(a, b, k, metric)
        np.testing.assert_array_equal(indices, np.argsort(table, kind="stable")[:, :k])
        np.testing.assert_array_equal(distances, np.sort(table)[:, :k])


def tight_clusters(rows, length, spread, scale=1):
    """Two, whose gaps are summed by differences. The first 150 rows are mixed, the rest sorted."""
    rng = np.random.default_rng([rows, length])
    cluster = rng.integers(2, size=rows)
    cluster[150:].sort()
    x = rng.standard_normal((2, length))[cluster] + spread * rng.standard_normal((rows, length))
    return np.float32(np.abs(x) * scale)


@every_metric
@pytest.mark.parametrize(
    ("length", "spread", "scale"),
    [(3, 1e-3, 1), (37, 0.05, 1), (37, 1e-4, 1e15), (20, 1e-7, 1), (20, 0, 1), (300, 1e-5, 1e-16)],
)
def test_tight_clusters(metric, length, spread, scale):
    x = tight_clusters(150 + 200_000 // (length + 17), length, spread, scale)
    x[-3:] = x[:3]
    a, b = np.split(x, [150])
    table, (distances, indices) = pairwise(a, b, metric), knn(a, b, 5, metric)
    assert_close(table[:20], reference(a[:20], b, metric), metric)
    assert not table[:3, -3:].diagonal().any()
    own = pairwise(x[:1100], metric=metric)
    assert not own.diagonal().any() and (own == own.T).all()
    for query, nearest, rows in zip(a[:40], distances, indices, strict=False):
        every = paired(np.broadcast_to(query, b.shape), b, metric)
        np.testing.assert_array_equal(rows, np.argsort(every, kind="stable")[:5])
        np.testing.assert_array_equal(nearest, every[rows])
    for threads in (1, 7):
        nn.set_num_threads(threads)
        np.testing.assert_array_equal(pairwise(a, b, metric), table)
        np.testing.assert_equal(knn(a, b, 5, metric), (distances, indices))


@pytest.mark.large
@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine"])
@pytest.mark.parametrize("length", [128, 300, 760])
def test_loose_clusters_whose_products_partly_cancel(metric, length):
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((60, length))[rng.integers(60, size=500)]
    x = (centres + 0.27 * rng.standard_normal(centres.shape)).astype(np.float32)
    a, b = np.split(x, [100])
    np.testing.assert_allclose(pairwise(a, b, metric), reference(a, b, metric), rtol=1e-5)


@every_metric
def test_odd_rows_among_tight_clusters(metric):
    a, b = np.split(tight_clusters(2150, 20, 1e-4), [150])
    a[1] = b[1] = 0
    a[2], b[2] = a[2] * 1e-25, b[2] * 1e-25
    want = [paired(np.broadcast_to(row, b.shape), b, metric) for row in a[:4]]
    assert_close(pairwise(a, b, metric)[:4], want, metric)
    np.testing.assert_array_equal(knn(a, b, 2, metric)[0][:4], np.sort(want)[:, :2])
    for row in (0, 650):  # the first is in every sample
        bad = b.copy()
        bad[row, 3] = np.nan
        assert (np.isnan(pairwise(a, bad, metric)) == (np.arange(2000) == row)).all()
        with pytest.raises(ValueError, match=f"database must be finite.*row {row} holds nan"):
            knn(a, bad, 2, metric)


@every_metric
@pytest.mark.parametrize("length", [1, 2, 8, 16, 17])
@pytest.mark.parametrize("k", [1, 5, 64, 65])
def test_mixed_scales_zeros_and_copies(metric, length, k):
    rng = np.random.default_rng([length, k])
    x = rng.integers(-2, 3, (4200, length)) + rng.choice([0, 1e-6, 1], (4200, 1)) * rng.random(
        length
    )
    x *= rng.choice([1, 1, 1, 0, 1e-25, 1e-17, 1e-9, 1e17], (4200, 1))
    a, b = np.split(np.float32(np.abs(x) if metric == "jaccard" else x), [37])
    table = np.stack([paired(np.broadcast_to(row, b.shape), b, metric) for row in a])
    with np.errstate(invalid="ignore"):  # the reference has no answer for some zero vectors
        want = reference(a, b, metric)
    assert_close(pairwise(a, b, metric), np.where(np.isnan(want), table, want), metric)
    distances, indices = knn(a, b, k, metric)
    np.testing.assert_array_equal(indices, np.argsort(table, kind="stable")[:, :k])
    np.testing.assert_array_equal(distances, np.sort(table)[:, :k])


@every_metric
@pytest.mark.parametrize(("rows", "length"), [(9, 1100), (40, 1100), (9, 70_000)])
def test_long_vectors(metric, rows, length):
    a, b = np.split(np.abs(vectors("random", 2 * rows, length)), 2)
    want = reference(a, b, metric)
    assert_close(pairwise(a, b, metric), want, metric)
    assert_close(knn(a, b, 2, metric)[0], np.sort(want)[:, :2], metric)


@every_metric
@pytest.mark.parametrize(("rows", "columns"), [(3001, 5), (3001, 13), (301, 299)])
@pytest.mark.parametrize("length", [2, 33])
@pytest.mark.parametrize("kind", ["random", "clustered"])
def test_narrow_tables_and_short_vectors(metric, rows, columns, length, kind):
    a, b = np.split(vectors(kind, rows + columns, length, metric), [rows])
    want = reference(a, b, metric)
    assert_close(pairwise(a, b, metric), want, metric)
    assert_close(knn(a, b, 2, metric)[0], np.sort(want)[:, :2], metric)


@every_metric
@pytest.mark.parametrize(("rows", "columns"), [(1, 1500), (9, 1500), (300, 2500), (100, 5)])
@pytest.mark.parametrize("length", [3, 20])
def test_threads_change_no_bit(metric, rows, columns, length):
    a, b = np.split(vectors("clustered", rows + columns, length, metric), [rows])
    results = []
    for threads in (1, 2, 3, 7):
        nn.set_num_threads(threads)
        results.append([pairwise(a, b, metric), *knn(a, b, 5, metric)])
        np.testing.assert_equal(results[-1], results[0])


@every_metric
@pytest.mark.parametrize("length", [4, 17])
def test_parts_layouts_and_memmaps_change_nothing(metric, length, monkeypatch, tmp_path):
    a, b = np.split(vectors("whole", 400, length), [40])
    want = [pairwise(a, b, metric), *knn(a, b, 30, metric), paired(a, b[:40], metric)]
    np.save(tmp_path / "b.npy", np.asfortranarray(b, np.uint8))
    a, b = a[::-1].astype(">f8")[::-1], np.load(tmp_path / "b.npy", mmap_mode="r")
    monkeypatch.setattr(distance, "PART_FLOATS", 200)
    assert_close(pairwise(a, b, metric), want[0], metric)
    np.testing.assert_equal([*knn(a, b, 30, metric), paired(a, b[:40], metric)], want[1:])


def test_knn_holds_no_table():
    a, b = np.split(vectors("random", 21_000, 2), [1000])
    nn.release_memory()
    tracemalloc.start()
    knn(a, b, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(a) * len(b) * 4 / 20 + nn.get_num_threads() * 2**20


@pytest.mark.parametrize("copies", [1, 2000])
def test_far_from_the_origin(copies):
    database, queries = [[10000], [10001], [10003]], [[10001]] * copies
    assert pairwise(queries, database).tolist() == [[1, 0, 2]] * copies
    assert knn(queries, database, 3)[1].tolist() == [[1, 0, 2]] * copies


def test_single_vectors_ties_and_empty_sets():
    database = [[1], [1], [1], [5]]
    assert knn([1], database, 2)[1].tolist() == [0, 1]
    assert pairwise([2], database).tolist() == pairwise(database, [2]).tolist() == [1, 1, 1, 3]
    assert pairwise([0, 0], [3, 4]) == paired([0, 0], [3, 4]) == 5
    none = np.empty((0, 1))
    assert pairwise(none, database).shape == (0, 4) and pairwise(database, none).shape == (4, 0)
    assert knn(none, database, 2)[1].shape == (0, 2) and paired(none, none).shape == (0,)


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1, 1e20, 1e37])
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("length", [3, 33])
def test_any_scale(scale, rows, length):
    x = vectors("random", 20, length) * np.float32(scale)
    assert not pairwise(x[:rows], x, "cosine").diagonal().any()
    assert (pairwise(x[:rows], -x, "cosine").diagonal() <= 2).all()
    for metric in ("cosine", "l2"):
        want = reference(x[:rows], x, metric)
        assert_close(pairwise(x[:rows], x, metric), want, metric)
        assert_close(knn(x[:rows], x, 3, metric)[0], np.sort(want)[:, :3], metric)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("length", [2, 20])
def test_jaccard_of_rows_whose_differences_underflow(rows, length):
    x = np.float32(1e-33 * (1 + 2e-6 * vectors("random", rows + 300, length).astype(float)))
    a, b = np.split(x, [rows])
    want = reference(a, b, "jaccard")
    assert_close(pairwise(a, b, "jaccard"), want, "jaccard")
    assert_close(knn(a, b, 3, "jaccard")[0], np.sort(want)[:, :3], "jaccard")


@pytest.mark.parametrize("metric", ["cosine", "jaccard"])
@pytest.mark.parametrize("rows", [2, 40])
def test_a_zero_vector_is_near_only_another(metric, rows):
    x = np.abs(vectors("random", rows, 5))
    x[::2] = 0
    want = np.tile(np.arange(rows) % 2, (rows // 2, 1))
    np.testing.assert_allclose(pairwise(x, metric=metric)[::2], want, rtol=1e-6)
    np.testing.assert_array_equal(knn(x[::2], x, rows, metric)[0], np.sort(want))


@every_metric
@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("length", [6, 20])
def test_what_is_not_finite_shows(metric, rows, value, length):
    a, b = np.split(np.abs(vectors("random", rows + 700, length)), [rows])
    b[650, 3] = value
    assert (np.isfinite(pairwise(a, b, metric)) == (np.arange(700) != 650)).all()
    with pytest.raises(ValueError, match=f"database must be finite.*row 650 holds {value}"):
        knn(a, b, 1, metric)
    with pytest.raises(ValueError, match=r"queries must be finite.*row 650"):
        knn(b, a, 1, metric)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: knn([1], [[1]] * 4, 5), "at most the database's 4 rows"),
        (lambda: knn([1], [[1]], 0), "at least 1"),
        (lambda: knn([1], [1], 1), "database must have shape"),
        (lambda: knn([1e30], [[-1e30]], 1, "sqeuclidean"), "too large"),
        (lambda: pairwise([1, 2], [1, 2, 3]), "one length; got 2 and 3"),
        (lambda: pairwise(np.ones((2, 2, 2))), "reshape"),
        (lambda: pairwise([1], metric="euclid"), "'l2'"),
        (lambda: paired(np.ones((2, 3)), np.ones((1, 3))), "one shape"),
        (lambda: paired([1], [-1], "jaccard"), "b holds -1"),
        (lambda: pairwise(np.ones((9, 2)), [[1, 1]] * 50 + [[1, -3]], "jaccard"), "b holds -3"),
        (lambda: knn([1, 1], [[1, 1]] * 50 + [[1, -3]], 1, "jaccard"), "database holds -3"),
        (lambda: knn([[1, -2]] * 9, [[1, 1]] * 50, 1, "jaccard"), "queries holds -2"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
