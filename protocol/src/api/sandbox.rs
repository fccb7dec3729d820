//! Requests and replies of the sandbox routes. Timeouts are in seconds.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Network, NewNetwork, present};
use crate::{
    LogEntry, Metric, SandboxId, Secret,
    node::{Durability, PauseCause},
};

/// The body of `POST /v2/sandboxes` and `POST /sandboxes`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewSandbox {
    /// A template's id, `name`, `name:tag` or `name:{buildID}`.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// How long it lives.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// Labels, which a list can filter by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, String>>,
    /// Variables for every command.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env_vars: Option<BTreeMap<String, String>>,
    /// Whether envd demands a token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secure: Option<bool>,
    /// Whether it may reach the internet.
    #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// Network settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NewNetwork>,
    /// Whether the deadline pauses it instead of killing it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_pause: Option<bool>,
    /// Whether such a pause keeps its memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_pause_memory: Option<bool>,
    /// Whether a request wakes it from a pause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_resume: Option<AutoResume>,
    /// How long any pause of it is kept. Null, unlike no key, is until it is deleted.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub paused_retention_seconds: Option<Option<u64>>,
    /// Number of vCPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// RAM in MiB.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    /// Volumes to mount.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_mounts: Option<Vec<Value>>,
    /// MCP servers. The SDK starts them itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mcp: Option<Map<String, Value>>,
    /// Workload identity tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iam: Option<Map<String, Value>>,
}

/// Whether a request wakes a paused sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct AutoResume {
    /// Whether it does.
    pub enabled: bool,
}

/// The body of `POST /v2/sandboxes/{id}/connect` and `POST /sandboxes/{id}/connect`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Connect {
    /// The sandbox lives at least this much longer. With 0 a running one keeps its deadline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// Whether a paused sandbox gets its memory back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// Number of vCPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// RAM in MiB.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
}

/// The body of `POST /sandboxes/{id}/timeout`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct SetTimeout {
    /// The sandbox ends this long from now, which may be sooner than before.
    pub timeout: u32,
}

/// The body of `POST /sandboxes/{id}/refreshes`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Refresh {
    /// The sandbox lives at least this much longer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration: Option<u32>,
}

/// The reply of create and connect: what a client needs to reach a sandbox.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    /// Its id.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: SandboxId,
    /// Its template's id.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// Its template's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    /// The node that runs it.
    #[serde(rename = "clientID")]
    pub client_id: String,
    /// The version by which clients unlock envd's features.
    pub envd_version: String,
    /// The token that envd demands, if it demands one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<Secret>,
    /// The token that its other ports demand, if they are not public.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic_access_token: Option<Secret>,
    /// The domain under which its ports are served, if the operator set one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    /// Number of vCPUs.
    pub cpu_count: u32,
    /// RAM in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
}

/// The reply of `GET /sandboxes/{id}`, and, without the tokens, an entry of a list.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SandboxDetail {
    /// What a create tells.
    #[serde(flatten)]
    pub sandbox: Sandbox,
    /// Whether it runs.
    pub state: SandboxState,
    /// When it was created.
    pub started_at: Timestamp,
    /// Its deadline, or when it was paused.
    pub end_at: Timestamp,
    /// The root disk in MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    /// Its labels.
    #[serde(default)]
    pub metadata: BTreeMap<String, String>,
    /// What its create, or the last change of its network, asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// Its other network settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// What its deadline does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lifecycle: Option<Lifecycle>,
    /// How long it is kept while paused. Clients demand the key even when it is null.
    pub paused_retention_seconds: Option<u64>,
    /// When it is deleted, if it is paused. Clients demand the key even when it is null.
    pub expires_at: Option<Timestamp>,
    /// The sandbox that it was forked from.
    #[serde(rename = "parentSandboxID", skip_serializing_if = "Option::is_none")]
    pub parent_sandbox_id: Option<SandboxId>,
    /// Why it is paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_cause: Option<PauseCause>,
    /// What its pause keeps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_mode: Option<PauseMode>,
    /// Whether envd failed to answer as its pause began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_unresponsive_at_pause: Option<bool>,
    /// How safe its pause is so far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durability: Option<Durability>,
    /// Why its pause cannot be saved, or read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durability_error: Option<String>,
    /// The bytes on disk that its pause adds to its template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stored_bytes: Option<u64>,
    /// What it is waiting for, if it cannot go on: the repository, room on its host's disk, its VMM or its node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stalled: Option<String>,
}

impl SandboxDetail {
    /// The same, fit for a list or a log.
    pub fn without_tokens(self) -> Self {
        Self { sandbox: Sandbox { envd_access_token: None, traffic_access_token: None, ..self.sandbox }, ..self }
    }
}

/// What a pause keeps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum PauseMode {
    /// The memory and the disk.
    Full,
    /// The disk alone.
    Filesystem,
}

/// Whether a sandbox runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum SandboxState {
    /// It does.
    Running,
    /// It is saved, and can be resumed.
    Paused,
}

/// What happens to a sandbox that nobody tends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    /// Whether a request wakes it from a pause.
    pub auto_resume: bool,
    /// What its deadline does.
    pub on_timeout: OnTimeout,
}

/// What a deadline does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum OnTimeout {
    /// Ends the sandbox.
    Kill,
    /// Pauses it.
    Pause,
}

/// The reply of `GET /sandboxes/metrics`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct MetricsBySandbox {
    /// The newest sample of each sandbox that runs and has one.
    pub sandboxes: BTreeMap<SandboxId, Metric>,
}

/// The reply of `GET /sandboxes/{id}/logs`: the same entries in two forms.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Logs {
    /// The entries as text.
    pub logs: Vec<LogLine>,
    /// The entries.
    pub log_entries: Vec<LogEntry>,
}

/// A log entry as text.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct LogLine {
    /// When it happened.
    pub timestamp: Timestamp,
    /// A JSON object of the entry's level, message and fields.
    pub line: String,
}

/// The reply of `GET /v2/sandboxes/{id}/logs`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct LogsV2 {
    /// The entries.
    pub logs: Vec<LogEntry>,
}
