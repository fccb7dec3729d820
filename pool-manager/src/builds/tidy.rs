//! Ends the builds that nobody carries on, and frees what builds leave behind.

use jiff::{SignedDuration, Timestamp};

use crate::{
    Manager, admission,
    catalog::{self, Draft, Kind, Template},
    placement::Wanted,
};

/// How long an opened build waits to be started. The SDKs give one upload an hour.
const OPEN_LIMIT: SignedDuration = SignedDuration::from_hours(2);
/// How many builds with no tag a template keeps, and how many failed ones: while it changes, and after a day of rest.
/// Harbor builds one name many times at once, and then starts each build by its id.
const KEPT_WHILE_BUSY: usize = 32;
const KEPT_AT_REST: usize = 2;
const REST: SignedDuration = SignedDuration::from_hours(24);

impl Manager {
    /// For the start, when no build that was started can still be running.
    pub(crate) async fn fail_interrupted_builds(&self) -> sqlx::Result<()> {
        for template in self.templates.shelf().all() {
            self.fail_abandoned(&template, catalog::now()).await?;
        }
        Ok(())
    }

    pub(crate) async fn tidy_builds(&self, now: Timestamp) -> sqlx::Result<()> {
        self.templates.store_spawns().await?;
        for template in self.templates.shelf().all() {
            self.fail_abandoned(&template, now).await?;
            if !self.surplus(&template, now).is_empty() {
                self.trim(&template.id, now).await?;
            }
        }
        for account in self.tenants.all() {
            // No client can delete these, so they must not keep a tenant over its quota.
            let Some(most) = account.quotas().stored_bytes else { continue };
            self.evict_derived(&account.name, None, || self.stored_bytes(&account.name) > most).await?;
        }
        let unused_since = now - admission::seconds(self.builds.settings.keep_unused_s);
        self.builds.uploads.prune(unused_since, |tenant| self.templates.shelf().open_since(tenant)).await;
        Ok(())
    }

    async fn fail_abandoned(&self, template: &Template, now: Timestamp) -> sqlx::Result<()> {
        for draft in template.unfinished() {
            let cause = match draft.started_at {
                Some(_) => "the pool manager was interrupted".to_owned(),
                None if draft.created_at + OPEN_LIMIT <= now => format!("it was not started within {OPEN_LIMIT:#}"),
                None => continue,
            };
            if let Ok(_duty) = self.builds.jobs.add(&draft.id, &template.tenant, false, 0) {
                self.fail_idle_build(&template.id, &draft.id, &cause).await?;
            }
        }
        Ok(())
    }

    /// Deletes the builds that a template keeps no longer.
    pub(super) async fn trim(&self, id: &str, now: Timestamp) -> sqlx::Result<()> {
        if !self.templates.prune(id, |template| self.surplus(template, now)).await?.builds.is_empty() {
            self.doomed.notify_one();
        }
        Ok(())
    }

    fn surplus(&self, template: &Template, now: Timestamp) -> Vec<String> {
        let is_unused = template.used_at() + admission::seconds(self.builds.settings.keep_unused_s) <= now;
        match template.kind {
            Kind::Derived if is_unused || self.is_orphan(template) => template.build_ids(),
            Kind::Built if is_unused && template.builds.is_empty() && template.unfinished().next().is_none() => {
                template.build_ids()
            }
            Kind::Built => {
                let kept = if template.updated_at + REST <= now { KEPT_AT_REST } else { KEPT_WHILE_BUSY };
                // A snapshot of a sandbox cannot be made again, so only its owner deletes it.
                let builds = template.builds.iter().filter(|build| build.source.is_none());
                let replaced = builds.filter(|build| template.tags_of(build).next().is_none()).map(|build| &build.id);
                let failed = template.drafts.iter().filter(|draft| !draft.is_unfinished()).map(|Draft { id, .. }| id);
                replaced.skip(kept).chain(failed.skip(kept)).cloned().collect()
            }
            Kind::Derived | Kind::Builtin | Kind::Snapshot | Kind::Function => Vec::new(),
        }
    }

    /// Whether it was made of a build of a built-in template that the runners have replaced.
    fn is_orphan(&self, derived: &Template) -> bool {
        let Some(parent) = &derived.parent else { return false };
        self.templates.shelf().builtins().iter().any(|builtin| {
            let is_gone = |snapshot| !self.fleet.can_start(Wanted::Held(snapshot));
            builtin
                .build(parent)
                .is_some_and(|build| builtin.tags_of(build).next().is_none() && is_gone(&build.snapshot))
        })
    }

    /// Makes room for a tenant's new derived template.
    pub(super) async fn bound_derived(&self, tenant: &str, new: &str) -> sqlx::Result<()> {
        let most = self.builds.settings.max_derived as usize;
        self.evict_derived(tenant, Some(new), || self.templates.shelf().totals(tenant).derived > most).await
    }

    /// Deletes a tenant's derived templates for as long as it has too much, from the one that was used longest ago.
    async fn evict_derived(
        &self,
        tenant: &str,
        spared: Option<&str>,
        has_too_much: impl Fn() -> bool,
    ) -> sqlx::Result<()> {
        if !has_too_much() {
            return Ok(());
        }
        self.templates.store_spawns().await?;
        let mut derived = self.templates.shelf().derived_of(tenant);
        derived.retain(|template| Some(template.id.as_str()) != spared);
        derived.sort_by_cached_key(|template| std::cmp::Reverse(template.used_at()));
        while has_too_much()
            && let Some(oldest) = derived.pop()
        {
            self.templates.prune(&oldest.id, Template::build_ids).await?;
            self.doomed.notify_one();
        }
        Ok(())
    }
}
