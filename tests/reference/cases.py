"""The rows that every case reads, and the list of the cases."""

from typing import Any

import numpy as np
import pyarrow as pa

ROWS = 403
SHOWN = 12
FEATURES = "FEATURES (a, b, c, d, e, f)"

rng = np.random.default_rng(7)
hidden = rng.standard_normal((ROWS, 6)) + rng.integers(-1, 2, (ROWS, 1)) * [3, -2, 0, 1, 0, 0]
x = hidden @ (np.eye(6) + 0.3 * rng.standard_normal((6, 6))) * [1, 2, 0.5, 3, 1, 1.5] + [0, 10, -3, 0, 100, 1]
weight = rng.uniform(0.1, 3, ROWS)
amount = hidden @ [1, -2, 0.5, 0, 3, 1] + 7 + rng.standard_normal(ROWS)
flag = (hidden @ [1, 1, -1, 0, 0.5, 0] + rng.standard_normal(ROWS) > 0.5).astype(np.int32)
kind = np.digitize(hidden @ [0.5, 0, 1, -1, 0, 1] + rng.standard_normal(ROWS), [-1.5, 0, 1.5]).astype(np.int32)
# Features from 0.001 to 5,000, and one that separates the classes.
unscaled = hidden[:, :4] * [0.001, 1, 50, 5000] + [0, 0, 200, 20000]
apart = np.where(flag == 1, 1.0, -1.0) * rng.uniform(200, 900, ROWS)
# Two columns that differ by a ten-millionth, at very different sizes.
near = np.column_stack([1e6 * hidden[:, 0], 1e-4 * (hidden[:, 0] + 1e-7 * hidden[:, 1]), hidden[:, 2]])
holes = np.where(rng.random((ROWS, 3)) < 0.1, np.nan, x[:, :3])
colour = rng.choice(["blue", "green", "red"], ROWS)
# Few enough values for each to have a bin, so that binned trees are exact.
coarse = np.where(rng.random((ROWS, 4)) < [0, 0.2, 0, 0.1], np.nan, np.floor(8 * hidden[:, [0, 1, 2, 4]]))
visits = rng.poisson(np.exp(amount / 25))
# The first word is most often the colour, so that text says something about a class.
WORDS = [
    "the",
    "a",
    "cat",
    "Cat",
    "DOG",
    "dogs",
    "über",
    "Über",
    "naïve",
    "東京",
    "x_1",
    "42",
    "is",
    "not",
    "very",
    "good",
    "bad",
    "I",
    "don't",
    "été",
    "ÉTÉ",
]
note = [
    " ".join([colour[row] if flag[row] else "plain", *rng.choice(WORDS, rng.integers(0, 12))]).replace("not ", "not, ")
    for row in range(ROWS)
]
town = np.array([f"town {number}" for number in np.minimum(rng.geometric(0.3, ROWS), 12)])
counts = rng.poisson(np.exp(hidden[:, :4] / 4))
cost = rng.gamma(3, np.exp(hidden[:, 0] / 4))

cases: list[dict[str, Any]] = []


def case(name: str, sql: str, expected: Any, tolerance: float) -> None:
    cases.append({"name": name, "sql": sql, "tolerance": tolerance, "expected": np.ravel(expected).tolist()})


def parameters(name: str, train: str, fitted: dict[str, Any], tolerance: float) -> None:
    for parameter, value in fitted.items():
        select = f"SELECT value FROM MODEL_PARAMETERS(m) WHERE parameter = '{parameter}' /* cpu */"
        case(f"{name}: {parameter}", f"TRAIN {train} FROM t; {select}", value, tolerance)


def first_rows(name: str, train: str, columns: str, call: str, expected: np.ndarray, tolerance: float) -> None:
    case(name, f"TRAIN {train}; SELECT {columns} FROM {call}(m, t) WHERE id < {SHOWN}", expected[:SHOWN], tolerance)


def linear(model: Any) -> dict[str, Any]:
    return {"coef": model.coef_, "intercept": model.intercept_}


def table() -> pa.Table:
    columns: dict[str, Any] = {"id": np.arange(ROWS)} | dict(zip("abcdef", x.T, strict=True))
    for prefix, matrix in (("u", unscaled), ("n", near), ("h", holes), ("k", coarse)):
        columns |= {f"{prefix}{j}": pa.array(column, mask=np.isnan(column)) for j, column in enumerate(matrix.T)}
    columns |= {
        "apart": apart,
        "colour": colour,
        "w": weight,
        "amount": amount,
        "flag": flag,
        "kind": kind,
        "visits": visits,
        "note": note,
        "town": town,
        "cost": cost,
    }
    columns |= {f"c{j}": column for j, column in enumerate(counts.T)}
    return pa.table(columns)
