//! The hashes of API keys. A key that is revoked has no row.

use std::sync::Arc;

use jiff::Timestamp;
use sqlx::{Result, Row, any::AnyRow, query};

use super::{Catalog, Columns, pool::Connection};

#[derive(Debug)]
pub(crate) struct Key {
    pub(crate) id: String,
    pub(crate) hash: String,
    pub(crate) tenant: Arc<str>,
    pub(crate) name: String,
    pub(crate) ends_with: String,
    /// The id of the key that made it. Only the key of the data directory has none.
    pub(crate) created_by: Option<String>,
    pub(crate) created_at: Timestamp,
}

impl Catalog {
    pub(crate) async fn keys(&self) -> Result<Vec<Key>> {
        query("SELECT * FROM api_keys").fetch_all(&self.readers).await?.iter().map(key).collect()
    }

    pub(crate) async fn add_key(&self, key: &Key) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        insert(&mut tx, key).await?;
        tx.commit().await
    }

    /// Makes this the key of the data directory, and revokes the one that was.
    pub(crate) async fn replace_owner_key(&self, key: &Key) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        query(
            "INSERT INTO retired_keys (hash, tenant_id) SELECT hash, tenant_id FROM api_keys WHERE created_by IS NULL
             ON CONFLICT DO NOTHING",
        )
        .execute(&mut tx)
        .await?;
        query("DELETE FROM api_keys WHERE created_by IS NULL OR hash = $1").bind(&key.hash).execute(&mut tx).await?;
        insert(&mut tx, key).await?;
        tx.commit().await
    }

    /// Whether the key of a data directory has been replaced.
    pub(crate) async fn is_retired(&self, hash: &str) -> Result<bool> {
        let select = query("SELECT hash FROM retired_keys WHERE hash = $1").bind(hash);
        Ok(select.fetch_optional(&self.readers).await?.is_some())
    }

    pub(crate) async fn delete_key(&self, id: &str) -> Result<()> {
        query("DELETE FROM api_keys WHERE id = $1").bind(id).execute(&self.writer).await.map(drop)
    }
}

async fn insert(connection: &mut Connection, key: &Key) -> Result<()> {
    query(
        "INSERT INTO api_keys (id, hash, tenant_id, name, ends_with, created_by, created_at)
         VALUES ($1, $2, $3, $4, $5, $6, $7)",
    )
    .bind(&key.id)
    .bind(&key.hash)
    .bind(&*key.tenant)
    .bind(&key.name)
    .bind(&key.ends_with)
    .bind(key.created_by.as_deref())
    .bind(key.created_at.as_microsecond())
    .execute(connection)
    .await
    .map(drop)
}

fn key(row: &AnyRow) -> Result<Key> {
    Ok(Key {
        id: row.try_get("id")?,
        hash: row.try_get("hash")?,
        tenant: row.try_get::<&str, _>("tenant_id")?.into(),
        name: row.try_get("name")?,
        ends_with: row.try_get("ends_with")?,
        created_by: row.try_get("created_by")?,
        created_at: row.time("created_at")?,
    })
}
