//! k-means by Lloyd's algorithm.

use arrow::datatypes::DataType;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::{ColumnMoments, Lloyd};
use warpframe_kernels::program::{Dense, DenseKind, NodeId};

use super::seeding::Seeder;
use super::space::{Centre, Space};
use crate::design::Design;
use crate::features::{Feature, SparseFeature, nodes, widened};
use crate::linalg::{add_scaled, dot};
use crate::model::Parameter;
use crate::options::{CATEGORICAL_FEATURES, COLUMNS, EXCLUDE, Kind, OptionSpec, Options, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::statistics::{SINGLE_PRECISION_REACH, Summary, centred, moments};
use crate::{Result, refuse};

pub(super) const N_CLUSTERS: OptionSpec = OptionSpec {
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
    inputs: Inputs::OrSparse,
    effort: 20.0,
    fit,
};

pub(super) struct Settings {
    count: usize,
    init: String,
    starts: usize,
    most_iterations: usize,
    tolerance: f64,
    seed: u64,
}

impl Settings {
    fn of(options: &Options) -> Settings {
        let init = options.text(&INIT).unwrap_or_default();
        Settings {
            count: options.count(&N_CLUSTERS).unwrap_or_default(),
            starts: options.count(&N_INIT).unwrap_or(if init == "random" { 10 } else { 1 }),
            init,
            most_iterations: options.count(&MAX_ITER).unwrap_or_default(),
            tolerance: options.number(&TOL).unwrap_or_default(),
            seed: options.seed(),
        }
    }

    pub fn usual(count: usize, seed: u64) -> Settings {
        Settings { count, seed, ..Settings::of(&Options::defaults(KMEANS.options)) }
    }
}

pub(super) struct Clustering {
    pub run: Run,
    space: Space,
    /// Of the dense features, which the centres are relative to.
    means: Vec<(f64, f64)>,
}

impl Clustering {
    /// On the features' own scale.
    pub fn centres(&self) -> Vec<Centre> {
        let mut centres = self.run.centres.clone();
        for centre in &mut centres {
            centre.iter_mut().zip(&self.means).for_each(|(x, mean)| *x = mean.0 + (mean.1 + *x));
        }
        centres
    }
}

pub(super) struct Run {
    pub centres: Vec<Centre>,
    iterations: usize,
    converged: bool,
    /// Clusters that stayed empty because every row already lies on a centre.
    unfilled: usize,
}

struct Solver<'a> {
    seeder: Seeder<'a>,
    reach: Vec<f64>,
    total_weight: f64,
    /// The inertia around the origin.
    scatter: f64,
    most_iterations: usize,
    least_shift: f64,
}

impl Solver<'_> {
    /// Brings `totals` up to date: for each cluster its sums, its weight and its rows. Returns whether any row may have moved.
    fn assign(&mut self, centres: &[Centre], totals: &mut Vec<f64>) -> Result<bool> {
        let Seeder { dataset, space, weight, .. } = &mut self.seeder;
        if space.design.sparse.is_empty() {
            let pass = Lloyd {
                features: dataset.features(&space.design.dense, *weight)?,
                centres: Dense::unbiased(DenseKind::Nearest, centres.to_vec()),
                reach: self.reach.clone(),
                total_weight: self.total_weight,
            };
            let moves = dataset.run(&pass)?;
            add_scaled(totals, 1.0, &moves.sums);
            return Ok(moves.changed > 0);
        }
        let (weights, sums) = dataset.scratch(|dataset| {
            let [nearest, _] = space.nearest(&mut dataset.graph, centres);
            space.design.group_sums(dataset, nearest, centres.len(), *weight)
        })?;
        *totals =
            sums.into_iter().zip(weights).flat_map(|(sums, weight)| sums.into_iter().chain([weight; 2])).collect();
        Ok(true)
    }

    fn run(&mut self, centres: Vec<Centre>) -> Result<Run> {
        let (width, count) = (self.seeder.space.design.width(), centres.len());
        let mut totals = vec![0.0; count * (width + 2)];
        let mut run = Run { centres, iterations: 0, converged: false, unfilled: 0 };
        while !run.converged && run.iterations < self.most_iterations {
            let (has_moves, before) = (self.assign(&run.centres, &mut totals)?, run.centres.clone());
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
            let moved = run.centres.iter().flatten().zip(before.iter().flatten());
            let shift: f64 = moved.map(|(new, old)| (new - old).powi(2)).sum();
            run.converged = !refilled && (!has_moves || shift <= self.least_shift || run.unfilled > 0);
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

pub(super) fn cluster(
    dataset: &mut Dataset,
    features: &[Feature],
    sparse: &[SparseFeature],
    weight: Option<NodeId>,
    settings: &Settings,
) -> Result<Clustering> {
    dataset.settle(&Design::new(nodes(features), sparse).nodes())?;
    let found = moments(dataset, features, weight)?;
    let summary = Summary::of(dataset, &found, sparse, weight)?;
    let reach = |column: &ColumnMoments| {
        let (mean, rest) = column.mean();
        ((column.max - mean).max(mean - column.min) + rest.abs()).max(0.0)
    };
    let reach: Vec<f64> = found.iter().map(reach).collect();
    let features =
        match sparse.is_empty() && SINGLE_PRECISION_REACH.contains(&reach.iter().copied().fold(0.0, f64::max)) {
            true => features.to_vec(),
            false => widened(&mut dataset.graph, features),
        };
    let design = Design::new(centred(dataset, &features, &summary.dense_means), sparse);
    dataset.write_out(&design.nodes())?;
    let space = Space::new(&mut dataset.graph, design);
    dataset.keep(&space.squares)?;
    let (variance, off_centre) = (summary.total_variance(), &summary.means[features.len()..]);
    let scatter = summary.weight * (variance + dot(off_centre, off_centre));
    // A distance that comes from products has half the digits.
    let negligible = scatter * if sparse.is_empty() { 1e-28 } else { 1e-14 };
    let mut solver = Solver {
        seeder: Seeder::new(dataset, space.clone(), weight, negligible, settings.seed),
        least_shift: settings.tolerance * variance / summary.means.len() as f64,
        most_iterations: settings.most_iterations,
        scatter,
        reach,
        total_weight: summary.weight,
    };
    Ok(Clustering {
        run: solver.best_of(settings.starts, &settings.init, settings.count)?,
        space,
        means: summary.dense_means,
    })
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let (settings, rows) = (Settings::of(training.options), training.dataset.rows());
    let count = settings.count;
    if rows < count {
        refuse!("kmeans has {rows} rows, which is fewer than n_clusters = {count}");
    }
    let found = cluster(training.dataset, training.features, training.sparse, training.weight, &settings)?;
    let Clustering { run, space, .. } = &found;
    if run.unfilled > 0 {
        training
            .warnings
            .push(format!("kmeans found only {} distinct points for n_clusters = {count}", count - run.unfilled));
    } else if !run.converged {
        training.warn_of_no_convergence(run.iterations);
    }
    let parameters =
        vec![Parameter::matrix("cluster_centers", found.centres()), Parameter::scalar("n_iter", run.iterations as f64)];
    let graph = &mut training.dataset.graph;
    let [nearest, squared] = space.nearest(graph, &run.centres);
    let squared = graph.cast(squared, DataType::Float64);
    Ok(Fitted { outputs: vec![nearest, graph.call("sqrt", &[squared])], parameters, converged: run.converged })
}
