//! Runs a row program on host rows, in the way that is quickest for their number.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::SessionState;
use warpframe_kernels::column::Batch;
use warpframe_kernels::gpu::Gpu;
use warpframe_kernels::program::{Cell, Functions, OneRow, Program, Runtime};
use warpframe_kernels::{Device, Error};

use super::apart_from_fits;
use crate::devices::{Choice, Devices};
use crate::expressions::SessionFunctions;
use crate::{DeviceChoice, Settings, external};

/// Up to this many rows are quicker one by one than as arrays.
const MOST_SINGLE_ROWS: usize = 8;
/// The device holds about this much input at a time.
const GPU_PIECE_BYTES: usize = 256 << 20;

/// What scoring needs of a session, as that was at one moment.
#[derive(Clone)]
pub(super) struct Setting {
    functions: Arc<dyn Functions>,
    devices: Arc<Devices>,
    settings: Settings,
}

impl Setting {
    pub fn new(state: &SessionState, devices: Arc<Devices>) -> Setting {
        let functions = Arc::new(SessionFunctions(state.task_ctx()));
        Setting { functions, devices, settings: Settings::of(state.config_options()) }
    }
}

pub(super) struct Scorer {
    /// The input's columns that the programs read, with their types. They see no others.
    reads: Vec<usize>,
    types: Vec<DataType>,
    program: Program,
    one_row: OneRow,
    /// For placement, as in SQL.
    row_bytes: usize,
    effort: f64,
    gpu_obstacle: Option<String>,
    setting: Setting,
    pub schema: SchemaRef,
}

pub(super) fn cell_of(value: &ScalarValue) -> Cell {
    match value {
        ScalarValue::Float32(Some(x)) => Cell::Float((*x).into()),
        ScalarValue::Float64(Some(x)) => Cell::Float(*x),
        ScalarValue::Int32(Some(x)) => Cell::Integer((*x).into()),
        ScalarValue::Int64(Some(x)) => Cell::Integer(*x),
        ScalarValue::Boolean(Some(x)) => Cell::Boolean(*x),
        ScalarValue::Utf8(Some(text)) => Cell::Text(text.as_str().into()),
        _ if value.is_null() => Cell::Null,
        _ => value.to_array().map_or(Cell::Null, |array| Cell::of(&array, 0)),
    }
}

fn value_of(cell: Cell, data_type: &DataType) -> Result<ScalarValue> {
    Ok(match (cell, data_type) {
        (Cell::Float(x), DataType::Float32) => (x as f32).into(),
        (Cell::Float(x), _) => x.into(),
        (Cell::Integer(x), DataType::Int32) => (x as i32).into(),
        (Cell::Integer(x), _) => x.into(),
        (Cell::Boolean(x), _) => x.into(),
        (other, _) => ScalarValue::try_from_array(&other.to_array(data_type).map_err(external)?, 0)?,
    })
}

fn joined(pieces: Vec<Vec<ArrayRef>>) -> Result<Vec<ArrayRef>, Error> {
    let column = |at: usize| concat(&pieces.iter().map(|piece| &*piece[at]).collect::<Vec<&dyn Array>>());
    Ok((0..pieces[0].len()).map(column).collect::<Result<_, _>>()?)
}

impl Scorer {
    /// `types` are those of the program's input, and `schema` is its output's.
    pub fn new(program: &Program, types: &[DataType], schema: SchemaRef, setting: Setting) -> Scorer {
        let reads = program.columns_read();
        let (program, types) = (program.narrowed(&reads), Vec::from_iter(reads.iter().map(|&at| types[at].clone())));
        Scorer {
            one_row: OneRow::new(&program),
            row_bytes: types.iter().map(|data_type| data_type.primitive_width().unwrap_or(16)).sum::<usize>().max(1),
            effort: program.model_effort(),
            gpu_obstacle: program.gpu_obstacle(),
            reads,
            types,
            program,
            setting,
            schema,
        }
    }

    /// Always on the CPU.
    pub fn row(&self, input: impl Fn(usize) -> Cell) -> Result<Vec<ScalarValue>> {
        let Ok(cells) = self.one_row.run(&*self.setting.functions, |at| input(self.reads[at])) else {
            let arrays = self.reads.iter().zip(&self.types).map(|(&at, data_type)| input(at).to_array(data_type));
            let outputs = arrays.collect::<Result<_, _>>().and_then(|arrays| self.on(Device::Cpu, 1, arrays));
            return outputs.map_err(external)?.iter().map(|array| ScalarValue::try_from_array(array, 0)).collect();
        };
        cells.into_iter().zip(self.schema.fields()).map(|(cell, field)| value_of(cell, field.data_type())).collect()
    }

    /// Whether [`Scorer::batch`] is done too soon to be worth another thread.
    pub fn is_quick(&self, rows: usize) -> bool {
        rows <= MOST_SINGLE_ROWS && self.setting.settings.effective_device() != DeviceChoice::Gpu
    }

    pub fn batch(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let rows = batch.num_rows();
        let quickly = (rows > 0 && self.is_quick(rows)).then(|| self.one_by_one(batch).ok()).flatten();
        let outputs = match quickly {
            Some(outputs) => outputs,
            None => self.as_arrays(rows, self.reads.iter().map(|&at| batch.column(at).clone()).collect())?,
        };
        Batch::of_arrays(rows, outputs).to_record_batch(self.schema.clone()).map_err(external)
    }

    fn one_by_one(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>, Error> {
        let row = |row: usize| {
            let cells = self.one_row.run(&*self.setting.functions, |at| Cell::of(batch.column(self.reads[at]), row))?;
            cells.iter().zip(self.schema.fields()).map(|(cell, field)| cell.to_array(field.data_type())).collect()
        };
        joined((0..batch.num_rows()).map(row).collect::<Result<_, _>>()?)
    }

    fn as_arrays(&self, rows: usize, arrays: Vec<ArrayRef>) -> Result<Vec<ArrayRef>> {
        let Setting { devices, settings, .. } = &self.setting;
        let choice = match &self.gpu_obstacle {
            Some(obstacle) => Choice::Cpu(obstacle.clone()),
            None => match devices.settled(settings, false) {
                Some(choice) => choice?,
                None => devices.by_size(settings, (rows * self.row_bytes) as f64 * self.effort, (0.0, false), true),
            },
        };
        let on_cpu = |arrays| match self.program.is_one_block(rows) {
            true => self.on(Device::Cpu, rows, arrays),
            false => apart_from_fits(|| self.on(Device::Cpu, rows, arrays)),
        };
        let outputs = match choice {
            Choice::Cpu(why) if settings.require_gpu => {
                return datafusion::common::plan_err!(
                    "warpframe.require_gpu is on, but the model would run on the CPU: {why}"
                );
            }
            Choice::Gpu(gpu) if rows > 0 => match apart_from_fits(|| self.on_gpu(&gpu, rows, &arrays)) {
                Err(error) if error.is_device_full() && !settings.require_gpu => on_cpu(arrays),
                outputs => outputs,
            },
            _ => on_cpu(arrays),
        };
        outputs.map_err(external)
    }

    fn on_gpu(&self, gpu: &Gpu, rows: usize, arrays: &[ArrayRef]) -> Result<Vec<ArrayRef>, Error> {
        let size = (GPU_PIECE_BYTES.min(gpu.memory_limit() / 8) / self.row_bytes).max(1);
        let piece = |first: usize| {
            let rows = size.min(rows - first);
            self.on(Device::Gpu(gpu.clone()), rows, arrays.iter().map(|array| array.slice(first, rows)).collect())
        };
        joined((0..rows).step_by(size).map(piece).collect::<Result<_, _>>()?)
    }

    fn on(&self, device: Device, rows: usize, arrays: Vec<ArrayRef>) -> Result<Vec<ArrayRef>, Error> {
        let mut batch = Batch::of_arrays(rows, arrays);
        if let Device::Gpu(gpu) = &device {
            batch = batch.upload(gpu)?;
        }
        let runtime = Runtime { device, functions: self.setting.functions.clone(), host: None };
        self.program.run(&runtime, &batch)?.fetch(&runtime.device)
    }
}
