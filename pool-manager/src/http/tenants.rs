//! The routes for tenants and their keys.

use axum::{Json, extract::State, http::StatusCode};
use hotbed_protocol::api::{self, ChangeTenant, NewKey, NewTenant};

use super::{
    App,
    caller::{Caller, Operator, Tenant},
    detached,
    extract::{Name, Object, Params},
    page::{Page, Paging},
};
use crate::{
    catalog::{Key, Position},
    error::Result,
};

pub(super) async fn own(State(manager): App, Tenant(tenant): Tenant) -> Result<Json<api::Tenant>> {
    manager.show_tenant(&*manager.tenants.get(&tenant)?).await.map(Json)
}

pub(super) async fn get(State(manager): App, Caller(caller): Caller, Name(name): Name) -> Result<Json<api::Tenant>> {
    caller.may_manage(&name)?;
    manager.show_tenant(&*manager.tenants.get(&name)?).await.map(Json)
}

pub(super) async fn list(State(manager): App, _: Operator, mut params: Params) -> Result<Page<api::Tenant>> {
    let paging = Paging::take(&mut params)?;
    params.finish()?;
    let page = paging.of(manager.tenants.all(), |account| Position(account.created_at, account.name.clone()));
    let mut entries = Vec::new();
    for account in &page.entries {
        entries.push(manager.show_tenant(account).await?);
    }
    Ok(Page { entries, next: page.next })
}

pub(super) async fn create(
    State(manager): App,
    _: Operator,
    Object(new): Object<NewTenant>,
) -> Result<(StatusCode, Json<api::Tenant>)> {
    let account = detached(&manager, |manager| async move { manager.create_tenant(new).await }).await?;
    Ok((StatusCode::CREATED, Json(manager.show_tenant(&account).await?)))
}

pub(super) async fn change(
    State(manager): App,
    _: Operator,
    Name(name): Name,
    Object(ChangeTenant { quotas }): Object<ChangeTenant>,
) -> Result<Json<api::Tenant>> {
    let account = detached(&manager, |manager| async move { manager.change_tenant(&name, quotas).await }).await?;
    manager.show_tenant(&account).await.map(Json)
}

pub(super) async fn delete(
    State(manager): App,
    _: Operator,
    Name(name): Name,
    mut params: Params,
) -> Result<StatusCode> {
    let force = params.parsed("force")?.unwrap_or(false);
    params.finish()?;
    detached(&manager, |manager| async move { manager.delete_tenant(&name, force).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// An operator that names no tenant gets everyone's.
pub(super) async fn list_keys(
    State(manager): App,
    Caller(caller): Caller,
    mut params: Params,
) -> Result<Page<api::Key>> {
    let paging = Paging::take(&mut params)?;
    let tenant = params.text("tenant").or_else(|| (!caller.is_operator()).then(|| caller.tenant.to_string()));
    params.finish()?;
    if let Some(tenant) = &tenant {
        caller.may_manage(tenant)?;
        manager.tenants.get(tenant)?;
    }
    let page = paging.of(manager.keys.all(tenant.as_deref()), |key| Position(key.created_at, key.id.clone()));
    Ok(Page { entries: page.entries.iter().map(|key| shown(key)).collect(), next: page.next })
}

pub(super) async fn create_key(
    State(manager): App,
    Caller(caller): Caller,
    Object(new): Object<NewKey>,
) -> Result<(StatusCode, Json<api::Key>)> {
    let (key, secret) = detached(&manager, |manager| async move { manager.create_key(&caller, new).await }).await?;
    Ok((StatusCode::CREATED, Json(api::Key { key: Some(secret), ..shown(&key) })))
}

pub(super) async fn revoke_key(State(manager): App, Caller(caller): Caller, Name(id): Name) -> Result<StatusCode> {
    detached(&manager, |manager| async move { manager.revoke_key(&caller, &id).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn shown(key: &Key) -> api::Key {
    api::Key {
        key_id: key.id.clone(),
        tenant: key.tenant.to_string(),
        name: key.name.clone(),
        ends_with: key.ends_with.clone(),
        created_at: key.created_at,
        created_by: key.created_by.clone(),
        key: None,
    }
}
