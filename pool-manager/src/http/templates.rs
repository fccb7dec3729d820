//! Template lookups, and pool sizes.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use hotbed_protocol::{
    api::{self, Alias, BuildStatus, Pool, SetPool, Tag, TemplateSummary, TemplateV2},
    guest::ENVD_VERSION,
};
use serde_json::json;

use super::{
    App,
    caller::Tenant,
    detached,
    extract::{Name, Object, Params},
    page::{Page, Paging},
};
use crate::{
    Manager,
    catalog::{Build, DEFAULT_TAG, Position, Template},
    error::{ApiError, Result},
    settings::MAX_POOL_SIZE,
    templates::{Found, Shelf},
};

pub(super) async fn alias(State(manager): App, Tenant(tenant): Tenant, Name(name): Name) -> Result<Json<Alias>> {
    let shelf = manager.templates.shelf();
    let template = shelf.find(&tenant, &name)?.template;
    Ok(Json(Alias { template_id: template.id.clone(), public: template.public }))
}

pub(super) async fn list_v1(State(manager): App, tenant: Tenant, params: Params) -> Result<Json<Vec<api::Template>>> {
    Ok(Json(list(&manager, tenant, params).await?))
}

pub(super) async fn list_v2(State(manager): App, tenant: Tenant, mut params: Params) -> Result<Page<api::Template>> {
    let paging = Paging::take(&mut params)?;
    let all = list(&manager, tenant, params).await?;
    Ok(paging.of(all, |entry| Position(entry.summary.created_at, entry.summary.template_id.clone())))
}

async fn list(manager: &Arc<Manager>, Tenant(tenant): Tenant, mut params: Params) -> Result<Vec<api::Template>> {
    // E2B's CLI may send the team of a login. Here the key has chosen the tenant already.
    params.text("teamID");
    params.finish()?;
    let shelf = counted(manager).await?;
    let entries = shelf.of(&tenant).filter(|template| template.builtin).filter_map(|template| {
        let build = template.build(DEFAULT_TAG)?;
        Some(api::Template {
            summary: summary(template, &tenant),
            aliases: template.names.clone(),
            build_id: build.id.clone(),
            cpu_count: build.resources.vcpus,
            memory_mb: build.resources.memory_mib,
            disk_size_mb: build.resources.disk_mib,
            envd_version: ENVD_VERSION.into(),
        })
    });
    Ok(entries.collect())
}

/// The template, with a page of its builds.
pub(super) async fn get_v1(
    State(manager): App,
    Tenant(tenant): Tenant,
    Name(name): Name,
    mut params: Params,
) -> Result<Response> {
    let paging = Paging::take(&mut params)?;
    params.finish()?;
    let shelf = counted(&manager).await?;
    let template = shelf.template(&tenant, &name)?;
    let page = paging.of(all_builds(template), build_position);
    let mut body = json!(summary(template, &tenant));
    body["aliases"] = json!(template.names);
    body["builds"] = json!(page.entries);
    Ok((page.next_token(), Json(body)).into_response())
}

pub(super) async fn get_v2(State(manager): App, Tenant(tenant): Tenant, Name(name): Name) -> Result<Json<TemplateV2>> {
    let shelf = counted(&manager).await?;
    let template = shelf.template(&tenant, &name)?;
    let default_build = template.build(DEFAULT_TAG).map(|default| build(template, default));
    Ok(Json(TemplateV2 { summary: summary(template, &tenant), is_default: template.builtin, default_build }))
}

pub(super) async fn tags(State(manager): App, Tenant(tenant): Tenant, Name(name): Name) -> Result<Json<Vec<Tag>>> {
    let tags = manager.templates.shelf().template(&tenant, &name)?.tags.clone().into_iter();
    Ok(Json(tags.map(|each| Tag { tag: each.tag, build_id: each.build_id, created_at: each.created_at }).collect()))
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
    let mut builds = all_builds(manager.templates.shelf().template(&tenant, &name)?);
    builds.retain(|build| statuses.as_ref().is_none_or(|statuses| statuses.contains(&build.status)));
    builds.retain(|build| tags.as_ref().is_none_or(|tags| tags.iter().any(|tag| build.tags.contains(tag))));
    Ok(paging.of(builds, build_position))
}

pub(super) async fn pool(State(manager): App, Tenant(tenant): Tenant, Name(name): Name) -> Result<Json<Pool>> {
    let shelf = manager.templates.shelf();
    let found = shelf.find(&tenant, &name)?;
    Ok(Json(Pool { size: found.pool_size(&manager.settings), warm: manager.fleet.warm(found.wanted()) }))
}

pub(super) async fn set_pool(
    State(manager): App,
    Tenant(tenant): Tenant,
    Name(name): Name,
    Object(SetPool { size }): Object<SetPool>,
) -> Result<Json<Pool>> {
    let shelf = manager.templates.shelf();
    let found @ Found { template, tag, .. } = shelf.find(&tenant, &name)?;
    let tag = tag.ok_or_else(|| ApiError::invalid("a pool belongs to a tag, and not to a build's id"))?.tag.clone();
    if template.tenant != *tenant {
        return Err(ApiError::new(StatusCode::FORBIDDEN, format!("only its owner sets the pool of template {name:?}")));
    }
    if let Some(size) = size.filter(|&size| size > MAX_POOL_SIZE) {
        return Err(ApiError::invalid(format!("size is {size}, and the limit is {MAX_POOL_SIZE}")));
    }
    manager.check_pool(&shelf, &found, size.unwrap_or(0))?;
    let id = template.id.clone();
    detached(&manager, |manager| async move { Ok(manager.templates.set_pool_size(&id, &tag, size).await?) }).await?;
    pool(State(manager), Tenant(tenant), Name(name)).await
}

/// The templates, with every create so far in their counts.
async fn counted(manager: &Arc<Manager>) -> Result<Arc<Shelf>> {
    detached(manager, |manager| async move { Ok(manager.templates.store_spawns().await?) }).await?;
    Ok(manager.templates.shelf())
}

fn summary(template: &Template, tenant: &str) -> TemplateSummary {
    let spawns = template.spawns.get(tenant);
    TemplateSummary {
        template_id: template.id.clone(),
        names: template.names.clone(),
        public: template.public,
        created_at: template.created_at,
        updated_at: template.updated_at,
        created_by: None,
        last_spawned_at: spawns.map(|&(_, last)| last),
        spawn_count: spawns.map_or(0, |&(count, _)| count),
        build_count: template.builds.len().try_into().unwrap_or(u32::MAX),
        build_status: if template.builds.is_empty() { BuildStatus::Building } else { BuildStatus::Ready },
    }
}

fn all_builds(template: &Template) -> Vec<api::Build> {
    template.builds.iter().map(|each| build(template, each)).collect()
}

fn build(template: &Template, build: &Build) -> api::Build {
    api::Build {
        build_id: build.id.clone(),
        status: BuildStatus::Ready,
        tags: template.tags.iter().filter(|tag| tag.build_id == build.id).map(|tag| tag.tag.clone()).collect(),
        created_at: build.created_at,
        updated_at: build.finished_at,
        finished_at: Some(build.finished_at),
        cpu_count: build.resources.vcpus,
        memory_mb: build.resources.memory_mib,
        disk_size_mb: build.resources.disk_mib,
        envd_version: ENVD_VERSION.into(),
    }
}

fn build_position(build: &api::Build) -> Position {
    Position(build.created_at, build.build_id.clone())
}
