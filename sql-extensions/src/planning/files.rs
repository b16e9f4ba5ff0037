//! Lets a quoted path, glob or URL stand for a table.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{DataFusionError, Result, TableReference, plan_datafusion_err};
use datafusion::datasource::listing::{ListingTable, ListingTableConfig, ListingTableConfigExt, ListingTableUrl};
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{ObjectName, TableFactor, VisitorMut};

use super::slot_of;
use crate::syntax::visit;

pub(super) type Files = HashMap<String, Arc<dyn TableProvider>>;

pub(super) fn path_of(name: &ObjectName) -> Option<&str> {
    let [only] = &name.0[..] else { return None };
    let ident = only.as_ident()?;
    let is_path = ident.quote_style? == '\'' || ident.value.contains(['.', '/']);
    is_path.then_some(&ident.value)
}

struct Paths(Vec<String>);

impl VisitorMut for Paths {
    type Break = DataFusionError;

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Self::Break> {
        if let TableFactor::Table { name, args: None, .. } = factor {
            self.0.extend(path_of(name).map(str::to_owned));
        }
        ControlFlow::Continue(())
    }
}

/// The tables for the paths that a statement reads. A table or a CTE of the same name wins.
pub(super) async fn open_all(state: &SessionState, statement: &mut Statement) -> Result<Files> {
    let (mut paths, mut files) = (Paths(Vec::new()), Files::new());
    visit(statement, &mut paths)?;
    if paths.0.is_empty() {
        return Ok(files);
    }
    let tables = state.resolve_table_references(statement)?;
    for path in paths.0 {
        let name = TableReference::bare(path.as_str());
        let is_cte = !tables.contains(&name);
        if !is_cte && !files.contains_key(&path) && !slot_of(state, name)?.schema.table_exist(&path) {
            let unreadable = |error: DataFusionError| plan_datafusion_err!("cannot read '{path}': {}", error.message());
            let table = open(state, &path).await.map_err(unreadable)?;
            files.insert(path, table);
        }
    }
    Ok(files)
}

async fn open(state: &SessionState, path: &str) -> Result<Arc<dyn TableProvider>> {
    let url = ListingTableUrl::parse(path)?;
    let is_folder = url.is_collection();
    let mut config = ListingTableConfig::new(url).infer_options(state).await?;
    if is_folder {
        config = config.infer_partitions_from_path(state).await?;
    }
    Ok(Arc::new(ListingTable::try_new(config.infer_schema(state).await?)?))
}
