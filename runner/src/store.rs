//! Keeping the node's store running.

use std::{collections::HashMap, os::unix::process::CommandExt, process::Command, sync::Arc, time::Duration};

use hotbed_images::{
    snapshot::Snapshot,
    store::{Client, Layout, MemoryExport},
};
use hotbed_protocol::SnapshotId;
use parking_lot::Mutex;
use tokio::{process::Child, sync::watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    error::{Doing, Error, blocking, describe, within},
    process::wait_until_gone,
};

const START_LIMIT: Duration = Duration::from_secs(60);

/// Makes the command that runs a store.
pub(crate) type StoreCommand = Box<dyn Fn() -> Command + Send + Sync>;

/// One store process, and the VMs that depend on it.
pub(crate) struct Store {
    pub(crate) client: Client,
    /// Kills every VM of this store.
    pub(crate) ended: CancellationToken,
    /// Counts the VMs whose resources are not yet freed.
    pub(crate) vms: TaskTracker,
    memories: Mutex<HashMap<SnapshotId, Arc<MemoryExport>>>,
}

impl Store {
    /// The one file through which all VMs of a snapshot share its memory. It may block.
    pub(crate) fn memory(&self, snapshot: &Snapshot) -> Result<Arc<MemoryExport>, Error> {
        let mut memories = self.memories.lock();
        if let Some(memory) = memories.get(&snapshot.id) {
            return Ok(memory.clone());
        }
        let size = u64::from(snapshot.manifest.resources.memory_mib) << 20;
        let memory = Arc::new(self.client.open_memory(&snapshot.manifest.memory, size)?);
        memories.insert(snapshot.id.clone(), memory.clone());
        Ok(memory)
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

/// Starts a store. The future that it returns starts another whenever that one dies, until `stop`. Then it ends every
/// VM and the store.
pub(crate) async fn start(
    layout: Layout,
    command: StoreCommand,
    stop: CancellationToken,
) -> Result<(CurrentStore, impl Future<Output = ()>), Error> {
    let (mut child, store) = spawn(&layout, &command).await?;
    let (publish, current) = watch::channel(store);
    let supervise = async move {
        loop {
            let store = publish.borrow().clone();
            if let Some(status) = stop.run_until_cancelled(child.wait()).await {
                let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
                tracing::error!("the store ended ({status}); its VMs are lost");
            }
            store.ended.cancel();
            store.vms.close();
            store.vms.wait().await;
            let own_layout = layout.clone();
            if let Err(error) = blocking(move || end(&own_layout)).await {
                tracing::error!("cannot clean up after the store: {}", describe(&error));
            }
            let _ = child.kill().await;
            loop {
                if stop.is_cancelled() {
                    return;
                }
                match spawn(&layout, &command).await {
                    Ok((next_child, next)) => {
                        child = next_child;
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
        wait_until_gone(&client.stop()?, "stopping the store")?;
    }
    Ok(layout.clean()?)
}

async fn spawn(layout: &Layout, command: &StoreCommand) -> Result<(Child, Arc<Store>), Error> {
    let mut command = command();
    // In a group of its own, so that Ctrl-C does not take the disks from under the VMs.
    command.process_group(0).stdin(std::process::Stdio::null()).stdout(std::process::Stdio::null());
    let mut child = tokio::process::Command::from(command).spawn().doing("start the store")?;
    let ready = async {
        loop {
            if let Some(status) = child.try_wait().doing("wait for the store")? {
                return Err(hotbed_images::Error::Store(format!("it ended as it started ({status})")).into());
            }
            let layout = layout.clone();
            if let Ok(client) = blocking(move || Client::connect(&layout)).await {
                return Ok(client);
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    match within(START_LIMIT, "starting the store", ready).await {
        Ok(client) => {
            let store =
                Store { client, ended: CancellationToken::new(), vms: TaskTracker::new(), memories: Mutex::default() };
            Ok((child, Arc::new(store)))
        }
        Err(error) => {
            let _ = child.kill().await;
            layout.clean()?;
            Err(error)
        }
    }
}
