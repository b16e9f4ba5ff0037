//! `.plot`: a chart of the last result, in the terminal or in a file.

mod braille;
mod chart;
mod figure;

use std::io::{self, Write};
use std::path::Path;

use braille::Canvas;
use chart::Medium;
use figure::{Figure, Kind, Request};
use plotters::prelude::{BitMapBackend, FontStyle, IntoDrawingArea, SVGBackend};
use plotters::style::register_font;

use super::last_result::LastResult;
use super::{Failure, help, messages};

const PICTURE_PIXELS: (u32, u32) = (1000, 640);
const MOST_BINS: usize = 1000;

fn extension(file: &str) -> Option<String> {
    Some(Path::new(file).extension()?.to_str()?.to_lowercase()).filter(|found| found == "svg" || found == "png")
}

fn parse<'a>(arguments: &[&'a str]) -> Result<(Request<'a>, Option<&'a str>), Failure> {
    let kind = match arguments.first() {
        Some(&"scatter") => Kind::Scatter,
        Some(&"line") => Kind::Line,
        Some(&("histogram" | "hist")) => Kind::Histogram,
        _ => return Err(format!("write it as one of:\n{}", help::PLOT).into()),
    };
    let (mut request, mut file, mut rest) =
        (Request { kind, columns: Vec::new(), by: None, bins: None }, None, &arguments[1..]);
    loop {
        rest = match rest {
            ["by" | "color" | "colour", column, rest @ ..] => {
                request.by = Some(column);
                rest
            }
            ["bins", count, rest @ ..] => {
                let count = count.parse().ok().filter(|count| (1..=MOST_BINS).contains(count));
                request.bins = Some(count.ok_or(format!("bins must be from 1 to {MOST_BINS}"))?);
                rest
            }
            ["to", path, ..] if extension(path).is_none() => {
                return Err(format!("{path} must end with .svg or .png").into());
            }
            ["to", path, rest @ ..] | [path, rest @ ..] if extension(path).is_some() => {
                file = Some(*path);
                rest
            }
            [column, rest @ ..] => {
                request.columns.push(column);
                rest
            }
            [] => return Ok((request, file)),
        };
    }
}

pub fn run(result: &LastResult, arguments: &[&str]) -> Result<(), Failure> {
    let (request, file) = parse(arguments)?;
    let figure = Figure::new(result, request)?;
    if figure.rows_left_out > 0 {
        messages::warn(&format!("{} values are NULL or not finite, and are left out", figure.rows_left_out));
    }
    // A font of our own, since a server may have none.
    register_font("sans-serif", FontStyle::Normal, dejavu::sans::regular()).map_err(|_| "the font is damaged")?;
    match file {
        Some(path) => match extension(path).as_deref() {
            Some("svg") => {
                chart::draw(&figure, SVGBackend::new(path, PICTURE_PIXELS).into_drawing_area(), Medium::Picture)
            }
            _ => chart::draw(&figure, BitMapBackend::new(path, PICTURE_PIXELS).into_drawing_area(), Medium::Picture),
        }
        .map_err(|cause| format!("cannot write {path}: {cause}").into()),
        None => {
            let (rows, columns) = console::Term::stdout().size();
            let mut canvas = Canvas::new(columns.clamp(30, 160).into(), rows.saturating_sub(5).clamp(8, 28).into());
            chart::draw(&figure, (&mut canvas).into_drawing_area(), Medium::Terminal)?;
            let keys = figure.series.iter().filter_map(|series| {
                Some(format!("{} {}", braille::coloured('●', series.colour), series.label.as_ref()?))
            });
            let (title, legend) = (figure.title(), keys.collect::<Vec<_>>().join("  "));
            Ok(writeln!(io::stdout(), "{}\n{}", console::style(title).bold(), format!("{canvas}{legend}").trim_end())?)
        }
    }
}
