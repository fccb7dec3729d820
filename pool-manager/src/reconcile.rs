//! Brings the catalog and a runner into agreement at each report, and prunes what has ended.
//!
//! A report is old by the time it is read, and changes go on meanwhile. So a difference is only a suspicion, which is
//! checked again under the sandbox's lock. A sandbox whose lock is taken waits for the next report.

mod orphans;
mod pace;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use hotbed_protocol::{
    ErrorKind, SandboxId, SnapshotId,
    node::{EndReason, Ended, Orders, Placed, Report, State},
};
use jiff::SignedDuration;

pub(crate) use self::{orphans::Orphans, pace::Pace};
use crate::{
    Manager,
    catalog::{self, DEFAULT_TAG, NodeRecord, Placement},
    lifecycle,
    placement::Wanted,
    runners::Target,
    sandbox::{Sandbox, is_news},
    templates::Found,
};

/// How long an ended sandbox, the idempotency key that made it, a deleted snapshot and an event stay in the catalog.
const RETENTION: SignedDuration = SignedDuration::from_hours(24);
/// How long a sandbox that reads as gone waits for a silent node, which may know better.
const OVERDUE: SignedDuration = SignedDuration::from_hours(30 * 24);
const TIDY_INTERVAL: Duration = Duration::from_secs(60);

impl Manager {
    /// Writes nothing if the report holds nothing new.
    pub(crate) async fn hear(self: &Arc<Self>, report: &Report) -> sqlx::Result<Orders> {
        let record = NodeRecord::from(report);
        let has_moved =
            self.fleet.address(&report.node) != Ok(report.address) || !self.fleet.is_reporting(&report.node);
        if !self.roster.has(&record) {
            self.catalog.put_node(&record).await?;
        }
        self.adopt_builtins(report).await?;
        let reconciled = async {
            let is_due = has_moved || self.pace.lock().is_due(report, Instant::now());
            let strays = if is_due { self.compare(report).await? } else { Vec::new() };
            Ok::<_, sqlx::Error>((strays, self.follow_snapshots(report).await?))
        };
        let reconciled = reconciled.await;
        // After that, so that a node which restarted turns healthy only once its sandboxes read as they are. And even
        // if that failed, so that on a full disk they can still be reached and deleted.
        self.fleet.hear(report);
        self.roster.hear(record, report, Instant::now());
        self.functions.hear(report);
        if has_moved {
            self.functions.changes.note(None);
        }
        self.dispatch_builds();
        let (strays, deleted_snapshots) = reconciled?;
        let (pools, plans) = (self.pool_targets(report).await?, self.plans_for(report).await?);
        // A new holder of the lease would otherwise tell the first who reports that it is alone.
        let peers = self.peers.lock().hear(report, Instant::now()).filter(|_| self.roster.is_first_round_over());
        Ok(Orders { pools, strays, deleted_snapshots, plans, peers, invitation: None })
    }

    /// Brings a node's rows up to date, and gives its strays.
    async fn compare(self: &Arc<Self>, report: &Report) -> sqlx::Result<Vec<Placed>> {
        let placements = self.catalog.placements_on(&report.node).await?;
        self.stored.hear(report, &placements);
        self.follow_report(report, &placements).await?;
        self.end_missing(report, &placements).await?;
        let strays = self.sort_orphans(report, &placements).await?;
        self.pace.lock().note(report, Instant::now());
        Ok(strays)
    }

    /// A new snapshot becomes the default build. A known one does only if no runner has the default, or two runners
    /// would take the tag from each other at every report. It never waits for that: a runner that waited would soon
    /// count as silent, and then every other would queue to replace it in turn.
    async fn adopt_builtins(&self, report: &Report) -> sqlx::Result<()> {
        let shelf = self.templates.shelf();
        for held in &report.snapshots {
            let Some(template) = held.builtin.as_deref().and_then(|name| shelf.builtin(name)) else { continue };
            let default = template.build(DEFAULT_TAG).map(|build| &build.snapshot);
            let in_service = |default| default == &held.id || self.fleet.can_start(Wanted::Held(default));
            let may_replace = || !default.is_some_and(in_service) && !self.templates.is_changing();
            if template.build_of(&held.id).is_none() || may_replace() {
                self.templates.promote_builtin(&template.id, report, held).await?;
            }
        }
        Ok(())
    }

    /// Stores how safe and how large each snapshot has become, and gives those that were deleted.
    async fn follow_snapshots(&self, report: &Report) -> sqlx::Result<Vec<SnapshotId>> {
        let (shelf, mut deleted) = (self.templates.shelf(), Vec::new());
        for held in &report.snapshots {
            match shelf.holding(&held.id) {
                Some(Found { template, build, .. }) => {
                    // Two nodes may count one snapshot differently, and must not take turns at every report.
                    let is_heeded = !template.is_builtin() && (build.node == report.node || build.stored_bytes == 0);
                    let bytes = if is_heeded && held.stored_bytes > 0 { held.stored_bytes } else { build.stored_bytes };
                    let durability = build.durability.max(held.durability);
                    if (durability, bytes) != (build.durability, build.stored_bytes) {
                        self.templates.follow_snapshot(&template.id, &held.id, durability, bytes).await?;
                    }
                }
                None => {
                    if let Some(_lock) = self.taking.try_lock(&held.id)
                        && self.catalog.is_deleted(&held.id).await?
                    {
                        deleted.push(held.id.clone());
                    }
                }
            }
        }
        Ok(deleted)
    }

    /// Revisions put statuses in order, so this needs no lock. For outbound rules it is the runner that follows.
    async fn follow_report(self: &Arc<Self>, report: &Report, placements: &[Placement]) -> sqlx::Result<()> {
        let told: HashMap<_, _> = report.sandboxes.iter().map(|held| (&held.id, held)).collect();
        let has_news = |known: &&Placement| {
            told.get(&known.id).is_some_and(|held| held.epoch == known.epoch && is_news(&held.status, &known.status))
        };
        let news: Vec<_> = placements.iter().filter(has_news).map(|known| (&known.id, known.epoch)).collect();
        let changed = self.catalog.update(&news, |row| row.follow(&told[&row.id].status)).await?;
        // It may have been resumed by a call whose answer was lost.
        for sandbox in changed.iter().filter(|sandbox| sandbox.pause().is_none()) {
            if let Ok(account) = self.tenants.get(&sandbox.tenant) {
                account.doubt_seats().await;
            }
        }
        for known in placements {
            if let Some(held) = told.get(&known.id)
                && held.egress_digest != known.egress_digest
                && matches!(held.status.state, State::Running { .. })
            {
                self.tasks.spawn(self.clone().repair_egress(known.id.clone()));
            }
        }
        Ok(())
    }

    /// Ends the rows whose sandbox has ended, is missing or is overdue.
    async fn end_missing(&self, report: &Report, placements: &[Placement]) -> sqlx::Result<()> {
        let reported: HashSet<_> = report.sandboxes.iter().map(|held| (&held.id, held.epoch)).collect();
        let told: HashMap<_, _> = report.ended.iter().map(|ended| ((&ended.id, ended.epoch), ended)).collect();
        let (mut endings, mut held, mut answering) = (Vec::new(), Vec::new(), true);
        for placement in placements {
            let key = (&placement.id, placement.epoch);
            if let Some(&ended) = told.get(&key) {
                endings.push(ended.clone());
            } else if answering
                && (!reported.contains(&key) || placement.gone_at.is_some_and(|at| at <= catalog::now()))
                && let Some(lock) = self.changing.try_lock(&placement.id)
                && let Some(sandbox) = self.still_on(report, &placement.id).await?
            {
                // An ending destroys data, so it rests on what the runner says now.
                let status =
                    self.runners.at(Target::Address(report.address), &sandbox.id, sandbox.epoch).status().await;
                let ending = match status {
                    Ok(status) => {
                        let sandbox = self.follow(sandbox, &status).await;
                        sandbox.gone(catalog::now()).map(|reason| sandbox.ended(reason))
                    }
                    Err(error) if lifecycle::is_gone(&error) => Some(sandbox.ended(lifecycle::missing(&sandbox))),
                    // A pause that cannot be read stays until it is deleted or expires.
                    Err(error) if error.kind == ErrorKind::Internal => {
                        sandbox.gone(catalog::now()).map(|reason| sandbox.ended(reason))
                    }
                    // The other suspects would each wait out the same timeout.
                    Err(_) => {
                        answering = false;
                        None
                    }
                };
                if let Some(ending) = ending {
                    endings.push(ending);
                    held.push(lock);
                }
            }
        }
        self.catalog.end(&endings, catalog::now()).await
    }

    async fn still_on(&self, report: &Report, id: &SandboxId) -> sqlx::Result<Option<Sandbox>> {
        let sandbox = self.catalog.sandbox(id).await?;
        Ok(sandbox.filter(|sandbox| sandbox.node == report.node && sandbox.end_reason.is_none()))
    }

    pub(crate) async fn keep_tidy(&self) {
        loop {
            // The wait comes first, so that the runners have reported.
            tokio::time::sleep(TIDY_INTERVAL).await;
            if let Err(error) = self.tidy().await {
                tracing::warn!("cannot tidy the catalog: {error}");
            }
        }
    }

    async fn tidy(&self) -> sqlx::Result<()> {
        let now = catalog::now();
        let overdue = self.catalog.overdue(now - OVERDUE).await?.into_iter();
        let expired = |late: Placement| Ended { id: late.id, epoch: late.epoch, reason: EndReason::Expired };
        self.catalog.end(&Vec::from_iter(overdue.map(expired)), now).await?;
        self.tidy_builds(now).await?;
        self.tidy_functions(now).await?;
        self.tidy_checkpoints(now).await?;
        self.catalog.prune_events(now - RETENTION).await?;
        self.orphans.tidy();
        // A silent node has yet to learn what was deleted, so the rows of all that it has ever had stay.
        let silent = self.roster.silent();
        for node in self.fleet.reporting().into_iter().chain(self.roster.removed()) {
            self.catalog.prune(&node, now - RETENTION, &silent).await?;
        }
        Ok(())
    }
}
