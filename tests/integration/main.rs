//! Every test that runs SQL. Those that need a GPU are ignored unless asked for; files are found
//! relative to the repository's root.

mod beyond_memory;
mod cluster;
mod command;
mod common_checks;
mod corpus;
mod csv;
mod distributions;
mod exchange;
mod expressions;
mod files;
mod hard_cases;
mod large;
mod leaks;
mod library;
mod manual;
mod model_files;
mod model_store;
mod neighbours;
mod parquet_scan;
mod placement;
mod queries;
mod reference;
mod relational;
mod remote;
mod server;
mod shap;
mod shell;
mod statements;
mod stock;
mod support;
mod tpch;
#[path = "../../benches/tpch_queries.rs"]
mod tpch_queries;
mod trees;
mod whole_machine;
