//! The routes that open, start, follow and cancel a build.

use axum::{Json, extract::State, http::StatusCode};
use hotbed_protocol::api::{BuildInfo, BuildLogs, NewTemplate, OpenedBuild, StartBuild};
use serde::Deserialize;

use super::{
    App,
    caller::Tenant,
    detached,
    extract::{Object, Pair, Params},
};
use crate::{builds::LogQuery, error::Result};

const MAX_ENTRIES: u16 = 100;

#[derive(Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Forward,
    Backward,
}

pub(super) async fn open(
    State(manager): App,
    Tenant(tenant): Tenant,
    Object(new): Object<NewTemplate>,
) -> Result<(StatusCode, Json<OpenedBuild>)> {
    let opened = detached(&manager, |manager| async move { manager.open_build(&tenant, &new).await }).await?;
    Ok((StatusCode::ACCEPTED, Json(opened)))
}

pub(super) async fn start(
    State(manager): App,
    Tenant(tenant): Tenant,
    Pair(name, id): Pair,
    Object(start): Object<StartBuild>,
) -> Result<StatusCode> {
    detached(&manager, |manager| async move { manager.start_build(&tenant, &name, &id, &start).await }).await?;
    Ok(StatusCode::ACCEPTED)
}

pub(super) async fn cancel(State(manager): App, Tenant(tenant): Tenant, Pair(name, id): Pair) -> Result<StatusCode> {
    let template = manager.templates.shelf().own(&tenant, &name, "cancelled")?;
    detached(&manager, |manager| async move { manager.cancel_build(&template, &id).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn status(
    State(manager): App,
    Tenant(tenant): Tenant,
    Pair(name, id): Pair,
    params: Params,
) -> Result<Json<BuildInfo>> {
    let (query, template) = (log_query(params)?, manager.templates.shelf().own(&tenant, &name, "inspected")?);
    manager.build_info(&template, &id, query).await.map(Json)
}

pub(super) fn log_query(mut params: Params) -> Result<LogQuery> {
    let (offset, limit) = (params.parsed("logsOffset")?.unwrap_or(0), params.limit(MAX_ENTRIES)?.into());
    let query = LogQuery { offset, limit, level: params.word("level")? };
    params.finish().map(|()| query)
}

/// The entries from a time on, or back from it.
pub(super) async fn logs(
    State(manager): App,
    Tenant(tenant): Tenant,
    Pair(name, id): Pair,
    mut params: Params,
) -> Result<Json<BuildLogs>> {
    let (cursor, limit) = (params.parsed::<i64>("cursor")?, params.limit(MAX_ENTRIES)?);
    let (is_backward, level) = (params.word("direction")? == Some(Direction::Backward), params.word("level")?);
    // E2B keeps a log in two places, and Hotbed in one.
    params.text("source");
    params.finish()?;
    let whole = LogQuery { offset: 0, limit: usize::MAX, level };
    let template = manager.templates.shelf().own(&tenant, &name, "inspected")?;
    let mut logs = manager.build_info(&template, &id, whole).await?.log_entries;
    if let Some(cursor) = cursor {
        let is_wanted = |at| if is_backward { at <= cursor } else { at >= cursor };
        logs.retain(|entry| is_wanted(entry.timestamp.as_millisecond()));
    }
    if is_backward {
        logs.reverse();
    }
    logs.truncate(limit.into());
    Ok(Json(BuildLogs { logs }))
}
