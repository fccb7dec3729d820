//! The repository's copy of an overlaybd image, after which no snapshot needs its registry.
//!
//! Each blob is stored in parts, under the id of the layer that stands for the image, so the parts are collected with
//! that layer. A record with a hash for each piece is written last, once every blob has matched its digest.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use bytes::Bytes;
use hotbed_protocol::LayerId;
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;

use super::{
    Descriptor,
    layer::{Layer, PIECE, Pin},
};
use crate::{
    Error,
    oci::{self, Registries, Remote},
    repository::{LAYERS, Repository},
};

/// The length of each part but a blob's last. It is a whole number of pieces, and cannot change.
const PART: u64 = 32 * PIECE;

/// For the digest of each blob, the hash of each of its pieces.
type Record = BTreeMap<String, Vec<Pin>>;

#[derive(Debug)]
pub(crate) struct ImageCopy {
    repository: Arc<Repository>,
    layer: LayerId,
    record: Record,
}

impl ImageCopy {
    pub(crate) fn exists(repository: &Repository, layer: &LayerId) -> Result<bool, Error> {
        Ok(repository.record::<Record>(&record_key(layer))?.is_some())
    }

    pub(crate) fn open(repository: Arc<Repository>, layer: &LayerId) -> Result<Self, Error> {
        let key = record_key(layer);
        let record = repository.record(&key)?.ok_or_else(|| Error::Lost(format!("{key} is missing")))?;
        Ok(Self { repository, layer: layer.clone(), record })
    }

    /// Downloads, checks and stores every blob. The caller holds `layer`. It blocks.
    pub(crate) fn make(
        repository: &Repository,
        layer: &LayerId,
        image: &Descriptor,
        registries: &Registries,
        runtime: &Handle,
    ) -> Result<(), Error> {
        let (remote, mut record) = (image.remote(registries), Record::new());
        for blob in &image.layers {
            let pins = copy_blob(repository, layer, blob, &remote, runtime).map_err(|error| match error {
                Error::Image(error) => error.about(format!("layer {} of {}", blob.digest, image.reference)).into(),
                other => other,
            })?;
            record.insert(blob.digest.clone(), pins);
        }
        repository.check_identity()?;
        repository.put_record(&record_key(layer), &record)
    }

    pub(super) fn pins(&self, digest: &str) -> Vec<Pin> {
        self.record.get(digest).cloned().unwrap_or_default()
    }

    /// Whole pieces of a blob, each checked. It blocks.
    pub(super) fn read(&self, digest: &str, range: Range<u64>) -> Result<Vec<u8>, Error> {
        let (pins, mut bytes, mut at) = (self.record.get(digest), Vec::new(), range.start);
        while at < range.end {
            let (part_start, first_piece) = (at - at % PART, (at / PIECE) as usize);
            let (key, end) = (part_key(&self.layer, digest, at / PART), range.end.min(part_start + PART));
            let check = |found: Bytes| {
                let matches = |(number, piece)| pins.and_then(|pins| pins.get(number)) == Some(&Pin::of(piece));
                if found.len() as u64 == end - at && (first_piece..).zip(found.chunks(PIECE as usize)).all(matches) {
                    Ok(found)
                } else {
                    Err(Error::damaged(key.as_ref(), "it does not match its hashes"))
                }
            };
            let found = self.repository.get(&key, Some(at - part_start..end - part_start), check)?;
            bytes.extend(found.ok_or_else(|| Error::Lost(format!("{key} is missing")))?);
            at = end;
        }
        Ok(bytes)
    }
}

fn copy_blob(
    repository: &Repository,
    layer: &LayerId,
    blob: &Layer,
    remote: &Remote,
    runtime: &Handle,
) -> Result<Vec<Pin>, Error> {
    let (mut hasher, mut pins) = (Sha256::new(), Vec::new());
    for part in 0..blob.size.div_ceil(PART) {
        let range = part * PART..blob.size.min((part + 1) * PART);
        let bytes = runtime.block_on(blob.stored(remote, range, |bytes| Ok(bytes.to_vec())))?;
        hasher.update(&bytes);
        pins.extend(bytes.chunks(PIECE as usize).map(Pin::of));
        repository.put(&part_key(layer, &blob.digest, part), bytes)?;
    }
    if format!("sha256:{}", hex::encode(hasher.finalize())) != blob.digest {
        return Err(oci::Error::Damaged("the registry's bytes do not have that digest".into()).into());
    }
    Ok(pins)
}

fn record_key(layer: &LayerId) -> String {
    format!("{LAYERS}/{layer}.blobs")
}

fn part_key(layer: &LayerId, digest: &str, part: u64) -> String {
    // The digest is a registry's text, and no part of a key.
    format!("{LAYERS}/{layer}.{}.{part}.blob", &blake3::hash(digest.as_bytes()).to_hex()[..32])
}
