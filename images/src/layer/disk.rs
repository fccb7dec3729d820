//! A writable layer over a shared stack.

use std::{ops::Range, os::unix::fs::FileExt, sync::Arc};

use hotbed_protocol::LayerId;
use parking_lot::RwLock;
use tempfile::NamedTempFile;

use super::{
    BLOCK, LayerDir, Stack, check_range,
    extents::{Extents, part},
    index::{Index, Kind},
    release_space,
};
use crate::{Context, Error};

/// One sandbox's disk. Opening it copies nothing, and what was written since the last seal goes when it drops.
///
/// It has no flush: the writable layer means nothing without its VM, which a crash of the host ends as well.
#[derive(Debug)]
pub struct Disk {
    dir: Arc<LayerDir>,
    size: u64,
    state: RwLock<State>,
}

#[derive(Debug)]
struct State {
    below: Arc<Stack>,
    file: NamedTempFile,
    written: Extents<Kind>,
}

impl Disk {
    /// A disk that starts as `below`, and keeps its writes in `dir`.
    pub fn open(dir: Arc<LayerDir>, below: Arc<Stack>) -> Result<Self, Error> {
        let (size, file) = (below.size(), dir.scratch_file()?);
        Ok(Self { dir, size, state: RwLock::new(State { below, file, written: Extents::default() }) })
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Fills `buf` from `offset`.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        check_range(offset, buf.len() as u64, self.size)?;
        self.state.read().read_at(buf, offset)
    }

    /// Writes all of `bytes` at `offset`.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<(), Error> {
        check_range(offset, bytes.len() as u64, self.size)?;
        let [head, whole, tail] = split(offset..offset + bytes.len() as u64);
        let of = |range: &Range<u64>| &bytes[(range.start - offset) as usize..(range.end - offset) as usize];
        let mut state = self.state.write();
        state.patch_block(of(&head), head.start)?;
        state.write_blocks(of(&whole), whole.start)?;
        state.patch_block(of(&tail), tail.start)
    }

    /// Makes a range read as zeros, and frees its space. A discard is the same thing.
    pub fn zero(&self, offset: u64, len: u64) -> Result<(), Error> {
        check_range(offset, len, self.size)?;
        let [head, whole, tail] = split(offset..offset + len);
        let mut state = self.state.write();
        for edge in [head, tail] {
            state.patch_block(&[0; BLOCK as usize][..(edge.end - edge.start) as usize], edge.start)?;
        }
        release_space(state.file.as_file(), whole.clone());
        state.written.set(whole, Kind::Zeros);
        Ok(())
    }

    /// Turns what was written so far into a layer, without copying it, and goes on in a new writable layer. After a
    /// failure the disk is as it was.
    pub fn seal(&self) -> Result<LayerId, Error> {
        let next = self.dir.scratch_file()?;
        let mut state = self.state.write();
        let index = Index { size: self.size, extents: state.written.clone(), chunks: None };
        let (id, layer) = self.dir.add(state.file.path(), index)?;
        Arc::make_mut(&mut state.below).push(layer);
        (state.file, state.written) = (next, Extents::default());
        Ok(id)
    }
}

impl State {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        for (piece, kind) in self.written.pieces(offset..offset + buf.len() as u64) {
            let buf = part(buf, offset, &piece);
            match kind {
                Some(Kind::Data) => self.file.as_file().read_exact_at(buf, piece.start).context("read", &self.file)?,
                Some(Kind::Zeros) => buf.fill(0),
                None => self.below.read_at(buf, piece.start)?,
            }
        }
        Ok(())
    }

    fn write_blocks(&mut self, bytes: &[u8], offset: u64) -> Result<(), Error> {
        self.file.as_file().write_all_at(bytes, offset).context("write", &self.file)?;
        self.written.set(offset..offset + bytes.len() as u64, Kind::Data);
        Ok(())
    }

    /// Writes bytes that lie within one block.
    fn patch_block(&mut self, bytes: &[u8], offset: u64) -> Result<(), Error> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (start, mut block) = (offset - offset % BLOCK, [0; BLOCK as usize]);
        self.read_at(&mut block, start)?;
        block[(offset - start) as usize..][..bytes.len()].copy_from_slice(bytes);
        self.write_blocks(&block, start)
    }
}

/// Cuts a range into its whole blocks, and the parts of a block before and after them. Any may be empty.
fn split(range: Range<u64>) -> [Range<u64>; 3] {
    let first = range.start.next_multiple_of(BLOCK).min(range.end);
    let last = (range.end - range.end % BLOCK).max(first);
    [range.start..first, first..last, last..range.end]
}
