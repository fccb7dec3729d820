//! The archives that clients upload for their builds, as `{tenant}/{hash}` in one folder.
//!
//! The hash is the client's word for what is in the archive, so tenants share none. A file's time is its last use.

mod intake;
mod ledger;

use std::{
    collections::HashMap,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use axum::http::StatusCode;
use hotbed_protocol::{Secret, image::is_hash};
use jiff::Timestamp;
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use self::ledger::Ledger;
use crate::error::{ApiError, Result};

pub(crate) struct Uploads {
    path: PathBuf,
    /// The bytes that one tenant's may take.
    most: u64,
    signing_key: [u8; 32],
    folders: Mutex<HashMap<String, Arc<Folder>>>,
}

/// One tenant's uploads. Its files change only under the lock.
struct Folder {
    path: PathBuf,
    ledger: Mutex<Ledger>,
}

/// What a link allows.
pub(crate) struct Grant<'a> {
    pub(crate) tenant: &'a str,
    /// Tells the tenant from a later one of the same name.
    pub(crate) tenant_since: Timestamp,
    pub(crate) hash: &'a str,
    /// In Unix seconds.
    pub(crate) expires: i64,
}

/// Keeps uploads for a build, until it is dropped.
pub(super) struct Pins(Arc<Folder>, Vec<String>);

impl Uploads {
    /// Removes what was arriving when the pool manager last stopped.
    pub(super) fn open(path: &Path, most: u64, cluster_token: &Secret) -> io::Result<Self> {
        let signing_key = blake3::derive_key("Hotbed upload links, version 1", cluster_token.expose().as_bytes());
        let uploads = Self { path: path.into(), most, signing_key, folders: Mutex::default() };
        let tenants = match fs::read_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(uploads),
            tenants => tenants?,
        };
        for tenant in tenants {
            let folder = uploads.folder(&tenant?.file_name().to_string_lossy());
            for entry in folder.path.is_dir().then(|| fs::read_dir(&folder.path)).transpose()?.into_iter().flatten() {
                let entry = entry?;
                let (name, about) = (entry.file_name().to_string_lossy().into_owned(), entry.metadata()?);
                if is_hash(&name) {
                    folder.ledger.lock().add(&name, about.len(), about.modified()?.try_into().unwrap_or_default());
                } else if about.is_file() {
                    fs::remove_file(entry.path())?;
                }
            }
        }
        Ok(uploads)
    }

    /// It compares in constant time.
    pub(crate) fn sign(&self, grant: &Grant<'_>) -> blake3::Hash {
        let Grant { tenant, tenant_since, hash, expires } = grant;
        blake3::keyed_hash(
            &self.signing_key,
            serde_json::json!([tenant, tenant_since, hash, expires]).to_string().as_bytes(),
        )
    }

    /// Whether the tenant has the upload, which counts as a use.
    pub(crate) async fn has(&self, tenant: &str, hash: &str) -> Result<bool> {
        let (folder, hash) = (self.folder(tenant), hash.to_owned());
        blocking(move || folder.touch(&mut folder.ledger.lock(), &hash).map_err(failed)).await
    }

    /// Takes the hashes, each with the words for who needs it.
    pub(super) async fn pin(&self, tenant: &str, needed: Vec<(String, String)>) -> Result<Pins> {
        let mut pins = Pins(self.folder(tenant), Vec::new());
        let pin = move || {
            for (needer, hash) in needed {
                let mut ledger = pins.0.ledger.lock();
                pins.0.touch(&mut ledger, &hash).map_err(failed)?;
                let missing = || {
                    ApiError::invalid(format!(
                        "{needer} needs the files with the hash {hash}, which have not been uploaded"
                    ))
                };
                ledger.files.get_mut(&hash).ok_or_else(missing)?.pins += 1;
                pins.1.push(hash);
            }
            Ok(pins)
        };
        blocking(pin).await
    }

    pub(crate) async fn read(&self, tenant: &str, hash: &str) -> io::Result<tokio::fs::File> {
        let folder = self.folders.lock().get(tenant).filter(|_| is_hash(hash)).cloned();
        tokio::fs::File::open(folder.ok_or(io::ErrorKind::NotFound)?.path.join(hash)).await
    }

    /// Deletes those that were last used before `time`, and before their tenant opened a build that is not started.
    pub(super) async fn prune(&self, time: Timestamp, open_since: impl Fn(&str) -> Option<Timestamp>) {
        let folders = self.folders.lock().clone();
        for (tenant, folder) in folders {
            let time = open_since(&tenant).map_or(time, |opened| opened.min(time));
            let prune = move || {
                let mut ledger = folder.ledger.lock();
                ledger.spare(time).iter().try_for_each(|(hash, _)| folder.delete(&mut ledger, hash)).map_err(failed)
            };
            if let Err(error) = blocking(prune).await {
                tracing::warn!("cannot prune the uploads of tenant {tenant}: {}", error.message);
            }
        }
    }

    pub(crate) async fn forget_tenant(&self, tenant: &str) {
        let Some(folder) = self.folders.lock().remove(tenant) else { return };
        if let Err(error) = tokio::fs::remove_dir_all(&folder.path).await
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!("cannot remove {}: {error}", folder.path.display());
        }
    }

    fn folder(&self, tenant: &str) -> Arc<Folder> {
        let new = || Arc::new(Folder { path: self.path.join(tenant), ledger: Mutex::default() });
        self.folders.lock().entry(tenant.into()).or_insert_with(new).clone()
    }
}

impl Folder {
    fn draft(&self) -> io::Result<NamedTempFile> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        NamedTempFile::new_in(&self.path)
    }

    /// False if there is no such upload, which may be because someone has removed its file.
    fn touch(&self, ledger: &mut Ledger, hash: &str) -> io::Result<bool> {
        let Some(upload) = ledger.files.get_mut(hash) else { return Ok(false) };
        upload.used_at = Timestamp::now();
        match File::open(self.path.join(hash)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(ledger.remove(hash).is_none()),
            file => file?.set_modified(upload.used_at.into()).map(|()| true),
        }
    }

    fn delete(&self, ledger: &mut Ledger, hash: &str) -> io::Result<()> {
        match fs::remove_file(self.path.join(hash)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => ledger.remove(hash),
        };
        Ok(())
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        let mut ledger = self.0.ledger.lock();
        for hash in &self.1 {
            if let Some(upload) = ledger.files.get_mut(hash) {
                upload.pins = upload.pins.saturating_sub(1);
            }
        }
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| failed(io::Error::other(error)))?
}

fn failed(error: io::Error) -> ApiError {
    let is_full = error.kind() == io::ErrorKind::StorageFull;
    let status = if is_full { StatusCode::INSUFFICIENT_STORAGE } else { StatusCode::INTERNAL_SERVER_ERROR };
    ApiError::new(status, format!("cannot keep an upload: {error}"))
}
