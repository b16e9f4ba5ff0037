//! Logistic regression by L-BFGS, in coordinates where the features are uncorrelated and of equal
//! size. That changes the path and not the optimum, and makes unscaled data cost no more steps.

use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::{Mat, MatMut, Par};
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::LogLoss;
use warpframe_kernels::program::{Dense, DenseKind, NodeId};

use super::lbfgs::{Point, Search, minimize};
use super::{FIT_INTERCEPT, intercept_at_zero, terms};
use crate::features::{nodes, widened};
use crate::linalg::{add_scaled, cholesky, dot};
use crate::model::Parameter;
use crate::options::{CATEGORICAL_FEATURES, Kind, OptionSpec, POS_LABEL, SEED};
use crate::registry::{Algorithm, Categories, Fitted, Task, Training};
use crate::statistics::{Spread, moments, total_weight};
use crate::target::Target;
use crate::{Result, refuse};

/// Beyond this, the covariance matrix costs more than the steps that it saves.
const MOST_WHITENED_FEATURES: usize = 512;
/// Keeps rounding noise along collinear features from being magnified.
const RIDGE: f64 = 1e-5;
/// The first steps are taken on one row in this many, if that leaves enough rows.
const SAMPLE_STEP: usize = 16;
const SAMPLE_ROWS_PER_UNKNOWN: usize = 100;
const MOST_SAMPLE_ITERATIONS: usize = 30;
/// A sample's optimum is further than this from the true one.
const SAMPLE_TOLERANCE: f64 = 1e-3;

const C: OptionSpec =
    OptionSpec { names: &["c"], kind: Kind::Positive(1.0), about: "The inverse of the penalty's strength." };
const PENALTY: OptionSpec = OptionSpec {
    names: &["penalty"],
    kind: Kind::Choice(&["l2", "none"]),
    about: "What is added to the loss. The intercept is never penalized.",
};
const MAX_ITER: OptionSpec = OptionSpec {
    names: &["max_iter"],
    kind: Kind::Count { least: 1, default: Some(100) },
    about: "The most L-BFGS iterations.",
};
const TOL: OptionSpec = OptionSpec {
    names: &["tol"],
    kind: Kind::NotNegative(1e-4),
    about: "Stop when no entry of the gradient, for whitened features, is larger.",
};

pub(crate) static LOGISTIC_REGRESSION: Algorithm = Algorithm {
    names: &["logistic_regression"],
    about: "Minimizes c times the weighted log loss plus half the squared coefficients; \
            multinomial for more than two classes. Learns `coef`, `intercept` and `n_iter`. With \
            two classes they describe the positive one; with more, `index` counts the classes in \
            ascending order.",
    task: Task::Classifier,
    options: &[C, PENALTY, FIT_INTERCEPT, MAX_ITER, TOL, POS_LABEL, CATEGORICAL_FEATURES, SEED],
    categories: Categories::OneHot,
    effort: 5.0,
    fit,
};

/// L, where L Lᵀ is the Hessian by one margin's coefficients when all classes are equally likely.
enum Whitening {
    Full(Mat<f64>),
    Diagonal(Vec<f64>),
}

struct Coordinates {
    whitening: Whitening,
    /// The same for the bias; 0 holds it at 0.
    inverse_bias_root: f64,
    means: Vec<(f64, f64)>,
    total_weight: f64,
    /// The penalty's strength beside the summed loss.
    penalty: f64,
}

impl Coordinates {
    fn measure(training: &mut Training, classes: usize) -> Result<Coordinates> {
        let Training { dataset, options, features, .. } = training;
        let intercept = options.flag(&FIT_INTERCEPT);
        let curvature = if classes == 2 { 0.25 } else { 1.0 / classes as f64 };
        let penalty = match options.text(&PENALTY).as_deref() {
            Some("l2") => 1.0 / options.number(&C).unwrap_or_default(),
            _ => 0.0,
        };
        let diagonal = |square: f64, weight: f64| match curvature * square * (1.0 + RIDGE) + penalty / weight {
            0.0 => 1.0,
            entry => entry,
        };
        let (whitening, means, total_weight) = if features.len() <= MOST_WHITENED_FEATURES {
            let spread = Spread::measure(dataset, features, training.weight)?;
            let (products, weight) = (spread.products(features.len(), intercept), spread.scatter.weight);
            let hessian = Mat::from_fn(features.len(), features.len(), |a, b| match a == b {
                true => diagonal(products[(a, a)], weight),
                false => curvature * products[(a, b)],
            });
            (Whitening::Full(cholesky(hessian.as_ref())?), spread.means, weight)
        } else {
            let found = moments(dataset, features, training.weight)?;
            let weight = total_weight(dataset, training.weight)?;
            let roots = found.iter().map(|column| {
                let offset = if intercept { 0.0 } else { column.mean().0 };
                diagonal(column.variance() + offset * offset, weight).sqrt()
            });
            let means = found.iter().map(|column| column.mean()).collect();
            (Whitening::Diagonal(roots.collect()), means, weight)
        };
        Ok(Coordinates {
            whitening,
            inverse_bias_root: if intercept { curvature.sqrt().recip() } else { 0.0 },
            means,
            total_weight,
            penalty,
        })
    }

    /// Multiplies each margin's numbers, bias first, by L⁻¹ or by its transpose. The first whitens
    /// a gradient; the second turns a whitened position into coefficients.
    fn solve(&self, numbers: &mut [f64], transposed: bool) {
        let stride = self.means.len() + 1;
        numbers.iter_mut().step_by(stride).for_each(|bias| *bias *= self.inverse_bias_root);
        match &self.whitening {
            Whitening::Diagonal(roots) => {
                for margin in numbers.chunks_mut(stride) {
                    margin[1..].iter_mut().zip(roots).for_each(|(number, root)| *number /= root);
                }
            }
            Whitening::Full(lower) => {
                let margins = numbers.len() / stride;
                let all = MatMut::from_column_major_slice_mut(numbers, stride, margins);
                let coefficients = all.subrows_mut(1, stride - 1);
                match transposed {
                    true => solve_upper_triangular_in_place(lower.transpose(), coefficients, Par::Seq),
                    false => solve_lower_triangular_in_place(lower.as_ref(), coefficients, Par::Seq),
                }
            }
        }
    }

    fn margins(&self, position: &[f64]) -> Dense {
        let mut numbers = position.to_vec();
        self.solve(&mut numbers, true);
        let margins = numbers.chunks(self.means.len() + 1);
        Dense {
            kind: DenseKind::Linear,
            rows: margins.clone().map(|margin| margin[1..].to_vec()).collect(),
            bias: margins.map(|margin| margin[0]).collect(),
        }
    }
}

struct Problem<'a> {
    coordinates: &'a Coordinates,
    inputs: &'a [NodeId],
    classes: NodeId,
    weight: Option<NodeId>,
}

impl Problem<'_> {
    /// Minimizes the penalized loss over `dataset`, divided by its `total_weight`.
    fn minimize(
        &self,
        dataset: &mut Dataset,
        total_weight: f64,
        start: Search,
        most: usize,
        tolerance: f64,
    ) -> Result<Search> {
        let coordinates = self.coordinates;
        let penalty = coordinates.penalty / total_weight;
        let mut pass = LogLoss {
            classes: dataset.column(self.classes)?,
            features: dataset.features(self.inputs, self.weight)?,
            margins: coordinates.margins(&start.position),
        };
        let watch = dataset.watch.clone();
        let objective = |position: Vec<f64>| {
            pass.margins = coordinates.margins(&position);
            let slope = dataset.run(&pass)?;
            let mut value = slope.loss / total_weight;
            let mut gradient: Vec<f64> = slope.gradient.iter().map(|sum| sum / total_weight).collect();
            for (row, gradient) in pass.margins.rows.iter().zip(gradient.chunks_mut(self.inputs.len() + 1)) {
                value += penalty * dot(row, row) / 2.0;
                add_scaled(&mut gradient[1..], penalty, row);
            }
            coordinates.solve(&mut gradient, false);
            Ok(Point { position, value, gradient })
        };
        let search = minimize(objective, start, most, tolerance, &watch);
        dataset.clear_workspaces();
        search
    }
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let Some(Target::Classes(classes)) = training.target else {
        refuse!("logistic_regression needs classes as its target");
    };
    training.dataset.settle(&nodes(training.features))?;
    let coordinates = Coordinates::measure(training, classes.texts.len())?;
    let Training { dataset, options, features, .. } = training;
    let intercept = options.flag(&FIT_INTERCEPT);
    let inputs = terms(dataset, features, &coordinates.means, intercept);
    let unknowns = (inputs.len() + 1) * if classes.positive.is_some() { 1 } else { classes.texts.len() };
    let problem =
        Problem { coordinates: &coordinates, inputs: &inputs, classes: classes.node, weight: training.weight };
    let (most, tolerance) = (options.count(&MAX_ITER).unwrap_or_default(), options.number(&TOL).unwrap_or_default());
    let mut start = Search::starting_at(vec![0.0; unknowns]);
    dataset.keep(&[classes.node])?;
    if dataset.rows() / SAMPLE_STEP >= SAMPLE_ROWS_PER_UNKNOWN * unknowns {
        // Most steps only find the neighbourhood of the optimum, and a sample finds it as well.
        let read = [&inputs[..], &[classes.node], training.weight.as_slice()].concat();
        let sample = &mut dataset.sample(&read, SAMPLE_STEP)?;
        let weight = total_weight(sample, training.weight)?;
        start = problem.minimize(
            sample,
            weight,
            start,
            most.min(MOST_SAMPLE_ITERATIONS),
            tolerance.max(SAMPLE_TOLERANCE),
        )?;
    }
    let minimum = problem.minimize(dataset, coordinates.total_weight, start, most, tolerance)?;
    if !minimum.converged {
        training.warnings.push(format!(
            "logistic_regression did not converge in {} iterations; raise max_iter or tol, or lower c",
            minimum.iterations
        ));
    }

    let mut margins = coordinates.margins(&minimum.position);
    let sign = if classes.positive == Some(0) { -1.0 } else { 1.0 };
    let intercepts = margins.rows.iter().zip(&margins.bias).map(|(row, &bias)| match intercept {
        true => sign * intercept_at_zero(bias, row, &coordinates.means),
        false => 0.0,
    });
    let coefficients = margins.rows.iter().map(|row| row.iter().map(|c| sign * c).collect());
    let parameters = vec![
        Parameter::matrix("coef", coefficients.collect()),
        Parameter::by_index("intercept", intercepts),
        Parameter::scalar("n_iter", minimum.iterations as f64),
    ];

    margins.kind = DenseKind::Softmax;
    if classes.positive.is_some() {
        margins.rows.insert(0, vec![0.0; inputs.len()]);
        margins.bias.insert(0, 0.0);
    }
    let wide = widened(&mut dataset.graph, features);
    let inputs = terms(dataset, &wide, &coordinates.means, intercept);
    Ok(Fitted { outputs: dataset.graph.dense(margins, &inputs), parameters, converged: minimum.converged })
}
