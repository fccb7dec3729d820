//! overlaybd images, read on demand from their registry.
#![allow(unused_variables, missing_docs, clippy::all)] // SEAM: the bodies are to be written.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Error, oci::Registries};

/// Where an image's layers are, and what opens their registry. It is stored, so it may only gain optional fields.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Descriptor {
    /// The size of its disk in bytes: a multiple of 1 MiB.
    pub size: u64,
}

/// Keeps pieces of blobs on the node, within the cache's bound.
pub trait PieceCache: Send + Sync + std::fmt::Debug {
    /// The bytes that are kept under `key`, or else those that `fetch` gives, which it has checked. Concurrent misses
    /// fetch once, and a piece that was damaged on the node is fetched again. It blocks.
    fn get(&self, key: [u8; 32], fetch: &mut dyn FnMut() -> Result<Vec<u8>, Error>) -> Result<bytes::Bytes, Error>;
}

/// All the layers of an image, read as one disk.
#[derive(Debug)]
pub struct Disk;

impl Disk {
    /// Reads the layers' indexes. Requests run on `runtime`, and it blocks, so call it from outside that.
    pub fn open(
        descriptor: &Descriptor,
        registries: &Registries,
        cache: Arc<dyn PieceCache>,
        runtime: tokio::runtime::Handle,
    ) -> Result<Self, Error> {
        Err(Error::Store("SEAM".into()))
    }

    /// Fills `buf` from `offset`. It blocks, perhaps for as long as the registry's retries take.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        Err(Error::Store("SEAM".into()))
    }
}
