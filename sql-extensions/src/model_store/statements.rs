//! SHOW MODELS, and DESCRIBE, DROP, EXPORT and IMPORT MODEL.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray, TimestampSecondArray};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::{Result, plan_err};
use futures::{StreamExt, stream};
use object_store::ObjectStoreExt;
use warpframe_models::file::Summary;
use warpframe_models::names::Name;
use warpframe_models::{ImportedColumns, Model};

use super::{DROPPED, ModelStore, Version};
use crate::error::cause;
use crate::failure::within;
use crate::files::Location;
use crate::{ErrorKind, blocking, external, joined};

/// SHOW MODELS checks all of a file up to this size, and only the summary of a larger one.
const CHECKED_BYTES: u64 = 1 << 20;
const CONCURRENT_READS: usize = 16;
const MOST_IMPORTED_BYTES: u64 = 8 << 30;

#[derive(Debug)]
pub(crate) enum ModelStatement {
    Show,
    Describe(Name),
    Drop { model: Name, if_exists: bool },
    Export { model: Name, path: String, as_xgboost: bool },
    Import { name: String, path: String, columns: ImportedColumns, statement: String },
}

fn texts<'a>(texts: impl IntoIterator<Item = Option<&'a str>>) -> ArrayRef {
    Arc::new(StringArray::from_iter(texts))
}

fn counts(counts: impl IntoIterator<Item = Option<i64>>) -> ArrayRef {
    Arc::new(Int64Array::from_iter(counts))
}

fn one_version(name: &str, number: u32, algorithm: &str) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter([
        ("model", texts([Some(name)])),
        ("version", counts([Some(number.into())])),
        ("algorithm", texts([Some(algorithm)])),
    ])?)
}

async fn summary(version: Version) -> Result<Summary> {
    let Location { store, path, .. } = &version.file;
    match version.status.size > CHECKED_BYTES {
        true => Summary::take(&mut &store.get_range(path, 0..CHECKED_BYTES).await?[..])
            .map_err(|why| version.unreadable(why)),
        false => Summary::take(&mut &version.read().await?.0[..]).map_err(external),
    }
}

/// A model from outside the store, and its file in the present format.
async fn read_foreign(location: Location, columns: ImportedColumns, statement: String) -> Result<(Model, Vec<u8>)> {
    let bytes = match location.status().await? {
        None => return Err(ErrorKind::NotFound.error("there is no such file")),
        Some(status) if status.size > MOST_IMPORTED_BYTES => {
            return plan_err!("it is larger than the {} GiB that a model may be", MOST_IMPORTED_BYTES >> 30);
        }
        Some(_) => location.read().await?,
    };
    let convert =
        move || Model::import(&bytes, &columns, &statement).and_then(|model| model.to_file().map(|file| (model, file)));
    joined(tokio::task::spawn_blocking(convert).await)?.map_err(external)
}

impl ModelStatement {
    pub fn is_change(&self) -> bool {
        !matches!(self, ModelStatement::Show | ModelStatement::Describe(_))
    }

    pub fn columns(&self) -> Result<SchemaRef> {
        Ok(match self {
            ModelStatement::Show => listing(&[], &[])?.schema(),
            ModelStatement::Describe(_) => properties(&[])?.schema(),
            ModelStatement::Drop { .. } => Arc::new(Schema::empty()),
            ModelStatement::Export { .. } | ModelStatement::Import { .. } => one_version("", 0, "")?.schema(),
        })
    }
}

fn properties(facts: &[(&str, String)]) -> Result<RecordBatch> {
    let (names, values) = (facts.iter().map(|fact| Some(fact.0)), facts.iter().map(|fact| Some(&*fact.1)));
    Ok(RecordBatch::try_from_iter([("property", texts(names)), ("value", texts(values))])?)
}

impl ModelStore {
    /// Returns no columns for a statement that has no result.
    pub async fn run(&self, statement: ModelStatement, state: &dyn Session) -> Result<RecordBatch> {
        match statement {
            ModelStatement::Show => self.show().await,
            ModelStatement::Describe(model) => {
                let version = self.newest(&model).await?;
                let mut facts = vec![("model", version.name.clone()), ("version", version.number.to_string())];
                facts.extend(self.load(&version).await?.description());
                properties(&facts)
            }
            ModelStatement::Drop { model, if_exists } => {
                let found = self.find(&model).await?;
                for version in if if_exists { found.unwrap_or_default() } else { found? } {
                    version.file.write(DROPPED.into(), true).await.map_err(|error| self.failed(error))?;
                    self.recent.lock().retain(|(status, _)| status.location != version.status.location);
                }
                Ok(RecordBatch::new_empty(Arc::new(Schema::empty())))
            }
            ModelStatement::Export { model, path, as_xgboost } => {
                let version = self.newest(&model).await?;
                let (file, model) = version.read().await?;
                let file = if as_xgboost { blocking(|| model.to_xgboost()).map_err(external)?.into() } else { file };
                let write = async { Location::admitted(&path, state)?.write(file, true).await };
                write.await.map_err(|error| within(format_args!("cannot write '{path}'"), error))?;
                one_version(&version.name, version.number, model.algorithm())
            }
            ModelStatement::Import { name, path, columns, statement } => {
                ModelStore::check_name(&name)?;
                let read = async { read_foreign(Location::admitted(&path, state)?, columns, statement).await }.await;
                let (model, file) = read.map_err(|error| within(format_args!("cannot import '{path}'"), error))?;
                let algorithm = model.algorithm().to_owned();
                one_version(&name, self.add(&name, file.into(), model).await?, &algorithm)
            }
        }
    }

    async fn show(&self) -> Result<RecordBatch> {
        let versions = self.all().await?.concat();
        let summaries = stream::iter(versions.clone()).map(summary).buffered(CONCURRENT_READS);
        let summaries: Vec<Result<Summary, String>> =
            summaries.map(|read| read.map_err(|error| cause(&error))).collect().await;
        listing(&versions, &summaries)
    }
}

fn listing(versions: &[Version], summaries: &[Result<Summary, String>]) -> Result<RecordBatch> {
    let readable = || summaries.iter().map(|summary| summary.as_ref().ok());
    let created = versions.iter().map(|version| version.status.last_modified.timestamp());
    Ok(RecordBatch::try_from_iter_with_nullable([
        ("model", texts(versions.iter().map(|version| Some(&*version.name))), false),
        ("version", counts(versions.iter().map(|version| Some(version.number.into()))), false),
        ("algorithm", texts(readable().map(|summary| Some(&*summary?.algorithm))), true),
        ("rows", counts(readable().map(|summary| Some(summary?.rows? as i64))), true),
        ("created", Arc::new(TimestampSecondArray::from_iter_values(created).with_timezone_utc()), false),
        ("bytes", counts(versions.iter().map(|version| Some(version.status.size as i64))), false),
        ("error", texts(summaries.iter().map(|summary| summary.as_ref().err().map(String::as_str))), true),
    ])?)
}
