"""Trains and saves other libraries' models, with their own answers: python3 tests/exchange/generate.py

It needs xgboost, lightgbm, treelite, scikit-learn and pandas. Each case in expected.json names a file, and either
the numbers that it must give for rows.parquet or the words with which it must be refused.
"""

import json
import pickle
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import treelite
import xgboost
from sklearn import ensemble

HERE = Path(__file__).parent
ROWS, SHOWN = 600, 40
NUMBERS = ["a", "b", "c", "often_zero"]

rng = np.random.default_rng(3)
frame = pd.DataFrame(rng.standard_normal((ROWS, 3)).round(1) * [1, 0.1, 1000], columns=NUMBERS[:3])
frame["often_zero"] = rng.integers(-1, 3, ROWS) * rng.integers(0, 2, ROWS) / 3
frame["colour"] = pd.Categorical.from_codes(rng.integers(0, 5, ROWS), ["red", "blue", "grey", "amber", "white"])
frame["shop"] = pd.Categorical.from_codes(rng.integers(0, 40, ROWS), rng.permutation(40) * 7 - 20)
frame["code"] = frame.shop.cat.codes.astype(np.int64)
signal = frame.a + 10 * frame.b * (frame.c > 0) + frame.colour.cat.codes % 2 + frame.code % 3 + 3 * frame.often_zero
amount = (signal + rng.normal(0, 0.3, ROWS)).to_numpy()
flag, kind, count = (amount > 2).astype(int), np.digitize(amount, [1, 3]), rng.poisson(np.exp(amount / 4))
for column in ("a", "c", "colour"):
    frame.loc[rng.random(ROWS) < 0.15, column] = np.nan
numbers, mixed, coded = frame[NUMBERS], frame[[*NUMBERS, "colour", "shop"]], frame[[*NUMBERS, "code"]]
# No model has seen a missing b.
shown = frame[:SHOWN].assign(b=frame.b[:SHOWN].mask(np.arange(SHOWN) % 7 == 0))

cases = []


def case(file, expected, columns="prediction", clause="", shap=False):
    if np.ndim(expected) == 2 and not shap:
        columns = ", ".join(f"probability_{label}" for label in range(expected.shape[1]))
    select = f"SELECT {columns} FROM PREDICT(m, t{', shap => true' * shap})"
    numbers = [float(f"{number:.8g}") for number in np.ravel(expected)]
    cases.append({"file": file, "clause": clause, "select": select, "expected": numbers})


def refusal(file, words):
    cases.append({"file": file, "clause": "", "refusal": words})


def contributions(file, shares, names, classes):
    suffixes = [""] if classes == 1 else [f"_{label}" for label in range(classes)]
    case(file, shares, ", ".join(f"shap_{name}{end}" for end in suffixes for name in [*names, "base"]), shap=True)


def xgboost_model(file, rows, labels, rounds=3, **options):
    matrix = xgboost.DMatrix(rows, labels, enable_categorical=True)
    model = xgboost.train({"max_depth": 3, "seed": 1} | options, matrix, rounds)
    model.save_model(HERE / file)
    return model


def xgboost_cases():
    for file, rows, labels, options in (
        ("binary.json", mixed, flag, {"objective": "binary:logistic", "max_cat_to_onehot": 1}),
        ("deep.ubj", mixed, amount, {"max_depth": 9, "rounds": 1, "min_child_weight": 8, "max_cat_to_onehot": 8}),
        ("classes.ubj", numbers, kind, {"objective": "multi:softprob", "num_class": 3, "rounds": 2}),
        ("poisson.json", numbers, count, {"objective": "count:poisson"}),
        ("share.json", numbers, flag, {"objective": "reg:logistic", "base_score": 0.2}),
        ("raw.json", numbers, flag, {"objective": "binary:logitraw"}),
        ("median.json", numbers, amount, {"objective": "reg:absoluteerror"}),
        ("dart.json", numbers, amount, {"booster": "dart", "rate_drop": 0.5, "one_drop": 1}),
        ("forest.json", numbers, amount, {"num_parallel_tree": 3, "subsample": 0.6, "rounds": 1}),
        ("pruned.json", numbers, amount, {"tree_method": "exact", "gamma": 30, "max_depth": 4}),
    ):
        file = f"xgboost_{file}"
        model = xgboost_model(file, rows, labels, **options)
        matrix = xgboost.DMatrix(shown[rows.columns], enable_categorical=True)
        case(file, model.predict(matrix), "probability" if file == "xgboost_binary.json" else "prediction")
        contributions(file, model.predict(matrix, pred_contribs=True), rows.columns, options.get("num_class", 1))

    stopped = xgboost.XGBRegressor(max_depth=2, learning_rate=1, early_stopping_rounds=2)
    stopped.fit(numbers[:60].to_numpy(), amount[:60], eval_set=[(numbers[60:].to_numpy(), amount[60:])], verbose=False)
    stopped.save_model(HERE / "xgboost_stopped.json")
    case("xgboost_stopped.json", stopped.predict(shown[NUMBERS].to_numpy()), clause=f"FEATURES ({', '.join(NUMBERS)})")

    for file, labels, options, words in (
        ("xgboost_linear.json", amount, {"booster": "gblinear"}, "booster gblinear"),
        ("xgboost_hinge.json", flag, {"objective": "binary:hinge"}, "objective binary:hinge"),
        ("xgboost_targets.json", np.column_stack([amount, count]), {}, "several targets"),
    ):
        xgboost_model(file, numbers, labels, rounds=1, max_depth=1, **options)
        refusal(file, words)


def lightgbm_model(file, rows, labels, rounds=3, categorical="auto", **options):
    options = {"num_leaves": 7, "min_data_per_group": 5, "cat_smooth": 1, "verbosity": -1, "seed": 1} | options
    model = lightgbm.train(options, lightgbm.Dataset(rows, labels, categorical_feature=categorical), rounds)
    model.save_model(HERE / file)
    return model


def lightgbm_cases():
    for file, rows, labels, options in (
        ("binary", mixed, flag, {"objective": "binary", "sigmoid": 0.7, "num_leaves": 16}),
        ("classes", coded, kind, {"objective": "multiclass", "num_class": 3, "categorical": ["code"], "rounds": 2}),
        ("tweedie", numbers, count, {"objective": "tweedie"}),
        ("zeros", numbers, amount, {"zero_as_missing": True}),
        ("forest", numbers, amount, {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.6}),
        ("stump", numbers, amount, {"min_data_in_leaf": ROWS}),
    ):
        file = f"lightgbm_{file}.txt"
        model, rows = lightgbm_model(file, rows, labels, **options), shown[rows.columns]
        case(file, model.predict(rows), "probability" if options.get("objective") == "binary" else "prediction")
        # LightGBM does not average a forest's contributions.
        if "boosting" not in options:
            contributions(file, model.predict(rows, pred_contrib=True), rows.columns, options.get("num_class", 1))
    for file, labels, options, words in (
        ("lightgbm_linear.txt", amount, {"linear_tree": True}, "linear_tree"),
        ("lightgbm_one_against_all.txt", kind, {"objective": "multiclassova", "num_class": 3}, "multiclassova"),
    ):
        lightgbm_model(file, numbers, labels, rounds=1, num_leaves=2, **options)
        refusal(file, words)


def treelite_cases():
    small, clause = {"n_estimators": 2, "max_depth": 3, "random_state": 0}, f"FEATURES ({', '.join(NUMBERS)})"
    for name, model, labels in (
        ("regressor", ensemble.RandomForestRegressor(**small), amount),
        ("binary", ensemble.RandomForestClassifier(**small), flag),
        ("classes", ensemble.ExtraTreesClassifier(**small), kind),
        ("boosted", ensemble.HistGradientBoostingClassifier(max_iter=2, max_depth=2), kind),
        ("isolation", ensemble.IsolationForest(n_estimators=2, max_samples=16, random_state=0), None),
    ):
        file, rows = f"treelite_{name}.bin", shown[NUMBERS].to_numpy()
        treelite.sklearn.import_model(model.fit(numbers.to_numpy(), labels)).serialize(HERE / file)
        if labels is None:
            case(file, model.decision_function(rows), "score", clause)
        else:
            case(file, getattr(model, "predict_proba", model.predict)(rows), clause=clause)
    (HERE / "forest.pickle").write_bytes(pickle.dumps(ensemble.RandomForestRegressor()))
    refusal("forest.pickle", "a pickle")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    shown.astype({"colour": "string", "shop": "int64"}).to_parquet(HERE / "rows.parquet", index=False)
    for add_cases in (xgboost_cases, lightgbm_cases, treelite_cases):
        add_cases()
    (HERE / "expected.json").write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")
