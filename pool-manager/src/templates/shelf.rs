//! Every template, in memory, and finding one by what a client calls it.

mod index;

use std::{collections::BTreeMap, sync::Arc};

use hotbed_protocol::{SnapshotId, api};
use jiff::Timestamp;
use parking_lot::RwLock;

use self::index::{Index, Totals};
use super::Found;
use crate::{
    catalog::{DEFAULT_TAG, OPERATOR, Position, Template},
    error::{ApiError, Result},
};

/// A name further than this many edits from every known one gets no suggestion.
const MAX_TYPOS: usize = 2;
/// How many of a tenant's templates are searched for a suggestion.
const MAX_SEARCHED: usize = 500;

/// A template that is handed out is a copy of one moment, and a change replaces it whole.
#[derive(Default)]
pub(crate) struct Shelf(RwLock<Index>);

impl Shelf {
    /// Adds, changes or removes a template.
    pub(super) fn replace(&self, id: &str, new: Option<Template>) {
        let mut index = self.0.write();
        if let Some(old) = index.by_id.get(id).cloned() {
            index.set(&old, false);
        }
        if let Some(new) = new {
            index.set(&Arc::new(new), true);
        }
    }

    /// Any tenant's, even a derived one.
    pub(crate) fn get(&self, id: &str) -> Option<Arc<Template>> {
        self.0.read().by_id.get(id).cloned()
    }

    pub(crate) fn named(&self, tenant: &str, name: &str) -> Option<Arc<Template>> {
        self.0.read().by_name.get(&format!("{tenant}/{name}")).cloned()
    }

    pub(crate) fn builtin(&self, name: &str) -> Option<Arc<Template>> {
        self.named(OPERATOR, name).filter(|template| template.is_builtin())
    }

    pub(crate) fn builtins(&self) -> Vec<Arc<Template>> {
        self.0.read().builtin.values().cloned().collect()
    }

    pub(crate) fn all(&self) -> Vec<Arc<Template>> {
        self.0.read().by_id.values().cloned().collect()
    }

    /// The built-in templates, and then the tenant's own.
    fn of(&self, tenant: &str, limit: usize) -> Vec<Arc<Template>> {
        let index = self.0.read();
        let own = index.by_tenant.get(tenant).into_iter().flat_map(|holdings| holdings.seen.values());
        index.builtin.values().chain(own).take(limit).cloned().collect()
    }

    /// The built-in templates, and enough of those that the tenant has built for a page of `limit` that follows `after`.
    pub(crate) fn listed(&self, tenant: &str, after: Option<&Position>, limit: usize) -> Vec<Arc<Template>> {
        let index = self.0.read();
        let own = index.by_tenant.get(tenant).into_iter().flat_map(|holdings| newest(&holdings.built, after));
        index.builtin.values().chain(own.take(limit.saturating_add(1))).cloned().collect()
    }

    /// The same of the tenant's tagged snapshots that are `wanted`.
    pub(crate) fn snapshots(
        &self,
        tenant: &str,
        after: Option<&Position>,
        limit: usize,
        wanted: impl Fn(&api::Snapshot) -> bool,
    ) -> Vec<api::Snapshot> {
        let index = self.0.read();
        let own = index.by_tenant.get(tenant).into_iter().flat_map(|holdings| newest(&holdings.snapshots, after));
        own.filter(|snapshot| wanted(snapshot)).take(limit + 1).cloned().collect()
    }

    pub(crate) fn derived_of(&self, tenant: &str) -> Vec<Arc<Template>> {
        self.0.read().by_tenant.get(tenant).into_iter().flat_map(|all| all.derived.values()).cloned().collect()
    }

    /// The templates that any tenant has derived from a build.
    pub(super) fn derived_from(&self, build_id: &str) -> Vec<Arc<Template>> {
        let index = self.0.read();
        let pairs = index.derived_from.range((build_id.to_owned(), String::new())..);
        pairs.take_while(|(parent, _)| parent == build_id).filter_map(|(_, id)| index.by_id.get(id).cloned()).collect()
    }

    pub(crate) fn pooled(&self) -> Vec<Arc<Template>> {
        self.0.read().pooled.values().cloned().collect()
    }

    pub(crate) fn totals(&self, tenant: &str) -> Totals {
        self.0.read().by_tenant.get(tenant).map(|holdings| holdings.totals).unwrap_or_default()
    }

    /// How many builds the tenant has, once those of these snapshots are among them.
    pub(crate) fn builds_with<'a>(&self, tenant: &str, snapshots: impl Iterator<Item = &'a SnapshotId>) -> usize {
        let index = self.0.read();
        let kept = index.by_tenant.get(tenant).map_or(0, |holdings| holdings.totals.builds);
        kept + snapshots.filter(|snapshot| !index.by_snapshot.contains_key(snapshot)).count()
    }

    /// When the tenant opened the oldest of its builds that are not started yet.
    pub(crate) fn open_since(&self, tenant: &str) -> Option<Timestamp> {
        Some(self.0.read().by_tenant.get(tenant)?.unstarted.first()?.0)
    }

    /// The build that a snapshot is, with one of its tags. Every build of a built-in template serves its default tag.
    pub(crate) fn holding(&self, snapshot: &SnapshotId) -> Option<Found> {
        let template = self.0.read().by_snapshot.get(snapshot)?.clone();
        let build = template.build_of(snapshot)?.clone();
        let mut tags = template.tags.iter();
        let tag =
            tags.find(|tag| if template.is_builtin() { tag.tag == DEFAULT_TAG } else { tag.build_id == build.id });
        Some(Found { tag: tag.cloned(), template, build })
    }

    /// The template with this id or `[tenant/]name`.
    pub(crate) fn template(&self, tenant: &str, name: &str) -> Result<Arc<Template>> {
        let lower = name.to_ascii_lowercase();
        let (owner, bare) = lower.split_once('/').unwrap_or((tenant, &lower));
        // A name comes before an id, since another tenant may publish that id after the name was taken.
        let meanings = [self.named(owner, bare), self.get(&lower), self.builtin(&lower)];
        meanings.into_iter().flatten().find(|template| template.is_seen_by(tenant)).ok_or_else(|| {
            let templates = self.of(tenant, MAX_SEARCHED);
            let known = templates.iter().flat_map(|template| &template.names);
            let near = known.filter(|known| known.len().abs_diff(lower.len()) <= MAX_TYPOS);
            let hint = match near.map(|known| (strsim::osa_distance(known, &lower), known)).min() {
                Some((..=MAX_TYPOS, nearest)) => format!("did you mean {nearest:?}?"),
                _ => "GET /templates and GET /snapshots list those that exist".into(),
            };
            ApiError::not_found(format!("template {name:?} not found; {hint}"))
        })
    }

    /// The ready build that `reference` means: a template, then optionally `:` and a tag or a build's id.
    pub(crate) fn find(&self, tenant: &str, reference: &str) -> Result<Found> {
        let (name, tag) = reference.split_once(':').unwrap_or((reference, DEFAULT_TAG));
        let (template, lower) = (self.template(tenant, name)?, tag.to_ascii_lowercase());
        Found::of(&template, &lower).ok_or_else(|| {
            if template.is_builtin() && template.builds.is_empty() {
                return ApiError::unavailable(format!(
                    "template {name:?} is not ready: no runner has finished preparing it"
                ));
            }
            let draft = template.drafts.iter().find(|draft| draft.id == lower || draft.wish.tags.contains(&lower));
            let why = match draft.filter(|_| template.tenant == tenant) {
                Some(draft) if draft.is_unfinished() => format!(" yet: build {} has not finished", draft.id),
                Some(draft) => format!(": build {} failed", draft.id),
                None => String::new(),
            };
            // Harbor looks for the words "does not exist".
            ApiError::not_found(format!("tag or build {tag:?} of template {name:?} does not exist{why}"))
        })
    }
}

fn newest<'a, T>(
    list: &'a BTreeMap<Position, T>,
    after: Option<&Position>,
) -> impl Iterator<Item = &'a T> + use<'a, T> {
    after.map_or_else(|| list.range::<Position, _>(..), |after| list.range(..after)).rev().map(|(_, entry)| entry)
}
