//! Getting back the memory that a running guest does not need.
//!
//! The guest frees the cache that it has filled. Then its balloon is inflated over its free pages, which the VMM drops,
//! and is emptied again. The pages cost the host nothing until the guest next writes to them, so a balloon that stayed
//! full would gain no more, and would be in the way of a guest that wakes.
//!
//! What the guest says only steers its own balloon. What has been gained is read from the host's kernel.

use std::time::Duration;

use hotbed_protocol::guest::{MemoryState, Reply, Request};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::{
    Error,
    envd::Envd,
    pressure::Account,
    vm::{Launcher, Vm, step},
};

const POLL: Duration = Duration::from_millis(50);
const STEP_MIB: u32 = 32;
/// The guest keeps this much to go on with.
const MARGIN_MIB: u32 = 16;
/// A balloon takes the pages that were freed last first. So once steps gain less than this, the rest were never used.
const POOR_GAIN_MIB: i64 = 4;
const POOR_STEPS: u32 = 2;
/// How many times as long as a freeze the guest may take over each part.
const SLOW: u32 = 4;

/// One reclaim. Calls to the VMM are never cut short, since that would end the connection to it.
pub(super) struct Reclaim<'a> {
    pub(super) vm: &'a mut Vm,
    pub(super) account: &'a Account,
    pub(super) launcher: &'a Launcher,
    /// Ends it early.
    pub(super) stop: &'a CancellationToken,
}

impl Reclaim<'_> {
    /// However it ends, the balloon has been told to empty. A guest that is captured next does that in each copy.
    pub(super) async fn run(mut self) -> Result<(), Error> {
        let Some(state) = self.free_cache().await else { return Ok(()) };
        let inflated = self.inflate(state).await;
        self.resize(0).await.and(inflated)
    }

    async fn free_cache(&self) -> Option<MemoryState> {
        let deadline = Instant::now() + self.launcher.freeze_limit * SLOW;
        let mut state = self.ask(&Request::Reclaim).await?;
        while state.reclaiming && self.pause_until(deadline).await {
            state = self.ask(&Request::Memory).await?;
        }
        Some(state)
    }

    async fn inflate(&mut self, state: MemoryState) -> Result<(), Error> {
        let (reports, ram) = (self.vm.reports_free_pages(), self.vm.resources().memory_mib);
        let (at_first, scattered) = (state.spare_mib.min(ram), state.scattered_mib);
        // The smallest blocks go into a balloon first, and they are all that reporting leaves.
        let most = at_first.saturating_sub(MARGIN_MIB).min(if reports { scattered } else { ram });
        let (mut size, mut poor_steps) = (0, 0);
        while size < most {
            let before = self.account.own_mib();
            size = most.min(size + STEP_MIB);
            if !self.resize(size).await? {
                break;
            }
            let own = self.account.own_mib();
            // A VMM that holds more than its guest uses has more to give, wherever that lies.
            let has_more = own > i64::from(ram - at_first);
            poor_steps =
                if before - own >= POOR_GAIN_MIB || size <= scattered || has_more { 0 } else { poor_steps + 1 };
            let Some(state) = self.ask(&Request::Memory).await else { break };
            let works = state.spare_mib.saturating_add(size + MARGIN_MIB) < at_first;
            if works || poor_steps >= POOR_STEPS {
                break;
            }
        }
        Ok(())
    }

    /// Says whether the guest got there in time.
    async fn resize(&mut self, mib: u32) -> Result<bool, Error> {
        let Launcher { patience, freeze_limit, .. } = *self.launcher;
        step(&self.vm.process, patience, "resizing the balloon", self.vm.machine.set_balloon(mib)).await?;
        let deadline = Instant::now() + freeze_limit * SLOW;
        while self.pause_until(deadline).await {
            if step(&self.vm.process, patience, "reading the balloon", self.vm.machine.balloon()).await? == mib {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Waits a moment, and says whether to go on.
    async fn pause_until(&self, deadline: Instant) -> bool {
        tokio::select! {
            biased;
            () = self.stop.cancelled() => false,
            () = sleep_until(deadline) => false,
            () = sleep(POLL) => true,
        }
    }

    async fn ask(&self, request: &Request) -> Option<MemoryState> {
        self.stop.run_until_cancelled(memory_state(&self.vm.envd, self.launcher.freeze_limit, request)).await?
    }
}

/// `None` if the guest does not say.
pub(super) async fn memory_state(envd: &Envd, limit: Duration, request: &Request) -> Option<MemoryState> {
    match envd.call_within(limit, request).await {
        Ok(Reply::Memory(state)) => Some(state),
        _ => None,
    }
}
