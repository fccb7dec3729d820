//! A writable layer over a shared stack.

use std::{ops::Range, os::unix::fs::FileExt, sync::Arc};

use hotbed_protocol::LayerId;
use parking_lot::{Mutex, RwLock};
use tempfile::NamedTempFile;

use super::{
    BLOCK, LayerDir, Stack, Wait, check_range,
    extents::{Extents, part},
    index::{Index, Kind},
    sparse::release_space,
};
use crate::{Context, Error};

/// A disk grows only while the host has a quarter of what the disk has taken still free, or this much. So the guest that
/// fills the host is the first whose writes fail, and it leaves room for the others and for the node.
const MOST_SPARED: u64 = 1 << 30;
/// A disk that has taken less than this is not worth asking about.
const LEAST_WATCHED: u64 = 16 << 20;

/// One sandbox's disk. Opening it copies nothing, and what was written since the last seal goes when it drops.
///
/// It has no flush: the writable layer means nothing without its VM, which a crash of the host ends as well.
#[derive(Debug)]
pub struct Disk {
    dir: Arc<LayerDir>,
    size: u64,
    state: RwLock<State>,
    /// Held while `below` is replaced, which takes too long to do under the lock that requests need.
    restacking: Mutex<()>,
}

#[derive(Debug)]
struct State {
    below: Arc<Stack>,
    /// Writable layers that were cut off and are not sealed yet, the lowest first.
    cut: Vec<Arc<Open>>,
    top: Open,
    /// How many bytes of the host's disk its writable layers have taken, with those that are sealed by now.
    taken: u64,
}

/// A layer that has no id and no index file.
#[derive(Debug)]
struct Open {
    file: NamedTempFile,
    written: Extents<Kind>,
}

impl Open {
    fn new(dir: &LayerDir) -> Result<Self, Error> {
        Ok(Self { file: dir.scratch_file()?, written: Extents::default() })
    }

    /// How many bytes of `range` take space in this layer.
    fn data_in(&self, range: Range<u64>) -> u64 {
        let data = self.written.pieces(range).filter(|(_, kind)| *kind == Some(Kind::Data));
        data.map(|(piece, _)| piece.end - piece.start).sum()
    }
}

impl Disk {
    /// A disk that starts as `below`, and keeps its writes in `dir`.
    pub fn open(dir: Arc<LayerDir>, below: Arc<Stack>) -> Result<Self, Error> {
        let (size, top) = (below.size(), Open::new(&dir)?);
        let state = RwLock::new(State { below, cut: Vec::new(), top, taken: 0 });
        Ok(Self { dir, size, state, restacking: Mutex::default() })
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Fills `buf` from `offset`.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        self.read(buf, offset, Wait::Yes)
    }

    /// Writes all of `bytes` at `offset`.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<(), Error> {
        self.write(bytes, offset, Wait::Yes)
    }

    /// Makes a range read as zeros, and frees its space. A discard is the same thing.
    pub fn zero(&self, offset: u64, len: u64) -> Result<(), Error> {
        self.clear(offset, len, Wait::Yes)
    }

    /// Nothing is fetched under the lock, which writes and captures need.
    pub(crate) fn read(&self, buf: &mut [u8], offset: u64, wait: Wait) -> Result<(), Error> {
        check_range(offset, buf.len() as u64, self.size)?;
        let (state, mut missed) = (self.state.read(), Vec::new());
        state.read_at(0, buf, offset, &mut |buf, at| match state.below.read(buf, at, Wait::No) {
            Err(Error::Miss) if wait == Wait::Yes => {
                missed.push(at..at + buf.len() as u64);
                Ok(())
            }
            outcome => outcome,
        })?;
        if missed.is_empty() {
            return Ok(());
        }
        let below = state.below.clone();
        drop(state);
        missed.iter().try_for_each(|piece| below.read_at(part(buf, offset, piece), piece.start))
    }

    /// After a miss it may be partly done, and can be repeated.
    pub(crate) fn write(&self, bytes: &[u8], offset: u64, wait: Wait) -> Result<(), Error> {
        check_range(offset, bytes.len() as u64, self.size)?;
        let [head, whole, tail] = split(offset..offset + bytes.len() as u64);
        let of = |range: &Range<u64>| &bytes[(range.start - offset) as usize..(range.end - offset) as usize];
        self.patch_block(of(&head), head.start, wait)?;
        self.patch_block(of(&tail), tail.start, wait)?;
        self.state.write().write_blocks(of(&whole), whole.start)
    }

    /// Writes bytes that lie within one block.
    fn patch_block(&self, bytes: &[u8], offset: u64, wait: Wait) -> Result<(), Error> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (start, mut block) = (offset - offset % BLOCK, [0; BLOCK as usize]);
        let mut fetched_from = None;
        loop {
            let mut state = self.state.write();
            let is_fetched = fetched_from.as_ref().is_some_and(|below| Arc::ptr_eq(below, &state.below));
            let mut below = |buf: &mut [u8], at| if is_fetched { Ok(()) } else { state.below.read(buf, at, Wait::No) };
            match state.read_at(0, &mut block, start, &mut below) {
                Err(Error::Miss) if wait == Wait::Yes => {
                    let below = fetched_from.insert(state.below.clone());
                    drop(state);
                    below.read_at(&mut block, start)?;
                }
                read => {
                    read?;
                    block[(offset - start) as usize..][..bytes.len()].copy_from_slice(bytes);
                    return state.write_blocks(&block, start);
                }
            }
        }
    }

    pub(crate) fn clear(&self, offset: u64, len: u64, wait: Wait) -> Result<(), Error> {
        check_range(offset, len, self.size)?;
        let [head, whole, tail] = split(offset..offset + len);
        for edge in [head, tail] {
            self.patch_block(&[0; BLOCK as usize][..(edge.end - edge.start) as usize], edge.start, wait)?;
        }
        let mut state = self.state.write();
        state.taken -= state.top.data_in(whole.clone());
        release_space(state.top.file.as_file(), whole.clone());
        state.top.written.set(whole, Kind::Zeros);
        Ok(())
    }

    /// Ends the writable layer at this moment, and goes on in a new one. It takes the same time whatever was written.
    pub fn cut(&self) -> Result<(), Error> {
        let next = Open::new(&self.dir)?;
        let mut state = self.state.write();
        if state.top.written.iter().len() > 0 {
            let top = std::mem::replace(&mut state.top, next);
            state.cut.push(Arc::new(top));
        }
        Ok(())
    }

    /// Turns what was cut off into layers, without copying it. Returns the layers that hold the disk as it was at the
    /// last cut, the lowest first. After a failure the disk reads as before, and a later seal takes up the rest.
    pub fn seal(&self) -> Result<Vec<LayerId>, Error> {
        let _restacking = self.restacking.lock();
        loop {
            let (below, lowest) = {
                let state = self.state.read();
                (state.below.clone(), state.cut.first().cloned())
            };
            let Some(open) = lowest else { return Ok(below.ids()) };
            let index = Index::new(self.size, open.written.clone());
            let mut next = Stack::clone(&below);
            next.push(self.dir.add(open.file.as_file(), index)?);
            let mut state = self.state.write();
            state.below = Arc::new(next);
            state.cut.remove(0);
        }
    }

    /// Replaces the sealed layers with others that read the same.
    pub fn rebase(&self, below: Arc<Stack>) {
        let _restacking = self.restacking.lock();
        let _old = std::mem::replace(&mut self.state.write().below, below);
    }
}

impl State {
    /// Reads the disk without its topmost `skip` open layers. What none of the others has is left to `below`.
    fn read_at(
        &self,
        skip: usize,
        buf: &mut [u8],
        offset: u64,
        below: &mut impl FnMut(&mut [u8], u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut open = std::iter::once(&self.top).chain(self.cut.iter().rev().map(Arc::as_ref));
        let Some(Open { file, written }) = open.nth(skip) else { return below(buf, offset) };
        for (piece, kind) in written.pieces(offset..offset + buf.len() as u64) {
            let buf = part(buf, offset, &piece);
            match kind {
                Some(Kind::Data) => file.as_file().read_exact_at(buf, piece.start).context("read", file)?,
                Some(Kind::Zeros) => buf.fill(0),
                None => self.read_at(skip + 1, buf, piece.start, below)?,
            }
        }
        Ok(())
    }

    fn write_blocks(&mut self, bytes: &[u8], offset: u64) -> Result<(), Error> {
        let growth = bytes.len() as u64 - self.top.data_in(offset..offset + bytes.len() as u64);
        let Open { file, written } = &mut self.top;
        if growth > 0 && self.taken >= LEAST_WATCHED {
            let host = rustix::fs::fstatvfs(file.as_file()).context("write", &*file)?;
            // A filesystem with no size, such as a tmpfs without a limit, reports no blocks.
            if host.f_blocks > 0 && host.f_bavail * host.f_frsize < (self.taken / 4).min(MOST_SPARED) {
                return Err(rustix::io::Errno::NOSPC).context("spare more space for", &*file);
            }
        }
        file.as_file().write_all_at(bytes, offset).context("write", file)?;
        written.set(offset..offset + bytes.len() as u64, Kind::Data);
        self.taken += growth;
        Ok(())
    }
}

/// Cuts a range into its whole blocks, and the parts of a block before and after them. Any may be empty.
fn split(range: Range<u64>) -> [Range<u64>; 3] {
    let first = range.start.next_multiple_of(BLOCK).min(range.end);
    let last = (range.end - range.end % BLOCK).max(first);
    [range.start..first, first..last, last..range.end]
}
