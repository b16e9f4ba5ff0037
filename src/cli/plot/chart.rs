//! Draws a figure with plotters, on any of its backends.

use std::collections::HashSet;

use plotters::coord::Shift;
use plotters::prelude::*;
use warpframe::arrow::temporal_conversions::timestamp_s_to_datetime;

use super::braille::CELL;
use super::figure::{Axis, Figure, Kind, rounded};
use crate::cli::Failure;

const DAY_SECONDS: f64 = 86_400.0;
const LETTER_PIXELS: u32 = 9;

#[derive(Clone, Copy, PartialEq)]
pub enum Medium {
    Terminal,
    Picture,
}

impl Axis {
    fn tick(&self, value: f64) -> String {
        let length = self.range.end - self.range.start;
        if let Some(time) = timestamp_s_to_datetime(value as i64).filter(|_| self.is_time) {
            return time
                .format(if length > 8.0 * DAY_SECONDS {
                    "%Y-%m-%d"
                } else if length > 600.0 {
                    "%m-%d %H:%M"
                } else {
                    "%H:%M:%S"
                })
                .to_string();
        }
        rounded(value, length)
    }

    fn widest_tick(&self) -> u32 {
        let at = |step: i32| self.range.start + (self.range.end - self.range.start) * f64::from(step) / 7.0;
        (0..=7).map(|step| self.tick(at(step)).len() as u32).max().unwrap_or(0)
    }

    fn pixel(&self, value: f64, pixels: u32) -> u32 {
        ((value - self.range.start) / (self.range.end - self.range.start) * f64::from(pixels)) as u32
    }
}

/// Of the points in one column of pixels, a line needs only the first, the extremes and the last.
fn outline(points: &[(f64, f64)], column: impl Fn(f64) -> u32) -> impl Iterator<Item = (f64, f64)> {
    points.chunk_by(move |a, b| column(a.0) == column(b.0)).flat_map(|run| {
        let by_height = |a: &usize, b: &usize| run[*a].1.total_cmp(&run[*b].1);
        let extremes = [(0..run.len()).min_by(by_height), (0..run.len()).max_by(by_height)];
        let mut kept: Vec<usize> = extremes.into_iter().flatten().chain([0, run.len() - 1]).collect();
        kept.sort_unstable();
        kept.dedup();
        kept.into_iter().map(|at| run[at])
    })
}

pub fn draw<B: DrawingBackend>(figure: &Figure, area: DrawingArea<B, Shift>, medium: Medium) -> Result<(), Failure> {
    paint(figure, &area, medium).and_then(|()| area.present()).map_err(|error| error.to_string().into())
}

fn paint<B: DrawingBackend>(
    figure: &Figure,
    area: &DrawingArea<B, Shift>,
    medium: Medium,
) -> Result<(), DrawingAreaErrorKind<B::ErrorType>> {
    let (Figure { x, y, series, .. }, (width, height)) = (figure, area.dim_in_pixel());
    let (mut builder, font) = (ChartBuilder::on(area), ("sans-serif", 17));
    let letter = if medium == Medium::Picture { LETTER_PIXELS } else { CELL.0 };
    let label_widths = series.iter().filter_map(|series| series.label.as_deref()).map(console::measure_text_width);
    let legend_width = 24 + LETTER_PIXELS * label_widths.max().unwrap_or(0) as u32;
    match medium {
        Medium::Terminal => builder
            .margin_right(letter * x.widest_tick() / 2 + 1)
            .x_label_area_size(2 * CELL.1 - 1)
            .y_label_area_size(letter * (y.widest_tick() + 2)),
        Medium::Picture => {
            area.fill(&WHITE)?;
            builder.caption(figure.title(), ("sans-serif", 24)).margin(16).margin_right(legend_width + 24);
            builder.x_label_area_size(52).y_label_area_size(letter * y.widest_tick() + 40)
        }
    };
    let mut chart = builder.build_cartesian_2d(x.range.clone(), y.range.clone())?;
    let (x_tick, y_tick) = (|value: &f64| x.tick(*value), |value: &f64| y.tick(*value));
    let mut mesh = chart.configure_mesh();
    mesh.x_labels((width / (letter * (x.widest_tick() + 6))).clamp(2, 10) as usize)
        .x_label_formatter(&x_tick)
        .y_label_formatter(&y_tick);
    match medium {
        Medium::Terminal => mesh.disable_mesh().set_all_tick_mark_size(1).y_labels((height / (3 * CELL.1)) as usize),
        Medium::Picture => {
            mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.08)).label_style(font).x_desc(&x.name).y_desc(&y.name)
        }
    }
    .draw()?;

    let points: usize = series.iter().map(|series| series.points.len()).sum();
    let radius = if points > 5000 { 2 } else { 3 };
    for (number, one) in series.iter().enumerate() {
        let colour = one.colour;
        match figure.kind {
            Kind::Scatter => {
                // A point that would hide behind another only makes the file larger.
                let (mut taken, cell) = (HashSet::new(), if medium == Medium::Picture { 2 } else { 1 });
                let visible = one
                    .points
                    .iter()
                    .filter(|point| taken.insert((x.pixel(point.0, width / cell), y.pixel(point.1, height / cell))));
                chart.draw_series(visible.map(|&point| Circle::new(point, radius, colour.mix(0.7).filled())))?
            }
            Kind::Line => {
                let line = outline(&one.points, |value| x.pixel(value, width));
                // plotters leaves holes in a thick line that doubles back on itself.
                let is_thick = medium == Medium::Picture && one.points.len() < width as usize / 8;
                let style = colour.filled().stroke_width(1 + u32::from(is_thick));
                chart.draw_series(LineSeries::new(line, style).point_size(if one.points.len() == 1 {
                    radius
                } else {
                    0
                }))?
            }
            Kind::Histogram => {
                let bottom = |bin: usize| number.checked_sub(1).map_or(0.0, |below| series[below].points[bin].1);
                let bins = one.points.iter().enumerate().filter(|&(bin, point)| point.1 > bottom(bin));
                chart.draw_series(bins.map(|(bin, &(left, top))| {
                    let mut bar =
                        Rectangle::new([(left, bottom(bin)), (left + figure.bin_width, top)], colour.filled());
                    bar.set_margin(0, 0, 0, u32::from(one.points.len() < width as usize / 5));
                    bar
                }))?
            }
        };
        if let Some(label) = one.label.as_deref().filter(|_| medium == Medium::Picture) {
            let (left, middle) = ((width - legend_width) as i32, 64 + 26 * number as i32);
            area.draw(&Circle::new((left, middle), 5, colour.filled()))?;
            area.draw(&Text::new(label, (left + 12, middle - 8), font))?;
        }
    }
    Ok(())
}
