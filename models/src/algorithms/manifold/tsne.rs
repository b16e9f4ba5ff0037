//! t-SNE.

use warpframe_kernels::manifold::{Tsne, TsneStep, Weighting};
use warpframe_kernels::program::{Dense, DenseKind};

use super::{NEIGHBOUR_BYTES, columns, components, graph, mean_and_deviation, n_components, names, noise};
use crate::algorithms::neighbours::{Cloud, METRIC};
use crate::features::numbers;
use crate::linalg::leading_eigen;
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::statistics::{MOST_COVARIANCE_FEATURES, Spread, centred};
use crate::{Result, refuse};

const EXAGGERATED_ITERATIONS: usize = 250;
const START_DEVIATION: f64 = 1e-4;

const PERPLEXITY: OptionSpec =
    OptionSpec::new(&["perplexity"], Kind::Positive(30.0), "About how many neighbours count for a row.");
const EARLY_EXAGGERATION: OptionSpec = OptionSpec::new(
    &["early_exaggeration"],
    Kind::Positive(12.0),
    "How much harder neighbours pull in the first 250 iterations.",
);
const LEARNING_RATE: OptionSpec = OptionSpec::new(
    &["learning_rate"],
    Kind::Size,
    "By default a quarter of the rows over early_exaggeration, and at least 50.",
);
const MAX_ITER: OptionSpec = OptionSpec::new(
    &["max_iter", "n_iter"],
    Kind::Count { least: EXAGGERATED_ITERATIONS as i64, default: Some(1000) },
    "How many iterations to take.",
);
const ANGLE: OptionSpec = OptionSpec::new(
    &["angle"],
    Kind::Fraction(Some(0.5)),
    "Far rows push as one where their size over their distance is less than this. 0 is exact.",
);
const INIT: OptionSpec = OptionSpec::new(&["init"], Kind::Choice(&["pca", "random"]), "Where the rows start.");

pub(crate) const TSNE: Algorithm = Algorithm {
    names: &["tsne"],
    about: "Replaces its columns with `tsne1`, `tsne2`, ..., in which neighbours stay near.",
    task: Task::Projection(|options, _| names("tsne", options)),
    options: &[
        n_components(Tsne::MOST_COMPONENTS),
        PERPLEXITY,
        EARLY_EXAGGERATION,
        LEARNING_RATE,
        MAX_ITER,
        ANGLE,
        INIT,
        METRIC,
        SEED,
        COLUMNS,
        EXCLUDE,
    ],
    inputs: Inputs::Dense,
    effort: 20_000.0,
    fit,
};

fn principal_components(training: &mut Training, count: usize) -> Result<Vec<Vec<f64>>> {
    if training.features.len() > MOST_COVARIANCE_FEATURES {
        refuse!("tsne starts from PCA for at most {MOST_COVARIANCE_FEATURES} features; use init => 'random'");
    }
    let (dataset, count) = (&mut *training.dataset, count.min(training.features.len()));
    let spread = Spread::measure(dataset, training.features, None)?;
    let (_, axes) = leading_eigen(spread.products(spread.means.len(), true).as_ref(), count)?;
    let rows = axes.col_iter().map(|axis| axis.iter().copied().collect()).collect();
    let features = centred(dataset, training.features, &spread.means);
    let scores = dataset.graph.dense(Dense::unbiased(DenseKind::Linear, rows), &features);
    scores.into_iter().map(|score| numbers(dataset, score)).collect()
}

fn start(training: &mut Training) -> Result<Vec<Vec<f64>>> {
    let (options, count) = (training.options, components(training.options));
    let mut axes = noise(options.seed(), count, training.dataset.rows());
    let scores = if options.is(&INIT, "pca") { principal_components(training, count)? } else { Vec::new() };
    if let Some(deviation) = scores.first().map(|first| mean_and_deviation(first).1).filter(|&own| own > 0.0) {
        // An axis with no spread at all would never gain any.
        axes.iter_mut().flatten().for_each(|x| *x *= 1e-3);
        axes.iter_mut().flatten().zip(scores.into_iter().flatten()).for_each(|(x, score)| *x += score / deviation);
    }
    axes.iter_mut().flatten().for_each(|x| *x *= START_DEVIATION);
    Ok(axes)
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let (options, rows) = (training.options, training.require_rows(2)?);
    let number = |option| options.number(option).unwrap_or_default();
    let (perplexity, exaggeration) = (number(&PERPLEXITY), number(&EARLY_EXAGGERATION));
    if perplexity >= rows as f64 {
        refuse!("tsne has {rows} rows, and its perplexity, {perplexity}, must be less than that");
    }
    let others = ((3.0 * perplexity + 1.0) as usize).min(rows - 1);
    let cloud = Cloud::of(training, 256 + NEIGHBOUR_BYTES * others)?;
    let graph = graph(&cloud, None, others, Weighting::Perplexity(perplexity))?;
    let learning_rate = options.number(&LEARNING_RATE).unwrap_or((rows as f64 / exaggeration / 4.0).max(50.0));
    let early = TsneStep { exaggeration, momentum: 0.5, learning_rate, angle: number(&ANGLE) };
    let (mut tsne, iterations) =
        (Tsne::new(&cloud.place, &graph, &start(training)?)?, options.count(&MAX_ITER).unwrap_or(0));
    tsne.descend(early, EXAGGERATED_ITERATIONS, iterations)?;
    tsne.descend(
        TsneStep { exaggeration: 1.0, momentum: 0.8, ..early },
        iterations - EXAGGERATED_ITERATIONS,
        iterations,
    )?;
    let found = tsne.finish()?;
    if !found.iter().flatten().all(|x| x.is_finite()) {
        refuse!("tsne did not stay finite; lower learning_rate");
    }
    Ok(Fitted::new(training.give(columns(training, found)?), Vec::new()))
}
