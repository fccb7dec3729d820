//! The runner's HTTP routes, for the pool manager and the edge.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, Query, Request, State},
    http::{StatusCode, header::AUTHORIZATION},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post, put},
};
use hotbed_protocol::{
    Error, ErrorKind, LogEntry, Metric, SandboxId, Secret, SnapshotId, guest,
    node::{Baseline, Epoch, SetDeadline, Start, Started},
};
use serde::Deserialize;

use crate::{
    baseline,
    node::Node,
    sandbox::{Guest, not_found},
    tunnel,
};

pub(crate) fn router(node: Arc<Node>, token: Secret) -> Router {
    Router::new()
        .route("/v1/sandboxes/{id}", put(start).delete(kill))
        .route("/v1/sandboxes/{id}/deadline", put(set_deadline))
        .route("/v1/sandboxes/{id}/metrics", get(metrics))
        .route("/v1/sandboxes/{id}/logs", get(logs))
        .route("/v1/sandboxes/{id}/ports/{port}", get(open_tunnel))
        .route("/v1/baselines/{snapshot}", post(measure_baseline))
        .route("/v1/report", get(async |State(node): Shared| Json(node.report())))
        .layer(middleware::from_fn_with_state(token, authenticate))
        .with_state(node)
}

type Shared = State<Arc<Node>>;

struct Failure(Error);

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.kind.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, Json(self.0)).into_response()
    }
}

#[derive(Deserialize)]
struct AtEpoch {
    epoch: Epoch,
}

async fn authenticate(State(token): State<Secret>, request: Request, next: Next) -> Result<Response, Failure> {
    let presented = request.headers().get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    if !presented.is_some_and(|presented| token.matches(presented)) {
        return Err(Error::new(ErrorKind::Unauthenticated, "the cluster token is missing or wrong").into());
    }
    Ok(next.run(request).await)
}

async fn start(
    State(node): Shared,
    Path(id): Path<SandboxId>,
    Json(start): Json<Start>,
) -> Result<Json<Started>, Failure> {
    if id != start.identity.sandbox_id {
        return Err(Error::new(ErrorKind::Invalid, "the path and the identity name different sandboxes").into());
    }
    Ok(Json(node.start(start).await?))
}

async fn kill(
    State(node): Shared,
    Path(id): Path<SandboxId>,
    Query(at): Query<AtEpoch>,
) -> Result<StatusCode, Failure> {
    let sandbox = node.sandbox(&id, Some(at.epoch))?;
    sandbox.kill();
    sandbox.gone.cancelled().await;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_deadline(
    State(node): Shared,
    Path(id): Path<SandboxId>,
    Json(change): Json<SetDeadline>,
) -> Result<StatusCode, Failure> {
    node.sandbox(&id, Some(change.epoch))?.set_deadline(change.deadline).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn metrics(State(node): Shared, Path(id): Path<SandboxId>) -> Result<Json<Vec<Metric>>, Failure> {
    match ask_envd(&node, &id, &guest::Request::Metrics).await? {
        (_, guest::Reply::Metrics(metrics)) => Ok(Json(metrics)),
        _ => Err(crate::Error::Envd("it did not answer with metrics".into()).into()),
    }
}

async fn logs(State(node): Shared, Path(id): Path<SandboxId>) -> Result<Json<Vec<LogEntry>>, Failure> {
    match ask_envd(&node, &id, &guest::Request::Logs).await? {
        (guest, guest::Reply::Logs(entries)) => Ok(Json([guest.started.clone()].into_iter().chain(entries).collect())),
        _ => Err(crate::Error::Envd("it did not answer with its log".into()).into()),
    }
}

async fn ask_envd(node: &Node, id: &SandboxId, request: &guest::Request) -> Result<(Arc<Guest>, guest::Reply), Error> {
    let sandbox = node.sandbox(id, None)?;
    let guest = sandbox.guest().await?;
    let reply = sandbox.gone.run_until_cancelled(guest.envd.call(request)).await.ok_or_else(|| not_found(id))??;
    Ok((guest, reply))
}

async fn open_tunnel(
    State(node): Shared,
    Path((id, port)): Path<(SandboxId, u16)>,
    Query(at): Query<AtEpoch>,
    request: Request,
) -> Result<Response, Failure> {
    let sandbox = node.sandbox(&id, Some(at.epoch))?;
    let opened = sandbox.gone.run_until_cancelled(tunnel::open(&sandbox, port, request)).await;
    Ok(opened.ok_or_else(|| not_found(&id))??)
}

async fn measure_baseline(State(node): Shared, Path(snapshot): Path<SnapshotId>) -> Result<Json<Baseline>, Failure> {
    Ok(Json(baseline::measure(&node.launcher, node.snapshot(&snapshot)?).await?))
}
