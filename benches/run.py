"""Times Warpframe and its peers in one run, and prints a ratio only where the answers agree.

    python3 benches/run.py [--warpframe BINARY] [--data FOLDER] [SUITE ...]

The exit status is 1 if any answer disagrees. A missed speed target is reported, and is no failure.
"""

import argparse
import dataclasses
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import data
import numpy as np
import peers
import pyarrow.parquet as pq
from beyond_memory import BeyondMemory
from data import Split
from distributions import Distributions
from neighbours import Neighbours
from ours import Warpframe, pipeline_sql, quoted
from relational import Relational
from report import Report, print_memory, print_row
from serving import Serving
from sklearn.metrics import roc_auc_score
from toolkit import Toolkit
from trees import Trees

from cluster import Cluster

AUC_TOLERANCE = 0.001
# For inertia, retained variance and log loss: how much worse than the peer's ours may be.
RELATIVE_TOLERANCE = 0.001
RESIDENT_SHAPE = (10_000_000, 64)
KMEANS_ITERATIONS = 20


def auc(split: Split, probabilities: np.ndarray) -> float:
    return float(roc_auc_score(pq.read_table(split.test, columns=["y"])["y"], probabilities))


class Benchmark:
    def __init__(self, ours: Warpframe, options: argparse.Namespace) -> None:
        self.ours, self.folder, self.options = ours, options.data, options
        self.devices = {row["device"]: row["name"] for row in ours.rows("auto", ["SHOW DEVICES"])[0]}
        self.report = Report()
        self.relational = Relational(ours, self.folder, self.report, options.tpch_queries)
        self.serving = Serving(ours, self.folder, self.report, "gpu" in self.devices, options.serving_times)
        self.scikit_learn = functools.cache(peers.scikit_learn)
        self.reference_auc = functools.cache(lambda split: auc(split, peers.scikit_learn_once(split)))

    @functools.cached_property
    def flashlib(self) -> peers.FlashLib:
        return peers.FlashLib(self.ours.runs)

    def splits(self, *shapes: tuple[int, int], style: data.Style = "plain") -> list[Split]:
        splits = [Split(self.folder, rows, width, style) for rows, width in shapes]
        with ThreadPoolExecutor() as pool:
            list(pool.map(getattr, splits * 2, ["train"] * len(splits) + ["test"] * len(splits)))
        # Storing a model would wait for these files to reach the disk.
        os.sync()
        return splits

    def pipeline(
        self, how: str, split: Split, device: str, peer: tuple[str, float], target: float | None, cached: bool = False
    ) -> None:
        ms, probabilities = self.ours.pipeline(device, split, cached)
        found, expected = auc(split, probabilities), self.reference_auc(split)
        quality = f"AUC {found:.4f}; scikit-learn {expected:.4f}"
        self.report.compare(
            f"pipeline, {how}, {split}", ms, peer, target, quality, abs(found - expected) <= AUC_TOLERANCE
        )

    def gpu_peer(self, split: Split, resident: bool = False) -> tuple[str, float]:
        return "FlashLib", self.flashlib.pipeline(split, resident)[0]

    def cpu_peer(self, split: Split) -> tuple[str, float]:
        return "scikit-learn", self.scikit_learn(split)[0]

    def gpu(self) -> None:
        for split, target in zip(self.splits((1_000_000, 64), (10_000_000, 64)), (4, 6), strict=True):
            self.pipeline("Parquet, gpu", split, "gpu", self.gpu_peer(split), target)
            self.pipeline("cached, gpu", split, "gpu", self.gpu_peer(split, resident=True), 3, cached=True)

    def auto(self) -> None:
        for split in self.splits((5_000, 64), (100_000, 64), (100_000, 256)):
            faster = min(self.cpu_peer(split), self.gpu_peer(split), key=lambda peer: peer[1])
            self.pipeline("Parquet, auto", split, "auto", faster, 3)

    def cpu(self) -> None:
        for split in self.splits((100_000, 64), (1_000_000, 64)):
            self.pipeline("Parquet, cpu", split, "cpu", self.cpu_peer(split), 4)

    def memory(self) -> None:
        for split in self.splits((1_000_000, 64), (10_000_000, 64)):
            for device in self.devices:
                peak = self.ours.peak_bytes(device, pipeline_sql(quoted(split.train), quoted(split.test)))
                print_memory(f"{device}, {split}", peak / split.decoded_train_bytes)

    def resident(self) -> None:
        path = data.whole(self.folder, *RESIDENT_SHAPE)
        rows, labels = self.flashlib.rows_and_labels(path)

        def measure(name: str, train: str, score: str, metric: str, peer: tuple[float, float], target: float) -> None:
            cache = f"CACHE TABLE t AS FROM {quoted(path)}"
            ms, results = self.ours.timed("gpu", [cache], [f"TRAIN {train} FROM t"], [score])
            found, expected = results[-1]["score"], peer[1]
            worse_by = (expected - found if metric == "variance kept" else found - expected) / expected
            quality = f"{metric} {found:.5g}; FlashLib {expected:.5g}"
            workload = "{}, cached, {:,} x {}".format(name, *RESIDENT_SHAPE)
            self.report.compare(workload, ms, ("FlashLib", peer[0]), target, quality, worse_by <= RELATIVE_TOLERANCE)

        for clusters, target in ((16, 2), (1024, 1)):
            measure(
                f"k-means, k = {clusters}",
                f"kmeans(n_clusters => {clusters}, init => 'first', max_iter => {KMEANS_ITERATIONS}, tol => 0)"
                " INTO m EXCLUDE (y)",
                "SELECT inertia / rows AS score FROM EVALUATE(m, t)",
                "inertia per row",
                self.flashlib.kmeans(rows, clusters, KMEANS_ITERATIONS),
                target,
            )
        measure(
            "PCA",
            f"pca(n_components => {peers.COMPONENTS}) INTO m EXCLUDE (y)",
            "SELECT sum(value) AS score FROM MODEL_PARAMETERS(m) WHERE parameter = 'explained_variance_ratio'",
            "variance kept",
            self.flashlib.pca(rows),
            2,
        )
        measure(
            "logistic regression",
            "logistic_regression(max_iter => 200) INTO m TARGET y",
            "SELECT log_loss AS score FROM EVALUATE(m, t)",
            "log loss",
            self.flashlib.logistic_regression(rows, labels),
            2,
        )

    def files(self) -> None:
        for split in self.splits((1_000_000, 64), style="zstd") + self.splits((1_000_000, 64), style="compressible"):
            self.pipeline("Parquet, gpu", split, "gpu", self.gpu_peer(split), None)

    def cold(self) -> None:
        (split,) = self.splits((1_000_000, 64))
        for device, compiled in (("auto", True), ("gpu", True), ("gpu", False)):
            kernels = "" if device == "auto" else ", kernels on disk" if compiled else ", no kernels on disk"
            ms = self.ours.cold(device, split, compiled)
            print_row(f"pipeline, new process, {device}{kernels}, {split}", f"{ms:.1f}", *[""] * 5)

    def csv(self) -> None:
        ours = dataclasses.replace(self.ours, runs=peers.CSV_RUNS)
        for path in (data.numeric_csv(self.folder), data.mixed_csv(self.folder)):
            train = f"TRAIN logistic_regression(max_iter => 200) INTO m TARGET y FROM STANDARDIZE({quoted(path)})"
            ms, results = ours.timed("auto", [], [train], [f"FROM EVALUATE(m, {quoted(path)})"])
            found, (peer_ms, expected) = results[-1]["log_loss"], peers.pandas_and_scikit_learn(path)
            workload = f"TRAIN from {path.stat().st_size / 1e9:.1f} GB of {path.stem} CSV, auto"
            quality = f"log loss {found:.5f}; scikit-learn {expected:.5f}"
            agrees = found <= expected * (1 + RELATIVE_TOLERANCE)
            self.report.compare(workload, ms, ("pandas and scikit-learn", peer_ms), 2, quality, agrees)

    def start(self) -> None:
        def process_ms(program: str | Path) -> float:
            command = [str(program), "-c", "SELECT 1"]
            return peers.median_ms(lambda: subprocess.run(command, capture_output=True, check=True), 51)[0]

        ms, duckdb = process_ms(self.ours.binary), peers.duckdb_shell()
        peer_ms = duckdb and process_ms(duckdb)
        peer = ["DuckDB", f"{peer_ms:.1f}", f"{peer_ms / ms:.1f}x"] if peer_ms else [""] * 3
        print_row(
            "SELECT 1, new process", f"{ms:.1f}", *peer, "under 50 ms, " + ("met" if ms < 50 else "**missed**"), ""
        )

    def trees(self) -> None:
        Trees(self.ours, self.folder, self.report, "gpu").run()

    def cpu_trees(self) -> None:
        Trees(self.ours, self.folder, self.report, "cpu").run()

    def toolkit(self) -> None:
        Toolkit(self.ours, self.folder, self.report, "gpu", self.options.rows, self.options.only).run()

    def cpu_toolkit(self) -> None:
        Toolkit(self.ours, self.folder, self.report, "cpu", self.options.rows, self.options.only).run()

    def beyond_memory(self) -> None:
        BeyondMemory(self.ours, self.folder, self.report).run()

    def cluster(self) -> None:
        Cluster(self.ours, self.folder, self.report).run()

    def tpch(self) -> None:
        self.relational.tpch()

    def tpch_auto(self) -> None:
        self.relational.tpch_auto()

    def operations(self) -> None:
        self.relational.operations()

    def features(self) -> None:
        self.relational.features(self.flashlib)

    def distributions(self) -> None:
        suite = Distributions(self.ours, self.folder, self.report, "gpu")
        for job in (suite.calibration, suite.natural, suite.weibull, suite.formula):
            job()

    def cpu_distributions(self) -> None:
        suite = Distributions(self.ours, self.folder, self.report, "cpu")
        for job in (suite.calibration, suite.weibull, suite.formula, suite.ngboost):
            job()

    def neighbours(self) -> None:
        Neighbours(self.ours, self.folder, self.report, "gpu", self.options.only).run()

    def cpu_neighbours(self) -> None:
        Neighbours(self.ours, self.folder, self.report, "cpu", self.options.only).run()

    def embedded(self) -> None:
        self.serving.embedded()

    def flight(self) -> None:
        self.serving.flight()

    def load(self) -> None:
        self.serving.load()


SUITES = ["gpu", "auto", "resident", "cpu", "memory", "files", "cold", "csv", "start", "trees", "cpu_trees"]
SUITES += ["tpch", "tpch_auto", "operations", "features", "embedded", "flight", "load", "toolkit", "cpu_toolkit"]
SUITES += ["beyond_memory", "cluster", "distributions", "cpu_distributions", "neighbours", "cpu_neighbours"]
SUITES_WITHOUT_A_GPU = ["cpu", "memory", "csv", "start", "cpu_trees", "embedded", "flight", "load", "cpu_toolkit"]
SUITES_WITHOUT_A_GPU += ["cpu_distributions", "cpu_neighbours"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; by default all that can run"
    )
    parser.add_argument("--warpframe", type=Path, default=shutil.which("warpframe"), help="a release build")
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()) / "warpframe-benchmark")
    parser.add_argument("--runs", type=int, default=9, help="timed runs for each median")
    parser.add_argument("--tpch-queries", type=Path, help="what `cargo run --example tpch_queries` prints")
    parser.add_argument("--serving-times", type=Path, help="a release build of the example serving_times")
    parser.add_argument(
        "--only", default="", help="a regular expression that picks the toolkit's or the neighbours' workloads"
    )
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the toolkit's tables")
    arguments = parser.parse_args()
    if arguments.warpframe is None:
        parser.error("warpframe is not on the PATH; name it with --warpframe")
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(sorted(unknown))}")

    arguments.data.mkdir(parents=True, exist_ok=True)
    models = tempfile.TemporaryDirectory(dir=arguments.data)
    benchmark = Benchmark(Warpframe(arguments.warpframe, arguments.runs, Path(models.name)), arguments)
    print("; ".join(f"{device}: {name}" for device, name in benchmark.devices.items()) + "\n")
    print_row("workload", "Warpframe, ms", "peer", "peer, ms", "ratio", "target", "quality")
    print_row(*["---"] * 7)
    for name in arguments.suites or (SUITES if "gpu" in benchmark.devices else SUITES_WITHOUT_A_GPU):
        getattr(benchmark, name)()
    return 1 if benchmark.report.disagreements else 0


if __name__ == "__main__":
    sys.exit(main())
