//! Functions' logs, and their counts by the minute.

use std::collections::BTreeMap;

use hotbed_protocol::{
    api::{FunctionLogLine, FunctionLogs},
    function::Tally,
};
use jiff::Timestamp;
use sqlx::{Result, Row, query};

use super::{Catalog, Columns, pool::Connection, to_json};

/// How many lines of each function are kept, at least.
const KEPT_LINES: i64 = 10_000;
/// The most lines in one row.
const BATCH: usize = 200;

impl Catalog {
    /// Adds lines and counts, each for the version of a function, in one commit. A deleted function gets nothing.
    pub(crate) async fn add_activity(
        &self,
        minute: Timestamp,
        all: &[(String, u32, Vec<FunctionLogLine>, Tally)],
    ) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for (id, version, lines, tally) in all {
            if !lines.is_empty() {
                add_lines(&mut tx, id, lines).await?;
            }
            if *tally != Tally::default() {
                add_tally(&mut tx, id, *version, minute, tally).await?;
            }
        }
        tx.commit().await
    }

    /// Up to `most` lines: from the one that `from` counts, or else the last.
    pub(crate) async fn function_logs(&self, id: &str, from: Option<u64>, most: u16) -> Result<FunctionLogs> {
        let mut tx = self.readers.begin().await?;
        let (end, most) = (line_count(&mut tx, id).await?, i64::from(most));
        let oldest = query("SELECT COALESCE(MIN(first_line), 0) FROM function_logs WHERE function_id = $1").bind(id);
        let oldest: i64 = oldest.fetch_one(&mut tx).await?.try_get(0)?;
        let start = from.map_or(end - most, |from| from.try_into().unwrap_or(end)).clamp(oldest, end);
        let places = start..end.min(start + most);
        let select = query(
            "SELECT first_line, lines FROM function_logs WHERE function_id = $1 AND next_line > $2 AND first_line < $3
             ORDER BY next_line",
        );
        let mut lines = Vec::new();
        for row in select.bind(id).bind(places.start).bind(places.end).fetch_all(&mut tx).await? {
            let batch = (row.try_get::<i64, _>("first_line")?..).zip(row.json::<Vec<FunctionLogLine>>("lines")?);
            lines.extend(batch.filter(|(place, _)| places.contains(place)).map(|(_, line)| line));
        }
        tx.commit().await.map(|()| FunctionLogs { lines, next: places.end.unsigned_abs() })
    }

    /// By the minute from `since` on, of one version or of all.
    pub(crate) async fn tallies(
        &self,
        id: &str,
        version: Option<u32>,
        since: Timestamp,
    ) -> Result<BTreeMap<Timestamp, Tally>> {
        let select = query(
            "SELECT minute, tally FROM function_minutes WHERE function_id = $1 AND minute >= $2 AND $3 IN (0, version)",
        );
        let select = select.bind(id).bind(since.as_microsecond()).bind(i64::from(version.unwrap_or(0)));
        let mut minutes = BTreeMap::<_, Tally>::new();
        for row in select.fetch_all(&self.readers).await? {
            *minutes.entry(row.time("minute")?).or_default() += &row.json("tally")?;
        }
        Ok(minutes)
    }

    pub(crate) async fn prune_tallies(&self, before: Timestamp) -> Result<()> {
        query("DELETE FROM function_minutes WHERE minute < $1")
            .bind(before.as_microsecond())
            .execute(&self.writer)
            .await
            .map(drop)
    }
}

async fn line_count(tx: &mut Connection, id: &str) -> Result<i64> {
    let select = query("SELECT COALESCE(MAX(next_line), 0) FROM function_logs WHERE function_id = $1");
    select.bind(id).fetch_one(tx).await?.try_get(0)
}

async fn add_lines(tx: &mut Connection, id: &str, lines: &[FunctionLogLine]) -> Result<()> {
    let mut next = line_count(tx, id).await?;
    for batch in lines.chunks(BATCH) {
        query(
            "INSERT INTO function_logs (tenant_id, function_id, first_line, next_line, lines)
             SELECT tenant_id, id, $2, $3, $4 FROM functions WHERE id = $1",
        )
        .bind(id)
        .bind(next)
        .bind(next + batch.len() as i64)
        .bind(to_json(&batch)?)
        .execute(&mut *tx)
        .await?;
        next += batch.len() as i64;
    }
    let delete = query("DELETE FROM function_logs WHERE function_id = $1 AND next_line <= $2");
    delete.bind(id).bind(next - KEPT_LINES).execute(tx).await.map(drop)
}

async fn add_tally(tx: &mut Connection, id: &str, version: u32, minute: Timestamp, more: &Tally) -> Result<()> {
    let of = |sql| query(sql).bind(id).bind(minute.as_microsecond()).bind(i64::from(version));
    let select = of("SELECT tally FROM function_minutes WHERE function_id = $1 AND minute = $2 AND version = $3");
    let mut tally: Tally =
        select.fetch_optional(&mut *tx).await?.map(|row| row.json("tally")).transpose()?.unwrap_or_default();
    tally += more;
    let store = of("INSERT INTO function_minutes (tenant_id, function_id, minute, version, tally)
         SELECT tenant_id, id, $2, $3, $4 FROM functions WHERE id = $1
         ON CONFLICT (function_id, minute, version) DO UPDATE SET tally = $4");
    store.bind(to_json(&tally)?).execute(tx).await.map(drop)
}
