//! Naive Bayes. Each kind sums some features for each class, and predicts with a linear function of them.

use arrow::datatypes::DataType::Int32;
use warpframe_kernels::passes::ColumnMoments;
use warpframe_kernels::program::{Arithmetic, Dense, DenseKind, NodeId};
use warpframe_kernels::sparse::Reading;

use super::preprocessing::above;
use crate::categories::Categories;
use crate::design::Design;
use crate::features::{Feature, nodes, widened};
use crate::linalg::identity;
use crate::model::Parameter;
use crate::options::{CATEGORICAL_FEATURES, Kind, OptionSpec, POS_LABEL};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::statistics::{centred, moments};
use crate::{Result, refuse};

const ALPHA: OptionSpec = OptionSpec::new(&["alpha"], Kind::Positive(1.0), "What is added to every count.");
const FIT_PRIOR: OptionSpec =
    OptionSpec::new(&["fit_prior"], Kind::Flag(true), "Learn how common each class is, or else take them as equal.");
const NORM: OptionSpec = OptionSpec::new(&["norm"], Kind::Flag(false), "Make each class's weights sum to 1.");
const BINARIZE: OptionSpec =
    OptionSpec::new(&["binarize"], Kind::NotNegative(0.0), "The greatest value that counts as absent.");
const VAR_SMOOTHING: OptionSpec = OptionSpec::new(
    &["var_smoothing"],
    Kind::Positive(1e-9),
    "The share of the greatest variance that is added to each.",
);

pub(crate) const GAUSSIAN_NB: Algorithm = Algorithm {
    names: &["gaussian_nb", "gaussian_naive_bayes"],
    about: "Takes each feature as normal within each class. Learns `theta`, `var` and `class_prior`.",
    task: Task::Classifier,
    options: &[VAR_SMOOTHING, POS_LABEL, CATEGORICAL_FEATURES],
    inputs: Inputs::Dense,
    effort: 3.0,
    fit: gaussian,
};

pub(crate) const MULTINOMIAL_NB: Algorithm = Algorithm {
    names: &["multinomial_nb", "multinomial_naive_bayes"],
    about: "Takes the features, which must not be negative, as counts. Learns `feature_log_prob` and `class_log_prior`.",
    options: &[ALPHA, FIT_PRIOR, POS_LABEL, CATEGORICAL_FEATURES],
    inputs: Inputs::OrSparse,
    fit: multinomial,
    ..GAUSSIAN_NB
};

pub(crate) const COMPLEMENT_NB: Algorithm = Algorithm {
    names: &["complement_nb", "complement_naive_bayes"],
    about: "As `multinomial_nb`, from the counts of all the other classes, which suits uneven ones. Learns `feature_log_prob`.",
    options: &[ALPHA, NORM, POS_LABEL, CATEGORICAL_FEATURES],
    fit: complement,
    ..MULTINOMIAL_NB
};

pub(crate) const BERNOULLI_NB: Algorithm = Algorithm {
    names: &["bernoulli_nb", "bernoulli_naive_bayes"],
    about: "Takes each feature as present or absent. Learns `feature_log_prob` and `class_log_prior`.",
    options: &[ALPHA, BINARIZE, FIT_PRIOR, POS_LABEL, CATEGORICAL_FEATURES],
    fit: bernoulli,
    ..MULTINOMIAL_NB
};

pub(crate) const CATEGORICAL_NB: Algorithm = Algorithm {
    names: &["categorical_nb", "categorical_naive_bayes"],
    about: "Takes each column's distinct values as categories, and NULL as one if there is any. An unseen value counts for no \
            class. Learns `feature_log_prob` and `class_log_prior`.",
    options: &[ALPHA, FIT_PRIOR, POS_LABEL],
    inputs: Inputs::Raw,
    fit: categorical,
    ..GAUSSIAN_NB
};

/// Each class's weight, and its sum of each feature.
fn class_sums(training: &mut Training, design: &Design) -> Result<(Vec<f64>, Vec<Vec<f64>>)> {
    let classes = training.classes()?;
    design.group_sums(training.dataset, classes.node, classes.texts.len(), training.weight)
}

fn log_priors(weights: &[f64], are_learned: bool) -> Vec<f64> {
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| if are_learned { weight / total } else { 1.0 / weights.len() as f64 }.ln()).collect()
}

/// The logarithm of each count's share, once `alpha` is added to all.
fn log_shares(counts: &[f64], alpha: f64) -> Vec<f64> {
    let total = counts.iter().sum::<f64>() + alpha * counts.len() as f64;
    counts.iter().map(|count| ((count + alpha) / total).ln()).collect()
}

fn fitted(
    training: &mut Training,
    design: &Design,
    (rows, bias): (Vec<Vec<f64>>, Vec<f64>),
    parameters: Vec<Parameter>,
) -> Fitted {
    Fitted::new(design.outputs(&mut training.dataset.graph, Dense { kind: DenseKind::Softmax, rows, bias }), parameters)
}

fn gaussian(training: &mut Training) -> Result<Fitted> {
    let (dataset, width) = (&mut *training.dataset, training.features.len());
    let (found, features) =
        (moments(dataset, training.features, training.weight)?, widened(&mut dataset.graph, training.features));
    let means = Vec::from_iter(found.iter().map(ColumnMoments::mean));
    let centred = centred(dataset, &features, &means);
    let squares = Vec::from_iter(centred.iter().map(|&x| dataset.graph.compute(x, Arithmetic::Multiply, x)));
    let design = Design::dense([centred, squares].concat());
    let (weights, sums) = class_sums(training, &design)?;
    let widest = (0..width).map(|at| sums.iter().map(|own| own[width + at]).sum::<f64>()).fold(0.0, f64::max)
        / weights.iter().sum::<f64>();
    let floor = training.options.number(&VAR_SMOOTHING).unwrap_or_default() * if widest > 0.0 { widest } else { 1.0 };
    let (mut rows, mut bias, mut centres, mut variances) =
        (Vec::new(), log_priors(&weights, true), Vec::new(), Vec::new());
    let priors = Parameter::by_index("class_prior", bias.iter().map(|log| log.exp()));
    for ((sums, weight), bias) in sums.iter().zip(&weights).zip(&mut bias) {
        let centre = Vec::from_iter(sums[..width].iter().map(|sum| sum / weight));
        let variance = Vec::from_iter(
            sums[width..].iter().zip(&centre).map(|(squares, mean)| (squares / weight - mean * mean).max(0.0) + floor),
        );
        let (row, constant) = normal_terms(&centre, &variance);
        *bias += constant;
        rows.push(row);
        centres.push(centre.iter().zip(&means).map(|(own, mean)| mean.0 + own).collect());
        variances.push(variance);
    }
    Ok(fitted(
        training,
        &design,
        (rows, bias),
        vec![Parameter::matrix("theta", centres), Parameter::matrix("var", variances), priors],
    ))
}

/// The log density of independent normals, as factors of each x and then of each x², and a constant.
pub(super) fn normal_terms(means: &[f64], variances: &[f64]) -> (Vec<f64>, f64) {
    let pairs = || means.iter().zip(variances);
    let factors =
        pairs().map(|(mean, variance)| mean / variance).chain(variances.iter().map(|variance| -0.5 / variance));
    (
        factors.collect(),
        pairs().map(|(mean, variance)| -0.5 * (mean * mean / variance + (std::f64::consts::TAU * variance).ln())).sum(),
    )
}

/// The features as Float64, with their means where they are missing, and the least value of each dense one.
fn filled(training: &mut Training) -> Result<(Vec<Feature>, Vec<f64>)> {
    let (found, graph) = (moments(training.dataset, training.features, training.weight)?, &mut training.dataset.graph);
    let wide = widened(graph, training.features);
    let fill = |(feature, found): (Feature, &ColumnMoments)| {
        (Feature { node: feature.filled(graph, found.mean().0), ..feature }, found.min)
    };
    Ok(wide.into_iter().zip(&found).map(fill).unzip())
}

fn counts(training: &mut Training) -> Result<Design> {
    let (features, least) = filled(training)?;
    let mut all = features
        .iter()
        .map(|feature| &feature.name)
        .zip(least)
        .chain(training.sparse.iter().map(|column| (&column.name, column.least)));
    if let Some((name, least)) = all.find(|(_, least)| *least < 0.0) {
        refuse!("{} takes counts, and column \"{name}\" has negative values, as low as {least}", training.name);
    }
    Ok(Design::new(nodes(&features), training.sparse))
}

fn multinomial(training: &mut Training) -> Result<Fitted> {
    let (design, alpha) = (counts(training)?, training.options.number(&ALPHA).unwrap_or_default());
    let (weights, sums) = class_sums(training, &design)?;
    let (rows, priors) = (
        Vec::from_iter(sums.iter().map(|own| log_shares(own, alpha))),
        log_priors(&weights, training.options.flag(&FIT_PRIOR)),
    );
    let parameters = vec![
        Parameter::matrix("feature_log_prob", rows.clone()),
        Parameter::by_index("class_log_prior", priors.clone()),
    ];
    Ok(fitted(training, &design, (rows, priors), parameters))
}

fn complement(training: &mut Training) -> Result<Fitted> {
    let (design, alpha) = (counts(training)?, training.options.number(&ALPHA).unwrap_or_default());
    let (_, sums) = class_sums(training, &design)?;
    let totals = Vec::from_iter((0..design.width()).map(|at| sums.iter().map(|own| own[at]).sum::<f64>()));
    let weights = |own: &Vec<f64>| {
        let logs = log_shares(&Vec::from_iter(totals.iter().zip(own).map(|(total, own)| total - own)), alpha);
        let divisor =
            if training.options.flag(&NORM) { logs.iter().sum::<f64>().min(-f64::MIN_POSITIVE) } else { -1.0 };
        logs.iter().map(|log| log / divisor).collect()
    };
    let rows: Vec<Vec<f64>> = sums.iter().map(weights).collect();
    let parameters = vec![Parameter::matrix("feature_log_prob", rows.clone())];
    Ok(fitted(training, &design, (rows, Vec::new()), parameters))
}

fn bernoulli(training: &mut Training) -> Result<Fitted> {
    let [alpha, threshold] = [&ALPHA, &BINARIZE].map(|option| training.options.number(option).unwrap_or_default());
    let present =
        filled(training)?.0.iter().map(|feature| above(&mut training.dataset.graph, feature, threshold)).collect();
    let design = Design { reading: Reading::Above(threshold), ..Design::new(present, training.sparse) };
    let (weights, sums) = class_sums(training, &design)?;
    let (priors, mut rows, mut bias, mut logs) =
        (log_priors(&weights, training.options.flag(&FIT_PRIOR)), Vec::new(), Vec::new(), Vec::new());
    for ((sums, weight), prior) in sums.iter().zip(&weights).zip(&priors) {
        let chances = || sums.iter().map(|count| (count + alpha) / (weight + 2.0 * alpha));
        rows.push(chances().map(|chance| chance.ln() - (-chance).ln_1p()).collect());
        bias.push(prior + chances().map(|chance| (-chance).ln_1p()).sum::<f64>());
        logs.push(chances().map(f64::ln).collect());
    }
    let parameters = vec![Parameter::matrix("feature_log_prob", logs), Parameter::by_index("class_log_prior", priors)];
    Ok(fitted(training, &design, (rows, bias), parameters))
}

fn categorical(training: &mut Training) -> Result<Fitted> {
    let (classes, alpha) = (training.classes()?, training.options.number(&ALPHA).unwrap_or_default());
    let (weights, count) = (class_sums(training, &Design::dense(Vec::new()))?.0, classes.texts.len());
    let (dataset, mut terms, mut logs) =
        (&mut *training.dataset, vec![Vec::<NodeId>::new(); count], vec![Vec::new(); count]);
    for source in training.raw {
        let categories = Categories::count(dataset, source.node)?;
        let (known, position) = (categories.counts.len(), categories.positions_or_last(&mut dataset.graph));
        let (counts, _) = dataset.scratch(|dataset| {
            let stride = dataset.graph.number((known + 2) as f64, &Int32);
            let first = dataset.graph.compute(classes.node, Arithmetic::Multiply, stride);
            let cell = dataset.graph.compute(first, Arithmetic::Add, position);
            Design::dense(Vec::new()).group_sums(dataset, cell, count * (known + 2), training.weight)
        })?;
        for ((counts, terms), logs) in counts.chunks(known + 2).zip(&mut terms).zip(&mut logs) {
            let seen = counts[..known].iter().chain(counts.last().filter(|_| categories.nulls > 0));
            let mut table = log_shares(&Vec::from_iter(seen.copied()), alpha);
            logs.extend(&table);
            table.insert(known, 0.0);
            terms.push(dataset.graph.pick(table, position));
        }
        let values = categories.texts()?.into_iter().chain((categories.nulls > 0).then(|| "(null)".into()));
        training.names.extend(values.map(|value| format!("{}={value}", source.name).into()));
    }
    let sum = |terms: &Vec<NodeId>| {
        dataset.graph.dense(Dense::unbiased(DenseKind::Linear, vec![vec![1.0; terms.len()]]), terms)[0]
    };
    let (design, priors) =
        (Design::dense(terms.iter().map(sum).collect()), log_priors(&weights, training.options.flag(&FIT_PRIOR)));
    let parameters =
        vec![Parameter::matrix("feature_log_prob", logs), Parameter::by_index("class_log_prior", priors.clone())];
    Ok(fitted(training, &design, (identity(count), priors), parameters))
}
