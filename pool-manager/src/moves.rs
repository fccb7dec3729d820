//! Takes a paused sandbox to another node, and knows when that would lose nothing.
//!
//! The new node commits the pause under a new epoch, and only then does the catalog move the sandbox. Whichever copy the
//! catalog does not name is a stray, so a move that is cut off anywhere leaves one sandbox.
//!
//! A node that does not answer cannot say whether it has run a sandbox since the catalog last heard. So in a cluster a
//! sandbox is marked as stirred before its runner is asked to run it, until the answer is stored.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use hotbed_protocol::{
    Error, ErrorKind, NodeId, SandboxId,
    node::{Arrive, Durability, Placed, Remains, Status, Wait},
};
use tokio::time::timeout;

use crate::{
    Manager,
    error::{ApiError, catalog_failed},
    lifecycle::{failed, not_found},
    pause::Resumption,
    placement::{Needs, Wanted},
    runners::Target,
    sandbox::{Policy, Sandbox, is_news},
};

/// How many nodes one move asks.
const MAX_ATTEMPTS: usize = 3;
/// How long a node may take to let go of a pause that has left.
const GLANCE: Duration = Duration::from_secs(2);
const SETTLE_INTERVAL: Duration = Duration::from_secs(1);
const SETTLED_AT_ONCE: usize = 16;

impl Manager {
    /// A sandbox that is about to run: on another node, if its own does not answer or takes nothing new, and it can leave.
    /// The caller holds its lock.
    pub(crate) async fn within_reach(&self, sandbox: Sandbox) -> Result<Sandbox, Error> {
        if !self.catalog.is_shared() || !sandbox.is_all_committed() {
            return Ok(sandbox);
        }
        if self.fleet.takes_more(&sandbox.node) && !is_silence(&self.glance(&sandbox).await) {
            return Ok(sandbox);
        }
        let stuck = match self.relocate(&sandbox).await {
            Err(stuck) => stuck,
            moved => return moved,
        };
        // Stirred on a node that is gone, it would be lost with it.
        self.refreshed(sandbox).await.map_err(|error| match error.kind {
            ErrorKind::Unavailable => Error::new(error.kind, format!("{error}, and the sandbox cannot move: {stuck}")),
            _ => error,
        })
    }

    /// Moves a paused sandbox off a node that answers, once that has committed it. The caller holds its lock.
    pub(crate) async fn commit_and_relocate(&self, sandbox: &Sandbox) -> Result<Sandbox, Error> {
        let status = self.ask_in_turn(sandbox, Durability::Committed).await?;
        let mut sandbox = self.follow(sandbox.clone(), &status).await;
        sandbox.policy.stirred = false;
        if sandbox.is_all_committed() {
            return self.relocate(&sandbox).await;
        }
        let cause = sandbox.pause().and_then(|pause| pause.failure.as_deref()).unwrap_or("its node is resuming it");
        Err(Error::new(ErrorKind::Unavailable, format!("its pause is not in the repository: {cause}")))
    }

    /// Moves a sandbox that [is all committed](Sandbox::is_all_committed). The caller holds its lock.
    pub(crate) async fn relocate(&self, sandbox: &Sandbox) -> Result<Sandbox, Error> {
        let pause = sandbox.pause().ok_or_else(|| Error::new(ErrorKind::Conflict, "it runs"))?;
        let platform = self.roster.platform(&sandbox.node).filter(|_| pause.memory);
        let needs = Needs { platform: platform.as_deref(), labels: &sandbox.node_labels };
        let wanted = Wanted::Stored { id: &sandbox.snapshot, maker: &sandbox.node, committed: true };
        let (mut passed, mut failure) = (vec![sandbox.node.clone()], no_other_node());
        while passed.len() <= MAX_ATTEMPTS
            && let Some(choice) = self.fleet.place(wanted, needs, &passed)
        {
            let epoch = self.catalog.reserve_placement(sandbox, &choice.node).await.map_err(catalog_failed)?;
            let there = self.runners.at(Target::Address(choice.address), &sandbox.id, epoch);
            match there.arrive(Arrive { epoch, from_epoch: sandbox.epoch, paused_at: pause.at }).await {
                Ok(status) => {
                    // After a failure it is not known which copy counts, so both stay until their nodes report.
                    let moved = self.catalog.move_sandbox(sandbox, epoch, &status).await.map_err(catalog_failed)?;
                    let gone = || Error::new(ErrorKind::NotFound, format!("sandbox {} was not found", sandbox.id));
                    let moved = moved.ok_or_else(gone)?;
                    tracing::info!(sandbox = %sandbox.id, "moved from node {} to node {}", sandbox.node, moved.node);
                    self.leave(sandbox, &choice.node).await;
                    return Ok(moved);
                }
                Err(error) => failure = Error::new(ErrorKind::Unavailable, format!("node {}: {error}", choice.node)),
            }
            passed.push(choice.node);
        }
        Err(failure)
    }

    /// Whether a node other than its own has room for a sandbox's memory.
    pub(crate) fn has_room_elsewhere(&self, sandbox: &Sandbox) -> bool {
        let platform = self.roster.platform(&sandbox.node);
        self.fleet
            .has_room_besides(&sandbox.node, Needs { platform: platform.as_deref(), labels: &sandbox.node_labels })
    }

    /// Has the old placement's pause removed. What fails here is done at that node's next report, or at its removal.
    async fn leave(&self, old: &Sandbox, heir: &NodeId) {
        let remains = Remains { pauses: vec![Placed { id: old.id.clone(), epoch: old.epoch }], holds_of: None };
        let clear = async { self.runners.clear_remains(self.fleet.address(heir)?, &remains).await };
        let kill = async { self.runner_now(old)?.kill().await };
        let _ = timeout(GLANCE, async { tokio::join!(clear, kill) }).await;
    }

    /// Comes before any call that may run a paused sandbox. The caller holds its lock.
    pub(crate) async fn stir(&self, sandbox: &Sandbox) -> Result<(), Error> {
        if self.catalog.is_shared() {
            let placed = [(&sandbox.id, sandbox.epoch)];
            self.catalog.update(&placed, |row| row.policy.stirred = true).await.map_err(catalog_failed)?;
        }
        Ok(())
    }

    /// Like [`Self::follow`], for a status that is later than every call that may have run the sandbox.
    pub(crate) async fn settle(&self, mut sandbox: Sandbox, status: &Status) -> Sandbox {
        if !self.catalog.is_shared() && !sandbox.policy.is_unsettled() {
            return self.follow(sandbox, status).await;
        }
        let settle = |row: &mut Sandbox| {
            row.follow(status);
            row.policy = Policy { stirred: false, moving: None, ..row.policy };
        };
        if let Err(error) = self.catalog.update(&[(&sandbox.id, sandbox.epoch)], settle).await {
            tracing::warn!("cannot store the status of sandbox {}: {error}", sandbox.id);
        }
        settle(&mut sandbox);
        sandbox
    }

    /// Comes before a caller is told that a pause is committed. Its runner's word is not enough, since what outlasts a
    /// node goes by the catalog, which may have missed the news or given the sandbox up meanwhile.
    pub(crate) async fn vouch_for(&self, told: &Sandbox) -> Result<(), ApiError> {
        if !self.catalog.is_shared() {
            return Ok(());
        }
        let (_changing, stored) = self.hold(&told.tenant, &told.id).await?;
        if stored.epoch != told.epoch || !(stored.policy.stirred || is_news(&told.status, &stored.status)) {
            return Ok(());
        }
        let status = self.ask_in_turn(&stored, Durability::Resident).await.map_err(|error| failed(&told.id, error))?;
        let record = |row: &mut Sandbox| {
            row.follow(&status);
            row.policy.stirred = false;
        };
        let recorded = self.catalog.update(&[(&told.id, told.epoch)], record).await?;
        recorded.first().map(drop).ok_or_else(|| not_found(told.id.as_str(), None))
    }

    /// Finishes the resumes and the moves that were cut off.
    pub(crate) async fn keep_settling(&self) {
        loop {
            tokio::time::sleep(SETTLE_INTERVAL).await;
            let unsettled = stream::iter(self.catalog.unsettled().await.unwrap_or_default());
            let settle = |id: SandboxId| async move {
                if let Some(_changing) = self.changing.try_lock(&id)
                    && let Err(error) = self.settle_up(&id).await
                {
                    tracing::debug!(sandbox = %id, "it is not settled yet: {error}");
                }
            };
            unsettled.for_each_concurrent(SETTLED_AT_ONCE, settle).await;
        }
    }

    async fn settle_up(&self, id: &SandboxId) -> Result<(), Error> {
        let sandbox = self.routable(id).await?;
        if !sandbox.policy.is_unsettled() || !self.fleet.is_reporting(&sandbox.node) {
            return Ok(());
        }
        if let Some(deadline) = sandbox.policy.moving {
            return self.resume(sandbox, Resumption::until(deadline)).await.map(drop);
        }
        let status = self.ask_in_turn(&sandbox, Durability::Resident).await?;
        self.settle(sandbox, &status).await;
        Ok(())
    }

    /// A plain status would still say "paused" while a resume is under way. This one waits behind it.
    async fn ask_in_turn(&self, sandbox: &Sandbox, durability: Durability) -> Result<Status, Error> {
        self.runner_of(sandbox)?.wait(Wait { epoch: sandbox.epoch, durability, hurry: true }).await
    }
}

pub(crate) fn no_other_node() -> Error {
    Error::new(
        ErrorKind::Unavailable,
        "no other node is ready, has room, and has the VMM, CPU and labels that it needs",
    )
}

fn is_silence(answer: &Result<Status, Error>) -> bool {
    answer.as_ref().is_err_and(|error| error.kind == ErrorKind::Unavailable)
}
