//! Sandboxes, their placements, and the idempotency keys that made them.

use std::collections::BTreeSet;

use hotbed_observe::names::SANDBOXES_ENDED;
use hotbed_protocol::{
    NodeId, SandboxId, Secret,
    api::{EventData, EventType},
    node::{Ended, Epoch, Status, egress_digest},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, Result, Row, any::AnyRow, query};

pub(crate) use self::list::{Filter, Position};
use super::{Catalog, Columns, events, pool::Connection, to_json};
use crate::sandbox::{Retention, Sandbox};

/// Joins each sandbox, as `s`, to its newest placement, as `p`.
macro_rules! placed {
    ($columns:literal, $rest:literal) => {
        concat!(
            "SELECT ",
            $columns,
            " FROM sandboxes s JOIN placements p ON p.sandbox_id = s.id AND p.epoch = s.epoch ",
            $rest
        )
    };
}

mod list;

const BY_ID: &str = placed!("s.*, p.node_id, p.snapshot_id", "WHERE s.id = $1");
/// The most rows that one statement prunes, so that a create never waits long for the writer.
const PRUNE_BATCH: i64 = 200;

/// A placement that has not ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Placement {
    pub(crate) id: SandboxId,
    pub(crate) tenant: String,
    pub(crate) epoch: Epoch,
    pub(crate) status: Status,
    pub(crate) gone_at: Option<Timestamp>,
    pub(crate) egress_digest: i64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct IdempotencyKey {
    pub(crate) name: String,
    pub(crate) request_hash: String,
}

impl Catalog {
    /// Stores a new sandbox, its first placement and the key that asked for it, in one commit.
    pub(crate) async fn add_sandbox(&self, sandbox: &Sandbox, key: Option<&IdempotencyKey>) -> Result<()> {
        let mut tx = self.placers.begin().await?;
        insert(&mut tx, sandbox).await?;
        self.note(&mut tx, &sandbox.tenant, EventType::Created, sandbox.into()).await?;
        if let Some(key) = key {
            query(
                "INSERT INTO idempotency_keys (tenant_id, name, request_hash, sandbox_id, created_at)
                 VALUES ($1, $2, $3, $4, $5)",
            )
            .bind(&sandbox.tenant)
            .bind(&key.name)
            .bind(&key.request_hash)
            .bind(sandbox.id.as_str())
            .bind(sandbox.started_at.as_microsecond())
            .execute(&mut tx)
            .await?;
        }
        tx.commit().await.map(|()| self.note_changed([&sandbox.id]))
    }

    /// Stores the children of a fork in one commit.
    pub(crate) async fn add_sandboxes(&self, sandboxes: &[&Sandbox]) -> Result<()> {
        let mut tx = self.placers.begin().await?;
        for &sandbox in sandboxes {
            insert(&mut tx, sandbox).await?;
            self.note(&mut tx, &sandbox.tenant, EventType::Created, sandbox.into()).await?;
        }
        tx.commit().await.map(|()| self.note_changed(sandboxes.iter().map(|sandbox| &sandbox.id)))
    }

    /// Undoes [`Catalog::add_sandbox`] for a sandbox that no client was told of.
    pub(crate) async fn forget_sandbox(&self, id: &SandboxId) -> Result<()> {
        let mut tx = self.placers.begin().await?;
        for sql in ["DELETE FROM sandboxes WHERE id = $1", "DELETE FROM unnumbered_events WHERE sandbox_id = $1"] {
            query(sql).bind(id.as_str()).execute(&mut tx).await?;
        }
        tx.commit().await.map(|()| self.note_changed([id]))
    }

    /// A sandbox of any tenant, ended or not.
    pub(crate) async fn sandbox(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        query(BY_ID).bind(id.as_str()).fetch_optional(&self.readers).await?.as_ref().map(sandbox).transpose()
    }

    /// The hash of the request that first used an idempotency key, and the sandbox that it made.
    pub(crate) async fn keyed_sandbox(&self, tenant: &str, key: &str) -> Result<Option<(String, Sandbox)>> {
        let select = query(placed!(
            "s.*, p.node_id, p.snapshot_id, k.request_hash",
            "JOIN idempotency_keys k ON k.sandbox_id = s.id WHERE k.tenant_id = $1 AND k.name = $2"
        ));
        let row = select.bind(tenant).bind(key).fetch_optional(&self.readers).await?;
        row.map(|row| Ok((row.try_get("request_hash")?, sandbox(&row)?))).transpose()
    }

    /// The envd tokens of every tenant's sandboxes: those that run first, and among them the newest.
    pub(crate) async fn tokens(&self, limit: u32, now: Timestamp) -> Result<Vec<(SandboxId, Secret)>> {
        let select = query(placed!(
            "s.id, s.envd_token",
            "WHERE p.ended_at IS NULL AND (s.gone_at IS NULL OR s.gone_at > $1) AND s.envd_token IS NOT NULL
             ORDER BY s.state = 'running' DESC, s.started_at DESC LIMIT $2"
        ));
        let rows = select.bind(now.as_microsecond()).bind(i64::from(limit)).fetch_all(&self.readers).await?;
        rows.iter().map(|row| Ok((row.parsed("id")?, row.try_get::<String, _>("envd_token")?.into()))).collect()
    }

    /// Every tenant's that have not ended, in the order of their ids.
    pub(super) async fn living_after(&self, id: &str, limit: usize) -> Result<Vec<Sandbox>> {
        let select = query(placed!(
            "s.*, p.node_id, p.snapshot_id",
            "WHERE s.id > $1 AND s.ended_at IS NULL ORDER BY s.id LIMIT $2"
        ));
        select.bind(id).bind(limit as i64).fetch_all(&self.readers).await?.iter().map(sandbox).collect()
    }

    /// It needs PostgreSQL.
    pub(super) async fn living_among(&self, ids: &[SandboxId]) -> Result<Vec<Sandbox>> {
        let select = query(placed!(
            "s.*, p.node_id, p.snapshot_id",
            "WHERE s.id = ANY (string_to_array($1, ' ')) AND s.ended_at IS NULL"
        ));
        let ids = Vec::from_iter(ids.iter().map(SandboxId::as_str)).join(" ");
        select.bind(ids).fetch_all(&self.readers).await?.iter().map(sandbox).collect()
    }

    pub(crate) async fn placements_on(&self, node: &NodeId) -> Result<Vec<Placement>> {
        let select = query(placed!(
            "s.id, s.tenant_id, s.epoch, s.status, s.gone_at, s.egress_digest",
            "WHERE p.node_id = $1 AND p.ended_at IS NULL"
        ));
        select.bind(node.as_str()).fetch_all(&self.readers).await?.iter().map(placement).collect()
    }

    /// The placements on any node that have read as gone since before `time`.
    pub(crate) async fn overdue(&self, time: Timestamp) -> Result<Vec<Placement>> {
        let select = query(placed!(
            "s.id, s.tenant_id, s.epoch, s.status, s.gone_at, s.egress_digest",
            "WHERE p.ended_at IS NULL AND s.gone_at < $1"
        ));
        select.bind(time.as_microsecond()).fetch_all(&self.readers).await?.iter().map(placement).collect()
    }

    /// Changes the status, policy or network of sandboxes, in one commit, and gives them back. One that has ended, or is at
    /// another epoch, is left out.
    pub(crate) async fn update(
        &self,
        placed: &[(&SandboxId, Epoch)],
        change: impl Fn(&mut Sandbox) + Send + Sync,
    ) -> Result<Vec<Sandbox>> {
        let mut changed = Vec::new();
        if placed.is_empty() {
            return Ok(changed);
        }
        let mut tx = self.placers.begin().await?;
        // Rows are always locked in the order of their ids, so two commits never wait for each other.
        for &(id, epoch) in BTreeSet::from_iter(placed) {
            // Locks the row. SQLite has no SELECT FOR UPDATE.
            let lock = query("UPDATE sandboxes SET epoch = $2 WHERE id = $1 AND epoch = $2 AND ended_at IS NULL");
            if lock.bind(id.as_str()).bind(i64::from(epoch)).execute(&mut tx).await?.rows_affected() == 0 {
                continue;
            }
            changed.push(rewrite(self, &mut tx, id, &change).await?);
        }
        tx.commit().await?;
        Ok(changed)
    }

    /// Ends sandboxes, in one commit. One that has ended already, or is at another epoch, stays as it is.
    pub(crate) async fn end(&self, endings: &[Ended], now: Timestamp) -> Result<()> {
        if endings.is_empty() {
            return Ok(());
        }
        let mut tx = self.placers.begin().await?;
        let mut endings = Vec::from_iter(endings);
        endings.sort_by_key(|ended| &ended.id);
        let mut counted = Vec::new();
        for Ended { id, epoch, reason } in &endings {
            let bound = |sql| query(sql).bind(id.as_str()).bind(i64::from(*epoch)).bind(now.as_microsecond());
            let ended = bound(
                "UPDATE sandboxes SET state = 'ended', ended_at = $3, end_reason = $4
                 WHERE id = $1 AND epoch = $2 AND ended_at IS NULL",
            )
            .bind(to_json(reason)?)
            .execute(&mut tx)
            .await?;
            if ended.rows_affected() > 0 {
                let sandbox = sandbox(&query(BY_ID).bind(id.as_str()).fetch_one(&mut tx).await?)?;
                let (reason, message) = events::ending(reason);
                let data = EventData { reason: Some(reason.into()), message, ..(&sandbox).into() };
                self.note(&mut tx, &sandbox.tenant, EventType::Ended, data).await?;
                counted.push(reason);
            }
            bound("UPDATE placements SET ended_at = $3 WHERE sandbox_id = $1 AND epoch = $2 AND ended_at IS NULL")
                .execute(&mut tx)
                .await?;
        }
        tx.commit().await?;
        counted.into_iter().for_each(|reason| metrics::counter!(SANDBOXES_ENDED, "reason" => reason).increment(1));
        self.note_changed(endings.iter().map(|ended| &ended.id));
        Ok(())
    }

    /// Deletes the sandboxes that ended on a node before `time`, with their placements, labels and idempotency keys,
    /// and its snapshots that were deleted and removed before it. A sandbox that has been on a `silent` node stays.
    pub(crate) async fn prune(&self, node: &NodeId, time: Timestamp, silent: &[NodeId]) -> Result<()> {
        let bound = |sql| query(sql).bind(node.as_str()).bind(time.as_microsecond()).bind(PRUNE_BATCH);
        let silent = String::from_iter(silent.iter().flat_map(|node| [" ", node.as_str(), " "]));
        let sandboxes = concat!(
            "DELETE FROM sandboxes WHERE id IN (",
            placed!(
                "s.id",
                "WHERE p.node_id = $1 AND s.ended_at < $2 AND s.id NOT IN (SELECT sandbox_id FROM checkpoints)
                 AND NOT EXISTS (SELECT 1 FROM placements WHERE sandbox_id = s.id AND $4 LIKE '% ' || node_id || ' %')
                 LIMIT $3)"
            )
        );
        while bound(sandboxes).bind(&silent).execute(&self.writer).await?.rows_affected() > 0 {}
        let snapshots = "DELETE FROM snapshots WHERE id IN (
            SELECT id FROM snapshots WHERE node_id = $1 AND deleted_at < $2 AND removed_at < $2 LIMIT $3)";
        while bound(snapshots).execute(&self.writer).await?.rows_affected() > 0 {}
        Ok(())
    }

    /// Keeps until deleted the pauses that have a retention only because the operator's settings once gave them one.
    pub(crate) async fn lift_default_retention(&self) -> Result<()> {
        let select = || {
            query("SELECT id, epoch FROM sandboxes WHERE ended_at IS NULL AND policy LIKE '%unasked_seconds%' LIMIT $1")
        };
        loop {
            let rows = select().bind(PRUNE_BATCH).fetch_all(&self.readers).await?;
            let placed = rows.iter().map(|row| Ok((row.parsed("id")?, row.number("epoch")?)));
            let placed = placed.collect::<Result<Vec<(SandboxId, Epoch)>>>()?;
            let placed = Vec::from_iter(placed.iter().map(|(id, epoch)| (id, *epoch)));
            if self.update(&placed, |row| row.policy.retention = Retention::UntilDeleted).await?.is_empty() {
                return Ok(());
            }
        }
    }
}

/// Changes a sandbox whose row is locked.
pub(super) async fn rewrite(
    catalog: &Catalog,
    tx: &mut Connection,
    id: &SandboxId,
    change: impl FnOnce(&mut Sandbox),
) -> Result<Sandbox> {
    let before = sandbox(&query(BY_ID).bind(id.as_str()).fetch_one(&mut *tx).await?)?;
    let mut sandbox = before.clone();
    change(&mut sandbox);
    catalog.note_status(tx, &before, &sandbox).await?;
    query(
        "UPDATE sandboxes SET state = $2, status = $3, policy = $4, gone_at = $5, network = $6, egress_digest = $7,
                              seated_until = $8, unsettled = $9
         WHERE id = $1",
    )
    .bind(id.as_str())
    .bind(state(sandbox.shown_pause().is_some()))
    .bind(to_json(&sandbox.status)?)
    .bind(to_json(&sandbox.policy)?)
    .bind(sandbox.gone_at().map(Timestamp::as_microsecond))
    .bind(to_json(&sandbox.network)?)
    .bind(egress_digest(&sandbox.network.outbound.egress))
    .bind(sandbox.seated_until().map(Timestamp::as_microsecond))
    .bind(i64::from(sandbox.policy.is_unsettled()))
    .execute(tx)
    .await?;
    Ok(sandbox)
}

async fn insert(tx: &mut Connection, sandbox: &Sandbox) -> Result<()> {
    let (id, tenant) = (sandbox.id.as_str(), sandbox.tenant.as_str());
    query(
        "INSERT INTO sandboxes (id, tenant_id, template_id, build_id, parent_id, epoch, vcpus, memory_mib, disk_mib,
                                default_user, default_workdir, envd_token, metadata, network, policy,
                                status, gone_at, started_at, state, egress_digest, seated_until, node_labels)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22)",
    )
    .bind(id)
    .bind(tenant)
    .bind(&sandbox.template_id)
    .bind(&sandbox.build_id)
    .bind(sandbox.parent.as_ref().map(SandboxId::as_str))
    .bind(i64::from(sandbox.epoch))
    .bind(i64::from(sandbox.resources.vcpus))
    .bind(i64::from(sandbox.resources.memory_mib))
    .bind(i64::from(sandbox.resources.disk_mib))
    .bind(&sandbox.default_user)
    .bind(sandbox.default_workdir.as_deref())
    .bind(sandbox.envd_token.as_ref().map(Secret::expose))
    .bind(to_json(&sandbox.metadata)?)
    .bind(to_json(&sandbox.network)?)
    .bind(to_json(&sandbox.policy)?)
    .bind(to_json(&sandbox.status)?)
    .bind(sandbox.gone_at().map(Timestamp::as_microsecond))
    .bind(sandbox.started_at.as_microsecond())
    .bind(state(sandbox.pause().is_some()))
    .bind(egress_digest(&sandbox.network.outbound.egress))
    .bind(sandbox.seated_until().map(Timestamp::as_microsecond))
    .bind(to_json(&sandbox.node_labels)?)
    .execute(&mut *tx)
    .await?;
    query(
        "INSERT INTO placements (tenant_id, sandbox_id, epoch, node_id, snapshot_id, started_at)
         VALUES ($1, $2, $3, $4, $5, $6)",
    )
    .bind(tenant)
    .bind(id)
    .bind(i64::from(sandbox.epoch))
    .bind(sandbox.node.as_str())
    .bind(sandbox.snapshot.as_str())
    .bind(sandbox.started_at.as_microsecond())
    .execute(&mut *tx)
    .await?;
    if !sandbox.metadata.is_empty() {
        let rows: Vec<_> =
            (0..sandbox.metadata.len()).map(|n| format!("($1, $2, ${}, ${})", 2 * n + 3, 2 * n + 4)).collect();
        let sql = format!("INSERT INTO sandbox_labels (tenant_id, sandbox_id, name, value) VALUES {}", rows.join(", "));
        let insert = query(AssertSqlSafe(sql)).bind(tenant).bind(id);
        let insert = sandbox.metadata.iter().fold(insert, |insert, (name, value)| insert.bind(name).bind(value));
        insert.execute(&mut *tx).await?;
    }
    Ok(())
}

fn state(paused: bool) -> &'static str {
    if paused { "paused" } else { "running" }
}

fn sandbox(row: &AnyRow) -> Result<Sandbox> {
    Ok(Sandbox {
        id: row.parsed("id")?,
        tenant: row.try_get("tenant_id")?,
        template_id: row.try_get("template_id")?,
        build_id: row.try_get("build_id")?,
        parent: row.nullable("parent_id", Columns::parsed)?,
        snapshot: row.parsed("snapshot_id")?,
        node: row.parsed("node_id")?,
        node_labels: row.json("node_labels")?,
        epoch: row.number("epoch")?,
        resources: row.resources()?,
        default_user: row.try_get("default_user")?,
        default_workdir: row.try_get("default_workdir")?,
        envd_token: row.try_get::<Option<String>, _>("envd_token")?.map(Secret::from),
        metadata: row.json("metadata")?,
        network: row.json("network")?,
        policy: row.json("policy")?,
        started_at: row.time("started_at")?,
        status: row.json("status")?,
        end_reason: row.nullable("end_reason", Columns::json)?,
    })
}

fn placement(row: &AnyRow) -> Result<Placement> {
    Ok(Placement {
        id: row.parsed("id")?,
        tenant: row.try_get("tenant_id")?,
        epoch: row.number("epoch")?,
        status: row.json("status")?,
        egress_digest: row.try_get("egress_digest")?,
        gone_at: row.nullable("gone_at", Columns::time)?,
    })
}
