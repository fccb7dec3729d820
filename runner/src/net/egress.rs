//! The egress proxy: a process that carries guests' outbound traffic, so that their connections outlive a runner.
//!
//! Each runner starts one for its new VMs. A VM stays with its proxy for as long as both live, and a proxy ends once its
//! runner and its last VM have. So an upgrade needs no hand-over. A proxy's standard input is the store's FUSE connection,
//! which it only keeps open, in case the store dies while no runner runs. In a cluster it also
//! [carries the tunnels](crate::tunnel::carrier) of other hosts' edges, and stays until those have ended.
//!
//! A call is one line of JSON each way, on a connection of its own.

mod client;
mod server;

use std::{io, path::Path};

use hotbed_images::files;
use hotbed_protocol::network::Egress;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

pub(super) use self::client::Attachment;
pub(crate) use self::client::{EgressProxies, spare_connection};
pub use self::server::serve_egress;
use super::NetworkSettings;
use crate::tunnel::carrier::CarrierSettings;

/// A runner also calls the proxies of earlier releases, so a request may only gain optional fields.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
enum Request {
    /// The first call. Its connection stays open for as long as the runner lives.
    Configure { settings: NetworkSettings, carrier: Option<CarrierSettings> },
    /// After the reply comes the socket of a tunnel.
    Carry,
    /// Asks for the inodes of the namespaces that it serves.
    List,
    /// Serves the namespace with this inode until its VMM ends.
    Attach { vmm: i32, namespace: u64, traffic: Traffic },
}

/// What becomes of a guest's traffic.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Traffic {
    /// As before. That of a new guest waits.
    Unchanged,
    Allowed(Egress),
    /// Its connections are reset, and what it sends waits.
    Cut,
}

/// The namespaces that were asked for, or why the call failed.
type Reply = Result<Vec<u64>, String>;

async fn send(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line).await
}

async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut line = Vec::new();
    if BufReader::new(stream).read_until(b'\n', &mut line).await? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(serde_json::from_slice(&line)?)
}

/// The folder and the name of a socket, whose whole path may be too long for an address.
fn split(socket: &Path) -> io::Result<(&Path, &str)> {
    let name = socket.file_name().and_then(|name| name.to_str());
    socket.parent().zip(name).ok_or_else(|| io::ErrorKind::InvalidInput.into())
}

fn connect(socket: &Path) -> io::Result<std::os::unix::net::UnixStream> {
    let (dir, name) = split(socket)?;
    files::connect(dir, name)
}
