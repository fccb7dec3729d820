//! A catalog in PostgreSQL, which only the pool manager of the newest term can change.
//!
//! Each write first takes a shared lock, and then looks whether its term is the lease's. A new holder first raises the
//! term, and then ends the transactions that have the lock. So at least one of the two sees the other.

use std::time::Duration;

use hotbed_protocol::Secret;
use sqlx::{AnyConnection, Connection, Executor, Result, any::AnyPoolOptions};

use super::{
    Catalog, MIGRATIONS,
    journal::Journal,
    migrator,
    pool::{Pool, STATEMENT_TIMEOUT, within},
};
use crate::OpenError;

const PLACERS: u32 = 16;
const READERS: u32 = 16;
const PING_TIMEOUT: Duration = Duration::from_millis(500);
const FENCE_TIMEOUT: Duration = Duration::from_secs(40);
/// A migration may rewrite a large table.
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(600);
/// A connection that has been idle for this long is tried before it is used, since the server may have restarted.
const TRUSTED_FOR: Duration = Duration::from_millis(500);
/// The lock's key is that of the lease's table, so clusters in two schemas do not meet.
const FENCE: &str = "
    SELECT COUNT(pg_terminate_backend(pid)) FROM pg_locks
    WHERE locktype = 'advisory' AND classid = 0 AND objid = 'lease'::regclass::oid AND objsubid = 1
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
    SET LOCAL lock_timeout = '30s';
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
    /// For the holder of the lease. Once this returns, no earlier holder writes again.
    pub(crate) async fn open_shared(url: &Secret, term: i64) -> Result<Self, OpenError> {
        within(Some(STATEMENT_TIMEOUT), fence(url).await?.close()).await?;
        let journal = Some(Journal::new(term).into());
        let catalog = Self {
            writer: pool(url, 1)?.fenced(term),
            placers: pool(url, PLACERS)?.fenced(term),
            readers: pool(url, READERS)?,
            journal,
            outbox: Default::default(),
        };
        Ok(catalog.with_first_tenants().await?)
    }
}

/// Shuts the earlier holders out, and brings the schema up to date.
pub(super) async fn fence(url: &Secret) -> Result<AnyConnection, OpenError> {
    let mut connection = connect(url).await?;
    within(Some(FENCE_TIMEOUT), connection.execute(FENCE)).await?;
    let mut migrator = migrator(&MIGRATIONS);
    // Only the holder of the lease migrates, and a session's lock would be left behind in a pooler.
    migrator.set_locking(false);
    within(Some(MIGRATION_TIMEOUT), async { Ok(migrator.run_direct(None, &mut connection, false).await) }).await??;
    Ok(connection)
}

/// A pool would hide why it cannot connect.
pub(super) async fn connect(url: &Secret) -> Result<AnyConnection> {
    sqlx::any::install_default_drivers();
    within(Some(STATEMENT_TIMEOUT), AnyConnection::connect(url.expose())).await
}

pub(super) fn pool(url: &Secret, size: u32) -> Result<Pool> {
    let options = AnyPoolOptions::new().max_connections(size).acquire_timeout(STATEMENT_TIMEOUT);
    let options = options.test_before_acquire(false).before_acquire(|connection, about| {
        Box::pin(async move {
            if about.idle_for >= TRUSTED_FOR {
                within(Some(PING_TIMEOUT), connection.ping()).await?;
            }
            Ok(true)
        })
    });
    Ok(Pool::postgres(options.connect_lazy(url.expose())?))
}
