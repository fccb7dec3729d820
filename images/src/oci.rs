//! OCI images, from registries, layouts and the archives of `docker save`.

mod archive;
mod auth;
mod blob;
mod client;
mod download;
mod ecr;
mod files;
mod manifest;
#[cfg(test)]
pub(crate) mod mock;
mod remote;
mod retry;
mod settings;
mod source;
#[cfg(test)]
mod tests;

use std::{fs::File, path::Path, sync::Arc};

use hotbed_protocol::image::{Credentials, Reference};

pub use self::{
    blob::{Blob, decompress},
    client::Registries,
    settings::RegistrySettings,
};
pub(crate) use self::{download::Sink, manifest::Part, remote::Remote, retry::Failure};
use self::{files::Files, source::Source};
use crate::overlaybd;

/// Why an image cannot be had.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The image is missing or malformed. A retry does not help.
    #[error("{0}")]
    Refused(String),
    /// A login, a certificate or a setting is in the way. A retry helps once somebody has put that right.
    #[error("{0}")]
    Denied(String),
    /// Its registry sent wrong bytes at every attempt.
    #[error("{0}")]
    Damaged(String),
    /// Its registry failed, also after retries.
    #[error("{0}")]
    Unavailable(String),
}

impl Error {
    /// The same error, with what it is about in front.
    pub(crate) fn about(self, subject: impl std::fmt::Display) -> Self {
        match self {
            Self::Refused(cause) => Self::Refused(format!("{subject}: {cause}")),
            Self::Denied(cause) => Self::Denied(format!("{subject}: {cause}")),
            Self::Damaged(cause) => Self::Damaged(format!("{subject}: {cause}")),
            Self::Unavailable(cause) => Self::Unavailable(format!("{subject}: {cause}")),
        }
    }
}

/// Text from a registry or an archive, cut short and without control characters, as an error may quote it.
pub(crate) fn quote(text: &str) -> String {
    text.chars().take(200).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

impl Registries {
    /// Reads the manifest and the configuration for linux/amd64. Only a `trusted` name may be on any private address.
    pub async fn open(
        &self,
        reference: &Reference,
        credentials: Option<&Credentials>,
        trusted: bool,
    ) -> Result<Image, Error> {
        let remote = Arc::new(Remote::new(self, reference, credentials, trusted));
        let source = Source::Remote(remote.clone());
        let image = async {
            let (digest, top) = remote.manifest(reference.version()).await?;
            source.resolve(digest, &top).await
        };
        image.await.map_err(|error| error.about(source.subject()))
    }
}

/// What an image says of its commands.
#[derive(Debug, Clone, Default)]
pub struct Config {
    /// Its variables, in order.
    pub env: Vec<(String, String)>,
    /// A name or a number, perhaps with a group.
    pub user: Option<String>,
    /// Where they start.
    pub workdir: Option<String>,
    /// Its `ENTRYPOINT`.
    pub entrypoint: Vec<String>,
    /// Its `CMD`.
    pub args: Vec<String>,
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
    /// What it says of its commands.
    pub config: Config,
    /// The lowest first.
    pub layers: Vec<Layer>,
    /// Where each layer is in `source`.
    parts: Vec<Part>,
    source: Source,
}

impl Image {
    /// Reads an OCI layout's folder, or an archive as [`Self::from_archive`] does. It blocks.
    pub fn from_path(path: &Path, scratch: &Path) -> Result<Self, Error> {
        archive::read(format!("cannot read the image in {}", path.display()), || {
            let file = File::open(path).map_err(|error| Error::Refused(error.to_string()))?;
            if path.is_dir() { Ok(Files::Folder(path.into())) } else { Files::index(file, scratch) }
        })
    }

    /// Reads a tar, compressed or not, of an OCI layout or from `docker save`. Files in the folder `scratch` have no
    /// names. It blocks.
    pub fn from_archive(archive: File, scratch: &Path) -> Result<Self, Error> {
        archive::read("cannot read the image's archive".into(), || Files::index(archive, scratch))
    }

    /// What it takes to read it on demand, if its layers are overlaybd's. They cannot be fetched then.
    pub async fn overlaybd(&self) -> Result<Option<overlaybd::Descriptor>, Error> {
        let descriptor = async {
            match (overlaybd::layers_of(&self.parts)?, &self.source) {
                (None, _) => Ok(None),
                (Some(parts), Source::Remote(remote)) => overlaybd::describe(remote, &parts).await.map(Some),
                (Some(_), Source::Files { .. }) => {
                    Err(Error::Refused("overlaybd layers are read from a registry; push the image to one".into()))
                }
            }
        };
        descriptor.await.map_err(|error| error.about(self.source.subject()))
    }

    /// Gets a layer, checked against its digest, into a file with no name in the folder `scratch`. `on_bytes` is told
    /// how many more of [`Layer::size`] have arrived.
    pub async fn fetch(
        &self,
        layer: usize,
        scratch: &Path,
        on_bytes: &(dyn Fn(u64) + Send + Sync),
    ) -> Result<Blob, Error> {
        let subject = format!("{}: layer {} of {}", self.source.subject(), layer + 1, self.layers.len());
        let Some((part, layer)) = self.parts.get(layer).zip(self.layers.get(layer)) else {
            return Err(Error::Refused("there is no such layer".into()).about(subject));
        };
        match self.source.layer(part, scratch, on_bytes).await {
            Ok(stored) => Ok(Blob { stored, diff_id: layer.diff_id.clone(), subject }),
            Err(error) => Err(error.about(subject)),
        }
    }
}
