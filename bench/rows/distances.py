"""Tables of distances, nearest neighbours, and the triplet cost."""

from functools import partial

import numpy as np

import fastnn as nn
from bench.row import Row, Work
from fastnn.distance import knn, pairwise

LENGTH, MARGIN = 128, 0.2
SEARCH_PEERS = ("PyTorch", "scikit-learn", "FAISS")
SCIPY_NAMES = {"l2": "euclidean", "l1": "cityblock", "cosine": "cosine", "jaccard": "braycurtis"}


def vectors(rows, columns, metric="l2", length=LENGTH):
    x = np.random.default_rng(0).standard_normal((rows + columns, length), np.float32)
    return np.split(np.abs(x) if metric == "jaccard" else x, [rows])


def work(run):
    result = np.asarray(run())
    return Work(run, result.ravel()[:: max(result.size // 997, 1)])


def table_fastnn(a, b, metric):
    return partial(pairwise, a, b, metric)


def table_torch(a, b, metric):
    import torch

    a, b = torch.from_numpy(a), torch.from_numpy(b)
    if metric == "cosine":
        unit, one = torch.nn.functional.normalize, torch.ones(())
        return lambda: torch.addmm(one, unit(a), unit(b).T, alpha=-1)
    return partial(torch.cdist, a, b, 1 if metric == "l1" else 2)


def table_numpy(a, b, metric):
    """Its OpenBLAS beats PyTorch's MKL on some processors."""

    def cosine():
        left, right = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        table = left @ right.T
        return np.subtract(1, table, out=table)

    def l2():
        table = (-2 * a) @ b.T
        table += np.einsum("ij,ij->i", a, a)[:, None]
        table += np.einsum("ij,ij->i", b, b)
        return np.sqrt(table, out=table)

    return cosine if metric == "cosine" else l2


def table_faiss(a, b, metric):
    import faiss

    if metric == "l1":
        return partial(faiss.pairwise_distances, a, b, faiss.METRIC_L1)

    def run():
        table = faiss.pairwise_distances(a, b, faiss.METRIC_Jaccard)  # a similarity
        return np.subtract(1, table, out=table)

    return run


def table_sklearn(a, b, metric):
    from sklearn.metrics import pairwise_distances

    return partial(pairwise_distances, a, b, metric)


def table_scipy(a, b, metric):
    from scipy.spatial.distance import cdist

    def run():
        table = cdist(a, b, SCIPY_NAMES[metric])
        return 2 * table / (1 + table) if metric == "jaccard" else table

    return run


def search_fastnn(queries, database, k):
    return lambda: knn(queries, database, k)[0]


def search_torch(queries, database, k):
    """With the database's norms known beforehand, as an index would have them."""
    import torch

    queries, database = torch.from_numpy(queries), torch.from_numpy(database)
    norms = database.square().sum(1)

    def nearest(chunk):
        gaps = torch.addmm(norms, chunk, database.T, alpha=-2).topk(k, largest=False).values
        return (gaps + chunk.square().sum(1, keepdim=True)).sqrt()

    return lambda: torch.cat([nearest(chunk) for chunk in queries.split(256)])


def search_faiss(queries, database, k):
    import faiss

    index = faiss.IndexFlatL2(database.shape[1])
    index.add(database)
    return lambda: np.sqrt(index.search(queries, k)[0])


def search_sklearn(queries, database, k):
    from sklearn.neighbors import NearestNeighbors

    index = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(database)
    return lambda: index.kneighbors(queries)[0]


def embeddings(samples):
    x = nn.L2Normalize(insize=LENGTH).compute(vectors(samples, 0)[0])
    return x, np.arange(samples) // 4


def triplets_fastnn(samples):
    (x, y), cost = embeddings(samples), nn.TripletCost(MARGIN)
    return work(lambda: (cost.compute(x, y), cost.gradient(x, y))[1])


def triplets_pml(samples):
    import torch
    from pytorch_metric_learning import distances, losses, miners

    x, y = map(torch.from_numpy, embeddings(samples))
    l2 = distances.LpDistance(normalize_embeddings=False)
    miner = miners.TripletMarginMiner(MARGIN, "semihard", distance=l2)
    loss = losses.TripletMarginLoss(MARGIN, distance=l2)
    x.requires_grad_()
    return work(lambda: torch.autograd.grad(loss(x, y, miner(x, y)), x)[0])


def table_row(name, title, metric, peers, must=None, goal=None, shape=(2000, 10_000, LENGTH)):
    rows, columns, length = shape

    def side(library):
        return lambda: work(TABLES[library](*vectors(rows, columns, metric, length), metric))

    libraries = {library: side(library) for library in ("fastnn", *peers)}
    title = f"Pairwise {title}, {rows:,} x {columns:,} x {length}"
    return Row(name, title, libraries, must, goal, flops=2 * rows * columns * length)


def search_row(name, title, queries, peers=SEARCH_PEERS, k=10, shape=(50_000, LENGTH), **targets):
    rows, length = shape

    def side(library):
        return lambda: work(SEARCHES[library](*vectors(queries, rows, length=length), k))

    libraries = {library: side(library) for library in ("fastnn", *peers)}
    return Row(name, f"{k} nearest of {rows:,} x {length}, {title}", libraries, **targets)


TABLES = {
    "fastnn": table_fastnn,
    "PyTorch": table_torch,
    "NumPy": table_numpy,
    "FAISS": table_faiss,
    "scikit-learn": table_sklearn,
    "SciPy": table_scipy,
}
SEARCHES = {
    "fastnn": search_fastnn,
    "PyTorch": search_torch,
    "scikit-learn": search_sklearn,
    "FAISS": search_faiss,
}
ROWS = [
    table_row("D1", "L2", "l2", ("PyTorch", "NumPy", "scikit-learn", "SciPy"), 1.3, 1.6),
    table_row("D2", "L1", "l1", ("FAISS", "PyTorch", "SciPy"), 2.5, 4),
    table_row("D3", "cosine", "cosine", ("PyTorch", "NumPy", "scikit-learn"), 1.15, 1.4),
    search_row("D4", "2,000 queries", 2000, must=2.3, goal=3.2, flops=2 * 2000 * 50_000 * LENGTH),
    table_row("D5", "Jaccard", "jaccard", ("FAISS", "SciPy")),
    search_row("D6", "one query", 1, bytes=4 * 50_000 * LENGTH),
    Row(
        "D7",
        f"Semi-hard triplet cost and gradient, 256 x {LENGTH}",
        {
            "fastnn": partial(triplets_fastnn, 256),
            "pytorch-metric-learning": partial(triplets_pml, 256),
        },
        tolerance=0.01,  # a triplet at the edge of the band may fall on either side
    ),
    table_row("D8", "L2", "l2", ("PyTorch", "NumPy"), shape=(1237, 4099, 75)),
    search_row(
        "D9",
        "613 queries",
        613,
        ("PyTorch", "FAISS"),
        23,
        (20_011, 45),
        flops=2 * 613 * 20_011 * 45,
    ),
    table_row("D10", "L2", "l2", ("PyTorch", "NumPy", "SciPy"), shape=(1501, 2003, 3)),
    search_row("D11", "1,001 queries", 1001, ("PyTorch", "FAISS"), 5, (5003, 3)),
]
