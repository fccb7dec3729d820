//! The folder that holds a node's layers.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt, symlink},
    },
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use hotbed_protocol::LayerId;
use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, linkat};
use tempfile::NamedTempFile;

use super::{
    BLOCK, Stack,
    index::{Index, Kind},
    sealed::Layer,
    sparse,
};
use crate::{Context, Error, files};

const DATA: &str = "data";
const INDEX: &str = "index";

/// What a layer's index says of it.
#[derive(Debug, Clone, Copy)]
pub struct Summary {
    /// How many bytes of data it holds.
    pub data_len: u64,
    /// Whether its chunks have hashes.
    pub committed: bool,
}

/// A folder of layers. Stacks that it opens share their layers' files and indexes.
#[derive(Debug)]
pub struct LayerDir {
    path: PathBuf,
    /// Begins the names of the files that are not layers yet.
    scratch_prefix: &'static str,
    committed: Mutex<HashMap<LayerId, Weak<Layer>>>,
}

impl LayerDir {
    /// The layers in the folder at `path`, which must exist.
    pub fn new(path: PathBuf) -> Self {
        Self { path, scratch_prefix: ".tmp", committed: Mutex::default() }
    }

    /// The same for the store, whose scratch files are disks that must outlive the others' restarts.
    pub(crate) fn for_store(path: PathBuf) -> Self {
        Self { scratch_prefix: "open-", ..Self::new(path) }
    }

    /// Opens `layers`, the lowest first, as a disk or memory of `size` bytes.
    pub fn stack(&self, layers: &[LayerId], size: u64) -> Result<Stack, Error> {
        self.stack_on(Stack::zeros(size), layers)
    }

    /// Opens `layers` on top of `stack`.
    pub(crate) fn stack_on(&self, mut stack: Stack, layers: &[LayerId]) -> Result<Stack, Error> {
        for id in layers {
            stack.push(self.layer(id)?);
        }
        Ok(stack)
    }

    /// An empty file beside the layers, which can become one without a copy.
    pub fn scratch_file(&self) -> Result<NamedTempFile, Error> {
        NamedTempFile::with_prefix_in(self.scratch_prefix, &self.path).context("create a file in", &self.path)
    }

    /// Whether a sparse file on this filesystem can be imported as a layer above others.
    pub fn has_exact_holes(&self) -> Result<bool, Error> {
        sparse::has_exact_holes(self.scratch_file()?.as_file()).context("write in", &self.path)
    }

    /// Seals a sparse file as a layer of its own length, with the file's holes as its holes. A file on this filesystem
    /// becomes the layer, and must not change again. Any other is copied.
    pub fn import(&self, source: &File) -> Result<LayerId, Error> {
        let metadata = source.metadata().context("import into", &self.path)?;
        let size = metadata.len();
        if !size.is_multiple_of(BLOCK) {
            return Err(Error::damaged(&self.path, format!("a new layer's length is not a multiple of {BLOCK}")));
        }
        let layer = if metadata.nlink() > 0 && fs::metadata(&self.path).is_ok_and(|dir| dir.dev() == metadata.dev()) {
            let extents = sparse::scan(source, |_, _| Ok(())).context("import into", &self.path)?;
            for (range, _) in extents.iter().filter(|(_, kind)| *kind == Kind::Zeros) {
                sparse::release_space(source, range);
            }
            self.add(source, Index { size, extents, chunks: None })?
        } else {
            let copy = self.scratch_file()?;
            let extents = sparse::scan(source, |bytes, at| copy.as_file().write_all_at(bytes, at));
            self.add(copy.as_file(), Index { size, extents: extents.context("write", &copy)?, chunks: None })?
        };
        Ok(layer.id.clone())
    }

    /// Seals a layer that reads an overlaybd image from its registry. It can only be the lowest of a stack.
    pub fn add_overlaybd(&self, _descriptor: &crate::overlaybd::Descriptor) -> Result<LayerId, Error> {
        Err(Error::Store("SEAM".into()))
    }

    /// Seals a new layer that has the effect of all of `layers`, the lowest first.
    pub fn merge(&self, layers: &[LayerId]) -> Result<LayerId, Error> {
        let size = layers.iter().try_fold(0, |size, id| Ok::<_, Error>(self.layer(id)?.index.size.max(size)))?;
        let (stack, file) = (self.stack(layers, size)?, self.scratch_file()?);
        stack.flatten(file.path())?;
        Ok(self.add(file.as_file(), Index { size, extents: stack.extents(), chunks: None })?.id.clone())
    }

    /// Waits until a sealed layer is on disk.
    pub fn sync(&self, id: &LayerId) -> Result<(), Error> {
        [self.file(id, DATA), self.file(id, INDEX), self.path.clone()].iter().try_for_each(|path| files::sync(path))
    }

    /// Hashes a sealed layer's chunks and makes it durable. Whoever opens it afterwards checks what they read.
    pub fn commit(&self, id: &LayerId) -> Result<(), Error> {
        let layer = self.layer(id)?;
        if layer.index.chunks.is_none() {
            let index = layer.hashed_index()?;
            files::sync(&self.file(id, DATA))?;
            files::write_durably(&self.path, &format!("{id}.{INDEX}"), &index.encode())?;
        }
        Ok(())
    }

    /// Reads a layer's index.
    pub fn summary(&self, id: &LayerId) -> Result<Summary, Error> {
        self.layer(id).map(|layer| Summary { data_len: layer.data_len, committed: layer.index.chunks.is_some() })
    }

    /// Checks a layer's files as they are now: its index, and once it is committed, all of its data.
    pub fn verify(&self, id: &LayerId) -> Result<(), Error> {
        self.read(id)?.verify()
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

    /// The id of every layer that has a file here.
    pub fn ids(&self) -> Result<BTreeSet<LayerId>, Error> {
        let id = |path: &PathBuf| path.extension().and(path.file_stem())?.to_str()?.parse().ok();
        Ok(files::entries(&self.path)?.iter().filter_map(id).collect())
    }

    /// Removes a layer. Those who have it open can go on reading.
    pub fn remove(&self, id: &LayerId) -> Result<(), Error> {
        [INDEX, DATA].into_iter().try_for_each(|extension| files::remove(&self.file(id, extension)))
    }

    /// Removes the scratch files that a dead process of the caller's kind left.
    pub fn remove_scratch_files(&self) -> Result<(), Error> {
        let is_scratch =
            |path: &Path| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(self.scratch_prefix));
        files::entries(&self.path)?.iter().filter(|path| is_scratch(path)).try_for_each(|path| files::remove(path))
    }

    /// Gives `data` a second name, as the data of a new layer.
    pub(super) fn add(&self, data: &File, index: Index) -> Result<Arc<Layer>, Error> {
        let id = LayerId::random();
        let (data_path, index_path) = (self.file(&id, DATA), self.file(&id, INDEX));
        let name = || {
            fs::write(&index_path, index.encode())?;
            linkat(CWD, format!("/proc/self/fd/{}", data.as_raw_fd()), CWD, &data_path, AtFlags::SYMLINK_FOLLOW)?;
            File::open(&data_path)
        };
        let file = name().context("write", &index_path).inspect_err(|_| drop(self.remove(&id)))?;
        Ok(Arc::new(Layer::new(id, index, file, data_path)))
    }

    /// Only a committed layer is shared. Any other may have been committed since it was opened.
    fn layer(&self, id: &LayerId) -> Result<Arc<Layer>, Error> {
        if let Some(layer) = self.committed.lock().get(id).and_then(Weak::upgrade) {
            return Ok(layer);
        }
        let layer = Arc::new(self.read(id)?);
        if layer.index.chunks.is_some() {
            let mut committed = self.committed.lock();
            committed.retain(|_, layer| layer.strong_count() > 0);
            committed.insert(id.clone(), Arc::downgrade(&layer));
        }
        Ok(layer)
    }

    fn read(&self, id: &LayerId) -> Result<Layer, Error> {
        let (data_path, index_path) = (self.file(id, DATA), self.file(id, INDEX));
        let index = Index::decode(&fs::read(&index_path).context("read", &index_path)?, &index_path)?;
        let file = File::open(&data_path).context("open", &data_path)?;
        Ok(Layer::new(id.clone(), index, file, data_path))
    }

    fn file(&self, id: &LayerId, extension: &str) -> PathBuf {
        self.path.join(format!("{id}.{extension}"))
    }
}
