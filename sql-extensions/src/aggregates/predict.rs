//! The scalar `predict`, where each row brings its own model.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, UInt32Array, new_null_array};
use datafusion::arrow::compute::{cast, interleave, take_arrays};
use datafusion::arrow::datatypes::{DataType, Field, Fields};
use datafusion::common::{Result, exec_datafusion_err, exec_err, plan_err};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility};
use parking_lot::RwLock;
use warpframe_kernels::column::Batch;
use warpframe_kernels::program::Program;
use warpframe_models::options::Options;
use warpframe_models::{Application, Model, PREDICT_OPTIONS};

use super::fit::UNNAMED;
use crate::expressions::{identified_by_name, on_cpu};
use crate::external;

/// Past this many bytes of files, the models that have been opened are forgotten.
const MOST_OPEN_BYTES: usize = 256 << 20;

#[derive(Default)]
struct Opened {
    /// The features' types, which the programs are for.
    types: Vec<DataType>,
    programs: HashMap<Box<[u8]>, Arc<Program>>,
    bytes: usize,
}

pub(crate) struct Predict {
    name: String,
    signature: Signature,
    /// Of the features that are plain columns.
    names: Vec<Option<String>>,
    opened: RwLock<Opened>,
}

identified_by_name!(Predict);

impl Predict {
    pub(super) fn new(names: Vec<Option<String>>) -> Predict {
        Predict {
            name: format!("(predict from {names:?})"),
            signature: Signature::variadic_any(Volatility::Immutable),
            names,
            opened: RwLock::default(),
        }
    }

    /// A plain column binds by its name, and anything else by its place.
    fn bind(&self, model: &Model, types: &[DataType]) -> Result<Program> {
        let inputs = &model.known_inputs();
        if inputs.len() != types.len() {
            return exec_err!(
                "predict has {} features, and the model was fitted on {}: {}",
                types.len(),
                inputs.len(),
                inputs.join(", ")
            );
        }
        let field = |((given, usual), data_type): ((&Option<String>, &&str), &DataType)| {
            let name = match given
                .as_ref()
                .map(|given| (given, inputs.iter().find(|input| input.eq_ignore_ascii_case(given))))
            {
                Some((_, Some(input))) => input,
                Some((given, None)) if !usual.starts_with(UNNAMED) => {
                    return exec_err!("predict has column \"{given}\" where the model was fitted on \"{usual}\"");
                }
                _ => usual,
            };
            Ok(Field::new(*name, data_type.clone(), true))
        };
        let fields: Fields = self.names.iter().zip(inputs).zip(types).map(field).collect::<Result<_>>()?;
        // No input has this name, so nothing clashes with it.
        let output = vec![("output".to_owned(), warpframe_models::options::Value::Text(UNNAMED.into()))];
        let how = Application::Predict(Options::check("predict", PREDICT_OPTIONS, output).map_err(external)?);
        let program = model.apply(&how, &fields).map_err(external)?.program;
        Ok(program.graph.program(&program.outputs[types.len()..=types.len()]))
    }

    fn open(&self, file: &[u8], types: &[DataType]) -> Result<Arc<Program>> {
        if let Some(program) = Some(self.opened.read())
            .filter(|opened| opened.types == types)
            .and_then(|opened| opened.programs.get(file).cloned())
        {
            return Ok(program);
        }
        let model = Model::from_file(file).map_err(|why| exec_datafusion_err!("predict cannot read a model: {why}"))?;
        let (program, mut opened) = (Arc::new(self.bind(&model, types)?), self.opened.write());
        if opened.types != types || opened.bytes > MOST_OPEN_BYTES {
            *opened = Opened { types: types.to_vec(), ..Opened::default() };
        }
        opened.bytes += file.len();
        opened.programs.insert(file.into(), program.clone());
        Ok(program)
    }
}

impl ScalarUDFImpl for Predict {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        match &types[0] {
            DataType::Struct(fields)
                if let [file, prediction] = &fields[..]
                    && file.name() == "file"
                    && file.data_type().is_binary() =>
            {
                Ok(prediction.data_type().clone())
            }
            other => {
                plan_err!("predict's first argument must be a model from fit_<algorithm>, not a value of type {other}")
            }
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (rows, returns) = (call.number_rows, call.return_field.data_type());
        let mut features: Vec<ArrayRef> =
            call.args.into_iter().map(|value| value.into_array(rows)).collect::<Result<_>>()?;
        let (models, types) =
            (features.remove(0), Vec::from_iter(features.iter().map(|column| column.data_type().clone())));
        let (files, mut users) =
            (cast(models.as_struct().column(0), &DataType::BinaryView)?, Vec::<(&[u8], Vec<u32>)>::new());
        // A join repeats a model without copying it, so rows are told apart by where their files lie.
        let (mut by_address, mut places) = (HashMap::new(), vec![(0, 0); rows]);
        for (row, file) in files
            .as_binary_view()
            .iter()
            .enumerate()
            .filter_map(|(row, file)| Some((row, file.filter(|_| models.is_valid(row))?)))
        {
            let model = *by_address.entry((file.as_ptr(), file.len())).or_insert(users.len());
            users.resize_with(users.len().max(model + 1), || (file, Vec::new()));
            places[row] = (model + 1, users[model].1.len());
            users[model].1.push(row as u32);
        }
        let mut results = vec![new_null_array(returns, 1)];
        for (file, own) in users {
            let batch = Batch::of_arrays(own.len(), take_arrays(&features, &UInt32Array::from(own), None)?);
            let predicted =
                self.open(file, &types)?.run(on_cpu(), &batch).and_then(|result| result.arrays()).map_err(external)?;
            results.push(cast(&predicted[0], returns)?);
        }
        Ok(ColumnarValue::Array(interleave(
            &Vec::from_iter(results.iter().map(|result| &**result as &dyn Array)),
            &places,
        )?))
    }
}
