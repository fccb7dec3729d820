//! Layers: immutable, sparse pieces of a disk or of a guest's memory.
//!
//! A layer is two files. `<id>.data` is sparse and holds each block at its own offset, so a VMM's memory dump or a
//! disk's writable file becomes a layer by a rename. `<id>.index` says which blocks are data, which are zeros, and
//! which are holes that read as the layer below. A committed layer's index also has a hash for each chunk.

mod dir;
mod disk;
mod extents;
mod index;
mod sealed;
mod sparse;
mod stack;

pub use dir::{LayerDir, Summary};
pub use disk::Disk;
pub use stack::Stack;

/// The unit in which layers track bytes. It is the guest's page size.
pub const BLOCK: u64 = 4096;

fn check_range(offset: u64, len: u64, size: u64) -> Result<(), crate::Error> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(crate::Error::OutOfRange { offset, len, size }),
    }
}

#[cfg(test)]
mod tests;
