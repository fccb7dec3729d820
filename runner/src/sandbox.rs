//! The task that owns one sandbox, and the handle through which others ask things of it.
//!
//! ```text
//!            pause                      capture            on disk
//! running ──────────► lingering ──────────────────► saving ───────► stored
//!    ▲                    │                            │               │
//!    └────────────────────┴─── resume, or roll back ───┴───────────────┘
//! ```
//!
//! The task takes its commands in order. A kill goes past them, and works in every state.

mod adopted;
mod askers;
mod note;
mod paused;
mod pausing;
mod pressed;
mod reclaim;
mod running;
mod stalled;
mod task;

use std::sync::Arc;

use hotbed_protocol::{
    Error, ErrorKind, LogEntry, SandboxId,
    node::{Capture, Durability, Epoch, KeptRecord, Pause, Resources, Resume, Resumed, SetEgress, State, Status, Wait},
};
use jiff::Timestamp;
use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

pub(crate) use self::{
    askers::Askers,
    note::{Doing, Facts, Note},
    task::{Beginning, Source, spawn},
};
use crate::{envd::Envd, library::Image};

/// The most connections into one guest at a time.
pub(crate) const MAX_TUNNELS: usize = 2048;

/// What is needed to talk to a running sandbox's guest.
pub(crate) struct Guest {
    pub(crate) envd: Arc<Envd>,
    pub(crate) vmm: Pid,
    pub(crate) tunnels: Arc<Semaphore>,
    /// Cancelled when the sandbox pauses, rolls back or ends.
    pub(crate) cut: CancellationToken,
    /// Cancelled instead when the runner stops, and leaves the guest running.
    pub(crate) left: CancellationToken,
    /// What the host has to add to the guest's log.
    pub(crate) events: Vec<LogEntry>,
}

/// A running sandbox at one moment.
pub(crate) struct Captured {
    pub(crate) image: Image,
    pub(crate) cost: Capture,
    pub(crate) facts: Facts,
}

type Reply<T> = oneshot::Sender<Result<T, Error>>;

enum Command {
    Reach(Reply<Arc<Guest>>),
    SetDeadline(Timestamp, Reply<Status>),
    SetEgress(SetEgress, Reply<()>),
    Pause(Pause, Reply<Status>),
    /// Pauses it as a stop of its node would.
    Suspend(Reply<Status>),
    /// Starts a pause's capture now. With `release`, its VM lingers no longer either.
    Hurry {
        release: bool,
        reply: Reply<()>,
    },
    Resume(Resume, Reply<Resumed>),
    Capture {
        memory: bool,
        sync: bool,
        reply: Reply<Captured>,
    },
    Rollback {
        image: Image,
        deadline: Timestamp,
        reply: Reply<Status>,
    },
}

impl Command {
    fn refuse(self, error: Error) {
        match self {
            Self::Reach(reply) => drop(reply.send(Err(error))),
            Self::SetDeadline(_, reply)
            | Self::Pause(_, reply)
            | Self::Suspend(reply)
            | Self::Rollback { reply, .. } => drop(reply.send(Err(error))),
            Self::SetEgress(_, reply) | Self::Hurry { reply, .. } => drop(reply.send(Err(error))),
            Self::Resume(_, reply) => drop(reply.send(Err(error))),
            Self::Capture { reply, .. } => drop(reply.send(Err(error))),
        }
    }
}

/// What can be read of a sandbox's facts without waiting for its task.
#[derive(Clone)]
struct Published {
    egress_digest: i64,
    record: Option<KeptRecord>,
}

/// The way to a sandbox's task.
#[derive(Clone)]
pub(crate) struct Handle {
    id: SandboxId,
    pub(crate) epoch: Epoch,
    pub(crate) resources: Resources,
    published: Arc<Mutex<Published>>,
    commands: mpsc::Sender<Command>,
    askers: Askers,
    status: watch::Receiver<Status>,
    kill: CancellationToken,
    /// Cancelled once the task has ended.
    gone: CancellationToken,
}

impl Handle {
    pub(crate) fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    pub(crate) fn egress_digest(&self) -> i64 {
        self.published.lock().egress_digest
    }

    pub(crate) fn record(&self) -> Option<KeptRecord> {
        self.published.lock().record.clone()
    }

    pub(crate) async fn guest(&self) -> Result<Arc<Guest>, Error> {
        self.ask(Command::Reach).await
    }

    /// Does something with the guest. If it is cut off meanwhile, fails with what became of the sandbox.
    pub(crate) async fn unless_cut<T>(&self, guest: &Guest, work: impl Future<Output = T>) -> Result<T, Error> {
        match guest.cut.run_until_cancelled(work).await {
            Some(done) => Ok(done),
            None => {
                self.guest().await.and(Err(Error::new(ErrorKind::Unavailable, "the sandbox has just been restarted")))
            }
        }
    }

    pub(crate) async fn set_deadline(&self, deadline: Timestamp) -> Result<Status, Error> {
        self.ask(|reply| Command::SetDeadline(deadline, reply)).await
    }

    pub(crate) async fn set_egress(&self, change: SetEgress) -> Result<(), Error> {
        self.ask(|reply| Command::SetEgress(change, reply)).await
    }

    pub(crate) async fn pause(&self, pause: Pause) -> Result<Status, Error> {
        self.ask(|reply| Command::Pause(pause, reply)).await
    }

    pub(crate) async fn suspend(&self) -> Result<Status, Error> {
        self.ask(Command::Suspend).await
    }

    pub(crate) async fn wait(&self, wait: Wait) -> Result<Status, Error> {
        if wait.hurry {
            let release = wait.durability == Durability::Committed;
            self.ask(|reply| Command::Hurry { release, reply }).await?;
        }
        let settled = |status: &Status| match &status.state {
            State::Running { .. } => true,
            State::Paused(pause) => pause.durability >= wait.durability || pause.failure.is_some(),
        };
        self.status.clone().wait_for(settled).await.map(|status| status.clone()).map_err(|_| self.no_task())
    }

    pub(crate) async fn resume(&self, resume: Resume) -> Result<Resumed, Error> {
        self.ask(|reply| Command::Resume(resume, reply)).await
    }

    /// Resumes it with the time that it had left, and with no other change.
    pub(crate) async fn resume_for(&self, left: jiff::SignedDuration) -> Result<Resumed, Error> {
        let deadline = Timestamp::now().saturating_add(left).unwrap_or(Timestamp::MAX);
        self.resume(Resume { epoch: self.epoch, deadline, memory: true, allow_unsynced_disk: false, on_deadline: None })
            .await
    }

    /// With `sync`, its disks get every file that its guest has written.
    pub(crate) async fn capture(&self, memory: bool, sync: bool) -> Result<Captured, Error> {
        self.ask(|reply| Command::Capture { memory, sync, reply }).await
    }

    pub(crate) async fn roll_back(&self, image: Image, deadline: Timestamp) -> Result<Status, Error> {
        self.ask(|reply| Command::Rollback { image, deadline, reply }).await
    }

    /// Ends the sandbox, whatever it is doing. The future only waits until that is done.
    pub(crate) fn kill(&self) -> impl Future<Output = ()> + use<> {
        self.kill.cancel();
        self.gone.clone().cancelled_owned()
    }

    async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T, Error> {
        let ((reply, answer), _asking) = (oneshot::channel(), self.askers.join());
        if self.commands.send(command(reply)).await.is_ok()
            && let Ok(answer) = answer.await
        {
            return answer;
        }
        self.gone.cancelled().await;
        Err(self.no_task())
    }

    /// A task that ends without its sandbox's end leaves it for the next runner.
    fn no_task(&self) -> Error {
        if self.kill.is_cancelled() { not_found(&self.id) } else { crate::Error::Stopping.into() }
    }
}

pub(crate) fn not_found(id: &SandboxId) -> Error {
    Error::new(ErrorKind::NotFound, format!("sandbox {id} is not on this node"))
}
