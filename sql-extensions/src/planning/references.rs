//! Opens the files and the models that a statement names. Planning cannot wait for either.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{DataFusionError, Result, TableReference, plan_err};
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, FunctionArg, ObjectName, TableFactor, VisitorMut};
use warpframe_models::Model;
use warpframe_models::names::Name;

use super::arguments::{Arguments, first_argument, model_name};
use super::slot_of;
use crate::files::{Contents, CsvSettings, FileTable, ParquetTable};
use crate::model_store::ModelStore;
use crate::scope::Scope;
use crate::syntax::{TableFunction, direct_relation, visit};

/// It lives for one statement, in which a name means one version, whatever is trained meanwhile.
#[derive(Default)]
pub(super) struct References {
    pub paths: HashMap<String, Arc<dyn TableProvider>>,
    /// By READ_CSV's arguments.
    pub csv: HashMap<Vec<FunctionArg>, Arc<dyn TableProvider>>,
    pub models: HashMap<Name, Arc<Model>>,
    contents: Vec<Arc<Contents>>,
}

impl std::fmt::Debug for References {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.paths.keys()).entries(self.models.keys()).finish()
    }
}

pub(super) fn path_of(name: &ObjectName) -> Option<&str> {
    let [only] = &name.0[..] else { return None };
    let ident = only.as_ident()?;
    let is_path = ident.quote_style? == '\'' || ident.value.contains(['.', '/']);
    is_path.then_some(&ident.value)
}

/// The function that a relation calls, in lower case, and its arguments.
pub(super) fn call_of(factor: &TableFactor) -> Option<(String, &Vec<FunctionArg>)> {
    let TableFactor::Table { name, args: Some(call), .. } = factor else { return None };
    let [only] = &name.0[..] else { return None };
    Some((only.as_ident()?.value.to_ascii_lowercase(), &call.args))
}

#[derive(Default)]
struct Named {
    /// Each use of a path, and each one that is the whole relation argument of one of our functions.
    paths: Vec<String>,
    direct: Vec<String>,
    csv: Vec<Vec<FunctionArg>>,
    models: Vec<Name>,
}

fn path_read_by(factor: &TableFactor) -> Option<String> {
    match factor {
        TableFactor::Table { name, args: None, .. } => path_of(name).map(str::to_owned),
        _ => None,
    }
}

impl VisitorMut for Named {
    type Break = DataFusionError;

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Self::Break> {
        self.paths.extend(path_read_by(factor));
        self.direct.extend(direct_relation(factor).and_then(path_read_by));
        match call_of(factor) {
            Some((function, arguments)) if function == "read_csv" => self.csv.push(arguments.clone()),
            Some((function, arguments)) if TableFunction::named(&function).is_some_and(TableFunction::takes_model) => {
                self.models.extend(first_argument(arguments).and_then(|first| model_name(first).ok()));
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

/// Whether the statement names a table, a view or a file.
pub(crate) fn reads_tables(state: &SessionState, statement: &mut Statement) -> Result<bool> {
    let mut named = Named::default();
    visit(statement, &mut named)?;
    let exists = |name: TableReference| slot_of(state, name).is_ok_and(|slot| slot.schema.table_exist(&slot.name));
    let names_files = !named.paths.is_empty() || !named.csv.is_empty();
    Ok(names_files || state.resolve_table_references(statement)?.into_iter().any(exists))
}

impl References {
    pub async fn open(state: &SessionState, statement: &mut Statement, store: &Arc<ModelStore>) -> Result<References> {
        let (mut named, mut opened) = (Named::default(), References::default());
        visit(statement, &mut named)?;
        for name in named.models {
            if let Entry::Vacant(place) = opened.models.entry(name) {
                let loaded = store.get(place.key()).await?;
                place.insert(loaded.model.clone());
                Scope::of(state.config()).models.lock().push(loaded);
            }
        }
        for arguments in named.csv {
            let Arguments { positional, options } = Arguments::read("read_csv", arguments.clone(), state)?;
            let [ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::SingleQuotedString(path), .. })] =
                &positional[..]
            else {
                return plan_err!("read_csv takes a quoted path and then options, as in read_csv('a.csv', skip => 2)");
            };
            if !opened.csv.contains_key(&arguments) {
                let table = opened.file(state, path, Some(CsvSettings::new(options)?)).await?;
                opened.csv.insert(arguments, table);
            }
        }
        let tables = if named.paths.is_empty() { Vec::new() } else { state.resolve_table_references(statement)? };
        for path in &named.paths {
            // A table or a CTE of the same name wins.
            let name = TableReference::bare(path.as_str());
            let is_cte = !tables.contains(&name);
            if is_cte || opened.paths.contains_key(path) || slot_of(state, name)?.schema.table_exist(path) {
                continue;
            }
            let uses = |paths: &[String]| paths.iter().filter(|other| *other == path).count();
            let ours = (uses(&named.direct) == uses(&named.paths)).then(|| ParquetTable::open(path, state.config()));
            let table: Arc<dyn TableProvider> = match ours.transpose()?.flatten() {
                Some(table) => Arc::new(table),
                None => opened.file(state, path, None).await?,
            };
            opened.paths.insert(path.clone(), table);
        }
        Ok(opened)
    }

    async fn file(
        &mut self,
        state: &SessionState,
        path: &str,
        csv: Option<CsvSettings>,
    ) -> Result<Arc<dyn TableProvider>> {
        let (table, contents) = FileTable::open(state, path, csv).await?;
        self.contents.push(contents);
        Ok(Arc::new(table))
    }
}
