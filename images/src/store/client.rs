//! The runner's side of the store.

use std::{
    fs::File,
    io,
    net::Shutdown,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use hotbed_protocol::{LayerId, random_bytes};
use rustix::{
    fs::{Advice, fadvise},
    net::sockopt::socket_peercred,
    process::Pid,
};
use serde::{Deserialize, Serialize};

use super::{
    Connection, Layout,
    wire::{self, Configuration, ExportId, Reply, Request, SOCKET, Stall, Transport},
};
use crate::{
    Context, Error, files,
    layer::{CacheUsage, Chunks},
};

/// A store that takes longer than this to answer, or to be replaced, is taken to be stuck.
const PATIENCE: Duration = Duration::from_secs(60);
const RECONNECT_DELAY: Duration = Duration::from_millis(10);

/// The way to whichever process is a node's store. A call waits while one store replaces another.
#[derive(Debug, Clone)]
pub struct Client {
    run: PathBuf,
}

impl Client {
    /// The client of the store of `layout`. It sends nothing.
    pub fn new(layout: &Layout) -> Self {
        Self { run: layout.run.clone() }
    }

    /// The process that is the store now. It fails at once if there is none.
    pub fn process(&self) -> Result<Pid, Error> {
        let (_, stream) = self.attempt(&Request::Ping, Some(PATIENCE)).context("reach the store in", &self.run)?;
        Ok(socket_peercred(stream).context("reach the store in", &self.run)?.pid)
    }

    /// The FUSE connection of the store `process`, for the store that will follow it. The store of release 0.1.0 gives none.
    pub fn connection(&self, process: Pid) -> Result<Option<Connection>, Error> {
        match self.attempt(&Request::Hello, Some(PATIENCE)) {
            Ok((Reply::Hello { fuse_descriptor }, _)) => {
                Connection::copy_from(process, fuse_descriptor).map(Some).context("copy the mount of", &self.run)
            }
            Ok((other, _)) => Err(unexpected(&other)),
            Err(_) => self.process().map(|_| None),
        }
    }

    /// Exports a writable disk of `size` bytes that starts as `layers`, the lowest first.
    pub fn open_disk(&self, layers: &[LayerId], size: u64, transport: Transport) -> Result<Export, Error> {
        self.open(|export| Request::OpenDisk { export, layers: layers.to_vec(), size, transport })
    }

    /// Exports `layers` as one file of `size` bytes, to be mapped privately. All who map it share its clean pages.
    pub fn open_memory(&self, layers: &[LayerId], size: u64) -> Result<Export, Error> {
        self.open(|export| Request::OpenMemory { export, layers: layers.to_vec(), size })
    }

    /// Takes over an export that an earlier client of this store opened.
    pub fn adopt(&self, name: ExportName) -> Export {
        Export { client: self.clone(), name }
    }

    /// Closes every export but these. No VMM may be using the others.
    pub fn close_all_but<'a>(&self, keep: impl IntoIterator<Item = &'a ExportName>) -> Result<(), Error> {
        self.call(&Request::CloseAllBut { exports: keep.into_iter().map(|name| name.id).collect() }).map(drop)
    }

    /// Gives the store its settings. It fails at once if no store runs.
    pub fn configure(&self, settings: &Configuration) -> Result<(), Error> {
        let request = Request::Configure { settings: Box::new(settings.clone()) };
        self.understand(self.attempt(&request, Some(PATIENCE))).map(drop)
    }

    /// Says how much of the host's disk is kept for pauses, and gives the exports whose requests wait. It fails at once
    /// if no store runs.
    pub fn stalls(&self, reserved_bytes: u64) -> Result<Vec<Stall>, Error> {
        let reply = self.attempt(&Request::Stalls { reserved_bytes }, Some(PATIENCE));
        match reply.context("reach the store in", &self.run)?.0 {
            Reply::Stalls(stalls) => Ok(stalls),
            other => Err(unexpected(&other)),
        }
    }

    /// Says with whom the store shares chunks, if with anybody.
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

    /// Tells the store to end.
    pub fn stop(&self) -> Result<(), Error> {
        self.call(&Request::Stop).map(drop)
    }

    fn open(&self, request: impl FnOnce(ExportId) -> Request) -> Result<Export, Error> {
        // Never the root's inode number, and never one that the kernel may remember.
        let id = u64::from_ne_bytes(random_bytes()) >> 2 | 1 << 62;
        match self.call(&request(id))? {
            Reply::Opened { path } => Ok(self.adopt(ExportName { id, path })),
            other => Err(unexpected(&other)),
        }
    }

    fn call(&self, request: &Request) -> Result<Reply, Error> {
        self.converse(request, Some(PATIENCE)).map(|(reply, _)| reply)
    }

    fn converse(&self, request: &Request, patience: Option<Duration>) -> Result<(Reply, UnixStream), Error> {
        let mut first_failure = None;
        let reply = loop {
            match self.attempt(request, patience) {
                Err(error)
                    if is_gone(&error) && first_failure.get_or_insert_with(Instant::now).elapsed() < PATIENCE =>
                {
                    std::thread::sleep(RECONNECT_DELAY);
                }
                reply => break reply,
            }
        };
        self.understand(reply)
    }

    fn understand(&self, reply: io::Result<(Reply, UnixStream)>) -> Result<(Reply, UnixStream), Error> {
        match reply.context("reach the store in", &self.run)? {
            (Reply::Failed(reason), _) => Err(Error::Store(reason)),
            (Reply::RepositoryFailed(reason), _) => Err(Error::Repository(reason)),
            reply => Ok(reply),
        }
    }

    fn attempt(&self, request: &Request, patience: Option<Duration>) -> io::Result<(Reply, UnixStream)> {
        let stream = files::connect(&self.run, SOCKET)?;
        stream.set_read_timeout(patience)?;
        wire::send(&stream, request)?;
        Ok((wire::receive(&stream)?, stream))
    }
}

/// Whether the store died during a call, or the next one does not listen yet.
fn is_gone(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof)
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

impl Stall {
    /// Whether it is that export's.
    pub fn is_of(&self, export: &ExportName) -> bool {
        self.export == export.id
    }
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

    /// The same for a runner that adopts the disk. If the host's disk is too full to seal a cut, that is left for later.
    pub fn layers(&self) -> Result<Vec<LayerId>, Error> {
        self.seal().or_else(|_| match self.client.call(&Request::Layers { export: self.name.id })? {
            Reply::Sealed(layers) => Ok(layers),
            other => Err(unexpected(&other)),
        })
    }

    /// Replaces the layers that [`Self::seal`] last gave with others that read the same.
    pub fn rebase(&self, layers: &[LayerId]) -> Result<(), Error> {
        self.client.call(&Request::Rebase { export: self.name.id, layers: layers.to_vec() }).map(drop)
    }

    /// Says whether a disk's guest is being paused, so that its last writes may use the space that is kept for pauses.
    /// A failure only makes those writes wait.
    pub fn allow_overdraft(&self, allowed: bool) {
        let _ = self.client.attempt(&Request::Overdraw { export: self.name.id, allowed }, Some(PATIENCE));
    }

    /// Fails the requests of a disk that would have to wait. Its VMM has been killed, and cannot end before they do.
    pub fn abandon(&self) {
        let _ = self.client.attempt(&Request::Abandon { export: self.name.id }, Some(PATIENCE));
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
