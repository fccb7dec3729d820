//! overlaybd images, read on demand: from their registry, until the repository has a copy.
//!
//! A layer is an LSMT file: sectors of a disk, and an index that says where they belong. The file may be compressed
//! block by block as a ZFile, and either may be the one member of a tar. A build finds out where those parts are, and
//! notes that and their hashes in a [`Descriptor`], so that a [`Disk`] opens with one or two requests a layer.

mod copy;
mod layer;
mod lsmt;
mod probe;
#[cfg(test)]
mod tests;
mod zfile;

use std::{sync::Arc, thread};

use hotbed_protocol::image::{Credentials, Reference};
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    copy::ImageCopy,
    probe::{describe, layers_of},
};
use self::{
    layer::{Blobs, Layer, PIECE, Reader, Shelf},
    lsmt::Map,
};
use crate::{
    Error,
    oci::{self, Registries, Remote},
};

/// How many layers are opened at a time.
const AT_ONCE: usize = 8;

/// Where an image's layers are, and what opens their registry. It is stored, so it may only gain optional fields.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Descriptor {
    /// The size of its disk in bytes: a multiple of 1 MiB.
    pub size: u64,
    reference: Reference,
    /// The client's own. The node's logins are looked up at each use.
    credentials: Option<Credentials>,
    trusted: bool,
    /// The lowest first.
    layers: Vec<Layer>,
}

impl Descriptor {
    fn remote(&self, registries: &Registries) -> Remote {
        Remote::new(registries, &self.reference, self.credentials.as_ref(), self.trusted)
    }
}

/// Keeps pieces of blobs on the node, within the cache's bound.
pub trait PieceCache: Send + Sync + std::fmt::Debug {
    /// The bytes that are kept under `key`, or else those that `fetch` gives, which it has checked. Concurrent misses
    /// fetch once, and a piece that was damaged on the node is fetched again. It blocks.
    fn get(&self, key: [u8; 32], fetch: &mut dyn FnMut() -> Result<Vec<u8>, Error>) -> Result<bytes::Bytes, Error>;
}

/// All the layers of an image, read as one disk.
#[derive(Debug)]
pub struct Disk {
    shelf: Shelf,
    layers: Vec<Reader>,
    map: Map,
    size: u64,
}

impl Disk {
    /// Reads the layers' indexes. Requests run on `runtime`, and it blocks, so call it from outside that.
    pub fn open(
        descriptor: &Descriptor,
        registries: &Registries,
        cache: Arc<dyn PieceCache>,
        runtime: tokio::runtime::Handle,
    ) -> Result<Self, Error> {
        let blobs = Blobs::Registry(Box::new(descriptor.remote(registries)));
        Self::open_from(descriptor, Shelf { blobs, reference: descriptor.reference.clone(), cache, runtime })
    }

    /// The same from the repository's copy, every byte of which is checked.
    pub(crate) fn open_copy(
        descriptor: &Descriptor,
        copy: ImageCopy,
        cache: Arc<dyn PieceCache>,
        runtime: tokio::runtime::Handle,
    ) -> Result<Self, Error> {
        let mut checked = descriptor.clone();
        for layer in &mut checked.layers {
            layer.pins = copy.pins(&layer.digest);
        }
        let blobs = Blobs::Copy(copy);
        Self::open_from(&checked, Shelf { blobs, reference: descriptor.reference.clone(), cache, runtime })
    }

    pub(crate) fn reads_the_copy(&self) -> bool {
        matches!(self.shelf.blobs, Blobs::Copy(_))
    }

    fn open_from(descriptor: &Descriptor, shelf: Shelf) -> Result<Self, Error> {
        let Descriptor { size, reference, layers, .. } = descriptor;
        let layers: Vec<_> = layers.iter().map(|layer| Reader::new(reference, layer)).collect();
        let mut indexes = Vec::new();
        for batch in layers.chunks(AT_ONCE) {
            thread::scope(|scope| {
                let threads: Vec<_> = batch.iter().map(|layer| scope.spawn(|| layer.index(&shelf))).collect();
                threads.into_iter().try_for_each(|thread| {
                    indexes.push(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
                    Ok::<_, Error>(())
                })
            })?;
        }
        Ok(Self { shelf, layers, map: Map::merge(indexes), size: *size })
    }

    /// Fills `buf` from `offset`. It blocks, perhaps for as long as the registry's retries take.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        let len = buf.len() as u64;
        let end = offset.checked_add(len).filter(|&end| end <= self.size);
        let end = end.ok_or(Error::OutOfRange { offset, len, size: self.size })?;
        buf.fill(0);
        // Small extents that follow each other are mostly in one piece.
        let mut last = (None, bytes::Bytes::new());
        for run in self.map.runs(offset..end) {
            let layer = &self.layers[run.layer];
            let mut out = &mut buf[(run.disk.start - offset) as usize..(run.disk.end - offset) as usize];
            let mut at = layer.position(run.file);
            while !out.is_empty() {
                let (piece, skip) = (at / PIECE, (at % PIECE) as usize);
                if last.0 != Some((run.layer, piece)) {
                    last = (Some((run.layer, piece)), layer.piece(&self.shelf, piece)?);
                }
                let count = out.len().min(PIECE as usize - skip);
                let bytes = last.1.get(skip..skip + count).ok_or_else(|| malformed("an extent is outside its file"))?;
                let (filled, rest) = out.split_at_mut(count);
                filled.copy_from_slice(bytes);
                (out, at) = (rest, at + count as u64);
            }
        }
        Ok(())
    }
}

fn malformed(problem: impl ToString) -> oci::Error {
    oci::Error::Refused(problem.to_string())
}

/// The little-endian number of `N` bytes at `offset`. What `bytes` lacks reads as zeros.
fn field<const N: usize>(bytes: &[u8], offset: usize) -> u64 {
    let mut number = [0; 8];
    if let Some(given) = bytes.get(offset..offset + N) {
        number[..N].copy_from_slice(given);
    }
    u64::from_le_bytes(number)
}
