"""The benchmark's inputs. They are generated once and kept in a folder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

Style = Literal["plain", "zstd", "compressible", "mixed"]

CLUSTERS = 16
CLUSTERED_COLUMNS = 8
MISSING_FRACTION = 0.05
MIXED_WIDTH = 20


def sample(rows: int, width: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Float32 columns of unit noise, the first few around one of 16 centres, and a noisy linear label."""
    offsets = np.random.default_rng(0).normal(0, 3, (CLUSTERS, CLUSTERED_COLUMNS)).astype(np.float32)
    rng = np.random.default_rng(seed)
    membership = rng.integers(0, CLUSTERS, rows)
    columns = rng.standard_normal((width, rows), dtype=np.float32)
    for column, offset in zip(columns, offsets.T, strict=False):
        column += offset[membership]
    margin = np.array([1.25, -0.85, 0.55]) @ columns[:3] + rng.normal(0, 0.75, rows)
    return columns, (margin > 0).astype(np.int32)


def numeric_table(rows: int, width: int, seed: int, style: Style) -> pa.Table:
    columns, label = sample(rows, width, seed)
    arrays = [pa.array(column) for column in columns]
    if style == "compressible":
        holes = np.random.default_rng(seed + 100)
        arrays = [
            pa.array(column.astype(np.float64).round(2), mask=holes.random(rows) < MISSING_FRACTION)
            for column in columns
        ]
    return pa.table([*arrays, label], names=[*(f"x{j}" for j in range(width)), "y"])


def write(path: Path, rows: int, width: int, seed: int, style: Style, **options: Any) -> Path:
    if not path.exists():
        table = mixed_table(rows, seed) if style == "mixed" else numeric_table(rows, width, seed, style)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".unfinished")
        pq.write_table(table, unfinished, **options)
        unfinished.rename(path)
    return path


@dataclass(frozen=True)
class Split:
    """A training file with 80% of the rows and a test file with the rest, written with pyarrow's defaults."""

    folder: Path
    rows: int
    width: int
    style: Style = "plain"

    def part(self, name: str, rows: int, seed: int) -> Path:
        path = self.folder / f"{name}-{self.rows}x{self.width}-{self.style}.parquet"
        codec = "zstd" if self.style == "zstd" else "snappy"
        return write(path, rows, self.width, seed, self.style, compression=codec)

    @property
    def train(self) -> Path:
        return self.part("train", self.rows * 4 // 5, seed=1)

    @property
    def test(self) -> Path:
        return self.part("test", self.rows // 5, seed=2)

    @property
    def decoded_train_bytes(self) -> int:
        return self.rows * 4 // 5 * (self.width * (8 if self.style == "compressible" else 4) + 4)

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.width}" + ("" if self.style == "plain" else f", {self.style}")


def whole(folder: Path, rows: int, width: int) -> Path:
    """One file for the resident workloads, whose reading is not timed."""
    path = folder / f"whole-{rows}x{width}.parquet"
    return write(path, rows, width, 1, "plain", compression="none", use_dictionary=False)


def mixed_table(rows: int, seed: int) -> pa.Table:
    """What a business exports: amounts in cents with NULLs, counts, and strings of which a few are common."""
    rng = np.random.default_rng(seed)
    amounts, counts = rng.lognormal(3, 1, (10, rows)).round(2), rng.poisson(6, (6, rows))
    codes = [np.minimum(rng.geometric(3 / levels, rows), levels) - 1 for levels in (4, 7, 12, 30)]
    margin = np.log(amounts[0]) - 3 + 0.3 * (counts[0] - 6) + np.sin(codes[3]) + (codes[1] % 2) * (amounts[1] > 20)
    columns = {f"amount{j}": pa.array(x, mask=rng.random(rows) < MISSING_FRACTION) for j, x in enumerate(amounts)}
    columns |= {f"count{j}": pa.array(count) for j, count in enumerate(counts)}
    columns |= {f"kind{j}": pa.array([f"kind {n}" for n in range(30)]).take(code) for j, code in enumerate(codes)}
    return pa.table(columns | {"y": (margin + rng.normal(0, 1, rows) > 0).astype(np.int32)})


def write_csv(path: Path, table: Callable[[], pa.Table]) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        pyarrow.csv.write_csv(table(), path.with_suffix(".unfinished"))
        path.with_suffix(".unfinished").rename(path)
    return path


def numeric_csv(folder: Path) -> Path:
    return write_csv(folder / "numeric.csv", lambda: pq.read_table(whole(folder, 1_450_000, 64)))


def mixed_csv(folder: Path) -> Path:
    return write_csv(folder / "mixed.csv", lambda: mixed_table(2_400_000, 1))
