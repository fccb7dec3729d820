//! Finds a sandbox, moves its deadline, and kills it.

use std::net::SocketAddr;

use hotbed_protocol::{
    Error, ErrorKind, SandboxId,
    node::{EndReason, SetDeadline},
};
use jiff::SignedDuration;

use crate::{
    Manager, admission,
    catalog::{self, Sandbox},
    error::{ApiError, Result},
    runners::Remote,
};

/// A new deadline, counted from now.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Lifetime {
    Exactly(SignedDuration),
    AtLeast(SignedDuration),
}

impl Manager {
    /// A sandbox that the tenant owns and that is not gone.
    pub(crate) async fn running(&self, tenant: &str, id: &SandboxId) -> Result<Sandbox> {
        let sandbox = self.catalog.sandbox(id).await?.filter(|sandbox| sandbox.tenant == tenant);
        let sandbox = sandbox.ok_or_else(|| not_found(id.as_str(), None))?;
        match sandbox.gone(catalog::now()) {
            None => Ok(sandbox),
            reason => Err(not_found(id.as_str(), reason)),
        }
    }

    pub(crate) fn runner_of<'a>(&'a self, sandbox: &'a Sandbox) -> Result<Remote<'a>, Error> {
        Ok(self.runners.at(self.fleet.address(&sandbox.node)?, &sandbox.id))
    }

    /// The runner is told first, since it may end the sandbox at any moment until it has the new deadline. If the
    /// commit then fails, the earlier of the two deadlines ends the sandbox on both sides.
    pub(crate) async fn set_lifetime(&self, tenant: &str, id: &SandboxId, lifetime: Lifetime) -> Result<Sandbox> {
        let _changing = self.changing.lock(id).await;
        let sandbox = self.running(tenant, id).await?;
        let deadline = match lifetime {
            Lifetime::Exactly(span) => admission::deadline(catalog::now(), span),
            Lifetime::AtLeast(span) => admission::deadline(catalog::now(), span).max(sandbox.deadline),
        };
        if deadline == sandbox.deadline {
            return Ok(sandbox);
        }
        match self.runner_of(&sandbox)?.set_deadline(SetDeadline { epoch: sandbox.epoch, deadline }).await {
            Ok(()) => {}
            Err(error) if is_gone(&error) => return Err(not_found(id.as_str(), None)),
            Err(error) => return Err(error.into()),
        }
        // With a timeout of 0 the runner may have reported the end already, which is what was asked for.
        if !self.catalog.set_deadline(id, sandbox.epoch, deadline).await? && deadline > catalog::now() {
            return Err(not_found(id.as_str(), None));
        }
        Ok(Sandbox { deadline, ..sandbox })
    }

    /// Works without the runner too: once the row has ended there is no route, and the VM is a stray.
    pub(crate) async fn kill(&self, tenant: &str, id: &SandboxId) -> Result<()> {
        let _changing = self.changing.lock(id).await;
        let sandbox = self.running(tenant, id).await?;
        let ending = [sandbox.ended(EndReason::Killed)];
        let stop = async { self.runner_of(&sandbox)?.kill(sandbox.epoch).await };
        let (stopped, stored) = tokio::join!(stop, self.catalog.end(&ending, catalog::now()));
        if let Err(error) = stopped
            && !is_gone(&error)
        {
            tracing::warn!("sandbox {id} will be stopped when its node next reports: {error}");
        }
        Ok(stored?)
    }

    /// Asks the runner whether it has the sandbox, by setting the deadline that it has already. The caller holds the
    /// sandbox's lock.
    pub(crate) async fn ask_if_gone(&self, runner: SocketAddr, sandbox: &Sandbox) -> Result<Option<EndReason>, Error> {
        let same = SetDeadline { epoch: sandbox.epoch, deadline: sandbox.deadline };
        match self.runners.at(runner, &sandbox.id).set_deadline(same).await {
            Ok(()) => Ok(None),
            Err(error) if is_gone(&error) => {
                let lost = || EndReason::Lost("its node no longer has it".into());
                Ok(Some(sandbox.gone(catalog::now()).unwrap_or_else(lost)))
            }
            Err(error) => Err(error),
        }
    }
}

/// Whether a runner's error says that it does not have that placement.
pub(crate) fn is_gone(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict)
}

pub(crate) fn not_found(id: &str, reason: Option<EndReason>) -> ApiError {
    let why = match reason {
        None => String::new(),
        Some(EndReason::Killed) => ": it was killed".into(),
        Some(EndReason::Expired) => ": its timeout ran out".into(),
        Some(EndReason::NodeStopped) => ": its node was stopped".into(),
        Some(EndReason::Lost(cause)) => format!(": it was lost ({cause})"),
    };
    ApiError::not_found(format!("sandbox {id:?} was not found{why}"))
}
