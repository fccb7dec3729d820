//! One VM's cgroup.

use std::{
    fs::{self, File},
    io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use hotbed_images::Context;
use parking_lot::Mutex;

use super::{
    hierarchy::{CPU, Cgroup, PIDS, with_memory},
    settings::Limits,
};
use crate::{Error, error::describe, process::Entrance};

/// The kernel's default.
const CPU_PERIOD_US: u32 = 100_000;
const REMOVAL_LIMIT: Duration = Duration::from_secs(60);

/// One VM's group in each hierarchy. On a node without cgroups it has none, and does nothing.
pub(crate) struct Group {
    parts: Vec<Cgroup>,
    limits: Limits,
    /// The bytes of all its [`Allowance`]s. Held while the memory limit is written.
    allowed: Mutex<u64>,
    /// Kept for after the group is gone.
    ran_out: AtomicBool,
}

/// More memory for a VM, until this is dropped.
pub(crate) struct Allowance {
    group: Arc<Group>,
    bytes: u64,
}

impl Group {
    pub(super) fn new(parts: Vec<Cgroup>, limits: Limits) -> Arc<Self> {
        Arc::new(Self { parts, limits, allowed: Mutex::new(0), ran_out: AtomicBool::new(false) })
    }

    pub(super) fn create(&self) -> Result<(), Error> {
        self.parts.iter().try_for_each(|part| fs::create_dir(&part.path).context("create", &part.path))?;
        self.limit(0)
    }

    /// Sets the limits of a VM that runs already. It blocks.
    pub(crate) fn apply(&self) -> Result<(), Error> {
        let allowed = self.allowed.lock();
        self.limit(*allowed + self.staged())
    }

    /// What a new process needs to begin its life in the group.
    pub(crate) fn entrances(&self) -> Result<Vec<Entrance>, Error> {
        let open = |part: &Cgroup| match part.v2 {
            true => File::open(&part.path).map(Entrance::Folder),
            false => File::options().write(true).open(part.path.join("tasks")).map(Entrance::Tasks),
        };
        Ok(self.parts.iter().map(|part| open(part).context("open", &part.path)).collect::<Result<_, _>>()?)
    }

    /// A VM that nobody waits for gets half the share of a sandbox: less, but enough that busy ones cannot starve it.
    pub(crate) fn set_background(&self, background: bool) -> Result<(), Error> {
        let weight = self.limits.cpu_weight / if background { 2 } else { 1 };
        match self.parts.iter().find(|part| part.has(CPU)) {
            Some(part) if part.v2 => part.write("cpu.weight", weight),
            Some(part) => part.write("cpu.shares", weight * 1024 / 100),
            None => Ok(()),
        }
    }

    /// Raises the memory limit. It blocks.
    pub(crate) fn allow(self: &Arc<Self>, bytes: u64) -> Result<Allowance, Error> {
        let mut allowed = self.allowed.lock();
        self.limit_memory(*allowed + bytes + self.staged())?;
        *allowed += bytes;
        Ok(Allowance { group: self.clone(), bytes })
    }

    /// Whether the kernel has killed the VMM for memory: at its own limit, at one above it, or at the host's.
    pub(crate) fn ran_out_of_memory(&self) -> bool {
        let kills =
            |part: &Cgroup| part.sum(if part.v2 { "memory.events" } else { "memory.oom_control" }, &["oom_kill"]);
        with_memory(&self.parts).is_some_and(|part| kills(part) > 0) || self.ran_out.load(Ordering::SeqCst)
    }

    pub(super) fn remove(&self) {
        self.ran_out.store(self.ran_out_of_memory(), Ordering::SeqCst);
        self.parts.iter().for_each(remove);
    }

    fn limit(&self, more_memory: u64) -> Result<(), Error> {
        let quota_us = self.limits.cpu_percent * (CPU_PERIOD_US / 100);
        for part in &self.parts {
            if part.has(PIDS) {
                part.write("pids.max", self.limits.threads)?;
            }
            if part.has(CPU) && part.v2 {
                part.write("cpu.max", format!("{quota_us} {CPU_PERIOD_US}"))?;
            } else if part.has(CPU) {
                match part.try_write("cpu.cfs_quota_us", quota_us) {
                    // v1 refuses a quota above that of a group further up, which is then the limit.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                    written => written.context("set the CPU quota of", &part.path)?,
                }
            }
        }
        self.set_background(false)?;
        self.limit_memory(more_memory)
    }

    /// As much again may be swapped out, on a host that counts swap.
    fn limit_memory(&self, more: u64) -> Result<(), Error> {
        let (Some(part), bytes) = (with_memory(&self.parts), self.limits.memory_bytes + more) else { return Ok(()) };
        if part.v2 {
            let _ = part.try_write("memory.swap.max", bytes);
            return part.write("memory.max", bytes);
        }
        // Neither of the two may pass the other, so the order depends on which way they move.
        let first = part.try_write("memory.limit_in_bytes", bytes);
        let _ = part.try_write("memory.memsw.limit_in_bytes", 2 * bytes);
        first.or_else(|_| part.write("memory.limit_in_bytes", bytes))
    }

    /// What the VMM has written to files in memory that still exist. The kernel could meet a limit below that only by
    /// killing it.
    fn staged(&self) -> u64 {
        with_memory(&self.parts).map_or(0, |part| part.sum("memory.stat", &["shmem"]))
    }

    fn exists(&self) -> bool {
        self.parts.iter().map(|part| &*part.path).all(Path::is_dir)
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        let (group, bytes) = (self.group.clone(), self.bytes);
        let lower = move || {
            let mut allowed = group.allowed.lock();
            *allowed -= bytes;
            if let Err(error) = group.limit_memory(*allowed + group.staged())
                && group.exists()
            {
                tracing::warn!("a VM keeps a raised memory limit: {}", describe(&error));
            }
        };
        // The write waits until the kernel has evicted what is over the limit.
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(lower)),
            Err(_) => lower(),
        }
    }
}

/// A process that has ended may stay in its group a moment longer.
pub(super) fn remove(group: &Cgroup) {
    let (deadline, mut pause) = (Instant::now() + REMOVAL_LIMIT, Duration::from_millis(1));
    loop {
        match fs::remove_dir(&group.path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {
                std::thread::sleep(pause);
                pause = (pause * 2).min(Duration::from_millis(200));
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return tracing::warn!("cannot remove {}: {error}", group.path.display());
            }
            _ => return,
        }
    }
}
