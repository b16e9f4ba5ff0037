//! Orders points so that near ones stand together. No answer depends on the order, only the time that it takes.

use num_traits::Float;
use rayon::prelude::*;

use super::Points;
use crate::Result;
use crate::array::{Array, Place, words};
use crate::column::Indices;
use crate::gpu::{Gpu, Grid, source};
use crate::simd::{Real, with_real};

const SAMPLED: usize = 32;
const LEAST_TASK_ROWS: usize = 4096;

/// The order of a k-d tree: each aligned run of `leaf` times a power of two rows is halved along the feature that varies most in it.
pub(crate) fn in_boxes(place: &Place, points: &Points, leaf: usize) -> Result<Array<u32>> {
    let Some(gpu) = place.gpu() else {
        return with_real!(&points.space.real(), T => {
            let mut rows = Vec::from_iter((0..points.count() as u32).map(|row| (T::of(0.0), row)));
            halve(points.host::<T>(), points.space.stride(), &mut rows, leaf);
            Ok(Array::Host(rows.into_iter().map(|pair| pair.1).collect()))
        });
    };
    on_gpu(gpu, points, leaf)
}

pub(super) fn by_label(place: &Place, labels: &Array<u32>) -> Result<Array<u32>> {
    let Some(gpu) = place.gpu() else {
        let (mut rows, labels) = (Vec::from_iter(0..labels.len() as u32), labels.host());
        rows.par_sort_by_key(|&row| labels[row as usize]);
        return Ok(Array::Host(rows));
    };
    labels.ascending(gpu)
}

fn halve<T: Real>(points: &[T], stride: usize, rows: &mut [(T, u32)], leaf: usize) {
    if rows.len() <= leaf {
        return;
    }
    let point = |at: usize| &points[rows[at].1 as usize * stride..][..stride];
    let mut moments = vec![[0.0f64; 2]; stride];
    for at in (0..SAMPLED).map(|at| at * rows.len() / SAMPLED) {
        for ((moments, &x), &origin) in moments.iter_mut().zip(point(at)).zip(point(0)) {
            let gap = Into::<f64>::into(x) - Into::<f64>::into(origin);
            *moments = [moments[0] + gap, moments[1] + gap * gap];
        }
    }
    let spread = |&feature: &usize| moments[feature][1] - moments[feature][0].powi(2) / SAMPLED as f64;
    let feature = (0..stride).max_by(|a, b| spread(a).total_cmp(&spread(b)).then(b.cmp(a))).unwrap_or(0);
    let key = |pair: &mut (T, u32)| pair.0 = points[pair.1 as usize * stride + feature];
    let (half, is_large) = (rows.len().next_power_of_two() / 2, rows.len() >= LEAST_TASK_ROWS);
    if is_large {
        rows.par_iter_mut().with_min_len(LEAST_TASK_ROWS).for_each(key);
    } else {
        rows.iter_mut().for_each(key);
    }
    debug_assert!(rows.iter().all(|pair| !Float::is_nan(pair.0)));
    rows.select_nth_unstable_by(half, |a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
    let (left, right) = rows.split_at_mut(half);
    if is_large {
        rayon::join(|| halve(points, stride, left, leaf), || halve(points, stride, right, leaf));
    } else {
        [left, right].into_iter().for_each(|rows| halve(points, stride, rows, leaf));
    }
}

/// One sort for each level.
fn on_gpu(gpu: &Gpu, points: &Points, leaf: usize) -> Result<Array<u32>> {
    let (count, stride, module) =
        (points.count(), points.space.stride(), points.space.module(gpu, source!("order.cu")));
    let (mut order, mut span) = (Indices::runs(gpu, 0, count, 1, 1)?, count.next_power_of_two());
    while span > leaf {
        let nodes = count.div_ceil(span);
        let (cuts, keys) = (Array::<[f64; 2]>::unfilled(gpu, nodes)?, Array::<u32>::unfilled(gpu, count)?);
        let bits = (u32::BITS - nodes.next_power_of_two().ilog2()).min(16) as usize;
        let shared = words![count, points.values, stride, order.address() as usize, span, cuts];
        // SAFETY: there is a cut for each node, and a key for each row.
        unsafe {
            module.launch(c"choose_cuts", Grid::new(nodes, 32), &shared)?;
            module.launch(c"make_keys", Grid::each(count), &[&shared[..], &words![bits, keys]].concat())?;
        }
        (order, span) = (keys.ascending(gpu)?.indices()?.of_indices(gpu, &order)?, span / 2);
    }
    Ok(Array::Device(order.column.values))
}
