//! Templates, with their names, builds and tags.

use std::collections::{BTreeMap, HashMap};

use hotbed_protocol::{
    SnapshotId,
    api::Tag,
    node::{HeldSnapshot, Report, Resources},
    random_bytes,
};
use jiff::Timestamp;
use sqlx::{Result, Row, query};

use super::{Catalog, Columns, OPERATOR, now};

/// The tag that a bare name means.
pub(crate) const DEFAULT_TAG: &str = "default";
/// The user of a built-in template's commands.
const BUILTIN_USER: &str = "user";

#[derive(Debug, Clone)]
pub(crate) struct Template {
    pub(crate) id: String,
    pub(crate) tenant: String,
    pub(crate) names: Vec<String>,
    pub(crate) public: bool,
    pub(crate) builtin: bool,
    pub(crate) pool_size: Option<u32>,
    pub(crate) spawn_count: u64,
    pub(crate) last_spawned_at: Option<Timestamp>,
    pub(crate) created_at: Timestamp,
    pub(crate) updated_at: Timestamp,
    /// The ready ones, newest first.
    pub(crate) builds: Vec<Build>,
    pub(crate) tags: Vec<Tag>,
}

/// A build that is ready.
#[derive(Debug, Clone)]
pub(crate) struct Build {
    pub(crate) id: String,
    pub(crate) snapshot: SnapshotId,
    pub(crate) resources: Resources,
    pub(crate) default_user: String,
    pub(crate) default_workdir: Option<String>,
    pub(crate) created_at: Timestamp,
    pub(crate) finished_at: Timestamp,
}

/// How many sandboxes were created, and when the last one was, by template id.
pub(crate) type Spawns = HashMap<String, (u32, Timestamp)>;

impl Template {
    /// The build that has this tag or id.
    pub(crate) fn build(&self, tag_or_id: &str) -> Option<&Build> {
        let id = self.tags.iter().find(|tag| tag.tag == tag_or_id).map_or(tag_or_id, |tag| &tag.build_id);
        self.builds.iter().find(|build| build.id == id)
    }

    pub(crate) fn build_of(&self, snapshot: &SnapshotId) -> Option<&Build> {
        self.builds.iter().find(|build| &build.snapshot == snapshot)
    }

    /// What to call it in a message.
    pub(crate) fn name(&self) -> &str {
        self.names.first().unwrap_or(&self.id)
    }
}

impl Catalog {
    /// Every tenant's templates, by id.
    pub(crate) async fn templates(&self) -> Result<BTreeMap<String, Template>> {
        let mut tx = self.readers.begin().await?;
        let mut templates = BTreeMap::new();
        for row in query("SELECT * FROM templates").fetch_all(&mut *tx).await? {
            let template = Template {
                id: row.try_get("id")?,
                tenant: row.try_get("tenant_id")?,
                names: Vec::new(),
                public: row.flag("is_public")?,
                builtin: row.flag("is_builtin")?,
                pool_size: row.nullable("pool_size", Columns::number)?,
                spawn_count: row.number("spawn_count")?,
                last_spawned_at: row.nullable("last_spawned_at", Columns::time)?,
                created_at: row.time("created_at")?,
                updated_at: row.time("updated_at")?,
                builds: Vec::new(),
                tags: Vec::new(),
            };
            templates.insert(template.id.clone(), template);
        }
        for row in query("SELECT * FROM template_names ORDER BY name").fetch_all(&mut *tx).await? {
            let Some(template) = templates.get_mut(row.try_get::<&str, _>("template_id")?) else { continue };
            template.names.push(row.try_get("name")?);
        }
        let builds = query("SELECT * FROM builds WHERE status = 'ready' ORDER BY created_at DESC, id DESC");
        for row in builds.fetch_all(&mut *tx).await? {
            let Some(template) = templates.get_mut(row.try_get::<&str, _>("template_id")?) else { continue };
            template.builds.push(Build {
                id: row.try_get("id")?,
                snapshot: row.parsed("snapshot_id")?,
                resources: row.resources()?,
                default_user: row.try_get("default_user")?,
                default_workdir: row.try_get("default_workdir")?,
                created_at: row.time("created_at")?,
                finished_at: row.time("finished_at")?,
            });
        }
        for row in query("SELECT * FROM tags ORDER BY tag").fetch_all(&mut *tx).await? {
            let Some(template) = templates.get_mut(row.try_get::<&str, _>("template_id")?) else { continue };
            template.tags.push(Tag {
                tag: row.try_get("tag")?,
                build_id: row.try_get("build_id")?,
                created_at: row.time("created_at")?,
            });
        }
        tx.commit().await?;
        Ok(templates)
    }

    /// Adds a template that runners make by themselves, unless the name is taken.
    pub(crate) async fn add_builtin(&self, name: &str) -> Result<()> {
        let id = hex::encode(random_bytes::<10>());
        let mut tx = self.writer.begin().await?;
        query(
            "INSERT INTO templates (id, tenant_id, is_public, is_builtin, spawn_count, created_at, updated_at)
             VALUES ($1, $2, 1, 1, 0, $3, $3)",
        )
        .bind(&id)
        .bind(OPERATOR)
        .bind(now().as_microsecond())
        .execute(&mut *tx)
        .await?;
        let named = query(
            "INSERT INTO template_names (tenant_id, name, template_id) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        )
        .bind(OPERATOR)
        .bind(name)
        .bind(&id)
        .execute(&mut *tx)
        .await?;
        if named.rows_affected() == 0 { tx.rollback().await } else { tx.commit().await }
    }

    /// Makes a snapshot that a runner made the default build of a built-in template, adding the build if it is new.
    pub(crate) async fn promote_builtin(&self, template_id: &str, maker: &Report, held: &HeldSnapshot) -> Result<()> {
        let now = now().as_microsecond();
        let mut tx = self.writer.begin().await?;
        query(
            "INSERT INTO snapshots (id, tenant_id, node_id, vmm, durability, created_at)
             VALUES ($1, $2, $3, $4, 'local', $5) ON CONFLICT DO NOTHING",
        )
        .bind(held.id.as_str())
        .bind(OPERATOR)
        .bind(maker.node.as_str())
        .bind(&maker.vmm)
        .bind(now)
        .execute(&mut *tx)
        .await?;
        query(
            "INSERT INTO builds (id, tenant_id, template_id, status, snapshot_id, vcpus, memory_mib, disk_mib,
                                 default_user, created_at, finished_at)
             VALUES ($1, $2, $3, 'ready', $4, $5, $6, $7, $8, $9, $9) ON CONFLICT DO NOTHING",
        )
        .bind(uuid::Uuid::new_v4().to_string())
        .bind(OPERATOR)
        .bind(template_id)
        .bind(held.id.as_str())
        .bind(i64::from(held.resources.vcpus))
        .bind(i64::from(held.resources.memory_mib))
        .bind(i64::from(held.resources.disk_mib))
        .bind(BUILTIN_USER)
        .bind(now)
        .execute(&mut *tx)
        .await?;
        query(
            "INSERT INTO tags (tenant_id, template_id, tag, build_id, created_at)
             SELECT tenant_id, template_id, $3, id, $4 FROM builds WHERE template_id = $1 AND snapshot_id = $2
             ON CONFLICT (template_id, tag) DO UPDATE SET build_id = excluded.build_id, created_at = $4",
        )
        .bind(template_id)
        .bind(held.id.as_str())
        .bind(DEFAULT_TAG)
        .bind(now)
        .execute(&mut *tx)
        .await?;
        query("UPDATE templates SET updated_at = $2 WHERE id = $1")
            .bind(template_id)
            .bind(now)
            .execute(&mut *tx)
            .await?;
        tx.commit().await
    }

    pub(crate) async fn set_pool_size(&self, template_id: &str, size: Option<u32>) -> Result<()> {
        let update = query("UPDATE templates SET pool_size = $2 WHERE id = $1");
        update.bind(template_id).bind(size.map(i64::from)).execute(&self.writer).await.map(drop)
    }

    pub(crate) async fn add_spawns(&self, spawns: &Spawns) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for (template_id, (count, last)) in spawns {
            query("UPDATE templates SET spawn_count = spawn_count + $2, last_spawned_at = $3 WHERE id = $1")
                .bind(template_id)
                .bind(i64::from(*count))
                .bind(last.as_microsecond())
                .execute(&mut *tx)
                .await?;
        }
        tx.commit().await
    }
}
