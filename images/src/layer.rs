//! Layers: immutable, sparse pieces of a disk or of a guest's memory.
//!
//! A layer is two files. `<id>.data` is sparse and holds each block at its own offset, so a VMM's memory dump or a
//! disk's writable file becomes a layer by a rename. `<id>.index` says which blocks are data, which are zeros, and
//! which are holes that read as the layer below. Later it gains a hash for each chunk.
//!
//! Once a layer is in the repository, a third file, `<id>.packs`, says where. From then on the data file is only a
//! cache: any chunk may be missing from it, and one is believed only after it has matched its hash.

mod cache;
mod dir;
mod disk;
mod extents;
mod fetch;
mod index;
mod journal;
mod packs;
mod pieces;
mod remote;
mod sealed;
mod share;
mod space;
mod sparse;
mod stack;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use cache::Cache;
pub use cache::CacheUsage;
pub use dir::{LayerDir, Summary};
pub use disk::Disk;
pub use stack::Stack;

/// The unit in which layers track bytes. It is the guest's page size.
pub const BLOCK: u64 = 4096;

/// The unit in which layers are hashed, fetched and evicted: their data extents are laid end to end and cut to this
/// length. It is small enough that the first read of one block costs little, and large enough to compress and fetch well.
pub const CHUNK: u64 = 128 << 10;

/// Some chunks of some layers, by their numbers.
pub type Chunks = BTreeMap<hotbed_protocol::LayerId, BTreeSet<usize>>;

/// Whether a request may wait for the network. One that may not fails with [`Miss`](crate::Error::Miss).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    No,
    Yes,
}

fn check_range(offset: u64, len: u64, size: u64) -> Result<(), crate::Error> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(crate::Error::OutOfRange { offset, len, size }),
    }
}

#[cfg(test)]
mod fuzzed;
#[cfg(test)]
mod tests;
