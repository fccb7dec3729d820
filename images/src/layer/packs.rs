//! The format of a layer in the repository. `docs/repository.md` describes it.

use std::{ops::Range, path::Path};

use bytes::Bytes;
use hotbed_protocol::{Cipher, LayerId};

use super::{
    CHUNK,
    index::{Index, take},
};
use crate::{Context, Error, repository::LAYERS};

const MAGIC: &[u8; 8] = b"HBPACKS\0";
/// Begins an index that is encrypted. The node keeps what it decrypts to.
pub(super) const SEALED_MAGIC: &[u8; 8] = b"HBSEALED";
/// The versions of an index whose chunks are plain, and whose chunks are encrypted.
const PLAIN: u32 = 1;
const ENCRYPTED: u32 = 2;
/// How many chunks a pack has, unless it is a layer's last.
pub(super) const PACK: usize = 64;
/// The fastest of the ordinary levels. A snapshot waits for its upload.
const LEVEL: i32 = 1;

/// An object with chunks end to end, each compressed by itself.
#[derive(Debug, Clone)]
pub(super) struct Pack {
    /// The start of its hash. Two nodes that upload one layer may compress it differently, and must not mix the results.
    name: [u8; 16],
    /// Where each chunk ends. One that takes its own length is not compressed.
    ends: Vec<u32>,
}

impl Pack {
    /// Packs the chunks of the layer whose data is at `path`.
    pub(super) fn make(
        chunks: impl Iterator<Item = Result<Bytes, Error>>,
        cipher: Option<&Cipher>,
        path: &Path,
    ) -> Result<(Self, Vec<u8>), Error> {
        let mut compressor = zstd::bulk::Compressor::new(LEVEL).context("compress", path)?;
        let (mut bytes, mut ends) = (Vec::new(), Vec::new());
        for chunk in chunks {
            let chunk = chunk?;
            let packed = compressor.compress(&chunk).context("compress", path)?;
            let shortest: &[u8] = if packed.len() < chunk.len() { &packed } else { &chunk };
            bytes.extend_from_slice(cipher.map(|cipher| cipher.seal(shortest)).as_deref().unwrap_or(shortest));
            ends.push(bytes.len() as u32);
        }
        Ok((Self { name: name_of(&bytes), ends }, bytes))
    }

    pub(super) fn key(&self, layer: &LayerId) -> String {
        format!("{LAYERS}/{layer}.{}.pack", hex::encode(self.name))
    }

    pub(super) fn has(&self, bytes: &[u8]) -> bool {
        name_of(bytes) == self.name
    }

    /// Where one of its chunks is, by its number in the layer.
    pub(super) fn place(&self, chunk: usize) -> Range<u64> {
        let place = chunk % PACK;
        place.checked_sub(1).map_or(0, |before| self.ends[before].into())..self.ends[place].into()
    }
}

fn name_of(bytes: &[u8]) -> [u8; 16] {
    let hash = blake3::hash(bytes);
    std::array::from_fn(|at| hash.as_bytes()[at])
}

/// The chunk of `len` bytes that was stored as `packed`. It is not checked.
pub(super) fn unpack(packed: Bytes, len: u64, cipher: Option<&Cipher>) -> Option<Bytes> {
    let packed = cipher.map_or(Some(packed.clone()), |cipher| cipher.open(&packed).map(Into::into))?;
    if packed.len() as u64 == len {
        Some(packed)
    } else {
        zstd::bulk::decompress(&packed, len as usize).ok().map(Into::into)
    }
}

/// The key of the object that is written last, and names a layer's packs.
pub(super) fn index_key(layer: &LayerId) -> String {
    format!("{LAYERS}/{layer}.index")
}

/// All the packs of a layer, in order.
#[derive(Debug, Clone)]
pub(super) struct Packs {
    pub(super) all: Vec<Pack>,
    /// Whether each chunk is sealed under the key of the layer's index.
    pub(super) is_encrypted: bool,
}

impl Packs {
    /// How many bytes they have together.
    pub(super) fn len(&self) -> u64 {
        self.all.iter().filter_map(|pack| pack.ends.last()).map(|&end| u64::from(end)).sum()
    }

    /// The layer's index in the repository.
    pub(super) fn encode(&self, layer: &LayerId, index: &Index) -> Vec<u8> {
        let (mut out, index) = (MAGIC.to_vec(), index.encode());
        out.extend(if self.is_encrypted { ENCRYPTED } else { PLAIN }.to_le_bytes());
        out.extend((index.len() as u64).to_le_bytes());
        out.extend(index);
        for pack in &self.all {
            out.extend(pack.name);
            out.extend(pack.ends.iter().flat_map(|end| end.to_le_bytes()));
        }
        out.extend(checksum(layer, &out));
        out
    }

    /// Reads the bytes that were stored at `path`.
    pub(super) fn decode(layer: &LayerId, bytes: &[u8], path: &Path) -> Result<(Index, Self), Error> {
        let whole = bytes.split_last_chunk::<32>().filter(|(body, sum)| checksum(layer, body) == **sum);
        let Some(mut body) = whole.and_then(|(body, _)| body.strip_prefix(MAGIC)) else {
            return Err(Error::damaged(path, "its checksum does not match"));
        };
        let contradiction = || Error::damaged(path, "its fields contradict each other");
        let version = take(&mut body).map(u32::from_le_bytes).ok_or_else(contradiction)?;
        if version > ENCRYPTED {
            return Err(Error::TooNew { path: path.to_owned(), version });
        }
        let len = take(&mut body).map(u64::from_le_bytes).ok_or_else(contradiction)?;
        let (index, body) = body.split_at_checked(len as usize).ok_or_else(contradiction)?;
        let index = Index::decode(index, path)?;
        let packs =
            index.hashes.as_ref().and_then(|hashes| Self::decode_packs(body, hashes.len(), version == ENCRYPTED));
        Ok((index, packs.ok_or_else(contradiction)?))
    }

    fn decode_packs(mut body: &[u8], chunks: usize, is_encrypted: bool) -> Option<Self> {
        let (mut packs, longest) = (Vec::new(), CHUNK + if is_encrypted { Cipher::OVERHEAD as u64 } else { 0 });
        for first in (0..chunks).step_by(PACK) {
            let (name, mut ends) = (take(&mut body)?, Vec::new());
            for _ in first..chunks.min(first + PACK) {
                let (start, end) = (ends.last().copied().unwrap_or(0), u32::from_le_bytes(take(&mut body)?));
                ends.push(Some(end).filter(|&end| end > start && u64::from(end - start) <= longest)?);
            }
            packs.push(Pack { name, ends });
        }
        body.is_empty().then_some(Self { all: packs, is_encrypted })
    }
}

/// It covers the id, so one layer's index is never taken for another's.
pub(super) fn checksum(layer: &LayerId, body: &[u8]) -> [u8; 32] {
    blake3::Hasher::new().update(layer.as_str().as_bytes()).update(body).finalize().into()
}
