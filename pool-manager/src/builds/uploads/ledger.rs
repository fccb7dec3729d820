//! Which uploads one tenant has, and which of them may go.

use std::collections::HashMap;

use jiff::Timestamp;

/// An upload counts for at least this many bytes, which bounds their number.
pub(super) const GRAIN: u64 = 64 << 10;

#[derive(Default)]
pub(super) struct Ledger {
    /// By hash.
    pub(super) files: HashMap<String, Upload>,
    /// The bytes of those, and of those that are arriving.
    pub(super) taken: u64,
}

pub(super) struct Upload {
    pub(super) bytes: u64,
    pub(super) used_at: Timestamp,
    /// How many started builds need it.
    pub(super) pins: usize,
}

impl Ledger {
    /// Keeps the pins of the one that it replaces.
    pub(super) fn add(&mut self, hash: &str, len: u64, used_at: Timestamp) {
        let (bytes, pins) = (charge(len), self.remove(hash).map_or(0, |old| old.pins));
        self.taken += bytes;
        self.files.insert(hash.into(), Upload { bytes, used_at, pins });
    }

    pub(super) fn remove(&mut self, hash: &str) -> Option<Upload> {
        self.files.remove(hash).inspect(|old| self.taken -= old.bytes)
    }

    /// Those that no started build needs and that were last used before `time`, oldest first.
    pub(super) fn spare(&self, time: Timestamp) -> Vec<(String, u64)> {
        let mut spare = Vec::from_iter(self.files.iter().filter(|(_, file)| file.pins == 0 && file.used_at < time));
        spare.sort_by_key(|(_, file)| file.used_at);
        spare.into_iter().map(|(hash, file)| (hash.clone(), file.bytes)).collect()
    }
}

pub(super) fn charge(len: u64) -> u64 {
    len.max(1).checked_next_multiple_of(GRAIN).unwrap_or(u64::MAX)
}
