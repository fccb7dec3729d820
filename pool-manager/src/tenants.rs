//! Makes, changes, shows and deletes tenants. Requests find theirs in memory.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::http::StatusCode;
use futures_util::{StreamExt, stream};
use hotbed_protocol::api::{self, NewTenant, QuotaChanges, Quotas};
use parking_lot::RwLock;

use crate::{
    Manager,
    catalog::{self, Catalog, Filter, OPERATOR},
    error::{ApiError, Result},
    quota::Account,
};

const MAX_TENANTS: usize = 10_000;
const MAX_NAME_BYTES: usize = 48;
/// How long a deletion waits for the tenant's creates, forks and snapshots that are under way.
const DELETE_PATIENCE: Duration = Duration::from_secs(30);
const KILLS_AT_ONCE: usize = 16;

pub(crate) struct Tenants(RwLock<HashMap<String, Arc<Account>>>);

impl Tenants {
    pub(crate) async fn open(catalog: &Catalog) -> sqlx::Result<Self> {
        let accounts = catalog.tenants().await?.into_iter().map(|tenant| (tenant.name.clone(), Account::new(tenant)));
        Ok(Self(RwLock::new(accounts.collect())))
    }

    pub(crate) fn get(&self, name: &str) -> Result<Arc<Account>> {
        self.0.read().get(name).cloned().ok_or_else(|| not_found(name))
    }

    pub(crate) fn all(&self) -> Vec<Arc<Account>> {
        self.0.read().values().cloned().collect()
    }
}

impl Manager {
    pub(crate) async fn create_tenant(&self, NewTenant { name, quotas }: NewTenant) -> Result<Arc<Account>> {
        let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_".contains(&byte);
        if name.len() > MAX_NAME_BYTES || !name.starts_with(char::is_alphanumeric) || !name.bytes().all(allowed) {
            return Err(ApiError::invalid(format!(
                "name must be 1 to {MAX_NAME_BYTES} lowercase letters, digits, \"-\" and \"_\", and begin with a letter \
                 or a digit; it is {name:?}"
            )));
        }
        let _administering = self.administering.lock().await;
        if self.tenants.0.read().len() >= MAX_TENANTS {
            return Err(conflict(format!("there are {MAX_TENANTS} tenants, which is the limit")));
        }
        let added = self.catalog.add_tenant(&name, Quotas::default().with(quotas)).await?;
        let account = Account::new(added.ok_or_else(|| conflict(format!("tenant {name:?} exists already")))?);
        self.tenants.0.write().insert(name, account.clone());
        Ok(account)
    }

    /// A quota that is now below the tenant's use takes nothing away.
    pub(crate) async fn change_tenant(&self, name: &str, changes: QuotaChanges) -> Result<Arc<Account>> {
        let _administering = self.administering.lock().await;
        let account = self.tenants.get(name)?;
        let quotas = account.quotas().with(changes);
        self.catalog.set_quotas(name, quotas).await?;
        account.set_quotas(quotas);
        Ok(account)
    }

    pub(crate) async fn show_tenant(&self, account: &Account) -> Result<api::Tenant> {
        Ok(api::Tenant {
            name: account.name.clone(),
            operator: account.name == OPERATOR,
            created_at: account.created_at,
            quotas: account.quotas(),
            usage: self.usage(&account.name).await?,
        })
    }

    /// Without `force`, only a tenant that has nothing but keys. Its runners need not be in reach: what they still have
    /// goes when they next report.
    pub(crate) async fn delete_tenant(&self, name: &str, force: bool) -> Result<()> {
        if name == OPERATOR {
            return Err(ApiError::new(
                StatusCode::FORBIDDEN,
                format!("tenant {name:?} is the operator's, and cannot be deleted"),
            ));
        }
        let account = self.tenants.get(name)?;
        let busy =
            |_| conflict(format!("tenant {name:?} is still starting a sandbox or taking a snapshot")).worth_a_retry();
        let mut open = tokio::time::timeout(DELETE_PATIENCE, account.open.write()).await.map_err(busy)?;
        if !*open {
            return Err(not_found(name));
        }
        let sandboxes = self.catalog.list(name, &Filter::default(), u32::MAX, catalog::now()).await?;
        let builds = self.templates.shelf().totals(name).builds;
        if !force && sandboxes.len() + builds > 0 {
            return Err(conflict(format!(
                "tenant {name:?} still has sandboxes ({}) or snapshots ({builds}), counting those of its templates; \
                 force deletes them with it",
                sandboxes.len()
            )));
        }
        let administering = self.administering.lock().await;
        let deleted = self.templates.delete_tenant(name).await?;
        self.builds.jobs.cancel_all_of(name, "its tenant was deleted");
        self.builds.uploads.forget_tenant(name).await;
        self.keys.forget_tenant(name);
        self.tenants.0.write().remove(name);
        self.stored.forget_tenant(name);
        self.pool_book.lock().forget_tenant(name);
        *open = false;
        drop((administering, open));
        self.functions.forget_tenant(name).await;

        let kills = stream::iter(&sandboxes).for_each_concurrent(KILLS_AT_ONCE, |sandbox| self.stop(sandbox));
        kills.await;
        self.clear_away(deleted).await;
        Ok(())
    }
}

fn not_found(name: &str) -> ApiError {
    ApiError::not_found(format!("tenant {name:?} was not found"))
}

fn conflict(message: String) -> ApiError {
    ApiError::new(StatusCode::CONFLICT, message)
}
