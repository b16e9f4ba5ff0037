//! What a file's name says of its format.

use datafusion::common::parsers::CompressionTypeVariant;
use datafusion::common::{Result, plan_err};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::Value;
use url::Url;

use super::location::{local_path_of, resolved};

pub(super) const EXTENSIONS: &str = ".parquet, .csv, .tsv, .json, .jsonl or .arrow";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    Parquet,
    Csv,
    Json,
    Arrow,
}

/// The extension, and the compression that follows it, in lower case.
fn extensions(name: &str) -> (String, CompressionTypeVariant) {
    let name = name.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    let mut last_first = name.split('.').skip(1).collect::<Vec<_>>().into_iter().rev();
    let last = last_first.next().unwrap_or_default();
    match last.parse() {
        Ok(compression) => (last_first.next().unwrap_or_default().into(), compression),
        Err(_) => (last.into(), CompressionTypeVariant::UNCOMPRESSED),
    }
}

pub(super) fn compression_of(name: &str) -> FileCompressionType {
    extensions(name).1.into()
}

impl Format {
    pub fn of(name: &str) -> Option<Format> {
        Some(match &*extensions(name).0 {
            "parquet" | "parq" | "pq" => Format::Parquet,
            "csv" | "tsv" | "tab" | "psv" | "txt" => Format::Csv,
            "json" | "jsonl" | "ndjson" => Format::Json,
            "arrow" | "arrows" | "feather" | "ipc" => Format::Arrow,
            _ => return None,
        })
    }

    /// DataFusion's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Format::Parquet => "parquet",
            Format::Csv => "csv",
            Format::Json => "json",
            Format::Arrow => "arrow",
        }
    }
}

/// Makes COPY write what the target's name says, where the statement does not say otherwise.
pub(crate) fn supply_copy_format(statement: &mut Statement) -> Result<()> {
    let copy = match statement {
        Statement::CopyTo(copy) => copy,
        Statement::Explain(explain) => return supply_copy_format(&mut explain.statement),
        _ => return Ok(()),
    };
    let (target, is_folder) =
        (copy.target.trim_end_matches('/'), copy.target.ends_with('/') || !copy.partitioned_by.is_empty());
    let (extension, compression) = extensions(target);
    let format = match (&copy.stored_as, Format::of(target)) {
        (Some(named), _) => Format::of(&format!(".{named}")),
        (None, None) if is_folder => Some(Format::Parquet),
        (None, by_name) => by_name,
    };
    let Some(format) = format else {
        return plan_err!(
            "COPY cannot tell the format of '{}'; end it with {EXTENSIONS}, or add STORED AS CSV, JSON, PARQUET or ARROW",
            copy.target
        );
    };
    let is_tabbed = |name: &str| ["tsv", "tab"].iter().any(|tabbed| name.eq_ignore_ascii_case(tabbed));
    let mut implied = Vec::new();
    if format == Format::Csv && (is_tabbed(&extension) || copy.stored_as.as_deref().is_some_and(is_tabbed)) {
        implied.push(("delimiter", "\t".to_owned()));
    }
    if matches!(format, Format::Csv | Format::Json) && compression.is_compressed() {
        implied.push(("compression", compression.to_string()));
    }
    for (key, value) in implied {
        if !copy.options.iter().any(|(given, _)| given.to_lowercase().trim_start_matches("format.") == key) {
            copy.options.push((key.into(), Value::SingleQuotedString(value)));
        }
    }
    copy.stored_as = Some(format.name().into());
    // DataFusion would take these for a glob, and knows no home folder.
    if let Some(path) = local_path_of(&copy.target).filter(|_| copy.target.contains(['*', '?', '[', '~'])) {
        let as_url = if is_folder || path.is_dir() { Url::from_directory_path } else { Url::from_file_path };
        copy.target = as_url(resolved(&path)?).map_or(copy.target.clone(), String::from);
    }
    Ok(())
}
