"""Writes data.parquet and scikit-learn's and XGBoost's answers for it: python3 tests/reference/generate.py

Each case in expected.json is a script, and the numbers that its last statement must return.
"""

import json
from pathlib import Path
from typing import Any

import catalog
import neighbours
import numpy as np
import pyarrow.parquet as pq
import toolkit
import xgboost
from cases import (
    FEATURES,
    ROWS,
    amount,
    apart,
    case,
    cases,
    coarse,
    colour,
    first_rows,
    flag,
    holes,
    kind,
    linear,
    near,
    parameters,
    table,
    unscaled,
    visits,
    weight,
    x,
)
from distributions import distributions
from sklearn import metrics, tree
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.preprocessing import StandardScaler

HERE = Path(__file__).parent


def logistic(**options: Any) -> LogisticRegression:
    return LogisticRegression(solver="newton-cholesky", tol=1e-13, max_iter=500, **options)


def transformers() -> None:
    for name, clause, weights in (("plain", "", None), ("weighted", "WEIGHT w", weight)):
        scaler = StandardScaler().fit(x, sample_weight=weights)
        fitted = {"mean": scaler.mean_, "var": scaler.var_, "scale": scaler.scale_}
        parameters(f"standardize, {name}", f"standardize INTO m {clause} {FEATURES}", fitted, 1e-12)
    pca = PCA(2, svd_solver="full").fit(x)
    names = ["mean", "components", "explained_variance", "explained_variance_ratio", "singular_values"]
    parameters("pca", f"pca(n_components => 2) INTO m {FEATURES}", {n: getattr(pca, n + "_") for n in names}, 1e-10)
    whitened = PCA(4, whiten=True, svd_solver="full").fit_transform(x)
    train = f"pca(n_components => 4, whiten => true) INTO m {FEATURES} FROM t"
    first_rows("pca, whitened", train, "pc1, pc2, pc3, pc4", "TRANSFORM", whitened, 1e-10)


def clusters() -> None:
    for name, clause, weights in (("plain", "", None), ("weighted", "WEIGHT w", weight)):
        model = KMeans(5, init=x[:5], n_init=1, tol=0).fit(x, sample_weight=weights)
        train = f"kmeans(n_clusters => 5, init => 'first', tol => 0) INTO m {clause} {FEATURES}"
        parameters(f"kmeans, {name}", train, {"cluster_centers": model.cluster_centers_}, 1e-10)
        nearest = np.column_stack([model.labels_, model.transform(x).min(axis=1)])
        first_rows(f"kmeans, {name}: rows", f"{train} FROM t", "prediction, distance", "PREDICT", nearest, 1e-10)
        inertia = -model.score(x)
        case(f"kmeans, {name}: inertia", f"TRAIN {train} FROM t; SELECT inertia FROM EVALUATE(m, t)", inertia, 1e-10)
    best = KMeans(3, n_init=20, random_state=0).fit(x).inertia_
    for init in ("'k-means++'", "'random'"):
        train = f"TRAIN kmeans(n_clusters => 3, init => {init}, n_init => 20) INTO m {FEATURES} FROM t"
        case(f"kmeans from {init}", f"{train}; SELECT inertia FROM EVALUATE(m, t)", best, 1e-3)


def regressions() -> None:
    train = f"linear_regression INTO m TARGET amount {FEATURES}"
    model = LinearRegression().fit(x, amount)
    parameters("least squares", train, linear(model), 1e-10)
    predicted = model.predict(x)
    scores = [metrics.r2_score, metrics.root_mean_squared_error, metrics.mean_absolute_error]
    select = "SELECT r2, rmse, mae FROM EVALUATE(m, t)"
    case("least squares: scores", f"TRAIN {train} FROM t; {select}", [s(amount, predicted) for s in scores], 1e-10)
    parameters("weighted least squares", f"{train} WEIGHT w", linear(LinearRegression().fit(x, amount, weight)), 1e-10)
    through_zero = LinearRegression(fit_intercept=False).fit(x, amount)
    parameters("no intercept", train.replace(" ", "(fit_intercept => false) ", 1), linear(through_zero), 1e-8)

    q, r = np.linalg.qr(np.column_stack([near, np.ones(ROWS)]))
    by_qr = np.linalg.solve(r, q.T @ amount)
    for column, name in enumerate(("n0", "n1", "n2")):
        train = "TRAIN linear_regression INTO m TARGET amount FEATURES (n0, n1, n2) FROM t"
        select = f"SELECT value FROM MODEL_PARAMETERS(m) WHERE feature = '{name}' /* cpu */"
        case(f"nearly collinear: {name}", f"{train}; {select}", by_qr[column], 1e-6)

    one_hot = colour[:, None] == np.unique(colour)
    deficient = np.column_stack([x[:, 0], 1000 * x[:, 0], x[:, 1], one_hot])
    centred = deficient - deficient.mean(axis=0)
    source = "FROM (SELECT a, 1000 * a AS again, b, colour, amount FROM t)"
    select = "SELECT value FROM MODEL_PARAMETERS(m) WHERE parameter = 'coef' /* cpu */"
    least_norm = np.linalg.lstsq(centred, amount - amount.mean(), rcond=1e-11)[0]
    case("rank deficient", f"TRAIN linear_regression INTO m TARGET amount {source}; {select}", least_norm, 1e-8)
    few = np.linalg.lstsq(x[:4] - x[:4].mean(axis=0), amount[:4] - amount[:4].mean(), rcond=1e-11)[0]
    train = f"TRAIN linear_regression INTO m TARGET amount {FEATURES} FROM t WHERE id < 4"
    case("more columns than rows", f"{train}; {select}", few, 1e-8)


def classifiers() -> None:
    for target, labels, average in (("flag", flag, "binary"), ("kind", kind, "macro")):
        train = f"logistic_regression(c => 0.5, tol => 1e-10) INTO m TARGET {target} {FEATURES}"
        model = logistic(C=0.5).fit(x, labels)
        parameters(f"logistic, {target}", train, {"coef": model.coef_}, 1e-6)
        weighted = logistic(C=0.5).fit(x, labels, weight)
        parameters(f"logistic, {target}, weighted", f"{train} WEIGHT w", {"coef": weighted.coef_}, 1e-6)
        p, predicted = model.predict_proba(x), model.predict(x)
        columns = ", ".join(["prediction", *(f"probability_{label}" for label in model.classes_)])
        rows = np.column_stack([predicted, p])
        first_rows(f"logistic, {target}: rows", f"{train} FROM t", columns, "PREDICT", rows, 1e-6)
        ranked = p[:, 1] if average == "binary" else p
        scores = [
            metrics.accuracy_score(labels, predicted),
            metrics.balanced_accuracy_score(labels, predicted),
            *metrics.precision_recall_fscore_support(labels, predicted, average=average)[:3],
            metrics.log_loss(labels, p),
            metrics.roc_auc_score(labels, ranked, multi_class="ovr"),
            metrics.average_precision_score(labels, ranked),
        ]
        select = "SELECT * EXCEPT (rows, pos_label) FROM EVALUATE(m, t)"
        case(f"logistic, {target}: scores", f"TRAIN {train} FROM t; {select}", scores, 1e-6)

    start = "logistic_regression({}) INTO m TARGET flag {}"
    for options, model in (
        ("tol => 1e-10", logistic()),
        ("tol => 1e-10, penalty => 'none'", logistic(C=np.inf)),
        ("tol => 1e-10, fit_intercept => false", logistic(fit_intercept=False)),
    ):
        parameters(f"logistic, {options}", start.format(options, FEATURES), linear(model.fit(x, flag)), 1e-6)
    features, fitted = "FEATURES (u0, u1, u2, u3)", logistic().fit(unscaled, flag)
    parameters("unscaled", start.format("tol => 1e-10", features), linear(fitted), 1e-5)
    # The default tolerance bounds what the model predicts, not the coefficient of a tiny feature.
    train, probabilities = start.format("", features) + " FROM t", fitted.predict_proba(unscaled)[:, 1]
    first_rows("unscaled, default tolerance", train, "probability", "PREDICT", probabilities, 1e-3)
    separable = logistic().fit(np.column_stack([x[:, 0], apart]), flag)
    parameters("separable", start.format("", "FEATURES (a, apart)"), {"coef": separable.coef_}, 2e-2)


def pipeline() -> None:
    z = StandardScaler().fit_transform(holes)
    extended = np.column_stack([z, z[:, 0] * z[:, 0], z[:, 0] / (abs(z[:, 2]) + 1), np.log1p(abs(z[:, 1]))])
    components = PCA(4, svd_solver="full").fit_transform(SimpleImputer().fit_transform(extended))
    encoded = np.column_stack([colour[:, None] == np.unique(colour), components])
    train = """logistic_regression(tol => 1e-10) INTO m TARGET flag FROM (SELECT h0, h1, h2, colour, flag FROM t)
        |> CALL standardize() |> EXTEND h0 * h0 AS q, h0 / (abs(h2) + 1) AS r, ln(1 + abs(h1)) AS l
        |> CALL pca(n_components => 4)"""
    expected = logistic().fit(encoded, flag).predict_proba(encoded)[:, 1]
    first_rows("a pipeline with NULLs and a string", " ".join(train.split()), "probability", "PREDICT", expected, 1e-6)


def tree_case(algorithm: str, options: dict[str, Any], target: str, expected: np.ndarray) -> None:
    given = ", ".join(f"{option} => {value!r}" for option, value in options.items())
    train = f"TRAIN {algorithm}({given}) INTO m TARGET {target} WEIGHT w FEATURES (k0, k1, k2, k3) FROM t"
    columns = "prediction" if expected.ndim == 1 else "probability_0, probability_1"
    select = f"SELECT {columns} FROM PREDICT(m, t) WHERE id % 13 = 0"
    case(f"{algorithm}({given}), {target}", f"{train}; {select}", expected.reshape(ROWS, -1)[::13, :2], 1e-5)


def single_trees() -> None:
    for target, labels, options in (
        ("flag", flag, {"max_depth": 4}),
        ("flag", flag, {"max_depth": 3, "criterion": "entropy"}),
        ("kind", kind, {"max_depth": 4, "min_samples_split": 60}),
        ("kind", kind, {"min_impurity_decrease": 0.03, "criterion": "entropy"}),
        ("flag", flag, {"min_impurity_decrease": 0.005}),
        ("kind", kind, {"max_depth": 3, "class_weight": {0: 3, 2: 0.5}}),
    ):
        model = tree.DecisionTreeClassifier(random_state=0, **options).fit(coarse, labels, weight)
        written = {
            key: {str(k): v for k, v in value.items()} if key == "class_weight" else value
            for key, value in options.items()
        }
        tree_case("decision_tree_classifier", written, target, model.predict_proba(coarse))
    model = tree.DecisionTreeRegressor(max_depth=4, random_state=0).fit(coarse, amount, weight)
    tree_case("decision_tree_regressor", {"max_depth": 4}, "amount", model.predict(coarse))
    whole = {"max_depth": 4, "n_estimators": 2, "bootstrap": False}
    tree_case("random_forest_regressor", whole, "amount", model.predict(coarse))
    train = "decision_tree_regressor(max_depth => 4) INTO m TARGET amount WEIGHT w FEATURES (k0, k1, k2, k3)"
    parameters("tree", train, {"feature_importances": model.feature_importances_}, 1e-5)


def boosted_trees() -> None:
    few = {"n_estimators": 5, "max_depth": 3, "learning_rate": 0.3}
    for options in ({}, {"reg_alpha": 30, "reg_lambda": 9}, {"gamma": 100, "min_child_weight": 40}):
        start = np.average(amount, weights=weight)
        model = xgboost.XGBRegressor(base_score=start, **few, **options).fit(coarse, amount, sample_weight=weight)
        tree_case("gradient_boosting_regressor", few | options, "amount", model.predict(coarse))
    # In small leaves a step is clipped, which only XGBoost counts in the gain.
    options = few | {"min_child_weight": 60}
    model = xgboost.XGBRegressor(objective="count:poisson", **options).fit(coarse, visits, sample_weight=weight)
    tree_case("gradient_boosting_regressor", options | {"loss": "poisson"}, "visits", model.predict(coarse))
    for target, labels in (("flag", flag), ("kind", kind)):
        model = xgboost.XGBClassifier(**few).fit(coarse, labels, sample_weight=weight)
        tree_case("gradient_boosting_classifier", few, target, model.predict_proba(coarse))


def main() -> None:
    pq.write_table(table(), HERE / "data.parquet", use_dictionary=["colour"])
    for add_cases in (
        transformers,
        clusters,
        regressions,
        classifiers,
        pipeline,
        single_trees,
        boosted_trees,
        *toolkit.ALL,
        distributions,
        *neighbours.ALL,
        *catalog.ALL,
    ):
        add_cases()
    (HERE / "expected.json").write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")


if __name__ == "__main__":
    main()
