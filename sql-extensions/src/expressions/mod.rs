//! The bridge between DataFusion's expressions and row programs: lowering one to the other, and
//! calling back into DataFusion for what the programs do not have.

/// For a function whose `name` tells all that it does.
macro_rules! identified_by_name {
    ($function:ty) => {
        impl PartialEq for $function {
            fn eq(&self, other: &Self) -> bool {
                self.name == other.name
            }
        }

        impl Eq for $function {}

        impl std::hash::Hash for $function {
            fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
                self.name.hash(state);
            }
        }

        impl std::fmt::Debug for $function {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&self.name)
            }
        }
    };
}

mod functions;
mod graph_function;
mod lower;
mod repeatable;

pub(crate) use functions::{SessionFunctions, on_cpu};
pub(crate) use graph_function::{GraphFunction, sigmoid};
pub(crate) use identified_by_name;
pub(crate) use lower::{Lowering, Unlowerable};
