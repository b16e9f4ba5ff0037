"""Joins, grouping, sorting and windows against DuckDB on all cores."""

import dataclasses
import json
import math
import runpy
import statistics
import subprocess
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import peers
import pyarrow as pa
import pyarrow.parquet as pq
from ours import Warpframe, quoted
from report import Report, print_row
from sklearn.metrics import roc_auc_score

ROOT = Path(__file__).parent.parent
TPCH_SCALE = 10
TPCH_TABLES = ["region", "nation", "part", "supplier", "partsupp", "customer", "orders", "lineitem"]
RUNS = 3
FACT_ROWS, KEYS = 100_000_000, 10_000_000
SHOPPERS = 2_000_000
AUC_TOLERANCE = 0.001
# Each job, and a query on its result `r` that both sides must agree on.
OPERATIONS = {
    "grouping by 100 keys": (
        "SELECT few, count(*) AS n, sum(x) AS total FROM facts GROUP BY few",
        "sum(few * n * total)",
    ),
    "grouping by 10M keys": (
        "SELECT k, count(*) AS n, sum(x) AS total FROM facts GROUP BY k",
        "sum(k % 7 * n * total)",
    ),
    "joining to 10M rows": ("SELECT x, y FROM facts JOIN dimension USING (k)", "sum(x * y)"),
    "sorting": ("SELECT x, k FROM facts ORDER BY x", "sum(x * k) FILTER (WHERE position < 1000)"),
    "a moving average": (
        "SELECT id, avg(x) OVER (PARTITION BY few ORDER BY id ROWS BETWEEN 29 PRECEDING AND CURRENT ROW) AS mean FROM facts",
        "sum(mean * mean * (id % 7))",
    ),
}


def agree(found: Sequence[dict[str, Any]], expected: Sequence[Sequence[Any]]) -> bool:
    """DataFusion cuts a decimal mean off after six places, where DuckDB gives a float."""

    def is_same(a: Any, b: Any) -> bool:
        return (
            math.isclose(float(a), b, rel_tol=1e-9, abs_tol=2e-6)
            if isinstance(b, float | Decimal)
            else str(a) == str(b)
        )

    # Rows that tie in ORDER BY may come in either order.
    rows = [sorted(side, key=lambda row: str(row[0])) for side in ([list(row.values()) for row in found], expected)]
    return len(found) == len(expected) and all(all(map(is_same, a, b)) for a, b in zip(*rows, strict=True))


def timed(connection: Any, query: str) -> tuple[float, Any]:
    return peers.median_ms(lambda: connection.execute(query).fetchall(), RUNS)


@dataclasses.dataclass
class Relational:
    ours: Warpframe
    folder: Path
    report: Report
    queries_file: Path | None

    def duckdb(self, tables: dict[str, Path], kind: str) -> Any:
        import duckdb

        connection = duckdb.connect(config={"autoinstall_known_extensions": False})
        for name, path in tables.items():
            connection.execute(f"CREATE {kind} {name} AS FROM {quoted(path)}")
        return connection

    def each(
        self, device: str, before: Sequence[str], queries: Sequence[str]
    ) -> list[tuple[float, list[dict[str, Any]]]]:
        """For each query its median milliseconds, after one untimed run, and its rows."""
        opening = "SET warpframe.require_gpu = true" if device == "gpu" else "SHOW DEVICES"
        rounds = [
            statement
            for query in queries
            for statement in [query] * RUNS + ["SELECT 0 AS parting", query, "SELECT 0 AS parting"]
        ]
        rows, times = self.ours.rows(device, [opening, *before, *rounds])
        ends = [at for at, row in enumerate(rows) if "parting" in row]
        timings = np.reshape(times[-len(rounds) :], (len(queries), -1))[:, [*range(1, RUNS), RUNS + 1]]
        return [
            (statistics.median(ms), rows[a + 1 : b]) for ms, a, b in zip(timings, ends[::2], ends[1::2], strict=True)
        ]

    def tpch_inputs(self) -> tuple[dict[str, Path], list[str]]:
        folder = self.folder / f"tpch-{TPCH_SCALE}"
        tables = {name: folder / f"{name}.parquet" for name in TPCH_TABLES}
        if not all(path.exists() for path in tables.values()):
            subprocess.run(
                ["tpchgen-cli", "parquet", "-s", str(TPCH_SCALE), "--output-dir", folder],
                check=True,
                capture_output=True,
            )
        command = ["cargo", "run", "--quiet", "--example", "tpch_queries"]
        return tables, json.loads(
            self.queries_file.read_text() if self.queries_file else subprocess.check_output(command, cwd=ROOT)
        )

    def tpch(self) -> None:
        tables, queries = self.tpch_inputs()
        for how, own_kind, kind, target in (
            ("cached", "CACHE TABLE", "TABLE", 8),
            ("Parquet", "CREATE VIEW", "VIEW", 3),
        ):
            before = [f"{own_kind} {name} AS FROM {quoted(path)}" for name, path in tables.items()]
            found, connection = self.each("gpu", before, queries), self.duckdb(tables, kind)
            expected = [timed(connection, query) for query in queries]
            wrong = [
                number for number, (a, b) in enumerate(zip(found, expected, strict=True), 1) if not agree(a[1], b[1])
            ]
            ratios = [b[0] / a[0] for a, b in zip(found, expected, strict=True)]
            quality = (
                f"queries {wrong} differ"
                if wrong
                else f"same rows; least ratio {min(ratios):.1f}x, query {np.argmin(ratios) + 1}"
            )
            total, peer_total = (sum(ms for ms, _ in side) for side in (found, expected))
            self.report.compare(
                f"TPC-H SF{TPCH_SCALE}, {how}", total, ("DuckDB", peer_total), target, quality, not wrong
            )

    def tpch_auto(self) -> None:
        tables, queries = self.tpch_inputs()
        before = [f"CREATE VIEW {name} AS FROM {quoted(path)}" for name, path in tables.items()]
        auto, cpu = ([ms for ms, _ in self.each(device, before, queries)] for device in ("auto", "cpu"))
        least = min(b / a for a, b in zip(auto, cpu, strict=True))
        verdict = "no query 10% slower, " + ("met" if least >= 1 / 1.1 else "**missed**")
        cells = [f"{sum(auto):.1f}", "our CPU", f"{sum(cpu):.1f}", f"{sum(cpu) / sum(auto):.1f}x", verdict]
        print_row(f"TPC-H SF{TPCH_SCALE}, Parquet, auto", *cells, f"least ratio {least:.2f}x")

    def operations(self) -> None:
        tables, rng = (
            {name: self.folder / f"{name}.parquet" for name in ("facts", "dimension")},
            np.random.default_rng(0),
        )
        if not tables["dimension"].exists():
            # The keys are far apart, so that neither side can use them as positions.
            keys = rng.integers(0, 1 << 62, KEYS)
            facts: dict[str, Any] = {"id": rng.permutation(FACT_ROWS), "few": rng.integers(0, 100, FACT_ROWS)}
            facts |= {"k": keys[rng.integers(0, KEYS, FACT_ROWS)], "x": rng.random(FACT_ROWS)}
            for name, columns in (("facts", facts), ("dimension", {"k": keys, "y": rng.random(KEYS)})):
                self.folder.mkdir(parents=True, exist_ok=True)
                pq.write_table(pa.table(columns), tables[name], compression="none", use_dictionary=False)
        connection = self.duckdb(tables, "TABLE")
        before = [f"CACHE TABLE {name} AS FROM {quoted(path)}" for name, path in tables.items()]
        for job, (query, summary) in OPERATIONS.items():
            first_rows = "(SELECT *, row_number() OVER () AS position FROM (FROM r LIMIT 1000))"
            check = f"SELECT {summary} AS summary FROM {first_rows if 'position' in summary else 'r'}"
            ms, found = dataclasses.replace(self.ours, runs=RUNS).timed(
                "gpu", before, [f"CACHE TABLE r AS {query}"], [check]
            )
            peer_ms, _ = timed(connection, f"CREATE OR REPLACE TABLE r AS {query}")
            agrees = agree(found, connection.execute(check).fetchall())
            self.report.compare(
                f"{job}, cached, {FACT_ROWS:,} rows", ms, ("DuckDB", peer_ms), 8, "same checksum", agrees
            )

    def features(self, flashlib: peers.FlashLib) -> None:
        """examples/features.sql, on many more events."""
        folder = self.folder / "shop"
        if not (folder / "shoppers.parquet").exists():
            folder.mkdir(parents=True, exist_ok=True)
            shop = runpy.run_path(str(ROOT / "examples/data/generate.py"))["shop"]
            for name, table in shop(np.random.default_rng(0), SHOPPERS).items():
                pq.write_table(table, folder / f"{name}.parquet")
        script = (ROOT / "examples/features.sql").read_text().replace("'examples/data", quoted(folder)[:-1])
        *work, evaluate, _ = script[script.index("CACHE TABLE") :].split(";")
        ms, results = dataclasses.replace(self.ours, runs=RUNS).timed("gpu", [], work, [evaluate])
        connection, torch = self.duckdb({}, "VIEW"), flashlib.torch

        def peer() -> tuple[Any, Any]:
            columns = connection.execute(work[0].removeprefix("CACHE TABLE features AS")).fetchnumpy()
            on_gpu = {name: torch.from_numpy(values).cuda() for name, values in columns.items()}
            tests, labels = on_gpu.pop("shopper_id") % 5 == 0, on_gpu.pop("has_left").float()
            rows = torch.stack([values.float() for values in on_gpu.values()], dim=1)
            deviation, mean = torch.std_mean(rows[~tests], dim=0)
            rows = (rows - mean) / deviation
            model = flashlib.flashlib.LogisticRegression(max_iter=100).fit(rows[~tests], labels[~tests])
            return labels[tests].cpu(), model.predict_proba(rows[tests])[:, 1].cpu()

        peer_ms, scores = peers.median_ms(peer, RUNS)
        found, expected = results[-1]["roc_auc"], roc_auc_score(*scores)
        workload = (
            f"features of {pq.read_metadata(folder / 'events.parquet').num_rows:,} events, training and scores, Parquet"
        )
        quality = f"AUC {found:.4f}; the peer {expected:.4f}"
        self.report.compare(
            workload, ms, ("DuckDB and FlashLib", peer_ms), 5, quality, abs(found - expected) <= AUC_TOLERANCE
        )
