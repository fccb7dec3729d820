//! Snapshots, pauses and steps in a repository. Each is one object, so it is there whole or not at all.

use std::io::Read;

use hotbed_protocol::SnapshotId;

use super::{Repository, WORKING_SETS, first_line};
use crate::{
    Context, Error,
    layer::Chunks,
    snapshot::{Manifest, hash},
};

/// No VMM's state is larger.
const MAX_STATE: u64 = 256 << 20;

/// A kind of entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shelf {
    /// Snapshots, which include the builds of templates.
    Snapshots,
    /// Paused sandboxes.
    Pauses,
    /// The cached steps of builds.
    Steps,
}

impl Shelf {
    /// Every kind.
    pub const ALL: [Self; 3] = [Self::Snapshots, Self::Pauses, Self::Steps];

    /// Its folder, in a repository and in a data directory.
    pub fn name(self) -> &'static str {
        match self {
            Self::Snapshots => "snapshots",
            Self::Pauses => "paused",
            Self::Steps => "steps",
        }
    }

    fn key(self, id: &SnapshotId) -> String {
        format!("{}/{id}", self.name())
    }
}

impl Repository {
    /// Stores an entry, whose layers are [held](super::Holds) and in the repository.
    pub fn put_entry(&self, shelf: Shelf, id: &SnapshotId, manifest: &Manifest, state: &[u8]) -> Result<(), Error> {
        let (key, mut bytes) = (shelf.key(id), manifest.encode()?);
        let packed = zstd::encode_all(state, 1).context("compress", &key)?;
        bytes.push(b'\n');
        bytes.extend(if manifest.has_secrets() { self.cipher(&key)?.seal(&packed) } else { packed });
        self.check_identity()?;
        self.put(&key, bytes)
    }

    /// An entry's manifest, and the VMM's state.
    pub fn entry(&self, shelf: Shelf, id: &SnapshotId) -> Result<Option<(Manifest, Vec<u8>)>, Error> {
        let key = shelf.key(id);
        self.get(&key, None, |bytes| {
            let ((manifest, stored), mut state) = (split(&key, &bytes)?, Vec::new());
            let packed = if manifest.has_secrets() { &self.decrypt(&key, stored)? } else { stored };
            let unpacked = zstd::Decoder::new(packed).and_then(|it| it.take(MAX_STATE).read_to_end(&mut state));
            if unpacked.is_err() || hash(&state) != manifest.state_blake3 {
                return Err(Error::damaged(key.as_ref(), "its state does not match its hash"));
            }
            Ok((manifest, state))
        })
    }

    /// The ids of all entries of one kind.
    pub fn entry_ids(&self, shelf: Shelf) -> Result<Vec<SnapshotId>, Error> {
        Ok(self.list(shelf.name())?.into_iter().filter_map(|listed| listed.name.parse().ok()).collect())
    }

    /// It needs no key, so that any node can collect.
    pub(super) fn manifest_at(&self, key: &str) -> Result<Option<Manifest>, Error> {
        self.get(key, None, |bytes| Ok(split(key, &bytes)?.0))
    }

    /// Removes an entry, and leaves its layers to the [collector](super::Collector).
    pub fn delete_entry(&self, shelf: Shelf, id: &SnapshotId) -> Result<(), Error> {
        self.check_identity()?;
        self.delete(&shelf.key(id))?;
        if shelf == Shelf::Snapshots { self.delete(&format!("{WORKING_SETS}/{id}")) } else { Ok(()) }
    }

    /// Stores what a snapshot reads as it starts.
    pub fn put_working_set(&self, id: &SnapshotId, chunks: &Chunks) -> Result<(), Error> {
        self.put_record(&format!("{WORKING_SETS}/{id}"), chunks)
    }

    /// What a snapshot reads as it starts, as far as that is known.
    pub fn working_set(&self, id: &SnapshotId) -> Result<Chunks, Error> {
        self.record(&format!("{WORKING_SETS}/{id}")).map(Option::unwrap_or_default)
    }
}

/// An entry's manifest, and its state as it is stored.
fn split<'a>(key: &str, bytes: &'a [u8]) -> Result<(Manifest, &'a [u8]), Error> {
    let (manifest, state) = first_line(bytes).ok_or_else(|| Error::damaged(key.as_ref(), "it is cut short"))?;
    Ok((Manifest::decode(manifest, key.as_ref())?, state))
}
