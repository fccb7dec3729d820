//! Templates, with their names, builds and tags.

use std::collections::{BTreeMap, HashMap};

use hotbed_protocol::{
    NodeId, SandboxId, SnapshotId,
    node::{Durability, HeldSnapshot, Report, Resources},
    random_bytes,
};
use jiff::Timestamp;
use sqlx::{AnyConnection, AssertSqlSafe, Result, Row, query};

use super::{Catalog, Columns, OPERATOR, now, to_json};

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
    /// If not, its builds are snapshots of sandboxes.
    pub(crate) builtin: bool,
    /// How many sandboxes were created from it, and when the last one was, by tenant.
    pub(crate) spawns: HashMap<String, (u64, Timestamp)>,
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
    /// The node that made the snapshot, and the sandbox that it was taken of.
    pub(crate) node: NodeId,
    pub(crate) source: Option<SandboxId>,
    pub(crate) durability: Durability,
    pub(crate) resources: Resources,
    pub(crate) default_user: String,
    pub(crate) default_workdir: Option<String>,
    pub(crate) created_at: Timestamp,
    pub(crate) finished_at: Timestamp,
}

#[derive(Debug, Clone)]
pub(crate) struct Tag {
    pub(crate) tag: String,
    pub(crate) build_id: String,
    pub(crate) pool_size: Option<u32>,
    pub(crate) created_at: Timestamp,
}

/// How many sandboxes were created, and when the last one was, by template id and tenant.
pub(crate) type Spawns = HashMap<(String, String), (u32, Timestamp)>;

impl Template {
    /// The build that has this tag or id.
    pub(crate) fn build(&self, tag_or_id: &str) -> Option<&Build> {
        let id = self.tags.iter().find(|tag| tag.tag == tag_or_id).map_or(tag_or_id, |tag| &tag.build_id);
        self.builds.iter().find(|build| build.id == id)
    }

    pub(crate) fn build_of(&self, snapshot: &SnapshotId) -> Option<&Build> {
        self.builds.iter().find(|build| &build.snapshot == snapshot)
    }

    pub(crate) fn is_seen_by(&self, tenant: &str) -> bool {
        self.public || self.tenant == tenant
    }

    /// What to call it in a message.
    pub(crate) fn name(&self) -> &str {
        self.names.first().unwrap_or(&self.id)
    }
}

impl Catalog {
    /// One template, or every tenant's, by id.
    pub(crate) async fn templates(&self, only: Option<&str>) -> Result<BTreeMap<String, Template>> {
        let select = |rows: &str, id_column: &str, rest: &str| match only {
            Some(id) => query(AssertSqlSafe(format!("SELECT {rows} WHERE {id_column} = $1 {rest}"))).bind(id),
            None => query(AssertSqlSafe(format!("SELECT {rows} WHERE 1 = 1 {rest}"))),
        };
        let mut tx = self.readers.begin().await?;
        let mut templates = BTreeMap::new();
        for row in select("* FROM templates", "id", "").fetch_all(&mut *tx).await? {
            let template = Template {
                id: row.try_get("id")?,
                tenant: row.try_get("tenant_id")?,
                names: Vec::new(),
                public: row.flag("is_public")?,
                builtin: row.try_get::<&str, _>("kind")? == "builtin",
                spawns: HashMap::new(),
                created_at: row.time("created_at")?,
                updated_at: row.time("updated_at")?,
                builds: Vec::new(),
                tags: Vec::new(),
            };
            templates.insert(template.id.clone(), template);
        }
        for row in select("* FROM template_names", "template_id", "ORDER BY name").fetch_all(&mut *tx).await? {
            let Some(template) = templates.get_mut(row.try_get::<&str, _>("template_id")?) else { continue };
            template.names.push(row.try_get("name")?);
        }
        for row in select("* FROM spawns", "template_id", "").fetch_all(&mut *tx).await? {
            let Some(template) = templates.get_mut(row.try_get::<&str, _>("template_id")?) else { continue };
            template.spawns.insert(row.try_get("tenant_id")?, (row.number("total")?, row.time("last_at")?));
        }
        let builds = select(
            "b.*, s.node_id, s.sandbox_id, s.durability FROM builds b JOIN snapshots s ON s.id = b.snapshot_id",
            "b.template_id",
            "AND b.status = 'ready' ORDER BY b.created_at DESC, b.id DESC",
        );
        for row in builds.fetch_all(&mut *tx).await? {
            let Some(template) = templates.get_mut(row.try_get::<&str, _>("template_id")?) else { continue };
            template.builds.push(Build {
                id: row.try_get("id")?,
                snapshot: row.parsed("snapshot_id")?,
                node: row.parsed("node_id")?,
                source: row.nullable("sandbox_id", Columns::parsed)?,
                durability: row.json("durability")?,
                resources: row.resources()?,
                default_user: row.try_get("default_user")?,
                default_workdir: row.try_get("default_workdir")?,
                created_at: row.time("created_at")?,
                finished_at: row.time("finished_at")?,
            });
        }
        for row in select("* FROM tags", "template_id", "ORDER BY tag").fetch_all(&mut *tx).await? {
            let Some(template) = templates.get_mut(row.try_get::<&str, _>("template_id")?) else { continue };
            template.tags.push(Tag {
                tag: row.try_get("tag")?,
                build_id: row.try_get("build_id")?,
                pool_size: row.nullable("pool_size", Columns::number)?,
                created_at: row.time("created_at")?,
            });
        }
        tx.commit().await?;
        Ok(templates)
    }

    /// Adds a template that runners make by themselves, unless the name is taken.
    pub(crate) async fn add_builtin(&self, name: &str) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        match add_template(&mut tx, OPERATOR, Some(name), true).await {
            Ok(_) => tx.commit().await,
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => tx.rollback().await,
            Err(error) => Err(error),
        }
    }

    /// Makes a snapshot that a runner made the default build of a built-in template, adding the build if it is new.
    pub(crate) async fn promote_builtin(&self, template_id: &str, maker: &Report, held: &HeldSnapshot) -> Result<()> {
        let now = now().as_microsecond();
        let mut tx = self.writer.begin().await?;
        query(
            "INSERT INTO snapshots (id, tenant_id, node_id, vmm, durability, created_at)
             VALUES ($1, $2, $3, $4, $6, $5) ON CONFLICT DO NOTHING",
        )
        .bind(held.id.as_str())
        .bind(OPERATOR)
        .bind(maker.node.as_str())
        .bind(&maker.vmm)
        .bind(now)
        .bind(to_json(&held.durability)?)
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
        move_tag(&mut tx, template_id, DEFAULT_TAG, &held.id).await?;
        tx.commit().await
    }

    pub(crate) async fn set_pool_size(&self, template_id: &str, tag: &str, size: Option<u32>) -> Result<()> {
        let update = query("UPDATE tags SET pool_size = $3 WHERE template_id = $1 AND tag = $2");
        update.bind(template_id).bind(tag).bind(size.map(i64::from)).execute(&self.writer).await.map(drop)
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
            .execute(&mut *tx)
            .await?;
        }
        tx.commit().await
    }
}

/// Gives the new template's id.
pub(super) async fn add_template(
    tx: &mut AnyConnection,
    tenant: &str,
    name: Option<&str>,
    builtin: bool,
) -> Result<String> {
    let id = hex::encode(random_bytes::<10>());
    query(
        "INSERT INTO templates (id, tenant_id, is_public, kind, created_at, updated_at)
         VALUES ($1, $2, $3, $4, $5, $5)",
    )
    .bind(&id)
    .bind(tenant)
    .bind(i64::from(builtin))
    .bind(if builtin { "builtin" } else { "snapshot" })
    .bind(now().as_microsecond())
    .execute(&mut *tx)
    .await?;
    if let Some(name) = name {
        let insert = query("INSERT INTO template_names (tenant_id, name, template_id) VALUES ($1, $2, $3)");
        insert.bind(tenant).bind(name).bind(&id).execute(&mut *tx).await?;
    }
    Ok(id)
}

/// Points a tag at the template's build of a snapshot. The tag keeps its pool size.
pub(super) async fn move_tag(tx: &mut AnyConnection, template_id: &str, tag: &str, to: &SnapshotId) -> Result<()> {
    let now = now().as_microsecond();
    query(
        "INSERT INTO tags (tenant_id, template_id, tag, build_id, created_at)
         SELECT tenant_id, template_id, $3, id, $4 FROM builds WHERE template_id = $1 AND snapshot_id = $2
         ON CONFLICT (template_id, tag) DO UPDATE SET build_id = excluded.build_id, created_at = $4",
    )
    .bind(template_id)
    .bind(to.as_str())
    .bind(tag)
    .bind(now)
    .execute(&mut *tx)
    .await?;
    query("UPDATE templates SET updated_at = $2 WHERE id = $1").bind(template_id).bind(now).execute(tx).await.map(drop)
}
