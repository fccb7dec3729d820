//! How the edge finds a sandbox and reaches its ports.
//!
//! Calls carry the cluster token and fail as those of [`node`](crate::node) do.
//!
//! | Served by | Route | Request | Reply |
//! |---|---|---|---|
//! | pool manager | `GET /internal/v1/routes/{id}` | | [`Route`] |
//! | pool manager | `POST /internal/v1/routes/{id}/wake` | | [`Route`], once it runs. `Paused` if a request may not wake it |
//! | pool manager | `POST /internal/v1/routes/by-signature` | [`SignedUrl`] | [`Route`] |
//! | pool manager | `POST /internal/v1/routes/changes` | The last reply's [`Cursor`], or null | [`RouteChanges`] |
//! | runner | `GET /v1/sandboxes/{id}/ports/{port}?epoch=N&localhost=BOOL` with `Upgrade: hotbed-tunnel` | | 101 |
//!
//! After the 101, the connection is a plain byte stream to the guest's port, and closes when the sandbox ends, pauses
//! or is rolled back. Instead of it the runner may answer `NotFound`, `Conflict` (another epoch), `Paused`,
//! `PortClosed` or `Full`.
//!
//! An edge on the runner's host can borrow the runner's own socket instead. It connects to the abstract Unix socket
//! [`lender_name`] and sends a [`Loan`] as one line of JSON. The answer is one byte with the socket's descriptor, or
//! an error as JSON. The edge ends the loan by closing that connection, and the runner, when it would close a tunnel, by
//! sending [`LOAN_CUT`]. If the connection closes without that, the runner has gone and the socket is still good. The edge
//! then renews the loan with the next runner: after [`LOAN_SHOW`] it sends the socket, and is answered with one byte alone.
//!
//! In a cluster, an edge on another host sends the same [`Loan`] through a tunnel to the runner's egress proxy, which borrows
//! the socket for it. After one byte, that connection is the plain stream, and it too outlives the runner.
//!
//! If nothing listens on the guest's address, the runner may try its loopback. It connects to envd's [`RELAY_PORT`] and
//! sends the port as two bytes, big-endian. envd answers with one byte. After [`RELAY_OPEN`] comes the plain stream.

use std::net::SocketAddr;

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    SandboxId, Secret,
    guest::{CONTROL_PORT, ENVD_PORT, RELAY_PORT},
    network::Ingress,
    node::Epoch,
};

/// Routes under this prefix are for other roles. The edge never forwards them.
pub const INTERNAL_PREFIX: &str = "/internal/";
/// The value of `Upgrade` that asks a runner for a tunnel.
pub const TUNNEL_PROTOCOL: &str = "hotbed-tunnel";
/// The value of `Upgrade` with which a sandbox's owner asks the edge for plain TCP, at `/sandboxes/{id}/ports/{port}`.
pub const FORWARD_PROTOCOL: &str = "hotbed-tcp";

/// Asks an edge that renews a loan for its socket.
pub const LOAN_SHOW: u8 = b'?';
/// Ends a loan.
pub const LOAN_CUT: u8 = b'!';

/// The relay has connected.
pub const RELAY_OPEN: u8 = 0;
/// Nothing listens on the guest's loopback, or the port is one of envd's.
pub const RELAY_CLOSED: u8 = 1;
/// The relay carries as many connections as it may.
pub const RELAY_FULL: u8 = 2;

/// Whether a port is one of envd's own, which are never relayed or forwarded.
pub fn is_envds(port: u16) -> bool {
    matches!(port, ENVD_PORT | CONTROL_PORT | RELAY_PORT)
}

/// Where the runner that serves at `address` lends sockets.
pub fn lender_name(address: SocketAddr) -> String {
    format!("hotbed/runner/{address}")
}

/// Asks a runner for its socket to a guest's port.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Loan {
    /// What every call between roles carries.
    pub cluster_token: Secret,
    /// Which sandbox.
    pub sandbox: SandboxId,
    /// The epoch of its placement.
    pub epoch: Epoch,
    /// Which port.
    pub port: u16,
    /// Whether a server on the guest's loopback may answer.
    pub localhost: bool,
    /// Whether the edge has the socket already, from an earlier runner.
    #[serde(default)]
    pub is_renewal: bool,
}

/// Where a sandbox is, and what admits a request to it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Route {
    /// Which sandbox.
    pub sandbox: SandboxId,
    /// The epoch of its placement.
    pub epoch: Epoch,
    /// The runner that has it.
    pub runner: SocketAddr,
    /// The token for envd, unless the sandbox was created with `secure: false`.
    pub envd_token: Option<Secret>,
    /// Whether a request may wake it from a pause.
    pub auto_resume: bool,
    /// Whether it was paused when the route was given. Only its runner knows whether it is now.
    pub paused: bool,
    /// Whether it is paused only to move to another node. A wake then waits until it has.
    #[serde(default)]
    pub moving: bool,
    /// Whether its node has stopped reporting, so that no request waits for its runner.
    #[serde(default)]
    pub is_node_silent: bool,
    /// What holds for its other ports.
    pub ingress: Ingress,
}

/// How far an edge has followed the routes of a cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// Differs for each holder of the lease.
    pub term: i64,
    /// How many of its changes the edge has had.
    pub seen: u64,
    /// While all routes are being listed, the last id so far.
    pub listed: Option<String>,
}

/// What has happened to the routes of a cluster since a [`Cursor`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RouteChanges {
    /// Where to go on. Null if there is no cluster.
    pub cursor: Option<Cursor>,
    /// Whether this begins a list of all routes, since the cursor was of no use.
    pub anew: bool,
    /// Those that are new or have changed.
    pub routes: Vec<Route>,
    /// The sandboxes that have none any more.
    pub gone: Vec<SandboxId>,
}

/// The parts of a `/files` request that a signature covers, and the signature.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignedUrl {
    /// The `path` parameter, decoded and not resolved. It may be empty.
    pub path: String,
    /// Whether the request writes.
    pub write: bool,
    /// The `username` parameter. It may be empty.
    pub username: String,
    /// The `signature_expiration` parameter, in Unix seconds.
    pub expiration: Option<i64>,
    /// The `signature` parameter.
    pub signature: String,
}

impl SignedUrl {
    /// Whether the holder of `token` made the signature. Expiry is the caller's to check.
    pub fn is_signed_by(&self, token: &Secret) -> bool {
        let operation = if self.write { "write" } else { "read" };
        let mut text = format!("{}:{operation}:{}:{}", self.path, self.username, token.expose());
        if let Some(expiration) = self.expiration {
            text.push_str(&format!(":{expiration}"));
        }
        Secret::from(format!("v1_{}", STANDARD_NO_PAD.encode(Sha256::digest(text)))).matches(&self.signature)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signatures_match_those_that_the_sdk_makes() {
        let token = Secret::from("tok".to_owned());
        let read = SignedUrl {
            path: "/home/user/a.txt".into(),
            write: false,
            username: String::new(),
            expiration: None,
            signature: "v1_Zkbb3914oLJLvMBzCAHQhm2ydBLxbSx2eQUR/kLdvIY".into(),
        };
        let write = SignedUrl {
            write: true,
            username: "user".into(),
            expiration: Some(1_800_000_000),
            signature: "v1_RILJP+u+V2TrzSN//UNA35RHYTKFfaMR23Fb5+dr6JA".into(),
            ..read.clone()
        };
        assert!(read.is_signed_by(&token));
        assert!(write.is_signed_by(&token));
        assert!(!read.is_signed_by(&Secret::random()));
        assert!(!SignedUrl { write: true, ..read }.is_signed_by(&token));
        assert!(!SignedUrl { expiration: None, ..write }.is_signed_by(&token));
    }
}
