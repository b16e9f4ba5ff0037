//! Mathematics as row programs: written with operators, and differentiated exactly.

mod derivative;
mod term;

pub(crate) use derivative::operation_name;
pub(crate) use term::{Term, Terms};
