//! Values that are stored or sent outside the catalog's care, as text that only `secret_key` opens.

use base64::{Engine, engine::general_purpose::STANDARD};
use hotbed_protocol::{Cipher, Secret};
use serde::{Serialize, de::DeserializeOwned};

#[derive(Clone)]
pub(crate) struct Sealer(pub(crate) Secret);

impl Sealer {
    pub(crate) fn seal(&self, label: &str, value: &impl Serialize) -> String {
        STANDARD.encode(Cipher::new(&self.0, label).seal(serde_json::json!(value).to_string().as_bytes()))
    }

    /// Gives nothing if it was sealed under another key or label.
    pub(crate) fn unseal<T: DeserializeOwned>(&self, label: &str, sealed: &str) -> Option<T> {
        serde_json::from_slice(&Cipher::new(&self.0, label).open(&STANDARD.decode(sealed).ok()?)?).ok()
    }
}
