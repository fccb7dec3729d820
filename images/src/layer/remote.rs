//! Taking layers to the repository, and making those that it has known on a node.
//!
//! The caller [holds](crate::repository::Holds) the layer, and does one such thing to it at a time.

use std::{
    collections::BTreeSet,
    fs::{self, File, OpenOptions},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
    sync::Arc,
};

use bytes::Bytes;
use hotbed_protocol::LayerId;
use tokio::runtime::Handle;

use super::{
    LayerDir,
    dir::{COPIED, DATA, INDEX, PACKS, PINNED},
    fetch::Fetched,
    index::Index,
    packs::{PACK, Pack, Packs, SEALED_MAGIC, index_key},
    sealed::Layer,
};
use crate::{Context, Error, files, oci::Registries, overlaybd::ImageCopy, parallel, repository::Repository};

/// How many packs of one layer are compressed and sent at a time.
const UPLOADS: usize = 3;

impl LayerDir {
    /// Names the repository that has, or will have, these layers.
    pub fn set_repository(&self, repository: Arc<Repository>) {
        *self.source.repository.write() = Some(repository);
    }

    /// Whether a layer has been uploaded or came from the repository.
    pub fn is_uploaded(&self, id: &LayerId) -> bool {
        self.file(id, PACKS).exists()
    }

    /// All such layers.
    pub fn uploaded(&self) -> Result<BTreeSet<LayerId>, Error> {
        self.ids_with(|extension| extension == PACKS)
    }

    /// Says whether all of a layer stays on this node even when the repository has it. Pin it before it is uploaded.
    pub fn set_pinned(&self, id: &LayerId, pinned: bool) -> Result<(), Error> {
        match self.file(id, PINNED) {
            path if !pinned => files::remove(&path),
            path if path.exists() => Ok(()),
            path => File::create(&path).map(drop).context("create", &path),
        }
    }

    /// Whether a layer is pinned, or shares its data file with another folder.
    pub fn stays_whole(&self, id: &LayerId) -> bool {
        stays_whole(&self.file(id, DATA))
    }

    /// Makes sure that the repository has a [committed](Self::commit) layer. From then on the cache may evict it.
    ///
    /// `ready` is a folder in which the layer's packs are kept, if that is possible, for others who upload it.
    pub fn upload(&self, id: &LayerId, ready: Option<&Path>, stop: &(dyn Fn() -> bool + Sync)) -> Result<(), Error> {
        self.send(id, ready, false, stop)
    }

    /// The same for a layer that the repository may have only encrypted.
    pub fn upload_encrypted(&self, id: &LayerId, stop: &(dyn Fn() -> bool + Sync)) -> Result<(), Error> {
        self.send(id, None, true, stop)
    }

    fn send(
        &self,
        id: &LayerId,
        ready: Option<&Path>,
        encrypt: bool,
        stop: &(dyn Fn() -> bool + Sync),
    ) -> Result<(), Error> {
        let (layer, repository) = (self.layer(id)?, self.source.repository()?);
        let bytes = match index_in(&repository, id)? {
            Some(_) if layer.packs.get().is_some() => return Ok(()),
            Some((_, bytes)) => bytes,
            None => match ready.map(|folder| copy(&layer, folder, &repository, stop)) {
                Some(Ok(bytes)) => bytes,
                Some(Err(error @ (Error::Repository(_) | Error::Cancelled))) => return Err(error),
                _ => pack(&layer, &repository, encrypt, stop)?,
            },
        };
        // From here on the cache may drop this node's copy.
        repository.check_identity()?;
        self.write(id, PACKS, &bytes)
    }

    /// Makes a layer of the repository one of this folder, with none of its data. Says whether the repository has it.
    pub fn summon(&self, id: &LayerId) -> Result<bool, Error> {
        if [PACKS, INDEX, DATA].iter().all(|extension| self.file(id, extension).exists()) {
            return Ok(true);
        }
        let Some((index, bytes)) = index_in(&*self.source.repository()?, id)? else { return Ok(false) };
        if index.overlaybd.is_some() {
            self.find_copy(id)?;
        }
        self.lay_out(id, &index, &bytes).map(|()| true)
    }

    /// Makes sure that an uploaded layer needs no registry. For an overlaybd image, that means checking its blobs against
    /// their digests and copying them into the repository. Requests to the registry run on `runtime`.
    pub fn copy_overlaybd(&self, id: &LayerId, registries: &Registries, runtime: &Handle) -> Result<(), Error> {
        let layer = self.layer(id)?;
        let Some(descriptor) = &layer.index.overlaybd else { return Ok(()) };
        if !self.find_copy(id)? {
            let descriptor = serde_json::from_str(descriptor).context("read the descriptor beside", &layer.path)?;
            ImageCopy::make(&*self.source.repository()?, id, &descriptor, registries, runtime)?;
            self.write(id, COPIED, b"")?;
        }
        Ok(())
    }

    /// Whether the repository has a copy of a layer's overlaybd image. If so, the store reads that from now on.
    fn find_copy(&self, id: &LayerId) -> Result<bool, Error> {
        if self.file(id, COPIED).exists() {
            return Ok(true);
        }
        let exists = ImageCopy::exists(&*self.source.repository()?, id)?;
        if exists {
            self.write(id, COPIED, b"")?;
        }
        Ok(exists)
    }

    /// Opens a layer whose files gave `error`, after writing them anew from the repository.
    pub(super) fn mend(&self, id: &LayerId, error: Error) -> Result<Layer, Error> {
        if !matches!(error, Error::Damaged { .. }) || !self.is_uploaded(id) {
            return Err(error);
        }
        tracing::warn!("{}; it is fetched again", error.describe());
        let (index, bytes) = index_in(&*self.source.repository()?, id)?.ok_or(error)?;
        self.lay_out(id, &index, &bytes)?;
        self.read(id)
    }

    /// The index goes last, so that a data file with holes is never opened without the way to fill them.
    fn lay_out(&self, id: &LayerId, index: &Index, packs: &[u8]) -> Result<(), Error> {
        let data = self.file(id, DATA);
        if !data.exists() {
            files::remove(&data)?;
            let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&data);
            let len = if index.data_len() == 0 { 0 } else { index.size };
            file.and_then(|file| file.set_len(len)).context("create", &data)?;
        }
        self.write(id, PACKS, packs)?;
        self.write(id, INDEX, &index.encode())
    }
}

pub(super) fn stays_whole(data: &Path) -> bool {
    data.with_extension(PINNED).exists() || data.symlink_metadata().is_ok_and(|it| it.is_symlink() || it.nlink() > 1)
}

fn index_in(repository: &Repository, id: &LayerId) -> Result<Option<(Index, Bytes)>, Error> {
    let key = index_key(id);
    repository.get(&key, None, |bytes| {
        let decrypted = bytes.strip_prefix(SEALED_MAGIC).map(|sealed| repository.decrypt(&key, sealed)).transpose()?;
        let bytes = decrypted.map_or(bytes, Bytes::from);
        Ok((Packs::decode(id, &bytes, key.as_ref())?.0, bytes))
    })
}

/// Uploads a layer, and gives its index in the repository.
fn pack(
    layer: &Layer,
    repository: &Repository,
    encrypt: bool,
    stop: &(dyn Fn() -> bool + Sync),
) -> Result<Bytes, Error> {
    let key = index_key(&layer.id);
    let cipher = encrypt.then(|| repository.cipher(&key)).transpose()?;
    let firsts: Vec<_> = (0..layer.chunk_count()).step_by(PACK).collect();
    let packs = parallel::each(&firsts, UPLOADS, |&first| {
        let mut fetched = Fetched::default();
        let chunks = (first..layer.chunk_count().min(first + PACK)).map(|chunk| {
            loop {
                match fetched.get(chunk) {
                    _ if stop() => return Err(Error::Cancelled),
                    Some(bytes) => return Ok(bytes.clone()),
                    None => fetched = layer.read_or_download(chunk)?,
                }
            }
        });
        let (pack, bytes) = Pack::make(chunks, cipher.as_ref(), &layer.path)?;
        repository.put(&pack.key(&layer.id), bytes).map(|()| pack)
    })?;
    let bytes = Bytes::from(Packs { all: packs, is_encrypted: encrypt }.encode(&layer.id, &layer.hashed_index()?));
    // The hashes of its chunks would confirm a guess at one.
    let stored = cipher.map_or(bytes.clone(), |cipher| [&SEALED_MAGIC[..], &cipher.seal(&bytes)].concat().into());
    repository.put(&key, stored).map(|()| bytes)
}

/// Does the same from the packs in `folder`, which the first to come makes. Trouble with that folder is never an
/// [`Error::Repository`].
fn copy(layer: &Layer, folder: &Path, to: &Repository, stop: &(dyn Fn() -> bool + Sync)) -> Result<Bytes, Error> {
    let (id, index) = (&layer.id, folder.join(index_key(&layer.id)));
    if !index.exists() {
        let ready = Repository::in_folder(folder)?;
        let _lock = File::open(folder).and_then(|it| it.lock().map(|()| it)).context("lock", folder)?;
        if !index.exists() {
            pack(layer, &ready, false, stop).map_err(|error| Error::damaged(folder, error.describe()))?;
        }
    }
    let bytes = Bytes::from(fs::read(&index).context("read", &index)?);
    parallel::each(&Packs::decode(id, &bytes, &index)?.1.all, UPLOADS, |pack| {
        let (key, path) = (pack.key(id), folder.join(pack.key(id)));
        match fs::read(&path).context("read", &path)? {
            _ if stop() => Err(Error::Cancelled),
            bytes if pack.has(&bytes) => to.put_file(&key, &path, bytes),
            _ => Err(Error::damaged(&path, "it does not match its name")),
        }
    })?;
    to.put(&index_key(id), bytes.clone()).map(|()| bytes)
}
