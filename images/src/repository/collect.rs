//! Removing what no entry names and no node [holds](super::Holds). Any number of nodes may do it at one time.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use hotbed_protocol::{LayerId, NodeId};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{CONDEMNED, Fault, HOLDS, LAYERS, Listed, Repository, Shelf, WORKING_SETS};
use crate::{Error, parallel, snapshot::recaptured_from};

/// A collector deletes nothing later than this after it has condemned it.
const DEADLINE: Duration = Duration::from_secs(5 * 60);
/// Others heed its list for this long, in case it died. The difference allows for a last request, and for clocks.
const HEEDED: SignedDuration = SignedDuration::from_mins(20);
/// A working set may be written before its snapshot, but not by this long.
const ORPHANED: Duration = Duration::from_secs(86_400);
/// The most layers that one pass removes.
const BATCH: usize = 10_000;
const THREADS: usize = 8;
const LISTINGS: usize = 4;

/// The layers that a collector is about to delete.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Condemned {
    pub(super) at: Timestamp,
    pub(super) layers: BTreeSet<LayerId>,
}

impl Condemned {
    pub(super) fn threatens(&self, layer: &LayerId) -> bool {
        Timestamp::now().duration_since(self.at) < HEEDED && self.layers.contains(layer)
    }
}

/// One node's collector.
#[derive(Debug)]
pub struct Collector {
    repository: Arc<Repository>,
    key: String,
    keep_steps: Duration,
    /// By key, the version of each entry that has been read, and its layers.
    entries: HashMap<String, (String, Vec<LayerId>)>,
}

impl Collector {
    /// It removes the steps that have not been written for `keep_steps` as well.
    pub fn new(repository: Arc<Repository>, node: &NodeId, keep_steps: Duration) -> Self {
        Self { repository, key: format!("{CONDEMNED}/{node}"), keep_steps, entries: HashMap::new() }
    }

    /// Makes one pass, and says how many layers it removed. It removes none while any entry is unreadable.
    pub fn collect(&mut self) -> Result<usize, Error> {
        self.repository.check_identity()?;
        self.repository.delete(&self.key)?;
        self.expire()?;
        let mut garbage: BTreeMap<LayerId, Vec<String>> = BTreeMap::new();
        for Listed { name, .. } in self.repository.list(LAYERS)? {
            if let Some(id) = name.split_once('.').and_then(|(id, _)| id.parse().ok()) {
                garbage.entry(id).or_default().push(name);
            }
        }
        let used = self.used()?;
        let mut garbage: Vec<_> = garbage.into_iter().filter(|(id, _)| !used.contains(id)).take(BATCH).collect();
        if garbage.is_empty() {
            return Ok(0);
        }

        let (began, layers) = (Instant::now(), garbage.iter().map(|(id, _)| id.clone()).collect());
        self.repository.put_record(&self.key, &Condemned { at: Timestamp::now(), layers })?;
        let used = self.used()?;
        garbage.retain(|(id, _)| !used.contains(id));
        let delete = |name: &str| {
            let key = format!("{LAYERS}/{name}");
            self.repository.retry("delete", &key, || match began.elapsed() {
                late if late > DEADLINE => Err(Fault::Lasting("the collection took too long".into())),
                _ => self.repository.objects.delete(&key),
            })
        };
        parallel::each(&garbage, THREADS, |(id, names)| {
            // An index promises its packs, so it goes first, even if it was written after the listing.
            let index = format!("{id}.index");
            delete(&index)?;
            names.iter().filter(|name| **name != index).try_for_each(|name| delete(name))
        })?;
        self.repository.delete(&self.key)?;
        Ok(garbage.len())
    }

    fn expire(&self) -> Result<(), Error> {
        let repository = &self.repository;
        repository.objects.tidy();
        let (steps, sets) = (repository.list(Shelf::Steps.name())?, repository.list(WORKING_SETS)?);
        let (old, recent): (Vec<_>, Vec<_>) = steps.iter().partition(|step| step.is_older_than(self.keep_steps));
        let step_key = |step: &Listed| format!("{}/{}", Shelf::Steps.name(), step.name);
        parallel::each(&old, THREADS, |step| repository.delete(&step_key(step)))?;

        // These go with a snapshot: each key, and that snapshot's id.
        let recaptures = recent.into_iter().filter_map(|step| Some((step_key(step), recaptured_from(&step.name)?)));
        let old_sets = sets.iter().filter(|set| set.is_older_than(ORPHANED));
        let dependents =
            Vec::from_iter(recaptures.chain(old_sets.map(|set| (format!("{WORKING_SETS}/{}", set.name), &*set.name))));
        if !dependents.is_empty() {
            let snapshots: HashSet<_> =
                repository.list(Shelf::Snapshots.name())?.into_iter().map(|it| it.name).collect();
            let mut orphans = dependents.iter().filter(|(_, snapshot)| !snapshots.contains(*snapshot));
            orphans.try_for_each(|(key, _)| repository.delete(key))?;
        }
        Ok(())
    }

    /// The holds are read first: a node writes an entry before it lets go of its layers.
    fn used(&mut self) -> Result<HashSet<LayerId>, Error> {
        let (repository, mut used) = (self.repository.clone(), HashSet::new());
        settle(&repository, HOLDS, |listed| {
            let read = |(key, _): &(String, String)| repository.record::<Vec<LayerId>>(key);
            let holds = parallel::each(listed, THREADS, read)?;
            used.extend(holds.iter().flatten().flatten().cloned());
            Ok(holds.iter().all(Option::is_some))
        })?;
        let mut present = HashSet::new();
        for shelf in Shelf::ALL {
            settle(&repository, shelf.name(), |listed| {
                let is_known = |key, version| self.entries.get(key).is_some_and(|(known, _)| known == version);
                let new: Vec<_> = listed.iter().filter(|(key, version)| !is_known(key, version)).collect();
                let layers = |key| Ok(repository.manifest_at(key)?.map(|it| it.layers().cloned().collect()));
                let read = parallel::each(&new, THREADS, |(key, _)| layers(key))?;
                let is_whole = read.iter().all(Option::is_some);
                for ((key, version), layers) in new.into_iter().zip(read) {
                    self.entries.extend(layers.map(|layers| (key.clone(), (version.clone(), layers))));
                }
                present.extend(listed.iter().map(|(key, _)| key.clone()));
                Ok(is_whole)
            })?;
        }
        self.entries.retain(|key, _| present.contains(key));
        used.extend(self.entries.values().flat_map(|(_, layers)| layers).cloned());
        Ok(used)
    }
}

/// Shows `read` the keys and versions in a folder, until it has found every object that a listing named. One that is
/// missing has usually been deleted since, but its name may have been damaged.
fn settle(
    repository: &Repository,
    folder: &str,
    mut read: impl FnMut(&[(String, String)]) -> Result<bool, Error>,
) -> Result<(), Error> {
    for _ in 0..LISTINGS {
        // NFS keeps a file that is deleted while it is open under a name with a dot in front.
        let listed = repository.list(folder)?.into_iter().filter(|it| !it.name.is_empty() && !it.name.starts_with('.'));
        if read(&listed.map(|it| (format!("{folder}/{}", it.name), it.version)).collect::<Vec<_>>())? {
            return Ok(());
        }
    }
    Err(Error::Repository(format!("the listings of {folder} name objects that are not there")))
}
