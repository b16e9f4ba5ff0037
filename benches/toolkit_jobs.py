"""The toolkit's workloads: their tables, and each one as SQL and with scikit-learn."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import data
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sklearn import (
    decomposition,
    impute,
    linear_model,
    metrics,
    mixture,
    naive_bayes,
    preprocessing,
    random_projection,
    svm,
)
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs, make_classification, make_regression
from sklearn.feature_extraction import text
from sklearn.inspection import permutation_importance
from sklearn.model_selection import train_test_split

WIDTH = 32
WORDS, VOCABULARY = 16, 50_000
WIDE_SHAPE = (5_000, 50_000)
X = ", ".join(f"x{j}" for j in range(WIDTH))
RESULT = "CACHE TABLE result AS"


@dataclass
class Job:
    name: str
    table: str
    work: str
    peer: Callable[[], Any]
    # One number that says how good the result is: a query, and a function of what the peer returned.
    query: str
    quality: Callable[[Any], float]
    tolerance: float = 1e-3
    # 1 if a greater number than the peer's is as good, and -1 if a lesser one is.
    better: int = 0
    before: str = "SELECT 1"


def numbers(rows: int) -> pa.Table:
    """The pipeline's features, with a target of each kind and some columns to take metrics of."""
    (columns, label), rng = data.sample(rows, WIDTH, 1), np.random.default_rng(3)
    signal = rng.normal(0, 0.3, WIDTH) * (np.arange(WIDTH) % 2) @ columns
    amount = signal + rng.normal(0, 1, rows)
    chance = 1 / (1 + np.exp(-np.round(label * 2.0 - 1 + rng.normal(0, 1, rows), 3)))
    targets = {
        "y": label,
        "amount": amount,
        "visits": rng.poisson(np.exp(signal / 5)),
        "cost": rng.gamma(2, np.exp(signal / 5)),
    }
    guesses = {"chance": chance, "guess": (chance > 0.5).astype(np.int32), "estimate": np.exp(signal / 5)}
    groups = {"store": rng.integers(0, 100_000, rows), "part": rng.integers(0, 20, rows)}
    return pa.table({f"x{j}": column for j, column in enumerate(columns)} | targets | guesses | groups)


def counts(rows: int) -> pa.Table:
    rng = np.random.default_rng(4)
    label = rng.integers(0, 4, rows, dtype=np.int32)
    columns = rng.poisson(rng.uniform(0.5, 2, (WIDTH, 4))[:, label]).astype(np.float32)
    return pa.table({f"x{j}": column for j, column in enumerate(columns)} | {"y": label})


def documents(rows: int) -> pa.Table:
    """Words follow Zipf's law, and a fifth of them depend on the class."""
    rng = np.random.default_rng(5)
    label, lengths = rng.integers(0, 4, rows, dtype=np.int32), rng.integers(4, 2 * WORDS - 3, rows)
    ranks = (VOCABULARY ** rng.random(lengths.sum())).astype(np.int64)
    ranks = np.where(rng.random(len(ranks)) < 0.2, ranks + 7 * np.repeat(label, lengths), ranks) % VOCABULARY
    words = pa.array(
        ["".join(rng.choice(list("abcdeéfghiklmnoprstuW"), rng.integers(2, 10))) for _ in range(VOCABULARY)]
    )
    lists = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), words.take(ranks))
    return pa.table({"body": pc.binary_join(lists, " "), "y": label})


def wide() -> pa.Table:
    rng = np.random.default_rng(6)
    rows = rng.standard_normal(WIDE_SHAPE, dtype=np.float32)
    rows += rng.standard_normal((WIDE_SHAPE[0], 20), np.float32) @ rng.standard_normal((20, WIDE_SHAPE[1]), np.float32)
    return pa.table({"v": pa.FixedSizeListArray.from_arrays(rows.ravel(), WIDE_SHAPE[1])})


TABLES: dict[str, Callable[[int], pa.Table]] = {
    "numbers": numbers,
    "counts": counts,
    "mixed": lambda rows: data.mixed_table(rows, 1),
    "documents": documents,
    "wide": lambda _: wide(),
}


class Jobs:
    """`frame` gives a table as a DataFrame, and `matrix` its features as an array. Neither is timed."""

    def __init__(self, rows: int, frame: Callable[[str], Any], matrix: Callable[[str], Any]) -> None:
        self.rows, self.frame, self.matrix = rows, frame, matrix

    def __iter__(self) -> Iterator[Job]:
        for family in (self.transformers, self.encoders, self.estimators, self.metrics, self.others, self.text):
            yield from family()

    def transformer(
        self, call: str, model: Any, column: str = "x0", tolerance: float = 1e-3, width: int = WIDTH
    ) -> Job:
        work = f"{RESULT} FROM (SELECT {', '.join(X.split(', ')[:width])} FROM numbers) |> CALL {call}"
        query = f"SELECT avg({column} * {column}) FROM result"
        return Job(
            call.split("(")[0],
            "numbers",
            work,
            lambda: model.fit_transform(self.matrix("numbers")[:, :width]),
            query,
            lambda rows: float(np.square(rows[:, 0], dtype=np.float64).mean()),
            tolerance,
        )

    def transformers(self) -> Iterator[Job]:
        yield self.transformer("standardize()", preprocessing.StandardScaler())
        yield self.transformer("min_max_scaler()", preprocessing.MinMaxScaler())
        yield self.transformer("max_abs_scaler()", preprocessing.MaxAbsScaler())
        yield self.transformer("robust_scaler()", preprocessing.RobustScaler())
        yield self.transformer("normalizer()", preprocessing.Normalizer())
        yield self.transformer("binarizer()", preprocessing.Binarizer())
        yield self.transformer("power_transformer()", preprocessing.PowerTransformer(), width=4)
        # scikit-learn takes the quantiles of a sample.
        yield self.transformer("quantile_transformer()", preprocessing.QuantileTransformer(), tolerance=0.03)
        yield self.transformer(
            "k_bins_discretizer(encode => 'ordinal')", preprocessing.KBinsDiscretizer(encode="ordinal"), tolerance=0.01
        )
        yield self.transformer(
            "polynomial_features(include_bias => false)", preprocessing.PolynomialFeatures(include_bias=False), width=10
        )
        yield self.transformer("truncated_svd(n_components => 8)", decomposition.TruncatedSVD(8), "svd1")
        squares = "SELECT avg(" + " + ".join(f"rp{j} * rp{j}" for j in range(1, 17)) + ") FROM result"
        for kind, model in (
            ("gaussian", random_projection.GaussianRandomProjection),
            ("sparse", random_projection.SparseRandomProjection),
        ):
            job = self.transformer(f"{kind}_random_projection(n_components => 16)", model(16, random_state=0))
            # Each side draws its own matrix, and keeps the rows' lengths only roughly.
            yield Job(
                job.name,
                job.table,
                job.work,
                job.peer,
                squares,
                lambda rows: float(np.square(rows).sum(axis=1).mean()),
                0.5,
            )

    def encoders(self) -> Iterator[Job]:
        kinds, amounts = [f"kind{j}" for j in range(4)], [f"amount{j}" for j in range(10)]

        def job(call: str, columns: list[str], model: Any, query: str, quality: Callable[[Any], float]) -> Job:
            work = f"{RESULT} FROM (SELECT {', '.join(columns)}, y FROM mixed) |> CALL {call}"
            return Job(
                call.split("(")[0],
                "mixed",
                work,
                lambda: model.fit_transform(self.frame("mixed")[columns], self.frame("mixed")["y"]),
                f"SELECT {query} FROM result",
                quality,
            )

        def first(rows: Any) -> float:
            return float(np.square(rows[:, 0]).mean())

        yield job("simple_imputer()", amounts, impute.SimpleImputer(), "avg(amount0 * amount0)", first)
        yield job("ordinal_encoder()", kinds, preprocessing.OrdinalEncoder(), "avg(kind0 * kind0)", first)
        yield job("target_encoder(target => 'y')", kinds, preprocessing.TargetEncoder(), "avg(kind0 * kind0)", first)
        yield job(
            "one_hot_encoder()",
            kinds,
            preprocessing.OneHotEncoder(),
            "avg(1 - least(kind0[1]['index'], 1))",
            lambda rows: float(rows[:, 0].mean()),
        )

    def estimator(self, call: str, model: Any, target: str, table: str = "numbers") -> Job:
        is_classifier, features = target == "y", "kind0, kind1, kind2, kind3" if table == "mixed" else X
        work = f"TRAIN {call} INTO m TARGET {target} FEATURES ({features}) FROM {table}"
        query = f"SELECT {'accuracy' if is_classifier else 'r2'} FROM EVALUATE(m, {table})"
        return Job(
            call.replace("()", ""),
            table,
            work,
            lambda: model.fit(self.matrix(table), self.frame(table)[target]),
            query,
            lambda fitted: (
                float(fitted.score(self.matrix(table), self.frame(table)[target]))
                if is_classifier
                else float(metrics.r2_score(self.frame(table)[target], fitted.predict(self.matrix(table))))
            ),
            better=1,
        )

    def estimators(self) -> Iterator[Job]:
        yield self.estimator("ridge()", linear_model.Ridge(), "amount")
        yield self.estimator("lasso(alpha => 0.01)", linear_model.Lasso(0.01, precompute=True), "amount")
        yield self.estimator("elastic_net(alpha => 0.01)", linear_model.ElasticNet(0.01, precompute=True), "amount")
        yield self.estimator("poisson_regressor()", linear_model.PoissonRegressor(), "visits")
        yield self.estimator("gamma_regressor()", linear_model.GammaRegressor(), "cost")
        yield self.estimator("tweedie_regressor(power => 1.5)", linear_model.TweedieRegressor(power=1.5), "visits")
        # scikit-learn's solver for the default loss does not converge on this many rows.
        squared = "squared_epsilon_insensitive"
        yield self.estimator(f"linear_svr(loss => '{squared}')", svm.LinearSVR(loss=squared), "amount")
        yield self.estimator("linear_svc()", svm.LinearSVC(), "y")
        yield self.estimator(
            "logistic_regression(penalty => 'l1')", linear_model.LogisticRegression(l1_ratio=1, solver="liblinear"), "y"
        )
        yield self.estimator("gaussian_nb()", naive_bayes.GaussianNB(), "y")
        yield self.estimator("multinomial_nb()", naive_bayes.MultinomialNB(), "y", "counts")
        yield self.estimator("complement_nb()", naive_bayes.ComplementNB(), "y", "counts")
        yield self.estimator("bernoulli_nb()", naive_bayes.BernoulliNB(), "y", "counts")
        yield self.estimator("categorical_nb()", naive_bayes.CategoricalNB(), "y", "mixed")
        eight, model = ", ".join(X.split(", ")[:8]), mixture.GaussianMixture(4, max_iter=10, tol=0, random_state=0)
        work = f"TRAIN gaussian_mixture(n_components => 4, max_iter => 10, tol => 0) INTO m FEATURES ({eight}) FROM numbers"
        # Each side starts from its own k-means.
        yield Job(
            "gaussian_mixture",
            "numbers",
            work,
            lambda: model.fit(self.matrix("numbers")[:, :8]),
            "SELECT log_likelihood FROM EVALUATE(m, numbers)",
            lambda fitted: float(fitted.score(self.matrix("numbers")[:, :8])),
            0.03,
            1,
        )

    def metric(self, name: str, actual: str, predicted: str) -> Job:
        query, frame = f"SELECT {name}({actual}, {predicted}) FROM numbers", self.frame
        return Job(
            name,
            "numbers",
            query,
            lambda: getattr(metrics, name)(frame("numbers")[actual].to_numpy(), frame("numbers")[predicted].to_numpy()),
            query,
            float,
            1e-6,
        )

    def metrics(self) -> Iterator[Job]:
        yield from (self.metric(name, "y", "guess") for name in ("accuracy_score", "f1_score"))
        yield from (
            self.metric(name, "y", "chance") for name in ("log_loss", "roc_auc_score", "average_precision_score")
        )
        errors = ("r2_score", "mean_squared_error", "mean_squared_log_error", "median_absolute_error")
        yield from (self.metric(name, "cost", "estimate") for name in errors)
        yield from (self.metric(name, "visits", "part") for name in ("adjusted_rand_score", "v_measure_score"))

    def others(self) -> Iterator[Job]:
        for name, make in (
            ("make_blobs", make_blobs),
            ("make_classification", make_classification),
            ("make_regression", make_regression),
        ):
            yield Job(
                name,
                "numbers",
                f"{RESULT} FROM {name}(n_samples => {self.rows}, n_features => {WIDTH})",
                lambda make=make: make(self.rows, WIDTH),  # type: ignore[misc]
                "SELECT count(x0) FROM result",
                lambda made: len(made[0]),
            )
        yield Job(
            "split",
            "numbers",
            f"{RESULT} FROM SPLIT((SELECT {X} FROM numbers), key => ['x0', 'x1']) WHERE split = 'train'",
            lambda: train_test_split(self.matrix("numbers"))[0],
            "SELECT count(x0) FROM result",
            len,
            0.01,
        )
        query = "SELECT sum(importance) FROM PERMUTATION_IMPORTANCE(m, numbers, n_repeats => 1)"

        def importances() -> Any:
            rows, amount = self.matrix("numbers"), self.frame("numbers")["amount"]
            return permutation_importance(
                linear_model.Ridge().fit(rows[:50_000], amount[:50_000]), rows, amount, n_repeats=1
            )

        yield Job(
            "permutation_importance",
            "numbers",
            query,
            importances,
            query,
            lambda found: float(found.importances_mean.sum()),
            0.02,
            before=f"TRAIN ridge INTO m TARGET amount FEATURES ({X}) FROM numbers LIMIT 50000",
        )
        kept = "SELECT sum(value) FROM MODEL_PARAMETERS(m) WHERE parameter = 'explained_variance_ratio'"
        yield Job(
            "pca, {:,} x {:,}".format(*WIDE_SHAPE),
            "wide",
            "TRAIN pca(n_components => 20) INTO m FROM wide",
            lambda: decomposition.PCA(20).fit(self.matrix("wide")),
            kept,
            lambda fitted: float(fitted.explained_variance_ratio_.sum()),
            better=1,
        )

    def text(self) -> Iterator[Job]:
        for name, model in (
            ("count", text.CountVectorizer),
            ("tfidf", text.TfidfVectorizer),
            ("hashing", text.HashingVectorizer),
        ):
            yield Job(
                f"{name}_vectorizer",
                "documents",
                f"{RESULT} FROM {name}_vectorizer(documents)",
                lambda model=model: model().fit_transform(self.frame("documents")["body"]),  # type: ignore[misc]
                "SELECT sum(entry.value * entry.value) FROM (SELECT unnest(body) AS entry FROM result)",
                lambda rows: float(np.square(rows.data).sum()),
            )
        stored = (
            "TRAIN tfidf_vectorizer INTO words FROM documents; CACHE TABLE terms AS FROM TRANSFORM(words, documents)"
        )

        def on_terms(
            call: str, model: Any, query: str, quality: Callable[[Any], float], tolerance: float, better: int
        ) -> Job:
            work = f"TRAIN {call} INTO m {'TARGET y' if 'accuracy' in query else 'EXCLUDE (y)'} FROM terms"
            return Job(
                f"{call.split('(')[0]}, sparse",
                "documents",
                work,
                lambda: model.fit(self.matrix("documents"), self.frame("documents")["y"]),
                query,
                quality,
                tolerance,
                better,
                stored,
            )

        for name, model in (
            ("multinomial_nb", naive_bayes.MultinomialNB()),
            ("logistic_regression", linear_model.LogisticRegression()),
        ):
            yield on_terms(
                name,
                model,
                "SELECT accuracy FROM EVALUATE(m, terms)",
                lambda fitted: float(fitted.score(self.matrix("documents"), self.frame("documents")["y"])),
                0.005,
                1,
            )
        yield on_terms(
            "kmeans(max_iter => 10, tol => 0)",
            KMeans(max_iter=10, tol=0, random_state=0),
            "SELECT inertia FROM EVALUATE(m, terms)",
            lambda fitted: float(fitted.inertia_),
            0.01,
            -1,
        )
        kept = "SELECT sum(value) FROM MODEL_PARAMETERS(m) WHERE parameter = 'singular_values'"
        yield on_terms(
            "truncated_svd(n_components => 16)",
            decomposition.TruncatedSVD(16),
            kept,
            lambda fitted: float(fitted.singular_values_.sum()),
            0.005,
            1,
        )
