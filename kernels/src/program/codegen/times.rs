//! The expressions over times.cuh.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType::{self, *};
use chrono::{DateTime, Offset, TimeZone};
use parking_lot::Mutex;

use super::{Words, c_type};
use crate::program::op::{seconds_ratio, tick_nanoseconds};
use crate::program::{Graph, NodeId, Op};

const DAY_SECONDS: i64 = 86_400;
/// The host knows of no change of offset before 1800 or after 2100.
const CHANGING_DAYS: std::ops::Range<i64> = -62_091..47_847;

/// The `Zone` of times.cuh, found by asking the host for each day's offset.
fn changes_of(zone: &Arc<str>) -> Option<Vec<u64>> {
    static KNOWN: Mutex<BTreeMap<Arc<str>, Vec<u64>>> = Mutex::new(BTreeMap::new());
    let rules: Tz = zone.parse().ok()?;
    let offset = |second: i64| {
        let time = DateTime::from_timestamp(second, 0).unwrap_or_default().naive_utc();
        i64::from(rules.offset_from_utc_datetime(&time).fix().local_minus_utc())
    };
    let find = || {
        let mut changes = vec![0, offset(CHANGING_DAYS.start * DAY_SECONDS)];
        for day in CHANGING_DAYS {
            let (before, mut low, mut high) = (changes[changes.len() - 1], day * DAY_SECONDS, (day + 1) * DAY_SECONDS);
            if offset(high) != before {
                while high - low > 1 {
                    let middle = low.midpoint(high);
                    if offset(middle) == before { low = middle } else { high = middle }
                }
                changes.extend([high, offset(high)]);
            }
        }
        bytemuck::cast_slice(&changes).to_vec()
    };
    Some(KNOWN.lock().entry(zone.clone()).or_insert_with(find).clone())
}

impl Words {
    /// A time that goes back from the clock to an instant can do so only at a fixed offset.
    fn zone(&mut self, time: &DataType, goes_back: bool) -> Option<String> {
        let Timestamp(_, Some(zone)) = time else { return Some("Utc()".into()) };
        let changes = changes_of(zone).filter(|changes| !goes_back || changes.len() == 2)?;
        Some(format!("Zone{{{}}}", self.table("i64", changes)))
    }
}

pub(super) fn seconds(time: &DataType, a: &str, words: &mut Words) -> String {
    let [times, per] = seconds_ratio(time).map(|x| words.real(&Float64, x));
    format!("from(f64({a}.value) * {times} / {per}, {a})")
}

pub(super) fn convert(from: &DataType, to: &DataType, mode: &str, a: &str, words: &mut Words) -> Option<String> {
    match (from, to) {
        // Giving a zone to a time without one moves it, by rules that only the host has.
        (Timestamp(_, None) | Date32 | Date64, Timestamp(_, Some(_))) => None,
        (Timestamp(..) | Date32, Timestamp(..)) => {
            let (old, new) = (tick_nanoseconds(from)?, tick_nanoseconds(to)?);
            let [times, per] = [old / new, new / old].map(|n| words.add("i64", &[n.max(1) as u64]));
            Some(format!("retime<{mode}>({a}, {times}, {per})"))
        }
        (Timestamp(..), Date32) if mode == "Error" => {
            Some(format!("day_of<{}>({a}, {})", tick_nanoseconds(from)?, words.zone(from, false)?))
        }
        (Date32, Int32 | Int64)
        | (Int32, Date32)
        | (Timestamp(..) | Date64 | Duration(_), Int64)
        | (Int64, Timestamp(_, None) | Date64) => Some(format!("cast<{}, {mode}>({a})", c_type(to)?)),
        _ => None,
    }
}

/// The `Part` that a literal names, and whether a time can be truncated to it.
fn part(name: &str) -> Option<(&'static str, bool)> {
    let units = ["Year", "Quarter", "Month", "Week", "Day", "Hour", "Minute", "Second", "Millisecond", "Microsecond"];
    let others = [("doy", "DayOfYear"), ("dow", "DayOfWeek"), ("isodow", "IsoDayOfWeek"), ("isoyear", "IsoYear")];
    let unit = units.into_iter().find(|unit| unit.eq_ignore_ascii_case(name)).map(|unit| (unit, true));
    unit.or_else(|| others.into_iter().find(|other| other.0 == name).map(|other| (other.1, false)))
}

pub(super) fn function(graph: &Graph, id: NodeId, name: &str, args: &[String], words: &mut Words) -> Option<String> {
    let (&[first, second], [a, b], returns) = (&graph[id].args[..], args, graph.data_type(id)) else { return None };
    let literal = || {
        let Op::Literal(value) = &graph[first].op else { return None };
        let text = cast(&value.0, &Utf8).ok().filter(|text| text.is_valid(0))?;
        Some(text.as_string::<i32>().value(0).to_lowercase())
    };
    let sign = if name == "-" { -1 } else { 1 };
    let mut moved = |time: &DataType, time_arg: &str, interval: &str| {
        let (tick, zone) = (tick_nanoseconds(time).filter(|_| time == returns)?, words.zone(time, true)?);
        Some(format!("add_interval<{sign}, {tick}>({time_arg}, {interval}, {zone})"))
    };
    match (name, graph.data_type(first), graph.data_type(second), returns) {
        ("+" | "-", time @ (Date32 | Timestamp(..)), Interval(_), _) => moved(time, a, b),
        ("+", Interval(_), time @ (Date32 | Timestamp(..)), _) => moved(time, b, a),
        ("-", Date32, Date32, Int64) => Some(format!("from(i64({a}.value) - {b}.value, {a}, {b})")),
        ("-", Timestamp(left, _), Timestamp(right, _), Duration(unit))
        | ("+" | "-", Timestamp(left, _), Duration(right), Timestamp(unit, _))
            if left == right && left == unit =>
        {
            Some(format!("add_ticks<{sign}>({a}, {b})"))
        }
        ("date_part", _, time @ (Date32 | Timestamp(..)), Float64) if literal()? == "epoch" => {
            Some(seconds(time, b, words))
        }
        ("date_part", _, time @ (Date32 | Timestamp(..)), Int32) => {
            let (part, tick) = (part(&literal()?)?.0, tick_nanoseconds(time)?);
            Some(format!("date_part<{part}, {tick}>({b}, {})", words.zone(time, false)?))
        }
        ("date_trunc", _, time @ Timestamp(..), _) if time == returns => {
            let (part, tick) = (part(&literal()?).filter(|part| part.1)?.0, tick_nanoseconds(time)?);
            Some(format!("date_trunc<{part}, {tick}>({b}, {})", words.zone(time, true)?))
        }
        _ => None,
    }
}
