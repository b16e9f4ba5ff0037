//! The operators that stand in for DataFusion's relational ones on the GPU.

use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use warpframe_kernels::Error;
use warpframe_kernels::column::Batch;
use warpframe_kernels::relational::{Aggregation, Join, Keep, Site, Sort, Window};

use super::input::or_failure;
use super::join_filter::JoinFilter;
use super::{Batches, Demand, Flow, Input, Operator, Rows, Run};
use crate::external;
use crate::failure::{is_device_full, kernel_cause};

#[derive(Clone, Debug)]
pub(crate) enum Work {
    /// The row program gives the keys and the arguments.
    Aggregate(Aggregation, Rows),
    Join(Join),
    Sort(Sort),
    /// One after another.
    Windows(Vec<Window>),
    Limit {
        skip: usize,
        fetch: usize,
    },
    Union,
}

#[derive(Clone, Debug)]
pub(crate) struct Relational {
    pub work: Work,
    pub details: String,
}

impl Relational {
    /// The same, taking on the filter and projection below it, if it can.
    pub fn absorbing(&self, below: &Rows) -> Option<Relational> {
        let Work::Aggregate(aggregation, own) = &self.work else { return None };
        let details = format!("{}, {}", self.details, below.details());
        let work = Work::Aggregate(aggregation.clone(), below.then(own));
        Some(Relational { work, details }).filter(|fused| !own.filters() && fused.gpu_obstacle().is_none())
    }

    /// The same with only these of its columns, if that spares it work.
    pub fn selecting(&self, columns: &[usize]) -> Option<Relational> {
        let Work::Join(join) = &self.work else { return None };
        let columns = columns.iter().map(|&column| join.columns[column]).collect();
        Some(Relational { work: Work::Join(Join { columns, ..join.clone() }), details: self.details.clone() })
    }

    /// The batches of each input. They are read together, unless one can spare the other some of its work.
    async fn collect(&self, input: Input, run: &Arc<Run>) -> Result<Vec<Vec<Batch>>> {
        let filter = if let Work::Join(join) = &self.work { JoinFilter::of(join, &input.plans) } else { None };
        let mut reads: Vec<_> = input.each().map(|input| input.at_least_one_batch(run.clone())).collect();
        let Some(filter) = filter else { return try_join_all(reads).await };
        let (side, first) = (filter.side, reads.remove(1 - filter.side).await?);
        let narrow = move |run: &Run| {
            let whole = Batch::concat(run.gpu()?, first).map_err(external)?;
            filter.apply(run, &whole).map(|()| vec![whole])
        };
        let mut both = vec![run.blocking(narrow).await?];
        both.insert(side, reads.remove(0).await?);
        Ok(both)
    }

    fn apply(&self, run: &Run, inputs: Vec<Vec<Batch>>) -> Result<Vec<Batch>> {
        let site = Site { gpu: run.gpu()?, functions: &*run.runtime.functions };
        let mut inputs = inputs.into_iter();
        let mut whole = || Batch::concat(site.gpu, inputs.next().unwrap_or_default()).map_err(external);
        let batch = match &self.work {
            Work::Aggregate(aggregation, rows) => aggregation.run(site, rows.condition(), rows.program(), whole()?),
            Work::Join(join) => join.run(site, [whole()?, whole()?], &run.watch),
            Work::Sort(sort) => sort.run(site, whole()?),
            Work::Windows(windows) => windows.iter().try_fold(whole()?, |batch, window| window.run(site, batch)),
            Work::Union | Work::Limit { .. } => return Ok(inputs.flatten().collect()),
        };
        Ok(vec![batch.map_err(external)?])
    }
}

/// It stops reading once it has its rows.
fn limited(batches: Batches, run: Arc<Run>, skip: usize, fetch: usize) -> Batches {
    let step = move |(mut batches, skip, fetch): (Batches, usize, usize)| {
        let run = run.clone();
        async move {
            let Some(batch) = (if fetch > 0 { batches.try_next().await? } else { None }) else { return Ok(None) };
            let still_to_skip = skip.saturating_sub(batch.rows);
            let kept = run.blocking(move |run| batch.sliced(run.gpu()?, skip, fetch).map_err(external)).await?;
            let rest = (batches, still_to_skip, fetch - kept.rows);
            Ok(Some((kept, rest)))
        }
    };
    stream::try_unfold((batches, skip, fetch), step).boxed()
}

impl Operator for Relational {
    fn name(&self) -> &'static str {
        match &self.work {
            Work::Aggregate(..) => "GroupExec",
            Work::Join(Join { keep: Keep::Pairs { .. }, .. }) => "JoinExec",
            Work::Join(_) => "MatchExec",
            Work::Sort(_) => "OrderExec",
            Work::Windows(_) => "WindowExec",
            Work::Limit { .. } => "LimitExec",
            Work::Union => "AppendExec",
        }
    }

    fn details(&self) -> String {
        self.details.clone()
    }

    fn flow(&self) -> Flow {
        Flow::Relational
    }

    fn gpu_obstacle(&self) -> Option<String> {
        match &self.work {
            Work::Aggregate(_, rows) => rows.gpu_obstacle(),
            Work::Join(join) => join.gpu_obstacle(),
            Work::Sort(sort) => sort.values.gpu_obstacle(),
            Work::Windows(windows) => windows.iter().find_map(|window| window.values.gpu_obstacle()),
            Work::Limit { .. } | Work::Union => None,
        }
    }

    fn start(self: Arc<Self>, input: Input, run: Arc<Run>) -> Batches {
        if let Work::Limit { skip, fetch } = self.work {
            return limited(input.stream(&run, Demand::OneAtATimeHere), run, skip, fetch);
        }
        let all = stream::once(async move {
            let inputs = self.collect(input, &run).await?;
            let batches = run.blocking(move |run| self.apply(run, inputs)).await?;
            Ok::<_, DataFusionError>(stream::iter(batches.into_iter().map(Ok)))
        });
        all.try_flatten().boxed()
    }
}

/// Plans for the CPU what the GPU has no room for.
#[derive(Clone)]
pub(crate) struct SecondChoice {
    pub replan: Arc<Replanner>,
    /// Which of the new plan's columns are wanted, if not all.
    pub columns: Option<Vec<usize>>,
}

type Replanner = dyn Fn(&Input) -> Result<Input> + Send + Sync;

impl std::fmt::Debug for SecondChoice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the CPU")
    }
}

fn is_lack_of_room(error: &DataFusionError) -> bool {
    is_device_full(error) || matches!(kernel_cause(error), Some(Error::TooManyRows))
}

/// The batches, unless the device runs out of room before the first.
pub(super) fn or_second_choice(mut batches: Batches, second: SecondChoice, input: Input, run: Arc<Run>) -> Batches {
    let chosen = async move {
        match batches.next().await {
            Some(Err(error)) if is_lack_of_room(&error) => {
                drop(batches);
                run.warn_of_fall_back();
                let on_host =
                    or_failure((second.replan)(&input).and_then(|input| input.gathered(&run, Demand::ToLearn)));
                on_host
                    .map_ok(move |batch| second.columns.as_ref().map(|columns| batch.project(columns)).unwrap_or(batch))
                    .boxed()
            }
            first => stream::iter(first).chain(batches).boxed(),
        }
    };
    stream::once(chosen).flatten().boxed()
}
