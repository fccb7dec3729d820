//! Finds templates by name, in a copy of the catalog's that keeps creates off the database.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use hotbed_protocol::{
    SnapshotId,
    api::BASE_TEMPLATE,
    node::{HeldSnapshot, Report},
};
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};

use crate::{
    Settings,
    catalog::{Build, Catalog, DEFAULT_TAG, OPERATOR, Spawns, Template},
    error::{ApiError, Result},
    placement::Wanted,
};

/// A name further than this many edits from every known one gets no suggestion.
const MAX_TYPOS: usize = 2;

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
        let shelf = RwLock::new(Arc::new(Shelf::new(catalog.templates().await?)));
        Ok(Self { catalog, shelf, writing: tokio::sync::Mutex::default(), spawns: Mutex::default() })
    }

    pub(crate) fn shelf(&self) -> Arc<Shelf> {
        self.shelf.read().clone()
    }

    pub(crate) async fn promote_builtin(&self, id: &str, maker: &Report, held: &HeldSnapshot) -> sqlx::Result<()> {
        let _writing = self.writing.lock().await;
        self.catalog.promote_builtin(id, maker, held).await?;
        self.reload().await
    }

    pub(crate) async fn set_pool_size(&self, id: &str, size: Option<u32>) -> sqlx::Result<()> {
        let _writing = self.writing.lock().await;
        self.catalog.set_pool_size(id, size).await?;
        self.reload().await
    }

    pub(crate) fn count_spawn(&self, id: &str, at: Timestamp) {
        let mut spawns = self.spawns.lock();
        let (count, last) = spawns.entry(id.to_owned()).or_insert((0, at));
        *count += 1;
        *last = at.max(*last);
    }

    pub(crate) async fn store_spawns(&self) -> sqlx::Result<()> {
        let _writing = self.writing.lock().await;
        let spawns = std::mem::take(&mut *self.spawns.lock());
        if spawns.is_empty() {
            return Ok(());
        }
        self.catalog.add_spawns(&spawns).await?;
        self.reload().await
    }

    async fn reload(&self) -> sqlx::Result<()> {
        let shelf = Shelf::new(self.catalog.templates().await?);
        *self.shelf.write() = Arc::new(shelf);
        Ok(())
    }
}

/// Every template, at one moment.
pub(crate) struct Shelf {
    by_id: BTreeMap<String, Template>,
    /// Ids, by `tenant/name`.
    by_name: HashMap<String, String>,
}

/// What `[tenant/]name[:tag]` refers to.
pub(crate) struct Found<'a> {
    pub(crate) template: &'a Template,
    pub(crate) build: &'a Build,
    /// Whether a tag other than the default, or a build's id, picked the build.
    pub(crate) pinned: bool,
}

impl<'a> Found<'a> {
    /// Each runner makes a built-in template by itself, and the bare name means whichever build the runner has.
    pub(crate) fn wanted(&self) -> Wanted<'a> {
        if self.template.builtin && !self.pinned {
            Wanted::Builtin(self.template.name())
        } else {
            Wanted::Snapshot(&self.build.snapshot)
        }
    }
}

impl Shelf {
    fn new(by_id: BTreeMap<String, Template>) -> Self {
        let names = |template: &Template| -> Vec<_> {
            template.names.iter().map(|name| (format!("{}/{name}", template.tenant), template.id.clone())).collect()
        };
        Self { by_name: by_id.values().flat_map(names).collect(), by_id }
    }

    pub(crate) fn get(&self, id: &str) -> Option<&Template> {
        self.by_id.get(id)
    }

    pub(crate) fn builtin(&self, name: &str) -> Option<&Template> {
        self.named(&format!("{OPERATOR}/{name}")).filter(|template| template.builtin)
    }

    /// The tenant's own templates, and the built-in ones.
    pub(crate) fn of<'a>(&'a self, tenant: &'a str) -> impl Iterator<Item = &'a Template> {
        self.by_id.values().filter(move |template| template.tenant == tenant || template.builtin)
    }

    /// The template whose pool a snapshot fills.
    pub(crate) fn pooled(&self, held: &HeldSnapshot) -> Option<Found<'_>> {
        let template = self.builtin(held.builtin.as_deref()?)?;
        Some(Found { template, build: template.build_of(&held.id)?, pinned: false })
    }

    /// The template with this id or `[tenant/]name`.
    pub(crate) fn template(&self, tenant: &str, name: &str) -> Result<&Template> {
        let lower = name.to_ascii_lowercase();
        let found = self.get(&lower).or_else(|| self.named(&lower));
        let found = found.or_else(|| self.named(&format!("{tenant}/{lower}"))).or_else(|| self.builtin(&lower));
        found.filter(|template| template.public || template.tenant == tenant).ok_or_else(|| {
            let known = self.of(tenant).flat_map(|template| &template.names);
            let near = known.filter(|known| known.len().abs_diff(lower.len()) <= MAX_TYPOS);
            let hint = match near.map(|known| (strsim::osa_distance(known, &lower), known)).min() {
                Some((..=MAX_TYPOS, nearest)) => format!("did you mean {nearest:?}?"),
                _ => "GET /templates lists those that exist".into(),
            };
            ApiError::not_found(format!("template {name:?} not found; {hint}"))
        })
    }

    /// The build that `reference` means: a template, then optionally `:` and a tag or a build's id.
    pub(crate) fn find(&self, tenant: &str, reference: &str) -> Result<Found<'_>> {
        let (name, tag) = reference.split_once(':').unwrap_or((reference, DEFAULT_TAG));
        let (template, tag) = (self.template(tenant, name)?, tag.to_ascii_lowercase());
        match template.build(&tag) {
            Some(build) => Ok(Found { template, build, pinned: tag != DEFAULT_TAG }),
            None if template.builtin && template.builds.is_empty() => Err(ApiError::unavailable(format!(
                "template {name:?} is not ready: no runner has finished preparing it"
            ))),
            None => Err(ApiError::not_found(format!("tag or build {tag:?} of template {name:?} does not exist"))),
        }
    }

    fn named(&self, full_name: &str) -> Option<&Template> {
        self.get(self.by_name.get(full_name)?)
    }
}

impl Template {
    /// The size set through the API, else the one in the settings for its name, else the general one.
    pub(crate) fn wanted_pool_size(&self, settings: &Settings) -> u32 {
        let by_name = || self.names.iter().find_map(|name| settings.pool_sizes.get(name).copied());
        self.pool_size.or_else(by_name).unwrap_or(settings.pool_size)
    }

    pub(crate) fn default_snapshot(&self) -> Option<&SnapshotId> {
        self.build(DEFAULT_TAG).map(|build| &build.snapshot)
    }
}
