//! The routes.

mod capture;
mod extract;
mod internal;
mod list;
mod page;
mod sandboxes;
mod telemetry;
mod templates;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    http::{Method, StatusCode, Uri},
    middleware,
    routing::{any, get, post, put},
};
use hotbed_protocol::api::BASE_TEMPLATE;
use serde_json::{Value, json};

use self::extract::Tenant;
use crate::{
    Manager,
    error::{ApiError, Result},
    placement::Wanted,
};

type App = State<Arc<Manager>>;

const BUILDS: &str = "building or changing templates";
/// E2B's routes for what Hotbed lacks. They answer 501, since clients read 404 and 409 as answers about the thing.
const UNBUILT: [(&str, &[&str]); 3] = [
    (
        BUILDS,
        &[
            "/v3/templates",
            "/templates/tags",
            "/templates/{id}/files/{hash}",
            "/templates/{id}/builds/{*rest}",
            "/v2/templates/{id}/builds/{*rest}",
        ],
    ),
    ("volumes", &["/volumes", "/volumes/{id}", "/volumecontent/{*rest}"]),
    ("secrets", &["/secrets", "/secrets/{id}"]),
];

pub(crate) fn router(manager: Arc<Manager>) -> Router {
    let builds = || refuse(BUILDS);
    let mut router = Router::new()
        .route("/health", get(health))
        .route("/sandboxes", post(sandboxes::create_v1).get(list::v1))
        .route("/v2/sandboxes", post(sandboxes::create_v2).get(list::v2))
        .route("/sandboxes/metrics", get(telemetry::latest_metrics))
        .route("/sandboxes/{id}", get(sandboxes::get).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/refreshes", post(sandboxes::refresh))
        .route("/sandboxes/{id}/network", put(sandboxes::set_network))
        .route("/sandboxes/{id}/pause", post(capture::pause))
        .route("/sandboxes/{id}/resume", post(capture::resume))
        .route("/sandboxes/{id}/paused-retention", put(capture::set_retention))
        .route("/sandboxes/{id}/fork", post(capture::fork))
        .route("/sandboxes/{id}/snapshots", post(capture::snapshot))
        .route("/sandboxes/{id}/rollback", post(capture::rollback))
        .route("/snapshots", get(capture::list_snapshots))
        .route("/sandboxes/{id}/metrics", get(telemetry::metrics))
        .route("/sandboxes/{id}/logs", get(telemetry::logs_v1))
        .route("/v2/sandboxes/{id}/logs", get(telemetry::logs_v2))
        .route("/templates", get(templates::list_v1).post(builds()))
        .route("/v2/templates", get(templates::list_v2).post(builds()))
        .route("/templates/aliases/{name}", get(templates::alias))
        .route(
            "/templates/{id}",
            get(templates::get_v1).post(builds()).patch(builds()).delete(capture::delete_snapshot),
        )
        .route("/v2/templates/{id}", get(templates::get_v2).patch(builds()))
        .route("/templates/{id}/tags", get(templates::tags))
        .route("/templates/{id}/builds", get(templates::builds))
        .route("/templates/{id}/pool", get(templates::pool).put(templates::set_pool));
    for (feature, paths) in UNBUILT {
        for path in paths {
            router = router.route(path, any(refuse(feature)));
        }
    }
    router
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(extract::read_body))
        .merge(internal::router(manager.clone()))
        .with_state(manager)
}

fn refuse(feature: &'static str) -> impl Fn(Tenant, Method, Uri) -> std::future::Ready<ApiError> + Clone {
    move |_, method, uri| {
        let message = format!("{method} {} is not supported: Hotbed does not offer {feature} yet", uri.path());
        std::future::ready(ApiError::new(StatusCode::NOT_IMPLEMENTED, message))
    }
}

async fn no_route(method: Method, uri: Uri) -> ApiError {
    ApiError::not_found(format!("there is no route {method} {}", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}

async fn health(State(manager): App) -> Result<Json<Value>> {
    if manager.fleet.can_start(Wanted::Builtin(BASE_TEMPLATE)) {
        Ok(Json(json!({ "status": "ok" })))
    } else {
        Err(ApiError::unavailable(manager.fleet.why_not(BASE_TEMPLATE)))
    }
}

/// Runs a change to its end. A handler is dropped when its client disconnects, which would leave the change half done.
async fn detached<T, F>(manager: &Arc<Manager>, change: impl FnOnce(Arc<Manager>) -> F) -> Result<T>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let failed = |error| Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("the call failed: {error}")));
    manager.tasks.spawn(change(manager.clone())).await.unwrap_or_else(failed)
}
