//! The routes for runners and edges. They take the cluster token, and fail with [`Error`] as their body.

mod functions;

use std::{sync::Arc, time::Instant};

use axum::{
    Json, Router,
    body::Body,
    extract::{DefaultBodyLimit, Path, Request, State, rejection::JsonRejection},
    http::{StatusCode, header::AUTHORIZATION},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use hotbed_protocol::{
    Error, ErrorKind, SandboxId, SnapshotId,
    api::Node,
    node::{BuildOrder, NODES_PATH, Orders, RECAPTURES_PATH, REPORTS_PATH, Report, UPLOADS_PATH},
    route::{Cursor, Route, RouteChanges, SignedUrl},
};
use tokio_util::io::ReaderStream;

use super::{App, detached};
use crate::{
    Manager,
    catalog::{self, Standing},
    error::{ApiError, catalog_failed},
    sandbox::Sandbox,
};

const MAX_REPORT_BYTES: usize = 16 << 20;
const UPLOAD_PIECE: usize = 256 << 10;
/// How many sandboxes' tokens are tried against a signed URL that names none.
const MAX_SEARCHED: u32 = 1000;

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

pub(super) fn router(manager: Arc<Manager>) -> Router<Arc<Manager>> {
    Router::new()
        .route(REPORTS_PATH, post(report).layer(DefaultBodyLimit::max(MAX_REPORT_BYTES)))
        .route(&format!("{UPLOADS_PATH}/{{tenant}}/{{hash}}"), get(upload))
        .route(&format!("{NODES_PATH}/{{id}}"), get(node).put(set_draining))
        .route(&format!("{RECAPTURES_PATH}/{{snapshot}}"), get(recapture))
        .route("/internal/v1/routes/by-signature", post(route_by_signature))
        .route("/internal/v1/routes/changes", post(route_changes))
        .route("/internal/v1/routes/{id}", get(route_by_id))
        .route("/internal/v1/routes/{id}/wake", post(wake))
        .nest(hotbed_protocol::function::INTERNAL_PATH, functions::router())
        .route_layer(middleware::from_fn_with_state(manager, authenticate))
}

async fn authenticate(State(manager): App, request: Request, next: Next) -> Result<Response, Failure> {
    let token = request.headers().get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    if !token.is_some_and(|token| manager.cluster_token.matches(token)) {
        let message = "the pool manager refused the cluster token; every role needs the same cluster_token";
        return Err(Error::new(ErrorKind::Unauthenticated, message).into());
    }
    Ok(next.run(request).await)
}

fn body<T>(json: Result<Json<T>, JsonRejection>) -> Result<T, Error> {
    json.map(|Json(value)| value).map_err(|bad| Error::new(ErrorKind::Invalid, bad.body_text()))
}

async fn report(State(manager): App, report: Result<Json<Report>, JsonRejection>) -> Result<Json<Orders>, Failure> {
    let report = body(report)?;
    if manager.roster.standing(&report.node) == Some(Standing::Removed) {
        let message =
            "this node was removed from the cluster; stop its runner, and start it on an empty data directory";
        return Err(Error::new(ErrorKind::Conflict, message).into());
    }
    manager.roster.note_heartbeat(&report.node, Instant::now());
    manager.fleet.note_heartbeat(&report.node, Instant::now());
    let invitation = manager.membership.admit(&report, &manager.roster).await?;
    let orders = detached(&manager, |manager| async move { Ok(manager.hear(&report).await?) }).await;
    Ok(Json(Orders { invitation, ..orders.map_err(|error| Error::new(ErrorKind::Internal, error.message))? }))
}

async fn recapture(State(manager): App, Path(snapshot): Path<SnapshotId>) -> Result<Json<BuildOrder>, Failure> {
    Ok(Json(manager.recapture_order(&snapshot)?))
}

async fn node(State(manager): App, Path(id): Path<String>) -> Result<Json<Node>, Failure> {
    manager.node(&id).await.map(Json).map_err(about_a_node)
}

async fn set_draining(
    State(manager): App,
    Path(id): Path<String>,
    Json(is_on): Json<bool>,
) -> Result<Json<Node>, Failure> {
    let standing = if is_on { Standing::Draining } else { Standing::Open };
    let set = detached(&manager, |manager| async move { manager.set_standing(&id, standing).await });
    set.await.map(Json).map_err(about_a_node)
}

fn about_a_node(error: ApiError) -> Failure {
    let kind = if error.status == StatusCode::NOT_FOUND { ErrorKind::NotFound } else { ErrorKind::Unavailable };
    Failure(Error::new(kind, error.message))
}

async fn upload(State(manager): App, Path((tenant, hash)): Path<(String, String)>) -> Result<Body, Failure> {
    let file = manager.builds.uploads.read(&tenant, &hash).await.map_err(|error| {
        let kind = if error.kind() == std::io::ErrorKind::NotFound { ErrorKind::NotFound } else { ErrorKind::Internal };
        Error::new(kind, format!("cannot read the upload: {error}"))
    })?;
    Ok(Body::from_stream(ReaderStream::with_capacity(file, UPLOAD_PIECE)))
}

async fn route_by_id(State(manager): App, Path(id): Path<SandboxId>) -> Result<Json<Route>, Failure> {
    let sandbox = manager.routable(&id).await?;
    manager.target(&sandbox.node).address().await?;
    route(&manager, sandbox)
}

async fn wake(State(manager): App, Path(id): Path<SandboxId>) -> Result<Json<Route>, Failure> {
    let woken = detached(&manager, |manager| async move { Ok(manager.wake(&id).await) }).await;
    route(&manager, woken.map_err(|error| Error::new(ErrorKind::Internal, error.message))??)
}

async fn route_changes(
    State(manager): App,
    cursor: Result<Json<Option<Cursor>>, JsonRejection>,
) -> Result<Json<RouteChanges>, Failure> {
    let Some(changes) = manager.catalog.changes(body(cursor)?).await.map_err(catalog_failed)? else {
        return Ok(Json(RouteChanges { cursor: None, anew: true, routes: Vec::new(), gone: Vec::new() }));
    };
    let routes = changes.living.into_iter().filter_map(|sandbox| Some(route(&manager, sandbox).ok()?.0)).collect();
    Ok(Json(RouteChanges { cursor: Some(changes.cursor), anew: changes.anew, routes, gone: changes.gone }))
}

async fn route_by_signature(
    State(manager): App,
    url: Result<Json<SignedUrl>, JsonRejection>,
) -> Result<Json<Route>, Failure> {
    let url = body(url)?;
    let tokens = manager.catalog.tokens(MAX_SEARCHED + 1, catalog::now()).await.map_err(catalog_failed)?;
    match tokens.iter().take(MAX_SEARCHED as usize).find(|(_, token)| url.is_signed_by(token)) {
        Some((id, _)) => route(&manager, manager.routable(id).await?),
        None if tokens.len() > MAX_SEARCHED as usize => {
            let message = format!(
                "this URL names no sandbox, and none of the newest {MAX_SEARCHED} signed it; \
                 use host routing: 49983-{{id}}.{{domain}}"
            );
            Err(Error::new(ErrorKind::Invalid, message).into())
        }
        None => Err(Error::new(ErrorKind::NotFound, "no sandbox made this signature").into()),
    }
}

fn route(manager: &Manager, sandbox: Sandbox) -> Result<Json<Route>, Failure> {
    Ok(Json(Route {
        runner: manager.fleet.address(&sandbox.node)?,
        paused: sandbox.shown_pause().is_some(),
        moving: sandbox.policy.moving.is_some(),
        is_node_silent: manager.roster.silence_of(&sandbox.node).is_some(),
        auto_resume: sandbox.policy.auto_resume,
        epoch: sandbox.epoch,
        sandbox: sandbox.id,
        envd_token: sandbox.envd_token,
        ingress: sandbox.network.ingress,
    }))
}
