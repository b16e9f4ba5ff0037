//! HDBSCAN's tree of clusters, and the choice among them. A *level* is 1 over a distance, so it rises towards the leaves.

use warpframe_kernels::neighbours::{Edge, Member, Metric, NONE};
use warpframe_kernels::sets::Sets;

struct Cluster {
    parent: Option<usize>,
    rows: usize,
    is_leaf: bool,
    birth: f64,
    /// The highest level at which a row or a part leaves it.
    peak: f64,
    /// The sum, over its rows, of the level at which they leave it.
    levels: f64,
}

/// Children come before their parents, and the root is last.
pub(super) struct Hierarchy {
    clusters: Vec<Cluster>,
    /// For each row, the smallest cluster that has it and the level at which it leaves.
    exits: Vec<(u32, f64)>,
}

pub(super) struct Selection {
    pub takes_leaves: bool,
    pub epsilon: f64,
    pub most_rows: usize,
    pub allows_root: bool,
}

/// Rows that the edges so far have joined.
#[derive(Clone, Copy)]
struct Piece {
    rows: u32,
    /// Once it is large enough to be one.
    cluster: u32,
    /// Until then its rows are a ring, in which this one follows the row that the piece stands at.
    next: u32,
}

impl Hierarchy {
    /// From a spanning tree, lightest edge first. A cluster has at least `least` rows.
    pub fn new(edges: &[Edge], metric: Metric, least: usize) -> Hierarchy {
        let rows = edges.len() + 1;
        let mut pieces = Vec::from_iter((0..rows as u32).map(|next| Piece { rows: 1, cluster: NONE, next }));
        let (mut sets, mut tree) =
            (Sets::new(rows), Hierarchy { clusters: Vec::new(), exits: vec![(NONE, 0.0); rows] });
        for edge in edges {
            let Some(names) = sets.join(edge.rows).map(|names| names.map(|name| name as usize)) else { continue };
            let ([a, b], level) = (names.map(|name| pieces[name]), metric.distance(edge.weight).recip());
            let size = (a.rows + b.rows) as usize;
            pieces[names[0]].rows = size as u32;
            if size < least && size < rows {
                (pieces[names[0]].next, pieces[names[1]].next) = (b.next, a.next);
                continue;
            }
            let joined = match (a.cluster, b.cluster) {
                (NONE, only) | (only, NONE) if only != NONE => only as usize,
                (part, _) => {
                    let is_leaf = part == NONE;
                    tree.clusters.push(Cluster {
                        parent: None,
                        rows: 0,
                        is_leaf,
                        birth: 0.0,
                        peak: level,
                        levels: 0.0,
                    });
                    tree.clusters.len() - 1
                }
            };
            for (name, piece) in names.into_iter().zip([a, b]).filter(|(_, piece)| piece.cluster as usize != joined) {
                tree.clusters[joined].rows += piece.rows as usize;
                tree.clusters[joined].levels += f64::from(piece.rows) * level;
                if let Some(part) = tree.clusters.get_mut(piece.cluster as usize) {
                    (part.parent, part.birth) = (Some(joined), level);
                } else {
                    let ring = std::iter::successors(Some(name), |&row| Some(pieces[row].next as usize));
                    ring.take(piece.rows as usize).for_each(|row| tree.exits[row] = (joined as u32, level));
                }
            }
            pieces[names[0]].cluster = joined as u32;
        }
        tree
    }

    /// For each cluster, the chosen one that it is or lies in.
    fn choose(&self, selection: &Selection) -> Vec<Option<usize>> {
        let (clusters, mut below) = (&self.clusters, vec![0.0; self.clusters.len()]);
        let mut is_wanted = vec![false; clusters.len()];
        for (at, cluster) in clusters.iter().enumerate() {
            let stability = (cluster.levels - cluster.rows as f64 * cluster.birth).max(0.0);
            is_wanted[at] = match selection.takes_leaves {
                true => cluster.is_leaf,
                false => stability >= below[at] && cluster.rows <= selection.most_rows,
            } && (cluster.parent.is_some() || selection.allows_root);
            let best = if is_wanted[at] { stability } else { below[at] };
            cluster.parent.into_iter().for_each(|parent| below[parent] += best);
        }
        let topmost = |is_wanted: &[bool]| {
            let mut chosen = vec![None; clusters.len()];
            for (at, cluster) in clusters.iter().enumerate().rev() {
                chosen[at] = cluster.parent.and_then(|parent| chosen[parent]).or(is_wanted[at].then_some(at));
            }
            chosen
        };
        let mut is_wanted =
            Vec::from_iter(topmost(&is_wanted).into_iter().enumerate().map(|(at, own)| own == Some(at)));
        for (at, cluster) in clusters.iter().enumerate().filter(|(_, own)| own.birth.recip() < selection.epsilon) {
            if let Some(parent) =
                cluster.parent.filter(|&parent| clusters[parent].parent.is_some() || selection.allows_root)
            {
                is_wanted[parent] |= is_wanted[at];
            }
        }
        topmost(&is_wanted)
    }

    /// Each row's membership, and the number of clusters, which are numbered in the order of their first rows.
    pub fn members(&self, selection: &Selection, cores: impl Iterator<Item = f64>) -> (Vec<Member>, usize) {
        let (chosen, mut numbers, mut count) = (self.choose(selection), vec![None; self.clusters.len()], 0);
        let member = |(&(cluster, level), core): (&(u32, f64), f64)| {
            let noise = Member { label: -1.0, strength: 0.0, core, level, birth: 0.0, peak: 0.0 };
            let Some(&Some(chosen)) = chosen.get(cluster as usize) else { return noise };
            let Cluster { parent, birth, peak, .. } = self.clusters[chosen];
            // The root has all rows, so only its densest count.
            let birth = match parent {
                Some(_) => birth,
                None if selection.epsilon > 0.0 => selection.epsilon.recip(),
                None => peak,
            };
            if level < birth {
                return noise;
            }
            let label = *numbers[chosen].get_or_insert_with(|| {
                count += 1;
                (count - 1) as f64
            });
            let member = Member { label, birth, peak, ..noise };
            Member { strength: member.strength_at(level), ..member }
        };
        let members = self.exits.iter().zip(cores).map(member).collect();
        (members, count)
    }
}
