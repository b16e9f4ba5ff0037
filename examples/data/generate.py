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


def loans(rng: np.random.Generator, rows: int) -> str:
    """As a European spreadsheet saves it: a byte order mark, semicolons, decimal commas, and gaps of several kinds."""
    income, years = rng.lognormal(10.5, 0.5, rows), rng.integers(0, 30, rows)
    amount, purpose = rng.lognormal(9, 0.7, rows), rng.choice(["car", "home", "business", "travel"], rows)
    risk = 2 * np.log(amount / income) + 3 - 0.08 * years + 1.5 * (purpose == "business") + rng.normal(0, 1, rows)
    lines = ["\ufeffLoan_ID;Income;Years employed;Amount;Purpose;Defaulted"]
    for row in range(rows):
        earned = f"{income[row]:.2f}".replace(".", ",") if rng.random() > 0.06 else rng.choice(["", "NA"])
        employed = years[row] if rng.random() > 0.1 else "N/A"
        lines.append(
            f"{row};{earned};{employed};{amount[row]:.0f}; {purpose[row]};{'yes' if risk[row] > 0.5 else 'no'}"
        )
    return "\r\n".join(lines) + "\r\n"


def reviews(rng: np.random.Generator, rows: int) -> pa.Table:
    """A "not" turns a word around, which only pairs of words can tell."""
    things = ["the coffee", "the café", "delivery", "the staff", "our room", "breakfast"]
    words = [["awful", "slow", "rude", "cold", "dirty"], ["great", "friendly", "fresh", "quick", "lovely"]]

    def remark(is_good: bool) -> str:
        is_turned = rng.random() < 0.4
        return f"{rng.choice(things)} was {'not ' * is_turned}{rng.choice(words[is_good != is_turned])}.".capitalize()

    liked = rng.random(rows) < 0.6
    texts = [" ".join(remark(bool(own != (rng.random() < 0.1))) for _ in range(3)) for own in liked]
    return pa.table({"review_id": np.arange(rows), "text": texts, "liked": liked})


def sales(rng: np.random.Generator, stores: int, weeks: int) -> pa.Table:
    """Each store has its own base, and its own response to the price."""
    store, week = np.divmod(np.arange(stores * weeks), weeks)
    price, promo = rng.uniform(2, 6, len(store)).round(2), rng.random(len(store)) < 0.25
    sold = rng.uniform(300, 900, stores)[store] - rng.uniform(5, 45, stores)[store] * price + 60 * promo
    return pa.table({"store": store, "week": week, "price": price, "promo": promo, "sales": rng.poisson(sold)})


def machines(rng: np.random.Generator, rows: int) -> pa.Table:
    """Heat shortens a life. One maker's machines fail at random, and the other's wear out."""
    heat, maker, watched = rng.uniform(30, 90, rows).round(), rng.choice(["a", "b"], rows), rng.uniform(100, 1200, rows)
    life = 2500 * np.exp(-heat / 40) * rng.weibull(np.where(maker == "a", 1.0, 4.0))
    return pa.table(
        {"heat": heat, "maker": maker, "days": np.ceil(np.minimum(life, watched)), "failed": life < watched}
    )


def main() -> None:
    rng = np.random.default_rng(1)
    tables = {"train": accounts(rng, 1, 2000), "test": accounts(rng, 2001, 500), "points": points(rng, 800)}
    more = {"reviews": reviews(np.random.default_rng(3), 1200), "sales": sales(np.random.default_rng(4), 40, 52)}
    more["machines"] = machines(np.random.default_rng(6), 2000)
    for name, table in (tables | shop(np.random.default_rng(2), 300) | more).items():
        pq.write_table(table, HERE / f"{name}.parquet", use_dictionary=False, compression="zstd")
    pyarrow.csv.write_csv(customers(rng, 600), HERE / "customers.csv")
    (HERE / "loans.csv").write_bytes(loans(np.random.default_rng(5), 700).encode())


if __name__ == "__main__":
    main()
