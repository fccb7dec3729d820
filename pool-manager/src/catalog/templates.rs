//! Templates, with their names, builds and tags.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use hotbed_protocol::{
    SnapshotId,
    api::BuildStatus,
    node::{HeldSnapshot, Report},
    random_bytes,
};
use jiff::Timestamp;
use sqlx::{AnyConnection, AssertSqlSafe, Error, Result, Row, any::AnyRow, query};

use super::{
    Build, Catalog, Columns, DEFAULT_TAG, Draft, Kind, OPERATOR, Tag, Template, Traits, now,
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
                kind: kind(row.try_get("kind")?)?,
                parent: row.try_get("parent_build_id")?,
                spawns: HashMap::new(),
                created_at: row.time("created_at")?,
                updated_at: row.time("updated_at")?,
                builds: Vec::new(),
                drafts: Vec::new(),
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
            "b.id, b.template_id, b.status, b.snapshot_id, b.vcpus, b.memory_mib, b.disk_mib, b.default_user,
             b.default_workdir, b.wish, b.traits, b.created_at, b.started_at, b.finished_at,
             s.node_id, s.sandbox_id, s.durability, s.stored_bytes
             FROM builds b LEFT JOIN snapshots s ON s.id = b.snapshot_id",
            "b.template_id",
            "ORDER BY b.created_at DESC, b.id DESC",
        );
        for row in builds.fetch_all(&mut *tx).await? {
            let Some(template) = templates.get_mut(row.try_get::<&str, _>("template_id")?) else { continue };
            match serde_json::from_value(row.try_get::<&str, _>("status")?.into()).map_err(Error::decode)? {
                BuildStatus::Ready => template.builds.push(Arc::new(build(&row)?)),
                status => template.drafts.push(draft(&row, status)?),
            }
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
        .execute(&mut *tx)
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
            delete.bind(&template.id).bind(tag).execute(&mut *tx).await?;
        }
        for draft in template.unfinished() {
            let mut wish = draft.wish.clone();
            wish.tags.retain(|tag| !tags.contains(tag));
            let update = query("UPDATE builds SET wish = $2 WHERE id = $1");
            update.bind(&draft.id).bind(to_json(&wish)?).execute(&mut *tx).await?;
        }
        touch(&mut tx, &template.id).await?;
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
pub(super) async fn add_template(tx: &mut AnyConnection, new: &NewTemplate<'_>) -> Result<String> {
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
    tx: &mut AnyConnection,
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

pub(super) async fn touch(tx: &mut AnyConnection, template_id: &str) -> Result<()> {
    let update = query("UPDATE templates SET updated_at = $2 WHERE id = $1");
    update.bind(template_id).bind(now().as_microsecond()).execute(tx).await.map(drop)
}

fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Builtin => "builtin",
        Kind::Snapshot => "snapshot",
        Kind::Built => "built",
        Kind::Derived => "derived",
    }
}

fn kind(name: &str) -> Result<Kind> {
    let kind =
        [Kind::Builtin, Kind::Snapshot, Kind::Built, Kind::Derived].into_iter().find(|&it| kind_name(it) == name);
    kind.ok_or_else(|| Error::Decode(format!("{name:?} is no kind of template").into()))
}

fn build(row: &AnyRow) -> Result<Build> {
    Ok(Build {
        id: row.try_get("id")?,
        snapshot: row.parsed("snapshot_id")?,
        node: row.parsed("node_id")?,
        source: row.nullable("sandbox_id", Columns::parsed)?,
        durability: row.json("durability")?,
        stored_bytes: row.number("stored_bytes")?,
        resources: row.resources()?,
        default_user: row.try_get("default_user")?,
        default_workdir: row.try_get("default_workdir")?,
        traits: row.json("traits")?,
        created_at: row.time("created_at")?,
        finished_at: row.time("finished_at")?,
    })
}

fn draft(row: &AnyRow, status: BuildStatus) -> Result<Draft> {
    Ok(Draft {
        id: row.try_get("id")?,
        status,
        wish: row.json("wish")?,
        resources: row.resources()?,
        traits: row.json("traits")?,
        created_at: row.time("created_at")?,
        started_at: row.nullable("started_at", Columns::time)?,
        finished_at: row.nullable("finished_at", Columns::time)?,
    })
}
