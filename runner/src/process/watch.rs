//! Finding, awaiting and killing a process, whether or not it is this one's child.

use std::{
    fs,
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::ExitStatusExt,
    },
    path::Path,
    process::ExitStatus,
    time::{Duration, Instant},
};

use hotbed_images::{Context, files};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{
        Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitOptions, kill_process, pidfd_open, pidfd_send_signal,
        waitid, waitpid,
    },
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    process::Child,
};

use crate::error::{Doing, Error};

const PID_FILE: &str = "pid";
const SUSPEND_LIMIT: Duration = Duration::from_secs(5);

/// How a process ended.
#[derive(Debug, Clone, Default)]
pub(crate) struct Exit {
    pub(crate) status: String,
    /// Whether it is known to have succeeded.
    pub(crate) clean: bool,
}

pub(crate) enum Watched {
    Child(Child),
    /// A pidfd, and how its process ended once that is known.
    Other(AsyncFd<OwnedFd>, Option<Exit>),
}

impl Watched {
    /// Watches the process behind a pidfd.
    pub(crate) fn other(descriptor: OwnedFd) -> Result<Self, Error> {
        // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
        let registered = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
        registered.map(|descriptor| Self::Other(descriptor, None)).doing("watch a process")
    }

    pub(crate) async fn wait(&mut self) -> Exit {
        match self {
            Self::Child(child) => match child.wait().await {
                Ok(status) => Exit { status: status.to_string(), clean: status.success() },
                Err(error) => Exit { status: error.to_string(), clean: false },
            },
            Self::Other(descriptor, exit) => {
                let _ = descriptor.readable().await;
                exit.get_or_insert_with(|| reap(descriptor.get_ref())).clone()
            }
        }
    }

    /// A process that has ended already is no error.
    pub(crate) fn kill(&mut self) {
        match self {
            Self::Child(child) => drop(child.start_kill()),
            Self::Other(descriptor, _) => drop(pidfd_send_signal(descriptor, Signal::KILL)),
        }
    }
}

/// Only the parent of a process that has ended learns how it did.
fn reap(process: &OwnedFd) -> Exit {
    let ended = rustix::io::retry_on_intr(|| waitid(WaitId::PidFd(process.as_fd()), WaitIdOptions::EXITED));
    let raw = ended.ok().flatten().and_then(|how| how.exit_status().map(|code| code << 8).or(how.terminating_signal()));
    match raw.map(ExitStatus::from_raw) {
        Some(status) => Exit { status: status.to_string(), clean: status.success() },
        None => Exit { status: "status unknown".into(), clean: false },
    }
}

/// Ends a child that nothing watches. It blocks.
pub(super) fn kill_child(pid: Pid) {
    let _ = kill_process(pid, Signal::KILL).and_then(|()| waitpid(Some(pid), WaitOptions::empty()));
}

/// What tells a process from every other that has had its pid. Unlike its arguments, it cannot change this.
fn birth(pid: Pid) -> Option<String> {
    let fields = after_name(format!("/proc/{}/stat", pid.as_raw_nonzero()).as_ref())?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {boot}", fields.split_whitespace().nth(19)?))
}

/// The fields of a `stat` file from the state on. The name before them is the process's own to choose.
fn after_name(stat: &Path) -> Option<String> {
    String::from_utf8(fs::read(stat).ok()?.rsplit(|&byte| byte == b')').next()?.to_vec()).ok()
}

/// A VMM that an earlier runner started, and that still runs.
pub(crate) struct Recorded {
    pub(super) pid: Pid,
    pub(super) descriptor: OwnedFd,
}

impl Recorded {
    pub(super) fn write(dir: &Path, pid: Pid) -> Result<(), Error> {
        let text = format!("{} {}", pid.as_raw_nonzero(), birth(pid).unwrap_or_default());
        Ok(fs::write(dir.join(PID_FILE), text).context("write in", dir)?)
    }

    pub(crate) fn find(dir: &Path) -> Option<Self> {
        let text = fs::read_to_string(dir.join(PID_FILE)).ok()?;
        let (pid, born) = text.split_once(' ')?;
        let pid = Pid::from_raw(pid.parse().ok()?)?;
        let descriptor = pidfd_open(pid, PidfdFlags::empty()).ok()?;
        let has_ended = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        (birth(pid)? == born && !has_ended).then_some(Self { pid, descriptor })
    }

    /// Those of the VMs whose folders are in `vms`.
    pub(crate) fn all_in(vms: &Path) -> Result<Vec<Self>, Error> {
        Ok(files::entries(vms)?.iter().filter_map(|dir| Self::find(dir)).collect())
    }

    /// One that has ended is no error.
    pub(crate) fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.descriptor, signal);
    }

    /// Kills it and waits for its end. It blocks.
    pub(crate) fn kill(self) -> Result<(), Error> {
        self.signal(Signal::KILL);
        wait_until_gone(&self.descriptor, "ending a VM of the last run")
    }

    /// Whether every one of its threads has stopped or ended.
    fn has_stopped(&self) -> bool {
        let threads = files::entries(format!("/proc/{}/task", self.pid.as_raw_nonzero()).as_ref()).unwrap_or_default();
        let is_still = |state: &str| state.trim_start().starts_with(['T', 'Z', 'X']);
        threads.iter().all(|thread| after_name(&thread.join("stat")).is_none_or(|fields| is_still(&fields)))
    }
}

/// VMMs that stand still until this is dropped. A thread stops only between system calls, so they have no request open.
pub(crate) struct Suspended(Vec<Recorded>);

impl Suspended {
    /// Stops the VMMs whose folders are in `vms`. Gives nothing if one is stuck in a request. It blocks.
    pub(crate) fn all_in(vms: &Path) -> Result<Option<Self>, Error> {
        let (suspended, began) = (Self(Recorded::all_in(vms)?), Instant::now());
        suspended.0.iter().for_each(|vmm| vmm.signal(Signal::STOP));
        for vmm in &suspended.0 {
            while !vmm.has_stopped() {
                if began.elapsed() > SUSPEND_LIMIT {
                    return Ok(None);
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(Some(suspended))
    }
}

impl Drop for Suspended {
    fn drop(&mut self) {
        self.0.iter().for_each(|vmm| vmm.signal(Signal::CONT));
    }
}

/// Blocks until the process behind a pidfd has ended.
pub(crate) fn wait_until_gone(process: &OwnedFd, what: &'static str) -> Result<(), Error> {
    let limit = Timespec { tv_sec: 60, tv_nsec: 0 };
    match rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&limit))) {
        Ok(0) => Err(Error::Timeout { what, limit: Duration::from_secs(limit.tv_sec.unsigned_abs()) }),
        other => other.map(drop).doing("wait for a process"),
    }
}
