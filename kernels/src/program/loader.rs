//! Builds what `loader.cuh` reads: the code of each shape, and the words of each output.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fmt::Write;
use std::sync::Arc;

use arrow::datatypes::DataType;

use super::codegen::{Words, c_type, expression, same_expression};
use super::cpu::Evaluator;
use super::gpu::Run;
use super::{Functions, NodeId, Op, Program};
use crate::column::{Batch, device_bits};
use crate::gpu::{Buffer, Gpu, Grid, Kernel, Source};
use crate::{Device, Error, Result};

const NO_FAULT: u64 = u64::MAX;
/// Loads in flight for each thread, where a shape is small enough to be repeated in the code.
const DEPTH: usize = 4;
const SMALL_SHAPE_NODES: usize = 6;
const SMALL_SHAPE_COLUMNS: usize = 2;
/// With fewer outputs than this, a shape's loop is not worth unrolling.
const MANY_OUTPUTS: usize = 8;

struct Entry {
    shape: usize,
    words: Vec<u64>,
    nullable: bool,
}

/// A program, ready to feed a kernel.
pub(crate) struct Loader<'a> {
    gpu: &'a Gpu,
    functions: &'a dyn Functions,
    /// Has no barriers: its inputs are the device columns of `batch`.
    program: Program,
    batch: Batch,
    source: String,
    shapes: usize,
    entries: Vec<Entry>,
    tables: Vec<Arc<Buffer>>,
    /// The `Arena` of strings.cuh, if any output needs it.
    pub(super) arena: Option<Buffer>,
}

/// One panel of all the outputs, on the device, and all that it points to.
pub(crate) struct ResidentProgram {
    pub words: Buffer,
    _batch: Batch,
    _tables: Vec<Arc<Buffer>>,
}

impl<'a> Loader<'a> {
    pub fn new(gpu: &'a Gpu, functions: &'a dyn Functions, program: &'a Program, batch: &'a Batch) -> Result<Self> {
        Run::new(&program.graph, gpu, functions, batch).loader(&program.outputs)
    }

    pub(super) fn generate(gpu: &'a Gpu, functions: &'a dyn Functions, program: Program, batch: Batch) -> Result<Self> {
        // Sorted by their code, so that the order of the columns does not change the source.
        let mut shapes: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        let (mut entries, mut tables) = (Vec::with_capacity(program.outputs.len()), Vec::new());
        let mut arena = None;
        for run in program.outputs.chunk_by(|&a, &b| alike(&program, &batch, a, b)) {
            let (first, mut run_code) = (entries.len(), None);
            for &root in run {
                let (code, mut words, nullable) = shape(&program, &batch, root, run_code.is_some())?;
                for (word, table) in &words.tables {
                    let table = gpu.put(table)?;
                    words.words[*word] = table.address();
                    tables.push(Arc::new(table));
                }
                for &word in &words.arenas {
                    words.words[word] = match &arena {
                        Some(arena) => arena,
                        None => arena.insert(gpu.allocate_filled(3 * 8, 0)?),
                    }
                    .address();
                }
                run_code.get_or_insert(code);
                entries.push(Entry { shape: 0, words: words.words, nullable });
            }
            shapes.entry(run_code.unwrap_or_default()).or_default().extend(first..entries.len());
        }
        let (mut source, mut visits) = (String::new(), String::new());
        for (number, (code, outputs)) in shapes.iter().enumerate() {
            let many = outputs.len() >= MANY_OUTPUTS;
            let _ = writeln!(source, "struct Shape{number} {{\nenum {{ MANY = {many} }};\n{code}}};");
            let _ = write!(visits, " visit(Shape{number}(), {number});");
            outputs.iter().for_each(|&output| entries[output].shape = number);
        }
        let _ = writeln!(
            source,
            "constexpr int SHAPES = {};\n\
             template <class Visit> INLINE void for_each_shape(Visit visit) {{{visits} }}",
            shapes.len()
        );
        Ok(Loader { gpu, functions, program, batch, source, shapes: shapes.len(), entries, tables, arena })
    }

    pub fn rows(&self) -> usize {
        self.batch.rows
    }

    pub fn width(&self) -> usize {
        self.entries.len()
    }

    /// Each output's type, and whether it can be NULL.
    pub fn types(&self) -> impl Iterator<Item = (&DataType, bool)> {
        let numbered = self.entries.iter().enumerate();
        numbered.map(|(index, entry)| (self.program.output_type(index), entry.nullable))
    }

    /// All that an output's views may point into, but for the arena.
    pub(super) fn heaps(&self, output: usize) -> Vec<Arc<Buffer>> {
        let read = self.program.graph.columns_read(&self.program.outputs[output..=output]);
        let columns = read.into_iter().filter_map(|column| self.batch.columns[column].device().ok());
        columns.flat_map(|column| &column.heaps).chain(&self.tables).cloned().collect()
    }

    /// The float type that holds every output.
    pub fn real(&self) -> DataType {
        match self.types().all(|(t, _)| *t == DataType::Float32) {
            true => DataType::Float32,
            false => DataType::Float64,
        }
    }

    /// `settings` are declarations that the kernel's source expects.
    pub fn kernel(&self, source: Source, settings: &str, name: &CStr) -> Result<Kernel> {
        let real = c_type(&self.real()).unwrap_or_default();
        let generated = format!("typedef {real} Real;\n{settings}\n{}", self.source);
        self.gpu.kernel(source, &generated, name)
    }

    /// One panel of all the outputs.
    pub fn whole(&self) -> [Vec<usize>; 1] {
        [(0..self.width()).collect()]
    }

    /// Runs a kernel whose parameters are the program, the number of rows, and then `arguments`.
    /// A panel lists outputs; the kernel knows each by its position in the list.
    ///
    /// # Safety
    /// As for [`Gpu::launch`].
    pub unsafe fn launch(&self, kernel: Kernel, grid: Grid, panels: &[Vec<usize>], arguments: &[u64]) -> Result<()> {
        let program = self.upload(panels)?;
        let arguments = [&[program.address(), self.rows() as u64], arguments].concat();
        // SAFETY: the words address the columns of `self.batch`; the caller vouches for the rest.
        unsafe { self.gpu.launch(kernel, grid, &arguments)? };
        match self.gpu.get_first::<u64>(&program, 1)?[0] {
            NO_FAULT => Ok(()),
            row => Err(self.explain_fault(row as u32).unwrap_or_else(|error| error)),
        }
    }

    fn upload(&self, panels: &[Vec<usize>]) -> Result<Buffer> {
        let mut words = vec![NO_FAULT; 1 + panels.len()];
        for (number, panel) in panels.iter().enumerate() {
            words[1 + number] = words.len() as u64;
            words.extend(self.panel_words(panel));
        }
        self.gpu.put(&words)
    }

    /// For a kernel that runs many times on rows which an earlier pass has found free of faults.
    pub fn into_resident(self) -> Result<ResidentProgram> {
        Ok(ResidentProgram { words: self.upload(&self.whole())?, _batch: self.batch, _tables: self.tables })
    }

    /// Where each shape's entries begin, by count and then by word; then the entries.
    fn panel_words(&self, panel: &[usize]) -> Vec<u64> {
        let mut members: Vec<(usize, &Entry)> = panel.iter().map(|&output| &self.entries[output]).enumerate().collect();
        members.sort_by_key(|(_, entry)| entry.shape);
        let mut words = vec![0; 2 * self.shapes + 1];
        let mut next = 0;
        for shape in 0..self.shapes {
            words[self.shapes + 1 + shape] = words.len() as u64;
            while let Some((position, entry)) = members.get(next).filter(|m| m.1.shape == shape) {
                words.push(*position as u64);
                words.extend(&entry.words[1..]);
                next += 1;
            }
            words[shape + 1] = next as u64;
        }
        words
    }

    /// A kernel says only which row failed. The CPU runs that row again, so that both devices
    /// give the same message.
    fn explain_fault(&self, row: u32) -> Result<Error> {
        let culprit = self.batch.take(&Device::Gpu(self.gpu.clone()), vec![row])?;
        Evaluator::new(&self.program, self.functions).block(&culprit.download(self.gpu)?, 0..1)?;
        Ok(Error::Data(
            "a value lies within rounding of the edge of a function's domain, and falls outside \
             it on the GPU"
                .into(),
        ))
    }
}

/// Whether two outputs are the same short chain of operations, each on its own column.
fn alike(program: &Program, batch: &Batch, a: NodeId, b: NodeId) -> bool {
    let graph = &program.graph;
    let layout = |id| {
        let column = batch.columns[graph.column(id)?].device().ok()?;
        Some((column.validity.is_some(), column.bits))
    };
    same_expression(&graph[a], &graph[b])
        && layout(a) == layout(b)
        && graph[a].args.iter().zip(&graph[b].args).all(|(&a, &b)| alike(program, batch, a, b))
}

/// The code and the words for one output, and whether it can be NULL.
fn shape(program: &Program, batch: &Batch, root: NodeId, without_code: bool) -> Result<(String, Words, bool)> {
    let graph = &program.graph;
    // Numbered in the order of first use, so that like expressions get the same code.
    let (mut order, mut pending) = (Vec::new(), vec![root]);
    while let Some(&id) = pending.last() {
        match graph[id].args.iter().find(|arg| !order.contains(*arg)) {
            Some(&arg) => pending.push(arg),
            None => order.extend(pending.pop()),
        }
    }

    let mut words = Words { words: Vec::with_capacity(8), without_code, ..Words::default() };
    words.words.push(0);
    let (mut fields, mut loads, mut body) = (String::new(), Vec::new(), String::new());
    let mut nullable: Vec<bool> = Vec::new();
    for (number, &id) in order.iter().enumerate() {
        let node = &graph[id];
        let code = if let Op::Input(column) = node.op {
            let column = batch.columns[column].device()?;
            let t = c_type(&column.data_type).unwrap_or_default();
            let addresses = column.addresses().into_iter().filter(|&address| address != 0);
            let addresses: Vec<String> = addresses.map(|a| words.add("u64", &[a])).collect();
            let entries = column.entries.as_ref().map(|entries| words.add("u64", &[entries.address()]));
            nullable.push(column.validity.is_some());
            if without_code {
                continue;
            }
            let _ = write!(fields, " Loaded<{t}> c{number};");
            let valid = addresses.get(1).map_or("15".into(), |validity| format!("load_nibble({validity}, rows.first)"));
            loads.push(match t {
                "Text" => format!(
                    "load_texts<{}>({}, {}, {valid}, rows)",
                    entries.is_some(),
                    addresses[0],
                    entries.as_deref().unwrap_or("0")
                ),
                "List" => format!("load_lists({}, {valid}, rows)", addresses[0]),
                _ => format!("load_column<{t}>({}, rows)", addresses.join(", ")),
            });
            format!("in.c{number}[i]")
        } else {
            let numbers = node.args.iter().flat_map(|arg| order.iter().position(|id| id == arg));
            let (names, nulls): (Vec<_>, Vec<_>) = numbers.map(|n| (format!("n{n}"), nullable[n])).unzip();
            nullable.push(graph.can_be_null(id, &nulls));
            expression(graph, id, &names, &mut words)
                .ok_or_else(|| Error::Internal(format!("no kernel computes {:?}", node.op)))?
        };
        if !without_code {
            let _ = writeln!(body, "  auto n{number} = {code};");
        }
    }
    if without_code {
        return Ok((String::new(), words, nullable[order.len() - 1]));
    }
    let small = order.len() <= SMALL_SHAPE_NODES
        && loads.len() <= SMALL_SHAPE_COLUMNS
        && order.iter().all(|&id| device_bits(graph.data_type(id)) < Some(128));
    let code = format!(
        "enum {{ WORDS = {}, DEPTH = {} }};\n\
         struct Inputs {{{fields} }};\n\
         static INLINE Inputs load(Words w, Rows rows) {{ return {{{}}}; }}\n\
         static INLINE auto evaluate(Words w, const Inputs& in, int i) {{\n{body}  return n{};\n}}\n",
        words.words.len(),
        if small { DEPTH } else { 1 },
        loads.join(", "),
        order.len() - 1,
    );
    Ok((code, words, nullable[order.len() - 1]))
}
