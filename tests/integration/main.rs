//! Every test that runs SQL. Those that need a GPU are ignored unless asked for; files are found
//! relative to the repository's root.

mod command;
mod common_checks;
mod corpus;
mod expressions;
mod hard_cases;
mod large;
mod manual;
mod parquet_scan;
mod placement;
mod reference;
mod support;
