//! Finds a stretch of the plan, and lowers its filters and projections to row programs.

use std::any::Any;
use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::physical_expr::projection::ProjectionExpr;
use datafusion::physical_expr::{Partitioning, PhysicalExpr};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use warpframe_kernels::program::{Graph, NodeId};

use super::parquet::{self, Takeover};
use super::{Placer, Plan};
use crate::expressions::{Lowering, Unlowerable};
use crate::operators::{Exec, Flow, Operator, Rows};

pub(super) enum Leaf {
    /// A cached table, CSV files, generated rows, or a relational operator.
    Ours(Exec),
    /// Our scan, perhaps in the place of DataFusion's.
    Parquet(Takeover),
    Foreign,
}

pub(super) struct Stretch {
    pub top: Plan,
    /// From the bottom up: filters, projections, our operators, and the shuffling between them.
    pub links: Vec<Plan>,
    pub bottom: Plan,
    pub leaf: Leaf,
}

/// Whether the node only deals batches out or gathers them, in no particular order.
pub(super) fn only_shuffles(plan: &Plan) -> bool {
    let deals = |repartition: &RepartitionExec| {
        matches!(repartition.partitioning(), Partitioning::RoundRobinBatch(_)) && !repartition.preserve_order()
    };
    plan.downcast_ref().is_some_and(deals)
        || plan.is::<CooperativeExec>()
        || (plan.is::<CoalescePartitionsExec>() && plan.fetch().is_none())
}

/// Whether the node is a link of a stretch, and not its leaf.
pub(super) fn is_row_wise(plan: &Plan) -> bool {
    plan.downcast_ref::<Exec>().is_some_and(|exec| exec.operator.flow() != Flow::Relational)
        || plan.is::<FilterExec>()
        || plan.is::<ProjectionExec>()
        || only_shuffles(plan)
}

impl Stretch {
    pub fn ending_at(top: Plan, placer: &Placer) -> Result<Stretch> {
        let (mut links, mut bottom) = (Vec::new(), top.clone());
        while let [child] = bottom.children()[..]
            && is_row_wise(&bottom)
        {
            let child = child.clone();
            links.insert(0, std::mem::replace(&mut bottom, child));
        }
        let leaf = match bottom.downcast_ref::<Exec>() {
            Some(exec) => match (exec.operator.clone() as Arc<dyn Any + Send + Sync>).downcast() {
                Ok(scan) => Leaf::Parquet(Takeover { scan, projection: None }),
                Err(_) => Leaf::Ours(exec.clone()),
            },
            None => Leaf::Foreign,
        };
        let mut stretch = Stretch { top, links, bottom, leaf };
        let wanted = stretch.effort() > 0.0 || placer.wants_gpu_everywhere();
        if let Some(takeover) = parquet::take_over(&stretch.bottom, wanted, placer.config)? {
            stretch.leaf = Leaf::Parquet(takeover);
        }
        Ok(stretch)
    }

    pub fn effort(&self) -> f64 {
        self.links.iter().map(effort).sum()
    }
}

pub(super) fn effort(link: &Plan) -> f64 {
    link.downcast_ref::<Exec>().map_or(0.0, |exec| exec.operator.effort())
}

/// One operator of a stretch, ready to be placed.
pub(super) struct Step {
    pub operator: Arc<dyn Operator>,
    pub schema: SchemaRef,
}

pub(super) fn step_of(link: &Plan) -> Result<Step, Unlowerable> {
    let input = link.children()[0].schema();
    let operator = if let Some(exec) = link.downcast_ref::<Exec>() {
        exec.operator.clone()
    } else if let Some(filter) = link.downcast_ref::<FilterExec>() {
        let (mut graph, columns) = inputs(&input);
        let condition = Lowering::new(&mut graph, &input, &columns).lower(filter.predicate())?;
        let kept = filter.projection().as_ref().map(|kept| kept.iter().map(|&at| columns[at]).collect());
        let program = graph.program(&kept.unwrap_or(columns));
        Arc::new(Rows::new(Some(graph.program(&[condition])), program, format!("filter {}", sql(filter.predicate()))))
    } else if let Some(projection) = link.downcast_ref::<ProjectionExec>() {
        Arc::new(project(projection.expr(), &input)?)
    } else {
        return Err(Unlowerable(format!("{} is not row-wise", link.name())));
    };
    let schema = link.schema();
    Ok(Step { operator, schema })
}

fn sql(expr: &Arc<dyn PhysicalExpr>) -> String {
    datafusion::physical_expr_common::physical_expr::fmt_sql(&**expr).to_string()
}

pub(super) fn inputs(schema: &Schema) -> (Graph, Vec<NodeId>) {
    let mut graph = Graph::default();
    let numbered = schema.fields().iter().enumerate();
    let columns = numbered.map(|(at, field)| graph.input(at, field.data_type().clone())).collect();
    (graph, columns)
}

pub(super) fn project(exprs: &[ProjectionExpr], input: &Schema) -> Result<Rows, Unlowerable> {
    let (mut graph, columns) = inputs(input);
    let mut lowering = Lowering::new(&mut graph, input, &columns);
    let outputs: Vec<NodeId> = exprs.iter().map(|expr| lowering.lower(&expr.expr)).collect::<Result<_, _>>()?;
    Ok(Rows::new(None, graph.program(&outputs), format!("project {} columns", exprs.len())))
}
