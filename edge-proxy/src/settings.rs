//! The `[edge]` section of the settings.

use std::{
    net::{Ipv4Addr, SocketAddr},
    num::NonZero,
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

/// How the edge runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where it serves the API and guest traffic.
    pub listen: SocketAddr,
    /// Where the pool manager listens.
    pub pool_manager: SocketAddr,
    /// How many threads carry traffic. 0 is one for each CPU.
    pub threads: usize,
    /// A PEM file with the wildcard certificate, and then its chain.
    pub tls_certificate: Option<PathBuf>,
    /// A PEM file with that certificate's key.
    pub tls_key: Option<PathBuf>,
    /// Whether to serve TLS with a certificate from a CA of the node's own.
    pub local_ca: bool,
    /// The most connections from clients at one time. More wait to be accepted.
    pub max_connections: NonZero<u32>,
    /// How long a guest may keep a request waiting before its reply begins, in seconds.
    pub reply_timeout_s: NonZero<u32>,
    /// How long an edge that has been taken over serves the connections that it has, in seconds.
    pub drain_s: u32,
    /// Whether a runner on this host is asked for its sockets to guests, so that it need not relay their bytes.
    pub borrow_sockets: bool,
    /// Whether the web console is served, on host names whose first label is `console`.
    pub console: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8080).into(),
            pool_manager: (Ipv4Addr::LOCALHOST, 9090).into(),
            threads: 0,
            tls_certificate: None,
            tls_key: None,
            local_ca: false,
            max_connections: const { NonZero::new(65_536).unwrap() },
            reply_timeout_s: const { NonZero::new(3600).unwrap() },
            drain_s: 900,
            borrow_sockets: true,
            console: true,
        }
    }
}
