//! Isolation forests. Each tree sees a few hundred rows, so they are grown on the host; the device
//! picks those rows and scores all the others.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use rand::seq::{SliceRandom, index};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use warpframe_kernels::program::{Branch, Forest, Op, Test, TreeNode};

use super::link::Link;
use super::{N_ESTIMATORS, portion, rows};
use crate::model::Parameter;
use crate::options::{CATEGORICAL_FEATURES, COLUMNS, EXCLUDE, Kind, OptionSpec, SEED, Value};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::statistics::moments;
use crate::{Error, Result, refuse};

const USUAL_SAMPLE_ROWS: usize = 256;
/// The score of a row that is as deep as the usual one.
const USUAL_SCORE: f64 = -0.5;

const MAX_SAMPLES: OptionSpec =
    OptionSpec::new(&["max_samples"], Kind::Portion(None), "How many rows each tree sees; by default 256.");
const MAX_FEATURES: OptionSpec =
    OptionSpec::new(&["max_features"], Kind::Portion(None), "How many features each tree sees.");
const CONTAMINATION: OptionSpec = OptionSpec::new(
    &["contamination"],
    Kind::Inside(None),
    "The share of the training rows to call outliers. By default, those isolated sooner than is usual.",
);

pub(crate) static ISOLATION_FOREST: Algorithm = Algorithm {
    names: &["isolation_forest"],
    about: "Finds outliers, as the rows that random splits isolate soonest. `prediction` is -1 for an outlier and 1 for \
            the others, and `score` is scikit-learn's decision function: negative for outliers. It takes no `WEIGHT`. \
            Learns `offset` and `max_samples`.",
    task: Task::Detector,
    options: &[N_ESTIMATORS, MAX_SAMPLES, MAX_FEATURES, CONTAMINATION, CATEGORICAL_FEATURES, COLUMNS, EXCLUDE, SEED],
    inputs: Inputs::Numbered,
    effort: 10.0,
    fit,
};

/// How deep a row lies on average, in a random tree of this many.
fn usual_depth(rows: usize) -> f64 {
    const EULER: f64 = 0.577_215_664_901_532_9;
    match rows as f64 {
        rows if rows <= 2.0 => (rows - 1.0).max(0.0),
        rows => 2.0 * ((rows - 1.0).ln() + EULER) - 2.0 * (rows - 1.0) / rows,
    }
}

struct Isolator<'a> {
    columns: &'a [Vec<f64>],
    categories: &'a [Option<usize>],
    features: Vec<usize>,
    most_depth: usize,
    random: ChaCha8Rng,
    nodes: Vec<(TreeNode<'static>, f32)>,
}

impl Isolator<'_> {
    /// A random test that parts the rows, unless they all have one value.
    fn test(&mut self, feature: usize, rows: &[usize]) -> Option<Test> {
        let values = rows.iter().map(|&row| self.columns[feature][row]).filter(|value| !value.is_nan());
        let (low, high) =
            values.clone().fold((f64::MAX, f64::MIN), |(low, high), value| (value.min(low), value.max(high)));
        if low >= high || self.categories[feature].is_none() {
            return (low < high).then(|| Test::AtMost(self.random.random_range(low..high).min(high.next_down())));
        }
        // A category that these rows lack goes with the smaller side, where it is isolated sooner.
        let mut present: Vec<u32> = values.clone().map(|value| value as u32).collect();
        present.sort_unstable();
        present.dedup();
        present.shuffle(&mut self.random);
        let (some, others) = present.split_at(self.random.random_range(1..present.len()));
        let is_most = 2 * values.filter(|&value| some.contains(&(value as u32))).count() > rows.len();
        Some(Test::Among(if is_most { some } else { others }.to_vec()))
    }

    /// Returns the number of the subtree's root.
    fn grow(&mut self, rows: Vec<usize>, depth: usize) -> usize {
        let id = self.nodes.len();
        self.nodes.push((TreeNode::Leaf(depth as f64 + usual_depth(rows.len())), rows.len() as f32));
        for tried in 0..self.features.len() * usize::from(depth < self.most_depth && rows.len() > 1) {
            let chosen = self.random.random_range(tried..self.features.len());
            self.features.swap(tried, chosen);
            let feature = self.features[tried];
            let Some(test) = self.test(feature, &rows) else { continue };
            let missing_goes_left = self.random.random();
            let (left, right) = rows.iter().partition(|&&row| match (self.columns[feature][row], &test) {
                (value, _) if value.is_nan() => missing_goes_left,
                (value, Test::AtMost(threshold)) => value <= *threshold,
                (value, Test::Among(codes)) => codes.contains(&(value as u32)),
            });
            let children = [self.grow(left, depth + 1), self.grow(right, depth + 1)];
            self.nodes[id].0 = TreeNode::Branch(Branch { feature, test, missing_goes_left, children, gain: 0.0 });
            break;
        }
        id
    }
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let (options, count, width) = (training.options, training.dataset.rows(), training.features.len());
    if training.weight.is_some() {
        refuse!("isolation_forest takes no WEIGHT");
    }
    let sample_rows = match options.get(&MAX_SAMPLES) {
        Value::Null => USUAL_SAMPLE_ROWS.min(count),
        given => portion(&given, count, "max_samples")?,
    };
    let tried = portion(&options.get(&MAX_FEATURES), width, "max_features")?;
    // This finds infinities and overflows in the rows that no tree will see.
    moments(training.dataset, training.features, None)?;

    let mut random = ChaCha8Rng::seed_from_u64(options.count(&SEED).unwrap_or_default() as u64);
    let sample = |_| (index::sample(&mut random, count, sample_rows).into_vec(), random.random::<u64>());
    let samples: Vec<_> = (0..options.count(&N_ESTIMATORS).unwrap_or_default()).map(sample).collect();
    let mut fetched: Vec<usize> = samples.iter().flat_map(|sample| &sample.0).copied().collect();
    fetched.sort_unstable();
    fetched.dedup();
    let (inputs, dataset) = (rows::inputs(training), &mut *training.dataset);
    let widened =
        |array: &ArrayRef| Ok(cast(array, &DataType::Float64)?.as_primitive::<Float64Type>().values().to_vec());
    let columns: Vec<Vec<f64>> = dataset.fetch(&inputs, &fetched)?.iter().map(widened).collect::<Result<_>>()?;

    let tree = |(rows, seed): &(Vec<usize>, u64)| {
        let (mut random, most_depth) =
            (ChaCha8Rng::seed_from_u64(*seed), sample_rows.next_power_of_two().ilog2() as usize);
        let features = index::sample(&mut random, width, tried).into_vec();
        let mut isolator = Isolator {
            columns: &columns,
            categories: training.categories,
            features,
            most_depth,
            random,
            nodes: Vec::new(),
        };
        isolator.grow(rows.iter().map(|row| fetched.partition_point(|other| other < row)).collect(), 0);
        dataset.watch.check().map(|()| isolator.nodes)
    };
    let mut forest = Forest::new(width, 1, vec![0.0]);
    forest.divisor = samples.len() as f64;
    for nodes in samples.par_iter().map(tree).collect::<Result<Vec<_>, _>>()? {
        forest.add_tree(0, nodes.len(), |id| Ok(nodes[id].clone())).map_err(Error::Invalid)?;
    }

    let (depths, usual) =
        (dataset.graph.outputs(Op::Forest(Arc::new(forest)), &inputs), usual_depth(sample_rows).max(1.0));
    let mut offset = USUAL_SCORE;
    if let Some(share) = options.number(&CONTAMINATION) {
        let score = Link::Isolation { usual, offset: 0.0 }.of_sums(&mut dataset.graph, &depths)[1];
        let (mut scores, place) =
            (dataset.collect(&[score])?[0].as_primitive::<Float64Type>().values().to_vec(), share * (count - 1) as f64);
        let (_, below, above) = scores.select_nth_unstable_by(place as usize, f64::total_cmp);
        offset = *below + place.fract() * (above.iter().copied().reduce(f64::min).unwrap_or(*below) - *below);
    }
    Ok(Fitted {
        outputs: Link::Isolation { usual, offset }.of_sums(&mut dataset.graph, &depths),
        parameters: vec![Parameter::scalar("offset", offset), Parameter::scalar("max_samples", sample_rows as f64)],
        converged: true,
    })
}
