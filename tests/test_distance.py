"""`fastnn.distance` against SciPy, and on a database past its limit."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from test_kernels_distance import every_metric, vectors

from fastnn.distance import knn, pairwise

SCIPY_NAMES = {"l1": "cityblock", "l2": "euclidean", "jaccard": "braycurtis"}


@every_metric
@pytest.mark.parametrize("kind", ["random", "clustered", "far"])
def test_agrees_with_scipy(metric, kind):
    a, b = np.split(vectors(kind, 2100, 75, metric), [100])
    want = cdist(a.astype(float), b.astype(float), SCIPY_NAMES.get(metric, metric))
    want = 2 * want / (1 + want) if metric == "jaccard" else want
    close = {"rtol": 1e-5, "atol": 1e-14}  # SciPy's cosine has the rounding of a float64 1
    np.testing.assert_allclose(pairwise(a, b, metric), want, **close)
    distances, indices = knn(a, b, 10, metric)
    np.testing.assert_allclose(distances, np.sort(want)[:, :10], **close)
    np.testing.assert_allclose(np.take_along_axis(want, indices, 1), distances, **close)


def test_too_many_rows_are_refused():
    with pytest.raises(ValueError, match="at most 4,294,967,296 rows"):
        knn([1], np.broadcast_to(np.float32(1), (2**32 + 1, 1)), 1)
