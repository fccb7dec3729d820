//! Freeing the page cache that a sandbox has filled, so that the host can take the pages back.
//!
//! What the rehearsals read stays. It is in the snapshot, where all sandboxes share it, and one that read it again
//! would hold a copy of its own.

use std::{
    fs, io,
    sync::atomic::{AtomicBool, Ordering},
};

use hotbed_protocol::guest::MemoryState;

use crate::cgroup::ROOT;

const PAGE: u64 = 4096;
/// The kernel reports a free block to the host only from this order on, which is 2 MiB.
const REPORTED_ORDER: usize = 9;
/// Less cache than this outside the users' cgroup is the boot's own, and shared too.
const BOOT_CACHE: u64 = 16 << 20;

static RECLAIMING: AtomicBool = AtomicBool::new(false);

/// Each CPU would keep tens of MiB of freed pages to itself, where neither reporting nor the balloon finds them. A
/// kernel that lacks the setting still makes a working guest.
pub(crate) fn tune() {
    let _ = fs::write("/proc/sys/vm/percpu_pagelist_high_fraction", "512");
}

/// Starts to free the cache, unless that is under way. A user's filesystem can hold it up for good.
pub(super) fn reclaim() {
    if !RECLAIMING.swap(true, Ordering::SeqCst) {
        tokio::task::spawn_blocking(|| {
            rustix::fs::sync();
            if free_own_cache().is_err() {
                // Kernels before 5.19 can only drop all of it.
                let _ = fs::write("/proc/sys/vm/drop_caches", "1");
            }
            RECLAIMING.store(false, Ordering::SeqCst);
        });
    }
}

pub(super) fn state(calls: usize) -> io::Result<MemoryState> {
    let (free, scattered) = free_pages(&fs::read_to_string("/proc/buddyinfo")?);
    let least_kib: u64 = fs::read_to_string("/proc/sys/vm/min_free_kbytes")?.trim().parse().unwrap_or(0);
    let mib = |bytes: u64| u32::try_from(bytes >> 20).unwrap_or(u32::MAX);
    Ok(MemoryState {
        // The kernel starts to reclaim by itself at a little above its least.
        spare_mib: mib((free * PAGE).saturating_sub(2 * (least_kib << 10))),
        scattered_mib: mib(scattered * PAGE),
        reclaiming: RECLAIMING.load(Ordering::SeqCst),
        calls: calls.try_into().unwrap_or(u32::MAX),
    })
}

fn free_own_cache() -> io::Result<()> {
    free("users", unmapped_cache("users")?)?;
    // Files that clients have sent or fetched are charged to envd, in the root.
    let rest = unmapped_cache("")?.saturating_sub(unmapped_cache("rehearsal")?);
    if rest < BOOT_CACHE {
        return Ok(());
    }
    let protection = format!("{ROOT}/rehearsal/memory.min");
    fs::write(&protection, "max")?;
    free("", rest).and(fs::write(&protection, "0"))
}

fn free(cgroup: &str, bytes: u64) -> io::Result<()> {
    match fs::write(format!("{ROOT}/{cgroup}/memory.reclaim"), bytes.to_string()) {
        // It found less than was asked for.
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
        outcome => outcome,
    }
}

/// The bytes of a cgroup's page cache that no process is using.
fn unmapped_cache(cgroup: &str) -> io::Result<u64> {
    let stat = fs::read_to_string(format!("{ROOT}/{cgroup}/memory.stat"))?;
    let value = |name: &str| -> u64 {
        stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
    };
    Ok((value("active_file") + value("inactive_file")).saturating_sub(value("file_mapped")))
}

/// All free pages, and those in blocks too small to be reported, from the text of `/proc/buddyinfo`.
fn free_pages(buddyinfo: &str) -> (u64, u64) {
    let (mut all, mut scattered) = (0, 0);
    for (order, blocks) in buddyinfo.lines().flat_map(|line| line.split_whitespace().skip(4).enumerate()) {
        let pages = blocks.parse::<u64>().unwrap_or(0) << order;
        all += pages;
        scattered += if order < REPORTED_ORDER { pages } else { 0 };
    }
    (all, scattered)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_blocks_under_two_mib_count_as_scattered() {
        let text = "Node 0, zone      DMA 1 0 0 0 0 0 0 0 1 1 3\nNode 0, zone    DMA32 4 2 0 0 0 0 0 0 0 0 1\n";
        assert_eq!(free_pages(text), (1 + 256 + 512 + 3072 + 8 + 1024, 1 + 256 + 8));
    }
}
