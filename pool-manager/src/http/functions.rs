//! The routes that deploy and manage functions, and the keys for Lambda's API.

use std::sync::Arc;

use axum::{
    Json,
    extract::{FromRequestParts, RawPathParams, State},
    http::{StatusCode, request::Parts},
};
use hotbed_protocol::api::{
    self, AccessKey, BuildInfo, ChangeFunction, Deploy, FunctionLogs, FunctionMetrics, NewAccessKey, Pool, Reserve,
    RollBackFunction, Traffic, Version,
};

use super::{
    App, builds,
    caller::Tenant,
    detached,
    extract::{Name, Object, Pair, Params},
    page::{Page, Paging},
};
use crate::{
    Manager,
    catalog::{Function, Position},
    error::{ApiError, Result},
};

const MAX_LINES: u16 = 1000;
const USUAL_MINUTES: u32 = 60;

/// The caller's function that the path names first.
pub(super) struct Own(pub(super) Arc<Function>);

impl FromRequestParts<Arc<Manager>> for Own {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, manager: &Arc<Manager>) -> Result<Self> {
        let Tenant(tenant) = Tenant::from_request_parts(parts, manager).await?;
        let params = RawPathParams::from_request_parts(parts, manager)
            .await
            .map_err(|bad| ApiError::invalid(bad.body_text()))?;
        manager.functions.named(&tenant, params.iter().next().map_or("", |(_, name)| name)).map(Self)
    }
}

fn number(text: &str) -> Result<u32> {
    text.parse().map_err(|_| ApiError::not_found(format!("there is no version {text:?}; versions are numbers")))
}

pub(super) async fn list(
    State(manager): App,
    Tenant(tenant): Tenant,
    mut params: Params,
) -> Result<Page<api::Function>> {
    let paging = Paging::take(&mut params)?;
    params.finish()?;
    let page =
        paging.of(manager.functions.of(&tenant), |function| Position(function.created_at, function.name.clone()));
    let mut entries = Vec::new();
    for function in &page.entries {
        entries.push(manager.show_function(function).await?);
    }
    Ok(Page { entries, next: page.next })
}

pub(super) async fn get(State(manager): App, Own(function): Own) -> Result<Json<api::Function>> {
    manager.show_function(&function).await.map(Json)
}

/// Makes a change to its end, and answers with the function as it is then.
async fn changed<F>(
    manager: Arc<Manager>,
    function: Arc<Function>,
    change: impl FnOnce(Arc<Manager>, Arc<Function>) -> F,
) -> Result<Json<api::Function>>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    detached(&manager, |manager| change(manager, function.clone())).await?;
    let function = manager.functions.named(&function.tenant, &function.name)?;
    manager.show_function(&function).await.map(Json)
}

pub(super) async fn change(
    State(manager): App,
    Own(function): Own,
    Object(change): Object<ChangeFunction>,
) -> Result<Json<api::Function>> {
    changed(manager, function, |manager, function| async move { manager.change_function(&function, change).await })
        .await
}

pub(super) async fn set_traffic(
    State(manager): App,
    Own(function): Own,
    Object(traffic): Object<Traffic>,
) -> Result<Json<api::Function>> {
    changed(manager, function, |manager, function| async move { manager.set_traffic(&function, traffic).await }).await
}

pub(super) async fn roll_back(
    State(manager): App,
    Own(function): Own,
    Object(to): Object<RollBackFunction>,
) -> Result<Json<api::Function>> {
    changed(
        manager,
        function,
        |manager, function| async move { manager.roll_back_function(&function, to.version).await },
    )
    .await
}

pub(super) async fn delete(State(manager): App, Own(function): Own) -> Result<StatusCode> {
    detached(&manager, |manager| async move { manager.delete_function(&function).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn deploy(
    State(manager): App,
    Tenant(tenant): Tenant,
    Name(name): Name,
    Object(deploy): Object<Deploy>,
) -> Result<(StatusCode, Json<Version>)> {
    let version = detached(&manager, |manager| async move { manager.deploy(&tenant, &name, deploy).await }).await?;
    Ok((StatusCode::ACCEPTED, Json(version)))
}

/// Newest first. A function keeps few.
pub(super) async fn versions(State(manager): App, Own(function): Own) -> Json<Vec<Version>> {
    Json(function.versions.keys().rev().filter_map(|&number| manager.show_version(&function, number).ok()).collect())
}

pub(super) async fn version(State(manager): App, Own(function): Own, Pair(_, version): Pair) -> Result<Json<Version>> {
    manager.show_version(&function, number(&version)?).map(Json)
}

pub(super) async fn status(
    State(manager): App,
    Own(function): Own,
    Pair(_, version): Pair,
    params: Params,
) -> Result<Json<BuildInfo>> {
    manager.deploy_info(&function, number(&version)?, builds::log_query(params)?).await.map(Json)
}

pub(super) async fn delete_version(
    State(manager): App,
    Own(function): Own,
    Pair(_, version): Pair,
) -> Result<StatusCode> {
    detached(&manager, |manager| async move { manager.delete_version(&function, number(&version)?).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn logs(State(manager): App, Own(function): Own, mut params: Params) -> Result<Json<FunctionLogs>> {
    let (after, limit) = (params.parsed("after")?, params.limit(MAX_LINES)?);
    params.finish()?;
    Ok(Json(manager.catalog.function_logs(&function.id, after, limit).await?))
}

pub(super) async fn metrics(
    State(manager): App,
    Own(function): Own,
    mut params: Params,
) -> Result<Json<FunctionMetrics>> {
    let (version, minutes) = (params.parsed("version")?, params.parsed("minutes")?.unwrap_or(USUAL_MINUTES));
    params.finish()?;
    manager.function_metrics(&function, version, minutes).await.map(Json)
}

pub(super) async fn pool(State(manager): App, Own(function): Own) -> Result<Json<Pool>> {
    Ok(Json(manager.show_pool(&manager.main_pool(&function)?, &function.tenant)))
}

pub(super) async fn reserve(
    State(manager): App,
    Own(function): Own,
    Object(asked): Object<Reserve>,
) -> Result<Json<Pool>> {
    manager.reserve(&manager.main_pool(&function)?, &function.tenant, asked).await.map(Json)
}

pub(super) async fn access_keys(State(manager): App, Tenant(tenant): Tenant) -> Result<Json<Vec<AccessKey>>> {
    Ok(Json(manager.catalog.access_keys(&tenant).await?))
}

pub(super) async fn create_access_key(
    State(manager): App,
    Tenant(tenant): Tenant,
    Object(new): Object<NewAccessKey>,
) -> Result<(StatusCode, Json<AccessKey>)> {
    Ok((StatusCode::CREATED, Json(manager.create_access_key(&tenant, new.name).await?)))
}

pub(super) async fn revoke_access_key(
    State(manager): App,
    Tenant(tenant): Tenant,
    Name(id): Name,
) -> Result<StatusCode> {
    detached(&manager, |manager| async move { manager.revoke_access_key(&tenant, &id).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}
