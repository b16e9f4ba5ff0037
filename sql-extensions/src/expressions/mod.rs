//! The bridge between DataFusion's expressions and row programs: lowering one to the other, and
//! calling back into DataFusion for what the programs do not have.

mod functions;
mod lower;
mod repeatable;

pub(crate) use functions::SessionFunctions;
pub(crate) use lower::{Lowering, Unlowerable};
