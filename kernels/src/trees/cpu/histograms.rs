//! Sums a node's rows into its histogram.

use rayon::prelude::*;
use wide::i64x2;

use super::{GROUP, Histogram, HostRows};
use crate::simd::prefetch;
use crate::trees::{BINS, Level, Row};

/// A task takes the features of one cache line.
const STRIPE: usize = 64;
/// The rows of a block are gathered into L2, and then pass through each group's sums in L1.
const BLOCK_ROWS: usize = 4096;
const PREFETCHED_ROWS: usize = 24;

type Sums = [[i64; 2]; BINS];

/// `sums` are one feature's, and `more` has a number for each channel.
#[inline(always)]
pub fn add_to_bin(sums: &mut [Sums], bin: usize, more: &[i64]) {
    more.iter().enumerate().for_each(|(channel, more)| sums[channel / 2][bin % BINS][channel % 2] += more);
}

pub fn combine(sums: &mut [Sums], other: &[Sums], sign: i64) {
    for (sum, x) in sums.as_flattened_mut().as_flattened_mut().iter_mut().zip(other.as_flattened().as_flattened()) {
        *sum += if sign < 0 { -x } else { *x };
    }
}

#[inline(always)]
fn add_group(sums: &mut [Sums], pairs: usize, bins: &[[u8; GROUP]], addends: &[i64x2]) {
    let sums: [&mut Sums; GROUP] =
        sums.get_disjoint_mut(std::array::from_fn(|feature| feature * pairs)).expect("a whole group");
    for (bins, &addend) in bins.iter().zip(addends) {
        for feature in 0..GROUP {
            let sum = &mut sums[feature][usize::from(bins[feature])];
            *sum = bytemuck::cast(bytemuck::cast::<_, i64x2>(*sum) + addend);
        }
    }
}

impl HostRows {
    /// `sums` are those of the features from `first` on. Rows are shared out in parts of about `grain`.
    fn sum_rows(&self, rows: &[Row], first: usize, sums: &mut [Sums], grain: usize) {
        if rows.len() > grain {
            let ((earlier, later), mut other) = (rows.split_at(rows.len() / 2), Vec::new());
            let length = sums.len();
            rayon::join(
                || self.sum_rows(earlier, first, sums, grain),
                || {
                    other = vec![[[0; 2]; BINS]; length];
                    self.sum_rows(later, first, &mut other, grain);
                },
            );
            return combine(sums, &other, 1);
        }
        let (pairs, groups) = (self.pairs(), sums.len() / self.pairs() / GROUP);
        // An odd number of cache lines apart, so that the groups do not evict one another.
        let room = rows.len().min(BLOCK_ROWS).next_multiple_of(16) + 8;
        let (mut gathered, mut addends) = (vec![[0; GROUP]; groups * room], Vec::with_capacity(room));
        let bins_of = |row: &Row| &self.bins[row.index as usize * self.stride + first..][..groups * GROUP];
        for block in rows.chunks(BLOCK_ROWS) {
            for (position, row) in block.iter().enumerate() {
                if let Some(ahead) = block.get(position + PREFETCHED_ROWS).map(bins_of) {
                    prefetch(&ahead[0]);
                    prefetch(&ahead[ahead.len() - 1]);
                }
                for (group, bins) in bins_of(row).as_chunks::<GROUP>().0.iter().enumerate() {
                    gathered[group * room + position] = *bins;
                }
            }
            for pair in 0..pairs {
                addends.clear();
                addends.extend(block.iter().map(|row| bytemuck::cast::<_, i64x2>(self.addends(row, pair))));
                for (sums, bins) in sums.chunks_mut(GROUP * pairs).zip(gathered.chunks(room)) {
                    add_group(&mut sums[pair..], pairs, bins, &addends);
                }
            }
        }
    }

    pub(super) fn build_histograms(&mut self, level: &Level) {
        let mut slots = std::mem::take(&mut self.slots);
        slots.resize_with(
            level.builds.iter().map(|build| build.slot as usize + 1).fold(slots.len(), usize::max),
            Vec::new,
        );
        // A build and the subtraction that follows it are one task, while its sums are in cache.
        let mut take = |slot: u32| (slot, std::mem::take(&mut slots[slot as usize]));
        let parent_of = |slot: u32| level.subtractions.iter().find(|pair| pair[1] == slot).map(|pair| pair[0]);
        let mut tasks: Vec<_> =
            level.builds.iter().map(|build| (build, take(build.slot), parent_of(build.slot).map(&mut take))).collect();

        let work = level.builds.iter().map(|build| build.count()).sum::<usize>() * self.stride.div_ceil(STRIPE);
        let grain = (work / (2 * rayon::current_num_threads())).max(BLOCK_ROWS);
        let stripe = STRIPE * self.pairs();
        tasks.par_iter_mut().with_max_len(1).for_each(|(build, (_, own), parent): &mut (_, (u32, Histogram), _)| {
            own.resize(self.stride * self.pairs(), [[0; 2]; BINS]);
            let mut parents = parent.iter_mut().flat_map(|(_, sums): &mut (u32, Histogram)| sums.chunks_mut(stripe));
            let stripes: Vec<_> = own.chunks_mut(stripe).map(|sums| (sums, parents.next())).collect();
            stripes.into_par_iter().enumerate().for_each(|(number, (sums, parent))| {
                sums.fill([[0; 2]; BINS]);
                self.sum_rows(&self.list[build.begin as usize..build.end as usize], number * STRIPE, sums, grain);
                parent.into_iter().for_each(|parent| combine(parent, sums, -1));
            });
        });
        for (slot, histogram) in tasks.into_iter().flat_map(|(_, own, parent)| [own].into_iter().chain(parent)) {
            slots[slot as usize] = histogram;
        }
        self.slots = slots;
    }
}
