//! Sandboxes, their placements, and the idempotency keys that made them.

use std::collections::BTreeMap;

use hotbed_protocol::{
    NodeId, SandboxId, Secret, SnapshotId,
    node::{EndReason, Ended, Epoch, Resources},
};
use jiff::Timestamp;
use sqlx::{AssertSqlSafe, Error, Result, Row, any::AnyRow, query};

use super::{Catalog, Columns};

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

/// The most rows that one statement prunes, so that a create never waits long for the writer.
const PRUNE_BATCH: i64 = 200;

/// A sandbox and its newest placement.
#[derive(Debug, Clone)]
pub(crate) struct Sandbox {
    pub(crate) id: SandboxId,
    pub(crate) tenant: String,
    pub(crate) template_id: String,
    pub(crate) build_id: String,
    pub(crate) snapshot: SnapshotId,
    pub(crate) node: NodeId,
    pub(crate) epoch: Epoch,
    pub(crate) resources: Resources,
    pub(crate) envd_token: Option<Secret>,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) allow_internet_access: Option<bool>,
    pub(crate) started_at: Timestamp,
    pub(crate) deadline: Timestamp,
    pub(crate) end_reason: Option<EndReason>,
}

impl Sandbox {
    /// Why it is gone, if it is. It is from its deadline on, even before its runner has said so.
    pub(crate) fn gone(&self, now: Timestamp) -> Option<EndReason> {
        self.end_reason.clone().or_else(|| (self.deadline <= now).then_some(EndReason::Expired))
    }

    pub(crate) fn ended(&self, reason: EndReason) -> Ended {
        Ended { id: self.id.clone(), epoch: self.epoch, reason }
    }

    fn from_row(row: &AnyRow) -> Result<Self> {
        Ok(Self {
            id: row.parsed("id")?,
            tenant: row.try_get("tenant_id")?,
            template_id: row.try_get("template_id")?,
            build_id: row.try_get("build_id")?,
            snapshot: row.parsed("snapshot_id")?,
            node: row.parsed("node_id")?,
            epoch: row.number("epoch")?,
            resources: row.resources()?,
            envd_token: row.try_get::<Option<String>, _>("envd_token")?.map(Secret::from),
            metadata: row.json("metadata")?,
            allow_internet_access: row.nullable("allow_internet_access", Columns::flag)?,
            started_at: row.time("started_at")?,
            deadline: row.time("deadline")?,
            end_reason: row.nullable("end_reason", Columns::json)?,
        })
    }
}

/// A placement that has not ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Placement {
    pub(crate) id: SandboxId,
    pub(crate) epoch: Epoch,
    pub(crate) deadline: Timestamp,
}

impl Placement {
    fn from_row(row: &AnyRow) -> Result<Self> {
        Ok(Self { id: row.parsed("id")?, epoch: row.number("epoch")?, deadline: row.time("deadline")? })
    }
}

#[derive(Debug, Clone)]
pub(crate) struct IdempotencyKey {
    pub(crate) name: String,
    pub(crate) request_hash: String,
}

/// A place in a list that is ordered by time, and then by id.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position(pub(crate) Timestamp, pub(crate) String);

/// Which sandboxes to list.
#[derive(Debug, Clone, Default)]
pub(crate) struct Filter {
    pub(crate) metadata: Vec<(String, String)>,
    pub(crate) template_id: Option<String>,
    pub(crate) build_id: Option<String>,
    /// Inclusive.
    pub(crate) started_after: Option<Timestamp>,
    pub(crate) oldest_first: bool,
    /// The last entry of the page before.
    pub(crate) after: Option<Position>,
}

impl Catalog {
    /// Stores a new sandbox, its first placement and the key that asked for it, in one commit.
    pub(crate) async fn add_sandbox(&self, sandbox: &Sandbox, key: Option<&IdempotencyKey>) -> Result<()> {
        let (id, tenant) = (sandbox.id.as_str(), sandbox.tenant.as_str());
        let started_at = sandbox.started_at.as_microsecond();
        let mut tx = self.writer.begin().await?;
        query(
            "INSERT INTO sandboxes (id, tenant_id, template_id, build_id, epoch, vcpus, memory_mib, disk_mib,
                                    envd_token, metadata, allow_internet_access, timeout_s, started_at, deadline,
                                    state, on_timeout, auto_resume)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, 'running', 'kill', 0)",
        )
        .bind(id)
        .bind(tenant)
        .bind(&sandbox.template_id)
        .bind(&sandbox.build_id)
        .bind(i64::from(sandbox.epoch))
        .bind(i64::from(sandbox.resources.vcpus))
        .bind(i64::from(sandbox.resources.memory_mib))
        .bind(i64::from(sandbox.resources.disk_mib))
        .bind(sandbox.envd_token.as_ref().map(Secret::expose))
        .bind(to_json(&sandbox.metadata)?)
        .bind(sandbox.allow_internet_access.map(i64::from))
        .bind(sandbox.deadline.duration_since(sandbox.started_at).as_secs())
        .bind(started_at)
        .bind(sandbox.deadline.as_microsecond())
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
        .bind(started_at)
        .execute(&mut *tx)
        .await?;
        if !sandbox.metadata.is_empty() {
            let rows: Vec<_> =
                (0..sandbox.metadata.len()).map(|n| format!("($1, $2, ${}, ${})", 2 * n + 3, 2 * n + 4)).collect();
            let sql =
                format!("INSERT INTO sandbox_labels (tenant_id, sandbox_id, name, value) VALUES {}", rows.join(", "));
            let insert = query(AssertSqlSafe(sql)).bind(tenant).bind(id);
            let insert = sandbox.metadata.iter().fold(insert, |insert, (name, value)| insert.bind(name).bind(value));
            insert.execute(&mut *tx).await?;
        }
        if let Some(key) = key {
            query(
                "INSERT INTO idempotency_keys (tenant_id, name, request_hash, sandbox_id, created_at)
                 VALUES ($1, $2, $3, $4, $5)",
            )
            .bind(tenant)
            .bind(&key.name)
            .bind(&key.request_hash)
            .bind(id)
            .bind(started_at)
            .execute(&mut *tx)
            .await?;
        }
        tx.commit().await
    }

    /// Undoes [`Catalog::add_sandbox`] for a sandbox that no client was told of.
    pub(crate) async fn forget_sandbox(&self, id: &SandboxId) -> Result<()> {
        query("DELETE FROM sandboxes WHERE id = $1").bind(id.as_str()).execute(&self.writer).await.map(drop)
    }

    /// A sandbox of any tenant, ended or not.
    pub(crate) async fn sandbox(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        let select = query(placed!("s.*, p.node_id, p.snapshot_id", "WHERE s.id = $1")).bind(id.as_str());
        select.fetch_optional(&self.readers).await?.as_ref().map(Sandbox::from_row).transpose()
    }

    /// The hash of the request that first used an idempotency key, and the sandbox that it made.
    pub(crate) async fn keyed_sandbox(&self, tenant: &str, key: &str) -> Result<Option<(String, Sandbox)>> {
        let select = query(placed!(
            "s.*, p.node_id, p.snapshot_id, k.request_hash",
            "JOIN idempotency_keys k ON k.sandbox_id = s.id WHERE k.tenant_id = $1 AND k.name = $2"
        ));
        let row = select.bind(tenant).bind(key).fetch_optional(&self.readers).await?;
        row.map(|row| Ok((row.try_get("request_hash")?, Sandbox::from_row(&row)?))).transpose()
    }

    /// A tenant's sandboxes that are not gone.
    pub(crate) async fn list(&self, tenant: &str, filter: &Filter, limit: u32, now: Timestamp) -> Result<Vec<Sandbox>> {
        let (order, beyond, start) = if filter.oldest_first { ("ASC", ">", i64::MIN) } else { ("DESC", "<", i64::MAX) };
        let mut sql = placed!(
            "s.*, p.node_id, p.snapshot_id",
            "WHERE s.tenant_id = $1 AND s.ended_at IS NULL AND s.deadline > $2 AND s.started_at >= $3
             AND s.template_id = COALESCE($4, s.template_id) AND s.build_id = COALESCE($5, s.build_id)"
        )
        .to_owned();
        for n in 0..filter.metadata.len() {
            let pair = format!("name = ${} AND value = ${}", 2 * n + 9, 2 * n + 10);
            sql += &format!(" AND EXISTS (SELECT 1 FROM sandbox_labels WHERE sandbox_id = s.id AND {pair})");
        }
        sql += &format!(
            " AND (s.started_at, s.id) {beyond} ($6, $7) ORDER BY s.started_at {order}, s.id {order} LIMIT $8"
        );
        let select = query(AssertSqlSafe(sql))
            .bind(tenant)
            .bind(now.as_microsecond())
            .bind(filter.started_after.map_or(i64::MIN, Timestamp::as_microsecond))
            .bind(filter.template_id.as_deref())
            .bind(filter.build_id.as_deref())
            .bind(filter.after.as_ref().map_or(start, |after| after.0.as_microsecond()))
            .bind(filter.after.as_ref().map_or("", |after| &after.1))
            .bind(i64::from(limit));
        let select = filter.metadata.iter().fold(select, |select, (name, value)| select.bind(name).bind(value));
        select.fetch_all(&self.readers).await?.iter().map(Sandbox::from_row).collect()
    }

    /// The envd tokens of every tenant's newest running sandboxes.
    pub(crate) async fn tokens(&self, limit: u32, now: Timestamp) -> Result<Vec<(SandboxId, Secret)>> {
        let select = query(placed!(
            "s.id, s.envd_token",
            "WHERE p.ended_at IS NULL AND s.deadline > $1 AND s.envd_token IS NOT NULL
             ORDER BY s.started_at DESC LIMIT $2"
        ));
        let rows = select.bind(now.as_microsecond()).bind(i64::from(limit)).fetch_all(&self.readers).await?;
        rows.iter().map(|row| Ok((row.parsed("id")?, row.try_get::<String, _>("envd_token")?.into()))).collect()
    }

    pub(crate) async fn placements_on(&self, node: &NodeId) -> Result<Vec<Placement>> {
        let select = query(placed!("s.id, s.epoch, s.deadline", "WHERE p.node_id = $1 AND p.ended_at IS NULL"));
        select.bind(node.as_str()).fetch_all(&self.readers).await?.iter().map(Placement::from_row).collect()
    }

    /// The placements on any node whose deadline came before `time`.
    pub(crate) async fn overdue(&self, time: Timestamp) -> Result<Vec<Placement>> {
        let select = query(placed!("s.id, s.epoch, s.deadline", "WHERE p.ended_at IS NULL AND s.deadline < $1"));
        select.bind(time.as_microsecond()).fetch_all(&self.readers).await?.iter().map(Placement::from_row).collect()
    }

    /// False, with nothing changed, if the sandbox has ended or is at another epoch.
    pub(crate) async fn set_deadline(&self, id: &SandboxId, epoch: Epoch, deadline: Timestamp) -> Result<bool> {
        let update = query("UPDATE sandboxes SET deadline = $3 WHERE id = $1 AND epoch = $2 AND ended_at IS NULL");
        let update = update.bind(id.as_str()).bind(i64::from(epoch)).bind(deadline.as_microsecond());
        Ok(update.execute(&self.writer).await?.rows_affected() == 1)
    }

    /// Ends sandboxes, in one commit. One that has ended already, or is at another epoch, stays as it is.
    pub(crate) async fn end(&self, endings: &[Ended], now: Timestamp) -> Result<()> {
        if endings.is_empty() {
            return Ok(());
        }
        let mut tx = self.writer.begin().await?;
        for Ended { id, epoch, reason } in endings {
            let bound = |sql| query(sql).bind(id.as_str()).bind(i64::from(*epoch)).bind(now.as_microsecond());
            bound(
                "UPDATE sandboxes SET state = 'ended', ended_at = $3, end_reason = $4
                 WHERE id = $1 AND epoch = $2 AND ended_at IS NULL",
            )
            .bind(to_json(reason)?)
            .execute(&mut *tx)
            .await?;
            bound("UPDATE placements SET ended_at = $3 WHERE sandbox_id = $1 AND epoch = $2 AND ended_at IS NULL")
                .execute(&mut *tx)
                .await?;
        }
        tx.commit().await
    }

    /// Deletes the sandboxes that ended before `time`, with their placements, labels and idempotency keys.
    pub(crate) async fn prune(&self, time: Timestamp) -> Result<()> {
        loop {
            let delete =
                query("DELETE FROM sandboxes WHERE id IN (SELECT id FROM sandboxes WHERE ended_at < $1 LIMIT $2)");
            if delete.bind(time.as_microsecond()).bind(PRUNE_BATCH).execute(&self.writer).await?.rows_affected() == 0 {
                return Ok(());
            }
        }
    }
}

fn to_json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::Encode(error.into()))
}
