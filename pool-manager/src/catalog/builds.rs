//! Builds from their opening to their end, and their logs.
//!
//! Each change names the statuses that it may follow, so that of two which race, one does nothing.

use std::ops::Range;

use hotbed_protocol::{
    SnapshotId,
    api::{BuildFailure, BuildLogEntry, EventData, EventType},
    node::{Built, Durability},
};
use sqlx::{Result, Row, any::AnyRow, query};

use super::{
    Catalog, Columns, DEFAULT_TAG, Draft, Kind, Traits, Wish, now,
    pool::Connection,
    snapshots::{NewBuild, add_build, confirm_snapshot},
    templates::{NewTemplate, add_template, move_tag, touch},
    to_json,
};

/// The most entries of a log in one row. A client reads 100 at a time.
const LOG_BATCH: usize = 200;

/// The entries of a log that are not stored yet, and the step that its build has reached.
pub(crate) struct LogBatch {
    pub(crate) first: usize,
    pub(crate) entries: Vec<BuildLogEntry>,
    pub(crate) step: String,
}

/// A snapshot that a create has had built.
pub(crate) struct Derivation<'a> {
    pub(crate) id: &'a str,
    pub(crate) tenant: &'a str,
    pub(crate) parent: Option<&'a str>,
    pub(crate) snapshot: &'a SnapshotId,
    pub(crate) built: &'a Built,
}

impl Catalog {
    /// Adds a build that waits to a template, or to a new one. Gives the template's id.
    pub(crate) async fn open_build(
        &self,
        known: Option<&str>,
        tenant: &str,
        name: &str,
        new: &Draft,
    ) -> Result<String> {
        let mut tx = self.writer.begin().await?;
        let template_id = match known {
            Some(id) => id.to_owned(),
            None => add_template(&mut tx, &NewTemplate::named(tenant, Some(name), Kind::Built)).await?,
        };
        query("UPDATE templates SET kind = 'built', updated_at = $2 WHERE id = $1")
            .bind(&template_id)
            .bind(new.created_at.as_microsecond())
            .execute(&mut tx)
            .await?;
        add_draft(&mut tx, tenant, &template_id, new).await?;
        tx.commit().await?;
        Ok(template_id)
    }

    /// False if it was started before, or has ended.
    pub(crate) async fn start_build(&self, id: &str) -> Result<bool> {
        let update =
            query("UPDATE builds SET started_at = $2 WHERE id = $1 AND status = 'waiting' AND started_at IS NULL");
        Ok(update.bind(id).bind(now().as_microsecond()).execute(&self.writer).await?.rows_affected() > 0)
    }

    pub(crate) async fn run_build(&self, id: &str) -> Result<()> {
        let update = query("UPDATE builds SET status = 'building' WHERE id = $1 AND status = 'waiting'");
        update.bind(id).execute(&self.writer).await.map(drop)
    }

    /// Makes a build ready with its reserved snapshot, and gives it those of its tags that have no later claim. False
    /// if it has ended meanwhile.
    pub(crate) async fn finish_build(&self, id: &str, built: &Built, log: &LogBatch) -> Result<bool> {
        let mut tx = self.writer.begin().await?;
        let update = query(
            "UPDATE builds SET status = 'ready', finished_at = $2, vcpus = $3, memory_mib = $4, disk_mib = $5,
                               default_user = $6, default_workdir = $7
             WHERE id = $1 AND status = 'building' RETURNING tenant_id, template_id, wish, started_at",
        )
        .bind(id)
        .bind(now().as_microsecond())
        .bind(i64::from(built.resources.vcpus))
        .bind(i64::from(built.resources.memory_mib))
        .bind(i64::from(built.resources.disk_mib))
        .bind(&built.default_user)
        .bind(built.default_workdir.as_deref());
        let Some(row) = update.fetch_all(&mut tx).await?.pop() else { return Ok(false) };
        let wish: Wish = row.json("wish")?;
        if !confirm_snapshot(&mut tx, &wish.snapshot, row.try_get("tenant_id")?, Durability::Committed).await? {
            return Ok(false);
        }
        let link = query("UPDATE builds SET snapshot_id = $2 WHERE id = $1");
        link.bind(id).bind(wish.snapshot.as_str()).execute(&mut tx).await?;
        for tag in &wish.tags {
            move_tag(&mut tx, row.try_get("template_id")?, tag, &wish.snapshot, row.time("started_at")?).await?;
        }
        add_log(&mut tx, id, log).await?;
        self.note_build(&mut tx, id, &row, None).await?;
        tx.commit().await.map(|()| true)
    }

    /// Does nothing to a build that has ended.
    pub(crate) async fn fail_build(&self, id: &str, failure: &BuildFailure, log: &LogBatch) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        let update = query(
            "UPDATE builds SET status = 'error', finished_at = $2, failure = $3
             WHERE id = $1 AND status IN ('waiting', 'building') RETURNING tenant_id, template_id",
        );
        let update = update.bind(id).bind(now().as_microsecond()).bind(to_json(failure)?);
        if let Some(row) = update.fetch_all(&mut tx).await?.pop() {
            add_log(&mut tx, id, log).await?;
            self.note_build(&mut tx, id, &row, Some(failure.message.clone())).await?;
        }
        tx.commit().await
    }

    async fn note_build(&self, tx: &mut Connection, id: &str, row: &AnyRow, failure: Option<String>) -> Result<()> {
        let kind = if failure.is_some() { EventType::BuildFailed } else { EventType::BuildReady };
        let template_id = row.try_get("template_id")?;
        let data = EventData { template_id, build_id: id.into(), message: failure, ..EventData::default() };
        self.note(tx, row.try_get("tenant_id")?, kind, data).await
    }

    /// Puts a reserved snapshot in service as a derived template, in place of the one before. False if its tenant has
    /// been deleted.
    pub(crate) async fn publish_derived(&self, new: &Derivation<'_>, exists: bool) -> Result<bool> {
        let Derivation { id, tenant, parent, snapshot, built } = *new;
        let mut tx = self.writer.begin().await?;
        if !confirm_snapshot(&mut tx, snapshot, tenant, Durability::Committed).await? {
            return Ok(false);
        }
        if !exists {
            add_template(&mut tx, &NewTemplate { id: id.into(), tenant, name: None, kind: Kind::Derived, parent })
                .await?;
        }
        query(
            "UPDATE snapshots SET deleted_at = $2 WHERE id IN (SELECT snapshot_id FROM builds WHERE template_id = $1)",
        )
        .bind(id)
        .bind(now().as_microsecond())
        .execute(&mut tx)
        .await?;
        query("DELETE FROM builds WHERE template_id = $1").bind(id).execute(&mut tx).await?;
        let build = NewBuild {
            snapshot,
            resources: built.resources,
            default_user: &built.default_user,
            default_workdir: built.default_workdir.as_deref(),
            traits: Traits { fingerprint: Some(built.fingerprint.clone()), ..Traits::default() },
        };
        add_build(&mut tx, id, &build).await?;
        move_tag(&mut tx, id, DEFAULT_TAG, snapshot, now()).await?;
        tx.commit().await.map(|()| true)
    }

    /// Notes that the images of a derived template have just been looked up.
    pub(crate) async fn touch_template(&self, id: &str) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        touch(&mut tx, id).await?;
        tx.commit().await
    }

    /// Deletes builds with their tags, logs and snapshots, and the template if that leaves it no build.
    pub(crate) async fn delete_builds(&self, template_id: &str, ids: &[String]) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for id in ids {
            query("UPDATE snapshots SET deleted_at = $2 WHERE id IN (SELECT snapshot_id FROM builds WHERE id = $1)")
                .bind(id)
                .bind(now().as_microsecond())
                .execute(&mut tx)
                .await?;
            query("DELETE FROM builds WHERE id = $1").bind(id).execute(&mut tx).await?;
        }
        query("DELETE FROM templates WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM builds WHERE template_id = $1)")
            .bind(template_id)
            .execute(&mut tx)
            .await?;
        tx.commit().await
    }

    pub(crate) async fn store_log(&self, id: &str, log: &LogBatch) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        add_log(&mut tx, id, log).await?;
        tx.commit().await
    }

    /// The stored entries of a log at these places.
    pub(crate) async fn log(&self, id: &str, places: Range<usize>) -> Result<Vec<BuildLogEntry>> {
        let select = query(
            "SELECT first_entry, entries FROM build_logs WHERE build_id = $1 AND next_entry > $2 AND first_entry < $3
             ORDER BY first_entry",
        );
        let mut log = Vec::new();
        for row in select.bind(id).bind(place(places.start)).bind(place(places.end)).fetch_all(&self.readers).await? {
            let entries = (row.number::<usize>("first_entry")?..).zip(row.json::<Vec<BuildLogEntry>>("entries")?);
            log.extend(entries.filter(|(place, _)| places.contains(place)).map(|(_, entry)| entry));
        }
        Ok(log)
    }

    /// The step that a build has reached, and why it failed.
    pub(crate) async fn outcome(&self, id: &str) -> Result<(Option<String>, Option<BuildFailure>)> {
        let select = query("SELECT step, failure FROM builds WHERE id = $1").bind(id);
        let Some(row) = select.fetch_optional(&self.readers).await? else { return Ok((None, None)) };
        Ok((row.try_get("step")?, row.nullable("failure", Columns::json)?))
    }
}

pub(super) async fn add_draft(tx: &mut Connection, tenant: &str, template_id: &str, new: &Draft) -> Result<()> {
    query(
        "INSERT INTO builds (id, tenant_id, template_id, status, vcpus, memory_mib, disk_mib, default_user, wish,
                             traits, created_at, started_at)
         VALUES ($1, $2, $3, 'waiting', $4, $5, $6, '', $7, $8, $9, $10)",
    )
    .bind(&new.id)
    .bind(tenant)
    .bind(template_id)
    .bind(i64::from(new.resources.vcpus))
    .bind(i64::from(new.resources.memory_mib))
    .bind(i64::from(new.resources.disk_mib))
    .bind(to_json(&new.wish)?)
    .bind(to_json(&new.traits)?)
    .bind(new.created_at.as_microsecond())
    .bind(new.started_at.map(|at| at.as_microsecond()))
    .execute(tx)
    .await
    .map(drop)
}

/// Does nothing for a build that has been deleted.
async fn add_log(tx: &mut Connection, id: &str, log: &LogBatch) -> Result<()> {
    for (first, entries) in (log.first..).step_by(LOG_BATCH).zip(log.entries.chunks(LOG_BATCH)) {
        query(
            "INSERT INTO build_logs (tenant_id, build_id, first_entry, next_entry, entries)
             SELECT tenant_id, id, $2, $3, $4 FROM builds WHERE id = $1 ON CONFLICT DO NOTHING",
        )
        .bind(id)
        .bind(place(first))
        .bind(place(first + entries.len()))
        .bind(to_json(&entries)?)
        .execute(&mut *tx)
        .await?;
    }
    query("UPDATE builds SET step = $2 WHERE id = $1").bind(id).bind(&log.step).execute(tx).await.map(drop)
}

fn place(index: usize) -> i64 {
    index.try_into().unwrap_or(i64::MAX)
}
