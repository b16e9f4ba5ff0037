//! TPC-H on a few thousand rows.

use std::fmt::Display;
use std::io::Cursor;
use std::path::Path;
use std::sync::Arc;

use datafusion::parquet::file::properties::WriterProperties;
use tpchgen::csv::*;
use tpchgen::generators::*;
use warpframe::arrow::csv::ReaderBuilder;
use warpframe::arrow::datatypes::{DataType, Field, Schema};

use crate::stock::Stock;
use crate::support::{Db, on_both_devices, write_parquet};
use crate::tpch_queries::queries;

const SCALE: f64 = 0.01;

fn write<T: Display>(
    folder: &Path,
    table: &'static str,
    header: &str,
    rows: impl Iterator<Item = T>,
) -> (&'static str, String) {
    let ends_with = |name: &str, ends: &[&str]| ends.iter().any(|end| name.ends_with(end));
    let data_type = |name: &str| match name {
        _ if ends_with(name, &["key", "number", "size", "qty", "shippriority"]) => DataType::Int64,
        _ if ends_with(name, &["price", "quantity", "discount", "tax", "acctbal", "cost"]) => {
            DataType::Decimal128(15, 2)
        }
        _ if name.ends_with("date") => DataType::Date32,
        _ => DataType::Utf8,
    };
    let schema = Schema::new(Vec::from_iter(header.split(',').map(|name| Field::new(name, data_type(name), false))));
    let text: String = rows.map(|row| format!("{row}\n")).collect();
    let batch = ReaderBuilder::new(Arc::new(schema))
        .with_batch_size(1 << 16)
        .build(Cursor::new(text))
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(20_000)).build();
    (table, write_parquet(&folder.join(format!("{table}.parquet")), &batch, properties))
}

fn all_queries_give_datafusions_answers(db: &Db) {
    check_in(tempfile::tempdir().unwrap().path(), db, 1);
}

/// Checks one query in `step`.
pub fn check_in(folder: &Path, db: &Db, step: usize) {
    let stock = Stock::new();
    macro_rules! tables {
        ($($name:literal $generator:ident $csv:ident),+) => {
            [$(write(folder, $name, $csv::header(), $generator::new(SCALE, 1, 1).iter().map($csv::new))),+]
        };
    }
    let tables = tables!(
        "region" RegionGenerator RegionCsv, "nation" NationGenerator NationCsv, "part" PartGenerator PartCsv,
        "supplier" SupplierGenerator SupplierCsv, "partsupp" PartSuppGenerator PartSuppCsv,
        "customer" CustomerGenerator CustomerCsv, "orders" OrderGenerator OrderCsv, "lineitem" LineItemGenerator LineItemCsv
    );
    for (name, path) in &tables {
        let view = format!("CREATE VIEW {name} AS FROM {path}");
        db.run(&view);
        db.runtime.block_on(stock.0.register_parquet(*name, path.trim_matches('\''), Default::default())).unwrap();
    }
    // The GPU reads files and cached tables by different plans.
    for _ in 0..=usize::from(db.is_gpu()) {
        for query in queries(SCALE).into_iter().step_by(step) {
            let rows = stock.check(db, &query).unwrap_or_else(|why| panic!("{why}"));
            assert!(rows > Some(0), "{query}");
        }
        tables.iter().for_each(|(name, _)| drop(db.run(&format!("CACHE TABLE {name}"))));
    }
}

on_both_devices!(all_queries_give_datafusions_answers);
