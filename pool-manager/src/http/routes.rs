//! Every route of the public API. They are a table so that a test can hold each one to keeping tenants apart.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    http::{Method, StatusCode, Uri},
    routing::{self, MethodRouter},
};
use hotbed_protocol::api::BASE_TEMPLATE;
use serde_json::{Value, json};

use super::{
    App, builds, caller::Tenant, capture, cluster, functions, invocations, list, sandboxes, telemetry, templates,
    tenants, uploads,
};
use crate::{
    Manager,
    error::{ApiError, Result},
    placement::Wanted,
};

const OLD_BUILDS: &str = "E2B's first build system, which POST /v3/templates replaces";

macro_rules! table {
    ($($method:ident $path:literal => $handler:expr,)*) => {
        vec![$((stringify!($method), $path, routing::$method($handler))),*]
    };
}

/// The method, the path and the handler of each.
pub(crate) fn all() -> Vec<(&'static str, &'static str, MethodRouter<Arc<Manager>>)> {
    table! {
        get "/health" => health,

        post "/sandboxes" => sandboxes::create_v1,
        post "/v2/sandboxes" => sandboxes::create_v2,
        post "/sandboxes-cold" => sandboxes::create_cold,
        get "/sandboxes" => list::v1,
        get "/v2/sandboxes" => list::v2,
        get "/sandboxes/{id}" => sandboxes::get,
        delete "/sandboxes/{id}" => sandboxes::kill,
        post "/sandboxes/{id}/connect" => sandboxes::connect,
        post "/v2/sandboxes/{id}/connect" => sandboxes::connect,
        post "/sandboxes/{id}/timeout" => sandboxes::set_timeout,
        post "/sandboxes/{id}/refreshes" => sandboxes::refresh,
        put "/sandboxes/{id}/network" => sandboxes::set_network,

        post "/sandboxes/{id}/pause" => capture::pause,
        post "/sandboxes/{id}/resume" => capture::resume,
        put "/sandboxes/{id}/paused-retention" => capture::set_retention,
        post "/sandboxes/{id}/fork" => capture::fork,
        post "/sandboxes/{id}/snapshots" => capture::snapshot,
        post "/sandboxes/{id}/rollback" => capture::rollback,
        get "/snapshots" => capture::list_snapshots,
        get "/sandboxes/{id}/checkpoints" => cluster::checkpoints,
        put "/sandboxes/{id}/checkpoints" => cluster::set_checkpoints,
        post "/sandboxes/{id}/recover" => cluster::recover,

        get "/sandboxes/metrics" => telemetry::latest_metrics,
        get "/sandboxes/{id}/metrics" => telemetry::metrics,
        get "/sandboxes/{id}/logs" => telemetry::logs_v1,
        get "/v2/sandboxes/{id}/logs" => telemetry::logs_v2,

        get "/templates" => templates::list_v1,
        get "/v2/templates" => templates::list_v2,
        get "/templates/aliases/{name}" => templates::alias,
        get "/templates/{id}" => templates::get_v1,
        get "/v2/templates/{id}" => templates::get_v2,
        patch "/templates/{id}" => templates::change,
        patch "/v2/templates/{id}" => templates::change,
        delete "/templates/{id}" => templates::delete,
        get "/templates/{id}/tags" => templates::tags,
        post "/templates/tags" => templates::assign_tags,
        delete "/templates/tags" => templates::remove_tags,
        get "/templates/{id}/builds" => templates::builds,
        get "/templates/{id}/pool" => templates::pool,
        put "/templates/{id}/pool" => templates::set_pool,
        put "/templates/{id}/pool/reservation" => templates::reserve,
        get "/templates/{id}/node-labels" => cluster::node_labels,
        put "/templates/{id}/node-labels" => cluster::set_node_labels,

        post "/v3/templates" => builds::open,
        get "/templates/{id}/files/{hash}" => uploads::link,
        put "/uploads/{tenant}/{hash}" => uploads::put,
        post "/v2/templates/{id}/builds/{build}" => builds::start,
        get "/templates/{id}/builds/{build}/status" => builds::status,
        get "/templates/{id}/builds/{build}/logs" => builds::logs,
        delete "/templates/{id}/builds/{build}" => builds::cancel,

        get "/functions" => functions::list,
        get "/functions/{name}" => functions::get,
        patch "/functions/{name}" => functions::change,
        delete "/functions/{name}" => functions::delete,
        get "/functions/{name}/files/{hash}" => uploads::link_for,
        post "/functions/{name}/versions" => functions::deploy,
        get "/functions/{name}/versions" => functions::versions,
        get "/functions/{name}/versions/{version}" => functions::version,
        get "/functions/{name}/versions/{version}/status" => functions::status,
        delete "/functions/{name}/versions/{version}" => functions::delete_version,
        put "/functions/{name}/traffic" => functions::set_traffic,
        post "/functions/{name}/rollback" => functions::roll_back,
        get "/functions/{name}/logs" => functions::logs,
        get "/functions/{name}/metrics" => functions::metrics,
        get "/functions/{name}/pool" => functions::pool,
        put "/functions/{name}/pool/reservation" => functions::reserve,
        post "/functions/{name}/invocations" => invocations::create,
        get "/functions/{name}/invocations" => invocations::list,
        get "/functions/{name}/invocations/{id}" => invocations::get,
        get "/functions/{name}/invocations/{id}/result" => invocations::result,
        post "/functions/{name}/invocations/{id}/retry" => invocations::retry,
        delete "/functions/{name}/invocations/{id}" => invocations::delete,
        get "/access-keys" => functions::access_keys,
        post "/access-keys" => functions::create_access_key,
        delete "/access-keys/{id}" => functions::revoke_access_key,

        get "/tenant" => tenants::own,
        get "/tenants" => tenants::list,
        post "/tenants" => tenants::create,
        get "/tenants/{name}" => tenants::get,
        patch "/tenants/{name}" => tenants::change,
        delete "/tenants/{name}" => tenants::delete,
        get "/keys" => tenants::list_keys,
        post "/keys" => tenants::create_key,
        delete "/keys/{id}" => tenants::revoke_key,

        get "/nodes" => cluster::nodes,
        get "/nodes/{id}" => cluster::node,
        delete "/nodes/{id}" => cluster::remove_node,
        post "/nodes/{id}/cordon" => cluster::cordon,
        post "/nodes/{id}/uncordon" => cluster::uncordon,
        post "/nodes/{id}/drain" => cluster::drain,

        post "/templates" => unbuilt(OLD_BUILDS),
        post "/v2/templates" => unbuilt(OLD_BUILDS),
        post "/templates/{id}" => unbuilt(OLD_BUILDS),
        post "/templates/{id}/builds/{build}" => unbuilt(OLD_BUILDS),
        any "/volumes" => unbuilt("volumes"),
        any "/volumes/{id}" => unbuilt("volumes"),
        any "/volumecontent/{*rest}" => unbuilt("volumes"),
        any "/secrets" => unbuilt("secrets"),
        any "/secrets/{id}" => unbuilt("secrets"),
    }
}

/// E2B's routes for what Hotbed lacks answer 501, since clients read 404 and 409 as answers about the thing.
fn unbuilt(feature: &'static str) -> impl Fn(Tenant, Method, Uri) -> std::future::Ready<ApiError> + Clone {
    move |_, method, uri| {
        let message = format!("{method} {} is not supported: Hotbed does not offer {feature}", uri.path());
        std::future::ready(ApiError::new(StatusCode::NOT_IMPLEMENTED, message))
    }
}

async fn health(State(manager): App) -> Result<Json<Value>> {
    if manager.fleet.can_start(Wanted::Builtin(BASE_TEMPLATE)) {
        Ok(Json(json!({ "status": "ok" })))
    } else {
        Err(ApiError::unavailable(manager.fleet.why_not(BASE_TEMPLATE)))
    }
}
