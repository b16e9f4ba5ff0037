//! DataFusion's `var_pop`, which divides once for each row. Without groups or frames, this one goes by batches.

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::compute::sum;
use datafusion::arrow::datatypes::{DataType, FieldRef, Float64Type, UInt64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::variance::VariancePopulation;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, GroupsAccumulator, Signature};

pub(crate) const VARIANCE: &str = "(var_pop)";

#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Variance(VariancePopulation);

/// The same state as DataFusion's.
#[derive(Debug, Default)]
struct Spread {
    count: u64,
    mean: f64,
    squares: f64,
}

impl Spread {
    /// Equal means stay as they are, so a constant column has a variance of exactly 0.
    fn add(&mut self, count: u64, mean: f64, squares: f64) {
        let (step, share) = (mean - self.mean, count as f64 / (self.count + count).max(1) as f64);
        self.squares += squares + step * self.count as f64 * share * step;
        self.mean += step * share;
        self.count += count;
    }
}

impl AggregateUDFImpl for Variance {
    fn name(&self) -> &str {
        VARIANCE
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.0.return_type(arguments)
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.0.state_fields(call)
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Spread::default()))
    }

    fn create_sliding_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.0.create_sliding_accumulator(call)
    }

    fn groups_accumulator_supported(&self, call: AccumulatorArgs) -> bool {
        self.0.groups_accumulator_supported(call)
    }

    fn create_groups_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        self.0.create_groups_accumulator(call)
    }
}

impl Accumulator for Spread {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        let values = columns[0].as_primitive::<Float64Type>();
        let (Some(shift), count) = (values.iter().flatten().next(), values.len() - values.null_count()) else {
            return Ok(());
        };
        let offset = sum(&values.unary::<_, Float64Type>(|x| x - shift)).unwrap_or(0.0) / count as f64;
        let squares = sum(&values.unary::<_, Float64Type>(|x| (x - shift - offset).powi(2))).unwrap_or(0.0);
        self.add(count as u64, shift + offset, squares);
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let [means, squares] = [1, 2].map(|at| states[at].as_primitive::<Float64Type>());
        for (at, &count) in states[0].as_primitive::<UInt64Type>().values().iter().enumerate() {
            self.add(count, means.value(at), squares.value(at));
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.count.into(), self.mean.into(), self.squares.into()])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok((self.count > 0).then(|| self.squares / self.count as f64).into())
    }

    fn size(&self) -> usize {
        size_of::<Spread>()
    }
}
