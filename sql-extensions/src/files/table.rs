//! The table that a quoted path, folder, glob or URL stands for.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use datafusion::arrow::array::{AsArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use warpframe_kernels::csv;

use super::format::{EXTENSIONS, Format};
use super::listing::{Listed, Listing, list};
use super::typed::{TypedFormat, make_readable};
use super::{CsvSettings, Location, unreadable, without_secrets};
use crate::external;
use crate::operators::{CsvColumn, CsvScan, Exec};
use crate::scope::Scope;

#[derive(Debug)]
enum Reader {
    Csv(CsvSettings),
    Typed(TypedFormat),
}

/// The files as one statement found them.
pub(crate) struct Contents {
    files: Vec<Listed>,
    csv: Option<Arc<csv::Table>>,
}

#[derive(Debug)]
pub(crate) struct FileTable {
    location: Location,
    /// `None` where the user said that whatever the path matches is CSV.
    format: Option<Format>,
    reader: Reader,
    /// The files' own columns, then one for each key of the partitions.
    schema: SchemaRef,
    own_columns: usize,
    /// The statement that opened the table owns these. A view outlives it, and reads afresh.
    contents: Weak<Contents>,
}

/// The one format of the files whose names tell theirs.
fn format_of(listing: &Listing) -> Result<Format> {
    let mut known =
        listing.files.iter().filter_map(|file| Some((Format::of(&file.location.name)?, &file.location.name)));
    let Some((format, first)) = known.next() else {
        return plan_err!("a file's name must end with {EXTENSIONS}; READ_CSV takes any name");
    };
    match known.find(|other| other.0 != format) {
        Some((_, other)) => {
            plan_err!("{first} and {other} differ in format; choose with a glob such as *.{}", format.name())
        }
        None => Ok(format),
    }
}

impl Contents {
    async fn read(
        listing: Listing,
        format: Option<Format>,
        csv: Option<&CsvSettings>,
        state: &dyn Session,
    ) -> Result<Contents> {
        let scope = Scope::of(state.config());
        let is_wanted = |file: &Listed| format.is_none() || Format::of(&file.location.name) == format;
        let (mut files, others): (Vec<_>, Vec<_>) = listing.files.into_iter().partition(is_wanted);
        if let [first, more @ ..] = &others[..] {
            let more = if more.is_empty() { String::new() } else { format!(", as are {} more", more.len()) };
            scope.warnings.add(&[format!("{} is left out for its extension{more}", first.location.name)]);
        }
        // Writers leave an empty file for a part with no rows.
        if (csv.is_some() || format == Some(Format::Json)) && files.iter().any(|file| file.status.size > 0) {
            files.retain(|file| file.status.size > 0);
        }
        for file in files.iter_mut().filter(|_| csv.is_none()) {
            let name = file.location.name.clone();
            make_readable(file, format == Some(Format::Arrow), state)
                .await
                .map_err(|error| unreadable(&name, error))?;
        }
        let csv = match csv {
            Some(settings) => Some(Arc::new(settings.survey(&files, scope.keep_bytes, &scope.watch).await?)),
            None => None,
        };
        Ok(Contents { files, csv })
    }
}

impl FileTable {
    /// With `csv`, the files are CSV whatever their names are. The caller keeps the contents for as
    /// long as they may be scanned.
    pub async fn open(state: &dyn Session, path: &str, csv: Option<CsvSettings>) -> Result<(FileTable, Arc<Contents>)> {
        let location = Location::admitted(path, state)
            .map_err(|error| unreadable(without_secrets(path).as_deref().unwrap_or(path), error))?;
        let listing = list(&location).await.map_err(|error| unreadable(&location.name, error))?;
        let format = match csv {
            Some(_) => (listing.is_folder && format_of(&listing).is_ok_and(|found| found == Format::Csv))
                .then_some(Format::Csv),
            None => Some(format_of(&listing).map_err(|error| unreadable(&location.name, error))?),
        };
        let csv = csv.or((format == Some(Format::Csv)).then(CsvSettings::default));
        let contents = Arc::new(Contents::read(listing, format, csv.as_ref(), state).await?);
        let (reader, own) = match (csv, &contents.csv, format) {
            (Some(settings), Some(table), _) => (Reader::Csv(settings), table.schema()),
            (.., format) => {
                let format = TypedFormat::new(state, format.unwrap_or(Format::Parquet), &contents.files).await?;
                let schema = format.schema(state, &contents.files).await?;
                (Reader::Typed(format), Schema::clone(&schema))
            }
        };
        let mut fields = own.fields().to_vec();
        for (key, _) in contents.files.iter().flat_map(|file| &file.partitions) {
            if !fields.iter().rev().any(|field| field.name() == key) {
                let text = DataType::Dictionary(Box::new(DataType::UInt16), Box::new(DataType::Utf8));
                fields.push(Arc::new(Field::new(key, text, true)));
            }
        }
        let (schema, own_columns) =
            (Arc::new(Schema::new_with_metadata(fields, own.metadata().clone())), own.fields().len());
        Ok((FileTable { location, format, reader, schema, own_columns, contents: Arc::downgrade(&contents) }, contents))
    }

    async fn contents(&self, state: &dyn Session) -> Result<Arc<Contents>> {
        if let Some(contents) = self.contents.upgrade() {
            return Ok(contents);
        }
        let listing = list(&self.location).await.map_err(|error| unreadable(&self.location.name, error))?;
        let csv = if let Reader::Csv(settings) = &self.reader { Some(settings) } else { None };
        Ok(Arc::new(Contents::read(listing, self.format, csv, state).await?))
    }

    fn partition_values(&self, file: &Listed) -> Vec<ScalarValue> {
        let value = |field: &Arc<Field>| {
            let text = file.partitions.iter().rfind(|(key, _)| key == field.name()).and_then(|pair| pair.1.clone());
            ScalarValue::Dictionary(Box::new(DataType::UInt16), Box::new(ScalarValue::Utf8(text)))
        };
        self.schema.fields()[self.own_columns..].iter().map(value).collect()
    }

    fn reads_only_partitions(&self, filter: &Expr) -> bool {
        let keys = &self.schema.fields()[self.own_columns..];
        let is_key = |name: &str| keys.iter().any(|field| field.name() == name);
        !keys.is_empty() && !filter.is_volatile() && filter.column_refs().iter().all(|column| is_key(column.name()))
    }

    /// The files in whose partitions the filters hold, each with its position and its partition's values.
    fn matching(
        &self,
        state: &dyn Session,
        files: &[Listed],
        filters: &[Expr],
    ) -> Result<Vec<(usize, Vec<ScalarValue>)>> {
        let all = files.iter().map(|file| self.partition_values(file)).enumerate();
        let Some(filter) = conjunction(filters.iter().cloned()) else { return Ok(all.collect()) };
        let keys = Arc::new(Schema::new(&self.schema.fields()[self.own_columns..]));
        let filter = state.create_physical_expr(filter, &DFSchema::try_from(keys.clone())?)?;
        let mut matching = Vec::new();
        for (position, values) in all {
            let row = values.iter().map(ScalarValue::to_array).collect::<Result<_>>()?;
            let row = RecordBatch::try_new_with_options(
                keys.clone(),
                row,
                &RecordBatchOptions::new().with_row_count(Some(1)),
            )?;
            if filter.evaluate(&row)?.into_array(1)?.as_boolean_opt().is_some_and(|holds| holds.true_count() > 0) {
                matching.push((position, values));
            }
        }
        Ok(matching)
    }

    /// Where one of the table's columns comes from, in files that may have changed since it was made.
    fn csv_column(&self, column: usize, found: &DFSchema) -> Result<CsvColumn> {
        if let Some(key) = column.checked_sub(self.own_columns) {
            return Ok(CsvColumn::Partition(key));
        }
        let (name, wanted) = (self.schema.field(column).name(), self.schema.field(column).data_type());
        match found.index_of_column_by_name(None, name).map(|at| (at, found.field(at).data_type())) {
            Some((at, DataType::Int64)) if *wanted == DataType::Float64 => Ok(CsvColumn::Own(at)),
            Some((at, now)) if now == wanted || now.is_null() => Ok(CsvColumn::Own(at)),
            _ => plan_err!(
                "column \"{name}\" of '{}' is no longer {wanted}; make the view or table again, with READ_CSV's \
                 text_columns or number_columns if its type should never change",
                self.location.name
            ),
        }
    }
}

#[async_trait]
impl TableProvider for FileTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| match self.reads_only_partitions(filter) {
            true => TableProviderFilterPushDown::Exact,
            false => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let scope = Scope::of(state.config());
        let contents = self.contents(state).await?;
        let files = self.matching(state, &contents.files, filters)?;
        let projection = projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        match (&self.reader, &contents.csv) {
            (Reader::Typed(format), _) => {
                let files = files.into_iter().map(|(at, values)| (contents.files[at].clone(), values)).collect();
                let table = (&self.schema, self.own_columns);
                format.scan(state, files, table, projection, limit).await
            }
            (_, Some(table)) => {
                let found = DFSchema::try_from(table.schema())?;
                let columns =
                    projection.iter().map(|&column| self.csv_column(column, &found)).collect::<Result<_>>()?;
                let scan = CsvScan { table: table.clone(), files, columns };
                scope.warnings.add(&table.warnings(scan.own_columns()).map_err(external)?);
                Ok(Arc::new(Exec::new(Arc::new(scan), None, Arc::new(self.schema.project(&projection)?))))
            }
            (_, None) => datafusion::common::internal_err!("CSV files were not surveyed"),
        }
    }
}
