//! What a sandbox's task does while it is paused.

use std::{future::pending, sync::Arc, time::Duration};

use hotbed_images::{layer::Summary, snapshot::Purpose};
use hotbed_protocol::node::{Durability, EndReason, PauseCause, Resume, Resumed, State, Status};
use jiff::Timestamp;
use tokio::time::{Instant, sleep_until};

use super::{
    Command,
    note::{Doing, PauseFacts},
    task::{Next, Task},
};
use crate::{
    admission::Arrival,
    error::{Error, apart, describe, longer},
    library::{Disk, Key, Lease, Saved, Stored},
    pressure::Phase,
    vm::{Urgency, Vm},
};

/// How much of a pause's newest data is checked, or fetched, before its guest runs. The rest is checked as it is read.
const CHECKED_AHEAD: u64 = 64 << 20;
/// How long commands wait for a sandbox that was paused to make room, and how often it tries to come back.
const RETURN_WAIT: Duration = Duration::from_secs(30);
const RETURN_RETRY: Duration = Duration::from_millis(500);

/// What a paused sandbox's state is held in.
pub(super) enum Hold {
    /// Its stopped VM alone.
    Lingering {
        vm: Box<Vm>,
        capture_at: Instant,
        /// Until when the VM stays for a quick resume, even if its capture is on disk sooner.
        release_at: Instant,
        backoff: Duration,
        failure: Option<String>,
    },
    /// Its stopped VM, until the capture is on disk. With `release_at`, it stays until then as well.
    Saving {
        vm: Box<Vm>,
        stored: Arc<Stored>,
        release_at: Option<Instant>,
    },
    Stored(Arc<Stored>),
}

impl Hold {
    pub(super) fn lingering(vm: Box<Vm>, linger: Duration) -> Self {
        let end = Instant::now() + linger;
        Self::Lingering { vm, capture_at: end, release_at: end, backoff: Duration::ZERO, failure: None }
    }

    fn saved(&self) -> Saved {
        match self {
            Self::Lingering { failure, .. } => Saved { durability: Durability::Resident, failure: failure.clone() },
            Self::Saving { stored, release_at, .. } => {
                let saved = stored.saved().borrow().clone();
                // A repository that fails does not keep the VM.
                let failure = saved.failure.filter(|_| saved.durability == Durability::Resident);
                // `committed` also promises that the VMM is gone, and so does `local` unless it lingers.
                let most = if release_at.is_some() { Durability::Local } else { Durability::Resident };
                Saved { durability: saved.durability.min(most), failure }
            }
            Self::Stored(stored) => stored.saved().borrow().clone(),
        }
    }

    fn into_vm(self) -> Option<Box<Vm>> {
        match self {
            Self::Lingering { vm, .. } | Self::Saving { vm, .. } => Some(vm),
            Self::Stored(_) => None,
        }
    }

    fn hurry(&mut self, release: bool) {
        let now = Instant::now();
        if let Self::Lingering { capture_at, failure: None, .. } = self {
            *capture_at = now;
        }
        if release && let Self::Lingering { release_at, .. } | Self::Saving { release_at: Some(release_at), .. } = self
        {
            *release_at = now;
        }
    }

    /// Waits until there is a next step to take, or it is no longer as `shown`.
    async fn changed(&self, shown: &Saved) {
        match self {
            Self::Lingering { vm, capture_at, .. } => {
                tokio::select! { () = vm.ended() => {} () = sleep_until(*capture_at) => {} }
            }
            Self::Saving { release_at: Some(release_at), .. } if shown.durability == Durability::Local => {
                sleep_until(*release_at).await;
            }
            Self::Saving { stored, .. } | Self::Stored(stored) => {
                if stored.saved().wait_for(|saved| saved != shown).await.is_err() {
                    pending::<()>().await;
                }
            }
        }
    }
}

impl Task {
    pub(super) async fn stay_paused(&mut self, pause: PauseFacts, mut hold: Hold) -> Next {
        let (mut stopping, began) = (false, Instant::now());
        let mut return_at = (pause.cause == PauseCause::MemoryExhausted).then_some(began);
        loop {
            let (saved, mut state) = (hold.saved(), Doing::Paused(pause).state(Durability::Resident));
            if let State::Paused(shown) = &mut state {
                (shown.durability, shown.failure) = (saved.durability, saved.failure.clone());
            }
            if self.publish(state) {
                self.node.news.notify_one();
            }
            if let Some(account) = self.account() {
                account.enter(if saved.failure.is_some() { Phase::Stuck } else { Phase::Leaving });
            }
            let returns = return_at.filter(|_| !stopping && (saved.failure.is_some() || self.seat.is_none()));
            let commands_wait = return_at.is_some() && began.elapsed() < RETURN_WAIT;
            if stopping && (matches!(hold, Hold::Stored(_)) || saved.failure.is_some()) {
                return hold.into_vm().map_or(Next::Leave, |vm| {
                    vm.leave();
                    self.leave_unsaved()
                });
            }
            let command = tokio::select! {
                biased;
                () = self.node.stopping.cancelled(), if !stopping => {
                    stopping = true;
                    hold.hurry(true);
                    continue;
                }
                () = hold.changed(&saved) => None,
                () = sleep_until(returns.unwrap_or(began)), if returns.is_some() => {
                    let asked = Timestamp::now();
                    match self.come_back(pause, &mut hold).await {
                        Ok(new) => {
                            self.log(asked, "sandbox resumed", []);
                            let deadline = asked.saturating_add(pause.left).unwrap_or(Timestamp::MAX);
                            let (_, next) = self.run_again(hold, new, deadline).await;
                            self.node.news.notify_one();
                            return next;
                        }
                        Err(Error::Full(_) | Error::Stalled(_)) => return_at = Some(Instant::now() + RETURN_RETRY),
                        Err(error) => {
                            self.stay(&hold, error);
                            return_at = None;
                        }
                    }
                    continue;
                }
                () = sleep_until(began + RETURN_WAIT), if commands_wait => continue,
                Some(command) = self.inbox.recv(), if !stopping && !commands_wait => Some(command),
            };
            let is_paused = || match return_at {
                Some(_) => Error::Full(format!("sandbox {} is paused until there is memory for it", self.id)).into(),
                None => self.is_paused(),
            };
            let asked = Timestamp::now();
            match command {
                None => match self.advance(pause, hold).await {
                    Ok(next) => hold = next,
                    Err(cause) => return Next::End(EndReason::Lost(cause)),
                },
                Some(Command::Hurry { release, reply }) => {
                    hold.hurry(release);
                    let _ = reply.send(Ok(()));
                }
                Some(Command::Resume(resume, reply)) => {
                    let revived = async {
                        self.take_seat(&hold)?;
                        if resume.memory && pause.memory {
                            self.revive(pause, &mut hold).await
                        } else {
                            self.boot(pause, &mut hold, resume).await.map(Some)
                        }
                    };
                    match revived.await {
                        Ok(new) => {
                            self.facts.on_deadline = resume.on_deadline.unwrap_or(self.facts.on_deadline);
                            self.log(asked, "sandbox resumed", []);
                            let (status, next) = self.run_again(hold, new, resume.deadline).await;
                            let _ = reply.send(Ok(Resumed { was_paused: true, status }));
                            return next;
                        }
                        Err(error) => drop(reply.send(Err(self.stay(&hold, error)))),
                    }
                }
                Some(Command::Rollback { image, deadline, reply }) => {
                    let launched = async {
                        self.take_seat(&hold)?;
                        self.launch(&image).await
                    };
                    match launched.await {
                        Ok(new) => {
                            self.log(asked, "sandbox rolled back", []);
                            let (status, next) = self.run_again(hold, Some(new), deadline).await;
                            let _ = reply.send(Ok(status));
                            return next;
                        }
                        Err(error) => drop(reply.send(Err(self.stay(&hold, error)))),
                    }
                }
                Some(command) => command.refuse(is_paused()),
            }
        }
    }

    /// Takes the pause one step towards the disk. Fails, with the cause, if its state is gone.
    async fn advance(&mut self, pause: PauseFacts, hold: Hold) -> Result<Hold, String> {
        Ok(match hold {
            Hold::Lingering { vm, .. } if !vm.process.is_alive() => return Err(vm.cause_of_end().await),
            Hold::Lingering { mut vm, release_at, backoff, .. } => match vm.capture_stopped(pause.memory).await {
                Ok(image) => {
                    self.discard_pause().await;
                    let purpose = Purpose::Pause(serde_json::json!(self.note(Doing::Paused(pause))));
                    Hold::Saving {
                        vm,
                        stored: self.node.library.keep(Key::pause(&self.id, self.facts.epoch), image, purpose),
                        release_at: Some(release_at).filter(|&at| at > Instant::now()),
                    }
                }
                Err(error) => {
                    let (failure, backoff) = (describe(&error), longer(backoff));
                    tracing::warn!(sandbox = %self.id, "its pause stays in memory: {failure}");
                    let capture_at = Instant::now() + backoff;
                    Hold::Lingering { vm, capture_at, release_at, backoff, failure: Some(failure) }
                }
            },
            Hold::Saving { vm, stored, release_at }
                if stored.saved().borrow().durability >= Durability::Local
                    && release_at.is_none_or(|at| at <= Instant::now()) =>
            {
                vm.process.kill().await;
                self.seat = None;
                Hold::Stored(stored)
            }
            hold => hold,
        })
    }

    /// Gets a guest that was paused to make room running again, if there is room.
    async fn come_back(&mut self, pause: PauseFacts, hold: &mut Hold) -> Result<Option<Vm>, Error> {
        let has_vm = self.seat.is_some();
        if has_vm && !self.node.admission.memory.has_room() {
            return Err(Error::Full("its memory is still short".into()));
        }
        self.take_seat(hold)?;
        let revived = self.revive(pause, hold).await;
        if revived.is_err() && !has_vm {
            self.seat = None;
        }
        revived
    }

    fn take_seat(&mut self, hold: &Hold) -> Result<(), Error> {
        if let Hold::Stored(stored) = hold {
            self.seat = Some(self.node.admit(stored.resources, Arrival::Resumed)?);
        }
        Ok(())
    }

    /// Undoes [`Self::take_seat`] after `error`.
    fn stay(&mut self, hold: &Hold, error: Error) -> hotbed_protocol::Error {
        tracing::warn!(sandbox = %self.id, "it stays paused: {}", describe(&error));
        if matches!(hold, Hold::Stored(_)) {
            self.seat = None;
        }
        error.into()
    }

    /// Gets the guest running with its memory. Returns its VM, unless that is the one that `hold` has.
    async fn revive(&self, pause: PauseFacts, hold: &mut Hold) -> Result<Option<Vm>, Error> {
        match hold {
            Hold::Lingering { vm, .. } | Hold::Saving { vm, .. } if vm.process.is_alive() => {
                // A VMM that answers late has still been told to go on, so the sandbox counts as running either way.
                if let Err(error) = vm.wake(&self.facts.identity).await
                    && !vm.process.is_alive()
                {
                    return Err(error);
                }
                vm.allow_overdraft(false).await;
                Ok(None)
            }
            Hold::Lingering { vm, .. } => Err(Error::Unsaved(vm.cause_of_end().await)),
            Hold::Saving { stored, .. } | Hold::Stored(stored) => {
                self.restore(stored, pause.unresponsive).await.map(Some)
            }
        }
    }

    /// Boots a new guest from the pause's disks, which must have every file that the old one wrote.
    async fn boot(&self, pause: PauseFacts, hold: &mut Hold, resume: Resume) -> Result<Vm, Error> {
        let (launcher, is_synced) = (&self.node.launcher, pause.synced || !pause.memory);
        let refuse = |cause| if resume.allow_unsynced_disk { Ok(()) } else { Err(Error::Unsynced(Box::new(cause))) };
        let image = match hold {
            Hold::Saving { stored, .. } | Hold::Stored(stored) if is_synced => stored.disk_image(),
            Hold::Lingering { vm, .. } | Hold::Saving { vm, .. } if vm.process.is_alive() => {
                if !is_synced {
                    write_files_out(vm, launcher.patience).await.or_else(refuse)?;
                }
                vm.capture_stopped(false).await?
            }
            Hold::Lingering { vm, .. } => return Err(Error::Unsaved(vm.cause_of_end().await)),
            Hold::Saving { stored, .. } | Hold::Stored(stored) => {
                let synced = async {
                    let mut vm = launcher.launch(&stored.image().await?, Urgency::Now).await?;
                    write_files_out(&mut vm, launcher.patience).await?;
                    vm.capture_stopped(false).await
                };
                synced.await.or_else(|cause| refuse(cause).map(|()| stored.disk_image()))?
            }
        };
        self.launch(&image).await
    }

    async fn restore(&self, stored: &Arc<Stored>, unresponsive: bool) -> Result<Vm, Error> {
        let (image, layers) = (stored.image().await?, self.node.library.layers.clone());
        // Damage that is found now leaves the pause as it is. Found later, it would end the sandbox.
        let stacks = image.disks.iter().map(Disk::upper).chain([&image.memory[..]]);
        let newest: Vec<Lease> = stacks.filter_map(|stack| stack.get(1..)?.last()).cloned().collect();
        let store = self.node.launcher.store.clone();
        let check = apart(move || {
            newest.iter().map(|layer| &layer.id).try_for_each(|id| match layers.dir.summary(id)? {
                Summary { data_len: ..=CHECKED_AHEAD, packed_len: None, .. } => layers.dir.verify(id),
                Summary { data_len: ..=CHECKED_AHEAD, .. } => store.client.complete(std::slice::from_ref(id)),
                _ => Ok(()),
            })
        });
        let (mut vm, ()) = tokio::try_join!(self.node.launcher.launch(&image, Urgency::Now), check)?;
        if unresponsive {
            vm.wake(&self.facts.identity).await?;
        } else {
            vm.claim(&self.facts.identity).await?;
        }
        Ok(vm)
    }

    /// Ends the pause, now that the guest runs in `new` or else in the VM of `hold`.
    async fn run_again(&mut self, hold: Hold, new: Option<Vm>, deadline: Timestamp) -> (Status, Next) {
        let mut old = hold.into_vm();
        let Some(vm) = new.map(Box::new).or_else(|| old.take()) else {
            return (self.status(), Next::End(EndReason::Lost("it has no VM".into())));
        };
        // In this order, a runner that dies in between leaves two notes and never none.
        let status = self.enter(&vm, Doing::Running { deadline }).await;
        drop(old);
        self.discard_pause().await;
        (status, Next::Run(vm, deadline))
    }
}

/// Has a stopped guest write out what it has cached, while its users' processes stay frozen. It is stopped afterwards,
/// also if that fails.
async fn write_files_out(vm: &mut Vm, limit: Duration) -> Result<(), Error> {
    let synced = async {
        vm.machine.resume().await?;
        vm.freeze().await?;
        vm.sync(limit).await
    };
    let synced = synced.await;
    vm.stop().await.and(synced)
}
