"""Neighbours, density clusters and embeddings, against FlashLib on a GPU, and faiss, scikit-learn and umap-learn without."""

import dataclasses
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import peers
import pyarrow as pa
import pyarrow.parquet as pq
from data import CLUSTERED_COLUMNS, CLUSTERS
from ours import Warpframe, quoted
from report import Report
from sklearn import cluster, manifold, metrics, neighbors

QUERIES = 10_000
NEAREST = 10
# Trustworthiness is judged within so many rows, since it takes a matrix of all their pairs.
JUDGED = 5000
TRUST_TOLERANCE = 0.005
LEAST_AGREEMENT = 0.99
# scikit-learn's HDBSCAN takes quadratic time.
MOST_HDBSCAN_ROWS = 100_000


def blobs(rows: int, width: int, seed: int, spread: float) -> tuple[np.ndarray, np.ndarray]:
    """Float32 rows of unit noise, whose first columns are around one of 16 centres, and which one that is."""
    shifted, rng = min(width, CLUSTERED_COLUMNS), np.random.default_rng(seed)
    centres = np.random.default_rng(0).normal(0, spread, (CLUSTERS, shifted)).astype(np.float32)
    membership, points = rng.integers(0, CLUSTERS, rows), rng.standard_normal((rows, width), dtype=np.float32)
    points[:, :shifted] += centres[membership]
    return points, membership


def recall(found: np.ndarray, exact: np.ndarray) -> float:
    return float((found[:, :, None] == exact[:, None, :]).any(axis=2).mean())


@dataclasses.dataclass
class Neighbours:
    ours: Warpframe
    folder: Path
    report: Report
    device: str
    only: str

    def our_result(
        self, tables: dict[str, np.ndarray], query: str, before: Sequence[str] = ()
    ) -> tuple[float, np.ndarray]:
        """The milliseconds from cached tables to a cached result, and that result."""
        runs = dataclasses.replace(self.ours, runs=5 if self.device == "gpu" else 1, warm_up_runs=1)
        with tempfile.TemporaryDirectory() as folder:
            caching, result = [], Path(folder) / "result.parquet"
            for name, points in tables.items():
                columns = {"id": np.arange(len(points))} | {f"x{j}": np.array(own) for j, own in enumerate(points.T)}
                pq.write_table(pa.table(columns), Path(folder) / f"{name}.parquet", use_dictionary=False)
                caching.append(f"CACHE TABLE {name} AS FROM {quoted(Path(folder) / f'{name}.parquet')}")
            after = ["SET datafusion.execution.target_partitions = 1", f"COPY result TO {quoted(result)}"]
            ms, _ = runs.timed(self.device, [*caching, *before], [f"CACHE TABLE result AS {query}"], after)
            return ms, np.column_stack([column.to_numpy() for column in pq.read_table(result).columns])

    def flashlib(self, function: str, *arguments: Any, **options: Any) -> tuple[float, Any]:
        import flashlib
        import torch

        given = [torch.from_numpy(own).cuda() if isinstance(own, np.ndarray) else own for own in arguments]
        ms, found = peers.median_ms(lambda: getattr(flashlib, function)(*given, **options), 3, torch.cuda.synchronize)
        return ms, torch.as_tensor(found[-1] if isinstance(found, tuple) else found).cpu().numpy()

    def peer(
        self, on_gpu: Callable[[], tuple[float, Any]], name: str, on_cpu: Callable[[], Any]
    ) -> tuple[tuple[str, float], Any]:
        if self.device == "gpu":
            ms, found = on_gpu()
            return ("FlashLib", ms), found
        started = time.perf_counter()
        found = on_cpu()
        return (name, 1e3 * (time.perf_counter() - started)), found

    def label(self, job: str, points: np.ndarray) -> str:
        return f"{job}, {self.device}, {len(points):,} x {points.shape[1]}"

    def target(self, on_gpu: float) -> float:
        return on_gpu if self.device == "gpu" else 2

    def search(self, rows: int, width: int) -> None:
        points, queries = blobs(rows, width, 1, 3)[0], blobs(QUERIES, width, 2, 3)[0]
        tree = neighbors.NearestNeighbors(n_neighbors=NEAREST, n_jobs=-1).fit(points.astype(np.float64))
        exact = tree.kneighbors(queries[:500].astype(np.float64))[1]

        def by_faiss() -> np.ndarray:
            import faiss

            return np.asarray(faiss.knn(queries, points, NEAREST)[1])

        on_cpu = ("faiss", by_faiss) if width > 15 else ("scikit-learn", lambda: tree.kneighbors(queries)[1])
        peer, theirs = self.peer(lambda: self.flashlib("flash_knn_dispatch", queries, points, NEAREST), *on_cpu)
        query = f"SELECT neighbor_id, distance FROM NEIGHBORS(m, q, n_neighbors => {NEAREST})"
        for algorithm, target, least in (("brute", 1, 0.9999), ("ivf", None, 0.9)):
            train = f"TRAIN nearest_neighbors(algorithm => '{algorithm}') INTO m FROM t"
            ms, found = self.our_result({"t": points, "q": queries}, query, [train])
            own = recall(found[:, 0].reshape(-1, NEAREST)[:500], exact)
            quality = f"recall {own:.4f}; {peer[0]} {recall(theirs[:500], exact):.4f}"
            job = f"{NEAREST} nearest for {QUERIES:,} queries, {'exact' if target else 'ivf'}"
            self.report.compare(self.label(job, points), ms, peer, target, quality, own >= least)

    def embedding(self, function: str, points: np.ndarray, peer: tuple[str, float], theirs: Any, target: float) -> None:
        ms, found = self.our_result({"t": points}, f"SELECT {function}1, {function}2 FROM {function}(t)")
        own, other = (manifold.trustworthiness(points[:JUDGED], both[:JUDGED]) for both in (found, theirs))
        quality = f"trustworthiness {own:.4f}; {peer[0]} {other:.4f}"
        self.report.compare(self.label(function, points), ms, peer, target, quality, own >= other - TRUST_TOLERANCE)

    def umap(self, rows: int, width: int) -> None:
        points = blobs(rows, width, 1, 6)[0]
        model = None
        if self.device == "cpu":
            import umap

            # Its first fit of over 4,096 rows compiles its code.
            model = umap.UMAP().fit(points[:5000])
        peer, theirs = self.peer(
            lambda: self.flashlib("flash_umap", points), "umap-learn", lambda: model and model.fit_transform(points)
        )
        self.embedding("umap", points, peer, theirs, self.target(1.5))

    def tsne(self, rows: int, width: int) -> None:
        points, model = blobs(rows, width, 1, 6)[0], manifold.TSNE(n_jobs=-1)
        peer, theirs = self.peer(
            lambda: self.flashlib("flash_tsne", points), "scikit-learn", lambda: model.fit_transform(points)
        )
        self.embedding("tsne", points, peer, theirs, self.target(1))

    def labels_of(self, model: Any, points: np.ndarray) -> np.ndarray:
        """They take long, so they are kept with the data."""
        path = self.folder / f"{type(model).__name__}-{len(points)}x{points.shape[1]}.npz"
        if not path.exists():
            np.savez_compressed(path, labels=model.fit_predict(points))
        return np.asarray(np.load(path)["labels"])

    def clustering(
        self, call: str, shape: tuple[int, int], on_gpu: tuple[Any, ...], model: Any, is_checked: bool, target: float
    ) -> None:
        """The reference is scikit-learn's answer, or where that is not waited for, the centres that the rows came from."""
        points, truth = blobs(*shape, 1, 6)
        peer, theirs = self.peer(
            lambda: self.flashlib(on_gpu[0], points, *on_gpu[1:]), "scikit-learn", lambda: model.fit_predict(points)
        )
        reference = theirs if self.device == "cpu" else self.labels_of(model, points) if is_checked else truth
        ms, found = self.our_result({"t": points}, f"SELECT prediction FROM {call}")
        own, other = (metrics.adjusted_rand_score(reference, labels) for labels in (found[:, 0], theirs))
        quality = f"ARI {own:.4f} against {'the centres' if reference is truth else 'scikit-learn'}"
        quality += f"; FlashLib {other:.4f}" if self.device == "gpu" else ""
        agrees = own >= (min(other, LEAST_AGREEMENT) if reference is truth else LEAST_AGREEMENT)
        self.report.compare(self.label(call.split("(")[0], points), ms, peer, self.target(target), quality, agrees)

    def hdbscan(self, rows: int, width: int) -> None:
        model = cluster.HDBSCAN(min_cluster_size=50, min_samples=10, n_jobs=-1, copy=True)
        call = "hdbscan(t, min_cluster_size => 50, min_samples => 10)"
        self.clustering(call, (rows, width), ("flash_hdbscan", 50, 10), model, rows <= MOST_HDBSCAN_ROWS, 1.5)

    def dbscan(self, rows: int, width: int) -> None:
        eps = 3.0 if width > 2 else 0.05
        model = cluster.DBSCAN(eps, n_jobs=-1)
        self.clustering(f"dbscan(t, eps => {eps})", (rows, width), ("flash_dbscan", eps, 5), model, True, 1)

    def spectral(self, rows: int, width: int) -> None:
        model = cluster.SpectralClustering(CLUSTERS, affinity="nearest_neighbors", eigen_solver="lobpcg", n_jobs=-1)
        call = f"spectral_clustering(t, n_clusters => {CLUSTERS})"
        self.clustering(call, (rows, width), ("flash_spectral_clustering", CLUSTERS), model, False, 1)

    def run(self) -> None:
        large = self.device == "gpu"
        jobs: list[tuple[Callable[[int, int], None], list[tuple[int, int]]]] = [
            (self.search, [(1_000_000, 64), (1_000_000, 3)]),
            (self.umap, [(100_000, 16), (1_000_000, 64)] if large else [(100_000, 16)]),
            (self.hdbscan, [(100_000, 16), (1_000_000, 16)] if large else [(50_000, 16)]),
            (self.dbscan, [(100_000, 16), (1_000_000, 2)]),
            (self.tsne, [(20_000, 16)] if large else [(10_000, 16)]),
            (self.spectral, [(100_000, 16)] if large else [(50_000, 16)]),
        ]
        for job, shapes in jobs:
            for rows, width in shapes:
                if re.search(self.only, f"{job.__name__} {rows} x {width}"):
                    job(rows, width)
