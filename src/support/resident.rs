//! The memory that the process really holds, and giving back what it has freed.

use std::{ffi::c_long, fs, time::Duration};

/// How long freed pages stay resident. The default of a second lets a burst outgrow the budget.
const PURGE_DELAY_MS: c_long = 25;
/// A freed buffer of this size does not stay at all.
const PURGE_AT_ONCE_KIB: c_long = 1024;
/// About a release build's. The kernel can drop code pages, so a debug build's others do not count.
const MAX_CODE_BYTES: u64 = 24 << 20;

/// `None` where there is no `/proc`.
pub fn bytes() -> Option<u64> {
    let counts = fs::read_to_string("/proc/self/statm").ok()?;
    let page = rustix::param::page_size() as u64;
    let mut sizes = counts.split(' ').skip(1).map(|pages| Some(pages.parse::<u64>().ok()? * page));
    let (resident, code) = (sizes.next()??, sizes.next()??);
    Some(resident.saturating_sub(code) + code.min(MAX_CODE_BYTES))
}

/// The allocator gives freed pages back only when it is next busy, and after a burst it may not be.
pub async fn keep_returning() {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, PURGE_DELAY_MS);
    mimalloc::option_set(mimalloc::sys::mi_option_arena_purge_immediate_size, PURGE_AT_ONCE_KIB);
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        mimalloc::collect(true);
    }
}

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests {
    #[test]
    fn memory_that_was_written_to_is_resident() {
        let written = std::hint::black_box(vec![1_u8; 128 << 20]);
        assert!(super::bytes().unwrap() > written.len() as u64);
    }
}
