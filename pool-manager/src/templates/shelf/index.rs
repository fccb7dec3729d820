//! The indexes and sums that spare a report, a create or a page of a list a walk over every template.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use hotbed_protocol::{SnapshotId, api};
use jiff::Timestamp;

use crate::{
    catalog::{Kind, Position, Template},
    templates::Found,
};

type ById = BTreeMap<String, Arc<Template>>;

#[derive(Default)]
pub(super) struct Index {
    pub(super) by_id: HashMap<String, Arc<Template>>,
    /// By `tenant/name`.
    pub(super) by_name: HashMap<String, Arc<Template>>,
    /// With the snapshots that unfinished builds will have.
    pub(super) by_snapshot: HashMap<SnapshotId, Arc<Template>>,
    pub(super) by_tenant: HashMap<String, Holdings>,
    pub(super) builtin: ById,
    /// Those that have a tag with a pool.
    pub(super) pooled: ById,
    /// The id of a build, and that of a template which was derived from it.
    pub(super) derived_from: BTreeSet<(String, String)>,
}

/// What one tenant has, apart from the built-in templates.
#[derive(Default)]
pub(super) struct Holdings {
    pub(super) seen: ById,
    pub(super) derived: ById,
    /// Those that were built, and the tagged snapshots of sandboxes, in the order of their lists.
    pub(super) built: BTreeMap<Position, Arc<Template>>,
    pub(super) snapshots: BTreeMap<Position, api::Snapshot>,
    /// When each build was opened that is not started yet, and its id.
    pub(super) unstarted: BTreeSet<(Timestamp, String)>,
    pub(super) totals: Totals,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Totals {
    /// Those that are ready or unfinished, but for derived ones.
    pub(crate) builds: usize,
    pub(crate) unfinished: usize,
    pub(crate) derived: usize,
    pub(crate) stored_bytes: u64,
}

impl Index {
    /// Enters a template in every index, or takes it out.
    pub(super) fn set(&mut self, template: &Arc<Template>, present: bool) {
        fn put<K: Eq + std::hash::Hash>(map: &mut HashMap<K, Arc<Template>>, key: K, value: Option<&Arc<Template>>) {
            match value {
                Some(value) => map.insert(key, value.clone()),
                None => map.remove(&key),
            };
        }
        fn mark<T: Ord>(set: &mut BTreeSet<T>, item: T, present: bool) {
            let _ = if present { set.insert(item) } else { set.remove(&item) };
        }
        fn rank<T>(list: &mut BTreeMap<Position, T>, position: Position, entry: T, present: bool) {
            let _ = if present { list.insert(position, entry) } else { list.remove(&position) };
        }
        let (id, value) = (&template.id, present.then_some(template));
        let list =
            |list: &mut ById| drop(if present { list.insert(id.clone(), template.clone()) } else { list.remove(id) });
        put(&mut self.by_id, id.clone(), value);
        template.names.iter().for_each(|name| put(&mut self.by_name, format!("{}/{name}", template.tenant), value));
        let planned = template.unfinished().map(|draft| &draft.wish.snapshot);
        for snapshot in template.builds.iter().map(|build| &build.snapshot).chain(planned) {
            put(&mut self.by_snapshot, snapshot.clone(), value);
        }
        if template.is_builtin() {
            return list(&mut self.builtin);
        }
        if template.tags.iter().any(|tag| tag.pool_size > Some(0)) {
            list(&mut self.pooled);
        }
        if let Some(parent) = &template.parent {
            mark(&mut self.derived_from, (parent.clone(), id.clone()), present);
        }

        let Holdings { seen, derived, built, snapshots, unstarted, totals } =
            self.by_tenant.entry(template.tenant.clone()).or_default();
        let (is_derived, unfinished) = (template.kind == Kind::Derived, template.unfinished().count());
        if template.kind != Kind::Function {
            list(if is_derived { derived } else { seen });
        }
        if template.kind == Kind::Built {
            rank(built, template.position(), template.clone(), present);
        }
        for snapshot in Found::snapshots(template) {
            rank(snapshots, Position::of_snapshot(&snapshot), snapshot, present);
        }
        for draft in template.unfinished().filter(|draft| draft.started_at.is_none()) {
            mark(unstarted, (draft.created_at, draft.id.clone()), present);
        }
        let count = |total: &mut usize, part| *total = if present { *total + part } else { *total - part };
        count(&mut totals.builds, if is_derived { 0 } else { template.builds.len() + unfinished });
        count(&mut totals.unfinished, unfinished);
        totals.derived = derived.len();
        for build in &template.builds {
            let change = if present { u64::wrapping_add } else { u64::wrapping_sub };
            totals.stored_bytes = change(totals.stored_bytes, build.stored_bytes);
        }
    }
}
