//! Transformers that learn little, and work on each column or row.

mod bins;
mod encoders;
mod imputer;
mod polynomial;
mod power;
mod scalers;
mod stop_words;
mod target_encoder;
mod text;

pub(crate) use bins::{BINARIZER, K_BINS_DISCRETIZER, QUANTILE_TRANSFORMER, above};
pub(crate) use encoders::{ONE_HOT_ENCODER, ORDINAL_ENCODER};
pub(crate) use imputer::{ADD_INDICATOR, SIMPLE_IMPUTER};
pub(crate) use polynomial::POLYNOMIAL_FEATURES;
pub(crate) use power::POWER_TRANSFORMER;
pub(crate) use scalers::{MAX_ABS_SCALER, MIN_MAX_SCALER, NORMALIZER, ROBUST_SCALER, STANDARDIZE};
pub(crate) use target_encoder::{TARGET, TARGET_ENCODER, TARGET_TYPE};
pub(crate) use text::{COUNT_VECTORIZER, HASHING_VECTORIZER, TFIDF_VECTORIZER};
