//! The runner's side of the store.

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::Duration,
};

use hotbed_protocol::LayerId;
use rustix::{
    net::sockopt::socket_peercred,
    process::{Pid, PidfdFlags, pidfd_open},
};

use super::{
    Layout,
    wire::{self, ExportId, Reply, Request, SOCKET, Transport},
};
use crate::{Context, Error, files};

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
    pub fn open_disk(&self, layers: &[LayerId], size: u64, transport: Transport) -> Result<DiskExport, Error> {
        self.open(&Request::OpenDisk { layers: layers.to_vec(), size, transport }).map(DiskExport)
    }

    /// Exports `layers` as one file of `size` bytes, to be mapped privately. All who map it share its clean pages.
    pub fn open_memory(&self, layers: &[LayerId], size: u64) -> Result<MemoryExport, Error> {
        self.open(&Request::OpenMemory { layers: layers.to_vec(), size }).map(MemoryExport)
    }

    /// Ends the store. The descriptor that it returns becomes readable when the process is gone.
    pub fn stop(&self) -> Result<std::os::fd::OwnedFd, Error> {
        let process = pidfd_open(self.pid, PidfdFlags::empty()).context("stop the store in", &self.run)?;
        self.call(&Request::Stop).map(|_| process)
    }

    fn open(&self, request: &Request) -> Result<Export, Error> {
        match self.call(request)? {
            Reply::Opened { export, path } => Ok(Export { client: self.clone(), id: export, path }),
            other => Err(unexpected(&other)),
        }
    }

    fn call(&self, request: &Request) -> Result<Reply, Error> {
        let reply = files::connect(&self.run, SOCKET).and_then(|stream| {
            if socket_peercred(&stream)?.pid != self.pid {
                return Ok(Reply::Failed("it has been restarted".into()));
            }
            stream.set_read_timeout(Some(PATIENCE))?;
            wire::send(&stream, request)?;
            wire::receive(&stream)
        });
        match reply.context("reach the store in", &self.run)? {
            Reply::Failed(reason) => Err(Error::Store(reason)),
            reply => Ok(reply),
        }
    }
}

fn unexpected(reply: &Reply) -> Error {
    Error::Store(format!("unexpected reply {reply:?}"))
}

#[derive(Debug)]
struct Export {
    client: Client,
    id: ExportId,
    path: PathBuf,
}

impl Drop for Export {
    fn drop(&mut self) {
        if let Err(error) = self.client.call(&Request::Close { export: self.id }) {
            tracing::debug!(path = %self.path.display(), "cannot close an export: {}", error.describe());
        }
    }
}

/// A disk that the store serves. Dropping it, once its VMM has ended, discards what was written since the last seal.
#[derive(Debug)]
pub struct DiskExport(Export);

impl DiskExport {
    /// The file or block device to give to the VMM.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Turns all that the VMM has written into a layer. The guest's vCPUs must be stopped.
    pub fn seal(&self) -> Result<LayerId, Error> {
        // A block device has a page cache of its own, and stopping a VM does not flush it.
        File::open(self.path()).and_then(|device| device.sync_data()).context("flush", self.path())?;
        match self.0.client.call(&Request::Seal { export: self.0.id })? {
            Reply::Sealed(layer) => Ok(layer),
            other => Err(unexpected(&other)),
        }
    }
}

/// A snapshot's memory that the store serves, until this is dropped.
#[derive(Debug)]
pub struct MemoryExport(Export);

impl MemoryExport {
    /// The file to give to the VMM.
    pub fn path(&self) -> &Path {
        &self.0.path
    }
}
