//! The routes for nodes, for what a template asks of them, and for outliving one.

use axum::{Json, extract::State, http::StatusCode};
use hotbed_protocol::{
    api::{self, CHECKPOINT_HEADER, Checkpoints, NodeLabels, Recover, SetCheckpoints},
    node::check_labels,
};

use super::{
    App,
    caller::{Operator, Tenant},
    detached,
    extract::{Id, Name, Object, Params},
    openapi::Reply,
    sandboxes::detail,
};
use crate::{
    admission,
    catalog::Standing,
    error::{ApiError, Result},
};

pub(super) async fn nodes(State(manager): App, _: Operator, params: Params) -> Result<Json<Vec<api::Node>>> {
    params.finish().map(|()| Json(manager.nodes()))
}

pub(super) async fn node(State(manager): App, _: Operator, Name(id): Name) -> Result<Json<api::Node>> {
    manager.node(&id).await.map(Json)
}

pub(super) async fn cordon(app: App, _: Operator, Name(id): Name) -> Result<Json<api::Node>> {
    stand(app, id, Standing::Cordoned).await
}

pub(super) async fn uncordon(app: App, _: Operator, Name(id): Name) -> Result<Json<api::Node>> {
    stand(app, id, Standing::Open).await
}

pub(super) async fn drain(app: App, _: Operator, Name(id): Name) -> Result<Json<api::Node>> {
    stand(app, id, Standing::Draining).await
}

async fn stand(State(manager): App, id: String, standing: Standing) -> Result<Json<api::Node>> {
    detached(&manager, |manager| async move { manager.set_standing(&id, standing).await }).await.map(Json)
}

pub(super) async fn remove_node(State(manager): App, _: Operator, Name(id): Name) -> Result<StatusCode> {
    detached(&manager, |manager| async move { manager.remove_node(&id).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn node_labels(
    State(manager): App,
    Tenant(tenant): Tenant,
    Name(name): Name,
) -> Result<Json<NodeLabels>> {
    Ok(Json(NodeLabels { labels: manager.templates.shelf().template(&tenant, &name)?.node_labels.clone() }))
}

pub(super) async fn set_node_labels(
    State(manager): App,
    Tenant(tenant): Tenant,
    Name(name): Name,
    Object(asked): Object<NodeLabels>,
) -> Result<Json<NodeLabels>> {
    let template = manager.templates.shelf().own(&tenant, &name, "changed")?;
    check_labels(&asked.labels).map_err(|problem| ApiError::invalid(format!("labels {problem}")))?;
    let set = detached(&manager, |manager| async move {
        manager.templates.set_node_labels(&template.id, &asked.labels).await?;
        Ok(asked)
    });
    set.await.map(Json)
}

pub(super) async fn checkpoints(State(manager): App, Tenant(tenant): Tenant, Id(id): Id) -> Result<Json<Checkpoints>> {
    manager.checkpoints(&tenant, &id).await.map(Json)
}

pub(super) async fn set_checkpoints(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    Object(asked): Object<SetCheckpoints>,
) -> Result<Json<Checkpoints>> {
    let set = detached(&manager, |manager| async move {
        manager.set_checkpoints(&tenant, &id, asked.interval_seconds).await?;
        manager.checkpoints(&tenant, &id).await
    });
    set.await.map(Json)
}

pub(super) async fn recover(
    State(manager): App,
    Tenant(tenant): Tenant,
    Id(id): Id,
    Object(Recover { timeout }): Object<Recover>,
) -> Result<Reply<api::Sandbox>> {
    let lifetime_s = timeout.map(|asked| admission::first_timeout_s(Some(asked), 0, &manager.settings)).transpose()?;
    let (heir, taken_at) =
        detached(&manager, |manager| async move { manager.recover(&tenant, &id, lifetime_s).await }).await?;
    let taken_at = [(CHECKPOINT_HEADER, taken_at.to_string())];
    Ok(Reply::new((StatusCode::CREATED, taken_at), detail(&manager, heir).sandbox))
}
