"""scikit-learn's neighbours, densities, clusters and measures."""

import numpy as np
from cases import FEATURES, amount, case, first_rows, kind, weight, x
from scipy.sparse import csgraph
from sklearn import cluster, manifold, metrics, neighbors

COLUMNS = "columns => ['a', 'b', 'c', 'd', 'e', 'f']"
METRICS = ("euclidean", "cosine", "manhattan")
HELD_OUT = 40


def in_order_of_first_rows(labels: np.ndarray) -> np.ndarray:
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels[labels >= 0]))}
    return np.array([numbers.get(label, -1) for label in labels])


def written(options: dict) -> str:
    return ", ".join(f"{name} => {value!r}" for name, value in options.items())


def searches() -> None:
    rest = f"{FEATURES} FROM t WHERE id >= {HELD_OUT}"
    for metric in METRICS:
        distances, rows = neighbors.NearestNeighbors(metric=metric).fit(x[HELD_OUT:]).kneighbors(x[:6])
        train = f"TRAIN nearest_neighbors(metric => '{metric}') INTO m {rest}"
        for column, expected in (("neighbor_id", rows + HELD_OUT), ("distance", distances)):
            case(f"{metric}: {column}", f"{train}; SELECT {column} FROM NEIGHBORS(m, t) WHERE id < 6", expected, 1e-9)
        select = "SELECT distance FROM PAIRWISE_DISTANCES(m, t) WHERE id < 3 AND neighbor_id < 50"
        case(f"{metric}: pairs", f"{train}; {select}", metrics.pairwise_distances(x[:3], x[40:50], metric), 1e-9)
    for options in ({}, {"weights": "distance", "n_neighbors": 9, "metric": "manhattan"}):
        classifier = neighbors.KNeighborsClassifier(**options).fit(x[6:], kind[6:])
        expected = np.column_stack([classifier.predict(x), classifier.predict_proba(x)[:, :2]])
        train = f"k_neighbors_classifier({written(options)}) INTO m TARGET kind {FEATURES} FROM t WHERE id >= 6"
        first_rows(train, train, "prediction, probability_0, probability_1", "PREDICT", expected, 1e-12)
        expected = neighbors.KNeighborsRegressor(**options).fit(x[6:], amount[6:]).predict(x)
        train = f"k_neighbors_regressor({written(options)}) INTO m TARGET amount {FEATURES} FROM t WHERE id >= 6"
        first_rows(train, train, "prediction", "PREDICT", expected, 1e-12)


def densities() -> None:
    every = [{"kernel": kernel, "bandwidth": 4.0} for kernel in ("tophat", "epanechnikov", "linear", "cosine")]
    every += [{"bandwidth": "scott"}, {"kernel": "exponential", "bandwidth": "silverman"}]
    for options in every:
        # With an even number of features, scikit-learn's cosine kernel does not integrate to 1.
        expected = neighbors.KernelDensity(**options).fit(x[:, :3], sample_weight=weight).score_samples(x[:, :3])
        train = f"kernel_density({written(options)}) INTO m WEIGHT w FEATURES (a, b, c) FROM t"
        first_rows(train, train, "prediction", "PREDICT", expected, 1e-8)
    expected = neighbors.KernelDensity().fit(x[HELD_OUT:]).score(x[:HELD_OUT]) / HELD_OUT
    train = f"TRAIN kernel_density INTO m {FEATURES} FROM t WHERE id >= {HELD_OUT}"
    case("density", f"{train}; SELECT log_likelihood FROM EVALUATE(m, (FROM t WHERE id < {HELD_OUT}))", expected, 1e-8)


def clusters() -> None:
    def check(function: str, options: dict, column: str, expected: np.ndarray) -> None:
        call = f"{function}(t, {written(options)}, {COLUMNS})"
        case(f"{call}: {column}", f"SELECT {column} FROM {call}", expected, 1e-9)

    for options in ({"eps": 2.1}, {"eps": 4.2, "min_samples": 7, "metric": "manhattan"}):
        check("dbscan", options, "prediction", cluster.DBSCAN(**options).fit_predict(x))
    labels = cluster.AgglomerativeClustering(40, linkage="single").fit_predict(x)
    check("agglomerative_clustering", {"n_clusters": 40}, "prediction", in_order_of_first_rows(labels))
    # Without core distances no edges tie, and so there is only one hierarchy.
    for options in (
        {"min_cluster_size": 8},
        {"min_cluster_size": 4, "cluster_selection_method": "leaf"},
        {"min_cluster_size": 4, "max_cluster_size": 30},
        {"min_cluster_size": 150, "allow_single_cluster": True},
    ):
        model = cluster.HDBSCAN(min_samples=1, copy=True, **options).fit(x)
        check("hdbscan", options | {"min_samples": 1}, "prediction", in_order_of_first_rows(model.labels_))
        check("hdbscan", options | {"min_samples": 1}, "probability", model.probabilities_.round(10))


def embeddings_and_measures() -> None:
    graph = neighbors.kneighbors_graph(x, 10, include_self=True)
    assert csgraph.connected_components(graph)[0] == 1
    expected = manifold.SpectralEmbedding(3, n_neighbors=10, random_state=0).fit_transform(x)
    call = f"SPECTRAL_EMBEDDING(t, n_components => 3, {COLUMNS})"
    case(call, f"SELECT spectral1, spectral2, spectral3 FROM {call} WHERE id < 20", expected[:20], 1e-4)
    for metric in METRICS:
        options = f"metric => '{metric}', {COLUMNS}"
        expected = metrics.silhouette_samples(x, kind, metric=metric)
        select = f"SELECT silhouette FROM SILHOUETTE_SAMPLES(t, labels => 'kind', {options}) WHERE id < 20"
        case(f"silhouettes, {metric}", select, expected[:20], 1e-8)
        case(f"silhouette, {metric}", f"FROM SILHOUETTE_SCORE(t, labels => 'kind', {options})", expected.mean(), 1e-8)
        expected = manifold.trustworthiness(x, np.column_stack([x[:, 0], amount]), n_neighbors=7, metric=metric)
        select = f"FROM TRUSTWORTHINESS(t, embedding => ['a', 'amount'], n_neighbors => 7, {options})"
        case(f"trustworthiness, {metric}", select, expected, 1e-12)


ALL = (searches, densities, clusters, embeddings_and_measures)
