//! Projections on random axes, which roughly keep the distances between rows.

use rand::distr::Open01;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warpframe_kernels::passes::ColumnMoments;
use warpframe_kernels::program::{Curve, Dense, DenseKind};

use super::{check_size, numbered};
use crate::design::Design;
use crate::model::Parameter;
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::statistics::{moments, terms};
use crate::{Result, refuse};

const N_COMPONENTS: OptionSpec = OptionSpec::new(
    &["n_components"],
    Kind::Between { least: 1, most: 8192, default: None },
    "How many columns to give. It must be given.",
);
const DENSITY: OptionSpec = OptionSpec::new(
    &["density"],
    Kind::Inside(None),
    "The share of the entries that are not 0. By default 1 over the root of the number of features.",
);

pub(crate) const GAUSSIAN_RANDOM_PROJECTION: Algorithm = Algorithm {
    names: &["gaussian_random_projection"],
    about: "Replaces its columns with `rp1`, `rp2`, ..., their products with normal random numbers. Learns `components`.",
    task: Task::Projection(|options, _| match options.count(&N_COMPONENTS) {
        Some(count) => Ok(numbered("rp", count)),
        None => refuse!("a random projection needs n_components"),
    }),
    options: &[N_COMPONENTS, SEED, COLUMNS, EXCLUDE],
    inputs: Inputs::OrSparse,
    effort: 2.0,
    fit: |training| fit(training, |fraction| Curve::Normal { margin: 0.0 }.of(fraction)),
};

pub(crate) const SPARSE_RANDOM_PROJECTION: Algorithm = Algorithm {
    names: &["sparse_random_projection"],
    about: "As `gaussian_random_projection`, with numbers that are mostly 0, and else of one size.",
    options: &[N_COMPONENTS, DENSITY, SEED, COLUMNS, EXCLUDE],
    fit: |training| {
        let density = training.options.number(&DENSITY).unwrap_or((training.width() as f64).sqrt().recip());
        fit(
            training,
            |fraction| if fraction < density { density.sqrt().recip().copysign(fraction - density / 2.0) } else { 0.0 },
        )
    },
    ..GAUSSIAN_RANDOM_PROJECTION
};

/// `draw` turns a uniform fraction into a number with a mean of 0 and a variance of 1.
fn fit(training: &mut Training, draw: impl Fn(f64) -> f64) -> Result<Fitted> {
    let (count, width) = (training.options.count(&N_COMPONENTS).unwrap_or_default(), training.width());
    check_size(training.name, count, width)?;
    let mut random = ChaCha8Rng::seed_from_u64(training.options.seed());
    let rows: Vec<Vec<f64>> =
        (0..count).map(|_| (0..width).map(|_| draw(random.sample(Open01)) / (count as f64).sqrt()).collect()).collect();
    let means =
        Vec::from_iter(moments(training.dataset, training.features, training.weight)?.iter().map(ColumnMoments::mean));
    let design = Design::new(terms(training.dataset, training.features, &means, false), training.sparse);
    let outputs = design.outputs(&mut training.dataset.graph, Dense::unbiased(DenseKind::Linear, rows.clone()));
    Ok(Fitted::new(outputs, vec![Parameter::matrix("components", rows)]))
}
