"""scikit-learn's least angle regression and covariances."""

import numpy as np
from cases import FEATURES, amount, case, first_rows, linear, parameters, x
from sklearn import covariance, linear_model


def least_angles() -> None:
    for count in (1, 3):
        model = linear_model.Lars(n_nonzero_coefs=count).fit(x, amount)
        parameters(
            f"lars, {count}", f"lars(n_nonzero_coefs => {count}) INTO m TARGET amount {FEATURES}", linear(model), 1e-9
        )
    whole = linear_model.LinearRegression().fit(x, amount)
    parameters("lars", f"lars INTO m TARGET amount {FEATURES}", linear(whole), 1e-9)
    train = "lars INTO m TARGET amount FEATURES (a, b, c, d, e, f, again, total) FROM t |> EXTEND a AS again, b + c AS total"
    first_rows("lars, collinear", train, "prediction", "PREDICT", whole.predict(x), 1e-9)


def covariances() -> None:
    for name, model in (
        ("empirical_covariance", covariance.EmpiricalCovariance()),
        ("ledoit_wolf", covariance.LedoitWolf()),
        ("ledoit_wolf(assume_centered => true)", covariance.LedoitWolf(assume_centered=True)),
    ):
        train = f"{name} INTO m {FEATURES}"
        parameters(name, train, {"covariance": model.fit(x).covariance_, "precision": model.precision_}, 1e-9)
        rows = np.column_stack([[model.score(row[None]) for row in x], model.mahalanobis(x)])
        first_rows(f"{name}: rows", f"{train} FROM t", "prediction, mahalanobis", "PREDICT", rows, 1e-9)
        case(f"{name}: score", f"TRAIN {train} FROM t; SELECT log_likelihood FROM EVALUATE(m, t)", model.score(x), 1e-9)


ALL = (least_angles, covariances)
