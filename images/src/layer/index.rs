//! The format of a layer's index file. `docs/storage.md` describes it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{BLOCK, CHUNK, extents::Extents};
use crate::Error;

const MAGIC: &[u8; 8] = b"HBLAYER\0";
const VERSION: u32 = 1;
/// That of a layer which is an overlaybd image. The others keep the version that every release reads.
const OVERLAYBD_VERSION: u32 = 2;
const MAX_SIZE: u64 = 1 << 56;

/// What a layer says of a range that is not a hole.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Kind {
    Zeros = 0,
    Data = 1,
}

/// The BLAKE3 hash of a chunk.
pub(super) type Hash = [u8; 32];

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Index {
    /// The size of the disk or memory, in bytes.
    pub(super) size: u64,
    /// Ranges of bytes, each a whole number of blocks.
    pub(super) extents: Extents<Kind>,
    /// That of each chunk, once they have been worked out.
    pub(super) hashes: Option<Vec<Hash>>,
    /// The descriptor, as JSON, of the overlaybd image that the layer stands for. It has no extents then.
    pub(super) overlaybd: Option<String>,
}

impl Index {
    pub(super) fn new(size: u64, extents: Extents<Kind>) -> Self {
        Self { size, extents, hashes: None, overlaybd: None }
    }

    /// How many bytes its data extents have.
    pub(super) fn data_len(&self) -> u64 {
        self.extents.iter().filter(|(_, kind)| *kind == Kind::Data).map(|(range, _)| range.end - range.start).sum()
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.extend(if self.overlaybd.is_some() { OVERLAYBD_VERSION } else { VERSION }.to_le_bytes());
        out.extend((BLOCK as u32).to_le_bytes());
        out.extend(self.size.to_le_bytes());
        out.extend(self.hashes.as_ref().map_or(0, |_| CHUNK).to_le_bytes());
        out.extend((self.extents.iter().len() as u64).to_le_bytes());
        for (range, kind) in self.extents.iter() {
            out.extend(range.start.to_le_bytes());
            out.extend(range.end.to_le_bytes());
            out.push(kind as u8);
        }
        out.extend_from_slice(self.hashes.as_deref().unwrap_or_default().as_flattened());
        out.extend_from_slice(self.overlaybd.as_deref().unwrap_or_default().as_bytes());
        out.extend(*blake3::hash(&out).as_bytes());
        out
    }

    /// Reads the bytes of the file at `path`.
    pub(super) fn decode(bytes: &[u8], path: &Path) -> Result<Self, Error> {
        let Some((mut body, checksum)) = bytes.split_last_chunk::<32>().filter(|_| bytes.starts_with(MAGIC)) else {
            return Err(Error::damaged(path, "it is not a layer's index"));
        };
        if blake3::hash(body) != *checksum {
            return Err(Error::damaged(path, "its checksum does not match"));
        }
        let version = take::<8>(&mut body).and_then(|_magic| take(&mut body)).map(u32::from_le_bytes);
        match version {
            Some(version) if version > OVERLAYBD_VERSION => Err(Error::TooNew { path: path.to_owned(), version }),
            _ => Self::decode_fields(body, version == Some(OVERLAYBD_VERSION))
                .ok_or_else(|| Error::damaged(path, "its fields contradict each other")),
        }
    }

    fn decode_fields(mut body: &[u8], is_overlaybd: bool) -> Option<Self> {
        let number = |body: &mut &[u8]| take(body).map(u64::from_le_bytes);
        let aligned = |bytes: u64| bytes.is_multiple_of(BLOCK).then_some(bytes);
        take(&mut body).filter(|&block| u64::from(u32::from_le_bytes(block)) == BLOCK)?;
        let size = number(&mut body).and_then(aligned).filter(|&size| size <= MAX_SIZE)?;
        let chunk = number(&mut body).filter(|&chunk| chunk == 0 || chunk == CHUNK)?;
        let (mut extents, mut last_end, mut data) = (Extents::default(), 0, 0);
        for _ in 0..number(&mut body)? {
            let start = number(&mut body).and_then(aligned).filter(|&start| start >= last_end)?;
            last_end = number(&mut body).and_then(aligned).filter(|&end| start < end && end <= size)?;
            let kind = *[Kind::Zeros, Kind::Data].get(usize::from(take::<1>(&mut body)?[0]))?;
            data += if kind == Kind::Data { last_end - start } else { 0 };
            extents.set(start..last_end, kind);
        }
        let overlaybd = if is_overlaybd { Some(str::from_utf8(std::mem::take(&mut body)).ok()?.into()) } else { None };
        let (hashes, rest) = body.as_chunks::<32>();
        let expected = if chunk == 0 { 0 } else { data.div_ceil(chunk) };
        let fits = rest.is_empty() && hashes.len() as u64 == expected;
        fits.then(|| Self { size, extents, hashes: (chunk != 0).then(|| hashes.to_vec()), overlaybd })
    }
}

pub(super) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (head, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*head)
}
