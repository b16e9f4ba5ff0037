"""The same jobs as an expert would write them with scikit-learn, or with PyTorch and FlashLib."""

import importlib.util
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from data import Split
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from threadpoolctl import threadpool_limits

T = TypeVar("T")
COMPONENTS = 16
CSV_RUNS = 3

# Torch warns about every read-only Arrow buffer that it is shown.
warnings.filterwarnings("ignore", message=".*not writable.*")


def median_ms(job: Callable[[], T], runs: int, wait: Callable[[], None] = lambda: None) -> tuple[float, T]:
    """One untimed run comes first."""
    result, times = job(), []
    for _ in range(runs):
        wait()
        started = time.perf_counter()
        result = job()
        wait()
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times), result


def derived(columns: Any, log1p: Callable[[Any], Any]) -> list[Any]:
    """The twelve features of ours.DERIVED, from standardized columns."""
    a, b, c, d = columns[:4]
    return [*(column * column for column in columns[:8]), a * b, c * d, a / (abs(c) + 1), log1p(abs(d))]


def pipeline_steps(has_nulls: bool = False) -> Any:
    # Stacking whole columns keeps the matrix column-major, which saves a transposition.
    extend = FunctionTransformer(lambda rows: np.vstack([rows.T, *derived(rows.T, np.log1p)]).T)
    impute = [SimpleImputer()] if has_nulls else []
    return make_pipeline(StandardScaler(), extend, *impute, PCA(COMPONENTS), LogisticRegression(max_iter=200))


def scikit_learn_once(split: Split) -> np.ndarray:
    train, test = (pq.read_table(path).to_pandas() for path in (split.train, split.test))
    labels = train.pop("y")
    del test["y"]
    return np.asarray(pipeline_steps(split.style == "compressible").fit(train, labels).predict_proba(test)[:, 1])


def scikit_learn(split: Split) -> tuple[float, np.ndarray]:
    """At whichever thread count suits it best, since all cores is often its slowest."""
    outcomes = []
    for threads in (1, 4, None):
        with threadpool_limits(threads):
            outcomes.append(median_ms(lambda: scikit_learn_once(split), runs=3))
    return min(outcomes, key=lambda outcome: outcome[0])


def pandas_and_scikit_learn(path: Path) -> tuple[float, float]:
    """Milliseconds to read a CSV file and fit to it, at the best thread count, and the log loss."""

    def fit() -> tuple[Any, Any, Any]:
        frame = pd.read_csv(path, engine="pyarrow")
        labels, numbers = frame.pop("y"), frame.select_dtypes("number")
        rows = StandardScaler(copy=False).fit_transform(numbers.to_numpy(np.float64))
        if len(numbers.columns) < len(frame.columns):
            indicators = pd.get_dummies(frame.drop(columns=numbers.columns))
            rows = np.hstack([np.nan_to_num(rows, copy=False), indicators.to_numpy()])
        return LogisticRegression(max_iter=200).fit(rows, labels), rows, labels

    times = []
    for threads in (4, None):
        with threadpool_limits(threads):
            ms, (model, rows, labels) = median_ms(fit, CSV_RUNS)
            times.append(ms)
    return min(times), float(log_loss(labels, model.predict_proba(rows)))


def duckdb_shell() -> Path | None:
    """The program itself, without the Python launcher that its package puts on the PATH."""
    package = importlib.util.find_spec("duckdb_cli")
    return Path(package.origin).with_name("duckdb") if package and package.origin else None


class FlashLib:
    def __init__(self, runs: int) -> None:
        import flashlib
        import torch

        self.flashlib, self.torch, self.runs = flashlib, torch, runs

    def timed(self, job: Callable[[], T]) -> tuple[float, T]:
        return median_ms(job, self.runs, self.torch.cuda.synchronize)

    def load(self, path: Path) -> Any:
        """One Float32 row on the device for each column of the file, copied straight from Arrow's buffers."""
        table = pq.read_table(path, memory_map=True)
        columns = self.torch.empty(table.shape[::-1], device="cuda")
        for number, column in enumerate(table.columns):
            places = columns[number].split([len(chunk) for chunk in column.chunks])
            for place, chunk in zip(places, column.chunks, strict=True):
                place.copy_(self.torch.from_numpy(chunk.to_numpy(zero_copy_only=False)), non_blocking=True)
        return columns

    def probabilities(self, train: Any, test: Any, impute: bool) -> np.ndarray:
        torch = self.torch
        if impute:
            mean = train[:-1].nanmean(dim=1, keepdim=True)
            deviation = (train[:-1] - mean).square().nanmean(dim=1, keepdim=True).sqrt()
        else:
            deviation, mean = torch.std_mean(train[:-1], dim=1, keepdim=True, correction=0)

        def extended(columns: Any) -> Any:
            scaled = (columns[:-1] - mean) / deviation
            return torch.cat([scaled.T, torch.stack(derived(scaled, torch.log1p), dim=1)], dim=1)

        train_rows, test_rows = extended(train), extended(test)
        if impute:
            fill = train_rows.nanmean(dim=0)
            train_rows, test_rows = (torch.where(rows.isnan(), fill, rows) for rows in (train_rows, test_rows))
        pca = self.flashlib.PCA(COMPONENTS)
        classifier = self.flashlib.LogisticRegression(max_iter=200).fit(pca.fit_transform(train_rows), train[-1])
        return np.asarray(classifier.predict_proba(pca.transform(test_rows))[:, 1].cpu())

    def pipeline(self, split: Split, resident: bool) -> tuple[float, np.ndarray]:
        impute = split.style == "compressible"
        if not resident:
            return self.timed(lambda: self.probabilities(self.load(split.train), self.load(split.test), impute))
        train, test = self.load(split.train), self.load(split.test)
        return self.timed(lambda: self.probabilities(train, test, impute))

    def rows_and_labels(self, path: Path) -> tuple[Any, Any]:
        columns = self.load(path)
        return columns[:-1].T.contiguous(), columns[-1].clone()

    def kmeans(self, rows: Any, clusters: int, iterations: int) -> tuple[float, float]:
        """Milliseconds, and inertia for each row."""
        ms, (labels, centres, _) = self.timed(
            lambda: self.flashlib.flash_kmeans(
                rows, clusters, max_iters=iterations, tol=0.0, init_centroids=rows[:clusters].clone()
            )
        )
        return ms, float((rows - centres[labels.long()]).square().sum(dim=1).double().mean())

    def pca(self, rows: Any) -> tuple[float, float]:
        """Milliseconds, and the fraction of the variance that is kept."""
        ms, fitted = self.timed(lambda: self.flashlib.PCA(COMPONENTS).fit(rows))
        return ms, float(fitted.explained_variance_.sum() / rows.var(dim=0).sum())

    def logistic_regression(self, rows: Any, labels: Any) -> tuple[float, float]:
        """Milliseconds, and the log loss on the training rows."""
        ms, fitted = self.timed(lambda: self.flashlib.LogisticRegression(max_iter=200).fit(rows, labels))
        margins = rows @ fitted.coef_ + fitted.intercept_
        return ms, float(self.torch.nn.functional.binary_cross_entropy_with_logits(margins, labels))
