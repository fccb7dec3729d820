//! API keys. The catalog holds their hashes, and a copy in memory keeps requests off the database.

use std::{
    collections::HashMap,
    fs::{self, File, OpenOptions},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
};

use hotbed_protocol::Secret;
use sha2::{Digest, Sha256};

use crate::{
    OpenError,
    catalog::{Catalog, OPERATOR},
};

/// The catalog's name for the key that the key file holds.
const OWNER_KEY: &str = "owner";

/// Tenants, by the hash of a key.
pub(crate) struct Keys(HashMap<String, Arc<str>>);

impl Keys {
    /// Makes the first key if there is none. A key in `file` that the catalog lacks replaces the one before it.
    pub(crate) async fn open(catalog: &Catalog, file: &Path) -> Result<Self, OpenError> {
        let failed = |source| OpenError::File { path: file.into(), source };
        let mut known = catalog.keys().await?;
        let key = match fs::read_to_string(file) {
            Ok(text) if is_api_key(text.trim()) => Some(Secret::from(text.trim().to_owned())),
            Ok(_) => return Err(OpenError::BadKey(file.into())),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(failed(error)),
            // The file comes first: a crash in between must not leave a hash whose key nobody has.
            Err(_) if known.is_empty() => Some(write_new_key(file).map_err(failed)?),
            Err(_) => None,
        };
        if let Some(hash) = key.map(|key| hash(key.expose().as_bytes()))
            && !known.iter().any(|(known, _)| *known == hash)
        {
            catalog.replace_key(OPERATOR, OWNER_KEY, &hash).await?;
            known = catalog.keys().await?;
        }
        Ok(Self(known.into_iter().map(|(hash, tenant)| (hash, tenant.into())).collect()))
    }

    /// Only hashes are compared, so the time that this takes tells nothing about a key.
    pub(crate) fn tenant_of(&self, key: &[u8]) -> Option<Arc<str>> {
        self.0.get(&hash(key)).cloned()
    }
}

fn hash(key: &[u8]) -> String {
    hex::encode(Sha256::digest(key))
}

fn is_api_key(text: &str) -> bool {
    let lowercase_hex = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    text.strip_prefix("e2b_").is_some_and(|digits| digits.len() == 40 && digits.bytes().all(lowercase_hex))
}

fn write_new_key(path: &Path) -> io::Result<Secret> {
    let key = Secret::random_api_key();
    let draft = path.with_extension("new");
    let mut file = OpenOptions::new().create(true).write(true).truncate(true).mode(0o600).open(&draft)?;
    writeln!(file, "{}", key.expose())?;
    file.sync_all()?;
    fs::rename(&draft, path)?;
    if let Some(dir) = path.parent().filter(|dir| !dir.as_os_str().is_empty()) {
        File::open(dir)?.sync_all()?;
    }
    Ok(key)
}
