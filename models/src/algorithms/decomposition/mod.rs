//! Transformers that project the features on fewer axes.

mod axes;
mod pca;
mod random_projection;

pub(crate) use pca::{PCA, TRUNCATED_SVD};
pub(crate) use random_projection::{GAUSSIAN_RANDOM_PROJECTION, SPARSE_RANDOM_PROJECTION};

use crate::{Result, refuse};

/// The most numbers in a projection's matrix.
const MOST_ENTRIES: usize = 1 << 27;

pub(super) fn numbered(prefix: &str, count: usize) -> Vec<String> {
    (1..=count).map(|number| format!("{prefix}{number}")).collect()
}

fn check_size(algorithm: &str, count: usize, width: usize) -> Result<()> {
    if count * width > MOST_ENTRIES {
        refuse!(
            "{algorithm} cannot hold {count} components of {width} features, which is over {MOST_ENTRIES} numbers; ask for fewer of either"
        );
    }
    Ok(())
}
