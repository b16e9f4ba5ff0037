//! Limited-memory BFGS for a convex objective whose Hessian is roughly the identity. With a penalty that has a
//! corner at 0, each step keeps to one orthant, and leaves alone the entries that the corner holds.

use std::collections::VecDeque;

use warpframe_kernels::watch::Watch;

use crate::Result;
use crate::linalg::{add_scaled, dot};

/// Fewer steps of long vectors are remembered, since each takes a trip through memory.
const MEMORY: std::ops::RangeInclusive<usize> = 6..=20;
const REMEMBERED_NUMBERS: usize = 1 << 18;
const MOST_TRIALS: usize = 30;
/// The Wolfe conditions' two constants.
const LEAST_DECREASE: f64 = 1e-4;
const MOST_SLOPE_LEFT: f64 = 0.9;
/// Values closer than this fraction differ by rounding only, so their slopes decide.
const VALUE_NOISE: f64 = 1e-6;

/// What each unit of an entry costs above 0, and below it, where infinity is a bound.
#[derive(Clone, Copy)]
pub(super) struct Corner {
    pub above: f64,
    pub below: f64,
}

impl Corner {
    pub const NONE: Corner = Corner { above: 0.0, below: 0.0 };

    pub fn new(l1: f64, is_positive: bool) -> Corner {
        Corner { above: l1, below: if is_positive { f64::INFINITY } else { l1 } }
    }

    fn cost(self, x: f64) -> f64 {
        if x < 0.0 { -x * self.below } else { x * self.above }
    }

    /// The slope with the penalty's, which at 0 is that of the side that descends, if either does.
    fn slope(self, x: f64, smooth: f64) -> f64 {
        match x {
            _ if x > 0.0 || (x == 0.0 && smooth + self.above < 0.0) => smooth + self.above,
            _ if x < 0.0 || smooth - self.below > 0.0 => smooth - self.below,
            _ => 0.0,
        }
    }
}

struct Point {
    position: Vec<f64>,
    value: f64,
    /// Of the smooth part.
    gradient: Vec<f64>,
}

/// Where a search stands, and what it has learned of the curvature. It can go on from there with
/// another objective that is much like the first.
pub(super) struct Search {
    pub position: Vec<f64>,
    /// One for each entry, or none.
    corners: Vec<Corner>,
    /// The newest first.
    updates: VecDeque<Update>,
    pub iterations: usize,
    pub converged: bool,
    /// The gradient's largest entry.
    pub steepest: f64,
}

/// A past step, the change of gradient over it, and their product.
struct Update {
    step: Vec<f64>,
    change: Vec<f64>,
    curvature: f64,
}

impl Update {
    fn new(step: Vec<f64>, change: Vec<f64>) -> Option<Update> {
        Some(Update { curvature: dot(&step, &change), step, change }).filter(|update| update.curvature > 0.0)
    }
}

fn difference(new: &[f64], old: &[f64]) -> Vec<f64> {
    new.iter().zip(old).map(|(a, b)| a - b).collect()
}

impl Search {
    pub fn from_zero(size: usize, corners: Vec<Corner>) -> Search {
        Search {
            position: vec![0.0; size],
            corners,
            updates: VecDeque::new(),
            iterations: 0,
            converged: false,
            steepest: f64::INFINITY,
        }
    }

    /// `smooth` gives the value and the gradient. Stops when no entry of that exceeds `tolerance`, and the decrease
    /// still expected is a small fraction of the value. The second test matters where the value itself is tiny, as it
    /// is for separable classes.
    pub fn minimize(
        &mut self,
        mut smooth: impl FnMut(&[f64]) -> Result<(f64, Vec<f64>)>,
        most: usize,
        tolerance: f64,
        watch: &Watch,
    ) -> Result<()> {
        let corners = self.corners.clone();
        let mut evaluate = |position: Vec<f64>| {
            let (value, gradient) = watch.check().map_err(Into::into).and_then(|()| smooth(&position))?;
            let penalty: f64 = corners.iter().zip(&position).map(|(corner, &x)| corner.cost(x)).sum();
            Ok(Point { position, value: value + penalty, gradient })
        };
        let mut here = evaluate(std::mem::take(&mut self.position))?;
        let memory = (REMEMBERED_NUMBERS / here.position.len()).clamp(*MEMORY.start(), *MEMORY.end());
        self.iterations = 0;
        self.converged = loop {
            let mut slopes = here.gradient.clone();
            slopes
                .iter_mut()
                .zip(&self.corners)
                .zip(&here.position)
                .for_each(|((slope, corner), &x)| *slope = corner.slope(x, *slope));
            let direction = self.direction(&here.position, &slopes);
            self.steepest = slopes.iter().map(|slope| slope.abs()).max_by(f64::total_cmp).unwrap_or(0.0);
            let flat = self.steepest <= tolerance;
            if flat && -dot(&slopes, &direction) <= 0.1 * tolerance * here.value.abs().min(1.0) {
                break true;
            }
            if self.iterations == most {
                break false;
            }
            let Some(next) = self.line_search(&mut evaluate, &here, &slopes, &direction)? else { break flat };
            if let Some(update) =
                Update::new(difference(&next.position, &here.position), difference(&next.gradient, &here.gradient))
            {
                self.updates.push_front(update);
                self.updates.truncate(memory);
            }
            (here, self.iterations) = (next, self.iterations + 1);
            watch.iterated(self.iterations, most, Some(here.value));
        };
        self.position = here.position;
        Ok(())
    }

    fn direction(&self, position: &[f64], slopes: &[f64]) -> Vec<f64> {
        if self.corners.is_empty() {
            return descent(slopes, self.updates.iter());
        }
        let is_at_corner = |at: usize| position[at] == 0.0 && self.corners[at].below > 0.0;
        let free = Vec::from_iter((0..slopes.len()).filter(|&at| !is_at_corner(at) || slopes[at] != 0.0));
        let own = |all: &[f64]| Vec::from_iter(free.iter().map(|&at| all[at]));
        let updates = Vec::from_iter(
            self.updates.iter().filter_map(|update| Update::new(own(&update.step), own(&update.change))),
        );
        let mut direction = vec![0.0; slopes.len()];
        for (&at, entry) in free.iter().zip(descent(&own(slopes), updates.iter())) {
            direction[at] = if is_at_corner(at) && entry * slopes[at] > 0.0 { 0.0 } else { entry };
        }
        direction
    }

    /// A point that meets the Wolfe conditions, or `None` if rounding hides every such point.
    fn line_search(
        &self,
        evaluate: &mut impl FnMut(Vec<f64>) -> Result<Point>,
        from: &Point,
        slopes: &[f64],
        direction: &[f64],
    ) -> Result<Option<Point>> {
        let (mut too_short, mut too_long, mut length) = (0.0, f64::INFINITY, 1.0);
        for _ in 0..if dot(slopes, direction) < 0.0 { MOST_TRIALS } else { 0 } {
            let (mut position, mut is_stopped) = (from.position.clone(), false);
            add_scaled(&mut position, length, direction);
            for ((new, old), corner) in position.iter_mut().zip(&from.position).zip(&self.corners) {
                if *new * old < 0.0 && corner.below > 0.0 {
                    (*new, is_stopped) = (0.0, true);
                }
            }
            let (step, point) = (difference(&position, &from.position), evaluate(position)?);
            let slope = dot(slopes, &step);
            let new_slope = slope + (dot(&point.gradient, &step) - dot(&from.gradient, &step));
            let lower = point.value <= from.value + LEAST_DECREASE * slope
                || (point.value <= from.value + VALUE_NOISE * from.value.abs() && new_slope <= -0.8 * slope);
            match (lower && slope < 0.0, is_stopped || new_slope >= MOST_SLOPE_LEFT * slope) {
                (true, true) => return Ok(Some(point)),
                (true, false) => too_short = length,
                (false, _) => too_long = length,
            }
            length = if too_long.is_finite() { too_short + (too_long - too_short) * 0.4 } else { length * 4.0 };
        }
        Ok(None)
    }
}

/// The two-loop recursion.
fn descent<'a>(gradient: &[f64], updates: impl DoubleEndedIterator<Item = &'a Update> + Clone) -> Vec<f64> {
    let (mut direction, mut shares) = (Vec::from_iter(gradient.iter().map(|entry| -entry)), Vec::new());
    for Update { step, change, curvature } in updates.clone() {
        shares.push(dot(step, &direction) / curvature);
        add_scaled(&mut direction, -shares[shares.len() - 1], change);
    }
    if let Some(Update { change, curvature, .. }) = updates.clone().next() {
        let scale = curvature / dot(change, change);
        direction.iter_mut().for_each(|entry| *entry *= scale);
    }
    for (Update { step, change, curvature }, share) in updates.rev().zip(shares.into_iter().rev()) {
        let excess = dot(change, &direction) / curvature;
        add_scaled(&mut direction, share - excess, step);
    }
    direction
}
