//! The format of a layer's index file. `docs/storage.md` describes it.

use std::path::Path;

use super::{BLOCK, extents::Extents};
use crate::Error;

const MAGIC: &[u8; 8] = b"HBLAYER\0";
const VERSION: u32 = 1;
const MAX_CHUNK: u64 = 16 << 20;
const MAX_SIZE: u64 = 1 << 56;

/// What a layer says of a range that is not a hole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Zeros = 0,
    Data = 1,
}

/// The hashes of a layer's data. Laid end to end, the data extents are cut into chunks of `size` bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Chunks {
    pub(super) size: u64,
    pub(super) hashes: Vec<[u8; 32]>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Index {
    /// The size of the disk or memory, in bytes.
    pub(super) size: u64,
    /// Ranges of bytes, each a whole number of blocks.
    pub(super) extents: Extents<Kind>,
    /// Present once the layer is committed.
    pub(super) chunks: Option<Chunks>,
}

impl Index {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.extend(VERSION.to_le_bytes());
        out.extend((BLOCK as u32).to_le_bytes());
        out.extend(self.size.to_le_bytes());
        out.extend(self.chunks.as_ref().map_or(0, |chunks| chunks.size).to_le_bytes());
        out.extend((self.extents.iter().len() as u64).to_le_bytes());
        for (range, kind) in self.extents.iter() {
            out.extend(range.start.to_le_bytes());
            out.extend(range.end.to_le_bytes());
            out.push(kind as u8);
        }
        out.extend(self.chunks.iter().flat_map(|chunks| chunks.hashes.as_flattened()));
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
            Some(version) if version > VERSION => Err(Error::TooNew { path: path.to_owned(), version }),
            _ => Self::decode_fields(body).ok_or_else(|| Error::damaged(path, "its fields contradict each other")),
        }
    }

    fn decode_fields(mut body: &[u8]) -> Option<Self> {
        let number = |body: &mut &[u8]| take(body).map(u64::from_le_bytes);
        let aligned = |bytes: u64| bytes.is_multiple_of(BLOCK).then_some(bytes);
        take(&mut body).filter(|&block| u64::from(u32::from_le_bytes(block)) == BLOCK)?;
        let size = number(&mut body).and_then(aligned).filter(|&size| size <= MAX_SIZE)?;
        let chunk = number(&mut body).and_then(aligned).filter(|&chunk| chunk <= MAX_CHUNK)?;
        let (mut extents, mut last_end, mut data) = (Extents::default(), 0, 0);
        for _ in 0..number(&mut body)? {
            let start = number(&mut body).and_then(aligned).filter(|&start| start >= last_end)?;
            last_end = number(&mut body).and_then(aligned).filter(|&end| start < end && end <= size)?;
            let kind = *[Kind::Zeros, Kind::Data].get(usize::from(take::<1>(&mut body)?[0]))?;
            data += if kind == Kind::Data { last_end - start } else { 0 };
            extents.set(start..last_end, kind);
        }
        let (hashes, rest) = body.as_chunks::<32>();
        let expected = if chunk == 0 { 0 } else { data.div_ceil(chunk) };
        let chunks = (chunk != 0).then(|| Chunks { size: chunk, hashes: hashes.to_vec() });
        (rest.is_empty() && hashes.len() as u64 == expected).then_some(Self { size, extents, chunks })
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (head, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*head)
}
