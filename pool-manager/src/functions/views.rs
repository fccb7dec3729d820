//! Functions and versions as clients see them.

use std::sync::Arc;

use axum::http::StatusCode;
use hotbed_protocol::{
    api::{self, BuildInfo, BuildStatus},
    function::{HOST_PREFIX, PATH_PREFIX},
};

use crate::{
    Manager,
    builds::LogQuery,
    catalog::{Function, Template, Version},
    error::{ApiError, Result},
    templates::Found,
};

/// The longest label of a host name.
const MAX_LABEL: usize = 63;

impl Manager {
    pub(crate) async fn show_function(&self, function: &Function) -> Result<api::Function> {
        let builds = function.versions.values().filter_map(|version| self.build_of(function, version));
        Ok(api::Function {
            name: function.name.clone(),
            tenant: function.tenant.clone(),
            path: format!("{PATH_PREFIX}{}.{}/", function.name, function.tenant),
            host: Some(format!("{HOST_PREFIX}{}", function.label())).filter(|label| label.len() <= MAX_LABEL),
            settings: function.settings.clone(),
            traffic: function.traffic.clone(),
            instances: self.instances(function),
            warm: builds.map(|build| self.fleet.warm(build.wanted())).sum(),
            next_runs: self.catalog.next_runs(function).await?,
            created_at: function.created_at,
        })
    }

    pub(crate) fn show_version(&self, function: &Function, number: u32) -> Result<api::Version> {
        let (version, template) = self.version_of(function, number)?;
        let (status, size, created_at, instances) =
            match (template.build(&version.build_id), template.draft(&version.build_id)) {
                (Some(build), _) => (
                    status(version),
                    build.resources,
                    build.created_at,
                    self.functions.census.lock().of(&build.snapshot),
                ),
                (_, Some(draft)) => (draft.status, draft.resources, draft.created_at, Default::default()),
                _ => return Err(no_version(function, number)),
            };
        Ok(api::Version {
            version: number,
            status,
            traffic: function.traffic.get(&number).copied().unwrap_or(0),
            program: version.program.clone(),
            env: version.env.clone(),
            secrets: version.secret_names.clone(),
            cpu_count: size.vcpus,
            memory_mb: size.memory_mib,
            instances,
            created_at,
        })
    }

    pub(crate) async fn deploy_info(&self, function: &Function, number: u32, query: LogQuery) -> Result<BuildInfo> {
        let (version, template) = self.version_of(function, number)?;
        let info = self.build_info(&template, &version.build_id, query).await?;
        Ok(if info.status == BuildStatus::Ready { BuildInfo { status: status(version), ..info } } else { info })
    }

    /// The pool of the version that has the most traffic.
    pub(crate) fn main_pool(&self, function: &Function) -> Result<Found> {
        let busiest = function.traffic.iter().max_by_key(|(_, weight)| **weight);
        let none = || ApiError::new(StatusCode::CONFLICT, format!("no version of {:?} has traffic", function.name));
        self.ready_version(function, *busiest.ok_or_else(none)?.0)
    }

    pub(super) fn version_of<'a>(&self, function: &'a Function, number: u32) -> Result<(&'a Version, Arc<Template>)> {
        function
            .versions
            .get(&number)
            .zip(self.templates.shelf().get(&function.id))
            .ok_or_else(|| no_version(function, number))
    }

    /// Gives nothing unless its build is ready.
    pub(super) fn build_of(&self, function: &Function, version: &Version) -> Option<Found> {
        Found::of(&self.templates.shelf().get(&function.id)?, &version.build_id)
    }

    pub(super) fn ready_version(&self, function: &Function, number: u32) -> Result<Found> {
        let (version, _) = self.version_of(function, number)?;
        let unready =
            || ApiError::new(StatusCode::CONFLICT, format!("version {number} of {:?} is not ready", function.name));
        self.build_of(function, version).filter(|_| version.rollout.is_none()).ok_or_else(unready)
    }
}

/// That of one whose build is ready.
fn status(version: &Version) -> BuildStatus {
    if version.rollout.is_some() { BuildStatus::Building } else { BuildStatus::Ready }
}

fn no_version(function: &Function, number: u32) -> ApiError {
    ApiError::not_found(format!("function {:?} has no version {number}", function.name))
}
