//! The calls that capture a sandbox, or bring a capture back.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Durability, Epoch, OnDeadline, Placed, Status};
use crate::{Error, NodeId, SandboxId, SnapshotId};

/// The most children of one fork.
pub const MAX_CHILDREN: usize = 100;

/// Pauses a sandbox. It is answered once the vCPUs have stopped and the tunnels are cut.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    /// The epoch of the placement.
    pub epoch: Epoch,
    /// Whether to keep the memory.
    pub memory: bool,
    /// Whether to fail with `Unresponsive` if envd does not answer. A pause without memory always does.
    pub strict: bool,
}

/// Waits until a pause has reached a level. It is answered sooner, with a status that shows why, if the sandbox runs
/// again or the pause has a failure.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    /// The epoch of the placement.
    pub epoch: Epoch,
    /// The level.
    pub durability: Durability,
    /// Whether to start the pause's capture now. For `committed`, its VM then lingers no longer either.
    pub hurry: bool,
}

/// Makes sure that a sandbox runs. After a failure it is still paused. Fails with `Full` if the node has no room.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resume {
    /// The epoch of the placement.
    pub epoch: Epoch,
    /// Its new deadline. One that runs already keeps the later of this and its own.
    pub deadline: Timestamp,
    /// If false, a paused sandbox boots from its disk.
    pub memory: bool,
    /// Whether to boot from a disk that may lack files which only its memory has, if they cannot be written out.
    #[serde(default)]
    pub allow_unsynced_disk: bool,
    /// Replaces what happens at its deadlines.
    pub on_deadline: Option<OnDeadline>,
}

/// A sandbox runs, and envd is usable.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resumed {
    /// Whether it was this call that resumed it.
    pub was_paused: bool,
    /// How it is now.
    pub status: Status,
}

/// Starts copies of a running sandbox from one capture. Fails as a whole only if there is no capture.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fork {
    /// The epoch of the source's placement.
    pub epoch: Epoch,
    /// From 1 to [`MAX_CHILDREN`].
    pub children: Vec<Child>,
    /// Whether to fail with `Full`, before any capture, unless the node has room for every child.
    #[serde(default)]
    pub whole: bool,
}

/// One child of a fork. It has its parent's identity in all but the id.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Child {
    /// Its id.
    pub id: SandboxId,
    /// The epoch of its placement.
    pub epoch: Epoch,
    /// How long it lives, counted from when all of the fork's children have started.
    pub lifetime_s: u32,
    /// What the runner does then.
    pub on_deadline: OnDeadline,
    /// See [`Start::record`](super::Start::record).
    #[serde(default)]
    pub record: Option<String>,
}

/// The outcome of a fork.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forked {
    /// What it cost the source.
    pub capture: Capture,
    /// For each child, in order.
    pub children: Vec<Result<Status, Error>>,
}

/// What a capture cost.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capture {
    /// Microseconds from asking envd to freeze the users' processes until it had thawed them.
    pub stopped_us: u64,
    /// Bytes of memory that were written.
    pub memory_bytes: u64,
}

/// Asks the bare VMM to capture a restored guest, with no help from envd and no disk. The reply is a [`Capture`], timed
/// from stopping the vCPUs until they ran again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BareCapture {
    /// How many MiB of random bytes the guest writes to its RAM first.
    pub dirty_mib: u32,
}

/// Keeps a running sandbox's present state as a snapshot. After a failure there is none, and the sandbox still runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TakeSnapshot {
    /// The epoch of the source's placement.
    pub epoch: Epoch,
    /// The id to give it.
    pub snapshot: SnapshotId,
    /// Whether to keep the memory. If not, sandboxes boot from its disk.
    pub memory: bool,
    /// The level at which to answer. It goes on to `committed` by itself.
    pub durability: Durability,
}

/// A snapshot exists, and sandboxes can start from it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotTaken {
    /// What it cost the source.
    pub capture: Capture,
    /// How safe it is so far.
    pub durability: Durability,
}

/// Replaces the state of a running or paused sandbox with a snapshot's, and runs it. After a failure it is as it was.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rollback {
    /// The epoch of the placement.
    pub epoch: Epoch,
    /// The snapshot.
    pub snapshot: SnapshotId,
    /// The deadline of a sandbox that was paused. One that runs keeps its own.
    pub deadline: Timestamp,
}

/// Takes over a committed pause from the repository. The placement that made it is left as it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Arrive {
    /// The epoch of the new placement, which no other attempt has had.
    pub epoch: Epoch,
    /// The epoch of the placement that committed the pause.
    pub from_epoch: Epoch,
    /// When the pause began. An earlier pause is refused. A later one is taken, since the catalog may be from a backup.
    pub paused_at: Timestamp,
}

/// What another node has left in the repository, and cannot remove itself.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remains {
    /// The pauses of placements that have ended.
    pub pauses: Vec<Placed>,
    /// A node that will never come back, and so needs no layer kept.
    pub holds_of: Option<NodeId>,
}
