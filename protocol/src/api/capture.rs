//! Requests and replies of the routes that pause, resume, fork, snapshot and roll back. Timeouts are in seconds.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ErrorBody, Sandbox};
use crate::{SandboxId, node::Durability};

/// The body of `POST /sandboxes/{id}/pause`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Pause {
    /// Whether to keep the memory. If not, resuming boots the guest from its disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// Whether to fail, and leave it running, if envd does not answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub require_healthy_guest: Option<bool>,
    /// The level at which to answer. Without it, `local`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durability: Option<Durability>,
}

/// The body of `POST /sandboxes/{id}/resume`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Resume {
    /// How long it runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// Replaces whether its deadline pauses it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_pause: Option<bool>,
    /// Whether it gets its memory back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// With `memory: false`, whether to boot from a disk that may lack the files which its guest had not written out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_unsynced_disk: Option<bool>,
    /// Number of vCPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// RAM in MiB.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
}

/// The body of `PUT /sandboxes/{id}/paused-retention`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SetRetention {
    /// How long any pause of it is kept. Null is until it is deleted. The key must be there.
    #[serde(deserialize_with = "Option::deserialize")]
    #[cfg_attr(feature = "schema", schema(required))]
    pub paused_retention_seconds: Option<u64>,
}

/// The body of `POST /sandboxes/{id}/fork`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Fork {
    /// How long each child runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// How many children to make.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u32>,
}

/// An entry of a fork's reply. It has one of its two fields.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct ForkResult {
    /// The child.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<Sandbox>,
    /// Why it did not start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorBody>,
}

/// The body of `POST /sandboxes/{id}/snapshots`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    /// `name` or `name:tag`. One that is in use moves to the new snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Whether to keep the memory. If not, sandboxes boot from its disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// The level at which to answer. Without it, `committed`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durability: Option<Durability>,
}

/// The reply of `POST /sandboxes/{id}/snapshots`, and an entry of `GET /snapshots`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    /// What to give as a `templateID`: `{tenant}/{name}:{tag}`, or `{templateID}:default` if it has no name.
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    /// The same again if it has a name, and else nothing.
    pub names: Vec<String>,
    /// Its build. `{name}:{buildID}` still means this snapshot after the name has moved on.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// The sandbox that it was taken of.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: SandboxId,
    /// When.
    pub created_at: Timestamp,
    /// How safe it is so far.
    pub durability: Durability,
}

/// The body of `POST /sandboxes/{id}/rollback`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// A snapshot that was taken of this sandbox.
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    /// How long it runs from now. Without it, a running sandbox keeps its deadline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
}
