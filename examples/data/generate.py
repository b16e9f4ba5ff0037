"""Writes the examples' data, all of it synthetic: python3 examples/data/generate.py"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

HERE = Path(__file__).parent


def accounts(rng: np.random.Generator, first_id: int, rows: int) -> pa.Table:
    """Twenty measurements of different sizes that follow six hidden factors, and a label."""
    shape = np.random.default_rng(0)
    factors = rng.standard_normal((rows, 6))
    x = factors @ shape.standard_normal((6, 20)) + 0.5 * rng.standard_normal((rows, 20))
    x = (x * shape.uniform(0.5, 20, 20) + shape.uniform(-50, 50, 20)).round(2).astype(np.float32)
    risk = 1.5 * factors[:, 0] - factors[:, 1] + 0.5 * factors[:, 2] + 0.6 * rng.standard_normal(rows)
    columns = {"id": np.arange(first_id, first_id + rows)} | {f"x{j}": x[:, j] for j in range(20)}
    return pa.table(columns | {"y": (risk > 0.8).astype(np.int32)})


def points(rng: np.random.Generator, rows: int) -> pa.Table:
    angle = rng.integers(0, 8, rows) * np.pi / 4
    x, y = 10 * np.stack([np.cos(angle), np.sin(angle)]) + rng.standard_normal((2, rows))
    return pa.table({"x": x.round(3), "y": y.round(3)})


def customers(rng: np.random.Generator, rows: int) -> pa.Table:
    group = rng.integers(0, 5, rows)
    age = (np.array([23, 31, 44, 52, 69])[group] + rng.normal(0, 3, rows)).round()
    income = (np.array([24, 78, 45, 120, 36])[group] * 1000 + rng.normal(0, 6000, rows)).round(-2)
    plan = rng.choice(["basic", "plus", "family"], rows)
    extra = np.select([plan == "plus", plan == "family"], [120.0, 300.0])
    spend = (0.004 * income + 2 * age + extra + rng.normal(0, 25, rows)).round(2)
    return pa.table(
        {
            "customer_id": np.arange(1, rows + 1),
            "age": pa.array(age.astype(np.int64), mask=rng.random(rows) < 0.03),
            "income": income.astype(np.int64),
            "plan": plan,
            "spend": spend,
        }
    )


def shop(rng: np.random.Generator, shoppers: int) -> dict[str, pa.Table]:
    """About 25 purchases for each shopper, in the order of their times. Those who buy little tend to leave."""
    keenness, products = rng.lognormal(0, 0.4, shoppers), max(shoppers // 20, 30)
    buyers = rng.permutation(np.repeat(np.arange(shoppers), rng.poisson(23 * keenness)))
    seconds = 1_700_000_000 + np.sort(rng.integers(0, 365 * 86400, len(buyers)))
    events = {"shopper_id": buyers, "product_id": rng.integers(0, products, len(buyers), dtype=np.int32)}
    amounts = (rng.lognormal(3, 0.5, len(buyers)) * keenness[buyers]).round(2)
    departments = rng.choice(["food", "garden", "home and kitchen", "toys"], products)
    has_left = np.log(keenness) + rng.normal(0, 0.25, shoppers) < -0.2
    return {
        "events": pa.table(events | {"amount": amounts, "bought": seconds.astype("datetime64[s]")}),
        "products": pa.table({"product_id": np.arange(products, dtype=np.int32), "department": departments}),
        "shoppers": pa.table({"shopper_id": np.arange(shoppers), "has_left": has_left}),
    }


def main() -> None:
    rng = np.random.default_rng(1)
    tables = {"train": accounts(rng, 1, 2000), "test": accounts(rng, 2001, 500), "points": points(rng, 800)}
    for name, table in (tables | shop(np.random.default_rng(2), 300)).items():
        pq.write_table(table, HERE / f"{name}.parquet", use_dictionary=False, compression="zstd")
    pyarrow.csv.write_csv(customers(rng, 600), HERE / "customers.csv")


if __name__ == "__main__":
    main()
