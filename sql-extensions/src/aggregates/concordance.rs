//! `concordance_index(time, prediction, event)`, on the CPU.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Float64Array};
use datafusion::arrow::datatypes::DataType::{self, Float64};
use datafusion::arrow::datatypes::{FieldRef, Float64Type};
use datafusion::common::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, GroupsAccumulator, Signature, Volatility};
use rayon::prelude::*;
use warpframe_models::metrics::concordance;

use super::gathering::{Columns, Gathering, Summary, state_fields, without_nulls};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Concordance(Signature);

fn held() -> Vec<DataType> {
    vec![Float64; 3]
}

impl Concordance {
    pub fn new() -> Concordance {
        Concordance(Signature::exact(held(), Volatility::Immutable))
    }

    fn gathering(&self) -> Box<Gathering> {
        Box::new(Gathering::new(Arc::new(self.clone()), held()))
    }
}

impl Summary for Concordance {
    fn condense(&self, rows: Columns) -> Result<Columns> {
        without_nulls(rows)
    }

    fn finish(&self, groups: Vec<Columns>) -> Result<ArrayRef> {
        let of_group = |rows: &Columns| {
            let [times, predictions, events] = [0, 1, 2].map(|at| rows[at].as_primitive::<Float64Type>().values());
            concordance(times, predictions, events)
        };
        Ok(Arc::new(Float64Array::from(groups.par_iter().map(of_group).collect::<Vec<_>>())))
    }
}

impl AggregateUDFImpl for Concordance {
    fn name(&self) -> &str {
        "(concordance)"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(Float64)
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(state_fields(call.name, held()))
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(self.gathering())
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(self.gathering())
    }
}
