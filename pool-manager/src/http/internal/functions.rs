//! What edges and runners ask and tell about functions.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State, rejection::JsonRejection},
    http::StatusCode,
    routing::post,
};
use hotbed_protocol::{
    Error, ErrorKind,
    api::Invocation,
    function::{Activity, Address, Caller, Changes, Credential, Deferred, FunctionRoute, Watch},
};

use super::{App, Failure, body, detached};
use crate::{Manager, error::catalog_failed};

/// Room for the most that a runner tells at once, with every byte escaped.
const MAX_ACTIVITY_BYTES: usize = 64 << 20;

type Asked<T> = Result<Json<T>, JsonRejection>;
type Answer<T> = Result<Json<T>, Failure>;

pub(super) fn router() -> Router<Arc<Manager>> {
    Router::new()
        .route("/route", post(route))
        .route("/caller", post(caller))
        .route("/changes", post(changes))
        .route("/invocations", post(defer))
        .route("/activity", post(activity).layer(DefaultBodyLimit::max(MAX_ACTIVITY_BYTES)))
}

async fn route(State(manager): App, address: Asked<Address>) -> Answer<FunctionRoute> {
    Ok(Json(manager.function_route(&body(address)?)?))
}

async fn caller(State(manager): App, credential: Asked<Credential>) -> Answer<Caller> {
    Ok(Json(manager.caller(&body(credential)?).await?))
}

async fn changes(State(manager): App, watch: Asked<Watch>) -> Answer<Changes> {
    Ok(Json(manager.functions.changes.watch(body(watch)?, &manager.functions.stopping).await))
}

async fn defer(State(manager): App, asked: Asked<Deferred>) -> Answer<Invocation> {
    let asked = body(asked)?;
    let stored = detached(&manager, |manager| async move { manager.defer(&asked, None).await }).await;
    stored.map(Json).map_err(|error| {
        let kinds = [ErrorKind::NotFound, ErrorKind::Conflict, ErrorKind::Full];
        let kind = kinds.into_iter().find(|kind| kind.status() == error.status.as_u16());
        Error::new(kind.unwrap_or(ErrorKind::Internal), error.message).into()
    })
}

async fn activity(State(manager): App, told: Asked<Vec<Activity>>) -> Result<StatusCode, Failure> {
    manager.note_activity(body(told)?).await.map_err(catalog_failed)?;
    Ok(StatusCode::NO_CONTENT)
}
