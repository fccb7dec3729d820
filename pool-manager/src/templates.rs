//! Changes templates, and keeps a copy of the catalog's that spares creates the database.

mod builds;
mod deletion;
mod found;
mod names;
mod shelf;

use std::collections::BTreeSet;

use hotbed_protocol::{
    SnapshotId,
    api::{AssignedTags, BASE_TEMPLATE},
    node::{Durability, HeldSnapshot, Labels, Report},
};
use jiff::Timestamp;
use parking_lot::Mutex;

pub(crate) use self::{builds::too_many_builds, deletion::Deleted, found::Found, names::check_tags, shelf::Shelf};
use crate::{
    catalog::{Catalog, DEFAULT_TAG, Publication, Spawns},
    error::{ApiError, Result},
};

pub(crate) struct Templates {
    catalog: Catalog,
    shelf: Shelf,
    /// Held from a write until its reload, so that an older copy never replaces a newer one.
    writing: tokio::sync::Mutex<()>,
    /// Counted here and stored later, or every create would queue for its template's row.
    spawns: Mutex<Spawns>,
}

impl Templates {
    pub(crate) async fn open(catalog: Catalog) -> sqlx::Result<Self> {
        catalog.add_builtin(BASE_TEMPLATE).await?;
        let shelf = Shelf::default();
        for (id, template) in catalog.templates(None).await? {
            shelf.replace(&id, Some(template));
        }
        Ok(Self { catalog, shelf, writing: tokio::sync::Mutex::default(), spawns: Mutex::default() })
    }

    pub(crate) fn shelf(&self) -> &Shelf {
        &self.shelf
    }

    pub(crate) fn is_changing(&self) -> bool {
        self.writing.try_lock().is_err()
    }

    #[cfg(test)]
    pub(crate) async fn begin_change(&self) -> impl Sized {
        self.writing.lock().await
    }

    pub(crate) async fn promote_builtin(&self, id: &str, maker: &Report, held: &HeldSnapshot) -> sqlx::Result<()> {
        self.change(id, self.catalog.promote_builtin(id, maker, held)).await
    }

    /// Gives the new snapshot.
    pub(crate) async fn publish(&self, new: &Publication<'_>) -> sqlx::Result<Option<Found>> {
        let _writing = self.writing.lock().await;
        let known = new.name.and_then(|name| self.shelf.named(&new.source.tenant, name));
        let id = self.catalog.publish_snapshot(known.as_ref().map(|template| &*template.id), new).await?;
        self.reload(&id).await?;
        Ok(self.shelf.holding(new.snapshot))
    }

    pub(crate) async fn assign_tags(&self, tenant: &str, target: &str, tags: &[String]) -> Result<AssignedTags> {
        let tags = check_tags(tags)?;
        let _writing = self.writing.lock().await;
        let template = self.shelf.own(tenant, target.split(':').next().unwrap_or_default(), "tagged")?;
        let Found { build, .. } = self.shelf.find(tenant, target)?;
        names::check_room(&template, &tags)?;
        self.catalog.assign_tags(&template.id, &tags, &build.snapshot).await?;
        self.reload(&template.id).await?;
        Ok(AssignedTags { build_id: build.id.clone(), tags })
    }

    /// A tag that the template does not have is gone already.
    pub(crate) async fn remove_tags(&self, tenant: &str, name: &str, tags: &[String]) -> Result<()> {
        let tags = check_tags(tags)?;
        if tags.iter().any(|tag| tag == DEFAULT_TAG) {
            return Err(ApiError::invalid("the tag \"default\" cannot be removed; assign it to another build instead"));
        }
        let _writing = self.writing.lock().await;
        let template = self.shelf.own(tenant, name, "untagged")?;
        self.catalog.remove_tags(&template, &tags).await?;
        Ok(self.reload(&template.id).await?)
    }

    pub(crate) async fn set_public(&self, id: &str, public: bool) -> sqlx::Result<()> {
        self.change(id, self.catalog.set_public(id, public)).await
    }

    pub(crate) async fn set_node_labels(&self, id: &str, labels: &Labels) -> sqlx::Result<()> {
        self.change(id, self.catalog.set_node_labels(id, labels)).await
    }

    pub(crate) async fn follow_snapshot(
        &self,
        id: &str,
        snapshot: &SnapshotId,
        durability: Durability,
        stored_bytes: u64,
    ) -> sqlx::Result<()> {
        self.change(id, self.catalog.follow_snapshot(snapshot, durability, stored_bytes)).await
    }

    pub(crate) async fn set_pool_size(&self, id: &str, tag: &str, size: Option<u32>, grows: bool) -> sqlx::Result<()> {
        self.change(id, self.catalog.set_pool_size(id, tag, size, grows)).await
    }

    pub(crate) fn count_spawn(&self, id: &str, tenant: &str, at: Timestamp) {
        let mut spawns = self.spawns.lock();
        let (count, last) = spawns.entry((id.to_owned(), tenant.to_owned())).or_insert((0, at));
        *count += 1;
        *last = at.max(*last);
    }

    pub(crate) async fn store_spawns(&self) -> sqlx::Result<()> {
        let _writing = self.writing.lock().await;
        let spawns = std::mem::take(&mut *self.spawns.lock());
        if !spawns.is_empty() {
            self.catalog.add_spawns(&spawns).await?;
        }
        for id in BTreeSet::from_iter(spawns.keys().map(|(id, _)| id)) {
            self.reload(id).await?;
        }
        Ok(())
    }

    /// Makes a write that touches only this template.
    async fn change<T>(&self, id: &str, write: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
        let _writing = self.writing.lock().await;
        let outcome = write.await?;
        self.reload(id).await.map(|()| outcome)
    }

    async fn reload(&self, id: &str) -> sqlx::Result<()> {
        self.shelf.replace(id, self.catalog.templates(Some(id)).await?.remove(id));
        Ok(())
    }
}
