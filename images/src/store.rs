//! The store: a process of its own that presents layers to VMMs as files and block devices.
//!
//! It is apart from the runner so that guests' disks do not depend on the runner's life. The runner drives it through a
//! [`Client`], over a Unix socket.
//!
//! Nor do they depend on one store's life. The kernel holds guests' requests while no store runs, for as long as some
//! process has the FUSE connection open. The next store inherits that, and reopens every export from its record.

mod client;
mod connection;
mod exports;
mod fuse;
mod server;
mod stalls;
mod ublk;
mod wire;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

pub use client::{Client, Export, ExportName, Watch};
pub use connection::{Connection, kernel_resends_requests};
pub use server::serve;
pub use wire::{Configuration, Stall, Transport};

use crate::{Error, files, layer::LayerDir};

/// The device that a host has if it offers ublk.
pub const UBLK_CONTROL: &str = "/dev/ublk-control";

/// Where a node's store keeps things.
#[derive(Debug, Clone)]
pub struct Layout {
    /// The node's layers.
    pub layers: PathBuf,
    data_dir: PathBuf,
    run: PathBuf,
    mount: PathBuf,
    /// Has a record of each export.
    records: PathBuf,
}

impl Layout {
    /// The places under the data directory `data_dir`.
    pub fn new(data_dir: &Path) -> Self {
        Self {
            layers: data_dir.join("layers"),
            data_dir: data_dir.to_owned(),
            run: data_dir.join("run"),
            mount: data_dir.join("run/exports"),
            records: data_dir.join("run/export-records"),
        }
    }

    /// Frees what a store that has ended left: its mount, its block devices and its writable layers. The VMs that used
    /// them must have ended too.
    pub fn clean(&self) -> Result<(), Error> {
        connection::unmount(&self.mount);
        ublk::remove_devices(self.tag(), &[])?;
        files::remove(&self.records)?;
        files::remove(&self.run.join(wire::SOCKET))?;
        LayerDir::for_store(self.layers.clone()).remove_scratch_files()
    }

    /// Marks this node's block devices among those of the whole host.
    fn tag(&self) -> u64 {
        let hash = blake3::hash(self.run.as_os_str().as_encoded_bytes());
        hash.as_bytes()[..8].iter().fold(0, |tag, &byte| tag << 8 | u64::from(byte))
    }
}

/// Logs a request's failure, and gives its error number.
fn report(error: &Error) -> i32 {
    if !matches!(error, Error::Abandoned) {
        log_rarely(|| tracing::error!("a guest's request failed: {}", error.describe()));
    }
    error.errno()
}

/// A guest can repeat a request without end, so at most one a second is logged.
fn log_rarely(log: impl FnOnce()) {
    static LOGGED: parking_lot::Mutex<Option<Instant>> = parking_lot::Mutex::new(None);
    let mut logged = LOGGED.lock();
    if logged.is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
        *logged = Some(Instant::now());
        log();
    }
}

#[cfg(test)]
mod tests;
