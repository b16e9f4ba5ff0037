//! UMAP.

use warpframe_kernels::manifold::{Affinity, Umap, Weighting};
use warpframe_kernels::neighbours::{Answer, Place};

use super::spectrum::Search;
use super::{NEIGHBOUR_BYTES, columns, components, graph, mean_and_deviation, n_components, names, noise};
use crate::algorithms::neighbours::{Cloud, METRIC, N_LISTS, N_PROBES};
use crate::model::Parameter;
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec, Options, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::{Result, refuse};

/// 'auto' is exact up to this many numbers, and with so few features that the index's boxes serve as well as cells.
const MOST_EXACT_CELLS: usize = 1 << 23;
const FEW_FEATURES: usize = 8;
const FEW_ROWS: usize = 10_000;
/// A start need only be smooth.
const START_WALKS: usize = 40;
const START_REACH: f64 = 5.0;

const N_NEIGHBORS: OptionSpec = OptionSpec::new(
    &["n_neighbors"],
    Kind::Count { least: 2, default: Some(15) },
    "How many neighbours a row has, itself among them. More keep more of the overall shape.",
);
const MIN_DIST: OptionSpec = OptionSpec::new(&["min_dist"], Kind::NotNegative(0.1), "How near neighbours come to lie.");
const SPREAD: OptionSpec =
    OptionSpec::new(&["spread"], Kind::Positive(1.0), "The scale of distances in the embedding.");
const N_EPOCHS: OptionSpec = OptionSpec::new(
    &["n_epochs"],
    Kind::Between { least: 0, most: Umap::MOST_EPOCHS as i64, default: None },
    "By default 500 for up to 10,000 rows, and else 200.",
);
const LEARNING_RATE: OptionSpec =
    OptionSpec::new(&["learning_rate"], Kind::Positive(1.0), "The size of the first steps.");
const REPULSION_STRENGTH: OptionSpec =
    OptionSpec::new(&["repulsion_strength"], Kind::NotNegative(1.0), "How hard other rows push.");
const NEGATIVE_SAMPLE_RATE: OptionSpec = OptionSpec::new(
    &["negative_sample_rate"],
    Kind::Between { least: 0, most: Umap::MOST_NEGATIVES as i64, default: Some(5) },
    "How many random rows push for each neighbour that pulls.",
);
const INIT: OptionSpec = OptionSpec::new(&["init"], Kind::Choice(&["spectral", "random"]), "Where the rows start.");
const ALGORITHM: OptionSpec = OptionSpec::new(
    &["algorithm"],
    Kind::Choice(&["auto", "brute", "ivf"]),
    "The search for neighbours: exact, or approximate. 'auto' is 'ivf' for over 8 features and 8,388,608 values.",
);

pub(crate) const UMAP: Algorithm = Algorithm {
    names: &["umap"],
    about: "Replaces its columns with `umap1`, `umap2`, ..., in which neighbours stay near. Learns `a` and `b`. It takes no WEIGHT.",
    task: Task::Projection(|options, _| names("umap", options)),
    options: &[
        n_components(Umap::MOST_COMPONENTS),
        N_NEIGHBORS,
        MIN_DIST,
        SPREAD,
        METRIC,
        N_EPOCHS,
        LEARNING_RATE,
        REPULSION_STRENGTH,
        NEGATIVE_SAMPLE_RATE,
        INIT,
        ALGORITHM,
        N_LISTS,
        N_PROBES,
        SEED,
        COLUMNS,
        EXCLUDE,
    ],
    inputs: Inputs::Dense,
    effort: 2000.0,
    fit,
};

/// The `a` and `b` of least squares against a closeness of 1 up to `least`, which then falls exponentially. It takes
/// Gauss and Newton's steps in units of `spread`, where a = b = 1 is near enough.
fn curve(least: f64, spread: f64) -> (f64, f64) {
    let (mut log_a, mut b) = (0.0, 1.0);
    for _ in 0..30 {
        let [mut aa, mut ab, mut bb, mut to_a, mut to_b] = [0.0; 5];
        for x in (1..300).map(|step| 3.0 * f64::from(step) / 299.0) {
            let closeness = 1.0 / (1.0 + f64::exp(log_a + 2.0 * b * x.ln()));
            let (miss, by_a) = ((least / spread - x).exp().min(1.0) - closeness, closeness * (closeness - 1.0));
            let by_b = by_a * 2.0 * x.ln();
            [aa, ab, bb] = [aa + by_a * by_a, ab + by_a * by_b, bb + by_b * by_b];
            [to_a, to_b] = [to_a + by_a * miss, to_b + by_b * miss];
        }
        log_a += (bb * to_a - ab * to_b) / (aa * bb - ab * ab);
        b += (aa * to_b - ab * to_a) / (aa * bb - ab * ab);
    }
    (log_a.exp() / spread.powf(2.0 * b), b)
}

fn settings(options: &Options, rows: usize) -> Result<Umap> {
    let number = |option| options.number(option).unwrap_or_default();
    if number(&MIN_DIST) > number(&SPREAD) {
        refuse!("umap's min_dist must be at most its spread");
    }
    let (a, b) = curve(number(&MIN_DIST), number(&SPREAD));
    Ok(Umap {
        components: components(options),
        a,
        b,
        repulsion: number(&REPULSION_STRENGTH),
        negatives: options.count(&NEGATIVE_SAMPLE_RATE).unwrap_or_default(),
        learning_rate: number(&LEARNING_RATE),
        epochs: options.count(&N_EPOCHS).unwrap_or(if rows <= FEW_ROWS { 500 } else { 200 }),
        seed: options.seed(),
    })
}

/// Row by row.
fn start(place: &Place, graph: &Affinity, umap: &Umap, is_spectral: bool) -> Result<Vec<f64>> {
    let (rows, count) = (graph.count(), umap.components);
    let mut axes = noise(umap.seed, count, rows);
    if is_spectral && rows > count + 1 {
        let search = Search { count, seed: umap.seed, tolerance: 0.1, most_walks: START_WALKS };
        for (axis, values) in axes.iter_mut().zip(search.run(place, graph)?.0) {
            // A small piece of the graph lies far out, and the rows of any piece would all lie on one spot.
            let (mean, deviation) = mean_and_deviation(&values);
            let spot = |value: f64| ((value - mean) / (2.0 * deviation)).clamp(-1.5, 1.5);
            // Rounding leaves out the digits in which devices differ.
            axis.iter_mut()
                .zip(values)
                .for_each(|(x, value)| *x = (spot(value) * 1024.0).round() / 1024.0 + *x / 500.0);
        }
    }
    Ok((0..rows * count).map(|at| START_REACH * axes[at % count][at / count]).collect())
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let (options, rows, width) = (training.options, training.require_rows(2)?, training.features.len());
    let (umap, neighbours) = (
        settings(options, rows)?,
        training.at_most_rows("n_neighbors", options.count(&N_NEIGHBORS).unwrap_or_default()),
    );
    let cloud = Cloud::of(training, 384 + 48 * umap.components + NEIGHBOUR_BYTES * neighbours)?;
    let is_large = width > FEW_FEATURES && rows * width > MOST_EXACT_CELLS;
    let cells = cloud.cells(training, options.is(&ALGORITHM, "ivf") || (options.is(&ALGORITHM, "auto") && is_large))?;
    let (graph, place) = (graph(&cloud, cells.as_ref(), neighbours - 1, Weighting::Fuzzy)?, &cloud.place);
    let positions = umap.embed(place, &graph, &start(place, &graph, &umap, options.is(&INIT, "spectral"))?)?;
    if !positions.iter().all(|x| x.is_finite()) {
        refuse!("umap did not stay finite; lower learning_rate");
    }
    let axis = |axis: usize| positions[axis..].iter().step_by(umap.components).copied().collect();
    let values = columns(training, (0..umap.components).map(axis).collect())?;
    if training.is_call {
        return Ok(Fitted::new(training.give(values), Vec::new()));
    }
    let outputs = cloud.into_lookup(training, cells, neighbours, (Answer::Placement(umap), positions))?;
    training.remember(&outputs, values)?;
    Ok(Fitted::new(outputs, vec![Parameter::scalar("a", umap.a), Parameter::scalar("b", umap.b)]))
}
