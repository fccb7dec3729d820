//! A catalog in a file of the data directory.

use std::{
    fs::{DirBuilder, OpenOptions},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, OpenOptionsExt},
    },
    path::Path,
};

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::{Executor, any::AnyPoolOptions};

use super::{Catalog, MIGRATIONS, Pool, migrator};
use crate::OpenError;

pub(super) const FILE: &str = "catalog.db";
/// Stands beside a file whose rows have gone to PostgreSQL.
pub(super) const MOVED_FILE: &str = "catalog.moved";
const SETUP: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON";

impl Catalog {
    pub(crate) async fn open(data_dir: &Path) -> Result<Self, OpenError> {
        let path = data_dir.join(FILE);
        if data_dir.join(MOVED_FILE).exists() {
            return Err(OpenError::Settings(format!(
                "the catalog in {} has been moved to PostgreSQL; set pool_manager.database_url",
                data_dir.display()
            )));
        }
        create_owner_only(&path).map_err(|source| OpenError::File { path: path.clone(), source })?;
        let url = url(&path);
        let pool = |size| {
            AnyPoolOptions::new()
                .min_connections(size)
                .max_connections(size)
                .idle_timeout(None)
                .max_lifetime(None)
                .test_before_acquire(false)
                .after_connect(|connection, _| Box::pin(async move { connection.execute(SETUP).await.map(drop) }))
                .connect(&url)
        };
        let writer = pool(1).await?;
        migrator(&MIGRATIONS).run(&writer).await?;
        let writer = Pool::sqlite(writer);
        // A connection from before a migration would prepare its first statement for the old columns.
        let catalog = Self {
            placers: writer.clone(),
            writer,
            readers: Pool::sqlite(pool(4).await?),
            journal: None,
            outbox: Default::default(),
        };
        Ok(catalog.with_first_tenants().await?)
    }
}

/// Another catalog would know none of this one's templates, tenants and keys.
pub(crate) fn check_not_left_behind(data_dir: &Path) -> Result<(), OpenError> {
    let path = data_dir.join(FILE);
    if path.exists() && !data_dir.join(MOVED_FILE).exists() {
        return Err(OpenError::Settings(format!(
            "pool_manager.database_url is set, and {} would be left behind; run `hotbed move-catalog`, or remove the file",
            path.display()
        )));
    }
    Ok(())
}

pub(super) fn url(path: &Path) -> String {
    sqlx::any::install_default_drivers();
    format!("sqlite:{}", percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC))
}

/// SQLite gives its other files the mode of this one.
fn create_owner_only(path: &Path) -> std::io::Result<()> {
    if let Some(dir) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    }
    OpenOptions::new().create(true).append(true).mode(0o600).open(path).map(drop)
}
