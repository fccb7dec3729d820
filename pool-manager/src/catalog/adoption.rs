//! Storing a sandbox that a node has, and that is newer than the catalog.

use hotbed_protocol::{NodeId, SandboxId, api::EventType, node::Epoch};
use sqlx::{Result, query};

use super::{Catalog, now, sandboxes};
use crate::sandbox::Sandbox;

impl Catalog {
    /// Whether the sandbox has had that placement, or a move has reserved it.
    pub(crate) async fn knows_placement(&self, id: &SandboxId, epoch: Epoch, node: &NodeId) -> Result<bool> {
        let select = query("SELECT epoch FROM placements WHERE sandbox_id = $1 AND epoch = $2 AND node_id = $3");
        let select = select.bind(id.as_str()).bind(i64::from(epoch)).bind(node.as_str());
        Ok(select.fetch_optional(&self.readers).await?.is_some())
    }

    /// Gives a row the placement and the state of `found`, also if it has ended. Nothing happens if it
    /// has moved or ended since it was read as `from`.
    pub(crate) async fn adopt_placement(&self, from: &Sandbox, found: &Sandbox) -> Result<()> {
        let bound = |sql| query(sql).bind(found.id.as_str()).bind(i64::from(found.epoch));
        let mut tx = self.placers.begin().await?;
        let update = bound(
            "UPDATE sandboxes SET epoch = $2, ended_at = NULL, end_reason = NULL
             WHERE id = $1 AND epoch = $3 AND (end_reason IS NULL) = ($4 = 0)",
        );
        let update = update.bind(i64::from(from.epoch)).bind(i64::from(from.end_reason.is_some()));
        if update.execute(&mut tx).await?.rows_affected() == 0 {
            return Ok(());
        }
        let end =
            bound("UPDATE placements SET ended_at = $3 WHERE sandbox_id = $1 AND epoch <> $2 AND ended_at IS NULL");
        end.bind(now().as_microsecond()).execute(&mut tx).await?;
        let upsert = bound(
            "INSERT INTO placements (sandbox_id, epoch, tenant_id, node_id, snapshot_id, started_at)
             VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (sandbox_id, epoch) DO UPDATE SET node_id = $4, ended_at = NULL",
        );
        let upsert = upsert.bind(&found.tenant).bind(found.node.as_str()).bind(found.snapshot.as_str());
        upsert.bind(now().as_microsecond()).execute(&mut tx).await?;
        let adopted = sandboxes::rewrite(self, &mut tx, &found.id, |row| *row = found.clone()).await?;
        self.note(&mut tx, &adopted.tenant, EventType::Moved, (&adopted).into()).await?;
        tx.commit().await?;
        self.note_changed([&found.id]);
        Ok(())
    }
}
