"""Four workers on this machine, each with a quarter of its cores, against one such worker."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from beyond_memory import WIDTH, generated, metric
from ours import Warpframe, pipeline_sql, quoted
from report import Report, print_row

ROWS, FEW_ROWS = 8 << 20, 4096
WORKERS = 4
TARGET = 3
RUNS = 2
TOLERANCE = 1e-4


def fits(source: str) -> list[tuple[str, str, str]]:
    """Each one's name, its statement, and the metric of its quality."""
    kmeans = "kmeans(n_clusters => 64, init => 'first', max_iter => 20, tol => 0)"
    boosting = "gradient_boosting_classifier(n_estimators => 30)"
    return [
        ("the pipeline", pipeline_sql(source, "")[0], "log_loss"),
        ("k-means", f"TRAIN {kmeans} INTO m EXCLUDE (y) FROM {source}", "inertia"),
        ("boosting", f"TRAIN {boosting} INTO m TARGET y FROM {source}", "log_loss"),
    ]


class Cluster:
    def __init__(self, ours: Warpframe, folder: Path, report: Report) -> None:
        self.ours, self.folder, self.report = ours, folder, report

    def file(self, rows: int) -> str:
        path = self.folder / f"cluster-{rows}.parquet"
        options = f"'format.compression' 'snappy', 'format.max_row_group_size' '{rows // 8}'"
        if not path.exists():
            self.ours.rows("cpu", [f"COPY (FROM {generated(rows, 'float32')}) TO {quoted(path)} OPTIONS ({options})"])
        return quoted(path)

    @contextmanager
    def worker(self, cores: list[int]) -> Iterator[str]:
        options = ["--listen", "127.0.0.1:0", "--device", "cpu", "--root", str(self.folder)]
        pinned = ["taskset", "-c", ",".join(map(str, cores)), str(self.ours.binary), "worker", *options]
        with subprocess.Popen(pinned, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield next(line.split()[-1] for line in process.stderr or [] if "listening on" in line)
            finally:
                process.kill()

    def coordinator(self, workers: list[str]) -> Warpframe:
        return Warpframe(self.ours.binary, RUNS, self.ours.models, options=["--workers", ",".join(workers)])

    def speed_up(self, workers: list[str], cores: int) -> None:
        source = self.file(ROWS)
        for name, train, quality in fits(source):
            outcomes = []
            for ours in (self.coordinator(workers), self.coordinator(workers[:1]), self.ours):
                rows, times = ours.rows("cpu", [*[train] * RUNS, f"FROM EVALUATE(m, {source})"])
                if any("this machine alone" in warning for warning in rows[0]["warnings"]):
                    raise RuntimeError(f"{name} did not run on the workers")
                outcomes.append((times[RUNS - 1], rows[-1][quality]))
            (ms, found), (one_ms, _), (alone_ms, expected) = outcomes
            workload = f"{name}, {WORKERS} workers of {cores} cores, {ROWS:,} x {WIDTH}"
            note = f"{quality} {found:.7g}; one process on all cores {expected:.7g}, at {one_ms / alone_ms:.1f}x"
            self.report.compare(workload, ms, ("one", one_ms), TARGET, note, abs(found / expected - 1) < TOLERANCE)

    def exchanges(self, workers: list[str]) -> None:
        """On few rows, nearly all the time is the exchanges' own."""
        for rows in (FEW_ROWS, ROWS):
            for name, train, _ in fits(self.file(rows)):
                script = ["SET warpframe.cluster_threshold = 1", *[f"EXPLAIN ANALYZE {train}"] * (1 + (rows < ROWS))]
                results, times = self.coordinator(workers).rows("cpu", script)
                count, sent, received = (
                    metric(results[-1]["plan"], own) for own in ("exchanges", "bytes_to_workers", "bytes_from_workers")
                )
                each = f"{sent / count / WORKERS:,.0f} bytes to and {received / count / WORKERS:,.0f} from each worker"
                workload = f"each of {count:.0f} exchanges of {name}, {rows:,} rows"
                print_row(workload, f"{times[-1] / count:.2f}", "", "", "", "", each)

    def run(self) -> None:
        cores = sorted(os.sched_getaffinity(0))
        each = max(len(cores) // WORKERS, 1)
        with ExitStack() as stack:
            shares = [(cores * WORKERS)[number * each :][:each] for number in range(WORKERS)]
            workers = [stack.enter_context(self.worker(share)) for share in shares]
            self.speed_up(workers, each)
            self.exchanges(workers)
