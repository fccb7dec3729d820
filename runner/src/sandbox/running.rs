//! What a sandbox's task does while it runs.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use hotbed_protocol::node::{EndReason, OnDeadline, PauseCause, Resumed, egress_digest};
use jiff::Timestamp;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::{
    Captured, Command, Guest, MAX_TUNNELS,
    note::{Doing, PauseFacts},
    paused::Hold,
    pressed::Then,
    task::{Next, Task},
};
use crate::{
    OnStop,
    error::{Doing as _, Error, describe},
    pressure::{Account, Phase},
    vm::Vm,
};

/// The deadline is a time of day, so a step of the host's clock has to be noticed.
const CLOCK_CHECK: Duration = Duration::from_secs(10);

impl Task {
    pub(super) async fn run(&mut self, mut vm: Box<Vm>, mut deadline: Timestamp) -> Next {
        let guest = Arc::new(Guest {
            envd: vm.envd.clone(),
            vmm: vm.process.pid(),
            tunnels: Arc::new(Semaphore::new(MAX_TUNNELS)),
            cut: CancellationToken::new(),
            events: self.events.clone().into(),
        });
        let _cut = guest.cut.clone().drop_guard();
        let Some(account) = self.account() else { return Next::End(EndReason::Lost("it has no seat".into())) };
        account.enter(Phase::Running);
        loop {
            let Ok(left) = Duration::try_from(Timestamp::now().duration_until(deadline)) else {
                return match self.facts.on_deadline {
                    OnDeadline::Kill => Next::End(EndReason::Expired),
                    what => self.pause_unasked(vm, deadline, PauseCause::Deadline, what == OnDeadline::Pause).await,
                };
            };
            let command = tokio::select! {
                biased;
                () = vm.ended() => return Next::End(EndReason::Lost(vm.cause_of_end().await)),
                () = self.node.stopping.cancelled() => return match self.node.on_stop {
                    OnStop::Pause => self.pause_unasked(vm, deadline, PauseCause::NodeStop, true).await,
                    OnStop::Leave => {
                        vm.leave();
                        Next::Leave
                    }
                },
                _ = account.other_than(Phase::Running) => match self.give_way(&mut vm, &guest, &account, left).await {
                    Then::GoOn => continue,
                    Then::Serve(command) => *command,
                    Then::Pause(cause) => {
                        let why = if cause == PauseCause::MemoryPressure { "is idle" } else { "has to make room" };
                        tracing::info!(sandbox = %self.id, "paused, since memory is short and it {why}");
                        return self.pause_unasked(vm, deadline, cause, true).await;
                    }
                },
                Some(command) = self.inbox.recv() => command,
                () = tokio::time::sleep(left.min(CLOCK_CHECK)) => continue,
            };
            let asked = Timestamp::now();
            match command {
                Command::Reach(reply) => drop(reply.send(Ok(guest.clone()))),
                Command::Hurry(reply) => drop(reply.send(Ok(()))),
                Command::SetDeadline(new, reply) => {
                    deadline = new;
                    let _ = reply.send(Ok(self.enter(&vm, Doing::Running { deadline }).await));
                }
                Command::SetEgress(egress, reply) => {
                    let changed = vm.envd.slot().open_egress(&egress).await.doing("change the sandbox's network rules");
                    if changed.is_ok() {
                        self.egress_digest.store(egress_digest(&egress), Ordering::Relaxed);
                        self.facts.egress = egress;
                        self.enter(&vm, Doing::Running { deadline }).await;
                    }
                    let _ = reply.send(changed.map_err(Into::into));
                }
                Command::Resume(resume, reply) => {
                    deadline = deadline.max(resume.deadline);
                    self.facts.on_deadline = resume.on_deadline.unwrap_or(self.facts.on_deadline);
                    let status = self.enter(&vm, Doing::Running { deadline }).await;
                    let _ = reply.send(Ok(Resumed { was_paused: false, status }));
                }
                Command::Pause(request, reply) => {
                    let strict = request.strict || !request.memory;
                    match self.pause(&mut vm, deadline, PauseCause::Requested, request.memory, strict).await {
                        Ok(pause) => {
                            guest.cut.cancel();
                            let _ = reply.send(Ok(self.status()));
                            // Only a guest that keeps its memory can simply be continued.
                            let linger = if pause.memory { self.node.linger } else { Duration::ZERO };
                            return Next::Pause(pause, Hold::lingering(vm, linger));
                        }
                        Err(error) => drop(reply.send(Err(error.into()))),
                    }
                }
                Command::Capture { memory, reply } => {
                    let captured = vm.capture_running(memory).await;
                    let captured = captured.map(|(image, cost)| Captured { image, cost, facts: self.facts.clone() });
                    let _ = reply.send(captured.map_err(Into::into));
                }
                Command::Rollback { image, reply, .. } => match self.launch(&image).await {
                    Ok(next) => {
                        self.log(asked, "sandbox rolled back", []);
                        let status = self.enter(&next, Doing::Running { deadline }).await;
                        guest.cut.cancel();
                        vm.process.kill().await;
                        let _ = reply.send(Ok(status));
                        return Next::Run(Box::new(next), deadline);
                    }
                    Err(error) => drop(reply.send(Err(error.into()))),
                },
            }
        }
    }

    /// Stops the guest, and says so. After a failure it goes on.
    async fn pause(
        &mut self,
        vm: &mut Vm,
        deadline: Timestamp,
        cause: PauseCause,
        memory: bool,
        strict: bool,
    ) -> Result<PauseFacts, Error> {
        let frozen = match self.account() {
            Some(account) if !strict => halt_unless_it_grows(vm, !memory, &account).await,
            _ => vm.halt(!memory).await,
        };
        let unresponsive = match frozen {
            Ok(()) => false,
            Err(Error::Unresponsive(_)) if !strict => vm.stop().await.map(|()| true)?,
            Err(error) => return Err(error),
        };
        let at = Timestamp::now();
        // What a silent guest has not written to its disk is only in its memory.
        let pause =
            PauseFacts { at, cause, memory: memory || unresponsive, unresponsive, left: at.duration_until(deadline) };
        self.log(at, "sandbox paused", []);
        self.enter(vm, Doing::Paused(pause)).await;
        Ok(pause)
    }

    async fn pause_unasked(&mut self, mut vm: Box<Vm>, deadline: Timestamp, cause: PauseCause, memory: bool) -> Next {
        match self.pause(&mut vm, deadline, cause, memory, false).await {
            Ok(pause) => {
                self.node.news.notify_one();
                Next::Pause(pause, Hold::lingering(vm, Duration::ZERO))
            }
            Err(error) => Next::End(EndReason::Lost(format!("it could not be paused: {}", describe(&error)))),
        }
    }
}

/// A guest that goes on growing while the node has no memory for it is not waited for.
async fn halt_unless_it_grows(vm: &mut Vm, sync: bool, account: &Account) -> Result<(), Error> {
    tokio::select! {
        halted = vm.halt(sync) => halted,
        () = account.overrun() => Err(Error::Unresponsive("it grows instead of freezing".into())),
    }
}
