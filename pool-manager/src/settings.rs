//! The `[pool_manager]` section of the settings.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
};

use serde::{Deserialize, Serialize};

/// How the pool manager runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where it serves edges and runners.
    pub listen: SocketAddr,
    /// The domain that clients are told to reach guest ports under. Unset, they use their own `E2B_DOMAIN`.
    pub domain: Option<String>,
    /// How many warm VMs to keep of a template that has no size of its own.
    pub pool_size: u32,
    /// How many warm VMs to keep, by template name.
    pub pool_sizes: BTreeMap<String, u32>,
    /// The longest timeout that a client may ask for, in seconds.
    pub max_timeout_s: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 9090).into(),
            domain: None,
            pool_size: 4,
            pool_sizes: BTreeMap::new(),
            max_timeout_s: 7 * 24 * 3600,
        }
    }
}
