//! Which sandboxes have checkpoints taken, and the last of each.

use hotbed_protocol::{NodeId, SandboxId, SnapshotId, api, node::Durability};
use jiff::Timestamp;
use sqlx::{Result, Row, query};

use super::{Catalog, Columns, now, pool::Connection, snapshots::confirm_snapshot, to_json};
use crate::sandbox::Sandbox;

#[derive(Default)]
pub(crate) struct Checkpoint {
    pub(crate) shown: api::Checkpoints,
    /// The last one's snapshot, the node that made it, and the platform that it needs.
    pub(crate) last: Option<(SnapshotId, NodeId, Option<String>)>,
}

impl Catalog {
    pub(crate) async fn checkpoint(&self, id: &SandboxId) -> Result<Checkpoint> {
        let select = query(
            "SELECT c.interval_s, c.taken_at, c.failure, c.snapshot_id, s.node_id, s.platform
             FROM checkpoints c LEFT JOIN snapshots s ON s.id = c.snapshot_id WHERE c.sandbox_id = $1",
        );
        let Some(row) = select.bind(id.as_str()).fetch_optional(&self.readers).await? else {
            return Ok(Checkpoint::default());
        };
        let shown = api::Checkpoints {
            interval_seconds: Some(row.number("interval_s")?),
            taken_at: row.nullable("taken_at", Columns::time)?,
            error: row.nullable("failure", Columns::json)?,
        };
        let last =
            |row: &sqlx::any::AnyRow, id: &str| Ok((row.parsed(id)?, row.parsed("node_id")?, row.try_get("platform")?));
        Ok(Checkpoint { shown, last: row.nullable("snapshot_id", last)? })
    }

    /// The next one is due at once.
    pub(crate) async fn set_checkpoints(&self, sandbox: &Sandbox, interval_s: u32) -> Result<()> {
        let insert = query(
            "INSERT INTO checkpoints (sandbox_id, tenant_id, interval_s, due_at) VALUES ($1, $2, $3, $4)
             ON CONFLICT (sandbox_id) DO UPDATE SET interval_s = $3, due_at = $4",
        );
        let insert = insert.bind(sandbox.id.as_str()).bind(&sandbox.tenant).bind(i64::from(interval_s));
        insert.bind(now().as_microsecond()).execute(&self.writer).await.map(drop)
    }

    /// Takes no more, and deletes the last.
    pub(crate) async fn drop_checkpoints(&self, id: &SandboxId) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        delete_last(&mut tx, id).await?;
        query("DELETE FROM checkpoints WHERE sandbox_id = $1").bind(id.as_str()).execute(&mut tx).await?;
        tx.commit().await
    }

    /// Up to `most` running sandboxes whose checkpoint is due, from the one that has waited longest.
    pub(crate) async fn due_checkpoints(&self, now: Timestamp, most: usize) -> Result<Vec<SandboxId>> {
        let select = query(
            "SELECT c.sandbox_id FROM checkpoints c JOIN sandboxes s ON s.id = c.sandbox_id
             WHERE c.due_at <= $1 AND s.state = 'running' ORDER BY c.due_at LIMIT $2",
        );
        let rows = select.bind(now.as_microsecond()).bind(most as i64).fetch_all(&self.readers).await?;
        rows.iter().map(|row| row.parsed("sandbox_id")).collect()
    }

    /// The sandboxes with checkpoints that have ended, but for those that were lost after `time`.
    pub(crate) async fn spent_checkpoints(&self, time: Timestamp) -> Result<Vec<SandboxId>> {
        let select = query(
            r#"SELECT c.sandbox_id FROM checkpoints c JOIN sandboxes s ON s.id = c.sandbox_id
               WHERE s.ended_at IS NOT NULL AND (s.end_reason NOT LIKE '{"lost"%' OR s.ended_at < $1)"#,
        );
        let rows = select.bind(time.as_microsecond()).fetch_all(&self.readers).await?;
        rows.iter().map(|row| row.parsed("sandbox_id")).collect()
    }

    /// Stores how an attempt that `began` went. A reserved snapshot replaces the last.
    pub(crate) async fn note_checkpoint(
        &self,
        sandbox: &Sandbox,
        began: Timestamp,
        outcome: Result<&SnapshotId, &str>,
    ) -> Result<()> {
        let (mut tx, id) = (self.writer.begin().await?, sandbox.id.as_str());
        let update =
            query("UPDATE checkpoints SET due_at = $2 + interval_s * 1000000, failure = $3 WHERE sandbox_id = $1");
        let update =
            update.bind(id).bind(now().as_microsecond()).bind(outcome.err().as_ref().map(to_json).transpose()?);
        if update.execute(&mut tx).await?.rows_affected() > 0
            && let Ok(snapshot) = outcome
            && confirm_snapshot(&mut tx, snapshot, &sandbox.tenant, Durability::Committed).await?
        {
            delete_last(&mut tx, &sandbox.id).await?;
            let update = query("UPDATE checkpoints SET snapshot_id = $2, taken_at = $3 WHERE sandbox_id = $1");
            update.bind(id).bind(snapshot.as_str()).bind(began.as_microsecond()).execute(&mut tx).await?;
        }
        tx.commit().await
    }
}

async fn delete_last(tx: &mut Connection, id: &SandboxId) -> Result<()> {
    let update = query(
        "UPDATE snapshots SET deleted_at = $2 WHERE id IN (SELECT snapshot_id FROM checkpoints WHERE sandbox_id = $1)",
    );
    update.bind(id.as_str()).bind(now().as_microsecond()).execute(tx).await.map(drop)
}
