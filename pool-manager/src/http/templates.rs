//! Template lookups, tags, publishing, deletion and pool sizes.

mod shown;

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use hotbed_protocol::api::{
    self, Alias, AssignTags, AssignedTags, BuildStatus, ChangeTemplate, ChangedTemplate, Pool, RemoveTags, SetPool,
    Tag, TemplateV2,
};
use serde_json::json;

use self::shown::Shown;
use super::{
    App,
    caller::Tenant,
    detached,
    extract::{Name, Object, Params},
    openapi::Reply,
    page::{Page, Paging},
};
use crate::{
    Manager,
    catalog::{DEFAULT_TAG, Position, Template},
    error::{ApiError, Result},
    settings::MAX_POOL_SIZE,
    templates::Shelf,
};

/// A bare name exists unless all of its builds have failed. Harbor asks for the id of one that is still being built.
pub(super) async fn alias(State(manager): App, Tenant(tenant): Tenant, Name(name): Name) -> Result<Json<Alias>> {
    let shelf = manager.templates.shelf();
    let template = match (!name.contains(':')).then(|| shelf.template(&tenant, &name)).transpose()? {
        Some(template) if !template.builds.is_empty() => template,
        Some(template) if template.tenant == *tenant && template.unfinished().next().is_some() => template,
        _ => shelf.find(&tenant, &name)?.template,
    };
    Ok(Json(Alias { template_id: template.id.clone(), public: template.public }))
}

pub(super) async fn list_v1(
    State(manager): App,
    Tenant(tenant): Tenant,
    params: Params,
) -> Result<Json<Vec<api::Template>>> {
    let mut templates = list(&manager, params).await?.listed(&tenant, None, usize::MAX);
    templates.sort_by_key(|template| template.created_at);
    Ok(Json(entries(&templates, &tenant)))
}

pub(super) async fn list_v2(
    State(manager): App,
    Tenant(tenant): Tenant,
    mut params: Params,
) -> Result<Page<api::Template>> {
    let paging = Paging::take(&mut params)?;
    let listed = list(&manager, params).await?.listed(&tenant, paging.after.as_ref(), paging.limit.into());
    let page = paging.of(listed, |template| template.position());
    Ok(Page { entries: entries(&page.entries, &tenant), next: page.next })
}

async fn list(manager: &Arc<Manager>, mut params: Params) -> Result<&Shelf> {
    // E2B's CLI may send the team of a login. Here the key has chosen the tenant already.
    params.text("teamID");
    params.finish()?;
    counted(manager).await
}

fn entries(templates: &[Arc<Template>], tenant: &str) -> Vec<api::Template> {
    templates.iter().filter_map(|template| Shown { template, tenant }.entry()).collect()
}

/// The template, with a page of its builds.
pub(super) async fn get_v1(
    State(manager): App,
    Tenant(tenant): Tenant,
    Name(name): Name,
    mut params: Params,
) -> Result<Reply<api::TemplateWithBuilds>> {
    let paging = Paging::take(&mut params)?;
    params.finish()?;
    let template = counted(&manager).await?.template(&tenant, &name)?;
    let shown = Shown { template: &template, tenant: &tenant };
    let page = paging.of(shown.builds(), build_position);
    let mut body = shown.entry().map_or_else(|| json!(shown.summary()), |entry| json!(entry));
    body["aliases"] = body["names"].clone();
    body["builds"] = json!(page.entries);
    Ok(Reply::like((page.next_token(), ()), Json(body)))
}

pub(super) async fn get_v2(State(manager): App, Tenant(tenant): Tenant, Name(name): Name) -> Result<Json<TemplateV2>> {
    let template = counted(&manager).await?.template(&tenant, &name)?;
    let shown = Shown { template: &template, tenant: &tenant };
    let default_build = template.build(DEFAULT_TAG).map(|default| shown.build(default));
    Ok(Json(TemplateV2 { summary: shown.summary(), is_default: template.is_builtin(), default_build }))
}

pub(super) async fn change(
    State(manager): App,
    Tenant(tenant): Tenant,
    Name(name): Name,
    Object(ChangeTemplate { public }): Object<ChangeTemplate>,
) -> Result<Json<ChangedTemplate>> {
    let template = manager.templates.shelf().own(&tenant, &name, "changed")?;
    let names = template.names.iter().map(|name| format!("{tenant}/{name}")).collect();
    if let Some(public) = public {
        detached(&manager, |manager| async move { Ok(manager.templates.set_public(&template.id, public).await?) })
            .await?;
    }
    Ok(Json(ChangedTemplate { names }))
}

pub(super) async fn delete(State(manager): App, Tenant(tenant): Tenant, Name(name): Name) -> Result<StatusCode> {
    detached(&manager, |manager| async move { manager.delete_template(&tenant, &name).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn tags(State(manager): App, Tenant(tenant): Tenant, Name(name): Name) -> Result<Json<Vec<Tag>>> {
    let template = manager.templates.shelf().template(&tenant, &name)?;
    Ok(Json(Shown { template: &template, tenant: &tenant }.tags()))
}

pub(super) async fn assign_tags(
    State(manager): App,
    Tenant(tenant): Tenant,
    Object(AssignTags { target, tags }): Object<AssignTags>,
) -> Result<(StatusCode, Json<AssignedTags>)> {
    let assign = |manager: Arc<Manager>| async move { manager.templates.assign_tags(&tenant, &target, &tags).await };
    Ok((StatusCode::CREATED, Json(detached(&manager, assign).await?)))
}

pub(super) async fn remove_tags(
    State(manager): App,
    Tenant(tenant): Tenant,
    Object(RemoveTags { name, tags }): Object<RemoveTags>,
) -> Result<StatusCode> {
    detached(&manager, |manager| async move { manager.templates.remove_tags(&tenant, &name, &tags).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn builds(
    State(manager): App,
    Tenant(tenant): Tenant,
    Name(name): Name,
    mut params: Params,
) -> Result<Page<api::Build>> {
    let paging = Paging::take(&mut params)?;
    let (statuses, tags) = (params.words::<BuildStatus>("statuses")?, params.words::<String>("tags")?);
    params.finish()?;
    let template = manager.templates.shelf().template(&tenant, &name)?;
    let mut builds = Shown { template: &template, tenant: &tenant }.builds();
    builds.retain(|build| statuses.as_ref().is_none_or(|statuses| statuses.contains(&build.status)));
    builds.retain(|build| tags.as_ref().is_none_or(|tags| tags.iter().any(|tag| build.tags.contains(tag))));
    Ok(paging.of(builds, build_position))
}

pub(super) async fn pool(State(manager): App, Tenant(tenant): Tenant, Name(name): Name) -> Result<Json<Pool>> {
    let found = manager.templates.shelf().find(&tenant, &name)?;
    Ok(Json(manager.show_pool(&found, &tenant)))
}

pub(super) async fn pools(State(manager): App, Tenant(tenant): Tenant) -> Json<Vec<api::PoolEntry>> {
    Json(manager.list_pools(&tenant))
}

pub(super) async fn reserve(
    State(manager): App,
    Tenant(tenant): Tenant,
    Name(name): Name,
    Object(asked): Object<api::Reserve>,
) -> Result<Json<Pool>> {
    manager.reserve(&manager.templates.shelf().find(&tenant, &name)?, &tenant, asked).await.map(Json)
}

pub(super) async fn set_pool(
    State(manager): App,
    Tenant(tenant): Tenant,
    Name(name): Name,
    Object(SetPool { size, grow }): Object<SetPool>,
) -> Result<Json<Pool>> {
    let found = manager.templates.shelf().find(&tenant, &name)?;
    let tag =
        found.tag.clone().ok_or_else(|| ApiError::invalid("a pool belongs to a tag, and not to a build's id"))?.tag;
    if found.template.tenant != *tenant {
        return Err(ApiError::new(StatusCode::FORBIDDEN, format!("only its owner sets the pool of template {name:?}")));
    }
    if let Some(size) = size.filter(|&size| size > MAX_POOL_SIZE) {
        return Err(ApiError::invalid(format!("size is {size}, and the limit is {MAX_POOL_SIZE}")));
    }
    manager.check_pool(&found, size.unwrap_or(0))?;
    let id = found.template.id.clone();
    detached(&manager, |manager| async move { Ok(manager.templates.set_pool_size(&id, &tag, size, grow).await?) })
        .await?;
    pool(State(manager), Tenant(tenant), Name(name)).await
}

/// The templates, with every create so far in their counts.
async fn counted(manager: &Arc<Manager>) -> Result<&Shelf> {
    detached(manager, |manager| async move { Ok(manager.templates.store_spawns().await?) }).await?;
    Ok(manager.templates.shelf())
}

fn build_position(build: &api::Build) -> Position {
    Position(build.created_at, build.build_id.clone())
}
