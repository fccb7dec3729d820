//! The store's socket: one line of JSON each way, on a connection of its own.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
};

use hotbed_protocol::LayerId;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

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

/// Names an export until it is closed. It is also the export's inode number.
pub(super) type ExportId = u64;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub(super) enum Request {
    Ping,
    OpenDisk { layers: Vec<LayerId>, size: u64, transport: Transport },
    OpenMemory { layers: Vec<LayerId>, size: u64 },
    Cut { export: ExportId },
    Seal { export: ExportId },
    Rebase { export: ExportId, layers: Vec<LayerId> },
    Close { export: ExportId },
    CloseAllBut { exports: Vec<ExportId> },
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reply {
    Done,
    Opened { export: ExportId, path: PathBuf },
    Sealed(Vec<LayerId>),
    Failed(String),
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
