//! The one row that says which pool manager decides. It has no time in it, so no two clocks have to agree.
//!
//! Its table is no migration's, since only its holder may migrate.

use std::net::SocketAddr;

use hotbed_protocol::Secret;
use sqlx::{Connection, Executor, Result, Row, query};

use super::{
    Columns,
    pool::{Pool, STATEMENT_TIMEOUT, within},
    postgres,
};

/// Two that make the table at once would collide, whatever IF NOT EXISTS says.
const CREATE: &str = "
    SET LOCAL client_min_messages = warning;
    SELECT 1 FROM pg_advisory_xact_lock(1752134754, 1);
    CREATE TABLE IF NOT EXISTS lease (id BIGINT PRIMARY KEY, term BIGINT NOT NULL, beat BIGINT NOT NULL, holder TEXT);
    INSERT INTO lease VALUES (1, 0, 0, NULL) ON CONFLICT DO NOTHING";

pub(crate) struct Lease(Pool);

/// The lease at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Seen {
    /// Counts its holders.
    term: i64,
    /// Counts its renewals.
    beat: i64,
    /// Where its holder listens.
    pub(crate) holder: Option<SocketAddr>,
}

impl Lease {
    pub(crate) async fn open(url: &Secret) -> Result<Self> {
        let mut connection = postgres::connect(url).await?;
        within(Some(STATEMENT_TIMEOUT), async { connection.execute(CREATE).await.and(connection.close().await) })
            .await?;
        // One may hang on a server that has gone.
        postgres::pool(url, 3).map(Self)
    }

    pub(crate) async fn read(&self) -> Result<Seen> {
        let row = query("SELECT term, beat, holder FROM lease").fetch_one(&self.0).await?;
        Ok(Seen {
            term: row.try_get("term")?,
            beat: row.try_get("beat")?,
            holder: row.nullable("holder", Columns::parsed)?,
        })
    }

    /// Gives the new term, unless the lease has changed since it was `seen`.
    pub(crate) async fn take(&self, seen: Seen, holder: Option<SocketAddr>) -> Result<Option<i64>> {
        let update = query("UPDATE lease SET term = term + 1, holder = $3 WHERE term = $1 AND beat = $2");
        let update = update.bind(seen.term).bind(seen.beat).bind(holder.map(|address| address.to_string()));
        Ok((update.execute(&self.0).await?.rows_affected() > 0).then_some(seen.term + 1))
    }

    /// False if another has taken it.
    pub(crate) async fn renew(&self, term: i64) -> Result<bool> {
        let update = query("UPDATE lease SET beat = beat + 1 WHERE term = $1").bind(term);
        Ok(update.execute(&self.0).await?.rows_affected() > 0)
    }

    pub(crate) async fn release(&self, term: i64) -> Result<()> {
        query("UPDATE lease SET holder = NULL WHERE term = $1").bind(term).execute(&self.0).await.map(drop)
    }
}
