//! Ways to give each row a part, such as a fold.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

pub(crate) fn permutation(count: usize, seed: u64) -> Vec<u32> {
    let mut order = Vec::from_iter(0..count as u32);
    order.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
    order
}

/// How often each number occurs.
pub(crate) fn sizes(numbers: &[i32]) -> Vec<usize> {
    let mut sizes = vec![0; numbers.iter().max().map_or(0, |&last| last as usize + 1)];
    numbers.iter().for_each(|&number| sizes[number as usize] += 1);
    sizes
}

/// `part_of` each row's rank, when the rows are ordered by their classes and else at random.
pub(crate) fn dealt(classes: &[i32], seed: u64, part_of: impl Fn(usize) -> i32) -> Vec<i32> {
    let starts = sizes(classes).into_iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size)));
    let (mut next, mut parts) = (Vec::from_iter(starts), vec![0; classes.len()]);
    for row in permutation(classes.len(), seed) {
        let rank = &mut next[classes[row as usize] as usize];
        parts[row as usize] = part_of(*rank);
        *rank += 1;
    }
    parts
}

/// The earlier folds are the longer ones.
pub(crate) fn consecutive(rows: usize, count: usize) -> Vec<i32> {
    (0..count)
        .flat_map(|fold| std::iter::repeat_n(fold as i32, rows / count + usize::from(fold < rows % count)))
        .collect()
}

/// Keeps each group in one part. The largest go first, each to the part that is furthest below its share.
pub(crate) fn by_group(groups: &[i32], seed: u64, shares: &[f64]) -> Vec<i32> {
    let sizes = sizes(groups);
    let (mut order, mut held, mut parts) =
        (permutation(sizes.len(), seed), vec![0.0; shares.len()], vec![0; sizes.len()]);
    order.sort_by_key(|&group| std::cmp::Reverse(sizes[group as usize]));
    for group in order {
        let fullness = |part: &usize| held[*part] / shares[*part];
        let part = (0..shares.len()).min_by(|a, b| f64::total_cmp(&fullness(a), &fullness(b))).unwrap_or(0);
        (parts[group as usize], held[part]) = (part as i32, held[part] + sizes[group as usize] as f64);
    }
    groups.iter().map(|&group| parts[group as usize]).collect()
}

/// Part 0 for the earliest times, and one more from each of these ranks on. Equal times stay together.
pub(crate) fn by_time(times: &[f64], starts: impl Iterator<Item = usize>) -> Vec<i32> {
    let mut sorted = times.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    let firsts = Vec::from_iter(starts.map(|rank| sorted.get(rank).copied().unwrap_or(f64::INFINITY)));
    times.iter().map(|time| firsts.partition_point(|first| first <= time) as i32).collect()
}
