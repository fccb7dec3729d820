//! Brings the catalog and a runner into agreement at each report, and prunes what has ended.
//!
//! A report is old by the time it is read, and changes go on meanwhile. So a difference is only a suspicion, which is
//! checked again under the sandbox's lock. A sandbox whose lock is taken waits for the next report.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use hotbed_protocol::{
    SandboxId,
    node::{EndReason, Ended, Orders, Placed, Report},
};
use jiff::SignedDuration;

use crate::{
    Manager,
    catalog::{self, Sandbox},
    placement::Wanted,
};

/// How long an ended sandbox, and the idempotency key that made it, stay in the catalog.
const RETENTION: SignedDuration = SignedDuration::from_hours(24);
/// How long past its deadline a sandbox waits for a silent node to report its end.
const OVERDUE: SignedDuration = SignedDuration::from_secs(60);
const TIDY_INTERVAL: Duration = Duration::from_secs(60);

impl Manager {
    /// Writes nothing if the report holds nothing new.
    pub(crate) async fn hear(&self, report: &Report) -> sqlx::Result<Orders> {
        if self.fleet.address(&report.node) != Ok(report.address) {
            self.catalog.put_node(report).await?;
        }
        self.adopt_builtins(report).await?;
        let strays = self.reconcile(report).await?;
        // Last, so that a node which restarted turns healthy only once its old sandboxes are gone.
        self.fleet.hear(report);
        let shelf = self.templates.shelf();
        let pools = report.snapshots.iter().filter_map(|held| {
            let found = shelf.pooled(held)?;
            let size = found.template.wanted_pool_size(&self.settings);
            Some((held.id.clone(), self.fleet.pool_target(found.wanted(), size, &report.node)))
        });
        Ok(Orders { pools: pools.collect(), strays })
    }

    /// A new snapshot becomes the default build. A known one does only if no runner has the default, or two runners
    /// would take the tag from each other at every report.
    async fn adopt_builtins(&self, report: &Report) -> sqlx::Result<()> {
        let shelf = self.templates.shelf();
        for held in &report.snapshots {
            let Some(template) = held.builtin.as_deref().and_then(|name| shelf.builtin(name)) else { continue };
            let in_service = |default| default == &held.id || self.fleet.can_start(Wanted::Snapshot(default));
            if template.build_of(&held.id).is_none() || !template.default_snapshot().is_some_and(in_service) {
                self.templates.promote_builtin(&template.id, report, held).await?;
            }
        }
        Ok(())
    }

    /// Ends the rows whose VM is gone or overdue, and returns the VMs that have no row.
    async fn reconcile(&self, report: &Report) -> sqlx::Result<Vec<Placed>> {
        let placements = self.catalog.placements_on(&report.node).await?;
        let reported: HashSet<_> = report.sandboxes.iter().map(|placed| (&placed.id, placed.epoch)).collect();
        let told: HashMap<_, _> = report.ended.iter().map(|ended| ((&ended.id, ended.epoch), ended)).collect();
        let (mut endings, mut held, mut answering) = (Vec::new(), Vec::new(), true);
        for placement in &placements {
            let key = (&placement.id, placement.epoch);
            if let Some(&ended) = told.get(&key) {
                endings.push(ended.clone());
            } else if (!reported.contains(&key) || placement.deadline <= catalog::now())
                && let Some(lock) = self.changing.try_lock(&placement.id)
                && let Some(sandbox) = self.still_on(report, &placement.id).await?
            {
                let mut reason = sandbox.gone(catalog::now());
                if reason.is_none() && !reported.contains(&key) && answering {
                    match self.ask_if_gone(report.address, &sandbox).await {
                        Ok(gone) => reason = gone,
                        // The other suspects would each wait out the same timeout.
                        Err(_) => answering = false,
                    }
                }
                if let Some(reason) = reason {
                    endings.push(sandbox.ended(reason));
                    held.push(lock);
                }
            }
        }
        self.catalog.end(&endings, catalog::now()).await?;
        drop(held);

        let placed: HashSet<_> = placements.iter().map(|placement| (&placement.id, placement.epoch)).collect();
        let mut strays = Vec::new();
        for vm in report.sandboxes.iter().filter(|vm| !placed.contains(&(&vm.id, vm.epoch))) {
            if let Some(_lock) = self.changing.try_lock(&vm.id)
                && self.still_on(report, &vm.id).await?.is_none_or(|sandbox| sandbox.epoch != vm.epoch)
            {
                strays.push(vm.clone());
            }
        }
        Ok(strays)
    }

    async fn still_on(&self, report: &Report, id: &SandboxId) -> sqlx::Result<Option<Sandbox>> {
        let sandbox = self.catalog.sandbox(id).await?;
        Ok(sandbox.filter(|sandbox| sandbox.node == report.node && sandbox.end_reason.is_none()))
    }

    pub(crate) async fn keep_tidy(&self) {
        loop {
            self.tidy().await;
            tokio::time::sleep(TIDY_INTERVAL).await;
        }
    }

    pub(crate) async fn tidy(&self) {
        let tidy = async {
            let now = catalog::now();
            let overdue = self.catalog.overdue(now - OVERDUE).await?.into_iter();
            let endings: Vec<_> =
                overdue.map(|late| Ended { id: late.id, epoch: late.epoch, reason: EndReason::Expired }).collect();
            self.catalog.end(&endings, now).await?;
            self.templates.store_spawns().await?;
            self.catalog.prune(now - RETENTION).await
        };
        if let Err(error) = tidy.await {
            tracing::warn!("cannot tidy the catalog: {error}");
        }
    }
}
