//! The ways in which a column's values can be read, each of which gives an Arrow array.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, NullArray, NullBufferBuilder, PrimitiveArray, StringArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Float64Type, Int64Type, TimeUnit, TimestampMicrosecondType,
    TimestampNanosecondType,
};

use super::cells::Cell;
use super::dates::Calendar;
use super::{DateOrder, DecimalMark, Options, numbers};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reading {
    /// For a column with no values.
    Null,
    Integer,
    Number(DecimalMark),
    /// A number with whatever is written around it.
    Amount(DecimalMark),
    Boolean,
    Date(Calendar),
    Microseconds(Calendar),
    Nanoseconds(Calendar),
    Text,
}

/// One column of some rows.
#[derive(Clone, Copy)]
pub(super) struct Values<'a> {
    pub text: &'a [u8],
    /// From the column's first cell on.
    pub cells: &'a [Cell],
    pub width: usize,
    pub null_values: &'a [String],
}

/// What stands for NULL wherever it cannot be a value, which is in every column but text.
pub(super) fn is_missing(value: &[u8]) -> bool {
    const MARKERS: [&[u8]; 7] = [b"", b"NA", b"N/A", b"#N/A", b"null", b"None", b"\\N"];
    MARKERS.iter().any(|marker| marker.eq_ignore_ascii_case(value))
}

pub(super) fn boolean(value: &[u8]) -> Option<bool> {
    [false, true].into_iter().find(|&truth| value.eq_ignore_ascii_case(if truth { b"true" } else { b"false" }))
}

impl<'a> Values<'a> {
    pub fn cells(self) -> impl ExactSizeIterator<Item = Cell> + 'a {
        self.cells.iter().step_by(self.width).copied()
    }

    /// Empty where the user says that the value is NULL.
    #[inline(always)]
    pub fn value(self, cell: Cell) -> &'a [u8] {
        let value = cell.of(self.text);
        if self.null_values.iter().any(|null| null.as_bytes() == value) { &[] } else { value }
    }

    /// The error is the first cell that `parse` cannot read.
    #[inline(always)]
    fn parsed<T: Default>(self, parse: impl Fn(&[u8]) -> Option<T>) -> Result<(Vec<T>, Option<NullBuffer>), Cell> {
        let rows = self.cells().len();
        let (mut parsed, mut nulls) = (Vec::with_capacity(rows), NullBufferBuilder::new(rows));
        for cell in self.cells() {
            let value = self.value(cell);
            match parse(value) {
                Some(value) => parsed.push(value),
                None if is_missing(value) => {
                    nulls.append_n_non_nulls(parsed.len() - nulls.len());
                    nulls.append_null();
                    parsed.push(T::default());
                }
                None => return Err(cell),
            }
        }
        nulls.append_n_non_nulls(rows - nulls.len());
        Ok((parsed, nulls.finish()))
    }

    #[inline(always)]
    fn primitive<T: ArrowPrimitiveType>(self, parse: impl Fn(&[u8]) -> Option<T::Native>) -> Result<ArrayRef, Cell> {
        let (values, nulls) = self.parsed(parse)?;
        Ok(Arc::new(PrimitiveArray::<T>::new(values.into(), nulls)))
    }

    fn texts(self) -> Result<ArrayRef, Cell> {
        let (mut bytes, mut nulls) = (Vec::new(), NullBufferBuilder::new(self.cells().len()));
        let offsets = OffsetBuffer::from_lengths(self.cells().map(|cell| {
            let value = self.value(cell);
            bytes.extend_from_slice(value);
            nulls.append(!value.is_empty());
            value.len()
        }));
        Ok(Arc::new(StringArray::try_new(offsets, bytes.into(), nulls.finish()).map_err(|_| self.cells[0])?))
    }

    /// The error is the first cell that cannot be read this way.
    pub fn read(self, reading: Reading) -> Result<ArrayRef, Cell> {
        match reading {
            Reading::Null => Ok(Arc::new(NullArray::new(self.parsed(|_| None::<()>)?.0.len()))),
            Reading::Integer => self.primitive::<Int64Type>(numbers::integer),
            Reading::Number(mark) => self.primitive::<Float64Type>(|value| numbers::number(value, mark)),
            Reading::Amount(mark) => self.primitive::<Float64Type>(|value| numbers::amount(value, mark)),
            Reading::Boolean => {
                let (values, nulls) = self.parsed(boolean)?;
                Ok(Arc::new(BooleanArray::new(values.into(), nulls)))
            }
            Reading::Date(calendar) => self.primitive::<Date32Type>(|value| calendar.date(value)),
            Reading::Microseconds(calendar) => self.primitive::<TimestampMicrosecondType>(|value| {
                let moment = calendar.moment(value).filter(|moment| moment.nanoseconds % 1000 == 0)?;
                Some(moment.seconds * 1_000_000 + moment.nanoseconds / 1000)
            }),
            Reading::Nanoseconds(calendar) => self.primitive::<TimestampNanosecondType>(|value| {
                let moment = calendar.moment(value)?;
                moment.seconds.checked_mul(1_000_000_000)?.checked_add(moment.nanoseconds)
            }),
            Reading::Text => self.texts(),
        }
    }
}

impl Reading {
    /// The readings to try for a column, the narrowest first.
    pub fn candidates(name: &str, options: &Options) -> Vec<Reading> {
        let is_among = |names: &[String]| names.iter().any(|other| other.eq_ignore_ascii_case(name));
        let marks = options.decimal.map_or(vec![DecimalMark::Point, DecimalMark::Comma], |mark| vec![mark]);
        if is_among(&options.text_columns) {
            return Vec::new();
        } else if is_among(&options.number_columns) {
            return marks.into_iter().map(Reading::Amount).collect();
        }
        let all_orders = vec![DateOrder::YearFirst, DateOrder::DayFirst, DateOrder::MonthFirst];
        let orders = options.date_order.map_or(all_orders, |order| vec![order]).into_iter();
        let calendars = orders.map(|order| Calendar { order, short_years: options.date_order.is_some() });
        let times = [Reading::Date, Reading::Microseconds, Reading::Nanoseconds].into_iter();
        let numbers = [Reading::Null, Reading::Integer].into_iter().chain(marks.into_iter().map(Reading::Number));
        numbers.chain([Reading::Boolean]).chain(times.flat_map(|time| calendars.clone().map(time))).collect()
    }

    /// Whether `wider` reads every value that this reads, and to the same effect.
    pub fn implies(self, wider: Reading) -> bool {
        use Reading::*;
        match (self, wider) {
            (Null, _) => wider != Text,
            (Integer, Number(_)) => true,
            (Date(own), Date(other) | Microseconds(other))
            | (Microseconds(own), Microseconds(other))
            | (Nanoseconds(own), Nanoseconds(other)) => own == other || own.order == DateOrder::YearFirst,
            _ => self == wider,
        }
    }

    pub fn data_type(self) -> DataType {
        match self {
            Reading::Null => DataType::Null,
            Reading::Integer => DataType::Int64,
            Reading::Number(_) | Reading::Amount(_) => DataType::Float64,
            Reading::Boolean => DataType::Boolean,
            Reading::Date(_) => DataType::Date32,
            Reading::Microseconds(_) => DataType::Timestamp(TimeUnit::Microsecond, None),
            Reading::Nanoseconds(_) => DataType::Timestamp(TimeUnit::Nanosecond, None),
            Reading::Text => DataType::Utf8,
        }
    }
}

/// What a value looks like at a glance, by the most lenient readings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Look {
    Missing,
    Number,
    Time,
    Boolean,
    Text,
}

impl Look {
    pub fn of(value: &[u8]) -> Look {
        let is_time = |order| Calendar { order, short_years: true }.moment(value).is_some();
        let is_amount = |mark| numbers::amount(value, mark).is_some();
        if is_missing(value) {
            Look::Missing
        } else if is_amount(DecimalMark::Point) || is_amount(DecimalMark::Comma) {
            Look::Number
        } else if is_time(DateOrder::DayFirst) || is_time(DateOrder::MonthFirst) {
            Look::Time
        } else if boolean(value).is_some() {
            Look::Boolean
        } else {
            Look::Text
        }
    }

    /// The look of most of the values that are not missing.
    pub fn of_most<'a>(values: impl Iterator<Item = &'a [u8]>) -> Look {
        let looks: Vec<Look> = values.map(Look::of).filter(|&look| look != Look::Missing).collect();
        let is_most = |look: &Look| 2 * looks.iter().filter(|other| *other == look).count() > looks.len();
        [Look::Number, Look::Time, Look::Boolean].into_iter().find(is_most).unwrap_or(Look::Text)
    }
}
