//! Serves the routes.

mod builds;
mod caller;
mod capture;
mod cluster;
mod events;
mod extract;
mod functions;
mod internal;
mod invocations;
mod list;
mod openapi;
mod page;
pub(crate) mod routes;
mod sandboxes;
mod telemetry;
mod templates;
mod tenants;
mod uploads;

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    http::{Method, StatusCode, Uri},
    middleware,
};
use hotbed_observe::Role;
use tracing::Instrument;

use crate::{
    Manager,
    error::{ApiError, Result},
};

type App = State<Arc<Manager>>;

pub(crate) fn router(manager: Arc<Manager>) -> Router {
    routes::all()
        .into_iter()
        .fold(Router::new(), |router, route| router.route(route.path, route.handler))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(extract::read_body))
        .merge(internal::router(manager.clone()))
        .layer(middleware::from_fn_with_state(Role::PoolManager, hotbed_observe::observed))
        .with_state(manager)
}

async fn no_route(method: Method, uri: Uri) -> ApiError {
    ApiError::not_found(format!("there is no route {method} {}", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}

/// Runs a change to its end. A handler is dropped when its client disconnects, which would leave the change half done.
async fn detached<T, F>(manager: &Arc<Manager>, change: impl FnOnce(Arc<Manager>) -> F) -> Result<T>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let failed = |error| Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("the call failed: {error}")));
    manager.tasks.spawn(change(manager.clone()).in_current_span()).await.unwrap_or_else(failed)
}
