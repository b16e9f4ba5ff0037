//! Grows one level: one upload, the kernels of histograms.cu and splits.cu, and one download.

use bytemuck::Pod;

use super::{DeviceRows, slot_bytes};
use crate::Result;
use crate::gpu::{Buffer, Gpu, Grid, Kernel, source};
use crate::trees::spread::Tally;
use crate::trees::{BINS, Level, Loss, NodeRows, OpenNode, Split, Splits, TreePart};

const BUILD_THREADS: usize = 512;
const BUILD_SHARED_BYTES: usize = 2 * BINS * 32 * 4;
const BUILD_BLOCKS_PER_MULTIPROCESSOR: usize = 2;
/// With fewer rows, a block would mostly be clearing and flushing its sums.
const LEAST_BUILT_ROWS: usize = 2048;
const COPY_THREADS: usize = 256;
const SCAN_WARPS: usize = 4;
const SCAN_WARPS_PER_MULTIPROCESSOR: usize = 128;
const MOVE_THREADS: usize = 256;
const MOVED_ROWS: usize = 8 * MOVE_THREADS;
const CANDIDATE_BYTES: usize = 16;
/// `Level` of splits.cu, which comes first in the upload.
const HEADER_WORDS: usize = 15;

#[derive(Clone, Copy)]
struct Kernels {
    clear: Kernel,
    build: Kernel,
    subtract: Kernel,
    try_features: Kernel,
    choose: Kernel,
    move_rows: Kernel,
    tally: Kernel,
}

/// A level whose description is on the device, and whose histograms are being built.
struct Begun {
    kernels: Kernels,
    header: u64,
    /// The address of where each node's tiles start, and how many there are in all.
    tiles: (u64, usize),
    warps_per_node: usize,
    /// The scratch has them, and then a count of right rows for each node.
    candidates: u64,
    right_rows: u64,
    /// The download has them, and then the nodes' sums.
    splits: u64,
}

fn warps(count: usize) -> Grid {
    Grid::new(count.div_ceil(SCAN_WARPS), 32 * SCAN_WARPS)
}

fn most_features(level: &Level) -> usize {
    level.nodes.iter().map(|node| node.features as usize).max().unwrap_or(1)
}

/// What one level leaves for the next, since a level is over in the time of a few allocations.
#[derive(Default)]
pub(super) struct Workspace {
    kernels: Option<Kernels>,
    /// For the upload, the kernels' scratch, and the download.
    buffers: [Option<Buffer>; 3],
}

/// The address of a buffer of at least `bytes`.
fn reserve(gpu: &Gpu, buffer: &mut Option<Buffer>, bytes: usize) -> Result<u64> {
    buffer.take_if(|buffer| buffer.bytes() < bytes);
    Ok(match buffer {
        Some(buffer) => buffer,
        empty => empty.insert(gpu.allocate(bytes.next_power_of_two())?),
    }
    .address())
}

fn reserved(buffer: &Option<Buffer>) -> &Buffer {
    buffer.as_ref().expect("the level has begun")
}

/// Appends items to the upload, and returns their offset in bytes.
fn append<T: Pod>(words: &mut Vec<u32>, items: &[T]) -> u64 {
    words.extend_from_slice(bytemuck::cast_slice(items));
    (4 * words.len() - size_of_val(items)) as u64
}

impl DeviceRows {
    fn group(&self) -> usize {
        self.stride.min(32)
    }

    fn kernels(&mut self, level: &Level) -> Result<Kernels> {
        if let Some(kernels) = self.level.kernels {
            return Ok(kernels);
        }
        let common = format!(
            "constexpr int CHANNELS = {};\nconstexpr bool COUNTS_VOTES = {};\n",
            self.channels,
            self.loss == Loss::Votes
        );
        let building = |name| {
            self.gpu.kernel(source!("histograms.cu"), &format!("{common}constexpr int GROUP = {};", self.group()), name)
        };
        let scanning = |name| {
            self.gpu.kernel(
                source!("splits.cu"),
                &format!("{common}constexpr bool BY_ENTROPY = {};", level.rule.by_entropy),
                name,
            )
        };
        let kernels = Kernels {
            clear: building(c"clear")?,
            build: building(c"build")?,
            subtract: building(c"subtract")?,
            try_features: scanning(c"try_features")?,
            choose: scanning(c"choose")?,
            move_rows: scanning(c"move_rows")?,
            tally: scanning(c"tally")?,
        };
        Ok(*self.level.kernels.insert(kernels))
    }

    /// The builds in parts that together fill the device once. Each part takes `blocks` blocks.
    fn parts(&self, builds: &[NodeRows], blocks: usize) -> Vec<NodeRows> {
        let room = (BUILD_BLOCKS_PER_MULTIPROCESSOR * self.gpu.properties().multiprocessors / blocks).max(1);
        let rows: usize = builds.iter().map(NodeRows::count).sum();
        let size = rows.div_ceil(room.saturating_sub(builds.len() / 2).max(room.div_ceil(2))).max(LEAST_BUILT_ROWS);
        let mut parts = Vec::new();
        for build in builds {
            let size = build.count().div_ceil(build.count().div_ceil(size));
            let part = |begin: u32| NodeRows {
                begin,
                end: build.end.min(begin.saturating_add(size as u32)),
                slot: build.slot,
            };
            parts.extend((build.begin..build.end).step_by(size).map(part));
        }
        // The long ones start first.
        parts.sort_by_key(|part| std::cmp::Reverse(part.count()));
        parts
    }

    fn result_bytes(&self, nodes: usize) -> usize {
        nodes * (size_of::<Split>() + 2 * self.channels * 8)
    }

    fn begin(&mut self, level: &Level) -> Result<Begun> {
        let (kernels, count) = (self.kernels(level)?, level.nodes.len());
        let part_blocks = self.stride / self.group() * self.channels.div_ceil(2);
        let (parts, mut tiles) = (self.parts(&level.builds, part_blocks), vec![0]);
        level
            .nodes
            .iter()
            .for_each(|node| tiles.push(tiles[tiles.len() - 1] + node.rows.count().div_ceil(MOVED_ROWS) as u32));
        let warps_per_node = (SCAN_WARPS_PER_MULTIPROCESSOR * self.gpu.properties().multiprocessors)
            .div_ceil(count)
            .min(most_features(level));

        let mut words = vec![0; 2 * HEADER_WORDS];
        let offsets = [
            append(&mut words, &level.nodes),
            append(&mut words, &level.features),
            append(&mut words, &level.builds),
            append(&mut words, &parts),
            append(&mut words, &level.subtractions),
            append(&mut words, &tiles),
        ];
        let (candidate_bytes, result_bytes) = (count * warps_per_node * CANDIDATE_BYTES, self.result_bytes(count));
        let (gpu, [upload, scratch, download]) = (&self.gpu, &mut self.level.buffers);
        let (header, candidates) =
            (reserve(gpu, upload, 4 * words.len())?, reserve(gpu, scratch, candidate_bytes + 4 * count)?);
        let (splits, right_rows) = (reserve(gpu, download, result_bytes)?, candidates + candidate_bytes as u64);
        let [nodes, features, builds, parts_address, subtractions, tiles_address] =
            offsets.map(|offset| header + offset);
        let (list, bins, histograms) = (self.lists[0].address(), self.bins.address(), self.histograms.address());
        let sizes = [count, level.features.len(), self.stride, warps_per_node].map(|size| size as u64);
        let fields =
            [bytemuck::cast_slice(&[level.rule]), &[nodes, features, list, bins, histograms][..], &sizes].concat();
        words[..2 * HEADER_WORDS].copy_from_slice(bytemuck::cast_slice(&fields));
        gpu.write(reserved(upload), &words)?;

        let slot_blocks = slot_bytes(self.stride, self.channels) / (16 * COPY_THREADS);
        let build_grid =
            Grid { shared_bytes: BUILD_SHARED_BYTES, ..Grid::new(parts.len() * part_blocks, BUILD_THREADS) };
        // SAFETY: the solver's slots are within the capacity and its ranges within the list.
        unsafe {
            gpu.launch(
                kernels.clear,
                Grid::new(level.builds.len() * slot_blocks, COPY_THREADS),
                &[builds, histograms, slot_blocks as u64],
            )?;
            gpu.launch(kernels.build, build_grid, &[parts_address, list, bins, self.stride as u64, histograms])?;
            gpu.launch(
                kernels.subtract,
                Grid::new(level.subtractions.len() * slot_blocks, COPY_THREADS),
                &[subtractions, histograms, slot_blocks as u64],
            )?;
        }
        Ok(Begun {
            kernels,
            header,
            tiles: (tiles_address, tiles[count] as usize),
            warps_per_node,
            candidates,
            right_rows,
            splits,
        })
    }

    /// The splits must be in the download, and both counts of each node's rows 0.
    fn move_rows(&mut self, &Begun { kernels, header, tiles, right_rows, splits, .. }: &Begun) -> Result<()> {
        let arguments = [header, tiles.0, splits, right_rows, self.lists[1].address()];
        // SAFETY: both lists have room for every row.
        unsafe { self.gpu.launch(kernels.move_rows, Grid::new(tiles.1, MOVE_THREADS), &arguments)? };
        self.lists.swap(0, 1);
        Ok(())
    }

    pub(super) fn grow_level(&mut self, level: &Level) -> Result<Splits> {
        let begun @ Begun { kernels, header, warps_per_node, candidates, right_rows, splits, .. } =
            self.begin(level)?;
        let (count, split_bytes) = (level.nodes.len(), level.nodes.len() * size_of::<Split>());
        // SAFETY: the buffers have the sizes that were reserved for the level.
        unsafe {
            self.gpu.launch(kernels.try_features, warps(count * warps_per_node), &[header, candidates])?;
            self.gpu.launch(
                kernels.choose,
                warps(count),
                &[header, candidates, splits, splits + split_bytes as u64, right_rows],
            )?;
        }
        if level.moves_rows {
            self.move_rows(&begun)?;
        }
        let mut found = self.gpu.get_first::<i64>(reserved(&self.level.buffers[2]), self.result_bytes(count) / 8)?;
        Ok(Splits { sums: found.split_off(split_bytes / 8), splits: bytemuck::cast_slice(&found).to_vec() })
    }
}

impl TreePart for DeviceRows {
    fn features(&self) -> usize {
        self.features
    }

    fn tally(&mut self, level: &Level) -> Result<Tally> {
        let (Begun { kernels, header, .. }, mut starts) = (self.begin(level)?, vec![0]);
        let (words, room) = (1 + self.channels, |node: &OpenNode| node.rows.count().min(BINS));
        level.nodes.iter().for_each(|node| starts.push(starts[starts.len() - 1] + room(node) * node.features as usize));
        let (entries, starts_there) =
            (self.gpu.allocate_filled(starts[level.nodes.len()] * words * 8, 0)?, self.gpu.put(&starts)?);
        let arguments = [header, starts_there.address(), most_features(level) as u64, entries.address()];
        // SAFETY: each list has room for as many bins as its node's rows can fill.
        unsafe { self.gpu.launch(kernels.tally, warps(level.nodes.len() * most_features(level)), &arguments)? };
        let (entries, mut tally) = (self.gpu.get::<i64>(&entries)?, Tally::default());
        for (node, start) in level.nodes.iter().zip(starts) {
            for list in entries[start * words..].chunks(room(node) * words).take(node.features as usize) {
                let filled = list.chunks(words).take_while(|entry| entry[1] > 0);
                tally.lengths.push(filled.clone().count() as u16);
                for entry in filled {
                    tally.bins.push(entry[0] as u8);
                    tally.sums.extend(&entry[1..]);
                }
            }
        }
        Ok(tally)
    }

    fn divide(&mut self, level: &Level, splits: &mut [Split]) -> Result<()> {
        let begun = self.begin(level)?;
        self.gpu.fill(reserved(&self.level.buffers[1]), 0)?;
        self.gpu.write(reserved(&self.level.buffers[2]), splits)?;
        self.move_rows(&begun)?;
        splits.copy_from_slice(&self.gpu.get_first(reserved(&self.level.buffers[2]), splits.len())?);
        Ok(())
    }
}
