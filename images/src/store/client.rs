//! The runner's side of the store.

use std::{
    fs::File,
    io,
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    time::Duration,
};

use hotbed_protocol::LayerId;
use rustix::{
    fs::{Advice, fadvise},
    net::sockopt::socket_peercred,
    process::{Pid, PidfdFlags, pidfd_open},
};
use serde::{Deserialize, Serialize};

use super::{
    Layout,
    wire::{self, Configuration, ExportId, Reply, Request, SOCKET, Transport},
};
use crate::{
    Context, Error, files,
    layer::{CacheUsage, Chunks},
};

/// A store that takes longer than this is taken to be stuck.
const PATIENCE: Duration = Duration::from_secs(60);

/// One store process. Its exports cannot be mistaken for those of a store that is started after it.
#[derive(Debug, Clone)]
pub struct Client {
    run: PathBuf,
    pid: Pid,
}

impl Client {
    /// Finds the store that serves `layout` now.
    pub fn connect(layout: &Layout) -> Result<Self, Error> {
        let peer = files::connect(&layout.run, SOCKET).and_then(|stream| Ok(socket_peercred(stream)?));
        let client = Self { run: layout.run.clone(), pid: peer.context("reach the store in", &layout.run)?.pid };
        client.call(&Request::Ping).map(|_| client)
    }

    /// Exports a writable disk of `size` bytes that starts as `layers`, the lowest first.
    pub fn open_disk(&self, layers: &[LayerId], size: u64, transport: Transport) -> Result<Export, Error> {
        self.open(&Request::OpenDisk { layers: layers.to_vec(), size, transport })
    }

    /// Exports `layers` as one file of `size` bytes, to be mapped privately. All who map it share its clean pages.
    pub fn open_memory(&self, layers: &[LayerId], size: u64) -> Result<Export, Error> {
        self.open(&Request::OpenMemory { layers: layers.to_vec(), size })
    }

    /// Takes over an export that an earlier client of this store opened.
    pub fn adopt(&self, name: ExportName) -> Export {
        Export { client: self.clone(), name }
    }

    /// Closes every export but these. No VMM may be using the others.
    pub fn close_all_but<'a>(&self, keep: impl IntoIterator<Item = &'a ExportName>) -> Result<(), Error> {
        self.call(&Request::CloseAllBut { exports: keep.into_iter().map(|name| name.id).collect() }).map(drop)
    }

    /// Gives the store its settings, and says whether it took them. One of an earlier release does not: it reads only
    /// layers that are whole, and knows none of the calls about the cache.
    pub fn configure(&self, settings: &Configuration) -> Result<bool, Error> {
        match self.call(&Request::Configure { settings: Box::new(settings.clone()) }) {
            Err(Error::Io { source, .. }) if source.kind() == io::ErrorKind::UnexpectedEof => {
                self.call(&Request::Ping).map(|_| false)
            }
            reply => reply.map(|_| true),
        }
    }

    /// Says with whom the store shares chunks, if with anybody. One of an earlier release fails this.
    pub fn share(&self, sharing: Option<crate::peers::Sharing>) -> Result<(), Error> {
        self.call(&Request::Share { sharing }).map(drop)
    }

    /// Has chunks fetched in the background.
    pub fn prefetch(&self, chunks: Chunks) -> Result<(), Error> {
        self.call(&Request::Prefetch { chunks }).map(drop)
    }

    /// Checks every chunk of these layers that has a hash, and waits until those that are missing or damaged have been
    /// fetched.
    pub fn complete(&self, layers: &[LayerId]) -> Result<(), Error> {
        self.converse(&Request::Complete { layers: layers.to_vec() }, None).map(drop)
    }

    /// Drops what the cache has of these layers.
    pub fn evict(&self, layers: &[LayerId]) -> Result<(), Error> {
        self.call(&Request::Evict { layers: layers.to_vec() }).map(drop)
    }

    /// Begins to note which chunks of these layers are read.
    pub fn watch(&self, layers: &[LayerId]) -> Result<Watch, Error> {
        let (_, stream) = self.converse(&Request::Watch { layers: layers.to_vec() }, Some(PATIENCE))?;
        Ok(Watch { stream, run: self.run.clone() })
    }

    /// Why a read of one of these layers has failed in the last minute, if one has.
    pub fn failure(&self, layers: &[LayerId]) -> Result<Option<String>, Error> {
        match self.call(&Request::Failure { layers: layers.to_vec() })? {
            Reply::Failure(reason) => Ok(reason),
            other => Err(unexpected(&other)),
        }
    }

    /// How full the cache is.
    pub fn usage(&self) -> Result<CacheUsage, Error> {
        match self.call(&Request::Usage)? {
            Reply::Usage(usage) => Ok(usage),
            other => Err(unexpected(&other)),
        }
    }

    /// The store's process.
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// A descriptor that becomes readable when the store's process has ended.
    pub fn process(&self) -> Result<OwnedFd, Error> {
        pidfd_open(self.pid, PidfdFlags::empty()).context("watch the store in", &self.run)
    }

    /// Tells the store to end.
    pub fn stop(&self) -> Result<(), Error> {
        self.call(&Request::Stop).map(drop)
    }

    fn open(&self, request: &Request) -> Result<Export, Error> {
        match self.call(request)? {
            Reply::Opened { export, path } => Ok(self.adopt(ExportName { id: export, path })),
            other => Err(unexpected(&other)),
        }
    }

    fn call(&self, request: &Request) -> Result<Reply, Error> {
        self.converse(request, Some(PATIENCE)).map(|(reply, _)| reply)
    }

    fn converse(&self, request: &Request, patience: Option<Duration>) -> Result<(Reply, UnixStream), Error> {
        let reply = files::connect(&self.run, SOCKET).and_then(|stream| {
            if socket_peercred(&stream)?.pid != self.pid {
                return Ok((Reply::Failed("it has been restarted".into()), stream));
            }
            stream.set_read_timeout(patience)?;
            wire::send(&stream, request)?;
            Ok((wire::receive(&stream)?, stream))
        });
        match reply.context("reach the store in", &self.run)? {
            (Reply::Failed(reason), _) => Err(Error::Store(reason)),
            (Reply::RepositoryFailed(reason), _) => Err(Error::Repository(reason)),
            reply => Ok(reply),
        }
    }
}

/// The store notes what is read of some layers, until this is dropped.
#[derive(Debug)]
pub struct Watch {
    stream: UnixStream,
    run: PathBuf,
}

impl Watch {
    /// The chunks that any VM has read meanwhile, the least recent first.
    pub fn finish(self) -> Result<Vec<(LayerId, usize)>, Error> {
        let reply = self.stream.shutdown(Shutdown::Write).and_then(|()| wire::receive(&self.stream));
        match reply.context("reach the store in", &self.run)? {
            Reply::Read(chunks) => Ok(chunks),
            other => Err(unexpected(&other)),
        }
    }
}

fn unexpected(reply: &Reply) -> Error {
    Error::Store(format!("unexpected reply {reply:?}"))
}

/// What a client keeps to find an export again.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExportName {
    id: ExportId,
    path: PathBuf,
}

/// A disk or a memory that the store serves. Drop it only once its VMMs have ended. What was written to a disk since
/// its last seal goes with it.
#[derive(Debug)]
pub struct Export {
    client: Client,
    name: ExportName,
}

impl Export {
    /// The file or block device to give to the VMM.
    pub fn path(&self) -> &Path {
        &self.name.path
    }

    /// What [`Client::adopt`] takes.
    pub fn name(&self) -> &ExportName {
        &self.name
    }

    /// Passes what the VMM has written to a block device on to the store, and frees the device's own page cache.
    /// Stopping a VM does neither. Done ahead of a [`Self::cut`], it leaves that little to do.
    pub fn flush(&self) -> Result<(), Error> {
        self.write_back()?;
        self.drop_cache()
    }

    /// Frees the clean pages of a block device's own cache, and starts to write the others out for a later call.
    pub fn drop_cache(&self) -> Result<(), Error> {
        let device = File::open(self.path()).context("open", self.path())?;
        fadvise(device, 0, None, Advice::DontNeed).context("drop the cache of", self.path())
    }

    /// Marks this moment of a disk for [`Self::seal`]. The guest's vCPUs must be stopped.
    pub fn cut(&self) -> Result<(), Error> {
        self.write_back()?;
        self.client.call(&Request::Cut { export: self.name.id }).map(drop)
    }

    /// The layers that hold a disk as it was at its last cut, the lowest first. The guest may be running.
    pub fn seal(&self) -> Result<Vec<LayerId>, Error> {
        match self.client.call(&Request::Seal { export: self.name.id })? {
            Reply::Sealed(layers) => Ok(layers),
            other => Err(unexpected(&other)),
        }
    }

    /// Replaces the layers that [`Self::seal`] last gave with others that read the same.
    pub fn rebase(&self, layers: &[LayerId]) -> Result<(), Error> {
        self.client.call(&Request::Rebase { export: self.name.id, layers: layers.to_vec() }).map(drop)
    }

    fn write_back(&self) -> Result<(), Error> {
        File::open(self.path()).and_then(|device| device.sync_data()).context("flush", self.path())
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if let Err(error) = self.client.call(&Request::Close { export: self.name.id }) {
            tracing::debug!(path = %self.path().display(), "cannot close an export: {}", error.describe());
        }
    }
}
