//! Snapshots of sandboxes. Each is a build of a template, which has the snapshot's name.
//!
//! A snapshot's row is written before its runner is asked, marked as deleted until it is published. So whatever a
//! failure leaves on the runner is known to the catalog, and is removed.

use hotbed_protocol::{SnapshotId, node::Durability};
use sqlx::{Result, query};

use super::{Catalog, now, templates::add_template, to_json};
use crate::sandbox::Sandbox;

/// Where a snapshot goes.
pub(crate) struct Publication<'a> {
    pub(crate) source: &'a Sandbox,
    pub(crate) snapshot: &'a SnapshotId,
    pub(crate) durability: Durability,
    pub(crate) name: Option<&'a str>,
    pub(crate) tag: &'a str,
}

impl Catalog {
    pub(crate) async fn reserve_snapshot(&self, id: &SnapshotId, source: &Sandbox) -> Result<()> {
        query(
            "INSERT INTO snapshots (id, tenant_id, sandbox_id, node_id, vmm, durability, created_at, deleted_at)
             SELECT $1, $2, $3, id, vmm, $5, $6, $6 FROM nodes WHERE id = $4",
        )
        .bind(id.as_str())
        .bind(&source.tenant)
        .bind(source.id.as_str())
        .bind(source.node.as_str())
        .bind(to_json(&Durability::Resident)?)
        .bind(now().as_microsecond())
        .execute(&self.writer)
        .await
        .map(drop)
    }

    /// Makes a reserved snapshot a build of a template, or of a new one, and moves the tag to it. Gives the template's
    /// id.
    pub(crate) async fn publish_snapshot(&self, template_id: Option<&str>, new: &Publication<'_>) -> Result<String> {
        let Publication { source, snapshot, durability, name, tag } = *new;
        let (build_id, now) = (uuid::Uuid::new_v4().to_string(), now().as_microsecond());
        let mut tx = self.writer.begin().await?;
        let template_id = match template_id {
            Some(id) => id.to_owned(),
            None => add_template(&mut tx, &source.tenant, name, false).await?,
        };
        query("UPDATE snapshots SET deleted_at = NULL, durability = $2 WHERE id = $1")
            .bind(snapshot.as_str())
            .bind(to_json(&durability)?)
            .execute(&mut *tx)
            .await?;
        query(
            "INSERT INTO builds (id, tenant_id, template_id, status, snapshot_id, vcpus, memory_mib, disk_mib,
                                 default_user, default_workdir, created_at, finished_at)
             VALUES ($1, $2, $3, 'ready', $4, $5, $6, $7, $8, $9, $10, $10)",
        )
        .bind(&build_id)
        .bind(&source.tenant)
        .bind(&template_id)
        .bind(snapshot.as_str())
        .bind(i64::from(source.resources.vcpus))
        .bind(i64::from(source.resources.memory_mib))
        .bind(i64::from(source.resources.disk_mib))
        .bind(&source.default_user)
        .bind(source.default_workdir.as_deref())
        .bind(now)
        .execute(&mut *tx)
        .await?;
        super::templates::move_tag(&mut tx, &template_id, tag, snapshot).await?;
        tx.commit().await?;
        Ok(template_id)
    }

    pub(crate) async fn set_durability(&self, id: &SnapshotId, durability: Durability) -> Result<()> {
        let update = query("UPDATE snapshots SET durability = $2 WHERE id = $1");
        update.bind(id.as_str()).bind(to_json(&durability)?).execute(&self.writer).await.map(drop)
    }

    /// Deletes the builds of these snapshots with their tags, and the template if that leaves it no build.
    pub(crate) async fn delete_snapshots(&self, template_id: &str, ids: &[&SnapshotId]) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for id in ids {
            let delete = query("DELETE FROM builds WHERE template_id = $1 AND snapshot_id = $2");
            delete.bind(template_id).bind(id.as_str()).execute(&mut *tx).await?;
            let mark = query("UPDATE snapshots SET deleted_at = $2 WHERE id = $1");
            mark.bind(id.as_str()).bind(now().as_microsecond()).execute(&mut *tx).await?;
        }
        query("DELETE FROM templates WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM builds WHERE template_id = $1)")
            .bind(template_id)
            .execute(&mut *tx)
            .await?;
        tx.commit().await
    }

    /// False for a snapshot that the catalog has never heard of.
    pub(crate) async fn is_deleted(&self, id: &SnapshotId) -> Result<bool> {
        let select = query("SELECT id FROM snapshots WHERE id = $1 AND deleted_at IS NOT NULL");
        Ok(select.bind(id.as_str()).fetch_optional(&self.readers).await?.is_some())
    }
}
