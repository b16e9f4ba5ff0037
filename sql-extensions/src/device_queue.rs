//! Statements that need much of the device's memory take turns, first come first served.

use parking_lot::Mutex;
use tokio::sync::Notify;
use warpframe_kernels::gpu::Gpu;

#[derive(Debug, Default)]
pub(crate) struct DeviceQueue {
    /// Held by whoever is next.
    line: tokio::sync::Mutex<()>,
    claims: Mutex<Claims>,
    freed: Notify,
}

#[derive(Debug, Default)]
struct Claims {
    /// Of the statements that are running.
    bytes: usize,
    /// What was in use before the first of them, such as cached tables.
    resident: usize,
    granted: u64,
}

pub(crate) struct Turn<'a> {
    queue: &'a DeviceQueue,
    bytes: usize,
    /// The number of grants, if no one else had a claim then.
    alone_at: Option<u64>,
}

impl DeviceQueue {
    /// The memory that waiting will not free.
    pub fn resident(&self, gpu: &Gpu) -> usize {
        let claims = self.claims.lock();
        if claims.bytes == 0 { gpu.memory_used() } else { claims.resident.min(gpu.memory_used()) }
    }

    /// A statement that claims nothing never waits, and one that is alone always runs.
    pub async fn turn(&self, gpu: &Gpu, bytes: usize) -> Turn<'_> {
        let _next = if bytes > 0 { Some(self.line.lock().await) } else { None };
        loop {
            let freed = self.freed.notified();
            if let Some(turn) = self.grant(gpu, bytes) {
                return turn;
            }
            freed.await;
        }
    }

    fn grant(&self, gpu: &Gpu, bytes: usize) -> Option<Turn<'_>> {
        let mut claims = self.claims.lock();
        let is_alone = claims.bytes == 0;
        if is_alone {
            claims.resident = gpu.memory_used();
        } else if bytes > 0 && claims.resident + claims.bytes + bytes > gpu.memory_limit() {
            return None;
        }
        claims.bytes += bytes;
        claims.granted += u64::from(bytes > 0);
        Some(Turn { queue: self, bytes, alone_at: is_alone.then_some(claims.granted) })
    }
}

impl Turn<'_> {
    pub fn was_shared(&self) -> bool {
        self.alone_at != Some(self.queue.claims.lock().granted)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.queue.claims.lock().bytes -= self.bytes;
        self.queue.freed.notify_waiters();
    }
}
