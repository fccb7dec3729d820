//! Where committed snapshots are kept: named objects in a folder or a bucket. `docs/repository.md` describes them.

mod collect;
mod entries;
mod holds;
mod identity;
mod posix;
mod s3;
mod settings;

use std::{
    fmt,
    ops::Range,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use hotbed_protocol::{Cipher, Secret};
use serde::{Serialize, de::DeserializeOwned};

pub use self::{
    collect::Collector,
    entries::Shelf,
    holds::Holds,
    settings::{Backend, CacheSettings, RepositorySettings},
};
use crate::{Context, Error, snapshot::hash};

pub(crate) const LAYERS: &str = "layers";
const HOLDS: &str = "holds";
const CONDEMNED: &str = "condemned";
const WORKING_SETS: &str = "working-sets";

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LAST_PAUSE: Duration = Duration::from_secs(5);

/// Why one attempt failed.
#[derive(Debug)]
enum Fault {
    /// Another may succeed.
    Passing(String),
    /// Another may bring the right bytes. If none does, the object is lost.
    Damaged(String),
    Lasting(String),
}

/// An object in a listing.
#[derive(Debug)]
struct Listed {
    /// Without its folder.
    name: String,
    modified: SystemTime,
    /// Changes whenever its bytes do.
    version: String,
}

impl Listed {
    fn is_older_than(&self, age: Duration) -> bool {
        self.modified.elapsed().is_ok_and(|elapsed| elapsed > age)
    }
}

/// A backend. A key is `folder/name`. An object is replaced whole or not at all, and every call that begins after a
/// change has returned sees that change.
trait Objects: Send + Sync + fmt::Debug {
    /// Makes whatever must exist before the first write.
    fn prepare(&self) -> Result<(), Error> {
        Ok(())
    }
    /// Returns once the object is durable.
    fn put(&self, key: &str, bytes: &Bytes) -> Result<(), Fault>;
    /// Makes a file that never changes the object, and says whether it could.
    fn link(&self, _key: &str, _file: &Path) -> bool {
        false
    }
    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>, Fault>;
    fn list(&self, folder: &str) -> Result<Vec<Listed>, Fault>;
    /// A missing object is no error.
    fn delete(&self, key: &str) -> Result<(), Fault>;
    /// Removes what writes that never ended have left.
    fn tidy(&self) {}
}

/// A backend, with retries.
#[derive(Debug)]
pub struct Repository {
    objects: Box<dyn Objects>,
    attempts: u32,
    secret_key: Option<Secret>,
    /// The data directory that says which cluster's repository this must be.
    data_dir: Option<PathBuf>,
    location: String,
}

impl Repository {
    /// The repository of the node whose data directory is `data_dir`. It sends nothing, and makes no folder.
    pub fn open(settings: &RepositorySettings, data_dir: &Path) -> Result<Self, Error> {
        let objects: Box<dyn Objects> = match settings.backend {
            Backend::PosixFs => Box::new(posix::Folder(settings.folder(data_dir))),
            Backend::S3 => Box::new(s3::Bucket::open(settings)?),
        };
        let (data_dir, location) = (Some(data_dir.to_owned()), settings.location());
        Ok(Self { objects, attempts: settings.attempts, secret_key: None, data_dir, location })
    }

    /// The same, able to write and read what is encrypted.
    pub fn with_key(self, secret_key: Option<Secret>) -> Self {
        Self { secret_key, ..self }
    }

    /// What encrypts the thing that `label` names.
    pub(crate) fn cipher(&self, label: &str) -> Result<Cipher, Error> {
        let missing = || Error::Repository(format!("{label} is encrypted, and this process has no secret_key"));
        self.secret_key.as_ref().map(|key| Cipher::new(key, label)).ok_or_else(missing)
    }

    /// Opens the bytes that were sealed for the object `key`.
    pub(crate) fn decrypt(&self, key: &str, sealed: &[u8]) -> Result<Vec<u8>, Error> {
        let wrong =
            || Error::damaged(key.as_ref(), "it does not decrypt; every node needs the secret_key that wrote it");
        self.cipher(key)?.open(sealed).ok_or_else(wrong)
    }

    /// A folder that is no node's repository.
    pub(crate) fn in_folder(path: &Path) -> Result<Self, Error> {
        let objects = Box::new(posix::Folder(path.to_owned()));
        objects.prepare()?;
        Ok(Self { objects, attempts: 1, secret_key: None, data_dir: None, location: path.display().to_string() })
    }

    pub(crate) fn put(&self, key: &str, bytes: impl Into<Bytes>) -> Result<(), Error> {
        let bytes = bytes.into();
        self.retry("write", key, || self.objects.put(key, &bytes))
    }

    /// Stores `bytes`, which are those of `file`, without a copy where that is possible.
    pub(crate) fn put_file(&self, key: &str, file: &Path, bytes: Vec<u8>) -> Result<(), Error> {
        if self.objects.link(key, file) { Ok(()) } else { self.put(key, bytes) }
    }

    /// What `check` makes of an object, or of a range of it. Bytes that it finds damaged are fetched again.
    pub(crate) fn get<T>(
        &self,
        key: &str,
        range: Option<Range<u64>>,
        check: impl Fn(Bytes) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let found = self.read(key, range, check)?;
        // Every object is missing from a folder whose filesystem is not mounted.
        if found.is_none() {
            self.check_identity()?;
        }
        Ok(found)
    }

    fn read<T>(
        &self,
        key: &str,
        range: Option<Range<u64>>,
        check: impl Fn(Bytes) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let attempt = || match self.objects.get(key, range.clone())?.map(&check).transpose() {
            Err(Error::Damaged { reason, .. }) => Err(Fault::Damaged(format!("it is damaged: {reason}"))),
            outcome => Ok(outcome),
        };
        self.retry("read", key, attempt)?
    }

    fn list(&self, folder: &str) -> Result<Vec<Listed>, Error> {
        self.retry("list", folder, || self.objects.list(folder))
    }

    fn delete(&self, key: &str) -> Result<(), Error> {
        self.retry("delete", key, || self.objects.delete(key))
    }

    pub(crate) fn put_record(&self, key: &str, record: &impl Serialize) -> Result<(), Error> {
        self.put(key, encode_record(key, record)?)
    }

    pub(crate) fn record<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        self.get(key, None, |bytes| decode_record(key, &bytes))
    }

    fn retry<T>(&self, action: &str, key: &str, attempt: impl Fn() -> Result<T, Fault>) -> Result<T, Error> {
        let (mut tried, mut pause) = (0, FIRST_PAUSE);
        loop {
            tried += 1;
            match attempt() {
                Ok(done) => return Ok(done),
                Err(Fault::Passing(reason) | Fault::Damaged(reason)) if tried < self.attempts => {
                    tracing::debug!("cannot {action} {key} in the repository, and will try again: {reason}");
                    // Nodes that failed together do not come back together.
                    std::thread::sleep(
                        pause.mul_f32(0.75 + f32::from(hotbed_protocol::random_bytes::<1>()[0]) / 512.0),
                    );
                    pause = LAST_PAUSE.min(pause * 2);
                }
                Err(fault) => {
                    let often = if tried > 1 { format!(" in {tried} attempts") } else { String::new() };
                    let explain = |reason| format!("cannot {action} {key}{often}: {reason}");
                    return Err(match fault {
                        Fault::Passing(reason) | Fault::Lasting(reason) => Error::Repository(explain(reason)),
                        Fault::Damaged(reason) => Error::Lost(explain(reason)),
                    });
                }
            }
        }
    }
}

/// JSON after a line with its hash.
pub(crate) fn encode_record(key: &str, record: &impl Serialize) -> Result<String, Error> {
    let json = serde_json::to_string(record).context("encode", key)?;
    Ok(format!("{}\n{json}", hash(&json)))
}

pub(crate) fn decode_record<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T, Error> {
    let whole = first_line(bytes).filter(|(sum, json)| *sum == hash(json).as_bytes());
    let (_, json) = whole.ok_or_else(|| Error::damaged(key.as_ref(), "its checksum does not match"))?;
    serde_json::from_slice(json).map_err(|error| Error::damaged(key.as_ref(), error))
}

/// The first line, and all after it.
fn first_line(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = bytes.iter().position(|&byte| byte == b'\n')?;
    Some((&bytes[..end], &bytes[end + 1..]))
}

#[cfg(test)]
pub(crate) mod tests;
