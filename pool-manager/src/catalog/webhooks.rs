//! Webhooks, and the events that each has yet to take.

use hotbed_protocol::api::{Event, Webhook};
use jiff::Timestamp;
use sqlx::{Result, Row, any::AnyRow, query};

use super::{Catalog, Columns, events::event, to_json};

/// What is needed to send to a webhook.
pub(crate) struct Receiver {
    pub(crate) id: String,
    pub(crate) tenant: String,
    pub(crate) url: String,
    pub(crate) sealed_secret: String,
}

/// How an attempt went.
pub(crate) struct Attempted {
    pub(crate) event: u64,
    /// Why it failed, and when the next is due if there is one.
    pub(crate) failure: Option<(String, Option<Timestamp>)>,
}

impl Catalog {
    /// False if the tenant has `most` already, or has been deleted.
    pub(crate) async fn add_webhook(&self, tenant: &str, new: &Webhook, sealed: &str, most: u32) -> Result<bool> {
        let insert = query(
            "INSERT INTO webhooks (id, tenant_id, url, kinds, secret, created_at)
             SELECT $1, id, $3, $4, $5, $6 FROM tenants WHERE id = $2 AND $7 > (SELECT COUNT(*) FROM webhooks WHERE tenant_id = $2)",
        );
        let insert = insert.bind(&new.webhook_id).bind(tenant).bind(&new.url).bind(to_json(&new.events)?).bind(sealed);
        let insert = insert.bind(new.created_at.as_microsecond()).bind(i64::from(most));
        Ok(insert.execute(&self.writer).await?.rows_affected() > 0)
    }

    /// Newest first, without their secrets.
    pub(crate) async fn webhooks(&self, tenant: &str) -> Result<Vec<Webhook>> {
        let select = query(
            "SELECT id, url, kinds, created_at,
                    (SELECT COUNT(due_at) FROM deliveries WHERE webhook_id = w.id) AS pending,
                    (SELECT COUNT(*) FROM deliveries WHERE webhook_id = w.id AND due_at IS NULL) AS failed,
                    COALESCE((SELECT failure FROM deliveries WHERE webhook_id = w.id AND failure IS NOT NULL
                              ORDER BY event_id DESC LIMIT 1), '') AS failure
             FROM webhooks w WHERE tenant_id = $1 ORDER BY created_at DESC, id",
        );
        let webhook = |row: &AnyRow| {
            Ok(Webhook {
                webhook_id: row.try_get("id")?,
                url: row.try_get("url")?,
                events: row.json("kinds")?,
                secret: None,
                pending: row.number("pending")?,
                failed: row.number("failed")?,
                error: Some(row.try_get::<String, _>("failure")?).filter(|failure| !failure.is_empty()),
                created_at: row.time("created_at")?,
            })
        };
        select.bind(tenant).fetch_all(&self.readers).await?.iter().map(webhook).collect()
    }

    /// False if the tenant has none with that id.
    pub(crate) async fn delete_webhook(&self, tenant: &str, id: &str) -> Result<bool> {
        let delete = query("DELETE FROM webhooks WHERE id = $1 AND tenant_id = $2").bind(id).bind(tenant);
        Ok(delete.execute(&self.writer).await?.rows_affected() > 0)
    }

    /// Makes all that a webhook has not taken due, with every attempt anew.
    pub(crate) async fn retry_deliveries(&self, tenant: &str, id: &str, now: Timestamp) -> Result<()> {
        let update = query("UPDATE deliveries SET attempts = 0, due_at = $3 WHERE webhook_id = $1 AND tenant_id = $2");
        update.bind(id).bind(tenant).bind(now.as_microsecond()).execute(&self.writer).await.map(drop)
    }

    /// Those with an event that is due, the longest waiting first.
    pub(crate) async fn receivers_with_work(&self, now: Timestamp) -> Result<Vec<Receiver>> {
        let select = query(
            "SELECT * FROM (SELECT id, tenant_id, url, secret,
                                   (SELECT MIN(due_at) FROM deliveries WHERE webhook_id = w.id) AS due_at FROM webhooks w) AS waiting
             WHERE due_at <= $1 ORDER BY due_at",
        );
        let receiver = |row: &AnyRow| {
            let (id, tenant) = (row.try_get("id")?, row.try_get("tenant_id")?);
            Ok(Receiver { id, tenant, url: row.try_get("url")?, sealed_secret: row.try_get("secret")? })
        };
        select.bind(now.as_microsecond()).fetch_all(&self.readers).await?.iter().map(receiver).collect()
    }

    /// Each with how many attempts it has had.
    pub(crate) async fn due_events(&self, webhook: &str, now: Timestamp, limit: u16) -> Result<Vec<(Event, usize)>> {
        let select = query(
            "SELECT e.*, d.attempts FROM deliveries d JOIN events e ON e.id = d.event_id
             WHERE d.webhook_id = $1 AND d.due_at <= $2 ORDER BY d.due_at, d.event_id LIMIT $3",
        );
        let rows =
            select.bind(webhook).bind(now.as_microsecond()).bind(i64::from(limit)).fetch_all(&self.readers).await?;
        rows.iter().map(|row| Ok((event(row)?, row.number("attempts")?))).collect()
    }

    pub(crate) async fn conclude_deliveries(&self, webhook: &str, attempts: &[Attempted]) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for Attempted { event, failure } in attempts {
            let bound = |sql| query(sql).bind(webhook).bind(event.cast_signed());
            let change = match failure {
                None => bound("DELETE FROM deliveries WHERE webhook_id = $1 AND event_id = $2"),
                Some((failure, due_at)) => bound(
                    "UPDATE deliveries SET attempts = attempts + 1, failure = $3, due_at = $4
                     WHERE webhook_id = $1 AND event_id = $2",
                )
                .bind(failure)
                .bind(due_at.map(Timestamp::as_microsecond)),
            };
            change.execute(&mut tx).await?;
        }
        tx.commit().await
    }
}
