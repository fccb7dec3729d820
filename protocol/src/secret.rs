//! Keys and tokens.

use std::fmt;

use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::random_bytes;

/// A key or token. It stays out of logs, and is compared in constant time.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    /// A new token: 64 hex digits.
    pub fn random() -> Self {
        Self(hex::encode(random_bytes::<32>()))
    }

    /// A new API key, in the form that older E2B clients insist on.
    pub fn random_api_key() -> Self {
        Self(format!("e2b_{}", hex::encode(random_bytes::<20>())))
    }

    /// The text itself.
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Whether a caller presented exactly this secret.
    pub fn matches(&self, presented: impl AsRef<[u8]>) -> bool {
        self.0.as_bytes().ct_eq(presented.as_ref()).into()
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
