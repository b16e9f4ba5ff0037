//! The distinct values of a column, for labels and for one-hot encoding.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, StringViewArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::Distinct;
use warpframe_kernels::program::{Graph, Keys, NodeId, Op, float_of_key};

use crate::Result;
use crate::columns::{Kind, value_type};

pub(crate) struct Categories {
    /// The column as Int64 or Utf8View, with NULL for NaN.
    key: NodeId,
    value_type: DataType,
    /// In ascending order.
    keys: Keys,
    pub counts: Vec<u64>,
    pub nulls: u64,
}

fn has_fractions(data_type: &DataType) -> bool {
    data_type.is_numeric() && !data_type.is_integer()
}

fn sorted<K: Ord>(counts: impl IntoIterator<Item = (K, u64)>) -> (Vec<K>, Vec<u64>) {
    let mut counts: Vec<(K, u64)> = counts.into_iter().collect();
    counts.sort_unstable();
    counts.into_iter().unzip()
}

impl Categories {
    pub fn count(dataset: &mut Dataset, column: NodeId) -> Result<Categories> {
        let graph = &mut dataset.graph;
        let value_type = value_type(graph.data_type(column)).clone();
        let is_text = Kind::of(&value_type) == Kind::Text;
        let key = if is_text {
            graph.cast(column, DataType::Utf8View)
        } else if has_fractions(&value_type) {
            let wide = graph.cast(column, DataType::Float64);
            graph.add(Op::FloatKey, &[wide], DataType::Int64)
        } else {
            graph.cast(column, DataType::Int64)
        };
        let pass = Distinct(dataset.features(&[key], None)?);
        let found = dataset.run(&pass)?;
        let (keys, counts) = if is_text {
            let (texts, counts) = sorted(found.texts);
            (Keys::Texts(texts), counts)
        } else {
            let (integers, counts) = sorted(found.integers);
            (Keys::Integers(integers), counts)
        };
        Ok(Categories { key, value_type, keys, counts, nulls: found.nulls })
    }

    /// The positions of the `most` commonest values, in ascending order. A tie goes to the smaller value.
    pub fn commonest(&self, most: usize) -> Vec<usize> {
        let mut kept: Vec<usize> = (0..self.counts.len()).collect();
        kept.sort_by_key(|&position| std::cmp::Reverse(self.counts[position]));
        kept.truncate(most);
        kept.sort_unstable();
        kept
    }

    pub fn keep_commonest(&mut self, most: usize) {
        let kept = self.commonest(most);
        fn pick<T: Clone>(all: &[T], kept: &[usize]) -> Vec<T> {
            kept.iter().map(|&position| all[position].clone()).collect()
        }
        self.counts = pick(&self.counts, &kept);
        self.keys = match &self.keys {
            Keys::Integers(keys) => Keys::Integers(pick(keys, &kept)),
            Keys::Texts(keys) => Keys::Texts(pick(keys, &kept)),
        };
    }

    /// The values of a column of floats or decimals.
    pub fn floats(&self) -> Option<impl Iterator<Item = f64>> {
        match &self.keys {
            Keys::Integers(keys) if has_fractions(&self.value_type) => Some(keys.iter().map(|&key| float_of_key(key))),
            _ => None,
        }
    }

    /// The values, in the column's own type.
    pub fn values(&self) -> Result<ArrayRef> {
        let wide: ArrayRef = match (&self.keys, self.floats()) {
            (_, Some(floats)) => Arc::new(Float64Array::from_iter_values(floats)),
            (Keys::Integers(keys), _) => Arc::new(Int64Array::from(keys.clone())),
            (Keys::Texts(keys), _) => Arc::new(StringViewArray::from_iter_values(keys)),
        };
        Ok(cast(&wide, &self.value_type)?)
    }

    /// The values as people would write them.
    pub fn texts(&self) -> Result<Vec<String>> {
        if let Some(floats) = self.floats() {
            return Ok(floats.map(|value| value.to_string()).collect());
        }
        let values = self.values()?;
        (0..values.len()).map(|row| Ok(array_value_to_string(&values, row)?)).collect()
    }

    /// Each row's position among the values: their count for any other value, and NULL for NULL.
    pub fn positions(&self, graph: &mut Graph) -> NodeId {
        graph.add(Op::Category(Arc::new(self.keys.clone())), &[self.key], DataType::Int32)
    }

    /// As [`Categories::positions`], with one past the count for NULL.
    pub fn positions_or_last(&self, graph: &mut Graph) -> NodeId {
        let (position, last) = (self.positions(graph), graph.number((self.counts.len() + 1) as f64, &DataType::Int32));
        graph.or_else(position, last)
    }

    /// Of two labels: the greater number, true, or the rarer string.
    pub fn usual_positive(&self) -> usize {
        usize::from(!(matches!(self.keys, Keys::Texts(_)) && self.counts[0] < self.counts[1]))
    }

    pub fn key(&self) -> NodeId {
        self.key
    }
}
