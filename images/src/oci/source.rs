//! From a manifest or an index to an image, wherever its blobs are.

use std::{path::Path, sync::Arc};

use tokio::io::{AsyncWriteExt, BufWriter};

use super::{
    Error, Image, Part, Remote,
    download::cannot_keep,
    files::{Files, Slice, room_in},
    manifest::{Document, MAX_DOCUMENT, candidates, configuration, is_mismatch},
};

/// How many manifests and indexes are read in search of one image. Indexes can nest without end.
const MAX_VISITS: usize = 16;
const WRITE_BUFFER: usize = 1 << 20;

#[derive(Debug, Clone)]
pub(super) enum Source {
    Remote(Arc<Remote>),
    Files { files: Arc<Files>, subject: String },
}

impl Source {
    /// How its errors begin.
    pub(super) fn subject(&self) -> String {
        match self {
            Self::Remote(remote) => format!("cannot pull {}", remote.reference),
            Self::Files { subject, .. } => subject.clone(),
        }
    }

    pub(super) async fn manifest(&self, part: &Part) -> Result<Vec<u8>, Error> {
        match self {
            Self::Remote(remote) => Ok(remote.manifest(&part.name).await?.1),
            Self::Files { files, .. } => files.document(part),
        }
    }

    /// The image for linux/amd64 that a manifest is or that an index leads to.
    pub(super) async fn resolve(&self, digest: String, text: &[u8]) -> Result<Image, Error> {
        let (mut to_visit, mut first_mismatch) = (Vec::new(), None);
        let mut outcome = self.visit(digest, text, &mut to_visit).await;
        for visits in 1.. {
            match outcome {
                Ok(Some(image)) => return Ok(image),
                Ok(None) => {}
                Err(error) if is_mismatch(&error) => drop(first_mismatch.get_or_insert(error)),
                Err(error) => return Err(error),
            }
            let Some((_, part)) = to_visit.pop().filter(|_| visits < MAX_VISITS) else { break };
            let text = self.manifest(&part).await?;
            outcome = self.visit(part.name, &text, &mut to_visit).await;
        }
        let lost = || Error::Refused(format!("its first {MAX_VISITS} manifests and indexes lead to no image"));
        Err(first_mismatch.unwrap_or_else(lost))
    }

    async fn visit(&self, digest: String, text: &[u8], to_visit: &mut Vec<(u8, Part)>) -> Result<Option<Image>, Error> {
        match Document::parse(text)? {
            Document::Index(entries) => {
                to_visit.extend(candidates(&entries)?.into_iter().take(MAX_VISITS).rev());
                Ok(None)
            }
            Document::Manifest { config, layers } => self.image(digest, &self.config(&config).await?, layers).map(Some),
        }
    }

    async fn config(&self, part: &Part) -> Result<Vec<u8>, Error> {
        match self {
            Self::Remote(_) if part.size > MAX_DOCUMENT => {
                Err(Error::Refused(format!("its configuration is over {} MiB", MAX_DOCUMENT >> 20)))
            }
            Self::Remote(remote) => {
                let mut text = Vec::new();
                remote.download(part, &mut text, &|_| ()).await.map_err(|error| error.about("its configuration"))?;
                Ok(text)
            }
            Self::Files { files, .. } => files.document(part),
        }
    }

    pub(super) fn image(&self, digest: String, config: &[u8], parts: Vec<Part>) -> Result<Image, Error> {
        let (config, layers) = configuration(config, &parts)?;
        Ok(Image { digest, config, layers, parts, source: self.clone() })
    }

    pub(super) async fn layer(
        &self,
        part: &Part,
        scratch: &Path,
        on_bytes: &(dyn Fn(u64) + Send + Sync),
    ) -> Result<Slice, Error> {
        match self {
            Self::Remote(remote) => {
                let file = tempfile::tempfile_in(scratch).map_err(cannot_keep)?;
                if part.size > room_in(&file)? {
                    let mib = part.size >> 20;
                    return Err(Error::Unavailable(format!(
                        "its {mib} MiB are over half of the node's free disk space"
                    )));
                }
                let mut sink = BufWriter::with_capacity(WRITE_BUFFER, tokio::fs::File::from_std(file));
                remote.download(part, &mut sink, on_bytes).await?;
                sink.flush().await.map_err(cannot_keep)?;
                Slice::whole(sink.into_inner().into_std().await).map_err(cannot_keep)
            }
            Self::Files { files, .. } => {
                let (files, own) = (files.clone(), part.clone());
                let checked = tokio::task::spawn_blocking(move || files.checked(&own)).await;
                on_bytes(part.size);
                checked.map_err(|error| Error::Unavailable(error.to_string()))?
            }
        }
    }
}
