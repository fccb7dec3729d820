//! The node's gauges.

use hotbed_images::layer::CacheUsage;
use hotbed_observe::{Role, Scrapes, names};
use hotbed_protocol::node::{Durability, State};
use metrics::{counter, gauge};

use crate::{error::blocking, library::Key, node::Node};

const MIB: f64 = (1 << 20) as f64;

/// Sets them for each scrape, for as long as it is polled.
pub(crate) async fn keep_measuring(node: &Node) {
    let (mut scrapes, mut fetched) = (Scrapes::of(Role::Runner), [0; 2]);
    // A counter that appeared with its first count would hide that from a rate.
    ["hit", "miss"].into_iter().for_each(|result| counter!(names::POOL_CLAIMS, "result" => result).increment(0));
    counter!(names::RECLAIMED_BYTES).increment(0);
    loop {
        scrapes.next().await;
        measure_vms(node);
        measure_uncommitted(node);
        let store = node.launcher.store.clone();
        if let Ok(usage) = blocking(move || store.client.usage()).await {
            measure_cache(usage, &mut fetched);
        }
    }
}

fn measure_vms(node: &Node) {
    let report = node.report();
    let running = report.sandboxes.iter().filter(|held| matches!(held.status.state, State::Running { .. })).count();
    gauge!(names::VMS, "use" => "sandbox").set(running as f64);
    gauge!(names::VMS, "use" => "warm").set(report.snapshots.iter().map(|held| held.warm).sum::<u32>());
    gauge!(names::VMS, "use" => "function").set(report.services.iter().map(|held| held.instances.total()).sum::<u32>());
    gauge!(names::PAUSED).set((report.sandboxes.len() - running) as f64);
    gauge!(names::STALLED).set(report.sandboxes.iter().filter(|held| held.status.stalled.is_some()).count() as f64);
    gauge!(names::MAX_SANDBOXES).set(report.max_sandboxes);
    if let Some(memory) = report.memory {
        gauge!(names::MEMORY_BYTES).set(memory.capacity_mib as f64 * MIB);
        gauge!(names::MEMORY_AVAILABLE_BYTES).set(memory.available_mib as f64 * MIB);
        gauge!(names::MEMORY_PRESSURE).set(memory.pressure as u8);
    }
}

fn measure_uncommitted(node: &Node) {
    let mut waiting = node.library.entries();
    let level = |stored: &crate::library::Stored| stored.saved().borrow().durability;
    waiting.retain(|(key, it)| !matches!(key, Key::Step(_)) && !it.is_builtin() && level(it) < Durability::Committed);
    for (name, durability) in [("resident", Durability::Resident), ("local", Durability::Local)] {
        let count = waiting.iter().filter(|(_, stored)| level(stored) == durability).count();
        gauge!(names::UNCOMMITTED, "durability" => name).set(count as f64);
    }
    let bytes: u64 = waiting.iter().map(|(key, _)| node.library.stored_bytes(key)).sum();
    gauge!(names::UNCOMMITTED_BYTES).set(bytes as f64);
    let oldest = waiting.iter().map(|(_, stored)| stored.since.elapsed()).max();
    gauge!(names::UNCOMMITTED_AGE_SECONDS).set(oldest.unwrap_or_default());
}

/// `fetched` has the store's counts at the last scrape. A new store begins them anew.
fn measure_cache(usage: CacheUsage, fetched: &mut [u64; 2]) {
    gauge!(names::CACHE_BYTES).set(usage.used_bytes as f64);
    gauge!(names::CACHE_LIMIT_BYTES).set(usage.bound_bytes as f64);
    for ((source, now), last) in
        [("repository", usage.fetched_bytes), ("peer", usage.peer_bytes)].into_iter().zip(fetched)
    {
        counter!(names::FETCHED_BYTES, "source" => source).increment(now.checked_sub(*last).unwrap_or(now));
        *last = now;
    }
}
