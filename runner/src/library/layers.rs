//! Which layers are in use. A layer's files, and the node's hold on it in the repository, go with its last lease.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    path::PathBuf,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use hotbed_images::{layer::LayerDir, parallel::Turn, repository::Holds};
use hotbed_protocol::LayerId;
use parking_lot::{Condvar, Mutex};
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
    saved: Mutex<Result<Level, String>>,
    /// Whether the repository has been seen to have it, since it was held.
    uploaded: AtomicBool,
    /// Taken to change that. Saving it on this node never waits for this.
    transfer: Turn,
    data_len: OnceLock<u64>,
}

/// How safe a layer is on this node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Sealed,
    Synced,
    Hashed,
}

#[derive(Default)]
struct Leases {
    live: HashMap<LayerId, Weak<Layer>>,
    /// Those whose files are being removed. One that comes back has to wait for that.
    leaving: HashSet<LayerId>,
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
    pub(super) holds: Holds,
    /// The base image's layer, and where its packs are kept ready.
    pub(crate) prepacked: OnceLock<(LayerId, PathBuf)>,
    leases: Mutex<Leases>,
    left: Condvar,
    deep: Mutex<VecDeque<Vec<Lease>>>,
    noted: Notify,
}

impl Layers {
    pub(super) fn new(dir: LayerDir, max_depth: usize, holds: Holds) -> Self {
        let (prepacked, leases, left, deep, noted) = Default::default();
        Self { dir, max_depth, holds, prepacked, leases, left, deep, noted }
    }

    /// A lease on a layer that is new, that is known to be leased already, or whose files the caller will put in place.
    pub(crate) fn lease(&self, id: &LayerId) -> Lease {
        let mut leases = self.leases.lock();
        self.left.wait_while(&mut leases, |leases| leases.leaving.contains(id));
        leases.live.get(id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let layer = Arc::new(Layer {
                id: id.clone(),
                merged: Mutex::default(),
                saved: Mutex::new(Ok(Level::Sealed)),
                uploaded: false.into(),
                transfer: Turn::default(),
                data_len: OnceLock::new(),
            });
            leases.live.insert(id.clone(), Arc::downgrade(&layer));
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

    /// Waits until a layer is on this node's disk.
    pub(super) fn sync(&self, layer: &Layer) -> Result<(), Error> {
        self.save(layer, Level::Synced)
    }

    /// Waits until its chunks have hashes as well.
    pub(super) fn hash(&self, layer: &Layer) -> Result<(), Error> {
        self.save(layer, Level::Hashed)
    }

    fn save(&self, layer: &Layer, level: Level) -> Result<(), Error> {
        let mut saved = layer.saved.lock();
        let reached = saved.clone().map_err(Error::Unsaved)?;
        if reached < level && self.dir.summary(&layer.id)?.hashed {
            *saved = Ok(Level::Hashed);
        } else if reached < level {
            if reached < Level::Synced {
                self.dir.sync(&layer.id).inspect_err(|error| {
                    // The kernel drops what it could not write, so a second sync would succeed and prove nothing.
                    if matches!(error.errno(), libc::EIO | libc::ENOSPC | libc::EDQUOT) {
                        *saved = Err(describe(error));
                    }
                })?;
            }
            if level == Level::Hashed {
                self.dir.commit(&layer.id)?;
            }
            *saved = Ok(level);
        }
        Ok(())
    }

    /// Waits until the repository has a layer that is hashed and held.
    pub(super) fn upload(
        &self,
        layer: &Layer,
        is_secret: bool,
        stop: &(dyn Fn() -> bool + Sync),
    ) -> Result<(), hotbed_images::Error> {
        let ready = self.prepacked.get().filter(|(id, _)| *id == layer.id).map(|(_, folder)| folder.as_path());
        layer.transfer.take(|| {
            if !layer.uploaded.load(Ordering::Acquire) {
                if is_secret {
                    self.dir.upload_encrypted(&layer.id, stop)
                } else {
                    self.dir.upload(&layer.id, ready, stop)
                }?;
                layer.uploaded.store(true, Ordering::Release);
            }
            Ok(())
        })
    }

    /// Makes a layer that is held known on this node, and says whether the repository has it. It blocks.
    pub(super) fn summon(&self, layer: &Layer) -> Result<bool, hotbed_images::Error> {
        layer.transfer.take(|| self.dir.summon(&layer.id))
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

    /// Removes the layers whose last lease has gone, and says whether the repository may have garbage now. It blocks.
    pub(crate) fn sweep(&self) -> Result<bool, Error> {
        let unused: Vec<_> = {
            let Leases { live, leaving } = &mut *self.leases.lock();
            let unused: Vec<_> = live.extract_if(|_, layer| layer.strong_count() == 0).map(|(id, _)| id).collect();
            leaving.extend(unused.iter().cloned());
            unused
        };
        let remove = |id| {
            // In this order, since a layer that has files here is taken to be held.
            let released = self.dir.remove(id).map(|()| self.holds.release(id));
            self.leases.lock().leaving.remove(id);
            self.left.notify_all();
            released
        };
        let released: Vec<_> = unused.iter().map(remove).collect();
        Ok(released.into_iter().try_fold(false, |any, released| released.map(|it| any | it))?)
    }
}
