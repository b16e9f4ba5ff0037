//! Gaussian mixtures by expectation and maximization.

use arrow::datatypes::DataType::Float64;
use faer::linalg::triangular_inverse::invert_lower_triangular;
use faer::{Mat, Par};
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::{ColumnMoments, Gram, Moments};
use warpframe_kernels::program::{Arithmetic, Dense, DenseKind, Graph, NodeId, Op, stirred};

use super::kmeans::{Settings, cluster};
use super::space::{Centre, greatest};
use crate::algorithms::bayes::normal_terms;
use crate::features::{nodes, widened};
use crate::linalg::{add_scaled, cholesky, dot, identity};
use crate::model::Parameter;
use crate::options::{CATEGORICAL_FEATURES, COLUMNS, EXCLUDE, Kind, OptionSpec, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::statistics::{centred, moments};
use crate::{Error, Result, refuse};

/// Every row counts this much for each component, so that one without rows still has a mean.
const LEAST_SHARE: f64 = 1e-30;
const MOST_COVARIANCE_NUMBERS: usize = 1 << 26;

const N_COMPONENTS: OptionSpec = OptionSpec::new(
    &["n_components"],
    Kind::Between { least: 1, most: 1000, default: Some(1) },
    "How many normal distributions to mix.",
);
const COVARIANCE_TYPE: OptionSpec = OptionSpec::new(
    &["covariance_type"],
    Kind::Choice(&["full", "tied", "diag", "spherical"]),
    "A matrix for each component; one for all; a variance for each feature; or one for each component.",
);
const REG_COVAR: OptionSpec =
    OptionSpec::new(&["reg_covar"], Kind::NotNegative(1e-6), "What is added to each variance.");
const TOL: OptionSpec =
    OptionSpec::new(&["tol"], Kind::NotNegative(1e-3), "Stop when the mean log likelihood changes by less.");
const MAX_ITER: OptionSpec =
    OptionSpec::new(&["max_iter"], Kind::Count { least: 1, default: Some(100) }, "The most iterations from one start.");
const N_INIT: OptionSpec = OptionSpec::new(
    &["n_init"],
    Kind::Count { least: 1, default: Some(1) },
    "How many starts to try, each from k-means.",
);

pub(crate) static GAUSSIAN_MIXTURE: Algorithm = Algorithm {
    names: &["gaussian_mixture"],
    about: "Finds the mix of normal distributions under which the rows are likeliest. PREDICT adds each component's probability, \
            and the log density as `score`. Learns `weights`, `means`, `covariances` (the rows of each matrix in turn, or the \
            variances), `lower_bound` and `n_iter`.",
    task: Task::Mixture,
    options: &[
        N_COMPONENTS,
        COVARIANCE_TYPE,
        REG_COVAR,
        TOL,
        MAX_ITER,
        N_INIT,
        SEED,
        CATEGORICAL_FEATURES,
        COLUMNS,
        EXCLUDE,
    ],
    inputs: Inputs::Dense,
    effort: 60.0,
    fit,
};

struct Component {
    weight: f64,
    mean: Centre,
    /// The rows of the matrix, or else one row of variances.
    covariance: Vec<Vec<f64>>,
}

struct Mixture {
    components: Vec<Component>,
    likelihood: f64,
    iterations: usize,
    converged: bool,
}

struct Solver {
    /// The centred features as Float64.
    points: Vec<NodeId>,
    weight: Option<NodeId>,
    shape: String,
    floor: f64,
}

fn collapsed() -> Error {
    Error::Invalid(
        "a component of gaussian_mixture has no spread in some direction; raise reg_covar, or lower n_components"
            .into(),
    )
}

/// The Int32 likeliest component, the log density, and each component's probability.
fn outputs(graph: &mut Graph, logs: &[NodeId]) -> Vec<NodeId> {
    let mut shares = graph.dense(Dense::unbiased(DenseKind::Softmax, identity(logs.len())), logs);
    let likeliest = shares.split_off(logs.len());
    let [best_log, best_share] = [logs, &shares].map(|values| greatest(graph, values));
    let share_log = graph.call("ln", &[best_share]);
    [likeliest, vec![graph.compute(best_log, Arithmetic::Subtract, share_log)], shares].concat()
}

impl Solver {
    fn has_matrices(&self) -> bool {
        matches!(&*self.shape, "full" | "tied")
    }

    /// For each component, the logarithm of its weight times its density.
    fn logs(&self, graph: &mut Graph, components: &[Component]) -> Result<Vec<NodeId>> {
        let width = self.points.len();
        if !self.has_matrices() {
            if components.iter().any(|own| own.covariance[0].contains(&0.0)) {
                return Err(collapsed());
            }
            let squares = self.points.iter().map(|&x| graph.compute(x, Arithmetic::Multiply, x));
            let inputs = Vec::from_iter(self.points.iter().copied().chain(squares));
            let terms = components.iter().map(|own| (own, normal_terms(&own.mean, &own.covariance[0])));
            let (rows, bias) = terms.map(|(own, (row, constant))| (row, constant + own.weight.ln())).unzip();
            return Ok(graph.dense(Dense { kind: DenseKind::Linear, rows, bias }, &inputs));
        }
        let log = |own: &Component| {
            let (lower, mut inverse) = (
                cholesky(Mat::from_fn(width, width, |a, b| own.covariance[a][b]).as_ref()).map_err(|_| collapsed())?,
                Mat::zeros(width, width),
            );
            invert_lower_triangular(inverse.as_mut(), lower.as_ref(), Par::Seq);
            let rows = Vec::from_iter(inverse.row_iter().map(|row| Vec::from_iter(row.iter().copied())));
            let whitened_mean = rows.iter().map(|row| dot(row, &own.mean)).collect();
            let whitened = graph.dense(Dense::unbiased(DenseKind::Linear, rows), &self.points);
            let distance = graph.dense(Dense::unbiased(DenseKind::Distances, vec![whitened_mean]), &whitened)[0];
            let spread: f64 = (0..width).map(|at| lower[(at, at)].ln() + std::f64::consts::TAU.ln() / 2.0).sum();
            let [half, constant] = [0.5, own.weight.ln() - spread].map(|number| graph.number(number, &Float64));
            let cost = graph.compute(distance, Arithmetic::Multiply, half);
            Ok(graph.compute(constant, Arithmetic::Subtract, cost))
        };
        components.iter().map(log).collect()
    }

    /// The components, given each row's share in each.
    fn maximize(&self, dataset: &mut Dataset, shares: &[NodeId]) -> Result<Vec<Component>> {
        let (width, least) = (self.points.len(), dataset.graph.number(LEAST_SHARE, &Float64));
        let weigh = |&share: &NodeId| {
            let share = dataset.graph.compute(share, Arithmetic::Add, least);
            self.weight.map_or(share, |weight| dataset.graph.compute(share, Arithmetic::Multiply, weight))
        };
        let (weights, mut components) = (Vec::from_iter(shares.iter().map(weigh)), Vec::new());
        dataset.keep(&weights)?;
        for weight in weights {
            let features = dataset.features(&self.points, Some(weight))?;
            components.push(if self.has_matrices() {
                let found = dataset.run(&Gram(features))?;
                let row = |a: usize| {
                    (0..width).map(|b| found.covariance(a, b) + if a == b { self.floor } else { 0.0 }).collect()
                };
                Component {
                    weight: found.weight,
                    mean: (0..width).map(|at| found.mean(at).0).collect(),
                    covariance: (0..width).map(row).collect(),
                }
            } else {
                let found = dataset.run(&Moments(features))?;
                let mut variances = Vec::from_iter(found.iter().map(|column| column.variance() + self.floor));
                if self.shape == "spherical" {
                    variances = vec![variances.iter().sum::<f64>() / width as f64; width];
                }
                Component {
                    weight: found[0].weight,
                    mean: found.iter().map(|column| column.mean().0).collect(),
                    covariance: vec![variances],
                }
            });
        }
        let total: f64 = components.iter().map(|own| own.weight).sum();
        components.iter_mut().for_each(|own| own.weight /= total);
        if self.shape == "tied" {
            let mut shared = vec![vec![0.0; width]; width];
            components.iter().for_each(|own| {
                shared.iter_mut().zip(&own.covariance).for_each(|(sums, row)| add_scaled(sums, own.weight, row))
            });
            components.iter_mut().for_each(|own| own.covariance = shared.clone());
        }
        Ok(components)
    }

    /// The mean log likelihood under these components, and better ones.
    fn step(&self, dataset: &mut Dataset, components: &[Component]) -> Result<(f64, Vec<Component>)> {
        let mut logs = Vec::new();
        // A matrix makes a column for each feature, so only one at a time is applied.
        for some in components.chunks(if self.has_matrices() { 1 } else { components.len() }) {
            logs.extend(self.logs(&mut dataset.graph, some)?);
            dataset.keep(&logs)?;
        }
        let outputs = outputs(&mut dataset.graph, &logs);
        dataset.keep(&outputs[1..])?;
        let densities = Moments(dataset.features(&outputs[1..2], self.weight)?);
        Ok((dataset.run(&densities)?[0].mean().0, self.maximize(dataset, &outputs[2..])?))
    }

    fn run(&self, dataset: &mut Dataset, centres: Vec<Centre>, most: usize, tolerance: f64) -> Result<Mixture> {
        let components = dataset.scratch(|dataset| {
            let (count, graph) = (centres.len() as i32, &mut dataset.graph);
            let nearest = graph.dense(Dense::unbiased(DenseKind::Nearest, centres), &self.points)[0];
            let shares = Vec::from_iter((0..count).map(|own| graph.add(Op::Indicator(Some(own)), &[nearest], Float64)));
            self.maximize(dataset, &shares)
        })?;
        let mut mixture = Mixture { components, likelihood: f64::NEG_INFINITY, iterations: 0, converged: false };
        while !mixture.converged && mixture.iterations < most {
            let (likelihood, components) = dataset.scratch(|dataset| self.step(dataset, &mixture.components))?;
            let converged = (likelihood - mixture.likelihood).abs() < tolerance;
            mixture = Mixture { components, likelihood, iterations: mixture.iterations + 1, converged };
            dataset.watch.iterated(mixture.iterations, most, Some(-likelihood));
        }
        Ok(mixture)
    }
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let (options, features, weight, dataset) =
        (training.options, training.features, training.weight, &mut *training.dataset);
    let [count, most, starts] =
        [&N_COMPONENTS, &MAX_ITER, &N_INIT].map(|option| options.count(option).unwrap_or_default());
    let [floor, tolerance] = [&REG_COVAR, &TOL].map(|option| options.number(option).unwrap_or_default());
    dataset.settle(&nodes(features))?;
    let (means, wide) = (
        Vec::from_iter(moments(dataset, features, weight)?.iter().map(ColumnMoments::mean)),
        widened(&mut dataset.graph, features),
    );
    let solver = Solver {
        points: centred(dataset, &wide, &means),
        weight,
        shape: options.text(&COVARIANCE_TYPE).unwrap_or_default(),
        floor,
    };
    if dataset.rows() < count {
        refuse!("gaussian_mixture has {} rows, which is fewer than n_components = {count}", dataset.rows());
    } else if solver.has_matrices() && count * features.len().pow(2) > MOST_COVARIANCE_NUMBERS {
        refuse!(
            "{count} covariance matrices of {} features are too large; give covariance_type => 'diag'",
            features.len()
        );
    }
    let mut attempt = |start: usize| {
        let settings = Settings::usual(count, stirred(options.seed(), start as u64));
        let centres = dataset.scratch(|dataset| cluster(dataset, features, &[], weight, &settings))?.run.centres;
        solver.run(dataset, centres, most, tolerance)
    };
    let mut best = attempt(0)?;
    for start in 1..starts {
        // Equal mixtures differ by rounding, which must not make the devices choose apart.
        best = Some(attempt(start)?).filter(|other| other.likelihood > best.likelihood + 1e-6).unwrap_or(best);
    }
    let logs = solver.logs(&mut dataset.graph, &best.components)?;
    let outputs = outputs(&mut dataset.graph, &logs);
    if !best.converged {
        training.warn_of_no_convergence(best.iterations);
    }
    let uncentre = |own: &Component| own.mean.iter().zip(&means).map(|(x, mean)| mean.0 + (mean.1 + x)).collect();
    let distinct = best.components.iter().take(if solver.shape == "tied" { 1 } else { count });
    let parameters = vec![
        Parameter::by_index("weights", best.components.iter().map(|own| own.weight)),
        Parameter::matrix("means", best.components.iter().map(uncentre).collect()),
        Parameter::matrix("covariances", distinct.flat_map(|own| own.covariance.clone()).collect()),
        Parameter::scalar("lower_bound", best.likelihood),
        Parameter::scalar("n_iter", best.iterations as f64),
    ];
    Ok(Fitted { outputs, parameters, converged: best.converged })
}
