use arrow::array::{Array, ArrayRef, AsArray};

/// An array that is part of a program: a literal, or a table of labels.
#[derive(Clone, Debug)]
pub struct Constant(pub ArrayRef);

impl Constant {
    /// Each value in the low bytes of a word. The type must be a device type.
    pub(super) fn words(&self) -> Vec<u64> {
        if let Some(booleans) = self.0.as_boolean_opt() {
            return booleans.values().iter().map(u64::from).collect();
        }
        let data = self.0.to_data();
        let width = data.data_type().primitive_width().unwrap_or(1);
        let values = data.buffers()[0][data.offset() * width..].chunks(width);
        let widen = |value: &[u8]| {
            let mut word = [0; 8];
            word[..width].copy_from_slice(value);
            u64::from_le_bytes(word)
        };
        values.take(data.len()).map(widen).collect()
    }
}
