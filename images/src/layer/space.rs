//! Who may use the last of the host's disk.
//!
//! The runner keeps a reserve for pauses. Above it, the cache gives way first, and then the guests that have written the
//! most. Only a guest that is being paused may write into it.

use std::os::fd::AsFd;

/// A disk grows only while a quarter of what it has taken is free above the reserve, or this much.
const MOST_SPARED: u64 = 1 << 30;
/// Every disk may take this much, so that a guest can still be read and cleaned up on a full host.
pub(super) const LEAST_WATCHED: u64 = 16 << 20;
/// How much one disk may write into the reserve, over all of its pauses.
pub(super) const OVERDRAFT: u64 = 256 << 20;
/// What the cache keeps however full the disk is, or every read would be a fetch.
const LEAST_CACHED: u64 = 64 << 20;

/// The free bytes on the filesystem of `file`, unless that has no size, as a tmpfs without a limit has not.
pub(super) fn free_bytes(file: impl AsFd) -> Option<u64> {
    let host = rustix::fs::fstatvfs(file).ok().filter(|host| host.f_blocks > 0)?;
    Some(host.f_bavail * host.f_frsize)
}

/// Whether a disk that has taken `taken` bytes may take more.
pub(super) fn may_grow(taken: u64, free: u64, reserve: u64) -> bool {
    free >= reserve + (taken / 4).min(MOST_SPARED)
}

/// The most that a cache which holds `cached` bytes may hold, so that no guest waits for its sake.
pub(super) fn cache_bound(cached: u64, free: u64, reserve: u64) -> u64 {
    (cached + free).saturating_sub(reserve + 2 * MOST_SPARED).max(LEAST_CACHED)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn the_cache_gives_way_first_then_the_largest_writer_and_nobody_takes_the_reserve() {
        let reserve = 4 * GIB;
        assert_eq!(cache_bound(10 * GIB, reserve + GIB, reserve), 9 * GIB);
        assert!(may_grow(100 * GIB, reserve + GIB, reserve));
        assert!(!may_grow(100 * GIB, reserve + GIB / 2, reserve) && may_grow(GIB, reserve + GIB / 2, reserve));
        assert!(!may_grow(LEAST_WATCHED, reserve, reserve));
    }
}
