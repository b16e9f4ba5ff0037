//! Puts Warpframe's planners and rules into a DataFusion session.

use std::sync::Arc;

use datafusion::catalog::{CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList};
use datafusion::common::Result;
use datafusion::execution::FunctionRegistry;
use datafusion::execution::object_store::ObjectStoreRegistry;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::prelude::{SessionConfig, SessionContext};

use super::{Session, Shared};
use crate::Settings;
use crate::catalog::Tables;
use crate::devices::Devices;
use crate::files::{ExternalCsv, Stores};
use crate::model_store::ModelStore;
use crate::placement::with_our_rules;
use crate::planning::{PhysicalPlanner, RemovePipeMarks};

/// DataFusion's session, with its defaults where they are right for us.
fn usual_state() -> Result<SessionState> {
    let config = SessionConfig::new().with_information_schema(true).with_create_default_catalog_and_schema(false);
    let (names, catalog, catalogs) =
        (&config.options().catalog, MemoryCatalogProvider::new(), MemoryCatalogProviderList::new());
    catalog.register_schema(&names.default_schema, Arc::new(Tables::default()))?;
    catalogs.register_catalog(names.default_catalog.clone(), Arc::new(catalog));
    let mut state = SessionStateBuilder::new()
        .with_config(config)
        .with_catalog_list(Arc::new(catalogs))
        // A listing kept from an earlier statement would hide new files.
        .with_runtime_env(RuntimeEnvBuilder::new().with_object_list_cache_limit(0).build_arc()?)
        .with_default_features()
        .build();
    state.table_factories_mut().insert("CSV".into(), Arc::new(ExternalCsv));
    // A type that comes from the first rows alone fails on a later one, or cuts its fraction off.
    let formats = state.table_options_mut();
    (formats.json.schema_infer_max_rec, formats.csv.schema_infer_max_rec) = (Some(usize::MAX), Some(usize::MAX));
    Ok(state)
}

pub(super) fn with_stores(runtime: &RuntimeEnv, object_store_registry: Arc<dyn ObjectStoreRegistry>) -> RuntimeEnv {
    RuntimeEnv { object_store_registry, ..runtime.clone() }
}

impl Session {
    /// Keeps all that `base` has. `models` is the folder or URL of the model store; without one
    /// they are kept in memory.
    pub fn new(base: Option<SessionState>, settings: Settings, models: Option<String>) -> Result<Session> {
        settings.check()?;
        let mut base = base.map_or_else(usual_state, Ok)?;
        let stores = Arc::new(Stores::after(base.runtime_env().object_store_registry.clone()));
        let mut runtime = with_stores(base.runtime_env(), stores.clone());
        if let Some(bytes) = settings.memory_limit {
            runtime.memory_pool = RuntimeEnvBuilder::new().with_memory_limit(bytes, 1.0).build()?.memory_pool;
        }
        if !base.scalar_functions().contains_key("sigmoid") {
            base.register_udf(crate::expressions::sigmoid())?;
        }
        let options = base.config_mut().options_mut();
        options.extensions.insert(settings);
        // ORDER BY in a subquery decides the order in which TRAIN sees rows.
        options.sql_parser.enable_subquery_sort_elimination = false;
        let devices = Arc::new(Devices::default());
        let rules = with_our_rules(base.physical_optimizers().to_vec(), devices.clone());
        let planner = PhysicalPlanner(base.query_planner().clone());
        let state = SessionStateBuilder::new_from_existing(base)
            .with_runtime_env(Arc::new(runtime))
            .with_query_planner(Arc::new(planner))
            .with_physical_optimizer_rules(rules)
            .with_analyzer_rule(Arc::new(RemovePipeMarks))
            .build();
        let shared = Shared { models: Arc::new(ModelStore::new(models, stores)), devices, is_deep: false.into() };
        Ok(Session { context: SessionContext::new_with_state(state), shared: Arc::new(shared), limits: None })
    }

    /// A session with the same tables, models and memory, whose settings are its own from here on.
    pub fn connect(&self) -> Session {
        Session { context: SessionContext::new_with_state(self.context.state()), ..self.clone() }
    }
}
