"""Scoring inside a Rust program against scikit-learn and XGBoost, and the Flight SQL server.

Both sides start from rows in host memory and leave their answers there. Each run scores other rows.
"""

import contextlib
import dataclasses
import itertools
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import data
import numpy as np
import peers
from data import Split
from ours import Warpframe, pipeline_sql, quoted
from report import Report, print_row
from threadpoolctl import threadpool_limits
from trees import DEPTH, RATE, ROUNDS, SCORE_TOLERANCE, Trees, read_rows

WIDTH = 64
SCORED_ROWS = 1_000_000
STREAMED_COPIES = 4
SECONDS_FOR_EACH, LEAST_RUNS = 0.1, 3
# Two fits of the pipeline stop at slightly different places.
PIPELINE_TOLERANCE = 0.01
LOAD_SECONDS, MOST_GROWTH = 60, 1.2

Scorer = Callable[[np.ndarray], Any]


def peer_ms(score: Scorer, rows: np.ndarray, size: int) -> float:
    parts = itertools.cycle(rows[first : first + size] for first in range(0, len(rows) - size + 1, size))
    score(next(parts))
    times: list[float] = []
    while len(times) < LEAST_RUNS or sum(times) < SECONDS_FOR_EACH:
        part, started = next(parts), time.perf_counter()
        score(part)
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times)


def resident_bytes(process: "subprocess.Popen[str]") -> int:
    return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("VmRSS:")[1].split()[0])


@dataclasses.dataclass
class Serving:
    ours: Warpframe
    folder: Path
    report: Report
    has_gpu: bool
    program: Path | None

    def command(self, *arguments: object) -> list[str]:
        build = ["cargo", "run", "--quiet", "--release", "--example", "serving_times", "--"]
        return [*([str(self.program)] if self.program else build), *map(str, arguments)]

    def times(self, *arguments: object) -> Any:
        return json.loads(subprocess.check_output(self.command(*arguments)))

    @property
    def split(self) -> Split:
        return Split(self.folder, 125_000, WIDTH)

    @property
    def scored(self) -> Path:
        return data.whole(self.folder, SCORED_ROWS, WIDTH)

    def train_pipeline(self) -> None:
        self.ours.rows("cpu", pipeline_sql(quoted(self.split.train), "")[:1])

    def compare(self, name: str, model: str, scorers: list[tuple[str, int | None, Scorer]], tolerance: float) -> None:
        """Each scorer is a peer's name, its number of threads, and its call."""
        found, rows = self.times("embedded", self.ours.models, model, self.scored), read_rows(self.scored).features
        expected, best = scorers[0][2](rows), {}
        for size in (batch["rows"] for batch in found["batches"]):
            outcomes = []
            for peer, threads, score in scorers:
                # One thread is only ever the fastest on few rows.
                if threads != 1 or size <= 10_000:
                    with threadpool_limits(threads):
                        outcomes.append((peer, peer_ms(score, rows, size)))
            best[size] = min(outcomes, key=lambda outcome: outcome[1])
        gap = np.abs(found["answers"] - expected[: len(found["answers"])]).max()
        self.report.compare(f"{name}, one row", found["row_ms"], best[1], 10, f"differs by {gap:.1e}", gap <= tolerance)
        for batch in found["batches"]:
            size, gap = batch["rows"], abs(batch["last"] - expected[batch["rows"] - 1])
            self.report.compare(f"{name}, batch of {size:,}", batch["ms"], best[size], 1, "", gap <= tolerance)

    def embedded(self) -> None:
        import xgboost

        train, file = read_rows(self.split.train), self.folder / "served.ubj"
        steps = peers.pipeline_steps().fit(train.features, train.labels)
        self.train_pipeline()
        sklearn = [("scikit-learn", threads, lambda rows: steps.predict_proba(rows)[:, 1]) for threads in (None, 1)]
        self.compare("pipeline", "m", list(sklearn), PIPELINE_TOLERANCE)

        trees = Trees(self.ours, self.folder, self.report, "gpu" if self.has_gpu else "cpu")
        booster = trees.xgboost(train, {"max_depth": DEPTH, "eta": RATE}, ROUNDS)[1]
        booster.save_model(file)
        names = ", ".join(f"x{j}" for j in range(WIDTH))
        self.ours.rows("cpu", [f"IMPORT MODEL trees FROM {quoted(file)} FEATURES ({names})"])
        scorers: list[tuple[str, int | None, Scorer]] = [
            ("XGBoost", threads, xgboost.Booster({"nthread": threads or 0}, model_file=file).inplace_predict)
            for threads in (None, 1)
        ]
        if self.has_gpu:
            scorers += [("XGBoost, CUDA", None, lambda rows: booster.inplace_predict(trees.arrays.asarray(rows)).get())]
        self.compare("200 trees", "trees", scorers, SCORE_TOLERANCE)

    @contextlib.contextmanager
    def server(self, first: str) -> Iterator[tuple[str, "subprocess.Popen[str]"]]:
        script, log = self.folder / "init.sql", self.folder / "server.log"
        script.write_text(first)
        options = ["--listen", "127.0.0.1:0", "--models", self.ours.models, "--root", self.folder, "--init", script]
        with log.open("w") as errors:
            process = subprocess.Popen([self.ours.binary, "serve", *map(str, options)], stderr=errors, text=True)
        try:
            while "listening on " not in log.read_text():
                if process.poll() is not None:
                    raise RuntimeError(log.read_text())
                time.sleep(0.01)
            yield log.read_text().split("listening on ")[1].split()[0], process
        finally:
            process.terminate()
            process.wait()

    def flight(self) -> None:
        self.train_pipeline()
        copies = " UNION ALL ".join([f"FROM {quoted(self.scored)}"] * STREAMED_COPIES)
        with self.server(f"CREATE TABLE big AS {copies}") as (address, _):
            found = self.times("flight", address, "m", self.split.test)
        for how, key in (("DoPut, GetFlightInfo and DoGet", "prepared_ms"), ("on an open DoExchange", "exchange_ms")):
            cost = found[key] / found["empty_ms"]
            verdict = "at most 3x, " + ("met" if cost <= 3 else "**missed**")
            empty = ["an empty call", f"{found['empty_ms']:.3f}", f"costs {cost:.1f}x"]
            print_row(f"one-row PREDICT, {how}", f"{found[key]:.3f}", *empty, verdict, "")
        self.report.disagreements += not found["agrees"]
        rate = found["bytes_per_second"] / 1e9
        verdict = "1 GB/s, " + ("met" if rate >= 1 else "**missed**")
        print_row("streaming a table over loopback", "", "", "", f"{rate:.1f} GB/s", verdict, "")

    def load(self) -> None:
        with self.server("SELECT 1") as (address, server):
            subprocess.run(self.command("load", address, 2), capture_output=True, check=True)
            clients, sizes = subprocess.Popen(self.command("load", address, LOAD_SECONDS), stdout=subprocess.PIPE), []
            while clients.poll() is None:
                sizes.append(resident_bytes(server))
                time.sleep(0.2)
        found = json.loads(clients.communicate()[0])
        for job in ("scoring", "training"):
            times = "p50 {p50:.1f}, p99 {p99:.1f}".format(**found[job])
            print_row(f"load, {found['clients']} clients, {found[job]['count']:,} times {job}", times, *[""] * 5)
        early, late = (float(np.median(part)) for part in np.array_split(sizes, 4)[1::2])
        verdict = "level, " + ("met" if late <= early * MOST_GROWTH else "**missed**")
        quality = "{wrong} wrong answers, {lost} lost models, {departures:,} disconnects".format(**found)
        print_row("load, memory", "", "", "", f"{early / 1e6:.0f} MB, then {late / 1e6:.0f} MB", verdict, quality)
        self.report.disagreements += found["wrong"] + found["lost"]
