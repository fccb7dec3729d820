//! The `[limits]` section of the settings.

use serde::{Deserialize, Serialize};

/// What each VM may use of the host.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LimitSettings {}

impl LimitSettings {
    /// The rules that the keys' types do not express.
    pub fn check(&self) -> Result<(), String> {
        Ok(())
    }
}
