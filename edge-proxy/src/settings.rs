//! The `[edge]` section of the settings.

use std::net::{Ipv4Addr, SocketAddr};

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
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8080).into(),
            pool_manager: (Ipv4Addr::LOCALHOST, 9090).into(),
            threads: 0,
        }
    }
}
