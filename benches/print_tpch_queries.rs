//! Prints the benchmark's TPC-H queries as a JSON list.

mod tpch_queries;

const SCALE: f64 = 10.0;

fn main() {
    println!("{}", serde_json::json!(tpch_queries::queries(SCALE)));
}
