//! A node's list of the layers that it relies on the repository to keep.
//!
//! A node first publishes its hold, and then looks whether the layer is condemned. A [collector](super::Collector)
//! first condemns, and then looks at the holds. So at least one of the two sees the other.

use std::{collections::BTreeSet, sync::Arc};

use hotbed_protocol::{LayerId, NodeId};
use parking_lot::Mutex;

use super::{CONDEMNED, Fault, HOLDS, LAYERS, Repository, collect::Condemned, decode_record};
use crate::{Error, parallel::Turn};

/// One node's holds. They outlast the node's process, and never expire.
#[derive(Debug)]
pub struct Holds {
    repository: Arc<Repository>,
    key: String,
    state: Mutex<State>,
    publishing: Turn,
}

#[derive(Debug, Default)]
struct State {
    wanted: BTreeSet<LayerId>,
    /// Those that no collector can remove any more.
    safe: BTreeSet<LayerId>,
    /// How often `wanted` has changed, and how many of those changes are published.
    changes: u64,
    published: u64,
}

impl Repository {
    /// Lets go of all that a node holds. That node must never use the repository again.
    pub fn drop_holds(&self, node: &NodeId) -> Result<(), Error> {
        self.delete(&format!("{HOLDS}/{node}"))
    }
}

impl Holds {
    /// `held` has the layers that the node held when it last ran. It sends nothing.
    pub fn new(repository: Arc<Repository>, node: &NodeId, held: BTreeSet<LayerId>) -> Self {
        let state = Mutex::new(State { wanted: held, changes: 1, ..State::default() });
        Self { repository, key: format!("{HOLDS}/{node}"), state, publishing: Turn::default() }
    }

    /// Once this returns, whatever the repository has of these layers, now or later, stays until they are released.
    pub fn hold(&self, layers: &[LayerId]) -> Result<(), Error> {
        let new: Vec<_> = {
            let mut state = self.state.lock();
            let new: Vec<_> = layers.iter().filter(|layer| !state.safe.contains(layer)).cloned().collect();
            if new.is_empty() {
                return Ok(());
            }
            state.wanted.extend(new.iter().cloned());
            state.changes += 1;
            new
        };
        self.publish()?;
        let spared = || match self.condemned_among(&new) {
            Ok(Some(layer)) => Err(Fault::Passing(format!("layer {layer} is being collected"))),
            outcome => Ok(outcome),
        };
        self.repository.retry("hold layers in", &self.key, spared)??;
        self.state.lock().safe.extend(new);
        Ok(())
    }

    /// Lets go of a layer, from the next [`Self::publish`] on. Says whether it was held.
    pub fn release(&self, layer: &LayerId) -> bool {
        let mut state = self.state.lock();
        state.safe.remove(layer);
        let was_held = state.wanted.remove(layer);
        state.changes += u64::from(was_held);
        was_held
    }

    /// Writes the list, if it has changed.
    pub fn publish(&self) -> Result<(), Error> {
        let needed = self.state.lock().changes;
        self.publishing.take(|| {
            let (wanted, changes) = match &*self.state.lock() {
                state if state.published >= needed => return Ok(()),
                state => (state.wanted.clone(), state.changes),
            };
            self.repository.check_identity()?;
            self.repository.put_record(&self.key, &wanted)?;
            self.state.lock().published = changes;
            Ok(())
        })
    }

    /// Whether the repository has all of these layers, whichever cluster's repository it is.
    pub fn are_stored(&self, layers: &[LayerId]) -> Result<bool, Error> {
        let held = self.repository.read(&self.key, None, |bytes| decode_record(&self.key, &bytes))?;
        let held: BTreeSet<LayerId> = held.unwrap_or_default();
        for layer in layers.iter().filter(|layer| !held.contains(layer)) {
            if self.repository.read(&format!("{LAYERS}/{layer}.index"), Some(0..1), Ok)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Writes the list even if it has not changed, in case a write that had timed out has replaced a later one.
    pub fn renew(&self) -> Result<(), Error> {
        self.state.lock().changes += 1;
        self.publish()
    }

    fn condemned_among(&self, layers: &[LayerId]) -> Result<Option<LayerId>, Error> {
        for listed in self.repository.list(CONDEMNED)? {
            let list: Option<Condemned> = self.repository.record(&format!("{CONDEMNED}/{}", listed.name))?;
            if let Some(layer) = list.and_then(|list| layers.iter().find(|layer| list.threatens(layer))) {
                return Ok(Some(layer.clone()));
            }
        }
        Ok(None)
    }
}
