//! Requests and replies of the routes that build templates, and that start sandboxes from images.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{AutoResume, BuildStatus, NewNetwork};
use crate::{LogLevel, image::Credentials};

/// The body of `POST /v3/templates`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct NewTemplate {
    /// `[tenant/]name[:tag]`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The old spelling of `name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    /// More tags for the build.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<Vec<String>>,
    /// Number of vCPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// RAM in MiB.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    /// The root disk in MiB. E2B has no such field.
    #[serde(rename = "diskSizeMB", skip_serializing_if = "Option::is_none")]
    pub disk_size_mb: Option<u32>,
    /// The disk grows until this many MiB are free after the last step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_free_disk_mb: Option<u32>,
    /// The most vCPUs that a create may ask for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_cpu_count: Option<u32>,
    /// The most RAM that a create may ask for.
    #[serde(rename = "maxMemoryMB", skip_serializing_if = "Option::is_none")]
    pub max_memory_mb: Option<u32>,
    /// The key says whose it is, so this is ignored.
    #[serde(rename = "teamID", skip_serializing_if = "Option::is_none")]
    pub team_id: Option<String>,
}

/// The reply of `POST /v3/templates`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct OpenedBuild {
    /// The template, which is new unless it had that name already.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The build, which waits to be started.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// Whether every tenant can use it.
    pub public: bool,
    /// The template's names.
    pub names: Vec<String>,
    /// The tags that the build gets.
    pub tags: Vec<String>,
    /// The names again, for older clients.
    pub aliases: Vec<String>,
}

/// The reply of `GET /templates/{id}/files/{hash}`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct UploadLink {
    /// Whether the tenant has uploaded this hash already.
    pub present: bool,
    /// Takes the archive in a `PUT` with no key.
    pub url: String,
}

/// The body of `POST /v2/templates/{id}/builds/{build}`. It has exactly one of the three `from` fields.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct StartBuild {
    /// An image in a registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image: Option<String>,
    /// What opens that registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image_registry: Option<Credentials>,
    /// A template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_template: Option<String>,
    /// The hash of an upload that is an OCI layout, or the output of `docker save`. E2B has no such field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_archive: Option<String>,
    /// In order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<Vec<BuildStep>>,
    /// Whether to pass over every cached step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub force: Option<bool>,
    /// Left running in the template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_cmd: Option<String>,
    /// Repeated until it succeeds, before the template is captured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_cmd: Option<String>,
    /// Whether commands in its sandboxes get the variables of its `ENV` steps, as in Docker. E2B has no such field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_env: Option<bool>,
    /// The user until a `USER` step, unless the image or the template names one. Unset, `user`. E2B has no such field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_user: Option<String>,
}

/// One step, as clients write it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BuildStep {
    /// `RUN`, `COPY`, `ENV`, `WORKDIR` or `USER`.
    #[serde(rename = "type")]
    pub kind: String,
    /// What they mean depends on the kind.
    #[serde(default)]
    pub args: Vec<String>,
    /// The upload of a `COPY`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files_hash: Option<String>,
    /// Whether to pass over the cache from here on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub force: Option<bool>,
    /// Whether the client uploaded the files anew.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub force_upload: Option<bool>,
    /// How the client packed the files. The archive shows it, so this is ignored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gzip: Option<bool>,
    /// Likewise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolve_symlinks: Option<bool>,
}

/// The reply of `GET /templates/{id}/builds/{build}/status`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BuildInfo {
    /// The template.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The build.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// How far it is.
    pub status: BuildStatus,
    /// The entries again as plain lines, for older clients.
    pub logs: Vec<String>,
    /// The entries after the first `logsOffset`.
    pub log_entries: Vec<BuildLogEntry>,
    /// Why it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<BuildFailure>,
    /// How far a build that runs is. E2B has no such field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<BuildProgress>,
}

/// The reply of `GET /templates/{id}/builds/{build}/logs`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct BuildLogs {
    /// The entries.
    pub logs: Vec<BuildLogEntry>,
}

/// A line of a build's log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct BuildLogEntry {
    /// When it was written.
    pub timestamp: Timestamp,
    /// How much it matters.
    pub level: LogLevel,
    /// The line.
    pub message: String,
    /// `base`, a number from 1, or `finalize`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
}

/// Why a build failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BuildFailure {
    /// The step and the cause.
    pub message: String,
    /// `base`, a number from 1, or `finalize`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    /// The last lines of that step.
    #[serde(default)]
    pub log_entries: Vec<BuildLogEntry>,
}

/// How far a build is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BuildProgress {
    /// `base`, a number from 1, or `finalize`.
    pub step: String,
    /// How many numbered steps it has.
    pub steps: u32,
    /// How many bytes of its images have arrived.
    pub downloaded_bytes: u64,
    /// How many it has to download.
    pub total_bytes: u64,
}

/// The body of `POST /sandboxes-cold`. The fields that it shares with a create mean the same.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewColdSandbox {
    /// The image of its root disk.
    pub image: String,
    /// What opens the registry of that image, and those drives' that are in the same one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_registry: Option<Credentials>,
    /// How long it lives.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// Whether the deadline pauses it instead of killing it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_pause: Option<bool>,
    /// Whether a request wakes it from a pause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_resume: Option<AutoResume>,
    /// Whether envd demands a token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secure: Option<bool>,
    /// Whether it may reach the internet.
    #[serde(alias = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// Network settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NewNetwork>,
    /// Labels, which a list can filter by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, String>>,
    /// Variables for every command.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env_vars: Option<BTreeMap<String, String>>,
    /// Number of vCPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// RAM in MiB.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    /// The root disk in MiB.
    #[serde(rename = "diskSizeMB", skip_serializing_if = "Option::is_none")]
    pub disk_size_mb: Option<u32>,
    /// More drives.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attached_drives: Option<Vec<AttachedDrive>>,
    /// AgentENV's additions to the kernel's command line. Any is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra_boot_args: Option<String>,
    /// AgentENV's input for its extensions. Any is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub custom_extension_params: Option<Value>,
}

/// A drive that holds an image's files.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AttachedDrive {
    /// Tells it from the sandbox's other drives.
    #[serde(rename = "driveID")]
    pub drive_id: String,
    /// Where its files come from.
    pub source: DriveSource,
    /// Unset, true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
    /// Unset, `/mnt/{driveID}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount_path: Option<String>,
    /// The one folder of the image to show.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sub_path: Option<String>,
    /// Its size in MiB.
    #[serde(rename = "diskSizeMB", skip_serializing_if = "Option::is_none")]
    pub disk_size_mb: Option<u32>,
}

/// Where a drive's files come from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct DriveSource {
    /// The image.
    pub image: String,
}
