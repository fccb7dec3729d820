//! The task that owns one sandbox, and the handle through which others ask things of it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use hotbed_images::snapshot::Snapshot;
use hotbed_protocol::{
    Error, ErrorKind, LogEntry, LogLevel, SandboxId,
    node::{EndReason, Epoch, Start, Started},
};
use jiff::Timestamp;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::{envd::Envd, error::describe, node::Node, pool::WarmVm, vm::Vm};

/// The most connections into one guest at a time.
pub(crate) const MAX_TUNNELS: usize = 2048;

/// What is needed to talk to a running sandbox's guest.
pub(crate) struct Guest {
    pub(crate) envd: Arc<Envd>,
    pub(crate) tunnels: Arc<Semaphore>,
    /// What the host has to add to the guest's log.
    pub(crate) started: LogEntry,
}

enum Command {
    SetDeadline(Timestamp, oneshot::Sender<()>),
    Reach(oneshot::Sender<Arc<Guest>>),
}

/// The way to a sandbox's task.
#[derive(Clone)]
pub(crate) struct Handle {
    id: SandboxId,
    pub(crate) epoch: Epoch,
    commands: mpsc::Sender<Command>,
    /// Apart from the commands, so that it never waits behind one.
    kill: CancellationToken,
    /// Cancelled once the VM has stopped and the node has forgotten the sandbox.
    pub(crate) gone: CancellationToken,
}

impl Handle {
    /// A handle, and the task that it leads to. The task starts the sandbox and tells `started` how that went.
    pub(crate) fn new(
        node: Arc<Node>,
        snapshot: Arc<Snapshot>,
        start: Start,
        started: oneshot::Sender<Result<Started, Error>>,
    ) -> (Self, impl Future<Output = ()>) {
        let (commands, inbox) = mpsc::channel(16);
        let (id, epoch) = (start.identity.sandbox_id.clone(), start.epoch);
        let handle = Self { id, epoch, commands, kill: CancellationToken::new(), gone: CancellationToken::new() };
        let task = Task { node, id: handle.id.clone(), kill: handle.kill.clone(), inbox };
        let gone = handle.gone.clone().drop_guard();
        (handle, async move {
            task.live(snapshot, start, started).await;
            drop(gone);
        })
    }

    pub(crate) async fn set_deadline(&self, deadline: Timestamp) -> Result<(), Error> {
        self.ask(|reply| Command::SetDeadline(deadline, reply)).await
    }

    pub(crate) async fn guest(&self) -> Result<Arc<Guest>, Error> {
        self.ask(Command::Reach).await
    }

    /// Ends the sandbox, whatever it is doing. [`Self::gone`] tells when that is done.
    pub(crate) fn kill(&self) {
        self.kill.cancel();
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        self.commands.send(command(reply)).await.map_err(|_| not_found(&self.id))?;
        answer.await.map_err(|_| not_found(&self.id))
    }
}

pub(crate) fn not_found(id: &SandboxId) -> Error {
    Error::new(ErrorKind::NotFound, format!("sandbox {id} is not running on this node"))
}

struct Task {
    node: Arc<Node>,
    id: SandboxId,
    kill: CancellationToken,
    inbox: mpsc::Receiver<Command>,
}

impl Task {
    async fn live(mut self, snapshot: Arc<Snapshot>, start: Start, started: oneshot::Sender<Result<Started, Error>>) {
        let claimed = tokio::select! {
            claimed = claim(&self.node, snapshot, &start) => claimed.map_err(Error::from),
            _ = self.told_to_end() => Err(Error::new(ErrorKind::Unavailable, "the sandbox was stopped as it started")),
        };
        let (vm, warm) = match claimed {
            Ok(claimed) => claimed,
            Err(error) => {
                tracing::warn!(sandbox = %self.id, "cannot start: {error}");
                self.node.forget(&self.id, None);
                let _ = started.send(Err(error));
                return;
            }
        };
        let _ = started.send(Ok(Started { warm }));
        self.node.pool.refill();

        let reason = self.run(&vm, warm, start.deadline).await;
        self.inbox.close();
        vm.process.kill().await;
        match &reason {
            EndReason::Lost(cause) => tracing::warn!(sandbox = %self.id, "lost: {cause}"),
            reason => tracing::debug!(sandbox = %self.id, ?reason, "ended"),
        }
        self.node.forget(&self.id, Some(reason).filter(|reason| *reason != EndReason::Killed));
    }

    /// Takes commands until the sandbox has to end.
    async fn run(&mut self, vm: &Vm, warm: bool, mut deadline: Timestamp) -> EndReason {
        let started = LogEntry {
            timestamp: Timestamp::now(),
            level: LogLevel::Info,
            message: "sandbox started".into(),
            fields: BTreeMap::from([("pool".into(), if warm { "hit" } else { "miss" }.into())]),
        };
        let guest = Arc::new(Guest { envd: vm.envd.clone(), tunnels: Arc::new(Semaphore::new(MAX_TUNNELS)), started });
        let mut told_to_end = std::pin::pin!(self.told_to_end());
        loop {
            let Ok(left) = Duration::try_from(Timestamp::now().duration_until(deadline)) else {
                return EndReason::Expired;
            };
            tokio::select! {
                biased;
                reason = &mut told_to_end => return reason,
                cause = vm.lost() => return EndReason::Lost(cause),
                // The deadline is a time of day, so a step of the host's clock has to be noticed.
                () = tokio::time::sleep(left.min(Duration::from_secs(10))) => {}
                Some(command) = self.inbox.recv() => match command {
                    Command::SetDeadline(new, reply) => {
                        deadline = new;
                        let _ = reply.send(());
                    }
                    Command::Reach(reply) => drop(reply.send(guest.clone())),
                },
            }
        }
    }

    fn told_to_end(&self) -> impl Future<Output = EndReason> + use<> {
        let (kill, stopping) = (self.kill.clone(), self.node.stopping.clone());
        async move {
            tokio::select! {
                () = kill.cancelled() => EndReason::Killed,
                () = stopping.cancelled() => EndReason::NodeStopped,
            }
        }
    }
}

/// A VM with the sandbox's identity, and whether it was a warm one.
async fn claim(node: &Node, snapshot: Arc<Snapshot>, start: &Start) -> Result<(Vm, bool), crate::Error> {
    let patience = node.launcher.patience;
    if let Some(warm) = node.pool.take(&snapshot.id) {
        match warm.claim(start.identity.clone(), patience).await {
            Ok(vm) => return Ok((vm, true)),
            Err(error) => tracing::warn!("a warm VM failed, so the snapshot is restored: {}", describe(&error)),
        }
    }
    let restored = WarmVm::restore(&node.launcher, snapshot).await?;
    Ok((restored.claim(start.identity.clone(), patience).await?, false))
}
