"""Training on five times the GPU's memory limit, and how time and memory grow with the rows."""

import os
import re
import tempfile
import time
from pathlib import Path

import peers
from ours import Warpframe, pipeline_sql, quoted
from report import Report, met, print_row

ROWS, WIDTH = 10_000_000, 64
EXCESS = 5
LEAST_BUS_SHARE = 0.7
# For ten times the rows.
MOST_GROWTH = 11
# Two fits stop at slightly different places.
TOLERANCE = 1e-4
UNITS = {"": 1, "K": 1e3, "M": 1e6, "B": 1e9}


def bus_bytes_per_ms() -> float:
    import torch

    pinned = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    return len(pinned) / peers.median_ms(pinned.cuda, 3, torch.cuda.synchronize)[0]


def file_bytes_per_ms() -> float:
    """Of one reader, from a new file in the folder for spills. Like a spill, it may well be in the page cache."""
    piece, count = bytearray(os.urandom(4 << 20)), 512
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(count):
            file.write(piece)
        started = time.perf_counter()
        read = sum(os.preadv(file.fileno(), [piece], at * len(piece)) for at in range(count))
        return read / (1e3 * (time.perf_counter() - started))


def metric(plan: str, name: str) -> float:
    """Its first figure in the output of EXPLAIN ANALYZE."""
    number, unit = re.findall(name + r"=([\d.]+) ?(\w?)", plan)[0]
    return float(number) * UNITS[unit]


def generated(rows: int, dtype: str) -> str:
    return f"make_classification(n_samples => {rows}, n_features => {WIDTH}, n_informative => 8, dtype => '{dtype}')"


def limit_for(rows: int) -> str:
    return f"SET warpframe.device_memory_limit = '{8 * rows * WIDTH // EXCESS}'"


def kmeans(source: str, iterations: int) -> str:
    options = f"n_clusters => 16, init => 'first', max_iter => {iterations}, tol => 0"
    return f"TRAIN kmeans({options}) INTO m EXCLUDE (y) FROM {source}"


class BeyondMemory:
    def __init__(self, ours: Warpframe, folder: Path, report: Report) -> None:
        self.ours, self.report, self.file = ours, report, folder / f"beyond-{ROWS}.parquet"

    def same_answers(self) -> None:
        source = quoted(self.file)
        boosting = f"TRAIN gradient_boosting_classifier(n_estimators => 50) INTO m TARGET y FROM {source}"
        for name, train, measure in (
            ("pipeline", pipeline_sql(source, "")[0], "log_loss"),
            ("k-means", kmeans(source, 20), "inertia"),
            ("boosting", boosting, "log_loss"),
        ):
            outcomes = []
            for setting in (limit_for(ROWS), "SELECT 1"):
                rows, times = self.ours.rows("gpu", [setting, train, train, f"FROM EVALUATE(m, {source})"])
                outcomes.append((times[2], rows[-1][measure], rows[-2]["device"]))
            (ms, found, device), (resident_ms, expected, _) = outcomes
            workload, quality = f"{name}, {EXCESS}x the limit, {device}", f"{measure} {found:.7g}; {expected:.7g}"
            self.report.compare(
                workload, ms, ("resident", resident_ms), None, quality, abs(found / expected - 1) < TOLERANCE
            )

    def pass_rate(
        self, name: str, rows: int, iterations: tuple[int, int], ceiling: tuple[str, float], *settings: str
    ) -> None:
        """From the difference between a shorter fit and a longer one."""
        fits = [f"EXPLAIN ANALYZE {kmeans(generated(rows, 'float64'), count)}" for count in (1, *iterations)]
        results, times = self.ours.rows("gpu", [*settings, limit_for(rows), *fits])
        short, long = (metric(row["plan"], "bytes_to_device") for row in results[1:])
        rate, (peer, most) = (long - short) / (times[-1] - times[-2]), ceiling
        verdict = f"{LEAST_BUS_SHARE:.0%}, " + met(rate >= LEAST_BUS_SHARE * most)
        cells = [f"{rate / 1e6:.1f} GB/s", peer, f"{most / 1e6:.1f} GB/s", f"{rate / most:.0%}", verdict]
        fitted = f"{iterations[0]} iterations in {times[-2]:.0f} ms, and {iterations[1]} in {times[-1]:.0f}"
        print_row(f"{name}, {rows:,} rows", *cells, fitted)

    def pass_rates(self) -> None:
        bus, on_disk = ("the bus", bus_bytes_per_ms()), "SET warpframe.memory_limit = '512MB'"
        self.pass_rate("a pass from host memory", ROWS, (2, 12), bus)
        self.pass_rate("a pass from host memory", 4 * ROWS, (1, 5), bus)
        self.pass_rate("a pass from disk", ROWS, (1, 7), ("one reader", file_bytes_per_ms()), on_disk)

    def growth(self) -> None:
        outcomes, qualities = [], []
        for rows in (ROWS, 10 * ROWS):
            train = pipeline_sql(generated(rows, "float32"), "")[0]
            scores = f"FROM EVALUATE(m, {generated(ROWS, 'float32')})"
            results, times = self.ours.rows("gpu", [train, train, "SHOW DEVICES", scores])
            qualities.append(f"{results[-1]['roc_auc']:.4f} after {times[1]:.0f} ms")
            outcomes.append((times[1], sum(row.get("memory_peak") or 0 for row in results)))
        for name, small, large in zip(("time", "peak memory"), *outcomes, strict=True):
            verdict = f"at most {MOST_GROWTH}x, " + met(large <= MOST_GROWTH * small)
            print_row(
                f"the pipeline's {name}, {10 * ROWS:,} rows",
                "",
                f"{ROWS:,} rows",
                "",
                f"{large / small:.1f}x",
                verdict,
                "AUC " + "; ".join(qualities),
            )

    def run(self) -> None:
        if not self.file.exists():
            self.ours.rows("gpu", [f"COPY (FROM {generated(ROWS, 'float64')}) TO {quoted(self.file)}"])
        self.same_answers()
        self.pass_rates()
        self.growth()
