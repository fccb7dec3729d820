//! Reads templates, with their names, builds and tags.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use hotbed_protocol::api::BuildStatus;
use sqlx::{AssertSqlSafe, Error, Result, Row, any::AnyRow, query};

use super::{Build, Catalog, Columns, Draft, Kind, Tag, Template, templates::kind_name};

impl Catalog {
    /// One template, or every tenant's, by id.
    pub(crate) async fn templates(&self, only: Option<&str>) -> Result<BTreeMap<String, Template>> {
        let select = |rows: &str, id_column: &str, rest: &str| match only {
            Some(id) => query(AssertSqlSafe(format!("SELECT {rows} WHERE {id_column} = $1 {rest}"))).bind(id),
            None => query(AssertSqlSafe(format!("SELECT {rows} WHERE 1 = 1 {rest}"))),
        };
        let mut tx = self.readers.begin().await?;
        let mut templates = BTreeMap::new();
        for row in select("* FROM templates", "id", "").fetch_all(&mut tx).await? {
            let template = Template {
                id: row.try_get("id")?,
                tenant: row.try_get("tenant_id")?,
                names: Vec::new(),
                public: row.flag("is_public")?,
                kind: kind(row.try_get("kind")?)?,
                parent: row.try_get("parent_build_id")?,
                node_labels: row.json("node_labels")?,
                spawns: HashMap::new(),
                created_at: row.time("created_at")?,
                updated_at: row.time("updated_at")?,
                builds: Vec::new(),
                drafts: Vec::new(),
                tags: Vec::new(),
            };
            templates.insert(template.id.clone(), template);
        }
        for row in select("* FROM template_names", "template_id", "ORDER BY name").fetch_all(&mut tx).await? {
            let Some(template) = templates.get_mut(row.try_get::<&str, _>("template_id")?) else { continue };
            template.names.push(row.try_get("name")?);
        }
        for row in select("* FROM spawns", "template_id", "").fetch_all(&mut tx).await? {
            let Some(template) = templates.get_mut(row.try_get::<&str, _>("template_id")?) else { continue };
            template.spawns.insert(row.try_get("tenant_id")?, (row.number("total")?, row.time("last_at")?));
        }
        let builds = select(
            "b.id, b.template_id, b.status, b.snapshot_id, b.vcpus, b.memory_mib, b.disk_mib, b.default_user,
             b.default_workdir, b.wish, b.traits, b.created_at, b.started_at, b.finished_at,
             s.node_id, s.sandbox_id, s.platform, s.durability, s.stored_bytes
             FROM builds b LEFT JOIN snapshots s ON s.id = b.snapshot_id",
            "b.template_id",
            "ORDER BY b.created_at DESC, b.id DESC",
        );
        for row in builds.fetch_all(&mut tx).await? {
            let Some(template) = templates.get_mut(row.try_get::<&str, _>("template_id")?) else { continue };
            match serde_json::from_value(row.try_get::<&str, _>("status")?.into()).map_err(Error::decode)? {
                BuildStatus::Ready => template.builds.push(Arc::new(build(&row)?)),
                status => template.drafts.push(draft(&row, status)?),
            }
        }
        for row in select("* FROM tags", "template_id", "ORDER BY tag").fetch_all(&mut tx).await? {
            let Some(template) = templates.get_mut(row.try_get::<&str, _>("template_id")?) else { continue };
            template.tags.push(Tag {
                tag: row.try_get("tag")?,
                build_id: row.try_get("build_id")?,
                pool_size: row.nullable("pool_size", Columns::number)?,
                pool_grows: row.flag("pool_grows")?,
                created_at: row.time("created_at")?,
            });
        }
        tx.commit().await?;
        Ok(templates)
    }
}

fn kind(name: &str) -> Result<Kind> {
    let kind = [Kind::Builtin, Kind::Snapshot, Kind::Built, Kind::Derived, Kind::Function]
        .into_iter()
        .find(|&it| kind_name(it) == name);
    kind.ok_or_else(|| Error::Decode(format!("{name:?} is no kind of template").into()))
}

fn build(row: &AnyRow) -> Result<Build> {
    Ok(Build {
        id: row.try_get("id")?,
        snapshot: row.parsed("snapshot_id")?,
        node: row.parsed("node_id")?,
        source: row.nullable("sandbox_id", Columns::parsed)?,
        platform: row.try_get("platform")?,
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
