//! Lowers hash, nested-loop and cross joins.

use datafusion::common::{JoinSide, JoinType, NullEquality};
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use warpframe_kernels::relational::{Join, Keep};

use super::{Expr, Lowered, Plan, Values, listed};
use crate::operators::{Relational, Work};

fn keep(kind: JoinType) -> Keep {
    match kind {
        JoinType::Inner => Keep::Pairs { unmatched: [false, false] },
        JoinType::Left => Keep::Pairs { unmatched: [true, false] },
        JoinType::Right => Keep::Pairs { unmatched: [false, true] },
        JoinType::Full => Keep::Pairs { unmatched: [true, true] },
        JoinType::LeftSemi => Keep::Matched(0),
        JoinType::RightSemi => Keep::Matched(1),
        JoinType::LeftAnti => Keep::Unmatched(0),
        JoinType::RightAnti => Keep::Unmatched(1),
        JoinType::LeftMark => Keep::Marked(0),
        JoinType::RightMark => Keep::Marked(1),
    }
}

fn join(
    plan: &Plan,
    kind: JoinType,
    on: &[(Expr, Expr)],
    filter: Option<&JoinFilter>,
    columns: Option<&[usize]>,
) -> Lowered<Relational> {
    let schemas = [0, 1].map(|side| plan.children()[side].schema());
    let mut keys = schemas.each_ref().map(|schema| Values::new(schema));
    on.iter().try_for_each(|(left, right)| keys[0].key(left).and(keys[1].key(right)).map(drop))?;
    let condition = |filter: &JoinFilter| -> Lowered<_> {
        let mut values = Values::new(filter.schema());
        values.lower(filter.expression()).map(|condition| values.output(condition))?;
        let inputs =
            filter.column_indices().iter().map(|input| (usize::from(input.side == JoinSide::Right), input.index));
        Ok((values.program(), inputs.collect()))
    };
    let hashed = plan.downcast_ref::<HashJoinExec>();
    let join = Join {
        keys: keys.each_ref().map(Values::program),
        nulls_match: hashed.is_some_and(|join| join.null_equality() == NullEquality::NullEqualsNull),
        condition: filter.map(condition).transpose()?,
        keep: if hashed.is_some_and(|join| join.null_aware) { Keep::NotIn } else { keep(kind) },
        columns: columns.map_or_else(|| (0..plan.schema().fields().len()).collect(), <[usize]>::to_vec),
    };
    let equalities = listed(on.iter().map(|(left, right)| format!("{left} = {right}")));
    let rest = filter.map_or(String::new(), |filter| format!(", filter={}", filter.expression()));
    Ok(Relational { work: Work::Join(join), details: format!("type={kind}, on={equalities}{rest}") })
}

pub(super) fn lower(plan: &Plan) -> Option<Lowered<Relational>> {
    if let Some(hashed) = plan.downcast_ref::<HashJoinExec>() {
        Some(join(plan, *hashed.join_type(), hashed.on(), hashed.filter(), hashed.projection.as_deref()))
    } else if let Some(looped) = plan.downcast_ref::<NestedLoopJoinExec>() {
        Some(join(plan, *looped.join_type(), &[], looped.filter(), looped.projection().as_deref()))
    } else {
        plan.is::<CrossJoinExec>().then(|| join(plan, JoinType::Inner, &[], None, None))
    }
}
