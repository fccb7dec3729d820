//! Changes templates, and keeps a copy of the catalog's that spares creates the database.

mod shelf;

use std::{collections::BTreeSet, sync::Arc};

use axum::http::StatusCode;
use hotbed_protocol::{
    api::BASE_TEMPLATE,
    node::{HeldSnapshot, Report},
};
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};

pub(crate) use self::shelf::{Found, Shelf, SnapshotName};
use crate::{
    catalog::{Build, Catalog, Publication, Spawns},
    error::{ApiError, Result},
};

pub(crate) struct Templates {
    catalog: Catalog,
    shelf: RwLock<Arc<Shelf>>,
    /// Held from a write until its reload, so that an older copy never replaces a newer one.
    writing: tokio::sync::Mutex<()>,
    /// Counted here and stored later, or every create would queue for its template's row.
    spawns: Mutex<Spawns>,
}

impl Templates {
    pub(crate) async fn open(catalog: Catalog) -> sqlx::Result<Self> {
        catalog.add_builtin(BASE_TEMPLATE).await?;
        let mut shelf = Shelf::default();
        for (id, template) in catalog.templates(None).await? {
            shelf.replace(&id, Some(template));
        }
        let shelf = RwLock::new(Arc::new(shelf));
        Ok(Self { catalog, shelf, writing: tokio::sync::Mutex::default(), spawns: Mutex::default() })
    }

    pub(crate) fn shelf(&self) -> Arc<Shelf> {
        self.shelf.read().clone()
    }

    pub(crate) async fn promote_builtin(&self, id: &str, maker: &Report, held: &HeldSnapshot) -> sqlx::Result<()> {
        let _writing = self.writing.lock().await;
        self.catalog.promote_builtin(id, maker, held).await?;
        self.reload(id).await
    }

    /// Gives a shelf that has the new snapshot.
    pub(crate) async fn publish(&self, new: &Publication<'_>) -> sqlx::Result<Arc<Shelf>> {
        let _writing = self.writing.lock().await;
        let named = |name| Some(self.shelf().named(&format!("{}/{name}", new.source.tenant))?.id.clone());
        let id = self.catalog.publish_snapshot(new.name.and_then(named).as_deref(), new).await?;
        self.reload(&id).await?;
        Ok(self.shelf())
    }

    /// Deletes the build that a tag or a build's id picks, and gives what was deleted. A bare name or id, or the last
    /// tag, takes the whole template with it.
    pub(crate) async fn delete_snapshots(&self, tenant: &str, reference: &str) -> Result<Vec<Build>> {
        let _writing = self.writing.lock().await;
        let (id, doomed) = {
            let shelf = self.shelf();
            let (template, only) = if reference.contains(':') {
                let Found { template, build, .. } = shelf.find(tenant, reference)?;
                (template, template.tags.iter().any(|tag| tag.build_id != build.id).then_some(build))
            } else {
                (shelf.template(tenant, reference)?, None)
            };
            if template.builtin || template.tenant != tenant {
                let message = format!("template {reference:?} is not a snapshot of yours, and cannot be deleted");
                return Err(ApiError::new(StatusCode::FORBIDDEN, message));
            }
            (template.id.clone(), only.map_or_else(|| template.builds.clone(), |build| vec![build.clone()]))
        };
        self.catalog.delete_snapshots(&id, &Vec::from_iter(doomed.iter().map(|build| &build.snapshot))).await?;
        self.reload(&id).await?;
        Ok(doomed)
    }

    /// Deletes a tenant from the catalog with all that it has, and gives the builds among that.
    pub(crate) async fn delete_tenant(&self, tenant: &str) -> sqlx::Result<Vec<Build>> {
        let _writing = self.writing.lock().await;
        let before = self.shelf();
        self.catalog.delete_tenant(tenant).await?;
        self.spawns.lock().retain(|(_, spawner), _| spawner != tenant);
        let mut shelf = self.shelf.write();
        for template in before.of(tenant) {
            let mut shared = (template.tenant != tenant).then(|| template.clone());
            if let Some(shared) = &mut shared {
                shared.spawns.remove(tenant);
            }
            Arc::make_mut(&mut shelf).replace(&template.id, shared);
        }
        Ok(before.builds_of(tenant).cloned().collect())
    }

    pub(crate) async fn set_durability(&self, id: &str, held: &HeldSnapshot) -> sqlx::Result<()> {
        let _writing = self.writing.lock().await;
        self.catalog.set_durability(&held.id, held.durability).await?;
        self.reload(id).await
    }

    pub(crate) async fn set_pool_size(&self, id: &str, tag: &str, size: Option<u32>) -> sqlx::Result<()> {
        let _writing = self.writing.lock().await;
        self.catalog.set_pool_size(id, tag, size).await?;
        self.reload(id).await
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

    async fn reload(&self, id: &str) -> sqlx::Result<()> {
        let template = self.catalog.templates(Some(id)).await?.remove(id);
        Arc::make_mut(&mut self.shelf.write()).replace(id, template);
        Ok(())
    }
}
