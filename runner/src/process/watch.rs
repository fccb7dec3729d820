//! Finding, awaiting and killing a process, whether or not it is this one's child.

use std::{fs, os::fd::OwnedFd, path::Path, time::Duration};

use hotbed_images::Context;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    process::Child,
};

use crate::error::{Doing, Error};

const PID_FILE: &str = "pid";

/// How a process ended.
#[derive(Debug, Clone, Default)]
pub(crate) struct Exit {
    pub(crate) status: String,
    /// Whether it is known to have succeeded.
    pub(crate) clean: bool,
}

pub(crate) enum Watched {
    Child(Child),
    Other(AsyncFd<OwnedFd>),
}

impl Watched {
    /// Watches the process behind a pidfd.
    pub(crate) fn other(descriptor: OwnedFd) -> Result<Self, Error> {
        // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
        let registered = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
        registered.map(Self::Other).doing("watch a process")
    }

    pub(crate) async fn wait(&mut self) -> Exit {
        match self {
            Self::Child(child) => match child.wait().await {
                Ok(status) => Exit { status: status.to_string(), clean: status.success() },
                Err(error) => Exit { status: error.to_string(), clean: false },
            },
            Self::Other(descriptor) => {
                let _ = descriptor.readable().await;
                Exit { status: "status unknown".into(), clean: false }
            }
        }
    }

    /// A process that has ended already is no error.
    pub(crate) fn kill(&mut self) {
        match self {
            Self::Child(child) => drop(child.start_kill()),
            Self::Other(descriptor) => drop(pidfd_send_signal(descriptor, Signal::KILL)),
        }
    }
}

/// A VMM that an earlier runner started, and that still runs.
pub(crate) struct Recorded {
    pub(super) pid: Pid,
    pub(super) descriptor: OwnedFd,
}

impl Recorded {
    pub(super) fn write(dir: &Path, pid: Pid) -> Result<(), Error> {
        Ok(fs::write(dir.join(PID_FILE), pid.as_raw_nonzero().to_string()).context("write in", dir)?)
    }

    pub(crate) fn find(dir: &Path) -> Option<Self> {
        let pid = Pid::from_raw(fs::read_to_string(dir.join(PID_FILE)).ok()?.parse().ok()?)?;
        let descriptor = pidfd_open(pid, PidfdFlags::empty()).ok()?;
        // The pid may have gone to another process since, which would not have the VM's random id in its arguments.
        let arguments = fs::read(format!("/proc/{}/cmdline", pid.as_raw_nonzero())).ok()?;
        let id = dir.file_name()?.as_encoded_bytes();
        arguments.split(|&byte| byte == 0).any(|argument| argument == id).then_some(Self { pid, descriptor })
    }

    /// Kills it and waits for its end. It blocks.
    pub(crate) fn kill(self) -> Result<(), Error> {
        let _ = pidfd_send_signal(&self.descriptor, Signal::KILL);
        wait_until_gone(&self.descriptor, "ending a VM of the last run")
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
