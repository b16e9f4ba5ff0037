//! Least angle regression, from the Gram matrix of the features and the target.

use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::{Col, Mat, Par};
use warpframe_kernels::program::DenseKind;
use warpframe_kernels::watch::Watch;

use super::{FIT_INTERCEPT, Solution};
use crate::Result;
use crate::linalg::add_scaled;
use crate::options::{CATEGORICAL_FEATURES, Kind, OptionSpec};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};

/// A feature is left out if the active ones explain all but this share of its square.
const COLLINEAR: f64 = 1e-11;

const N_NONZERO_COEFS: OptionSpec =
    OptionSpec::new(&["n_nonzero_coefs"], Kind::Count { least: 1, default: Some(500) }, "The most features to use.");

pub(crate) const LARS: Algorithm = Algorithm {
    names: &["lars"],
    about: "Takes in features one at a time, each once it goes with the errors as closely as those before it do. With all of them \
            it is least squares. Learns `coef`, `intercept` and `n_iter`.",
    task: Task::Regressor,
    options: &[N_NONZERO_COEFS, FIT_INTERCEPT, CATEGORICAL_FEATURES],
    inputs: Inputs::Dense,
    effort: 2.0,
    fit,
};

/// `products` has the target last. Returns the coefficients, and how many features were taken in.
fn follow_path(products: &Mat<f64>, most: usize, watch: &Watch) -> Result<(Vec<f64>, usize)> {
    let width = products.ncols() - 1;
    // With the errors. Those of the active features all have one size, which falls along the path.
    let mut correlations = products.col_as_slice(width)[..width].to_vec();
    let (mut coefficients, mut waiting, mut active) = (vec![0.0; width], Vec::from_iter(0..width), Vec::new());
    // The Cholesky factor of the active features' products.
    let mut factor = Mat::zeros(most.min(width), most.min(width));
    let size = |correlations: &[f64], feature: usize| correlations[feature].abs();
    let mut next = (0..width).rev().max_by(|&a, &b| size(&correlations, a).total_cmp(&size(&correlations, b)));
    while let Some(entering) = next.filter(|&feature| active.len() < most && size(&correlations, feature) > 0.0) {
        watch.check()?;
        waiting.retain(|&feature| feature != entering);
        let (known, square) = (active.len(), products[(entering, entering)]);
        let mut row = Col::from_fn(known, |at| products[(active[at], entering)]);
        solve_lower_triangular_in_place(factor.submatrix(0, 0, known, known), row.as_mat_mut(), Par::Seq);
        if square - row.squared_norm_l2() > COLLINEAR * square {
            factor.row_mut(known).subcols_mut(0, known).copy_from(row.transpose());
            factor[(known, known)] = (square - row.squared_norm_l2()).sqrt();
            active.push(entering);
        }
        // A whole step is least squares on the active features.
        let (mut step, lower) = (
            Col::from_fn(active.len(), |at| correlations[active[at]]),
            factor.submatrix(0, 0, active.len(), active.len()),
        );
        solve_lower_triangular_in_place(lower, step.as_mat_mut(), Par::Seq);
        solve_upper_triangular_in_place(lower.transpose(), step.as_mat_mut(), Par::Seq);
        let (mut falls, level) = (vec![0.0; width], size(&correlations, entering));
        active
            .iter()
            .zip(step.iter())
            .for_each(|(&feature, &by)| add_scaled(&mut falls, by, products.col_as_slice(feature)));
        let meets = |&feature: &usize| {
            let share = |sign: f64| match level - sign * falls[feature] {
                gain if gain > COLLINEAR * level => ((level - sign * correlations[feature]) / gain).max(0.0),
                _ => f64::INFINITY,
            };
            (share(1.0).min(share(-1.0)), feature)
        };
        let first = waiting.iter().map(meets).filter(|met| met.0 < 1.0 - COLLINEAR).min_by(|a, b| a.0.total_cmp(&b.0));
        let share = first.map_or(1.0, |met| met.0);
        active.iter().zip(step.iter()).for_each(|(&feature, by)| coefficients[feature] += share * by);
        add_scaled(&mut correlations, -share, &falls);
        next = first.map(|met| met.1);
    }
    Ok((coefficients, active.len()))
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let (width, (_, spread, solution)) = (training.features.len(), Solution::without_coefficients(training)?);
    let products = spread.products(width + 1, training.options.flag(&FIT_INTERCEPT));
    let most = training.options.count(&N_NONZERO_COEFS).unwrap_or_default();
    let (coefficients, steps) = follow_path(&products, most, &training.dataset.watch)?;
    Ok(Solution { rows: vec![coefficients], iterations: Some(steps), ..solution }.fitted(
        training,
        DenseKind::Linear,
        None,
    ))
}
