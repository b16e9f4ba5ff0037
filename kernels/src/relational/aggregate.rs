//! GROUP BY. A filter below it becomes a mask, and the arguments are computed as they are summed.

use std::sync::Arc;

use arrow::datatypes::DataType::{self, Float64, Int32};

use super::accumulate::{Fold, Grouping};
use super::groups::{Groups, Table};
use super::sheet::Sheet;
use super::{Judge, Site, judged, quantiles, spreads};
use crate::Result;
use crate::column::{Batch, DeviceColumn, Indices, device_bits};
use crate::program::{Comparison, NodeId, Op, Program};
use crate::ranking::Scoring;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Count,
    Sum,
    Mean,
    Least,
    Most,
    /// With one argument, the variance.
    Covariance {
        of_sample: bool,
    },
    Deviation {
        of_sample: bool,
    },
    Correlation,
    Median,
    Quantile(f64),
    /// Of two labels, by the measure's judge.
    Judged,
    /// Of a label and a Float64 score, where the judge says which label is positive.
    Scored(Scoring),
}

#[derive(Clone, Debug)]
pub struct Measure {
    pub function: Function,
    /// Outputs of the program. A row with a NULL among them does not count.
    pub arguments: Vec<usize>,
    pub distinct: bool,
    pub returns: DataType,
    pub judge: Option<Arc<dyn Judge>>,
}

/// It gives the keys and then the measures, with the groups in the order of their first rows.
#[derive(Clone, Debug)]
pub struct Aggregation {
    /// The first outputs of the program are the keys.
    pub keys: usize,
    pub measures: Vec<Measure>,
}

/// The state of one aggregation.
pub(super) struct Work<'a> {
    pub site: Site<'a>,
    pub grouping: Grouping,
    pub rows: Sheet,
    /// Has a row for each group.
    pub groups: Sheet,
    /// Folds that are yet to be found, each with the column of `groups` that it will be.
    waiting: Vec<(NodeId, Fold, NodeId)>,
    one: NodeId,
}

impl Work<'_> {
    /// A column of `groups` that the next [`Work::run_folds`] fills. No other may be added before then.
    pub fn fold(&mut self, mut node: NodeId, fold: Fold) -> NodeId {
        if fold == Fold::Count && !self.rows.may_be_null(node) && self.rows.graph[node].args.is_empty() {
            node = self.one;
        }
        if let Some(same) = self.waiting.iter().find(|other| other.0 == node && other.1 == fold) {
            return same.2;
        }
        let data_type = match &fold {
            Fold::Count => &DataType::Int64,
            Fold::Sum(data_type) => data_type,
            Fold::Most | Fold::Least => self.rows.graph.data_type(node),
        };
        let column = self.groups.graph.input(self.groups.batch.columns.len() + self.waiting.len(), data_type.clone());
        self.waiting.push((node, fold, column));
        column
    }

    /// The count of a node that some other fold computes too, and so finds the errors of.
    pub fn count(&mut self, node: NodeId) -> NodeId {
        self.fold(if self.rows.may_be_null(node) { node } else { self.one }, Fold::Count)
    }

    pub fn run_folds(&mut self) -> Result<()> {
        let folds: Vec<_> = self.waiting.drain(..).map(|(node, fold, _)| (node, fold)).collect();
        let columns = self.grouping.fold(self.site, &self.rows, &folds)?;
        self.groups.batch.columns.extend(columns.into_iter().map(Into::into));
        Ok(())
    }

    /// Each row's group.
    pub fn numbers(&self) -> Result<Indices> {
        let count = self.rows.batch.rows;
        let zeros =
            || Ok(Indices { column: DeviceColumn::zeros(self.site.gpu, &DataType::UInt32, count, false)?, count });
        self.grouping.numbers.clone().map_or_else(zeros, Ok)
    }

    /// Values that are NULL in the rows that the mask leaves out, unless they are columns already.
    fn evaluate(
        rows: &mut Sheet,
        site: Site,
        mask: &Option<DeviceColumn>,
        nodes: &[NodeId],
    ) -> Result<Vec<DeviceColumn>> {
        let mask = mask.clone().map(|mask| rows.column(mask));
        let masked = |&node: &NodeId| {
            mask.filter(|_| rows.graph.column(node).is_none()).map_or(node, |mask| rows.graph.only_if(mask, node))
        };
        let nodes: Vec<NodeId> = nodes.iter().map(masked).collect();
        rows.run(site, &nodes)
    }

    pub fn values(&mut self, nodes: &[NodeId]) -> Result<Vec<DeviceColumn>> {
        Work::evaluate(&mut self.rows, self.site, &self.grouping.mask, nodes)
    }

    /// The measure's arguments, all NULL in the rows that do not count.
    fn arguments(&mut self, measure: &Measure, outputs: &[NodeId]) -> Result<Vec<NodeId>> {
        let nodes: Vec<NodeId> = measure.arguments.iter().map(|&output| outputs[output]).collect();
        let mut conditions = Vec::new();
        if nodes.len() > 1 {
            conditions.extend(nodes.iter().map(|&node| self.rows.is_not_null(node)));
        }
        if measure.distinct {
            let mut keys = self.values(&nodes)?;
            keys.extend(self.grouping.numbers.iter().map(|numbers| numbers.column.clone()));
            let table = Table::new(self.site.gpu, &keys, self.rows.batch.rows, self.grouping.mask.as_ref(), false, 0)?;
            conditions.push(self.rows.column(table.first_rows(self.site.gpu)?));
        }
        let condition = conditions.into_iter().reduce(|a, b| self.rows.logic(Op::And, &[a, b]));
        Ok(nodes
            .into_iter()
            .map(|node| condition.map_or(node, |condition| self.rows.graph.only_if(condition, node)))
            .collect())
    }

    /// The result of a measure that one pass finds, in `groups`.
    fn start(&mut self, measure: &Measure, mut node: NodeId) -> Option<NodeId> {
        let data_type = self.rows.graph.data_type(node).clone();
        let fold = match (measure.function, &data_type, device_bits(&data_type)?) {
            (Function::Count, ..) => {
                let count = self.fold(node, Fold::Count);
                return Some(self.groups.graph.cast(count, measure.returns.clone()));
            }
            (Function::Sum | Function::Mean, &DataType::Decimal128(digits, scale), _) => {
                Fold::Sum(DataType::Decimal128((digits + 10).min(38), scale))
            }
            (Function::Sum | Function::Mean, ..) => Fold::Sum(data_type),
            (Function::Least | Function::Most, _, bits @ ..=64) => {
                node = if bits < 32 { self.rows.graph.cast(node, Int32) } else { node };
                if measure.function == Function::Most { Fold::Most } else { Fold::Least }
            }
            _ => return None,
        };
        let found = self.fold(node, fold);
        if measure.function == Function::Mean {
            let count = self.count(node);
            return Some(self.groups.mean(found, count, &measure.returns));
        }
        let found = self.groups.graph.cast(found, measure.returns.clone());
        if self.grouping.numbers.is_some() && !self.rows.may_be_null(node) {
            return Some(found);
        }
        let count = self.count(node);
        Some(self.groups.only_above(count, 0, found))
    }
}

impl Aggregation {
    /// The rows are those of `batch` for which `condition` is true.
    pub fn run(&self, site: Site, condition: Option<&Program>, program: &Program, batch: Batch) -> Result<Batch> {
        let (gpu, mut mask, mut rows) = (site.gpu, None, Sheet { graph: program.graph.clone(), batch });
        if let Some(condition) = condition {
            let mut graph = condition.graph.clone();
            let yes = graph.literal(Arc::new(arrow::array::BooleanArray::from(vec![true])));
            let holds = graph.compare(Comparison::NotDistinct, condition.outputs[0], yes);
            mask = site.run(&graph.program(&[holds]), &rows.batch)?.pop();
        }
        if let Some(mask) = mask.take_if(|_| !program.graph.can_be_masked(&program.outputs)) {
            let read = program.columns_read();
            let kept = Indices::where_true(gpu, &mask, rows.batch.rows)?.of(gpu, rows.batch.project(&read).columns)?;
            return self.run(site, None, &program.narrowed(&read), kept);
        }

        let (mut columns, mut numbers, mut count) = (Vec::new(), None, 1);
        if self.keys > 0 {
            let keys = Work::evaluate(&mut rows, site, &mask, &program.outputs[..self.keys])?;
            let groups = Groups::new(gpu, &keys, rows.batch.rows, mask.as_ref())?;
            columns = groups.firsts.of(gpu, keys.into_iter().map(Into::into).collect())?.columns;
            (numbers, count) = (Some(groups.numbers), groups.firsts.count);
        }
        let (one, grouping) = (rows.integer(1), Grouping { mask, numbers, count });
        let mut work = Work { site, grouping, rows, groups: Sheet::new(count), waiting: Vec::new(), one };
        let arguments = self.measures.iter().map(|measure| work.arguments(measure, &program.outputs));
        let arguments: Vec<Vec<NodeId>> = arguments.collect::<Result<_>>()?;
        let measures = || self.measures.iter().zip(&arguments);
        let started: Vec<_> = measures().map(|(measure, nodes)| work.start(measure, nodes[0])).collect();
        work.run_folds()?;
        let finish =
            |((measure, nodes), result): ((&Measure, &Vec<NodeId>), Option<NodeId>)| match (result, measure.function) {
                (Some(result), _) => Ok(result),
                (_, Function::Covariance { .. } | Function::Deviation { .. } | Function::Correlation) => {
                    let nodes: Vec<NodeId> = nodes.iter().map(|&node| work.rows.graph.cast(node, Float64)).collect();
                    spreads::find(&mut work, measure.function, &nodes)
                }
                (_, function) if let Some(judge) = &measure.judge => judged::find(&mut work, function, &**judge, nodes),
                _ => quantiles::find(&mut work, measure, nodes[0]),
            };
        let results: Vec<NodeId> = measures().zip(started).map(finish).collect::<Result<_>>()?;
        columns.extend(work.groups.run(site, &results)?.into_iter().map(Into::into));
        Ok(Batch { rows: count, columns })
    }
}
