"""Times Warpframe through its command, in one warm process for each measurement."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from data import Split

DERIVED = [
    *(f"x{j} * x{j}" for j in range(8)),
    "x0 * x1",
    "x2 * x3",
    "x0 / (abs(x2) + 1)",
    "ln(1 + abs(x3))",
]


def quoted(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"


def pipeline_sql(train: str, test: str) -> list[str]:
    """The second statement leaves every test probability in host memory."""
    derived = ", ".join(f"{expression} AS d{number}" for number, expression in enumerate(DERIVED))
    steps = f"|> CALL standardize() |> EXTEND {derived} |> CALL pca(n_components => 16)"
    return [
        f"TRAIN logistic_regression(max_iter => 200) INTO m TARGET y FROM {train} {steps}",
        f"CREATE OR REPLACE TABLE scores AS SELECT probability FROM PREDICT(m, {test})",
    ]


@dataclass
class Warpframe:
    binary: Path
    runs: int
    models: Path
    warm_up_runs: int = 2
    options: Sequence[str] = ()

    def command(self, device: str, statements: Sequence[str]) -> list[str]:
        options = ["--device", device, "--models", str(self.models), "--format", "json", "--timing"]
        return [str(self.binary), *options, *self.options, "-c", ";\n".join(statements)]

    def rows(self, device: str, statements: Sequence[str]) -> tuple[list[dict[str, Any]], list[float]]:
        """All the statements' result rows, and each statement's milliseconds."""
        done = subprocess.run(self.command(device, statements), capture_output=True, text=True, check=False)
        if done.returncode != 0:
            said = [line for line in done.stderr.splitlines() if not line.startswith("Time: ")]
            raise RuntimeError("\n".join(said) or f"exit status {done.returncode}")
        times = [float(line.split()[1]) for line in done.stderr.splitlines() if line.startswith("Time: ")]
        return [json.loads(line) for line in done.stdout.splitlines()], times

    def timed(
        self, device: str, before: Sequence[str], work: Sequence[str], after: Sequence[str]
    ) -> tuple[float, list[dict[str, Any]]]:
        """The median milliseconds of `work`, and all result rows."""
        # SHOW DEVICES opens the GPU, as the shell does when it starts.
        opening = {"gpu": ["SET warpframe.require_gpu = true"], "auto": ["SHOW DEVICES"], "cpu": []}[device]
        repeated = [*work] * (self.warm_up_runs + self.runs)
        closing = ["SET warpframe.require_gpu = false", *after]
        rows, times = self.rows(device, [*opening, *before, *repeated, *closing])
        timed = times[-len(closing) - self.runs * len(work) : -len(closing)]
        return statistics.median(np.reshape(timed, (self.runs, -1)).sum(axis=1)), rows

    def pipeline(self, device: str, split: Split, cached: bool = False) -> tuple[float, np.ndarray]:
        """The median milliseconds, and the test probabilities of the last run."""
        train, test = quoted(split.train), quoted(split.test)
        before = [f"CACHE TABLE train AS FROM {train}", f"CACHE TABLE test AS FROM {test}"] if cached else []
        work = pipeline_sql("train", "test") if cached else pipeline_sql(train, test)
        with tempfile.TemporaryDirectory() as folder:
            scores = Path(folder) / "scores.parquet"
            after = ["SET datafusion.execution.target_partitions = 1", f"COPY scores TO {quoted(scores)}"]
            ms, _ = self.timed(device, before, work, after)
            return ms, pq.read_table(scores)["probability"].to_numpy()

    def peak_bytes(self, device: str, work: Sequence[str]) -> int:
        """For one run of `work`: the device pool's peak, or the whole process's peak resident size."""
        if device == "gpu":
            return int(self.rows(device, [*work, "SHOW DEVICES"])[0][-1]["memory_peak"])
        # A child's peak starts from its parent's size, so the parent is a new, small interpreter.
        launcher = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], capture_output=True, check=True);"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        return 1024 * int(subprocess.check_output([sys.executable, "-c", launcher, *self.command(device, work)]))

    def cold(self, device: str, split: Split, compiled: bool) -> float:
        """Milliseconds for a new process to run the pipeline once and exit."""
        command = self.command(device, pipeline_sql(quoted(split.train), quoted(split.test)))
        with tempfile.TemporaryDirectory() as cache:
            times = []
            for _ in range(4 if compiled else 1):
                started = time.perf_counter()
                subprocess.run(
                    command, env=os.environ | {"WARPFRAME_CACHE_DIR": cache}, capture_output=True, check=True
                )
                times.append((time.perf_counter() - started) * 1e3)
        return statistics.median(times[1:] or times)
