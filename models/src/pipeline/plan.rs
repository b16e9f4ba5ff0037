//! Plans a pipeline.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::DataType;
use warpframe_kernels::program::{Graph, NodeId, Op};

use super::validation::{GROUPS, TIME, Validation};
use super::{Pipeline, Roles, Selection, Stage, Step};
use crate::algorithms::neighbours::EMBEDDING;
use crate::algorithms::preprocessing::{ADD_INDICATOR, TARGET, TARGET_TYPE};
use crate::columns::{Kind, list_item};
use crate::features::{Source, shared_real};
use crate::metrics::Scoring;
use crate::names::Name;
use crate::registry::{Call, Columnwise, OutputNames, Task};
use crate::{Result, refuse};

const FITTED: &str = "(fitted)";
const SINGLE_VALUES: &[Kind] = &[Kind::Number, Kind::Boolean, Kind::Time, Kind::Text];

#[derive(Clone, Debug)]
pub struct Column {
    /// The table name that qualifies it, if any.
    pub relation: Option<Arc<str>>,
    pub name: String,
    pub node: NodeId,
    /// Left out by FEATURES or EXCLUDE.
    pub excluded: bool,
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

    /// Stands for a fitted column, and depends on what that will depend on.
    fn placeholder(&mut self, inputs: &[NodeId], data_type: DataType) -> NodeId {
        self.graph.add(Op::Call(FITTED.into()), inputs, data_type)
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

    fn replace_each(&mut self, step: &mut Step, how: Columnwise, positions: &[usize]) -> Result<()> {
        let (name, choices) = (step.call.algorithm.name(), step.call.options.extremes()?);
        let nodes = Vec::from_iter(step.sources.iter().map(|source| source.node));
        let together = how.is_joint.then(|| self.placeholder(&nodes, DataType::Null));
        for (&position, &node) in positions.iter().zip(&nodes) {
            let mut types = choices
                .iter()
                .map(|options| (how.gives)(options, self.graph.data_type(node)))
                .collect::<Result<Vec<_>>>()?;
            types.dedup();
            let [data_type] = &types[..] else {
                refuse!("{name} cannot search among options that give its columns different types")
            };
            self.columns[position].node = self.placeholder(&[together.unwrap_or(node)], data_type.clone());
            step.outputs.push(self.columns[position].node);
        }
        if choices.iter().any(|options| options.flag(&ADD_INDICATOR)) {
            let indicators = Vec::from_iter(nodes.iter().map(|&node| self.placeholder(&[node], DataType::Boolean)));
            self.add_columns(
                name,
                step.sources.iter().map(|source| format!("{}_missing", source.name)).collect(),
                &indicators,
            )?;
            step.outputs.extend(indicators);
        }
        Ok(())
    }

    fn replace_all(&mut self, step: &mut Step, names_of: OutputNames, positions: &[usize]) -> Result<()> {
        let features = step.sources.iter().map(|source| feature_names(&source.name, self.graph.data_type(source.node)));
        let (features, mut seen) = (features.collect::<Option<Vec<_>>>().map(|names| names.concat()), HashSet::new());
        for options in step.call.options.extremes()? {
            step.names
                .extend(names_of(&options, features.as_deref())?.into_iter().filter(|name| seen.insert(name.clone())));
        }
        let real = shared_real(&self.graph, &step.sources);
        let together = self.placeholder(&Vec::from_iter(step.sources.iter().map(|source| source.node)), real.clone());
        step.outputs.extend(step.names.iter().map(|_| self.placeholder(&[together], real.clone())));
        let (replaced, mut position): (HashSet<usize>, _) = (positions.iter().copied().collect(), 0..);
        self.columns.retain(|_| !position.next().is_some_and(|p| replaced.contains(&p)));
        self.add_columns(step.call.algorithm.name(), step.names.clone(), &step.outputs)
    }

    /// A supervised transformer's target, which is categorical if it has classes.
    fn own_target(&self, call: &Call, roles: &Roles) -> Result<Option<(Name, Source)>> {
        if !matches!(call.algorithm.task, Task::Columnwise(how) if how.is_supervised) {
            return Ok(None);
        }
        let given = call.options.text(&TARGET).map(Name::bare).or(roles.target.clone()).map(|name| (name, false));
        let Some((name, has_classes)) = given.or(roles.outer_target.clone()) else {
            refuse!("{} needs target => 'column', or a TRAIN with a TARGET around it", call.algorithm.name());
        };
        let Some(mut target) = self.role("target", Some(&name), SINGLE_VALUES)? else { return Ok(None) };
        let kind = Kind::of(self.graph.data_type(target.node));
        target.categorical = match call.options.text(&TARGET_TYPE).as_deref() {
            None => refuse!(
                "{}'s option target_type says what the data means, and cannot be searched",
                call.algorithm.name()
            ),
            Some("continuous") if kind == Kind::Text => {
                refuse!("the target {name} is a string, and so not 'continuous'")
            }
            Some("continuous") => false,
            Some("auto") => has_classes || matches!(kind, Kind::Text | Kind::Boolean),
            Some(_) => true,
        };
        Ok(Some((name, target)))
    }

    /// See [`crate::registry::Training::given`]. A formula's are in the types that it was planned for.
    fn given(&mut self, call: &Call, features: &[usize]) -> Result<Vec<Source>> {
        if let Task::Search = call.algorithm.task {
            let features: HashSet<&usize> = features.iter().collect();
            let others = self.columns.iter().enumerate().filter(|(at, _)| !features.contains(at));
            return Ok(others
                .map(|(_, own)| Source { name: own.name.clone(), node: own.node, categorical: false })
                .collect());
        } else if let Task::Measure { .. } = call.algorithm.task {
            let (role, kinds) = match call.options.is_given(&EMBEDDING) {
                true => ("embedding", &[Kind::Number, Kind::Vector][..]),
                false => ("labels", SINGLE_VALUES),
            };
            return call
                .judged_columns()?
                .iter()
                .filter_map(|name| self.role(role, Some(name), kinds).transpose())
                .collect();
        }
        let Some(formula) = &call.formula else {
            return Ok(Vec::from_iter(self.role("event", call.event().as_ref(), &[Kind::Number, Kind::Boolean])?));
        };
        let first = formula.outputs.len() - call.formula_columns.len();
        let source = |(name, output): (&Name, usize)| {
            let Column { name, node, .. } = self.columns[name.find("column", self.names())?].clone();
            Ok(Source { name, node: self.graph.cast(node, formula.output_type(output).clone()), categorical: false })
        };
        call.formula_columns.iter().zip(first..).map(source).collect()
    }

    /// Plans a step, and gives the columns their new shape. Also returns the names of the keys that it leaves out.
    fn step(&mut self, call: Call, roles: &Roles) -> Result<(Step, Vec<String>)> {
        let (name, target) = self.own_target(&call, roles)?.unzip();
        let (positions, keys) = self.choose(&call, roles, name.as_ref())?;
        let keys = keys.into_iter().map(|position| self.columns[position].name.clone()).collect();
        let mut step = Step {
            sources: self.sources(&call, &positions)?,
            given: self.given(&call, &positions)?,
            call,
            target,
            outputs: Vec::new(),
            names: Vec::new(),
        };
        if let Some(target) = &step.target {
            self.refuse_leaks(&step.sources, target)?;
        }
        match step.call.algorithm.task {
            Task::Columnwise(how) => self.replace_each(&mut step, how, &positions)?,
            Task::Projection(names_of) => self.replace_all(&mut step, names_of, &positions)?,
            _ => {}
        }
        Ok((step, keys))
    }

    /// Adds a transformer or a clusterer whose results later steps can use.
    pub fn call(&mut self, call: Call, roles: &Roles) -> Result<()> {
        call.algorithm.require_storable()?;
        let (mut step, _) = self.step(call, roles)?;
        if !step.call.algorithm.task.is_transformer() {
            let nodes: Vec<NodeId> = step.sources.iter().map(|source| source.node).collect();
            let (names, types): (Vec<_>, Vec<_>) = step.call.algorithm.task.added_columns().into_iter().unzip();
            step.outputs.extend(types.into_iter().map(|data_type| self.placeholder(&nodes, data_type)));
            self.add_columns(step.call.algorithm.name(), names.into_iter().map(String::from).collect(), &step.outputs)?;
        }
        self.stages.push(Stage::Fit(step));
        Ok(())
    }

    fn needs_a_fit(&self, source: &Source) -> bool {
        let is_placeholder = |node: &NodeId| matches!(&self.graph[*node].op, Op::Call(name) if &**name == FITTED);
        self.graph.reachable(&[source.node], |_| false).iter().any(is_placeholder)
    }

    fn validation(&self, call: &Call, roles: &Roles, target: Option<&Source>) -> Result<Option<Validation>> {
        let Some(options) = roles.validation.clone() else { return Ok(None) };
        Validation::check(&options)?;
        let column =
            |option, role: &str, kinds| match self.role(role, options.text(option).map(Name::bare).as_ref(), kinds)? {
                Some(source) if self.needs_a_fit(&source) => {
                    refuse!("the {role} \"{}\" cannot come from a step that is fitted in each fold", source.name)
                }
                found => Ok(found),
            };
        Ok(Some(Validation {
            groups: column(&GROUPS, "groups", SINGLE_VALUES)?,
            time: column(&TIME, "time", &[Kind::Number, Kind::Time])?,
            strata: target.filter(|target| call.algorithm.task.is_classifier() && !self.needs_a_fit(target)).cloned(),
            scoring: Scoring::new(&options, call.algorithm.name(), call.algorithm.task)?,
            options,
        }))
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
        let target = match (task, &roles.target) {
            (_, Some(target)) if task.is_regressor() => {
                self.role("target", Some(target), &[Kind::Number, Kind::Boolean, Kind::Time])?
            }
            (_, Some(target)) if task.is_classifier() => {
                self.role("target", Some(target), &[Kind::Number, Kind::Boolean, Kind::Text])?
            }
            (_, None) if task.is_supervised() => refuse!("{name} needs a TARGET column"),
            (Task::Columnwise(Columnwise { is_supervised: true, .. }), _) | (_, None) => None,
            (_, Some(target)) => refuse!("{name} takes no TARGET; to leave {target} out, use EXCLUDE"),
        };
        let weight = self.role("weight", roles.weight.as_ref(), &[Kind::Number, Kind::Boolean])?;
        let validation = self.validation(&call, roles, target.as_ref())?;
        if let (Selection::Features(names), Some(target)) = (&roles.selection, &target)
            && self.matches(names).iter().any(|&position| self.columns[position].node == target.node)
        {
            refuse!("the target \"{}\" cannot also be a feature", target.name);
        }

        let (last, keys) = self.step(call, roles)?;
        if !keys.is_empty() {
            self.warnings.push(format!("left out as keys: {}; name one in FEATURES to use it", keys.join(", ")));
        }

        if let Some(target) = &target {
            self.refuse_leaks(&last.sources, target)?;
        }
        match (task, &target) {
            (Task::Survival, _) => last.given.iter().try_for_each(|event| self.refuse_leaks(&last.sources, event))?,
            (_, Some(target)) => self.refuse_leaks(&last.given, target)?,
            _ => {}
        }

        let (mut made, mut dropped) = (Vec::new(), Vec::new());
        if task.is_transformer() {
            let is_input = |column: &Column| matches!(self.graph[column.node].op, Op::Input(at) if self.inputs[at].name == column.name);
            let new = self
                .columns
                .iter()
                .enumerate()
                .filter(|&(at, column)| !is_input(column) && !self.is_split(at))
                .map(|new| new.1);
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
            validation,
            is_call: false,
            made,
            dropped,
            warnings: self.warnings,
        };
        let source: HashSet<NodeId> = self.source.iter().copied().collect();
        let used = pipeline.graph.reachable(&pipeline.roots(), |node| source.contains(&node));
        let is_used = |read: &(usize, NodeId)| used.binary_search(&read.1).is_ok();
        pipeline.reads = self.source.into_iter().enumerate().filter(is_used).collect();
        pipeline.validation.iter().try_for_each(|validation| validation.trials(&pipeline).map(drop))?;
        Ok(pipeline)
    }
}

/// The features that a column will give, if its type tells.
fn feature_names(column: &str, data_type: &DataType) -> Option<Vec<String>> {
    match data_type {
        DataType::FixedSizeList(_, width) => Some((1..=*width).map(|place| format!("{column}[{place}]")).collect()),
        _ => list_item(data_type).is_none().then(|| vec![column.to_owned()]),
    }
}
