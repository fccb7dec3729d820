//! The `[registries]` section of the settings.

use std::{collections::BTreeMap, path::PathBuf};

use hotbed_protocol::Secret;
use serde::{Deserialize, Serialize};

/// How a node reaches image registries. `hotbed.toml` says more of each key.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RegistrySettings {
    /// Registries on private addresses that every tenant may name.
    pub private: Vec<String>,
    /// Registries that speak plain HTTP. Every tenant may name them too.
    pub insecure: Vec<String>,
    /// `user:password` by registry, for builds that bring none of their own.
    pub logins: BTreeMap<String, Secret>,
    /// More certificates to trust, as PEM.
    pub ca_file: Option<PathBuf>,
    /// How long a registry may be silent, in seconds.
    pub timeout_s: u32,
    /// How often a request is tried.
    pub attempts: u32,
    /// Whether a build reads an overlaybd layer that has no checksums whole, so that later reads can be checked.
    pub verify_overlaybd: bool,
}

impl Default for RegistrySettings {
    fn default() -> Self {
        Self {
            private: Vec::new(),
            insecure: Vec::new(),
            logins: BTreeMap::new(),
            ca_file: None,
            timeout_s: 30,
            attempts: 5,
            verify_overlaybd: false,
        }
    }
}

impl RegistrySettings {
    /// Says what is wrong, if a value is out of range.
    pub fn check(&self) -> Result<(), String> {
        if !(1..=3600).contains(&self.timeout_s) || !(1..=100).contains(&self.attempts) {
            return Err("registries.timeout_s must be from 1 to 3600, and registries.attempts from 1 to 100".into());
        }
        match self.logins.iter().find(|(_, login)| !login.expose().contains(':')) {
            Some((registry, _)) => Err(format!("registries.logins has no \"user:password\" for {registry:?}")),
            None => Ok(()),
        }
    }
}
