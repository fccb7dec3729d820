//! A sandbox dozes if its node paused it because it was idle and memory was short.
//!
//! Nobody asked for that, so it changes nothing but speed. The sandbox keeps its deadline and its seat in the quota, and
//! whatever needs it running wakes it. At the deadline it ends, or stays as the pause that the deadline would have made.

use hotbed_protocol::{
    Error, ErrorKind, SandboxId,
    node::{PauseCause, State},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Manager, admission, catalog,
    error::Result,
    lifecycle::failed,
    locks::Held,
    pause::Resumption,
    sandbox::{Policy, Sandbox},
};

/// What a client has changed about one doze. The runner is not told, since that would take a wake, and so memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Amendment {
    /// When the doze began.
    since: Timestamp,
    /// With none, the client has asked for the pause, which is then like any other.
    deadline: Option<Timestamp>,
}

impl Sandbox {
    /// The deadline of its doze, which may have passed.
    pub(crate) fn doze_deadline(&self) -> Option<Timestamp> {
        let pause = self.pause().filter(|pause| pause.cause == PauseCause::MemoryPressure)?;
        match self.policy.doze.filter(|amendment| amendment.since == pause.at) {
            Some(amendment) => amendment.deadline,
            None => Some(admission::deadline(pause.at, pause.left)),
        }
    }

    /// The deadline that a resume must keep, if the sandbox dozes or may have begun to since its runner last told. A node
    /// that has run out of memory stops any sandbox, and its clock with it.
    pub(crate) fn owed_deadline(&self) -> Option<Timestamp> {
        let deadline = match &self.status.state {
            State::Running { deadline } => Some(*deadline),
            State::Paused(_) if self.policy.moving.is_some() => return self.policy.moving,
            State::Paused(pause) if pause.cause == PauseCause::MemoryExhausted => {
                return Some(admission::deadline(catalog::now(), pause.left));
            }
            State::Paused(_) => self.doze_deadline(),
        };
        deadline.filter(|&deadline| self.policy.auto_resume && deadline > catalog::now())
    }
}

impl Manager {
    /// Makes a call that needs the sandbox running, and wakes it for that if it dozes. `changing` is the sandbox's lock,
    /// if the caller holds it.
    pub(crate) async fn awake<T, F: Future<Output = Result<T, Error>>>(
        &self,
        sandbox: &Sandbox,
        changing: Option<&Held<'_, SandboxId>>,
        call: impl Fn() -> F,
    ) -> Result<T, Error> {
        let refusal = match call().await {
            Err(error) if error.kind == ErrorKind::Paused && sandbox.policy.auto_resume => error,
            done => return done,
        };
        let lock = if changing.is_none() { Some(self.changing.lock(&sandbox.id).await) } else { None };
        let sandbox = self.refreshed(self.routable(&sandbox.id).await?).await?;
        if sandbox.pause().is_some() {
            let deadline = sandbox.owed_deadline().ok_or(refusal)?;
            // The call is bound to this placement.
            self.resume_in_place(sandbox, Resumption::until(deadline)).await?;
        }
        drop(lock);
        call().await
    }

    /// Gives a doze another deadline, or with none makes it an ordinary pause. Gives nothing if the sandbox does not
    /// doze. The caller holds its lock.
    pub(crate) async fn amend_doze(&self, sandbox: &Sandbox, deadline: Option<Timestamp>) -> Result<Option<Sandbox>> {
        if !sandbox.policy.auto_resume {
            return Ok(None);
        }
        let sandbox = self.refreshed(sandbox.clone()).await.map_err(|error| failed(&sandbox.id, error))?;
        let dozes = sandbox.doze_deadline().is_some_and(|deadline| deadline > catalog::now());
        let Some(pause) = sandbox.pause().filter(|_| dozes) else { return Ok(None) };
        let (doze, now) = (Some(Amendment { since: pause.at, deadline }), catalog::now());
        let amend = |policy: &mut Policy| {
            policy.doze = doze;
            if deadline.is_none() {
                policy.kept_at = Some(now);
            }
        };
        self.set_policy(&sandbox, amend).await.map(Some)
    }
}
