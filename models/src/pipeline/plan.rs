//! Plans a pipeline, and decides which columns are features of which step.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use warpframe_kernels::program::{Graph, NodeId, Op};

use super::{Pipeline, Stage, Step};
use crate::columns::{Kind, is_key, list_item, real_for};
use crate::features::{Source, shared_real};
use crate::names::Name;
use crate::options::{COLUMNS, EXCLUDE};
use crate::registry::{Call, Task};
use crate::{Result, refuse};

#[derive(Clone, Debug)]
pub struct Column {
    /// The table name that qualifies it, if any.
    pub relation: Option<Arc<str>>,
    pub name: String,
    pub node: NodeId,
    /// Left out by FEATURES or EXCLUDE.
    pub excluded: bool,
}

#[derive(Clone, Debug, Default)]
pub enum Selection {
    #[default]
    All,
    Features(Vec<Name>),
    Exclude(Vec<Name>),
}

impl Selection {
    pub fn names(&self) -> &[Name] {
        match self {
            Selection::All => &[],
            Selection::Features(names) | Selection::Exclude(names) => names,
        }
    }
}

/// What a TRAIN statement says about its columns.
#[derive(Clone, Debug, Default)]
pub struct Roles {
    pub target: Option<Name>,
    pub weight: Option<Name>,
    pub selection: Selection,
    /// More columns that the step must leave alone.
    pub reserved: Vec<Name>,
}

pub struct PipelineBuilder {
    pub graph: Graph,
    /// The columns after the steps so far.
    pub columns: Vec<Column>,
    inputs: Vec<Column>,
    source: Vec<NodeId>,
    stages: Vec<Stage>,
    warnings: Vec<String>,
}

impl PipelineBuilder {
    /// Starts from the rows that the model will take.
    pub fn new(inputs: impl Iterator<Item = (Option<Arc<str>>, String, DataType)>) -> Self {
        let mut graph = Graph::default();
        let column = |(position, (relation, name, data_type))| Column {
            relation,
            name,
            node: graph.input(position, data_type),
            excluded: false,
        };
        let columns: Vec<Column> = inputs.enumerate().map(column).collect();
        let mut builder = PipelineBuilder {
            graph,
            inputs: columns.clone(),
            columns,
            source: Vec::new(),
            stages: Vec::new(),
            warnings: Vec::new(),
        };
        builder.read_source();
        builder
    }

    /// Says that training is handed the present columns. Earlier steps are only replayed later.
    pub fn read_source(&mut self) {
        self.source = self.columns.iter().map(|column| column.node).collect();
    }

    pub fn filter(&mut self, condition: NodeId) {
        self.drop_rows(Stage::Filter(condition));
    }

    pub fn limit(&mut self, rows: Range<usize>) {
        self.drop_rows(Stage::Limit(rows));
    }

    fn drop_rows(&mut self, stage: Stage) {
        if let Some(Stage::Fit(step)) = self.stages.last() {
            self.warnings.push(format!(
                "{} was fitted before a filter, so it saw the rows that the filter drops; filter \
                 first to avoid that",
                step.call.algorithm.name()
            ));
        }
        self.stages.push(stage);
    }

    fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().map(|column| column.name.as_str())
    }

    fn find(&self, names: &[Name]) -> Result<Vec<usize>> {
        names.iter().map(|name| name.find("column", self.names())).collect()
    }

    fn matches<'a>(&self, names: impl IntoIterator<Item = &'a Name>) -> HashSet<usize> {
        names.into_iter().flat_map(|name| name.matches(self.names())).collect()
    }

    /// Applies FEATURES or EXCLUDE to the present columns.
    pub fn select(&mut self, selection: &Selection) -> Result<()> {
        let named: HashSet<usize> = self.find(selection.names())?.into_iter().collect();
        let only_named = matches!(selection, Selection::Features(_));
        for (position, column) in self.columns.iter_mut().enumerate() {
            column.excluded = named.contains(&position) != only_named;
        }
        Ok(())
    }

    fn kind(&self, position: usize) -> Kind {
        Kind::of(self.graph.data_type(self.columns[position].node))
    }

    /// The positions of the columns that `call` learns from, and of the keys that it leaves out.
    fn choose(&self, call: &Call, roles: &Roles) -> Result<(Vec<usize>, Vec<usize>)> {
        let task = call.algorithm.task;
        let excluded = self.find(&call.options.columns(&EXCLUDE).unwrap_or_default())?;
        if let Some(names) = call.options.columns(&COLUMNS) {
            let (mut named, mut seen) = (self.find(&names)?, HashSet::new());
            named.retain(|position| !excluded.contains(position) && seen.insert(*position));
            return Ok((named, Vec::new()));
        }
        let taken = self.matches(roles.target.iter().chain(&roles.weight).chain(&roles.reserved));
        let mut wanted = self.matches(&call.named_columns());
        if let Selection::Features(names) = &roles.selection {
            wanted.extend(self.matches(names));
        }
        let eligible = (0..self.columns.len()).filter(|&position| {
            let numeric = matches!(self.kind(position), Kind::Number | Kind::Vector);
            !(self.columns[position].excluded || taken.contains(&position) || excluded.contains(&position))
                && (numeric || !task.is_transformer())
        });
        Ok(eligible.partition(|position| wanted.contains(position) || !is_key(&self.columns[*position].name)))
    }

    fn sources(&self, call: &Call, positions: &[usize]) -> Result<Vec<Source>> {
        let (algorithm, categorical) = (call.algorithm, self.find(&call.named_columns())?);
        if positions.is_empty() {
            refuse!(
                "{} has no {} to learn from; keys (id, *_id, *Id), the target and the weight are left out",
                algorithm.name(),
                if algorithm.task.is_transformer() { "numeric column" } else { "column" }
            );
        }
        let source = |&position: &usize| {
            let (Column { name, node, .. }, kind) = (&self.columns[position], self.kind(position));
            let categorical = kind == Kind::Text || categorical.contains(&position);
            if kind == Kind::Other || (categorical && (kind == Kind::Vector || algorithm.task.is_transformer())) {
                refuse!(
                    "{} cannot use column \"{name}\" of type {}; cast it or leave it out",
                    algorithm.name(),
                    self.graph.data_type(*node)
                );
            }
            Ok(Source { name: name.clone(), node: *node, categorical })
        };
        positions.iter().map(source).collect()
    }

    /// Stands for a fitted column, and depends on what that will depend on.
    fn placeholder(&mut self, inputs: &[NodeId], data_type: DataType) -> NodeId {
        self.graph.add(Op::Call("(fitted)".into()), inputs, data_type)
    }

    fn add_columns(&mut self, algorithm: &str, names: Vec<String>, nodes: &[NodeId]) -> Result<()> {
        let existing: HashSet<&str> = self.names().collect();
        if let Some(name) = names.iter().find(|name| existing.contains(name.as_str())) {
            refuse!("the relation already has a column \"{name}\", which {algorithm} adds; rename it first");
        }
        self.columns.extend(names.into_iter().zip(nodes).map(|(name, &node)| Column {
            relation: None,
            name,
            node,
            excluded: false,
        }));
        Ok(())
    }

    /// Plans a step on the columns at `positions`, and gives the columns their new shape.
    fn step(&mut self, call: Call, positions: &[usize]) -> Result<Step> {
        let sources = self.sources(&call, positions)?;
        let nodes: Vec<NodeId> = sources.iter().map(|source| source.node).collect();
        let mut outputs = Vec::new();
        match call.algorithm.task {
            Task::Columnwise => {
                for (&position, &node) in positions.iter().zip(&nodes) {
                    outputs.push(self.placeholder(&[node], in_floats(self.graph.data_type(node))));
                    self.columns[position].node = outputs[outputs.len() - 1];
                }
            }
            Task::Projection(output_names) => {
                let widths = nodes.iter().map(|&node| known_width(self.graph.data_type(node)));
                let names = output_names(&call.options, widths.sum())?;
                let real = shared_real(&self.graph, &sources);
                let together = self.placeholder(&nodes, real.clone());
                outputs.extend(names.iter().map(|_| self.placeholder(&[together], real.clone())));
                let (replaced, mut position): (HashSet<usize>, _) = (positions.iter().copied().collect(), 0..);
                self.columns.retain(|_| !position.next().is_some_and(|p| replaced.contains(&p)));
                self.add_columns(call.algorithm.name(), names, &outputs)?;
            }
            Task::Clusterer | Task::Detector | Task::Regressor | Task::Classifier => {}
        }
        Ok(Step { call, sources, outputs })
    }

    /// Adds a transformer or a clusterer whose results later steps can use.
    pub fn call(&mut self, call: Call, roles: &Roles) -> Result<()> {
        let (positions, _) = self.choose(&call, roles)?;
        let mut step = self.step(call, &positions)?;
        if !step.call.algorithm.task.is_transformer() {
            let nodes: Vec<NodeId> = step.sources.iter().map(|source| source.node).collect();
            step.outputs.push(self.placeholder(&nodes, DataType::Int32));
            self.add_columns(step.call.algorithm.name(), vec!["prediction".into()], &step.outputs)?;
        }
        self.stages.push(Stage::Fit(step));
        Ok(())
    }

    fn role(&self, role: &str, name: &Option<Name>, kinds: &[Kind]) -> Result<Option<Source>> {
        let Some(name) = name else { return Ok(None) };
        let position = name.find(&format!("{role} column"), self.names())?;
        let Column { name, node, .. } = &self.columns[position];
        if !kinds.contains(&self.kind(position)) {
            refuse!("column \"{name}\" of type {} cannot be the {role} here", self.graph.data_type(*node));
        }
        Ok(Some(Source { name: name.clone(), node: *node, categorical: false }))
    }

    fn refuse_leaks(&self, features: &[Source], target: &Source) -> Result<()> {
        let raw = self.inputs.iter().filter(|input| input.name == target.name);
        let answers: Vec<NodeId> = raw.map(|input| input.node).chain([target.node]).collect();
        let reads_target =
            |nodes: &[NodeId]| self.graph.reachable(nodes, |_| false).iter().any(|node| answers.contains(node));
        if reads_target(&features.iter().map(|feature| feature.node).collect::<Vec<_>>())
            && let Some(feature) = features.iter().find(|feature| reads_target(&[feature.node]))
        {
            refuse!(
                "the feature \"{}\" is computed from the target \"{}\", which is unknown at prediction",
                feature.name,
                target.name
            );
        }
        Ok(())
    }

    /// Adds the algorithm that is being trained.
    pub fn finish(mut self, call: Call, roles: &Roles) -> Result<Pipeline> {
        let (name, task) = (call.algorithm.name(), call.algorithm.task);
        let target_kinds: &[Kind] = match (task, &roles.target) {
            (Task::Regressor, Some(_)) => &[Kind::Number, Kind::Boolean, Kind::Time],
            (Task::Classifier, Some(_)) => &[Kind::Number, Kind::Boolean, Kind::Text],
            (Task::Regressor | Task::Classifier, None) => refuse!("{name} needs a TARGET column"),
            (_, Some(target)) => refuse!("{name} takes no TARGET; to leave {target} out, use EXCLUDE"),
            (_, None) => &[],
        };
        let target = self.role("target", &roles.target, target_kinds)?;
        let weight = self.role("weight", &roles.weight, &[Kind::Number, Kind::Boolean])?;
        if let (Selection::Features(names), Some(target)) = (&roles.selection, &target)
            && self.matches(names).iter().any(|&position| self.columns[position].node == target.node)
        {
            refuse!("the target \"{}\" cannot also be a feature", target.name);
        }

        let (positions, keys) = self.choose(&call, roles)?;
        if !keys.is_empty() {
            let keys: Vec<&str> = keys.iter().map(|&position| &*self.columns[position].name).collect();
            self.warnings.push(format!("left out as keys: {}; name one in FEATURES to use it", keys.join(", ")));
        }
        let last = self.step(call, &positions)?;
        if let Some(target) = &target {
            self.refuse_leaks(&last.sources, target)?;
        }

        let (mut made, mut dropped) = (Vec::new(), Vec::new());
        if task.is_transformer() {
            let is_input = |column: &Column| matches!(self.graph[column.node].op, Op::Input(at) if self.inputs[at].name == column.name);
            let new = self.columns.iter().filter(|column| !is_input(column));
            made.extend(new.map(|column| (column.name.clone(), column.node)));
            let left: HashSet<&str> = self.names().collect();
            let names = self.inputs.iter().map(|input| input.name.clone());
            dropped.extend(names.filter(|name| !left.contains(name.as_str())));
        }
        let mut pipeline = Pipeline {
            graph: self.graph,
            inputs: self.inputs.into_iter().map(|input| input.name).collect(),
            reads: Vec::new(),
            stages: self.stages,
            last,
            target,
            weight,
            made,
            dropped,
            warnings: self.warnings,
        };
        let source: HashSet<NodeId> = self.source.iter().copied().collect();
        let used = pipeline.graph.reachable(&pipeline.roots(), |node| source.contains(&node));
        let is_used = |read: &(usize, NodeId)| used.binary_search(&read.1).is_ok();
        pipeline.reads = self.source.into_iter().enumerate().filter(is_used).collect();
        Ok(pipeline)
    }
}

/// The type that a column-wise transformer gives a column.
fn in_floats(data_type: &DataType) -> DataType {
    let real = real_for([data_type].into_iter());
    let item = |item: &Field| Arc::new(Field::new(item.name(), real.clone(), true));
    match data_type {
        DataType::List(old) => DataType::List(item(old)),
        DataType::LargeList(old) => DataType::LargeList(item(old)),
        DataType::FixedSizeList(old, width) => DataType::FixedSizeList(item(old), *width),
        _ => real,
    }
}

fn known_width(data_type: &DataType) -> Option<usize> {
    match data_type {
        DataType::FixedSizeList(_, width) => Some(*width as usize),
        _ => list_item(data_type).is_none().then_some(1),
    }
}
