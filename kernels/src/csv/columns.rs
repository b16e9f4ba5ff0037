//! Decides how each column is read, once every value has been seen, and what its user must hear.

use super::findings::{Example, Findings};
use super::readings::Reading;
use super::{DateOrder, DecimalMark, Options};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Severity {
    Warning,
    /// The column could be read in two ways, or in none that was asked for.
    Refusal,
}

pub(super) struct Remark {
    pub severity: Severity,
    pub example: Example,
    /// What is said of the example.
    pub predicate: String,
}

fn about(severity: Severity, example: Option<&Example>, predicate: &str) -> Option<Remark> {
    Some(Remark { severity, example: example?.clone(), predicate: predicate.into() })
}

pub(super) struct Column {
    pub name: String,
    pub reading: Reading,
    /// It matters only to a statement that reads the column.
    pub remark: Option<Remark>,
}

/// What the columns that can be read in only one way say of those that can be read in two.
struct Conventions {
    marks: Vec<DecimalMark>,
    orders: Vec<DateOrder>,
    /// Files are separated by semicolons where the comma is the decimal mark.
    semicolons: bool,
}

fn mark_of(reading: Reading) -> Option<DecimalMark> {
    match reading {
        Reading::Number(mark) | Reading::Amount(mark) => Some(mark),
        _ => None,
    }
}

fn order_of(reading: Reading) -> Option<DateOrder> {
    match reading {
        Reading::Date(calendar) | Reading::Microseconds(calendar) | Reading::Nanoseconds(calendar) => {
            Some(calendar.order)
        }
        _ => None,
    }
}

/// The first surviving reading, and those of the same type that could rival it.
fn rivals(found: &Findings) -> Vec<Reading> {
    let first = found.survivors().next();
    let is_rival = |other: &Reading| {
        first.is_some_and(|first| *other == first || (other.data_type() == first.data_type() && !first.implies(*other)))
    };
    found.survivors().filter(is_rival).collect()
}

pub(super) fn decide(columns: Vec<(String, Findings)>, semicolons: bool, options: &Options) -> Vec<Column> {
    let mut conventions = Conventions { marks: Vec::new(), orders: Vec::new(), semicolons };
    for (_, found) in &columns {
        if let [only] = rivals(found)[..] {
            conventions.marks.extend(mark_of(only).filter(|mark| !conventions.marks.contains(mark)));
            let order = order_of(only).filter(|&order| order != DateOrder::YearFirst);
            conventions.orders.extend(order.filter(|order| !conventions.orders.contains(order)));
        }
    }
    let column = |(name, found): (String, Findings)| {
        let (reading, remark) = conventions.decide(&name, &found, options);
        Column { name, reading, remark }
    };
    columns.into_iter().map(column).collect()
}

impl Conventions {
    fn decide(&self, name: &str, found: &Findings, options: &Options) -> (Reading, Option<Remark>) {
        let name = name.replace('\'', "''");
        let which_mark = "may have a decimal mark or set thousands apart; give READ_CSV decimal => '.' or ','";
        match rivals(found)[..] {
            [] => (Reading::Text, doubt_about_text(&name, found)),
            [Reading::Null] => {
                let what =
                    format!("is read as NULL, like all its values; READ_CSV's text_columns => ['{name}'] keeps it");
                (Reading::Null, about(Severity::Warning, found.marker.as_ref(), &what))
            }
            [only] if mark_of(only) == Some(DecimalMark::Comma) && options.decimal.is_none() => {
                let example = found.last_miss(|reading| mark_of(reading).is_some());
                let what = "is read with a decimal comma; READ_CSV's decimal => '.' makes the column text";
                let remark = match self.marks.len() {
                    1 => about(Severity::Warning, example.filter(|_| !self.semicolons), what),
                    _ => about(
                        Severity::Refusal,
                        example,
                        "seems to have a decimal comma, but other columns have points; give READ_CSV decimal => '.' or ','",
                    ),
                };
                (only, remark)
            }
            [only] => (only, None),
            [point, comma] if mark_of(point).is_some() => {
                let has_point = found.marked.as_ref().is_none_or(|example| example.shown.contains('.'));
                match (&self.marks[..], self.semicolons) {
                    ([DecimalMark::Point], _) => (point, None),
                    ([DecimalMark::Comma], true) => (comma, None),
                    ([DecimalMark::Comma], false) if !has_point => (comma, None),
                    ([] | [_, _], false) if has_point => (point, None),
                    _ => (point, about(Severity::Refusal, found.marked.as_ref(), which_mark)),
                }
            }
            [first, ref others @ ..] => {
                let is_usual = |reading: &Reading| self.orders == order_of(*reading).as_slice();
                match [first].iter().chain(others).copied().find(is_usual) {
                    Some(usual) => (usual, None),
                    None => {
                        let example = found.last_miss(|reading| order_of(reading) == Some(DateOrder::YearFirst));
                        let what = "may have the day or the month first; give READ_CSV date_order => 'dmy' or 'mdy'";
                        (first, about(Severity::Refusal, example, what))
                    }
                }
            }
        }
    }
}

/// For a column that no reading but text suits.
fn doubt_about_text(name: &str, found: &Findings) -> Option<Remark> {
    let number_miss = found.last_miss(|reading| mark_of(reading).is_some())?;
    let [numbers, times, others] = found.looks;
    if matches!(found.readings[0].0, Reading::Amount(_)) {
        let what = "is no number; if it means NULL, add it to READ_CSV's null_values";
        about(Severity::Refusal, Some(number_miss), what)
    } else if numbers > times + others && !number_miss.is_code {
        let what = format!(
            "is no plain number, so the column is text; give READ_CSV null_values => [{}] if it means NULL, \
                 number_columns => ['{name}'] to drop currencies and units, or text_columns => ['{name}']",
            number_miss.shown
        );
        about(Severity::Warning, Some(number_miss), &what)
    } else if times > numbers + others {
        let what = format!(
            "is no certain date, so the column is text; give READ_CSV date_order => 'dmy' or 'mdy' for years of two \
                 digits, null_values if it means NULL, or text_columns => ['{name}']"
        );
        about(Severity::Warning, found.last_miss(|reading| order_of(reading).is_some()), &what)
    } else {
        None
    }
}
