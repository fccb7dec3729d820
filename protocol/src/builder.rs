//! What a runner says to a builder: an envd that changes its disk on request, and never makes that its own root.
//!
//! envd is one if [`KERNEL_ARGUMENT`] is on the kernel's command line. It then listens on the control port alone. The
//! host opens a connection for each [`Order`], sends it as one line of JSON, then the archive if the order has one, and
//! closes its half. The builder answers with a [`Word`] on each line, of which the last is `Done` or `Failed`.
//!
//! From either of those until the next order, the filesystem is clean, all of it is on the disk, and no process of an
//! order is left. The host seals the disk then. A builder also answers the control channel's ping, on a connection
//! that stays open. Nothing that it says is kept in a snapshot, so this can change with every release.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::node::CopyFiles;

/// Makes envd a builder.
pub const KERNEL_ARGUMENT: &str = "hotbed.builder";
/// The longest line of a builder, in bytes.
pub const MAX_WORD: usize = 64 << 10;

/// One change to the disk. For `Equip` and `Unpack`, the filesystem grows as it has to, up to the size of the disk.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Order {
    /// Unpacks the plain tar that follows into [`TOOLKIT_DIR`](crate::guest::TOOLKIT_DIR), in place of what was there.
    /// It holds `busybox`, its copyright notice and `modules/<release>/`.
    Equip,
    /// Applies the OCI layer that follows, as a plain tar. It leaves the toolkit alone.
    Unpack,
    /// Grows the filesystem. One that is as large already stays as it is.
    Grow {
        /// To this size.
        mib: u32,
    },
    /// Gives an equipped image what E2B's clients count on and that needs no network, such as `user` and a shell.
    Prepare,
    /// Installs what is missing of sudo, curl, git, CA certificates, `ss` and `pgrep`, if the image has a package manager.
    InstallTools {
        /// The image's variables.
        env: BTreeMap<String, String>,
    },
    /// Runs a command with bash, or else with `sh`. It must succeed.
    Run {
        /// The command.
        command: String,
        /// Who runs it, where, and with what.
        context: Context,
    },
    /// Copies from the plain tar that follows.
    Copy {
        /// What, and where to.
        files: CopyFiles,
        /// Gives the default owner, and the folder of a relative destination.
        context: Context,
    },
    /// Makes the context's folder and its parents, for its user, where they are missing.
    MakeWorkdir {
        /// Which folder, and whose.
        context: Context,
    },
    /// Adds an account with a home, unless it is there or is a number.
    AddUser {
        /// `user` or `user:group`.
        user: String,
    },
}

/// Where a build stands.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Context {
    /// `user` or `user:group`, each a name or a number.
    pub user: String,
    /// An absolute path. Unset, the user's home.
    pub workdir: Option<String>,
    /// Added to `PATH`, `HOME`, `USER` and `LOGNAME`.
    pub env: BTreeMap<String, String>,
}

/// What a builder says. The host treats it as hostile.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Word {
    /// A line for the build's log, without its end.
    Output(String),
    /// The order was carried out, and the filesystem is like this.
    Done(Space),
    /// The order failed, for this reason.
    Failed(String),
}

/// How large a filesystem is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    /// The smallest disk that holds it.
    pub size_mib: u32,
    /// What files can still take.
    pub free_mib: u32,
}
