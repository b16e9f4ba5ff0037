//! The first physical rule. It puts our relational operators in the place of DataFusion's, before
//! DataFusion cuts those into partitions. The last rule places what lies between them.

mod aggregate;
mod join;
#[cfg(feature = "cluster")]
mod stage;
mod window;

use std::sync::Arc;

use datafusion::arrow::array::Float32Array;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateOutputMode};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::UnionExec;
use warpframe_kernels::Device;
use warpframe_kernels::gpu::Gpu;
use warpframe_kernels::program::{Arithmetic, Graph, NodeId, Op, Program, is_ordered};
use warpframe_kernels::relational::{Sort, SortKey};

#[cfg(feature = "cluster")]
pub(crate) use stage::place_stage;

use super::stretch::{inputs, is_row_wise};
use super::{Placer, Plan, with_our_rules};
use crate::devices::{Choice, Devices};
use crate::expressions::{Lowering, Unlowerable};
use crate::operators::{Exec, Input, Operator, Relational, SecondChoice, Work};
use crate::{DeviceChoice, Settings};

type Expr = Arc<dyn PhysicalExpr>;
type Lowered<T> = std::result::Result<T, Unlowerable>;

/// Collects the expressions that an operator reads as the outputs of one program.
struct Values<'a> {
    schema: &'a Schema,
    graph: Graph,
    columns: Vec<NodeId>,
    outputs: Vec<NodeId>,
}

impl<'a> Values<'a> {
    fn new(schema: &'a Schema) -> Values<'a> {
        let (graph, columns) = inputs(schema);
        Values { schema, graph, columns, outputs: Vec::new() }
    }

    /// It must be of a type that the device can compare.
    fn lower(&mut self, expr: &Expr) -> Lowered<NodeId> {
        let node = Lowering::new(&mut self.graph, self.schema, &self.columns).lower(expr)?;
        match self.graph.data_type(node) {
            usual if is_ordered(usual) => Ok(node),
            other => Err(Unlowerable(format!("it has no kernel for values of type {other}"))),
        }
    }

    fn output(&mut self, node: NodeId) -> usize {
        self.outputs.push(node);
        self.outputs.len() - 1
    }

    fn key(&mut self, expr: &Expr) -> Lowered<usize> {
        self.comparable(expr).map(|key| self.output(key))
    }

    /// A value for equality, under which the two zeros of a float are one.
    fn comparable(&mut self, expr: &Expr) -> Lowered<NodeId> {
        let mut key = self.lower(expr)?;
        let data_type = self.graph.data_type(key).clone();
        if data_type.is_floating() {
            let zero = self.graph.literal(Arc::new(Float32Array::from(vec![0.0])));
            let zero = self.graph.cast(zero, data_type.clone());
            key = self.graph.add(Op::Arithmetic(Arithmetic::Add), &[key, zero], data_type);
        }
        Ok(key)
    }

    fn sort_key(&mut self, key: &PhysicalSortExpr) -> Lowered<SortKey> {
        self.lower(&key.expr).map(|node| SortKey { output: self.output(node), options: key.options })
    }

    /// NULL in the rows that a FILTER leaves out.
    fn filtered(&mut self, value: NodeId, filter: Option<&Expr>) -> Lowered<NodeId> {
        let Some(filter) = filter.map(|filter| self.lower(filter)).transpose()? else { return Ok(value) };
        Ok(self.graph.only_if(filter, value))
    }

    fn program(&self) -> Program {
        self.graph.program(&self.outputs)
    }
}

fn listed<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
}

fn sort(sort: &SortExec) -> Lowered<Relational> {
    let schema = sort.input().schema();
    let mut values = Values::new(&schema);
    let keys = sort.expr().iter().map(|key| values.sort_key(key)).collect::<Lowered<_>>()?;
    let details = format!(
        "by={}{}",
        listed(sort.expr().iter()),
        sort.fetch().map_or(String::new(), |rows| format!(", fetch={rows}"))
    );
    Ok(Relational { work: Work::Sort(Sort { values: values.program(), keys, limit: sort.fetch() }), details })
}

/// Our operator for one of DataFusion's, and its inputs. `None` if it is of no kind that we have.
pub(super) fn lower(plan: &Plan) -> Option<Lowered<(Relational, Vec<Plan>)>> {
    let mut inputs: Vec<Plan> = plan.children().into_iter().cloned().collect();
    let operator = if let Some(last) = plan.downcast_ref::<AggregateExec>() {
        let first = aggregate::first_stage(last)?;
        inputs = vec![first.input().clone()];
        aggregate::lower(first, last.mode().output_mode() == AggregateOutputMode::Partial)
    } else if let Some(order) = plan.downcast_ref::<SortExec>() {
        sort(order)
    } else if let Some(limit) = plan.downcast_ref::<GlobalLimitExec>() {
        inputs =
            vec![limit.input().downcast_ref::<LocalLimitExec>().map_or(limit.input(), LocalLimitExec::input).clone()];
        let (skip, fetch) = (limit.skip(), limit.fetch());
        let details = format!("skip={skip}{}", fetch.map_or(String::new(), |rows| format!(", fetch={rows}")));
        Ok(Relational { work: Work::Limit { skip, fetch: fetch.unwrap_or(usize::MAX) }, details })
    } else if plan.is::<UnionExec>() {
        Ok(Relational { work: Work::Union, details: String::new() })
    } else {
        join::lower(plan).or_else(|| window::lower(plan))?
    };
    Some(
        operator
            .and_then(|operator| operator.gpu_obstacle().map_or(Ok((operator, inputs)), |why| Err(Unlowerable(why)))),
    )
}

/// Whether the rows come from the device.
fn is_resident(plan: &Plan) -> bool {
    match (plan.downcast_ref::<Exec>(), &plan.children()[..]) {
        (Some(exec), _) if exec.yields_device_batches() => true,
        (_, [only]) => is_row_wise(plan) && is_resident(only),
        _ => false,
    }
}

#[derive(Debug)]
pub(super) struct Conversion {
    pub devices: Arc<Devices>,
}

impl Conversion {
    /// `above` is the device of the operator of ours that the rows go to, if there is one.
    fn convert(&self, plan: &Plan, placer: &Placer, above: Option<&Gpu>) -> Result<Plan> {
        let converted = |inputs: &[Plan], gpu| {
            inputs.iter().map(|input| self.convert(input, placer, gpu)).collect::<Result<Vec<_>>>()
        };
        let unchanged = |gpu| {
            replace_children_if_necessary(
                plan.clone(),
                converted(&Vec::from_iter(plan.children().into_iter().cloned()), gpu)?,
            )
        };
        let Some(Ok((operator, inputs))) = lower(plan) else { return unchanged(above.filter(|_| is_row_wise(plan))) };
        let Choice::Gpu(gpu) =
            above.map_or_else(|| placer.choose_for_relational(plan), |gpu| Ok(Choice::Gpu(gpu.clone())))?
        else {
            return unchanged(None);
        };
        let children = converted(&inputs, Some(&gpu))?;
        // These only pass rows on, and DataFusion's LIMIT stops a source sooner.
        let passes_on = matches!(operator.work, Work::Limit { .. })
            || (matches!(operator.work, Work::Union) && above.is_none() && !placer.wants_gpu_everywhere());
        if passes_on && !children.iter().any(is_resident) {
            return replace_children_if_necessary(plan.clone(), children);
        }
        let keeps_order = matches!(operator.work, Work::Sort(_) | Work::Limit { .. });
        let mut exec = Exec::new(Arc::new(operator), children, plan.schema()).on(Device::Gpu(gpu));
        exec.second_choice = (above.is_none() && !placer.settings.require_gpu).then(|| self.on_cpu(plan.clone()));
        Ok(Arc::new(if keeps_order { exec.standing_in_for(plan.properties()) } else { exec }))
    }

    fn on_cpu(&self, plan: Plan) -> SecondChoice {
        let rules = with_our_rules(PhysicalOptimizer::new().rules, self.devices.clone());
        let replan = Arc::new(move |input: &Input| {
            let mut config = ConfigOptions::clone(input.context.session_config().options());
            config.extensions.insert(Settings { device: DeviceChoice::Cpu, ..Settings::of(&config) });
            let plan = rules.iter().try_fold(plan.clone(), |plan, rule| rule.optimize(plan, &config))?;
            Ok(Input { plans: vec![plan], ..input.clone() })
        });
        SecondChoice { replan, columns: None }
    }
}

impl PhysicalOptimizerRule for Conversion {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let placer = Placer::new(&self.devices, config);
        if placer.settings.effective_device() == DeviceChoice::Cpu {
            Ok(plan)
        } else {
            self.convert(&plan, &placer, None)
        }
    }

    fn name(&self) -> &str {
        "warpframe_relational"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
