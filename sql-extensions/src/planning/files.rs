//! Lets a quoted path, glob or URL stand for a table.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{DataFusionError, Result, TableReference, plan_datafusion_err, plan_err};
use datafusion::datasource::listing::{ListingTable, ListingTableConfig, ListingTableConfigExt, ListingTableUrl};
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{ObjectName, TableFactor, VisitorMut};

use super::parquet_table::ParquetTable;
use super::slot_of;
use crate::syntax::{direct_relation, visit};

pub(super) type Files = HashMap<String, Arc<dyn TableProvider>>;

pub(super) fn path_of(name: &ObjectName) -> Option<&str> {
    let [only] = &name.0[..] else { return None };
    let ident = only.as_ident()?;
    let is_path = ident.quote_style? == '\'' || ident.value.contains(['.', '/']);
    is_path.then_some(&ident.value)
}

/// Each use of a path, and each one that is the whole relation argument of one of our functions.
#[derive(Default)]
struct Paths {
    all: Vec<String>,
    direct: Vec<String>,
}

fn path_read_by(factor: &TableFactor) -> Option<String> {
    match factor {
        TableFactor::Table { name, args: None, .. } => path_of(name).map(str::to_owned),
        _ => None,
    }
}

impl VisitorMut for Paths {
    type Break = DataFusionError;

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Self::Break> {
        self.all.extend(path_read_by(factor));
        self.direct.extend(direct_relation(factor).and_then(path_read_by));
        ControlFlow::Continue(())
    }
}

/// The tables for the paths that a statement reads. A table or a CTE of the same name wins.
pub(super) async fn open_all(state: &SessionState, statement: &mut Statement) -> Result<Files> {
    let (mut paths, mut files) = (Paths::default(), Files::new());
    visit(statement, &mut paths)?;
    if paths.all.is_empty() {
        return Ok(files);
    }
    let tables = state.resolve_table_references(statement)?;
    for path in &paths.all {
        let name = TableReference::bare(path.as_str());
        let is_cte = !tables.contains(&name);
        if is_cte || files.contains_key(path) || slot_of(state, name)?.schema.table_exist(path) {
            continue;
        }
        let uses = |paths: &[String]| paths.iter().filter(|other| *other == path).count();
        let unreadable = |error: DataFusionError| plan_datafusion_err!("cannot read '{path}': {}", error.message());
        let ours = (uses(&paths.direct) == uses(&paths.all)).then(|| ParquetTable::open(path, state.config_options()));
        let table: Arc<dyn TableProvider> = match ours.transpose()?.flatten() {
            Some(table) => Arc::new(table),
            None => open(state, path).await.map_err(unreadable)?,
        };
        files.insert(path.clone(), table);
    }
    Ok(files)
}

async fn open(state: &SessionState, path: &str) -> Result<Arc<dyn TableProvider>> {
    let url = ListingTableUrl::parse(path)?;
    let is_folder = url.is_collection();
    if url.scheme() == "file" && url.get_glob().is_none() && !path.starts_with("file:") && !std::fs::exists(path)? {
        return plan_err!("there is no such file");
    }
    let mut config = ListingTableConfig::new(url).infer_options(state).await?;
    if is_folder {
        config = config.infer_partitions_from_path(state).await?;
    }
    Ok(Arc::new(ListingTable::try_new(config.infer_schema(state).await?)?))
}
