//! Builds: their queue, their logs, and what clients upload for them.
//!
//! The catalog has each build from its opening. What it is to do lives only in its job, since that may hold a
//! registry's credentials. So a build that was started does not outlive the pool manager.

mod cold;
mod derived;
mod flow;
mod images;
mod jobs;
mod journal;
mod origin;
mod queue;
mod recapture;
mod run;
mod settings;
mod status;
mod steps;
mod tidy;
mod uploads;
mod version;

use std::path::Path;

use hotbed_protocol::Secret;

pub use self::settings::BuildSettings;
pub(crate) use self::{
    cold::Cold,
    derived::Launch,
    status::LogQuery,
    steps::command,
    uploads::{Grant, Uploads},
};
use self::{images::ImageMap, jobs::Jobs, queue::Queue};
use crate::OpenError;

/// The folder in the data directory that holds uploads.
const UPLOADS_DIR: &str = "uploads";

pub(crate) struct Builds {
    settings: BuildSettings,
    images: ImageMap,
    queue: Queue,
    pub(crate) jobs: Jobs,
    pub(crate) uploads: Uploads,
}

impl Builds {
    pub(crate) fn open(settings: BuildSettings, data_dir: &Path, cluster_token: &Secret) -> Result<Self, OpenError> {
        let path = data_dir.join(UPLOADS_DIR);
        let uploads = Uploads::open(&path, u64::from(settings.max_uploads_mib) << 20, cluster_token);
        Ok(Self {
            images: ImageMap::new(&settings.images).map_err(OpenError::Settings)?,
            uploads: uploads.map_err(|source| OpenError::File { path, source })?,
            queue: Queue::default(),
            jobs: Jobs::default(),
            settings,
        })
    }
}
