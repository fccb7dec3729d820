//! Functions: their versions, traffic and settings, and their asynchronous invocations.
//!
//! A function is a hidden template, and each version is one of its builds. No request to an instance comes through here:
//! edges remember a function's route until they are told that it has changed, and runners scale by its plan.

mod access_keys;
mod activity;
mod changes;
mod checks;
mod deploy;
mod dispatch;
mod invocations;
mod plans;
mod redact;
mod schedules;
mod traffic;
mod views;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use hotbed_protocol::{Secret, SnapshotId};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use self::{changes::Feed, plans::Census};
pub(crate) use self::{checks::message, redact::Redactor};
use crate::{
    catalog::{self, Catalog, Function, Version},
    error::{ApiError, Result},
    sealing::Sealer,
};

/// A name further than this many edits from every known one gets no suggestion.
const MAX_TYPOS: usize = 2;

/// A copy of the catalog's functions, which a change replaces whole, and what is known of them only in memory.
pub(crate) struct Functions {
    catalog: Catalog,
    sealer: Sealer,
    index: RwLock<Index>,
    /// Held from a read, through the write that rests on it, until its reload.
    writing: tokio::sync::Mutex<()>,
    pub(crate) changes: Feed,
    census: Mutex<Census>,
    /// How many instances a version must have before it gets its traffic.
    heating: Mutex<HashMap<SnapshotId, u32>>,
    /// Told when an invocation may be due.
    due: Notify,
    pub(crate) stopping: CancellationToken,
}

#[derive(Default)]
struct Index {
    by_id: HashMap<String, Arc<Function>>,
    by_label: HashMap<String, Arc<Function>>,
    /// By tenant, and then by name.
    by_name: BTreeMap<(String, String), Arc<Function>>,
    /// The ids of those that have instances or warm VMs while they are idle.
    standing: BTreeSet<String>,
}

impl Index {
    fn replace(&mut self, id: &str, new: Option<Function>) {
        if let Some(old) = self.by_id.remove(id) {
            self.by_label.remove(&old.label());
            self.by_name.remove(&(old.tenant.clone(), old.name.clone()));
            self.standing.remove(id);
        }
        let Some(new) = new.map(Arc::new) else { return };
        self.standing.extend((new.settings.min_instances + new.settings.min_warm > 0).then(|| id.to_owned()));
        self.by_label.insert(new.label(), new.clone());
        self.by_name.insert((new.tenant.clone(), new.name.clone()), new.clone());
        self.by_id.insert(id.into(), new);
    }
}

impl Functions {
    pub(crate) async fn open(catalog: Catalog, sealer: Sealer) -> sqlx::Result<Self> {
        let mut index = Index::default();
        catalog.functions(None).await?.into_iter().for_each(|(id, function)| index.replace(&id, Some(function)));
        let (writing, changes, census, heating, due, stopping) = Default::default();
        Ok(Self { catalog, sealer, index: RwLock::new(index), writing, changes, census, heating, due, stopping })
    }

    pub(crate) fn named(&self, tenant: &str, name: &str) -> Result<Arc<Function>> {
        let lower = name.to_ascii_lowercase();
        self.get(tenant, &lower).ok_or_else(|| {
            let distances = self.of(tenant).into_iter().map(|known| {
                (strsim::osa_distance(&known.name, lower.get(..128).unwrap_or(&lower)), known.name.clone())
            });
            let hint = match distances.min() {
                Some((..=MAX_TYPOS, nearest)) => format!("did you mean {nearest:?}?"),
                _ => "GET /functions lists those that exist".into(),
            };
            ApiError::not_found(format!("function {name:?} not found; {hint}"))
        })
    }

    pub(crate) fn of(&self, tenant: &str) -> Vec<Arc<Function>> {
        let index = self.index.read();
        let from = index.by_name.range((tenant.to_owned(), String::new())..);
        from.take_while(|((owner, _), _)| owner == tenant).map(|(_, function)| function.clone()).collect()
    }

    /// For a tenant that the catalog no longer has.
    pub(crate) async fn forget_tenant(&self, tenant: &str) {
        let writing = self.writing.lock().await;
        self.of(tenant).iter().for_each(|function| self.index.write().replace(&function.id, None));
        drop(writing);
        self.changes.announce(tenant).await;
    }

    fn get(&self, tenant: &str, name: &str) -> Option<Arc<Function>> {
        self.index.read().by_name.get(&(tenant.to_owned(), name.to_owned())).cloned()
    }

    fn with_id(&self, id: &str) -> Option<Arc<Function>> {
        self.index.read().by_id.get(id).cloned()
    }

    /// Changes a function's settings or traffic. Every edge follows them when it returns.
    async fn change(&self, id: &str, change: impl FnOnce(&mut Function) -> Result<()>) -> Result<()> {
        let writing = self.writing.lock().await;
        let mut function = Function::clone(&*self.with_id(id).ok_or_else(deleted)?);
        change(&mut function)?;
        function.served.extend(function.traffic.keys());
        function.served.retain(|number| function.versions.contains_key(number));
        let first_runs =
            function.settings.schedules.iter().map(|schedule| schedules::next(&schedule.cron, catalog::now()));
        self.catalog.store_function(&function, &first_runs.collect::<Result<Vec<_>>>()?).await?;
        self.reload(id).await?;
        drop(writing);
        self.changes.announce(&function.tenant).await;
        Ok(())
    }

    /// The caller holds `writing`.
    async fn reload(&self, id: &str) -> sqlx::Result<()> {
        let function = self.catalog.functions(Some(id)).await?.remove(id);
        self.index.write().replace(id, function);
        Ok(())
    }

    /// Gives nothing if they were stored under another `secret_key`.
    fn secrets(&self, version: &Version) -> Option<BTreeMap<String, Secret>> {
        if version.secret_names.is_empty() {
            Some(BTreeMap::new())
        } else {
            self.sealer.unseal(&secrets_label(&version.build_id), &version.secrets)
        }
    }
}

fn secrets_label(build_id: &str) -> String {
    format!("secrets/{build_id}")
}

fn deleted() -> ApiError {
    ApiError::not_found("the function has been deleted")
}
