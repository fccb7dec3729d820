//! A writable layer over a shared stack.

use std::{
    fs::File,
    ops::Range,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::PathBuf,
    sync::Arc,
};

use hotbed_protocol::LayerId;
use parking_lot::{Mutex, RwLock};

use super::{
    BLOCK, LayerDir, Stack, Wait, check_range,
    extents::{Extents, part},
    index::{Index, Kind},
    journal::{Change, Journal},
    space,
    sparse::release_space,
};
use crate::{Context, Error, files};

/// One sandbox's disk. Opening it copies nothing, and what was written since the last seal goes when it drops. If its
/// process dies instead, the next one can [reopen](Self::reopen) it with every write that was acknowledged.
///
/// It has no flush: the writable layer means nothing without its VM, which a crash of the host ends as well.
#[derive(Debug)]
pub struct Disk {
    dir: Arc<LayerDir>,
    /// Names its journal.
    name: LayerId,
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
    journal: Journal,
    /// How many bytes of the host's disk its writable layers have taken, with those that are sealed by now.
    taken: u64,
    /// Whether it may write into the reserve, and how much it has.
    may_overdraw: bool,
    overdrawn: u64,
}

/// A layer that has no index file yet.
#[derive(Debug)]
struct Open {
    /// The id that it will be sealed under.
    id: LayerId,
    file: File,
    path: PathBuf,
    written: Extents<Kind>,
}

impl Open {
    fn new(dir: &LayerDir) -> Result<Self, Error> {
        Self::with_file(dir, LayerId::random(), Extents::default(), true)
    }

    fn with_file(dir: &LayerDir, id: LayerId, written: Extents<Kind>, is_new: bool) -> Result<Self, Error> {
        let path = dir.scratch_path(id.as_str());
        let file = File::options().read(true).write(true).create_new(is_new).mode(0o600).open(&path);
        Ok(Self { file: file.context("open", &path)?, id, path, written })
    }

    /// How many bytes of `range` take space in this layer.
    fn data_in(&self, range: Range<u64>) -> u64 {
        let data = self.written.pieces(range).filter(|(_, kind)| *kind == Some(Kind::Data));
        data.map(|(piece, _)| piece.end - piece.start).sum()
    }

    fn discard(&self) {
        let _ = files::remove(&self.path);
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        let _ = state.journal.remove();
        state.open_layers().for_each(Open::discard);
    }
}

impl Disk {
    /// A disk that starts as `below`, and keeps its writes in `dir`.
    pub fn open(dir: Arc<LayerDir>, below: Arc<Stack>) -> Result<Self, Error> {
        let (name, top) = (LayerId::random(), Open::new(&dir)?);
        let changes = [Change::Below(below.ids()), Change::Open(top.id.clone())];
        let journal = Journal::create(journal_path(&dir, &name), changes).inspect_err(|_| top.discard())?;
        Ok(Self::of(dir, name, below, Vec::new(), top, journal))
    }

    /// The disk of this [name](Self::name), as a process that has died left it. `stack` opens its sealed layers.
    pub(crate) fn reopen(
        dir: Arc<LayerDir>,
        name: LayerId,
        stack: impl FnOnce(Vec<LayerId>) -> Result<Arc<Stack>, Error>,
    ) -> Result<Self, Error> {
        let (journal, changes) = Journal::reopen(journal_path(&dir, &name))?;
        let out_of_order = || Error::damaged(journal.path(), "it has a change to a layer that is not open");
        let (mut below, mut open) = (Vec::new(), Vec::<(LayerId, Extents<Kind>)>::new());
        for change in changes {
            match change {
                Change::Below(layers) => below = layers,
                Change::Open(id) => open.push((id, Extents::default())),
                Change::Set(start, end, kind) => open.last_mut().ok_or_else(out_of_order)?.1.set(start..end, kind),
                Change::Sealed if open.is_empty() => return Err(out_of_order()),
                Change::Sealed => below.push(open.remove(0).0),
            }
        }
        let open = open.into_iter().map(|(id, written)| Open::with_file(&dir, id, written, false));
        let mut cut = open.collect::<Result<Vec<_>, _>>()?;
        let top = cut.pop().ok_or_else(out_of_order)?;
        Ok(Self::of(dir, name, stack(below)?, cut, top, journal))
    }

    fn of(dir: Arc<LayerDir>, name: LayerId, below: Arc<Stack>, cut: Vec<Open>, top: Open, journal: Journal) -> Self {
        let size = below.size();
        let taken = cut.iter().chain([&top]).map(|open| open.data_in(0..size)).sum();
        let cut = cut.into_iter().map(Arc::new).collect();
        let state = RwLock::new(State { below, cut, top, journal, taken, may_overdraw: false, overdrawn: 0 });
        Self { dir, name, size, state, restacking: Mutex::default() }
    }

    /// What [`Self::reopen`] takes.
    pub(crate) fn name(&self) -> &LayerId {
        &self.name
    }

    /// The scratch files that it needs.
    pub(crate) fn scratch_files(&self) -> Vec<PathBuf> {
        let state = self.state.read();
        state.open_layers().map(|open| open.path.clone()).chain([state.journal.path().to_owned()]).collect()
    }

    /// Says whether its guest is being paused, and so may write into the reserve.
    pub(crate) fn set_may_overdraw(&self, may_overdraw: bool) {
        self.state.write().may_overdraw = may_overdraw;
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
        self.state.write().write_blocks(of(&whole), whole.start, self.dir.reserved_bytes())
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
                    return state.write_blocks(&block, start, self.dir.reserved_bytes());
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
        let freed = state.top.data_in(whole.clone());
        state.set(whole.clone(), Kind::Zeros)?;
        state.taken -= freed;
        release_space(&state.top.file, whole);
        Ok(())
    }

    /// Ends the writable layer at this moment, and goes on in a new one. It takes the same time whatever was written.
    pub fn cut(&self) -> Result<(), Error> {
        let mut state = self.state.write();
        if state.top.written.iter().len() > 0 {
            let next = Open::new(&self.dir)?;
            state.journal.append(&Change::Open(next.id.clone())).inspect_err(|_| next.discard())?;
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
            // An attempt that failed or died halfway may have left the layer's files.
            self.dir.remove(&open.id)?;
            next.push(self.dir.add_as(open.id.clone(), &open.file, index)?);
            let mut state = self.state.write();
            state.journal.append(&Change::Sealed).inspect_err(|_| drop(self.dir.remove(&open.id)))?;
            state.below = Arc::new(next);
            state.cut.remove(0);
            drop(state);
            open.discard();
        }
    }

    /// The sealed layers, the lowest first.
    pub(crate) fn layers(&self) -> Vec<LayerId> {
        self.state.read().below.ids()
    }

    /// Replaces the sealed layers with others that read the same.
    pub fn rebase(&self, below: Arc<Stack>) -> Result<(), Error> {
        let (_restacking, mut state) = (self.restacking.lock(), self.state.write());
        state.journal.append(&Change::Below(below.ids()))?;
        let old = std::mem::replace(&mut state.below, below);
        // Closing its layers need not hold up a request.
        drop(state);
        drop(old);
        Ok(())
    }
}

fn journal_path(dir: &LayerDir, name: &LayerId) -> PathBuf {
    dir.scratch_path(&format!("{name}.journal"))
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
        let Some(Open { file, path, written, .. }) = self.open_layers().nth_back(skip) else {
            return below(buf, offset);
        };
        for (piece, kind) in written.pieces(offset..offset + buf.len() as u64) {
            let buf = part(buf, offset, &piece);
            match kind {
                Some(Kind::Data) => file.read_exact_at(buf, piece.start).context("read", path)?,
                Some(Kind::Zeros) => buf.fill(0),
                None => self.read_at(skip + 1, buf, piece.start, below)?,
            }
        }
        Ok(())
    }

    /// The lowest first.
    fn open_layers(&self) -> impl DoubleEndedIterator<Item = &Open> {
        self.cut.iter().map(Arc::as_ref).chain([&self.top])
    }

    fn write_blocks(&mut self, bytes: &[u8], offset: u64, reserve: u64) -> Result<(), Error> {
        let range = offset..offset + bytes.len() as u64;
        let growth = bytes.len() as u64 - self.top.data_in(range.clone());
        if growth > 0 {
            self.make_room(growth, reserve)?;
        }
        self.top.file.write_all_at(bytes, offset).context("write", &self.top.path)?;
        if growth > 0 {
            self.set(range, Kind::Data)?;
            self.taken += growth;
        }
        Ok(())
    }

    fn make_room(&mut self, growth: u64, reserve: u64) -> Result<(), Error> {
        if self.taken < space::LEAST_WATCHED
            || space::free_bytes(&self.top.file).is_none_or(|free| space::may_grow(self.taken, free, reserve))
        {
            return Ok(());
        }
        if self.may_overdraw && self.overdrawn < space::OVERDRAFT {
            self.overdrawn += growth;
            return Ok(());
        }
        Err(rustix::io::Errno::NOSPC).context("take the space that is kept for pauses, to write", &self.top.path)
    }

    fn set(&mut self, range: Range<u64>, kind: Kind) -> Result<(), Error> {
        if range.is_empty() {
            return Ok(());
        }
        self.journal.append(&Change::Set(range.start, range.end, kind))?;
        self.top.written.set(range, kind);
        if self.journal.is_long() {
            let mut changes = vec![Change::Below(self.below.ids())];
            for open in self.open_layers() {
                changes.push(Change::Open(open.id.clone()));
                changes.extend(open.written.iter().map(|(range, kind)| Change::Set(range.start, range.end, kind)));
            }
            self.journal.rewrite(changes);
        }
        Ok(())
    }
}

/// Cuts a range into its whole blocks, and the parts of a block before and after them. Any may be empty.
fn split(range: Range<u64>) -> [Range<u64>; 3] {
    let first = range.start.next_multiple_of(BLOCK).min(range.end);
    let last = (range.end - range.end % BLOCK).max(first);
    [range.start..first, first..last, last..range.end]
}
