//! Moves a data directory's catalog into PostgreSQL.

use std::{fs::File, path::Path};

use futures_util::TryStreamExt;
use hotbed_protocol::Secret;
use sqlx::{AnyConnection, AssertSqlSafe, Connection, Executor, Result, Row, any::AnyRow, query, query_scalar};

use super::{Lease, MIGRATIONS, migrator, postgres, sqlite};
use crate::OpenError;

/// The most rows, and about the most bytes, of one statement.
const BATCH_ROWS: usize = 500;
const BATCH_BYTES: usize = 4 << 20;

struct Table {
    name: String,
    /// Each with whether it holds numbers. The others hold text.
    columns: Vec<(String, bool)>,
}

#[derive(Debug)]
enum Cell {
    Number(Option<i64>),
    Text(Option<String>),
}

/// How many rows a table has, and a sum of their hashes.
type Digest = (u64, u128);

/// Copies the catalog of `data_dir` into the empty database at `url` in one commit, and marks the file as moved. Every row is
/// read back and compared first. Gives their number.
pub async fn move_catalog(data_dir: &Path, url: &Secret) -> Result<u64, OpenError> {
    postgres::check_url(url).map_err(OpenError::Settings)?;
    let (path, marker) = (data_dir.join(sqlite::FILE), data_dir.join(sqlite::MOVED_FILE));
    let refused = |problem: String| Err(OpenError::Settings(problem));
    if marker.exists() {
        return refused(format!("{} has been moved already", path.display()));
    }
    File::open(&path).map_err(|source| OpenError::File { path: path.clone(), source })?;
    let mut from = AnyConnection::connect(&sqlite::url(&path)).await?;
    // The lock stays until the connection closes, and cannot be had while another is open.
    if let Err(error) = from.execute("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT").await {
        return refused(format!("{} is in use; stop its pool manager first ({error})", path.display()));
    }
    migrator(&MIGRATIONS).run_direct(None, &mut from, false).await?;

    let lease = Lease::open(url).await?;
    let seen = lease.read().await?;
    if seen.holder.is_some() || lease.take(seen, None).await?.is_none() {
        return refused("a pool manager uses that database; give the catalog an empty one".into());
    }
    let mut to = postgres::fence(url).await?;
    let mut to = to.begin().await?;
    // A pool manager that starts meanwhile waits for the lease.
    to.execute("UPDATE lease SET beat = beat + 1").await?;
    let is_empty = query("SELECT id FROM tenants LIMIT 1").fetch_optional(&mut *to).await?.is_none();
    let mut rows = 0;
    for table in tables(&mut from).await? {
        if is_empty {
            table.copy(&mut from, &mut to).await?;
        }
        // One that has the same rows is left from a move that was cut off after its commit.
        let digest = table.digest(&mut from).await?;
        if table.digest(&mut to).await? != digest {
            return refused(match is_empty {
                true => format!("the table {} reads back differently, so nothing was moved", table.name),
                false => "that database has another catalog; give this one an empty database".into(),
            });
        }
        rows += digest.0;
    }
    to.commit().await?;
    let marked = File::create(&marker).and_then(|_| File::open(data_dir)?.sync_all());
    marked.map_err(|source| OpenError::File { path: marker, source })?;
    Ok(from.close().await.map(|()| rows)?)
}

/// In the order in which they were made, so each comes after those that it refers to.
async fn tables(from: &mut AnyConnection) -> Result<Vec<Table>> {
    let names =
        "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE '%sqlx%' AND name NOT LIKE 'sqlite%'
                 ORDER BY rowid";
    let mut tables = Vec::new();
    for name in query_scalar::<_, String>(names).fetch_all(&mut *from).await? {
        let about = query("SELECT name, type FROM pragma_table_info($1)").bind(&name).fetch_all(&mut *from).await?;
        let column = |row: &AnyRow| Ok((row.try_get(0)?, row.try_get::<&str, _>(1)? == "BIGINT"));
        tables.push(Table { columns: about.iter().map(column).collect::<Result<_>>()?, name });
    }
    Ok(tables)
}

impl Table {
    fn names(&self) -> String {
        Vec::from_iter(self.columns.iter().map(|(name, _)| name.as_str())).join(", ")
    }

    fn select(&self) -> AssertSqlSafe<String> {
        AssertSqlSafe(format!("SELECT {} FROM {}", self.names(), self.name))
    }

    fn cells(&self, row: &AnyRow) -> Result<Vec<Cell>> {
        let cell = |(place, (_, is_number)): (usize, &(String, bool))| match is_number {
            true => row.try_get(place).map(Cell::Number),
            false => row.try_get(place).map(Cell::Text),
        };
        self.columns.iter().enumerate().map(cell).collect()
    }

    async fn digest(&self, connection: &mut AnyConnection) -> Result<Digest> {
        let (mut rows, mut digest) = (query(self.select()).fetch(connection), Digest::default());
        while let Some(row) = rows.try_next().await? {
            let hash = blake3::hash(format!("{:?}", self.cells(&row)?).as_bytes());
            let hash = u128::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at]));
            digest = (digest.0 + 1, digest.1.wrapping_add(hash));
        }
        Ok(digest)
    }

    async fn copy(&self, from: &mut AnyConnection, to: &mut AnyConnection) -> Result<()> {
        let (mut rows, mut batch, mut bytes) = (query(self.select()).fetch(from), Vec::new(), 0);
        while let Some(row) = rows.try_next().await? {
            let cells = self.cells(&row)?;
            bytes +=
                cells.iter().map(|cell| if let Cell::Text(Some(text)) = cell { text.len() } else { 8 }).sum::<usize>();
            batch.push(cells);
            if batch.len() == BATCH_ROWS || bytes >= BATCH_BYTES {
                self.insert(std::mem::take(&mut batch), to).await?;
                bytes = 0;
            }
        }
        if batch.is_empty() { Ok(()) } else { self.insert(batch, to).await }
    }

    async fn insert(&self, rows: Vec<Vec<Cell>>, to: &mut AnyConnection) -> Result<()> {
        let width = self.columns.len();
        let places = |row: usize| Vec::from_iter((1..=width).map(|n| format!("${}", row * width + n))).join(", ");
        let values = Vec::from_iter((0..rows.len()).map(places)).join("), (");
        let insert = query(AssertSqlSafe(format!("INSERT INTO {} ({}) VALUES ({values})", self.name, self.names())));
        let bound = rows.into_iter().flatten().fold(insert, |insert, cell| match cell {
            Cell::Number(number) => insert.bind(number),
            Cell::Text(text) => insert.bind(text),
        });
        bound.execute(to).await.map(drop)
    }
}
