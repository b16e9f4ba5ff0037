//! Plans the relations that DataFusion does not know: files, pipe steps and our table functions.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Column, Result, TableReference, plan_datafusion_err, plan_err};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::functions_aggregate::average::avg;
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, col};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;
use datafusion::sql::sqlparser::ast::{self, FunctionArg, TableFactor};

use warpframe_models::generators::Generator;
use warpframe_models::options::Options;
use warpframe_models::pipeline::{Roles, VALIDATE_OPTIONS};
use warpframe_models::registry::{self, Call};
use warpframe_models::{Application, Evaluation, Model, OutputColumn, Pairing, Report};

use super::Formula;
use super::arguments::{Arguments, model_name, only_options};
use super::lineage::{first_fitted, fitted_columns};
use super::node::{Node, Shape, Task, Work};
use super::references::{References, call_of, path_of};
use super::{check_distinct_names, pipe_steps, split, training};
use crate::catalog::TableSlot;
use crate::external;
use crate::model_store::ModelStore;
use crate::operators::{CacheInto, Generate, TrainInto, train_schema};
use crate::syntax::{HEADER_FUNCTION, PIPE_STEP, TableFunction, TrainHeader, only_relation, relation_position};

type Context<'a> = &'a mut dyn RelationPlannerContext;

#[derive(Debug)]
pub(super) struct CacheTarget {
    pub slot: TableSlot,
    pub original: Option<Arc<dyn TableProvider>>,
}

/// Lives for one statement.
#[derive(Debug)]
pub(super) struct Relations {
    store: Arc<ModelStore>,
    references: References,
    pub train: Option<TrainHeader>,
    pub cache: Option<CacheTarget>,
}

impl RelationPlanner for Relations {
    fn plan_relation(&self, relation: TableFactor, context: Context) -> Result<RelationPlanning> {
        let is_ours = |function: &str| {
            [HEADER_FUNCTION, PIPE_STEP].contains(&function)
                || TableFunction::named(function).is_some()
                || relation_position(function).is_some()
        };
        let function = call_of(&relation).map(|call| call.0).filter(|function| is_ours(function));
        let file = match &relation {
            TableFactor::Table { name, args: None, .. } => {
                path_of(name).and_then(|path| self.references.paths.get_key_value(path))
            }
            _ => None,
        };
        let (plan, alias) = match (relation, function, file) {
            (TableFactor::Table { alias, args: Some(call), .. }, Some(function), _) => {
                match self.references.csv.get(&call.args) {
                    Some(table) if function == "read_csv" => (scan(&function, table.clone())?, alias),
                    _ => (self.function(&function, call.args, context)?, alias),
                }
            }
            (TableFactor::Table { alias, .. }, _, Some((path, table))) => (scan(path, table.clone())?, alias),
            (other, ..) => return Ok(RelationPlanning::Original(Box::new(other))),
        };
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, alias))))
    }
}

fn scan(name: &str, table: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
    LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(table), None)?.build()
}

fn columns_at(plan: &LogicalPlan, positions: impl IntoIterator<Item = usize>) -> Vec<Column> {
    positions.into_iter().map(|at| Column::from(plan.schema().qualified_field(at))).collect()
}

fn field(name: &str, data_type: &DataType) -> FieldRef {
    Arc::new(Field::new(name, data_type.clone(), true))
}

/// Plans a relation argument, with the column types that it will have when it runs.
fn input(query: Box<ast::Query>, context: Context) -> Result<LogicalPlan> {
    let plan = context.plan(only_relation(*query))?;
    // Until it is coerced, a union claims the types of its first input.
    match plan.exists(|plan| Ok(matches!(plan, LogicalPlan::Union(_))))? {
        true => TypeCoercion::new().analyze(plan, context.context_provider().options()),
        false => Ok(plan),
    }
}

impl Relations {
    pub fn new(store: Arc<ModelStore>, references: References) -> Relations {
        Relations { store, references, train: None, cache: None }
    }

    fn model(&self, argument: &ast::Expr) -> Result<Arc<Model>> {
        let name = model_name(argument)?;
        self.references.models.get(&name).cloned().ok_or_else(|| plan_datafusion_err!("there is no model {name}"))
    }

    fn function(&self, function: &str, args: Vec<FunctionArg>, context: Context) -> Result<LogicalPlan> {
        let Arguments { mut positional, options } = Arguments::read(function, args, &mut *context)?;
        let relation = match positional.pop_if(|last| matches!(last, ast::Expr::Subquery(_))) {
            Some(ast::Expr::Subquery(query)) => Some(query),
            _ => None,
        };
        if let (Some(generator), [], None) = (Generator::named(function), &positional[..], &relation) {
            return scan(function, Arc::new(Generate(generator.table(options).map_err(external)?)));
        }
        let known = TableFunction::named(function);
        let checked =
            |options| Options::check(function, known.map_or(&[], |known| known.options), options).map_err(external);
        match (function, &positional[..], relation) {
            (PIPE_STEP, [], Some(query)) => pipe_steps::plan(*query, context),
            (HEADER_FUNCTION, [], Some(query)) => self.header(query, context),
            ("model_parameters" | "model_trials", [model], None) => {
                let (_, model) = (checked(options)?, self.model(model)?);
                let rows =
                    if function == "model_trials" { model.trials() } else { model.parameters() }.map_err(external)?;
                scan(function, Arc::new(MemTable::try_new(rows.schema(), vec![vec![rows]])?))
            }
            ("predict", [model], Some(query)) => {
                apply(self.model(model)?, Application::Predict(checked(options)?), input(query, context)?)
            }
            ("transform", [model], Some(query)) => {
                checked(options)?;
                apply(self.model(model)?, Application::Transform, input(query, context)?)
            }
            ("neighbors" | "pairwise_distances", [model], Some(query)) => {
                pair(self.model(model)?, function != "neighbors", checked(options)?, input(query, context)?)
            }
            (_, [model], Some(query)) if let Some(report) = Report::named(function) => {
                evaluate(self.model(model)?, report, checked(options)?, input(query, context)?)
            }
            ("split", [], Some(query)) => split::plan(input(query, context)?, &checked(options)?),
            _ if let Some(known) = known => plan_err!("{function} is written {}", known.usage()),
            (_, [], Some(query)) => self.fit(Call::new(function, options).map_err(external)?, query, context),
            _ => plan_err!("{function} takes a relation and then options, as in {function}(t, name => value)"),
        }
    }

    fn train_clauses(header: &TrainHeader, context: Context) -> Result<(Call, Option<Formula>, Roles)> {
        let algorithm = &header.algorithm.value;
        let mut call =
            Call::new(algorithm, only_options(algorithm, header.options.clone(), &mut *context)?).map_err(external)?;
        call.algorithm.require_storable().map_err(external)?;
        let validation = |written| {
            Options::check("VALIDATE", VALIDATE_OPTIONS, only_options("VALIDATE", written, context)?).map_err(external)
        };
        let formula = Formula::read(&mut call)?;
        Ok((
            call,
            formula,
            Roles { validation: header.validation.clone().map(validation).transpose()?, ..header.roles.clone() },
        ))
    }

    fn header(&self, query: Box<ast::Query>, context: Context) -> Result<LogicalPlan> {
        match (&self.train, &self.cache) {
            (Some(header), _) => {
                let (mut call, formula, roles) = Relations::train_clauses(header, context)?;
                let name = context.normalize_ident(header.model.clone().unwrap_or(header.algorithm.clone()));
                ModelStore::check_name(&name)?;
                let query = input(query, context)?;
                formula.map(|formula| formula.lower(&mut call, query.schema().as_arrow(), context)).transpose()?;
                let (pipeline, source) = training::plan(&query, call, &roles)?;
                let into = TrainInto { store: self.store.clone(), name, statement: header.statement.clone() };
                let work = Work {
                    reads: columns_at(&source, pipeline.columns_read()),
                    shape: Shape::Fixed(train_schema(pipeline.is_validated())),
                    task: Task::Train { pipeline: Arc::new(pipeline), into },
                };
                Node::plan(work, source)
            }
            (_, Some(CacheTarget { slot, original })) => {
                // Caching a table again takes a new snapshot of what it stands in for.
                let source = match original {
                    Some(table) => scan(&slot.name, table.clone())?,
                    None => input(query, context)?,
                };
                check_distinct_names(source.schema())?;
                let work = Work {
                    reads: source.schema().columns(),
                    shape: Shape::Fixed(Arc::new(Schema::empty())),
                    task: Task::Cache(CacheInto {
                        slot: slot.clone(),
                        original: original.clone(),
                        fitted: fitted_columns(&source),
                    }),
                };
                Node::plan(work, source)
            }
            _ => plan_err!("there is no table function {HEADER_FUNCTION}"),
        }
    }

    fn fit(&self, call: Call, query: Box<ast::Query>, context: Context) -> Result<LogicalPlan> {
        let name = call.algorithm.name();
        if call.algorithm.task.is_supervised() {
            return plan_err!(
                "{name} needs a target, so it is no table function; use TRAIN {name} TARGET ... and then PREDICT"
            );
        } else if !call.algorithm.is_table_function() {
            return plan_err!("{name} is no table function; use TRAIN {name} and then NEIGHBORS");
        }
        let mut roles = Roles::default();
        if let Some(header) = &self.train {
            roles =
                Relations::train_clauses(header, context).map(|(trained, _, roles)| roles.for_inner_steps(&trained))?;
        }
        let input = input(query, context)?;
        let pipeline = training::builder_for(&input).finish(call.clone(), &roles).map_err(external)?;
        let (made, dropped) = pipeline.reshaping();
        let reads = columns_at(&input, pipeline.columns_read());
        let by_name: HashMap<&str, &Column> = reads.iter().map(|column| (column.name(), column)).collect();
        let mut changed: HashMap<_, _> = dropped.iter().map(|name| (by_name[name.as_str()].clone(), None)).collect();
        let mut added = Vec::new();
        for (made, data_type) in made {
            match by_name.get(made).filter(|_| call.algorithm.task.is_transformer()) {
                Some(&column) => drop(changed.insert(column.clone(), Some(field(made, &data_type)))),
                None if input.schema().has_column_with_unqualified_name(made) => {
                    return plan_err!(
                        "the relation already has a column \"{made}\", which {name} adds; rename it first"
                    );
                }
                None => added.push(field(made, &data_type)),
            }
        }
        let (task, pipeline) = (pipeline.task(), Arc::new(pipeline.for_call()));
        let work = Work { task: Task::Fit { call, pipeline }, shape: Shape::Reshaped { changed, added }, reads };
        let plan = Node::plan(work, input)?;
        let registry::Task::Measure { column, is_averaged: true } = task else { return Ok(plan) };
        LogicalPlanBuilder::new(plan).aggregate(Vec::<Expr>::new(), [avg(col(column)).alias(column)])?.build()
    }
}

fn refuse_fitted_features(input: &LogicalPlan, features: &[usize]) -> Result<()> {
    match first_fitted(input, features) {
        Some(name) => plan_err!(
            "column \"{name}\" comes from a transformer fitted on these very rows, so it is not on the scale that \
             the model learned; give the model raw rows, or store the transformer with TRAIN and apply it with TRANSFORM"
        ),
        None => Ok(()),
    }
}

fn apply(model: Arc<Model>, how: Application, input: LogicalPlan) -> Result<LogicalPlan> {
    let applied = model.apply(&how, input.schema().fields()).map_err(external)?;
    let (program, all) = (&applied.program, input.schema().columns());
    let (mut changed, mut added, mut computed) = (HashMap::new(), Vec::new(), Vec::new());
    let mut dropped = vec![true; all.len()];
    for (output, column) in applied.columns.iter().enumerate() {
        match column {
            OutputColumn::Kept(at) => {
                dropped[*at] = false;
                continue;
            }
            OutputColumn::Replaced(at) => {
                dropped[*at] = false;
                changed.insert(all[*at].clone(), Some(field(all[*at].name(), program.output_type(output))));
            }
            OutputColumn::Added(name) => added.push(field(name, program.output_type(output))),
        }
        computed.push(program.outputs[output]);
    }
    changed.extend(all.into_iter().zip(dropped).filter(|(_, dropped)| *dropped).map(|(column, _)| (column, None)));
    let features = program.graph.columns_read(&computed);
    if matches!(how, Application::Predict(_)) {
        refuse_fitted_features(&input, &features)?;
    }
    // A replaced column must stay in the input, to mark the place of its replacement.
    let replaced = changed.iter().filter(|(_, new)| new.is_some()).map(|(column, _)| column.clone());
    let work = Work {
        reads: columns_at(&input, features).into_iter().chain(replaced).collect(),
        shape: Shape::Reshaped { changed, added },
        task: Task::Apply { model, how },
    };
    Node::plan(work, input)
}

fn pair(model: Arc<Model>, takes_all: bool, options: Options, input: LogicalPlan) -> Result<LogicalPlan> {
    let Pairing { program, added, .. } =
        Pairing::new(&model, takes_all, &options, input.schema().fields()).map_err(external)?;
    refuse_fitted_features(&input, &program.columns_read())?;
    let work = Work {
        task: Task::Pair { model, takes_all, options },
        shape: Shape::Reshaped { changed: HashMap::new(), added },
        reads: columns_at(&input, program.columns_read()),
    };
    Node::plan(work, input)
}

fn evaluate(model: Arc<Model>, report: Report, options: Options, input: LogicalPlan) -> Result<LogicalPlan> {
    let evaluation =
        Evaluation::new(model.clone(), report, options.clone(), input.schema().fields()).map_err(external)?;
    refuse_fitted_features(&input, &evaluation.feature_columns())?;
    let work = Work {
        task: Task::Evaluate { model, report, options },
        shape: Shape::Fixed(evaluation.schema().clone()),
        reads: columns_at(&input, evaluation.columns_read()),
    };
    Node::plan(work, input)
}
