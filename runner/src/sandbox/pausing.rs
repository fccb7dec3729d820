//! How a running sandbox's guest is stopped for a pause.

use std::time::Duration;

use hotbed_protocol::node::PauseCause;
use jiff::Timestamp;

use super::{
    note::{Doing, PauseFacts},
    task::{Next, Task},
};
use crate::{OnStop, error::Error, vm::Vm};

/// How long a pause waits for a stall to end, now that the guest may use the space that is kept for pauses.
const STALL_GRACE: Duration = Duration::from_secs(3);
/// How long a guest whose memory is kept anyway may take to write its files out.
const SYNC_LIMIT: Duration = Duration::from_secs(60);

/// What is asked of a pause.
#[derive(Clone, Copy)]
pub(super) struct PauseOrder {
    pub(super) cause: PauseCause,
    pub(super) memory: bool,
    /// Whether to fail, and not keep the memory of a guest that does not answer or cannot write its files out.
    pub(super) strict: bool,
}

impl PauseOrder {
    /// One that no client waits for.
    pub(super) fn unasked(cause: PauseCause, memory: bool) -> Self {
        Self { cause, memory, strict: false }
    }
}

/// How far a guest has helped.
struct Halted {
    unresponsive: bool,
    synced: bool,
}

impl Task {
    /// Stops the guest, and says so. After a failure it goes on, as soon as its VMM and envd answer.
    pub(super) async fn pause(
        &mut self,
        vm: &mut Vm,
        deadline: Timestamp,
        order: PauseOrder,
    ) -> Result<PauseFacts, Error> {
        vm.allow_overdraft(true).await;
        let _ = tokio::time::timeout(STALL_GRACE, vm.stalls.until(|reason| reason.is_none())).await;
        let Halted { unresponsive, synced } = match self.halt(vm, order).await {
            Ok(halted) => halted,
            Err(error) => {
                vm.thaw_soon();
                vm.allow_overdraft(false).await;
                return Err(error);
            }
        };
        let at = Timestamp::now();
        // What a guest has not written to its disk is only in its memory.
        let memory = order.memory || !synced;
        let pause =
            PauseFacts { at, cause: order.cause, memory, unresponsive, synced, left: at.duration_until(deadline) };
        self.log(at, "sandbox paused", []);
        self.enter(vm, Doing::Paused(pause)).await;
        Ok(pause)
    }

    async fn halt(&self, vm: &mut Vm, order: PauseOrder) -> Result<Halted, Error> {
        vm.check_not_stalled()?;
        let overrun = async {
            match self.account().filter(|_| !order.strict) {
                Some(account) => account.overrun().await,
                None => std::future::pending().await,
            }
        };
        // A guest that goes on growing while the node has no memory for it is not waited for.
        let frozen = tokio::select! {
            frozen = vm.freeze() => frozen,
            () = overrun => Err(Error::Unresponsive("it grows instead of freezing".into())),
        };
        let halted = match frozen {
            Err(Error::Unresponsive(_)) if !order.strict => Halted { unresponsive: true, synced: false },
            Err(error) => return Err(error),
            // The node needs its memory now, and resumes it by itself.
            Ok(()) if order.cause == PauseCause::MemoryExhausted => Halted { unresponsive: false, synced: false },
            Ok(()) => match vm.sync(if order.memory { SYNC_LIMIT } else { self.node.launcher.patience }).await {
                Err(Error::Unresponsive(_)) if !order.strict => Halted { unresponsive: false, synced: false },
                synced => synced.map(|()| Halted { unresponsive: false, synced: true })?,
            },
        };
        vm.stop().await.map(|()| halted)
    }

    /// Ends the task of a sandbox whose VM has been left for the next runner, and has no pause on disk.
    pub(super) fn leave_unsaved(&self) -> Next {
        if self.node.on_stop == OnStop::Pause {
            tracing::error!(sandbox = %self.id, "it cannot be saved, so its VM is left for the next start");
            self.node.count_unsaved();
        }
        Next::Leave
    }
}
