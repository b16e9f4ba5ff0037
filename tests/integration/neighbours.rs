//! Searches against measuring every pair, and the hard cases of what is built on them.

use rand::Rng;
use warpframe::arrow::array::{Int32Array, RecordBatch};

use crate::beyond_memory::device_memory;
use crate::support::{Db, array, assert_close, batch, doubles, noise, on_both_devices, random, singles};

type Points = Vec<Vec<f64>>;

/// `id`, and `x0`, `x1`, ....
fn table(points: &Points, is_single: bool) -> RecordBatch {
    let column = |feature: usize| {
        let values = points.iter().map(|point| point[feature]);
        (format!("x{feature}"), if is_single { singles(values) } else { doubles(values) })
    };
    let ids = ("id".to_owned(), array(Int32Array::from_iter_values(0..points.len() as i32)));
    batch([ids].into_iter().chain((0..points[0].len()).map(column)))
}

/// Small whole numbers, whose distances are exact and often equal.
fn lattice(seed: u64, rows: usize, width: usize, origin: f64) -> Points {
    let random = &mut random(seed);
    (0..rows).map(|_| (0..width).map(|_| origin + f64::from(random.random_range(-4..=4))).collect()).collect()
}

/// Row `r` is around centre `r % count`, and the centres are far apart.
fn blobs(seed: u64, rows: usize, width: usize, count: usize) -> Points {
    let random = &mut random(seed);
    let mut points = Vec::from_iter((0..rows).map(|_| noise(random, width)));
    points
        .iter_mut()
        .enumerate()
        .for_each(|(row, point)| point[row % count % width] += 25.0 * (1 + row % count / width) as f64);
    points
}

fn distance(metric: &str, a: &[f64], b: &[f64]) -> f64 {
    let sum = |term: fn(f64, f64) -> f64| a.iter().zip(b).map(|(&a, &b)| term(a, b)).sum::<f64>();
    match metric {
        "euclidean" => sum(|a, b| (a - b).powi(2)).sqrt(),
        "manhattan" => sum(|a, b| (a - b).abs()),
        _ => 0.0 - sum(|a, b| a * b),
    }
}

/// The nearest rows and their distances, in turn.
fn by_all_pairs(metric: &str, points: &Points, queries: &Points, count: usize) -> Vec<f64> {
    let nearest = |query: &Vec<f64>| {
        let mut all =
            Vec::from_iter(points.iter().zip(0..).map(|(point, id)| [f64::from(id), distance(metric, query, point)]));
        all.sort_by(|a, b| a[1].total_cmp(&b[1]));
        all.into_iter().take(count).flatten()
    };
    queries.iter().flat_map(nearest).collect()
}

fn searched(db: &Db, options: &str, count: usize) -> Vec<f64> {
    db.numbers(&format!(
        "TRAIN nearest_neighbors({options}) INTO m FROM t;
         SELECT neighbor_id, distance FROM NEIGHBORS(m, q, n_neighbors => {count}) ORDER BY id, rank"
    ))
}

fn adjusted_rand(db: &Db, truth: &str, relation: &str) -> f64 {
    db.numbers(&format!("SELECT adjusted_rand_score({truth}, prediction) FROM {relation}"))[0]
}

fn searches_are_exact_and_ties_go_to_earlier_rows(db: &Db) {
    for (rows, queries, width, count, is_single, origin) in [
        (4500, 70, 2, 7, true, 500_000.0),
        (1300, 1, 7, 1, false, 0.0),
        (2100, 130, 13, 10, true, 500_000.0),
        (2300, 33, 37, 3, false, 0.0),
        (300, 9, 141, 250, true, 0.0),
        (5, 40, 20, 9, true, 0.0),
    ] {
        let (points, queries) = (lattice(1, rows, width, origin), lattice(2, queries, width, origin));
        db.table("t", table(&points, is_single));
        db.table("q", table(&queries, is_single));
        for metric in &["euclidean", "manhattan", "inner_product"][..if origin == 0.0 { 3 } else { 2 }] {
            let found = searched(db, &format!("metric => '{metric}'"), count);
            assert!(found == by_all_pairs(metric, &points, &queries, count), "{metric}, {rows} x {width}");
        }
    }
}

/// Half precision cannot tell the rows of a blob apart here, nor hold the outliers at all.
fn a_coarse_screen_loses_nothing(db: &Db) {
    for size in [1e-9, 1.0, 1e20] {
        let mut points = blobs(3, 700, 12, 3);
        points
            .iter_mut()
            .enumerate()
            .for_each(|(row, point)| point[5] += if row % 97 == 0 { 1e9 } else { 3e3 * (row % 2) as f64 });
        points.iter_mut().flatten().for_each(|x| *x *= size);
        let queries = points[..100].to_vec();
        db.table("t", table(&points, false));
        db.table("q", table(&queries, false));
        let ids = |pairs: Vec<f64>| Vec::from_iter(pairs.into_iter().step_by(2));
        assert_eq!(
            ids(searched(db, "", 4)),
            ids(by_all_pairs("euclidean", &points, &queries, 4)),
            "at a size of {size}"
        );
    }
}

fn cells_find_most_neighbours_and_all_cells_find_all(db: &Db) {
    let (points, queries) = (blobs(4, 3000, 10, 5), blobs(5, 100, 10, 5));
    db.table("t", table(&points, true));
    db.table("q", table(&queries, true));
    let exact = searched(db, "", 10);
    let recall = |options: &str| {
        let found = searched(db, &format!("algorithm => 'ivf'{options}"), 10);
        let shared = |(found, exact): (&[f64], &[f64])| {
            found.chunks(2).filter(|pair| exact.chunks(2).any(|own| own == *pair)).count()
        };
        found.chunks(20).zip(exact.chunks(20)).map(shared).sum::<usize>() as f64 / 1000.0
    };
    assert!(recall("") > 0.99 && recall(", n_lists => 9, n_probes => 9") == 1.0);
    assert!((0.2..0.9).contains(&recall(", n_probes => 2")));
    // Too few rows are within reach, so it searches all.
    assert_eq!(searched(db, "algorithm => 'ivf', n_probes => 1", 200), searched(db, "", 200));
}

fn clusters_far_from_the_origin_are_those_at_it(db: &Db) {
    let mut points = blobs(6, 600, 11, 4);
    points.iter_mut().flatten().for_each(|x| *x = (*x * 8.0).round() / 8.0);
    let far = points.iter().map(|point| point.iter().map(|x| x + 500_000.0).collect()).collect();
    db.table("near", table(&points, true));
    db.table("far", table(&far, true));
    for call in ["DBSCAN(t, eps => 3)", "HDBSCAN(t)", "AGGLOMERATIVE_CLUSTERING(t, n_clusters => 9)"] {
        let labels =
            |name: &str| db.numbers(&format!("SELECT prediction FROM {}", call.replace("(t", &format!("({name}"))));
        assert!(labels("far") == labels("near") && labels("far").contains(&3.0), "{call}");
    }
}

/// No step may take time or memory for each pair of them.
fn duplicates_and_a_huge_radius_are_quick(db: &Db) {
    let rows = if db.is_gpu() { 3000 } else { 150_000 };
    db.run(&format!(
        "CREATE TABLE t AS SELECT value AS id, value % 3 * 10 AS a, 1.5 AS b FROM range({rows}) /* cpu */"
    ));
    for call in [
        "DBSCAN(t)",
        "HDBSCAN(t)",
        "AGGLOMERATIVE_CLUSTERING(t, n_clusters => 3)",
        "SPECTRAL_CLUSTERING(t, n_clusters => 3)",
    ] {
        assert_eq!(adjusted_rand(db, "a", call), 1.0, "{call}");
    }
    let spread = "(SELECT sin(id) AS a, cos(id * 0.3) AS b FROM t)";
    assert_eq!(
        db.numbers(&format!("SELECT min(prediction), max(prediction) FROM DBSCAN({spread}, eps => 1e9)")),
        [0.0; 2]
    );
    let same = "SPECTRAL_EMBEDDING((SELECT b FROM t WHERE id < 600))";
    for call in [same, "UMAP(t, n_epochs => 5)", "TSNE((FROM t WHERE id < 100), perplexity => 5, max_iter => 250)"] {
        assert!(db.numbers(&format!("FROM {call}")).iter().all(|x| x.is_finite()), "{call}");
    }
}

fn new_rows_join_the_cluster_that_they_lie_in(db: &Db) {
    db.table("t", table(&blobs(7, 900, 4, 3), true));
    db.table("q", table(&blobs(8, 90, 4, 3), true));
    db.run("TRAIN hdbscan(min_cluster_size => 20) INTO m FROM t");
    assert_eq!(adjusted_rand(db, "id % 3", "PREDICT(m, q)"), 1.0);
    let own = db.numbers("SELECT prediction, probability FROM HDBSCAN(t, min_cluster_size => 20)");
    assert_eq!(db.numbers("SELECT prediction, probability FROM PREDICT(m, t)"), own);
    let moved = |by: f64| {
        db.numbers(&format!("SELECT avg(prediction), avg(probability) FROM PREDICT(m, (FROM q |> SET x3 = x3 + {by}))"))
    };
    assert!(moved(0.0)[1] > 0.6 && (0.01..0.4).contains(&moved(6.0)[1]) && moved(1000.0) == [-1.0, 0.0]);
}

fn embeddings_keep_neighbours_and_pieces(db: &Db) {
    db.table("t", table(&blobs(9, 400, 6, 8), true));
    for (function, options) in [("umap", ", n_epochs => 100"), ("tsne", ", perplexity => 10, max_iter => 400")] {
        db.run(&format!("CACHE TABLE e AS FROM t JOIN {function}(t{options}) AS u USING (id)"));
        let columns = format!("['{function}1', '{function}2']");
        let trust = db.numbers(&format!("FROM TRUSTWORTHINESS(e, embedding => {columns})"))[0];
        assert!(trust > 0.975, "{function}: {trust}");
        let clusters = format!("AGGLOMERATIVE_CLUSTERING(e, n_clusters => 8, columns => {columns})");
        assert_eq!(adjusted_rand(db, "id % 8", &clusters), 1.0, "{function}");
        db.run("UNCACHE TABLE e");
    }
    assert_eq!(adjusted_rand(db, "id % 8", "SPECTRAL_CLUSTERING(t)"), 1.0);
    // With more pieces than vectors, each piece is still one point.
    let spreads = db.numbers("SELECT stddev(spectral1) + stddev(spectral2) FROM SPECTRAL_EMBEDDING(t) GROUP BY id % 8");
    assert!(spreads.iter().all(|&spread| spread < 1e-5), "{spreads:?}");
}

fn umap_repeats_for_a_seed_and_places_new_rows(db: &Db) {
    db.table("t", table(&blobs(10, 300, 5, 3), true));
    db.table("q", table(&blobs(11, 60, 5, 3), true));
    let embedded = |seed: u64| db.numbers(&format!("FROM UMAP(t, n_epochs => 60, n_components => 3, seed => {seed})"));
    assert!(embedded(1) == embedded(1) && embedded(1) != embedded(2));
    db.run("TRAIN umap(n_epochs => 60, n_components => 3, seed => 1) INTO m FROM t");
    assert_eq!(db.numbers("FROM TRANSFORM(m, t)"), embedded(1));
    let placed = db.numbers("FROM TRANSFORM(m, q)");
    assert_eq!(db.numbers("FROM TRANSFORM(m, (FROM q WHERE id = 7))"), placed[28..32]);
    db.run(
        "TRAIN k_neighbors_classifier INTO c TARGET y FROM (SELECT *, id % 3 AS y FROM t) |> CALL umap(n_epochs => 60)",
    );
    assert_eq!(adjusted_rand(db, "id % 3", "PREDICT(c, q)"), 1.0);
}

fn spectral_clustering_follows_rings(db: &Db) {
    db.run(
        "CREATE TABLE t AS SELECT value AS id, (1 + value % 2) * cos(value * 0.01) AS a, (1 + value % 2) * sin(value * 0.01) AS b
         FROM range(628) /* cpu */",
    );
    assert_eq!(adjusted_rand(db, "id % 2", "SPECTRAL_CLUSTERING(t, n_clusters => 2)"), 1.0);
}

fn a_list_column_is_its_elements(db: &Db) {
    db.table("t", table(&blobs(12, 200, 3, 2), true));
    db.run("CREATE TABLE lists AS SELECT id, [x0, x1, x2] AS v FROM t /* cpu */");
    for call in ["SELECT prediction, probability FROM HDBSCAN(t, metric => 'cosine')", "FROM UMAP(t, n_epochs => 9)"] {
        assert_close(&db.numbers(&call.replace("(t,", "(lists,")), &db.numbers(call), 0.0, call);
    }
}

on_both_devices!(
    searches_are_exact_and_ties_go_to_earlier_rows,
    a_coarse_screen_loses_nothing,
    cells_find_most_neighbours_and_all_cells_find_all,
    clusters_far_from_the_origin_are_those_at_it,
    duplicates_and_a_huge_radius_are_quick,
    new_rows_join_the_cluster_that_they_lie_in,
    embeddings_keep_neighbours_and_pieces,
    umap_repeats_for_a_seed_and_places_new_rows,
    spectral_clustering_follows_rings,
    a_list_column_is_its_elements,
);

#[test]
#[ignore = "needs a GPU"]
fn an_index_stays_on_the_device_until_its_memory_is_needed() {
    let db = Db::gpu();
    db.run("SET warpframe.device_memory_limit = '4MB'");
    db.table("t", table(&lattice(1, 8000, 16, 0.0), true));
    db.table("q", table(&lattice(2, 3, 16, 0.0), true));
    let (found, used) = (searched(&db, "", 2), || device_memory(&db, "memory_used")[0]);
    assert!(used() > 700_000.0);
    db.run("CACHE TABLE large AS FROM range(450000); UNCACHE TABLE large");
    assert_eq!(used(), 0.0);
    assert_eq!(db.numbers("SELECT neighbor_id, distance FROM NEIGHBORS(m, q, n_neighbors => 2)"), found);
}
