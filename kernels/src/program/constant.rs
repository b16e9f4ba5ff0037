//! The values that a program holds.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};

use crate::Result;
use crate::column::{device_bits, fixed_values};

/// An array that is part of a program: a literal, or a table of labels.
#[derive(Clone, Debug)]
pub struct Constant(pub ArrayRef);

impl Constant {
    /// Each value in the low bytes of one word or two. The type must be a device type, and no string.
    pub(super) fn words(&self) -> Option<Vec<u64>> {
        if let Some(booleans) = self.0.as_boolean_opt() {
            return Some(booleans.values().iter().map(u64::from).collect());
        }
        let widen = |value: &[u8]| {
            let mut word = [0; 8];
            word[..value.len()].copy_from_slice(value);
            u64::from_le_bytes(word)
        };
        Some(fixed_values(&self.0).ok()?.chunks(device_bits(self.0.data_type())?.min(64) / 8).map(widen).collect())
    }
}

/// Gives an array of one value, once the statement has worked it out.
#[derive(Clone)]
pub struct Subquery(pub Arc<dyn Fn() -> Result<ArrayRef> + Send + Sync>);

impl std::fmt::Debug for Subquery {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a subquery")
    }
}
