//! Reading one sealed layer, and checking it against its hashes.

use std::{
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
};

use hotbed_protocol::LayerId;

use super::index::{Chunks, Index, Kind};
use crate::{Context, Error};

/// Small enough that the first read of one block costs little, and large enough to compress and fetch well.
const CHUNK: u64 = 128 << 10;

/// A data extent, and how much data lies before it.
#[derive(Debug)]
struct Run {
    bytes: Range<u64>,
    packed: u64,
}

#[derive(Debug)]
pub(super) struct Layer {
    pub(super) id: LayerId,
    pub(super) index: Index,
    file: File,
    path: PathBuf,
    runs: Vec<Run>,
    pub(super) data_len: u64,
    /// For each chunk, whether it has matched its hash since the layer was opened.
    checked: Vec<AtomicBool>,
}

impl Layer {
    pub(super) fn new(id: LayerId, index: Index, file: File, path: PathBuf) -> Self {
        let (mut runs, mut data_len) = (Vec::new(), 0);
        for (bytes, _) in index.extents.iter().filter(|(_, kind)| *kind == Kind::Data) {
            let packed = data_len;
            data_len += bytes.end - bytes.start;
            runs.push(Run { bytes, packed });
        }
        let checked = index.chunks.iter().flat_map(|chunks| &chunks.hashes).map(|_| AtomicBool::new(false)).collect();
        Self { id, index, file, path, runs, data_len, checked }
    }

    /// Reads bytes that lie within one of this layer's data extents.
    pub(super) fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        if let Some(chunks) = &self.index.chunks {
            let run = &self.runs[self.runs.partition_point(|run| run.bytes.end <= offset)];
            let packed = run.packed + offset - run.bytes.start;
            for chunk in packed / chunks.size..(packed + buf.len() as u64).div_ceil(chunks.size) {
                self.check(chunks, chunk as usize)?;
            }
        }
        self.file.read_exact_at(buf, offset).context("read", &self.path)
    }

    /// The index, with a hash for each chunk of the data as it is now.
    pub(super) fn hashed_index(&self) -> Result<Index, Error> {
        let hashes = (0..self.data_len.div_ceil(CHUNK)).map(|chunk| self.hash(chunk * CHUNK, CHUNK));
        let chunks = Chunks { size: CHUNK, hashes: hashes.collect::<Result<_, _>>()? };
        Ok(Index { chunks: Some(chunks), ..self.index.clone() })
    }

    /// Checks every chunk of a committed layer.
    pub(super) fn verify(&self) -> Result<(), Error> {
        let Some(chunks) = &self.index.chunks else { return Ok(()) };
        (0..chunks.hashes.len()).try_for_each(|chunk| self.check(chunks, chunk))
    }

    fn check(&self, chunks: &Chunks, chunk: usize) -> Result<(), Error> {
        if !self.checked[chunk].load(Ordering::Relaxed) {
            if self.hash(chunk as u64 * chunks.size, chunks.size)? != chunks.hashes[chunk] {
                return Err(Error::damaged(&self.path, format!("chunk {chunk} does not match its hash")));
            }
            self.checked[chunk].store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Hashes up to `len` bytes of the data, skipping the first `packed`.
    fn hash(&self, packed: u64, len: u64) -> Result<[u8; 32], Error> {
        let mut bytes = vec![0; len.min(self.data_len - packed) as usize];
        let mut filled = 0;
        for run in &self.runs[self.runs.partition_point(|run| run.packed <= packed) - 1..] {
            let start = run.bytes.start + (packed + filled as u64 - run.packed);
            let end = bytes.len().min(filled + (run.bytes.end - start) as usize);
            self.file.read_exact_at(&mut bytes[filled..end], start).context("read", &self.path)?;
            filled = end;
            if filled == bytes.len() {
                break;
            }
        }
        Ok(blake3::hash(&bytes).into())
    }
}
