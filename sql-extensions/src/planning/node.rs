//! The one kind of logical node that we add to DataFusion's.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, DFSchema, DFSchemaRef, Result, internal_datafusion_err};
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNodeCore};
use datafusion::optimizer::AnalyzerRule;
use warpframe_models::options::Options;
use warpframe_models::pipeline::Pipeline;
use warpframe_models::registry::Call;
use warpframe_models::{Application, Model, Report};

use crate::operators::{CacheInto, TrainInto};

#[derive(Debug)]
pub(super) enum Task {
    /// Marks its input as written with a pipe operator, which TRAIN stores in the model.
    PipeStep,
    /// A transformer or clusterer, fitted on its input and applied to it.
    Fit {
        call: Call,
        pipeline: Arc<Pipeline>,
    },
    Apply {
        model: Arc<Model>,
        how: Application,
    },
    /// NEIGHBORS, or PAIRWISE_DISTANCES if it takes all.
    Pair {
        model: Arc<Model>,
        takes_all: bool,
        options: Options,
    },
    Evaluate {
        model: Arc<Model>,
        report: Report,
        options: Options,
    },
    Train {
        pipeline: Arc<Pipeline>,
        into: TrainInto,
    },
    Cache(CacheInto),
}

/// How a node's columns follow from those of its input, which the optimizer may prune.
#[derive(Debug)]
pub(super) enum Shape {
    /// The input's columns in order, some changed, and then some more.
    Reshaped {
        /// A column's new field, or `None` if it is dropped.
        changed: HashMap<Column, Option<FieldRef>>,
        added: Vec<FieldRef>,
    },
    Fixed(SchemaRef),
}

#[derive(Debug)]
pub(super) struct Work {
    pub task: Task,
    pub shape: Shape,
    /// The input's columns that the task itself needs, in the order that it needs them.
    pub reads: Vec<Column>,
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub work: Arc<Work>,
    pub input: LogicalPlan,
    schema: DFSchemaRef,
}

/// Where each of `columns` is in `schema`.
pub(super) fn positions<'a>(schema: &DFSchema, columns: impl IntoIterator<Item = &'a Column>) -> Result<Vec<usize>> {
    let all: HashMap<_, usize> = schema.iter().map(|(table, field)| (table, field.name())).zip(0..).collect();
    let position = |column: &Column| {
        let found = all.get(&(column.relation.as_ref(), &column.name)).copied();
        found.ok_or_else(|| internal_datafusion_err!("column {column} was optimized away"))
    };
    columns.into_iter().map(position).collect()
}

impl Node {
    pub fn plan(work: Work, input: LogicalPlan) -> Result<LogicalPlan> {
        let node = Arc::new(Node::new(Arc::new(work), input)?);
        Ok(LogicalPlan::Extension(Extension { node }))
    }

    pub fn pipe_step(step: LogicalPlan) -> Result<LogicalPlan> {
        let shape = Shape::Reshaped { changed: HashMap::new(), added: Vec::new() };
        let (task, reads) = (Task::PipeStep, Vec::new());
        Node::plan(Work { task, shape, reads }, step)
    }

    fn new(work: Arc<Work>, input: LogicalPlan) -> Result<Node> {
        let schema = match &work.shape {
            Shape::Fixed(schema) => Arc::new(DFSchema::try_from(schema.clone())?),
            Shape::Reshaped { changed, added } if changed.is_empty() && added.is_empty() => input.schema().clone(),
            Shape::Reshaped { changed, added } => {
                let kept = input.schema().iter().filter_map(|(table, field)| {
                    let new = (!changed.is_empty()).then(|| changed.get(&Column::from((table, field)))).flatten();
                    Some((table.cloned(), new.map_or(Some(field.clone()), Clone::clone)?))
                });
                let fields = kept.chain(added.iter().map(|field| (None, field.clone()))).collect();
                Arc::new(DFSchema::new_with_metadata(fields, input.schema().metadata().clone())?)
            }
        };
        Ok(Node { work, input, schema })
    }

    pub fn of(plan: &LogicalPlan) -> Option<&Node> {
        match plan {
            LogicalPlan::Extension(extension) => extension.node.as_any().downcast_ref(),
            _ => None,
        }
    }

    /// For each of the node's columns, the input's column that it passes through, if any.
    pub fn passed_through(&self) -> Vec<Option<usize>> {
        let mut sources = Vec::new();
        if let Shape::Reshaped { changed, .. } = &self.work.shape {
            for (position, column) in self.input.schema().iter().enumerate() {
                match (!changed.is_empty()).then(|| changed.get(&Column::from(column))).flatten() {
                    None => sources.push(Some(position)),
                    Some(Some(_)) => sources.push(None),
                    Some(None) => {}
                }
            }
        }
        sources.resize(self.schema.fields().len(), None);
        sources
    }
}

impl UserDefinedLogicalNodeCore for Node {
    fn name(&self) -> &str {
        match self.work.task {
            Task::PipeStep => "PipeStep",
            Task::Fit { .. } => "Fit",
            Task::Apply { how: Application::Predict(_), .. } => "Predict",
            Task::Apply { .. } => "Transform",
            Task::Pair { .. } => "Neighbors",
            Task::Evaluate { .. } => "Evaluate",
            Task::Train { .. } => "Train",
            Task::Cache(_) => "Cache",
        }
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())?;
        match &self.work.task {
            Task::Fit { pipeline, .. } | Task::Train { pipeline, .. } => write!(f, ": {pipeline}"),
            Task::Apply { model, .. } | Task::Pair { model, .. } | Task::Evaluate { model, .. } => {
                write!(f, ": {}", model.algorithm())
            }
            Task::Cache(into) => write!(f, ": {}", into.slot.name),
            Task::PipeStep => Ok(()),
        }
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Node> {
        let input = inputs.swap_remove(0);
        if matches!(self.work.shape, Shape::Fixed(_)) || input.schema() == self.input.schema() {
            let (work, schema) = (self.work.clone(), self.schema.clone());
            return Ok(Node { work, input, schema });
        }
        Node::new(self.work.clone(), input)
    }

    /// A stored model treats each row alone, so rows may be dropped before it as well as after.
    fn prevent_predicate_push_down_columns(&self) -> HashSet<String> {
        let row_wise = matches!(self.work.task, Task::Apply { .. } | Task::Pair { .. } | Task::PipeStep);
        let fields = self.schema.fields().iter().zip(self.passed_through());
        fields.filter(|(_, source)| !row_wise || source.is_none()).map(|(field, _)| field.name().clone()).collect()
    }

    fn supports_limit_pushdown(&self) -> bool {
        matches!(self.work.task, Task::Apply { .. } | Task::PipeStep)
    }

    fn necessary_children_exprs(&self, output_columns: &[usize]) -> Option<Vec<Vec<usize>>> {
        let mut needed = positions(self.input.schema(), &self.work.reads).ok()?;
        let sources = self.passed_through();
        needed.extend(output_columns.iter().filter_map(|&column| sources[column]));
        Some(vec![needed])
    }
}

/// Work is equal only to itself: comparing models would cost more than it could save.
impl PartialEq for Node {
    fn eq(&self, other: &Node) -> bool {
        Arc::ptr_eq(&self.work, &other.work) && self.input == other.input
    }
}

impl Eq for Node {}

impl PartialOrd for Node {
    fn partial_cmp(&self, other: &Node) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl Hash for Node {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.work).hash(state);
        self.input.hash(state);
    }
}

/// Once a statement is planned, the marks would only be in the optimizer's way.
#[derive(Debug)]
pub(crate) struct RemovePipeMarks;

impl AnalyzerRule for RemovePipeMarks {
    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let unmarked = plan.transform_up_with_subqueries(|plan| {
            Ok(match Node::of(&plan) {
                Some(node) if matches!(node.work.task, Task::PipeStep) => Transformed::yes(node.input.clone()),
                _ => Transformed::no(plan),
            })
        })?;
        Ok(unmarked.data)
    }

    fn name(&self) -> &str {
        "remove_pipe_marks"
    }
}
