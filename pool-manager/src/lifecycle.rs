//! Finds a sandbox, keeps up with its status, moves its deadline, and kills it.

use std::time::Duration;

use hotbed_protocol::{
    Error, ErrorKind, NodeId, SandboxId,
    node::{EndReason, SetDeadline, State, Status},
};
use jiff::SignedDuration;

use crate::{
    Manager, admission, catalog,
    error::{ApiError, Result},
    locks::Held,
    runners::{Remote, Target},
    sandbox::{Sandbox, is_news},
};

/// How long a read waits for the runner before it makes do with the catalog.
const GLANCE: Duration = Duration::from_secs(2);
/// How long a kill waits for its turn.
const KILL_PATIENCE: Duration = Duration::from_secs(2);

/// Why a sandbox is lost whose runner says that it does not have it.
pub(crate) const MISSING: &str = "its node no longer has it";

/// A new deadline, counted from now.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Lifetime {
    Exactly(SignedDuration),
    AtLeast(SignedDuration),
}

impl Manager {
    /// A sandbox that the tenant owns and that is not gone.
    pub(crate) async fn owned(&self, tenant: &str, id: &SandboxId) -> Result<Sandbox> {
        let sandbox = self.catalog.sandbox(id).await?.filter(|sandbox| sandbox.tenant == tenant);
        let sandbox = sandbox.ok_or_else(|| not_found(id.as_str(), None))?;
        match sandbox.gone(catalog::now()) {
            None => Ok(sandbox),
            reason => Err(not_found(id.as_str(), reason)),
        }
    }

    /// The same, once a move that is under way has ended.
    pub(crate) async fn at_rest(&self, tenant: &str, id: &SandboxId) -> Result<Sandbox> {
        let sandbox = self.owned(tenant, id).await?;
        if sandbox.policy.moving.is_some() { Ok(self.hold(tenant, id).await?.1) } else { Ok(sandbox) }
    }

    /// The same, with its lock.
    pub(crate) async fn hold(&self, tenant: &str, id: &SandboxId) -> Result<(Held<'_, SandboxId>, Sandbox)> {
        let changing = self.turn(tenant, id).await?;
        Ok((changing, self.owned(tenant, id).await?))
    }

    /// Only the owner waits for the lock, or another tenant could watch the sandbox's changes and hold them up.
    async fn turn(&self, tenant: &str, id: &SandboxId) -> Result<Held<'_, SandboxId>> {
        if let Some(changing) = self.changing.try_lock(id) {
            return Ok(changing);
        }
        self.owned(tenant, id).await?;
        Ok(self.changing.lock(id).await)
    }

    /// The sandbox with what its runner says now.
    pub(crate) async fn refreshed(&self, sandbox: Sandbox) -> Result<Sandbox, Error> {
        let status = self.runner_of(&sandbox)?.status().await?;
        Ok(self.follow(sandbox, &status).await)
    }

    /// The tenant's sandbox, with what its runner says now, if that answers.
    pub(crate) async fn current(&self, tenant: &str, id: &SandboxId) -> Result<Sandbox> {
        let mut sandbox = self.owned(tenant, id).await?;
        match (self.glance(&sandbox).await, &mut sandbox.status.state) {
            (Ok(status), _) => return Ok(self.follow(sandbox, &status).await),
            // The runner has the pause and cannot read it.
            (Err(error), State::Paused(pause)) if error.kind == ErrorKind::Internal => {
                pause.failure = Some(error.message);
            }
            _ => {}
        }
        Ok(sandbox)
    }

    /// Its status, if its runner gives that at once.
    pub(crate) async fn glance(&self, sandbox: &Sandbox) -> Result<Status, Error> {
        let late = || Error::new(ErrorKind::Unavailable, format!("node {} does not answer", sandbox.node));
        tokio::time::timeout(GLANCE, self.runner_now(sandbox)?.status()).await.map_err(|_| late())?
    }

    /// Calls wait while it restarts. It fails if its node is silent.
    pub(crate) fn runner_of<'a>(&'a self, sandbox: &'a Sandbox) -> Result<Remote<'a>, Error> {
        let target = self.target(&sandbox.node);
        target.check()?;
        Ok(self.runners.at(target, &sandbox.id, sandbox.epoch))
    }

    /// The same for calls that can do without it, and so do not wait.
    pub(crate) fn runner_now<'a>(&'a self, sandbox: &'a Sandbox) -> Result<Remote<'a>, Error> {
        self.target(&sandbox.node).check()?;
        Ok(self.runners.at(Target::Address(self.fleet.address(&sandbox.node)?), &sandbox.id, sandbox.epoch))
    }

    pub(crate) fn target<'a>(&'a self, id: &'a NodeId) -> Target<'a> {
        Target::Node { id, fleet: &self.fleet, roster: &self.roster }
    }

    /// Records what a runner has done. It is done whether or not the commit works, so a failure here fails no call:
    /// a full disk must not hide that a sandbox was paused or resumed. Each report brings the status again.
    pub(crate) async fn follow(&self, mut sandbox: Sandbox, status: &Status) -> Sandbox {
        if is_news(status, &sandbox.status)
            && let Err(error) = self.catalog.update(&[(&sandbox.id, sandbox.epoch)], |row| row.follow(status)).await
        {
            tracing::warn!("cannot store the status of sandbox {}: {error}", sandbox.id);
        }
        sandbox.follow(status);
        sandbox
    }

    pub(crate) async fn set_lifetime(&self, tenant: &str, id: &SandboxId, lifetime: Lifetime) -> Result<()> {
        let (_changing, sandbox) = self.hold(tenant, id).await?;
        let deadline = match lifetime {
            Lifetime::Exactly(span) => admission::deadline(catalog::now(), span),
            Lifetime::AtLeast(span) => {
                admission::deadline(catalog::now(), span).max(sandbox.owed_deadline().unwrap_or(sandbox.end_at()))
            }
        };
        let set = self.runner_of(&sandbox)?.set_deadline(SetDeadline { epoch: sandbox.epoch, deadline }).await;
        match set {
            Ok(status) => drop(self.follow(sandbox, &status).await),
            Err(error) if error.kind == ErrorKind::Paused => {
                self.amend_doze(&sandbox, Some(deadline)).await?.ok_or_else(|| failed(id, error))?;
            }
            Err(error) => return Err(failed(id, error)),
        }
        Ok(())
    }

    /// Works without the runner too: once the row has ended there is no route, and the VM or the pause is a stray.
    pub(crate) async fn kill(&self, tenant: &str, id: &SandboxId) -> Result<()> {
        // A change that hangs must not keep its sandbox alive. Nothing that it stores later can undo an ending.
        let changing = tokio::time::timeout(KILL_PATIENCE, self.turn(tenant, id)).await;
        let mut living = Some(self.owned(tenant, id).await?);
        while let Some(sandbox) = living.take() {
            let ending = [sandbox.ended(EndReason::Killed)];
            let end = || self.catalog.end(&ending, catalog::now());
            let ((), stored) = tokio::join!(self.stop(&sandbox), end());
            // On a full disk, the runner has just made room.
            if stored.is_err() { end().await } else { stored }?;
            // The change that hangs may be a move, which has just ended that placement.
            if changing.is_err() {
                living = self.catalog.sandbox(id).await?.filter(|now| now.epoch > sandbox.epoch);
            }
        }
        Ok(())
    }

    /// Tells the runner of a sandbox whose row ends.
    pub(crate) async fn stop(&self, sandbox: &Sandbox) {
        if let Err(error) = async { self.runner_now(sandbox)?.kill().await }.await
            && !is_gone(&error)
        {
            tracing::warn!("sandbox {} will be stopped when its node next reports: {error}", sandbox.id);
        }
    }
}

/// Why a sandbox that its runner does not have is gone.
pub(crate) fn missing(sandbox: &Sandbox) -> EndReason {
    sandbox.gone(catalog::now()).unwrap_or_else(|| EndReason::Lost(MISSING.into()))
}

/// Whether a runner's error says that it does not have that placement.
pub(crate) fn is_gone(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict)
}

/// A runner's error about a sandbox, for its owner.
pub(crate) fn failed(id: &SandboxId, error: Error) -> ApiError {
    match error.kind {
        _ if is_gone(&error) => not_found(id.as_str(), None),
        ErrorKind::Paused => Error::new(error.kind, format!("sandbox \"{id}\" is paused; connect to resume it")).into(),
        _ => error.into(),
    }
}

pub(crate) fn not_found(id: &str, reason: Option<EndReason>) -> ApiError {
    let why = match reason {
        None => String::new(),
        Some(EndReason::Killed) => ": it was killed".into(),
        Some(EndReason::Expired) => ": its timeout ran out, or the time for which its pause was kept".into(),
        Some(EndReason::Lost(cause)) => format!(": it was lost ({cause})"),
    };
    ApiError::not_found(format!("sandbox {id:?} was not found{why}"))
}
