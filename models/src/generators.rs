//! Test data. Each table is a row program over the row's number, so it is the same on every device, however it is cut up.

use std::sync::Arc;

use arrow::datatypes::DataType::{Float32, Float64, Int32, Int64, UInt32};
use arrow::datatypes::{Field, Schema};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warpframe_kernels::program::Arithmetic::{Add, Divide, Multiply, Remainder};
use warpframe_kernels::program::{Comparison, Curve, Dense, DenseKind, Graph, Knots, NodeId, Program};

use crate::options::{Kind, OptionSpec, Options, SEED, Value};
use crate::{Result, refuse};

/// Clusters times features.
const MOST_CENTRE_NUMBERS: usize = 1 << 26;

const fn count(names: &'static [&'static str], [least, default, most]: [i64; 3], about: &'static str) -> OptionSpec {
    OptionSpec::new(names, Kind::Between { least, most, default: Some(default) }, about)
}

const fn features(default: i64) -> OptionSpec {
    count(&["n_features"], [1, default, 10_000], "How many columns there are besides `y`.")
}

const fn informative(default: i64) -> OptionSpec {
    count(&["n_informative"], [1, default, 10_000], "How many of the first columns `y` depends on.")
}

const N_SAMPLES: OptionSpec = count(&["n_samples"], [0, 100, 4_000_000_000], "How many rows.");
const DTYPE: OptionSpec =
    OptionSpec::new(&["dtype"], Kind::Choice(&["float64", "float32"]), "The type of the features.");
const CENTERS: OptionSpec = count(&["centers"], [1, 3, 100_000], "How many blobs, of equal size.");
const CLUSTER_STD: OptionSpec =
    OptionSpec::new(&["cluster_std"], Kind::NotNegative(1.0), "The deviation within a blob.");
const CENTER_BOX: OptionSpec =
    OptionSpec::new(&["center_box"], Kind::Range([-10.0, 10.0]), "The range of the centres' coordinates.");
const N_REDUNDANT: OptionSpec =
    count(&["n_redundant"], [0, 2, 10_000], "How many of the next columns are mixes of those. The rest are noise.");
const N_CLASSES: OptionSpec = count(&["n_classes"], [2, 2, 1000], "How many classes.");
const N_CLUSTERS_PER_CLASS: OptionSpec =
    count(&["n_clusters_per_class"], [1, 2, 100], "How many corners each class has.");
const WEIGHTS: OptionSpec = OptionSpec::new(
    &["weights"],
    Kind::Shares,
    "Each class's chance. The last may be left out. By default they are equal.",
);
const FLIP_Y: OptionSpec =
    OptionSpec::new(&["flip_y"], Kind::Fraction(Some(0.01)), "The chance that a row gets a random class.");
const CLASS_SEP: OptionSpec = OptionSpec::new(&["class_sep"], Kind::NotNegative(1.0), "Half the side of the cube.");
const BIAS: OptionSpec = OptionSpec::new(&["bias"], Kind::Number(Some(0.0)), "The intercept.");
const NOISE: OptionSpec =
    OptionSpec::new(&["noise"], Kind::NotNegative(0.0), "The deviation of the normal noise in `y`.");

#[derive(Debug)]
pub struct Generator {
    pub name: &'static str,
    pub about: &'static str,
    pub options: &'static [OptionSpec],
    make: fn(&mut Maker) -> Result<Made>,
}

/// The Float64 features, and the target.
type Made = (Vec<NodeId>, NodeId);

pub static GENERATORS: [Generator; 3] = [
    Generator {
        name: "make_blobs",
        about: "Normal blobs around random centres. `y` is the blob, from 0.",
        options: &[N_SAMPLES, features(2), CENTERS, CLUSTER_STD, CENTER_BOX, DTYPE, SEED],
        make: blobs,
    },
    Generator {
        name: "make_classification",
        about: "Normal clusters, each stretched in its own way, at corners of a cube. `y` is the class, from 0.",
        options: &[
            N_SAMPLES,
            features(20),
            informative(2),
            N_REDUNDANT,
            N_CLASSES,
            N_CLUSTERS_PER_CLASS,
            WEIGHTS,
            FLIP_Y,
            CLASS_SEP,
            DTYPE,
            SEED,
        ],
        make: classification,
    },
    Generator {
        name: "make_regression",
        about: "Standard normal features. `y` is linear in them, with random coefficients from 0 to 100.",
        options: &[N_SAMPLES, features(100), informative(10), BIAS, NOISE, DTYPE, SEED],
        make: regression,
    },
];

#[derive(Debug)]
pub struct Generated {
    pub rows: usize,
    pub schema: Schema,
    /// Its input is the UInt32 number of the row.
    pub program: Program,
}

impl Generator {
    pub fn named(name: &str) -> Option<&'static Generator> {
        GENERATORS.iter().find(|generator| generator.name == name)
    }

    pub fn table(&self, options: Vec<(String, Value)>) -> Result<Generated> {
        let (options, mut graph) = (Options::check(self.name, self.options, options)?, Graph::default());
        let number = graph.input(0, UInt32);
        let maker = &mut Maker {
            row: graph.cast(number, Int64),
            graph,
            random: ChaCha8Rng::seed_from_u64(options.seed()),
            options,
        };
        let ((features, target), real) =
            ((self.make)(maker)?, if maker.options.is(&DTYPE, "float32") { Float32 } else { Float64 });
        let names = (0..features.len()).map(|at| format!("x{at}")).chain(["y".into()]);
        let outputs = Vec::from_iter(features.iter().map(|&x| maker.graph.cast(x, real.clone())).chain([target]));
        let fields =
            names.zip(&outputs).map(|(name, &node)| Field::new(name, maker.graph.data_type(node).clone(), false));
        Ok(Generated {
            rows: maker.count(&N_SAMPLES),
            schema: Schema::new(Vec::from_iter(fields)),
            program: maker.graph.program(&outputs),
        })
    }
}

struct Maker {
    graph: Graph,
    /// Its Int64 number.
    row: NodeId,
    /// For what all rows share.
    random: ChaCha8Rng,
    options: Options,
}

impl Maker {
    fn count(&self, option: &OptionSpec) -> usize {
        self.options.count(option).unwrap_or_default()
    }

    fn number(&mut self, option: &OptionSpec) -> NodeId {
        self.graph.number(self.options.number(option).unwrap_or_default(), &Float64)
    }

    fn draws(&mut self, count: usize, [low, high]: [f64; 2]) -> Vec<f64> {
        (0..count).map(|_| low + (high - low) * self.random.random::<f64>()).collect()
    }

    fn uniform(&mut self) -> NodeId {
        self.graph.uniform(self.random.random(), &[self.row])
    }

    fn normal(&mut self) -> NodeId {
        let fraction = self.uniform();
        self.graph.curve(Curve::Normal { margin: 0.0 }, fraction)
    }

    /// An Int32 below `count`, which depends on `key` alone.
    fn below(&mut self, count: usize, key: NodeId) -> NodeId {
        let (fraction, count) =
            (self.graph.uniform(self.random.random(), &[key]), self.graph.number(count as f64, &Float64));
        let scaled = self.graph.compute(fraction, Multiply, count);
        self.graph.cast(scaled, Int32)
    }

    /// A normal number with the mean of the row's cluster.
    fn around(&mut self, means: Vec<f64>, cluster: NodeId, offset: NodeId) -> NodeId {
        let mean = self.graph.pick(means, cluster);
        self.graph.compute(mean, Add, offset)
    }

    /// Random linear combinations.
    fn mixes(&mut self, count: usize, inputs: &[NodeId]) -> Vec<NodeId> {
        let rows = (0..count).map(|_| self.draws(inputs.len(), [-1.0, 1.0])).collect();
        self.graph.dense(Dense::unbiased(DenseKind::Linear, rows), inputs)
    }
}

fn check_size(clusters: usize, width: usize) -> Result<()> {
    if clusters * width > MOST_CENTRE_NUMBERS {
        refuse!(
            "{clusters} clusters of {width} features are over {MOST_CENTRE_NUMBERS} numbers; ask for fewer of either"
        );
    }
    Ok(())
}

fn blobs(maker: &mut Maker) -> Result<Made> {
    let (centres, width, deviation) = (maker.count(&CENTERS), maker.count(&features(0)), maker.number(&CLUSTER_STD));
    check_size(centres, width)?;
    // Each run of that many rows has every blob once, starting from a random one.
    let count = maker.graph.number(centres as f64, &Int64);
    let run = maker.graph.compute(maker.row, Divide, count);
    let start = maker.below(centres, run);
    let start = maker.graph.cast(start, Int64);
    let shifted = maker.graph.compute(maker.row, Add, start);
    let target = maker.graph.compute(shifted, Remainder, count);
    let blob = maker.graph.cast(target, Int32);
    let feature = |_| {
        let (means, normal) = (maker.draws(centres, maker.options.range(&CENTER_BOX)), maker.normal());
        let offset = maker.graph.compute(normal, Multiply, deviation);
        maker.around(means, blob, offset)
    };
    Ok(((0..width).map(feature).collect(), target))
}

fn classification(maker: &mut Maker) -> Result<Made> {
    let [width, useful, redundant, classes, each] =
        [&features(0), &informative(0), &N_REDUNDANT, &N_CLASSES, &N_CLUSTERS_PER_CLASS]
            .map(|option| maker.count(option));
    let (clusters, corners, mut weights) = (classes * each, 1 << useful.min(30), maker.options.numbers(&WEIGHTS));
    check_size(clusters.max(useful + redundant), useful)?;
    match weights.len() {
        _ if useful + redundant > width => {
            refuse!("make_classification has {width} features, which is fewer than n_informative + n_redundant")
        }
        _ if clusters > corners => refuse!(
            "make_classification needs more n_informative: a cube of {useful} has too few corners for {clusters} clusters"
        ),
        0 => weights = vec![1.0 / classes as f64; classes],
        given if given + 1 == classes => weights.push((1.0 - weights.iter().sum::<f64>()).max(0.0)),
        _ => {}
    }
    if weights.len() != classes || (weights.iter().sum::<f64>() - 1.0).abs() > 1e-6 {
        refuse!(
            "make_classification's option weights needs a chance for each of {classes} classes, and they must sum to 1"
        );
    }
    let bounds =
        weights[..classes - 1].iter().scan(0.0, |sum, weight| Some(*sum + weight).inspect(|next| *sum = *next));
    let fraction = maker.uniform();
    let class = maker.graph.curve(Curve::Steps(Arc::new(Knots(bounds.collect()))), fraction);
    let (class, stride, own) =
        (maker.graph.cast(class, Int32), maker.graph.number(each as f64, &Int32), maker.below(each, maker.row));
    let first = maker.graph.compute(class, Multiply, stride);
    let cluster = maker.graph.compute(first, Add, own);

    let stretched = |_| {
        let (sizes, normal) = (maker.draws(clusters, [0.25, 1.6]), maker.normal());
        let size = maker.graph.pick(sizes, cluster);
        maker.graph.compute(normal, Multiply, size)
    };
    let stretched = Vec::from_iter((0..useful).map(stretched));
    let (chosen, side) = (
        rand::seq::index::sample(&mut maker.random, corners, clusters),
        maker.options.number(&CLASS_SEP).unwrap_or_default(),
    );
    let mut columns = maker.mixes(useful, &stretched);
    for (axis, column) in columns.iter_mut().enumerate() {
        let mut is_high = |corner: usize| if axis < 30 { corner >> axis & 1 == 1 } else { maker.random.random() };
        let means = chosen.iter().map(|corner| if is_high(corner) { side } else { -side }).collect();
        *column = maker.around(means, cluster, *column);
    }
    if redundant > 0 {
        columns.extend(maker.mixes(redundant, &columns));
    }
    columns.resize_with(width, || maker.normal());
    let (fraction, chance, other) = (maker.uniform(), maker.number(&FLIP_Y), maker.below(classes, maker.row));
    let is_flipped = maker.graph.compare(Comparison::Less, fraction, chance);
    let target = maker.graph.choose(is_flipped, other, class);
    Ok((columns, maker.graph.cast(target, Int64)))
}

fn regression(maker: &mut Maker) -> Result<Made> {
    let columns = Vec::from_iter((0..maker.count(&features(0))).map(|_| maker.normal()));
    let useful = maker.count(&informative(0)).min(columns.len());
    let [bias, noise] = [&BIAS, &NOISE].map(|option| maker.options.number(option).unwrap_or_default());
    let (rows, inputs) = (
        vec![[maker.draws(useful, [0.0, 100.0]), vec![noise]].concat()],
        [&columns[..useful], &[maker.normal()]].concat(),
    );
    let target = maker.graph.dense(Dense { kind: DenseKind::Linear, rows, bias: vec![bias] }, &inputs)[0];
    Ok((columns, target))
}
