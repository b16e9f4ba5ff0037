//! What the readers make of a file, and the model that follows from it.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Float64Array, Int64Array, new_null_array};
use arrow::datatypes::DataType::{self, Float64, Int32, Int64, Utf8View};
use warpframe_kernels::program::{Comparison, Constant, Forest, Graph, Keys, NodeId, Op, TreeNode};

use super::Parsed;
use crate::algorithms::trees::link::Link;
use crate::algorithms::trees::shares;
use crate::features::Feature;
use crate::model::{FittedStep, Head, Model, Parameter};
use crate::target::MOST_CLASSES;

pub(super) const MOST_FEATURES: usize = 1 << 20;
/// LightGBM's zero.
const TINY: f64 = 1e-35;

/// What IMPORT MODEL says of the columns, where the file does not or should not.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImportedColumns {
    pub features: Option<Vec<String>>,
    pub target: Option<String>,
}

/// How a column becomes the number that the trees test.
#[derive(Clone, Debug, Default)]
pub(super) enum Encoding {
    #[default]
    Number,
    ZeroIsMissing,
    /// A value's code is its position here.
    Texts(Vec<String>),
    Integers(Vec<i64>),
}

pub(super) struct Foreign {
    pub library: &'static str,
    pub objective: String,
    /// Empty if the file has none.
    pub names: Vec<String>,
    pub encodings: Vec<Encoding>,
    /// The type in which the library compares.
    pub real: DataType,
    pub forest: Forest,
    pub link: Link,
}

pub(super) fn check_size(features: usize, classes: usize) -> Parsed<()> {
    match (1..=MOST_FEATURES).contains(&features) && (1..=MOST_CLASSES).contains(&classes) {
        true => Ok(()),
        false => Err(format!(
            "it has {features} features and {classes} outputs, of at most {MOST_FEATURES} and {MOST_CLASSES}"
        )),
    }
}

impl Encoding {
    /// Puts the categories of a split into the codes that [`Encoding::feature`] gives.
    pub fn recoded(&self, codes: Vec<u32>) -> Vec<u32> {
        let Encoding::Integers(values) = self else { return codes };
        let mut sorted = values.clone();
        sorted.sort_unstable();
        codes
            .into_iter()
            .filter_map(|code| Some(sorted.binary_search(values.get(code as usize)?).ok()? as u32))
            .collect()
    }

    fn feature(self, graph: &mut Graph, position: usize) -> NodeId {
        let (keys, data_type) = match self {
            Encoding::Number => return graph.input(position, Float64),
            Encoding::ZeroIsMissing => {
                let (value, tiny) =
                    (graph.input(position, Float64), graph.literal(Arc::new(Float64Array::from(vec![TINY]))));
                let size = graph.add(Op::Call("abs".into()), &[value], Float64);
                let (is_zero, null) =
                    (graph.compare(Comparison::LessOrEqual, size, tiny), graph.literal(new_null_array(&Float64, 1)));
                return graph.choose(is_zero, null, value);
            }
            Encoding::Texts(texts) => (Keys::Texts(texts), Utf8View),
            Encoding::Integers(mut values) => {
                values.sort_unstable();
                (Keys::Integers(values), Int64)
            }
        };
        let value = graph.input(position, data_type);
        graph.add(Op::Category(Arc::new(keys)), &[value], Int32)
    }
}

impl Foreign {
    pub fn into_model(self, columns: &ImportedColumns, statement: &str) -> Parsed<Model> {
        let Foreign { library, objective, names, encodings, real, forest, link } = self;
        forest.check()?;
        let (width, outputs) = (forest.features, forest.bases.len());
        let names = if names.is_empty() { (0..width).map(|number| format!("f{number}")).collect() } else { names };
        let mut inputs = columns.features.clone().unwrap_or(names);
        if inputs.len() != width || encodings.len() != width {
            return Err(format!("it has {width} features, and there are names for {}", inputs.len()));
        } else if matches!(link, Link::Softmax | Link::Shares) == (outputs == 1) {
            return Err(format!("it has {outputs} outputs, which does not suit its objective, {objective}"));
        }
        let mut seen = HashSet::new();
        if let Some(name) = inputs.iter().chain(&columns.target).find(|name| !seen.insert(*name)) {
            return Err(format!("two of its columns are named \"{name}\""));
        }

        let (mut graph, mut gains) = (Graph::default(), vec![0.0; width]);
        for id in 0..forest.nodes() {
            if let (TreeNode::Branch(branch), _) = forest.node(id) {
                gains[branch.feature] += f64::from(branch.gain.max(0.0));
            }
        }
        let features: Vec<Arc<str>> = inputs.iter().map(|name| name.as_str().into()).collect();
        let input = |((position, encoding), name): ((usize, Encoding), &Arc<str>)| {
            let value = encoding.feature(&mut graph, position);
            Feature { name: name.clone(), node: graph.cast(value, real.clone()) }.filled(&mut graph, f64::NAN)
        };
        let nodes: Vec<NodeId> = encodings.into_iter().enumerate().zip(&features).map(input).collect();
        let mut results = link.outputs(&mut graph, forest, &nodes);

        // A feature may have the usual name of a target.
        let unused = || {
            ["y", "target"]
                .into_iter()
                .find(|name| !inputs.iter().any(|input| input == name))
                .unwrap_or("(target)")
                .into()
        };
        let target = columns.target.clone().unwrap_or_else(unused);
        let head = match link {
            Link::Isolation { .. } => Head::Detector,
            Link::Identity | Link::Exponential | Link::Probability => {
                results.push(graph.input(width, Float64));
                Head::Regressor { target: target.clone() }
            }
            _ => {
                let classes: Vec<i64> = (0..outputs.max(2) as i64).collect();
                results.push(Encoding::Integers(classes.clone()).feature(&mut graph, width));
                let (texts, positive) = (classes.iter().map(i64::to_string).collect(), (outputs == 1).then_some(1));
                Head::Classifier {
                    labels: Constant(Arc::new(Int64Array::from(classes))),
                    texts,
                    positive,
                    has_scores: false,
                }
            }
        };
        inputs.push(target);
        let options = vec![("objective".into(), crate::options::Value::Text(objective).to_string())];
        let parameters = Vec::from_iter(
            gains.iter().any(|&gain| gain > 0.0).then(|| Parameter::by_feature("feature_importances", shares(gains))),
        );
        let steps = vec![FittedStep { algorithm: library.into(), options, features, sparse: Vec::new(), parameters }];
        Ok(Model {
            trials: Vec::new(),
            algorithm: library.into(),
            inputs,
            program: graph.program(&results),
            head,
            steps,
            statement: statement.into(),
            rows: None,
        })
    }
}
