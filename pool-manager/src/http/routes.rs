//! Every route of the public API. They are a table so that the OpenAPI document can be made from it,
//! and a test can hold each one to that and to keeping tenants apart.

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
    App, builds,
    caller::Tenant,
    capture, cluster, events, functions, invocations, list,
    openapi::{self, Described, Operation},
    sandboxes, telemetry, templates, tenants, uploads,
};
use crate::{
    Manager,
    error::{ApiError, Result},
    placement::Wanted,
};

const OLD_BUILDS: &str = "E2B's first build system, which POST /v3/templates replaces";

pub(crate) struct Route {
    pub(crate) method: &'static str,
    pub(crate) path: &'static str,
    pub(crate) handler: MethodRouter<Arc<Manager>>,
    /// The parameters that it takes.
    pub(crate) query: &'static [&'static str],
    /// Those of a success.
    pub(crate) statuses: &'static [u16],
    pub(super) summary: &'static str,
    /// One that Hotbed does not offer has none.
    pub(super) describe: Option<fn() -> Operation>,
}

macro_rules! table {
    ($($method:ident $path:literal $(?[$($parameter:ident)*])? => $handler:path, [$($status:literal)*] $summary:literal,)*) => {
        [$(Route {
            method: stringify!($method),
            path: $path,
            handler: routing::$method($handler),
            query: &[$($(stringify!($parameter)),*)?],
            statuses: &[$($status),*],
            summary: $summary,
            describe: Some(|| Described::describe(&$handler)),
        }),*]
    };
}

pub(crate) fn all() -> Vec<Route> {
    let offered = table! {
        get "/health" => health, [200] "Whether a sandbox of base can be created",
        get "/openapi.json" => openapi::serve, [200] "This document",

        post "/sandboxes" => sandboxes::create_v1, [201] "Create a sandbox, as older SDKs do",
        post "/v2/sandboxes" => sandboxes::create_v2, [201] "Create a sandbox",
        post "/sandboxes-cold" => sandboxes::create_cold, [201] "Create a sandbox from an image",
        get "/sandboxes" ?[metadata] => list::v1, [200] "List all running sandboxes",
        get "/v2/sandboxes" ?[limit nextToken metadata startedAfter order state template] => list::v2,
            [200] "List sandboxes",
        get "/sandboxes/{id}" ?[durability] => sandboxes::get, [200] "Describe a sandbox",
        delete "/sandboxes/{id}" => sandboxes::kill, [204] "Delete a sandbox",
        post "/sandboxes/{id}/connect" => sandboxes::connect, [200 201] "Resume a sandbox or extend its life",
        post "/v2/sandboxes/{id}/connect" => sandboxes::connect, [200 201] "Resume a sandbox or extend its life",
        post "/sandboxes/{id}/timeout" => sandboxes::set_timeout, [204] "Set how much longer a sandbox runs",
        post "/sandboxes/{id}/refreshes" => sandboxes::refresh, [204] "Extend a sandbox's life",
        put "/sandboxes/{id}/network" => sandboxes::set_network, [204] "Change what a sandbox may reach",

        post "/sandboxes/{id}/pause" => capture::pause, [204] "Pause a sandbox",
        post "/sandboxes/{id}/resume" => capture::resume, [201] "Resume a paused sandbox",
        put "/sandboxes/{id}/paused-retention" => capture::set_retention, [204] "Set how long a pause is kept",
        post "/sandboxes/{id}/fork" => capture::fork, [201] "Start copies of a sandbox",
        post "/sandboxes/{id}/snapshots" => capture::snapshot, [201] "Take a snapshot",
        post "/sandboxes/{id}/rollback" => capture::rollback, [200] "Return a sandbox to a snapshot",
        get "/snapshots" ?[limit nextToken sandboxID name] => capture::list_snapshots, [200] "List snapshots",
        get "/sandboxes/{id}/checkpoints" => cluster::checkpoints, [200] "Show the last checkpoint",
        put "/sandboxes/{id}/checkpoints" => cluster::set_checkpoints, [200] "Set how often to take one",
        post "/sandboxes/{id}/recover" => cluster::recover, [201] "Start from a lost sandbox's checkpoint",

        get "/sandboxes/metrics" ?[sandbox_ids] => telemetry::latest_metrics, [200] "The latest samples of sandboxes",
        get "/sandboxes/{id}/metrics" ?[start end] => telemetry::metrics, [200] "A sandbox's samples",
        get "/sandboxes/{id}/logs" ?[start limit] => telemetry::logs_v1, [200] "A sandbox's log, for older clients",
        get "/v2/sandboxes/{id}/logs" ?[cursor limit direction level search] => telemetry::logs_v2,
            [200] "A sandbox's log",

        get "/templates" ?[teamID] => templates::list_v1, [200] "List all templates",
        get "/v2/templates" ?[limit nextToken teamID] => templates::list_v2, [200] "List templates",
        get "/templates/aliases/{name}" => templates::alias, [200] "Find a template by name",
        get "/templates/{id}" ?[limit nextToken] => templates::get_v1, [200] "Describe a template and its builds",
        get "/v2/templates/{id}" => templates::get_v2, [200] "Describe a template",
        patch "/templates/{id}" => templates::change, [200] "Publish a template, or withdraw it",
        patch "/v2/templates/{id}" => templates::change, [200] "Publish a template, or withdraw it",
        delete "/templates/{id}" => templates::delete, [204] "Delete a template or a snapshot",
        get "/templates/{id}/tags" => templates::tags, [200] "List a template's tags",
        post "/templates/tags" => templates::assign_tags, [201] "Give a build tags",
        delete "/templates/tags" => templates::remove_tags, [204] "Remove tags",
        get "/templates/{id}/builds" ?[limit nextToken statuses tags] => templates::builds,
            [200] "List a template's builds",
        get "/pools" => templates::pools, [200] "List pools, with their hits and misses",
        get "/templates/{id}/pool" => templates::pool, [200] "Describe a template's pool",
        put "/templates/{id}/pool" => templates::set_pool, [200] "Set a pool's size",
        put "/templates/{id}/pool/reservation" => templates::reserve, [200] "Reserve warm VMs",
        get "/templates/{id}/node-labels" => cluster::node_labels, [200] "Show the labels that its nodes need",
        put "/templates/{id}/node-labels" => cluster::set_node_labels, [200] "Set the labels that its nodes need",

        post "/v3/templates" => builds::open, [202] "Open a build",
        get "/templates/{id}/files/{hash}" => uploads::link, [201] "Get a link for an upload",
        put "/uploads/{tenant}/{hash}" ?[expires signature] => uploads::put, [200] "Upload to a link",
        post "/v2/templates/{id}/builds/{build}" => builds::start, [202] "Start a build",
        get "/templates/{id}/builds/{build}/status" ?[logsOffset limit level] => builds::status, [200] "Follow a build",
        get "/templates/{id}/builds/{build}/logs" ?[cursor limit direction level source] => builds::logs,
            [200] "A build's log",
        delete "/templates/{id}/builds/{build}" => builds::cancel, [204] "Cancel a build",

        get "/functions" ?[limit nextToken] => functions::list, [200] "List functions",
        get "/functions/{name}" => functions::get, [200] "Describe a function",
        patch "/functions/{name}" => functions::change, [200] "Change a function's settings",
        delete "/functions/{name}" => functions::delete, [204] "Delete a function",
        get "/functions/{name}/files/{hash}" => uploads::link_for, [201] "Get a link for an upload",
        post "/functions/{name}/versions" => functions::deploy, [202] "Deploy a version",
        get "/functions/{name}/versions" => functions::versions, [200] "List versions",
        get "/functions/{name}/versions/{version}" => functions::version, [200] "Describe a version",
        get "/functions/{name}/versions/{version}/status" ?[logsOffset limit level] => functions::status,
            [200] "Follow a deploy",
        delete "/functions/{name}/versions/{version}" => functions::delete_version, [204] "Delete a version",
        put "/functions/{name}/traffic" => functions::set_traffic, [200] "Share the traffic among versions",
        post "/functions/{name}/rollback" => functions::roll_back, [200] "Return to an earlier version",
        get "/functions/{name}/logs" ?[after limit] => functions::logs, [200] "A function's output",
        get "/functions/{name}/metrics" ?[version minutes] => functions::metrics,
            [200] "A function's counts and latencies",
        get "/functions/{name}/pool" => functions::pool, [200] "Describe a function's pool",
        put "/functions/{name}/pool/reservation" => functions::reserve, [200] "Reserve warm VMs",
        post "/functions/{name}/invocations" ?[method path version] => invocations::create,
            [202] "Invoke without waiting",
        get "/functions/{name}/invocations" ?[limit nextToken status] => invocations::list, [200] "List invocations",
        get "/functions/{name}/invocations/{id}" => invocations::get, [200] "Describe an invocation",
        get "/functions/{name}/invocations/{id}/result" => invocations::result, [200] "The program's reply",
        post "/functions/{name}/invocations/{id}/retry" => invocations::retry, [200] "Try a failed invocation again",
        delete "/functions/{name}/invocations/{id}" => invocations::delete, [204] "Delete an invocation",
        get "/access-keys" => functions::access_keys, [200] "List the keys for Lambda's API",
        post "/access-keys" => functions::create_access_key, [201] "Make a key for Lambda's API",
        delete "/access-keys/{id}" => functions::revoke_access_key, [204] "Revoke a key for Lambda's API",

        get "/events" ?[after limit order sandboxID] => events::list, [200] "List events, or follow them",
        get "/webhooks" => events::webhooks, [200] "List webhooks",
        post "/webhooks" => events::create_webhook, [201] "Make a webhook",
        delete "/webhooks/{id}" => events::delete_webhook, [204] "Delete a webhook",
        post "/webhooks/{id}/retry" => events::retry_webhook, [200] "Send what a webhook has not taken",

        get "/tenant" => tenants::own, [200] "Describe the caller's tenant",
        get "/tenants" ?[limit nextToken] => tenants::list, [200] "List tenants",
        post "/tenants" => tenants::create, [201] "Make a tenant",
        get "/tenants/{name}" => tenants::get, [200] "Describe a tenant",
        patch "/tenants/{name}" => tenants::change, [200] "Change a tenant's quotas",
        delete "/tenants/{name}" ?[force] => tenants::delete, [204] "Delete a tenant",
        get "/keys" ?[limit nextToken tenant] => tenants::list_keys, [200] "List API keys",
        post "/keys" => tenants::create_key, [201] "Make an API key",
        delete "/keys/{id}" => tenants::revoke_key, [204] "Revoke an API key",

        get "/nodes" => cluster::nodes, [200] "List nodes",
        get "/nodes/{id}" => cluster::node, [200] "Describe a node",
        delete "/nodes/{id}" => cluster::remove_node, [204] "Give up a node that has stopped",
        post "/nodes/{id}/cordon" => cluster::cordon, [200] "Give a node nothing new",
        post "/nodes/{id}/uncordon" => cluster::uncordon, [200] "End a cordon or a drain",
        post "/nodes/{id}/drain" => cluster::drain, [200] "Move all off a node",
    };
    let old_builds = ["/templates", "/v2/templates", "/templates/{id}", "/templates/{id}/builds/{build}"];
    let volumes = ["/volumes", "/volumes/{id}", "/volumecontent/{*rest}"];
    let mut all = Vec::from(offered);
    all.extend(old_builds.map(|path| unbuilt("post", path, OLD_BUILDS)));
    all.extend(volumes.map(|path| unbuilt("any", path, "volumes")));
    all.extend(["/secrets", "/secrets/{id}"].map(|path| unbuilt("any", path, "secrets")));
    all
}

/// E2B's routes for what Hotbed lacks answer 501, since clients read 404 and 409 as answers about the thing.
fn unbuilt(method: &'static str, path: &'static str, feature: &'static str) -> Route {
    let refuse = async move |_: Tenant, method: Method, uri: Uri| {
        let message = format!("{method} {} is not supported: Hotbed does not offer {feature}", uri.path());
        ApiError::new(StatusCode::NOT_IMPLEMENTED, message)
    };
    let handler = if method == "post" { routing::post(refuse) } else { routing::any(refuse) };
    Route { method, path, handler, query: &[], statuses: &[], summary: feature, describe: None }
}

async fn health(State(manager): App) -> Result<Json<Value>> {
    if manager.fleet.can_start(Wanted::Builtin(BASE_TEMPLATE)) {
        Ok(Json(json!({ "status": "ok" })))
    } else {
        Err(manager.not_ready(BASE_TEMPLATE))
    }
}
