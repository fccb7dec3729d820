//! What a runner and envd agree on: the guest's fixed surroundings, and the control channel.
//!
//! The control channel is a TCP connection from the host to [`CONTROL_PORT`]. The host sends a [`Request`] as one line
//! of JSON and envd answers with a [`Reply`] as one line, in order. Snapshots hold the envd that made them, so a
//! message may gain optional fields, and never changes otherwise.
//!
//! A freeze, a thaw or an adoption closes every older control connection, so that a request which the host gave up on
//! cannot take effect after it.

use std::{collections::BTreeMap, net::Ipv4Addr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{LogEntry, Metric, SandboxId};

/// The version of the control channel that this build's envd speaks.
pub const CONTROL_VERSION: u32 = 1;
/// The version that clients are told. They unlock features by it.
pub const ENVD_VERSION: &str = "0.6.4";
/// Where envd serves clients.
pub const ENVD_PORT: u16 = 49983;
/// Where envd serves the host. No client's traffic is ever carried to it.
pub const CONTROL_PORT: u16 = 49982;
/// Where envd passes the host's connections on to the guest's loopback. No client can ask for this port itself.
pub const RELAY_PORT: u16 = 49981;
/// Where envd takes the host's requests for a program that asks Lambda's Runtime API.
pub const INVOKE_PORT: u16 = 49980;
/// Where envd offers that API, on the guest's loopback.
pub const RUNTIME_API_PORT: u16 = 9001;
/// The longest line on the control channel, in bytes.
pub const MAX_LINE: usize = 4 << 20;

/// The host's end of every guest's link. Each link is alone in a network namespace.
pub const HOST_ADDR: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// Every guest's address, on `eth0`.
pub const GUEST_ADDR: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
/// The netmask of the link.
pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);
/// The MAC address of the host's end.
pub const HOST_MAC: [u8; 6] = [0x02, 0x48, 0x42, 0, 0, 1];
/// The MAC address of every guest.
pub const GUEST_MAC: [u8; 6] = [0x02, 0x48, 0x42, 0, 0, 2];

/// The folder of the initramfs whose files envd loads as kernel modules, in the order of their names.
pub const BOOT_MODULES_DIR: &str = "/boot-modules";
/// The ext4 disk that envd mounts as the root.
pub const ROOT_DEVICE: &str = "/dev/vda";
/// The `PATH` of a command, unless its template, its sandbox or its request has one.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Where a template that was built from an image has `busybox` and the kernel's `modules`.
pub const TOOLKIT_DIR: &str = "/.hotbed";

/// Where a guest sees one of its drives.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// An absolute path, which is made if it is missing.
    pub path: String,
    /// The one folder of the drive to show there.
    pub sub_path: Option<String>,
    /// Whether writes are refused.
    pub read_only: bool,
}

/// Who a VM is. It holds no token: those never enter a guest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// Becomes `E2B_SANDBOX_ID` and the host name.
    pub sandbox_id: SandboxId,
    /// Becomes `E2B_TEMPLATE_ID`.
    pub template_id: String,
    /// Variables for every command.
    pub env: BTreeMap<String, String>,
    /// The user of a request that names none.
    pub default_user: String,
    /// The folder of a request that names none. Without it, the user's home.
    pub default_workdir: Option<String>,
}

/// A message from the host.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Request {
    /// Does nothing. Answered by [`Reply::Pong`].
    Ping,
    /// Prepares for a capture. Until a thaw or an adoption, even if it fails, the users' processes are frozen, their
    /// time limits stand still, and no client is served. It may be repeated. Output that was sent before the first
    /// answer counts as delivered, so the host must pass on all that it has received when it cuts a connection.
    Freeze,
    /// Writes all that the guest's filesystems have cached to its disk. It follows a [`Request::Freeze`] when the disk
    /// is captured without the memory.
    Sync,
    /// Undoes [`Request::Freeze`], if there was one, in the VM that was captured. Its connections go on.
    Thaw {
        /// The host's time, since the guest's clock may have stood still.
        now: Timestamp,
    },
    /// Starts a new life in a restored or resumed VM. In order: sets the clock, reseeds the kernel's random number
    /// generator, drops every client connection, puts the identity in place, forgets logs and metrics unless the
    /// sandbox's id stays the same, forgets whatever a rehearsal ran, and thaws the users' processes. Output that a
    /// dropped connection had not delivered is kept for the next reader. An adoption that follows no freeze and keeps
    /// the id is a repeat, and drops no client.
    Adopt {
        /// Who the VM is from now on.
        identity: Identity,
        /// The host's time.
        now: Timestamp,
        /// Random bytes from the host.
        seed: [u8; 32],
        /// In a rehearsal the users' processes stay frozen, no time limit runs, and new commands run in a cgroup of
        /// their own. It takes a warm VM down every path that its first real request will need.
        rehearsal: bool,
    },
    /// Mounts the ext4 drives that follow the root, in their order. It is sent only to a guest that has just booted.
    Mount {
        /// One for each drive.
        drives: Vec<Mount>,
    },
    /// Opens [`RUNTIME_API_PORT`] and [`INVOKE_PORT`]. It is sent only to a guest that has just booted.
    OfferRuntimeApi {
        /// What the runtime is told that it is.
        arn: String,
    },
    /// Asks for this sandbox's samples, oldest first. Answered by [`Reply::Metrics`].
    Metrics,
    /// Asks for this sandbox's log, oldest first. Answered by [`Reply::Logs`].
    Logs,
    /// Starts to write out and free the page cache that the sandbox has filled. Answered at once, by [`Reply::Memory`].
    Reclaim,
    /// Asks how the guest's memory is. Answered by [`Reply::Memory`].
    Memory,
}

/// What a guest says of its memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryState {
    /// The free memory that a balloon can take before the guest's kernel feels short.
    pub spare_mib: u32,
    /// The free memory that lies in blocks too small for free page reporting.
    pub scattered_mib: u32,
    /// Whether a [`Request::Reclaim`] is still under way.
    pub reclaiming: bool,
    /// How many calls of clients are being answered.
    pub calls: u32,
}

/// The answer of envd. The host treats it as hostile.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// The request was carried out.
    Done,
    /// envd is up.
    Pong {
        /// Its [`CONTROL_VERSION`].
        version: u32,
    },
    /// The samples that envd has kept.
    Metrics(Vec<Metric>),
    /// The entries that envd has kept.
    Logs(Vec<LogEntry>),
    /// How the guest's memory is.
    Memory(MemoryState),
    /// The request failed, for this reason.
    Failed(String),
}
