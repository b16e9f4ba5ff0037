"""Trees against XGBoost, LightGBM and scikit-learn. Both sides start from rows that are resident on the device."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import data
import numpy as np
import peers
import pyarrow.parquet as pq
from data import Split
from ours import Warpframe, quoted
from report import Report, print_memory
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score

T = TypeVar("T")
ROUNDS, DEPTH, RATE = 200, 8, 0.1
FOREST_TREES, FOREST_DEPTH = 100, 16
BOOSTING = f"gradient_boosting_classifier(n_estimators => {ROUNDS}, max_depth => {DEPTH}, learning_rate => {RATE})"
FOREST = f"random_forest_classifier(n_estimators => {FOREST_TREES}, max_depth => {FOREST_DEPTH})"
AUC_TOLERANCE, ACCURACY_TOLERANCE, SCORE_TOLERANCE = 0.002, 0.005, 1e-5
SCORED_ROWS = 1_000_000
EXPLAINED_ROWS = {"gpu": 100_000, "cpu": 5_000}
TRAINING_RUNS = 3
# A peer's first run counts if it takes this long, since nothing that warms up matters beside it.
LONG_MS = 5000


@dataclasses.dataclass
class Rows:
    """A row-major Float32 matrix, with strings as codes and NULL as NaN."""

    features: Any
    labels: Any
    types: list[str]


def read_rows(path: Path) -> Rows:
    frame = pq.read_table(path).to_pandas()
    labels, texts = frame.pop("y").to_numpy(), frame.select_dtypes(exclude="number").columns
    for name in texts:
        frame[name] = frame[name].astype("category").cat.codes
    types = ["c" if name in texts else "q" for name in frame.columns]
    return Rows(np.ascontiguousarray(frame.to_numpy(np.float32)), labels, types)


@dataclasses.dataclass
class Trees:
    ours: Warpframe
    folder: Path
    report: Report
    device: str

    @functools.cached_property
    def arrays(self) -> Any:
        if self.device == "cpu":
            return np
        import cupy

        return cupy

    def timed(self, job: Callable[[], T], runs: int) -> tuple[float, T]:
        wait = self.arrays.cuda.runtime.deviceSynchronize if self.device == "gpu" else lambda: None
        started, result = time.perf_counter(), job()
        wait()
        ms = 1e3 * (time.perf_counter() - started)
        return (ms, result) if ms > LONG_MS else peers.median_ms(job, runs, wait)

    def xgboost(self, rows: Rows, options: dict[str, Any], rounds: int) -> tuple[float, Any]:
        import xgboost

        features, labels = self.arrays.asarray(rows.features), self.arrays.asarray(rows.labels)
        options = options | {"objective": "binary:logistic", "device": "cuda" if self.device == "gpu" else "cpu"}

        def fit() -> Any:
            binned = xgboost.QuantileDMatrix(features, labels, feature_types=rows.types, enable_categorical=True)
            return xgboost.train(options, binned, rounds)

        return self.timed(fit, TRAINING_RUNS)

    def lightgbm(self, rows: Rows) -> tuple[float, Any]:
        import lightgbm

        options = {"objective": "binary", "max_depth": DEPTH, "num_leaves": 2**DEPTH, "learning_rate": RATE}
        options |= {"lambda_l2": 1, "min_sum_hessian_in_leaf": 1, "min_data_in_leaf": 1, "verbosity": -1}
        texts = [number for number, kind in enumerate(rows.types) if kind == "c"]

        def fit() -> Any:
            return lightgbm.train(
                options, lightgbm.Dataset(rows.features, rows.labels, categorical_feature=texts), ROUNDS
            )

        return self.timed(fit, TRAINING_RUNS)

    def probabilities(self, model: Any, rows: Rows) -> Any:
        return np.asarray(model.inplace_predict(self.arrays.asarray(rows.features)).tolist())

    def train(self, algorithm: str, split: Split) -> tuple[float, dict[str, Any]]:
        """Our milliseconds, and our scores on the test rows."""
        cache, scores = f"CACHE TABLE t AS FROM {quoted(split.train)}", f"FROM EVALUATE(m, {quoted(split.test)})"
        os.sync()
        ours = dataclasses.replace(self.ours, runs=TRAINING_RUNS, warm_up_runs=int(self.device == "gpu"))
        ms, results = ours.timed(self.device, [cache], [f"TRAIN {algorithm} INTO m TARGET y FROM t"], [scores])
        return ms, results[-1]

    def name(self, job: str, split: Split) -> str:
        return f"{job}, {self.device}, {dataclasses.replace(split, rows=split.rows * 4 // 5)}"

    def boosting(self, split: Split, target: float | None) -> Any:
        """Returns XGBoost's model."""
        train, test = read_rows(split.train), read_rows(split.test)
        peer_ms, model = self.xgboost(train, {"max_depth": DEPTH, "eta": RATE}, ROUNDS)
        peer, expected = ("XGBoost", peer_ms), roc_auc_score(test.labels, self.probabilities(model, test))
        if self.device == "cpu":
            peer = min(peer, ("LightGBM", self.lightgbm(train)[0]), key=lambda peer: peer[1])
        ms, scores = self.train(BOOSTING, split)
        quality = f"AUC {scores['roc_auc']:.4f}; XGBoost {expected:.4f}"
        agrees = scores["roc_auc"] >= expected * (1 - AUC_TOLERANCE)
        self.report.compare(self.name("boosting", split), ms, peer, target, quality, agrees)
        return model

    def forest(self, split: Split) -> None:
        train, test = read_rows(split.train), read_rows(split.test)
        if self.device == "cpu":
            model = RandomForestClassifier(FOREST_TREES, max_depth=FOREST_DEPTH, n_jobs=-1, random_state=0)
            peer_ms, _ = self.timed(lambda: model.fit(train.features, train.labels), 1)
            peer, target, expected = "scikit-learn", 4, model.score(test.features, test.labels)
        else:
            options = {"num_parallel_tree": FOREST_TREES, "max_depth": FOREST_DEPTH, "eta": 1, "lambda": 1e-5}
            options |= {"subsample": 1 - np.exp(-1), "colsample_bynode": split.width**-0.5}
            peer_ms, model = self.xgboost(train, options, 1)
            peer, target, expected = "XGBoost", 2, np.mean((self.probabilities(model, test) > 0.5) == test.labels)
        ms, scores = self.train(FOREST, split)
        quality = f"accuracy {scores['accuracy']:.4f}; {peer} {expected:.4f}"
        agrees = scores["accuracy"] >= expected - ACCURACY_TOLERANCE
        self.report.compare(self.name("forest", split), ms, (peer, peer_ms), target, quality, agrees)

    def scoring(self, model: Any, width: int) -> None:
        """Both sides apply XGBoost's model, and leave the results on the device."""
        import xgboost

        file, results = self.folder / "model.ubj", self.folder / "results.parquet"
        model.save_model(file)
        names = ", ".join(f"x{j}" for j in range(width))
        shares = ", ".join([*(f"shap_x{j}" for j in range(width)), "shap_base"])

        def explain(features: Any) -> Any:
            return model.predict(xgboost.DMatrix(features), pred_contribs=True)

        for job, count, columns, options, peer, target in (
            ("scoring", SCORED_ROWS, "probability", "", model.inplace_predict, {"gpu": 3, "cpu": 2}),
            ("SHAP", EXPLAINED_ROWS[self.device], shares, ", shap => true", explain, {"gpu": 2}),
        ):
            path = data.whole(self.folder, count, width)
            features = self.arrays.asarray(read_rows(path).features)
            peer_ms, expected = self.timed(functools.partial(peer, features), self.ours.runs)
            before = [f"IMPORT MODEL m FROM {quoted(file)} FEATURES ({names})", f"CACHE TABLE t AS FROM {quoted(path)}"]
            work = [f"CACHE TABLE results AS SELECT {columns} FROM PREDICT(m, t{options})"]
            after = ["SET datafusion.execution.target_partitions = 1", f"COPY results TO {quoted(results)}"]
            ms, _ = self.ours.timed(self.device, before, work, after)
            found, expected = pq.read_table(results).to_pandas().to_numpy(), np.reshape(expected.tolist(), (count, -1))
            gap = np.abs(found - expected).max() / np.abs(expected).max()
            workload, quality = f"{job}, {self.device}, {count:,} x {width}", f"differs by {gap:.1e} at most"
            agrees = gap <= SCORE_TOLERANCE
            self.report.compare(workload, ms, ("XGBoost", peer_ms), target.get(self.device), quality, agrees)

    def run(self) -> None:
        usual, large = Split(self.folder, 1_000_000, 64), Split(self.folder, 10_000_000, 64)
        self.scoring(self.boosting(usual, 2 if self.device == "gpu" else 1), usual.width)
        self.forest(usual)
        self.boosting(Split(self.folder, 1_000_000, data.MIXED_WIDTH, "mixed"), None)
        self.boosting(Split(self.folder, 125_000, 1024), None)
        self.boosting(Split(self.folder, 6250, 64), None)
        if self.device == "gpu":
            self.boosting(large, 2)
            for job, algorithm, split in (
                ("boosting", BOOSTING, usual),
                ("boosting", BOOSTING, large),
                ("forest", FOREST, usual),
            ):
                peak = self.ours.peak_bytes("gpu", [f"TRAIN {algorithm} INTO m TARGET y FROM {quoted(split.train)}"])
                print_memory(self.name(job, split), peak / split.decoded_train_bytes)
