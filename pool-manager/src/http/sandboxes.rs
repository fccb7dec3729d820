//! The routes that make, show, change and kill one sandbox.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    http::{HeaderMap, StatusCode},
};
use hotbed_protocol::{
    SandboxId,
    api::{
        self, Connect, IDEMPOTENCY_KEY_HEADER, NewColdSandbox, NewSandbox, POOL_HEADER, Refresh, SandboxDetail,
        SetNetwork, SetTimeout,
    },
    guest::ENVD_VERSION,
    node::OnDeadline,
};
use tokio_util::sync::CancellationToken;

use super::{
    App,
    caller::Tenant,
    detached,
    extract::{Id, Object, Params},
    openapi::Reply,
};
use crate::{
    Manager, admission,
    builds::Cold,
    create::Create,
    error::{ApiError, Result},
    lifecycle::Lifetime,
    network::{Network, Outbound},
    pause::Revival,
    sandbox::{Retention, Sandbox},
};

/// Where AgentENV's clients look for a new sandbox's id.
const AGENTENV_ID_HEADER: &str = "x-agentenv-sandbox-id";
/// The timeout of a create on `/v2`, and of a connect, that names none.
const DEFAULT_TIMEOUT_S: u32 = 300;
/// The timeout of a create on the old path, and of a refresh, resume or fork, that names none.
pub(super) const SHORT_TIMEOUT_S: u32 = 15;

pub(super) async fn create_v1(
    State(manager): App,
    tenant: Tenant,
    headers: HeaderMap,
    Object(request): Object<NewSandbox>,
) -> Result<Reply<api::Sandbox>> {
    let secure = request.secure == Some(true);
    create(&manager, tenant, &headers, request, None, SHORT_TIMEOUT_S, secure).await
}

pub(super) async fn create_v2(
    State(manager): App,
    tenant: Tenant,
    headers: HeaderMap,
    Object(request): Object<NewSandbox>,
) -> Result<Reply<api::Sandbox>> {
    if request.secure == Some(false) {
        return Err(ApiError::invalid("secure: false is not supported on /v2, where every sandbox has a token"));
    }
    create(&manager, tenant, &headers, request, None, DEFAULT_TIMEOUT_S, true).await
}

pub(super) async fn create_cold(
    State(manager): App,
    tenant: Tenant,
    headers: HeaderMap,
    Object(request): Object<NewColdSandbox>,
) -> Result<Reply<api::Sandbox>> {
    let (request, cold) = manager.read_cold(request)?;
    let secure = request.secure == Some(true);
    create(&manager, tenant, &headers, request, Some(cold), SHORT_TIMEOUT_S, secure).await
}

async fn create(
    manager: &Arc<Manager>,
    Tenant(tenant): Tenant,
    headers: &HeaderMap,
    request: NewSandbox,
    cold: Option<Cold>,
    default_timeout_s: u32,
    secure: bool,
) -> Result<Reply<api::Sandbox>> {
    admission::check_create(&request)?;
    let create = Create {
        tenant: tenant.to_string(),
        policy: admission::policy(&request, default_timeout_s, &manager.settings)?,
        network: Network::asked(&request, secure)?,
        idempotency_key: idempotency_key(headers)?,
        abandoned: CancellationToken::new(),
        request,
        cold,
        secure,
    };
    // A client that has left can come back for its sandbox only with a key.
    let _present = create.idempotency_key.is_none().then(|| create.abandoned.clone().drop_guard());
    let created = detached(manager, |manager| async move { manager.create(&create).await }).await?;
    let pool = created.warm.map(|warm| [(POOL_HEADER, if warm { "hit" } else { "miss" })]);
    let id = [(AGENTENV_ID_HEADER, created.sandbox.id.to_string())];
    Ok(Reply::new((StatusCode::CREATED, pool, id), detail(manager, created.sandbox).sandbox))
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>> {
    let Some(key) = headers.get(IDEMPOTENCY_KEY_HEADER) else { return Ok(None) };
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    match key.to_str() {
        Ok(key) if (1..=255).contains(&key.len()) && key.bytes().all(allowed) => Ok(Some(key.to_owned())),
        _ => Err(ApiError::invalid("Idempotency-Key must be 1 to 255 lowercase letters, digits and hyphens")),
    }
}

pub(super) async fn get(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    mut params: Params,
) -> Result<Json<SandboxDetail>> {
    let level = params.word("durability")?;
    params.finish()?;
    let sandbox = match level {
        Some(level) => manager.watch(&tenant, &id, level).await?,
        None => manager.current(&tenant, &id).await?,
    };
    Ok(Json(detail(&manager, sandbox)))
}

pub(super) async fn kill(State(manager): App, Tenant(tenant): Tenant, Id(id): Id) -> Result<StatusCode> {
    detached(&manager, |manager| async move { manager.kill(&tenant, &id).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn connect(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    Object(request): Object<Connect>,
) -> Result<(StatusCode, Json<api::Sandbox>)> {
    let lifetime = admission::lifetime("timeout", request.timeout, DEFAULT_TIMEOUT_S, &manager.settings)?;
    if request.cpu_count.or(request.memory_mb).is_some() {
        admission::check_size(request.cpu_count, request.memory_mb, manager.owned(&tenant, &id).await?.resources)?;
    }
    let how = Revival {
        lifetime,
        memory: request.memory != Some(false),
        allow_unsynced_disk: false,
        auto_pause: None,
        only_if_paused: false,
    };
    let (sandbox, resumed) =
        detached(&manager, |manager| async move { manager.revive(&tenant, &id, how).await }).await?;
    Ok((if resumed { StatusCode::CREATED } else { StatusCode::OK }, Json(detail(&manager, sandbox).sandbox)))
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

async fn set_lifetime(manager: &Arc<Manager>, tenant: Tenant, id: SandboxId, lifetime: Lifetime) -> Result<()> {
    detached(manager, |manager| async move { manager.set_lifetime(&tenant.0, &id, lifetime).await }).await
}

pub(super) async fn set_network(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    Object(request): Object<SetNetwork>,
) -> Result<StatusCode> {
    let outbound = Outbound::asked("", request)?;
    detached(&manager, |manager| async move { manager.set_outbound(&tenant, &id, &outbound).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A sandbox as its owner sees it.
pub(super) fn detail(manager: &Manager, sandbox: Sandbox) -> SandboxDetail {
    let shelf = manager.templates.shelf();
    let (pause, policy) = (sandbox.shown_pause(), sandbox.policy);
    let on_timeout = if policy.on_deadline == OnDeadline::Kill { api::OnTimeout::Kill } else { api::OnTimeout::Pause };
    SandboxDetail {
        state: if pause.is_some() { api::SandboxState::Paused } else { api::SandboxState::Running },
        started_at: sandbox.started_at,
        end_at: sandbox.end_at(),
        lifecycle: Some(api::Lifecycle { auto_resume: policy.auto_resume, on_timeout }),
        paused_retention_seconds: if let Retention::Seconds(seconds) = policy.retention { Some(seconds) } else { None },
        expires_at: sandbox.expires_at(),
        pause_cause: pause.map(|pause| pause.cause),
        pause_mode: pause.map(|pause| if pause.memory { api::PauseMode::Full } else { api::PauseMode::Filesystem }),
        envd_unresponsive_at_pause: pause.map(|pause| pause.unresponsive),
        durability: pause.map(|pause| pause.durability),
        durability_error: pause.and_then(|pause| pause.failure.clone()),
        stored_bytes: pause.and_then(|_| manager.stored.of_pause(&sandbox.node, &sandbox.id)),
        stalled: manager
            .target(&sandbox.node)
            .check()
            .err()
            .map(|error| error.message)
            .or(sandbox.status.stalled.clone()),
        network: Some(sandbox.network.shown()),
        sandbox: api::Sandbox {
            alias: shelf.get(&sandbox.template_id).and_then(|template| template.names.first().cloned()),
            sandbox_id: sandbox.id,
            template_id: sandbox.template_id,
            client_id: sandbox.node.to_string(),
            envd_version: ENVD_VERSION.into(),
            envd_access_token: sandbox.envd_token,
            traffic_access_token: sandbox.network.ingress.traffic_token,
            domain: manager.settings.domain.clone(),
            cpu_count: sandbox.resources.vcpus,
            memory_mb: sandbox.resources.memory_mib,
        },
        parent_sandbox_id: sandbox.parent,
        disk_size_mb: sandbox.resources.disk_mib,
        metadata: sandbox.metadata,
        allow_internet_access: sandbox.network.outbound.allow_internet_access,
    }
}
