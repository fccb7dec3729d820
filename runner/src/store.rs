//! Keeping the node's store running.

use std::{
    collections::HashMap,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use hotbed_images::store::{Client, Configuration, Export, Layout};
use hotbed_protocol::{LayerId, node::Resources};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    error::{Doing, Error, blocking, describe, within},
    process::{Watched, wait_until_gone},
};

const START_LIMIT: Duration = Duration::from_secs(60);

/// What it takes to start a store.
pub(crate) struct Recipe {
    /// Makes the command that runs one.
    pub(crate) command: Box<dyn Fn() -> Command + Send + Sync>,
    pub(crate) settings: Configuration,
}

/// One store process, and the VMs that depend on it.
pub(crate) struct Store {
    pub(crate) client: Client,
    /// False for one that an earlier release started. That reads only layers that are whole, and evicts nothing.
    pub(crate) has_cache: bool,
    /// Kills every VM of this store that this runner has.
    pub(crate) ended: CancellationToken,
    /// Counts the VMs whose resources are not yet freed.
    pub(crate) vms: TaskTracker,
    memories: Mutex<HashMap<Vec<LayerId>, Weak<Export>>>,
    /// Whether it serves VMs that this runner does not have, and so must outlive it.
    needed: AtomicBool,
}

impl Store {
    async fn new(client: Client, settings: &Configuration, needed: bool) -> Result<Arc<Self>, Error> {
        let (own, settings) = (client.clone(), settings.clone());
        let has_cache = blocking(move || own.configure(&settings)).await?;
        if !has_cache {
            tracing::warn!("the store is of an earlier release; until it is restarted, snapshots are fetched whole");
        }
        let (ended, vms) = (CancellationToken::new(), TaskTracker::new());
        Ok(Arc::new(Self { client, has_cache, ended, vms, memories: Mutex::default(), needed: needed.into() }))
    }

    /// The one file through which all VMs of a stack share its memory, and whether it is new. It may block.
    pub(crate) fn memory(&self, layers: Vec<LayerId>, resources: Resources) -> Result<(Arc<Export>, bool), Error> {
        let mut memories = self.memories.lock();
        if let Some(memory) = memories.get(&layers).and_then(Weak::upgrade) {
            return Ok((memory, false));
        }
        let memory = Arc::new(self.client.open_memory(&layers, u64::from(resources.memory_mib) << 20)?);
        memories.retain(|_, memory| memory.strong_count() > 0);
        memories.insert(layers, Arc::downgrade(&memory));
        Ok((memory, true))
    }

    /// Says that every VM which the store serves is this runner's now.
    pub(crate) fn take_over(&self) {
        self.needed.store(false, Ordering::SeqCst);
    }

    /// Says that a VM which the store serves is left for the next runner.
    pub(crate) fn leave_running(&self) {
        self.needed.store(true, Ordering::SeqCst);
    }
}

/// The store that runs now.
#[derive(Clone)]
pub(crate) struct CurrentStore(watch::Receiver<Arc<Store>>);

impl CurrentStore {
    pub(crate) fn get(&self) -> Result<Arc<Store>, Error> {
        Some(self.0.borrow().clone()).filter(|store| !store.ended.is_cancelled()).ok_or(Error::StoreDown)
    }
}

/// Uses the store that `running` leads to, or starts one. The future that it returns starts another whenever that one
/// dies, until `stop`. Then it ends this runner's VMs, and the store unless others need it.
pub(crate) async fn start(
    layout: Layout,
    running: Option<Client>,
    recipe: Recipe,
    stop: CancellationToken,
) -> Result<(CurrentStore, impl Future<Output = ()>), Error> {
    let (mut process, store) = match running {
        Some(client) => (Watched::other(client.process()?)?, Store::new(client, &recipe.settings, true).await?),
        None => spawn(&layout, &recipe).await?,
    };
    let (publish, current) = watch::channel(store);
    let supervise = async move {
        loop {
            let (store, died) = (publish.borrow().clone(), stop.run_until_cancelled(process.wait()));
            let died =
                died.await.inspect(|exit| tracing::error!("the store ended ({}); its VMs are lost", exit.status));
            store.ended.cancel();
            store.vms.close();
            store.vms.wait().await;
            if died.is_none() && store.needed.load(Ordering::SeqCst) {
                return;
            }
            let own_layout = layout.clone();
            if let Err(error) = blocking(move || end(&own_layout)).await {
                tracing::error!("cannot clean up after the store: {}", describe(&error));
            }
            process.kill();
            process.wait().await;
            loop {
                if stop.is_cancelled() {
                    return;
                }
                match spawn(&layout, &recipe).await {
                    Ok((next_process, next)) => {
                        process = next_process;
                        publish.send_replace(next);
                        break;
                    }
                    Err(error) => tracing::error!("cannot restart the store: {}", describe(&error)),
                }
                stop.run_until_cancelled(tokio::time::sleep(Duration::from_secs(2))).await;
            }
        }
    };
    Ok((CurrentStore(current), supervise))
}

/// Ends the store of `layout` if one runs, and frees what it leaves. Its VMs must have ended. It blocks.
pub(crate) fn end(layout: &Layout) -> Result<(), Error> {
    if let Ok(client) = Client::connect(layout) {
        let process = client.process()?;
        client.stop()?;
        wait_until_gone(&process, "stopping the store")?;
    }
    Ok(layout.clean()?)
}

async fn spawn(layout: &Layout, recipe: &Recipe) -> Result<(Watched, Arc<Store>), Error> {
    let mut command = (recipe.command)();
    // In a group of its own, so that Ctrl-C does not take the disks from under the VMs.
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null());
    let mut child = tokio::process::Command::from(command).spawn().doing("start the store")?;
    let ready = async {
        loop {
            if let Some(status) = child.try_wait().doing("wait for the store")? {
                return Err(hotbed_images::Error::Store(format!("it ended as it started ({status})")).into());
            }
            let layout = layout.clone();
            if let Ok(client) = blocking(move || Client::connect(&layout)).await {
                return Store::new(client, &recipe.settings, false).await;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    match within(START_LIMIT, "starting the store", ready).await {
        Ok(store) => Ok((Watched::Child(child), store)),
        Err(error) => {
            let _ = child.kill().await;
            layout.clean()?;
            Err(error)
        }
    }
}
