//! What a server's clients may not do.

use std::path::PathBuf;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionContext;
use warpframe_kernels::gpu::Gpus;

use super::Session;
use super::assembly::with_stores;
use crate::files::{Access, GuardedStores};
use crate::settings::parse_devices;
use crate::{DeviceChoice, ErrorKind, Settings, external, parse_size};

/// The settings of the whole process.
const FIXED: [&str; 2] = ["datafusion.runtime.", "warpframe.memory_limit"];
/// Their numbers are of threads, buffers and stack.
const CAPPED: [&str; 2] = ["datafusion.execution.", "datafusion.sql_parser."];

#[derive(Clone, Debug)]
pub struct Restrictions {
    /// The only local folder that SQL may touch, and where relative paths start.
    pub root: PathBuf,
    /// SQL may touch what is under these, such as `s3://bucket/folder`.
    pub urls: Vec<String>,
    /// Out of reach even inside the root, as the model store always is.
    pub hidden: Vec<PathBuf>,
    pub read_only: bool,
}

#[derive(Debug)]
pub(super) struct Limits {
    read_only: bool,
    /// The server's own settings.
    most: Arc<ConfigOptions>,
}

impl Session {
    /// As [`Session::connect`], for someone who may neither leave these bounds nor raise this session's limits.
    pub fn restricted(&self, restrictions: &Restrictions) -> Result<Session> {
        let Restrictions { root, urls, hidden, read_only } = restrictions;
        let hidden = Vec::from_iter(hidden.iter().cloned().chain(self.shared.models.folder()?));
        let (access, mut state) = (Arc::new(Access::only(root, urls, &hidden)?), self.context.state());
        let stores = GuardedStores(state.runtime_env().object_store_registry.clone(), access.clone());
        let runtime = Arc::new(with_stores(state.runtime_env(), Arc::new(stores)));
        state.config_mut().set_extension(access);
        let limits = Some(Arc::new(Limits { read_only: *read_only, most: state.config_options().clone() }));
        let state = SessionStateBuilder::new_from_existing(state).with_runtime_env(runtime).build();
        Ok(Session { context: SessionContext::new_with_state(state), limits, ..self.clone() })
    }

    pub(super) fn allow_change(&self) -> Result<()> {
        match &self.limits {
            Some(limits) if limits.read_only => Err(ErrorKind::Denied.error("the server is read-only")),
            _ => Ok(()),
        }
    }
}

impl Limits {
    /// The server's value of a setting.
    pub fn value(&self, key: &str) -> Option<String> {
        self.most.entries().into_iter().find(|entry| entry.key == key)?.value
    }

    /// `value` is `None` for RESET.
    pub fn allow_setting(&self, key: &str, value: Option<&str>) -> Result<()> {
        let (key, server) = (key.to_ascii_lowercase(), Settings::of(&self.most));
        let denied = |why: String| Err(ErrorKind::Denied.error(why));
        let (most, wanted) = match (&*key, value) {
            _ if FIXED.iter().any(|prefix| key.starts_with(prefix)) => {
                return denied(format!("{key} is the server's to set"));
            }
            (_, None) => return Ok(()),
            ("warpframe.device" | "warpframe.require_gpu", Some(value)) if server.device == DeviceChoice::Cpu => {
                let stays = ["cpu", "false"].iter().any(|word| value.eq_ignore_ascii_case(word));
                return if stays { Ok(()) } else { denied("the server runs on the CPU alone".into()) };
            }
            ("warpframe.devices", _) if server.device == DeviceChoice::Cpu => {
                return denied("the server runs on the CPU alone".into());
            }
            ("warpframe.devices", Some(value)) => {
                let is_within = |own: &[usize], wanted: Option<Arc<[usize]>>| {
                    wanted.is_some_and(|wanted| wanted.iter().all(|ordinal| own.contains(ordinal)))
                };
                return match server
                    .devices
                    .zip(parse_devices(value))
                    .is_none_or(|(own, wanted)| is_within(&own, wanted))
                {
                    true => Ok(()),
                    false => {
                        denied(format!("{key} may name only the server's, {}", self.value(&key).unwrap_or_default()))
                    }
                };
            }
            ("warpframe.device_memory_limit", Some(value)) => {
                let whole = || {
                    crate::blocking(|| Gpus::default().open(server.devices.clone(), None)).map(|gpu| gpu.memory_limit())
                };
                (Some(server.device_memory_limit.map_or_else(whole, Ok).map_err(external)?), parse_size(value))
            }
            (_, Some(value)) if CAPPED.iter().any(|prefix| key.starts_with(prefix)) && !key.contains(".parquet.") => {
                (self.value(&key).and_then(|most| most.parse().ok()), value.trim().parse().ok())
            }
            _ => return Ok(()),
        };
        match most.zip(wanted) {
            Some((most, wanted)) if wanted > most => denied(format!("{key} may be at most the server's, {most}")),
            _ => Ok(()),
        }
    }
}
