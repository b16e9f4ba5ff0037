//! The `warpframe.*` settings.

use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use datafusion::common::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::common::{Result, config_datafusion_err, config_err};
use warpframe_kernels::gpu::{Gpu, Gpus};
use warpframe_models::names::suggestion;

use crate::{blocking, external};

const USUAL_CLUSTER_THRESHOLD: usize = 16 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// Whichever is faster for the job.
    #[default]
    Auto,
    /// The GPU for all that can run there. An error without one.
    Gpu,
    Cpu,
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(DeviceChoice::Auto),
            "gpu" => Ok(DeviceChoice::Gpu),
            "cpu" => Ok(DeviceChoice::Cpu),
            _ => Err(format!("the device must be 'auto', 'gpu' or 'cpu', not '{text}'")),
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub device: DeviceChoice,
    pub require_gpu: bool,
    /// CUDA's numbers of the GPUs to use. By default, all.
    pub devices: Option<Arc<[usize]>>,
    /// In bytes, for each GPU. By default, nearly all that was free when the device was opened.
    pub device_memory_limit: Option<usize>,
    /// In bytes, on the host. By default there is none.
    pub memory_limit: Option<usize>,
    /// The least size of a table's files for which workers are used.
    pub cluster_threshold: Option<usize>,
}

impl Settings {
    pub(crate) fn of(config: &ConfigOptions) -> Settings {
        config.extensions.get::<Settings>().cloned().unwrap_or_default()
    }

    /// The device to plan for. Forbidding the CPU is a way of asking for the GPU.
    pub(crate) fn effective_device(&self) -> DeviceChoice {
        match self.device {
            DeviceChoice::Auto if self.require_gpu => DeviceChoice::Gpu,
            device => device,
        }
    }

    pub(crate) fn cluster_threshold(&self) -> usize {
        self.cluster_threshold.unwrap_or(USUAL_CLUSTER_THRESHOLD)
    }

    /// Fails at once where the settings ask for a GPU and there is none.
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(devices) = &self.devices {
            if devices.is_empty() || (1..devices.len()).any(|at| devices[..at].contains(&devices[at])) {
                return config_err!("warpframe.devices must name one GPU or more, each once");
            }
            for &ordinal in devices.iter() {
                blocking(|| Gpus::default().open(Some([ordinal].into()), None)).map_err(external)?;
            }
        }
        if self.effective_device() == DeviceChoice::Gpu && !Gpu::is_open() {
            blocking(Gpu::open).map_err(external)?;
        }
        Ok(())
    }
}

/// Reads a size such as `512MB` or `1.5 GiB`. The units are powers of 1,024.
pub fn parse_size(text: &str) -> Option<usize> {
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let prefix = unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(unit);
    let power = ["", "K", "M", "G", "T"].iter().position(|known| *known == prefix)?;
    let bytes = number.trim().parse::<f64>().ok()? * 1024f64.powi(power as i32);
    (bytes >= 1.0).then_some(bytes as usize)
}

/// Reads a list of GPUs such as `0,1`. `all` is `Some(None)`.
pub(crate) fn parse_devices(text: &str) -> Option<Option<Arc<[usize]>>> {
    match text.trim().eq_ignore_ascii_case("all") {
        true => Some(None),
        false => text.split(',').map(|ordinal| ordinal.trim().parse().ok()).collect::<Option<_>>().map(Some),
    }
}

impl ConfigExtension for Settings {
    const PREFIX: &'static str = "warpframe";
}

impl ExtensionOptions for Settings {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let size = || {
            let unreadable = || config_datafusion_err!("warpframe.{key} must be a size such as '8GB', not '{value}'");
            parse_size(value).ok_or_else(unreadable).map(Some)
        };
        let mut new = self.clone();
        match key {
            "device" => new.device = value.parse().map_err(|why| config_datafusion_err!("{why}"))?,
            "require_gpu" => match value.to_ascii_lowercase().parse() {
                Ok(required) => new.require_gpu = required,
                Err(_) => return config_err!("warpframe.require_gpu must be true or false, not '{value}'"),
            },
            "devices" => match parse_devices(value) {
                Some(devices) => new.devices = devices,
                None => return config_err!("warpframe.devices must be 'all' or numbers such as '0,1', not '{value}'"),
            },
            "device_memory_limit" => new.device_memory_limit = size()?,
            "memory_limit" => new.memory_limit = size()?,
            "cluster_threshold" => new.cluster_threshold = size()?,
            _ => {
                let (key, entries) = (format!("warpframe.{key}"), self.entries());
                let nearest = suggestion(&key, entries.iter().map(|entry| entry.key.as_str()));
                return config_err!("there is no setting {key}{nearest}");
            }
        }
        new.check()?;
        *self = new;
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        let entry = |key: &str, value: Option<String>, description| ConfigEntry {
            key: format!("warpframe.{key}"),
            value,
            description,
        };
        let bytes = |limit: Option<usize>| limit.map(|bytes| bytes.to_string());
        let listed = |devices: &[usize]| Vec::from_iter(devices.iter().map(usize::to_string)).join(",");
        vec![
            entry("device", Some(self.device.to_string()), "Where work runs: auto, gpu or cpu"),
            entry("require_gpu", Some(self.require_gpu.to_string()), "Make any fall-back to the CPU an error"),
            entry("devices", Some(self.devices.as_deref().map_or("all".into(), listed)), "Which GPUs to use"),
            entry("device_memory_limit", bytes(self.device_memory_limit), "The most memory to use on each GPU"),
            entry("memory_limit", bytes(self.memory_limit), "The most host memory that operators may hold"),
            entry(
                "cluster_threshold",
                bytes(Some(self.cluster_threshold())),
                "The least size of files that workers are used for",
            ),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes() {
        assert_eq!(parse_size("8GB"), Some(8 << 30));
        assert_eq!(parse_size(" 1.5 mib"), Some(3 << 19));
        assert_eq!(parse_size("2k"), Some(2048));
        assert_eq!(parse_size("100"), Some(100));
        for bad in ["", "GB", "-1GB", "0", "8 parsecs", "1e9", "nan"] {
            assert_eq!(parse_size(bad), None, "{bad}");
        }
    }
}
