//! The command's allocator, which keeps what is freed for the next statement.

use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Cancelled work takes a moment to notice.
const PAUSES: [Duration; 3] = [Duration::from_millis(200), Duration::from_millis(600), Duration::from_secs(3)];

fn collect() {
    // SAFETY: it touches only memory that is free.
    unsafe { libmimalloc_sys::mi_collect(true) }
}

/// Soon gives the system back what a statement that was given up had taken.
pub fn give_back() {
    std::thread::spawn(|| {
        for pause in PAUSES {
            std::thread::sleep(pause);
            rayon::broadcast(|_| collect());
            collect();
        }
    });
}
