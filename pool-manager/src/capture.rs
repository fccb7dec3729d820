//! Forks, snapshots and rollbacks. A capture changes nothing in its source's row, so it takes no lock on the source.

use futures_util::future::join_all;
use hotbed_protocol::{
    ErrorKind, SandboxId, Secret, SnapshotId, api,
    node::{self, Capture, Child, Durability, SetDeadline, TakeSnapshot},
};
use jiff::SignedDuration;

use crate::{
    Manager, admission,
    catalog::{self, Publication},
    error::{ApiError, Result},
    lifecycle::failed,
    sandbox::{Policy, Sandbox},
    templates::SnapshotName,
};

impl Manager {
    /// Each child succeeds or fails by itself. It has its parent's template, size, labels, policy and network.
    pub(crate) async fn fork(
        &self,
        tenant: &str,
        id: &SandboxId,
        count: u32,
        lifetime_s: u32,
    ) -> Result<(Capture, Vec<Result<Sandbox>>)> {
        let parent = self.owned(tenant, id).await?;
        let policy = Policy { timeout_s: lifetime_s, kept_at: None, ..parent.policy };
        let child = |_| Child { id: SandboxId::random(), epoch: 1, lifetime_s, on_deadline: policy.on_deadline };
        let fork = node::Fork { epoch: parent.epoch, children: (0..count).map(child).collect() };
        // Until their rows exist, the locks keep a report from taking the children for strays. After a failure it does.
        let _changing = join_all(fork.children.iter().map(|child| self.changing.lock(&child.id))).await;
        let started_at = catalog::now();
        let forked = self.runner_of(&parent)?.fork(&fork).await.map_err(|error| failed(id, error))?;
        let children = fork.children.iter().zip(forked.children).map(|(child, started)| {
            Ok(Sandbox {
                id: child.id.clone(),
                parent: Some(id.clone()),
                epoch: child.epoch,
                envd_token: parent.envd_token.as_ref().map(|_| Secret::random()),
                network: parent.network.for_a_fork(),
                status: started?,
                policy,
                started_at,
                ..parent.clone()
            })
        });
        let children: Vec<Result<_>> = children.collect();
        let started: Vec<_> = children.iter().flatten().collect();
        if let Err(error) = self.catalog.add_sandboxes(&started).await {
            join_all(started.iter().map(async |child| self.runner_of(child)?.kill().await)).await;
            return Err(error.into());
        }
        Ok((forked.capture, children))
    }

    pub(crate) async fn snapshot(
        &self,
        tenant: &str,
        id: &SandboxId,
        request: &api::NewSnapshot,
    ) -> Result<(Capture, api::Snapshot)> {
        let SnapshotName { name, tag } = self.templates.shelf().snapshot_name(tenant, request.name.as_deref())?;
        let source = self.owned(tenant, id).await?;
        let take = TakeSnapshot {
            epoch: source.epoch,
            snapshot: SnapshotId::random(),
            memory: request.memory != Some(false),
            durability: request.durability.unwrap_or(Durability::Committed),
        };
        let _taking = self.taking.lock(&take.snapshot).await;
        self.catalog.reserve_snapshot(&take.snapshot, &source).await?;
        let taken = self.runner_of(&source)?.take_snapshot(&take).await.map_err(|error| failed(id, error))?;
        let (snapshot, durability) = (&take.snapshot, taken.durability);
        let publication = Publication { source: &source, snapshot, durability, name: name.as_deref(), tag: &tag };
        let shelf = self.templates.publish(&publication).await?;
        let published = shelf.holding(snapshot).and_then(|found| found.as_snapshot());
        Ok((taken.capture, published.ok_or_else(|| ApiError::not_found("the snapshot was deleted as it was made"))?))
    }

    /// Works without the runner too, which removes a deleted snapshot when it next reports.
    pub(crate) async fn delete_snapshot(&self, tenant: &str, reference: &str) -> Result<()> {
        for build in self.templates.delete_snapshots(tenant, reference).await? {
            let remove =
                async { self.runners.delete_snapshot(self.fleet.address(&build.node)?, &build.snapshot).await };
            if let Err(error) = remove.await
                && error.kind != ErrorKind::NotFound
            {
                tracing::warn!("snapshot {} will be removed when its node next reports: {error}", build.snapshot);
            }
        }
        Ok(())
    }

    pub(crate) async fn rollback(
        &self,
        tenant: &str,
        id: &SandboxId,
        reference: &str,
        lifetime: Option<SignedDuration>,
    ) -> Result<Sandbox> {
        let _changing = self.changing.lock(id).await;
        let sandbox = self.owned(tenant, id).await?;
        let build = self.templates.shelf().find(tenant, reference)?.build.clone();
        if build.source.as_ref() != Some(id) {
            return Err(ApiError::invalid(format!(
                "{reference:?} is not a snapshot of sandbox \"{id}\"; create a new sandbox from it instead"
            )));
        }
        let epoch = sandbox.epoch;
        let deadline = admission::deadline(catalog::now(), lifetime.unwrap_or_else(|| self.wake_lifetime(&sandbox)));
        let runner = self.runner_of(&sandbox)?;
        // `NotFound` may be about the snapshot, so the runner's own words are kept.
        let mut status = runner.rollback(&node::Rollback { epoch, snapshot: build.snapshot, deadline }).await?;
        if lifetime.is_some() {
            status = runner.set_deadline(SetDeadline { epoch, deadline }).await.map_err(|error| failed(id, error))?;
        }
        Ok(self.follow(sandbox, &status).await)
    }
}
