//! The cgroups that commands run in. They keep part of the guest for envd, and stop user code for a capture.
//!
//! envd stays in the root cgroup. There its threads compete for CPU with each cgroup as a whole, however many
//! processes that holds, and as PID 1 it is never picked by the out-of-memory killer.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::FileExt,
    },
    path::Path,
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use crate::{
    boot::{BootError, Step},
    metrics::meminfo_bytes,
};

pub(crate) const ROOT: &str = "/sys/fs/cgroup";
pub(crate) const USERS: &str = "users";
pub(crate) const REHEARSAL: &str = "rehearsal";
/// What commands leave to envd, its sockets and the kernel.
const MEMORY_RESERVE: u64 = 48 << 20;

pub(crate) struct Cgroup {
    dir: File,
    freeze: File,
    events: File,
    procs: File,
}

impl Cgroup {
    pub(crate) fn create(name: &str) -> Result<Self, BootError> {
        let step = format!("make the cgroup {name}");
        let path = format!("{ROOT}/{name}");
        fs::create_dir(&path).step(&step)?;

        let available = meminfo_bytes(&fs::read_to_string("/proc/meminfo").step(&step)?, "MemAvailable");
        let threads = |limit| fs::read_to_string(format!("/proc/sys/kernel/{limit}")).ok()?.trim().parse::<u64>().ok();
        let threads = ["threads-max", "pid_max"].into_iter().filter_map(threads).min().unwrap_or(32_768);
        for (controller, setting, value) in [
            ("cpu", "cpu.weight", 100),
            ("memory", "memory.max", available.saturating_sub(MEMORY_RESERVE).max(available / 2)),
            ("pids", "pids.max", threads / 4 * 3),
        ] {
            let set = fs::write(format!("{ROOT}/cgroup.subtree_control"), format!("+{controller}"))
                .and_then(|()| fs::write(format!("{path}/{setting}"), value.to_string()));
            // A kernel that the user supplied may lack a controller. Its guests work, without that protection.
            if let Err(error) = set {
                crate::complain(&format!("cannot set {setting}: {error}"));
            }
        }

        Self::open(Path::new(&path)).step(&step)
    }

    fn open(path: &Path) -> io::Result<Self> {
        Ok(Self {
            dir: File::open(path)?,
            freeze: File::options().read(true).write(true).open(path.join("cgroup.freeze"))?,
            events: File::open(path.join("cgroup.events"))?,
            procs: File::open(path.join("cgroup.procs"))?,
        })
    }

    pub(crate) fn dir(&self) -> BorrowedFd<'_> {
        self.dir.as_fd()
    }

    /// Freezing takes until [`Self::is_frozen`].
    pub(crate) fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        self.freeze.write_all_at(if frozen { b"1" } else { b"0" }, 0)
    }

    pub(crate) fn is_frozen(&self) -> io::Result<bool> {
        Ok(head(&self.events)?.lines().any(|line| line == "frozen 1"))
    }

    /// Meant for a few leftovers. `cgroup.kill` will not do: on some kernels it also kills whatever is cloned into
    /// the cgroup later.
    pub(crate) fn kill_members(&self) -> io::Result<()> {
        let members = head(&self.procs)?;
        for pid in
            members.split_inclusive('\n').filter_map(|line| Pid::from_raw(line.strip_suffix('\n')?.parse().ok()?))
        {
            let _ = kill_process(pid, Signal::KILL);
        }
        Ok(())
    }
}

/// The cgroups beside envd's own that a capture has frozen. A container engine keeps its containers in one.
#[derive(Default)]
pub(crate) struct Others(Mutex<Vec<Cgroup>>);

impl Others {
    /// One that its owner has frozen is left alone, and so stays frozen after the thaw.
    pub(crate) fn freeze(&self) -> io::Result<()> {
        for entry in fs::read_dir(ROOT)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() && entry.file_name() != USERS && entry.file_name() != REHEARSAL {
                let cgroup = Cgroup::open(&entry.path())?;
                if head(&cgroup.freeze)?.starts_with('0') {
                    cgroup.set_frozen(true)?;
                    self.0.lock().push(cgroup);
                }
            }
        }
        Ok(())
    }

    /// Only one that has been removed fails to answer, here or to a thaw.
    pub(crate) fn are_frozen(&self) -> bool {
        self.0.lock().iter().all(|cgroup| cgroup.is_frozen().unwrap_or(true))
    }

    pub(crate) fn thaw(&self) {
        self.0.lock().drain(..).for_each(|cgroup| drop(cgroup.set_frozen(false)));
    }
}

fn head(file: &File) -> io::Result<String> {
    let mut buffer = [0; 4096];
    let len = file.read_at(&mut buffer, 0)?;
    Ok(String::from_utf8_lossy(&buffer[..len]).into_owned())
}
