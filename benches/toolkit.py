"""The toolkit against scikit-learn, pandas and FlashLib. Each side starts from rows that are resident on its device."""

import functools
import re
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peers
import pyarrow.parquet as pq
from ours import Warpframe, pipeline_sql, quoted
from report import Report, print_row
from scipy.stats import loguniform
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.model_selection import RandomizedSearchCV
from sklearn.preprocessing import OrdinalEncoder
from toolkit_jobs import RESULT, TABLES, WIDTH, Job, Jobs, X

TARGETS = {"gpu": 10, "cpu": 2}
RUNS = 3
# A peer's first run counts if it takes this long, since nothing that warms up matters beside it.
LONG_MS = 400
STREAMED_SHAPE = (20_000_000, 64)
# An H100's, in GB/s.
PEAK_BANDWIDTH = 3350

warnings.filterwarnings("ignore", category=ConvergenceWarning)


def peer_ms(job: Callable[[], Any]) -> tuple[float, Any]:
    started, result = time.perf_counter(), job()
    first = 1e3 * (time.perf_counter() - started)
    return (first, result) if first > LONG_MS else peers.median_ms(job, RUNS)


class Toolkit:
    def __init__(self, ours: Warpframe, folder: Path, report: Report, device: str, rows: int, only: str) -> None:
        self.ours, self.folder, self.report, self.device, self.rows = ours, folder, report, device, rows
        self.is_wanted = re.compile(only).search
        self.frame = functools.cache(lambda table: pq.read_table(self.path(table)).to_pandas())
        self.matrix = functools.cache(self.features)
        self.jobs = list(Jobs(rows, self.frame, self.matrix))

    def path(self, table: str) -> Path:
        path = self.folder / f"toolkit-{table}-{self.rows}.parquet"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            pq.write_table(
                TABLES[table](self.rows),
                path.with_suffix(".unfinished"),
                compression="none",
                use_dictionary=table == "mixed",
            )
            path.with_suffix(".unfinished").rename(path)
        return path

    def features(self, table: str) -> Any:
        frame = self.frame(table)
        if table == "documents":
            return TfidfVectorizer().fit_transform(frame["body"])
        if table == "mixed":
            return OrdinalEncoder(dtype=np.int32).fit_transform(frame.filter(like="kind"))
        return np.stack(frame["v"]) if table == "wide" else frame[X.split(", ")].to_numpy()

    def own_results(self, jobs: list[Job], runs: int = RUNS) -> list[tuple[float, float]]:
        """Each job's median milliseconds and its quality, from one process."""
        script = [f"CACHE TABLE {table} AS FROM {quoted(self.path(table))}" for table in {job.table for job in jobs}]
        firsts = []
        for job in jobs:
            script += [*job.before.split("; "), f"SET warpframe.require_gpu = {self.device == 'gpu'}", job.work]
            firsts.append(len(script))
            script += [*[job.work] * runs, "SET warpframe.require_gpu = false", f"FROM ({job.query}) AS found(quality)"]
        rows, times = self.ours.rows(self.device, script)
        qualities = [row["quality"] for row in rows if "quality" in row]
        return [(statistics.median(times[at : at + runs]), found) for at, found in zip(firsts, qualities, strict=True)]

    def compare(
        self,
        job: Job,
        own: tuple[float, float],
        peer: tuple[str, float],
        expected: float,
        target: float | None,
    ) -> None:
        excess = (own[1] - expected) / abs(expected)
        agrees = abs(excess) <= job.tolerance or excess * job.better > 0
        self.report.compare(
            f"{job.name}, {self.device}", own[0], peer, target, f"{own[1]:.5g}; the peer {expected:.5g}", agrees
        )

    def against_scikit_learn(self, jobs: list[Job]) -> None:
        for job, own in zip(jobs, self.own_results(jobs), strict=True):
            self.matrix(job.table) if job.table != "documents" or "sparse" in job.name else self.frame(job.table)
            ms, result = peer_ms(job.peer)
            self.compare(job, own, ("scikit-learn", ms), job.quality(result), TARGETS[self.device])

    def against_flashlib(self) -> None:
        peer, jobs = peers.FlashLib(RUNS), {job.name: job for job in self.jobs}

        def resident(values: Any) -> Any:
            return peer.torch.from_numpy(np.ascontiguousarray(values)).cuda()

        rows, amount = resident(self.matrix("numbers")), resident(self.frame("numbers")["amount"].astype(np.float32))
        counts, labels = resident(self.matrix("counts")), resident(self.frame("counts")["y"].astype(np.int64))
        fits: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
            "ridge": (
                lambda: peer.flashlib.Ridge().fit(rows, amount),
                lambda fitted: 1 - (fitted.predict(rows).ravel() - amount).square().mean() / amount.var(),
            ),
            "truncated_svd": (
                lambda: peer.flashlib.TruncatedSVD(8).fit_transform(rows),
                lambda reduced: reduced.square().mean(dim=0).max(),
            ),
            "multinomial_nb": (
                lambda: peer.flashlib.MultinomialNB().fit(counts, labels),
                lambda fitted: (fitted.predict(counts) == labels).double().mean(),
            ),
        }
        for (name, (fit, quality)), own in zip(
            fits.items(), self.own_results([jobs[name] for name in fits]), strict=True
        ):
            ms, fitted = peer.timed(fit)
            self.compare(jobs[name], own, ("FlashLib", ms), float(quality(fitted)), 2)

    def streaming(self) -> None:
        rows, width = STREAMED_SHAPE
        made = (
            f"SELECT * EXCLUDE (y) FROM make_regression(n_samples => {rows}, n_features => {width}, dtype => 'float32')"
        )
        names = [
            "standardize",
            "min_max_scaler",
            "binarizer",
            "simple_imputer",
            "normalizer",
            "power_transformer",
            "quantile_transformer",
        ]
        script = [f"CACHE TABLE t AS {made}"]
        for name in names:
            script += [f"TRAIN {name} INTO m FROM t LIMIT 20000", *[f"{RESULT} FROM TRANSFORM(m, t)"] * (1 + RUNS)]
        for name, times in zip(names, np.reshape(self.ours.rows("gpu", script)[1][1:], (len(names), -1)), strict=True):
            ms = statistics.median(times[2:])
            rate = 8e-6 * rows * width / ms
            verdict = f"{PEAK_BANDWIDTH / 2:,.0f} GB/s, " + ("met" if rate >= PEAK_BANDWIDTH / 2 else "**missed**")
            print_row(
                f"TRANSFORM by {name}, gpu, {rows:,} x {width}", f"{ms:.1f}", "", "", f"{rate:,.0f} GB/s", verdict, ""
            )

    def search(self) -> None:
        train = pipeline_sql(f"(SELECT {X}, y FROM numbers)", "")[0]
        train = train.replace("max_iter => 200", "max_iter => 200, c => loguniform(0.001, 100)").replace(
            "n_components => 16", "n_components => grid(8, 12, 16, 24, 32)"
        )
        space = {"logisticregression__C": loguniform(0.001, 100), "pca__n_components": [8, 12, 16, 24, 32]}
        peer = RandomizedSearchCV(peers.pipeline_steps(), space, n_iter=25, n_jobs=-1, random_state=0)
        job = Job(
            f"a search of 25 trials in 5 folds, {self.rows:,} x {WIDTH}",
            "numbers",
            train.replace(" FROM ", " VALIDATE (n_iter => 25) FROM ", 1),
            lambda: peer.fit(self.matrix("numbers"), self.frame("numbers")["y"]),
            "SELECT max(score) FROM MODEL_TRIALS(m)",
            lambda done: float(done.best_score_),
            better=1,
        )
        own = self.own_results([job], 1)[0]
        self.matrix("numbers")
        ms, result = peer_ms(job.peer)
        self.compare(job, own, ("scikit-learn", ms), job.quality(result), 50 if self.device == "gpu" else 2)

    def groups(self) -> None:
        frame, features = self.frame("numbers"), ["x1", "x3", "x5"]
        fit = f"{RESULT} SELECT store, fit_ridge(amount, {', '.join(features)}) AS model FROM numbers GROUP BY store"
        query = f"SELECT sum(abs(predict(model, {', '.join(['1'] * len(features))}))) FROM result"
        job = Job(
            f"{frame['store'].nunique():,} ridge models",
            "numbers",
            fit,
            lambda: frame.groupby("store")[[*features, "amount"]].apply(
                lambda own: Ridge().fit((rows := own.to_numpy())[:, :-1], rows[:, -1])
            ),
            query,
            lambda models: sum(abs(model.coef_.sum() + model.intercept_) for model in models),
        )
        (ms, result), own = peer_ms(job.peer), self.own_results([job])[0]
        self.compare(job, own, ("pandas and scikit-learn", ms), job.quality(result), 50)

    def run(self) -> None:
        if wanted := [job for job in self.jobs if self.is_wanted(job.name)]:
            self.against_scikit_learn(wanted)
        on_gpu = {
            "streaming": self.streaming,
            "flashlib": self.against_flashlib,
        }
        for name, workload in {
            "search": self.search,
            **(on_gpu if self.device == "gpu" else {"groups": self.groups}),
        }.items():
            if self.is_wanted(name):
                workload()
