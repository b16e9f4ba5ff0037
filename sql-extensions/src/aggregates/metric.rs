//! The metrics of labels, as DataFusion runs them. Rows with a NULL do not count.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array};
use datafusion::arrow::datatypes::DataType::{self, Boolean, Float64, Int64, Null, Utf8View};
use datafusion::arrow::datatypes::{Field, FieldRef, Float64Type, Int64Type, Schema};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature, Volatility};
use datafusion::physical_plan::aggregates::group_values::new_group_values;
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use rayon::prelude::*;
use warpframe_models::metrics::{Form, Judgement};

use super::gathering::{Columns, Gathering, Summary, state_fields, without_nulls};
use crate::expressions::identified_by_name;
use crate::external;

#[derive(Clone)]
pub(crate) struct MetricFunction {
    name: String,
    signature: Signature,
    pub judgement: Judgement,
    /// Whether it is one of several results, which must agree on the positive class.
    is_grouped: bool,
}

identified_by_name!(MetricFunction);

fn label_type(given: &DataType) -> Option<DataType> {
    match given {
        DataType::Dictionary(_, values) => label_type(values),
        Boolean | Null => Some(given.clone()),
        _ if given.is_integer() => Some(Int64),
        _ if given.is_numeric() => Some(Float64),
        _ => (given.is_string() || given.is_temporal()).then_some(Utf8View),
    }
}

/// The distinct rows, each row's position among them, and the sum of each one's `counts`, or else its number of rows.
fn tally(rows: &[ArrayRef], counts: Option<&[i64]>) -> Result<(Columns, Vec<usize>, Vec<i64>)> {
    let schema =
        Schema::new(Vec::from_iter(rows.iter().map(|column| Field::new("", column.data_type().clone(), true))));
    let (mut distinct, mut positions) = (new_group_values(Arc::new(schema), &GroupOrdering::None)?, Vec::new());
    distinct.intern(rows, &mut positions)?;
    let mut sums = vec![0; distinct.len()];
    positions.iter().enumerate().for_each(|(row, &position)| sums[position] += counts.map_or(1, |counts| counts[row]));
    Ok((distinct.emit(EmitTo::All)?, positions, sums))
}

impl MetricFunction {
    pub(super) fn new(judgement: Judgement, is_window: bool) -> MetricFunction {
        let name =
            format!("{}{}[{}]", if is_window { "windowed_" } else { "" }, judgement.metric.name, judgement.options)
                .replace("[]", "");
        MetricFunction {
            name: format!("({name})"),
            signature: Signature::user_defined(Volatility::Immutable),
            judgement,
            is_grouped: is_window,
        }
    }

    fn has_scores(&self) -> bool {
        matches!(self.judgement.metric.form, Form::Scores(_))
    }

    /// Pairs of labels are held with their counts.
    fn held(&self, arguments: &[FieldRef]) -> Vec<DataType> {
        arguments.iter().map(|field| field.data_type().clone()).chain((!self.has_scores()).then_some(Int64)).collect()
    }

    fn of_group(&self, rows: &Columns) -> Result<Option<f64>> {
        let verdict = |labels: &Columns, counts: &[i64]| {
            self.judgement.verdict(labels, counts, self.is_grouped).map_err(external)
        };
        match self.judgement.metric.form {
            _ if rows[0].is_empty() => Ok(None),
            Form::Scores(scoring) => {
                let (labels, positions, counts) = tally(&rows[..1], None)?;
                let (positive, scores) = (verdict(&labels, &counts)?, rows[1].as_primitive::<Float64Type>().values());
                Ok(positive.and_then(|positive| {
                    scoring.of(scores.iter().zip(positions).map(|(&score, label)| (score, label as f64 == positive)))
                }))
            }
            _ => tally(&rows[..2], Some(rows[2].as_primitive::<Int64Type>().values()))
                .and_then(|(labels, _, counts)| verdict(&labels, &counts)),
        }
    }
}

impl Summary for MetricFunction {
    fn condense(&self, rows: Columns) -> Result<Columns> {
        let mut rows = without_nulls(rows)?;
        for labels in rows[1..].iter_mut().take(if self.has_scores() { 1 } else { 2 }) {
            // The two zeros are one label.
            if let Some(floats) = labels.as_primitive_opt::<Float64Type>() {
                *labels = Arc::new(floats.unary::<_, Float64Type>(|label| label + 0.0));
            }
        }
        if self.has_scores() {
            return Ok(rows);
        }
        let (mut distinct, _, counts) = tally(&rows, None)?;
        distinct.push(Arc::new(Int64Array::from(counts)));
        Ok(distinct)
    }

    fn finish(&self, groups: Vec<Columns>) -> Result<ArrayRef> {
        Ok(Arc::new(Float64Array::from(groups.par_iter().map(|rows| self.of_group(rows)).collect::<Result<Vec<_>>>()?)))
    }
}

impl AggregateUDFImpl for MetricFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        let usual = |label: &DataType| label_type(label).filter(|_| !label.is_null()).unwrap_or(Int64);
        let shared = [Utf8View, Float64, Int64, Boolean]
            .into_iter()
            .find(|wide| given.iter().any(|label| label_type(label).as_ref() == Some(wide)));
        let is_mixed =
            shared == Some(Utf8View) && given.iter().any(|label| !label.is_null() && usual(label) != Utf8View);
        match self.judgement.metric.form {
            // `return_type` refuses these, in plainer words than DataFusion would.
            _ if given.iter().any(|label| label_type(label).is_none()) => Ok(given.to_vec()),
            Form::Classes(_) | Form::Rate(_) if !is_mixed => Ok(vec![shared.unwrap_or(Int64); 2]),
            _ => Ok(given.iter().map(usual).collect()),
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        let (name, must_agree) =
            (self.judgement.metric.name, matches!(self.judgement.metric.form, Form::Classes(_) | Form::Rate(_)));
        match types.iter().find(|label| label_type(label).is_none()) {
            Some(other) => plan_err!("{name} takes labels that are numbers, strings or booleans, and not {other}"),
            None if must_agree && types[0] != types[1] => {
                plan_err!("{name} cannot compare labels that are strings with ones that are not; cast one of them")
            }
            None => Ok(Float64),
        }
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(state_fields(call.name, self.held(call.input_fields)))
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Gathering::new(Arc::new(self.clone()), self.held(call.expr_fields))))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Gathering::new(
            Arc::new(MetricFunction { is_grouped: true, ..self.clone() }),
            self.held(call.expr_fields),
        )))
    }
}
