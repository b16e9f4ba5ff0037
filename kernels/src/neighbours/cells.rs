//! An inverted file: each point belongs to the cell of its nearest centre, and a query searches only the cells that are
//! nearest to its own.

use serde::{Deserialize, Serialize};

use super::index::{Index, Ranges};
use super::{Metric, Points, in_boxes};
use crate::array::{Array, Place, words};
use crate::{Device, Result};

const SAMPLED_FOR_EACH: usize = 32;
const ITERATIONS: usize = 4;

#[derive(Debug, Serialize, Deserialize)]
pub struct Cells {
    centres: Points,
    probes: usize,
}

impl Cells {
    /// The table of which cell probes which is this many squared.
    pub const MOST: usize = 4096;

    /// A few steps of k-means on a sample. Both numbers are at least 1.
    pub fn fit(place: &Place, points: &Points, count: usize, probes: usize) -> Result<Cells> {
        let (space, stride) = (points.space, points.space.stride());
        let sample = points.sample(place, SAMPLED_FOR_EACH * count)?;
        let mut centres = sample.sample(place, count)?.into_host(place)?;
        let values = Points { space, values: Array::Host(sample.values.to_vec(place)?) }.widened();
        for _ in 0..ITERATIONS {
            let cells =
                Index::flat(place, &centres.copied(place)?)?.nearest(place, &sample, 1)?.rows.into_vec(place)?;
            let (mut means, mut counts) = (centres.widened(), vec![0.0; centres.count()]);
            for (point, &cell) in values.chunks(stride).zip(&cells) {
                counts[cell as usize] += 1.0;
                let (mean, share) = (&mut means[cell as usize * stride..], 1.0 / counts[cell as usize]);
                mean.iter_mut().zip(point).for_each(|(mean, x)| *mean += (x - *mean) * share);
            }
            centres = Points::narrowed(space, &means);
        }
        // Near cells get near numbers, so that a leaf's cells and a group's queries have much in common.
        let host = &Place::unwatched(Device::Cpu);
        let centres = centres.taken(host, &in_boxes(host, &centres, 1)?)?;
        Ok(Cells { probes: probes.min(centres.count()), centres })
    }

    pub(super) fn fits(&self, points: &Points) -> bool {
        self.centres.space == points.space
            && points.metric() != Metric::InnerProduct
            && self.centres.is_sound()
            && self.centres.count() <= Cells::MOST
            && (1..=self.centres.count()).contains(&self.probes)
    }
}

pub(super) struct Probing {
    centres: Box<Index>,
    /// Of each row.
    pub cells: Array<u32>,
    ranges: Ranges,
    /// For each cell: how many of the cells before each one it probes, and then how many in all.
    probed: Array<u16>,
    /// The fewest points that a cell's probes reach.
    least_reach: usize,
}

impl Probing {
    pub fn always_reaches(&self, count: usize) -> bool {
        count <= self.least_reach
    }

    pub fn cells_of(&self, place: &Place, queries: &Points) -> Result<Array<u32>> {
        Ok(self.centres.nearest(place, queries, 1)?.rows)
    }

    #[inline(always)]
    fn reaches(&self, cell: u32, least: u32, most: u32) -> bool {
        let probed = &self.probed.host()[cell as usize * (self.centres.count() + 1)..];
        probed[most as usize + 1] > probed[least as usize]
    }

    #[inline(always)]
    pub fn reaches_node(&self, cell: u32, node: usize) -> bool {
        let [least, inverse_most] = self.ranges.host()[node];
        self.reaches(cell, least, !inverse_most)
    }

    #[inline(always)]
    pub fn reaches_row(&self, cell: u32, row: u32) -> bool {
        let own = self.cells.host()[row as usize];
        self.reaches(cell, own, own)
    }

    /// For nearest.cu.
    pub fn words(&self, query_cells: &Array<u32>) -> [u64; 5] {
        words![query_cells, self.cells, self.ranges, self.probed, self.centres.count()]
    }
}

impl Index {
    /// Without `cells` it is exact.
    pub fn with_cells(place: &Place, points: &Points, cells: Option<&Cells>) -> Result<Index> {
        let Some(Cells { centres, probes }) = cells else { return Index::new(place, points) };
        let (count, on_device) = (centres.count(), centres.copied(place)?);
        let centres = Box::new(Index::flat(place, &on_device)?);
        let cells = centres.nearest(place, points, 1)?.rows;
        let nearest = centres.nearest(place, &on_device, *probes)?.rows.into_vec(place)?;
        let (mut sizes, mut probed) = (vec![0; count], vec![0u16; count * (count + 1)]);
        cells.to_vec(place)?.into_iter().for_each(|cell| sizes[cell as usize] += 1);
        for (probed, nearest) in probed.chunks_mut(count + 1).zip(nearest.chunks(*probes)) {
            nearest.iter().for_each(|&cell| probed[cell as usize + 1] = 1);
            (0..count).for_each(|cell| probed[cell + 1] += probed[cell]);
        }
        let reaches = nearest.chunks(*probes).map(|nearest| nearest.iter().map(|&cell| sizes[cell as usize]).sum());
        let (index, least_reach) = (Index::by_label(place, points, &cells)?, reaches.min().unwrap_or(0));
        let (ranges, probed) = (index.ranges(place, Some(&cells))?, Array::of(place, probed)?);
        Ok(Index { probing: Some(Probing { centres, cells, ranges, probed, least_reach }), ..index })
    }
}
