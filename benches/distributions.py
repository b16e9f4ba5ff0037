"""Distributions, survival times and formulas against XGBoost and NGBoost, from rows that are resident on the device."""

import dataclasses
import time
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from ours import quoted
from report import met, print_row
from sklearn import datasets
from sklearn.model_selection import KFold
from trees import TRAINING_RUNS, Trees

Columns = dict[str, np.ndarray]
TEST_ROWS = 50_000
DEPTH, NATURAL_RATE, NATURAL_ROUNDS, RATE, ROUNDS = 3, 0.03, 500, 0.1, 300
# NGBoost takes over a second for a round, so it gets few. Its line search lengthens its steps, and we get twice as many.
NGBOOST_ROWS, NGBOOST_ROUNDS = 20_000, 50
FORMULA = "formula => 'a * power(x, sigmoid(b * x))', init => {a: 1, b: 0}, links => {a: 'log'}"


def uniform(rows: int, width: int, seed: int) -> tuple[np.random.Generator, np.ndarray, Columns]:
    random = np.random.default_rng(seed)
    z = random.random((width, rows), dtype=np.float32)
    return random, z, {f"z{at}": column for at, column in enumerate(z)}


def friedman(rows: int, seed: int) -> Columns:
    random, z, columns = uniform(rows, 80, seed)
    mean = 10 * np.sin(np.pi * z[0] * z[1]) + 20 * (z[2] - 0.5) ** 2 + 10 * z[3] + 5 * z[4]
    return columns | {"y": mean + (1 + 2 * z[5]) * random.standard_normal(rows)}


def log_shape(z: Columns) -> np.ndarray:
    return 0.2 + 1.2 * z["z2"] - 0.6 * z["z3"]


def lifetimes(rows: int, seed: int) -> Columns:
    """About a third of them are censored."""
    random, z, columns = uniform(rows, 10, seed)
    times = np.exp(0.5 + z[0] - 0.8 * z[1] + 0.4 * z[4]) * random.weibull(np.exp(log_shape(columns)))
    ends = random.exponential(4.7, rows)
    return columns | {"y": np.minimum(times, ends), "seen": times <= ends}


def curves(rows: int, seed: int, span: tuple[float, float], noise: float) -> Columns:
    random, z, columns = uniform(rows, 10, seed)
    a, b, x = np.exp(0.4 + z[0] - 0.5 * z[1]), 0.3 + np.sin(2 * z[2]) - 0.6 * z[3], random.uniform(*span, rows)
    return columns | {"x": x, "y": a * x ** (1 / (1 + np.exp(-b * x))) + noise * random.standard_normal(rows)}


def matrix(columns: Columns) -> np.ndarray:
    return np.column_stack([values for name, values in columns.items() if name.startswith("z")])


def rmse(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.sqrt(np.mean((found - expected) ** 2)))


def tree_options(rounds: int, rate: float) -> str:
    return f"n_estimators => {rounds}, learning_rate => {rate}, max_depth => {DEPTH}"


class Distributions(Trees):
    def fit(self, train: str, rows: Columns, test: Columns, options: str = "", runs: int = TRAINING_RUNS) -> Any:
        """The milliseconds, EVALUATE's scores, and PREDICT's columns."""
        paths = [self.folder / f"distributions-{name}.parquet" for name in ("train", "test", "predicted")]
        pq.write_table(pa.table(rows), paths[0])
        pq.write_table(pa.table(test), paths[1])
        source, tested, predicted = map(quoted, paths)
        after = [f"COPY (FROM PREDICT(m, {tested} {options})) TO {predicted}", f"FROM EVALUATE(m, {tested})"]
        ours = dataclasses.replace(self.ours, runs=runs, warm_up_runs=int(self.device == "gpu"))
        ms, results = ours.timed(self.device, [f"CACHE TABLE t AS FROM {source}"], [f"TRAIN {train} FROM t"], after)
        table = pq.read_table(paths[2])
        return ms, results[-1], {name: table[name].to_numpy() for name in table.column_names}

    def boosted(self, rows: Columns, rounds: int, options: dict[str, Any], objective: Any = None, **labels: Any) -> Any:
        """XGBoost's milliseconds, and a function that gives its margins."""
        import xgboost

        features, labels = self.arrays.asarray(matrix(rows)), {k: self.arrays.asarray(v) for k, v in labels.items()}
        options = options | {"max_depth": DEPTH, "device": "cuda" if self.device == "gpu" else "cpu"}
        ms, model = self.timed(
            lambda: xgboost.train(options, xgboost.QuantileDMatrix(features, **labels), rounds, obj=objective),
            TRAINING_RUNS,
        )

        def margins(test: Columns, used: int = rounds) -> np.ndarray:
            found = model.inplace_predict(
                self.arrays.asarray(matrix(test)), iteration_range=(0, used), predict_type="margin"
            )
            return np.asarray(found.tolist())

        return ms, margins

    def calibration(self) -> None:
        train = f"natural_boosting({tree_options(NATURAL_ROUNDS, NATURAL_RATE)}) INTO m TARGET y"
        ms, scores, found = self.fit(
            train, friedman(90_000, 0), friedman(TEST_ROWS, 1), ", quantiles => [0.05, 0.95]", 1
        )
        covered = np.mean((found["quantile_0_05"] <= found["y"]) & (found["y"] <= found["quantile_0_95"]))
        target = f"NLL 2.12 and 88 to 92%, {met(scores['nll'] <= 2.12 and 0.88 <= covered <= 0.92)}"
        quality = f"NLL {scores['nll']:.4f}; 90% intervals cover {covered:.1%}"
        print_row(f"natural boosting, {self.device}, 90,000 x 80", f"{ms:.1f}", "", "", "", target, quality)

    def natural(self) -> None:
        rows, test = friedman(900_000, 0), friedman(TEST_ROWS, 1)
        peer_ms, margins = self.boosted(rows, 2 * NATURAL_ROUNDS, {"eta": NATURAL_RATE}, label=rows["y"])
        train = f"natural_boosting({tree_options(NATURAL_ROUNDS, NATURAL_RATE)}) INTO m TARGET y"
        ms, scores, _ = self.fit(train, rows, test)
        # Only half of our trees are for the mean.
        expected = rmse(margins(test, NATURAL_ROUNDS), test["y"])
        quality = (
            f"NLL {scores['nll']:.4f}, RMSE {scores['rmse']:.3f}; XGBoost's first {NATURAL_ROUNDS} trees {expected:.3f}"
        )
        name = f"natural boosting, {self.device}, 900,000 x 80"
        self.report.compare(name, ms, ("XGBoost", peer_ms), 2, quality, scores["rmse"] <= 1.02 * expected)

    def weibull(self) -> None:
        rows, test = lifetimes(200_000, 0), lifetimes(TEST_ROWS, 1)
        options = {"objective": "survival:aft", "aft_loss_distribution": "extreme", "eta": RATE}
        options |= {"aft_loss_distribution_scale": float(np.exp(-log_shape(rows).mean()))}
        upper = np.where(rows["seen"], rows["y"], np.inf)
        peer_ms, margins = self.boosted(rows, ROUNDS, options, label_lower_bound=rows["y"], label_upper_bound=upper)
        # XGBoost gets the one shape that suits the test rows best.
        shapes, log_ratios = np.linspace(0.5, 3, 101)[:, None], np.log(test["y"]) - margins(test)
        surprises = np.exp(shapes * log_ratios) - test["seen"] * (shapes * log_ratios + np.log(shapes / test["y"]))
        train = f"weibull_boosting(event => 'seen', {tree_options(ROUNDS, RATE)}) INTO m TARGET y"
        ms, scores, found = self.fit(train, rows, test)
        expected, recovered = surprises.mean(1).min(), np.corrcoef(np.log(found["parameter_shape"]), log_shape(found))
        quality = f"NLL {scores['nll']:.4f}; XGBoost {expected:.4f}; the log shape's correlation {recovered[0, 1]:.3f}"
        agrees = scores["nll"] < expected and recovered[0, 1] >= 0.98
        name, target = f"Weibull boosting, {self.device}, 200,000 x 10", 1 if self.device == "gpu" else None
        self.report.compare(name, ms, ("XGBoost", peer_ms), target, quality, agrees)

    def formula(self) -> None:
        rows, test, xp = curves(200_000, 0, (0.25, 2.5), 0.05), curves(TEST_ROWS, 1, (3, 5), 0), self.arrays
        x, y = xp.asarray(rows["x"]), xp.asarray(rows["y"])

        def steps(margins: np.ndarray, _: Any) -> tuple[Any, Any]:
            log_a, b = xp.asarray(margins).T
            power = 1 / (1 + xp.exp(-b * x))
            value = xp.exp(log_a) * x**power
            jacobian = xp.stack([value, value * xp.log(x) * power * (1 - power) * x], 1)
            gradient = jacobian * ((value - y) / (1 + (jacobian**2).sum(1)))[:, None]
            return gradient.astype(xp.float32), xp.ones(gradient.shape, xp.float32)

        labels = np.zeros((len(rows["y"]), 2), np.float32)
        peer_ms, margins = self.boosted(rows, ROUNDS, {"eta": RATE, "base_score": 0.0}, steps, label=labels)
        log_a, b = margins(test).T
        expected = rmse(np.exp(log_a) * test["x"] ** (1 / (1 + np.exp(-b * test["x"]))), test["y"])
        options = tree_options(ROUNDS, RATE)
        ms, scores, _ = self.fit(f"formula_boosting({FORMULA}, {options}) INTO m TARGET y", rows, test)
        plain = self.fit(f"gradient_boosting_regressor({options}) INTO m TARGET y", rows, test, runs=1)[1]["rmse"]
        quality = f"RMSE beyond the training range {scores['rmse']:.3f}; XGBoost {expected:.3f}; plain {plain:.3f}"
        agrees = scores["rmse"] <= min(1.05 * expected, plain / 5)
        name, target = f"formula boosting, {self.device}, 200,000 x 10", 5 if self.device == "gpu" else None
        self.report.compare(name, ms, ("XGBoost", peer_ms), target, quality, agrees)

    def ngboost(self) -> None:
        from ngboost import NGBRegressor

        def surprise(rows: Columns, test: Columns, **options: Any) -> float:
            model = NGBRegressor(verbose=False, random_state=0, **options).fit(matrix(rows), rows["y"])
            return float(-model.pred_dist(matrix(test)).logpdf(test["y"]).mean())

        rows, test, started = friedman(NGBOOST_ROWS, 0), friedman(5000, 1), time.perf_counter()
        expected = surprise(rows, test, n_estimators=NGBOOST_ROUNDS, learning_rate=RATE)
        peer = ("NGBoost", 1e3 * (time.perf_counter() - started))
        ms, scores, _ = self.fit(
            f"natural_boosting({tree_options(2 * NGBOOST_ROUNDS, RATE)}) INTO m TARGET y", rows, test
        )
        name, quality = (
            f"natural boosting, cpu, {NGBOOST_ROWS:,} x 80",
            f"NLL {scores['nll']:.3f}; NGBoost {expected:.3f}",
        )
        self.report.compare(name, ms, peer, 50, quality, scores["nll"] <= expected + 0.01)

        # Where a set has classes, its first measurement is predicted from the others.
        measured = {name: getattr(datasets, f"load_{name}")().data for name in ("breast_cancer", "wine", "iris")}
        real = {name: (data[:, 1:], data[:, 0]) for name, data in measured.items()}
        for name, (features, target) in ({"diabetes": datasets.load_diabetes(return_X_y=True)} | real).items():
            columns, found = {f"z{at}": values for at, values in enumerate(features.T)} | {"y": target}, []
            for split in KFold(5, shuffle=True, random_state=0).split(target):
                rows, test = ({name: values[part] for name, values in columns.items()} for part in split)
                found.append(
                    (self.fit("natural_boosting INTO m TARGET y", rows, test, runs=1)[1]["nll"], surprise(rows, test))
                )
            ours, expected = np.mean(found, 0)
            quality = f"NLL {ours:.3f}; NGBoost {expected:.3f}"
            print_row(
                f"defaults on {name}, 5 folds", "", "NGBoost", "", "", f"no worse, {met(ours <= expected)}", quality
            )
