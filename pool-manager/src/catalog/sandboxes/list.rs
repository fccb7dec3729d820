//! Pages of a tenant's sandboxes.

use hotbed_protocol::api::Snapshot;
use jiff::Timestamp;
use sqlx::{AssertSqlSafe, Result, query};

use super::{sandbox, state};
use crate::{catalog::Catalog, sandbox::Sandbox};

/// A place in a list that is ordered by time, and then by id.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position(pub(crate) Timestamp, pub(crate) String);

impl Position {
    pub(crate) fn of_snapshot(snapshot: &Snapshot) -> Self {
        Self(snapshot.created_at, format!("{}{}", snapshot.build_id, snapshot.snapshot_id))
    }
}

/// Which sandboxes to list.
#[derive(Debug, Clone, Default)]
pub(crate) struct Filter {
    pub(crate) metadata: Vec<(String, String)>,
    pub(crate) paused: Option<bool>,
    pub(crate) template_id: Option<String>,
    pub(crate) build_id: Option<String>,
    /// Inclusive.
    pub(crate) started_after: Option<Timestamp>,
    pub(crate) oldest_first: bool,
    /// The last entry of the page before.
    pub(crate) after: Option<Position>,
}

impl Catalog {
    /// A tenant's sandboxes that are not gone.
    pub(crate) async fn list(&self, tenant: &str, filter: &Filter, limit: u32, now: Timestamp) -> Result<Vec<Sandbox>> {
        let (order, beyond, start) = if filter.oldest_first { ("ASC", ">", i64::MIN) } else { ("DESC", "<", i64::MAX) };
        let mut sql = placed!(
            "s.*, p.node_id, p.snapshot_id",
            "WHERE s.tenant_id = $1 AND s.ended_at IS NULL AND (s.gone_at IS NULL OR s.gone_at > $2)
             AND s.started_at >= $3 AND s.template_id = COALESCE($4, s.template_id)
             AND s.build_id = COALESCE($5, s.build_id) AND s.state = COALESCE($9, s.state)"
        )
        .to_owned();
        for n in 0..filter.metadata.len() {
            let pair = format!("name = ${} AND value = ${}", 2 * n + 10, 2 * n + 11);
            sql += &format!(" AND EXISTS (SELECT 1 FROM sandbox_labels WHERE sandbox_id = s.id AND {pair})");
        }
        sql += &format!(" AND (s.started_at, s.id) {beyond} ($6, $7)");
        sql += &format!(" ORDER BY s.started_at {order}, s.id {order} LIMIT $8");
        let select = query(AssertSqlSafe(sql))
            .bind(tenant)
            .bind(now.as_microsecond())
            .bind(filter.started_after.map_or(i64::MIN, Timestamp::as_microsecond))
            .bind(filter.template_id.as_deref())
            .bind(filter.build_id.as_deref())
            .bind(filter.after.as_ref().map_or(start, |after| after.0.as_microsecond()))
            .bind(filter.after.as_ref().map_or("", |after| &after.1))
            .bind(i64::from(limit))
            .bind(filter.paused.map(state));
        let select = filter.metadata.iter().fold(select, |select, (name, value)| select.bind(name).bind(value));
        select.fetch_all(&self.readers).await?.iter().map(sandbox).collect()
    }
}
