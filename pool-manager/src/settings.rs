//! The `[pool_manager]` section of the settings.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
};

use hotbed_protocol::{ClusterId, Secret};
use hotbed_sizing::MAX_DEMAND;
use serde::{Deserialize, Serialize};

use crate::{catalog::check_url, placement::SILENCE};

/// The most warm VMs that a template can have.
pub(crate) const MAX_POOL_SIZE: u32 = 10_000;

/// How the pool manager runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where it serves edges and runners.
    pub listen: SocketAddr,
    /// The PostgreSQL database that has the catalog. Unset, that is a file in the data directory.
    pub database_url: Option<Secret>,
    /// Makes the catalog that of this cluster, in place of one that is lost.
    pub cluster_id: Option<ClusterId>,
    /// After how many seconds of silence another pool manager takes over.
    pub lease_s: u32,
    /// After how many seconds of silence a node's committed pauses move to other nodes, if the catalog is in PostgreSQL.
    pub lost_after_s: u32,
    /// The domain that clients are told to reach guest ports under. Unset, they use their own `E2B_DOMAIN`.
    pub domain: Option<String>,
    /// The fewest warm VMs of `base`, unless it has a size of its own. With 0, only a pool that has a size exists.
    pub pool_size: u32,
    /// The fewest warm VMs, by template name. A name that is not the operator's is written `tenant/name`.
    pub pool_sizes: BTreeMap<String, u32>,
    /// The most warm VMs that demand earns a pool on one node.
    pub max_pool_size: u32,
    /// The longest timeout that a client may ask for, in seconds.
    pub max_timeout_s: u32,
    /// Whether a deadline pauses a sandbox whose create does not say. If not, it kills.
    pub auto_pause: bool,
    /// How long such a pause is kept, in seconds. Unset, until it is deleted.
    pub auto_pause_retention_s: Option<u32>,
    /// Whether tenants' webhooks may be on private addresses, as the operator's may.
    pub private_webhooks: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 9090).into(),
            database_url: None,
            cluster_id: None,
            lease_s: 6,
            lost_after_s: 120,
            domain: None,
            pool_size: 4,
            pool_sizes: BTreeMap::new(),
            max_pool_size: 64,
            max_timeout_s: 7 * 24 * 3600,
            auto_pause: true,
            auto_pause_retention_s: None,
            private_webhooks: false,
        }
    }
}

impl Settings {
    /// Says what is wrong, if a value is out of range.
    pub fn check(&self) -> Result<(), String> {
        self.database_url.iter().try_for_each(check_url)?;
        if !(2..=60).contains(&self.lease_s) {
            return Err("pool_manager.lease_s must be from 2 to 60".into());
        }
        if u64::from(self.lost_after_s) < SILENCE.as_secs() {
            return Err(format!("pool_manager.lost_after_s must be at least {}", SILENCE.as_secs()));
        }
        if self.max_timeout_s == 0 {
            return Err("pool_manager.max_timeout_s must be at least 1".into());
        }
        if self.auto_pause_retention_s == Some(0) {
            return Err("pool_manager.auto_pause_retention_s must be at least 1".into());
        }
        if self.pool_sizes.values().chain([&self.pool_size]).any(|&size| size > MAX_POOL_SIZE) {
            return Err(format!("pool_manager.pool_size and pool_sizes must be at most {MAX_POOL_SIZE}"));
        }
        if self.max_pool_size > MAX_DEMAND {
            return Err(format!("pool_manager.max_pool_size must be at most {MAX_DEMAND}"));
        }
        let in_domain = |byte: u8| byte.is_ascii_alphanumeric() || b".-:".contains(&byte);
        match &self.domain {
            Some(domain) if domain.is_empty() || !domain.bytes().all(in_domain) => {
                Err(format!("pool_manager.domain is {domain:?}; it must be a host name, with an optional :port"))
            }
            _ => Ok(()),
        }
    }
}
