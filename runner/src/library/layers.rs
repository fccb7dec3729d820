//! Which layers are in use. A layer's files go once nothing holds a lease on it.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, OnceLock, Weak},
};

use hotbed_images::layer::LayerDir;
use hotbed_protocol::{LayerId, node::Durability};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::error::{Error, describe};

/// The most stacks that wait for compaction. One that is left out is noted again at its next capture.
const MAX_WAITING: usize = 1024;

/// Keeps a layer's files.
pub(crate) type Lease = Arc<Layer>;

pub(crate) struct Layer {
    pub(crate) id: LayerId,
    /// Runs of layers that end in this one, each with the one layer that has the same effect.
    merged: Mutex<Vec<(Vec<LayerId>, Lease)>>,
    /// How safe it is known to be, or the error that says it never will be. Locked while it is made safer.
    saved: Mutex<Result<Durability, String>>,
    data_len: OnceLock<u64>,
}

impl Layer {
    pub(super) fn note_merged(&self, run: Vec<LayerId>, merged: Lease) {
        self.merged.lock().push((run, merged));
    }
}

pub(crate) fn ids(stack: &[Lease]) -> Vec<LayerId> {
    stack.iter().map(|layer| layer.id.clone()).collect()
}

/// A stack that reads the same, with each run that has been merged replaced by its result.
pub(crate) fn shorten(stack: &[Lease]) -> Vec<Lease> {
    let mut short: Vec<Lease> = Vec::new();
    for layer in stack {
        let mut top = layer.clone();
        loop {
            let ends_here = |run: &[LayerId]| {
                short.len().checked_sub(run.len() - 1).filter(|&start| ids(&short[start..]) == run[..run.len() - 1])
            };
            let found = top.merged.lock().iter().find_map(|(run, merged)| Some((ends_here(run)?, merged.clone())));
            let Some((start, merged)) = found else { break };
            short.truncate(start);
            top = merged;
        }
        short.push(top);
    }
    short
}

pub(crate) struct Layers {
    pub(crate) dir: LayerDir,
    /// A stack that is deeper than this is compacted.
    pub(super) max_depth: usize,
    leases: Mutex<HashMap<LayerId, Weak<Layer>>>,
    deep: Mutex<VecDeque<Vec<Lease>>>,
    noted: Notify,
}

impl Layers {
    pub(super) fn new(dir: LayerDir, max_depth: usize) -> Self {
        Self { dir, max_depth, leases: Mutex::default(), deep: Mutex::default(), noted: Notify::new() }
    }

    /// A lease on a layer that is new, or that is known to be leased already.
    pub(crate) fn lease(&self, id: &LayerId) -> Lease {
        let mut leases = self.leases.lock();
        leases.get(id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let layer = Arc::new(Layer {
                id: id.clone(),
                merged: Mutex::default(),
                saved: Mutex::new(Ok(Durability::Resident)),
                data_len: OnceLock::new(),
            });
            leases.insert(id.clone(), Arc::downgrade(&layer));
            layer
        })
    }

    pub(crate) fn lease_all<'a>(&self, ids: impl IntoIterator<Item = &'a LayerId>) -> Vec<Lease> {
        ids.into_iter().map(|id| self.lease(id)).collect()
    }

    /// How many bytes of data a layer holds, or 0 while it cannot be read. The first call blocks.
    pub(super) fn data_len(&self, layer: &Layer) -> u64 {
        let read = || self.dir.summary(&layer.id).map_or(0, |summary| *layer.data_len.get_or_init(|| summary.data_len));
        layer.data_len.get().copied().unwrap_or_else(read)
    }

    /// Brings a layer to `level`. It blocks.
    pub(super) fn save(&self, layer: &Layer, level: Durability) -> Result<(), Error> {
        let mut saved = layer.saved.lock();
        let reached = saved.clone().map_err(Error::Unsaved)?;
        if reached < level && self.dir.summary(&layer.id)?.committed {
            *saved = Ok(Durability::Committed);
        } else if reached < level {
            if reached < Durability::Local {
                self.dir.sync(&layer.id).inspect_err(|error| {
                    // The kernel drops what it could not write, so a second sync would succeed and prove nothing.
                    if matches!(error.errno(), libc::EIO | libc::ENOSPC | libc::EDQUOT) {
                        *saved = Err(describe(error));
                    }
                })?;
            }
            if level == Durability::Committed {
                self.dir.commit(&layer.id)?;
            }
            *saved = Ok(level);
        }
        Ok(())
    }

    /// Has a stack compacted in the background, if it is deep.
    pub(crate) fn note(&self, stack: &[Lease]) {
        let mut deep = self.deep.lock();
        if stack.len() > self.max_depth && deep.len() < MAX_WAITING {
            deep.push_back(stack.to_vec());
            self.noted.notify_one();
        }
    }

    pub(super) async fn next_deep_stack(&self) -> Vec<Lease> {
        loop {
            if let Some(stack) = self.deep.lock().pop_front() {
                return stack;
            }
            self.noted.notified().await;
        }
    }

    /// Removes the layers whose last lease has gone. It blocks.
    pub(super) fn sweep(&self) -> Result<(), Error> {
        let unused: Vec<_> = self.leases.lock().extract_if(|_, layer| layer.strong_count() == 0).collect();
        Ok(unused.iter().map(|(id, _)| self.dir.remove(id)).fold(Ok(()), Result::and)?)
    }
}
