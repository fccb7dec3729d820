//! The keys that sign calls of Lambda's API.

use hotbed_protocol::api::AccessKey;
use sqlx::{Result, Row, query};

use super::{Catalog, Columns};

impl Catalog {
    /// False if the tenant has `most` already, or has been deleted.
    pub(crate) async fn add_access_key(&self, tenant: &str, key: &AccessKey, sealed: &str, most: u32) -> Result<bool> {
        let insert = query(
            "INSERT INTO access_keys (id, tenant_id, name, secret, created_at)
             SELECT $1, id, $3, $4, $5 FROM tenants WHERE id = $2 AND $6 > (SELECT COUNT(*) FROM access_keys WHERE tenant_id = $2)",
        );
        let insert = insert.bind(&key.access_key_id).bind(tenant).bind(&key.name).bind(sealed);
        let insert = insert.bind(key.created_at.as_microsecond()).bind(i64::from(most));
        Ok(insert.execute(&self.writer).await?.rows_affected() > 0)
    }

    /// Newest first, without their secrets.
    pub(crate) async fn access_keys(&self, tenant: &str) -> Result<Vec<AccessKey>> {
        let select =
            query("SELECT id, name, created_at FROM access_keys WHERE tenant_id = $1 ORDER BY created_at DESC, id");
        let rows = select.bind(tenant).fetch_all(&self.readers).await?;
        let key = |row: &sqlx::any::AnyRow| {
            let (access_key_id, name, created_at) = (row.try_get("id")?, row.try_get("name")?, row.time("created_at")?);
            Ok(AccessKey { access_key_id, secret_access_key: None, name, created_at })
        };
        rows.iter().map(key).collect()
    }

    /// Its tenant, and its encrypted secret.
    pub(crate) async fn access_key(&self, id: &str) -> Result<Option<(String, String)>> {
        let row = query("SELECT tenant_id, secret FROM access_keys WHERE id = $1")
            .bind(id)
            .fetch_optional(&self.readers)
            .await?;
        row.map(|row| Ok((row.try_get("tenant_id")?, row.try_get("secret")?))).transpose()
    }

    /// False if the tenant has none with that id.
    pub(crate) async fn delete_access_key(&self, tenant: &str, id: &str) -> Result<bool> {
        let delete = query("DELETE FROM access_keys WHERE id = $1 AND tenant_id = $2").bind(id).bind(tenant);
        Ok(delete.execute(&self.writer).await?.rows_affected() > 0)
    }
}
