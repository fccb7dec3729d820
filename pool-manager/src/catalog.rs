//! The durable record, in SQL that SQLite and PostgreSQL both accept. Only [`Catalog::open`] knows which it is.

mod access_keys;
mod activity;
mod builds;
mod functions;
mod invocations;
mod keys;
mod lookup;
mod sandboxes;
mod snapshots;
mod template;
mod templates;
mod tenants;
#[cfg(test)]
mod tests;

use std::{
    fs::{DirBuilder, OpenOptions},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, OpenOptionsExt},
    },
    path::Path,
    str::FromStr,
};

use hotbed_protocol::{
    api::Quotas,
    node::{Report, Resources},
};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::{
    AnyPool, Error, Executor, Result, Row, SqlSafeStr,
    any::{AnyPoolOptions, AnyRow},
    migrate::{Migration, MigrationType, Migrator},
    query,
};

pub(crate) use self::{
    builds::{Derivation, LogBatch},
    functions::{Function, Rollout, Version},
    invocations::{Claimed, Conclusion, NewInvocation, Stored},
    keys::Key,
    sandboxes::{Filter, IdempotencyKey, Placement, Position},
    snapshots::Publication,
    template::{Build, DEFAULT_TAG, Draft, Kind, Size, Tag, Template, Traits, Wish},
    templates::Spawns,
    tenants::Tenant,
};
use crate::OpenError;

/// The tenant of whoever runs Hotbed. It owns the nodes, the built-in templates and the first key, and its
/// keys manage the other tenants.
pub(crate) const OPERATOR: &str = "default";
const MIGRATIONS: [(&str, &str); 3] = [
    ("catalog", include_str!("../migrations/0001_catalog.sql")),
    ("builds", include_str!("../migrations/0002_builds.sql")),
    ("functions", include_str!("../migrations/0003_functions.sql")),
];
const SQLITE_SETUP: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON";

#[derive(Clone)]
pub(crate) struct Catalog {
    /// SQLite has one writer, and makes the others poll. A pool of one queues them in order instead.
    writer: AnyPool,
    readers: AnyPool,
}

impl Catalog {
    pub(crate) async fn open(path: &Path) -> Result<Self, OpenError> {
        create_owner_only(path).map_err(|source| OpenError::File { path: path.into(), source })?;
        sqlx::any::install_default_drivers();
        let url = format!("sqlite:{}", percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC));
        let pool = |size| {
            AnyPoolOptions::new()
                .min_connections(size)
                .max_connections(size)
                .idle_timeout(None)
                .max_lifetime(None)
                .test_before_acquire(false)
                .after_connect(|connection, _| {
                    Box::pin(async move { connection.execute(SQLITE_SETUP).await.map(drop) })
                })
                .connect(&url)
        };
        let writer = pool(1).await?;
        migrator(&MIGRATIONS).run(&writer).await?;
        // A connection from before a migration would prepare its first statement for the old columns.
        let catalog = Self { writer, readers: pool(4).await? };
        for name in [OPERATOR, tenants::NOBODY] {
            catalog.add_tenant(name, Quotas::default()).await?;
        }
        Ok(catalog)
    }

    pub(crate) async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }

    pub(crate) async fn put_node(&self, report: &Report) -> Result<()> {
        query(
            "INSERT INTO nodes (id, tenant_id, address, vmm, emulated, created_at) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (id) DO UPDATE SET address = $3, vmm = $4, emulated = $5",
        )
        .bind(report.node.as_str())
        .bind(OPERATOR)
        .bind(report.address.to_string())
        .bind(&report.vmm)
        .bind(i64::from(report.emulated))
        .bind(now().as_microsecond())
        .execute(&self.writer)
        .await
        .map(drop)
    }
}

fn migrator(migrations: &[(&'static str, &'static str)]) -> Migrator {
    let migrations = (1..).zip(migrations).map(|(version, &(name, sql))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    Migrator::with_migrations(migrations.collect())
}

/// The time, no finer than the catalog stores it, so that a value reads back equal.
pub(crate) fn now() -> Timestamp {
    stored(Timestamp::now())
}

/// A time as it reads back from a column.
pub(crate) fn stored(time: Timestamp) -> Timestamp {
    Timestamp::from_microsecond(time.as_microsecond()).unwrap_or(time)
}

fn to_json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::Encode(error.into()))
}

/// SQLite gives its other files the mode of this one.
fn create_owner_only(path: &Path) -> std::io::Result<()> {
    if let Some(dir) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    }
    OpenOptions::new().create(true).append(true).mode(0o600).open(path).map(drop)
}

/// Reads the columns whose Rust type is narrower than their SQL type.
trait Columns {
    fn number<T: TryFrom<i64, Error = std::num::TryFromIntError>>(&self, column: &str) -> Result<T>;
    fn parsed<T: FromStr<Err: std::error::Error + Send + Sync + 'static>>(&self, column: &str) -> Result<T>;
    fn time(&self, column: &str) -> Result<Timestamp>;
    fn flag(&self, column: &str) -> Result<bool>;
    fn nullable<T>(&self, column: &str, read: impl FnOnce(&Self, &str) -> Result<T>) -> Result<Option<T>>;
    fn json<T: serde::de::DeserializeOwned>(&self, column: &str) -> Result<T>;

    fn resources(&self) -> Result<Resources> {
        Ok(Resources {
            vcpus: self.number("vcpus")?,
            memory_mib: self.number("memory_mib")?,
            disk_mib: self.number("disk_mib")?,
        })
    }
}

impl Columns for AnyRow {
    fn number<T: TryFrom<i64, Error = std::num::TryFromIntError>>(&self, column: &str) -> Result<T> {
        self.try_get::<i64, _>(column)?.try_into().map_err(Error::decode)
    }

    fn parsed<T: FromStr<Err: std::error::Error + Send + Sync + 'static>>(&self, column: &str) -> Result<T> {
        self.try_get::<&str, _>(column)?.parse().map_err(Error::decode)
    }

    fn time(&self, column: &str) -> Result<Timestamp> {
        Timestamp::from_microsecond(self.try_get(column)?).map_err(Error::decode)
    }

    fn flag(&self, column: &str) -> Result<bool> {
        Ok(self.try_get::<i64, _>(column)? != 0)
    }

    fn nullable<T>(&self, column: &str, read: impl FnOnce(&Self, &str) -> Result<T>) -> Result<Option<T>> {
        let null = sqlx::ValueRef::is_null(&self.try_get_raw(column)?);
        if null { Ok(None) } else { read(self, column).map(Some) }
    }

    fn json<T: serde::de::DeserializeOwned>(&self, column: &str) -> Result<T> {
        serde_json::from_str(self.try_get(column)?).map_err(Error::decode)
    }
}
