//! Forks, snapshots and rollbacks. A capture changes nothing in its source's row, so it takes no lock on the source.

use futures_util::{StreamExt, future::join_all, stream};
use hotbed_protocol::{
    Error, ErrorKind, SandboxId, SnapshotId, api,
    node::{self, Capture, Child, Durability, SetDeadline, State, Status, TakeSnapshot},
};
use jiff::SignedDuration;

use crate::{
    Manager, admission,
    catalog::{self, DEFAULT_TAG, Publication},
    error::{ApiError, Result},
    lifecycle::failed,
    sandbox::Sandbox,
};

const SPILLED_AT_ONCE: usize = 16;

/// What a fork cost its source, and each child.
type Litter = (Capture, Vec<Result<Sandbox>>);

impl Manager {
    /// Each child succeeds or fails by itself. If they do not all fit on their parent's node, others take the rest.
    pub(crate) async fn fork(&self, tenant: &str, id: &SandboxId, count: u32, lifetime_s: u32) -> Result<Litter> {
        let parent = self.at_rest(tenant, id).await?;
        if self.has_room_elsewhere(&parent) {
            if self.fleet.takes_more(&parent.node) {
                match self.fork_in_place(&parent, count, lifetime_s, true).await? {
                    Err(error) if error.kind == ErrorKind::Full => {}
                    forked => return forked.map_err(|error| failed(id, error)),
                }
            }
            // A tenant with no seat left costs the source no capture.
            drop(self.claim_new(tenant, &[SandboxId::random()]).await?);
            match self.awake(&parent, None, || self.commit_copy(&parent)).await {
                Ok(copy) => {
                    let platform = self.roster.platform(&parent.node);
                    let original = (&copy.snapshot, &parent.node, platform.as_deref());
                    let children = Vec::from_iter((0..count).map(|_| self.start_copy(&parent, original, lifetime_s)));
                    return Ok((copy.cost, stream::iter(children).buffered(SPILLED_AT_ONCE).collect().await));
                }
                Err(error) => tracing::warn!(sandbox = %id, "its fork cannot use other nodes: {error}"),
            }
        }
        self.fork_in_place(&parent, count, lifetime_s, false).await?.map_err(|error| failed(id, error))
    }

    /// The inner error is the runner's.
    async fn fork_in_place(
        &self,
        parent: &Sandbox,
        count: u32,
        lifetime_s: u32,
        whole: bool,
    ) -> Result<Result<Litter, Error>> {
        let ids: Vec<_> = (0..count).map(|_| SandboxId::random()).collect();
        let claim = self.claim_new(&parent.tenant, &ids).await?;
        let started_at = catalog::now();
        let starting = Status::new(0, State::Running { deadline: started_at });
        let rows =
            ids.into_iter().take(claim.seats()).map(|id| parent.child(id, lifetime_s, starting.clone(), started_at));
        let rows = Vec::from_iter(rows);
        let on_deadline = parent.policy.on_deadline;
        let child = |row: &Sandbox| Child {
            id: row.id.clone(),
            epoch: 1,
            lifetime_s,
            on_deadline,
            record: self.orphans.record(row, None),
        };
        let fork = node::Fork { epoch: parent.epoch, children: rows.iter().map(child).collect(), whole };
        // Until their rows exist, the locks keep a report from taking the children for orphans.
        let _changing = join_all(fork.children.iter().map(|child| self.changing.lock(&child.id))).await;
        let abandon = || fork.children.iter().for_each(|child| self.orphans.abandon(&child.id));
        let runner = self.runner_of(parent)?;
        let forked = match self.awake(parent, None, || runner.fork(&fork)).await {
            Ok(forked) => forked,
            Err(error) => {
                abandon();
                return Ok(Err(error));
            }
        };
        let children =
            rows.into_iter().zip(forked.children).map(|(row, started)| Ok(Sandbox { status: started?, ..row }));
        let unseated = (claim.seats()..count as usize).map(|_| Err(claim.no_seat()));
        let children: Vec<Result<_>> = children.chain(unseated).collect();
        let started: Vec<_> = children.iter().flatten().collect();
        if let Err(error) = self.catalog.add_sandboxes(&started).await {
            abandon();
            join_all(started.iter().map(|child| self.stop(child))).await;
            return Err(error.into());
        }
        // The children got whatever rules the parent had at the capture, and their rows have those from before it.
        if self.may_have_other_rules(parent).await {
            join_all(started.iter().map(|child| self.resend_egress(child))).await;
        }
        Ok(Ok((forked.capture, children)))
    }

    pub(crate) async fn snapshot(
        &self,
        tenant: &str,
        id: &SandboxId,
        request: &api::NewSnapshot,
    ) -> Result<(Capture, api::Snapshot)> {
        let asked = request.name.as_deref().filter(|asked| !asked.is_empty());
        let (name, tag) = asked.map(|asked| self.templates.shelf().new_name(tenant, asked)).transpose()?.unzip();
        let tag = tag.flatten().unwrap_or_else(|| DEFAULT_TAG.into());
        let source = self.at_rest(tenant, id).await?;
        let take = TakeSnapshot {
            epoch: source.epoch,
            snapshot: SnapshotId::random(),
            memory: request.memory != Some(false),
            durability: request.durability.unwrap_or(Durability::Committed),
        };
        let _claim = self.claim_build(tenant, &take.snapshot).await?;
        let _taking = self.taking.lock(&take.snapshot).await;
        self.catalog.reserve_snapshot(&take.snapshot, tenant, &source.node, Some(id)).await?;
        let runner = self.runner_of(&source)?;
        let taken =
            self.awake(&source, None, || runner.take_snapshot(&take)).await.map_err(|error| failed(id, error))?;
        let (snapshot, durability, memory, name) = (&take.snapshot, taken.durability, take.memory, name.as_deref());
        let publication = Publication { source: &source, snapshot, durability, memory, name, tag: &tag };
        let published = self.templates.publish(&publication).await?.and_then(|found| found.as_snapshot());
        Ok((taken.capture, published.ok_or_else(|| ApiError::not_found("the snapshot was deleted as it was made"))?))
    }

    pub(crate) async fn rollback(
        &self,
        tenant: &str,
        id: &SandboxId,
        reference: &str,
        lifetime: Option<SignedDuration>,
    ) -> Result<Sandbox> {
        let (_changing, sandbox) = self.hold(tenant, id).await?;
        let build = self.templates.shelf().find(tenant, reference)?.build;
        if build.source.as_ref() != Some(id) {
            return Err(ApiError::invalid(format!(
                "{reference:?} is not a snapshot of sandbox \"{id}\"; create a new sandbox from it instead"
            )));
        }
        let sandbox = self.within_reach(sandbox).await.map_err(|error| failed(id, error))?;
        let (epoch, _seat) = (sandbox.epoch, self.claim_again(tenant, id).await?);
        let deadline =
            lifetime.map_or_else(|| self.wake_deadline(&sandbox), |span| admission::deadline(catalog::now(), span));
        let runner = self.runner_of(&sandbox)?;
        self.stir(&sandbox).await?;
        // `NotFound` may be about the snapshot, so the runner's own words are kept.
        let mut status = runner.rollback(&node::Rollback { epoch, snapshot: build.snapshot.clone(), deadline }).await?;
        if lifetime.is_some() {
            status = runner.set_deadline(SetDeadline { epoch, deadline }).await.map_err(|error| failed(id, error))?;
        }
        Ok(self.settle(sandbox, &status).await)
    }
}
