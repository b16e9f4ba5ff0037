//! k-means by Lloyd's algorithm.

use arrow::datatypes::DataType;
use warpframe_kernels::passes::{ColumnMoments, Lloyd};
use warpframe_kernels::program::{Dense, DenseKind, Op};

use super::seeding::{Centre, Seeder};
use crate::features::{nodes, widened};
use crate::linalg::{add_scaled, dot};
use crate::model::Parameter;
use crate::options::{CATEGORICAL_FEATURES, COLUMNS, EXCLUDE, Kind, OptionSpec, SEED};
use crate::registry::{Algorithm, Categories, Fitted, Task, Training};
use crate::statistics::{centred, moments, total_weight};
use crate::{Result, refuse};

/// Float32 can hold the squares of distances in this range.
const SINGLE_PRECISION_REACH: std::ops::Range<f64> = 1e-12..1e15;

const N_CLUSTERS: OptionSpec = OptionSpec {
    names: &["n_clusters"],
    kind: Kind::Count { least: 1, default: Some(8) },
    about: "How many clusters to find.",
};
const INIT: OptionSpec = OptionSpec {
    names: &["init"],
    kind: Kind::Choice(&["k-means++", "random", "first"]),
    about: "Which rows the centres start from: far-apart ones, random ones, or the first ones.",
};
const N_INIT: OptionSpec = OptionSpec {
    names: &["n_init"],
    kind: Kind::Count { least: 1, default: None },
    about: "How many starts to try. By default 10 for 'random' and 1 for the others.",
};
const MAX_ITER: OptionSpec = OptionSpec {
    names: &["max_iter"],
    kind: Kind::Count { least: 1, default: Some(300) },
    about: "The most iterations from one start.",
};
const TOL: OptionSpec = OptionSpec {
    names: &["tol"],
    kind: Kind::NotNegative(1e-4),
    about: "Stop when the centres' squared moves add up to this fraction of the features' mean variance.",
};

pub(crate) static KMEANS: Algorithm = Algorithm {
    names: &["kmeans", "k_means"],
    about: "Finds the centres that minimize the squared Euclidean distances from the rows. Learns \
            `cluster_centers` and `n_iter`.",
    task: Task::Clusterer,
    options: &[N_CLUSTERS, INIT, N_INIT, MAX_ITER, TOL, SEED, CATEGORICAL_FEATURES, COLUMNS, EXCLUDE],
    categories: Categories::OneHot,
    effort: 20.0,
    fit,
};

struct Run {
    centres: Vec<Centre>,
    iterations: usize,
    converged: bool,
    /// Clusters that stayed empty because every row already lies on a centre.
    unfilled: usize,
}

struct Solver<'a> {
    seeder: Seeder<'a>,
    reach: Vec<f64>,
    total_weight: f64,
    /// The inertia around one centre.
    scatter: f64,
    most_iterations: usize,
    least_shift: f64,
}

impl Solver<'_> {
    fn run(&mut self, centres: Vec<Centre>) -> Result<Run> {
        let (width, count) = (self.reach.len(), centres.len());
        let mut totals = vec![0.0; count * (width + 2)];
        let mut run = Run { centres, iterations: 0, converged: false, unfilled: 0 };
        while !run.converged && run.iterations < self.most_iterations {
            let pass = Lloyd {
                features: self.seeder.dataset.features(&self.seeder.points, self.seeder.weight)?,
                centres: Dense::unbiased(DenseKind::Nearest, run.centres.clone()),
                reach: self.reach.clone(),
                total_weight: self.total_weight,
            };
            let moves = self.seeder.dataset.run(&pass)?;
            add_scaled(&mut totals, 1.0, &moves.sums);
            let mut empty = Vec::new();
            for (cluster, sums) in totals.chunks_mut(width + 2).enumerate() {
                let (weight, rows) = (sums[width], sums[width + 1]);
                if rows == 0.0 {
                    sums.fill(0.0);
                    empty.push(cluster);
                } else if weight > 0.0 {
                    run.centres[cluster].iter_mut().zip(&*sums).for_each(|(x, sum)| *x = sum / weight);
                }
            }
            let refilled = !empty.is_empty() && run.unfilled == 0 && self.refill(&mut run, &empty)?;
            let moved = run.centres.iter().flatten().zip(pass.centres.rows.iter().flatten());
            let shift: f64 = moved.map(|(new, old)| (new - old).powi(2)).sum();
            run.converged = !refilled && (moves.changed == 0 || shift <= self.least_shift || run.unfilled > 0);
            run.iterations += 1;
            let explained = |(centre, sums): (&Centre, &[f64])| sums[width] * dot(centre, centre);
            let explained: f64 = run.centres.iter().zip(totals.chunks(width + 2)).map(explained).sum();
            let inertia = (self.scatter - explained).max(0.0);
            self.seeder.dataset.watch.iterated(run.iterations, self.most_iterations, Some(inertia / self.total_weight));
        }
        self.seeder.dataset.clear_workspaces();
        Ok(run)
    }

    /// Moves the centres of empty clusters to rows that are far from the others, if any row is.
    fn refill(&mut self, run: &mut Run, empty: &[usize]) -> Result<bool> {
        let in_use = (0..run.centres.len()).filter(|cluster| empty.binary_search(cluster).is_err());
        let in_use = in_use.map(|cluster| run.centres[cluster].clone()).collect();
        let Some(rows) = self.seeder.far_from(in_use, empty.len())? else {
            run.unfilled = empty.len();
            return Ok(false);
        };
        empty.iter().zip(rows).for_each(|(&cluster, row)| run.centres[cluster] = row);
        Ok(true)
    }

    fn best_of(&mut self, starts: usize, init: &str, count: usize) -> Result<Run> {
        let mut attempt = || -> Result<(f64, Run)> {
            let centres = match init {
                "first" => self.seeder.centres_at((0..count).collect())?,
                "random" => self.seeder.at_random(count)?,
                _ => self.seeder.plus_plus(count)?,
            };
            let run = self.run(centres)?;
            let inertia = if starts > 1 { self.seeder.inertia(run.centres.clone())? } else { 0.0 };
            Ok((inertia, run))
        };
        let mut best = attempt()?;
        for _ in 1..starts {
            let other = attempt()?;
            // Equal partitions differ by rounding, which must not make the devices choose apart.
            if other.0 < best.0 * (1.0 - 1e-6) {
                best = other;
            }
        }
        Ok(best.1)
    }
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let Training { dataset, options, warnings, .. } = training;
    let count = options.count(&N_CLUSTERS).unwrap_or_default();
    if dataset.rows() < count {
        refuse!("kmeans has {} rows, which is fewer than n_clusters = {count}", dataset.rows());
    }
    dataset.settle(&nodes(training.features))?;
    let found = moments(dataset, training.features, training.weight)?;
    let means: Vec<(f64, f64)> = found.iter().map(ColumnMoments::mean).collect();
    let reach = |column: &ColumnMoments| {
        let (mean, rest) = column.mean();
        ((column.max - mean).max(mean - column.min) + rest.abs()).max(0.0)
    };
    let reach: Vec<f64> = found.iter().map(reach).collect();
    let features = match SINGLE_PRECISION_REACH.contains(&reach.iter().copied().fold(0.0, f64::max)) {
        true => training.features.to_vec(),
        false => widened(&mut dataset.graph, training.features),
    };
    let points = centred(dataset, &features, &means);
    dataset.write_out(&points)?;
    let variance: f64 = found.iter().map(ColumnMoments::variance).sum();
    let total_weight = total_weight(dataset, training.weight)?;
    let seed = options.count(&SEED).unwrap_or_default() as u64;
    let negligible = 1e-28 * variance * total_weight;
    let mut solver = Solver {
        seeder: Seeder::new(dataset, points.clone(), training.weight, negligible, seed),
        least_shift: options.number(&TOL).unwrap_or_default() * variance / reach.len() as f64,
        most_iterations: options.count(&MAX_ITER).unwrap_or_default(),
        scatter: found.iter().map(|column| column.weight * column.variance()).sum(),
        reach,
        total_weight,
    };
    let init = options.text(&INIT).unwrap_or_default();
    let starts = options.count(&N_INIT).unwrap_or(if init == "random" { 10 } else { 1 });
    let run = solver.best_of(starts, &init, count)?;
    if run.unfilled > 0 {
        let distinct = count - run.unfilled;
        warnings.push(format!("kmeans found only {distinct} distinct points for n_clusters = {count}"));
    } else if !run.converged {
        warnings.push(format!("kmeans did not converge in {} iterations; raise max_iter or tol", run.iterations));
    }

    let uncentre = |centre: &Centre| centre.iter().zip(&means).map(|(x, mean)| mean.0 + (mean.1 + x)).collect();
    let parameters = vec![
        Parameter::matrix("cluster_centers", run.centres.iter().map(uncentre).collect()),
        Parameter::scalar("n_iter", run.iterations as f64),
    ];
    let graph = &mut dataset.graph;
    let nearest = graph.dense(Dense::unbiased(DenseKind::Nearest, run.centres), &points);
    let squared = graph.cast(nearest[1], DataType::Float64);
    Ok(Fitted {
        outputs: vec![nearest[0], graph.add(Op::Call("sqrt".into()), &[squared], DataType::Float64)],
        parameters,
        converged: run.converged,
    })
}
