//! A version from its deploy until it has its traffic, and the end of versions and functions.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::http::StatusCode;
use hotbed_protocol::{
    Error, ErrorKind, Secret, SnapshotId,
    api::{self, Deploy},
    function::FunctionOrder,
};

use super::{checks, secrets_label, traffic};
use crate::{
    Manager,
    catalog::{self, Function, Rollout, Template, Version},
    error::{ApiError, Result},
};

const MAX_FUNCTIONS_OF_A_TENANT: usize = 10_000;
/// How many of a function's versions with no traffic are kept, and how many that failed.
const KEPT_VERSIONS: usize = 10;
const KEPT_FAILURES: usize = 3;
/// How long traffic waits for the instances that it will need.
const HEATING_LIMIT: Duration = Duration::from_secs(60);

impl Manager {
    /// What starts the program of the version that has this snapshot.
    pub(crate) fn function_order(&self, snapshot: &SnapshotId) -> Result<FunctionOrder, Error> {
        let missing = || Error::new(ErrorKind::NotFound, format!("no function has snapshot {snapshot}"));
        let (_, function, number) = self.version_with(snapshot).ok_or_else(missing)?;
        let (version, invalid) = (&function.versions[&number], |message| Error::new(ErrorKind::Invalid, message));
        let locked = || invalid(format!("the secrets of version {number} were stored under another secret_key"));
        let secrets = self.functions.secrets(version).ok_or_else(locked)?;
        let made = order(&function, number, version.program.clone(), version.env.clone(), secrets);
        Ok(made.map_err(|error| invalid(error.message))?.1)
    }

    /// Answers once the version's build is queued.
    pub(crate) async fn deploy(self: &Arc<Self>, tenant: &str, name: &str, mut deploy: Deploy) -> Result<api::Version> {
        let (functions, name) = (&self.functions, checks::name(name)?);
        let _writing = functions.writing.lock().await;
        let function = match functions.get(tenant, &name) {
            Some(function) => function,
            None => Arc::new(self.new_function(tenant, name)?),
        };
        let parent = deploy.from_version.map(|number| self.ready_version(&function, number)).transpose()?;
        let busiest = function.traffic.iter().max_by_key(|(_, weight)| **weight).map(|(number, _)| *number);
        let earlier = deploy.from_version.or(busiest).and_then(|number| function.versions.get(&number));

        let (env, secrets) = self.variables_of(earlier, &mut deploy)?;
        let asked = std::mem::take(&mut deploy.program);
        let asked = match earlier.filter(|_| parent.is_some()) {
            Some(earlier) => checks::inherit(asked, &earlier.program),
            None => asked,
        };
        let number = function.last_version + 1;
        let (spec, order) = order(&function, number, asked, env.clone(), secrets.clone())?;
        checks::settings(&function.settings.clone().with(deploy.settings.clone()))?;
        let rollout = Rollout { settings: deploy.settings.clone(), traffic: deploy.traffic.unwrap_or(100) };
        if rollout.traffic > 100 {
            return Err(ApiError::invalid(format!("traffic is {}, and must be from 0 to 100", rollout.traffic)));
        }

        let version = |build_id: &str| Version {
            number,
            build_id: build_id.into(),
            program: spec,
            env,
            secret_names: secrets.keys().cloned().collect(),
            secrets: functions.sealer.seal(&secrets_label(build_id), &secrets),
            rollout: Some(rollout),
        };
        let build = self.open_version(&function, &deploy, order, parent, version).await?;
        let (manager, id) = (self.clone(), function.id.clone());
        self.tasks.spawn(async move {
            build.await;
            // It also waits for the reload below.
            if let Err(error) = manager.roll_out(&id, Some(number)).await {
                tracing::warn!("version {number} of function {id} will be rolled out later: {}", error.message);
            }
        });
        functions.reload(&function.id).await?;
        self.show_version(&*functions.with_id(&function.id).ok_or_else(super::deleted)?, number)
    }

    fn new_function(&self, tenant: &str, name: String) -> Result<Function> {
        let (settings, traffic, served, versions) = Default::default();
        let (id, tenant, created_at) = (SnapshotId::random().to_string(), tenant.to_owned(), catalog::now());
        let new = Function { id, tenant, name, settings, traffic, served, last_version: 0, versions, created_at };
        let refusal = if self.functions.index.read().by_label.contains_key(&new.label()) {
            format!("the host name fn-{} is another function's; choose another name", new.label())
        } else if self.functions.of(&new.tenant).len() >= MAX_FUNCTIONS_OF_A_TENANT {
            format!("tenant {:?} has {MAX_FUNCTIONS_OF_A_TENANT} functions, which is the limit", new.tenant)
        } else {
            return Ok(new);
        };
        Err(ApiError::new(StatusCode::CONFLICT, refusal))
    }

    /// A name that is given as a variable stops being a secret, and the other way round.
    fn variables_of(
        &self,
        earlier: Option<&Version>,
        deploy: &mut Deploy,
    ) -> Result<(BTreeMap<String, String>, BTreeMap<String, Secret>)> {
        let (env, secrets) = (std::mem::take(&mut deploy.env), std::mem::take(&mut deploy.secrets));
        if let Some(both) =
            env.iter().find(|(name, value)| value.is_some() && secrets.get(*name).is_some_and(Option::is_some))
        {
            return Err(ApiError::invalid(format!("{:?} is in both env and secrets", both.0)));
        }
        let is_named = |name: &String| secrets.contains_key(name) || env.get(name).is_some_and(Option::is_some);
        let mut old_secrets = match earlier {
            Some(earlier) if !earlier.secret_names.iter().all(is_named) => {
                self.functions.secrets(earlier).ok_or_else(|| {
                    let message = format!(
                        "the secrets of version {} were stored under another secret_key; give them all again",
                        earlier.number
                    );
                    ApiError::new(StatusCode::CONFLICT, message)
                })?
            }
            _ => BTreeMap::new(),
        };
        let mut old_env = earlier.map(|earlier| earlier.env.clone()).unwrap_or_default();
        old_secrets.retain(|name, _| !is_named(name));
        old_env.retain(|name, _| secrets.get(name).is_none_or(Option::is_none));
        Ok((
            checks::variables("env", old_env, env, String::as_str)?,
            checks::variables("secrets", old_secrets, secrets, Secret::expose)?,
        ))
    }

    /// Gives their traffic to a function's versions that have become ready: one, or all that no deploy attends to.
    /// Then deletes those that it keeps no longer.
    pub(super) async fn roll_out(&self, id: &str, only: Option<u32>) -> Result<()> {
        drop(self.functions.writing.lock().await);
        let Some(function) = self.functions.with_id(id) else { return Ok(()) };
        for version in function.versions.values().filter(|version| only.is_none_or(|only| only == version.number)) {
            let (Some(rollout), Some(build)) = (&version.rollout, self.build_of(&function, version)) else { continue };
            let snapshot = &build.build.snapshot;
            if only.is_some() {
                self.heat(&function, snapshot, rollout).await;
            } else if self.functions.heating.lock().contains_key(snapshot) {
                continue;
            }
            let changed = self.functions.change(id, |function| {
                let Some(rollout) = function.versions.get_mut(&version.number).and_then(|it| it.rollout.take()) else {
                    return Ok(());
                };
                // Of two deploys that race, the later one wins.
                if function.traffic.keys().all(|&serving| serving < version.number) {
                    function.traffic = traffic::with_share(&function.traffic, version.number, rollout.traffic);
                    function.settings = function.settings.clone().with(rollout.settings);
                    function.settings.min_instances =
                        function.settings.min_instances.min(function.settings.max_instances);
                }
                Ok(())
            });
            let changed = changed.await;
            self.functions.heating.lock().remove(snapshot);
            changed?;
        }
        let surplus = |function: &Function, template: &Template| {
            let idle =
                function.versions.values().rev().filter(|version| !function.traffic.contains_key(&version.number));
            let ready = idle.clone().filter(|version| version.rollout.is_none()).skip(KEPT_VERSIONS);
            let failed = idle.filter(|version| template.draft(&version.build_id).is_some_and(|it| !it.is_unfinished()));
            ready.chain(failed.skip(KEPT_FAILURES)).map(|version| version.build_id.clone()).collect()
        };
        self.delete_builds(id, |function, template| Ok(surplus(function, template))).await
    }

    /// Has as many instances of a new version started as its share of the present requests needs.
    async fn heat(&self, function: &Function, snapshot: &SnapshotId, rollout: &Rollout) {
        let settings = function.settings.clone().with(rollout.settings.clone());
        let running = self.instances(function).running.max(settings.min_instances);
        let wanted =
            (running * rollout.traffic).div_ceil(100).min(settings.max_instances).min(function.settings.max_instances);
        self.functions.heating.lock().insert(snapshot.clone(), wanted);
        let heated = async {
            while self.functions.census.lock().of(snapshot).running < wanted
                && self.functions.with_id(&function.id).is_some()
            {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        // With a quota, the old version may have the seats that the new one waits for.
        let limit = if self.sandbox_quota(&function.tenant).is_some() { HEATING_LIMIT / 6 } else { HEATING_LIMIT };
        self.functions.stopping.run_until_cancelled(tokio::time::timeout(limit, heated)).await;
    }

    pub(crate) async fn delete_function(&self, function: &Function) -> Result<()> {
        self.delete_builds(&function.id, |_, template| Ok(template.build_ids())).await
    }

    /// Cancels a deploy that is under way, or deletes a version that has no traffic.
    pub(crate) async fn delete_version(&self, function: &Function, number: u32) -> Result<()> {
        let (version, template) = self.version_of(function, number)?;
        if template.draft(&version.build_id).is_some_and(|draft| draft.is_unfinished()) {
            return self.cancel_build(&template, &version.build_id).await;
        }
        let pick = |function: &Function, _: &Template| {
            let why = match function.traffic.contains_key(&number) {
                true => "has traffic; move that first",
                false if function.versions.len() == 1 => "is the only one; delete the function instead",
                false => return Ok(vec![version.build_id.clone()]),
            };
            Err(ApiError::new(StatusCode::CONFLICT, format!("version {number} {why}")))
        };
        self.delete_builds(&function.id, pick).await
    }

    /// The function goes with its last build.
    async fn delete_builds(
        &self,
        id: &str,
        pick: impl FnOnce(&Function, &Template) -> Result<Vec<String>>,
    ) -> Result<()> {
        let writing = self.functions.writing.lock().await;
        let Some((function, template)) = self.functions.with_id(id).zip(self.templates.shelf().get(id)) else {
            return Ok(());
        };
        let ids = pick(&function, &template)?;
        if ids.is_empty() {
            return Ok(());
        }
        let deleted = self.templates.prune(id, |_| ids).await?;
        self.functions.reload(id).await?;
        drop(writing);
        self.functions.changes.announce(&function.tenant).await;
        self.clear_away(deleted).await;
        Ok(())
    }
}

/// Also gives `asked` with its defaults filled in.
fn order(
    function: &Function,
    version: u32,
    asked: api::ProgramSpec,
    env: BTreeMap<String, String>,
    secrets: BTreeMap<String, Secret>,
) -> Result<(api::ProgramSpec, FunctionOrder)> {
    let (spec, entry, program) = checks::program(asked, !secrets.is_empty())?;
    let (concurrency, start_timeout_s) = (spec.concurrency.unwrap_or(1), spec.start_timeout.unwrap_or(1));
    let name = function.name.clone();
    Ok((spec, FunctionOrder { name, version, entry, program, concurrency, start_timeout_s, env, secrets }))
}
