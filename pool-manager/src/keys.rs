//! API keys. The catalog holds their hashes, and a copy in memory keeps requests off the database. A change is made to
//! both before it is answered.

use std::{
    collections::HashMap,
    fs::{self, File, OpenOptions},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use axum::http::StatusCode;
use hotbed_protocol::{Secret, api::NewKey, random_bytes};
use parking_lot::RwLock;
use sha2::{Digest, Sha256};

use crate::{
    Manager, OpenError,
    catalog::{self, Catalog, Key, OPERATOR},
    error::{ApiError, Result},
};

/// The name of the key that the key file holds.
const OWNER_KEY: &str = "owner";
const MAX_KEYS_OF_A_TENANT: usize = 100;
const MAX_NAME_BYTES: usize = 128;
/// How much of a key's end is kept, so that a key that turns up somewhere can be found in the list.
const SHOWN_CHARS: usize = 4;

pub(crate) struct Keys {
    file: PathBuf,
    by_hash: RwLock<HashMap<String, Arc<Key>>>,
}

impl Keys {
    /// Makes the first key if there is none. A new key in `file` replaces the one that was there before.
    pub(crate) async fn open(catalog: &Catalog, file: &Path) -> Result<Self, OpenError> {
        let failed = |source| OpenError::File { path: file.into(), source };
        let by_hash = catalog.keys().await?.into_iter().map(|key| (key.hash.clone(), Arc::new(key))).collect();
        let keys = Self { file: file.into(), by_hash: RwLock::new(by_hash) };
        let secret = match fs::read_to_string(file) {
            Ok(text) if is_api_key(text.trim()) => Secret::from(text.trim().to_owned()),
            Ok(_) => return Err(OpenError::BadKey(file.into())),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(failed(error)),
            // The file comes first: a crash in between must not leave a hash whose key nobody has.
            Err(_) if keys.all(Some(OPERATOR)).is_empty() => write_new_key(file).map_err(failed)?,
            Err(_) => return Ok(keys),
        };
        match keys.find(secret.expose().as_bytes()) {
            Some(known) if &*known.tenant != OPERATOR => return Err(OpenError::TenantsKey(file.into())),
            Some(known) if known.created_by.is_none() => {}
            // Its successor is in another pool manager's directory.
            None if catalog.is_shared() && catalog.is_retired(&hash(secret.expose().as_bytes())).await? => {}
            _ => keys.replace_owner(catalog, &secret).await?,
        }
        Ok(keys)
    }

    /// Only hashes are compared, so the time that this takes tells nothing about a key.
    pub(crate) fn find(&self, key: &[u8]) -> Option<Arc<Key>> {
        self.with_hash(&hash(key))
    }

    pub(crate) fn with_hash(&self, hash: &str) -> Option<Arc<Key>> {
        self.by_hash.read().get(hash).cloned()
    }

    /// One tenant's keys, or everyone's.
    pub(crate) fn all(&self, tenant: Option<&str>) -> Vec<Arc<Key>> {
        self.by_hash.read().values().filter(|key| tenant.is_none_or(|tenant| *key.tenant == *tenant)).cloned().collect()
    }

    /// For a tenant that the catalog no longer has.
    pub(crate) fn forget_tenant(&self, tenant: &str) {
        self.by_hash.write().retain(|_, key| *key.tenant != *tenant);
    }

    /// A call that waited for its turn must not act for a key that was revoked meanwhile.
    pub(crate) fn still_valid(&self, key: &Key) -> Result<()> {
        if self.by_hash.read().contains_key(&key.hash) { Ok(()) } else { Err(not_valid()) }
    }

    async fn replace_owner(&self, catalog: &Catalog, secret: &Secret) -> sqlx::Result<()> {
        let key = record(secret, OPERATOR, OWNER_KEY, None);
        catalog.replace_owner_key(&key).await?;
        let mut by_hash = self.by_hash.write();
        by_hash.retain(|_, key| key.created_by.is_some());
        by_hash.insert(key.hash.clone(), Arc::new(key));
        Ok(())
    }
}

impl Key {
    pub(crate) fn is_operator(&self) -> bool {
        &*self.tenant == OPERATOR
    }

    /// Fails in the same way whether or not the tenant exists.
    pub(crate) fn may_manage(&self, tenant: &str) -> Result<()> {
        if self.is_operator() || *self.tenant == *tenant {
            Ok(())
        } else {
            Err(needs_operator("act for another tenant"))
        }
    }
}

impl Manager {
    pub(crate) async fn create_key(&self, caller: &Key, new: NewKey) -> Result<(Arc<Key>, Secret)> {
        let (tenant, name) = (new.tenant.as_deref().unwrap_or(&caller.tenant), new.name.unwrap_or_default());
        caller.may_manage(tenant)?;
        check_name(&name)?;
        let _administering = self.administering.lock().await;
        self.keys.still_valid(caller)?;
        self.tenants.get(tenant)?;
        if self.keys.all(Some(tenant)).len() >= MAX_KEYS_OF_A_TENANT {
            let message = format!("tenant {tenant:?} has {MAX_KEYS_OF_A_TENANT} keys, which is the limit; revoke one");
            return Err(ApiError::new(StatusCode::CONFLICT, message));
        }
        let secret = Secret::random_api_key();
        let key = Arc::new(record(&secret, tenant, &name, Some(caller)));
        self.catalog.add_key(&key).await?;
        self.keys.by_hash.write().insert(key.hash.clone(), key.clone());
        Ok((key, secret))
    }

    /// The key of the data directory gets a successor there, so the operator is never left without one.
    pub(crate) async fn revoke_key(&self, caller: &Key, id: &str) -> Result<()> {
        let _administering = self.administering.lock().await;
        self.keys.still_valid(caller)?;
        let key = self.keys.all(None).into_iter().find(|key| key.id == id && caller.may_manage(&key.tenant).is_ok());
        // The text is not quoted, since it may be the key itself.
        let key = key.ok_or_else(|| ApiError::not_found("no key has that id; GET /keys lists each with its keyID"))?;
        if key.created_by.is_some() {
            self.catalog.delete_key(id).await?;
            self.keys.by_hash.write().remove(&key.hash);
            self.functions.changes.announce(&key.tenant).await;
            return Ok(());
        }
        let file = self.keys.file.clone();
        let written = tokio::task::spawn_blocking(move || write_new_key(&file)).await.map_err(io::Error::other);
        let secret = written.flatten().map_err(|error| {
            let message =
                format!("the key stays, since its successor cannot be written to the data directory: {error}");
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message)
        })?;
        self.keys.replace_owner(&self.catalog, &secret).await?;
        self.functions.changes.announce(OPERATOR).await;
        Ok(())
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    if name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        return Err(ApiError::invalid(format!(
            "name must be at most {MAX_NAME_BYTES} bytes, with no control character"
        )));
    }
    Ok(())
}

pub(crate) fn not_valid() -> ApiError {
    unauthenticated("the API key is not valid")
}

pub(crate) fn unauthenticated(problem: &str) -> ApiError {
    let message =
        format!("{problem}; `hotbed env` prints the operator's as E2B_API_KEY, and `hotbed key create` makes others");
    ApiError::new(StatusCode::UNAUTHORIZED, message)
}

pub(crate) fn needs_operator(what: &str) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, format!("only an operator's key may {what}"))
}

fn record(secret: &Secret, tenant: &str, name: &str, maker: Option<&Key>) -> Key {
    let text = secret.expose();
    Key {
        id: hex::encode(random_bytes::<8>()),
        hash: hash(text.as_bytes()),
        tenant: tenant.into(),
        name: name.into(),
        ends_with: text[text.len() - SHOWN_CHARS..].into(),
        created_by: maker.map(|key| key.id.clone()),
        created_at: catalog::now(),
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
