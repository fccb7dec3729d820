//! Pauses a sandbox, and brings it back.

use std::time::Duration;

use axum::http::StatusCode;
use hotbed_protocol::{
    Error, ErrorKind, SandboxId, api,
    node::{self, Durability, OnDeadline},
};
use jiff::{SignedDuration, Timestamp};

use crate::{
    Manager, admission, catalog,
    error::{ApiError, Result, catalog_failed},
    lifecycle::{failed, not_found},
    sandbox::{Policy, Retention, Sandbox},
};

/// A sandbox that is woken lives for the timeout that it was created with, but at least this many seconds.
const MIN_WAKE_S: u32 = 300;
/// How long a read waits for a level before it answers with the one that there is.
const MAX_WATCH: Duration = Duration::from_secs(120);

/// How to make sure that a sandbox runs.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Revival {
    /// With zero, a running sandbox keeps its deadline, and a paused one lives as if it were woken.
    pub(crate) lifetime: SignedDuration,
    pub(crate) memory: bool,
    pub(crate) allow_unsynced_disk: bool,
    pub(crate) auto_pause: Option<bool>,
    /// Whether it is an error if the sandbox runs already.
    pub(crate) only_if_paused: bool,
}

/// What a runner is asked for in a resume. See [`node::Resume`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct Resumption {
    deadline: Timestamp,
    memory: bool,
    allow_unsynced_disk: bool,
    on_deadline: Option<OnDeadline>,
}

impl Resumption {
    /// With its memory and its policy.
    pub(crate) fn until(deadline: Timestamp) -> Self {
        Self { deadline, memory: true, allow_unsynced_disk: false, on_deadline: None }
    }
}

impl Manager {
    /// Clients read any 409 as "already paused", so nothing else may answer that.
    pub(crate) async fn pause(&self, tenant: &str, id: &SandboxId, request: api::Pause) -> Result<()> {
        let (changing, sandbox) = self.hold(tenant, id).await?;
        let (memory, strict) = (request.memory != Some(false), request.require_healthy_guest == Some(true));
        let runner = self.runner_of(&sandbox)?;
        let pause = || runner.pause(node::Pause { epoch: sandbox.epoch, memory, strict });
        // A doze serves as a pause that keeps the memory, so only the other kind has to wake it.
        let paused = if memory { pause().await } else { self.awake(&sandbox, Some(&changing), pause).await };
        let level = request.durability.unwrap_or(Durability::Local);
        let save = || runner.wait(node::Wait { epoch: sandbox.epoch, durability: Durability::Local, hurry: true });
        // Asked for before the pause is stored, so that the catalog commits once.
        let paused = match paused {
            Ok(status) if level == Durability::Local => Ok(save().await.unwrap_or(status)),
            other => other,
        };
        let is_new = paused.is_ok();
        let (sandbox, answer) = match paused {
            Ok(status) => (self.settle(sandbox, &status).await, Ok(())),
            Err(error) if error.kind == ErrorKind::Paused => match self.amend_doze(&sandbox, None).await? {
                Some(sandbox) => (sandbox, Ok(())),
                None => {
                    // Its deadline may have come first. The caller has asked for the pause all the same.
                    let sandbox = self
                        .set_policy(&sandbox, |policy| (policy.kept_at, policy.moving) = (Some(catalog::now()), None))
                        .await?;
                    (sandbox, Err(ApiError::new(StatusCode::CONFLICT, format!("sandbox \"{id}\" is already paused"))))
                }
            },
            Err(error) if error.kind == ErrorKind::Unresponsive => return Err(ApiError::unavailable(error.message)),
            Err(error) => return Err(failed(id, error)),
        };
        if level == Durability::Resident {
            return answer;
        }
        // No resume gets ahead of a local save. A commit may take as long as the repository is away.
        let _changing = (level == Durability::Local).then_some(changing);
        let is_answered = |pause: &node::Paused| pause.durability >= level || pause.failure.is_some();
        let is_done = is_new && level == Durability::Local && sandbox.pause().is_some_and(is_answered);
        let sandbox = if is_done { sandbox } else { self.wait(sandbox, level, true).await? };
        match sandbox.pause() {
            Some(pause) if pause.durability >= level => answer,
            Some(pause) => {
                let cause = pause.failure.as_deref().unwrap_or("its runner gave no reason");
                let message = format!("sandbox \"{id}\" is paused and can be resumed, but cannot be saved: {cause}");
                Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message))
            }
            None => {
                let message = format!("sandbox \"{id}\" was paused, and resumed again before the pause was saved");
                Err(ApiError::new(StatusCode::PRECONDITION_FAILED, message))
            }
        }
    }

    /// The sandbox, once its pause has a level, or has a failure, or is over.
    pub(crate) async fn watch(&self, tenant: &str, id: &SandboxId, level: Durability) -> Result<Sandbox> {
        let sandbox = self.owned(tenant, id).await?;
        match tokio::time::timeout(MAX_WATCH, self.wait(sandbox, level, false)).await {
            Ok(waited) => waited,
            Err(_) => self.current(tenant, id).await,
        }
    }

    async fn wait(&self, sandbox: Sandbox, durability: Durability, hurry: bool) -> Result<Sandbox> {
        let waited = self.runner_of(&sandbox)?.wait(node::Wait { epoch: sandbox.epoch, durability, hurry }).await;
        let status = waited.map_err(|error| failed(&sandbox.id, error))?;
        let sandbox = self.follow(sandbox, &status).await;
        if durability == Durability::Committed && sandbox.pause().is_some_and(|pause| pause.durability == durability) {
            self.vouch_for(&sandbox).await?;
        }
        Ok(sandbox)
    }

    /// The running sandbox, and whether this call resumed it.
    pub(crate) async fn revive(&self, tenant: &str, id: &SandboxId, how: Revival) -> Result<(Sandbox, bool)> {
        let (_changing, sandbox) = self.hold(tenant, id).await?;
        let mut sandbox = self.within_reach(sandbox).await.map_err(|error| failed(id, error))?;
        if how.only_if_paused || how.lifetime.is_zero() {
            sandbox = self.refreshed(sandbox).await.map_err(|error| failed(id, error))?;
            match sandbox.pause() {
                None if how.only_if_paused => {
                    return Err(ApiError::new(StatusCode::CONFLICT, format!("sandbox \"{id}\" is already running")));
                }
                None => return Ok((sandbox, false)),
                Some(_) => {}
            }
        }
        let _seat = self.claim_again(tenant, id).await?;
        let (owed, asked) = (sandbox.owed_deadline(), admission::deadline(catalog::now(), how.lifetime));
        let deadline =
            if how.lifetime.is_zero() { self.wake_deadline(&sandbox) } else { owed.unwrap_or(asked).max(asked) };
        // A connect never boots a sandbox that runs, and so not one that dozes.
        let memory = how.memory || (owed.is_some() && !how.only_if_paused);
        let on_deadline = how.auto_pause.map(|pause| if pause { OnDeadline::Pause } else { OnDeadline::Kill });
        let resumption = Resumption { deadline, memory, allow_unsynced_disk: how.allow_unsynced_disk, on_deadline };
        let resumed = self.resume(sandbox, resumption).await;
        let (mut sandbox, was_paused) = resumed.map_err(|error| failed(id, error))?;
        if let Some(on_deadline) = on_deadline {
            let change = |policy: &mut Policy| {
                policy.on_deadline = on_deadline;
                if let Retention::UnaskedSeconds(_) = policy.retention {
                    policy.retention = Retention::UntilDeleted;
                }
            };
            sandbox = self.set_policy(&sandbox, change).await?;
        }
        Ok((sandbox, was_paused))
    }

    /// Resumes a sandbox for a request that the edge has admitted. Those who come second find it running.
    pub(crate) async fn wake(&self, id: &SandboxId) -> Result<Sandbox, Error> {
        let _changing = self.changing.lock(id).await;
        let sandbox = self.refreshed(self.within_reach(self.routable(id).await?).await?).await?;
        match sandbox.pause() {
            None => Ok(sandbox),
            Some(pause) if pause.memory && (sandbox.policy.auto_resume || sandbox.policy.moving.is_some()) => {
                // The answer may go to anyone who knows the sandbox's address, so it tells nothing about the tenant.
                let refused = |error: ApiError| match error.status {
                    StatusCode::TOO_MANY_REQUESTS => {
                        Error::new(ErrorKind::Full, "its owner is at the maximum number of concurrent sandboxes")
                    }
                    StatusCode::UNAUTHORIZED => Error::new(ErrorKind::NotFound, format!("sandbox {id} was not found")),
                    _ => Error::new(ErrorKind::Internal, error.message),
                };
                let _seat = self.claim_again(&sandbox.tenant, id).await.map_err(refused)?;
                let deadline = self.wake_deadline(&sandbox);
                Ok(self.resume(sandbox, Resumption::until(deadline)).await?.0)
            }
            Some(_) => Err(Error::new(ErrorKind::Paused, format!("a request does not wake sandbox {id}"))),
        }
    }

    /// A sandbox of any tenant that is not gone.
    pub(crate) async fn routable(&self, id: &SandboxId) -> Result<Sandbox, Error> {
        let sandbox = self.catalog.sandbox(id).await.map_err(catalog_failed)?;
        let sandbox = sandbox.filter(|sandbox| sandbox.gone(catalog::now()).is_none());
        sandbox.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("sandbox {id} was not found")))
    }

    /// The clock of a pause that is under way starts again.
    pub(crate) async fn set_retention(&self, tenant: &str, id: &SandboxId, retention: Retention) -> Result<()> {
        let (_changing, sandbox) = self.hold(tenant, id).await?;
        let change = |policy: &mut Policy| (policy.retention, policy.kept_at) = (retention, Some(catalog::now()));
        self.set_policy(&sandbox, change).await.map(drop)
    }

    /// One that does not fit its node is tried on another. The caller holds its lock.
    pub(crate) async fn resume(&self, sandbox: Sandbox, how: Resumption) -> Result<(Sandbox, bool), Error> {
        let full = match self.resume_in_place(sandbox.clone(), how).await {
            Err(error) if error.kind == ErrorKind::Full && self.has_room_elsewhere(&sandbox) => error,
            done => return done,
        };
        self.fleet.pass_over(&sandbox.node);
        let moved = Box::pin(self.commit_and_relocate(&sandbox)).await.map_err(|_| full)?;
        self.resume_in_place(moved, how).await
    }

    pub(crate) async fn resume_in_place(&self, sandbox: Sandbox, how: Resumption) -> Result<(Sandbox, bool), Error> {
        let Resumption { deadline, memory, allow_unsynced_disk, on_deadline } = how;
        let resume = node::Resume { epoch: sandbox.epoch, deadline, memory, allow_unsynced_disk, on_deadline };
        let runner = self.runner_of(&sandbox)?;
        self.stir(&sandbox).await?;
        let resumed = runner.resume(resume).await?;
        Ok((self.settle(sandbox, &resumed.status).await, resumed.was_paused))
    }

    pub(crate) fn wake_deadline(&self, sandbox: &Sandbox) -> Timestamp {
        let lifetime = admission::seconds(sandbox.policy.timeout_s.max(MIN_WAKE_S).min(self.settings.max_timeout_s));
        sandbox.owed_deadline().unwrap_or_else(|| admission::deadline(catalog::now(), lifetime))
    }

    pub(crate) async fn set_policy(
        &self,
        sandbox: &Sandbox,
        change: impl Fn(&mut Policy) + Send + Sync,
    ) -> Result<Sandbox> {
        let mut changed = self.catalog.update(&[(&sandbox.id, sandbox.epoch)], |row| change(&mut row.policy)).await?;
        changed.pop().ok_or_else(|| not_found(sandbox.id.as_str(), None))
    }
}
