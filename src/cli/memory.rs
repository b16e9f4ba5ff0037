//! The command's allocator, which keeps what is freed for the next statement.

use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Cancelled work takes a moment to notice.
const PAUSES: [Duration; 3] = [Duration::from_millis(200), Duration::from_millis(600), Duration::from_secs(3)];
#[cfg(feature = "server")]
const SERVER_PAUSE: Duration = Duration::from_secs(5);

fn collect() {
    // SAFETY: it touches only memory that is free.
    unsafe { libmimalloc_sys::mi_collect(true) }
}

fn give_back_after(pauses: impl IntoIterator<Item = Duration> + Send + 'static) {
    std::thread::spawn(|| {
        for pause in pauses {
            std::thread::sleep(pause);
            rayon::broadcast(|_| collect());
            collect();
        }
    });
}

/// Soon gives the system back what a statement that was given up had taken.
pub fn give_back() {
    give_back_after(PAUSES);
}

/// A server would otherwise stay as large as its busiest moment made it.
#[cfg(feature = "server")]
pub fn keep_giving_back() {
    give_back_after(std::iter::repeat(SERVER_PAUSE));
}
