//! Turns a result's columns into coloured series of points.

use std::collections::HashMap;
use std::ops::Range;

use plotters::style::RGBColor;
use warpframe::arrow::array::{Array, ArrayRef, AsArray};
use warpframe::arrow::compute::cast;
use warpframe::arrow::datatypes::{DataType, Float64Type, TimeUnit};
use warpframe::arrow::util::display::{ArrayFormatter, FormatOptions};
use warpframe_models::names::Name;

use crate::cli::Failure;
use crate::cli::last_result::LastResult;
use crate::cli::messages::printable;

/// Tableau's ten, which are told apart on light and on dark.
const CATEGORIES: [u32; 10] =
    [0x4e79a7, 0xf28e2b, 0xe15759, 0x76b7b2, 0x59a14f, 0xedc948, 0xb07aa1, 0xff9da7, 0x9c755f, 0xbab0ac];
/// From low to high, for the bands of a quantity.
const BANDS: [u32; 5] = [0x5e4fa2, 0x3288bd, 0x66c2a5, 0xfdae61, 0xd53e4f];
const MOST_LABEL_CHARACTERS: usize = 40;
/// The span of an axis must not overflow.
const LARGEST: f64 = 1e300;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Scatter,
    Line,
    Histogram,
}

pub struct Request<'a> {
    pub kind: Kind,
    pub columns: Vec<&'a str>,
    pub by: Option<&'a str>,
    pub bins: Option<usize>,
}

pub struct Axis {
    pub name: String,
    /// Whether its numbers are seconds since 1970.
    pub is_time: bool,
    pub range: Range<f64>,
}

pub struct Series {
    pub label: Option<String>,
    pub colour: RGBColor,
    /// For a histogram, each bin's left edge and the top of its stack.
    pub points: Vec<(f64, f64)>,
}

pub struct Figure {
    pub kind: Kind,
    pub x: Axis,
    pub y: Axis,
    pub series: Vec<Series>,
    pub bin_width: f64,
    by: Option<String>,
    pub rows_left_out: usize,
}

fn colour(hex: u32) -> RGBColor {
    let [_, red, green, blue] = hex.to_be_bytes();
    RGBColor(red, green, blue)
}

fn label(text: &str) -> String {
    console::truncate_str(&printable(text), MOST_LABEL_CHARACTERS, "…").into()
}

fn is_time(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Date32 | DataType::Date64 | DataType::Timestamp(..))
}

fn is_plottable(data_type: &DataType) -> bool {
    data_type.is_numeric() || is_time(data_type) || *data_type == DataType::Boolean
}

/// NaN for what cannot be placed.
fn numbers(array: &ArrayRef) -> Result<Vec<f64>, Failure> {
    let (plain, unit) = match is_time(array.data_type()) {
        true => (cast(&cast(array, &DataType::Timestamp(TimeUnit::Millisecond, None))?, &DataType::Int64)?, 1e3),
        false => (array.clone(), 1.0),
    };
    let placed =
        |value: Option<f64>| value.filter(|value| value.abs() <= LARGEST).map_or(f64::NAN, |value| value / unit);
    Ok(cast(&plain, &DataType::Float64)?.as_primitive::<Float64Type>().iter().map(placed).collect())
}

/// The value, with enough digits to place it in a range of this length.
pub fn rounded(value: f64, length: f64) -> String {
    let magnitude = |value: f64| value.abs().log10().floor();
    if !(1e-4..1e8).contains(&length) && value != 0.0 {
        let text = format!("{value:.*e}", (2.0 + magnitude(value) - magnitude(length)).clamp(0.0, 16.0) as usize);
        return format!("{:e}", text.parse().unwrap_or(value));
    }
    let text = format!("{value:.*}", (2.0 - magnitude(length)).clamp(0.0, 16.0) as usize);
    (text.parse().unwrap_or(value) + 0.0).to_string()
}

/// Each group's label and colour, and each row's group.
type Groups = (Vec<(String, u32)>, Vec<usize>);

fn bands(values: &[f64]) -> Groups {
    let mut sorted: Vec<f64> = values.iter().copied().filter(|value| !value.is_nan()).collect();
    sorted.sort_unstable_by(f64::total_cmp);
    let mut edges: Vec<f64> = (0..BANDS.len()).map(|band| sorted[band * sorted.len() / BANDS.len()]).collect();
    edges.dedup();
    let tops = edges[1..].iter().chain(sorted.last());
    let shown = |value: &f64| rounded(*value, edges[edges.len() - 1] - edges[0]);
    let labels = edges.iter().zip(tops).map(|(low, high)| format!("{} to {}", shown(low), shown(high)));
    let band = |value: &f64| if value.is_nan() { edges.len() } else { edges.partition_point(|edge| edge <= value) - 1 };
    (labels.zip(BANDS).chain([("NULL".into(), CATEGORIES[9])]).collect(), values.iter().map(band).collect())
}

fn groups(array: &ArrayRef) -> Result<Groups, Failure> {
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::new().with_null("NULL"))?;
    let (mut known, mut rows) = (HashMap::<String, (usize, usize)>::new(), Vec::new());
    for row in 0..array.len() {
        let next = known.len();
        let (number, count) = known.entry(formatter.value(row).to_string()).or_insert((next, 0));
        *count += 1;
        rows.push(*number);
        if known.len() > CATEGORIES.len() && next == CATEGORIES.len() && array.data_type().is_numeric() {
            let values = numbers(array)?;
            if values.iter().any(|value| !value.is_nan()) {
                return Ok(bands(&values));
            }
        }
    }
    let (distinct, mut shown) = (known.len(), Vec::from_iter(known));
    if distinct > CATEGORIES.len() {
        shown.sort_unstable_by_key(|&(_, (number, count))| (std::cmp::Reverse(count), number));
        shown.truncate(CATEGORIES.len() - 1);
    }
    let value = |text: &str| text.parse().unwrap_or(f64::INFINITY);
    shown.sort_unstable_by(|a, b| f64::total_cmp(&value(&a.0), &value(&b.0)).then(a.0.cmp(&b.0)));
    let places: HashMap<usize, usize> = shown.iter().map(|(_, (number, _))| *number).zip(0..).collect();
    let labels = shown.iter().map(|(text, _)| label(text)).chain(["(other)".into()]);
    Ok((
        labels.zip(CATEGORIES).collect(),
        rows.iter().map(|number| *places.get(number).unwrap_or(&shown.len())).collect(),
    ))
}

/// The values' range, with room around it, and never too narrow for its ticks.
fn span(values: impl Iterator<Item = f64>, margin: f64) -> Range<f64> {
    let (low, high) = values.fold((LARGEST, -LARGEST), |(low, high), value| (value.min(low), value.max(high)));
    let least = if low == high { 0.5f64.max(low.abs() * 1e-3) } else { 1e-200f64.max(low.abs() * 1e-9 - (high - low)) };
    let room = least.max((high - low) * margin);
    low - room..high + room
}

impl Figure {
    pub fn new(result: &LastResult, Request { kind, mut columns, mut by, bins }: Request) -> Result<Figure, Failure> {
        if kind == Kind::Scatter && columns.len() == 3 && by.is_none() {
            by = columns.pop();
        }
        let (fields, find) = (result.schema.fields(), |name: &str| Name::bare(name).find("column", result.names()));
        let by = by.map(find).transpose()?;
        let needed = if kind == Kind::Histogram { 1 } else { 2 };
        let mut chosen: Vec<usize> = columns.into_iter().map(find).collect::<Result<_, _>>()?;
        if chosen.is_empty() {
            chosen.extend(
                (0..fields.len()).filter(|&at| is_plottable(fields[at].data_type()) && Some(at) != by).take(needed),
            );
        }
        let most = if kind == Kind::Line && by.is_none() { 1 + CATEGORIES.len() } else { needed };
        if let Some(field) = chosen.iter().map(|&at| &fields[at]).find(|field| !is_plottable(field.data_type())) {
            return Err(format!(
                "column \"{}\" is {}, and an axis needs numbers or times",
                field.name(),
                field.data_type()
            )
            .into());
        } else if !(needed..=most).contains(&chosen.len()) {
            return Err(format!(
                "this plot takes {needed} column(s) of numbers or times, not {}; see .help plot",
                chosen.len()
            )
            .into());
        }

        let xs = numbers(&result.column(chosen[0])?)?;
        let (labels, row_groups) = by.map(|by| groups(&result.column(by)?)).transpose()?.unzip();
        let by_column = || chosen[needed - 1..].iter().map(|&at| label(fields[at].name())).zip(CATEGORIES).collect();
        let is_labelled = by.is_some() || chosen.len() > 2;
        let new = |(text, hex): (String, u32)| Series {
            label: is_labelled.then_some(text),
            colour: colour(hex),
            points: Vec::new(),
        };
        let (mut series, mut rows_left_out) =
            (Vec::from_iter(labels.unwrap_or_else(by_column).into_iter().map(new)), 0);
        for (number, &column) in chosen[needed - 1..].iter().enumerate() {
            for (row, (&x, y)) in xs.iter().zip(numbers(&result.column(column)?)?).enumerate() {
                match x.is_nan() || y.is_nan() {
                    true => rows_left_out += 1,
                    false => series[row_groups.as_ref().map_or(number, |groups| groups[row])].points.push((x, y)),
                }
            }
        }
        series.retain(|series| !series.points.is_empty());
        if series.is_empty() {
            return Err("the last result has no row with values to plot".into());
        }

        let points = || series.iter().flat_map(|series| &series.points);
        let axis =
            |at: usize, range| Axis { name: label(fields[at].name()), is_time: is_time(fields[at].data_type()), range };
        let x = axis(chosen[0], span(points().map(|point| point.0), if kind == Kind::Scatter { 0.03 } else { 0.0 }));
        let mut y = axis(chosen[needed - 1], span(points().map(|point| point.1), 0.04));
        if chosen.len() > 2 {
            y.name = "value".into();
        }
        let mut figure =
            Figure { kind, x, y, series, bin_width: 0.0, by: by.map(|by| label(fields[by].name())), rows_left_out };
        match kind {
            Kind::Scatter => {}
            Kind::Line => figure.series.iter_mut().for_each(|series| series.points.sort_by(|a, b| a.0.total_cmp(&b.0))),
            Kind::Histogram => figure.count_into_bins(bins),
        }
        Ok(figure)
    }

    fn count_into_bins(&mut self, bins: Option<usize>) {
        let values = || self.series.iter().flat_map(|series| &series.points).map(|point| point.0);
        let Range { mut start, end } = self.x.range;
        let mut count = bins.unwrap_or((2.0 * (values().count() as f64).cbrt()).clamp(5.0, 50.0) as usize);
        self.bin_width = (end - start) / count as f64;
        // Bins of a fractional width would hold whole numbers unevenly, and look like a comb.
        if bins.is_none() && values().all(|value| value.fract() == 0.0 && value.abs() < 1e15) {
            (start, self.bin_width) = (values().fold(end, f64::min) - 0.5, self.bin_width.ceil());
            count = ((values().fold(start, f64::max) - start) / self.bin_width).ceil() as usize;
        }
        let mut tops = vec![0.0; count];
        for series in &mut self.series {
            series
                .points
                .iter()
                .for_each(|point| tops[(((point.0 - start) / self.bin_width) as usize).min(count - 1)] += 1.0);
            series.points = (0..count).map(|bin| (start + bin as f64 * self.bin_width, tops[bin])).collect();
        }
        self.x.range = start..start + count as f64 * self.bin_width;
        self.y = Axis { name: "rows".into(), is_time: false, range: 0.0..1.04 * tops.into_iter().fold(1.0, f64::max) };
    }

    pub fn title(&self) -> String {
        let by = self.by.as_ref().map_or(String::new(), |by| format!(", by {by}"));
        match self.kind {
            Kind::Histogram => format!("histogram of {}{by}", self.x.name),
            _ => format!("{} against {}{by}", self.y.name, self.x.name),
        }
    }
}
