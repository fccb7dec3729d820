//! The durable record, in SQL that SQLite and PostgreSQL both accept. Only what needs a cluster knows which it is.

mod access_keys;
mod activity;
mod adoption;
mod builds;
mod checkpoints;
mod cluster;
mod events;
mod functions;
mod invocations;
mod journal;
mod keys;
mod lease;
mod lookup;
mod moves;
mod nodes;
mod pool;
mod postgres;
mod sandboxes;
mod snapshots;
mod sqlite;
mod template;
mod templates;
mod tenants;
#[cfg(test)]
mod tests;
mod transfer;
mod webhooks;

use std::{str::FromStr, sync::Arc};

use hotbed_protocol::{api::Quotas, node::Resources};
use jiff::Timestamp;
use sqlx::{
    Error, Result, Row, SqlSafeStr,
    any::AnyRow,
    migrate::{Migration, MigrationType, Migrator},
};

use self::pool::Pool;
pub use self::transfer::move_catalog;
pub(crate) use self::{
    builds::{Derivation, LogBatch},
    checkpoints::Checkpoint,
    cluster::{Cluster, Origin},
    events::EventFilter,
    functions::{Function, Rollout, Version},
    invocations::{Claimed, Conclusion, NewInvocation, Stored},
    keys::Key,
    lease::{Lease, Seen},
    nodes::{NodeRecord, Standing},
    postgres::check_url,
    sandboxes::{Filter, IdempotencyKey, Placement, Position},
    snapshots::Publication,
    sqlite::check_not_left_behind,
    template::{Build, DEFAULT_TAG, Draft, Kind, Size, Tag, Template, Traits, Wish},
    templates::Spawns,
    tenants::Tenant,
    webhooks::{Attempted, Receiver},
};

/// The tenant of whoever runs Hotbed. It owns the nodes, the built-in templates and the first key, and its
/// keys manage the other tenants.
pub(crate) const OPERATOR: &str = "default";
const MIGRATIONS: [(&str, &str); 6] = [
    ("catalog", include_str!("../migrations/0001_catalog.sql")),
    ("builds", include_str!("../migrations/0002_builds.sql")),
    ("functions", include_str!("../migrations/0003_functions.sql")),
    ("cluster", include_str!("../migrations/0004_cluster.sql")),
    ("events", include_str!("../migrations/0005_events.sql")),
    ("identity", include_str!("../migrations/0006_identity.sql")),
];

#[derive(Clone)]
pub(crate) struct Catalog {
    /// One connection, so that the changes which go through it come one after the other.
    writer: Pool,
    /// For changes to sandboxes, which lock their rows. SQLite has one writer and makes others poll, so there it is the
    /// same connection.
    placers: Pool,
    readers: Pool,
    /// Only one in PostgreSQL has it.
    journal: Option<Arc<journal::Journal>>,
    outbox: Arc<events::Outbox>,
}

impl Catalog {
    /// Whether it is in PostgreSQL, and so outlives any one node.
    pub(crate) fn is_shared(&self) -> bool {
        self.journal.is_some()
    }

    pub(crate) async fn close(&self) {
        self.readers.close().await;
        self.placers.close().await;
        self.writer.close().await;
    }

    async fn with_first_tenants(self) -> Result<Self> {
        for name in [OPERATOR, tenants::NOBODY] {
            self.add_tenant(name, Quotas::default()).await?;
        }
        Ok(self)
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
