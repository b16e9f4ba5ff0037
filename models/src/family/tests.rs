use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array};
use arrow::datatypes::{DataType, Float64Type};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warpframe_kernels::Device;
use warpframe_kernels::column::Batch;
use warpframe_kernels::program::{Functions, Graph, Operand, Runtime};

use super::Family::{self, *};
use crate::calculus::{Term, Terms};

const DRAWS: usize = 4000;

struct Math;

impl Functions for Math {
    fn call(&self, name: &str, given: &[Operand], _: usize, _: &DataType) -> warpframe_kernels::Result<ArrayRef> {
        let function = match name {
            "exp" => f64::exp,
            "ln" => f64::ln,
            "floor" => f64::floor,
            other => panic!("no family calls {other}"),
        };
        Ok(Arc::new(given[0].array.as_primitive::<Float64Type>().unary::<_, Float64Type>(function)))
    }
}

/// `build` gets the raw parameters and then the columns.
fn evaluate(
    raw: &[f64],
    columns: &[&[f64]],
    build: impl for<'g> Fn(&[Term<'g>], &[Term<'g>]) -> Vec<Term<'g>>,
) -> Vec<Vec<f64>> {
    let mut graph = Graph::default();
    let inputs = Vec::from_iter((0..columns.len()).map(|at| graph.input(at, DataType::Float64)));
    let terms = Terms::on(&mut graph);
    let built = build(&Vec::from_iter(raw.iter().map(|&raw| terms.number(raw))), &terms.all(&inputs));
    let outputs = Vec::from_iter(built.iter().map(|term| term.node));
    let arrays = columns.iter().map(|column| Arc::new(Float64Array::from(column.to_vec())) as ArrayRef);
    let batch = Batch::of_arrays(columns.first().map_or(1, |column| column.len()), arrays);
    let found =
        graph.program(&outputs).run(&Runtime { device: Device::Cpu, functions: Arc::new(Math), host: None }, &batch);
    found.unwrap().arrays().unwrap().iter().map(|array| array.as_primitive::<Float64Type>().values().to_vec()).collect()
}

fn cases() -> Vec<(Family, Vec<f64>)> {
    vec![
        (Normal, vec![3.0, -0.5]),
        (LogNormal, vec![1.0, 0.3]),
        (Gamma, vec![2.0, -1.0]),
        (Gamma, vec![-1.0, 4.0]),
        (Poisson, vec![1.2]),
        (StudentT, vec![-2.0, 0.7, -0.5]),
        (StudentT, vec![0.0, 0.0, 1.5]),
        (NegativeBinomial, vec![1.5, -0.7]),
        (NegativeBinomial, vec![7.0, 4.0]),
        (Tweedie { power: 1.5 }, vec![0.0, 0.8]),
        (Tweedie { power: 1.1 }, vec![1.0, 0.2]),
        (Tweedie { power: 1.9 }, vec![2.0, 0.6]),
        (Tweedie { power: 1.4 }, vec![5.0, -2.0]),
        (Weibull, vec![0.5, 0.6]),
    ]
}

/// Values and events. One value comes from each of many equally likely ranges, and a Weibull's may be censored.
fn draw(family: Family, raw: &[f64], count: usize) -> [Vec<f64>; 2] {
    let random = &mut ChaCha8Rng::seed_from_u64(1);
    let levels = Vec::from_iter((0..count).map(|at| (at as f64 + random.random_range(0.25..0.75)) / count as f64));
    let values =
        evaluate(raw, &[], |raw, _| levels.iter().map(|&level| family.quantile(&family.of_raw(raw), level)).collect());
    let censor = |(at, value): (usize, Vec<f64>)| {
        let end = if family == Weibull { [0.8, 1.5, 3.0, 100.0][at % 4] } else { f64::INFINITY };
        (value[0].min(end), f64::from(value[0] <= end))
    };
    <(Vec<f64>, Vec<f64>)>::into(values.into_iter().enumerate().map(censor).unzip())
}

fn gradients(family: Family, raw: &[f64], [values, events]: &[Vec<f64>; 2]) -> Vec<Vec<f64>> {
    evaluate(raw, &[values, events], |raw, row| {
        let loss = family.surprise(&family.of_raw(raw), row[0], row[1]);
        raw.iter().map(|&raw| loss.derivative(raw).unwrap().unwrap()).collect()
    })
}

#[test]
fn gradients_are_the_finite_differences() {
    for (family, raw) in cases() {
        let (rows, step) = (draw(family, &raw, 40), 1e-4);
        for (at, gradient) in gradients(family, &raw, &rows).into_iter().enumerate() {
            let [above, below] = [step, -step].map(|step| {
                let moved =
                    Vec::from_iter(raw.iter().enumerate().map(|(other, raw)| raw + step * f64::from(other == at)));
                evaluate(&moved, &[&rows[0], &rows[1]], |raw, row| {
                    vec![family.surprise(&family.of_raw(raw), row[0], row[1])]
                })
                .remove(0)
            });
            for (row, found) in gradient.into_iter().enumerate() {
                let expected = (above[row] - below[row]) / (2.0 * step);
                assert!(
                    (found - expected).abs() < 1e-6 * (1.0 + expected.abs()),
                    "{family:?} {raw:?} {at}: {found} {expected}"
                );
            }
        }
    }
}

#[test]
fn the_fisher_matrix_is_the_covariance_of_drawn_gradients() {
    for (family, raw) in cases() {
        let rows = draw(family, &raw, DRAWS);
        let (gradients, mean) =
            (gradients(family, &raw, &rows), |values: &[f64]| values.iter().sum::<f64>() / DRAWS as f64);
        let information = evaluate(&raw, &[&rows[0]], |raw, row| family.information(&family.of_raw(raw), row[0]));
        for (a, b) in (0..raw.len()).flat_map(|a| (0..=a).map(move |b| (a, b))) {
            let products = Vec::from_iter(gradients[a].iter().zip(&gradients[b]).map(|(a, b)| a * b));
            let share = mean(&products) / (mean(&information[a]) * mean(&information[b])).sqrt();
            let what = format!("{family:?} {raw:?} {a} {b}: {share}");
            assert!((share - f64::from(a == b)).abs() < 0.03 || (family == Weibull && a != b), "{what}");
            assert!(mean(&gradients[a]).abs() < 0.01 * mean(&information[a]).sqrt(), "{what}");
        }
    }
}
