//! What the pool manager and runners say to each other: JSON over HTTP.
//!
//! Every call carries the cluster token as `Authorization: Bearer`. A failure has an [`Error`](crate::Error) as its
//! body.
//!
//! | Served by | Route | Request | Reply |
//! |---|---|---|---|
//! | pool manager | `POST /internal/v1/reports` | [`Report`] | [`Orders`] |
//! | runner | `PUT /v1/sandboxes/{id}` | [`Start`] | [`Started`] |
//! | runner | `PUT /v1/sandboxes/{id}/deadline` | [`SetDeadline`] | 204 |
//! | runner | `DELETE /v1/sandboxes/{id}?epoch=N` | | 204, once the VM has stopped |
//! | runner | `GET /v1/sandboxes/{id}/metrics` | | a list of [`Metric`](crate::Metric) |
//! | runner | `GET /v1/sandboxes/{id}/logs` | | a list of [`LogEntry`](crate::LogEntry) |
//! | runner | `POST /v1/baselines/{snapshot}` | | [`Baseline`] |

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{NodeId, SandboxId, SnapshotId, guest::Identity};

/// Where a runner sends its [`Report`].
pub const REPORTS_PATH: &str = "/internal/v1/reports";
/// A runner reports at least this often, and at once when a sandbox ends without being told to.
pub const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Counts a sandbox's placements, from 1. Anything that carries an older epoch is refused.
pub type Epoch = u32;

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
    /// The most sandboxes that it admits.
    pub max_sandboxes: u32,
    /// The snapshots that it can start.
    pub snapshots: Vec<HeldSnapshot>,
    /// The sandboxes that it runs or is starting.
    pub sandboxes: Vec<Placed>,
    /// Sandboxes that ended without being told to. Each is repeated until a report that holds it is answered.
    pub ended: Vec<Ended>,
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
    /// Its deadline passed.
    Expired,
    /// Its node was stopped.
    NodeStopped,
    /// Its VM went away, with this cause.
    Lost(String),
}

/// The pool manager's answer to a [`Report`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Orders {
    /// How many warm VMs to keep of each snapshot. One that is not named gets none.
    pub pools: BTreeMap<SnapshotId, u32>,
    /// Reported sandboxes that the catalog does not place on this node at that epoch. The runner kills them.
    pub strays: Vec<Placed>,
}

/// Starts a sandbox from a warm VM, or else by restoring the snapshot. Fails with `Full` if the node has no room.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Start {
    /// The epoch of this placement.
    pub epoch: Epoch,
    /// What to start.
    pub snapshot: SnapshotId,
    /// Who it will be.
    pub identity: Identity,
    /// When the runner ends it.
    pub deadline: Timestamp,
}

/// A sandbox has its identity, and envd is usable.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Started {
    /// Whether it came from the warm pool.
    pub warm: bool,
}

/// Replaces a sandbox's deadline.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetDeadline {
    /// The epoch of the placement.
    pub epoch: Epoch,
    /// The new deadline.
    pub deadline: Timestamp,
}

/// One timed restore of a snapshot by the bare VMM, with no pool, catalog or proxy. Its network slot and disk are
/// ready before the clock starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Baseline {
    /// Microseconds from starting the VMM until envd answered a ping.
    pub restore_us: u64,
    /// Microseconds from starting the VMM until the first output of `bash -l -c 'echo ready'`.
    pub first_output_us: u64,
}
