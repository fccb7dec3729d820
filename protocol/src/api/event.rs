//! Lifecycle events, and the webhooks that they are sent to. They are Hotbed's own.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{NodeId, SandboxId, Secret};

/// Something that happened to a tenant's sandbox or build.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct Event {
    /// Greater than that of every earlier event, and below 2^53.
    pub id: u64,
    /// What happened.
    #[serde(rename = "type")]
    pub kind: EventType,
    /// When the catalog learnt of it.
    pub timestamp: Timestamp,
    /// To what.
    pub data: EventData,
}

/// What an event tells of. Later releases may add to these.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub enum EventType {
    /// By a create, a fork or a recovery.
    #[serde(rename = "sandbox.created")]
    Created,
    /// Its vCPUs have stopped.
    #[serde(rename = "sandbox.paused")]
    Paused,
    /// Its pause is in the repository.
    #[serde(rename = "sandbox.committed")]
    Committed,
    /// It runs again.
    #[serde(rename = "sandbox.resumed")]
    Resumed,
    /// A snapshot of it was taken.
    #[serde(rename = "sandbox.snapshotted")]
    Snapshotted,
    /// It is on another node.
    #[serde(rename = "sandbox.moved")]
    Moved,
    /// It is gone.
    #[serde(rename = "sandbox.ended")]
    Ended,
    /// A build of a template or a function can be used.
    #[serde(rename = "build.ready")]
    BuildReady,
    /// It failed, or was cancelled.
    #[serde(rename = "build.failed")]
    BuildFailed,
}

/// What an event is about. It never holds a token or a variable.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(default)]
pub struct EventData {
    /// The sandbox.
    #[serde(rename = "sandboxID", skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<SandboxId>,
    /// The sandbox that it is a fork of.
    #[serde(rename = "parentSandboxID", skip_serializing_if = "Option::is_none")]
    pub parent_sandbox_id: Option<SandboxId>,
    /// Its node.
    #[serde(rename = "nodeID", skip_serializing_if = "Option::is_none")]
    pub node_id: Option<NodeId>,
    /// The template of the sandbox or of the build.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// That template's build.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// What to give as a `templateID`, to start from the snapshot.
    #[serde(rename = "snapshotID", skip_serializing_if = "Option::is_none")]
    pub snapshot_id: Option<String>,
    /// The sandbox's.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    /// A pause's cause, or one of `killed`, `expired` and `lost`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Why a sandbox was lost, or a build failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

/// The body of `POST /webhooks`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct NewWebhook {
    /// Where each event is posted.
    pub url: String,
    /// Which events. Without any, all.
    #[serde(default)]
    pub events: Vec<EventType>,
}

/// A receiver of a tenant's events.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Webhook {
    /// Which one.
    #[serde(rename = "webhookID")]
    pub webhook_id: String,
    /// Where each event is posted.
    pub url: String,
    /// Which events. Without any, all.
    pub events: Vec<EventType>,
    /// What signs them. Only the reply that makes the webhook has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<Secret>,
    /// How many events wait for their first attempt, or for another.
    pub pending: u64,
    /// How many were given up.
    pub failed: u64,
    /// Why the last attempt at the newest of either failed.
    pub error: Option<String>,
    /// When it was made.
    pub created_at: Timestamp,
}
