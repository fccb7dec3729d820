//! The folder that holds a node's layers.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, symlink},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use hotbed_protocol::LayerId;
use parking_lot::Mutex;
use rustix::fs::{SeekFrom, seek};
use tempfile::NamedTempFile;

use super::{
    BLOCK, Stack,
    extents::Extents,
    index::{Index, Kind},
    release_space,
    sealed::Layer,
};
use crate::{Context, Error, files};

const DATA: &str = "data";
const INDEX: &str = "index";
const SCRATCH_PREFIX: &str = "open-";

/// A folder of layers. Stacks that it opens share their layers' files and indexes.
#[derive(Debug)]
pub struct LayerDir {
    path: PathBuf,
    open: Mutex<HashMap<LayerId, Weak<Layer>>>,
}

impl LayerDir {
    /// The layers in the folder at `path`, which must exist.
    pub fn new(path: PathBuf) -> Self {
        Self { path, open: Mutex::default() }
    }

    /// Opens `layers`, the lowest first, as a disk or memory of `size` bytes.
    pub fn stack(&self, layers: &[LayerId], size: u64) -> Result<Stack, Error> {
        let mut stack = Stack::zeros(size);
        for id in layers {
            stack.push(self.layer(id)?);
        }
        Ok(stack)
    }

    /// An empty file beside the layers, which can become one without a copy.
    pub fn scratch_file(&self) -> Result<NamedTempFile, Error> {
        NamedTempFile::with_prefix_in(SCRATCH_PREFIX, &self.path).context("create a file in", &self.path)
    }

    /// Seals a sparse file as a layer of its own length. The file's holes become the layer's.
    pub fn import(&self, source: NamedTempFile) -> Result<LayerId, Error> {
        // By its name, since whoever filled it may have put another file in its place.
        let file = File::options().read(true).write(true).open(&source).context("open", &source)?;
        let size = file.metadata().context("read", &source)?.len();
        if !size.is_multiple_of(BLOCK) {
            return Err(Error::damaged(source.path(), format!("its length is not a multiple of {BLOCK}")));
        }
        let extents = scan(&file, size).context("read", &source)?;
        for (range, _) in extents.iter().filter(|(_, kind)| *kind == Kind::Zeros) {
            release_space(&file, range);
        }
        Ok(self.add(source.path(), Index { size, extents, chunks: None })?.0)
    }

    /// Hashes a sealed layer's chunks and makes it durable. Whoever opens it afterwards checks what they read.
    pub fn commit(&self, id: &LayerId) -> Result<(), Error> {
        let layer = self.layer(id)?;
        if layer.index.chunks.is_none() {
            let index = layer.hashed_index()?;
            files::sync(&self.file(id, DATA))?;
            files::write_durably(&self.path, &format!("{id}.{INDEX}"), &index.encode())?;
            self.open.lock().remove(id);
        }
        Ok(())
    }

    /// Makes a layer of `other` one of this folder too: by hard links, or across filesystems by symbolic ones.
    pub fn link_from(&self, other: &Self, id: &LayerId) -> Result<(), Error> {
        for extension in [DATA, INDEX] {
            let (from, to) = (other.file(id, extension), self.file(id, extension));
            if !to.exists() {
                files::remove(&to)?;
                fs::hard_link(&from, &to).or_else(|_| symlink(&from, &to)).context("link", &to)?;
            }
        }
        files::sync(&self.path)
    }

    /// Removes every file that is not part of one of these layers. Nothing may be using the folder.
    pub fn retain(&self, keep: &HashSet<LayerId>) -> Result<(), Error> {
        for path in files::entries(&self.path)? {
            let id = path.file_stem().and_then(|stem| stem.to_str()?.parse().ok());
            if !id.is_some_and(|id| keep.contains(&id)) {
                files::remove(&path)?;
            }
        }
        Ok(())
    }

    /// Removes the writable layers that a dead process left.
    pub(crate) fn remove_scratch_files(&self) -> Result<(), Error> {
        let is_scratch =
            |path: &PathBuf| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(SCRATCH_PREFIX));
        files::entries(&self.path)?.into_iter().filter(is_scratch).try_for_each(|path| files::remove(&path))
    }

    /// Gives the file at `data` a second name, as the data of a new layer.
    pub(super) fn add(&self, data: &Path, index: Index) -> Result<(LayerId, Arc<Layer>), Error> {
        let id = LayerId::random();
        let (data_path, index_path) = (self.file(&id, DATA), self.file(&id, INDEX));
        let file = File::open(data).context("open", data)?;
        let named = fs::write(&index_path, index.encode()).and_then(|()| fs::hard_link(data, &data_path));
        named.context("write", &index_path).inspect_err(|_| drop(fs::remove_file(&index_path)))?;
        let layer = self.share(&id, Layer::new(index, file, data_path));
        Ok((id, layer))
    }

    fn layer(&self, id: &LayerId) -> Result<Arc<Layer>, Error> {
        if let Some(layer) = self.open.lock().get(id).and_then(Weak::upgrade) {
            return Ok(layer);
        }
        let (data_path, index_path) = (self.file(id, DATA), self.file(id, INDEX));
        let index = Index::decode(&fs::read(&index_path).context("read", &index_path)?, &index_path)?;
        let file = File::open(&data_path).context("open", &data_path)?;
        Ok(self.share(id, Layer::new(index, file, data_path)))
    }

    fn share(&self, id: &LayerId, layer: Layer) -> Arc<Layer> {
        let (layer, mut open) = (Arc::new(layer), self.open.lock());
        open.retain(|_, layer| layer.strong_count() > 0);
        open.insert(id.clone(), Arc::downgrade(&layer));
        layer
    }

    fn file(&self, id: &LayerId, extension: &str) -> PathBuf {
        self.path.join(format!("{id}.{extension}"))
    }
}

/// Sorts the blocks of a sparse file that are not holes into data and zeros.
fn scan(file: &File, size: u64) -> io::Result<Extents<Kind>> {
    const ZEROS: [u8; BLOCK as usize] = [0; BLOCK as usize];
    let (mut extents, mut buf, mut at) = (Extents::default(), vec![0; 1 << 20], 0);
    while at < size {
        at = match seek(file, SeekFrom::Data(at)) {
            Err(rustix::io::Errno::NXIO) => break,
            start => start? / BLOCK * BLOCK,
        };
        let end = seek(file, SeekFrom::Hole(at))?.max(at + 1).next_multiple_of(BLOCK);
        while at < end {
            let len = buf.len().min((end - at) as usize);
            file.read_exact_at(&mut buf[..len], at)?;
            for block in buf[..len].chunks(BLOCK as usize) {
                // A hole means "as below", so a block of zeros has to be recorded as one.
                extents.set(at..at + BLOCK, if block == ZEROS { Kind::Zeros } else { Kind::Data });
                at += BLOCK;
            }
        }
    }
    Ok(extents)
}
