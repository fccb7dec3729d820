//! The `[network]` section of the settings.

use serde::{Deserialize, Serialize};

/// What guests can reach from this node.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkSettings {}

impl NetworkSettings {
    /// The rules that the keys' types do not express.
    pub fn check(&self) -> Result<(), String> {
        Ok(())
    }
}
