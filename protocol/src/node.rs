//! What the pool manager and runners say to each other: JSON over HTTP.
//!
//! Every call carries the cluster token as `Authorization: Bearer`. A failure has an [`Error`](crate::Error) as its
//! body.
//!
//! | Served by | Route | Request | Reply |
//! |---|---|---|---|
//! | pool manager | `POST /internal/v1/reports` | [`Report`] | [`Orders`] |
//! | pool manager | `GET /internal/v1/uploads/{tenant}/{hash}` | | The bytes that a client uploaded |
//! | pool manager | `GET /internal/v1/nodes/{id}` | | [`Node`](crate::api::Node) |
//! | pool manager | `PUT /internal/v1/nodes/{id}` | Whether it is to be drained | The same |
//! | pool manager | `GET /internal/v1/recaptures/{snapshot}` | | The [`BuildOrder`] that boots a built snapshot again |
//! | runner | `POST /v1/builds` | [`BuildOrder`] | A [`BuildEvent`] on each line |
//! | runner | `GET /v1/report` | | [`Report`] |
//! | runner | `PUT /v1/sandboxes/{id}` | [`Start`] | [`Started`] |
//! | runner | `GET /v1/sandboxes/{id}?epoch=N` | | [`Status`], at once |
//! | runner | `DELETE /v1/sandboxes/{id}?epoch=N` | | 204, once the VM and the pause are gone |
//! | runner | `PUT /v1/sandboxes/{id}/deadline` | [`SetDeadline`] | [`Status`] |
//! | runner | `PUT /v1/sandboxes/{id}/egress` | [`SetEgress`] | 204, once it is in force. It must be running |
//! | runner | `POST /v1/sandboxes/{id}/pause` | [`Pause`] | [`Status`] |
//! | runner | `POST /v1/sandboxes/{id}/wait` | [`Wait`] | [`Status`] |
//! | runner | `POST /v1/sandboxes/{id}/resume` | [`Resume`] | [`Resumed`] |
//! | runner | `POST /v1/sandboxes/{id}/fork` | [`Fork`] | [`Forked`] |
//! | runner | `POST /v1/sandboxes/{id}/snapshots` | [`TakeSnapshot`] | [`SnapshotTaken`] |
//! | runner | `POST /v1/sandboxes/{id}/rollback` | [`Rollback`] | [`Status`] |
//! | runner | `POST /v1/sandboxes/{id}/arrival` | [`Arrive`] | [`Status`], once the repository has the pause under its new epoch |
//! | runner | `POST /v1/remains` | [`Remains`] | 204, once the repository has lost them |
//! | runner | `GET /v1/sandboxes/{id}/record?epoch=N` | | [`KeptRecord`], or null |
//! | runner | `GET /v1/sandboxes/{id}/metrics` | | a list of [`Metric`](crate::Metric) |
//! | runner | `GET /v1/sandboxes/{id}/logs` | | a list of [`LogEntry`](crate::LogEntry) |
//! | runner | `GET /v1/sandboxes/{id}/usage` | | [`Usage`] |
//! | runner | `DELETE /v1/snapshots/{id}` | | 204, once the repository has lost it too. Sandboxes that came from it go on |
//! | runner | `POST /v1/baselines/{snapshot}` | | [`Baseline`] |
//! | runner | `POST /v1/baselines/{snapshot}/idle` | [`BareVms`] | Lines of text |
//! | runner | `GET /v1/memory` | | [`NodeMemory`] |
//!
//! The runner decides whether a sandbox runs or is paused, and the catalog follows. A paused sandbox keeps its
//! placement until it arrives elsewhere. A call that needs it running fails with `Paused`, and one with another epoch fails with `Conflict`.

mod build;
mod capture;
mod memory;
mod status;

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

pub use build::{
    Action, BASE_STEP, BUILD_PULSE, BUILDS_PATH, BuildEvent, BuildOrder, BuildOrigin, Built, CopyFiles, DriveOrder,
    FINAL_STEP, ImageSource, MAX_DRIVES, RECAPTURES_PATH, Step, UPLOADS_PATH,
};
pub use capture::{
    Arrive, BareCapture, Capture, Child, Fork, Forked, MAX_CHILDREN, Pause, Remains, Resume, Resumed, Rollback,
    SnapshotTaken, TakeSnapshot, Wait,
};
use jiff::Timestamp;
pub use memory::{BareVms, MAX_BARE_VMS, MemoryUse, NodeMemory, Pressure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
pub use status::{Durability, OnDeadline, PauseCause, Paused, State, Status};

use crate::{
    ClusterId, NodeId, SandboxId, SnapshotId,
    function::{HeldService, Plan},
    guest::Identity,
    network::Egress,
};

/// Where a runner sends its [`Report`].
pub const REPORTS_PATH: &str = "/internal/v1/reports";
/// A runner reports at least this often, and at once when something changes without its being told to.
pub const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// Where a runner asks how its node stands, and has it drained.
pub const NODES_PATH: &str = "/internal/v1/nodes";

/// Counts a sandbox's placements, from 1. Anything that carries an older epoch is refused.
pub type Epoch = u32;

/// What an operator says of a node, or what a template asks of one.
pub type Labels = BTreeMap<String, String>;

/// Says what is wrong with labels, if anything is.
pub fn check_labels(labels: &Labels) -> Result<(), String> {
    let is_plain = |text: &&String| {
        (1..=63).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
    };
    match labels.iter().flat_map(|(name, value)| [name, value]).find(|text| !is_plain(text)) {
        Some(text) => {
            Err(format!("has {text:?}; a name or a value is 1 to 63 letters, digits, \"-\", \"_\", \".\" and \"/\""))
        }
        None if labels.len() > 32 => Err(format!("has {} labels, and the limit is 32", labels.len())),
        None => Ok(()),
    }
}

/// The size of a guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// Number of vCPUs.
    pub vcpus: u32,
    /// RAM in MiB.
    pub memory_mib: u32,
    /// The root disk in MiB.
    pub disk_mib: u32,
}

/// The whole state of a runner, as far as the pool manager needs it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Who reports.
    pub node: NodeId,
    /// Where the pool manager and edges reach it.
    pub address: SocketAddr,
    /// The VMM and its version, such as `firecracker 1.16.1`.
    pub vmm: String,
    /// Whether guests run under software emulation.
    pub emulated: bool,
    /// The most sandboxes that it runs at one time. Paused ones do not count.
    pub max_sandboxes: u32,
    /// The snapshots that it can start.
    pub snapshots: Vec<HeldSnapshot>,
    /// The sandboxes that it has: starting, running or paused.
    pub sandboxes: Vec<HeldSandbox>,
    /// Sandboxes that ended without being told to. Each is repeated until a report that holds it is answered.
    pub ended: Vec<Ended>,
    /// What the sizes of its pools depend on.
    #[serde(default)]
    pub pools: Pools,
    /// The versions of functions that it has instances or requests of.
    #[serde(default)]
    pub services: Vec<HeldService>,
    /// Memory that was captured on one node runs on those that say the same here.
    #[serde(default)]
    pub platform: Option<String>,
    /// Its `runner.labels`.
    #[serde(default)]
    pub labels: Labels,
    /// If it shares chunks with peers: the [`Members::digest`] of those that it knows, or 0.
    #[serde(default)]
    pub peers: Option<u64>,
    /// How much memory it has left.
    #[serde(default)]
    pub memory: Option<MemoryUse>,
    /// How it stands with its cluster.
    #[serde(default)]
    pub membership: Membership,
}

/// What a node knows of its cluster.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// The cluster that it has joined, or else the one that its repository belongs to.
    pub cluster: Option<ClusterId>,
    /// Whether it has still to find that its repository is the cluster's.
    pub is_joining: bool,
    /// Why its repository is not the cluster's. Such a node gets nothing new.
    pub problem: Option<String>,
}

/// What a node that is joining is told.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invitation {
    /// The catalog's cluster.
    pub cluster: ClusterId,
    /// Whether it may give an empty repository to that cluster.
    pub may_initialize: bool,
}

/// The runners that share chunks with each other.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    /// The same for the same addresses.
    pub digest: u64,
    /// Where each listens.
    pub addresses: Vec<SocketAddr>,
}

impl Members {
    /// These runners, with a digest that is never 0.
    pub fn at(addresses: Vec<SocketAddr>) -> Self {
        Self { digest: short_digest(&format!("{addresses:?}")).unsigned_abs() + 1, addresses }
    }
}

/// What the sizes of a runner's pools depend on.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pools {
    /// How much memory its warm VMs may take together.
    pub budget_mib: u32,
    /// How many it prepares at a time.
    pub lanes: u32,
    /// The snapshots that have a pool, or have been started since the last report that was answered.
    pub used: Vec<PoolUse>,
}

/// How a runner's pool of one snapshot is used.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolUse {
    /// Which one.
    pub snapshot: SnapshotId,
    /// How many milliseconds ago each of those starts was, oldest first, whether it found a warm VM or not.
    pub starts_ms_ago: Vec<u32>,
    /// How long it takes to prepare one.
    pub refill_ms: u32,
    /// How much memory one takes.
    pub warm_mib: u32,
}

/// A snapshot that a runner can start.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldSnapshot {
    /// Which one.
    pub id: SnapshotId,
    /// The template that it is, if the runner made it by itself. That is `base`.
    pub builtin: Option<String>,
    /// The size of its guest.
    pub resources: Resources,
    /// How many warm VMs of it are ready.
    pub warm: u32,
    /// How safe it is.
    pub durability: Durability,
    /// The bytes on disk that it adds to the template that it came from.
    pub stored_bytes: u64,
}

/// A sandbox that a runner has.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldSandbox {
    /// Which one.
    pub id: SandboxId,
    /// The epoch of its placement there.
    pub epoch: Epoch,
    /// How it is.
    pub status: Status,
    /// The bytes on disk that its pause adds to the template that it came from.
    pub stored_bytes: u64,
    /// The [`egress_digest`] of its rules, by which the pool manager notices a change that was left half done.
    pub egress_digest: i64,
}

/// The same for equal rules.
pub fn egress_digest(egress: &Egress) -> i64 {
    short_digest(&serde_json::json!(egress).to_string())
}

/// 48 bits, which every reader of JSON keeps whole.
fn short_digest(text: &str) -> i64 {
    Sha256::digest(text).iter().take(6).fold(0, |sum, &byte| sum << 8 | i64::from(byte))
}

/// A sandbox on a runner.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placed {
    /// Which one.
    pub id: SandboxId,
    /// The epoch of its placement there.
    pub epoch: Epoch,
}

/// A sandbox that has ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    /// Which one.
    pub id: SandboxId,
    /// The epoch of the placement that ended.
    pub epoch: Epoch,
    /// Why.
    pub reason: EndReason,
}

/// Why a sandbox ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    /// A client deleted it.
    Killed,
    /// Its deadline passed, or the time for which its pause was kept.
    Expired,
    /// Its VM went away, with this cause.
    Lost(String),
}

/// The pool manager's answer to a [`Report`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Orders {
    /// How many warm VMs to keep of each snapshot. One that is not named gets none.
    pub pools: BTreeMap<SnapshotId, u32>,
    /// Reported sandboxes that the catalog does not place on this node at that epoch. The runner kills them.
    /// One that may be newer than the catalog is never named.
    pub strays: Vec<Placed>,
    /// Reported snapshots that the catalog knows to be deleted. The runner removes them.
    pub deleted_snapshots: Vec<SnapshotId>,
    /// The plan of each reported service that still exists, and of each that must have instances.
    #[serde(default)]
    pub plans: Vec<Plan>,
    /// Its peers, if it shares chunks and they are not those that it knows.
    #[serde(default)]
    pub peers: Option<Members>,
    /// For a node that is joining.
    #[serde(default)]
    pub invitation: Option<Invitation>,
}

/// Starts a sandbox from a warm VM, or else by restoring the snapshot. Fails with `Full` if the node has no room.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Start {
    /// The epoch of this placement.
    pub epoch: Epoch,
    /// What to start.
    pub snapshot: SnapshotId,
    /// Who it will be. Its variables are added to those of the sandbox that the snapshot was taken of.
    pub identity: Identity,
    /// When its time is up.
    pub deadline: Timestamp,
    /// What the runner does then.
    pub on_deadline: OnDeadline,
    /// What it may reach. Its forks start with the same.
    pub egress: Egress,
    /// Whether a request wakes it, so that the node may pause it when it is idle and memory is short.
    pub auto_resume: bool,
    /// The pool manager's own record of it, encrypted. The runner keeps that with the sandbox, for a catalog that has
    /// been restored from an earlier backup.
    #[serde(default)]
    pub record: Option<String>,
}

/// What a catalog needs to adopt a sandbox that it does not know.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeptRecord {
    /// The last [`Start::record`] or [`SetEgress::record`].
    pub record: String,
    /// What its deadline does now.
    pub on_deadline: OnDeadline,
}

/// A sandbox has its identity, and envd is usable.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Started {
    /// Whether it came from the warm pool.
    pub warm: bool,
}

/// Replaces a running sandbox's deadline.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetDeadline {
    /// The epoch of the placement.
    pub epoch: Epoch,
    /// The new deadline.
    pub deadline: Timestamp,
}

/// Replaces a running sandbox's outbound rules.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetEgress {
    /// The epoch of the placement.
    pub epoch: Epoch,
    /// The new rules.
    pub egress: Egress,
    /// Replaces its [`Start::record`].
    #[serde(default)]
    pub record: Option<String>,
}

/// The host memory of a running sandbox's VMM.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Bytes of every page that it has mapped.
    pub rss: u64,
    /// The same, with each shared page divided among those who share it.
    pub pss: u64,
}

/// One timed restore of a snapshot by the bare VMM, with no pool, catalog or proxy. Its memory is a flat file in the
/// page cache, and its network slot and disk are ready before the clock starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Baseline {
    /// Microseconds from starting the VMM until envd answered a ping.
    pub restore_us: u64,
    /// Microseconds from starting the VMM until the first output of `bash -l -c 'echo ready'`.
    pub first_output_us: u64,
}
