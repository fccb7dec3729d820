//! Idle connections to guests and to the pool manager.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread::ThreadId,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{socket::this_thread, upstream::Upstream};

const SHARDS: usize = 64;
/// Well below what envd and a runner allow one guest, so that idle connections never crowd out others.
const MAX_FOR_ONE_KEY: usize = 256;
const MAX_IDLE: usize = 8192;

pub(crate) struct Pool {
    shards: [Mutex<HashMap<u64, Vec<Idle>>>; SHARDS],
    len: AtomicUsize,
}

struct Idle {
    upstream: Upstream,
    until: Instant,
    thread: ThreadId,
}

impl Pool {
    pub(crate) fn new() -> Self {
        Self { shards: std::array::from_fn(|_| Mutex::default()), len: AtomicUsize::new(0) }
    }

    /// The newest that this thread has used, else another's. A server that takes one connection at a time would never
    /// get to a new one.
    pub(crate) fn take(&self, key: u64) -> Option<Upstream> {
        let (now, here) = (Instant::now(), this_thread());
        loop {
            let mut idle = {
                let mut shard = self.shards[key as usize % SHARDS].lock();
                let all = shard.get_mut(&key)?;
                all.remove(all.iter().rposition(|idle| idle.thread == here).or(all.len().checked_sub(1))?)
            };
            self.len.fetch_sub(1, Relaxed);
            if now < idle.until && idle.upstream.claim() {
                return Some(idle.upstream);
            }
        }
    }

    pub(crate) fn put(&self, key: u64, upstream: Upstream, keep: Duration) {
        let idle = Idle { upstream, until: Instant::now() + keep, thread: this_thread() };
        let mut shard = self.shards[key as usize % SHARDS].lock();
        let all = shard.entry(key).or_default();
        if all.len() < MAX_FOR_ONE_KEY && self.len.load(Relaxed) < MAX_IDLE {
            self.len.fetch_add(1, Relaxed);
            all.push(idle);
        }
    }

    /// Closes those that have waited too long, or that the other side has closed.
    pub(crate) fn sweep(&self, now: Instant) {
        for shard in &self.shards {
            let mut closed = Vec::new();
            shard.lock().retain(|_, all| {
                closed.extend(all.extract_if(.., |idle| idle.until <= now || !idle.upstream.is_usable()));
                !all.is_empty()
            });
            self.len.fetch_sub(closed.len(), Relaxed);
        }
    }
}
