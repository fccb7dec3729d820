//! Copies of a sandbox that start on any node, from a snapshot that no client names.

use axum::http::StatusCode;
use hotbed_protocol::{
    Error, NodeId, SandboxId, SnapshotId,
    node::{Capture, Durability, State, Status, TakeSnapshot},
};

use crate::{
    Manager, admission, catalog,
    create::MAX_ATTEMPTS,
    error::{ApiError, Result, catalog_failed},
    locks::Held,
    placement::{Needs, Wanted},
    sandbox::Sandbox,
};

/// A committed snapshot that is only reserved. Unless it is confirmed, it is removed once this is dropped.
pub(crate) struct Copy<'a> {
    pub(crate) snapshot: SnapshotId,
    pub(crate) cost: Capture,
    _taking: Held<'a, SnapshotId>,
}

/// A committed snapshot, the node that made it, and the platform that it needs.
pub(crate) type Original<'a> = (&'a SnapshotId, &'a NodeId, Option<&'a str>);

impl Manager {
    pub(crate) async fn commit_copy(&self, source: &Sandbox) -> Result<Copy<'_>, Error> {
        let snapshot = SnapshotId::random();
        let _taking = self.taking.lock(&snapshot).await;
        let reserved = self.catalog.reserve_snapshot(&snapshot, &source.tenant, &source.node, Some(&source.id));
        reserved.await.map_err(catalog_failed)?;
        let take = TakeSnapshot { epoch: source.epoch, snapshot, memory: true, durability: Durability::Committed };
        let cost = self.runner_of(source)?.take_snapshot(&take).await?.capture;
        Ok(Copy { snapshot: take.snapshot, cost, _taking })
    }

    /// Starts a child of `parent` from one of its snapshots.
    pub(crate) async fn start_copy(
        &self,
        parent: &Sandbox,
        original: Original<'_>,
        lifetime_s: u32,
    ) -> Result<Sandbox> {
        let (snapshot, maker, platform) = original;
        let wanted = Wanted::Stored { id: snapshot, maker, committed: true };
        let mut failure = ApiError::unavailable("no node is ready that has the VMM, CPU and labels that it needs");
        let needs = self.fleet.attainable(Needs { platform, labels: &parent.node_labels });
        let mut refused = Vec::new();
        while refused.len() < MAX_ATTEMPTS {
            let id = SandboxId::random();
            let _seat = self.claim_new(&parent.tenant, std::slice::from_ref(&id)).await?;
            let Some(choice) = self.fleet.place(wanted, needs, &refused) else {
                break;
            };
            let now = catalog::now();
            let deadline = admission::deadline(now, admission::seconds(lifetime_s));
            let child = parent.child(id, lifetime_s, Status::new(0, State::Running { deadline }), now);
            let child = Sandbox { node: choice.node.clone(), ..child };
            match self.begin(&child, snapshot, Default::default(), None, choice.address).await? {
                Ok(_) => return Ok(child),
                // Full nodes say more than one that does not share the repository.
                Err(_) if failure.status == StatusCode::TOO_MANY_REQUESTS => {}
                Err(error) => failure = error.into(),
            }
            refused.push(choice.node);
        }
        Err(failure)
    }
}
