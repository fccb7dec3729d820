//! The `[repository]` section of the settings.

use serde::{Deserialize, Serialize};

/// What holds a repository.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Backend {
    /// A folder, which may be on a shared filesystem.
    #[default]
    PosixFs,
    /// A bucket.
    #[serde(alias = "oss")]
    S3,
}

/// Where committed snapshots are kept. `hotbed.toml` says more of each key.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RepositorySettings {
    /// What holds it.
    pub backend: Backend,
}
