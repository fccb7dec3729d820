//! What a running sandbox's task does when the node wants memory back.

use std::{sync::Arc, time::Duration};

use hotbed_protocol::{guest::Request, node::PauseCause};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{
    Command, Guest,
    reclaim::{Reclaim, memory_state},
    task::Task,
};
use crate::{
    Error,
    error::describe,
    pressure::{Account, Phase},
    vm::{Vm, step},
};

/// What is left to do afterwards.
pub(super) enum Then {
    GoOn,
    Serve(Box<Command>),
    Pause(PauseCause),
}

impl Task {
    /// Carries out what the sandbox has been told, for at most the time that it has `left`.
    pub(super) async fn give_way(
        &mut self,
        vm: &mut Vm,
        guest: &Arc<Guest>,
        account: &Account,
        left: Duration,
    ) -> Then {
        let outcome = match account.phase() {
            Phase::Reclaiming => return self.reclaim(vm, guest, account, left).await,
            Phase::Held => self.hold(vm, account, left).await,
            Phase::Dozing if self.is_idle(vm, account).await => return Then::Pause(PauseCause::MemoryPressure),
            Phase::Evicted => return Then::Pause(PauseCause::MemoryExhausted),
            Phase::Running => Ok(()),
            Phase::Dozing | Phase::Starting | Phase::Leaving | Phase::Stuck => {
                account.enter(Phase::Running);
                Ok(())
            }
        };
        if let Err(error) = outcome {
            tracing::warn!(sandbox = %self.id, "cannot hold it: {}", describe(&error));
            account.enter(Phase::Running);
        }
        Then::GoOn
    }

    /// A client that waits for a silent command shows only inside the guest.
    async fn is_idle(&self, vm: &Vm, account: &Account) -> bool {
        if account.has_stirred() {
            return false;
        }
        let state = memory_state(&vm.envd, self.node.launcher.freeze_limit, &Request::Memory).await;
        let is_awaited = state.is_some_and(|state| state.calls > 0);
        if is_awaited {
            tracing::debug!(sandbox = %self.id, "not paused, since a client waits for it");
        }
        !is_awaited
    }

    /// Connections are served meanwhile. Any other command ends it.
    async fn reclaim(&mut self, vm: &mut Vm, guest: &Arc<Guest>, account: &Account, left: Duration) -> Then {
        let (stop, ended, before) = (CancellationToken::new(), vm.process.exited(), account.own_mib());
        let reclaim = async {
            let _stop = stop.drop_guard_ref();
            Reclaim { vm, account, launcher: &self.node.launcher, stop: &stop }.run().await
        };
        let listen = async {
            let _stop = stop.drop_guard_ref();
            let command = async {
                loop {
                    match self.inbox.recv().await? {
                        Command::Reach(reply) => drop(reply.send(Ok(guest.clone()))),
                        command => return Some(command),
                    }
                }
            };
            tokio::select! {
                Some(command) = command => return Then::Serve(Box::new(command)),
                () = stop.cancelled() => {}
                _ = ended => {}
                _ = account.other_than(Phase::Reclaiming) => {}
                () = self.node.stopping.cancelled() => {}
                () = sleep(left) => {}
            }
            Then::GoOn
        };
        let (outcome, then) = tokio::join!(reclaim, listen);
        match outcome {
            Ok(()) => tracing::debug!(sandbox = %self.id, "reclaimed from {before} MiB to {}", account.own_mib()),
            Err(error) => tracing::debug!(sandbox = %self.id, "cannot reclaim: {}", describe(&error)),
        }
        let gained_mib = (before - account.own_mib()).max(0).unsigned_abs();
        metrics::counter!(hotbed_observe::names::RECLAIMED_BYTES).increment(if vm.process.is_alive() {
            gained_mib << 20
        } else {
            0
        });
        account.reclaimed();
        then
    }

    /// Stops the vCPUs until it is told something else. Its connections stay, and commands wait.
    async fn hold(&mut self, vm: &mut Vm, account: &Account, left: Duration) -> Result<(), Error> {
        let patience = self.node.launcher.patience;
        vm.is_halted = true;
        step(&vm.process, patience, "holding the VM", vm.machine.pause()).await?;
        tracing::warn!(sandbox = %self.id, "held at {} MiB, since the node's memory is running out", account.own_mib());
        tokio::select! {
            _ = account.other_than(Phase::Held) => {}
            () = vm.ended() => return Ok(()),
            () = self.node.stopping.cancelled() => {}
            () = sleep(left) => {}
        }
        step(&vm.process, patience, "continuing the VM", vm.machine.resume()).await?;
        vm.is_halted = false;
        if account.phase() != Phase::Running {
            // A pause follows, and whatever ends that sets the guest's clock.
            return Ok(());
        }
        tokio::select! {
            outcome = vm.carry_on() => outcome,
            () = account.overrun() => Ok(()),
        }
    }
}
