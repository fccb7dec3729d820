//! A sandbox's network settings. The catalog has the true ones, and the runner enforces the outbound part.

mod check;

use std::{net::Ipv4Addr, sync::Arc};

use hotbed_protocol::{
    SandboxId, Secret, api,
    network::{Egress, Ingress},
};
use serde::{Deserialize, Serialize};

use crate::{
    Manager,
    error::Result,
    lifecycle::{failed, not_found},
    sandbox::Sandbox,
};

/// It is stored as JSON, tokens included, since connect returns them.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Network {
    pub(crate) outbound: Outbound,
    pub(crate) ingress: Ingress,
}

/// The outbound settings as the client wrote them, and the rules that they come to.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Outbound {
    pub(crate) allow_internet_access: Option<bool>,
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    dns_servers: Vec<Ipv4Addr>,
    pub(crate) egress: Egress,
}

impl Network {
    /// The same settings, with a traffic token of their own.
    pub(crate) fn for_a_fork(&self) -> Self {
        let traffic_token = self.ingress.traffic_token.as_ref().map(|_| Secret::random());
        Self { outbound: self.outbound.clone(), ingress: Ingress { traffic_token, ..self.ingress.clone() } }
    }

    pub(crate) fn shown(&self) -> api::Network {
        api::Network {
            allow_out: self.outbound.allow_out.clone(),
            deny_out: self.outbound.deny_out.clone(),
            dns_servers: self.outbound.dns_servers.clone(),
            allow_public_traffic: self.ingress.traffic_token.is_none(),
            expose_localhost_ports: !self.ingress.hide_localhost,
            mask_request_host: self.ingress.mask_host.clone(),
            https_ports: self.ingress.https_ports.clone(),
        }
    }
}

impl Manager {
    /// The catalog changes only once the runner has the new rules, so a call that fails leaves the old ones standing.
    /// If the runner took them all the same, [`Self::repair_egress`] undoes that.
    pub(crate) async fn set_outbound(&self, tenant: &str, id: &SandboxId, outbound: &Outbound) -> Result<()> {
        let (changing, sandbox) = self.hold(tenant, id).await?;
        let runner = self.runner_of(&sandbox)?;
        let mut changed = sandbox.clone();
        changed.network.outbound = outbound.clone();
        let set_egress = || runner.set_egress(&outbound.egress, self.orphans.record(&changed, None));
        let set = self.awake(&sandbox, Some(&changing), set_egress).await;
        set.map_err(|error| failed(id, error))?;
        match self.catalog.update(&[(id, sandbox.epoch)], |row| row.network.outbound = outbound.clone()).await {
            Ok(changed) if changed.is_empty() => Err(not_found(id.as_str(), None)),
            Ok(_) => Ok(()),
            Err(error) => {
                self.resend_egress(&sandbox).await;
                Err(error.into())
            }
        }
    }

    /// For a sandbox whose runner reports other rules than the catalog has. It runs apart from the report, since the
    /// sandbox may be busy with a capture.
    pub(crate) async fn repair_egress(self: Arc<Self>, id: SandboxId) {
        let Some(_changing) = self.changing.try_lock(&id) else { return };
        if let Ok(sandbox) = self.routable(&id).await {
            self.resend_egress(&sandbox).await;
        }
    }

    /// Whether a sandbox's rules are changing, or have changed since its row was read.
    pub(crate) async fn may_have_other_rules(&self, read: &Sandbox) -> bool {
        let is_same = |now: Sandbox| now.network.outbound == read.network.outbound;
        self.changing.is_locked(&read.id) || !self.routable(&read.id).await.is_ok_and(is_same)
    }

    /// Gives the runner the rules of a row. The caller holds the sandbox's lock.
    pub(crate) async fn resend_egress(&self, sandbox: &Sandbox) {
        let (egress, record) = (&sandbox.network.outbound.egress, self.orphans.record(sandbox, None));
        let send = async { self.runner_now(sandbox)?.set_egress(egress, record).await };
        if let Err(error) = send.await {
            tracing::warn!("sandbox {} will get its network rules when its node next reports: {error}", sandbox.id);
        }
    }
}
