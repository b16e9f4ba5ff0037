//! Files as tables: where they are, which of them a path means, and what format they have.

mod access;
mod all_or_nothing;
mod blame;
mod csv;
mod external_csv;
mod format;
mod guarded;
mod listing;
mod location;
mod parquet_table;
mod stores;
mod table;
mod text;
mod typed;

use datafusion::common::DataFusionError;

pub(crate) use access::Access;
pub(crate) use all_or_nothing::write_all_or_nothing;
pub(crate) use blame::naming_damaged_files;
pub(crate) use csv::CsvSettings;
pub use csv::READ_CSV_OPTIONS;
pub(crate) use external_csv::ExternalCsv;
pub(crate) use format::supply_copy_format;
pub(crate) use guarded::GuardedStores;
pub(crate) use location::{Location, remove_if_abandoned};
pub(crate) use parquet_table::ParquetTable;
#[cfg(feature = "cluster")]
pub(crate) use stores::is_usual_store;
pub(crate) use stores::{Stores, without_secrets};
pub(crate) use table::{Contents, FileTable};

use crate::failure::within;

fn unreadable(name: &str, error: impl Into<DataFusionError>) -> DataFusionError {
    within(format_args!("cannot read '{name}'"), error)
}
