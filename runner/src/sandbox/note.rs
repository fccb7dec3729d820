//! What a runner writes down about a sandbox: beside its VM while it has one, and in its pause's manifest.

use hotbed_protocol::{
    guest::Identity,
    network::Egress,
    node::{Epoch, OnDeadline, PauseCause},
};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

/// What holds of a sandbox in every state.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Facts {
    pub(crate) epoch: Epoch,
    pub(crate) identity: Identity,
    pub(crate) on_deadline: OnDeadline,
    pub(crate) egress: Egress,
    pub(crate) auto_resume: bool,
    /// The pool manager's, which only that can read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) record: Option<String>,
}

/// What holds of a pause from its beginning to its end.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct PauseFacts {
    pub(crate) at: Timestamp,
    pub(crate) cause: PauseCause,
    pub(crate) memory: bool,
    pub(crate) unresponsive: bool,
    /// Whether the guest wrote out all its files first, so that its disks are whole without its memory.
    #[serde(default)]
    pub(crate) synced: bool,
    /// How long the sandbox still had to live.
    pub(crate) left: SignedDuration,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Doing {
    Running { deadline: Timestamp },
    Paused(PauseFacts),
}

/// A field that is added must have a default, since pauses outlive releases.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Note {
    /// A runner that dies between two steps leaves two notes of one sandbox. The larger revision is the true one.
    pub(crate) revision: u64,
    pub(crate) facts: Facts,
    pub(crate) doing: Doing,
}
