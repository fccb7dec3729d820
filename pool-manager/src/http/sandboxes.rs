//! The routes that make, show, extend and kill one sandbox.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use hotbed_protocol::{
    SandboxId,
    api::{self, Connect, IDEMPOTENCY_KEY_HEADER, NewSandbox, POOL_HEADER, Refresh, SandboxDetail, SetTimeout},
    guest::ENVD_VERSION,
};

use super::{
    App, detached,
    extract::{Id, Object, Tenant},
};
use crate::{
    Manager, admission,
    catalog::Sandbox,
    create::Create,
    error::{ApiError, Result},
    lifecycle::Lifetime,
};

/// The timeout of a create on `/v2`, and of a connect, that names none.
const DEFAULT_TIMEOUT_S: u32 = 300;
/// The timeout of a create on the old path, and of a refresh, that names none.
const SHORT_TIMEOUT_S: u32 = 15;

pub(super) async fn create_v1(
    State(manager): App,
    tenant: Tenant,
    headers: HeaderMap,
    Object(request): Object<NewSandbox>,
) -> Result<Response> {
    let secure = request.secure == Some(true);
    create(&manager, tenant, &headers, request, SHORT_TIMEOUT_S, secure).await
}

pub(super) async fn create_v2(
    State(manager): App,
    tenant: Tenant,
    headers: HeaderMap,
    Object(request): Object<NewSandbox>,
) -> Result<Response> {
    if request.secure == Some(false) {
        return Err(ApiError::invalid("secure: false is not supported on /v2, where every sandbox has a token"));
    }
    create(&manager, tenant, &headers, request, DEFAULT_TIMEOUT_S, true).await
}

async fn create(
    manager: &Arc<Manager>,
    Tenant(tenant): Tenant,
    headers: &HeaderMap,
    request: NewSandbox,
    default_timeout_s: u32,
    secure: bool,
) -> Result<Response> {
    admission::check_create(&request)?;
    let create = Create {
        tenant: tenant.to_string(),
        lifetime: admission::lifetime("timeout", request.timeout, default_timeout_s, &manager.settings)?,
        idempotency_key: idempotency_key(headers)?,
        request,
        secure,
    };
    let created = detached(manager, |manager| async move { manager.create(&create).await }).await?;
    let pool = created.warm.map(|warm| [(POOL_HEADER, if warm { "hit" } else { "miss" })]);
    Ok((StatusCode::CREATED, pool, Json(detail(manager, created.sandbox).sandbox)).into_response())
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>> {
    let Some(key) = headers.get(IDEMPOTENCY_KEY_HEADER) else { return Ok(None) };
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    match key.to_str() {
        Ok(key) if (1..=255).contains(&key.len()) && key.bytes().all(allowed) => Ok(Some(key.to_owned())),
        _ => Err(ApiError::invalid("Idempotency-Key must be 1 to 255 lowercase letters, digits and hyphens")),
    }
}

pub(super) async fn get(State(manager): App, Tenant(tenant): Tenant, Id(id): Id) -> Result<Json<SandboxDetail>> {
    Ok(Json(detail(&manager, manager.running(&tenant, &id).await?)))
}

pub(super) async fn kill(State(manager): App, Tenant(tenant): Tenant, Id(id): Id) -> Result<StatusCode> {
    detached(&manager, |manager| async move { manager.kill(&tenant, &id).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn connect(
    State(manager): App,
    tenant: Tenant,
    Id(id): Id,
    Object(request): Object<Connect>,
) -> Result<Json<api::Sandbox>> {
    admission::check_connect_memory(request.memory)?;
    let span = admission::lifetime("timeout", request.timeout, DEFAULT_TIMEOUT_S, &manager.settings)?;
    admission::check_size(request.cpu_count, request.memory_mb, manager.running(&tenant.0, &id).await?.resources)?;
    let sandbox = set_lifetime(&manager, tenant, id, Lifetime::AtLeast(span)).await?;
    Ok(Json(detail(&manager, sandbox).sandbox))
}

pub(super) async fn set_timeout(
    State(manager): App,
    tenant: Tenant,
    Id(id): Id,
    Object(request): Object<SetTimeout>,
) -> Result<StatusCode> {
    let span = admission::lifetime("timeout", Some(request.timeout), 0, &manager.settings)?;
    set_lifetime(&manager, tenant, id, Lifetime::Exactly(span)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn refresh(
    State(manager): App,
    tenant: Tenant,
    Id(id): Id,
    Object(request): Object<Refresh>,
) -> Result<StatusCode> {
    let span = admission::lifetime("duration", request.duration, SHORT_TIMEOUT_S, &manager.settings)?;
    set_lifetime(&manager, tenant, id, Lifetime::AtLeast(span)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_lifetime(manager: &Arc<Manager>, tenant: Tenant, id: SandboxId, lifetime: Lifetime) -> Result<Sandbox> {
    detached(manager, |manager| async move { manager.set_lifetime(&tenant.0, &id, lifetime).await }).await
}

/// A running sandbox as its owner sees it.
pub(super) fn detail(manager: &Manager, sandbox: Sandbox) -> SandboxDetail {
    let shelf = manager.templates.shelf();
    SandboxDetail {
        sandbox: api::Sandbox {
            alias: shelf.get(&sandbox.template_id).and_then(|template| template.names.first().cloned()),
            sandbox_id: sandbox.id,
            template_id: sandbox.template_id,
            client_id: sandbox.node.to_string(),
            envd_version: ENVD_VERSION.into(),
            envd_access_token: sandbox.envd_token,
            domain: manager.settings.domain.clone(),
            cpu_count: sandbox.resources.vcpus,
            memory_mb: sandbox.resources.memory_mib,
        },
        state: api::SandboxState::Running,
        started_at: sandbox.started_at,
        end_at: sandbox.deadline,
        disk_size_mb: sandbox.resources.disk_mib,
        metadata: sandbox.metadata,
        allow_internet_access: sandbox.allow_internet_access,
        lifecycle: Some(api::Lifecycle { auto_resume: false, on_timeout: api::OnTimeout::Kill }),
        paused_retention_seconds: None,
        expires_at: None,
    }
}
