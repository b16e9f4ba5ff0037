//! Binds a model to a relation's columns by name, and lays out PREDICT's and TRANSFORM's results.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Float64Array, Int32Array};
use arrow::datatypes::{DataType, Fields};
use warpframe_kernels::program::{CastMode, Comparison, Graph, NodeId, NodeMap, Op, Program};

use crate::calculus::Terms;
use crate::columns::Kind;
use crate::family::survival;
use crate::model::{Head, Model};
use crate::names::{Name, as_suffix, numbered, suggestion};
use crate::options::{self, OptionSpec, Options};
use crate::registry::Task;
use crate::{Result, refuse};

pub(crate) const OUTPUT: OptionSpec = OptionSpec {
    names: &["output"],
    kind: options::Kind::Text,
    about: "The name of the prediction column, and the prefix of the others.",
};
const THRESHOLD: OptionSpec = OptionSpec {
    names: &["threshold"],
    kind: options::Kind::Fraction(None),
    about: "Predict the positive class where its probability is at least this.",
};
const SHAP: OptionSpec = OptionSpec {
    names: &["shap"],
    kind: options::Kind::Flag(false),
    about: "Add shap_base and shap_<feature>, which sum to the margin of trees or of a linear model.",
};
const QUANTILES: OptionSpec = OptionSpec::new(
    &["quantiles"],
    options::Kind::Shares,
    "Add quantile_<level> for each of these levels, of a distribution or a survival time.",
);
const TIMES: OptionSpec = OptionSpec::new(
    &["times"],
    options::Kind::Sizes,
    "Add survival_<time>, the chance of outlasting each of these times.",
);
pub const PREDICT_OPTIONS: &[OptionSpec] = &[OUTPUT, THRESHOLD, SHAP, QUANTILES, TIMES];
const MOST_LEVELS: usize = 1000;

#[derive(Clone, Debug)]
pub enum Application {
    /// With [`PREDICT_OPTIONS`].
    Predict(Options),
    Transform,
    /// What a transformer or clusterer gives when it is called on a relation.
    Call(Task),
}

#[derive(Clone, Debug, PartialEq)]
pub enum OutputColumn {
    /// The relation's column at this position, unchanged.
    Kept(usize),
    /// A new value in the place of the relation's column at this position.
    Replaced(usize),
    Added(String),
}

/// A program over a relation's columns, with one output for each of `columns`.
#[derive(Debug)]
pub struct Applied {
    pub program: Program,
    pub columns: Vec<OutputColumn>,
}

/// A graph over a relation's columns, into which a model's nodes are copied.
pub(crate) struct Binding<'a> {
    model: &'a Model,
    fields: &'a Fields,
    /// `None` for a name that more than one column has.
    positions: HashMap<&'a str, Option<usize>, ahash::RandomState>,
    pub graph: Graph,
    pub columns: Vec<NodeId>,
}

impl<'a> Binding<'a> {
    pub fn new(model: &'a Model, fields: &'a Fields) -> Self {
        let (mut graph, mut positions) = (Graph::default(), HashMap::default());
        let column = |(position, field): (usize, &'a arrow::datatypes::FieldRef)| {
            let name = positions.entry(field.name().as_str());
            name.and_modify(|earlier| *earlier = None).or_insert(Some(position));
            graph.input(position, field.data_type().clone())
        };
        let columns = fields.iter().enumerate().map(column).collect();
        Binding { model, fields, positions, graph, columns }
    }

    fn names(&self) -> impl Iterator<Item = &'a str> + Clone + use<'a> {
        self.fields.iter().map(|field| field.name().as_str())
    }

    /// The relation's column for one of the model's inputs. It may differ in case, unless the
    /// model has an input of that very name too.
    fn position(&self, name: &str) -> Result<Option<usize>> {
        if let Some(&Some(position)) = self.positions.get(name) {
            return Ok(Some(position));
        }
        let mut matches = Name::bare(name).matches(self.names());
        matches.retain(|&position| {
            let found = self.fields[position].name();
            found == name || !self.model.inputs.contains(found)
        });
        match matches[..] {
            [_, _, ..] => refuse!("the model needs column \"{name}\", and more than one has that name"),
            _ => Ok(matches.pop()),
        }
    }

    /// Copies some of the model's outputs. Only the inputs that they read need be there.
    pub fn bind(&mut self, outputs: &[NodeId]) -> Result<Vec<NodeId>> {
        let trained = &self.model.program.graph;
        let mut copies = NodeMap::default();
        for id in trained.reachable(outputs, |_| false) {
            if let Op::Input(input) = trained[id].op {
                copies.insert(id, self.conform(&self.model.inputs[input], trained.data_type(id))?);
            }
        }
        Ok(self.graph.import(trained, outputs, &mut copies))
    }

    fn conform(&mut self, name: &str, trained: &DataType) -> Result<NodeId> {
        let Some(position) = self.position(name)? else {
            refuse!("the model needs column \"{name}\", which is missing{}", suggestion(name, self.names()));
        };
        let (column, given) = (self.columns[position], self.fields[position].data_type());
        let (was, is) = (Kind::of(trained), Kind::of(given));
        if was.description() != is.description() && !given.is_null() {
            refuse!(
                "column \"{name}\" was {} in training ({trained}), but is {} now ({given})",
                was.description(),
                is.description()
            );
        }
        // Elements are read from any kind of list, and a column that had no type has none to keep.
        if is == Kind::Vector || trained.is_null() {
            return Ok(column);
        }
        let mode = CastMode::Conform { column: name.into() };
        Ok(self.graph.add(Op::Cast(mode), &[column], trained.clone()))
    }

    fn transform(mut self, names: &[String], dropped: &[String]) -> Result<Applied> {
        let mut outputs: Vec<Option<(OutputColumn, NodeId)>> = self.kept().map(Some).collect();
        for name in dropped {
            if let Some(position) = self.position(name)? {
                outputs[position] = None;
            }
        }
        let inputs: std::collections::HashSet<&String> = self.model.inputs.iter().collect();
        for (name, node) in names.iter().zip(self.bind(&self.model.program.outputs)?) {
            match self.position(name)? {
                Some(at) if inputs.contains(name) => outputs[at] = Some((OutputColumn::Replaced(at), node)),
                Some(at) if outputs[at].is_some() && self.fields[at].name() == name => {
                    refuse!("the relation already has a column \"{name}\", which {} adds", self.model.algorithm)
                }
                _ => outputs.push(Some((OutputColumn::Added(name.clone()), node))),
            }
        }
        Ok(self.finish(outputs.into_iter().flatten()))
    }

    fn kept(&self) -> impl Iterator<Item = (OutputColumn, NodeId)> {
        (0..).map(OutputColumn::Kept).zip(self.columns.iter().copied())
    }

    fn append(self, added: Vec<(String, NodeId)>, advice: &str) -> Result<Applied> {
        if let Some((name, _)) = added.iter().find(|(name, _)| self.positions.contains_key(&**name)) {
            refuse!("the relation already has a column \"{name}\"; {advice}");
        }
        let added = added.into_iter().map(|(name, node)| (OutputColumn::Added(name), node));
        Ok(self.finish(self.kept().chain(added)))
    }

    fn finish(&self, outputs: impl Iterator<Item = (OutputColumn, NodeId)>) -> Applied {
        let (columns, nodes): (Vec<_>, Vec<_>) = outputs.unzip();
        let program = self.graph.program(&nodes);
        Applied { program, columns }
    }

    fn predict(mut self, options: &Options) -> Result<Applied> {
        let (model, threshold) = (self.model, options.number(&THRESHOLD));
        if threshold.is_some() && !matches!(model.head, Head::Classifier { positive: Some(_), has_scores: false, .. }) {
            refuse!("threshold is for classifiers of two classes that give probabilities");
        }
        let outputs = self.bind(model.outputs().0)?;
        let (prediction, mut others): (NodeId, Vec<(String, NodeId)>) = match &model.head {
            Head::Classifier { labels, texts, positive, has_scores } => {
                let kind = if *has_scores { "score" } else { "probability" };
                let names = numbered(texts.iter().map(|text| format!("{kind}_{}", as_suffix(text))));
                let each = names.into_iter().zip(outputs.iter().copied());
                let mut others = Vec::from_iter(each.filter(|_| !has_scores || positive.is_none()));
                others.extend(positive.map(|class| (kind.to_owned(), outputs[class])));
                let class = match positive.zip(threshold) {
                    Some((class, threshold)) => at_least(&mut self.graph, outputs[class], threshold, class as i32),
                    None => outputs[texts.len()],
                };
                let label_type = labels.0.data_type().clone();
                (self.graph.add(Op::Pick(labels.clone()), &[class], label_type), others)
            }
            Head::Clusterer => (outputs[0], vec![("distance".into(), outputs[1])]),
            Head::Mixture => {
                let each = outputs[2..]
                    .iter()
                    .enumerate()
                    .map(|(component, &node)| (format!("probability_{component}"), node));
                (outputs[0], each.chain([("score".into(), outputs[1])]).collect())
            }
            Head::Density => (outputs[0], outputs[1..].iter().map(|&node| ("mahalanobis".into(), node)).collect()),
            Head::Membership => (outputs[0], vec![("probability".into(), outputs[1])]),
            Head::Detector => (outputs[0], vec![("score".into(), outputs[1])]),
            Head::Parametric { parameters, .. } => {
                let names = numbered(parameters.iter().map(|name| format!("parameter_{}", as_suffix(name))));
                (outputs[0], names.into_iter().zip(outputs[1..].iter().copied()).collect())
            }
            _ => (outputs[0], Vec::new()),
        };
        others.extend(distribution_columns(&mut self.graph, &model.head, &outputs[1..], options)?);
        if options.flag(&SHAP) {
            others.extend(model.shap_columns(&mut self.graph, outputs[0])?);
        }
        let output = options.text(&OUTPUT);
        let prefix = output.as_ref().map_or(String::new(), |output| format!("{output}_"));
        let others = others.into_iter().map(|(name, node)| (format!("{prefix}{name}"), node));
        let first = (output.unwrap_or("prediction".into()), prediction);
        self.append([first].into_iter().chain(others).collect(), "give the new ones another name with output => '...'")
    }
}

/// The quantiles and the chances of survival that `options` ask for.
fn distribution_columns(
    graph: &mut Graph,
    head: &Head,
    parameters: &[NodeId],
    options: &Options,
) -> Result<Vec<(String, NodeId)>> {
    let (levels, times) = (options.numbers(&QUANTILES), options.numbers(&TIMES));
    let family = match head {
        _ if !times.is_empty() && !matches!(head.task(), Task::Survival) => refuse!("times is for weibull_boosting"),
        Head::Parametric { family: Some(family), .. } => *family,
        _ if levels.is_empty() => return Ok(Vec::new()),
        _ => refuse!("quantiles is for natural_boosting and weibull_boosting"),
    };
    if levels.iter().any(|&level| level == 0.0 || level == 1.0) {
        refuse!("the levels of quantiles must be strictly between 0 and 1");
    } else if levels.len() + times.len() > MOST_LEVELS {
        refuse!("there are {} quantiles and times, and the limit is {MOST_LEVELS}", levels.len() + times.len());
    }
    let terms = Terms::on(graph);
    let (parameters, name) =
        (terms.all(parameters), |kind: &str, at: f64| format!("{kind}_{}", as_suffix(&at.to_string())));
    let quantiles = levels.iter().map(|&level| (name("quantile", level), family.quantile(&parameters, level).node));
    let chances = times.iter().map(|&time| (name("survival", time), survival(&parameters, time).node));
    let (names, nodes): (Vec<_>, Vec<_>) = quantiles.chain(chances).unzip();
    Ok(numbered(names).into_iter().zip(nodes).collect())
}

/// Class `positive` where its probability reaches the threshold, and the other of two elsewhere.
fn at_least(graph: &mut Graph, probability: NodeId, threshold: f64, positive: i32) -> NodeId {
    let threshold = graph.literal(Arc::new(Float64Array::from(vec![threshold])));
    let reached = graph.compare(Comparison::GreaterOrEqual, probability, threshold);
    let [yes, no] = [positive, 1 - positive].map(|class| graph.literal(Arc::new(Int32Array::from(vec![class]))));
    graph.choose(reached, yes, no)
}

impl Model {
    pub fn apply(&self, how: &Application, fields: &Fields) -> Result<Applied> {
        let mut binding = Binding::new(self, fields);
        match (how, &self.head) {
            (Application::Predict(_), Head::Transformer { .. }) => {
                refuse!("the model is a transformer ({}); use TRANSFORM", self.algorithm)
            }
            (_, Head::Search { .. }) => refuse!("the model is of {}; use NEIGHBORS", self.algorithm),
            (_, Head::Transformer { names, dropped }) => binding.transform(names, dropped),
            (Application::Predict(options), _) => binding.predict(options),
            (Application::Call(task), _) => {
                let names = Vec::from_iter(task.added_columns().into_iter().map(|(name, _)| name.to_owned()));
                let outputs = binding.bind(&self.program.outputs[..names.len()])?;
                binding.append(names.into_iter().zip(outputs).collect(), "rename it first")
            }
            _ => refuse!("the model is not a transformer ({}); use PREDICT", self.algorithm),
        }
    }
}
