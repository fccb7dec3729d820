//! Tenants and their keys.

use hotbed_protocol::api::{ChangeTenant, Key, NewKey, NewTenant, QuotaChanges, Tenant};
use reqwest::Method;

use crate::{
    Client, Error,
    http::{json, send},
};

impl Client {
    /// Makes a tenant, which has no key yet.
    pub async fn create_tenant(&self, new: &NewTenant) -> Result<Tenant, Error> {
        json(send(self.call(Method::POST, &["tenants"]).json(new)).await?).await
    }

    /// Every tenant, newest first.
    pub async fn tenants(&self) -> Result<Vec<Tenant>, Error> {
        self.pages(&["tenants"], &()).await
    }

    /// A tenant, or without a name the caller's own.
    pub async fn tenant(&self, name: Option<&str>) -> Result<Tenant, Error> {
        let path = name.map_or(vec!["tenant"], |name| vec!["tenants", name]);
        json(send(self.call(Method::GET, &path)).await?).await
    }

    /// Changes some of a tenant's quotas.
    pub async fn change_tenant(&self, name: &str, quotas: QuotaChanges) -> Result<Tenant, Error> {
        json(send(self.call(Method::PATCH, &["tenants", name]).json(&ChangeTenant { quotas })).await?).await
    }

    /// Deletes a tenant and its keys. With `force` its sandboxes and snapshots go too, and without it they prevent that.
    pub async fn delete_tenant(&self, name: &str, force: bool) -> Result<(), Error> {
        send(self.call(Method::DELETE, &["tenants", name]).query(&[("force", force)])).await.map(drop)
    }

    /// Makes a key. Only this reply holds it.
    pub async fn create_key(&self, new: &NewKey) -> Result<Key, Error> {
        json(send(self.call(Method::POST, &["keys"]).json(new)).await?).await
    }

    /// One tenant's keys, or all that the caller may see, newest first.
    pub async fn keys(&self, tenant: Option<&str>) -> Result<Vec<Key>, Error> {
        self.pages(&["keys"], &[("tenant", tenant)]).await
    }

    /// Revokes a key by its id.
    pub async fn revoke_key(&self, id: &str) -> Result<(), Error> {
        send(self.call(Method::DELETE, &["keys", id])).await.map(drop)
    }
}
