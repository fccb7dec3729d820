//! What becomes of a sandbox that a node reports, and that the catalog does not place there.
//!
//! It is killed only if the catalog knows that it has ended or moved on. Otherwise the catalog may be from a backup, and
//! the node may have the only copy. Each sandbox's runner keeps its row for that case, sealed, and the catalog adopts it.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use hotbed_protocol::{
    SandboxId,
    node::{EndReason, HeldSandbox, Placed, Report},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    Manager,
    catalog::{IdempotencyKey, Placement},
    lifecycle::{self, MISSING},
    runners::Target,
    sandbox::{Policy, Retention, Sandbox},
    sealing::Sealer,
};

/// How long a start that failed is remembered. Its runner may still be at work on it.
const ABANDONED_FOR: Duration = Duration::from_secs(3600);
/// How long a sandbox that cannot be adopted is left alone.
const RETRY_DELAY: Duration = Duration::from_secs(10);

pub(crate) struct Orphans {
    sealer: Sealer,
    /// Those that no client was told of, and whose rows are gone.
    abandoned: Recent,
    undecided: Recent,
}

/// Ids that are forgotten after a time.
struct Recent {
    lifetime: Duration,
    since: Mutex<HashMap<SandboxId, Instant>>,
}

/// What a runner keeps with a sandbox. A later release reads it, so a new field needs a default.
#[derive(Serialize, Deserialize)]
struct Record {
    sandbox: Sandbox,
    /// Of its create. If a crash came before the commit, the client repeats that, and must get this sandbox.
    key: Option<IdempotencyKey>,
}

enum Verdict {
    Stray,
    /// It has a row now, or gets another look later.
    Keep,
}

impl Orphans {
    pub(crate) fn new(sealer: Sealer) -> Self {
        Self { sealer, abandoned: Recent::new(ABANDONED_FOR), undecided: Recent::new(RETRY_DELAY) }
    }

    /// What its runner keeps for a later adoption.
    pub(crate) fn record(&self, sandbox: &Sandbox, key: Option<&IdempotencyKey>) -> Option<String> {
        Some(self.sealer.seal(&label(&sandbox.id), &Record { sandbox: sandbox.clone(), key: key.cloned() }))
    }

    /// Has a sandbox killed if a node should report it.
    pub(crate) fn abandon(&self, id: &SandboxId) {
        self.abandoned.insert(id);
    }

    pub(super) fn tidy(&self) {
        self.abandoned.expire();
        self.undecided.expire();
    }
}

impl Recent {
    fn new(lifetime: Duration) -> Self {
        Self { lifetime, since: Mutex::default() }
    }

    fn insert(&self, id: &SandboxId) {
        self.since.lock().insert(id.clone(), Instant::now());
    }

    fn contains(&self, id: &SandboxId) -> bool {
        self.since.lock().get(id).is_some_and(|since| since.elapsed() < self.lifetime)
    }

    fn expire(&self) {
        self.since.lock().retain(|_, since| since.elapsed() < self.lifetime);
    }
}

impl Manager {
    /// Adopts those that are newer than the catalog, and gives those that their runner is to kill.
    pub(super) async fn sort_orphans(&self, report: &Report, placements: &[Placement]) -> sqlx::Result<Vec<Placed>> {
        let placed: HashSet<_> = placements.iter().map(|placement| (&placement.id, placement.epoch)).collect();
        let mut strays = Vec::new();
        for held in report.sandboxes.iter().filter(|held| !placed.contains(&(&held.id, held.epoch))) {
            let Some(_changing) = self.changing.try_lock(&held.id) else { continue };
            let verdict = match self.catalog.sandbox(&held.id).await? {
                Some(row) => self.judge_copy(report, held, row).await?,
                None if self.orphans.abandoned.contains(&held.id) => Verdict::Stray,
                None => self.adopt(report, held, None).await?,
            };
            if matches!(verdict, Verdict::Stray) {
                strays.push(Placed { id: held.id.clone(), epoch: held.epoch });
            }
        }
        Ok(strays)
    }

    /// For a sandbox whose row has ended, or has another placement.
    async fn judge_copy(&self, report: &Report, held: &HeldSandbox, row: Sandbox) -> sqlx::Result<Verdict> {
        let is_same_placement = (&row.node, row.epoch) == (&report.node, held.epoch);
        if held.epoch < row.epoch || row.end_reason == Some(EndReason::Killed) {
            return Ok(Verdict::Stray);
        } else if is_same_placement {
            return Ok(if row.end_reason.is_some() { Verdict::Stray } else { Verdict::Keep });
        }
        // A move whose commit seemed to fail may still be made. A write waits for it, where a read does not.
        if row.end_reason.is_none() && self.catalog.update(&[(&row.id, row.epoch)], |_| ()).await?.is_empty() {
            return Ok(Verdict::Keep);
        }
        if held.epoch > row.epoch && !self.catalog.knows_placement(&held.id, held.epoch, &report.node).await? {
            return self.adopt(report, held, Some(row)).await;
        }
        // It is left from a move that was cut off, unless the backup was taken during a move that went on.
        match &row.end_reason {
            Some(EndReason::Lost(cause)) if cause == MISSING => self.adopt(report, held, Some(row)).await,
            Some(_) => Ok(Verdict::Stray),
            None => match self.glance(&row).await {
                Ok(_) => Ok(Verdict::Stray),
                Err(error) if lifecycle::is_gone(&error) => self.adopt(report, held, Some(row)).await,
                Err(_) => Ok(Verdict::Keep),
            },
        }
    }

    async fn adopt(&self, report: &Report, held: &HeldSandbox, row: Option<Sandbox>) -> sqlx::Result<Verdict> {
        if self.orphans.undecided.contains(&held.id) {
            return Ok(Verdict::Keep);
        }
        let Record { sandbox: found, mut key } = match self.describe(report, held, row.as_ref()).await {
            Ok(found) => found,
            Err(obstacle) => {
                tracing::warn!(sandbox = %held.id, "node {} keeps it, and it cannot be adopted: {obstacle}", report.node);
                self.orphans.undecided.insert(&held.id);
                return Ok(Verdict::Keep);
            }
        };
        if let Some(IdempotencyKey { name, .. }) = &key
            && self.catalog.keyed_sandbox(&found.tenant, name).await?.is_some()
        {
            key = None;
        }
        match &row {
            Some(row) => self.catalog.adopt_placement(row, &found).await?,
            None => self.catalog.add_sandbox(&found, key.as_ref()).await?,
        }
        tracing::warn!(sandbox = %held.id, "adopted from node {}, since it is newer than the catalog", report.node);
        if let Ok(account) = self.tenants.get(&found.tenant) {
            account.doubt_seats().await;
        }
        Ok(Verdict::Keep)
    }

    /// The row for a sandbox as its runner has it now. The error says why there can be none.
    async fn describe(&self, report: &Report, held: &HeldSandbox, row: Option<&Sandbox>) -> Result<Record, String> {
        let runner = self.runners.at(Target::Address(report.address), &held.id, held.epoch);
        let (status, kept) = tokio::try_join!(runner.status(), runner.record()).map_err(|error| error.message)?;
        let recorded = kept.as_ref().and_then(|kept| self.orphans.sealer.unseal(&label(&held.id), &kept.record));
        let recorded = recorded.or_else(|| Some(Record { sandbox: row?.clone(), key: None }));
        let Record { sandbox: known, key } = recorded.ok_or("it has no record that this secret_key opens")?;
        if self.tenants.get(&known.tenant).is_err() {
            return Err(format!("its tenant {:?} has to be created first", known.tenant));
        }
        let on_deadline = kept.map_or(known.policy.on_deadline, |kept| kept.on_deadline);
        // Its owner may have asked for a longer retention since the record was made.
        let policy =
            Policy::new(on_deadline, known.policy.auto_resume, known.policy.timeout_s, Retention::UntilDeleted);
        let sandbox =
            Sandbox { node: report.node.clone(), epoch: held.epoch, status, policy, end_reason: None, ..known };
        Ok(Record { sandbox, key })
    }
}

fn label(id: &SandboxId) -> String {
    format!("sandbox/{id}")
}
