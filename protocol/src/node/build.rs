//! The call that builds a snapshot.
//!
//! `POST /v1/builds` takes a [`BuildOrder`], and answers 200 with one [`BuildEvent`] on each line. The last is `Built`,
//! `Unchanged` or `Failed`. Hanging up calls the build off, and then there is no snapshot.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::Resources;
use crate::{
    Error, LogLevel, SnapshotId,
    function::FunctionOrder,
    guest::Mount,
    image::{Credentials, Reference},
};

/// Where a runner takes a [`BuildOrder`].
pub const BUILDS_PATH: &str = "/v1/builds";
/// Where the pool manager gives runners what a client uploaded, as `GET {UPLOADS_PATH}/{tenant}/{hash}`.
pub const UPLOADS_PATH: &str = "/internal/v1/uploads";
/// Where a runner asks how to start a built snapshot's guest again, as `GET {RECAPTURES_PATH}/{snapshot}`.
pub const RECAPTURES_PATH: &str = "/internal/v1/recaptures";
/// A build sends an event at least this often.
pub const BUILD_PULSE: Duration = Duration::from_secs(5);
/// The most drives of a guest, beside its root.
pub const MAX_DRIVES: usize = 4;
/// The step that readies the image or the template that a build starts from.
pub const BASE_STEP: &str = "base";
/// The step that starts the guest and captures it.
pub const FINAL_STEP: &str = "finalize";

/// All that goes into a snapshot.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BuildOrder {
    /// The id to give it.
    pub snapshot: SnapshotId,
    /// Whose uploads and cached steps it may use.
    pub tenant: String,
    /// Becomes `E2B_TEMPLATE_ID` for the start command.
    pub template_id: String,
    /// What it starts from.
    pub from: BuildOrigin,
    /// Unset, that of the snapshot that it starts from, or else the node's `guest.vcpus`.
    pub vcpus: Option<u32>,
    /// Likewise.
    pub memory_mib: Option<u32>,
    /// Likewise. A disk never shrinks.
    pub disk_mib: Option<u32>,
    /// The disk grows until this much is free after the last step.
    pub min_free_disk_mib: u32,
    /// Added to those of the snapshot that it starts from.
    pub drives: Vec<DriveOrder>,
    /// In order. A failure names a step by its place here, from 1.
    pub steps: Vec<Step>,
    /// Whether the variables of its `Env` steps are also those of every command in its sandboxes.
    pub keep_env: bool,
    /// Left running in the snapshot. Unset, that of the snapshot that it starts from.
    pub start: Option<String>,
    /// Repeated until it succeeds, before the capture.
    pub ready: Option<String>,
    /// The [`Built::fingerprint`] of an earlier build. If its images are still the same, nothing is built.
    pub unless: Option<String>,
    /// Makes it a version of a function, in place of `start` and `ready`.
    #[serde(default)]
    pub function: Option<FunctionOrder>,
}

/// What a build starts from.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BuildOrigin {
    /// An OCI image.
    Image {
        /// Where it is.
        source: ImageSource,
        /// The default user, unless the image names one.
        user: String,
        /// Whether to install sudo, curl, git and CA certificates where they are missing.
        install_tools: bool,
        /// Whether to do that again although it is cached, and every step after it.
        force: bool,
    },
    /// The disks of a snapshot.
    Snapshot {
        /// Which one. Unset, the node's own `base`.
        id: Option<SnapshotId>,
        /// Its default user.
        user: String,
        /// Its default folder.
        workdir: Option<String>,
    },
}

/// Where an image is.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ImageSource {
    /// In a registry.
    Registry {
        /// Its name.
        reference: Reference,
        /// The client's own. Unset, the node's for that registry, if it has any.
        credentials: Option<Credentials>,
        /// Whether the operator named it, so that it may be on a private address.
        trusted: bool,
    },
    /// In the tenant's upload with this hash: an archive of an OCI layout, or from `docker save`.
    Upload(String),
    /// In such an archive or layout on the runner's host. Only the operator's settings can name one.
    Path(PathBuf),
}

/// A drive that holds an image's files.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DriveOrder {
    /// Where the image is.
    pub source: ImageSource,
    /// Where the guest sees it.
    pub mount: Mount,
    /// Unset, a read-only drive is as large as its files need, and another is as large as `guest.disk_mib`.
    pub size_mib: Option<u32>,
}

/// One step of a build.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    /// What it does.
    pub action: Action,
    /// Whether to do it again although it is cached, and every step after it.
    pub force: bool,
}

/// What a step does.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Runs a command in a shell.
    Run {
        /// The command.
        command: String,
        /// Unset, the current user.
        user: Option<String>,
    },
    /// Copies files from an upload.
    Copy(CopyFiles),
    /// Sets variables, in order. `$NAME` and `${NAME}` in a value stand for earlier ones.
    Env(Vec<(String, String)>),
    /// Changes the current folder, and makes it if it is missing.
    Workdir(String),
    /// Changes the current user, and adds them if they are missing.
    User(String),
}

/// What a `COPY` says.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyFiles {
    /// The hash of the tenant's upload: a tar, gzipped or not, whose names are relative to the build's context.
    pub upload: String,
    /// The path or the glob that picked the files.
    pub source: String,
    /// Where they go. With a `/` at its end, into that folder.
    pub destination: String,
    /// `user` or `user:group`. Unset, the current user.
    pub owner: Option<String>,
    /// Unset, each keeps its own.
    pub mode: Option<u32>,
}

/// News of a build.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BuildEvent {
    /// What follows belongs to this step: [`BASE_STEP`], a number, or [`FINAL_STEP`].
    Step(String),
    /// A line of its log, which is safe to print.
    Log {
        /// How much it matters.
        level: LogLevel,
        /// The line.
        message: String,
    },
    /// How many of the bytes that it has to download have arrived.
    Progress {
        /// So far.
        done: u64,
        /// In all.
        total: u64,
    },
    /// It goes on, with nothing to say.
    Pulse,
    /// The snapshot is committed.
    Built(Built),
    /// [`BuildOrder::unless`] holds.
    Unchanged,
    /// The last step that was named has failed.
    Failed(Error),
}

/// What a build made.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Built {
    /// The size of its guest.
    pub resources: Resources,
    /// The user of a request that names none.
    pub default_user: String,
    /// The folder of a request that names none.
    pub default_workdir: Option<String>,
    /// Stands for the exact images that went into it.
    pub fingerprint: String,
}
