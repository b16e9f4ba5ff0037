//! Boosting for distributions, survival times and formulas. SciPy's numbers for them are in `reference`.

use crate::support::{Db, assert_close, batch, doubles, noise, on_both_devices, random};
use rand::Rng;

/// The tables `train` and `test`, made of uniform `z0` to `z2`, `u` and `v`, and a normal `e`.
fn tables(db: &Db, rows: usize, columns: &str) {
    for (seed, name) in [(1, "train"), (2, "test")] {
        let random = &mut random(seed);
        let uniform = ["z0", "z1", "z2", "u", "v"].map(|name| (name, doubles((0..rows).map(|_| random.random()))));
        db.table(&format!("{name}_draws"), batch(uniform.into_iter().chain([("e", doubles(noise(random, rows)))])));
        db.run(&format!("CREATE OR REPLACE VIEW {name} AS SELECT z0, z1, z2, {columns} FROM {name}_draws"));
    }
}

const FAST: &str = "n_estimators => 25, learning_rate => 0.3, max_depth => 2";

fn intervals_cover_new_rows_in_any_units(db: &Db) {
    let fit = |factor: &str| {
        tables(
            db,
            4000,
            &format!("(1000 + 6 * z0 + (0.2 + 2 * z1) * sqrt(-2 * ln(u)) * cos(2 * pi() * v)) * {factor} AS y"),
        );
        db.run(&format!("TRAIN natural_boosting({FAST}) INTO m TARGET y FROM train"));
        db.numbers(&format!(
            "SELECT avg((y BETWEEN quantile_0_05 AND quantile_0_95)::INT), corr(parameter_scale / {factor}, z1),
             corr(prediction / {factor}, z0) FROM PREDICT(m, test, quantiles => [0.05, 0.95])"
        ))
    };
    let found = fit("1");
    assert!((0.87..0.93).contains(&found[0]) && found[1] > 0.9 && found[2] > 0.98, "{found:?}");
    assert_close(&fit("1e-40"), &found, 1e-4, "in other units");
}

fn every_family_learns_its_mean_and_orders_its_quantiles(db: &Db) {
    tables(db, 1500, "floor(-ln(u) * exp(1 + 2 * z0)) AS visits");
    for family in ["normal", "lognormal", "gamma", "poisson", "student_t", "negative_binomial", "tweedie"] {
        let target = format!("|> SET visits = visits + {}", u8::from(["lognormal", "gamma"].contains(&family)));
        let nll = |options: &str| {
            db.numbers(&format!(
                "TRAIN natural_boosting(distribution => '{family}', max_depth => 1, {options}) INTO m TARGET visits
                 FROM (FROM train {target} |> SELECT z0, visits |> AS made); SELECT nll FROM EVALUATE(m, (FROM test {target}))"
            ))[0]
        };
        assert!(
            nll("n_estimators => 1, gamma => 1e9") > nll("n_estimators => 5, learning_rate => 0.5") + 0.05,
            "{family}"
        );
        let ordered = "SELECT min((quantile_0_1 < quantile_0_9)::INT), corr(prediction, z0)
                       FROM PREDICT(m, (FROM test LIMIT 100), quantiles => [0.1, 0.9])";
        assert!(matches!(db.numbers(ordered)[..], [1.0, 0.8..=1.0]), "{family}");
    }
}

fn censored_times_give_their_scale_and_shape(db: &Db) {
    let time = "exp(0.5 + z0) * power(-ln(u), 1 / exp(0.2 + 1.2 * z1))";
    tables(db, 6000, &format!("least({time}, 7 * v) AS days, {time} < 7 * v AS seen"));
    db.run(&format!(
        "TRAIN weibull_boosting(event => 'seen', {FAST}) INTO m TARGET days FROM train |> CALL standardize()"
    ));
    let found = db.numbers(
        "SELECT corr(ln(parameter_scale), z0), corr(ln(parameter_shape), z1), avg(ln(parameter_scale) - 0.5 - z0),
                avg(survival_2 - exp(-power(2 / exp(0.5 + z0), exp(0.2 + 1.2 * z1))))
         FROM PREDICT(m, (SELECT z0, z1, z2 FROM test), times => [2])",
    );
    assert!(found[0] > 0.97 && found[1] > 0.95 && found[2].abs() < 0.03 && found[3].abs() < 0.02, "{found:?}");
    let aggregate = db.numbers("SELECT concordance_index(days, prediction, seen) FROM PREDICT(m, test) /* cpu */");
    assert!(aggregate[0] > 0.6 && aggregate == db.numbers("SELECT concordance FROM EVALUATE(m, test)"));
    let error = db.error("SET warpframe.memory_limit = '1KB'; FROM EVALUATE(m, test)");
    assert!(error.starts_with("the concordance needs all rows at once"), "{error}");
    db.run("SET warpframe.memory_limit = '1GB'");

    db.run(
        "TRAIN weibull_boosting(event => 'seen', n_estimators => 2, learning_rate => grid(0.01, 0.5)) INTO m TARGET days
         VALIDATE (cv => 2, scoring => 'nll') FROM train",
    );
    assert!(db.texts("DESCRIBE MODEL m").iter().any(|fact| fact.contains("learning_rate => 0.5")));
}

fn a_formula_holds_beyond_the_training_range(db: &Db) {
    let curve = |x: &str| format!("{x} AS x, exp(z0) * power({x}, sigmoid((1.5 - z1) * {x})) + 0.02 * e AS y");
    tables(db, 3000, &curve("(0.25 + 2.25 * u)"));
    db.run(&format!("CREATE VIEW beyond AS SELECT z0, z1, z2, {} FROM test_draws", curve("(3 + 2 * u)")));
    let error = |model: &str| {
        db.numbers(&format!("TRAIN {model} INTO m TARGET y FROM train; SELECT rmse FROM EVALUATE(m, beyond)"))[0]
    };
    let plain = error(&format!("gradient_boosting_regressor({FAST})"));
    let formula = "formula => 'A * power(X, sigmoid(b * x))', init => {a: 50, b: 0}, links => {a: 'log'}";
    assert!(5.0 * error(&format!("formula_boosting({formula}, {FAST})")) < plain);
    let found = db.numbers(
        "SELECT max(abs(prediction - parameter_a * power(x, sigmoid(parameter_b * x)))), corr(ln(parameter_a), z0),
                max(abs(ln(parameter_a) - shap_base_a - shap_z0_a - shap_z1_a - shap_z2_a))
         FROM PREDICT(m, beyond, shap => true)",
    );
    assert!(found[0] < 1e-12 && found[1] > 0.99 && found[2] < 1e-5, "{found:?}");
}

/// A wrong derivative would stop the constants short of where the noise is least.
fn every_function_is_differentiated(db: &Db) {
    tables(db, 200, "0.1 + u AS x, CASE WHEN v < 0.5 THEN 'north' ELSE 'south' END AS side, e / 100 AS e");
    let simple =
        "exp ln log log2 log10 sqrt cbrt abs sin cos tan cot asin acos atan sinh cosh tanh asinh atanh degrees radians";
    let others = [
        "acosh(1 + a * x)",
        "power(a, x) + power(x - least(x, 0.3), a)",
        "log(a, x) - log(x + 1, a)",
        "atan2(a, x) * atan2(x, a)",
        "least(a, x) + greatest(-a, -x * x) / a",
        "CASE WHEN side = 'north' THEN a * a WHEN x > 0.5 THEN a * sqrt(x - 0.5) ELSE 1 END",
    ];
    let all = Vec::from_iter(simple.split(' ').map(|name| format!("{name}(a * x)")).chain(others.map(String::from)));
    // Each kernel takes a second to compile.
    for formula in all.chunks(if db.is_gpu() { 8 } else { 1 }).map(|some| some.join(" + ")) {
        let rows = format!("(SELECT z0, x, side, {formula} + e AS y FROM (SELECT *, 0.6 AS a FROM train))");
        let text = formula.replace('\'', "''");
        let best = db.numbers(&format!(
            "TRAIN formula_boosting(formula => '{text}', init => {{a: 0.5}}, n_estimators => 1, learning_rate => 1e-9) INTO m
             TARGET y FROM {rows}; SELECT parameter_a FROM PREDICT(m, train) LIMIT 1"
        ))[0];
        let error = |a: f64| {
            db.numbers(&format!(
                "SELECT avg(power(y - ({formula}), 2)) FROM (SELECT *, {a}::DOUBLE AS a FROM {rows}) /* cpu */"
            ))[0]
        };
        assert!(error(best) <= error(best - 2e-5).min(error(best + 2e-5)), "{formula}: {best}");
    }
}

fn weights_and_early_stopping_count(db: &Db) {
    tables(db, 600, "CASE WHEN u < 0.5 THEN e ELSE 50 + e END AS y, CASE WHEN u < 0.5 THEN 1e-9 ELSE 1 END AS w");
    db.run("TRAIN natural_boosting(early_stopping_rounds => 3, gamma => 0, learning_rate => 0.5) INTO m TARGET y WEIGHT w FROM train");
    assert!(db.parameter("m", "n_estimators")[0] < 10.0);
    assert_close(&db.numbers("SELECT avg(prediction) FROM PREDICT(m, test)"), &[50.0], 0.01, "the heavy rows' mean");
}

fn mistakes_are_named(db: &Db) {
    tables(db, 100, "floor(3 * u) AS x, 1 + v AS y");
    let formula = |text: &str| format!("formula_boosting(formula => '{text}', init => {{a: 1}}) TARGET y FROM train");
    for (statement, expected) in [
        (
            "weibull_boosting TARGET x FROM train".into(),
            "weibull_boosting needs a target above 0, but \"x\" is as low as 0",
        ),
        ("weibull_boosting(event => 'x') TARGET y FROM train WHERE x = 0".into(), "the event \"x\" never happens"),
        ("weibull_boosting(event => 'x') TARGET y FROM train".into(), "or 1 or 0, but has the value 2"),
        (
            "weibull_boosting(event => 'x') TARGET y FROM train |> SET x = nullif(x, 2)".into(),
            "\"x\" is NULL or NaN in",
        ),
        (
            "weibull_boosting(event => 'x') TARGET y FROM train |> EXTEND x + z0 AS leak".into(),
            "\"leak\" is computed from",
        ),
        (
            "natural_boosting(distribution => 'poisson') TARGET y FROM train |> SET y = -y".into(),
            "a target of 0 or more",
        ),
        ("natural_boosting TARGET x FROM train WHERE x = 1".into(), "\"x\" is 1 in every row"),
        ("natural_boosting(power => 1.5) TARGET x FROM train".into(), "power is for distribution => 'tweedie'"),
        ("natural_boosting(distribution => 'tweedie', power => 2) TARGET x FROM train".into(), "from 1.01 to 1.99"),
        ("formula_boosting TARGET y FROM train".into(), "needs a formula and its parameters"),
        (formula("a * x").replace("1}", "0}, links => {a: 'log'}"), "needs a to start above 0"),
        (formula("a * x").replace("1}", "1}, links => {b: 'log'}"), "there is no parameter \"b\""),
        (formula("x * 2").replace("{a", "{x"), "\"x\" is both a column and a parameter"),
        (formula("a * (x"), "the formula is no SQL expression: Expected: )"),
        (formula("a; DROP TABLE t"), "the formula is no SQL expression"),
        (formula(&["a"; 300].join(" + ")), "the limit is 400"),
        (formula("a * b"), "there is no column or parameter \"b\""),
        (formula("a * y"), "is computed from the target"),
        (formula("a * random()"), "random() is volatile"),
        (formula("a * (SELECT 1)"), "cannot have a subquery"),
        (formula("a > x"), "must give a number"),
        (formula("x + floor(a * x)"), "cannot be differentiated by a, which goes into floor()"),
        (formula("CASE WHEN a > x THEN 1 ELSE 2 END"), "does not change smoothly with its parameter a"),
        (formula("a * ln(x)"), "not finite at its start: ln() gives -inf in "),
        (formula("a / x"), " of the rows, such as where x = 0"),
        (formula("a * nullif(x, 0)"), "nullif() gives NULL"),
        (formula("cbrt(a - x)"), "its derivative by a is inf"),
        (formula("sqrt(a - x)"), "the formula fails at its start: "),
    ] {
        let error = db.error(&format!("TRAIN {statement} /* cpu */"));
        assert!(error.contains(expected), "{statement}: {error}");
    }
    db.run("TRAIN ridge TARGET y FROM train; TRAIN natural_boosting(distribution => 'gamma', n_estimators => 1) INTO m TARGET y FROM train");
    for (call, expected) in [
        ("PREDICT(ridge, test, quantiles => [0.5])", "quantiles is for natural_boosting"),
        ("PREDICT(m, test, quantiles => [1])", "strictly between 0 and 1"),
        ("PREDICT(m, test, times => [1])", "times is for weibull_boosting"),
    ] {
        assert!(db.error(&format!("FROM {call}")).contains(expected), "{call}");
    }
    assert!(
        db.numbers("SELECT nll FROM EVALUATE(m, (FROM test |> SET y = y - 1.5))")[0].is_nan(),
        "an impossible value"
    );
}

on_both_devices!(
    intervals_cover_new_rows_in_any_units,
    every_family_learns_its_mean_and_orders_its_quantiles,
    censored_times_give_their_scale_and_shape,
    a_formula_holds_beyond_the_training_range,
    every_function_is_differentiated,
    weights_and_early_stopping_count,
    mistakes_are_named,
);

#[test]
fn each_group_can_have_a_model() {
    let db = Db::cpu();
    tables(&db, 400, "(u < 0.5)::INT AS g, v AS x, (2 + (u < 0.5)::INT) * v AS y, z1 < 0.8 AS seen");
    let found = db.numbers(
        "SELECT predict(line, 10, 0.5), predict(life, 0.5) > 0 FROM (
             SELECT g, fit_formula_boosting(y, x, z0, formula => 'a * x', init => {a: 1}) AS line,
                    fit_weibull_boosting(y, seen, x + 0, event => 'seen', n_estimators => 2) AS life
             FROM train GROUP BY g) ORDER BY g",
    );
    assert_close(&found, &[20.0, 1.0, 30.0, 1.0], 1e-6, "each group's slope");
}
