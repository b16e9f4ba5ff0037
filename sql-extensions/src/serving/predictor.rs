//! One version of a model, ready to score rows that are in memory.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion::common::{Result, ScalarValue};
use parking_lot::RwLock;
use warpframe_kernels::program::Cell;
use warpframe_models::names::Name;
use warpframe_models::options::{Options, Value};
use warpframe_models::{Application, OutputColumn, PREDICT_OPTIONS};

use super::scorer::{Scorer, Setting, cell_of};
use crate::model_store::Loaded;
use crate::planning::option_value;
use crate::{Error, Session, external};

/// For how many sets of columns the work of binding is kept.
const MOST_BINDINGS: usize = 16;
/// A Float64 holds every integer up to this.
const MOST_EXACT: u64 = 1 << 53;

/// Scores rows through a model's whole stored pipeline, as PREDICT does, or as TRANSFORM does for
/// a transformer. It needs no async runtime, and never changes version. Clones are cheap.
#[derive(Clone)]
pub struct Predictor {
    loaded: Arc<Loaded>,
    options: Vec<(String, Value)>,
    how: Application,
    setting: Setting,
    bindings: Arc<RwLock<Vec<Arc<Binding>>>>,
}

struct Binding {
    names: Vec<String>,
    types: Vec<DataType>,
    scorer: Scorer,
}

/// The columns that a model adds to one row.
#[derive(Clone, Debug, PartialEq)]
pub struct Prediction {
    schema: SchemaRef,
    values: Vec<ScalarValue>,
}

impl Prediction {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &ScalarValue)> {
        self.schema.fields().iter().map(|field| field.name().as_str()).zip(&self.values)
    }

    pub fn get(&self, column: &str) -> Option<&ScalarValue> {
        self.iter().find(|(name, _)| *name == column).map(|(_, value)| value)
    }

    /// `None` unless there is such a column, and it holds a number.
    pub fn number(&self, column: &str) -> Option<f64> {
        self.get(column).and_then(exact_number)
    }
}

/// A number that a Float64 holds exactly.
fn exact_number(value: &ScalarValue) -> Option<f64> {
    match *value {
        ScalarValue::Float64(x) => x,
        ScalarValue::Float32(x) => x.map(f64::from),
        ScalarValue::Int64(x) => x.filter(|x| x.unsigned_abs() <= MOST_EXACT).map(|x| x as f64),
        _ if value.data_type().is_integer() => exact_number(&value.cast_to(&DataType::Int64).ok()?),
        _ => None,
    }
}

/// Rows from JSON have now `30`, now `30.5` and now nothing in one column. One binding serves them all.
#[inline]
fn fits(value: &ScalarValue, column: &DataType) -> bool {
    match (value, column) {
        (ScalarValue::Float32(_), DataType::Float32) | (ScalarValue::Float64(_), DataType::Float64) => true,
        _ => {
            value.data_type() == *column
                || value.is_null()
                || (*column == DataType::Float64 && exact_number(value).is_some())
        }
    }
}

/// A type for the value, which also serves what an earlier binding did if it can.
fn widened(value: &ScalarValue, earlier: Option<&DataType>) -> DataType {
    match earlier {
        Some(earlier) if fits(value, earlier) => earlier.clone(),
        Some(earlier) if earlier.is_numeric() && fits(value, &DataType::Float64) => DataType::Float64,
        _ => value.data_type(),
    }
}

impl Session {
    /// The newest version of `name`, or the one that `name@2` says.
    pub async fn predictor(&self, name: &str) -> Result<Predictor, Error> {
        let loaded = Arc::new(self.shared.models.get(&Name::bare(name)).await?);
        let how = match loaded.model.is_transformer() {
            true => Application::Transform,
            false => Application::Predict(Options::check("predict", PREDICT_OPTIONS, Vec::new()).map_err(external)?),
        };
        let setting = Setting::new(&self.context().state(), self.shared.devices.clone());
        Ok(Predictor { loaded, options: Vec::new(), how, setting, bindings: Arc::default() })
    }
}

impl Predictor {
    pub fn name(&self) -> &str {
        self.loaded.name()
    }

    pub fn version(&self) -> u32 {
        self.loaded.number()
    }

    /// Whether asking for the model again would give this same version.
    pub async fn is_current(&self) -> Result<bool, Error> {
        Ok(self.loaded.is_current().await?)
    }

    /// With one of PREDICT's options, such as `threshold` or `shap`.
    pub fn with_option(mut self, name: &str, value: impl Into<ScalarValue>) -> Result<Predictor, Error> {
        self.options.retain(|(other, _)| other != name);
        self.options.push((name.into(), option_value(value.into())?));
        let options = Options::check("predict", PREDICT_OPTIONS, self.options.clone()).map_err(external)?;
        Ok(Predictor { how: Application::Predict(options), bindings: Arc::default(), ..self })
    }

    /// The columns that the model adds or replaces, with a row for each of the batch's. Inputs bind by name.
    pub fn predict(&self, batch: &RecordBatch) -> Result<RecordBatch, Error> {
        let fields = batch.schema_ref().fields();
        let (names, types) = (fields.iter().map(|field| field.name()), fields.iter().map(|field| field.data_type()));
        let known =
            self.find(|binding| binding.names.iter().eq(names.clone()) && binding.types.iter().eq(types.clone()));
        Ok(known.map_or_else(|| self.bind(fields), Ok)?.scorer.batch(batch)?)
    }

    /// Scores one row of names and values, on this thread.
    pub fn predict_row<N: AsRef<str>>(&self, row: &[(N, ScalarValue)]) -> Result<Prediction, Error> {
        let has_names = |binding: &Binding| {
            binding.names.len() == row.len()
                && binding.names.iter().zip(row).all(|(name, given)| name == given.0.as_ref())
        };
        let takes = |binding: &Binding| binding.types.iter().zip(row).all(|(column, given)| fits(&given.1, column));
        let binding = match self.find(|binding| has_names(binding) && takes(binding)) {
            Some(binding) => binding,
            None => {
                let earlier = self.find(has_names);
                let field = |(at, (name, value)): (usize, &(N, ScalarValue))| {
                    Field::new(name.as_ref(), widened(value, earlier.as_ref().map(|binding| &binding.types[at])), true)
                };
                self.bind(&row.iter().enumerate().map(field).collect())?
            }
        };
        let values = binding.scorer.row(|at| match binding.types[at] {
            DataType::Float64 => exact_number(&row[at].1).map_or(Cell::Null, Cell::Float),
            _ => cell_of(&row[at].1),
        })?;
        Ok(Prediction { schema: binding.scorer.schema.clone(), values })
    }

    fn find(&self, is_it: impl Fn(&Binding) -> bool) -> Option<Arc<Binding>> {
        self.bindings.read().iter().find(|binding| is_it(binding)).cloned()
    }

    fn bind(&self, fields: &Fields) -> Result<Arc<Binding>> {
        let applied = self.loaded.model.apply(&self.how, fields).map_err(external)?;
        let (graph, mut made, mut outputs) = (&applied.program.graph, Vec::new(), Vec::new());
        for (column, &node) in applied.columns.iter().zip(&applied.program.outputs) {
            let name = match column {
                OutputColumn::Kept(_) => continue,
                OutputColumn::Replaced(at) => fields[*at].name(),
                OutputColumn::Added(name) => name,
            };
            made.push(Field::new(name, graph.data_type(node).clone(), true));
            outputs.push(node);
        }
        let (names, types): (_, Vec<_>) =
            fields.iter().map(|field| (field.name().clone(), field.data_type().clone())).unzip();
        let scorer = Scorer::new(&graph.program(&outputs), &types, Arc::new(Schema::new(made)), self.setting.clone());
        let (binding, mut bindings) = (Arc::new(Binding { names, types, scorer }), self.bindings.write());
        bindings.insert(0, binding.clone());
        bindings.truncate(MOST_BINDINGS);
        Ok(binding)
    }
}
