//! VALIDATE's options, and the folds that they ask for.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int32Array};
use arrow::datatypes::{Float64Type, Int32Type};
use warpframe_kernels::program::NodeId;

use super::fit::Fitting;
use crate::categories::Categories;
use crate::features::Source;
use crate::folds;
use crate::metrics::{SCORING, Scoring};
use crate::options::{Kind, MOST_TRIALS, OptionSpec, Options, SEED};
use crate::statistics::moments;
use crate::target::number;
use crate::{Result, refuse};

const CV: OptionSpec =
    OptionSpec::new(&["cv"], Kind::Between { least: 2, most: 1000, default: Some(5) }, "How many folds to score on.");
const TEST_SIZE: OptionSpec =
    OptionSpec::new(&["test_size"], Kind::Inside(None), "Score once, on this share of the rows, and not in folds.");
pub(super) const GROUPS: OptionSpec =
    OptionSpec::new(&["groups"], Kind::Text, "A column whose equal values stay in one fold.");
pub(super) const TIME: OptionSpec =
    OptionSpec::new(&["time"], Kind::Text, "A column by which each fold is scored on later rows than it learns from.");
const SHUFFLE: OptionSpec = OptionSpec::new(
    &["shuffle"],
    Kind::Flag(true),
    "Make the folds of random rows, or else of consecutive ones, whatever their classes.",
);
pub(super) const N_ITER: OptionSpec = OptionSpec::new(
    &["n_iter"],
    Kind::Between { least: 1, most: MOST_TRIALS as i64, default: None },
    "How many combinations of options to draw. By default all those of grids, or 10 if there is a distribution.",
);
pub const VALIDATE_OPTIONS: &[OptionSpec] = &[CV, TEST_SIZE, GROUPS, TIME, SHUFFLE, SCORING, N_ITER, SEED];

#[derive(Debug)]
pub(super) struct Validation {
    pub options: Options,
    pub scoring: Scoring,
    pub groups: Option<Source>,
    pub time: Option<Source>,
    /// A classifier's target, if it is known before any step is fitted.
    pub strata: Option<Source>,
}

pub(super) struct Folds {
    /// Each row's Int32 part.
    pub part: NodeId,
    /// The part that each fold is scored on.
    pub scored: std::ops::Range<usize>,
    /// Whether a fold learns from the parts before that, or from all the others.
    pub is_chained: bool,
    /// The positive one of two classes, so that all folds agree on it.
    pub pos_label: Option<String>,
}

fn integers(array: &ArrayRef) -> &[i32] {
    array.as_primitive::<Int32Type>().values()
}

impl Validation {
    pub fn check(options: &Options) -> Result<()> {
        for [a, b] in [[CV, TEST_SIZE], [GROUPS, TIME], [SHUFFLE, GROUPS], [SHUFFLE, TIME]] {
            if options.is_given(&a) && options.is_given(&b) {
                refuse!("VALIDATE takes {} or {}, not both", a.names[0], b.names[0]);
            }
        }
        Ok(())
    }

    pub fn fold_count(&self) -> usize {
        if self.options.number(&TEST_SIZE).is_some() { 1 } else { self.options.count(&CV).unwrap_or_default() }
    }

    /// Each row's number among the column's distinct values, on the host.
    fn numbers(fitting: &mut Fitting, planned: &Source) -> Result<(Categories, ArrayRef)> {
        let column = fitting.copy(planned.node);
        fitting.dataset.scratch(|dataset| {
            let values = Categories::count(dataset, column)?;
            let position = values.positions_or_last(&mut dataset.graph);
            Ok((values, dataset.collect(&[position])?.remove(0)))
        })
    }

    fn times(fitting: &mut Fitting, planned: &Source) -> Result<ArrayRef> {
        let source = fitting.source(planned);
        let time = number(&mut fitting.dataset, &source);
        match moments(&mut fitting.dataset, std::slice::from_ref(&time), None)?[0].missing {
            0 => Ok(fitting.dataset.collect(&[time.node])?.remove(0)),
            missing => refuse!("the time \"{}\" is NULL or NaN in {missing} rows", source.name),
        }
    }

    pub fn folds(&self, fitting: &mut Fitting) -> Result<Folds> {
        fitting.require_rows(&fitting.pipeline.last)?;
        let (rows, count, share, seed) =
            (fitting.dataset.rows(), self.fold_count(), self.options.number(&TEST_SIZE), self.options.seed());
        let held = share.map(|share| (share * rows as f64).ceil() as usize);
        let classes = self.strata.as_ref().map(|target| Validation::numbers(fitting, target)).transpose()?;
        let (parts, unit) = if let Some(time) = &self.time {
            let (times, size) = (Validation::times(fitting, time)?, held.unwrap_or(rows / (count + 1)));
            (
                folds::by_time(
                    times.as_primitive::<Float64Type>().values(),
                    (1..=count).rev().map(|later| rows - later * size),
                ),
                "distinct times",
            )
        } else if let Some(groups) = &self.groups {
            let shares = share.map_or(vec![1.0; count], |share| vec![1.0 - share, share]);
            (folds::by_group(integers(&Validation::numbers(fitting, groups)?.1), seed, &shares), "groups")
        } else if !self.options.flag(&SHUFFLE) {
            (
                held.map_or_else(
                    || folds::consecutive(rows, count),
                    |held| (0..rows).map(|row| i32::from(row >= rows - held)).collect(),
                ),
                "rows",
            )
        } else {
            // Each class gives the held-out part its share, to within a row.
            let part_of =
                |rank: usize| held.map_or(rank % count, |held| (rank + 1) * held / rows - rank * held / rows) as i32;
            let alike = if classes.is_some() { Vec::new() } else { vec![0; rows] };
            (folds::dealt(classes.as_ref().map_or(&alike, |classes| integers(&classes.1)), seed, part_of), "rows")
        };
        let is_chained = self.time.is_some() || share.is_some();
        let scored = usize::from(is_chained)..count + usize::from(is_chained);
        if folds::sizes(&parts).into_iter().filter(|&size| size > 0).count() < scored.end {
            refuse!("VALIDATE needs {} parts, and there are too few {unit} to fill them", scored.end);
        }
        let pos_label = match classes {
            Some((labels, _)) if labels.counts.len() == 2 => Some(labels.texts()?.swap_remove(labels.usual_positive())),
            _ => None,
        };
        Ok(Folds { part: fitting.dataset.attach(Arc::new(Int32Array::from(parts)))?, scored, is_chained, pos_label })
    }
}
