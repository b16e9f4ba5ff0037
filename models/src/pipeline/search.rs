//! Scores each combination of options in each fold. Trials that agree on the first steps share their fits.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Float64Array, Int64Array, StringArray};
use arrow::datatypes::DataType::Int32;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::program::{Comparison, Constant, NodeId, Op};

use super::fit::Fitting;
use super::validation::{N_ITER, Validation};
use super::{Pipeline, Stage, Step};
use crate::metrics::{Scorer, mean_and_deviation};
use crate::names::numbered;
use crate::options::{POS_LABEL, Search, Value, combinations};
use crate::{Error, Result, refuse};

const USUAL_DRAWS: usize = 10;
const MOST_WARNINGS: usize = 3;

/// A value for each search of the pipeline, in order.
type Trial = Vec<Value>;

pub(super) struct Outcome {
    pub best: Trial,
    /// Its mean and deviation.
    pub score: [Option<f64>; 2],
    /// The columns of MODEL_TRIALS.
    pub table: Vec<(String, Constant)>,
}

impl Pipeline {
    /// Each with a name for its column.
    fn searches(&self) -> Vec<(String, &Search)> {
        let of_step = |step: &'_ Step, option: &str| match std::ptr::eq(step, &self.last) {
            true => option.to_owned(),
            false => format!("{}_{option}", step.call.algorithm.name()),
        };
        self.steps()
            .flat_map(|step| step.call.options.searches().map(move |(option, search)| (of_step(step, option), search)))
            .collect()
    }
}

/// One fold, part of the way through the pipeline.
struct Fold<'a> {
    fitting: Fitting<'a>,
    /// It has the nodes of the fitting's graph once that is copied to it, but none of the values that a fit kept.
    held_out: Dataset,
}

impl<'a> Fold<'a> {
    fn held_out(&mut self) -> &mut Dataset {
        self.held_out.graph = self.fitting.dataset.graph.clone();
        &mut self.held_out
    }

    fn fork(&self) -> Fold<'a> {
        Fold { fitting: self.fitting.fork(), held_out: self.held_out.fork() }
    }

    /// Computes a step's columns once, for all the ways in which it will be fitted.
    fn share_sources(&mut self, step: &Step) -> Result<()> {
        let mut nodes: Vec<NodeId> = Vec::new();
        for source in &step.sources {
            let node = self.fitting.copy(source.node);
            match &self.fitting.dataset.graph[node] {
                list if matches!(list.op, Op::List) => nodes.extend(&list.args[1..]),
                _ => nodes.push(node),
            }
        }
        self.fitting.dataset.settle(&nodes)?;
        Ok(self.held_out().settle(&nodes)?)
    }
}

struct Tournament<'a> {
    validation: &'a Validation,
    trials: &'a [Trial],
    pos_label: Value,
    /// For each trial, those of the folds so far.
    scores: Vec<Vec<Option<f64>>>,
    warnings: Vec<String>,
}

impl Tournament<'_> {
    /// Goes on from stage `first`, for trials that agree on their first `decided` values.
    fn explore(&mut self, mut fold: Fold, first: usize, decided: usize, trials: &[usize]) -> Result<()> {
        let pipeline = fold.fitting.pipeline;
        let mut stages = pipeline.stages.iter().zip(1..).skip(first);
        let (step, next) = loop {
            match stages.next() {
                Some((Stage::Fit(step), next)) => break (step, Some(next)),
                Some((Stage::Limit(rows), _)) => fold.fitting.dataset.slice(rows.clone())?,
                Some((Stage::Filter(condition), _)) => {
                    let condition = fold.fitting.filter(*condition)?;
                    fold.held_out().filter(condition)?;
                }
                None => break fold.fitting.read_roles(&self.pos_label).map(|_| (&pipeline.last, None))?,
            }
        };
        let (own, mut branches) =
            (decided..decided + step.call.options.searches().count(), BTreeMap::<_, Vec<usize>>::new());
        trials.iter().for_each(|&trial| {
            branches.entry(format!("{:?}", &self.trials[trial][own.clone()])).or_default().push(trial)
        });
        if branches.len() > 1 && (next.is_none() || fold.fitting.is_needed(step)) {
            fold.share_sources(step)?;
        }
        self.note(&mut fold);
        for alike in branches.values() {
            let (mut fold, options) =
                (fold.fork(), step.call.options.choosing(&mut self.trials[alike[0]][own.clone()].iter()));
            let explained = |error| match error {
                Error::Invalid(why) => {
                    Error::Invalid(format!("{why} (in a fold, for {}({options}))", step.call.algorithm.name()))
                }
                other => other,
            };
            if let Some(next) = next {
                fold.fitting.fit_inner(step, &options).map_err(explained)?;
                self.explore(fold, next, own.end, alike)?;
                continue;
            }
            let (head, outputs) = fold.fitting.fit_last(&options).map_err(explained)?;
            self.note(&mut fold);
            fold.held_out.graph = std::mem::take(&mut fold.fitting.dataset.graph);
            let score = self.validation.scoring.of(&mut Scorer::new(fold.held_out, &head, &outputs)?)?;
            alike.iter().for_each(|&trial| self.scores[trial].push(score));
        }
        Ok(())
    }

    fn note(&mut self, fold: &mut Fold) {
        for warning in fold.fitting.warnings.drain(..).map(|warning| format!("in a fold, {warning}")) {
            if self.warnings.len() < MOST_WARNINGS && !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }
}

/// In the narrowest type that holds them all.
fn column_of<'a>(values: impl Iterator<Item = &'a Value> + Clone) -> ArrayRef {
    let all = |is_so: fn(&Value) -> bool| values.clone().all(|value| *value == Value::Null || is_so(value));
    if all(|value| matches!(value, Value::Integer(_))) {
        Arc::new(Int64Array::from_iter(
            values.map(|value| if let Value::Integer(count) = value { Some(*count) } else { None }),
        ))
    } else if all(|value| value.as_number().is_some()) {
        Arc::new(Float64Array::from_iter(values.map(Value::as_number)))
    } else if all(|value| matches!(value, Value::Boolean(_))) {
        Arc::new(BooleanArray::from_iter(
            values.map(|value| (*value != Value::Null).then_some(*value == Value::Boolean(true))),
        ))
    } else {
        Arc::new(StringArray::from_iter(values.map(Value::as_label)))
    }
}

impl Validation {
    pub fn trials(&self, pipeline: &Pipeline) -> Result<Vec<Trial>> {
        let searches = Vec::from_iter(pipeline.searches().into_iter().map(|search| search.1));
        let size =
            |search: &&Search| if let Search::Grid(values) = search { values.len() as f64 } else { f64::INFINITY };
        let possible: f64 = searches.iter().map(size).product();
        let count = match self.options.count(&N_ITER) {
            Some(_) if searches.is_empty() => {
                refuse!("n_iter draws from options such as c => loguniform(0.01, 100), and there are none")
            }
            Some(count) if (count as f64) < possible => count,
            None if possible.is_infinite() => USUAL_DRAWS,
            _ => return combinations(&searches),
        };
        let (mut random, mut seen, mut trials) =
            (ChaCha8Rng::seed_from_u64(self.options.seed()), HashSet::new(), Vec::new());
        while trials.len() < count {
            let fractions = Vec::from_iter(searches.iter().map(|_| random.sample::<f64, _>(rand::distr::Open01)));
            let cell = Vec::from_iter(
                searches.iter().zip(&fractions).map(|(search, fraction)| (fraction * size(search)) as usize),
            );
            if possible.is_infinite() || seen.insert(cell) {
                trials.push(searches.iter().zip(fractions).map(|(search, fraction)| search.at(fraction)).collect());
            }
        }
        Ok(trials)
    }

    pub fn run(&self, all: &mut Fitting) -> Result<Outcome> {
        let (pipeline, mut root) = (all.pipeline, all.fork());
        let (trials, folds) = (self.trials(pipeline)?, self.folds(&mut root)?);
        let pos_label =
            pipeline.last.call.options.get(&POS_LABEL).as_label().or(folds.pos_label).map_or(Value::Null, Value::Text);
        let mut tournament = Tournament {
            validation: self,
            trials: &trials,
            pos_label,
            scores: vec![Vec::new(); trials.len()],
            warnings: Vec::new(),
        };
        for part in folds.scored {
            let (graph, learns) =
                (&mut root.dataset.graph, if folds.is_chained { Comparison::Less } else { Comparison::NotEqual });
            let part = graph.number(part as f64, &Int32);
            let [is_learned, is_held] = [learns, Comparison::Equal].map(|how| graph.compare(how, folds.part, part));
            let mut fold = Fold { fitting: root.fork(), held_out: root.dataset.fork() };
            fold.fitting.dataset.filter(is_learned)?;
            fold.held_out.filter(is_held)?;
            tournament.explore(fold, 0, 0, &Vec::from_iter(0..trials.len()))?;
        }
        all.warnings.extend(tournament.warnings);
        self.outcome(all, &trials, &tournament.scores)
    }

    fn outcome(&self, all: &mut Fitting, trials: &[Trial], scores: &[Vec<Option<f64>>]) -> Result<Outcome> {
        let summaries = Vec::from_iter(scores.iter().map(|own| mean_and_deviation(own)));
        let merits = Vec::from_iter(
            summaries.iter().map(|own| own[0].map_or(f64::NEG_INFINITY, |mean| mean * self.scoring.direction())),
        );
        let ranks =
            Vec::from_iter(merits.iter().map(|own| 1 + merits.iter().filter(|other| *other > own).count() as i64));
        let best = ranks.iter().position(|&rank| rank == 1).unwrap_or(0);
        let undefined = format!("{} is undefined in some fold, whose rows are too few or too alike", self.scoring.name);
        match summaries[best][0] {
            None if trials.len() > 1 => refuse!("{undefined}, so no options can be chosen"),
            None => all.warnings.push(undefined),
            Some(_) => {}
        }
        let floats = |rows: &mut dyn Iterator<Item = Option<f64>>| Arc::new(Float64Array::from_iter(rows)) as ArrayRef;
        let mut table: Vec<(String, ArrayRef)> = vec![
            ("trial".into(), Arc::new(Int64Array::from_iter_values(1..=trials.len() as i64))),
            ("rank".into(), Arc::new(Int64Array::from(ranks))),
            ("score".into(), floats(&mut summaries.iter().map(|own| own[0]))),
            ("score_std".into(), floats(&mut summaries.iter().map(|own| own[1]))),
        ];
        let names = numbered(all.pipeline.searches().into_iter().map(|search| search.0));
        table.extend(
            names.into_iter().zip(0..).map(|(name, at)| (name, column_of(trials.iter().map(|trial| &trial[at])))),
        );
        table.extend(
            (0..self.fold_count())
                .map(|fold| (format!("fold_{}", fold + 1), floats(&mut scores.iter().map(|own| own[fold])))),
        );
        let table = table.into_iter().map(|(name, column)| (name, Constant(column))).collect();
        Ok(Outcome { best: trials[best].clone(), score: summaries[best], table })
    }
}
