//! The runner's HTTP routes, for the pool manager and the edge.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, Path, Query, Request, State},
    http::{StatusCode, header::AUTHORIZATION},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{delete, get, post, put},
};
use hotbed_observe::Role;
use hotbed_protocol::{
    Error, ErrorKind, LogEntry, Metric, SandboxId, Secret, SnapshotId, guest,
    node::{
        Arrive, BareCapture, Baseline, Capture, Epoch, Fork, Forked, KeptRecord, Pause, Remains, Resume, Resumed,
        Rollback, SetDeadline, SetEgress, SnapshotTaken, Start, Started, Status, TakeSnapshot, Usage, Wait,
    },
};
use serde::Deserialize;
use tracing::Instrument;

use crate::{baseline, error::blocking, node::Node, process, sandbox::Guest, tunnel, working_set};

/// Each child comes with its record, which holds its metadata.
const MAX_FORK: usize = 64 << 20;

pub(crate) fn router(node: Arc<Node>, token: Secret) -> Router {
    Router::new()
        .route("/v1/sandboxes/{id}", put(start).get(status).delete(kill))
        .route("/v1/sandboxes/{id}/deadline", put(set_deadline))
        .route("/v1/sandboxes/{id}/egress", put(set_egress))
        .route("/v1/sandboxes/{id}/pause", post(pause))
        .route("/v1/sandboxes/{id}/wait", post(wait))
        .route("/v1/sandboxes/{id}/resume", post(resume))
        .route("/v1/sandboxes/{id}/fork", post(fork).layer(DefaultBodyLimit::max(MAX_FORK)))
        .route("/v1/sandboxes/{id}/snapshots", post(take_snapshot))
        .route("/v1/sandboxes/{id}/rollback", post(roll_back))
        .route("/v1/sandboxes/{id}/arrival", post(arrive))
        .route("/v1/sandboxes/{id}/record", get(record))
        .route("/v1/remains", post(clear_remains))
        .route("/v1/sandboxes/{id}/usage", get(usage))
        .route("/v1/snapshots/{id}", delete(delete_snapshot))
        .route("/v1/sandboxes/{id}/metrics", get(metrics))
        .route("/v1/sandboxes/{id}/logs", get(logs))
        .route("/v1/sandboxes/{id}/ports/{port}", get(open_tunnel))
        .route("/v1/baselines/{snapshot}", post(measure_baseline))
        .route("/v1/baselines/{snapshot}/capture", post(measure_capture))
        .route("/v1/report", get(async |State(node): Shared| Json(node.report())))
        .merge(crate::build::routes())
        .merge(crate::cache::routes())
        .merge(crate::function::routes())
        .merge(crate::pressure::routes())
        .layer(middleware::from_fn_with_state(token, authenticate))
        .layer(middleware::from_fn_with_state(Role::Runner, hotbed_observe::observed))
        .with_state(node)
}

pub(crate) type Shared = State<Arc<Node>>;
type Id = Path<SandboxId>;
pub(crate) type Answer<T> = Result<Json<T>, Failure>;

pub(crate) struct Failure(Error);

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

#[derive(Deserialize)]
struct TunnelQuery {
    epoch: Epoch,
    localhost: bool,
}

async fn authenticate(State(token): State<Secret>, request: Request, next: Next) -> Result<Response, Failure> {
    let presented = request.headers().get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    if !presented.is_some_and(|presented| token.matches(presented)) {
        return Err(Error::new(ErrorKind::Unauthenticated, "the cluster token is missing or wrong").into());
    }
    Ok(next.run(request).await)
}

async fn start(State(node): Shared, Path(id): Id, Json(start): Json<Start>) -> Answer<Started> {
    if id != start.identity.sandbox_id {
        return Err(Error::new(ErrorKind::Invalid, "the path and the identity name different sandboxes").into());
    }
    Ok(Json(node.start(start).await?))
}

async fn status(State(node): Shared, Path(id): Id, Query(at): Query<AtEpoch>) -> Answer<Status> {
    Ok(Json(node.sandbox(&id, Some(at.epoch))?.status()))
}

async fn record(State(node): Shared, Path(id): Id, Query(at): Query<AtEpoch>) -> Answer<Option<KeptRecord>> {
    Ok(Json(node.sandbox(&id, Some(at.epoch))?.record()))
}

async fn kill(State(node): Shared, Path(id): Id, Query(at): Query<AtEpoch>) -> Result<StatusCode, Failure> {
    node.kill(&id, at.epoch).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_deadline(State(node): Shared, Path(id): Id, Json(change): Json<SetDeadline>) -> Answer<Status> {
    Ok(Json(node.sandbox(&id, Some(change.epoch))?.set_deadline(change.deadline).await?))
}

async fn set_egress(State(node): Shared, Path(id): Id, Json(change): Json<SetEgress>) -> Result<StatusCode, Failure> {
    node.sandbox(&id, Some(change.epoch))?.set_egress(change).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn pause(State(node): Shared, Path(id): Id, Json(pause): Json<Pause>) -> Answer<Status> {
    Ok(Json(node.sandbox(&id, Some(pause.epoch))?.pause(pause).await?))
}

async fn wait(State(node): Shared, Path(id): Id, Json(wait): Json<Wait>) -> Answer<Status> {
    Ok(Json(node.sandbox(&id, Some(wait.epoch))?.wait(wait).await?))
}

async fn resume(State(node): Shared, Path(id): Id, Json(resume): Json<Resume>) -> Answer<Resumed> {
    Ok(Json(node.sandbox(&id, Some(resume.epoch))?.resume(resume).await?))
}

async fn fork(State(node): Shared, Path(id): Id, Json(fork): Json<Fork>) -> Answer<Forked> {
    Ok(Json(node.fork(&node.sandbox(&id, Some(fork.epoch))?, fork).await?))
}

async fn take_snapshot(State(node): Shared, Path(id): Id, Json(request): Json<TakeSnapshot>) -> Answer<SnapshotTaken> {
    Ok(Json(node.take_snapshot(&node.sandbox(&id, Some(request.epoch))?, request).await?))
}

async fn roll_back(State(node): Shared, Path(id): Id, Json(request): Json<Rollback>) -> Answer<Status> {
    let sandbox = node.sandbox(&id, Some(request.epoch))?;
    // The sandbox is there, so this must not read as its being gone.
    let snapshot = node.snapshot(&request.snapshot).await.map_err(|error| match error.kind {
        ErrorKind::Unavailable => error,
        _ => Error::new(ErrorKind::Invalid, error.message),
    })?;
    working_set::fetch_ahead(&node.launcher.store, &snapshot);
    Ok(Json(sandbox.roll_back(snapshot.image().await?, request.deadline).await?))
}

async fn arrive(State(node): Shared, Path(id): Id, Json(arrive): Json<Arrive>) -> Answer<Status> {
    // It goes on if the caller gives up, or its entry would be left with no task.
    let arrived = tokio::spawn(node.arrive(id, arrive).in_current_span()).await;
    Ok(Json(arrived.map_err(|error| Error::from_cause(ErrorKind::Internal, &error))??))
}

async fn clear_remains(State(node): Shared, Json(remains): Json<Remains>) -> Result<StatusCode, Failure> {
    node.clear_remains(remains).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn delete_snapshot(State(node): Shared, Path(id): Path<SnapshotId>) -> Result<StatusCode, Failure> {
    node.delete_snapshot(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn usage(State(node): Shared, Path(id): Id) -> Answer<Usage> {
    let vmm = node.sandbox(&id, None)?.guest().await?.vmm;
    Ok(Json(blocking(move || process::usage(vmm)).await?))
}

async fn metrics(State(node): Shared, Path(id): Id) -> Answer<Vec<Metric>> {
    match ask_envd(&node, &id, &guest::Request::Metrics).await? {
        (_, guest::Reply::Metrics(metrics)) => Ok(Json(metrics)),
        _ => Err(crate::Error::Envd("it did not answer with metrics".into()).into()),
    }
}

async fn logs(State(node): Shared, Path(id): Id) -> Answer<Vec<LogEntry>> {
    let (guest, guest::Reply::Logs(mut entries)) = ask_envd(&node, &id, &guest::Request::Logs).await? else {
        return Err(crate::Error::Envd("it did not answer with its log".into()).into());
    };
    entries.extend_from_slice(&guest.events);
    entries.sort_by_key(|entry| entry.timestamp);
    Ok(Json(entries))
}

async fn ask_envd(node: &Node, id: &SandboxId, request: &guest::Request) -> Result<(Arc<Guest>, guest::Reply), Error> {
    let sandbox = node.sandbox(id, None)?;
    let guest = sandbox.guest().await?;
    let reply = sandbox.unless_cut(&guest, guest.envd.call(request)).await??;
    Ok((guest, reply))
}

async fn open_tunnel(
    State(node): Shared,
    Path((id, port)): Path<(SandboxId, u16)>,
    Query(at): Query<TunnelQuery>,
    request: Request,
) -> Result<Response, Failure> {
    Ok(tunnel::open(&node.sandbox(&id, Some(at.epoch))?, port, at.localhost, request).await?)
}

async fn measure_baseline(State(node): Shared, Path(snapshot): Path<SnapshotId>) -> Answer<Baseline> {
    Ok(Json(baseline::measure(&node.launcher, node.snapshot(&snapshot).await?.image().await?).await?))
}

async fn measure_capture(
    State(node): Shared,
    Path(snapshot): Path<SnapshotId>,
    Json(BareCapture { dirty_mib }): Json<BareCapture>,
) -> Answer<Capture> {
    Ok(Json(baseline::capture(&node.launcher, node.snapshot(&snapshot).await?.image().await?, dirty_mib).await?))
}
