//! Asynchronous invocations, from their acknowledgement to their result.

use hotbed_protocol::{
    api::{Attempt, Invocation, InvocationStatus},
    function::{Message, Outcome},
};
use jiff::Timestamp;
use sqlx::{AssertSqlSafe, Error, Result, Row, any::AnyRow, query};

use super::{Catalog, Columns, Position, now, pool::Connection, to_json};

/// All but the request and the result, which may be large.
const SHOWN: &str = "id, status, schedule, attempts, due_at, created_at";

pub(crate) struct NewInvocation<'a> {
    pub(crate) function_id: &'a str,
    pub(crate) version: Option<u32>,
    pub(crate) schedule: Option<&'a str>,
    pub(crate) idempotency_key: Option<&'a str>,
    pub(crate) message: &'a Message,
    pub(crate) attempts: u32,
    pub(crate) expires_at: Timestamp,
    /// It is not stored if its function has this many that have not ended.
    pub(crate) most_pending: u32,
}

/// What became of a [`NewInvocation`].
pub(crate) enum Stored {
    /// It is new, or is the one that has its key and the same request.
    As(Invocation),
    /// Its key was used for another request.
    Mismatch,
    Full,
}

/// One that is marked as running.
pub(crate) struct Claimed {
    pub(crate) id: String,
    pub(crate) function_id: String,
    pub(crate) version: Option<u32>,
    pub(crate) message: Message,
    pub(crate) attempts: Vec<Attempt>,
    pub(crate) attempts_left: u32,
    pub(crate) expires_at: Timestamp,
}

/// What follows an attempt.
pub(crate) enum Conclusion {
    Again(Timestamp),
    Succeeded,
    Failed,
}

impl Catalog {
    pub(crate) async fn add_invocation(&self, new: &NewInvocation<'_>) -> Result<Stored> {
        let mut tx = self.writer.begin().await?;
        let stored = add_invocation(&mut tx, new).await?;
        tx.commit().await.map(|()| stored)
    }

    /// The ids of the functions that have one due.
    pub(crate) async fn functions_with_work(&self, now: Timestamp) -> Result<Vec<String>> {
        let select = query(
            "SELECT DISTINCT function_id FROM invocations WHERE ended_at IS NULL AND status = 'queued' AND due_at <= $1",
        );
        select.bind(now.as_microsecond()).fetch_all(&self.readers).await?.iter().map(|row| row.try_get(0)).collect()
    }

    /// Marks as running up to `most` of a function's that are due, from the one that has been for longest.
    pub(crate) async fn claim_invocations(&self, function_id: &str, most: u32, now: Timestamp) -> Result<Vec<Claimed>> {
        let update = query(
            "UPDATE invocations SET status = 'running' WHERE status = 'queued' AND id IN (
                 SELECT id FROM invocations WHERE ended_at IS NULL AND status = 'queued' AND function_id = $1 AND due_at <= $2
                 ORDER BY due_at LIMIT $3)
             RETURNING *",
        );
        let update = update.bind(function_id).bind(now.as_microsecond()).bind(i64::from(most));
        update.fetch_all(&self.writer).await?.iter().map(claimed).collect()
    }

    pub(crate) async fn running_invocations(&self) -> Result<Vec<Claimed>> {
        let select = query("SELECT * FROM invocations WHERE ended_at IS NULL AND status = 'running'");
        select.fetch_all(&self.readers).await?.iter().map(claimed).collect()
    }

    /// Stores the attempts of one that was running, and the program's reply if it gave one.
    pub(crate) async fn conclude(&self, it: &Claimed, next: &Conclusion, reply: Option<&Outcome>) -> Result<()> {
        let (status, due_at, ended_at) = match next {
            Conclusion::Again(due_at) => ("queued", *due_at, None),
            Conclusion::Succeeded => ("succeeded", now(), Some(now())),
            Conclusion::Failed => ("failed", now(), Some(now())),
        };
        query(
            "UPDATE invocations SET status = $2, due_at = $3, ended_at = $4, attempts = $5, attempts_left = $6,
                                    result = COALESCE($7, result)
             WHERE id = $1 AND status = 'running'",
        )
        .bind(&it.id)
        .bind(status)
        .bind(due_at.as_microsecond())
        .bind(ended_at.map(|at| at.as_microsecond()))
        .bind(to_json(&it.attempts)?)
        .bind(i64::from(it.attempts_left))
        .bind(reply.map(to_json).transpose()?)
        .execute(&self.writer)
        .await
        .map(drop)
    }

    pub(crate) async fn invocation(&self, function_id: &str, id: &str) -> Result<Option<Invocation>> {
        let select =
            query(AssertSqlSafe(format!("SELECT {SHOWN} FROM invocations WHERE function_id = $1 AND id = $2")));
        select.bind(function_id).bind(id).fetch_optional(&self.readers).await?.as_ref().map(shown).transpose()
    }

    pub(crate) async fn result(&self, function_id: &str, id: &str) -> Result<Option<Outcome>> {
        let select = query("SELECT result FROM invocations WHERE function_id = $1 AND id = $2 AND result IS NOT NULL");
        select.bind(function_id).bind(id).fetch_optional(&self.readers).await?.map(|row| row.json("result")).transpose()
    }

    /// Newest first.
    pub(crate) async fn invocations(
        &self,
        function_id: &str,
        status: Option<InvocationStatus>,
        after: Option<&Position>,
        most: u32,
    ) -> Result<Vec<Invocation>> {
        let select = query(AssertSqlSafe(format!(
            "SELECT {SHOWN} FROM invocations
             WHERE function_id = $1 AND ($2 = '' OR status = $2) AND (created_at < $3 OR (created_at = $3 AND id < $4))
             ORDER BY created_at DESC, id DESC LIMIT $5"
        )));
        let (status, (before, id)) =
            (serde_json::json!(status), after.map_or((i64::MAX, ""), |Position(at, id)| (at.as_microsecond(), id)));
        let select = select.bind(function_id).bind(status.as_str().unwrap_or_default()).bind(before).bind(id);
        select.bind(i64::from(most)).fetch_all(&self.readers).await?.iter().map(shown).collect()
    }

    /// Queues one that has failed. False if it has not.
    pub(crate) async fn requeue(
        &self,
        function_id: &str,
        id: &str,
        attempts: u32,
        expires_at: Timestamp,
    ) -> Result<bool> {
        let update = query(
            "UPDATE invocations SET status = 'queued', ended_at = NULL, due_at = $3, attempts_left = $4, expires_at = $5
             WHERE function_id = $1 AND id = $2 AND status = 'failed'",
        );
        let update = update.bind(function_id).bind(id).bind(now().as_microsecond()).bind(i64::from(attempts));
        Ok(update.bind(expires_at.as_microsecond()).execute(&self.writer).await?.rows_affected() > 0)
    }

    /// False if it is running.
    pub(crate) async fn delete_invocation(&self, function_id: &str, id: &str) -> Result<bool> {
        let delete = query("DELETE FROM invocations WHERE function_id = $1 AND id = $2 AND status <> 'running'");
        Ok(delete.bind(function_id).bind(id).execute(&self.writer).await?.rows_affected() > 0)
    }

    /// Deletes those that ended before a time, and beyond each function's newest `most` that succeeded and that failed.
    pub(crate) async fn prune_invocations(&self, ended_before: Timestamp, most: u32) -> Result<()> {
        query("DELETE FROM invocations WHERE ended_at < $1")
            .bind(ended_before.as_microsecond())
            .execute(&self.writer)
            .await?;
        let crowded = query(
            "SELECT function_id, status FROM invocations WHERE status IN ('succeeded', 'failed')
             GROUP BY function_id, status HAVING COUNT(*) > $1",
        );
        for row in crowded.bind(i64::from(most)).fetch_all(&self.readers).await? {
            query(
                "DELETE FROM invocations WHERE function_id = $1 AND status = $2 AND created_at <= (
                     SELECT created_at FROM invocations WHERE function_id = $1 AND status = $2
                     ORDER BY created_at DESC LIMIT 1 OFFSET $3)",
            )
            .bind(row.try_get::<&str, _>("function_id")?)
            .bind(row.try_get::<&str, _>("status")?)
            .bind(i64::from(most))
            .execute(&self.writer)
            .await?;
        }
        Ok(())
    }
}

pub(super) async fn add_invocation(tx: &mut Connection, new: &NewInvocation<'_>) -> Result<Stored> {
    let (message, version) = (to_json(new.message)?, new.version.map(i64::from));
    if let Some(key) = new.idempotency_key {
        let select = query("SELECT * FROM invocations WHERE function_id = $1 AND idempotency_key = $2");
        if let Some(row) = select.bind(new.function_id).bind(key).fetch_optional(&mut *tx).await? {
            let is_same =
                row.try_get::<&str, _>("message")? == message && row.try_get::<Option<i64>, _>("version")? == version;
            return Ok(if is_same { Stored::As(shown(&row)?) } else { Stored::Mismatch });
        }
    }
    let insert = query(AssertSqlSafe(format!(
        "INSERT INTO invocations (id, tenant_id, function_id, status, version, schedule, idempotency_key, attempts,
                                  attempts_left, due_at, expires_at, created_at, message)
         SELECT $1, tenant_id, id, 'queued', $3, $4, $5, '[]', $6, $7, $8, $7, $9 FROM functions WHERE id = $2
         AND $10 > (SELECT COUNT(*) FROM invocations WHERE function_id = $2 AND status IN ('queued', 'running'))
         RETURNING {SHOWN}"
    )))
    .bind(uuid::Uuid::new_v4().to_string())
    .bind(new.function_id)
    .bind(version)
    .bind(new.schedule)
    .bind(new.idempotency_key)
    .bind(i64::from(new.attempts))
    .bind(now().as_microsecond())
    .bind(new.expires_at.as_microsecond())
    .bind(message)
    .bind(i64::from(new.most_pending));
    insert.fetch_all(tx).await?.first().map_or(Ok(Stored::Full), |row| shown(row).map(Stored::As))
}

fn shown(row: &AnyRow) -> Result<Invocation> {
    let status = serde_json::from_value(row.try_get::<&str, _>("status")?.into()).map_err(Error::decode)?;
    Ok(Invocation {
        invocation_id: row.try_get("id")?,
        status,
        schedule: row.try_get("schedule")?,
        attempts: row.json("attempts")?,
        due_at: (status == InvocationStatus::Queued).then(|| row.time("due_at")).transpose()?,
        created_at: row.time("created_at")?,
    })
}

fn claimed(row: &AnyRow) -> Result<Claimed> {
    Ok(Claimed {
        id: row.try_get("id")?,
        function_id: row.try_get("function_id")?,
        version: row.nullable("version", Columns::number)?,
        message: row.json("message")?,
        attempts: row.json("attempts")?,
        attempts_left: row.number("attempts_left")?,
        expires_at: row.time("expires_at")?,
    })
}
