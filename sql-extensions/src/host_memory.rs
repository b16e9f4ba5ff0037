//! The share of DataFusion's memory pool that rows kept for learning may take, before they go to disk.

use std::sync::{Arc, LazyLock};

use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryPool};
use datafusion::execution::runtime_env::RuntimeEnv;
use warpframe_kernels::memory::{Claim, HostBudget, HostMemory};

/// The rest is for the operators that feed them, and for the work on them.
const SHARE: f64 = 0.75;

static MACHINE_BYTES: LazyLock<usize> = LazyLock::new(|| {
    let mut system = sysinfo::System::new();
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    let bytes = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    if bytes > 0 { bytes as usize } else { usize::MAX }
});

struct Pool(Arc<dyn MemoryPool>);

impl HostBudget for Pool {
    fn limit(&self) -> usize {
        let all = if let MemoryLimit::Finite(bytes) = self.0.memory_limit() { bytes } else { *MACHINE_BYTES };
        (all as f64 * SHARE) as usize
    }

    fn claim(&self, bytes: usize) -> Option<Claim> {
        let reservation = MemoryConsumer::new("warpframe").register(&self.0);
        let fits = self.0.reserved().saturating_add(bytes) <= self.limit() && reservation.try_grow(bytes).is_ok();
        fits.then(|| Arc::new(reservation) as Claim)
    }
}

pub(crate) fn host_memory(runtime: &RuntimeEnv) -> HostMemory {
    let disk = &runtime.disk_manager;
    HostMemory::new(
        Pool(runtime.memory_pool.clone()),
        if disk.tmp_files_enabled() { disk.max_temp_directory_size() } else { 0 },
    )
}
