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
mod stack;

pub use dir::LayerDir;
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

/// Gives the space of a range of bytes back to the filesystem. Only the index says that they are zeros, so a
/// filesystem that cannot do it costs space and nothing else.
fn release_space(file: &std::fs::File, bytes: std::ops::Range<u64>) {
    use rustix::fs::{FallocateFlags, fallocate};
    let _ =
        fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, bytes.start, bytes.end - bytes.start);
}

#[cfg(test)]
mod tests;
