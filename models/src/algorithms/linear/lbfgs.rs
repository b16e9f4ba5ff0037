//! Limited-memory BFGS for a convex objective whose Hessian is roughly the identity.

use std::collections::VecDeque;

use warpframe_kernels::watch::Watch;

use crate::Result;
use crate::linalg::{add_scaled, dot};

const MEMORY: usize = 20;
const MOST_TRIALS: usize = 30;
/// The Wolfe conditions' two constants.
const LEAST_DECREASE: f64 = 1e-4;
const MOST_SLOPE_LEFT: f64 = 0.9;
/// Values closer than this fraction differ by rounding only, so their slopes decide.
const VALUE_NOISE: f64 = 1e-6;

pub(super) struct Point {
    pub position: Vec<f64>,
    pub value: f64,
    pub gradient: Vec<f64>,
}

/// Where a search stands, and what it has learned of the curvature. It can go on from there with
/// another objective that is much like the first.
pub(super) struct Search {
    pub position: Vec<f64>,
    /// The newest first.
    updates: VecDeque<Update>,
    pub iterations: usize,
    pub converged: bool,
}

impl Search {
    pub fn starting_at(position: Vec<f64>) -> Search {
        Search { position, updates: VecDeque::new(), iterations: 0, converged: false }
    }
}

/// A past step, and the change of gradient over it.
struct Update {
    step: Vec<f64>,
    change: Vec<f64>,
}

/// Stops when no entry of the gradient exceeds `tolerance`, and the decrease still expected is a
/// small fraction of the value. The second test matters where the value itself is tiny, as it is
/// for separable classes.
pub(super) fn minimize(
    mut evaluate: impl FnMut(Vec<f64>) -> Result<Point>,
    start: Search,
    most_iterations: usize,
    tolerance: f64,
    watch: &Watch,
) -> Result<Search> {
    let mut here = evaluate(start.position)?;
    let (mut updates, mut iterations) = (start.updates, 0);
    let converged = loop {
        let direction = descent(&here.gradient, &updates);
        let slope = dot(&here.gradient, &direction);
        let flat = here.gradient.iter().all(|entry| entry.abs() <= tolerance);
        if flat && -slope <= 0.1 * tolerance * here.value {
            break true;
        }
        if iterations == most_iterations {
            break false;
        }
        let Some(next) = line_search(&mut evaluate, &here, &direction, slope)? else {
            break flat;
        };
        let difference = |new: &[f64], old: &[f64]| new.iter().zip(old).map(|(a, b)| a - b).collect();
        updates.push_front(Update {
            step: difference(&next.position, &here.position),
            change: difference(&next.gradient, &here.gradient),
        });
        updates.truncate(MEMORY);
        (here, iterations) = (next, iterations + 1);
        watch.iterated(iterations, most_iterations, Some(here.value));
    };
    Ok(Search { position: here.position, updates, iterations, converged })
}

/// The two-loop recursion.
fn descent(gradient: &[f64], updates: &VecDeque<Update>) -> Vec<f64> {
    let mut direction: Vec<f64> = gradient.iter().map(|entry| -entry).collect();
    let mut shares = Vec::new();
    for Update { step, change } in updates {
        shares.push(dot(step, &direction) / dot(step, change));
        add_scaled(&mut direction, -shares[shares.len() - 1], change);
    }
    if let Some(Update { step, change }) = updates.front() {
        let scale = dot(step, change) / dot(change, change);
        direction.iter_mut().for_each(|entry| *entry *= scale);
    }
    for (Update { step, change }, share) in updates.iter().zip(shares).rev() {
        let excess = dot(change, &direction) / dot(step, change);
        add_scaled(&mut direction, share - excess, step);
    }
    direction
}

/// A point that meets the Wolfe conditions, or `None` if rounding hides every such point.
fn line_search(
    evaluate: &mut impl FnMut(Vec<f64>) -> Result<Point>,
    from: &Point,
    direction: &[f64],
    slope: f64,
) -> Result<Option<Point>> {
    let (mut too_short, mut too_long, mut length) = (0.0, f64::INFINITY, 1.0);
    for _ in 0..if slope < 0.0 { MOST_TRIALS } else { 0 } {
        let mut position = from.position.clone();
        add_scaled(&mut position, length, direction);
        let point = evaluate(position)?;
        let new_slope = dot(&point.gradient, direction);
        let lower = point.value <= from.value + LEAST_DECREASE * length * slope
            || (point.value <= from.value * (1.0 + VALUE_NOISE) && new_slope <= -0.8 * slope);
        match (lower, new_slope >= MOST_SLOPE_LEFT * slope) {
            (true, true) => return Ok(Some(point)),
            (true, false) => too_short = length,
            (false, _) => too_long = length,
        }
        length = if too_long.is_finite() { too_short + (too_long - too_short) * 0.4 } else { length * 4.0 };
    }
    Ok(None)
}
