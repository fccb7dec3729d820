//! How the edge finds a sandbox and reaches its ports.
//!
//! Calls carry the cluster token and fail as those of [`node`](crate::node) do.
//!
//! | Served by | Route | Request | Reply |
//! |---|---|---|---|
//! | pool manager | `GET /internal/v1/routes/{id}` | | [`Route`] |
//! | pool manager | `POST /internal/v1/routes/{id}/wake` | | [`Route`], once it runs. `Paused` if a request may not wake it |
//! | pool manager | `POST /internal/v1/routes/by-signature` | [`SignedUrl`] | [`Route`] |
//! | runner | `GET /v1/sandboxes/{id}/ports/{port}?epoch=N` with `Upgrade: hotbed-tunnel` | | 101 |
//!
//! After the 101, the connection is a plain byte stream to the guest's port, and closes when the sandbox ends, pauses
//! or is rolled back. Instead of it the runner may answer `NotFound`, `Conflict` (another epoch), `Paused`,
//! `PortClosed` or `Full`.

use std::net::SocketAddr;

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{SandboxId, Secret, network::Ingress, node::Epoch};

/// Routes under this prefix are for other roles. The edge never forwards them.
pub const INTERNAL_PREFIX: &str = "/internal/";
/// The value of `Upgrade` that asks a runner for a tunnel.
pub const TUNNEL_PROTOCOL: &str = "hotbed-tunnel";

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
    /// What holds for its other ports.
    pub ingress: Ingress,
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
