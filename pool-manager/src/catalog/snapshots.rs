//! Snapshots. Each is a build of a template, which has the snapshot's name.
//!
//! A snapshot's row is written before its runner is asked, marked as deleted until it is published. So whatever a
//! failure leaves on the runner or in the repository is known to the catalog, and is removed.

use hotbed_protocol::{
    NodeId, SandboxId, SnapshotId,
    api::{EventData, EventType},
    node::{Durability, Resources},
};
use sqlx::{Result, query};

use super::{
    Catalog, Columns, Kind, Traits, now,
    pool::Connection,
    templates::{NewTemplate, add_template, move_tag, set_node_labels},
    to_json,
};
use crate::sandbox::Sandbox;

/// Where a snapshot of a sandbox goes.
pub(crate) struct Publication<'a> {
    pub(crate) source: &'a Sandbox,
    pub(crate) snapshot: &'a SnapshotId,
    pub(crate) durability: Durability,
    pub(crate) memory: bool,
    pub(crate) name: Option<&'a str>,
    pub(crate) tag: &'a str,
}

/// A build that is ready from the start.
pub(super) struct NewBuild<'a> {
    pub(super) snapshot: &'a SnapshotId,
    pub(super) resources: Resources,
    pub(super) default_user: &'a str,
    pub(super) default_workdir: Option<&'a str>,
    pub(super) traits: Traits,
}

impl Catalog {
    pub(crate) async fn reserve_snapshot(
        &self,
        id: &SnapshotId,
        tenant: &str,
        node: &NodeId,
        source: Option<&SandboxId>,
    ) -> Result<()> {
        query(
            "INSERT INTO snapshots (id, tenant_id, sandbox_id, node_id, vmm, durability, created_at, deleted_at, platform)
             SELECT $1, $2, $3, id, vmm, $5, $6, $6, platform FROM nodes WHERE id = $4",
        )
        .bind(id.as_str())
        .bind(tenant)
        .bind(source.map(SandboxId::as_str))
        .bind(node.as_str())
        .bind(to_json(&Durability::Resident)?)
        .bind(now().as_microsecond())
        .execute(&self.writer)
        .await
        .map(drop)
    }

    /// Makes a reserved snapshot a build of a template, or of a new one, and moves the tag to it. Gives the template's
    /// id.
    pub(crate) async fn publish_snapshot(&self, template_id: Option<&str>, new: &Publication<'_>) -> Result<String> {
        let Publication { source, snapshot, durability, memory, name, tag } = *new;
        let mut tx = self.writer.begin().await?;
        let template_id = match template_id {
            Some(id) => id.to_owned(),
            None => {
                let id = add_template(&mut tx, &NewTemplate::named(&source.tenant, name, Kind::Snapshot)).await?;
                set_node_labels(&mut tx, &id, &source.node_labels).await.map(|()| id)?
            }
        };
        confirm_snapshot(&mut tx, snapshot, &source.tenant, durability).await?;
        let build = NewBuild {
            snapshot,
            resources: source.resources,
            default_user: &source.default_user,
            default_workdir: source.default_workdir.as_deref(),
            traits: Traits { disk_only: !memory, ..Traits::default() },
        };
        add_build(&mut tx, &template_id, &build).await?;
        move_tag(&mut tx, &template_id, tag, snapshot, now()).await?;
        let data = EventData { snapshot_id: Some(format!("{template_id}:{tag}")), ..source.into() };
        self.note(&mut tx, &source.tenant, EventType::Snapshotted, data).await?;
        tx.commit().await?;
        Ok(template_id)
    }

    pub(crate) async fn follow_snapshot(&self, id: &SnapshotId, level: Durability, stored_bytes: u64) -> Result<()> {
        query("UPDATE snapshots SET durability = $2, stored_bytes = $3 WHERE id = $1")
            .bind(id.as_str())
            .bind(to_json(&level)?)
            .bind(i64::try_from(stored_bytes).unwrap_or(i64::MAX))
            .execute(&self.writer)
            .await
            .map(drop)
    }

    /// False for a snapshot that the catalog has never heard of.
    /// A yes destroys data, so it is fenced like a write: another pool manager may be making that snapshot.
    pub(crate) async fn is_deleted(&self, id: &SnapshotId) -> Result<bool> {
        let select = query("SELECT id FROM snapshots WHERE id = $1 AND deleted_at IS NOT NULL");
        Ok(select.bind(id.as_str()).fetch_optional(&self.placers).await?.is_some())
    }

    /// A page of the snapshots that are deleted or reserved, and that no runner has removed, each with its maker.
    pub(crate) async fn doomed(&self, after: Option<&SnapshotId>, limit: u16) -> Result<Vec<(SnapshotId, NodeId)>> {
        let select = query(
            "SELECT id, node_id FROM snapshots WHERE deleted_at IS NOT NULL AND removed_at IS NULL AND id > $1
             ORDER BY id LIMIT $2",
        );
        let select = select.bind(after.map_or("", SnapshotId::as_str)).bind(i64::from(limit));
        select
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(|row| Ok((row.parsed("id")?, row.parsed("node_id")?)))
            .collect()
    }

    pub(crate) async fn set_removed(&self, id: &SnapshotId) -> Result<()> {
        let update = query("UPDATE snapshots SET removed_at = $2 WHERE id = $1 AND deleted_at IS NOT NULL");
        update.bind(id.as_str()).bind(now().as_microsecond()).execute(&self.writer).await.map(drop)
    }
}

/// Ends a reservation. False if the snapshot is not the tenant's, as after the tenant's deletion.
pub(super) async fn confirm_snapshot(
    tx: &mut Connection,
    id: &SnapshotId,
    tenant: &str,
    durability: Durability,
) -> Result<bool> {
    let update = query("UPDATE snapshots SET deleted_at = NULL, durability = $3 WHERE id = $1 AND tenant_id = $2");
    Ok(update.bind(id.as_str()).bind(tenant).bind(to_json(&durability)?).execute(tx).await?.rows_affected() > 0)
}

/// Does nothing if the template has a build of that snapshot.
pub(super) async fn add_build(tx: &mut Connection, template_id: &str, new: &NewBuild<'_>) -> Result<()> {
    query(
        "INSERT INTO builds (id, tenant_id, template_id, status, snapshot_id, vcpus, memory_mib, disk_mib,
                             default_user, default_workdir, traits, created_at, finished_at)
         SELECT $1, tenant_id, id, 'ready', $3, $4, $5, $6, $7, $8, $9, $10, $10 FROM templates WHERE id = $2
         ON CONFLICT DO NOTHING",
    )
    .bind(uuid::Uuid::new_v4().to_string())
    .bind(template_id)
    .bind(new.snapshot.as_str())
    .bind(i64::from(new.resources.vcpus))
    .bind(i64::from(new.resources.memory_mib))
    .bind(i64::from(new.resources.disk_mib))
    .bind(new.default_user)
    .bind(new.default_workdir)
    .bind(to_json(&new.traits)?)
    .bind(now().as_microsecond())
    .execute(tx)
    .await
    .map(drop)
}
