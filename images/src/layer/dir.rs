//! The folder that holds a node's layers.

use std::{
    collections::{BTreeSet, HashMap},
    ffi::OsStr,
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
    BLOCK, Cache, Stack,
    fetch::Source,
    index::{Index, Kind},
    packs::Packs,
    sealed::Layer,
    sparse,
};
use crate::{Context, Error, files};

pub(super) const DATA: &str = "data";
pub(super) const INDEX: &str = "index";
/// A copy of the layer's index in the repository.
pub(super) const PACKS: &str = "packs";
/// An empty file, which keeps the cache away from the layer.
pub(super) const PINNED: &str = "pinned";
/// An empty file, which says that the repository has a copy of the layer's overlaybd image.
pub(super) const COPIED: &str = "copied";

/// What a layer's files say of it.
#[derive(Debug, Clone, Copy)]
pub struct Summary {
    /// How many bytes of data it holds.
    pub data_len: u64,
    /// Whether it is on disk, with a hash for each chunk.
    pub hashed: bool,
    /// How many bytes that data takes in the repository, once it is there.
    pub packed_len: Option<u64>,
}

/// A folder of layers. Stacks that it opens share their layers' files and indexes.
#[derive(Debug)]
pub struct LayerDir {
    pub(super) path: PathBuf,
    /// Begins the names of the files that are not layers yet.
    scratch_prefix: &'static str,
    pub(super) source: Arc<Source>,
    /// A layer is open only once, so that the cache can keep all of its readers out while it evicts.
    open: Mutex<HashMap<LayerId, Weak<Layer>>>,
}

impl LayerDir {
    /// The layers in the folder at `path`, which must exist.
    pub fn new(path: PathBuf) -> Self {
        Self { path, scratch_prefix: ".tmp", source: Arc::default(), open: Mutex::default() }
    }

    /// The same for the store, whose scratch files are disks that must outlive the others' restarts.
    pub(crate) fn for_store(path: PathBuf) -> Self {
        Self { scratch_prefix: "open-", ..Self::new(path) }
    }

    /// The same, with the cache. Only one process may have that.
    pub(crate) fn with_cache(path: PathBuf, pieces: PathBuf) -> Result<(Arc<Self>, Arc<Cache>), Error> {
        let cache = Cache::open(pieces)?;
        let source = Arc::new(Source { cache: Some(cache.clone()), repository: Default::default() });
        let dir = Arc::new(Self { source, ..Self::for_store(path) });
        cache.serve(&dir);
        Ok((dir, cache))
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
            self.add(source, Index::new(size, extents))?
        } else {
            let copy = self.scratch_file()?;
            let extents = sparse::scan(source, |bytes, at| copy.as_file().write_all_at(bytes, at));
            self.add(copy.as_file(), Index::new(size, extents.context("write", &copy)?))?
        };
        Ok(layer.id.clone())
    }

    /// Seals a layer that reads an overlaybd image from its registry. It can only be the lowest of a stack.
    pub fn add_overlaybd(&self, descriptor: &crate::overlaybd::Descriptor) -> Result<LayerId, Error> {
        let overlaybd = Some(serde_json::to_string(descriptor).context("write in", &self.path)?);
        let index = Index { overlaybd, ..Index::new(descriptor.size, Default::default()) };
        Ok(self.add(self.scratch_file()?.as_file(), index)?.id.clone())
    }

    /// Seals a new layer that has the effect of all of `layers`, the lowest first.
    pub fn merge(&self, layers: &[LayerId]) -> Result<LayerId, Error> {
        let size = layers.iter().try_fold(0, |size, id| Ok::<_, Error>(self.layer(id)?.index.size.max(size)))?;
        let (stack, file) = (self.stack(layers, size)?, self.scratch_file()?);
        stack.flatten(file.path())?;
        Ok(self.add(file.as_file(), Index::new(size, stack.extents()))?.id.clone())
    }

    /// Waits until a sealed layer is on disk.
    pub fn sync(&self, id: &LayerId) -> Result<(), Error> {
        [self.file(id, DATA), self.file(id, INDEX), self.path.clone()].iter().try_for_each(|path| files::sync(path))
    }

    /// Hashes a sealed layer's chunks and makes it durable. Whoever opens it afterwards checks what they read.
    pub fn commit(&self, id: &LayerId) -> Result<(), Error> {
        let layer = self.layer(id)?;
        if layer.hashes.get().is_none() {
            let index = layer.hashed_index()?;
            files::sync(&self.file(id, DATA))?;
            self.write(id, INDEX, &index.encode())?;
        }
        Ok(())
    }

    /// Reads a layer's index.
    pub fn summary(&self, id: &LayerId) -> Result<Summary, Error> {
        let layer = self.layer(id)?;
        Ok(Summary {
            data_len: layer.data_len,
            hashed: layer.hashes.get().is_some(),
            packed_len: layer.packs.get().map(Packs::len),
        })
    }

    /// Checks a layer's files as they are now: its index, and all data that has hashes and cannot be fetched again.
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
        self.ids_with(|_| true)
    }

    pub(super) fn ids_with(&self, extension: impl Fn(&OsStr) -> bool) -> Result<BTreeSet<LayerId>, Error> {
        let id =
            |path: &PathBuf| path.extension().filter(|it| extension(it)).and(path.file_stem())?.to_str()?.parse().ok();
        Ok(files::entries(&self.path)?.iter().filter_map(id).collect())
    }

    /// Removes a layer. Those who have it open can go on reading.
    pub fn remove(&self, id: &LayerId) -> Result<(), Error> {
        [INDEX, DATA, PACKS, PINNED, COPIED]
            .into_iter()
            .try_for_each(|extension| files::remove(&self.file(id, extension)))
    }

    /// Removes the scratch files that a dead process of the caller's kind left.
    pub fn remove_scratch_files(&self) -> Result<(), Error> {
        self.remove_scratch_files_but(&BTreeSet::new())
    }

    pub(crate) fn remove_scratch_files_but(&self, kept: &BTreeSet<PathBuf>) -> Result<(), Error> {
        let is_scratch =
            |path: &Path| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(self.scratch_prefix));
        let paths = files::entries(&self.path)?;
        paths.iter().filter(|path| is_scratch(path) && !kept.contains(*path)).try_for_each(|path| files::remove(path))
    }

    /// How much of the filesystem is kept for pauses.
    pub(super) fn reserved_bytes(&self) -> u64 {
        self.source.cache.as_ref().map_or(0, |cache| cache.reserved_bytes())
    }

    pub(super) fn scratch_path(&self, name: &str) -> PathBuf {
        self.path.join(format!("{}{name}", self.scratch_prefix))
    }

    fn add(&self, data: &File, index: Index) -> Result<Arc<Layer>, Error> {
        self.add_as(LayerId::random(), data, index)
    }

    /// Gives `data` a second name, as the data of a new layer.
    pub(super) fn add_as(&self, id: LayerId, data: &File, index: Index) -> Result<Arc<Layer>, Error> {
        let (data_path, index_path) = (self.file(&id, DATA), self.file(&id, INDEX));
        let name = || {
            fs::write(&index_path, index.encode())?;
            linkat(CWD, format!("/proc/self/fd/{}", data.as_raw_fd()), CWD, &data_path, AtFlags::SYMLINK_FOLLOW)?;
            File::open(&data_path)
        };
        let file = name().context("write", &index_path).inspect_err(|_| drop(self.remove(&id)))?;
        Ok(self.enter(Layer::new(id, index, file, data_path, self.source.clone())))
    }

    pub(super) fn layer(&self, id: &LayerId) -> Result<Arc<Layer>, Error> {
        let open = self.open.lock().get(id).and_then(Weak::upgrade);
        let layer = match open {
            // What it has open stays readable, whatever has become of its files.
            Some(layer) => layer.catch_up().map_or(layer.clone(), |_| layer),
            None => self.enter(self.read(id).or_else(|error| self.mend(id, error))?),
        };
        self.source.cache.iter().try_for_each(|cache| cache.track(&layer))?;
        Ok(layer)
    }

    fn enter(&self, layer: Layer) -> Arc<Layer> {
        let mut open = self.open.lock();
        open.get(&layer.id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let layer = Arc::new(layer);
            open.retain(|_, layer| layer.strong_count() > 0);
            open.insert(layer.id.clone(), Arc::downgrade(&layer));
            layer
        })
    }

    pub(super) fn read(&self, id: &LayerId) -> Result<Layer, Error> {
        let (data_path, index_path) = (self.file(id, DATA), self.file(id, INDEX));
        let index = Index::decode(&fs::read(&index_path).context("read", &index_path)?, &index_path)?;
        let file = File::open(&data_path).context("open", &data_path)?;
        // Hashes bound what an index can claim by their own number. Opening a layer takes memory for each chunk.
        if index.hashes.is_none() && index.data_len() > file.metadata().context("look at", &data_path)?.len() {
            return Err(Error::damaged(&data_path, "it is shorter than its index says"));
        }
        let layer = Layer::new(id.clone(), index, file, data_path, self.source.clone());
        layer.find_packs().map(|_| layer)
    }

    pub(super) fn write(&self, id: &LayerId, extension: &str, bytes: &[u8]) -> Result<(), Error> {
        files::write_durably(&self.path, &format!("{id}.{extension}"), bytes)
    }

    pub(super) fn file(&self, id: &LayerId, extension: &str) -> PathBuf {
        self.path.join(format!("{id}.{extension}"))
    }
}
