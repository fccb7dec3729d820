//! What a sandbox's task does while it runs.

use std::{sync::Arc, time::Duration};

use hotbed_protocol::node::{EndReason, OnDeadline, PauseCause, Resumed};
use jiff::Timestamp;
use tokio::{sync::Semaphore, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    Captured, Command, Guest, MAX_TUNNELS,
    note::Doing,
    paused::Hold,
    pausing::PauseOrder,
    pressed::Then,
    task::{Next, Task},
};
use crate::{
    OnStop,
    error::{Doing as _, describe},
    pressure::Phase,
    vm::Vm,
};

/// The deadline is a time of day, so a step of the host's clock has to be noticed.
const CLOCK_CHECK: Duration = Duration::from_secs(10);
/// How long a guest runs on after its deadline's pause has failed.
const PAUSE_RETRY: Duration = Duration::from_secs(5);

impl Task {
    pub(super) async fn run(&mut self, mut vm: Box<Vm>, mut deadline: Timestamp) -> Next {
        let guest = Arc::new(Guest {
            envd: vm.envd.clone(),
            vmm: vm.process.pid(),
            tunnels: Arc::new(Semaphore::new(MAX_TUNNELS)),
            cut: CancellationToken::new(),
            left: CancellationToken::new(),
            events: self.events.clone().into(),
        });
        let cut = guest.cut.clone().drop_guard();
        let leave = |vm: Box<Vm>| {
            cut.disarm();
            guest.left.cancel();
            vm.leave();
        };
        let Some(account) = self.account() else { return Next::End(EndReason::Lost("it has no seat".into())) };
        account.enter(Phase::Running);
        let (stalls, mut next_attempt) = (vm.stalls.clone(), Instant::now());
        loop {
            // A pause or a capture that has failed may have left it stopped.
            if vm.is_halted && self.wait_for_vmm(vm.keep_continuing()).await.is_none() {
                leave(vm);
                return self.leave_unsaved();
            }
            let stalled = stalls.reason();
            self.publish_stall(stalled.clone());
            let left = match (Duration::try_from(Timestamp::now().duration_until(deadline)), self.facts.on_deadline) {
                (Ok(left), _) => left,
                (Err(_), OnDeadline::Kill) => return Next::End(EndReason::Expired),
                (Err(_), _) if Instant::now() < next_attempt => next_attempt - Instant::now(),
                (Err(_), what) => {
                    let order = PauseOrder::unasked(PauseCause::Deadline, what == OnDeadline::Pause);
                    match self.pause_unasked(vm, deadline, order).await {
                        Ok(next) => return next,
                        Err(running) => (vm, next_attempt) = (running, Instant::now() + PAUSE_RETRY),
                    }
                    continue;
                }
            };
            let command = tokio::select! {
                biased;
                () = vm.ended() => return Next::End(EndReason::Lost(vm.cause_of_end().await)),
                () = self.node.stopping.cancelled() => {
                    if self.node.on_stop == OnStop::Pause {
                        match self.pause_unasked(vm, deadline, PauseOrder::unasked(PauseCause::NodeStop, true)).await {
                            Ok(next) => return next,
                            Err(running) => vm = running,
                        }
                    }
                    leave(vm);
                    return self.leave_unsaved();
                }
                _ = stalls.until(|reason| reason != stalled.as_deref()) => continue,
                // Its VMM could not be stopped, and it does not grow while it waits.
                _ = account.other_than(Phase::Running), if stalled.is_none() => {
                    match self.give_way(&mut vm, &guest, &account, left).await {
                        Then::GoOn => continue,
                        Then::Serve(command) => *command,
                        Then::Pause(cause) => {
                            let why = if cause == PauseCause::MemoryPressure { "is idle" } else { "has to make room" };
                            tracing::info!(sandbox = %self.id, "paused, since memory is short and it {why}");
                            match self.pause_unasked(vm, deadline, PauseOrder::unasked(cause, true)).await {
                                Ok(next) => return next,
                                Err(running) => vm = running,
                            }
                            account.enter(Phase::Running);
                            continue;
                        }
                    }
                }
                Some(command) = self.inbox.recv() => command,
                () = tokio::time::sleep(left.min(CLOCK_CHECK)) => continue,
            };
            let asked = Timestamp::now();
            match command {
                Command::Reach(reply) => drop(reply.send(Ok(guest.clone()))),
                Command::Hurry { reply, .. } => drop(reply.send(Ok(()))),
                Command::SetDeadline(new, reply) => {
                    deadline = new;
                    let _ = reply.send(Ok(self.enter(&vm, Doing::Running { deadline }).await));
                }
                Command::SetEgress(change, reply) => {
                    let changed = vm.envd.slot().open_egress(&change.egress).await;
                    let changed = changed.doing("change the sandbox's network rules");
                    if changed.is_ok() {
                        self.facts.egress = change.egress;
                        self.facts.record = change.record.or(self.facts.record.take());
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
                    let order = PauseOrder { cause: PauseCause::Requested, memory: request.memory, strict };
                    match self.pause(&mut vm, deadline, order).await {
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
                Command::Suspend(reply) => {
                    match self.pause(&mut vm, deadline, PauseOrder::unasked(PauseCause::NodeStop, true)).await {
                        Ok(pause) => {
                            let _ = reply.send(Ok(self.status()));
                            return Next::Pause(pause, Hold::lingering(vm, Duration::ZERO));
                        }
                        Err(error) => drop(reply.send(Err(error.into()))),
                    }
                }
                Command::Capture { memory, sync, reply } => {
                    let captured = vm.capture_running(memory, sync).await;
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

    /// Gives the VM back if it cannot be paused now.
    async fn pause_unasked(
        &mut self,
        mut vm: Box<Vm>,
        deadline: Timestamp,
        order: PauseOrder,
    ) -> Result<Next, Box<Vm>> {
        match self.pause(&mut vm, deadline, order).await {
            Ok(pause) => {
                self.node.news.notify_one();
                Ok(Next::Pause(pause, Hold::lingering(vm, Duration::ZERO)))
            }
            Err(error) if vm.process.is_alive() => {
                tracing::warn!(sandbox = %self.id, "it cannot be paused yet: {}", describe(&error));
                Err(vm)
            }
            Err(_) => Ok(Next::End(EndReason::Lost(vm.cause_of_end().await))),
        }
    }
}
