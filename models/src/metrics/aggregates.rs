//! The metrics that are aggregate functions, and how their labels are read.

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::{cast, concat, kernels::rank::rank};
use arrow::datatypes::{DataType, Float64Type};
use arrow::util::display::array_value_to_string;
use warpframe_kernels::ranking::Scoring;
use warpframe_kernels::relational::Judge;

use super::contingency::{Contingency, Rate};
use crate::options::{Kind, OptionSpec, Options, POS_LABEL, Value};
use crate::{Result, refuse};

const AVERAGE: OptionSpec = OptionSpec::new(
    &["average"],
    Kind::Choice(&["binary", "macro", "weighted", "micro"]),
    "Of the positive class; the mean of the classes, plain or by their rows; or of all rows together.",
);

/// A metric of two numbers, which SQL's own aggregates can compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Formula {
    R2,
    MeanSquared,
    RootMeanSquared,
    MeanSquaredLog,
    MeanAbsolute,
    MedianAbsolute,
}

#[derive(Clone, Copy, Debug)]
pub enum Form {
    Errors(Formula),
    /// Of two labels that can be equal.
    Classes(fn(&Contingency) -> Option<f64>),
    Rate(Rate),
    /// Of two labels that need not have one type.
    Clusters(fn(&Contingency) -> Option<f64>),
    /// Of a label and the positive class's score.
    Scores(Scoring),
    /// Of a time, its prediction, and perhaps whether it was observed.
    Concordance,
}

#[derive(Debug)]
pub struct Metric {
    pub name: &'static str,
    pub about: &'static str,
    pub form: Form,
}

const fn metric(name: &'static str, form: Form, about: &'static str) -> Metric {
    Metric { name, about, form }
}

pub static METRICS: &[Metric] = &[
    metric("accuracy_score", Form::Classes(Contingency::accuracy), "The share of rows whose two labels are equal."),
    metric(
        "balanced_accuracy_score",
        Form::Classes(Contingency::balanced_accuracy),
        "The mean recall of the true classes.",
    ),
    metric("precision_score", Form::Rate(Rate::Precision), "The share of predicted positives that are right."),
    metric("recall_score", Form::Rate(Rate::Recall), "The share of true positives that are found."),
    metric("f1_score", Form::Rate(Rate::F1), "The harmonic mean of precision and recall."),
    metric(
        "log_loss",
        Form::Scores(Scoring::LogLoss),
        "The mean of minus the logarithm of the true class's probability.",
    ),
    metric(
        "roc_auc_score",
        Form::Scores(Scoring::RocAuc),
        "The chance that a positive row outscores a negative one. A tie counts half.",
    ),
    metric(
        "average_precision_score",
        Form::Scores(Scoring::AveragePrecision),
        "The mean precision at the positive rows' scores.",
    ),
    metric("r2_score", Form::Errors(Formula::R2), "1 less the squared error over the target's variance."),
    metric("mean_squared_error", Form::Errors(Formula::MeanSquared), "The mean of the errors' squares."),
    metric("root_mean_squared_error", Form::Errors(Formula::RootMeanSquared), "Its square root."),
    metric(
        "mean_squared_log_error",
        Form::Errors(Formula::MeanSquaredLog),
        "The same for ln(1 + x). NaN for values below -1.",
    ),
    metric("mean_absolute_error", Form::Errors(Formula::MeanAbsolute), "The mean of the errors' sizes."),
    metric("median_absolute_error", Form::Errors(Formula::MedianAbsolute), "Their exact median."),
    metric(
        "adjusted_rand_score",
        Form::Clusters(Contingency::adjusted_rand),
        "How far two partitions agree on pairs of rows: 0 by chance, and 1 at most.",
    ),
    metric(
        "mutual_info_score",
        Form::Clusters(|table| Some(table.mutual_information())),
        "The mutual information, in nats.",
    ),
    metric(
        "normalized_mutual_info_score",
        Form::Clusters(|table| table.explained([0.5, 0.5])),
        "The same over the mean of the two entropies.",
    ),
    metric(
        "homogeneity_score",
        Form::Clusters(|table| table.explained([1.0, 0.0])),
        "1 where each cluster has one class.",
    ),
    metric(
        "completeness_score",
        Form::Clusters(|table| table.explained([0.0, 1.0])),
        "1 where each class is in one cluster.",
    ),
    metric("v_measure_score", Form::Clusters(|table| table.explained([0.5, 0.5])), "The harmonic mean of those two."),
    metric(
        "concordance_index",
        Form::Concordance,
        "Of the pairs of times whose order is known, the share that is predicted in that order. A third argument is false or 0 where a time is censored.",
    ),
];

impl Metric {
    pub fn options(&self) -> &'static [OptionSpec] {
        match self.form {
            Form::Rate(_) => &[AVERAGE, POS_LABEL],
            Form::Scores(_) => &[POS_LABEL],
            _ => &[],
        }
    }
}

/// A metric with its options. Its labels are booleans, Int64, Float64 or Utf8View.
#[derive(Clone, Debug)]
pub struct Judgement {
    pub metric: &'static Metric,
    pub options: Options,
}

/// Each label's position among the distinct ones in ascending order, and for each of those a row that has it.
fn numbered(labels: &ArrayRef) -> Result<(Vec<usize>, Vec<usize>)> {
    let ranks = rank(
        &if *labels.data_type() == DataType::Utf8View { cast(labels, &DataType::LargeUtf8)? } else { labels.clone() },
        None,
    )?;
    let mut rows = Vec::from_iter(0..ranks.len());
    rows.sort_unstable_by_key(|&row| ranks[row]);
    rows.dedup_by_key(|row| ranks[*row]);
    Ok((ranks.iter().map(|&own| rows.partition_point(|&row| ranks[row] < own)).collect(), rows))
}

impl Judgement {
    pub fn new(metric: &'static Metric, options: Vec<(String, Value)>) -> Result<Judgement> {
        let options = Options::check(metric.name, metric.options(), options)?;
        if options.is_given(&POS_LABEL) && options.text(&AVERAGE).is_some_and(|average| average != "binary") {
            refuse!("{}'s option pos_label needs average => 'binary'", metric.name);
        }
        Ok(Judgement { metric, options })
    }

    fn refuse_fractions(&self, labels: &ArrayRef) -> Result<()> {
        let floats = labels.as_primitive_opt::<Float64Type>().into_iter().flat_map(|floats| floats.values());
        match floats.into_iter().find(|label| label.fract() != 0.0) {
            Some(value) => {
                refuse!("{} takes labels, and {value} is no whole number, string or boolean", self.metric.name)
            }
            None => Ok(()),
        }
    }

    /// Which of the distinct labels at `rows` is positive. Each is true in so many rows as `counts` says.
    fn positive(&self, labels: &ArrayRef, rows: &[usize], counts: &[f64], is_grouped: bool) -> Result<Option<usize>> {
        let (name, floats) = (self.metric.name, labels.as_primitive_opt::<Float64Type>());
        if rows.len() > 2 {
            let advice = if matches!(self.metric.form, Form::Rate(_)) {
                "give average => 'macro'"
            } else {
                "compare the label with one class"
            };
            refuse!("{name} takes two classes, and there are {}; {advice}", rows.len());
        }
        let text = |&row: &usize| {
            floats.map_or_else(|| array_value_to_string(labels, row), |floats| Ok(floats.value(row).to_string()))
        };
        let texts: Vec<String> = rows.iter().map(text).collect::<Result<_, _>>()?;
        let is_text = *labels.data_type() == DataType::Utf8View;
        let is_usual = |text: &String| !is_text && ["-1", "0", "1", "false", "true"].contains(&text.as_str());
        match (self.options.get(&POS_LABEL).as_label(), &texts[..]) {
            (Some(wanted), [a, b]) if !texts.contains(&wanted) => {
                refuse!("{name}'s pos_label {wanted} is neither {a} nor {b}")
            }
            (Some(wanted), _) => Ok(texts.iter().position(|text| *text == wanted)),
            (None, [_, _]) if !is_grouped || texts.iter().all(is_usual) => {
                Ok(Some(usize::from(!(is_text && counts[0] < counts[1]))))
            }
            (None, [only]) if is_usual(only) => Ok(["1", "true"].contains(&only.as_str()).then_some(0)),
            _ => refuse!(
                "{name} cannot tell here whether {} is the positive class; give pos_label => ...",
                texts[texts.len() - 1]
            ),
        }
    }

    /// As [`Judge::judge`].
    pub fn verdict(&self, labels: &[ArrayRef], counts: &[i64], is_grouped: bool) -> Result<Option<f64>> {
        let (form, counts) = (self.metric.form, counts.iter().map(|&count| count as f64));
        if counts.len() == 0 {
            return Ok(None);
        }
        labels.iter().try_for_each(|labels| self.refuse_fractions(labels))?;
        let table = |size: usize, actual: &[usize], predicted: &[usize]| {
            Contingency::new(
                size,
                actual.iter().zip(predicted).zip(counts.clone()).map(|((&a, &p), count)| (a, p, count)),
            )
        };
        let rate = match form {
            Form::Clusters(score) => {
                return Ok(score(&table(counts.len(), &numbered(&labels[0])?.0, &numbered(&labels[1])?.0)));
            }
            Form::Scores(_) => {
                let (rows, counts) = (numbered(&labels[0])?.1, Vec::from_iter(counts));
                let positive =
                    self.positive(&labels[0], &rows, &Vec::from_iter(rows.iter().map(|&row| counts[row])), is_grouped)?;
                return Ok(Some(positive.map_or(-1.0, |label| rows[label] as f64)));
            }
            Form::Errors(_) | Form::Concordance => refuse!("{} takes no labels", self.metric.name),
            Form::Classes(score) => Err(score),
            Form::Rate(rate) => Ok(rate),
        };
        let both = concat(&[&labels[0], &labels[1]])?;
        let (numbers, rows) = numbered(&both)?;
        let table = table(rows.len(), &numbers[..counts.len()], &numbers[counts.len()..]);
        Ok(match (rate, self.options.text(&AVERAGE).as_deref()) {
            (Err(score), _) => score(&table),
            (Ok(rate), Some("macro")) => table.rate(rate, None),
            (Ok(rate), Some("weighted")) => table.weighted_rate(rate),
            (Ok(_), Some("micro")) => table.accuracy(),
            (Ok(rate), _) => {
                let counts = Vec::from_iter(table.tallies.iter().map(|tally| tally.actual));
                self.positive(&both, &rows, &counts, is_grouped)?.and_then(|label| table.rate(rate, Some(label)))
            }
        })
    }
}

impl Judge for Judgement {
    fn judge(&self, labels: &[ArrayRef], counts: &[i64], is_grouped: bool) -> warpframe_kernels::Result<Option<f64>> {
        self.verdict(labels, counts, is_grouped).map_err(|error| warpframe_kernels::Error::Data(error.to_string()))
    }
}
