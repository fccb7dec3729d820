//! The store's socket: one line of JSON each way, on a connection of its own.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
};

use hotbed_protocol::LayerId;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    layer::{CacheUsage, Chunks},
    oci::RegistrySettings,
    peers::Sharing,
    repository::{CacheSettings, RepositorySettings},
};

pub(super) const SOCKET: &str = "store.sock";

/// How a disk reaches its VMM.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// As a block device.
    Ublk,
    /// As a file.
    Fuse,
}

/// What a store needs in order to fetch and to evict. Without it, it does neither.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Configuration {
    /// The `[repository]` settings.
    pub repository: RepositorySettings,
    /// The `[cache]` settings.
    pub cache: CacheSettings,
    /// The `[registries]` settings.
    pub registries: RegistrySettings,
    /// What opens the layers that are encrypted in the repository.
    #[serde(default)]
    pub secret_key: Option<hotbed_protocol::Secret>,
}

/// Names an export until it is closed. It is also the export's inode number. The client picks it, so that every request
/// can be sent again to the next store.
pub(super) type ExportId = u64;

/// An export with a request that waits for the repository, a registry or room on the host's disk.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stall {
    pub(super) export: ExportId,
    /// Why its last attempt failed. Without that, its first attempt is slow.
    pub failure: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub(super) enum Request {
    Ping,
    // A store that cannot be taken over closes the connection at this.
    Hello,
    OpenDisk { export: ExportId, layers: Vec<LayerId>, size: u64, transport: Transport },
    OpenMemory { export: ExportId, layers: Vec<LayerId>, size: u64 },
    Cut { export: ExportId },
    Seal { export: ExportId },
    Layers { export: ExportId },
    Rebase { export: ExportId, layers: Vec<LayerId> },
    Close { export: ExportId },
    CloseAllBut { exports: Vec<ExportId> },
    Abandon { export: ExportId },
    Overdraw { export: ExportId, allowed: bool },
    Stalls { reserved_bytes: u64 },
    Stop,
    Configure { settings: Box<Configuration> },
    Prefetch { chunks: Chunks },
    Complete { layers: Vec<LayerId> },
    Evict { layers: Vec<LayerId> },
    // It is answered twice: at once, and when the client has shut its side of the connection.
    Watch { layers: Vec<LayerId> },
    Failure { layers: Vec<LayerId> },
    Usage,
    Share { sharing: Option<Sharing> },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reply {
    Done,
    Hello { fuse_descriptor: i32 },
    Opened { path: PathBuf },
    Stalls(Vec<Stall>),
    Sealed(Vec<LayerId>),
    Failed(String),
    RepositoryFailed(String),
    Read(Vec<(LayerId, usize)>),
    Failure(Option<String>),
    Usage(CacheUsage),
}

pub(super) fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

pub(super) fn receive<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut line = String::new();
    if BufReader::new(stream).read_line(&mut line)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(serde_json::from_str(&line)?)
}
