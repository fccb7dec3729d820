//! A catalog in PostgreSQL, which only the pool manager of the newest term can reach.
//!
//! Each connection first takes a shared lock, and then looks whether its term is the lease's. A new holder first raises
//! the term, and then ends the connections that have the lock. So at least one of the two sees the other.

use std::time::Duration;

use hotbed_protocol::Secret;
use sqlx::{AnyConnection, Connection, Error, Executor, Result, any::AnyPoolOptions, query};

use super::{Catalog, MIGRATIONS, journal::Journal, migrator};
use crate::OpenError;

const PLACERS: u32 = 16;
const READERS: u32 = 16;
pub(super) const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection that has been idle for this long is tried before it is used, since the server may have restarted.
const TRUSTED_FOR: Duration = Duration::from_millis(500);
/// The lock's key is that of the lease's table, so clusters in two schemas do not meet.
const JOIN: &str = "SET synchronous_commit = on; SELECT 1 FROM pg_advisory_lock_shared('lease'::regclass::oid::bigint)";
const FENCE: &str = "
    SELECT COUNT(pg_terminate_backend(pid)) FROM pg_locks
    WHERE locktype = 'advisory' AND classid = 0 AND objid = 'lease'::regclass::oid AND objsubid = 1
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
    SET lock_timeout = '30s';
    SELECT 1 FROM pg_advisory_xact_lock('lease'::regclass::oid::bigint)";

/// Says what is wrong with a URL. That may hold a password, and is never quoted.
pub(crate) fn check_url(url: &Secret) -> Result<(), String> {
    let is_postgres = ["postgres://", "postgresql://"].iter().any(|scheme| url.expose().starts_with(scheme));
    if is_postgres && url.expose().parse::<sqlx::postgres::PgConnectOptions>().is_ok() {
        return Ok(());
    }
    Err("pool_manager.database_url must look like postgres://USER:PASSWORD@HOST:5432/DATABASE".into())
}

impl Catalog {
    /// For the holder of the lease. Once this returns, no earlier holder reads or writes again.
    pub(crate) async fn open_shared(url: &Secret, term: i64) -> Result<Self, OpenError> {
        fence(url).await?.close().await?;
        let pool = |size| {
            pool_options(size)
                .after_connect(move |connection, _| Box::pin(join(connection, term)))
                .connect_lazy(url.expose())
        };
        let journal = Some(Journal::new(term).into());
        let catalog = Self {
            writer: pool(1)?,
            placers: pool(PLACERS)?,
            readers: pool(READERS)?,
            journal,
            outbox: Default::default(),
        };
        Ok(catalog.with_first_tenants().await?)
    }
}

/// Shuts the earlier holders out, and brings the schema up to date.
pub(super) async fn fence(url: &Secret) -> Result<AnyConnection, OpenError> {
    let mut connection = AnyConnection::connect(url.expose()).await?;
    connection.execute(FENCE).await?;
    migrator(&MIGRATIONS).run_direct(None, &mut connection, false).await?;
    Ok(connection)
}

pub(super) fn pool_options(size: u32) -> AnyPoolOptions {
    sqlx::any::install_default_drivers();
    let options = AnyPoolOptions::new().max_connections(size).acquire_timeout(ACQUIRE_TIMEOUT);
    options.test_before_acquire(false).before_acquire(|connection, about| {
        Box::pin(async move { Ok(about.idle_for < TRUSTED_FOR || connection.ping().await.is_ok()) })
    })
}

async fn join(connection: &mut AnyConnection, term: i64) -> Result<()> {
    connection.execute(JOIN).await?;
    let current = query("SELECT term FROM lease WHERE term = $1").bind(term).fetch_optional(connection).await?;
    current.map(drop).ok_or_else(|| Error::Io(std::io::Error::other("another pool manager has taken the lease")))
}
