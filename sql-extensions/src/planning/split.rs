//! SPLIT, as expressions over a hash of each row's key.

use datafusion::arrow::compute::can_cast_types;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, Result, plan_err};
use datafusion::functions_aggregate::{count::count_udaf, min_max::min_udaf};
use datafusion::functions_window::rank::rank_udwf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{
    Expr, ExprFunctionExt, ExprSchemable, LogicalPlan, WindowFunctionDefinition, cast, col, lit, when,
};
use warpframe_kernels::program::stirred_type;
use warpframe_models::SPLIT_COLUMN;
use warpframe_models::names::Name;
use warpframe_models::options::{Kind, OptionSpec, Options, SEED};

use super::node::Node;
use super::pipe_steps::project;
use crate::expressions::GraphFunction;
use crate::external;

const TEST_SIZE: OptionSpec =
    OptionSpec::new(&["test_size"], Kind::Inside(Some(0.25)), "Each key's chance of being 'test'.");
const KEY: OptionSpec =
    OptionSpec::new(&["key"], Kind::Columns, "Rows that agree in these columns stay together. By default, in all.");
const STRATIFY: OptionSpec = OptionSpec::new(
    &["stratify"],
    Kind::Text,
    "Give each value of this column that share exactly, which makes a row's side depend on the other rows. A key with several \
     values counts for its least.",
);
pub(crate) const SPLIT_OPTIONS: &[OptionSpec] = &[TEST_SIZE, KEY, STRATIFY, SEED];

fn over(function: impl Into<WindowFunctionDefinition>, arguments: Vec<Expr>) -> Expr {
    Expr::from(WindowFunction::new(function, arguments))
}

pub(super) fn plan(input: LogicalPlan, options: &Options) -> Result<LogicalPlan> {
    let (schema, seed, share) =
        (input.schema().clone(), options.seed(), options.number(&TEST_SIZE).unwrap_or_default());
    let find = |name: &Name| {
        let position =
            name.find("column", schema.fields().iter().map(|field| field.name().as_str())).map_err(external)?;
        Result::<_>::Ok(Expr::Column(Column::from(schema.qualified_field(position))))
    };
    let all = Vec::from_iter(schema.columns().into_iter().map(Expr::Column));
    let keys = options.columns(&KEY).map_or(Ok(all.clone()), |names| names.iter().map(find).collect())?;
    if schema.has_column_with_unqualified_name(SPLIT_COLUMN) {
        return plan_err!(
            "the relation already has a column \"{SPLIT_COLUMN}\", which split adds; drop or rename it first"
        );
    } else if keys.is_empty() {
        return plan_err!("split needs at least one column as its key");
    }
    for key in &keys {
        if let of = key.get_type(&schema)?
            && stirred_type(&of).is_none()
            && !can_cast_types(&of, &DataType::Utf8View)
        {
            return plan_err!(
                "split cannot hash column \"{}\" of type {of}; choose others with key => [...]",
                key.qualified_name().1
            );
        }
    }
    let draw =
        GraphFunction::udf(format!("(hash {seed})"), None, move |graph, keys| graph.uniform(seed, keys)).call(keys);
    let with_side = |input, is_test: Expr| {
        project(
            input,
            [all.clone(), vec![when(is_test, lit("test")).otherwise(lit("train"))?.alias(SPLIT_COLUMN)]].concat(),
        )
    };
    let Some(mut stratum) = options.text(&STRATIFY).map(|name| find(&Name::bare(name))).transpose()? else {
        return Node::pipe_step(with_side(input, draw.lt(lit(share)))?);
    };
    let [drawn, own] = ["(draw)", "(stratum)"].map(|name| col(Column::new_unqualified(name)));
    let mut plan = project(input, [all.clone(), vec![draw.alias("(draw)")]].concat())?;
    if options.columns(&KEY).is_some() {
        stratum = over(min_udaf(), vec![stratum]).partition_by(vec![drawn.clone()]).build()?;
    }
    plan = project(plan, [all.clone(), vec![drawn.clone(), stratum.alias("(stratum)")]].concat())?;
    let rank = over(rank_udwf(), Vec::new())
        .partition_by(vec![own.clone()])
        .order_by(vec![drawn.sort(true, false)])
        .build()?;
    let count = over(count_udaf(), vec![lit(1i64)]).partition_by(vec![own]).build()?;
    let is_test = (cast(rank, DataType::Float64) - lit(0.5)).lt(cast(count, DataType::Float64) * lit(share));
    with_side(plan, is_test)
}
