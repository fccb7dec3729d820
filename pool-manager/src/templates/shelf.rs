//! Finds templates by name, id, tag and snapshot.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use hotbed_protocol::{SnapshotId, api};

use crate::{
    Settings,
    catalog::{Build, DEFAULT_TAG, OPERATOR, Tag, Template},
    error::{ApiError, Result},
    placement::Wanted,
};

/// A name further than this many edits from every known one gets no suggestion.
const MAX_TYPOS: usize = 2;
const MAX_NAME_BYTES: usize = 128;

/// Every template, at one moment.
#[derive(Clone, Default)]
pub(crate) struct Shelf {
    by_id: BTreeMap<String, Arc<Template>>,
    /// By `tenant/name`.
    by_name: HashMap<String, Arc<Template>>,
    by_snapshot: HashMap<SnapshotId, Arc<Template>>,
}

/// What `[tenant/]name[:tag]` refers to.
#[derive(Clone, Copy)]
pub(crate) struct Found<'a> {
    pub(crate) template: &'a Template,
    pub(crate) build: &'a Build,
    /// The tag that picked the build, if its id did not.
    pub(crate) tag: Option<&'a Tag>,
}

/// What a new snapshot is to be called.
pub(crate) struct SnapshotName {
    pub(crate) name: Option<String>,
    pub(crate) tag: String,
}

impl<'a> Found<'a> {
    pub(crate) fn of(template: &'a Template, tag_or_id: &str) -> Option<Self> {
        let tag = template.tags.iter().find(|tag| tag.tag == tag_or_id);
        Some(Self { template, build: template.build(tag_or_id)?, tag })
    }

    /// Whether a tag other than the default, or a build's id, picked the build.
    pub(crate) fn pinned(&self) -> bool {
        self.tag.is_none_or(|tag| tag.tag != DEFAULT_TAG)
    }

    /// Each runner makes a built-in template by itself, and the bare name means whichever build the runner has.
    pub(crate) fn wanted(&self) -> Wanted<'a> {
        if self.template.builtin && !self.pinned() {
            Wanted::Builtin(self.template.name())
        } else {
            Wanted::Snapshot(&self.build.snapshot)
        }
    }

    /// The size set through the API, else the one in the settings for its `tenant/name`, where a bare name is the
    /// operator's. Only a built-in template has a pool that nobody asked for.
    pub(crate) fn pool_size(&self, settings: &Settings) -> u32 {
        let by_name = settings.pool_sizes.iter().find_map(|(key, &size)| {
            let (tenant, name) = key.split_once('/').unwrap_or((OPERATOR, key));
            (self.template.tenant == tenant && self.template.names.iter().any(|own| own == name)).then_some(size)
        });
        let from_settings = by_name.or(self.template.builtin.then_some(settings.pool_size)).filter(|_| !self.pinned());
        self.tag.and_then(|tag| tag.pool_size).or(from_settings).unwrap_or(0)
    }

    /// As clients see it, if it is a tagged snapshot of a sandbox.
    pub(crate) fn as_snapshot(&self) -> Option<api::Snapshot> {
        let (Self { template, build, .. }, tag) = (self, &self.tag?.tag);
        let names: Vec<_> = template.names.iter().map(|name| format!("{}/{name}:{tag}", template.tenant)).collect();
        Some(api::Snapshot {
            snapshot_id: names.first().cloned().unwrap_or_else(|| format!("{}:{tag}", template.id)),
            names,
            build_id: build.id.clone(),
            sandbox_id: build.source.clone()?,
            created_at: build.created_at,
            durability: build.durability,
        })
    }
}

impl Shelf {
    /// Adds, changes or removes a template.
    pub(super) fn replace(&mut self, id: &str, new: Option<Template>) {
        let full_name = |template: &Template, name| format!("{}/{name}", template.tenant);
        if let Some(old) = self.by_id.remove(id) {
            old.names.iter().for_each(|name| drop(self.by_name.remove(&full_name(&old, name.clone()))));
            old.builds.iter().for_each(|build| drop(self.by_snapshot.remove(&build.snapshot)));
        }
        if let Some(new) = new.map(Arc::new) {
            self.by_name.extend(new.names.iter().map(|name| (full_name(&new, name.clone()), new.clone())));
            self.by_snapshot.extend(new.builds.iter().map(|build| (build.snapshot.clone(), new.clone())));
            self.by_id.insert(id.to_owned(), new);
        }
    }

    pub(crate) fn get(&self, id: &str) -> Option<&Template> {
        self.by_id.get(id).map(Arc::as_ref)
    }

    pub(super) fn named(&self, full_name: &str) -> Option<&Template> {
        self.by_name.get(full_name).map(Arc::as_ref)
    }

    pub(crate) fn builtin(&self, name: &str) -> Option<&Template> {
        self.named(&format!("{OPERATOR}/{name}")).filter(|template| template.builtin)
    }

    /// The tenant's own templates, and the built-in ones.
    pub(crate) fn of<'a>(&'a self, tenant: &'a str) -> impl Iterator<Item = &'a Template> {
        self.by_id.values().map(Arc::as_ref).filter(move |template| template.tenant == tenant || template.builtin)
    }

    /// The builds that the tenant has made.
    pub(crate) fn builds_of<'a>(&'a self, tenant: &'a str) -> impl Iterator<Item = &'a Build> {
        self.of(tenant).filter(|template| !template.builtin).flat_map(|template| &template.builds)
    }

    /// The build that a snapshot is, with the tag whose pool it fills.
    pub(crate) fn holding(&self, snapshot: &SnapshotId) -> Option<Found<'_>> {
        let template = self.by_snapshot.get(snapshot)?;
        let build = template.build_of(snapshot)?;
        let fills = |tag: &&Tag| if template.builtin { tag.tag == DEFAULT_TAG } else { tag.build_id == build.id };
        Some(Found { template, build, tag: template.tags.iter().find(fills) })
    }

    /// The template with this id or `[tenant/]name`.
    pub(crate) fn template(&self, tenant: &str, name: &str) -> Result<&Template> {
        let lower = name.to_ascii_lowercase();
        let meanings =
            [self.get(&lower), self.named(&lower), self.named(&format!("{tenant}/{lower}")), self.builtin(&lower)];
        meanings.into_iter().flatten().find(|template| template.is_seen_by(tenant)).ok_or_else(|| {
            let known = self.of(tenant).flat_map(|template| &template.names);
            let near = known.filter(|known| known.len().abs_diff(lower.len()) <= MAX_TYPOS);
            let hint = match near.map(|known| (strsim::osa_distance(known, &lower), known)).min() {
                Some((..=MAX_TYPOS, nearest)) => format!("did you mean {nearest:?}?"),
                _ => "GET /templates and GET /snapshots list those that exist".into(),
            };
            ApiError::not_found(format!("template {name:?} not found; {hint}"))
        })
    }

    /// The build that `reference` means: a template, then optionally `:` and a tag or a build's id.
    pub(crate) fn find(&self, tenant: &str, reference: &str) -> Result<Found<'_>> {
        let (name, tag) = reference.split_once(':').unwrap_or((reference, DEFAULT_TAG));
        let template = self.template(tenant, name)?;
        Found::of(template, &tag.to_ascii_lowercase()).ok_or_else(|| {
            if template.builtin && template.builds.is_empty() {
                ApiError::unavailable(format!("template {name:?} is not ready: no runner has finished preparing it"))
            } else {
                ApiError::not_found(format!("tag or build {tag:?} of template {name:?} does not exist"))
            }
        })
    }

    /// Checks the `[tenant/]name[:tag]` that a client wants for a snapshot.
    pub(crate) fn snapshot_name(&self, tenant: &str, asked: Option<&str>) -> Result<SnapshotName> {
        let Some(asked) = asked.filter(|asked| !asked.is_empty()) else {
            return Ok(SnapshotName { name: None, tag: DEFAULT_TAG.into() });
        };
        let lower = asked.to_ascii_lowercase();
        let own = lower.strip_prefix(&format!("{tenant}/")).unwrap_or(&lower);
        let (name, tag) = own.split_once(':').unwrap_or((own, DEFAULT_TAG));
        let spelled = |text: &str, marks: &str| {
            (1..=MAX_NAME_BYTES).contains(&text.len())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        if !spelled(name, "_-") || !spelled(tag, "_-.") {
            return Err(ApiError::invalid(format!(
                "name must be 1 to {MAX_NAME_BYTES} letters, digits, \"_\" and \"-\", then optionally \":\" and a tag, \
                 which may also have \".\"; it is {asked:?}"
            )));
        }
        if self.builtin(name).or_else(|| self.get(name)).is_some_and(|template| template.is_seen_by(tenant)) {
            return Err(ApiError::invalid(format!(
                "the name {name:?} belongs to a built-in template, or is a template's id"
            )));
        }
        Ok(SnapshotName { name: Some(name.into()), tag: tag.into() })
    }
}
