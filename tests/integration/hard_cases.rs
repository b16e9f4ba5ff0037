//! Inputs that are known to break other libraries. The collinear, unscaled and separable ones are
//! among the reference cases, and the very large ones are in `large`.

use std::sync::Arc;

use rand::Rng;
use warpframe::arrow::array::FixedSizeListArray;
use warpframe::arrow::array::{DictionaryArray, Int32Array, Int64Array, StringArray};
use warpframe::arrow::datatypes::Float64Type;
use warpframe::arrow::datatypes::Int8Type;
use warpframe_models::registry::ALGORITHMS;

use crate::common_checks::{apply, sample, train};
use crate::support::{Db, array, assert_close, batch, doubles, noise, on_both_devices, random, singles};

fn variance(values: &[f64]) -> f64 {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    values.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / values.len() as f64
}

fn constant_and_tiny_columns_standardize(db: &Db) {
    let tiny: Vec<f64> = noise(&mut random(0), 1000).iter().map(|x| x * 1e-12).collect();
    for floats in [singles, doubles] as [fn(Vec<f64>) -> _; 2] {
        db.table("t", batch([("constant", floats(vec![27.31; 1000])), ("tiny", floats(tiny.clone()))]));
        assert_eq!(db.numbers("SELECT constant FROM STANDARDIZE(t)"), [0.0; 1000]);
        assert_close(&[variance(&db.numbers("SELECT tiny FROM STANDARDIZE(t)"))], &[1.0], 1e-6, "variance");
    }
}

fn huge_offsets_change_nothing(db: &Db) {
    const ORIGIN: i64 = 1_700_000_000_000_000_000;
    let random = &mut random(1);
    // Multiples of 256, which a Float64 of this size holds exactly.
    let mut offsets = || -> Vec<i64> { (0..3001).map(|_| random.random_range(-20_000..20_000) * 256).collect() };
    let (a, mut b) = (offsets(), offsets());
    b.iter_mut().zip(&a).for_each(|(b, a)| *b += a);
    let y = a.iter().zip(&b).map(|(&a, &b)| (a - 2 * b + random.random_range(-4_000_000..4_000_000)) as f64 / 1e6);
    let y: Vec<f64> = y.collect();
    let outcome = |origin: i64| {
        let integers = Int64Array::from_iter_values(a.iter().map(|a| origin + a));
        db.table(
            "t",
            batch([
                ("a", array(integers)),
                ("b", doubles(b.iter().map(|b| (origin + b) as f64))),
                ("y", doubles(y.clone())),
            ]),
        );
        [
            "SELECT a, b FROM STANDARDIZE(t)",
            "SELECT pc1, pc2 FROM PCA(t, exclude => ['y'])",
            "TRAIN linear_regression INTO m TARGET y FROM t; SELECT prediction FROM PREDICT(m, t)",
            "TRAIN logistic_regression INTO m TARGET y FROM t |> SET y = y > 0; SELECT probability FROM PREDICT(m, t)",
            "TRAIN gradient_boosting_regressor(n_estimators => 3) INTO m TARGET y FROM t; SELECT prediction FROM PREDICT(m, t)",
            "TRAIN decision_tree_regressor(max_depth => 6) INTO m TARGET y FROM t; SELECT prediction FROM PREDICT(m, t)",
            "TRAIN kmeans(n_clusters => 3) INTO m EXCLUDE (y) FROM t; SELECT distance FROM PREDICT(m, t)",
        ]
        .map(|script| (script, db.numbers(script)))
    };
    for ((script, far), (_, near)) in outcome(ORIGIN).into_iter().zip(outcome(0)) {
        assert_close(&far, &near, 1e-9, script);
    }
    let exact = variance(&a.iter().map(|&a| a as f64).collect::<Vec<_>>());
    outcome(ORIGIN);
    db.run("TRAIN standardize INTO s FROM t");
    assert_close(&db.parameter("s", "var")[..1], &[exact], 1e-12, "variance");
}

fn far_float32_points_cluster_as_near_ones(db: &Db) {
    // Multiples of 1/16, which Float32 holds exactly at 500,000.
    let random = &mut random(2);
    let mut axis = |bit: usize| -> Vec<f64> {
        (0..999).map(|row| 4.0 * f64::from(row >> bit & 1) + f64::from(random.random_range(-16..16)) / 16.0).collect()
    };
    let (x, y) = (axis(0), axis(1));
    let clusters = |origin: f64, count: usize, rows: usize| {
        let moved = |values: &[f64]| singles(values[..rows].iter().map(|value| origin + value));
        db.table("t", batch([("x", moved(&x)), ("y", moved(&y))]));
        db.numbers(&format!(
            "TRAIN kmeans(n_clusters => {count}) FROM t; SELECT prediction, distance FROM PREDICT(kmeans, t)"
        ))
    };
    assert_close(&clusters(500_000.0, 4, 999), &clusters(0.0, 4, 999), 1e-6, "clusters and distances");
    assert!(clusters(500_000.0, 7, 7).chunks(2).all(|row| row[1] == 0.0), "a point is not 0 from itself");

    // Centring cannot help groups that are far from each other.
    let apart = x.iter().enumerate().map(|(row, x)| x + 500_000.0 * (row >> 1 & 1) as f64);
    db.table("t", batch([("x", singles(apart))]));
    let labels = db.numbers("SELECT prediction FROM KMEANS(t, n_clusters => 4, init => 'first', tol => 0)");
    assert!(labels.iter().enumerate().all(|(row, &label)| label == (row % 4) as f64));
}

fn rank_deficient_input_stays_finite(db: &Db) {
    db.table("full_rank", sample(200, 40, 2));
    for source in
        ["SELECT *, x0 AS again, x1 + x2 AS total, 1.0::FLOAT AS one FROM full_rank", "FROM full_rank LIMIT 11"]
    {
        db.run(&format!("CREATE OR REPLACE TABLE t AS {source}"));
        for algorithm in ALGORITHMS {
            db.run(&train(algorithm, false, "t"));
            let found = db.numbers(&apply(algorithm, "t"));
            assert!(!found.is_empty() && found.iter().all(|x| x.abs() < 1e3), "{}", algorithm.name());
        }
        let whitened = db.numbers("SELECT * EXCEPT (y, w) FROM PCA(t, whiten => true, exclude => ['y', 'w'])");
        assert!(whitened.iter().all(|x| x.abs() < 10.0), "whitening blew up");
    }
}

fn components_have_one_sign(db: &Db) {
    db.table("t", sample(500, 12, 2));
    db.run("TRAIN pca(n_components => 4) EXCLUDE (y, w) FROM t");
    for component in db.parameter("pca", "components").chunks(12) {
        assert!(component.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap() > 0.0);
    }
    let stored = db.run("FROM TRANSFORM(pca, t)");
    assert_eq!(db.run("FROM PCA(t, n_components => 4, exclude => ['y', 'w'])").columns(), stored.columns());
}

fn dictionaries_do_not_matter(db: &Db) {
    let coded = |keys: Vec<Option<i8>>, values: [&str; 3]| {
        array(DictionaryArray::<Int8Type>::new(keys.into(), Arc::new(StringArray::from(values.to_vec()))))
    };
    let keys = vec![Some(0), Some(1), None, Some(0), Some(1), None];
    db.table("t", batch([("s", coded(keys, ["a", "b", "unused"])), ("y", doubles([1.0, 5.0, 12.0, 1.0, 5.0, 12.0]))]));
    db.table("new", batch([("s", coded(vec![Some(2), Some(0), None, Some(1)], ["b", "unseen", "a"]))]));
    let found = db.numbers("TRAIN linear_regression INTO m TARGET y FROM t; SELECT prediction FROM PREDICT(m, new)");
    assert_close(&found, &[1.0, 5.0, 12.0, 6.0], 1e-9, "a, b, NULL and an unseen string");
}

fn duplicate_points_end_with_finite_centres(db: &Db) {
    for floats in [singles, doubles] as [fn(Vec<f64>) -> _; 2] {
        db.table("t", batch([("x", floats((0..300).map(|row| 0.1 * f64::from(row / 100)).collect()))]));
        for init in ["k-means++", "random", "first"] {
            let (_, warnings) =
                db.try_run(&format!("TRAIN kmeans(n_clusters => 5, init => '{init}', n_init => 1) FROM t")).unwrap();
            assert_eq!(warnings, ["kmeans found only 3 distinct points for n_clusters = 5"], "{init}");
            assert!(db.parameter("kmeans", "cluster_centers").iter().all(|x| (-1e-6..0.21).contains(x)));
            assert!(db.numbers("SELECT inertia FROM EVALUATE(kmeans, t)")[0] < 1e-20, "{init}");
        }
    }
}

fn a_small_far_cluster_is_found(db: &Db) {
    let mut x = noise(&mut random(3), 20_000);
    x[17_123] = 1e4;
    db.table("t", batch([("x", singles(x))]));
    db.run("TRAIN kmeans(n_clusters => 2) FROM t");
    assert!(db.parameter("kmeans", "cluster_centers").iter().any(|centre| (centre - 1e4).abs() < 1e-2));
}

fn extreme_float32_sizes_neither_overflow_nor_vanish(db: &Db) {
    let (x, y) = (noise(&mut random(4), 500), noise(&mut random(5), 500));
    let outcome = |size: f64| {
        db.table(
            "t",
            batch([("x", singles(x.iter().map(|x| 3.0 * x * size))), ("y", singles(y.iter().map(|y| y * size)))]),
        );
        let components = db.numbers("SELECT pc1 FROM PCA(t)").iter().map(|x| x / size).collect();
        [components, db.numbers("SELECT prediction FROM KMEANS(t, n_clusters => 3, init => 'first')")]
    };
    for size in [2f64.powi(80), 2f64.powi(-80)] {
        for (found, expected) in outcome(size).iter().zip(outcome(1.0)) {
            assert_close(found, &expected, 1e-5, &format!("size {size:e}"));
        }
    }
}

/// Enough rows that the first steps are taken on a sample, which here has no row of one class.
fn a_class_missing_from_the_sample_is_still_learned(db: &Db) {
    let x = noise(&mut random(6), 20_000);
    let is_rare = |row: usize| (100..130).contains(&row);
    let labels = Int32Array::from_iter_values((0..x.len()).map(|row| i32::from(is_rare(row))));
    let shifted = x.iter().enumerate().map(|(row, x)| x + if is_rare(row) { 2.0 } else { 0.0 });
    db.table("t", batch([("x", doubles(shifted)), ("y", array(labels))]));
    let expected_positives = "SELECT sum(probability) FROM PREDICT(m, t) /* cpu */";
    assert_eq!(db.texts("TRAIN logistic_regression INTO m TARGET y FROM t")[8], "true");
    assert_close(&db.numbers(expected_positives), &[30.0], 1e-2, "the optimum predicts as many positives as there are");
}

fn many_categories_keep_the_commonest(db: &Db) {
    // 0..100 occur twice, and 5,000 others once.
    let codes: Vec<i64> = (0..100).chain(0..100).chain(1000..6000).map(|code| code * 1_000_003 - 50).collect();
    let names = StringArray::from_iter_values(codes.iter().map(|code| format!("c{code}")));
    db.table("t", batch([("code", array(Int64Array::from(codes))), ("name", array(names))]));
    for (column, options) in [("code", "categorical_features => ['code'],"), ("name", "")] {
        let (_, warnings) =
            db.try_run(&format!("TRAIN kmeans({options} n_clusters => 1) FEATURES ({column}) FROM t")).unwrap();
        assert!(warnings[0].starts_with(&format!("column \"{column}\" has 5100 distinct values")), "{warnings:?}");
        let shares: Vec<f64> = [2.0 / 5200.0; 100].into_iter().chain([5000.0 / 5200.0]).collect();
        assert_close(&db.parameter("kmeans", "cluster_centers"), &shares, 1e-12, column);
    }
}

fn six_hundred_columns_fit(db: &Db) {
    db.table("t", sample(301, 600, 2));
    db.run("TRAIN logistic_regression INTO m TARGET y EXCLUDE (w) FROM t |> CALL standardize()");
    assert_eq!(db.numbers("SELECT accuracy FROM EVALUATE(m, t)"), [1.0]);
}

fn long_lists_give_their_components_without_a_square_matrix(db: &Db) {
    components_of_lists(db, 1100, 1036);
    components_of_lists(db, 150, 2052);
}

/// The lists are three columns along orthonormal axes, so they have those columns' variances.
fn components_of_lists(db: &Db, rows: usize, width: usize) {
    let [a, b, c] = [1, 2, 3].map(|seed| noise(&mut random(seed), rows));
    let axes =
        |j: usize| [j % 2, j / 2 % 2, (j + j / 2) % 2].map(|bit| (2.0 * bit as f64 - 1.0) / (width as f64).sqrt());
    let list = |row: usize| {
        let own = [3.0 * a[row], 2.0 * b[row], c[row]];
        Some((0..width).map(move |j| Some(j as f64 + axes(j).iter().zip(own).map(|(x, y)| x * y).sum::<f64>())))
    };
    let lists = array(FixedSizeListArray::from_iter_primitive::<Float64Type, _, _>((0..rows).map(list), width as i32));
    let weights = doubles((0..rows).map(|row| 1.0 + (row % 3) as f64));
    db.table("t", batch([("v", lists), ("w", weights), ("a", doubles(a)), ("b", doubles(b)), ("c", doubles(c))]));
    db.run("TRAIN pca INTO narrow WEIGHT w FROM (SELECT 3 * a AS a, 2 * b AS b, c, w FROM t)");
    db.run("TRAIN pca(n_components => 3, svd_solver => 'randomized', n_oversamples => 1) INTO wide WEIGHT w FEATURES (v) FROM t");
    let [found, expected] = ["wide", "narrow"].map(|model| db.parameter(model, "explained_variance"));
    assert_close(&found, &expected, 1e-9, "variances");
    let first =
        |model: &str, rows: &str| db.numbers(&format!("SELECT abs(pc1) FROM TRANSFORM({model}, ({rows} LIMIT 40))"));
    assert_close(
        &first("wide", "FROM t"),
        &first("narrow", "SELECT 3 * a AS a, 2 * b AS b, c FROM t"),
        1e-7,
        "components",
    );
}

on_both_devices!(
    constant_and_tiny_columns_standardize,
    huge_offsets_change_nothing,
    far_float32_points_cluster_as_near_ones,
    rank_deficient_input_stays_finite,
    components_have_one_sign,
    dictionaries_do_not_matter,
    duplicate_points_end_with_finite_centres,
    a_small_far_cluster_is_found,
    extreme_float32_sizes_neither_overflow_nor_vanish,
    a_class_missing_from_the_sample_is_still_learned,
    many_categories_keep_the_commonest,
    six_hundred_columns_fit,
    long_lists_give_their_components_without_a_square_matrix,
);
