//! Metrics and logs, which a sandbox's runner reads from its guest.

use std::collections::{BTreeMap, BTreeSet};

use axum::{Json, extract::State, http::StatusCode};
use hotbed_protocol::{
    ErrorKind, LogEntry, LogLevel, Metric, SandboxId,
    api::{LogLine, Logs, LogsV2, MetricsBySandbox},
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    App,
    caller::Tenant,
    extract::{Id, Params},
};
use crate::{
    Manager,
    error::{ApiError, Result},
    lifecycle::failed,
};

const MAX_LOG_ENTRIES: u16 = 1000;
const MAX_METRIC_SANDBOXES: usize = 100;

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Forward,
    Backward,
}

pub(super) async fn metrics(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    mut params: Params,
) -> Result<Json<Vec<Metric>>> {
    let range = params.parsed("start")?.unwrap_or(i64::MIN)..=params.parsed("end")?.unwrap_or(i64::MAX);
    params.finish()?;
    let mut samples = read_metrics(&manager, &tenant, &id).await?;
    samples.retain(|sample| range.contains(&sample.timestamp_unix));
    Ok(Json(samples))
}

pub(super) async fn latest_metrics(
    State(manager): App,
    Tenant(tenant): Tenant,
    mut params: Params,
) -> Result<Json<MetricsBySandbox>> {
    let ids: BTreeSet<SandboxId> = params.words("sandbox_ids")?.into_iter().flatten().collect();
    params.finish()?;
    if !(1..=MAX_METRIC_SANDBOXES).contains(&ids.len()) {
        return Err(ApiError::invalid(format!("sandbox_ids must name 1 to {MAX_METRIC_SANDBOXES} sandboxes")));
    }
    let reads = futures_util::future::join_all(ids.iter().map(|id| read_metrics(&manager, &tenant, id))).await;
    let mut sandboxes = BTreeMap::new();
    for (id, read) in ids.into_iter().zip(reads) {
        match read {
            Ok(mut samples) => sandboxes.extend(samples.pop().map(|newest| (id, newest))),
            // One guest that is gone or silent must not hide the others.
            Err(error)
                if matches!(
                    error.status,
                    StatusCode::NOT_FOUND | StatusCode::CONFLICT | StatusCode::SERVICE_UNAVAILABLE
                ) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(Json(MetricsBySandbox { sandboxes }))
}

pub(super) async fn logs_v1(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    mut params: Params,
) -> Result<Json<Logs>> {
    let (start, limit) = (params.parsed("start")?.unwrap_or(i64::MIN), params.limit(MAX_LOG_ENTRIES)?);
    params.finish()?;
    let mut entries = read_logs(&manager, &tenant, &id).await?;
    entries.retain(|entry| entry.timestamp.as_millisecond() >= start);
    entries.truncate(limit.into());
    Ok(Json(Logs { logs: entries.iter().map(line).collect(), log_entries: entries }))
}

pub(super) async fn logs_v2(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    mut params: Params,
) -> Result<Json<LogsV2>> {
    let (cursor, limit) = (params.parsed("cursor")?, params.limit(MAX_LOG_ENTRIES)?);
    let backward = params.word("direction")? == Some(Direction::Backward);
    let (level, search) = (params.word("level")?.unwrap_or(LogLevel::Debug), params.text("search").unwrap_or_default());
    params.finish()?;
    let range = if backward { i64::MIN..=cursor.unwrap_or(i64::MAX) } else { cursor.unwrap_or(i64::MIN)..=i64::MAX };
    let mut logs = read_logs(&manager, &tenant, &id).await?;
    logs.retain(|entry| {
        range.contains(&entry.timestamp.as_millisecond()) && entry.level >= level && entry.message.contains(&search)
    });
    if backward {
        logs.reverse();
    }
    logs.truncate(limit.into());
    Ok(Json(LogsV2 { logs }))
}

async fn read_metrics(manager: &Manager, tenant: &str, id: &SandboxId) -> Result<Vec<Metric>> {
    let sandbox = manager.owned(tenant, id).await?;
    match manager.runner_of(&sandbox)?.metrics().await {
        Err(error) if error.kind == ErrorKind::Paused => Ok(Vec::new()),
        read => read.map_err(|error| failed(id, error)),
    }
}

async fn read_logs(manager: &Manager, tenant: &str, id: &SandboxId) -> Result<Vec<LogEntry>> {
    let sandbox = manager.owned(tenant, id).await?;
    let runner = manager.runner_of(&sandbox)?;
    manager.awake(&sandbox, None, || runner.logs()).await.map_err(|error| failed(id, error))
}

/// E2B's CLI parses the line as JSON and reads its `level`, which a guest's field of that name must not replace.
fn line(entry: &LogEntry) -> LogLine {
    let mut line: Map<_, _> = entry.fields.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
    line.insert("level".into(), json!(entry.level));
    line.insert("message".into(), json!(entry.message));
    LogLine { timestamp: entry.timestamp, line: Value::Object(line).to_string() }
}
