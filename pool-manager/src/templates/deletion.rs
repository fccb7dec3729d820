//! Deletes templates and builds, with what was derived from them.

use std::sync::Arc;

use super::Templates;
use crate::{
    catalog::{Build, Template},
    error::Result,
};

/// What is left to do about builds that have left the catalog.
#[derive(Default)]
pub(crate) struct Deleted {
    /// Their snapshots have to be removed.
    pub(crate) builds: Vec<Arc<Build>>,
    /// The ids of those that may still run.
    pub(crate) unfinished: Vec<String>,
}

impl Deleted {
    fn add(&mut self, template: &Template, ids: &[String]) {
        self.builds.extend(template.builds.iter().filter(|build| ids.contains(&build.id)).cloned());
        self.unfinished.extend(template.unfinished().map(|draft| draft.id.clone()).filter(|id| ids.contains(id)));
    }
}

impl Templates {
    /// Deletes the build that a tag or a build's id picks. A bare name or id, or the last tag, takes the whole template
    /// with it. A tag that shares its build goes alone.
    pub(crate) async fn delete(&self, tenant: &str, reference: &str) -> Result<Deleted> {
        let _writing = self.writing.lock().await;
        let (name, pick) = reference.split_once(':').map_or((reference, None), |(name, pick)| (name, Some(pick)));
        let template = self.shelf.own(tenant, name, "deleted")?;
        let ids = match pick.map(str::to_ascii_lowercase) {
            None => template.build_ids(),
            Some(id) if template.draft(&id).is_some() => vec![id],
            Some(pick) => {
                let found = self.shelf.find(tenant, reference)?;
                if found.tag.is_some() && template.tags_of(&found.build).count() > 1 {
                    self.catalog.remove_tags(&template, &[pick]).await?;
                    self.reload(&template.id).await?;
                    return Ok(Deleted::default());
                }
                let has_more = template.tags.iter().any(|tag| tag.build_id != found.build.id)
                    || template.unfinished().next().is_some();
                // Only the last tag takes the rest with it, and a build that has none is not that.
                let is_last = !has_more && template.tags_of(&found.build).next().is_some();
                if is_last { template.build_ids() } else { vec![found.build.id.clone()] }
            }
        };
        let mut deleted = Deleted::default();
        self.delete_builds(&template, &ids, &mut deleted).await?;
        Ok(deleted)
    }

    /// Deletes the builds that `pick` chooses from the template as it is by then.
    pub(crate) async fn prune(&self, id: &str, pick: impl FnOnce(&Template) -> Vec<String>) -> sqlx::Result<Deleted> {
        let (_writing, mut deleted) = (self.writing.lock().await, Deleted::default());
        if let Some(template) = self.shelf.get(id)
            && let ids = pick(&template)
            && !ids.is_empty()
        {
            self.delete_builds(&template, &ids, &mut deleted).await?;
        }
        Ok(deleted)
    }

    /// Deletes a tenant from the catalog with all that it has.
    pub(crate) async fn delete_tenant(&self, tenant: &str) -> sqlx::Result<Deleted> {
        let (_writing, mut deleted) = (self.writing.lock().await, Deleted::default());
        let (own, others): (Vec<_>, Vec<_>) = self.shelf.all().into_iter().partition(|it| it.tenant == tenant);
        for build in own.iter().flat_map(|template| &template.builds) {
            self.delete_derived(&build.id, &mut deleted).await?;
        }
        self.catalog.delete_tenant(tenant).await?;
        self.spawns.lock().retain(|(_, spawner), _| spawner != tenant);
        for template in own {
            deleted.add(&template, &template.build_ids());
            self.shelf.replace(&template.id, None);
        }
        for shared in others.iter().filter(|template| template.spawns.contains_key(tenant)) {
            let mut shared = Template::clone(shared);
            shared.spawns.remove(tenant);
            self.shelf.replace(&shared.id.clone(), Some(shared));
        }
        Ok(deleted)
    }

    /// What was derived goes first, so that a failure leaves none of it without its parent.
    async fn delete_builds(&self, template: &Template, ids: &[String], deleted: &mut Deleted) -> sqlx::Result<()> {
        for id in ids {
            self.delete_derived(id, deleted).await?;
        }
        self.catalog.delete_builds(&template.id, ids).await?;
        deleted.add(template, ids);
        self.reload(&template.id).await
    }

    async fn delete_derived(&self, build_id: &str, deleted: &mut Deleted) -> sqlx::Result<()> {
        for template in self.shelf.derived_from(build_id) {
            let ids = template.build_ids();
            self.catalog.delete_builds(&template.id, &ids).await?;
            deleted.add(&template, &ids);
            self.shelf.replace(&template.id, None);
        }
        Ok(())
    }
}
