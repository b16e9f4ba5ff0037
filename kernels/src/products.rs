//! The dot products of many columns with many others, a tile of them at a time, on the CPU.

use num_traits::Float;

use crate::simd::{Real, has_many_registers, sum_lanes};

pub(crate) const VECTOR_BYTES: usize = 64;
/// This many columns are multiplied by as many others while they are in the nearest cache.
pub(crate) const TILE: usize = 4;

type Lanes<'a, T, const LANES: usize> = &'a [[T; LANES]];

/// Each product is left in lanes, which are yet to be summed.
#[inline(always)]
pub(crate) fn of_tile<T: Real, const LANES: usize>(
    left: &[Lanes<T, LANES>; TILE],
    right: &[Lanes<T, LANES>; TILE],
) -> [[[T; LANES]; TILE]; TILE] {
    if has_many_registers() {
        return four_by_four(left, right);
    }
    let mut products = [[[T::of(0.0); LANES]; TILE]; TILE];
    for (a, b) in [(0, 0), (0, 2), (2, 0), (2, 2)] {
        let found = two_by_two([left[a], left[a + 1]], [right[b], right[b + 1]]);
        [products[a][b], products[a][b + 1], products[a + 1][b], products[a + 1][b + 1]] = found;
    }
    products
}

#[inline(always)]
fn add<T: Real, const LANES: usize>(sums: &mut [T; LANES], a: &[T; LANES], b: &[T; LANES]) {
    for lane in 0..LANES {
        sums[lane] = Float::mul_add(a[lane], b[lane], sums[lane]);
    }
}

#[inline(always)]
fn two_by_two<T: Real, const LANES: usize>(left: [Lanes<T, LANES>; 2], right: [Lanes<T, LANES>; 2]) -> [[T; LANES]; 4] {
    let [mut s0, mut s1, mut s2, mut s3] = [[T::of(0.0); LANES]; 4];
    for ((l0, l1), (r0, r1)) in left[0].iter().zip(left[1]).zip(right[0].iter().zip(right[1])) {
        add(&mut s0, l0, r0);
        add(&mut s1, l0, r1);
        add(&mut s2, l1, r0);
        add(&mut s3, l1, r1);
    }
    [s0, s1, s2, s3]
}

#[inline(always)]
fn four_by_four<T: Real, const LANES: usize>(
    left: &[Lanes<T, LANES>; TILE],
    right: &[Lanes<T, LANES>; TILE],
) -> [[[T; LANES]; TILE]; TILE] {
    #[inline(always)]
    fn add_row<T: Real, const LANES: usize>(sums: &mut [[T; LANES]; TILE], a: [T; LANES], b: &[[T; LANES]; TILE]) {
        for column in 0..TILE {
            add(&mut sums[column], &a, &b[column]);
        }
    }
    let length = left[0].len();
    let [l0, l1, l2, l3] = [&left[0][..length], &left[1][..length], &left[2][..length], &left[3][..length]];
    let [r0, r1, r2, r3] = [&right[0][..length], &right[1][..length], &right[2][..length], &right[3][..length]];
    let [mut s0, mut s1, mut s2, mut s3] = [[[T::of(0.0); LANES]; TILE]; TILE];
    for at in 0..length {
        let b = [r0[at], r1[at], r2[at], r3[at]];
        add_row(&mut s0, l0[at], &b);
        add_row(&mut s1, l1[at], &b);
        add_row(&mut s2, l2[at], &b);
        add_row(&mut s3, l3[at], &b);
    }
    [s0, s1, s2, s3]
}

/// Gives `sink` each pair of positions, and the product of those columns.
#[inline(always)]
pub(crate) fn of_all_pairs<T: Real>(left: &[&[T]], right: &[&[T]], sink: impl FnMut(usize, usize, T)) {
    match size_of::<T>() {
        4 => in_lanes::<T, { VECTOR_BYTES / 4 }>(left, right, sink),
        _ => in_lanes::<T, { VECTOR_BYTES / 8 }>(left, right, sink),
    }
}

#[inline(always)]
fn in_lanes<'a, T: Real, const LANES: usize>(
    left: &[&'a [T]],
    right: &[&'a [T]],
    mut sink: impl FnMut(usize, usize, T),
) {
    // A tile that is short of columns repeats its last.
    let tile = |columns: &[&'a [T]]| std::array::from_fn(|at| columns[at.min(columns.len() - 1)].as_chunks().0);
    for (first_left, left) in (0..).step_by(TILE).zip(left.chunks(TILE)) {
        for (first_right, right) in (0..).step_by(TILE).zip(right.chunks(TILE)) {
            let products = of_tile::<T, LANES>(&tile(left), &tile(right));
            for (a, (left, products)) in left.iter().zip(products).enumerate() {
                for (b, (right, lanes)) in right.iter().zip(products).enumerate() {
                    let rest = left.as_chunks::<LANES>().1.iter().zip(right.as_chunks::<LANES>().1);
                    let product = rest.fold(sum_lanes(lanes), |sum, (&x, &y)| Float::mul_add(x, y, sum));
                    sink(first_left + a, first_right + b, product);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_shapes_of_tile_give_the_same_bits() {
        let column =
            |j: usize| Vec::from_iter((0..9).map(|i| [0, 1].map(|lane| ((i * 31 + j * 7 + lane) as f32).sin())));
        let columns = Vec::from_iter((0..TILE).map(column));
        let tile = std::array::from_fn(|j| &columns[j][..]);
        let large = four_by_four(&tile, &tile);
        assert_eq!(
            two_by_two([tile[0], tile[1]], [tile[2], tile[3]]),
            [large[0][2], large[0][3], large[1][2], large[1][3]]
        );
    }
}
