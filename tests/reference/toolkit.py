"""The cases of preprocessing, text, linear models, naive Bayes, mixtures, metrics and validation."""

import numpy as np
from cases import (
    FEATURES,
    ROWS,
    SHOWN,
    amount,
    case,
    coarse,
    colour,
    cost,
    counts,
    first_rows,
    flag,
    holes,
    kind,
    note,
    parameters,
    town,
    unscaled,
    visits,
    weight,
    x,
)
from scipy import sparse
from sklearn import decomposition, impute, linear_model, metrics, mixture, naive_bayes, preprocessing, svm
from sklearn.cluster import KMeans
from sklearn.feature_extraction import text
from sklearn.model_selection import GridSearchCV, KFold, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline

EXACT = {"tol": 1e-10, "max_iter": 100_000}


def sql(value):
    if isinstance(value, dict):
        return repr({str(key): number for key, number in value.items()})
    return "NULL" if value is None else repr(list(value) if isinstance(value, tuple) else value)


def call(name, options):
    return f"{name}({', '.join(f'{option} => {sql(value)}' for option, value in options.items())})"


def transformed(name, options, features, expected, columns=None, tolerance=1e-9):
    train = f"{call(name, options)} INTO m FEATURES ({features}) FROM t WHERE id >= 6"
    first_rows(
        call(name, options), train, columns or features, "TRANSFORM", np.nan_to_num(expected, nan=-99), tolerance
    )


def column_wise():
    """Six of the rows that are shown are new to the fit."""
    for name, peer, options in (
        ("min_max_scaler", preprocessing.MinMaxScaler, {"feature_range": (-1, 3), "clip": True}),
        ("max_abs_scaler", preprocessing.MaxAbsScaler, {}),
        ("robust_scaler", preprocessing.RobustScaler, {"quantile_range": (10, 80)}),
        ("power_transformer", preprocessing.PowerTransformer, {}),
        ("quantile_transformer", preprocessing.QuantileTransformer, {"n_quantiles": 50}),
        (
            "quantile_transformer",
            preprocessing.QuantileTransformer,
            {"n_quantiles": 99, "output_distribution": "normal"},
        ),
        *(("simple_imputer", impute.SimpleImputer, {"strategy": s}) for s in ("mean", "median", "most_frequent")),
    ):
        rows = np.column_stack([holes[:, :2], coarse[:, 1]])
        columns = "coalesce(h0, -99), coalesce(h1, -99), coalesce(k1, -99)"
        tolerance = 1e-7 if name == "power_transformer" else 1e-9
        transformed(name, options, "h0, h1, k1", peer(**options).fit(rows[6:]).transform(rows), columns, tolerance)
    for name, peer, options in (
        *(("normalizer", preprocessing.Normalizer, {"norm": norm}) for norm in ("l2", "l1", "max")),
        ("binarizer", preprocessing.Binarizer, {"threshold": 0.5}),
        *(
            (
                "k_bins_discretizer",
                preprocessing.KBinsDiscretizer,
                {"n_bins": 7, "encode": "ordinal", "strategy": strategy},
            )
            for strategy in ("quantile", "uniform", "kmeans")
        ),
    ):
        transformed(name, options, "a, b, c", peer(**options).fit(x[6:, :3]).transform(x[:, :3]))
    powers = preprocessing.PowerTransformer("box-cox").fit(cost[6:, None]).transform(cost[:, None])
    transformed("power_transformer", {"method": "box-cox"}, "cost", powers, tolerance=1e-6)
    products = preprocessing.PolynomialFeatures(3).fit(x[:, :2])
    names = ", ".join(f'"{name}"' for name in products.get_feature_names_out(["a", "b"]))
    transformed("polynomial_features", {"degree": 3}, "a, b", products.transform(x[:, :2]), names)


def encoders():
    labels = np.column_stack([colour, town])
    for options in ({}, {"drop": "first"}, {"min_frequency": 20}, {"max_categories": 4}):
        options["sparse_output"] = False
        transformed(
            "one_hot_encoder",
            options,
            "colour, town",
            preprocessing.OneHotEncoder(**options).fit(labels[6:]).transform(labels),
        )
    transformed("ordinal_encoder", {}, "colour, town", preprocessing.OrdinalEncoder().fit(labels[6:]).transform(labels))
    for target, values, options in (("amount", amount, {}), ("amount", amount, {"smooth": 10}), ("flag", flag, {})):
        peer = preprocessing.TargetEncoder(target_type="continuous", cv=KFold(5), **options)
        options |= {"target": target, "shuffle": False}
        crossed = peer.fit_transform(labels, values)
        relation = call("target_encoder", options).replace("(", f"((SELECT id, colour, town, {target} FROM t), ", 1)
        case(f"cross-fitted, {options}", f"SELECT colour, town FROM {relation} WHERE id % 37 = 0", crossed[::37], 1e-9)
        transformed("target_encoder", options, "colour, town", peer.fit(labels[6:], values[6:]).transform(labels))


def entries(matrix):
    """Each shown row's indices and values in turn."""
    matrix = sparse.csr_matrix(matrix[:SHOWN])
    matrix.eliminate_zeros()
    matrix.sort_indices()
    return np.column_stack([matrix.indices, matrix.data])


def vectorizers():
    for name, peer, options in (
        ("count_vectorizer", text.CountVectorizer, {}),
        ("count_vectorizer", text.CountVectorizer, {"lowercase": False, "binary": True, "stop_words": ["the", "is"]}),
        (
            "count_vectorizer",
            text.CountVectorizer,
            {"ngram_range": (1, 3), "min_df": 4, "max_df": 0.3, "stop_words": "english"},
        ),
        ("count_vectorizer", text.CountVectorizer, {"max_features": 3}),
        ("tfidf_vectorizer", text.TfidfVectorizer, {}),
        ("tfidf_vectorizer", text.TfidfVectorizer, {"sublinear_tf": True, "smooth_idf": False, "norm": "l1"}),
        (
            "hashing_vectorizer",
            text.HashingVectorizer,
            {"n_features": 64, "ngram_range": (1, 2), "alternate_sign": False},
        ),
        ("hashing_vectorizer", text.HashingVectorizer, {"n_features": 1000}),
    ):
        train = f"TRAIN {call(name, options)} INTO m FEATURES (note) FROM t WHERE id >= 6"
        expected = entries(peer(**options).fit(note[6:]).transform(note))
        case(
            call(name, options),
            f"{train}; SELECT note FROM TRANSFORM(m, t) WHERE id < {SHOWN}",
            expected,
            1e-6 / expected.max(),
        )


def decompositions():
    learned = ["components", "explained_variance", "explained_variance_ratio", "singular_values"]
    for name, peer, options in (
        ("pca", decomposition.PCA, {"n_components": 0.9}),
        ("pca", decomposition.PCA, {"n_components": 3, "svd_solver": "randomized"}),
        ("truncated_svd", decomposition.TruncatedSVD, {"n_components": 3}),
    ):
        model = peer(**options).fit(x)
        parameters(
            call(name, options),
            f"{call(name, options)} INTO m {FEATURES}",
            {n: getattr(model, n + "_") for n in learned},
            1e-8,
        )


def exactly(options):
    return options | {"tol": 1e-8, "max_iter": 5000}


def linear_case(name, options, model, target, values, tolerance=1e-5, rows=x, features=FEATURES):
    for clause, weights in (("", None), ("WEIGHT w", weight)):
        model.fit(rows, values, sample_weight=weights)
        train = f"{call(name, exactly(options))} INTO m TARGET {target} {clause} {features}"
        select = "SELECT value FROM MODEL_PARAMETERS(m) WHERE parameter IN ('coef', 'intercept') /* cpu */"
        case(train, f"TRAIN {train} FROM t; {select}", np.append(model.coef_, model.intercept_), tolerance)


def linear_regressors():
    for name, peer, options in (
        ("ridge", linear_model.Ridge, {"alpha": 50}),
        ("ridge", linear_model.Ridge, {"alpha": 3, "fit_intercept": False}),
        ("ridge", linear_model.Ridge, {"alpha": 50, "positive": True}),
        ("lasso", linear_model.Lasso, {"alpha": 0.7}),
        ("elastic_net", linear_model.ElasticNet, {"alpha": 0.5, "l1_ratio": 0.3}),
        ("elastic_net", linear_model.ElasticNet, {"alpha": 0.1, "positive": True, "fit_intercept": False}),
    ):
        linear_case(
            name,
            options,
            peer(**options, **EXACT),
            "amount",
            amount,
            1e-4 if name == "ridge" and "positive" in options else 1e-5,
        )
    linear_case("linear_regression", {"positive": True}, linear_model.LinearRegression(positive=True), "amount", amount)
    for name, peer, options, target, values in (
        ("poisson_regressor", linear_model.PoissonRegressor, {"alpha": 0.1}, "visits", visits),
        ("poisson_regressor", linear_model.PoissonRegressor, {"fit_intercept": False}, "visits", visits),
        ("gamma_regressor", linear_model.GammaRegressor, {}, "cost", cost),
        ("tweedie_regressor", linear_model.TweedieRegressor, {"power": 1.5, "alpha": 0.01}, "visits", visits),
        ("tweedie_regressor", linear_model.TweedieRegressor, {"power": 3}, "cost", cost),
        ("tweedie_regressor", linear_model.TweedieRegressor, {}, "amount", amount),
    ):
        linear_case(name, options, peer(solver="newton-cholesky", **options, **EXACT), target, values)
    squared = {"loss": "squared_epsilon_insensitive", "epsilon": 0.5}
    small = {"rows": x[:, [0, 2, 3, 5]], "features": "FEATURES (a, c, d, f)"}
    linear_case(
        "linear_svr",
        squared | {"c": 0.1},
        svm.LinearSVR(C=0.1, dual=False, **squared, **EXACT),
        "amount",
        amount,
        **small,
    )
    # A corner is rounded over a thousandth of the target's deviation.
    linear_case(
        "linear_svr", {"c": 0.1}, svm.LinearSVR(C=0.1, random_state=0, **EXACT), "amount", amount, 5e-3, **small
    )


def linear_classifiers():
    small = {"rows": x[:, [0, 2, 3, 5]], "features": "FEATURES (a, c, d, f)"}
    for options, share in (({"penalty": "l1"}, 1), ({"l1_ratio": 0.4}, 0.4)):
        model = linear_model.LogisticRegression(C=0.02, l1_ratio=share, solver="saga", random_state=0, **EXACT)
        linear_case("logistic_regression", options | {"c": 0.02}, model, "flag", flag, **small)
    for weights in ("balanced", {0: 3, 1: 0.5}):
        model = linear_model.LogisticRegression(class_weight=weights, solver="newton-cholesky", **EXACT)
        linear_case("logistic_regression", {"class_weight": weights}, model, "flag", flag)
    for target, labels in (("flag", flag), ("kind", kind)):
        linear_case("linear_svc", {"c": 0.1}, svm.LinearSVC(C=0.1, dual=False, **EXACT), target, labels, **small)
    linear_case(
        "linear_svc",
        {"c": 0.1, "loss": "hinge"},
        svm.LinearSVC(C=0.1, loss="hinge", random_state=0, **EXACT),
        "flag",
        flag,
        5e-3,
        **small,
    )
    lean = {"penalty": "l1", "fit_intercept": False}
    linear_case(
        "linear_svc",
        lean | {"c": 0.01},
        svm.LinearSVC(C=0.01, dual=False, random_state=0, **lean, **EXACT),
        "flag",
        flag,
        **small,
    )
    model = svm.LinearSVC(dual=False, **EXACT).fit(unscaled[:, :3], flag)
    train = "linear_svc INTO m TARGET flag FEATURES (u0, u1, u2) FROM t"
    first_rows(
        "linear_svc: scores",
        train,
        "prediction, score",
        "PREDICT",
        np.column_stack([model.predict(unscaled[:, :3]), model.decision_function(unscaled[:, :3])]),
        2e-3,
    )


def bayes():
    codes = preprocessing.OrdinalEncoder().fit_transform(np.column_stack([colour, town]))
    for name, peer, options, rows, features in (
        ("gaussian_nb", naive_bayes.GaussianNB, {}, x, "a, b, c, d, e, f"),
        ("multinomial_nb", naive_bayes.MultinomialNB, {"alpha": 0.5}, counts, "c0, c1, c2, c3"),
        ("multinomial_nb", naive_bayes.MultinomialNB, {"fit_prior": False}, counts, "c0, c1, c2, c3"),
        ("complement_nb", naive_bayes.ComplementNB, {}, counts, "c0, c1, c2, c3"),
        ("complement_nb", naive_bayes.ComplementNB, {"norm": True}, counts, "c0, c1, c2, c3"),
        ("bernoulli_nb", naive_bayes.BernoulliNB, {"binarize": 1.0}, counts, "c0, c1, c2, c3"),
        ("categorical_nb", naive_bayes.CategoricalNB, {}, codes, "colour, town"),
    ):
        train = f"{call(name, options)} INTO m TARGET kind WEIGHT w FEATURES ({features}) FROM t"
        expected = peer(**options).fit(rows, kind, weight).predict_proba(rows)[:, 1:3]
        first_rows(call(name, options), train, "probability_1, probability_2", "PREDICT", expected, 1e-7)


def mixtures():
    for shape in ("full", "tied", "diag", "spherical"):
        options = {"n_components": 3, "covariance_type": shape, "tol": 1e-12, "max_iter": 3000, "n_init": 2}
        model = mixture.GaussianMixture(random_state=0, **options).fit(x[:, :2])
        expected = np.column_stack([model.score_samples(x[:, :2]), model.predict_proba(x[:, :2]).max(axis=1)])
        train = f"{call('gaussian_mixture', options)} INTO m FEATURES (a, b) FROM t"
        first_rows(
            f"mixture, {shape}",
            train,
            "score, greatest(probability_0, probability_1, probability_2)",
            "PREDICT",
            expected,
            1e-4,
        )


def sparse_features():
    """Each model gets a sparse column beside a dense one."""
    words = text.TfidfVectorizer().fit_transform(note)
    rows = sparse.hstack([counts[:, :1], words]).toarray()
    source = "FROM (SELECT c0, note, {} FROM t) |> CALL tfidf_vectorizer()"
    for name, options, model, target, values in (
        ("ridge", {}, linear_model.Ridge(), "amount", amount),
        ("lasso", {"alpha": 0.02}, linear_model.Lasso(0.02, **EXACT), "amount", amount),
        ("poisson_regressor", {"alpha": 0.01}, linear_model.PoissonRegressor(alpha=0.01, **EXACT), "visits", visits),
    ):
        train = f"{call(name, exactly(options))} INTO m TARGET {target} {source.format(target)}"
        first_rows(f"sparse, {name}", train, "prediction", "PREDICT", model.fit(rows, values).predict(rows), 1e-5)
    for name, options, model in (
        ("logistic_regression", exactly({}), linear_model.LogisticRegression(**EXACT)),
        ("multinomial_nb", {}, naive_bayes.MultinomialNB()),
        ("complement_nb", {}, naive_bayes.ComplementNB()),
        ("bernoulli_nb", {}, naive_bayes.BernoulliNB()),
    ):
        train = f"{call(name, options)} INTO m TARGET kind {source.format('kind')}"
        first_rows(
            f"sparse, {name}", train, "probability_1", "PREDICT", model.fit(rows, kind).predict_proba(rows)[:, 1], 1e-5
        )
    model = KMeans(4, init=rows[:4], n_init=1, tol=0).fit(rows)
    train = f"kmeans(n_clusters => 4, init => 'first', tol => 0) INTO m EXCLUDE (kind) {source.format('kind')}"
    first_rows(
        "sparse, kmeans",
        train,
        "prediction, distance",
        "PREDICT",
        np.column_stack([model.labels_, model.transform(rows).min(axis=1)]),
        1e-6,
    )
    for name, prefix, model in (
        ("truncated_svd", "svd", decomposition.TruncatedSVD(2, algorithm="arpack")),
        ("pca", "pc", decomposition.PCA(2)),
    ):
        train = f"{name}(n_components => 2, n_oversamples => 30) INTO m EXCLUDE (kind) {source.format('kind')}"
        first_rows(f"sparse, {name}", train, f"{prefix}1, {prefix}2", "TRANSFORM", model.fit_transform(rows), 1e-5)


def aggregates():
    """Each over all rows, and for each colour. The scores have many ties."""
    guess, chance, many = (x[:, 0] > 0).astype(int), 1 / (1 + np.exp(-coarse[:, 0] / 16)), np.minimum(counts[:, 0], 3)
    pairs = {
        "flag, (a > 0)::INT": (flag, guess),
        "kind, least(c0, 3)": (kind, many),
        "flag, 1 / (1 + exp(-k0 / 16))": (flag, chance),
        "cost, w": (cost, weight),
        "town, kind": (town, kind),
    }
    binary, classes, scores, numbers, clusters = pairs
    rates = ["precision_score", "recall_score", "f1_score"]
    errors = [
        "mean_squared_error",
        "root_mean_squared_error",
        "mean_absolute_error",
        "mean_squared_log_error",
        "median_absolute_error",
    ]
    agreements = ["adjusted_rand", "mutual_info", "normalized_mutual_info", "homogeneity", "completeness", "v_measure"]
    for pair, names, options in (
        (binary, ["accuracy_score", *rates], {}),
        (binary, rates, {"pos_label": 0}),
        (classes, ["accuracy_score", "balanced_accuracy_score"], {}),
        *((classes, rates, {"average": average}) for average in ("macro", "weighted", "micro")),
        (scores, ["log_loss", "roc_auc_score", "average_precision_score"], {}),
        (numbers, ["r2_score", *errors], {}),
        (clusters, [f"{name}_score" for name in agreements], {}),
    ):
        calls = ", ".join(call(name, options).replace("(", f"({pair}{', ' if options else ''}", 1) for name in names)
        for clause, groups in (
            ("", [np.ones(ROWS, bool)]),
            ("GROUP BY colour ORDER BY colour", [colour == c for c in np.unique(colour)]),
        ):
            expected = [
                [getattr(metrics, name)(*(side[rows] for side in pairs[pair]), **options) for name in names]
                for rows in groups
            ]
            case(f"{calls} {clause}", f"SELECT {calls} FROM t {clause}", expected, 1e-12)
    fitted = {c: linear_model.Ridge(2).fit(x[colour == c, :2], amount[colour == c]) for c in np.unique(colour)}
    models = "WITH m AS (SELECT colour, fit_ridge(amount, a, b, alpha => 2) AS model FROM t GROUP BY colour)"
    select = (
        f"{models} SELECT predict(model, a, b) FROM t JOIN m USING (colour) WHERE id < {SHOWN} ORDER BY id /* cpu */"
    )
    case("a model for each group", select, [fitted[colour[row]].predict(x[[row], :2]) for row in range(SHOWN)], 1e-10)


def curves():
    train = "TRAIN logistic_regression(tol => 1e-10) INTO m TARGET flag FEATURES (k0) FROM t"
    model = linear_model.LogisticRegression(solver="newton-cholesky", **EXACT).fit(coarse[:, :1], flag)
    chance = model.predict_proba(coarse[:, :1])[:, 1]
    matrix = metrics.confusion_matrix(flag, chance > 0.5)
    case("confusion matrix", f"{train}; SELECT rows FROM CONFUSION_MATRIX(m, t)", matrix, 0)
    case(
        "ROC curve",
        f"{train}; SELECT fpr, tpr FROM ROC_CURVE(m, t)",
        np.column_stack(metrics.roc_curve(flag, chance)[:2]),
        1e-12,
    )
    expected = np.column_stack(metrics.precision_recall_curve(flag, chance)[:2])
    case(
        "precision and recall", f"{train}; SELECT precision, recall FROM PRECISION_RECALL_CURVE(m, t)", expected, 1e-12
    )


def validation():
    steps = make_pipeline(preprocessing.StandardScaler(), decomposition.PCA(), linear_model.Ridge())
    grid = {"pca__n_components": [2, 5], "ridge__alpha": [1, 100, 1000]}
    search = GridSearchCV(steps, grid, cv=KFold(4), scoring="neg_mean_absolute_error").fit(x, amount)
    train = (
        "ridge(alpha => grid(1, 100, 1000)) INTO m TARGET amount VALIDATE (cv => 4, shuffle => false, scoring => 'neg_mean_absolute_error') "
        "FROM (SELECT a, b, c, d, e, f, amount FROM t) |> CALL standardize() |> CALL pca(n_components => grid(2, 5))"
    )
    results = np.column_stack([search.cv_results_[f"{name}_test_score"] for name in ("rank", "mean", "std", "split3")])
    case(
        "a search",
        f"TRAIN {train}; SELECT rank, score, score_std, fold_4 FROM MODEL_TRIALS(m) /* cpu */",
        results,
        1e-9,
    )
    first_rows("the best of a search", train, "prediction", "PREDICT", search.predict(x), 1e-9)
    scores = cross_val_score(linear_model.Ridge(), x, amount, cv=TimeSeriesSplit(3))
    train = f"TRAIN ridge INTO m TARGET amount {FEATURES} VALIDATE (cv => 3, time => 'id') FROM t"
    case("folds in time", f"{train}; SELECT fold_1, fold_2, fold_3 FROM MODEL_TRIALS(m) /* cpu */", scores, 1e-9)


ALL = (
    column_wise,
    encoders,
    vectorizers,
    decompositions,
    linear_regressors,
    linear_classifiers,
    bayes,
    mixtures,
    sparse_features,
    aggregates,
    curves,
    validation,
)
