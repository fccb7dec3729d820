//! A sandbox's way from one placement to the next.

use hotbed_protocol::{
    NodeId, SandboxId,
    api::EventType,
    node::{Epoch, Status},
};
use sqlx::{Result, query};

use super::{Catalog, Columns, now, sandboxes};
use crate::sandbox::Sandbox;

impl Catalog {
    /// Gives an epoch that the sandbox has never had. Its placement reads as ended until the sandbox moves to it.
    pub(crate) async fn reserve_placement(&self, sandbox: &Sandbox, node: &NodeId) -> Result<Epoch> {
        let insert = query(
            "INSERT INTO placements (tenant_id, sandbox_id, epoch, node_id, snapshot_id, started_at, ended_at)
             SELECT $1, $2, MAX(epoch) + 1, $3, $4, $5, $5 FROM placements WHERE sandbox_id = $2 RETURNING epoch",
        );
        let insert = insert.bind(&sandbox.tenant).bind(sandbox.id.as_str()).bind(node.as_str());
        let insert = insert.bind(sandbox.snapshot.as_str()).bind(now().as_microsecond());
        insert.fetch_one(&self.placers).await?.number("epoch")
    }

    /// Makes a reserved placement the sandbox's. Gives nothing if it has ended or moved meanwhile.
    pub(crate) async fn move_sandbox(&self, from: &Sandbox, to: Epoch, status: &Status) -> Result<Option<Sandbox>> {
        let bound = |sql| query(sql).bind(from.id.as_str()).bind(i64::from(from.epoch)).bind(i64::from(to));
        let mut tx = self.placers.begin().await?;
        let update = bound("UPDATE sandboxes SET epoch = $3 WHERE id = $1 AND epoch = $2 AND ended_at IS NULL");
        if update.execute(&mut tx).await?.rows_affected() == 0 {
            return Ok(None);
        }
        let update = bound(
            "UPDATE placements SET ended_at = CASE WHEN epoch = $2 THEN $4 END WHERE sandbox_id = $1 AND epoch IN ($2, $3)",
        );
        update.bind(now().as_microsecond()).execute(&mut tx).await?;
        let arrive = |row: &mut Sandbox| (row.status, row.policy.stirred) = (status.clone(), false);
        let moved = sandboxes::rewrite(self, &mut tx, &from.id, arrive).await?;
        self.note(&mut tx, &moved.tenant, EventType::Moved, (&moved).into()).await?;
        tx.commit().await?;
        self.note_changed([&from.id]);
        Ok(Some(moved))
    }

    /// The sandboxes that have a resume or a move whose end is not stored.
    pub(crate) async fn unsettled(&self) -> Result<Vec<SandboxId>> {
        let select = query("SELECT id FROM sandboxes WHERE unsettled = 1 AND ended_at IS NULL");
        select.fetch_all(&self.readers).await?.iter().map(|row| row.parsed("id")).collect()
    }
}
