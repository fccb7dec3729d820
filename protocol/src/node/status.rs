//! Whether a sandbox runs, and how safe its pause is.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

/// How much a pause or a snapshot survives. Each level includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    /// It is in the node's memory.
    Resident,
    /// It is on the node's disk, and survives a loss of power.
    Local,
    /// It is in the repository, with a hash for each chunk, and survives the loss of the node.
    Committed,
}

/// What a runner does when a sandbox's time is up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnDeadline {
    /// Ends it.
    Kill,
    /// Pauses it.
    Pause,
    /// Pauses it, and keeps only its disk.
    PauseDisk,
}

/// How a sandbox is at one moment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// Grows with every change, also across restarts of the runner, and stays below 2^63. Of two statuses of one
    /// placement, the one with the larger revision is the later.
    pub revision: u64,
    /// What it is doing.
    pub state: State,
    /// What its guest is waiting for, if it cannot go on by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stalled: Option<String>,
}

impl Status {
    /// That of a sandbox which is not stalled.
    pub fn new(revision: u64, state: State) -> Self {
        Self { revision, state, stalled: None }
    }
}

/// What a sandbox is doing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It runs, or is starting for the first time.
    Running {
        /// When its time is up.
        deadline: Timestamp,
    },
    /// It is paused, or is being resumed.
    Paused(Paused),
}

/// A sandbox's pause.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Paused {
    /// When it began.
    pub at: Timestamp,
    /// Why.
    pub cause: PauseCause,
    /// Whether it keeps the memory. If not, resuming boots the guest from its disk.
    pub memory: bool,
    /// Whether envd failed to answer as it began.
    pub unresponsive: bool,
    /// How long the sandbox still had to live.
    pub left: SignedDuration,
    /// How safe it is so far.
    pub durability: Durability,
    /// Why it cannot be made safer just now. The runner keeps trying.
    pub failure: Option<String>,
}

/// Why a sandbox was paused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum PauseCause {
    /// A client asked.
    Requested,
    /// Its time was up.
    Deadline,
    /// Its node was stopped. The next start resumes it, with the time that it had left.
    NodeStop,
    /// It was idle, a request wakes it, and its node was short of memory.
    MemoryPressure,
    /// Its node was about to run out of memory. The runner resumes it as soon as there is room, with the time that it
    /// had left, and calls wait for that.
    MemoryExhausted,
}
