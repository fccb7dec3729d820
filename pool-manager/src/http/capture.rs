//! The routes that pause, resume, fork, snapshot and roll back.

use axum::{Json, extract::State, http::StatusCode};
use hotbed_protocol::{
    api::{
        self, Fork, ForkResult, MEMORY_BYTES_HEADER, NewSnapshot, Pause, Resume, Rollback, STOPPED_HEADER, SetRetention,
    },
    node::{Capture, MAX_CHILDREN},
};

use super::{
    App,
    caller::Tenant,
    detached,
    extract::{Id, Object, Params},
    openapi::Reply,
    page::{Page, Paging},
    sandboxes::{SHORT_TIMEOUT_S, detail},
};
use crate::{
    admission,
    catalog::Position,
    error::{ApiError, Result},
    pause::Revival,
    templates::Found,
};

pub(super) async fn pause(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    Object(request): Object<Pause>,
) -> Result<StatusCode> {
    detached(&manager, |manager| async move { manager.pause(&tenant, &id, request).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn resume(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    Object(request): Object<Resume>,
) -> Result<(StatusCode, Json<api::Sandbox>)> {
    let how = Revival {
        lifetime: admission::lifetime("timeout", request.timeout, SHORT_TIMEOUT_S, &manager.settings)?,
        memory: request.memory != Some(false),
        allow_unsynced_disk: request.allow_unsynced_disk == Some(true),
        auto_pause: request.auto_pause,
        only_if_paused: true,
    };
    admission::check_size(request.cpu_count, request.memory_mb, manager.owned(&tenant, &id).await?.resources)?;
    let (sandbox, _) = detached(&manager, |manager| async move { manager.revive(&tenant, &id, how).await }).await?;
    Ok((StatusCode::CREATED, Json(detail(&manager, sandbox).sandbox)))
}

pub(super) async fn set_retention(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    Object(request): Object<SetRetention>,
) -> Result<StatusCode> {
    let retention = admission::retention(request.paused_retention_seconds)?;
    detached(&manager, |manager| async move { manager.set_retention(&tenant, &id, retention).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn fork(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    Object(request): Object<Fork>,
) -> Result<Reply<Vec<ForkResult>>> {
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_CHILDREN).contains(&(count as usize)) {
        return Err(ApiError::invalid(format!("count is {count}, and must be from 1 to {MAX_CHILDREN}")));
    }
    let lifetime_s = admission::first_timeout_s(request.timeout, SHORT_TIMEOUT_S, &manager.settings)?;
    let (capture, children) =
        detached(&manager, |manager| async move { manager.fork(&tenant, &id, count, lifetime_s).await }).await?;
    let results = children.into_iter().map(|child| match child {
        Ok(child) => ForkResult { sandbox: Some(detail(&manager, child).sandbox), error: None },
        Err(error) => ForkResult { sandbox: None, error: Some(error.into_body()) },
    });
    Ok(Reply::new((StatusCode::CREATED, cost(capture)), results.collect()))
}

pub(super) async fn snapshot(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    Object(request): Object<NewSnapshot>,
) -> Result<Reply<api::Snapshot>> {
    let (capture, snapshot) =
        detached(&manager, |manager| async move { manager.snapshot(&tenant, &id, &request).await }).await?;
    Ok(Reply::new((StatusCode::CREATED, cost(capture)), snapshot))
}

pub(super) async fn list_snapshots(
    State(manager): App,
    Tenant(tenant): Tenant,
    mut params: Params,
) -> Result<Page<api::Snapshot>> {
    let paging = Paging::take(&mut params)?;
    let (source, name) = (params.text("sandboxID"), params.text("name").map(|name| name.to_ascii_lowercase()));
    params.finish()?;
    let shelf = manager.templates.shelf();
    let (name, tag) = match name.as_deref().map(|name| name.split_once(':').ok_or(name)) {
        Some(Ok((name, tag))) => (Some(name), Some(tag)),
        other => (other.and_then(|bare| bare.err()), None),
    };
    let is_wanted = |snapshot: &api::Snapshot| {
        source.as_ref().is_none_or(|source| source == snapshot.sandbox_id.as_str())
            && tag.is_none_or(|tag| snapshot.snapshot_id.rsplit(':').next() == Some(tag))
    };
    let found = match name {
        Some(name) => {
            let template = shelf.template(&tenant, name).ok().filter(|it| it.tenant == *tenant);
            template.iter().flat_map(Found::snapshots).filter(is_wanted).collect()
        }
        None => shelf.snapshots(&tenant, paging.after.as_ref(), paging.limit.into(), is_wanted),
    };
    Ok(paging.of(found, Position::of_snapshot))
}

pub(super) async fn rollback(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    Object(Rollback { snapshot_id, timeout }): Object<Rollback>,
) -> Result<Json<api::Sandbox>> {
    let seconds = timeout.map(|asked| admission::first_timeout_s(Some(asked), 0, &manager.settings)).transpose()?;
    let lifetime = seconds.map(admission::seconds);
    let sandbox =
        detached(&manager, |manager| async move { manager.rollback(&tenant, &id, &snapshot_id, lifetime).await });
    Ok(Json(detail(&manager, sandbox.await?).sandbox))
}

fn cost(capture: Capture) -> [(&'static str, u64); 2] {
    [(STOPPED_HEADER, capture.stopped_us), (MEMORY_BYTES_HEADER, capture.memory_bytes)]
}
