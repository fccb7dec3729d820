//! How a node's memory is used, for operators and benchmarks.

use serde::{Deserialize, Serialize};

/// The most bare VMMs of one idle baseline.
pub const MAX_BARE_VMS: u32 = 1000;

/// How short a node is of memory. At each level it also does what it does at those before.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Pressure {
    /// It has its headroom.
    #[default]
    None,
    /// It shrinks its pools, and reclaims from guests that are quiet.
    Reclaiming,
    /// It pauses idle sandboxes that a request wakes.
    Pausing,
    /// It refuses new sandboxes.
    Refusing,
    /// It stops the guests that grow.
    Holding,
}

/// How much memory a node has left.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct MemoryUse {
    /// What it may use, in MiB.
    #[serde(rename = "capacityMB")]
    pub capacity_mib: u64,
    /// What is left of that.
    #[serde(rename = "availableMB")]
    pub available_mib: u64,
    /// How short it is.
    pub pressure: Pressure,
}

/// A node's memory at one moment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeMemory {
    /// How short it is.
    pub pressure: Pressure,
    /// The limit that leaves the least.
    pub limit: String,
    /// What that limit leaves. It is negative once the limit is passed.
    pub available_mib: i64,
    /// The part of that which VMs that are starting will take.
    pub promised_mib: i64,
    /// What the node tries to keep available.
    pub headroom_mib: i64,
    /// How many guests are stopped because they grew.
    pub held: usize,
    /// How many running guests are not idle yet, or have yet to give back what they can.
    pub unsettled: usize,
    /// The runner's process.
    pub runner_pid: u32,
    /// The store's process.
    pub store_pid: u32,
    /// The processes that carry the guests' outbound traffic.
    pub egress_pids: Vec<u32>,
    /// The VMMs of the sandboxes and of the pools.
    pub vmm_pids: Vec<u32>,
}

/// Asks for idle VMs of a snapshot with no pool, catalog or proxy. Their memory is one flat file, and each has run
/// `bash -l -c 'echo ready'`. The reply has a line with the pid of each VMM as it becomes ready, or with why it did
/// not. They end when the caller closes the connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BareVms {
    /// From 1 to [`MAX_BARE_VMS`].
    pub count: u32,
}
