//! OCI images, from registries, layouts and the archives of `docker save`.
#![allow(unused_variables, missing_docs, clippy::all)] // SEAM: the bodies are to be written.

mod settings;

use std::{fs::File, io::Write, path::Path};

use hotbed_protocol::image::{Credentials, Reference};

pub use self::settings::RegistrySettings;
use crate::overlaybd;

/// Why an image cannot be had.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The image is missing, refused or malformed. A retry does not help.
    #[error("{0}")]
    Refused(String),
    /// Its registry failed, also after retries.
    #[error("{0}")]
    Unavailable(String),
}

/// A node's way to registries. Clones share their connections.
#[derive(Debug, Clone)]
pub struct Registries;

impl Registries {
    /// It sends nothing.
    pub fn new(settings: &RegistrySettings) -> Result<Self, Error> {
        Ok(Self)
    }

    /// Reads the manifest and the configuration for linux/amd64. Only a `trusted` name may be on any private address.
    pub async fn open(
        &self,
        reference: &Reference,
        credentials: Option<&Credentials>,
        trusted: bool,
    ) -> Result<Image, Error> {
        Err(Error::Refused("SEAM".into()))
    }
}

/// What an image says of its commands.
#[derive(Debug, Clone, Default)]
pub struct Config {
    pub env: Vec<(String, String)>,
    pub user: Option<String>,
    pub workdir: Option<String>,
}

/// One layer of an image.
#[derive(Debug, Clone)]
pub struct Layer {
    /// The digest of its plain tar, which [`Blob::unpack`] checks.
    pub diff_id: String,
    /// Its size as it is stored.
    pub size: u64,
}

/// An image for linux/amd64.
#[derive(Debug)]
pub struct Image {
    /// Stands for its layers and its configuration.
    pub digest: String,
    pub config: Config,
    /// The lowest first.
    pub layers: Vec<Layer>,
}

impl Image {
    /// Reads an OCI layout's folder, or an archive as [`Self::from_archive`] does. It blocks.
    pub fn from_path(path: &Path, scratch: &Path) -> Result<Self, Error> {
        Err(Error::Refused("SEAM".into()))
    }

    /// Reads a tar, compressed or not, of an OCI layout or from `docker save`. Files in the folder `scratch` have no
    /// names. It blocks.
    pub fn from_archive(archive: File, scratch: &Path) -> Result<Self, Error> {
        Err(Error::Refused("SEAM".into()))
    }

    /// What it takes to read it on demand, if its layers are overlaybd's. They cannot be fetched then.
    pub async fn overlaybd(&self) -> Result<Option<overlaybd::Descriptor>, Error> {
        Ok(None)
    }

    /// Gets a layer, checked against its digest, into a file with no name in the folder `scratch`. `on_bytes` is told
    /// how many more of [`Layer::size`] have arrived.
    pub async fn fetch(
        &self,
        layer: usize,
        scratch: &Path,
        on_bytes: &(dyn Fn(u64) + Send + Sync),
    ) -> Result<Blob, Error> {
        Err(Error::Refused("SEAM".into()))
    }
}

/// A layer on this node, as it was stored.
#[derive(Debug)]
pub struct Blob;

impl Blob {
    /// Writes its plain tar to `out`, and then fails unless that had its `diff_id`. It blocks.
    pub fn unpack(self, out: &mut dyn Write) -> Result<(), Error> {
        Err(Error::Refused("SEAM".into()))
    }
}

/// Writes an archive to `out`, without its gzip or zstd if it has either. It blocks.
pub fn decompress(archive: File, out: &mut dyn Write) -> Result<(), Error> {
    Err(Error::Refused("SEAM".into()))
}
