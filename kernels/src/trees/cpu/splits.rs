//! Finds each node's best split. Of equal gains the first wins: by the order in which the node tries
//! features, then with missing values on the right, then by the order of the bins.

use bytemuck::Zeroable;
use rayon::prelude::*;
use wide::i8x16;

use super::{GROUP, Histogram, HostRows, add_to_bin};
use crate::simd::vectorized;
use crate::trees::spread::{Tallies, Tally};
use crate::trees::{BINS, Level, MISSING_BIN, NONE, OpenNode, Split, SplitRule, Splits};

/// A task should be worth handing to another thread: about this many bins or rows.
const LEAST_TASK_WORK: usize = 4096;

type Sums = [[i64; 2]; BINS];

/// What is known of a level's nodes.
#[derive(Clone, Copy)]
pub(in crate::trees) struct Evidence<'a> {
    pub channels: usize,
    pub slots: &'a [Histogram],
    pub unslotted: Unslotted<'a>,
}

/// Where the sums of a node without a histogram come from.
#[derive(Clone, Copy)]
pub(in crate::trees) enum Unslotted<'a> {
    Rows(&'a HostRows),
    Tallied(&'a Tallies),
}

#[derive(Clone, Copy)]
struct Candidate {
    gain: f64,
    /// Among the features that the node tries.
    attempt: usize,
    missing_goes_left: bool,
    /// The last of the ordered bins that goes left.
    position: usize,
}

/// One feature of one node.
struct Scan<'a> {
    known: Evidence<'a>,
    level: &'a Level,
    /// For a node without a histogram. It is all zeros but for the bins that are `touched`.
    counted: Vec<Sums>,
    touched: [u64; BINS / 64],
    /// That node's rows: each one's channel and what it adds to the weight and to that; and one group of its bins.
    addends: Vec<(usize, [i64; 2])>,
    gathered: Vec<[u8; GROUP]>,
    /// Where those rows begin, and which group it is.
    at_hand: Option<(u32, usize)>,
    /// The bins that have rows, in the order in which they are tried.
    order: Vec<u8>,
    /// For each pair of channels, the sums up to each bin of the order; and those of missing values.
    running: Vec<Sums>,
    missing: Vec<[i64; 2]>,
    scores: [[f64; BINS]; 2],
}

#[inline(always)]
fn term(rule: &SplitRule, sum: f64) -> f64 {
    let shrunk = (sum.abs() - rule.l1).max(0.0);
    shrunk * shrunk
}

fn entropy_term(sum: f64) -> f64 {
    if sum > 0.0 { sum * sum.ln() } else { 0.0 }
}

impl<'a> Scan<'a> {
    fn new(known: Evidence<'a>, level: &'a Level) -> Scan<'a> {
        let zeros = vec![[[0; 2]; BINS]; known.channels.div_ceil(2)];
        let (order, missing) = (Vec::with_capacity(BINS), vec![[0; 2]; zeros.len()]);
        Scan {
            known,
            level,
            counted: zeros.clone(),
            touched: [0; 4],
            addends: Vec::new(),
            gathered: Vec::new(),
            at_hand: None,
            order,
            running: zeros,
            missing,
            scores: [[0.0; BINS]; 2],
        }
    }

    fn feature(&self, node: &OpenNode, attempt: usize) -> (usize, bool) {
        let entry = self.level.features[(node.first_feature as usize + attempt) % self.level.features.len()];
        (entry as usize / 2, entry % 2 == 1)
    }

    fn touched_bins(&self) -> impl Iterator<Item = usize> + use<> {
        let bits = |(word, bits): (usize, u64)| {
            let rest = std::iter::successors(Some(bits), |bits| Some(bits & bits.wrapping_sub(1)));
            rest.take_while(|&bits| bits != 0).map(move |bits| 64 * word + bits.trailing_zeros() as usize)
        };
        self.touched.into_iter().enumerate().flat_map(bits)
    }

    fn gather(&mut self, rows: &HostRows, node: &OpenNode, group: usize) {
        let before = self.at_hand.replace((node.rows.begin, group));
        let list = &rows.list[node.rows.begin as usize..node.rows.end as usize];
        if before.is_none_or(|(begin, _)| begin != node.rows.begin) {
            self.addends.clear();
            self.addends.extend(list.iter().map(|row| match rows.counts_votes {
                true => (row.gradient as usize + 1, [row.hessian as i64; 2]),
                false => (1, [row.hessian as i64, row.gradient as i64]),
            }));
        }
        if before != self.at_hand {
            let groups = rows.bins.as_chunks::<GROUP>().0;
            self.gathered.clear();
            self.gathered.extend(list.iter().map(|row| groups[row.index as usize * (rows.stride / GROUP) + group]));
        }
    }

    fn count(&mut self, node: &OpenNode, attempt: usize, feature: usize) {
        self.touched_bins().for_each(|bin| self.counted.iter_mut().for_each(|sums| sums[bin] = [0; 2]));
        // Bytes, since setting bits would make each row wait for the last.
        let mut is_touched = [0i8; BINS];
        match self.known.unslotted {
            Unslotted::Rows(rows) => {
                self.gather(rows, node, feature / GROUP);
                for (bins, &(channel, [weight, addend])) in self.gathered.iter().zip(&self.addends) {
                    let bin = usize::from(bins[feature % GROUP]);
                    is_touched[bin] = -1;
                    self.counted[0][bin][0] += weight;
                    self.counted[channel / 2][bin][channel % 2] += addend;
                }
            }
            Unslotted::Tallied(tallies) => {
                for (bin, more) in tallies.of(node.rows, attempt) {
                    is_touched[bin] = -1;
                    add_to_bin(&mut self.counted, bin, more);
                }
            }
        }
        let masks = bytemuck::cast::<_, [i8x16; BINS / 16]>(is_touched).map(|bytes| bytes.to_bitmask() as u16);
        self.touched = std::array::from_fn(|word| {
            masks[4 * word..][..4].iter().rfold(0, |bits, &mask| bits << 16 | u64::from(mask))
        });
    }

    /// Sets the order to the bins that have rows. Returns their sums, unless those are `counted`.
    #[inline(always)]
    fn find_bins(&mut self, node: &OpenNode, attempt: usize) -> Option<&'a [Sums]> {
        let (feature, pairs) = (self.feature(node, attempt).0, self.counted.len());
        let histogram = self.known.slots.get(node.rows.slot as usize).map(|all| &all[feature * pairs..][..pairs]);
        self.order.clear();
        match histogram {
            Some(sums) => {
                let (mut order, mut count) = ([0; BINS], 0);
                for (bin, sum) in sums[0].iter().enumerate() {
                    order[count % BINS] = bin as u8;
                    count += usize::from(sum[0] > 0);
                }
                self.order.extend_from_slice(&order[..count]);
            }
            None => {
                self.count(node, attempt, feature);
                self.touched_bins().for_each(|bin| self.order.push(bin as u8));
            }
        }
        histogram
    }

    fn tally(&mut self, node: &OpenNode, attempt: usize, tally: &mut Tally) {
        let sums = self.find_bins(node, attempt).unwrap_or(&self.counted);
        tally.lengths.push(self.order.len() as u16);
        tally.bins.extend(&self.order);
        for &bin in &self.order {
            tally.sums.extend((0..self.known.channels).map(|channel| sums[channel / 2][usize::from(bin)][channel % 2]));
        }
    }

    /// Sets the order and the running sums.
    #[inline(always)]
    fn prepare(&mut self, node: &OpenNode, attempt: usize) {
        let (histogram, is_categorical) = (self.find_bins(node, attempt), self.feature(node, attempt).1);
        let (sums, channel) = (histogram.unwrap_or(&self.counted), node.order_channel as usize);
        let has_missing = !is_categorical && self.order.pop_if(|last| usize::from(*last) == MISSING_BIN).is_some();
        if is_categorical {
            let mean = |&bin: &u8| {
                sums[channel / 2][usize::from(bin)][channel % 2] as f64
                    / (sums[0][usize::from(bin)][0] as f64 + self.level.rule.l2)
            };
            self.order.sort_by(|a, b| mean(a).total_cmp(&mean(b)));
        }
        for ((sums, running), missing) in sums.iter().zip(&mut self.running).zip(&mut self.missing) {
            let mut total = [0; 2];
            for (&bin, running) in self.order.iter().zip(running) {
                total = [total[0] + sums[usize::from(bin)][0], total[1] + sums[usize::from(bin)][1]];
                *running = total;
            }
            *missing = if has_missing { sums[MISSING_BIN] } else { [0; 2] };
        }
    }

    fn total(&self, channel: usize) -> i64 {
        let last = self.order.len().checked_sub(1).map_or(0, |last| self.running[channel / 2][last][channel % 2]);
        last + self.missing[channel / 2][channel % 2]
    }

    #[inline(always)]
    fn try_feature(&mut self, node: &OpenNode, attempt: usize, best: &mut Option<Candidate>) {
        self.prepare(node, attempt);
        let (rule, count, weight) = (self.level.rule, self.order.len(), self.total(0) as f64);
        let by_entropy = rule.by_entropy == 1;
        for missing_goes_left in [false, true].into_iter().take(1 + usize::from(self.missing[0][0] > 0)) {
            let start = |channel: usize| i64::from(missing_goes_left) * self.missing[channel / 2][channel % 2];
            let mut own = 0.0;
            for channel in 1..self.known.channels {
                let (start, total, [lefts, rights]) = (start(channel), self.total(channel) as f64, &mut self.scores);
                let places = lefts.iter_mut().zip(rights).zip(&self.running[channel / 2][..count]);
                #[inline(always)]
                fn add<'a>(
                    places: impl Iterator<Item = ((&'a mut f64, &'a mut f64), &'a [i64; 2])>,
                    channel: usize,
                    start: i64,
                    total: f64,
                    term: impl Fn(f64) -> f64,
                ) -> f64 {
                    for ((left, right), running) in places {
                        let sum = (start + if channel.is_multiple_of(2) { running[0] } else { running[1] }) as f64;
                        let (earlier_left, earlier_right) = if channel == 1 { (0.0, 0.0) } else { (*left, *right) };
                        (*left, *right) = (earlier_left + term(sum), earlier_right + term(total - sum));
                    }
                    term(total)
                }
                own += if by_entropy {
                    add(places, channel, start, total, entropy_term)
                } else {
                    add(places, channel, start, total, |sum| term(&rule, sum))
                };
            }
            let own = if by_entropy { own - entropy_term(weight) } else { own / (weight + rule.l2) };
            let (start, [gains, rights]) = (start(0), &mut self.scores);
            let places = gains.iter_mut().zip(&*rights).zip(&self.running[0][..count]);
            let allowed = |left: f64, score: f64| {
                if (left >= rule.least_weight) & (weight - left >= rule.least_weight) { score - own } else { f64::MIN }
            };
            if by_entropy {
                for ((gain, right_score), running) in places {
                    let left = (start + running[0]) as f64;
                    *gain = allowed(left, *gain - entropy_term(left) + (right_score - entropy_term(weight - left)));
                }
            } else {
                for ((gain, right_score), running) in places {
                    let left = (start + running[0]) as f64;
                    let (a, b) = (left + rule.l2, weight - left + rule.l2);
                    *gain = allowed(left, (*gain * b + right_score * a) / (a * b));
                }
            }
            let least = best.map_or(f64::MIN, |best| best.gain).max(rule.least_gain + rule.noise * own.abs());
            if gains[..count].iter().fold(false, |any, &gain| any | (gain > least)) {
                let (position, gain) = gains[..count]
                    .iter()
                    .copied()
                    .enumerate()
                    .fold((0, least), |best, next| if next.1 > best.1 { next } else { best });
                *best = Some(Candidate { gain, attempt, missing_goes_left, position });
            }
        }
    }

    /// Bins without rows go with the heavier side, but for those between numbers, which part midway.
    fn describe(&mut self, node: &OpenNode, best: Option<Candidate>, split: &mut Split, sums: &mut [i64]) {
        self.prepare(node, best.map_or(0, |best| best.attempt));
        let (lefts, totals) = sums.split_at_mut(self.known.channels);
        totals.iter_mut().enumerate().for_each(|(channel, total)| *total = self.total(channel));
        let Some(Candidate { gain, attempt, missing_goes_left, position }) = best else { return split.feature = NONE };
        for (channel, left) in lefts.iter_mut().enumerate() {
            *left = self.running[channel / 2][position][channel % 2]
                + i64::from(missing_goes_left) * self.missing[channel / 2][channel % 2];
        }
        let ((feature, is_categorical), is_left_heavier) = (self.feature(node, attempt), 2 * lefts[0] > totals[0]);
        *split = Split {
            gain,
            feature: feature as u32,
            left_rows: 0,
            left_bins: [if is_left_heavier { u32::MAX } else { 0 }; BINS / 32],
        };
        let send = |bins: &mut [u32], bin: usize, left: bool| {
            bins[bin / 32] = bins[bin / 32] & !(1 << (bin % 32)) | u32::from(left) << (bin % 32)
        };
        if is_categorical {
            return self
                .order
                .iter()
                .enumerate()
                .for_each(|(at, &bin)| send(&mut split.left_bins, bin.into(), at <= position));
        }
        let last = usize::from(self.order[position]);
        let count = self.order.get(position + 1).map_or(MISSING_BIN, |&next| (last + usize::from(next)).div_ceil(2));
        split.left_bins = std::array::from_fn(|word| ((1u64 << count.saturating_sub(32 * word).min(32)) - 1) as u32);
        send(
            &mut split.left_bins,
            MISSING_BIN,
            if self.missing[0][0] > 0 { missing_goes_left } else { is_left_heavier },
        );
    }
}

impl Evidence<'_> {
    pub(super) fn tally(self, level: &Level) -> Tally {
        let of_node = |scan: &mut Scan, node: &OpenNode| {
            let most = node.rows.count().min(BINS) * node.features as usize;
            let mut tally = Tally {
                lengths: Vec::new(),
                bins: Vec::with_capacity(most),
                sums: Vec::with_capacity(most * self.channels),
            };
            (0..node.features as usize).for_each(|attempt| scan.tally(node, attempt, &mut tally));
            tally
        };
        Tally::concat(level.nodes.par_iter().map_init(|| Scan::new(self, level), of_node).collect())
    }

    /// For some of the level's nodes.
    pub fn find_splits(self, level: &Level, nodes: &[OpenNode]) -> Splits {
        let (mut splits, mut sums) = (vec![Split::zeroed(); nodes.len()], vec![0; nodes.len() * 2 * self.channels]);
        let best_of = |scan: &mut Scan, node: &OpenNode, attempts: std::ops::Range<usize>| {
            let mut best = None;
            vectorized!(for attempt in attempts {
                scan.try_feature(node, attempt, &mut best);
            });
            best
        };
        nodes.par_iter().zip(&mut splits).zip(sums.par_chunks_mut(2 * self.channels)).for_each_init(
            || Scan::new(self, level),
            |scan, ((node, split), sums)| {
                let (work, features) =
                    (if node.rows.slot == NONE { node.rows.count() } else { BINS }, node.features as usize);
                let is_alone = nodes.len() < 2 * rayon::current_num_threads() || work > LEAST_TASK_WORK;
                let best = match LEAST_TASK_WORK.div_ceil(work) {
                    each if is_alone && each < features => {
                        let part = |scan: &mut Scan, part: usize| {
                            best_of(scan, node, part * each..features.min((part + 1) * each))
                        };
                        let parts =
                            (0..features.div_ceil(each)).into_par_iter().map_init(|| Scan::new(self, level), part);
                        parts
                            .flatten_iter()
                            .reduce_with(|earlier, later| if later.gain > earlier.gain { later } else { earlier })
                    }
                    _ => best_of(scan, node, 0..features),
                };
                scan.describe(node, best, split, sums);
            },
        );
        Splits { splits, sums }
    }
}
