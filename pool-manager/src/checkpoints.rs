//! Periodic snapshots of the sandboxes that ask for them, and recovering a lost sandbox from its last.

use std::{collections::HashMap, ops::RangeInclusive, sync::Arc, time::Duration};

use axum::http::StatusCode;
use hotbed_protocol::{SandboxId, api::Checkpoints, node::EndReason};
use jiff::{SignedDuration, Timestamp};
use tokio::task::{AbortHandle, JoinSet};

use crate::{
    Manager, catalog,
    error::{ApiError, Result},
    lifecycle::not_found,
    sandbox::Sandbox,
};

const INTERVAL_S: RangeInclusive<u32> = 10..=86_400;
const TICK: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 64;
/// How long the last checkpoint of a lost sandbox is kept.
const KEPT_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);

impl Manager {
    pub(crate) async fn checkpoints(&self, tenant: &str, id: &SandboxId) -> Result<Checkpoints> {
        self.living_or_lost(tenant, id).await?;
        Ok(self.catalog.checkpoint(id).await?.shown)
    }

    pub(crate) async fn set_checkpoints(&self, tenant: &str, id: &SandboxId, interval_s: Option<u32>) -> Result<()> {
        let Some(seconds) = interval_s else {
            self.living_or_lost(tenant, id).await?;
            return Ok(self.catalog.drop_checkpoints(id).await?);
        };
        if !INTERVAL_S.contains(&seconds) {
            let (least, most) = INTERVAL_S.into_inner();
            return Err(ApiError::invalid(format!(
                "intervalSeconds is {seconds}, and must be null or from {least} to {most}"
            )));
        }
        Ok(self.catalog.set_checkpoints(&self.owned(tenant, id).await?, seconds).await?)
    }

    /// Starts a new sandbox from the last checkpoint of one that is lost, or whose node is. Says when that was taken.
    pub(crate) async fn recover(
        &self,
        tenant: &str,
        id: &SandboxId,
        lifetime_s: Option<u32>,
    ) -> Result<(Sandbox, Timestamp)> {
        let conflict = |why: &str| ApiError::new(StatusCode::CONFLICT, format!("sandbox \"{id}\" {why}"));
        self.living_or_lost(tenant, id).await?;
        let _changing = self.changing.lock(id).await;
        let lost = self.living_or_lost(tenant, id).await?;
        if lost.end_reason.is_none() && (lost.is_all_committed() || !self.is_lost(&lost.node)) {
            return Err(conflict("is not lost, so there is nothing to recover"));
        }
        let catalog::Checkpoint { shown, last } = self.catalog.checkpoint(id).await?;
        let ((snapshot, maker, platform), taken_at) =
            last.zip(shown.taken_at).ok_or_else(|| conflict("has no checkpoint"))?;
        let lifetime_s = lifetime_s.unwrap_or(lost.policy.timeout_s);
        let heir = self.start_copy(&lost, (&snapshot, &maker, platform.as_deref()), lifetime_s).await?;
        // Only now, since its node may still come back with it. Its VM or its pause is then a stray.
        let cause = format!("its node {} stopped reporting, and it was recovered as sandbox {}", lost.node, heir.id);
        self.catalog.end(&[lost.ended(EndReason::Lost(cause))], catalog::now()).await?;
        if let Some(seconds) = shown.interval_seconds {
            self.catalog.set_checkpoints(&heir, seconds).await?;
        }
        Ok((heir, taken_at))
    }

    async fn living_or_lost(&self, tenant: &str, id: &SandboxId) -> Result<Sandbox> {
        let sandbox = self.catalog.sandbox(id).await?.filter(|sandbox| sandbox.tenant == tenant);
        let sandbox = sandbox.ok_or_else(|| not_found(id.as_str(), None))?;
        match sandbox.gone(catalog::now()) {
            None | Some(EndReason::Lost(_)) => Ok(sandbox),
            reason => Err(not_found(id.as_str(), reason)),
        }
    }

    pub(crate) async fn keep_checkpointing(self: &Arc<Self>) {
        let (mut attempts, mut busy) = (JoinSet::new(), HashMap::<SandboxId, AbortHandle>::new());
        loop {
            tokio::time::sleep(TICK).await;
            while attempts.try_join_next().is_some() {}
            busy.retain(|_, attempt| !attempt.is_finished());
            // Those that are under way are still due, and so come first.
            for id in self.catalog.due_checkpoints(catalog::now(), AT_ONCE).await.unwrap_or_default() {
                busy.entry(id.clone()).or_insert_with(|| attempts.spawn(self.clone().take_checkpoint(id)));
            }
        }
    }

    async fn take_checkpoint(self: Arc<Self>, id: SandboxId) {
        let Ok(Some(sandbox)) = self.catalog.sandbox(&id).await else { return };
        let (began, copy) = (catalog::now(), self.commit_copy(&sandbox).await);
        let outcome = copy.as_ref().map(|copy| &copy.snapshot).map_err(|error| error.message.as_str());
        if let Err(error) = self.catalog.note_checkpoint(&sandbox, began, outcome).await {
            tracing::warn!("cannot store the checkpoint of sandbox {id}: {error}");
        }
    }

    pub(crate) async fn tidy_checkpoints(&self, now: Timestamp) -> sqlx::Result<()> {
        for id in self.catalog.spent_checkpoints(now - KEPT_FOR).await? {
            self.catalog.drop_checkpoints(&id).await?;
        }
        Ok(())
    }
}
