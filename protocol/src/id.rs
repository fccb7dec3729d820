//! Random ids that are safe in a host name, a path and a header.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

const ID_LEN: usize = 20;
/// 32 symbols, so that five random bits pick one evenly.
const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";

/// Bytes from the kernel's random number generator.
///
/// # Panics
/// If the operating system has none.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system has a random number generator");
    bytes
}

/// Text that cannot be an id.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("a {0} id has 1 to 48 lowercase letters and digits")]
pub struct InvalidId(&'static str);

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $noun:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            /// A new id with 100 random bits.
            pub fn random() -> Self {
                Self(random_bytes::<ID_LEN>().iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect())
            }

            /// The id as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidId;

            fn try_from(text: String) -> Result<Self, InvalidId> {
                let plain = text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit());
                if plain && (1..=48).contains(&text.len()) { Ok(Self(text)) } else { Err(InvalidId($noun)) }
            }
        }

        impl FromStr for $name {
            type Err = InvalidId;

            fn from_str(text: &str) -> Result<Self, InvalidId> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

id!(
    /// Names a sandbox for its whole life.
    SandboxId,
    "sandbox"
);
id!(
    /// Names one VMM process and what it holds. A warm VM has one before it has a sandbox.
    VmId,
    "VM"
);
id!(
    /// Names a runner's data directory, across restarts.
    NodeId,
    "node"
);
id!(
    /// Names a catalog, and the repository and the nodes that belong with it.
    ClusterId,
    "cluster"
);
id!(
    /// Names a snapshot's manifest.
    SnapshotId,
    "snapshot"
);
id!(
    /// Names a sealed layer.
    LayerId,
    "layer"
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_random_id_parses_and_differs_from_the_next() {
        let id = SandboxId::random();
        assert_eq!(id.as_str().len(), 20);
        assert_eq!(id.as_str().parse(), Ok(id.clone()));
        assert_ne!(id, SandboxId::random());
    }

    #[test]
    fn text_that_could_leave_a_path_or_a_host_label_is_no_id() {
        for text in ["", "..", "a/b", "a-b", "A", "é", &"a".repeat(49)] {
            assert!(text.parse::<SandboxId>().is_err(), "{text:?}");
            assert!(serde_json::from_value::<LayerId>(text.into()).is_err(), "{text:?}");
        }
    }
}
