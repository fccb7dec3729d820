//! The `[memory]` section of the settings.

use serde::{Deserialize, Serialize};

/// How the node shares its memory out.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemorySettings {}

impl MemorySettings {
    /// The rules that the keys' types do not express.
    pub fn check(&self) -> Result<(), String> {
        Ok(())
    }
}
