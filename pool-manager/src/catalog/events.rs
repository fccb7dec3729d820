//! Lifecycle events. Each is noted in the commit of the change that it tells of, so there is one if and only if that was
//! made.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicI64, Ordering},
};

use hotbed_protocol::{
    SandboxId,
    api::{Event, EventData, EventType},
    node::{Durability, EndReason},
};
use jiff::Timestamp;
use sqlx::{AssertSqlSafe, Result, Row, any::AnyRow, query};
use tokio::sync::Notify;

use super::{Catalog, Columns, now, pool::Connection, to_json};
use crate::sandbox::Sandbox;

/// The most events of one statement, so that a create never waits long for the writer.
const BATCH: usize = 256;

#[derive(Default)]
pub(super) struct Outbox {
    /// The last `noted_at`. Each is greater, so that two events of one commit keep their order.
    clock: AtomicI64,
    noted: Notify,
}

/// Which of a tenant's events to list.
#[derive(Debug, Clone, Default)]
pub(crate) struct EventFilter {
    pub(crate) after: u64,
    pub(crate) sandbox: Option<SandboxId>,
    pub(crate) newest_first: bool,
}

impl From<&Sandbox> for EventData {
    fn from(sandbox: &Sandbox) -> Self {
        Self {
            sandbox_id: Some(sandbox.id.clone()),
            parent_sandbox_id: sandbox.parent.clone(),
            node_id: Some(sandbox.node.clone()),
            template_id: sandbox.template_id.clone(),
            build_id: sandbox.build_id.clone(),
            metadata: sandbox.metadata.clone(),
            ..Self::default()
        }
    }
}

/// The word for why a sandbox has ended, and the cause of a loss.
pub(super) fn ending(reason: &EndReason) -> (&'static str, Option<String>) {
    match reason {
        EndReason::Killed => ("killed", None),
        EndReason::Expired => ("expired", None),
        EndReason::Lost(cause) => ("lost", Some(cause.clone())),
    }
}

impl Catalog {
    pub(super) async fn note(&self, tx: &mut Connection, tenant: &str, kind: EventType, data: EventData) -> Result<()> {
        self.outbox.clock.fetch_max(now().as_microsecond(), Ordering::Relaxed);
        query(
            "INSERT INTO unnumbered_events (noted_at, tenant_id, sandbox_id, kind, data) VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(self.outbox.clock.fetch_add(1, Ordering::Relaxed))
        .bind(tenant)
        .bind(data.sandbox_id.as_ref().map(SandboxId::as_str))
        .bind(to_json(&kind)?)
        .bind(to_json(&data)?)
        .execute(tx)
        .await?;
        self.outbox.noted.notify_one();
        Ok(())
    }

    /// Notes what its owner would see of a change to a sandbox's status.
    pub(super) async fn note_status(&self, tx: &mut Connection, was: &Sandbox, is: &Sandbox) -> Result<()> {
        // A sandbox that ran between two reports has a pause of another time.
        let is_same = was.shown_pause().map(|pause| pause.at) == is.shown_pause().map(|pause| pause.at);
        if !is_same && was.shown_pause().is_some() {
            self.note(tx, &is.tenant, EventType::Resumed, is.into()).await?;
        }
        let Some(pause) = is.shown_pause() else { return Ok(()) };
        if !is_same {
            let reason = serde_json::json!(pause.cause).as_str().map(str::to_owned);
            self.note(tx, &is.tenant, EventType::Paused, EventData { reason, ..is.into() }).await?;
        }
        let was_committed = is_same && was.pause().is_some_and(|pause| pause.durability == Durability::Committed);
        if pause.durability == Durability::Committed && !was_committed {
            self.note(tx, &is.tenant, EventType::Committed, is.into()).await?;
        }
        Ok(())
    }

    /// Returns when an event has been noted since it last did. Its commit may be still to come.
    pub(crate) async fn noted(&self) {
        self.outbox.noted.notified().await;
    }

    /// Gives the noted events their ids, and queues them for their webhooks. Those of a sandbox that `must_wait` are left.
    /// Gives the tenants that have new ones, and whether any were left. One caller at a time may use it.
    pub(crate) async fn number_events(
        &self,
        must_wait: impl Fn(&SandboxId) -> bool,
    ) -> Result<(BTreeSet<String>, bool)> {
        let (mut tenants, mut has_left, mut after, until) = (BTreeSet::new(), false, 0, now().as_microsecond());
        loop {
            let select = query(
                "SELECT noted_at, tenant_id, sandbox_id FROM unnumbered_events WHERE noted_at > $1 ORDER BY noted_at LIMIT $2",
            );
            let (rows, mut ready) = (select.bind(after).bind(BATCH as i64).fetch_all(&self.readers).await?, Vec::new());
            for row in &rows {
                after = row.try_get("noted_at")?;
                if row.nullable("sandbox_id", Columns::parsed)?.as_ref().is_some_and(&must_wait) {
                    has_left = true;
                } else {
                    tenants.insert(row.try_get("tenant_id")?);
                    ready.push(after.to_string());
                }
            }
            if !ready.is_empty() {
                self.number(&ready.join(", ")).await?;
            }
            if rows.len() < BATCH || after > until {
                return Ok((tenants, has_left || rows.len() == BATCH));
            }
        }
    }

    async fn number(&self, noted_at: &str) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        let last: i64 =
            query("SELECT COALESCE(MAX(id), 0) AS id FROM events").fetch_one(&mut tx).await?.try_get("id")?;
        let (now, chosen) = (now().as_microsecond(), format!("FROM unnumbered_events WHERE noted_at IN ({noted_at})"));
        let insert = format!(
            "INSERT INTO events (id, noted_at, tenant_id, sandbox_id, kind, data)
             SELECT $1 + ROW_NUMBER() OVER (ORDER BY noted_at), noted_at, tenant_id, sandbox_id, kind, data {chosen}"
        );
        query(AssertSqlSafe(insert)).persistent(false).bind(last.max(now)).execute(&mut tx).await?;
        query(AssertSqlSafe(format!("DELETE {chosen}"))).persistent(false).execute(&mut tx).await?;
        let queue = query(
            "INSERT INTO deliveries (webhook_id, event_id, tenant_id, attempts, due_at)
             SELECT w.id, e.id, w.tenant_id, 0, $2 FROM events e JOIN webhooks w ON w.tenant_id = e.tenant_id
             WHERE e.id > $1 AND e.noted_at >= w.created_at AND (w.kinds = '[]' OR w.kinds LIKE '%' || e.kind || '%')",
        );
        queue.bind(last).bind(now).execute(&mut tx).await?;
        tx.commit().await
    }

    pub(crate) async fn events(&self, tenant: &str, filter: &EventFilter, limit: u16) -> Result<Vec<Event>> {
        let (order, sandbox) = (if filter.newest_first { "DESC" } else { "ASC" }, filter.sandbox.as_ref());
        let only = if sandbox.is_some() { "AND sandbox_id = $4" } else { "" };
        let sql = format!("SELECT * FROM events WHERE tenant_id = $1 AND id > $2 {only} ORDER BY id {order} LIMIT $3");
        let select = query(AssertSqlSafe(sql)).bind(tenant).bind(i64::try_from(filter.after).unwrap_or(i64::MAX));
        let select = sandbox.into_iter().fold(select.bind(i64::from(limit)), |select, id| select.bind(id.as_str()));
        select.fetch_all(&self.readers).await?.iter().map(event).collect()
    }

    /// Deletes the events from before `time`, with their deliveries.
    pub(crate) async fn prune_events(&self, time: Timestamp) -> Result<()> {
        let sql = "DELETE FROM events WHERE id IN (SELECT id FROM events WHERE id < $1 LIMIT $2)";
        let delete = || query(sql).bind(time.as_microsecond()).bind(BATCH as i64);
        while delete().execute(&self.writer).await?.rows_affected() > 0 {}
        Ok(())
    }
}

pub(super) fn event(row: &AnyRow) -> Result<Event> {
    Ok(Event {
        id: row.number("id")?,
        kind: row.json("kind")?,
        timestamp: row.time("noted_at")?,
        data: row.json("data")?,
    })
}
