//! Random numbers that depend on values alone, and so on neither the device nor the order of the
//! rows. SPLIT's results rest on these very bits.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt64Array};
use arrow::datatypes::{DataType, Float64Type, Int64Type, UInt64Type};

use super::{Graph, NodeId, Op, is_text};
use crate::simd::vectorized;

const NULL_WORD: u64 = 0x6c6c_756e_6c6c_756e;
/// SplitMix64's step from one state to the next.
pub(crate) const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's number `word + 1` from the seed `state`.
#[inline(always)]
pub fn stirred(state: u64, word: u64) -> u64 {
    let mut x = state.wrapping_add(word.wrapping_add(1).wrapping_mul(GOLDEN));
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// FNV-1a.
#[inline]
pub(crate) fn word_of_text(text: &[u8]) -> u64 {
    text.iter().fold(0xcbf2_9ce4_8422_2325, |word, &byte| (word ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

pub(super) fn stir(states: &ArrayRef, values: &ArrayRef) -> ArrayRef {
    let mut words: Vec<u64> = match values.data_type() {
        DataType::Int64 => values.as_primitive::<Int64Type>().values().iter().map(|&x| x as u64).collect(),
        DataType::Float64 => {
            let word = |x: &f64| if x.is_nan() { 0x7ff8_0000_0000_0000 } else { (x + 0.0).to_bits() };
            values.as_primitive::<Float64Type>().values().iter().map(word).collect()
        }
        _ => values.as_string_view().iter().map(|text| word_of_text(text.unwrap_or_default().as_bytes())).collect(),
    };
    values.nulls().iter().for_each(|nulls| (!nulls.inner()).set_indices().for_each(|row| words[row] = NULL_WORD));
    let states = states.as_primitive::<UInt64Type>().values();
    vectorized!(words.iter_mut().zip(states).for_each(|(word, &state)| *word = stirred(state, *word)));
    Arc::new(UInt64Array::from(words))
}

pub(super) fn fraction(bits: &ArrayRef) -> ArrayRef {
    // The high bits become the mantissa of a number from 1 to 2.
    let of = |bits: u64| (f64::from_bits(1f64.to_bits() | bits >> 12) - 1.0) + f64::EPSILON / 2.0;
    Arc::new(bits.as_primitive::<UInt64Type>().unary::<_, Float64Type>(of))
}

/// The type in which a value is stirred in, if it can be. Integers of any width give the same bits.
pub fn stirred_type(data_type: &DataType) -> Option<DataType> {
    use DataType::*;
    match data_type {
        _ if is_text(data_type) => Some(Utf8View),
        Dictionary(_, values) => stirred_type(values),
        Boolean | Date32 | Date64 | Timestamp(..) | Null => Some(Int64),
        _ if data_type.is_integer() && *data_type != UInt64 => Some(Int64),
        _ => data_type.is_numeric().then_some(Float64),
    }
}

impl Graph {
    /// A Float64 strictly between 0 and 1, from a seed and values that have a [`stirred_type`].
    pub fn uniform(&mut self, seed: u64, values: &[NodeId]) -> NodeId {
        let mut state = self.literal(Arc::new(UInt64Array::from(vec![stirred(seed, 0)])));
        for &value in values {
            let value = self.cast(value, stirred_type(self.data_type(value)).unwrap_or(DataType::Utf8View));
            state = self.add(Op::Stir, &[state, value], DataType::UInt64);
        }
        self.add(Op::Fraction, &[state], DataType::Float64)
    }
}
