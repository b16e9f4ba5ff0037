"""Checks that XGBoost reads exported models, and predicts as they do: python3 tests/exchange/check_export.py BINARY"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost

DATA = Path(__file__).parent.parent / "reference" / "data.parquet"
FEATURES = ["a", "e", "h1", "k0", "colour"]
# The categories are in another order than ours, so XGBoost must go by their names.
rows = pd.read_parquet(DATA)[FEATURES].astype({"k0": "int64"})
rows["colour"] = pd.Categorical(rows.colour, ["red", "blue", "green"])
rows["k0"] = pd.Categorical(rows.k0, rows.k0.unique())
matrix = xgboost.DMatrix(rows, enable_categorical=True)

for kind, options, target, columns in (
    ("classifier", "", "flag", "probability"),
    ("classifier", "", "kind", "probability_0, probability_1, probability_2, probability_3"),
    ("regressor", "", "amount", "prediction"),
    ("regressor", "loss => 'poisson',", "visits", "prediction"),
    ("regressor", "loss => 'quantile', quantile => 0.9,", "amount", "prediction"),
    ("regressor", "loss => 'absolute_error',", "amount", "prediction"),
    ("regressor", "loss => 'huber',", "amount", "prediction"),
):
    with tempfile.TemporaryDirectory() as folder:
        shap = ", ".join(f"shap_{name}" for name in [*FEATURES, "base"])
        script = f"""
            CREATE VIEW t AS SELECT * REPLACE (k0::BIGINT AS k0) FROM '{DATA}';
            TRAIN gradient_boosting_{kind}({options} n_estimators => 10, categorical_features => ['k0']) INTO m
                TARGET {target} FEATURES ({", ".join(FEATURES)}) FROM t;
            EXPORT MODEL m TO '{folder}/m.json' FORMAT xgboost;
            COPY (FROM PREDICT(m, t, shap => true)) TO '{folder}/ours.parquet'"""
        subprocess.run([sys.argv[1], "--models", "memory://", "-c", script], check=True, stdout=subprocess.DEVNULL)
        model, ours = xgboost.Booster(model_file=f"{folder}/m.json"), pd.read_parquet(f"{folder}/ours.parquet")
    expected = ours[columns.split(", ")].to_numpy().squeeze()
    np.testing.assert_allclose(model.predict(matrix), expected, rtol=1e-5, atol=1e-5)
    if target != "kind":
        np.testing.assert_allclose(model.predict(matrix, pred_contribs=True), ours[shap.split(", ")], atol=2e-5)
print("XGBoost", xgboost.__version__, "predicts as the exported models do")
