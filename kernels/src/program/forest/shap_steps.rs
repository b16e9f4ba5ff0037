//! Exact TreeSHAP as a fixed list of steps, the same for every row.
//!
//! Give each feature on a leaf's path the factor f(t) = z (1 - t) + o t, where z is the share of the
//! cover that its tests let through, and o is 1 if the row passes them all. The feature's Shapley
//! value from that leaf is the leaf's value times (o - z) times the integral over 0..1 of the other
//! features' factors. That is a polynomial, so a few Gauss points integrate it exactly.
//!
//! A walk around the tree keeps, at each point, the `product` of the path's factors and the `sum` of
//! value times product over the leaves so far. What a subtree gives to the feature above it is then
//! a weighted difference of that sum after and before it. So each branch is three steps: entering
//! it, crossing from its left to its right, and leaving. Each does the same three things:
//!
//! `sum += leaf * product;  share += weights · sum;  product *= factors`
//!
//! A row only chooses among three sets of weights and factors: it goes left, it goes right, or it
//! has failed an earlier test of the same feature.

use bytemuck::{Pod, Zeroable};

use super::{FLAG_BITS, Forest};

/// Beyond this many features on a path, the products would underflow.
pub(super) const MOST_PATH_FEATURES: usize = 64;
/// A branch that no training row took must still be undone by a division.
const LEAST_SHARE: f64 = 1e-12;

pub(super) const GOES_LEFT: u8 = 0;
pub(super) const GOES_RIGHT: u8 = 1;
pub(super) const HAS_FAILED: u8 = 2;
pub(super) const CASES: usize = 3;

pub(super) const ENTER: u8 = 0;
const CROSS: u8 = 1;
pub(super) const LEAVE: u8 = 2;
pub(super) const NO_ANCESTOR: u8 = u8::MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Step {
    pub leaf: f64,
    /// A threshold, or where a set starts.
    pub value: f64,
    pub test: u32,
    pub depth: u32,
    /// The nearest branch above that tests the same feature, and the way from it to this one.
    pub ancestor_depth: u32,
    pub ancestor_way: u8,
    pub kind: u8,
    padding: [u8; 2],
}

#[derive(Default)]
pub(super) struct Steps {
    pub steps: Vec<Step>,
    /// For each step and case, the weights at the points and then the factors.
    pub numbers: Vec<f64>,
}

/// The most branches, and the most features, on any one path.
#[derive(Clone, Copy, Default)]
pub(super) struct Shape {
    pub depth: usize,
    pub features: usize,
}

/// Gauss-Legendre points in 0..1, each with its weight.
pub(super) fn gauss_points(count: usize) -> Vec<(f64, f64)> {
    let n = count as f64;
    let legendre = |x: f64| {
        let next = |(last, before): (f64, f64), k: f64| (((2.0 * k - 1.0) * x * last - (k - 1.0) * before) / k, last);
        let (value, before) = (1..=count).map(|k| k as f64).fold((1.0, 0.0), next);
        (value, n * (x * value - before) / (x * x - 1.0))
    };
    let point = |k: usize| {
        let guess = (std::f64::consts::PI * (k as f64 + 0.75) / (n + 0.5)).cos();
        let root = (0..8).fold(guess, |x, _| x - legendre(x).0 / legendre(x).1);
        ((1.0 + root) / 2.0, 1.0 / ((1.0 - root * root) * legendre(root).1.powi(2)))
    };
    (0..count).map(point).collect()
}

/// A branch above the present one.
#[derive(Clone, Copy)]
struct Ancestor {
    feature: u32,
    way: u8,
    /// Its feature's z, down to the child on the way.
    share: f64,
}

impl Forest {
    fn children(&self, id: usize) -> Option<[usize; 2]> {
        Some(self.lefts[id] as usize).filter(|&left| left > 0).map(|left| [left, left + 1])
    }

    /// How a branch's cover divides between its children.
    fn shares(&self, children: [usize; 2]) -> [f64; 2] {
        let [left, right] = children.map(|child| f64::from(self.covers[child].clamp(0.0, f32::MAX)));
        let share =
            if left + right > 0.0 { (left / (left + right)).clamp(LEAST_SHARE, 1.0 - LEAST_SHARE) } else { 0.5 };
        [share, 1.0 - share]
    }

    pub(super) fn has_covers(&self) -> bool {
        self.groups.iter().flatten().all(|&root| self.lefts[root as usize] == 0 || self.covers[root as usize] > 0.0)
    }

    /// A subtree's mean over the training rows.
    pub(super) fn expected(&self, id: usize, position: usize) -> f64 {
        let Some(children) = self.children(id) else { return self.leaf_value(id, position) };
        self.shares(children).iter().zip(children).map(|(share, child)| share * self.expected(child, position)).sum()
    }

    pub(super) fn shape(&self) -> Shape {
        fn below(forest: &Forest, id: usize, uses: &mut [u16]) -> Shape {
            let Some(children) = forest.children(id) else { return Shape::default() };
            let feature = (forest.tests[id] >> FLAG_BITS) as usize;
            uses[feature] += 1;
            let [left, right] = children.map(|child| below(forest, child, uses));
            uses[feature] -= 1;
            Shape {
                depth: 1 + left.depth.max(right.depth),
                features: usize::from(uses[feature] == 0) + left.features.max(right.features),
            }
        }
        *self.shape.get_or_init(|| {
            let mut uses = vec![0; self.features];
            let trees = self.groups.iter().flatten().map(|&root| below(self, root as usize, &mut uses));
            trees.fold(Shape { depth: 1, features: 1 }, |a, b| Shape {
                depth: a.depth.max(b.depth),
                features: a.features.max(b.features),
            })
        })
    }

    /// For one `position` of the leaves of one tree.
    pub(super) fn steps(&self, root: u32, position: usize, points: &[(f64, f64)]) -> Steps {
        let mut walk = Walk { forest: self, position, points, path: Vec::new(), made: Steps::default() };
        walk.around(root as usize);
        walk.made
    }
}

struct Walk<'a> {
    forest: &'a Forest,
    position: usize,
    points: &'a [(f64, f64)],
    path: Vec<Ancestor>,
    made: Steps,
}

impl Walk<'_> {
    /// Returns the value that the next step must add: that of a leaf, or 0.
    fn around(&mut self, id: usize) -> f64 {
        let Forest { tests, values, divisor, .. } = self.forest;
        let Some(children) = self.forest.children(id) else {
            return self.forest.leaf_value(id, self.position) / divisor;
        };
        let feature = tests[id] >> FLAG_BITS;
        let ancestor = self.path.iter().rposition(|above| above.feature == feature);
        let before = ancestor.map_or(1.0, |at| self.path[at].share);
        let shares = self.forest.shares(children).map(|share| share * before);
        let mut step = Step {
            value: values[id],
            test: tests[id],
            depth: self.path.len() as u32,
            ancestor_depth: ancestor.unwrap_or(0) as u32,
            ancestor_way: ancestor.map_or(NO_ANCESTOR, |at| self.path[at].way),
            ..Step::zeroed()
        };
        for kind in [ENTER, CROSS, LEAVE] {
            self.made.steps.push(Step { kind, ..step });
            for case in [GOES_LEFT, GOES_RIGHT, HAS_FAILED] {
                // The feature's z and o above the branch, and on each of its ways.
                let above = (before, case != HAS_FAILED);
                let [left, right] = [GOES_LEFT, GOES_RIGHT].map(|way| (shares[usize::from(way)], case == way));
                let (from, to) = [(above, left), (left, right), (right, above)][usize::from(kind)];
                let factor = |(z, o): (f64, bool), t: f64| z * (1.0 - t) + f64::from(o) * t;
                let rate = |(z, o): (f64, bool), t: f64| (f64::from(o) - z) / factor((z, o), t);
                self.made.numbers.extend(self.points.iter().map(|&(t, weight)| weight * (rate(from, t) - rate(to, t))));
                self.made.numbers.extend(self.points.iter().map(|&(t, _)| factor(to, t) / factor(from, t)));
            }
            if let Some(&child) = children.get(usize::from(kind)) {
                self.path.push(Ancestor { feature, way: kind, share: shares[usize::from(kind)] });
                step.leaf = self.around(child);
                self.path.pop();
            }
        }
        0.0
    }
}
