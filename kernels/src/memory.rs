//! The host memory that kept rows may take, and the file for those that do not fit.

use std::any::Any;
use std::sync::Arc;

use crate::column::SpillFile;

/// Some memory, which is given back when the last clone is dropped.
pub type Claim = Arc<dyn Any + Send + Sync>;

/// The SQL layer answers from DataFusion's memory pool.
pub trait HostBudget: Send + Sync {
    /// The most that all claims together can come to, in bytes.
    fn limit(&self) -> usize;

    fn claim(&self, bytes: usize) -> Option<Claim>;
}

pub struct HostMemory {
    pub(crate) budget: Box<dyn HostBudget>,
    pub(crate) file: Arc<SpillFile>,
}

impl HostMemory {
    pub fn new(budget: impl HostBudget + 'static, most_disk_bytes: u64) -> HostMemory {
        HostMemory { budget: Box::new(budget), file: Arc::new(SpillFile::new(most_disk_bytes)) }
    }
}
