//! The ZFile format: a header, blocks that are compressed one by one, a table of their sizes and a trailer.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{field, layer::Pin};

/// The size of the header, and of the trailer.
pub(super) const TRAILER: u64 = 512;
/// The bytes for one block in the table.
const ENTRY: u64 = 4;
/// The table is fetched in pages of this many blocks, as they are needed: 256 KiB of it for 256 MiB of data or more.
pub(super) const PAGE: u64 = 1 << 16;
const MAGIC: &[u8] = b"ZFile\0\x01\0tuji.yyf@Alibaba";
/// Of the flags for a header, a data file and a sealed file, a trailer has the last two.
const KIND_FLAGS: u64 = 0b111;
const TRAILER_KIND: u64 = 0b110;
const HAS_DIGESTS: u64 = 1 << 4;
const BLOCK_SIZES: Range<u64> = 512..(64 << 10) + 1;
/// What the checksum of a block starts from. The specification omits it; every writer uses it.
const BLOCK_SEED: u32 = 100_007;
const CHECKSUM: usize = 4;

pub(super) fn starts(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC)
}

/// CRC-32C without the usual inversions before and after.
pub(super) fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    !crc32c::crc32c_append(!seed, bytes)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Codec {
    Lz4,
    Zstd,
}

/// One page of the table.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Page {
    /// Where its first block is in the blob.
    start: u64,
    pub(super) pin: Pin,
}

/// All that it takes to find and decode a ZFile's blocks, but for the table itself.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct ZFile {
    codec: Codec,
    block_size: u64,
    /// Whether a checksum follows each block.
    pub(super) checksums: bool,
    /// The size of the file within.
    pub(super) plain_size: u64,
    /// Where the table is in the blob.
    pub(super) table: Range<u64>,
    pub(super) pages: Vec<Page>,
}

impl ZFile {
    /// Checks that `trailer` is one, and tells whether a checksum vouches for it.
    pub(super) fn check_trailer(trailer: &[u8]) -> Result<bool, String> {
        let flags = field::<8>(trailer, 32);
        if !starts(trailer) || flags & KIND_FLAGS != TRAILER_KIND || trailer.len() as u64 != TRAILER {
            return Err("it does not end as a sealed ZFile does".into());
        }
        let has_digests = flags & HAS_DIGESTS != 0;
        let own = checksum(0, &[&trailer[..28], &[0; 4], &trailer[32..]].concat());
        if has_digests && u64::from(own) != field::<4>(trailer, 28) {
            return Err("its ZFile's trailer does not have its checksum".into());
        }
        Ok(has_digests)
    }

    /// Reads the trailer of the ZFile that is at `within` in its blob, and the table's checksum if that has one.
    pub(super) fn parse(trailer: &[u8], within: &Range<u64>) -> Result<(Self, Option<u32>), String> {
        let has_digests = Self::check_trailer(trailer)?;
        let codec = match trailer[76] {
            1 => Codec::Lz4,
            2 => Codec::Zstd,
            other => return Err(format!("its ZFile has compression number {other}, and not lz4 or zstd")),
        };
        let (block_size, plain_size, blocks) =
            (field::<4>(trailer, 72), field::<8>(trailer, 56), field::<8>(trailer, 48));
        if trailer[78] != 0 || field::<4>(trailer, 84) != 0 {
            return Err("its ZFile has a dictionary, which is not supported".into());
        } else if !block_size.is_power_of_two() || !BLOCK_SIZES.contains(&block_size) {
            return Err(format!("its ZFile has blocks of {block_size} bytes, and not a power of two up to 64 KiB"));
        } else if blocks != plain_size.div_ceil(block_size) {
            return Err(format!("its ZFile has {blocks} blocks for {plain_size} bytes"));
        }
        let start = within.start.saturating_add(field::<8>(trailer, 40));
        let table = start..start.saturating_add(blocks * ENTRY);
        if table.end.saturating_add(TRAILER) > within.end {
            return Err("its ZFile's table is outside the file, or is compressed, which is not supported".into());
        }
        let file = Self { codec, block_size, checksums: trailer[88] != 0, plain_size, table, pages: Vec::new() };
        Ok((file, has_digests.then_some(field::<4>(trailer, 64) as u32)))
    }

    /// Checks the whole table of the ZFile that begins at `start` in its blob, and cuts it into pages.
    pub(super) fn paginate(&self, table: &[u8], expected: Option<u32>, start: u64) -> Result<Vec<Page>, String> {
        if expected.is_some_and(|expected| expected != checksum(0, table)) {
            return Err("its ZFile's table does not have its checksum".into());
        }
        // Neither codec grows a block by nearly as much.
        let possible = if self.checksums { CHECKSUM as u64 + 1 } else { 1 }..self.block_size + 1024;
        let (mut pages, mut at) = (Vec::new(), start + TRAILER);
        for page in table.chunks((PAGE * ENTRY) as usize) {
            pages.push(Page { start: at, pin: Pin::of(page) });
            for size in sizes(page) {
                if !possible.contains(&size) {
                    return Err(format!("its ZFile has a block of {size} bytes"));
                }
                at += size;
            }
        }
        if at > self.table.start {
            return Err("its ZFile's blocks run into its table".into());
        }
        Ok(pages)
    }

    /// Where a page is in the blob.
    pub(super) fn page_range(&self, page: u64) -> Range<u64> {
        let start = self.table.start + page * PAGE * ENTRY;
        start..self.table.end.min(start + PAGE * ENTRY)
    }

    /// The pages that list the blocks of `plain`.
    pub(super) fn pages_of(&self, plain: &Range<u64>) -> Range<u64> {
        plain.start / self.block_size / PAGE..plain.end.div_ceil(self.block_size).div_ceil(PAGE)
    }

    /// The blocks that hold `plain`, given the pages that [`Self::pages_of`] names.
    pub(super) fn locate(&self, plain: &Range<u64>, pages: &[impl AsRef<[u8]>]) -> Blocks {
        let (first, end) = (plain.start / self.block_size, plain.end.div_ceil(self.block_size));
        let mut listed = pages.iter().flat_map(|page| sizes(page.as_ref()));
        let before: u64 = listed.by_ref().take((first % PAGE) as usize).sum();
        let start = self.pages.get((first / PAGE) as usize).map_or(0, |page| page.start) + before;
        let sizes: Vec<_> = listed.take((end - first) as usize).collect();
        Blocks { stored: start..start + sizes.iter().sum::<u64>(), sizes, plain: plain.clone() }
    }

    /// Checks and decompresses what is stored for `blocks`.
    pub(super) fn decode(&self, blocks: &Blocks, mut stored: &[u8]) -> Result<Vec<u8>, String> {
        let start = blocks.plain.start / self.block_size * self.block_size;
        let end = self.plain_size.min(start + blocks.sizes.len() as u64 * self.block_size);
        let mut plain = vec![0; (end - start) as usize];
        let mut zstd = match self.codec {
            Codec::Zstd => Some(zstd::bulk::Decompressor::new().map_err(|error| error.to_string())?),
            Codec::Lz4 => None,
        };
        for (out, &size) in plain.chunks_mut(self.block_size as usize).zip(&blocks.sizes) {
            let mut block = stored.split_off(..size as usize).ok_or("a block is cut short")?;
            if self.checksums {
                let (data, sum) = block.split_last_chunk::<CHECKSUM>().ok_or("a block is cut short")?;
                if checksum(BLOCK_SEED, data) != u32::from_le_bytes(*sum) {
                    return Err("a block does not have its checksum".into());
                }
                block = data;
            }
            let length = match &mut zstd {
                Some(zstd) => zstd.decompress_to_buffer(block, out).ok(),
                None => lz4_flex::block::decompress_into(block, out).ok(),
            };
            if length != Some(out.len()) {
                return Err("a block cannot be decompressed".into());
            }
        }
        plain.truncate((blocks.plain.end - start) as usize);
        plain.drain(..(blocks.plain.start - start) as usize);
        Ok(plain)
    }
}

/// The blocks that hold a range of the file within.
pub(super) struct Blocks {
    /// Where they are in the blob.
    pub(super) stored: Range<u64>,
    sizes: Vec<u64>,
    plain: Range<u64>,
}

fn sizes(page: &[u8]) -> impl Iterator<Item = u64> {
    page.as_chunks().0.iter().map(|entry| u32::from_le_bytes(*entry).into())
}
