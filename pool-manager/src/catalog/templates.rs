//! Adds templates, and changes their tags, pools and counts.

use std::collections::HashMap;

use hotbed_protocol::{
    SnapshotId,
    node::{HeldSnapshot, Labels, Report},
    random_bytes,
};
use jiff::Timestamp;
use sqlx::{Error, Result, query};

use super::{
    Catalog, DEFAULT_TAG, Kind, OPERATOR, Template, Traits, now,
    pool::Connection,
    snapshots::{NewBuild, add_build},
    to_json,
};

/// The user of a built-in template's commands.
const BUILTIN_USER: &str = "user";

/// How many sandboxes were created, and when the last one was, by template id and tenant.
pub(crate) type Spawns = HashMap<(String, String), (u32, Timestamp)>;

pub(super) struct NewTemplate<'a> {
    pub(super) id: String,
    pub(super) tenant: &'a str,
    pub(super) name: Option<&'a str>,
    pub(super) kind: Kind,
    pub(super) parent: Option<&'a str>,
}

impl<'a> NewTemplate<'a> {
    pub(super) fn named(tenant: &'a str, name: Option<&'a str>, kind: Kind) -> Self {
        Self { id: hex::encode(random_bytes::<10>()), tenant, name, kind, parent: None }
    }
}

impl Catalog {
    /// Adds a template that runners make by themselves, unless the name is taken.
    pub(crate) async fn add_builtin(&self, name: &str) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        match add_template(&mut tx, &NewTemplate::named(OPERATOR, Some(name), Kind::Builtin)).await {
            Ok(_) => tx.commit().await,
            Err(Error::Database(error)) if error.is_unique_violation() => tx.rollback().await,
            Err(error) => Err(error),
        }
    }

    /// Makes a snapshot that a runner made the default build of a built-in template, adding the build if it is new.
    pub(crate) async fn promote_builtin(&self, template_id: &str, maker: &Report, held: &HeldSnapshot) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        query(
            "INSERT INTO snapshots (id, tenant_id, node_id, vmm, durability, created_at)
             VALUES ($1, $2, $3, $4, $6, $5) ON CONFLICT DO NOTHING",
        )
        .bind(held.id.as_str())
        .bind(OPERATOR)
        .bind(maker.node.as_str())
        .bind(&maker.vmm)
        .bind(now().as_microsecond())
        .bind(to_json(&held.durability)?)
        .execute(&mut tx)
        .await?;
        let build = NewBuild {
            snapshot: &held.id,
            resources: held.resources,
            default_user: BUILTIN_USER,
            default_workdir: None,
            traits: Traits::default(),
        };
        add_build(&mut tx, template_id, &build).await?;
        move_tag(&mut tx, template_id, DEFAULT_TAG, &held.id, Timestamp::UNIX_EPOCH).await?;
        tx.commit().await
    }

    pub(crate) async fn set_public(&self, id: &str, public: bool) -> Result<()> {
        let update = query("UPDATE templates SET is_public = $2 WHERE id = $1");
        update.bind(id).bind(i64::from(public)).execute(&self.writer).await.map(drop)
    }

    pub(crate) async fn set_node_labels(&self, id: &str, labels: &Labels) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        set_node_labels(&mut tx, id, labels).await?;
        tx.commit().await
    }

    pub(crate) async fn assign_tags(&self, template_id: &str, tags: &[String], to: &SnapshotId) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for tag in tags {
            move_tag(&mut tx, template_id, tag, to, now()).await?;
        }
        tx.commit().await
    }

    /// Takes tags from the builds that have them, and from those that were to get them.
    pub(crate) async fn remove_tags(&self, template: &Template, tags: &[String]) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for tag in tags {
            let delete = query("DELETE FROM tags WHERE template_id = $1 AND tag = $2");
            delete.bind(&template.id).bind(tag).execute(&mut tx).await?;
        }
        for draft in template.unfinished() {
            let mut wish = draft.wish.clone();
            wish.tags.retain(|tag| !tags.contains(tag));
            let update = query("UPDATE builds SET wish = $2 WHERE id = $1");
            update.bind(&draft.id).bind(to_json(&wish)?).execute(&mut tx).await?;
        }
        touch(&mut tx, &template.id).await?;
        tx.commit().await
    }

    pub(crate) async fn set_pool_size(
        &self,
        template_id: &str,
        tag: &str,
        size: Option<u32>,
        grows: bool,
    ) -> Result<()> {
        let update = query("UPDATE tags SET pool_size = $3, pool_grows = $4 WHERE template_id = $1 AND tag = $2");
        update
            .bind(template_id)
            .bind(tag)
            .bind(size.map(i64::from))
            .bind(i64::from(grows))
            .execute(&self.writer)
            .await
            .map(drop)
    }

    pub(crate) async fn add_spawns(&self, spawns: &Spawns) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for ((template_id, tenant), (count, last)) in spawns {
            // Either may have been deleted since.
            query(
                "INSERT INTO spawns (template_id, tenant_id, total, last_at)
                 SELECT t.id, n.id, $3, $4 FROM templates t, tenants n WHERE t.id = $1 AND n.id = $2
                 ON CONFLICT (template_id, tenant_id) DO UPDATE SET total = spawns.total + $3, last_at = $4",
            )
            .bind(template_id)
            .bind(tenant)
            .bind(i64::from(*count))
            .bind(last.as_microsecond())
            .execute(&mut tx)
            .await?;
        }
        tx.commit().await
    }
}

/// Gives the new template's id.
pub(super) async fn add_template(tx: &mut Connection, new: &NewTemplate<'_>) -> Result<String> {
    query(
        "INSERT INTO templates (id, tenant_id, is_public, kind, parent_build_id, created_at, updated_at)
         VALUES ($1, $2, $3, $4, $5, $6, $6)",
    )
    .bind(&new.id)
    .bind(new.tenant)
    .bind(i64::from(new.kind == Kind::Builtin))
    .bind(kind_name(new.kind))
    .bind(new.parent)
    .bind(now().as_microsecond())
    .execute(&mut *tx)
    .await?;
    if let Some(name) = new.name {
        let insert = query("INSERT INTO template_names (tenant_id, name, template_id) VALUES ($1, $2, $3)");
        insert.bind(new.tenant).bind(name).bind(&new.id).execute(&mut *tx).await?;
    }
    Ok(new.id.clone())
}

/// Points a tag at the template's build of a snapshot, unless it has a later claim. The tag keeps its pool size.
pub(super) async fn move_tag(
    tx: &mut Connection,
    template_id: &str,
    tag: &str,
    to: &SnapshotId,
    claimed_at: Timestamp,
) -> Result<()> {
    let now = now();
    // A claim that lies in the future was made before the clock was set back.
    query(
        "INSERT INTO tags (tenant_id, template_id, tag, build_id, created_at, claimed_at)
         SELECT tenant_id, template_id, $3, id, $4, $5 FROM builds WHERE template_id = $1 AND snapshot_id = $2
         ON CONFLICT (template_id, tag) DO UPDATE SET build_id = excluded.build_id, created_at = $4, claimed_at = $5
         WHERE tags.claimed_at <= $5 OR tags.claimed_at > $4",
    )
    .bind(template_id)
    .bind(to.as_str())
    .bind(tag)
    .bind(now.as_microsecond())
    .bind(claimed_at.as_microsecond())
    .execute(&mut *tx)
    .await?;
    touch(tx, template_id).await
}

pub(super) async fn set_node_labels(tx: &mut Connection, template_id: &str, labels: &Labels) -> Result<()> {
    let update = query("UPDATE templates SET node_labels = $2 WHERE id = $1");
    update.bind(template_id).bind(to_json(labels)?).execute(tx).await.map(drop)
}

pub(super) async fn touch(tx: &mut Connection, template_id: &str) -> Result<()> {
    let update = query("UPDATE templates SET updated_at = $2 WHERE id = $1");
    update.bind(template_id).bind(now().as_microsecond()).execute(tx).await.map(drop)
}

pub(super) fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Builtin => "builtin",
        Kind::Snapshot => "snapshot",
        Kind::Built => "built",
        Kind::Derived => "derived",
        Kind::Function => "function",
    }
}
