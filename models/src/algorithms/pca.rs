//! Principal components, from the eigenvectors of the covariance matrix.

use arrow::datatypes::DataType;
use warpframe_kernels::program::{Dense, DenseKind};

use crate::linalg::leading_eigen;
use crate::model::Parameter;
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec, Options, SEED};
use crate::registry::{Algorithm, Categories, Fitted, Task, Training};
use crate::statistics::{MOST_COVARIANCE_FEATURES, Spread, centred};
use crate::{Result, refuse};

/// Entries this close in size count as equal when a component's sign is chosen, so that rounding
/// cannot make the devices disagree.
const SIGN_TOLERANCE: f64 = 1e-5;

const N_COMPONENTS: OptionSpec = OptionSpec {
    names: &["n_components"],
    kind: Kind::Count { least: 1, default: None },
    about: "How many components to keep. By default one for each feature.",
};
const WHITEN: OptionSpec = OptionSpec {
    names: &["whiten"],
    kind: Kind::Flag(false),
    about: "Give each component a variance of 1. One that has no variance stays 0.",
};

pub(crate) static PCA: Algorithm = Algorithm {
    names: &["pca"],
    about: "Replaces its columns with their principal components `pc1`, `pc2`, .... Each \
            component's largest entry is positive. Learns `mean`, `components`, \
            `explained_variance`, `explained_variance_ratio` and `singular_values`.",
    task: Task::Projection(output_names),
    options: &[N_COMPONENTS, WHITEN, SEED, COLUMNS, EXCLUDE],
    categories: Categories::OneHot,
    effort: 2.0,
    fit,
};

fn count(options: &Options, features: Option<usize>) -> Result<usize> {
    match (options.count(&N_COMPONENTS), features) {
        (Some(count), Some(features)) if count > features => {
            refuse!("pca cannot give n_components = {count} from {features} features")
        }
        (Some(count), None) if count > MOST_COVARIANCE_FEATURES => {
            refuse!("pca gives at most {MOST_COVARIANCE_FEATURES} components, not n_components = {count}")
        }
        (Some(count), _) | (None, Some(count)) => Ok(count),
        (None, None) => refuse!("pca needs n_components for a list column, whose length is not known in advance"),
    }
}

fn output_names(options: &Options, features: Option<usize>) -> Result<Vec<String>> {
    Ok((1..=count(options, features)?).map(|number| format!("pc{number}")).collect())
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let Training { dataset, options, features, .. } = training;
    let (count, rows) = (count(options, Some(features.len()))?, dataset.rows());
    if options.count(&N_COMPONENTS).is_some_and(|count| count > rows) {
        refuse!("pca cannot give n_components = {count} from {rows} rows");
    }
    let spread = Spread::measure(dataset, features, training.weight)?;
    let covariance = spread.products(features.len(), true);
    let (values, vectors) = leading_eigen(covariance.as_ref(), count)?;

    let components: Vec<Vec<f64>> =
        (vectors.col_iter()).map(|vector| with_positive_peak(vector.iter().copied().collect())).collect();

    // A weight counts as that many rows, so one row's worth is spent on the mean.
    let weight = spread.scatter.weight;
    let unbiased = if weight > 1.0 { weight / (weight - 1.0) } else { 1.0 };
    let mut rows = components.clone();
    if options.flag(&WHITEN) {
        let single = *dataset.graph.data_type(features[0].node) == DataType::Float32;
        let noise = values[0] * if single { 1e-6 } else { 1e-13 };
        for (row, &value) in rows.iter_mut().zip(&values) {
            let factor = if value > noise { (value * unbiased).sqrt().recip() } else { 0.0 };
            row.iter_mut().for_each(|entry| *entry *= factor);
        }
    }
    let inputs = centred(dataset, features, &spread.means);
    let (kept, total) = (values.iter(), covariance.diagonal().column_vector().sum().max(f64::MIN_POSITIVE));
    Ok(Fitted {
        outputs: dataset.graph.dense(Dense::unbiased(DenseKind::Linear, rows), &inputs),
        parameters: vec![
            Parameter::by_feature("mean", spread.means.iter().map(|mean| mean.0)),
            Parameter::matrix("components", components),
            Parameter::by_index("explained_variance", kept.clone().map(|value| value * unbiased)),
            Parameter::by_index("explained_variance_ratio", kept.clone().map(|value| value / total)),
            Parameter::by_index("singular_values", kept.map(|value| (value * weight).sqrt())),
        ],
        converged: true,
    })
}

fn with_positive_peak(mut vector: Vec<f64>) -> Vec<f64> {
    let peak = vector.iter().fold(0.0, |peak, entry| entry.abs().max(peak));
    let first_at_peak = vector.iter().find(|entry| entry.abs() >= peak * (1.0 - SIGN_TOLERANCE));
    if first_at_peak.is_some_and(|&entry| entry < 0.0) {
        vector.iter_mut().for_each(|entry| *entry = -*entry);
    }
    vector
}
