//! A sandbox's task: how it begins, what its states share, and how it ends.

use std::{collections::VecDeque, pin::Pin, sync::Arc};

use hotbed_observe::phase;
use hotbed_protocol::{
    Error, ErrorKind, LogEntry, LogLevel, SandboxId,
    node::{Durability, EndReason, KeptRecord, Resources, State, Status, egress_digest},
};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::{
    Askers, Command, Facts, Handle, Note, Published,
    note::{Doing, PauseFacts},
    paused::Hold,
};
use crate::{
    admission::Seat,
    error::describe,
    library::{Image, Key, Stored},
    node::Node,
    pressure::Account,
    process::Exit,
    vm::{Inherited, Urgency, Vm},
};

/// How many of the host's log entries a sandbox keeps.
const MAX_EVENTS: usize = 64;

/// What a new sandbox is a copy of.
pub(crate) enum Source {
    /// It may have warm VMs.
    Snapshot(Arc<Stored>),
    Fork(Image),
}

/// How a task comes by its sandbox.
pub(crate) enum Beginning {
    /// The reply is whether a warm VM served.
    New {
        facts: Facts,
        seat: Seat,
        source: Source,
        deadline: Timestamp,
        reply: oneshot::Sender<Result<bool, Error>>,
        askers: Askers,
    },
    Adopted {
        note: Note,
        seat: Seat,
        vm: Box<Inherited>,
    },
    Stored {
        note: Note,
        stored: Arc<Stored>,
    },
}

/// What a task does next.
pub(super) enum Next {
    Run(Box<Vm>, Timestamp),
    Pause(PauseFacts, Hold),
    End(EndReason),
    /// The runner is stopping, and the sandbox is where the next one will find it.
    Leave,
}

pub(super) struct Task {
    pub(super) node: Arc<Node>,
    pub(super) id: SandboxId,
    pub(super) facts: Facts,
    published: Arc<Mutex<Published>>,
    pub(super) inbox: mpsc::Receiver<Command>,
    pub(super) events: VecDeque<LogEntry>,
    /// Held for as long as the sandbox has a VM.
    pub(super) seat: Option<Seat>,
    /// The revision of the last note.
    pub(super) noted: u64,
    status: watch::Sender<Status>,
    /// The end of the last VMM that it had.
    pub(super) exit: Option<Pin<Box<dyn Future<Output = Exit> + Send + Sync>>>,
}

/// Enters a sandbox in the node's table and starts its task.
pub(crate) fn spawn(node: &Arc<Node>, beginning: Beginning) -> Result<Handle, Error> {
    let (facts, resources, state, noted): (_, Resources, _, _) = match &beginning {
        Beginning::New { facts, source, deadline, .. } => {
            let resources = match source {
                Source::Snapshot(stored) => stored.resources,
                Source::Fork(image) => image.resources,
            };
            (facts, resources, State::Running { deadline: *deadline }, 0)
        }
        Beginning::Adopted { note, vm, .. } => {
            (&note.facts, vm.resources(), note.doing.state(Durability::Resident), note.revision)
        }
        Beginning::Stored { note, stored } => {
            (&note.facts, stored.resources, note.doing.state(stored.saved().borrow().durability), note.revision)
        }
    };
    let (id, (commands, inbox)) = (facts.identity.sandbox_id.clone(), mpsc::channel(16));
    let (publish, status) = watch::channel(Status::new(node.next_revision(), state));
    let (kill, gone) = (CancellationToken::new(), CancellationToken::new());
    let askers = if let Beginning::New { askers, .. } = &beginning { askers.clone() } else { Askers::default() };
    let handle = Handle {
        id: id.clone(),
        epoch: facts.epoch,
        resources,
        published: Arc::new(Mutex::new(facts.into())),
        commands,
        askers: askers.clone(),
        status,
        kill: kill.clone(),
        gone: gone.clone(),
    };
    node.enter(&id, handle.clone())?;
    let task = Task {
        node: node.clone(),
        id,
        facts: facts.clone(),
        published: handle.published.clone(),
        inbox,
        events: VecDeque::new(),
        seat: None,
        noted,
        status: publish,
        exit: None,
    };
    node.tasks.spawn(async move {
        let _gone = gone.drop_guard();
        askers.serve(Box::pin(task.live(beginning, kill))).await;
    });
    Ok(handle)
}

impl From<&Facts> for Published {
    fn from(facts: &Facts) -> Self {
        let record = facts.record.clone().map(|record| KeptRecord { record, on_deadline: facts.on_deadline });
        Self { egress_digest: egress_digest(&facts.egress), record }
    }
}

impl Doing {
    pub(super) fn state(self, durability: Durability) -> State {
        match self {
            Self::Running { deadline } => State::Running { deadline },
            Self::Paused(PauseFacts { at, cause, memory, unresponsive, left, .. }) => {
                State::Paused(hotbed_protocol::node::Paused {
                    at,
                    cause,
                    memory,
                    unresponsive,
                    left,
                    durability,
                    failure: None,
                })
            }
        }
    }
}

impl Task {
    async fn live(mut self, beginning: Beginning, kill: CancellationToken) {
        let life = async {
            let mut next = self.begin(beginning).await;
            loop {
                next = match next {
                    Next::Run(vm, deadline) => self.run(vm, deadline).await,
                    Next::Pause(pause, hold) => self.stay_paused(pause, hold).await,
                    Next::End(reason) => return Some(reason),
                    Next::Leave => return None,
                };
            }
        };
        let Some(reason) = kill.run_until_cancelled(life).await.unwrap_or(Some(EndReason::Killed)) else { return };
        kill.cancel();
        if let Some(exit) = self.exit.take() {
            exit.await;
        }
        self.seat = None;
        self.discard_pause().await;
        match &reason {
            EndReason::Lost(cause) => tracing::warn!(sandbox = %self.id, "lost: {cause}"),
            reason => tracing::debug!(sandbox = %self.id, ?reason, "ended"),
        }
        self.node.forget(&self.id, Some(reason).filter(|reason| *reason != EndReason::Killed));
    }

    async fn begin(&mut self, beginning: Beginning) -> Next {
        match beginning {
            Beginning::New { seat, source, deadline, reply, .. } => {
                self.seat = Some(seat);
                let asked = Timestamp::now();
                match self.start(source).await {
                    Ok((vm, warm)) => {
                        self.log(asked, "sandbox started", [("pool", if warm { "hit" } else { "miss" })]);
                        self.enter(&vm, Doing::Running { deadline }).await;
                        let _ = reply.send(Ok(warm));
                        self.node.pool.refill();
                        Next::Run(Box::new(vm), deadline)
                    }
                    Err(error) => {
                        tracing::warn!(sandbox = %self.id, "cannot start: {}", describe(&error));
                        self.seat = None;
                        let _ = reply.send(Err(error.into()));
                        Next::End(EndReason::Killed)
                    }
                }
            }
            Beginning::Adopted { note, seat, vm } => {
                self.seat = Some(seat);
                self.adopt(*vm, note.doing).await
            }
            Beginning::Stored { note, stored } => match note.doing {
                Doing::Paused(pause) => Next::Pause(pause, Hold::Stored(stored)),
                Doing::Running { .. } => Next::End(EndReason::Lost("its pause's record says that it runs".into())),
            },
        }
    }

    /// A VM with the sandbox's identity, and whether it was a warm one.
    async fn start(&self, source: Source) -> Result<(Vm, bool), crate::Error> {
        let image = match source {
            Source::Fork(image) => image,
            Source::Snapshot(stored) => {
                if let Some(warm) = self.node.pool.take(&stored) {
                    match warm.claim(&self.facts.identity).await {
                        Ok(vm) => return Ok((vm, true)),
                        Err(error) => {
                            tracing::warn!("a warm VM failed, so the snapshot is restored: {}", describe(&error))
                        }
                    }
                }
                stored.image().await?
            }
        };
        Ok((self.launch(&image).await?, false))
    }

    /// A new VM of `image` with the sandbox's identity.
    pub(super) async fn launch(&self, image: &Image) -> Result<Vm, crate::Error> {
        let _first = self.node.pool.give_way();
        let mut vm = self.node.launcher.launch(image, Urgency::Now).await?;
        vm.claim(&self.facts.identity).await?;
        Ok(vm)
    }

    /// Writes down and publishes that the sandbox has this VM and is doing this.
    pub(super) async fn enter(&mut self, vm: &Vm, doing: Doing) -> Status {
        self.follow(vm);
        self.connect(vm, doing).await;
        self.noted = self.node.next_revision();
        *self.published.lock() = Published::from(&self.facts);
        // On a full disk the sandbox is worth more than its note.
        if let Err(error) = phase("note", vm.write_note(&self.note(doing))).await {
            tracing::warn!(sandbox = %self.id, "a restart of the runner would not find it as it is: {}", describe(&error));
        }
        self.publish(doing.state(Durability::Resident));
        self.status()
    }

    /// Has the end of this VM awaited, and its memory watched.
    pub(super) fn follow(&mut self, vm: &Vm) {
        self.exit = Some(Box::pin(vm.process.exited()));
        if let Some(account) = self.account() {
            account.attach(vm.process.pid(), vm.block_devices(), self.facts.auto_resume);
        }
    }

    pub(super) fn account(&self) -> Option<Arc<Account>> {
        self.seat.as_ref().map(|seat| seat.account.clone())
    }

    /// Opens the way out of a guest that runs, and closes that of a paused one.
    pub(super) async fn connect(&self, vm: &Vm, doing: Doing) {
        let outcome = match doing {
            Doing::Paused(_) => vm.envd.slot().close_egress().await,
            Doing::Running { .. } => vm.envd.slot().open_egress(&self.facts.egress).await,
        };
        if let Err(error) = outcome {
            tracing::error!(sandbox = %self.id, "cannot set its outbound network up: {error}");
        }
    }

    pub(super) fn note(&self, doing: Doing) -> Note {
        Note { revision: self.noted, facts: self.facts.clone(), doing }
    }

    /// Says whether that was a change.
    pub(super) fn publish(&self, state: State) -> bool {
        self.status.send_if_modified(|status| {
            let changed = status.state != state;
            if changed {
                let stalled = status.stalled.take().filter(|_| matches!(state, State::Running { .. }));
                *status = Status { revision: self.node.next_revision(), state, stalled };
            }
            changed
        })
    }

    /// Says what the guest waits for, if for anything.
    pub(super) fn publish_stall(&self, stalled: Option<String>) {
        let before = self.status().stalled;
        match (&before, &stalled) {
            _ if before == stalled => return,
            (None, Some(reason)) => tracing::warn!(sandbox = %self.id, "stalled: {reason}"),
            (Some(_), None) => tracing::info!(sandbox = %self.id, "it goes on"),
            _ => {}
        }
        self.status.send_modify(|status| (status.revision, status.stalled) = (self.node.next_revision(), stalled));
        self.node.news.notify_one();
    }

    pub(super) fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    pub(super) async fn discard_pause(&self) {
        if let Err(error) = self.node.library.discard(Key::pause(&self.id, self.facts.epoch)).await {
            tracing::error!(sandbox = %self.id, "cannot remove its pause: {}", describe(&error));
        }
    }

    /// A guest's clock is set as it starts to run, and lags by however long that takes. So an event that must sort before
    /// the guest's own entries has the time at which it was asked for.
    pub(super) fn log<const N: usize>(&mut self, timestamp: Timestamp, message: &str, fields: [(&str, &str); N]) {
        let fields = fields.map(|(name, value)| (name.into(), value.into())).into();
        self.events.push_back(LogEntry { timestamp, level: LogLevel::Info, message: message.into(), fields });
        self.events.drain(..self.events.len().saturating_sub(MAX_EVENTS));
    }

    pub(super) fn is_paused(&self) -> Error {
        Error::new(ErrorKind::Paused, format!("sandbox {} is paused", self.id))
    }
}
