//! Requests and replies of the routes for nodes, and for outliving one. They are Hotbed's own.

use std::net::SocketAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    NodeId,
    node::{Labels, MemoryUse},
};

/// An entry of `GET /nodes`. Its counts are as it last reported.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Node {
    /// Which one. A sandbox's `clientID` is that of its node.
    #[serde(rename = "nodeID")]
    pub node_id: NodeId,
    /// Where its runner listens.
    #[cfg_attr(feature = "schema", schema(value_type = String))]
    pub address: SocketAddr,
    /// Whether it takes sandboxes.
    pub status: NodeStatus,
    /// The VMM and its version.
    pub vmm: String,
    /// Whether guests run under software emulation.
    pub emulated: bool,
    /// Captured memory runs on the nodes that say the same here.
    pub platform: Option<String>,
    /// Its `runner.labels`.
    #[cfg_attr(feature = "schema", schema(value_type = std::collections::BTreeMap<String, String>))]
    pub labels: Labels,
    /// The most sandboxes that it runs at one time.
    pub max_sandboxes: u32,
    /// Sandboxes that run.
    pub running: u32,
    /// Sandboxes that are paused.
    pub paused: u32,
    /// Warm VMs.
    pub warm: u32,
    /// Instances of functions.
    pub instances: u32,
    /// Snapshots that the repository does not have yet.
    pub uncommitted: u32,
    /// How much memory it has left.
    #[serde(default)]
    pub memory: Option<MemoryUse>,
    /// For how long it has not been heard of.
    pub silent_seconds: u64,
    /// Why a sandbox cannot be moved off it. That is tried again.
    pub problem: Option<String>,
}

/// Whether a node takes sandboxes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum NodeStatus {
    /// It does.
    Ready,
    /// It keeps what it has, and gets nothing new.
    Cordoned,
    /// What it has is being moved away.
    Draining,
    /// It has nothing left that would be missed.
    Drained,
    /// It has stopped reporting.
    Silent,
    /// It has been silent for so long that it was given up.
    Lost,
}

/// The body and the reply of `/templates/{id}/node-labels`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct NodeLabels {
    /// Its sandboxes run only on nodes that have all of these.
    #[cfg_attr(feature = "schema", schema(value_type = std::collections::BTreeMap<String, String>))]
    pub labels: Labels,
}

/// The body of `PUT /sandboxes/{id}/checkpoints`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SetCheckpoints {
    /// How often to take one. Null takes no more, and deletes the last. The key must be there.
    #[serde(deserialize_with = "Option::deserialize")]
    #[cfg_attr(feature = "schema", schema(required))]
    pub interval_seconds: Option<u32>,
}

/// The reply of `/sandboxes/{id}/checkpoints`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Checkpoints {
    /// How often one is taken while the sandbox runs.
    #[cfg_attr(feature = "schema", schema(required))]
    pub interval_seconds: Option<u32>,
    /// All that was done before this time is in the last one.
    pub taken_at: Option<Timestamp>,
    /// Why the attempt since then failed.
    pub error: Option<String>,
}

/// The body of `POST /sandboxes/{id}/recover`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Recover {
    /// How long the new sandbox runs, in seconds. Without it, the timeout that the lost one was created with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
}
