//! Tenants, and what each has.

use hotbed_protocol::{SandboxId, api::Quotas, node::EndReason};
use jiff::Timestamp;
use sqlx::{Result, Row, any::AnyRow, query};

use super::{Catalog, Columns, now, to_json};

/// Inherits the rows of a deleted tenant that runners have yet to hear of. No real tenant can have this name.
pub(super) const NOBODY: &str = "(deleted)";

pub(crate) struct Tenant {
    pub(crate) name: String,
    pub(crate) quotas: Quotas,
    pub(crate) created_at: Timestamp,
}

impl Catalog {
    pub(crate) async fn tenants(&self) -> Result<Vec<Tenant>> {
        let tenant = |row: &AnyRow| {
            Ok(Tenant { name: row.try_get("id")?, quotas: row.json("quotas")?, created_at: row.time("created_at")? })
        };
        query("SELECT * FROM tenants WHERE id <> $1")
            .bind(NOBODY)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(tenant)
            .collect()
    }

    /// Gives nothing if the name is taken.
    pub(crate) async fn add_tenant(&self, name: &str, quotas: Quotas) -> Result<Option<Tenant>> {
        let created_at = now();
        let insert = query("INSERT INTO tenants (id, quotas, created_at) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING");
        let done =
            insert.bind(name).bind(to_json(&quotas)?).bind(created_at.as_microsecond()).execute(&self.writer).await?;
        Ok((done.rows_affected() > 0).then(|| Tenant { name: name.into(), quotas, created_at }))
    }

    pub(crate) async fn set_quotas(&self, name: &str, quotas: Quotas) -> Result<()> {
        let update = query("UPDATE tenants SET quotas = $2 WHERE id = $1");
        update.bind(name).bind(to_json(&quotas)?).execute(&self.writer).await.map(drop)
    }

    /// Ends a tenant's sandboxes and deletes all that it has, in one commit. A later tenant of that name inherits nothing.
    pub(crate) async fn delete_tenant(&self, name: &str) -> Result<()> {
        let (now, killed) = (now().as_microsecond(), to_json(&EndReason::Killed)?);
        let mut tx = self.writer.begin().await?;
        query(
            "UPDATE sandboxes SET tenant_id = $2, state = 'ended', ended_at = COALESCE(ended_at, $3),
                                  end_reason = COALESCE(end_reason, $4)
             WHERE tenant_id = $1",
        )
        .bind(name)
        .bind(NOBODY)
        .bind(now)
        .bind(killed)
        .execute(&mut tx)
        .await?;
        for sql in [
            "UPDATE placements SET tenant_id = $2, ended_at = COALESCE(ended_at, $3) WHERE tenant_id = $1",
            "UPDATE snapshots SET tenant_id = $2, deleted_at = COALESCE(deleted_at, $3) WHERE tenant_id = $1",
        ] {
            query(sql).bind(name).bind(NOBODY).bind(now).execute(&mut tx).await?;
        }
        for sql in [
            "DELETE FROM sandbox_labels WHERE tenant_id = $1",
            "DELETE FROM idempotency_keys WHERE tenant_id = $1",
            "DELETE FROM checkpoints WHERE tenant_id = $1",
            "DELETE FROM spawns WHERE tenant_id = $1",
            "DELETE FROM templates WHERE tenant_id = $1",
            "DELETE FROM api_keys WHERE tenant_id = $1",
            "DELETE FROM access_keys WHERE tenant_id = $1",
            "DELETE FROM tenants WHERE id = $1",
        ] {
            query(sql).bind(name).execute(&mut tx).await?;
        }
        tx.commit().await
    }

    /// The sandboxes that count against a tenant's quota.
    pub(crate) async fn seated(&self, tenant: &str, now: Timestamp) -> Result<Vec<SandboxId>> {
        let select = query("SELECT id FROM sandboxes WHERE tenant_id = $1 AND ended_at IS NULL AND seated_until > $2");
        let rows = select.bind(tenant).bind(now.as_microsecond()).fetch_all(&self.readers).await?;
        rows.iter().map(|row| row.parsed("id")).collect()
    }

    /// How many those are, and how many other sandboxes the tenant has.
    pub(crate) async fn count_sandboxes(&self, tenant: &str, now: Timestamp) -> Result<(u32, u32)> {
        let select = query(
            "SELECT COUNT(CASE WHEN seated_until > $2 THEN 1 END) AS seated, COUNT(*) AS living FROM sandboxes
             WHERE tenant_id = $1 AND ended_at IS NULL AND (gone_at IS NULL OR gone_at > $2)",
        );
        let row = select.bind(tenant).bind(now.as_microsecond()).fetch_one(&self.readers).await?;
        let (seated, living): (u32, u32) = (row.number("seated")?, row.number("living")?);
        Ok((seated, living - seated))
    }
}
